//! Snapshots and branches of what a mount shows, and switching its folders' history.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use annal_fs::{Caller, Errno, Kind};

use crate::bulk::Editor;
use crate::catalog::Standing;
use crate::compare::{Delta, Side};
use crate::engine::Need;
use crate::error::declined;
use crate::rows::{Change, Entry, Ino, Inode, MAIN, NOW, ROOT, View};
use crate::{Files, Result, path};

const MAX_GLOBS: usize = 1000;

impl Files {
    pub fn create_snapshot(&self, name: &str) -> Result<()> {
        self.volume().create_snapshot(self.branch_to_change()?, name)
    }

    /// From a moment, or else from what this shows. After `lasts`, it is deleted once it is not in use.
    pub fn create_branch(
        &self,
        caller: &Caller,
        name: &str,
        from: Option<&str>,
        lasts: Option<Duration>,
    ) -> Result<()> {
        self.add_branch(caller, name, from, lasts, &self.volume().erasing.read())
    }

    /// For a client's changes that came too late. Gives `EAGAIN` while a path is being forgotten, since that waits for
    /// the client.
    pub fn create_branch_for_unsent(&self, author: u32, name: &str, from: Option<u64>) -> Result<()> {
        let no_forgetting = self.volume().erasing.try_read().ok_or(Errno::AGAIN)?;
        let add = |from: Option<String>| {
            self.add_branch(&Caller::new(author, author, Vec::new()), name, from.as_deref(), None, &no_forgetting)
        };
        // On any other state the changes may not fit, so only the moment's being gone is a reason to take one.
        let is_kept = |moment: &u64| self.volume().require_kept(&self.past.base.at(*moment)).is_ok();
        match add(from.filter(is_kept).map(|moment| format!("={moment}"))) {
            Err(crate::Error::Declined { .. }) => add(None),
            added => added,
        }
    }

    fn add_branch(
        &self,
        caller: &Caller,
        name: &str,
        from: Option<&str>,
        lasts: Option<Duration>,
        _no_forgetting: &parking_lot::RwLockReadGuard<()>,
    ) -> Result<()> {
        let (volume, base, name) = (self.volume(), &self.past.base, self.volume().check_name(name)?);
        let from = from.map_or(Ok(base.clone()), |moment| volume.moment(base, moment))?;
        // Only the rules of main would cap it, and not those that its parent has been given since.
        if caller.guest.is_some() && from.branch() != MAIN && from.until() != NOW {
            return Err(declined(
                "only an admin may branch from the past of a branch other than main",
                "branch from its present",
            ));
        }
        volume.engine.log.require_writable()?;
        volume.settle_all()?;
        let ((from, _held), now) = (volume.freeze(&from)?, volume.engine.log.env().wall());
        let times = (
            now,
            lasts.map(|lasts| {
                volume.latest_likely_time().saturating_add(lasts.as_nanos().try_into().unwrap_or(i64::MAX))
            }),
        );
        // One that needs its gaps closed first stays hidden until they are.
        let standing = if from.may_have_gaps() { Standing::Draft } else { Standing::Named(name.clone()) };
        let mut at_rest = volume.state.lock();
        let id = volume.edit_catalog(|catalog| {
            catalog.require_free(&name).and_then(|()| catalog.add_branch(&from, standing, times))
        })?;
        // Counting the files of a past moment would take a walk, so it starts from the number that there is now.
        let inodes = at_rest.inodes_on(from.branch());
        at_rest.set_census(id, inodes);
        drop(at_rest);
        if from.may_have_gaps() {
            let closed =
                volume.bulk(&volume.present_of(id), caller.uid, Need::Rows, |editor| close_gaps(editor, &from));
            let _at_rest = volume.state.lock();
            volume.edit_catalog(|catalog| {
                let named = closed.and_then(|_| catalog.require_free(&name));
                let standing = if named.is_ok() { Standing::Named(name) } else { Standing::Deleted };
                catalog.change_branch(id, |branch| branch.standing = standing);
                Ok(named)
            })??;
        }
        volume.sync()
    }

