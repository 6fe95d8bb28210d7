//! What a volume should do, written as plainly as possible: everything in memory, and every path's
//! versions in a list.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use annal_fs::{Errno, Kind, Rename, Result};

use crate::driver::{Driver, Summary, Tree, digest};
use crate::script::{Op, pattern_bytes};

const FIVE_SECONDS: Duration = Duration::from_secs(5);

#[derive(Clone)]
struct Node {
    kind: Kind,
    mode: u16,
    bytes: Arc<Vec<u8>>,
    xattr: Option<u8>,
    changes: usize,
    born: Duration,
    unsaved_since: Option<Duration>,
}

#[derive(Clone, Copy)]
struct Entry {
    node: usize,
    /// If it was created under this name, when.
    created: Option<Duration>,
    has_version: bool,
}

#[derive(Clone, Copy)]
struct Version {
    added: Duration,
    /// The node, and how often it had been changed.
    save: (usize, usize),
    kind: Kind,
    digest: u64,
    /// Whether it was renamed away so soon that `saves` keeps it only under its new name.
    is_temporary: bool,
}

#[derive(Clone, Default)]
pub struct Model {
    nodes: Vec<Node>,
    entries: BTreeMap<String, Entry>,
    handles: BTreeMap<usize, usize>,
    history: BTreeMap<String, Vec<Version>>,
    pub now: Duration,
}

fn is_below(path: &str, folder: &str) -> bool {
    path.strip_prefix(folder)
        .is_some_and(|rest| rest.starts_with('/'))
}

fn parent(path: &str) -> &str {
    path.rsplit_once('/').unwrap().0
}

impl Model {
    /// One that starts from what a volume has, with no history and nothing open.
    pub fn learn(driver: &Driver<impl annal_fs::FileSystem>) -> Result<Self> {
        let mut model = Self::default();
        let tree = driver.tree("")?;
        for (
            path,
            Summary {
                kind,
                mode,
                xattr,
                first_name,
                ..
            },
        ) in tree
        {
            let node = if path == first_name {
                model.make(&path, kind, mode, &driver.read(&path)?)?
            } else {
                model
                    .entry(&first_name)
                    .and_then(|first| model.name(&path, first.node).map(|()| first.node))?
            };
            model.nodes[node].xattr = xattr;
            model.save(node, vec![path]);
        }
        Ok(model)
    }

    pub fn paths(&self) -> Vec<(String, Kind)> {
        self.entries
            .iter()
            .map(|(path, entry)| (path.clone(), self.nodes[entry.node].kind))
            .collect()
    }

    pub fn handle_size(&self, handle: usize) -> Option<usize> {
        Some(self.nodes[*self.handles.get(&handle)?].bytes.len())
    }

    pub fn tree(&self) -> Tree {
        let summary = |entry: &Entry| {
            let node = &self.nodes[entry.node];
            let names = self.names_of(entry.node);
            let links = if node.kind == Kind::Folder {
                0
            } else {
                names.len() as u32
            };
            Summary {
                kind: node.kind,
                mode: node.mode,
                links,
                first_name: names[0].clone(),
                digest: digest(&node.bytes),
                xattr: node.xattr,
            }
        };
        self.entries
            .iter()
            .map(|(path, entry)| (path.clone(), summary(entry)))
            .collect()
    }

    /// Every path that has versions, with the kind and digest of each.
    pub fn versions(&self) -> BTreeMap<String, Vec<(Kind, u64)>> {
        let listed = |versions: &Vec<Version>| {
            versions
                .iter()
                .map(|version| (version.kind, version.digest))
                .collect()
        };
        self.history
            .iter()
            .map(|(path, versions)| (path.clone(), listed(versions)))
            .collect()
    }

    /// The numbers of the versions of a path that `saves` keeps, if no file is large.
    pub fn saves(&self, path: &str) -> Vec<u64> {
        let numbered = (1..).zip(&self.history[path]);
        numbered
            .filter(|(_, version)| version.kind == Kind::File && !version.is_temporary)
            .map(|(number, _)| number)
            .collect()
    }

    /// The volume has ticked.
    pub fn tick(&mut self) {
        for node in 0..self.nodes.len() {
            if self.nodes[node]
                .unsaved_since
                .is_some_and(|since| self.now >= since + FIVE_SECONDS)
            {
                self.settle(node);
            }
        }
    }

    /// Every open file gets a version.
    pub fn settle_all(&mut self) {
        for node in 0..self.nodes.len() {
            self.settle(node);
        }
    }

    /// The process has ended.
    pub fn close_all(&mut self) {
        for node in std::mem::take(&mut self.handles).into_values() {
            self.settle(node);
        }
    }

