//! Walking two trees side by side, at a cost that follows their differences.

mod dirty;

use std::collections::BTreeMap;

use annal_fs::{Errno, Kind};
use annal_rows::{Database, Entry, Error, Ino, Name, Result, Side, View, declined, path, unless};

pub use dirty::Dirty;

/// A folder with more entries than this is visited in several sorted parts.
const SORTED_ENTRIES: usize = 1 << 16;
/// From the root of a walk. Each level holds its path, so this bounds a walk's memory.
pub const MAX_PATH_BYTES: usize = 8 << 10;

/// What is at one path. If it is on both sides it is of one kind, and need not differ.
#[derive(Clone)]
pub struct Delta {
    pub path: Vec<u8>,
    pub old: Option<Side>,
    pub new: Option<Side>,
    /// Where the old one is, if it was renamed to here.
    pub moved_from: Option<Vec<u8>>,
}

impl Delta {
    pub fn sides(&self) -> impl Iterator<Item = &Side> {
        self.old.iter().chain(&self.new)
    }

    pub fn is_folder(&self) -> bool {
        self.sides().any(Side::is_folder)
    }
}

pub trait Visitor {
    /// Returns whether to go into a folder.
    fn enter(&mut self, delta: &Delta) -> Result<bool>;

    /// For a folder that was gone into.
    fn leave(&mut self, _: &Delta) -> Result<()> {
        Ok(())
    }
}

/// Both views must stay as they are.
pub struct Comparison<'a> {
    pub db: &'a Database,
    pub old: &'a View,
    pub new: &'a View,
    /// Without it, everything is visited.
    pub dirty: Option<Dirty>,
    /// The old and the new root, if renames below them are to be followed.
    pub roots: Option<(Ino, Ino)>,
}