    /// With `glob`, for the folders below the path that have such a name, now and later. Returns how many changed.
    pub fn set_history(&self, caller: &Caller, path: &[u8], off: bool, glob: Option<&str>) -> Result<u64> {
        let (volume, view) = (self.volume(), self.branch_to_change()?);
        self.require_present(path)?;
        let subject = self.subject(caller, path)?;
        let root = &subject.root;
        if !root.is_folder() {
            return Err(declined(
                format!("{} is not a folder", path::show(path)),
                "history is turned on and off for folders",
            ));
        }
        if !off && root.ino != ROOT && view.is_off_inside(root.inode.home.folder)? {
            return Err(declined(
                "a folder above it has its history off",
                "turn that one's on, or move this one out of it",
            ));
        }
        let matcher = glob.map(|glob| self.set_glob(root.ino, glob, off)).transpose()?;
        let mut changed = 0;
        volume.walk_tree(&subject.view, root.clone(), &mut |delta: &Delta| {
            let Some(Side { name, ino, inode }) = delta.new.as_ref().filter(|side| side.is_folder()) else {
                return Ok(false);
            };
            let is_meant = matcher
                .as_ref()
                .is_none_or(|glob| !delta.path.is_empty() && glob.is_match(OsStr::from_bytes(&name.name)));
            if is_meant && inode.history_off.is_some() != off {
                let set = volume.writer(view, Need::Nothing)?.set_history(caller.uid, *ino, off);
                changed += u64::from(crate::error::unless(Errno::NOENT, set)?.is_some());
            }
            Ok(matcher.is_some() && !(is_meant && off))
        })?;
        volume.sync().map(|()| changed)
    }

    fn set_glob(&self, folder: Ino, glob: &str, off: bool) -> Result<globset::GlobMatcher> {
        let glob = glob.trim_end_matches('/');
        let parsed =
            globset::Glob::new(glob).ok().filter(|_| !glob.is_empty() && !glob.contains('/') && glob.len() <= 255);
        let parsed = parsed.ok_or_else(|| {
            declined(format!("{glob:?} is not a pattern for a name"), "write one like node_modules or '*.cache'")
        })?;
        let (rule, _at_rest) = ((folder, glob.to_owned()), self.volume().state.lock());
        self.volume().edit_catalog(|catalog| {
            if off && catalog.settings.off_globs.len() >= MAX_GLOBS {
                return Err(declined(
                    format!("a volume has at most {MAX_GLOBS} such patterns"),
                    "give one for a folder higher up",
                ));
            }
            catalog.change_settings(|settings| {
                settings.off_globs.retain(|other| *other != rule);
                settings.off_globs.extend(off.then_some(rule));
            });
            Ok(parsed.compile_matcher())
        })
    }
}

/// Puts an empty folder in the place of each whose history was off, since only scraps are left of what it held.
fn close_gaps(editor: &mut Editor, from: &View) -> Result<()> {
    let at_rest = editor.volume.state.lock();
    let folders = from.off_folders().collect::<Result<Vec<_>>>()?;
    drop(at_rest);
    for ino in folders {
        let Some(old) = from.linked_inode(ino)? else { continue };
        if ino == ROOT {
            return Err(declined(
                "the whole volume's history was off at that moment",
                "branch from a snapshot, or from now",
            ));
        } else if from.is_off_inside(old.home.folder)? {
            continue;
        }
        let blueprint = editor.volume.blueprint(from, &Side { name: old.home.clone(), ino, inode: old.clone() })?;
        editor.step(|transaction, _| {
            transaction.replace_entry(&old.home, Some(Entry { ino, kind: Kind::Folder, renamed: false }), None)?;
            transaction.put_inode(ino, &Inode { links: 0, ..old.clone() });
            transaction.changes.push(Change::Unlinked(ino, old.home.clone()));
            Ok(())
        })?;
        editor.create(Some(&old.home), editor.new_ino()?, &blueprint)?;
    }
    Ok(())
}
