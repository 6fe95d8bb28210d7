//! Applies operations to a file system as a kernel would, and reads trees back.

use std::collections::BTreeMap;
use std::sync::Arc;

use annal_fs::{
    Allocate, AttributeChange, Attributes, Caller, Errno, FileSystem, Kind, NewNode, NodeId, Open,
    Result, Seek, Write, Xattr,
};
use annal_volume::{Files, FilesOptions, Volume};

use crate::script::{Op, pattern_bytes};

/// A folder that trees leave out. It makes a volume large enough for comparisons to go by the table
/// of changes.
const BALLAST: &str = "/ballast";
const XATTR: &[u8] = b"user.x";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    pub kind: Kind,
    pub mode: u16,
    pub links: u32,
    /// The first path that has the same inode.
    pub first_name: String,
    pub digest: u64,
    pub xattr: Option<u8>,
}

pub type Tree = BTreeMap<String, Summary>;

pub(crate) fn digest(bytes: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(bytes)
}

pub struct Driver<F = Files> {
    pub files: Arc<F>,
    /// A client only estimates how much of a file is not holes.
    pub knows_holes: bool,
    pub caller: Caller,
    handles: BTreeMap<usize, NodeId>,
}

impl Driver {
    pub fn on_branch(volume: &Arc<Volume>, branch: &str) -> annal_volume::Result<Self> {
        let options = FilesOptions {
            branch: Some(branch.into()),
            ..FilesOptions::default()
        };
        Files::new(volume.clone(), options).map(|files| Self::new(Arc::new(files)))
    }
}

impl<F: FileSystem> Driver<F> {
    pub fn new(files: Arc<F>) -> Self {
        Self {
            files,
            knows_holes: true,
            caller: Caller::new(0, 0, Vec::new()),
            handles: BTreeMap::new(),
        }
    }

    pub fn has_handle(&self, handle: usize) -> bool {
        self.handles.contains_key(&handle)
    }

    pub fn add_ballast(&mut self) {
        self.apply(&Op::Mkdir(BALLAST.into())).unwrap();
        for number in 0..300 {
            self.apply(&Op::Symlink(format!("{BALLAST}/{number}"), "x".into()))
                .unwrap();
        }
    }

    pub fn close_all(&mut self) {
        for node in std::mem::take(&mut self.handles).into_values() {
            self.files.release(node, true);
        }
    }

    /// Finds a path, which may have moments in it, and keeps it only while `work` runs.
    pub fn at<T>(&self, path: &str, work: impl FnOnce(Attributes) -> Result<T>) -> Result<T> {
        let mut held = vec![self.files.attributes(NodeId::ROOT)?];
        let walked = path
            .split('/')
            .filter(|name| !name.is_empty())
            .try_for_each(|name| {
                let found = self
                    .files
                    .lookup(&self.caller, held[held.len() - 1].node, name.as_bytes())?
                    .found;
                found.map(|found| held.push(found)).ok_or(Errno::NOENT)
            });
        let result = walked.and_then(|()| work(held[held.len() - 1]));
        for found in held.iter() {
            self.files.forget(found.node, 1);
        }
        result
    }

