//! Turning the history of folders on and off.

use annal_branch::Branch;
use annal_engine::Need;
use annal_fs::{Caller, Errno};
use annal_history::{Delta, walk_tree};
use annal_matcher::Matcher;
use annal_rows::{
    Authority, Database, Discarded, HistoryOff, ROOT, Result, Side, TrashId, declined, path, unless,
};

use crate::Tools;

const MAX_GLOBS: usize = 1000;

impl Tools<'_> {
    /// With `glob`, for the folders below the path that have such a name, now and later. Returns
    /// how many changed, or will once what has gone in the trash expires.
    pub fn set_history(
        &self,
        caller: &Caller,
        path: &[u8],
        off: bool,
        glob: Option<&str>,
        authority: Authority,
    ) -> Result<(u64, Option<TrashId>)> {
        let db = self.db();
        let branch = self.branch_to_change()?;
        self.names.require_present(path)?;
        let root = self.names.subject(caller, path)?.root;
        if !root.is_folder() {
            return Err(declined(
                format!("{} is not a folder", path::show(path)),
                "history is turned on and off for folders",
            ));
        }
        if !off && root.ino != ROOT && branch.view.is_off_inside(root.inode.home.folder)? {
            return Err(declined(
                "a folder above it has its history off",
                "turn that one's on, or move this one out of it",
            ));
        }
        let glob = glob.map(|glob| glob.trim_end_matches('/').to_owned());
        let order = HistoryOff {
            branch: branch.id(),
            folder: root.ino,
            glob,
            user: caller.uid,
        };
        let is_same = |other: &Discarded| matches!(other, Discarded::HistoryOff(other) if (other.branch, other.folder, &other.glob) == (order.branch, order.folder, &order.glob));
        if !off || authority == Authority::Passphrase {
            let called_off = db.edit_catalog(|catalog| Ok(catalog.take_from_trash_if(is_same)))?;
            let changed = switch_history(&branch, &order, off)?;
            return Ok((changed.max(called_off as u64), None));
        }
        let folders = for_each_to_switch(&branch, &order, off, |_| Ok(true))?;
        if folders == 0 && order.glob.is_none() {
            return Ok((0, None));
        }
        let expires = db.in_a_week();
        let trashed = db.edit_catalog(|catalog| {
            // A script that gives the order every day must not put it off for ever.
            if let Some((id, _)) = catalog
                .trash
                .iter()
                .find(|(_, trashed)| is_same(&trashed.what))
            {
                return Ok(*id);
            }
            catalog.require_room_in_trash()?;
            Ok(catalog.put_in_trash(Discarded::HistoryOff(order.clone()), expires))
        })?;
        db.sync()?;
        Ok((folders, Some(trashed)))
    }
}

/// Carries out an order, or with `off` unset, its opposite. Returns how many folders changed.
pub fn switch_history(branch: &Branch, order: &HistoryOff, off: bool) -> Result<u64> {
    if let Some(glob) = &order.glob {
        parse_glob(glob)?;
        set_glob(&branch.db, (order.folder, glob.clone()), off)?;
    }
    let changed = for_each_to_switch(branch, order, off, |side| {
        let set = branch
            .writer(Need::Nothing)?
            .set_history(order.user, side.ino, off);
        Ok(unless(Errno::NOENT, set)?.is_some())
    })?;
    branch.db.sync()?;
    Ok(changed)
}

/// Returns for how many folders `switch` said yes.
fn for_each_to_switch(
    branch: &Branch,
    order: &HistoryOff,
    off: bool,
    mut switch: impl FnMut(&Side) -> Result<bool>,
) -> Result<u64> {
    let matcher = order.glob.as_deref().map(parse_glob).transpose()?;
    let (view, _held) = branch.db.freeze(&branch.view)?;
    let Some(inode) = view.linked_inode(order.folder)? else {
        return Ok(0);
    };
    let root = Side {
        name: inode.home.clone(),
        ino: order.folder,
        inode,
    };
    let mut count = 0;
    walk_tree(&branch.db, &view, root, &mut |delta: &Delta| {
        let Some(side) = delta.new.as_ref().filter(|side| side.is_folder()) else {
            return Ok(false);
        };
        let is_meant = matcher
            .as_ref()
            .is_none_or(|glob| !delta.path.is_empty() && glob.is_match(&side.name.name));
        if is_meant && side.inode.history_off.is_some() != off {
            count += u64::from(switch(side)?);
        }
        Ok(matcher.is_some() && !(is_meant && off))
    })?;
    Ok(count)
}

fn parse_glob(glob: &str) -> Result<Matcher> {
    let is_for_a_name = !glob.is_empty() && !glob.contains('/') && glob.len() <= 255;
    let parsed = annal_rows::compile_glob(glob).filter(|_| is_for_a_name);
    parsed.ok_or_else(|| {
        declined(
            format!("{glob:?} is not a pattern for a name"),
            "write one like node_modules or '*.cache'",
        )
    })
}

fn set_glob(db: &Database, rule: (annal_rows::Ino, String), off: bool) -> Result<()> {
    db.edit_catalog(|catalog| {
        if off && catalog.settings.off_globs.len() >= MAX_GLOBS {
            return Err(declined(
                format!("a volume has at most {MAX_GLOBS} such patterns"),
                "give one for a folder higher up",
            ));
        }
        catalog.change_settings(|settings| {
            settings.off_globs.retain(|other| *other != rule);
            if off {
                settings.off_globs.push(rule);
            }
        });
        Ok(())
    })
}
