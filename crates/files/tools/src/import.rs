//! Making a folder mirror an outside tree. It is read into a draft, which is then grafted on.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::ops::Range;

use annal_branch::{Blueprint, Data, Editor, NewStream};
use annal_fs::{Caller, Errno, Kind, MAX_FILE_BYTES, MEMBER_BYTES, Member, MemberSource, Xattrs};
use annal_history::{MAX_PATH_BYTES, Note, Notes, tell};
use annal_rows::acl::Acl;
use annal_rows::{
    Body, Error, Ino, Inode, MAX_TARGET_BYTES, Name, Result, Seen, Side, acl, check_name,
    check_xattr_name, declined, path, xattrs_fit,
};

use crate::graft::Graft;
use crate::{Excludes, Outcome, Selection, Tools};

const BUFFER_BYTES: usize = 1 << 20;
const FOLDERS_REMEMBERED: usize = 4096;
const PROGRESS_EVERY_BYTES: u64 = 4 << 20;
/// An import that is cut short after reading this much leaves what it stored for the next.
const WORTH_RESUMING_BYTES: u64 = 4 << 20;
/// Of the kinds of attributes that a volume cannot hold.
const FOREIGN_XATTRS_TOLD: usize = 20;

/// Why a member was not taken.
enum Trouble {
    Source(io::Error),
    Volume(Error),
}

impl<E: Into<Error>> From<E> for Trouble {
    fn from(error: E) -> Self {
        Self::Volume(error.into())
    }
}

type Taken<T> = std::result::Result<T, Trouble>;

fn unfit(what: &str) -> Trouble {
    Trouble::Source(io::Error::other(what))
}

impl Tools<'_> {
    /// Only for an admin, since it sets owners.
    pub fn import(
        &self,
        caller: &Caller,
        source: &mut dyn MemberSource,
        destination: &[u8],
        selection: &Selection,
        notes: Notes,
    ) -> Result<Outcome> {
        let db = self.db();
        let excludes = Excludes::new(&selection.exclude)?;
        let _no_forgetting = db.erasing.read();
        self.names.require_present(destination)?;
        self.require_undoable(destination, selection)?;
        let packed_before = db.engine.content.new_bytes();
        self.branches()?
            .draft(&self.branch_to_change()?.view, |editor| {
                let old_root = match editor.before.walk(destination)? {
                    Some(entry) if entry.kind != Kind::Folder => return Err(Errno::NOTDIR.into()),
                    entry => entry.map(|entry| entry.ino),
                };
                let mut importer = Importer {
                    roots: (Ino::NONE, old_root),
                    owner: (caller.uid, caller.gid),
                    dry_run: selection.dry_run,
                    editor,
                    source,
                    notes: &mut *notes,
                    folders: HashMap::new(),
                    claimed: HashSet::new(),
                    excludes: &excludes,
                    unreadable: HashSet::new(),
                    unchanged: HashMap::new(),
                    foreign_xattrs: BTreeSet::new(),
                    buffers: [0, 1].map(|_| vec![0; BUFFER_BYTES]),
                    destination,
                    progress: Progress::default(),
                };
                let (root, unreadable) = importer.take_all()?;
                let read_bytes = importer.progress.read_bytes;
                let root = Side {
                    name: Name::default(),
                    ino: root,
                    inode: editor.view.inode(root)?,
                };
                let is_safe = selection.is_confirmed || selection.dry_run;
                let guards_unkept = !is_safe && db.tables.any_off();
                let source = (&editor.view, &root);
                let graft = Graft {
                    caller,
                    source,
                    subject: None,
                    destination,
                    excludes: &excludes,
                    guards_unkept,
                };
                let outcome = self.graft(&graft, selection, notes)?;
                Ok(Outcome {
                    unreadable,
                    read_bytes,
                    stored_bytes: db.engine.content.new_bytes() - packed_before,
                    ..outcome
                })
            })
    }
}

/// A folder in the draft, and the one that was at its path before.
type Folders = (Ino, Option<Ino>);

struct Importer<'a, 'e> {
    editor: &'a mut Editor<'e>,
    source: &'a mut dyn MemberSource,
    notes: Notes<'a>,
    owner: (u32, u32),
    dry_run: bool,
    roots: Folders,
    folders: HashMap<Vec<u8>, Folders>,
    /// The files with several names that a member has been taken to be.
    claimed: HashSet<Ino>,
    excludes: &'a Excludes,
    unreadable: HashSet<Vec<u8>>,
    /// What each unchanged file with several names has become in the draft.
    unchanged: HashMap<Ino, Ino>,
    /// The names of the attributes that were left out.
    foreign_xattrs: BTreeSet<Vec<u8>>,
    buffers: [Vec<u8>; 2],
    destination: &'a [u8],
    progress: Progress,
}

