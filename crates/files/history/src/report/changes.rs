//! What has happened below a folder, for `log`.

use annal_env::WallNanos;
use annal_fs::{Caller, Errno, Kind};
use annal_rows::acl::{READ, SEARCH};
use annal_rows::{
    Attribution, Change, Error, Ino, Moment, Name, ROOT, Result, Seq, Table, View, path, unless,
};
use serde::{Deserialize, Serialize};

use crate::Namespace;

const MOMENTS_PER_PAGE: u64 = 256;
/// Bounds the memory that one page takes, when a large transaction is in it.
const CHANGES_PER_PAGE: usize = 100_000;
/// Of a file with several.
const NAMES_DESCRIBED: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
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
    pub by: Attribution,
    pub kind: ChangeKind,
    pub path: Vec<u8>,
    /// For a rename.
    pub from: Option<Vec<u8>>,
    /// What follows the marker to name the moment just after it.
    pub moment: String,
}

/// The folder whose changes are asked for.
pub struct WatchedFolder<'a> {
    pub view: &'a View,
    /// If set, it is followed to other paths, and a rename may name a path that is not below it.
    pub ino: Option<Ino>,
    pub path: &'a [u8],
}

impl Namespace {
    /// Whether a path names a folder, at the moment that it names.
    pub fn is_folder(&self, caller: &Caller, path: &[u8]) -> bool {
        self.subject(caller, path)
            .is_ok_and(|subject| subject.root.is_folder())
    }

    /// Offers the changes below a folder, newest first, as far back as every moment is kept.
    pub fn changes(
        &self,
        caller: &Caller,
        path: &[u8],
        accept: &mut dyn FnMut(FolderChange) -> bool,
    ) -> Result<()> {
        let db = &self.db;
        self.history.settle_all()?;
        let subject = self.subject(caller, path)?;
        subject.require_readable(caller, subject.root.ino, &subject.root.inode)?;
        let view = &subject.view;
        let mut end = subject.view.until();
        while end > db.catalog().kept.horizon {
            let start = end.saturating_sub(MOMENTS_PER_PAGE);
            let mut page = std::collections::VecDeque::new();
            for row in db.tables.moments(start + 1) {
                let (seq, mut moment) = row?;
                if seq > end {
                    break;
                } else if view.at(seq).top().branch == moment.branch {
                    page.extend(
                        std::mem::take(&mut moment.changes)
                            .into_iter()
                            .map(|change| (seq, moment.clone(), change)),
                    );
                    page.drain(..page.len().saturating_sub(CHANGES_PER_PAGE));
                }
            }
            for (seq, moment, change) in page.into_iter().rev() {
                let Some(_held) = unless(Errno::STALE, db.hold(&view.at(seq - 1)))? else {
                    return Ok(());
                };
                let folder = WatchedFolder {
                    view,
                    ino: Some(subject.root.ino),
                    path: &subject.path,
                };
                if !self
                    .describe_change(caller, &folder, (seq, &moment, &change))?
                    .into_iter()
                    .all(|(change, _)| accept(change))
                {
                    return Ok(());
                }
            }
            end = start;
        }
        Ok(())
    }

    /// What a change means to a caller who follows a folder, each with its inode. A file's has one
    /// for each name.
    pub fn describe_change(
        &self,
        caller: &Caller,
        folder: &WatchedFolder,
        (seq, moment, change): (Seq, &Moment, &Change),
    ) -> Result<Vec<(FolderChange, Ino)>> {
        Ok(unless(
            Errno::NOENT,
            self.describe_kept_change(caller, folder, (seq, moment, change)),
        )?
        .unwrap_or_default())
    }