impl Comparison<'_> {
    pub fn walk(
        &self,
        path: &[u8],
        old: Option<Side>,
        new: Option<Side>,
        visitor: &mut dyn Visitor,
    ) -> Result<()> {
        let delta = |old, new| Delta {
            path: path.to_vec(),
            old,
            new,
            moved_from: None,
        };
        match (old, new) {
            (Some(old), Some(new)) if old.inode.kind != new.inode.kind => {
                self.visit(&delta(Some(old), None), visitor)?;
                self.visit(&delta(None, Some(new)), visitor)
            }
            (None, None) => Ok(()),
            (old, new) => self.visit(&delta(old, new), visitor),
        }
    }

    fn visit(&self, delta: &Delta, visitor: &mut dyn Visitor) -> Result<()> {
        if delta.path.len() > MAX_PATH_BYTES {
            return Err(declined(
                "a path in it is longer than 8 KiB",
                "name a folder further down",
            ));
        }
        if visitor.enter(delta)? && delta.is_folder() {
            stacker::maybe_grow(128 << 10, 2 << 20, || self.visit_inside(delta, visitor))?;
            visitor.leave(delta)?;
        }
        Ok(())
    }

    fn visit_inside(&self, delta: &Delta, visitor: &mut dyn Visitor) -> Result<()> {
        let folders = [&delta.old, &delta.new].map(|side| side.as_ref().map(|side| side.ino));
        if let (Some(dirty), [Some(folder), Some(same)]) = (&self.dirty, folders)
            && folder == same
        {
            return dirty.names_in(folder).try_for_each(|name| {
                let find = |view| {
                    self.db
                        .read(view, |view| Side::find(view, &Name::new(folder, name)))
                };
                let old = find(self.old)?;
                let new = find(self.new)?;
                self.pair(&path::join(&delta.path, name), old, new, visitor)
            });
        }
        let mut cookie = Some(0);
        while let Some(after) = cookie {
            let page = |view, folder: Option<Ino>| {
                folder.map_or(Ok(Vec::new()), |folder| {
                    self.db.page(view, folder, after, SORTED_ENTRIES)
                })
            };
            let pages = [page(self.old, folders[0])?, page(self.new, folders[1])?];
            cookie = pages
                .iter()
                .filter_map(|page| Some(page.get(SORTED_ENTRIES - 1)?.0))
                .min();
            let mut names: BTreeMap<Vec<u8>, [Option<Entry>; 2]> = BTreeMap::new();
            for (side, page) in pages.into_iter().enumerate() {
                let within = page
                    .into_iter()
                    .filter(|(at, ..)| cookie.is_none_or(|last| *at <= last));
                for (_, name, entry) in within {
                    names.entry(name).or_default()[side] = Some(entry);
                }
            }
            for (name, entries) in names {
                let side = |view, at: usize| {
                    folders[at]
                        .zip(entries[at])
                        .map(|(folder, entry)| Side::of(view, Name::new(folder, &name), entry))
                        .transpose()
                };
                self.pair(
                    &path::join(&delta.path, &name),
                    side(self.old, 0)?,
                    side(self.new, 1)?,
                    visitor,
                )?;
            }
        }
        Ok(())
    }

    /// A rename is visited where it arrived.
    fn pair(
        &self,
        path: &[u8],
        mut old: Option<Side>,
        new: Option<Side>,
        visitor: &mut dyn Visitor,
    ) -> Result<()> {
        if old.as_ref().map(|old| old.ino) == new.as_ref().map(|new| new.ino) {
            return self.walk(path, old, new, visitor);
        }
        if old
            .as_ref()
            .map_or(Ok(None), |old| self.moved(old.ino))?
            .is_some()
        {
            old = None;
        }
        let Some((source, from)) = new.as_ref().map_or(Ok(None), |new| self.moved(new.ino))? else {
            return self.walk(path, old, new, visitor);
        };
        self.walk(path, old, None, visitor)?;
        self.visit(
            &Delta {
                path: path.to_vec(),
                old: Some(source),
                new,
                moved_from: Some(from),
            },
            visitor,
        )
    }

    /// The old entry and path of an inode that has one name in each tree. A file counts only if it
    /// replaced nothing and nothing replaced it, since an editor saves by renaming and the history
    /// belongs to the name.
    fn moved(&self, ino: Ino) -> Result<Option<(Side, Vec<u8>)>> {
        let Some((old_root, new_root)) = self.roots else {
            return Ok(None);
        };
        let single = |view: &View| {
            Ok::<_, Error>(
                view.linked_inode(ino)?
                    .filter(|inode| !inode.has_other_names()),
            )
        };
        let Some((old, _)) = single(self.old)?.zip(single(self.new)?) else {
            return Ok(None);
        };
        let Some((from, to)) =
            path_below(self.old, old_root, ino)?.zip(path_below(self.new, new_root, ino)?)
        else {
            return Ok(None);
        };
        let is_free = |view: &View, root, path: &[u8]| {
            let found = view.walk(&[&view.path_of(root)?, path].concat());
            Ok::<_, Error>(unless(Errno::NODATA, found)?.is_some_and(|found| found.is_none()))
        };
        let counts = old.kind == Kind::Folder
            || (is_free(self.new, new_root, &from)? && is_free(self.old, old_root, &to)?);
        Ok(counts.then(|| {
            (
                Side {
                    name: old.home.clone(),
                    ino,
                    inode: old,
                },
                from,
            )
        }))
    }
}

/// An inode's path from a folder above it, unless it is where history is off.
fn path_below(view: &View, root: Ino, ino: Ino) -> Result<Option<Vec<u8>>> {
    let chain = unless(Errno::NOENT, view.ancestry(ino))?.unwrap_or_default();
    let Some(depth @ 1..) = chain.iter().position(|(ancestor, _)| *ancestor == root) else {
        return Ok(None);
    };
    let is_off = chain[1..depth]
        .iter()
        .any(|(_, folder)| folder.history_off.is_some());
    Ok((!is_off).then(|| {
        chain[..depth]
            .iter()
            .rev()
            .fold(Vec::new(), |path, (_, inode)| {
                path::join(&path, &inode.home.name)
            })
    }))
}

/// Visits everything in one tree, as if it had been added.
pub fn walk_tree(db: &Database, view: &View, root: Side, visitor: &mut dyn Visitor) -> Result<()> {
    Comparison {
        db,
        old: view,
        new: view,
        dirty: None,
        roots: None,
    }
    .walk(b"", None, Some(root), visitor)
}

impl<F: FnMut(&Delta) -> Result<bool>> Visitor for F {
    fn enter(&mut self, delta: &Delta) -> Result<bool> {
        self(delta)
    }
}