#[derive(Default)]
struct Progress {
    /// With the files that did not have to be read.
    done_bytes: u64,
    told_bytes: u64,
    read_bytes: u64,
}

impl<'e> Importer<'_, 'e> {
    /// Returns the draft's root, and how many members could not be read.
    fn take_all(&mut self) -> Result<(Ino, u64)> {
        // What an unordered source lacks is known only at its end, so it starts from nothing.
        self.roots.0 = match self.roots.1 {
            Some(old) if self.source.is_ordered() => old,
            old => self.imply_folder(None, old)?,
        };
        let broken = |error: io::Error| {
            declined(
                format!("the source cannot be read: {error}"),
                "nothing has changed; check the source",
            )
        };
        let mut members = 0;
        let mut unreadable = 0;
        while let Some(found) = self.source.next().map_err(broken)? {
            let path = found
                .as_ref()
                .map_or_else(|(path, _)| path, |member| &member.path)
                .clone();
            let ends =
                (1..=path.len()).filter(|end| path.get(*end).is_none_or(|byte| *byte == b'/'));
            if ends
                .rev()
                .take(if self.source.is_ordered() {
                    1
                } else {
                    usize::MAX
                })
                .any(|end| self.excludes.covers(&path[..end]))
            {
                continue;
            }
            let size = found.as_ref().map_or(0, |member| member.size);
            let done_after = self
                .progress
                .done_bytes
                .saturating_add(size.saturating_add(MEMBER_BYTES));
            match found
                .map_err(|(_, error)| Trouble::Source(error))
                .and_then(|member| self.take(&member))
            {
                Ok(()) => members += u64::from(!path.is_empty()),
                Err(Trouble::Volume(error)) => return Err(error),
                Err(Trouble::Source(error)) if path.is_empty() || !self.source.is_ordered() => {
                    return Err(broken(io::Error::other(format!(
                        "{}: {error}",
                        path::show(path.get(1..).unwrap_or(b"."))
                    ))));
                }
                Err(Trouble::Source(error)) => {
                    unreadable += 1;
                    self.unreadable.insert(path.clone());
                    tell(
                        self.notes,
                        Note::Unreadable {
                            path,
                            reason: error.to_string(),
                        },
                    )?;
                }
            }
            self.advance_to(done_after)?;
        }
        if members + unreadable == 0 {
            return Err(declined(
                "the source is empty, or all of it is excluded",
                "if it is a disk, see that it is mounted; nothing has changed",
            ));
        }
        Ok((self.roots.0, unreadable))
    }

    fn advance_to(&mut self, done: u64) -> Result<()> {
        self.progress.done_bytes = done;
        if done - self.progress.told_bytes < PROGRESS_EVERY_BYTES {
            return Ok(());
        }
        self.progress.told_bytes = done;
        tell(self.notes, Note::Progress { done, total: 0 })
    }

    fn count_read(&mut self, bytes: u64) -> Result<()> {
        let was_little = self.progress.read_bytes < WORTH_RESUMING_BYTES;
        self.progress.read_bytes += bytes;
        if was_little && self.progress.read_bytes >= WORTH_RESUMING_BYTES && !self.dry_run {
            self.editor.db.begin_import(self.destination)?;
        }
        self.advance_to(self.progress.done_bytes.saturating_add(bytes))
    }

    /// Makes a folder that the source has not described. It stays as it was, if it was there
    /// before.
    fn imply_folder(&mut self, name: Option<&Name>, old: Option<Ino>) -> Result<Ino> {
        let ino = self.editor.new_ino()?;
        let before = &self.editor.before;
        let new = Inode {
            uid: self.owner.0,
            gid: self.owner.1,
            ..Inode::new(Kind::Folder, 0o755, self.editor.now())
        };
        let blueprint = match old {
            Some(ino) => Blueprint::of(
                self.editor.db,
                before,
                &Side {
                    name: Name::default(),
                    ino,
                    inode: before.inode(ino)?,
                },
            )?,
            None => Blueprint {
                inode: new,
                xattrs: Vec::new(),
                data: Data::Unchanged,
            },
        };
        self.editor.create(name, ino, &blueprint).map(|()| ino)
    }

    /// Links are never followed, so no member lands outside the root.
    fn folders_at(&mut self, path: &[u8]) -> Taken<Folders> {
        if let Some(known) = self.folders.get(path) {
            return Ok(*known);
        }
        let mut at = self.roots;
        for name in path::names(path) {
            let old =
                at.1.map_or(Ok(None), |old| self.editor.before.entry(old, name))?;
            let old = old
                .filter(|old| old.kind == Kind::Folder)
                .map(|old| old.ino);
            at = match self.editor.view.entry(at.0, name)? {
                Some(entry) if entry.kind == Kind::Folder => (entry.ino, old),
                Some(_) => return Err(unfit("it is below something that is not a folder")),
                None => (self.imply_folder(Some(&Name::new(at.0, name)), old)?, old),
            };
        }
        if self.folders.len() >= FOLDERS_REMEMBERED {
            self.folders.clear();
        }
        self.folders.insert(path.to_vec(), at);
        Ok(at)
    }

    fn take(&mut self, member: &Member) -> Taken<()> {
        let mut names = path::names(&member.path)
            .chain(path::names(member.same_as.as_deref().unwrap_or_default()));
        names
            .try_for_each(check_name)
            .map_err(|_| unfit("a name in it is .., or is longer than 255 bytes"))?;
        if member.size > MAX_FILE_BYTES
            || member.path.len() > MAX_PATH_BYTES
            || member.target.len() > MAX_TARGET_BYTES
            || member.target.contains(&0)
        {
            return Err(unfit("its size, its path or its target is too large"));
        }
        let Some((parent, name)) = path::split(&member.path) else {
            let root = Side {
                name: Name::default(),
                ino: self.roots.0,
                inode: self.editor.view.inode(self.roots.0)?,
            };
            return if member.kind == Kind::Folder {
                self.take_folder(member, &root.name.clone(), Some(root))
            } else {
                Err(unfit("it is not a folder"))
            };
        };
        let (folder, old_folder) = self.folders_at(parent)?;
        let name = Name::new(folder, name);
        let current = Side::find(&self.editor.view, &name)?;
        if let Some(from) = &member.unchanged_from {
            return Ok(self.take_unchanged(&member.path, from, &name, current)?);
        }
        match (
            member
                .same_as
                .as_ref()
                .map(|first| self.file_at(first))
                .transpose()?,
            member.kind,
        ) {
            (Some(Some(first)), _) => Ok(self.take_link(first, &name, current)?),
            // A folder can be read again under this name, if the first was left out.
            (Some(None), _) if !self.source.is_ordered() => {
                Err(unfit("it is another name of a file that is not there"))
            }
            (_, Kind::Folder) => self.take_folder(member, &name, current),
            _ => {
                let old = match old_folder {
                    Some(old) if old != folder => {
                        Side::find(&self.editor.before, &Name::new(old, &name.name))?
                    }
                    _ => None,
                };
                self.take_file(member, &name, current, old)
            }
        }
    }

    fn clear(&mut self, current: Option<Side>) -> Result<()> {
        if current.as_ref().is_some_and(Side::is_folder) {
            self.folders.clear();
        }
        match current {
            Some(current) => self.editor.remove_tree(current),
            None => Ok(()),
        }
    }

    /// What an earlier member became, unless it was left as it was.
    fn file_at(&self, path: &[u8]) -> Result<Option<Ino>> {
        if self.unreadable.contains(path) || self.excludes.covers(path) {
            return Ok(None);
        }
        let mut at = (self.roots.0, Kind::Folder);
        for name in path::names(path) {
            let Some(entry) = self.editor.view.entry(at.0, name)? else {
                return Ok(None);
            };
            at = (entry.ino, entry.kind);
        }
        Ok((at.1 != Kind::Folder).then_some(at.0))
    }

    fn take_link(&mut self, ino: Ino, name: &Name, current: Option<Side>) -> Result<()> {
        if current.as_ref().is_none_or(|current| current.ino != ino) {
            self.clear(current)?;
            self.editor.link(ino, name)?;
            self.claimed.insert(ino);
        }
        Ok(())
    }

    /// Carries over a file that the source only names. It was at `from` before this import.
    fn take_unchanged(
        &mut self,
        path: &[u8],
        from: &[u8],
        name: &Name,
        current: Option<Side>,
    ) -> Result<()> {
        let before = self.editor.before.clone();
        let mut found = self.roots.1.map(|root| (root, Kind::Folder));
        for step in path::names(from) {
            let Some((folder, _)) = found else { break };
            found = before
                .entry(folder, step)?
                .map(|entry| (entry.ino, entry.kind));
        }
        let Some((old, _)) = found.filter(|(_, kind)| *kind != Kind::Folder) else {
            let reason =
                "the incremental dump only names it, and no earlier import has brought it".into();
            return tell(
                self.notes,
                Note::Skipped {
                    path: path.to_vec(),
                    reason,
                },
            );
        };
        if let Some(ino) = self.unchanged.get(&old) {
            return self.take_link(*ino, name, current);
        }
        let side = Side {
            name: Name::default(),
            ino: old,
            inode: before.named_inode(old)?,
        };
        let blueprint = Blueprint::of(self.editor.db, &before, &side)?;
        let ino = self.editor.new_ino()?;
        self.clear(current)?;
        self.editor.create(Some(name), ino, &blueprint)?;
        if side.inode.has_other_names() {
            self.unchanged.insert(old, ino);
        }
        Ok(())
    }

    fn take_folder(&mut self, member: &Member, name: &Name, current: Option<Side>) -> Taken<()> {
        let kept = current.clone().filter(Side::is_folder);
        let is_current = kept
            .as_ref()
            .is_some_and(|kept| member.stamp != 0 && kept.inode.origin == member.stamp);
        let blueprint = (!is_current).then(|| self.blueprint(member)).transpose()?;
        if self.source.is_ordered() {
            let names = self.source.names().map_err(Trouble::Source)?;
            let mut gone = Vec::new();
            let mut cookie = kept.as_ref().map(|kept| (kept.ino, 0));
            while let Some((folder, after)) = cookie {
                let page =
                    self.editor
                        .db
                        .page(&self.editor.view, folder, after, FOLDERS_REMEMBERED)?;
                cookie = page
                    .get(FOLDERS_REMEMBERED - 1)
                    .map(|(last, ..)| (folder, *last));
                gone.extend(
                    page.into_iter()
                        .filter(|(_, name, _)| names.binary_search(name).is_err())
                        .map(|(_, name, _)| Name { folder, name }),
                );
            }
            for name in gone.iter() {
                self.clear(Side::find(&self.editor.view, name)?)?;
            }
        }
        match (blueprint, kept) {
            (None, _) => {}
            (Some(blueprint), Some(kept)) => self.editor.update(kept.ino, &blueprint)?,
            (Some(blueprint), None) => {
                self.clear(current)?;
                self.editor
                    .create(Some(name), self.editor.new_ino()?, &blueprint)?;
            }
        }
        Ok(())
    }

    /// `old` is what was at its path, if the draft did not start with that.
    fn take_file(
        &mut self,
        member: &Member,
        name: &Name,
        current: Option<Side>,
        old: Option<Side>,
    ) -> Taken<()> {
        let is_own = |side: &&Side| {
            side.inode.kind == member.kind
                && self.source.is_ordered()
                && !self.claimed.contains(&side.ino)
        };
        let kept = current
            .as_ref()
            .filter(is_own)
            .map(|kept| (kept.ino, kept.inode.origin, kept.inode.has_other_names()));
        self.claimed.extend(
            kept.filter(|(.., is_shared)| *is_shared)
                .map(|(ino, ..)| ino),
        );
        if kept.is_some_and(|(_, origin, _)| member.stamp != 0 && origin == member.stamp) {
            return Ok(());
        }
        let reaches_out = |side: &Side| {
            self.editor
                .view
                .has_name_outside(side.ino, &side.inode, self.roots.0)
        };
        let kept = if current.as_ref().map_or(Ok(false), reaches_out)? {
            None
        } else {
            kept
        };
        let mut blueprint = self.blueprint(member)?;
        let mut stream = NewStream::new(self.editor.db, member.size).compressed_harder();
        if member.kind == Kind::File {
            let view = if old.is_some() {
                self.editor.before.clone()
            } else {
                self.editor.view.clone()
            };
            let like = old.as_ref().or(current.as_ref().filter(|_| kept.is_some()));
            let like =
                like.filter(|like| (like.inode.kind, like.inode.size) == (Kind::File, member.size));
            blueprint.data = match (
                self.read_content(member, like.map(|like| (&view, like)), &mut stream)?,
                like,
            ) {
                (true, Some(_)) if kept.is_some() => Data::Unchanged,
                (true, Some(like)) => {
                    let Inode {
                        body,
                        allocated,
                        layouts,
                        ..
                    } = like.inode.clone();
                    blueprint.inode = Inode {
                        body,
                        allocated,
                        layouts,
                        ..blueprint.inode
                    };
                    Data::Of(view, like.ino)
                }
                _ => stream.fill(&mut blueprint.inode),
            };
        }
        match kept {
            Some((ino, ..)) => self.editor.update(ino, &blueprint)?,
            None => {
                self.clear(current)?;
                self.editor
                    .create(Some(name), self.editor.new_ino()?, &blueprint)?;
            }
        }
        Ok(())
    }

    /// Returns true, and stores nothing, if the content is that of `like`.
    fn read_content(
        &mut self,
        member: &Member,
        mut like: Option<Seen>,
        stream: &mut NewStream,
    ) -> Taken<bool> {
        let db = self.editor.db;
        let mut matched = Vec::<Range<u64>>::new();
        let mut end = 0;
        while like.is_some() || !self.dry_run {
            let next = self
                .source
                .read(&mut self.buffers[0])
                .map_err(Trouble::Source)?;
            let [new, old] = &mut self.buffers;
            let (offset, bytes) = next.unwrap_or((end, 0));
            if offset < end || offset.saturating_add(bytes as u64) > member.size {
                return Err(unfit("its data is out of order, or beyond its size"));
            }
            end = offset + bytes as u64;
            if let Some((view, side)) = like {
                let mut has_same = || {
                    let reading = db
                        .plan_read(view, side.ino, offset, bytes)
                        .ok()
                        .filter(|reading| reading.has_no_hole())?;
                    reading
                        .read(&db.engine.content, old)
                        .ok()
                        .map(|size| old[..size] == new[..bytes])
                };
                match next {
                    None if matched
                        .iter()
                        .map(|range| range.end - range.start)
                        .sum::<u64>()
                        == side.inode.allocated =>
                    {
                        return Ok(true);
                    }
                    Some(_) if has_same() == Some(true) => matched.push(offset..end),
                    _ => like = None,
                }
                for range in matched.iter().filter(|_| like.is_none() && !self.dry_run) {
                    let part = &mut old[..(range.end - range.start) as usize];
                    db.read_at(view, side.ino, range.start, part)?;
                    stream.append(range.start, part)?;
                }
            }
            if next.is_none() {
                break;
            } else if like.is_none() && !self.dry_run {
                stream.append(offset, &new[..bytes])?;
            }
            self.count_read(bytes as u64)?;
        }
        Ok(false)
    }

    /// The member's mode and extended attributes, as they would be after setting each on a mount.
    fn attributes(&mut self, member: &Member) -> Taken<(u16, Xattrs)> {
        let mut mode = member.mode & 0o7777;
        let mut xattrs = Xattrs::new();
        for (name, value) in self.source.xattrs().map_err(Trouble::Source)? {
            if check_xattr_name(&name).is_err() {
                if self.foreign_xattrs.len() < FOREIGN_XATTRS_TOLD
                    && self.foreign_xattrs.insert(name.clone())
                {
                    let reason = format!(
                        "a volume cannot hold the attribute {}, here or elsewhere",
                        name.escape_ascii()
                    );
                    tell(
                        self.notes,
                        Note::Skipped {
                            path: member.path.clone(),
                            reason,
                        },
                    )?;
                }
                continue;
            }
            if name == acl::ACCESS || name == acl::DEFAULT {
                // Without its ACL, a file would give the rights of the mask to its whole group.
                let parsed = Acl::parse(&value).map_err(|_| unfit("its ACL is damaged"))?;
                if name == acl::ACCESS {
                    // bsdtar records the owning group's rights where Linux shows the mask.
                    mode = mode & !0o777 | parsed.mode();
                }
                let says_something = if name == acl::ACCESS {
                    parsed.is_extended()
                } else {
                    member.kind == Kind::Folder
                };
                if !says_something {
                    continue;
                }
            }
            xattrs.push((name, value));
        }
        Ok((mode, xattrs))
    }

    fn blueprint(&mut self, member: &Member) -> Taken<Blueprint> {
        let (mode, xattrs) = self.attributes(member)?;
        if !xattrs_fit(&xattrs) {
            return Err(unfit("its extended attributes are too large"));
        }
        let Member {
            uid,
            gid,
            device,
            modified,
            stamp: origin,
            ..
        } = *member;
        let size = if member.kind == Kind::File {
            member.size
        } else {
            member.target.len() as u64
        };
        let new = Inode::new(member.kind, mode, self.editor.now());
        let inode = Inode {
            uid,
            gid,
            device,
            modified,
            accessed: modified,
            origin,
            size,
            body: Body::Inline(member.target.clone()),
            ..new
        };
        Ok(Blueprint {
            inode,
            xattrs,
            data: Data::New(Vec::new()),
        })
    }
}