    fn describe_kept_change(
        &self,
        caller: &Caller,
        folder: &WatchedFolder,
        (seq, moment, change): (Seq, &Moment, &Change),
    ) -> Result<Vec<(FolderChange, Ino)>> {
        let before = folder.view.at(seq - 1);
        let after = folder.view.at(seq);
        let has_version = |name: &Name| {
            let key = after
                .tables
                .name_key(Table::Event, name.folder, &name.name)
                .on(moment.branch)
                .number(seq);
            Ok::<_, Error>(after.tables.history.get(&key)?.is_some())
        };
        let names = |ino: Ino| {
            after
                .names(ino, &after.inode(ino)?)
                .take(NAMES_DESCRIBED)
                .collect::<Result<Vec<_>>>()
        };
        let arrival = |ino: Ino| {
            Ok::<_, Error>(if after.inode(ino)?.kind == Kind::Folder {
                ChangeKind::Mkdir
            } else {
                ChangeKind::Save
            })
        };
        let is_exchange = |from: &Name, to: &Name| {
            let at = |view: &View, name: &Name| {
                unless(Errno::NODATA, view.entry(name.folder, &name.name))
                    .map(|entry| entry.flatten().map(|entry| entry.ino))
            };
            Ok::<_, Error>(at(&after, from)?.is_some() && at(&after, from)? == at(&before, to)?)
        };
        let (kind, view, names, from) = match change {
            Change::Linked(ino, name) if arrival(*ino)? == ChangeKind::Mkdir => {
                (ChangeKind::Mkdir, &after, vec![name.clone()], None)
            }
            // A file that was created open is told of when it is saved.
            Change::Linked(ino, name) if has_version(name)? && !self.saves_too(seq, *ino)? => {
                (ChangeKind::Save, &after, vec![name.clone()], None)
            }
            Change::Saved(ino) => (ChangeKind::Save, &after, names(*ino)?, None),
            // So are the attributes that it gets before that.
            Change::Attributes(ino)
                if after.inode(*ino)?.written != seq
                    && (*ino == ROOT || after.has_events(&after.inode(*ino)?.home)?) =>
            {
                (ChangeKind::Attr, &after, names(*ino)?, None)
            }
            Change::Unlinked(_, name)
                if after
                    .get(after.tables.name_key(Table::Entry, name.folder, &name.name))?
                    .is_none() =>
            {
                (ChangeKind::Delete, &before, vec![name.clone()], None)
            }
            Change::Renamed { ino, .. } if Some(*ino) == folder.ino => return Ok(Vec::new()),
            // Half of an exchange replaces what had the name, which has not gone the way of a
            // rename.
            Change::Renamed { ino, from, to } if is_exchange(from, to)? => {
                (arrival(*ino)?, &after, vec![to.clone()], None)
            }
            Change::Renamed { from, to, .. } => {
                (ChangeKind::Rename, &after, vec![to.clone()], Some(from))
            }
            _ => return Ok(Vec::new()),
        };
        let mut described = Vec::new();
        for name in names {
            let from = from
                .map(|from| self.place(caller, folder, &before, from))
                .transpose()?;
            let (kind, (is_inside, path), from) =
                match (self.place(caller, folder, view, &name)?, from) {
                    (Some((is_inside, to)), Some(Some((was_inside, from)))) => {
                        (kind, (is_inside || was_inside, to), Some(from))
                    }
                    // To whoever cannot see one end of a rename, it is an arrival or a deletion.
                    (Some(to), Some(None)) => (arrival(change.ino())?, to, None),
                    (None, Some(Some(from))) => (ChangeKind::Delete, from, None),
                    (Some(to), None) => (kind, to, None),
                    (None, _) => continue,
                };
            let time = moment.time;
            let user = moment.user;
            if is_inside {
                described.push((
                    FolderChange {
                        time,
                        user,
                        by: self.db.attribution(moment.action)?,
                        kind,
                        path,
                        from,
                        moment: self.spell_moment(&after),
                    },
                    change.ino(),
                ));
            }
        }
        Ok(described)
    }

    /// Whether a name was inside a folder, and its path; or `None` if it is not to be shown. The
    /// folder may have had another path then, or another folder this one's.
    pub(super) fn place(
        &self,
        caller: &Caller,
        folder: &WatchedFolder,
        view: &View,
        name: &Name,
    ) -> Result<Option<(bool, Vec<u8>)>> {
        if name.name.is_empty() {
            return Ok(path::names(folder.path)
                .next()
                .is_none()
                .then(|| (true, folder.path.to_vec())));
        }
        let path = view.path_to(name)?;
        let chain = view.ancestry(name.folder)?;
        let depth = chain.iter().position(|(ino, _)| Some(*ino) == folder.ino);
        let own = depth
            .map(|depth| view.path_of(chain[depth].0))
            .transpose()?;
        let rest = path::below(&path, own.as_deref().unwrap_or(folder.path));
        let is_inside =
            rest.is_some() && chain.iter().all(|(_, above)| above.history_off.is_none());
        // Each name that is shown takes the right to list its folder, then and now.
        let shown = rest.map_or(1, |rest| path::names(rest).count().max(1));
        let present = self.db.present_of(folder.view.branch());
        let may_list = chain
            .iter()
            .take(shown)
            .filter(|_| !caller.is_root())
            .try_for_each(|(ino, _)| {
                view.require_reach(caller, *ino, READ | SEARCH)?;
                unless(
                    Errno::NOENT,
                    present.require_reach(caller, *ino, READ | SEARCH),
                )
                .map(drop)
            });
        let path = rest.map_or(path.clone(), |rest| [folder.path, rest].concat());
        Ok(unless(Errno::ACCESS, may_list)?
            .filter(|()| is_inside || folder.ino.is_some())
            .map(|()| (is_inside, path)))
    }

    /// Whether a small transaction both made a file and saved it.
    fn saves_too(&self, seq: Seq, ino: Ino) -> Result<bool> {
        let first = self.db.tables.moments(seq).next().transpose()?;
        Ok(first.is_some_and(|(_, moment)| moment.changes.contains(&Change::Saved(ino))))
    }
}
