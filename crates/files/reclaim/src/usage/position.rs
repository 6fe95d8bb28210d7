//! Where a file is, seen from the path that is measured.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use annal_fs::Errno;
use annal_rows::{BranchId, Ino, Name, ROOT, Result, View, path};

const FOLDERS_REMEMBERED: usize = 1 << 16;

/// Where something is, seen from the path that is measured.
#[derive(Clone)]
enum Position {
    /// Its own path is this many of that one's names.
    OnTheWay(usize),
    /// At or below this name in that folder.
    Below(Rc<[u8]>),
    Outside,
    /// A folder above it has been thinned away.
    Unknown,
}

pub struct Positions<'a> {
    /// Of the path that is measured.
    names: Vec<&'a [u8]>,
    folders: HashMap<(BranchId, Ino), Position>,
}

impl<'a> Positions<'a> {
    pub fn below(path: &'a [u8]) -> Self {
        Self {
            names: path::names(path).collect(),
            folders: HashMap::new(),
        }
    }

    /// The entry of the measured folder at or below which a name is. It is empty for the path
    /// itself, and `None` outside it.
    pub fn entry_of(&mut self, view: &View, name: &Name) -> Result<Option<Rc<[u8]>>> {
        let folder = self.position_of(view, name.folder)?;
        Ok(match self.step(folder, &name.name) {
            Position::Below(entry) => Some(entry),
            Position::OnTheWay(depth) if depth == self.names.len() => Some(Rc::default()),
            Position::Unknown if self.names.is_empty() => Some(Rc::default()),
            _ => None,
        })
    }

    /// It goes up only as far as the first folder that is known, so depth costs nothing more for
    /// each file.
    fn position_of(&mut self, view: &View, mut folder: Ino) -> Result<Position> {
        if self.folders.len() >= FOLDERS_REMEMBERED {
            self.folders.clear();
        }
        let mut way = Vec::new();
        let mut met = HashSet::new();
        let mut position = loop {
            if folder == ROOT {
                break Position::OnTheWay(0);
            } else if let Some(known) = self.folders.get(&(view.branch(), folder)) {
                break known.clone();
            } else if !met.insert(folder) {
                return Err(Errno::LOOP.into());
            }
            let Some(inode) = view.last_inode(folder)? else {
                break Position::Unknown;
            };
            way.push((folder, inode.home.name));
            folder = inode.home.folder;
        };
        for (folder, name) in way.into_iter().rev() {
            position = self.step(position, &name);
            self.folders
                .insert((view.branch(), folder), position.clone());
        }
        Ok(position)
    }

    /// From a folder to a name in it.
    fn step(&self, folder: Position, name: &[u8]) -> Position {
        let Position::OnTheWay(depth) = folder else {
            return folder;
        };
        match self.names.get(depth) {
            None => Position::Below(name.into()),
            Some(next) if *next == name => Position::OnTheWay(depth + 1),
            Some(_) => Position::Outside,
        }
    }
}
