//! What has happened below a folder, for `log`.

use annal_env::WallNanos;
use annal_fs::{Caller, Errno, Kind};
use serde::{Deserialize, Serialize};

use super::VersionInfo;
use crate::compare::Delta;
use crate::error::unless;
use crate::present::acl::{READ, SEARCH};
use crate::rows::{Change, Moment, Name, Seq, View};
use crate::{Files, Result, path};

const MOMENTS_PER_PAGE: Seq = 256;
/// Bounds the memory that one page takes, when a large transaction is in it.
const CHANGES_PER_PAGE: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Save,
    Mkdir,
    Delete,
    Rename,
    Attr,
}

/// Paths are from the volume's root.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FolderChange {
    pub time: WallNanos,
    pub user: u32,
    pub action: Action,
    pub path: Vec<u8>,
    /// For a rename.
    pub from: Option<Vec<u8>>,
    /// What follows the marker to name the moment just after it.
    pub moment: String,
}

impl Files {
    /// Whether a path names a folder, at the moment that it names.
    pub fn is_folder(&self, caller: &Caller, path: &[u8]) -> bool {
        self.subject(caller, path).is_ok_and(|subject| subject.root.is_folder())
    }

    /// Offers the changes below a folder, newest first, as far back as every moment is kept.
    pub fn changes(&self, caller: &Caller, path: &[u8], accept: &mut dyn FnMut(FolderChange) -> bool) -> Result<()> {
        let volume = self.volume();
        if volume.engine.log.is_writable() {
            volume.settle_all()?;
        }
        let subject = self.subject(caller, path)?;
        subject.require_readable(caller, subject.root.ino, &subject.root.inode)?;
        let (view, mut end) = (&subject.view, subject.view.until());
        while end > volume.catalog.read().kept.horizon {
            let (start, mut page) = (end.saturating_sub(MOMENTS_PER_PAGE), std::collections::VecDeque::new());
            for row in volume.tables.moments(start + 1) {
                let (seq, mut moment) = row?;
                if seq > end {
                    break;
                } else if view.at(seq).top().branch == moment.branch {
                    page.extend(
                        std::mem::take(&mut moment.changes).into_iter().map(|change| (seq, moment.clone(), change)),
                    );
                    page.drain(..page.len().saturating_sub(CHANGES_PER_PAGE));
                }
            }
            for (seq, moment, change) in page.into_iter().rev() {
                let Some(_held) = unless(Errno::STALE, volume.hold(&view.at(seq - 1)))? else { return Ok(()) };
                let described = self.describe_change(caller, &subject, seq, &moment, &change);
                let described = unless(Errno::ACCESS, unless(Errno::NOENT, described))?.flatten().flatten();
                if described.is_some_and(|change| !accept(change)) {
                    return Ok(());
                }
            }
            end = start;
        }
        Ok(())
    }

