//! The edits that turn one tree into another, at a cost that follows their differences.
//!
//! It goes by inode, and guesses nothing: the receiver must end with the very same numbers.

use std::collections::{BTreeSet, HashMap, HashSet};

use annal_fs::{Kind, Time};
use annal_history::Dirty;
use annal_rows::{Body, Database, Ino, Name, ROOT, Result, damaged};

use crate::Access;
use crate::messages::{Edit, MAX_DATA_BYTES, Node, Source};
use crate::pieces::{Piece, pieces};
use crate::sight::{Names, Shown, Sight};

/// A new file of this size may be a copy of one that the receiver has.
const WORTH_A_SEARCH_BYTES: u64 = 256 << 10;
/// The search looks at one file for this many bytes that it may save.
const BYTES_PER_FILE_SEARCHED: u64 = 64;

pub struct Differ<'a> {
    db: &'a Database,
    old: Sight<'a>,
    new: Sight<'a>,
    /// A third tree, whose content the receiver has.
    pub staged: Option<Sight<'a>>,
    /// Whether it has the content of the old one.
    pub reuses_content: bool,
    /// Otherwise no `Data` is made, and its bytes are only counted.
    pub reads_content: bool,
    unread_bytes: u64,
    dirty: Option<Dirty>,
    /// The old names of what has been moved.
    moved: HashSet<Name>,
    /// The files with several names that have been dealt with.
    linked: HashSet<Ino>,
    /// The old tree's large files by size, and how many more would be worth a look.
    large: Option<(HashMap<u64, Shown>, Option<u64>)>,
    edits: u64,
    emit: &'a mut dyn FnMut(Edit) -> Result<()>,
}

impl<'a> Differ<'a> {
    pub fn new(
        db: &'a Database,
        old: Sight<'a>,
        new: Sight<'a>,
        emit: &'a mut dyn FnMut(Edit) -> Result<()>,
    ) -> Self {
        Self {
            db,
            old,
            new,
            staged: None,
            reuses_content: true,
            reads_content: true,
            unread_bytes: 0,
            dirty: None,
            moved: HashSet::new(),
            linked: HashSet::new(),
            large: None,
            edits: 0,
            emit,
        }
    }

    /// With `is_afresh` the receiver has only an empty root. Returns the bytes that were not read.
    pub fn run(mut self, is_afresh: bool) -> Result<u64> {
        self.dirty = Dirty::between(self.db, self.old.view, self.new.view, ROOT)?;
        let no_root = || damaged("a tree has no root");
        let old = self.old.find(ROOT)?.ok_or_else(no_root)?;
        let new = self.new.find(ROOT)?.ok_or_else(no_root)?;
        if is_afresh {
            self.emit(Edit::Clear)?;
            self.put(&new, None, false)?;
        }
        let groups = |sight: &Sight| sight.guest().map(|guest| guest.groups.clone());
        let is_reshaped = groups(&self.old) != groups(&self.new);
        self.revise(&old, &new, is_reshaped)?;
        Ok(self.unread_bytes)
    }

    fn emit(&mut self, edit: Edit) -> Result<()> {
        self.edits += 1;
        (self.emit)(edit)
    }

    /// `is_reshaped` says that rights may differ anywhere below, with no change there.
    fn folder(&mut self, old: Option<&Shown>, new: &Shown, is_reshaped: bool) -> Result<()> {
        let ino = new.side.ino;
        let is_known = !is_reshaped
            && old.is_some_and(|old| old.access == new.access)
            && !self.new.has_only_ways(new);
        let changed = self.dirty.as_ref().filter(|_| is_known).map(|dirty| {
            let ways = self.old.ways_in(ino).chain(self.new.ways_in(ino));
            BTreeSet::from_iter(dirty.names_in(ino).chain(ways).cloned())
        });
        let names = |sight: &Sight, folder| match &changed {
            Some(changed) => Names::these(ino, changed.iter().cloned()),
            None => Names::of(sight, folder),
        };
        if let Some(old) = old {
            let mut names = names(&self.old, old);
            while let Some(name) = names.next(self.db)? {
                self.leave(name)?;
            }
        }
        let mut names = names(&self.new, new);
        while let Some(name) = names.next(self.db)? {
            if let Some(inside) = self.new.at(&name)? {
                stacker::maybe_grow(128 << 10, 2 << 20, || self.arrive(&inside, is_reshaped))?;
            }
        }
        Ok(())
    }

