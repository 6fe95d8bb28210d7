//! The part of a tree that a replica has.

use std::collections::{BTreeSet, HashMap, HashSet};

use annal_fs::{Guest, Kind, Rights};
use annal_rows::{Database, Ino, Judge, Name, ROOT, Result, Side, View};

use crate::Access;

const FOLDERS_REMEMBERED: usize = 1 << 14;

#[derive(Clone)]
pub struct Shown {
    pub side: Side,
    pub access: Access,
}

impl Shown {
    pub fn has_content(&self) -> bool {
        self.side.inode.kind == Kind::File && self.access != Access::Stub
    }
}

pub struct Sight<'a> {
    pub view: &'a View,
    /// `None` in the replica itself.
    pinned: Option<Pinned<'a>>,
}

struct Pinned<'a> {
    roots: &'a BTreeSet<Ino>,
    /// Those, and the folders above them.
    leading: HashSet<Ino>,
    /// For each folder above one, the names in it that lead there.
    ways: HashMap<Ino, BTreeSet<Vec<u8>>>,
    guest: Option<&'a Guest>,
    judge: Option<Judge<'a>>,
    folders: HashMap<Ino, Option<Access>>,
}

impl<'a> Sight<'a> {
    pub fn of_replica(view: &'a View) -> Self {
        Self { view, pinned: None }
    }

    /// Without a guest it is an admin's.
    pub fn of_server(
        view: &'a View,
        roots: &'a BTreeSet<Ino>,
        guest: Option<&'a Guest>,
    ) -> Result<Self> {
        let mut leading = HashSet::new();
        let mut ways: HashMap<Ino, BTreeSet<Vec<u8>>> = HashMap::new();
        for root in roots {
            if view
                .linked_inode(*root)?
                .is_none_or(|inode| inode.kind != Kind::Folder)
            {
                continue;
            }
            for (ino, inode) in view.ancestry(*root)? {
                if ino != ROOT && leading.insert(ino) {
                    ways.entry(inode.home.folder)
                        .or_default()
                        .insert(inode.home.name);
                }
            }
        }
        let pinned = Pinned {
            roots,
            leading,
            ways,
            guest,
            judge: guest.map(Judge::new),
            folders: HashMap::new(),
        };
        Ok(Self {
            view,
            pinned: Some(pinned),
        })
    }

