//! A store that is a folder: one subfolder for each shelf, and one file for each object.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use quick_cache::sync::Cache;

use crate::disk::{Access, Disk, File};
use crate::{Contents, Error, Listed, Lock, Reading, Result, SHELVES, Space, Store};

/// Objects are written here and then renamed, so a name on a shelf always leads to a whole object.
const STAGING: &str = "staging";
/// Space that is given back when the disk fills, so that the volume can still be mounted and
/// cleaned up.
const RESERVE: &str = "reserve";
/// It takes a quarter of what is free, within these. The most holds an open pack and a checkpoint.
const RESERVE_BYTES: std::ops::RangeInclusive<u64> = 16 << 20..=64 << 20;
/// For the blocks that a new name takes, and for rounding.
const RELEASE_SLACK_BYTES: u64 = 256 << 10;
const OPEN_FILES: usize = 64;
/// The most zeros that are written ahead of appends. A sync that changes neither a file's length nor
/// its blocks writes no metadata, and takes half the time. `fallocate` would not do: its blocks
/// change state when they are first written.
const ZEROS_AHEAD_BYTES: u64 = 1 << 20;
/// Zeros pay only if this many appends like the last fit in them.
const APPENDS_AHEAD: u64 = 8;
/// This much of the end of an append tells it from whatever was there.
const RECOGNISED_BYTES: usize = 16;

pub struct Folder {
    location: String,
    disk: Arc<dyn Disk>,
    durable: bool,
    readers: Cache<String, Arc<dyn File>>,
    appender: Mutex<Option<Appender>>,
    staged_count: AtomicU64,
}

/// The object that was last appended to.
struct Appender {
    name: String,
    file: Arc<dyn File>,
    /// Where the zeros after its content end.
    padded_to: u64,
}

impl Folder {
    pub fn new(path: &Path) -> Self {
        Self::on_disk(&path.to_string_lossy(), Arc::new(path.to_owned()))
    }

    pub fn on_disk(location: &str, disk: Arc<dyn Disk>) -> Self {
        Self {
            location: location.to_owned(),
            disk,
            durable: true,
            readers: Cache::new(OPEN_FILES),
            appender: Mutex::default(),
            staged_count: AtomicU64::new(0),
        }
    }

    /// For copies that can be fetched again: nothing is synced, so a crash may leave an object
    /// damaged.
    pub fn disposable(self) -> Self {
        Self {
            durable: false,
            ..self
        }
    }

    fn write_object(&self, name: &str, parts: &[&[u8]], replace: bool) -> Result<()> {
        let result = self.with_reserve(parts, || self.stage_and_rename(name, parts, replace));
        self.forget_handles(name);
        result.map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::Gone,
            _ => error.into(),
        })
    }

    /// Tries a write of `parts` again while the disk is full and some of the reserve is left.
    fn with_reserve(&self, parts: &[&[u8]], write: impl Fn() -> io::Result<()>) -> io::Result<()> {
        let bytes: usize = parts.iter().map(|part| part.len()).sum();
        let mut result = write();
        while result.as_ref().is_err_and(is_full)
            && self.durable
            && self.release_reserve(bytes as u64).is_ok()
        {
            result = write();
        }
        result
    }

    fn stage_and_rename(&self, name: &str, parts: &[&[u8]], replace: bool) -> io::Result<()> {
        let (staged, file) = loop {
            let count = self.staged_count.fetch_add(1, Ordering::Relaxed);
            let staged = format!("{STAGING}/{}-{count}", std::process::id());
            match self.disk.open(&staged, Access::CreateNew) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                file => break (staged, file?),
            }
        };
        // A crash before the rename leaves only a staged file, which the next holder of the lock
        // removes.
        if let Err(error) = write_parts(&*file, 0, parts)
            .and_then(|()| self.sync(&*file))
            .and_then(|()| self.disk.rename(&staged, name, replace))
        {
            let _ = self.disk.remove(&staged);
            return Err(error);
        }
        if self.durable {
            self.disk.sync_folder(shelf_of(name))
        } else {
            Ok(())
        }
    }

    fn sync(&self, file: &dyn File) -> io::Result<()> {
        if self.durable { file.sync() } else { Ok(()) }
    }

    /// Frees room for one object. Whatever filled the disk would take any more than that.
    fn release_reserve(&self, bytes: u64) -> io::Result<()> {
        let reserve = self.disk.open(RESERVE, Access::Write)?;
        match reserve.size()?.checked_sub(bytes + RELEASE_SLACK_BYTES) {
            Some(left) => reserve.truncate(left),
            None => self.disk.remove(RESERVE),
        }
    }

    fn space_with_reserve(&self) -> io::Result<Space> {
        let reserve_bytes = self
            .disk
            .open(RESERVE, Access::Read)
            .and_then(|file| file.size())
            .unwrap_or(0);
        Ok(Space {
            reserve_bytes,
            ..self.disk.space()?
        })
    }

    fn forget_handles(&self, name: &str) {
        self.readers.remove(name);
        if name.starts_with("journal/") {
            self.appender.lock().take_if(|open| open.name == name);
        }
    }

    /// Tells a missing object from a missing store.
    fn explain(&self, name: &str, error: io::Error) -> Error {
        match error.kind() {
            ErrorKind::NotFound if !self.disk.exists(shelf_of(name)).unwrap_or(false) => {
                Error::Gone
            }
            _ => error.into(),
        }
    }
}