    fn keeps_name(&mut self, name: &Name, ino: Ino) -> Result<bool> {
        Ok(self.new.at(name)?.is_some_and(|new| new.side.ino == ino))
    }

    fn leave(&mut self, name: Name) -> Result<()> {
        let Some(old) = self.old.at(&name)? else {
            return Ok(());
        };
        if self.moved.contains(&name) || self.keeps_name(&name, old.side.ino)? {
            Ok(())
        } else if old.side.is_folder() || self.new.find(old.side.ino)?.is_some() {
            self.emit(Edit::Park(name))
        } else {
            self.emit(Edit::Delete(name))
        }
    }

    fn arrive(&mut self, new: &Shown, is_reshaped: bool) -> Result<()> {
        let ino = new.side.ino;
        let to = &new.side.name;
        let is_first_name = !new.side.inode.has_other_names() || self.linked.insert(ino);
        let Some(old) = self.old.find(ino)? else {
            return match is_first_name {
                true => self.create(new),
                false => self.emit(Edit::Link {
                    ino,
                    to: to.clone(),
                }),
            };
        };
        let is_in_place =
            old.side.name == *to || self.old.at(to)?.is_some_and(|there| there.side.ino == ino);
        if !is_in_place {
            let to = to.clone();
            let edit = match self.name_given_up(&old)? {
                Some(from) => Edit::Move { from, to },
                None => Edit::Link { ino, to },
            };
            self.emit(edit)?;
        }
        if !is_first_name {
            return Ok(());
        }
        let has_new_rules = !is_in_place && self.new.guest().is_some();
        self.revise(&old, new, is_reshaped || has_new_rules)
    }