    fn named<'a>(&self, path: &'a str) -> Result<(NodeId, &'a [u8])> {
        let (folder, name) = path.rsplit_once('/').unwrap();
        self.at(folder, |folder| Ok((folder.node, name.as_bytes())))
    }

    fn file(&self, path: &str) -> Result<NodeId> {
        self.at(path, |found| {
            if found.kind == Kind::File {
                Ok(found.node)
            } else {
                Err(Errno::INVAL)
            }
        })
    }

    pub fn apply(&mut self, op: &Op) -> Result<()> {
        let files = &*self.files;
        let caller = &self.caller;
        let open = |handle: &usize| self.handles.get(handle).copied().ok_or(Errno::BADF);
        let make = |path, new| {
            self.named(path)
                .and_then(|(folder, name)| files.make(caller, folder, name, &new))
                .map(drop)
        };
        let set = |node, change| files.set_attributes(caller, node, &change).map(drop);
        let unchanged = AttributeChange::default();
        match op {
            Op::Mkdir(path) => make(path, NewNode::new(Kind::Folder, 0o755)),
            Op::Symlink(path, target) => make(
                path,
                NewNode {
                    target: target.as_bytes(),
                    ..NewNode::new(Kind::Symlink, 0o777)
                },
            ),
            Op::Open {
                handle,
                path,
                truncate,
            } => {
                let how = Open { writing: true };
                let (folder, name) = self.named(path)?;
                let found = self.file(path);
                let existed = found.is_ok();
                let node = match found {
                    Err(Errno::NOENT) => {
                        files
                            .create(caller, folder, Some(name), &NewNode::new(Kind::File, 0o644))?
                            .node
                    }
                    node => files.open(caller, node?, how).and(node)?,
                };
                let emptied = AttributeChange {
                    size: Some(0),
                    through_open_file: true,
                    ..unchanged
                };
                if *truncate && existed {
                    set(node, emptied).inspect_err(|_| files.release(node, true))?;
                }
                self.handles.insert(*handle, node);
                Ok(())
            }
            Op::Close(handle) => self
                .handles
                .remove(handle)
                .map(|node| files.release(node, true))
                .ok_or(Errno::BADF),
            Op::Write {
                handle,
                offset,
                bytes,
                pattern,
            } => files.write(
                caller,
                open(handle)?,
                *offset as u64,
                &pattern_bytes(*pattern, *bytes),
                Write::default(),
            ),
            Op::Resize(handle, size) => set(
                open(handle)?,
                AttributeChange {
                    size: Some(*size as u64),
                    through_open_file: true,
                    ..unchanged
                },
            ),
            Op::Punch {
                handle,
                offset,
                bytes,
            } => files.allocate(
                caller,
                open(handle)?,
                *offset as u64,
                *bytes as u64,
                Allocate {
                    zero: true,
                    keep_size: true,
                },
            ),
            Op::Copy {
                from,
                from_offset,
                handle,
                offset,
                bytes,
            } => {
                let source = self.file(from)?;
                let target = open(handle)?;
                if source == target {
                    return Err(Errno::INVAL);
                }
                files
                    .copy(
                        caller,
                        (source, *from_offset as u64),
                        (target, *offset as u64),
                        *bytes as u64,
                    )
                    .map(drop)
            }
            Op::Truncate(path, size) => set(
                self.file(path)?,
                AttributeChange {
                    size: Some(*size as u64),
                    ..unchanged
                },
            ),
            Op::Chmod(path, mode) => set(
                self.file(path)?,
                AttributeChange {
                    mode: Some(*mode),
                    ..unchanged
                },
            ),
            Op::Xattr(path, size) => {
                let value = size.map(|size| vec![7; size.into()]);
                files.set_xattr(
                    caller,
                    self.file(path)?,
                    XATTR,
                    value.as_deref().map_or(Xattr::Remove, Xattr::Set),
                )
            }
            Op::Link(from, to) => self
                .named(to)
                .and_then(|(folder, name)| files.link(caller, self.file(from)?, folder, name))
                .map(drop),
            Op::Unlink(path) => self
                .named(path)
                .and_then(|(folder, name)| files.unlink(caller, folder, name)),
            Op::Rmdir(path) => self
                .named(path)
                .and_then(|(folder, name)| files.remove_folder(caller, folder, name)),
            Op::Rename(from, to, how) => {
                files.rename(caller, self.named(from)?, self.named(to)?, *how)
            }
        }
    }

    /// Writes a whole file, as one save.
    pub fn save(&mut self, path: &str, bytes: &[u8]) -> Result<()> {
        self.apply(&Op::Open {
            handle: usize::MAX,
            path: path.into(),
            truncate: true,
        })?;
        let written = self.files.write(
            &self.caller,
            self.handles[&usize::MAX],
            0,
            bytes,
            Write::default(),
        );
        self.apply(&Op::Close(usize::MAX)).and(written)
    }

    /// A file's bytes, a link's target, or nothing for a folder.
    pub fn read(&self, path: &str) -> Result<Vec<u8>> {
        self.at(path, |found| self.content(&found))
    }

    pub fn digest(&self, path: &str) -> Result<(Kind, u64)> {
        self.at(path, |found| {
            Ok((found.kind, digest(&self.content(&found)?)))
        })
    }

    fn content(&self, found: &Attributes) -> Result<Vec<u8>> {
        match found.kind {
            Kind::Symlink => self.files.read_link(found.node),
            Kind::File => {
                self.files.open(&self.caller, found.node, Open::default())?;
                let bytes = self.read_open(found);
                self.files.release(found.node, false);
                bytes
            }
            _ => Ok(Vec::new()),
        }
    }

    /// Reads in uneven parts, and checks on the way that holes and the allocated size agree with
    /// the bytes.
    fn read_open(&self, found: &Attributes) -> Result<Vec<u8>> {
        let mut bytes = vec![0xaa; found.size as usize];
        let part = 1 + found.size as usize / 3;
        for (index, out) in bytes.chunks_mut(part).enumerate() {
            assert_eq!(
                self.files.read(found.node, (index * part) as u64, out)?,
                out.len()
            );
        }
        let mut offset = 0;
        let mut allocated = 0;
        while offset < found.size {
            let data = self
                .files
                .seek(found.node, offset, Seek::Data)
                .or_else(|errno| {
                    if errno == Errno::NXIO {
                        Ok(found.size)
                    } else {
                        Err(errno)
                    }
                })?;
            assert!(
                bytes[offset as usize..data as usize]
                    .iter()
                    .all(|byte| *byte == 0),
                "data is reported as a hole"
            );
            offset = if data < found.size {
                self.files.seek(found.node, data, Seek::Hole)?
            } else {
                data
            };
            allocated += offset - data;
        }
        assert!(
            !found.cacheable || !self.knows_holes || allocated == found.allocated,
            "{allocated} bytes of data in {found:?}"
        );
        Ok(bytes)
    }

    /// Sorted. It takes two entries at a time, to exercise the cookies.
    pub fn list(&self, path: &str) -> Result<Vec<String>> {
        self.at(path, |folder| {
            let mut names = Vec::new();
            let mut cookie = 0;
            let mut looked_up = Vec::new();
            loop {
                let before = names.len();
                let listed = self
                    .files
                    .list(&self.caller, folder.node, cookie, &mut |entry| {
                        let accepted = names.len() < before + 2;
                        if accepted {
                            names.push(String::from_utf8_lossy(entry.name).into_owned());
                            looked_up.extend(entry.lookup.map(|_| entry.node));
                            cookie = entry.cookie;
                        }
                        accepted
                    });
                for node in looked_up.drain(..) {
                    self.files.forget(node, 1);
                }
                listed?;
                if names.len() == before {
                    assert_eq!(names.drain(..2).collect::<Vec<_>>(), [".", ".."]);
                    names.sort();
                    return Ok(names);
                }
            }
        })
    }

    pub fn tree(&self, root: &str) -> Result<Tree> {
        // Holding the root keeps its node numbers the same throughout.
        self.at(root, |_| {
            let mut found = BTreeMap::new();
            let mut folders = vec![String::new()];
            while let Some(folder) = folders.pop() {
                for name in self.list(&format!("{root}{folder}"))? {
                    let path = format!("{folder}/{name}");
                    if path == BALLAST {
                        continue;
                    }
                    let (node, summary) = self.at(&format!("{root}{path}"), |found| {
                        Ok((found.node, self.summary(&found)?))
                    })?;
                    if summary.kind == Kind::Folder {
                        folders.push(path.clone());
                    }
                    found.insert(path, (node, summary));
                }
            }
            let first_name = |node| {
                found
                    .iter()
                    .find(|(_, (other, _))| *other == node)
                    .unwrap()
                    .0
                    .clone()
            };
            Ok(found
                .iter()
                .map(|(path, (node, summary))| {
                    (
                        path.clone(),
                        Summary {
                            first_name: first_name(*node),
                            ..summary.clone()
                        },
                    )
                })
                .collect())
        })
    }

    fn summary(&self, found: &Attributes) -> Result<Summary> {
        let xattr = match self.files.get_xattr(&self.caller, found.node, XATTR) {
            Err(Errno::NODATA) => None,
            value => Some(value?.len() as u8),
        };
        let links = if found.kind == Kind::Folder {
            0
        } else {
            found.links
        };
        Ok(Summary {
            kind: found.kind,
            mode: found.mode,
            links,
            first_name: String::new(),
            digest: digest(&self.content(found)?),
            xattr,
        })
    }
}
