//! Comparing two trees by reading them as any program does, for when they are not of one volume.

use std::collections::BTreeSet;
use std::fs::{File, Metadata};
use std::io::{BufRead, BufReader, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use annal_api::{Failure, Result};
use annal_document::Format;
use annal_volume::{Difference, Excludes, Patch};

const COMPARED_BYTES: usize = 128 << 10;

#[derive(Clone)]
struct Entry {
    path: PathBuf,
    found: Metadata,
}

/// One entry that differs.
pub struct Unlike {
    pub difference: Difference,
    sides: [Option<Entry>; 2],
    has_same_content: bool,
}

type Visit<'a> = &'a mut dyn FnMut(Unlike) -> Result<()>;

/// Compares kinds, modes and content. Owners and times are not compared, and sockets are passed over.
/// As in a volume, a folder that is added or deleted shows only in what it holds, unless it is empty.
pub fn compare(roots: [&Path; 2], excludes: &Excludes, visit: Visit) -> Result<()> {
    let [old, new] = roots.map(|path| {
        let found = if path.is_dir() {
            path.metadata()
        } else {
            path.symlink_metadata()
        };
        let found = found.map_err(|error| Failure::at(path, error))?;
        Ok::<_, Failure>(Entry {
            path: path.into(),
            found,
        })
    });
    let mut waiting = vec![(Vec::new(), [Some(old?), Some(new?)])];
    while let Some((path, sides)) = waiting.pop() {
        if let [Some(old), Some(new)] = &sides
            && old.found.file_type() != new.found.file_type()
        {
            let [old, new] = sides;
            waiting.extend([(path.clone(), [None, new]), (path, [old, None])]);
            continue;
        }
        let mut names = BTreeSet::new();
        for folder in sides.iter().flatten().filter(|side| side.found.is_dir()) {
            let failed = |error| Failure::at(&folder.path, error);
            for entry in folder.path.read_dir().map_err(failed)? {
                names.insert(entry.map_err(failed)?.file_name());
            }
        }
        for name in names.iter().rev() {
            let path = [&path[..], b"/", name.as_bytes()].concat();
            if !excludes.covers(&path) {
                let [old, new] = sides.each_ref().map(|side| match side {
                    Some(folder) => find(folder.path.join(name)),
                    None => Ok(None),
                });
                waiting.push((path, [old?, new?]));
            }
        }
        let mut has_same_content = false;
        let difference = match &sides {
            [Some(old), Some(new)] => {
                has_same_content = old.has_content_of(new)?;
                (!has_same_content || old.mode() != new.mode())
                    .then_some(Difference::Modified(path))
            }
            _ if !names.is_empty() => None,
            [Some(_), None] => Some(Difference::Deleted(path)),
            [None, Some(_)] => Some(Difference::Added(path)),
            [None, None] => None,
        };
        if let Some(difference) = difference {
            visit(Unlike {
                difference,
                sides,
                has_same_content,
            })?;
        }
    }
    Ok(())
}

fn find(path: PathBuf) -> Result<Option<Entry>> {
    match path.symlink_metadata() {
        Ok(found) => Ok((!found.file_type().is_socket()).then_some(Entry { path, found })),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Failure::at(path, error)),
    }
}

impl Entry {
    fn mode(&self) -> u32 {
        self.found.mode() & 0o7777
    }

    fn failed(&self) -> impl Fn(std::io::Error) -> Failure {
        |error| Failure::at(&self.path, error)
    }

    /// They are of one kind.
    fn has_content_of(&self, other: &Self) -> Result<bool> {
        if self.found.is_symlink() {
            return Ok(self.content(0)? == other.content(0)?);
        } else if !self.found.is_file() {
            return Ok(self.found.rdev() == other.found.rdev());
        } else if self.found.len() != other.found.len() {
            return Ok(false);
        }
        let open = |entry: &Self| -> Result<_> {
            let file = File::open(&entry.path).map_err(entry.failed())?;
            Ok(BufReader::with_capacity(COMPARED_BYTES, file))
        };
        let mut own_reader = open(self)?;
        let mut other_reader = open(other)?;
        loop {
            let own = own_reader.fill_buf().map_err(self.failed())?;
            let others = other_reader.fill_buf().map_err(other.failed())?;
            let bytes = own.len().min(others.len());
            if bytes == 0 || own[..bytes] != others[..bytes] {
                return Ok(own.is_empty() && others.is_empty());
            }
            own_reader.consume(bytes);
            other_reader.consume(bytes);
        }
    }

    fn content(&self, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        if self.found.is_symlink() {
            let target = self.path.read_link().map_err(self.failed())?;
            return Ok(Some(
                [b"-> ", target.as_os_str().as_bytes(), b"\n"].concat(),
            ));
        } else if !self.found.is_file() || self.found.len() > max_bytes {
            return Ok(self.found.is_dir().then(Vec::new));
        }
        std::fs::read(&self.path).map(Some).map_err(self.failed())
    }
}

impl Unlike {
    pub fn patch(self) -> Result<Patch> {
        let mut remarks = Vec::new();
        if let [Some(old), Some(new)] = &self.sides
            && old.mode() != new.mode()
        {
            remarks.push(format!("mode {:04o} -> {:04o}", old.mode(), new.mode()));
        }
        if self.has_same_content {
            return Ok(Patch::remarking(self.difference, remarks));
        }
        let mut entries = self.sides.iter().flatten();
        let format = entries.find_map(|entry| Format::of_name(entry.path.as_os_str().as_bytes()));
        Patch::between(self.difference, remarks, format, |max_bytes| {
            let [old, new] = self.sides.map(|side| match side {
                Some(entry) => entry.content(max_bytes),
                None => Ok(Some(Vec::new())),
            });
            Ok([old?, new?])
        })
    }
}
