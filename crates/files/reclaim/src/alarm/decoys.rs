//! Files that nothing should change.
//!
//! Each is compared with what it was, so it makes no difference how it was changed, or how much
//! else happened meanwhile.

use std::collections::BTreeMap;

use annal_fs::{Errno, Kind};
use annal_rows::{BranchId, Decoy, Ino, Name, Result, Seq, declined, unless};

use super::pairs::Recent;
use super::{Cause, Watchman};

const MAX_DECOYS: usize = 256;

impl Watchman {
    /// The file that has a name now, and when it was written.
    pub(super) fn content_at(&self, branch: BranchId, name: &Name) -> Result<Option<(Ino, Seq)>> {
        self.db.read(&self.db.present_of(branch), |view| {
            let Some(entry) = view
                .entry(name.folder, &name.name)?
                .filter(|entry| entry.kind == Kind::File)
            else {
                return Ok(None);
            };
            Ok(Some((entry.ino, view.named_inode(entry.ino)?.written)))
        })
    }

    pub fn add_decoy(&self, branch: BranchId, name: Name) -> Result<()> {
        let _no_look = self.state.lock();
        // A later write must not join the one that is noted here.
        self.db.close_moment();
        let content = self.content_at(branch, &name)?;
        if content.is_none() {
            return Err(declined(
                "a decoy must be a file that exists",
                "make one with a tempting name, such as passwords.txt",
            ));
        }
        self.db.edit_catalog(|catalog| {
            if catalog.protection.decoys.len() >= MAX_DECOYS {
                return Err(declined(
                    format!("a volume has at most {MAX_DECOYS} decoys"),
                    "remove some with --remove",
                ));
            }
            catalog.change_protection(|protection| {
                protection
                    .decoys
                    .retain(|decoy| (decoy.branch, &decoy.name) != (branch, &name));
                protection.decoys.push(Decoy {
                    branch,
                    name,
                    content,
                });
            });
            Ok(())
        })?;
        self.db.sync()
    }

    pub fn remove_decoy(&self, branch: BranchId, name: &Name) -> Result<()> {
        // What has been done to it so far still counts.
        self.look()?;
        if !self.drop_decoys(|decoy| (decoy.branch, &decoy.name) == (branch, name))? {
            return Err(declined("it is not a decoy", "`annal alarm` lists them"));
        }
        self.db.sync()
    }

    /// Returns whether there were any.
    pub(super) fn drop_decoys(&self, goes: impl Fn(&Decoy) -> bool) -> Result<bool> {
        if !self.db.catalog().protection.decoys.iter().any(&goes) {
            return Ok(false);
        }
        self.db.edit_catalog(|catalog| {
            catalog.change_protection(|protection| protection.decoys.retain(|decoy| !goes(decoy)));
            Ok(true)
        })
    }

    /// They were as they should be at `last_seen`.
    pub(super) fn check_decoys(
        &self,
        recent: &BTreeMap<BranchId, Recent>,
        last_seen: Seq,
    ) -> Result<()> {
        let decoys = self.db.catalog().protection.decoys.clone();
        for decoy in decoys {
            let Decoy { branch, name, .. } = &decoy;
            if !self.db.catalog().is_live(*branch) {
                self.drop_decoys(|other| *other == decoy)?;
                continue;
            }
            let content = self.content_at(*branch, name)?;
            if content == decoy.content {
                continue;
            }
            if self.db.catalog().protection.alarm.is_none()
                && let Some((ino, written)) = decoy.content
            {
                let act = recent.get(branch).and_then(|recent| recent.last_at(name));
                // The start of the program's run is best, if the decoy was there by then.
                let mut moments = act
                    .iter()
                    .flat_map(|act| [act.actor.began, act.before])
                    .chain([last_seen]);
                let has_it = |seq: &Seq| {
                    let inode = unless(
                        Errno::NOENT,
                        self.db.present_of(*branch).at(*seq).inode(ino),
                    );
                    inode.is_ok_and(|inode| inode.is_some_and(|inode| inode.written == written))
                };
                self.raise(Cause {
                    branch: *branch,
                    before: moments.find(has_it).unwrap_or(written),
                    program: act
                        .and_then(|act| act.actor.program.as_deref())
                        .map(Into::into),
                    user: act.map_or(0, |act| act.actor.user),
                    is_decoy: true,
                })?;
            }
            self.db.edit_catalog(|catalog| {
                catalog.change_protection(|protection| {
                    for own in protection.decoys.iter_mut().filter(|own| **own == decoy) {
                        own.content = content;
                    }
                });
                Ok(())
            })?;
        }
        Ok(())
    }
}