    pub fn apply(&mut self, op: &Op) -> Result<()> {
        match op {
            Op::Mkdir(path) => self
                .make(path, Kind::Folder, 0o755, b"")
                .map(|node| self.settle(node)),
            Op::Symlink(path, target) => self
                .make(path, Kind::Symlink, 0o777, target.as_bytes())
                .map(|node| self.settle(node)),
            Op::Open {
                handle,
                path,
                truncate,
            } => {
                let node = if self.entries.contains_key(path) {
                    self.file(path)?
                } else {
                    self.make(path, Kind::File, 0o644, b"")?
                };
                if self.nodes[node].born < self.now {
                    self.settle(node);
                }
                self.handles.insert(*handle, node);
                if *truncate {
                    self.change(node).clear();
                }
                Ok(())
            }
            Op::Close(handle) => {
                let node = self.handles.remove(handle).ok_or(Errno::BADF)?;
                if !self.handles.values().any(|open| *open == node) {
                    self.settle(node);
                }
                Ok(())
            }
            Op::Write {
                handle,
                offset,
                bytes,
                pattern,
            } => self.write(*handle, *offset, &pattern_bytes(*pattern, *bytes)),
            Op::Resize(handle, size) => self
                .open(*handle)
                .map(|node| self.change(node).resize(*size, 0)),
            Op::Punch {
                handle,
                offset,
                bytes,
            } => self.open(*handle).map(|node| {
                for byte in self.change(node).iter_mut().skip(*offset).take(*bytes) {
                    *byte = 0;
                }
            }),
            Op::Copy {
                from,
                from_offset,
                handle,
                offset,
                bytes,
            } => {
                let source = self.file(from).and_then(|node| {
                    if node == self.open(*handle)? {
                        Err(Errno::INVAL)
                    } else {
                        Ok(node)
                    }
                })?;
                let copied: Vec<u8> = self.nodes[source]
                    .bytes
                    .iter()
                    .skip(*from_offset)
                    .take(*bytes)
                    .copied()
                    .collect();
                self.write(*handle, *offset, &copied)
            }
            Op::Truncate(path, size) => self.file(path).map(|node| {
                self.settle(node);
                self.change(node).resize(*size, 0);
                self.settle(node);
            }),
            Op::Chmod(path, mode) => self.file(path).map(|node| self.nodes[node].mode = *mode),
            Op::Xattr(path, value) => {
                let node = self.file(path)?;
                std::mem::replace(&mut self.nodes[node].xattr, *value)
                    .or(*value)
                    .map(drop)
                    .ok_or(Errno::NODATA)
            }
            Op::Link(from, to) => {
                let node = self.file(from)?;
                self.settle(node);
                self.name(to, node)?;
                self.save(node, vec![to.clone()]);
                Ok(())
            }
            Op::Unlink(path) | Op::Rmdir(path) => {
                let node = self.entry(path)?.node;
                self.require_removable(path, matches!(op, Op::Rmdir(_)))?;
                self.settle(node);
                self.entries.remove(path);
                Ok(())
            }
            Op::Rename(from, to, how) => self.rename(from, to, *how),
        }
    }

    fn entry(&self, path: &str) -> Result<Entry> {
        self.entries.get(path).copied().ok_or(Errno::NOENT)
    }

    fn is_folder(&self, path: &str) -> bool {
        self.entry(path)
            .is_ok_and(|entry| self.nodes[entry.node].kind == Kind::Folder)
    }

    fn file(&self, path: &str) -> Result<usize> {
        Some(self.entry(path)?.node)
            .filter(|node| self.nodes[*node].kind == Kind::File)
            .ok_or(Errno::INVAL)
    }

    fn open(&self, handle: usize) -> Result<usize> {
        self.handles.get(&handle).copied().ok_or(Errno::BADF)
    }

    fn names_of(&self, node: usize) -> Vec<String> {
        self.entries
            .iter()
            .filter(|(_, entry)| entry.node == node)
            .map(|(path, _)| path.clone())
            .collect()
    }

    fn require_removable(&self, path: &str, as_folder: bool) -> Result<()> {
        match (self.is_folder(path), as_folder) {
            (true, false) => Err(Errno::ISDIR),
            (false, true) => Err(Errno::NOTDIR),
            _ if self.entries.keys().any(|other| is_below(other, path)) => Err(Errno::NOTEMPTY),
            _ => Ok(()),
        }
    }

    fn name(&mut self, path: &str, node: usize) -> Result<()> {
        if self.entries.contains_key(path) {
            return Err(Errno::EXIST);
        }
        self.entries.insert(
            path.into(),
            Entry {
                node,
                created: Some(self.now),
                has_version: false,
            },
        );
        Ok(())
    }

    fn make(&mut self, path: &str, kind: Kind, mode: u16, bytes: &[u8]) -> Result<usize> {
        self.name(path, self.nodes.len())?;
        self.nodes.push(Node {
            kind,
            mode,
            bytes: Arc::new(bytes.into()),
            xattr: None,
            changes: 0,
            born: self.now,
            unsaved_since: Some(self.now),
        });
        Ok(self.nodes.len() - 1)
    }