    pub fn guest(&self) -> Option<&'a Guest> {
        self.pinned.as_ref()?.guest
    }

    pub fn is_of_another(&self, side: &Side) -> bool {
        match &self.pinned {
            Some(pinned) => pinned
                .guest
                .is_some_and(|guest| guest.user != Some(side.inode.uid)),
            None => side.inode.uid != 0,
        }
    }

    pub fn ways_in(&self, folder: Ino) -> impl Iterator<Item = &Vec<u8>> {
        let ways = self
            .pinned
            .as_ref()
            .and_then(|pinned| pinned.ways.get(&folder));
        ways.into_iter().flatten()
    }

    /// Whether a folder has no entries but those that lead to a pinned one.
    pub fn has_only_ways(&self, folder: &Shown) -> bool {
        self.pinned.is_some() && folder.access == Access::Stub
    }

    /// What is under a name.
    pub fn at(&mut self, name: &Name) -> Result<Option<Shown>> {
        if self.folder(name.folder)?.is_none() {
            return Ok(None);
        }
        match Side::find(self.view, name)? {
            Some(side) => self.show(side),
            None => Ok(None),
        }
    }

    /// An inode, under any of its names.
    pub fn find(&mut self, ino: Ino) -> Result<Option<Shown>> {
        let Some(inode) = self.view.linked_inode(ino)? else {
            return Ok(None);
        };
        for name in self.view.names(ino, &inode) {
            let side = Side {
                name: name?,
                ino,
                inode: inode.clone(),
            };
            if let Some(shown) = self.show(side)? {
                return Ok(Some(shown));
            }
        }
        Ok(None)
    }

    fn folder(&mut self, ino: Ino) -> Result<Option<Access>> {
        let Some(pinned) = &self.pinned else {
            return Ok(Some(Access::Writable));
        };
        if let Some(known) = pinned.folders.get(&ino) {
            return Ok(*known);
        }
        let found = stacker::maybe_grow(128 << 10, 2 << 20, || self.find(ino))?;
        let access = found.map(|found| found.access);
        let folders = &mut self.pinned.as_mut().expect("it was there").folders;
        if folders.len() > FOLDERS_REMEMBERED {
            folders.clear();
        }
        folders.insert(ino, access);
        Ok(access)
    }

    pub fn show(&mut self, side: Side) -> Result<Option<Shown>> {
        let above = match side.ino {
            ROOT => Some(Access::Stub),
            _ => self.folder(side.name.folder)?,
        };
        let Some(pinned) = &mut self.pinned else {
            let access = Access::of_group(side.inode.gid);
            return Ok(Some(Shown { side, access }));
        };
        let is_inside = match above {
            None => return Ok(None),
            Some(Access::Stub) if side.ino != ROOT && !pinned.leading.contains(&side.ino) => {
                return Ok(None);
            }
            Some(Access::Stub) => pinned.roots.contains(&side.ino),
            Some(_) => true,
        };
        let rights = match &mut pinned.judge {
            Some(judge) => judge.rights_then(self.view, side.ino)?,
            None => Some(Rights::ALL),
        };
        let to_read = if side.is_folder() {
            Rights::READ | Rights::PASS
        } else {
            Rights::READ
        };
        let access = match rights {
            None => return Ok(None),
            Some(rights) if !is_inside || !rights.has(to_read) => Access::Stub,
            Some(rights) if rights.has(Rights::WRITE | Rights::OWN) => Access::Owned,
            Some(rights) if rights.has(Rights::WRITE) => Access::Writable,
            Some(_) => Access::ReadOnly,
        };
        Ok(Some(Shown { side, access }))
    }

    /// Visits the files that it has, until `visit` returns false.
    pub fn visit_files(
        &mut self,
        db: &Database,
        mut visit: impl FnMut(Shown) -> bool,
    ) -> Result<()> {
        let mut folders = Vec::from_iter(self.find(ROOT)?);
        while let Some(folder) = folders.pop() {
            let mut names = Names::of(self, &folder);
            while let Some(name) = names.next(db)? {
                let Some(shown) = self.at(&name)? else {
                    continue;
                };
                if shown.side.is_folder() {
                    folders.push(shown);
                } else if shown.has_content() && !visit(shown) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

/// Names in one folder, read a page at a time.
pub struct Names {
    folder: Ino,
    waiting: std::vec::IntoIter<Vec<u8>>,
    /// Where the next page starts.
    rest: Option<(View, u64)>,
}

impl Names {
    const PER_PAGE: usize = 1024;

    pub fn these(folder: Ino, names: impl IntoIterator<Item = Vec<u8>>) -> Self {
        Self {
            folder,
            waiting: Vec::from_iter(names).into_iter(),
            rest: None,
        }
    }

    /// All that a sight may show.
    pub fn of(sight: &Sight, folder: &Shown) -> Self {
        let ino = folder.side.ino;
        if sight.has_only_ways(folder) {
            return Self::these(ino, sight.ways_in(ino).cloned());
        }
        Self {
            rest: Some((sight.view.clone(), 0)),
            ..Self::these(ino, [])
        }
    }

    pub fn next(&mut self, db: &Database) -> Result<Option<Name>> {
        if self.waiting.len() == 0
            && let Some((view, cookie)) = self.rest.take()
        {
            let page = db.page(&view, self.folder, cookie, Self::PER_PAGE)?;
            self.rest = page.get(Self::PER_PAGE - 1).map(|(last, ..)| (view, *last));
            self.waiting = Vec::from_iter(page.into_iter().map(|(_, name, _)| name)).into_iter();
        }
        let folder = self.folder;
        Ok(self.waiting.next().map(|name| Name { folder, name }))
    }
}
