//! `annal restore`, `annal merge` and `annal undo`.

use std::io::IsTerminal;

use annal_volume::{Outcome, Selection};

use super::Answer;
use super::notes::change_tree;
use crate::cli::{Global, Merge, Restore, Undo};
use crate::control::{Query, Reply, TreeQuery};
use crate::failure::Result;
use crate::output::confirm;
use crate::target::Target;

pub fn restore(flags: &Global, restore: &Restore) -> Result<Answer> {
    let (from, path) = Target::path(flags, &restore.source)?;
    let beside = restore.destination.as_ref().map(|typed| from.beside(typed)).transpose()?;
    let target = beside.as_ref().map_or(&from, |(target, _)| target);
    let query = |selection| TreeQuery::Restore {
        source: from.spot(path.clone()),
        destination: beside.as_ref().map(|(_, path)| path.clone()),
        needs_folder: flags.volume.is_some(),
        selection,
    };
    let selection = restore.times.apply(restore.selection.with(flags));
    if !flags.yes && !selection.dry_run && std::io::stdin().is_terminal() {
        confirm_deletions(flags, target, query(Selection { dry_run: true, ..selection.clone() }))?;
    }
    change_tree(flags, target, query(selection), restore.selection.dry_run, "Restored")
}

/// Someone who wants a file back seldom means to lose more than they gain.
fn confirm_deletions(flags: &Global, target: &Target, rehearsal: TreeQuery) -> Result<()> {
    let mut outcome = Outcome::default();
    target.ask(Query::Tree(rehearsal), &mut |reply| {
        if let Reply::Outcome(last) = reply {
            outcome = last;
        }
        true
    })?;
    let brought_back = outcome.added + outcome.modified;
    if outcome.deleted <= brought_back {
        return Ok(());
    }
    let entries = if outcome.deleted == 1 { "1 entry".into() } else { format!("{} entries", outcome.deleted) };
    confirm(flags, &format!("This will delete {entries} and bring back {brought_back}; --dry-run lists them."))
}

pub fn merge(flags: &Global, merge: &Merge) -> Result<Answer> {
    let (target, path) = Target::tree(flags, &merge.target)?;
    let selection = merge.times.apply(merge.selection.with(flags));
    let prefer = merge.prefer.map(Into::into);
    let query = TreeQuery::Merge { path, branch: merge.branch.clone(), prefer, selection };
    change_tree(flags, &target, query, merge.selection.dry_run, "Merged")
}

pub fn undo(flags: &Global, undo: &Undo) -> Result<Answer> {
    let (target, path) = Target::path(flags, &undo.path)?;
    let selection = undo.times.apply(undo.selection.with(flags));
    let query = TreeQuery::Undo { path, change: undo.change, prefer: undo.prefer.map(Into::into), selection };
    change_tree(flags, &target, query, undo.selection.dry_run, "Undone")
}