    fn describe_change(
        &self,
        caller: &Caller,
        subject: &super::subject::Subject,
        seq: Seq,
        moment: &Moment,
        change: &Change,
    ) -> Result<Option<FolderChange>> {
        let (before, after) = (subject.view.at(seq - 1), subject.view.at(seq));
        let has_version = |name: &Name| {
            let key =
                after.tables.name_key(crate::rows::Table::Event, name.folder, &name.name).on(moment.branch).number(seq);
            Ok::<_, crate::Error>(after.tables.history.get(&key)?.is_some())
        };
        let (action, view, name, from) = match change {
            Change::Linked(ino, name) if after.inode(*ino)?.kind == Kind::Folder => {
                (Action::Mkdir, &after, name.clone(), None)
            }
            // A file that was created open is told of when it is saved.
            Change::Linked(ino, name) if has_version(name)? && !self.saves_too(seq, *ino)? => {
                (Action::Save, &after, name.clone(), None)
            }
            Change::Saved(ino) => (Action::Save, &after, after.inode(*ino)?.home, None),
            Change::Attributes(ino) if after.inode(*ino)?.written != seq => {
                (Action::Attr, &after, after.inode(*ino)?.home, None)
            }
            Change::Unlinked(_, name)
                if after.get(after.tables.name_key(crate::rows::Table::Entry, name.folder, &name.name))?.is_none() =>
            {
                (Action::Delete, &before, name.clone(), None)
            }
            Change::Renamed { from, to, .. } => (Action::Rename, &after, to.clone(), Some(from)),
            _ => return Ok(None),
        };
        // The folder may have had another path then, or another folder this one's.
        let place = |view: &View, name: &Name| {
            let (path, chain) = (view.path_to(name)?, view.ancestry(name.folder)?);
            let own = chain
                .iter()
                .any(|(ino, _)| *ino == subject.root.ino)
                .then(|| view.path_of(subject.root.ino))
                .transpose()?;
            let rest =
                path::below(&path, own.as_ref().unwrap_or(&subject.path)).map(|rest| [&subject.path, rest].concat());
            view.require_reach(caller, name.folder, READ | SEARCH)?;
            unless(
                Errno::NOENT,
                self.volume().present_of(subject.view.branch()).require_reach(caller, name.folder, READ | SEARCH),
            )?;
            let is_inside = rest.is_some() && chain.iter().all(|(_, folder)| folder.history_off.is_none());
            Ok::<_, crate::Error>((is_inside, rest.unwrap_or(path)))
        };
        let ((is_inside, path), from) = (place(view, &name)?, from.map(|from| place(&before, from)).transpose()?);
        let counts = is_inside || from.as_ref().is_some_and(|(was_inside, _)| *was_inside);
        let (from, spelling) = (from.map(|(_, path)| path), self.past.spell_moment(&after));
        Ok(counts.then_some(FolderChange {
            time: moment.time,
            user: moment.user,
            action,
            path,
            from,
            moment: spelling,
        }))
    }

    /// Whether a small transaction both made a file and saved it.
    fn saves_too(&self, seq: Seq, ino: crate::rows::Ino) -> Result<bool> {
        let first = self.volume().tables.moments(seq).next().transpose()?;
        Ok(first.is_some_and(|(_, moment)| moment.changes.contains(&Change::Saved(ino))))
    }

    /// Offers the last version of each name that is gone from a folder or from the folders below it, with its path.
    pub fn deleted(
        &self,
        caller: &Caller,
        path: &[u8],
        accept: &mut dyn FnMut(Vec<u8>, VersionInfo) -> bool,
    ) -> Result<()> {
        let (subject, marker) = (self.subject(caller, path)?, self.past.options.marker.as_deref());
        if !subject.root.is_folder() {
            return Err(Errno::NOTDIR.into());
        }
        let (view, present) = (&subject.view, self.volume().present_of(subject.view.branch()));
        let walked = self.volume().walk_tree(view, subject.root.clone(), &mut |delta: &Delta| {
            let Some(folder) = delta.new.as_ref().filter(|side| side.is_folder() && !subject.lacks(side)) else {
                return Ok(false);
            };
            if unless(Errno::ACCESS, subject.require_readable(caller, folder.ino, &folder.inode))?.is_none() {
                return Ok(false);
            }
            let mut goes_on = true;
            self.past.list_all(caller, view, &view.path_of(folder.ino)?, 0, &mut |name, _, version, item| {
                let is_elsewhere = subject.window.is_none()
                    && present
                        .linked_inode(item.ino)?
                        .is_some_and(|inode| inode.kind == Kind::Folder || inode.written == version.save.written);
                if view.entry(folder.ino, name)?.is_none() && !is_elsewhere {
                    let gone = path::join(&[path, &delta.path].concat(), name);
                    let opening =
                        marker.map(|marker| [&gone, marker, format!("v{}", version.number).as_bytes()].concat());
                    let (save, size) = (version.save, item.view.named_inode(item.ino)?.size);
                    goes_on = accept(
                        gone,
                        VersionInfo {
                            number: version.number,
                            time: save.time,
                            kind: item.kind,
                            size,
                            user: save.user,
                            path: opening,
                        },
                    );
                }
                Ok(goes_on)
            })?;
            if goes_on { Ok(true) } else { Err(Errno::INTR.into()) }
        });
        unless(Errno::INTR, walked).map(drop)
    }
}