    fn change(&mut self, node: usize) -> &mut Vec<u8> {
        self.nodes[node].changes += 1;
        self.nodes[node].unsaved_since.get_or_insert(self.now);
        Arc::make_mut(&mut self.nodes[node].bytes)
    }

    fn write(&mut self, handle: usize, offset: usize, new: &[u8]) -> Result<()> {
        let node = self.open(handle)?;
        if !new.is_empty() {
            let bytes = self.change(node);
            bytes.resize(bytes.len().max(offset + new.len()), 0);
            bytes[offset..offset + new.len()].copy_from_slice(new);
        }
        Ok(())
    }

    fn settle(&mut self, node: usize) {
        if self.nodes[node].unsaved_since.take().is_some() {
            self.save(node, self.names_of(node));
        }
    }

    fn save(&mut self, node: usize, paths: Vec<String>) {
        let version = Version {
            added: self.now,
            save: (node, self.nodes[node].changes),
            kind: self.nodes[node].kind,
            digest: digest(&self.nodes[node].bytes),
            is_temporary: false,
        };
        for path in paths {
            self.entries.get_mut(&path).unwrap().has_version = true;
            self.history.entry(path).or_default().push(version);
        }
    }

    fn rename(&mut self, from: &str, to: &str, how: Rename) -> Result<()> {
        let source = self.entry(from)?;
        let target = self.entry(to).ok();
        match (how, target) {
            (Rename::NoReplace, Some(_)) => return Err(Errno::EXIST),
            (Rename::Exchange, None) => return Err(Errno::NOENT),
            (_, Some(target)) if target.node == source.node => return Ok(()),
            (Rename::Replace, Some(_)) if self.is_folder(from) != self.is_folder(to) => {
                self.require_removable(to, self.is_folder(from))?
            }
            _ if is_below(to, from) || (how == Rename::Exchange && is_below(from, to)) => {
                return Err(Errno::INVAL);
            }
            (Rename::Replace, Some(_)) => self.require_removable(to, self.is_folder(from))?,
            _ => {}
        }
        for entry in [source].iter().chain(&target) {
            self.settle(entry.node);
        }
        let before = self.clone();
        for entry in [source]
            .iter()
            .chain(target.iter().filter(|_| how == Rename::Exchange))
        {
            let node = &self.nodes[entry.node];
            let save = (entry.node, node.changes);
            for version in self
                .history
                .values_mut()
                .flatten()
                .filter(|version| version.save == save)
            {
                version.is_temporary |= self.now < node.born + FIVE_SECONDS;
            }
        }
        let moves = if how == Rename::Exchange {
            vec![(from, to), (to, from)]
        } else {
            vec![(from, to)]
        };
        self.entries.retain(|path, _| {
            ![from, to]
                .iter()
                .any(|top| path == top || is_below(path, top))
        });
        for (from, to) in moves {
            let entry = before.entries[from];
            self.entries.insert(
                to.into(),
                Entry {
                    created: None,
                    ..entry
                },
            );
            let node = &before.nodes[entry.node];
            if before.history.contains_key(to) {
                self.save(entry.node, vec![to.into()]);
            } else {
                let temporary = node.kind != Kind::Folder && self.now < node.born + FIVE_SECONDS;
                let since = entry.created.filter(|_| temporary);
                let own = before.history[from]
                    .iter()
                    .filter(|version| Some(version.added) >= since);
                self.history.insert(to.into(), own.copied().collect());
                if since.is_some() {
                    continue;
                }
            }
            self.carry_below(&before, from, to);
            for (path, entry) in before
                .entries
                .iter()
                .filter(|(path, _)| is_below(path, from))
            {
                self.entries.insert(path.replacen(from, to, 1), *entry);
            }
        }
        Ok(())
    }

    /// Each name in a folder that moves continues its history, or adds to the one that is already
    /// there.
    fn carry_below(&mut self, before: &Self, from: &str, to: &str) {
        if before.history.contains_key(to) && !before.is_folder(from) {
            return;
        }
        for (path, versions) in before
            .history
            .iter()
            .filter(|(path, _)| parent(path) == from)
        {
            let new = path.replacen(from, to, 1);
            let saved = before.entry(path).is_ok_and(|entry| entry.has_version);
            let last = versions[versions.len() - 1];
            match self.history.get_mut(&new) {
                None => _ = self.history.insert(new.clone(), versions.clone()),
                Some(there)
                    if saved
                        && (last.kind == Kind::Folder
                            || there[there.len() - 1].save != last.save) =>
                {
                    there.push(Version {
                        added: self.now,
                        ..last
                    })
                }
                Some(_) => {}
            }
            self.carry_below(before, path, &new);
        }
    }
}
