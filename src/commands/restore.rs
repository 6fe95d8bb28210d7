//! `annal restore` and `annal merge`.

use super::Answer;
use super::notes::change_tree;
use crate::cli::{Global, Merge, Restore};
use crate::control::TreeQuery;
use crate::failure::Result;
use crate::target::Target;

pub fn restore(flags: &Global, restore: &Restore) -> Result<Answer> {
    let (from, path) = Target::path(flags, &restore.source)?;
    let source = from.spot(path);
    let (target, destination) = match &restore.destination {
        Some(typed) => from.beside(typed).map(|(target, path)| (target, Some(path)))?,
        None => (from, None),
    };
    let query = TreeQuery::Restore { source, destination, selection: restore.selection.with(flags) };
    change_tree(flags, &target, query, restore.selection.dry_run, "Restored")
}

pub fn merge(flags: &Global, merge: &Merge) -> Result<Answer> {
    let query = TreeQuery::Merge {
        branch: merge.branch.clone(),
        prefer: merge.prefer.map(Into::into),
        selection: merge.selection.with(flags),
    };
    change_tree(flags, &Target::volume(flags, &merge.target)?, query, merge.selection.dry_run, "Merged")
}