    fn name_given_up(&mut self, old: &Shown) -> Result<Option<Name>> {
        let ino = old.side.ino;
        for name in self.old.view.names(ino, &old.side.inode) {
            let name = name?;
            if !self.moved.contains(&name)
                && self.old.at(&name)?.is_some()
                && !self.keeps_name(&name, ino)?
            {
                self.moved.insert(name.clone());
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    fn create(&mut self, new: &Shown) -> Result<()> {
        self.put(new, Some(new.side.name.clone()), new.has_content())?;
        if new.side.is_folder() {
            let edits = self.edits;
            self.folder(None, new, true)?;
            // Its entries have given it a new date.
            if self.edits > edits {
                self.put(new, None, false)?;
            }
        } else if new.has_content() {
            self.content(None, new)?;
        }
        Ok(())
    }

    fn revise(&mut self, old: &Shown, new: &Shown, mut is_reshaped: bool) -> Result<()> {
        let before = describe(self.db, &self.old, old)?;
        let mut after = describe(self.db, &self.new, new)?;
        after.born = before.born;
        if new.side.is_folder() {
            let ino = new.side.ino;
            is_reshaped |= self.new.guest().is_some()
                && (before.mode != after.mode
                    || old.side.inode.uid != new.side.inode.uid
                    || self.old.view.rules(ino)? != self.new.view.rules(ino)?);
            let edits = self.edits;
            self.folder(Some(old), new, is_reshaped)?;
            // A merge dates the folders that it changes, and that alone is not worth an offer.
            let is_redated =
                std::mem::replace(&mut after.modified, before.modified) != before.modified;
            if before != after || (is_redated && self.edits > edits) {
                self.put(new, None, false)?;
            }
            return Ok(());
        }
        let sides = [(self.old.view, &old.side), (self.new.view, &new.side)];
        let has_content = old.has_content() != new.has_content()
            || (new.has_content() && !self.db.shares_content(sides[0], sides[1])?);
        if before != after || has_content {
            self.put(new, None, has_content)?;
        }
        if has_content && new.has_content() {
            self.content(Some(old), new)?;
        }
        Ok(())
    }

    fn put(&mut self, new: &Shown, name: Option<Name>, has_content: bool) -> Result<()> {
        let node = Box::new(describe(self.db, &self.new, new)?);
        self.emit(Edit::Put {
            ino: new.side.ino,
            name,
            node,
            has_content,
        })
    }

    fn content(&mut self, old: Option<&Shown>, new: &Shown) -> Result<()> {
        let seen = (self.new.view, &new.side);
        let ino = new.side.ino;
        if let Some(staged) = &mut self.staged
            && let Some(same) = staged.find(ino)?.filter(Shown::has_content)
            && self.db.shares_content((staged.view, &same.side), seen)?
        {
            return self.emit(Edit::Copy {
                offset: 0,
                bytes: new.side.inode.size,
                source: Source::Staged(ino),
                from: 0,
            });
        }
        let like = self.most_alike(old, new)?;
        let db = self.db;
        let old_view = self.old.view;
        let source = like.as_ref().map(|like| (old_view, &like.side));
        pieces(db, source, seen, &mut |piece| match piece {
            Piece::Shared {
                offset,
                bytes,
                from,
            } => self.emit(Edit::Copy {
                offset,
                bytes,
                source: Source::Old(source.expect("it shares with something").1.ino),
                from,
            }),
            Piece::New(range) if !self.reads_content => {
                self.unread_bytes += range.end - range.start;
                Ok(())
            }
            Piece::New(range) => {
                for offset in range.clone().step_by(MAX_DATA_BYTES) {
                    let mut bytes = vec![0; MAX_DATA_BYTES.min((range.end - offset) as usize)];
                    db.read_at(seen.0, ino, offset, &mut bytes)?;
                    self.emit(Edit::Data { offset, bytes })?;
                }
                Ok(())
            }
        })
    }

    /// Of the receiver's files: its earlier self, what had its name, or one of its size.
    fn most_alike(&mut self, old: Option<&Shown>, new: &Shown) -> Result<Option<Shown>> {
        let size = new.side.inode.size;
        if !self.reuses_content || matches!(new.side.inode.body, Body::Inline(_)) {
            return Ok(None);
        }
        let earlier = match old {
            Some(old) => Some(old.clone()),
            None => self.old.at(&new.side.name)?,
        };
        let earlier =
            earlier.filter(|earlier| earlier.has_content() && earlier.side.inode.size > 0);
        if earlier.is_some() || new.side.inode.allocated < WORTH_A_SEARCH_BYTES {
            return Ok(earlier);
        }
        let worth = new.side.inode.allocated / BYTES_PER_FILE_SEARCHED;
        let is_searched =
            |(_, looked): &(_, Option<u64>)| looked.is_none_or(|looked| looked * 2 > worth);
        if !self.large.as_ref().is_some_and(is_searched) {
            let mut large = HashMap::new();
            let mut looked = 0;
            self.old.visit_files(self.db, |file| {
                if file.side.inode.allocated >= WORTH_A_SEARCH_BYTES {
                    large.insert(file.side.inode.size, file);
                }
                looked += 1;
                looked < worth
            })?;
            self.large = Some((large, (looked >= worth).then_some(looked)));
        }
        Ok(self
            .large
            .as_ref()
            .and_then(|(large, _)| large.get(&size).cloned()))
    }
}

fn describe(db: &Database, sight: &Sight, Shown { side, access }: &Shown) -> Result<Node> {
    let inode = &side.inode;
    let mut node = Node {
        kind: inode.kind,
        access: *access,
        is_of_another: matches!(access, Access::Owned | Access::Writable)
            && sight.is_of_another(side),
        mode: inode.mode,
        device: inode.device,
        size: 0,
        modified: Time::default(),
        born: inode.born,
        target: Vec::new(),
        xattrs: Vec::new(),
    };
    if *access == Access::Stub {
        return Ok(node);
    }
    node.modified = inode.modified;
    node.xattrs = db.xattrs((sight.view, side))?;
    match (inode.kind, &inode.body) {
        (Kind::File, _) => node.size = inode.size,
        (Kind::Symlink, Body::Inline(target)) => node.target = target.clone(),
        _ => {}
    }
    Ok(node)
}