impl Store for Folder {
    fn location(&self) -> &str {
        &self.location
    }

    fn contents(&self) -> Result<Contents> {
        match self.disk.list("") {
            Ok(names) if names.iter().all(|(name, _)| name == "lost+found") => Ok(Contents::Empty),
            Ok(_) => Ok(Contents::Something),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Contents::Missing),
            Err(error) if error.kind() == ErrorKind::NotADirectory => Ok(Contents::Something),
            Err(error) => Err(error.into()),
        }
    }

    fn prepare(&self) -> Result<()> {
        for folder in SHELVES.into_iter().chain([STAGING]) {
            self.disk.make_folder(folder)?;
        }
        Ok(())
    }

    fn put(&self, name: &str, parts: &[&[u8]]) -> Result<()> {
        self.write_object(name, parts, true)
    }

    fn create(&self, name: &str, bytes: &[u8]) -> Result<()> {
        // Staging needs space, and a full disk must still say that the name is taken.
        if self.exists(name)? {
            Err(Error::Exists)
        } else {
            self.write_object(name, &[bytes], false)
        }
    }

    fn is_local(&self) -> bool {
        true
    }

    fn append(&self, name: &str, offset: u64, parts: &[&[u8]]) -> Result<()> {
        let explain = |error| self.explain(name, error);
        let held = self.appender.lock().take().filter(|open| open.name == name);
        let mut open = match held {
            Some(held) => held,
            None => Appender {
                name: name.to_owned(),
                file: self.disk.open(name, Access::Write).map_err(explain)?,
                padded_to: 0,
            },
        };
        self.with_reserve(parts, || write_parts(&*open.file, offset, parts))?;
        let bytes: u64 = parts.iter().map(|part| part.len() as u64).sum();
        let end = offset + bytes;
        let zeros = (end / 2).min(ZEROS_AHEAD_BYTES);
        if end > open.padded_to && zeros >= bytes * APPENDS_AHEAD {
            // A full disk does without them.
            let _ = open.file.write_at(end, &vec![0; zeros as usize]);
            open.padded_to = end + zeros;
        }
        // A sync is not tried again, since the second could succeed without writing anything.
        self.sync(&*open.file)?;

        // An open file takes writes even after it was deleted or replaced by a copy, and those
        // would be lost.
        let last = parts.last().copied().unwrap_or_default();
        let written = &last[last.len().saturating_sub(RECOGNISED_BYTES)..];
        let found = &mut [0; RECOGNISED_BYTES][..written.len()];
        let named = self.disk.open(name, Access::Read).map_err(explain)?;
        if named.read_at(end - written.len() as u64, found).is_err() || found != written {
            return Err(Error::Failed(format!("{name} has been replaced")));
        }
        *self.appender.lock() = Some(open);
        Ok(())
    }

    fn get(&self, name: &str) -> Result<Vec<u8>> {
        let file = self
            .disk
            .open(name, Access::Read)
            .map_err(|error| self.explain(name, error))?;
        let size = file.size()?;
        if size > crate::MAX_OBJECT_BYTES {
            return Err(Error::too_large(name));
        }
        let mut bytes = vec![0; size as usize];
        file.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    fn read_at(&self, name: &str, offset: u64, buffer: &mut [u8], how: Reading) -> Result<()> {
        if how == Reading::IfReady {
            return self
                .readers
                .get(name)
                .filter(|file| file.read_if_cached(offset, buffer))
                .map(drop)
                .ok_or(Error::NotFound);
        }
        let file = self
            .readers
            .get_or_insert_with(name, || self.disk.open(name, Access::Read));
        file.and_then(|file| file.read_at(offset, buffer))
            .map_err(|error| {
                self.readers.remove(name);
                self.explain(name, error)
            })
    }

    fn distrust(&self, name: &str) {
        self.readers.remove(name);
    }

    fn exists(&self, name: &str) -> Result<bool> {
        match self.disk.exists(name)? {
            false if !self.disk.exists(shelf_of(name))? => Err(Error::Gone),
            exists => Ok(exists),
        }
    }

    fn list(&self, shelf: &str) -> Result<Vec<Listed>> {
        let names = self.disk.list(shelf).map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => Error::Gone,
            _ => error.into(),
        })?;
        let mut listed: Vec<_> = names
            .into_iter()
            .map(|(name, bytes)| Listed {
                name: format!("{shelf}/{name}"),
                bytes,
            })
            .collect();
        listed.sort();
        Ok(listed)
    }

    fn delete(&self, name: &str) -> Result<()> {
        let result = self
            .disk
            .remove(name)
            .map_err(|error| self.explain(name, error));
        self.forget_handles(name);
        result.or_else(|error| {
            if error == Error::NotFound {
                Ok(())
            } else {
                Err(error)
            }
        })
    }

    fn space(&self) -> Result<Option<Space>> {
        Ok(Some(self.space_with_reserve()?))
    }

    fn lock(&self) -> Result<Lock> {
        Ok(self.disk.lock()?)
    }

    fn tidy(&self) -> Result<()> {
        // Some tools that copy a store leave out its empty folders.
        if self.disk.exists("label")? {
            self.prepare()?;
        }
        for (name, _) in self.disk.list(STAGING)? {
            let _ = self.disk.remove(&format!("{STAGING}/{name}"));
        }
        self.keep_reserve();
        Ok(())
    }

    /// Best effort: a disk without room for a reserve, or without `fallocate`, still works.
    fn keep_reserve(&self) {
        let Ok(space) = self.space_with_reserve() else {
            return;
        };
        let wanted = ((space.free_bytes + space.reserve_bytes) / 4).min(*RESERVE_BYTES.end());
        let is_due = wanted >= *RESERVE_BYTES.start() && wanted > space.reserve_bytes;
        if !is_due || !self.durable || !self.disk.exists(STAGING).unwrap_or(false) {
            return;
        }
        let reserve = self.disk.open(RESERVE, Access::Write);
        if let Ok(file) = reserve.or_else(|_| self.disk.open(RESERVE, Access::CreateNew)) {
            let _ = file.allocate(wanted);
        }
    }
}

fn write_parts(file: &dyn File, mut offset: u64, parts: &[&[u8]]) -> io::Result<()> {
    for part in parts {
        file.write_at(offset, part)?;
        offset += part.len() as u64;
    }
    Ok(())
}

fn shelf_of(name: &str) -> &str {
    name.split_once('/').map_or("", |(shelf, _)| shelf)
}

fn is_full(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded
    )
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            _ if is_full(&error) => Self::Full,
            ErrorKind::NotFound => Self::NotFound,
            ErrorKind::AlreadyExists => Self::Exists,
            ErrorKind::UnexpectedEof => Self::Short,
            _ => Self::Failed(error.to_string()),
        }
    }
}
