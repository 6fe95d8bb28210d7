//! A bucket with Object Lock. It keeps every version, by a clock of its own.

use std::ops::Range;
use std::sync::Arc;

use annal_env::WallNanos;
use annal_store::{
    Contents, Error, Listed, Lock, Reading, Result, Space, Store, Version, Versions,
};
use bytes::Bytes;
use parking_lot::Mutex;

pub const LOCATION: &str = "vault";

#[derive(Clone)]
struct Stored {
    version: Version,
    bytes: Bytes,
    until: Option<WallNanos>,
}

#[derive(Default)]
pub(crate) struct Shelves {
    /// Oldest first.
    versions: Vec<Stored>,
    written: u64,
}

/// One client's way to it.
pub struct Vault {
    pub(crate) shelves: Arc<Mutex<Shelves>>,
    pub(crate) clock: Box<dyn Fn() -> WallNanos + Send + Sync>,
    /// Fails as the client's calls do.
    pub(crate) reach: Box<dyn Fn() -> Result<()> + Send + Sync>,
}

impl Vault {
    /// Either the request or its reply may be lost.
    fn call<T>(&self, work: impl FnOnce(&mut Shelves) -> Result<T>) -> Result<T> {
        (self.reach)()?;
        let result = work(&mut self.shelves.lock());
        (self.reach)()?;
        result
    }

    fn add(&self, name: &str, bytes: Option<Vec<u8>>, until: Option<WallNanos>) -> Result<()> {
        let time = (self.clock)();
        assert!(
            until.is_none_or(|until| until > time),
            "a lock must end in the future"
        );
        self.call(|shelves| {
            shelves.written += 1;
            let version = Version {
                name: name.into(),
                id: shelves.written.to_string(),
                time,
                bytes: bytes.as_ref().map(|bytes| bytes.len() as u64),
            };
            shelves.versions.push(Stored {
                version,
                bytes: bytes.unwrap_or_default().into(),
                until,
            });
            Ok(())
        })
    }

    fn with_version<T>(
        &self,
        version: &Version,
        work: impl FnOnce(&mut Stored) -> Result<T>,
    ) -> Result<T> {
        self.call(|shelves| {
            work(
                shelves
                    .versions
                    .iter_mut()
                    .find(|stored| stored.version.id == version.id)
                    .ok_or(Error::NotFound)?,
            )
        })
    }
}

impl Store for Vault {
    fn location(&self) -> &str {
        LOCATION
    }

    fn contents(&self) -> Result<Contents> {
        self.call(|shelves| {
            Ok(if shelves.versions.is_empty() {
                Contents::Empty
            } else {
                Contents::Something
            })
        })
    }

    fn prepare(&self) -> Result<()> {
        Ok(())
    }

    fn put(&self, name: &str, parts: &[&[u8]]) -> Result<()> {
        self.add(name, Some(parts.concat()), None)
    }

    fn create(&self, name: &str, bytes: &[u8]) -> Result<()> {
        if self.exists(name)? {
            Err(Error::Exists)
        } else {
            self.put(name, &[bytes])
        }
    }

    fn is_local(&self) -> bool {
        false
    }

    fn append(&self, _: &str, _: u64, _: &[&[u8]]) -> Result<()> {
        panic!("a bucket cannot append")
    }

    fn get(&self, name: &str) -> Result<Vec<u8>> {
        self.call(|shelves| {
            let newest = shelves
                .versions
                .iter()
                .rfind(|stored| stored.version.name == name);
            let written = newest.filter(|stored| stored.version.bytes.is_some());
            Ok(written.ok_or(Error::NotFound)?.bytes.to_vec())
        })
    }

    fn read_at(&self, name: &str, offset: u64, buffer: &mut [u8], _: Reading) -> Result<()> {
        let start = offset as usize;
        buffer.copy_from_slice(
            self.get(name)?
                .get(start..start + buffer.len())
                .ok_or(Error::Short)?,
        );
        Ok(())
    }

    fn distrust(&self, _: &str) {}

    fn exists(&self, name: &str) -> Result<bool> {
        match self.get(name) {
            Err(Error::NotFound) => Ok(false),
            found => found.map(|_| true),
        }
    }

    fn list(&self, shelf: &str) -> Result<Vec<Listed>> {
        let mut versions = self.versions(&format!("{shelf}/"))?;
        versions.sort_by(|a, b| a.name.cmp(&b.name));
        versions.dedup_by(|older, newer| older.name == newer.name);
        Ok(versions
            .into_iter()
            .filter_map(|version| {
                Some(Listed {
                    bytes: version.bytes?,
                    name: version.name,
                })
            })
            .collect())
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.add(name, None, None)
    }

    fn space(&self) -> Result<Option<Space>> {
        Ok(None)
    }

    fn lock(&self) -> Result<Lock> {
        Ok(Lock::Unsupported)
    }

    fn tidy(&self) -> Result<()> {
        Ok(())
    }
}

impl Versions for Vault {
    fn clock(&self) -> Result<WallNanos> {
        self.call(|_| Ok((self.clock)()))
    }

    fn put_locked(&self, name: &str, parts: &[&[u8]], until: WallNanos) -> Result<()> {
        self.add(name, Some(parts.concat()), Some(until))
    }

    fn versions(&self, prefix: &str) -> Result<Vec<Version>> {
        self.call(|shelves| {
            let versions = shelves.versions.iter().rev().map(|stored| &stored.version);
            Ok(versions
                .filter(|version| version.name.starts_with(prefix))
                .cloned()
                .collect())
        })
    }

    fn locked_until(&self, version: &Version) -> Result<Option<WallNanos>> {
        self.with_version(version, |stored| Ok(stored.until))
    }

    fn extend_lock(&self, version: &Version, until: WallNanos) -> Result<()> {
        self.with_version(version, |stored| {
            if stored.until > Some(until) || stored.version.bytes.is_none() {
                return Err(Error::Failed("a lock cannot be shortened".into()));
            }
            stored.until = Some(until);
            Ok(())
        })
    }

    fn read_version(&self, version: &Version, range: Range<u64>) -> Result<Bytes> {
        self.with_version(version, |stored| {
            let end = stored.bytes.len().min(range.end as usize);
            if range.start as usize >= end {
                return Err(Error::Short);
            }
            Ok(stored.bytes.slice(range.start as usize..end))
        })
    }

    fn delete_version(&self, version: &Version) -> Result<()> {
        let now = (self.clock)();
        self.call(|shelves| {
            let is_it = |stored: &Stored| stored.version.id == version.id;
            if shelves
                .versions
                .iter()
                .any(|stored| is_it(stored) && stored.until > Some(now))
            {
                return Err(Error::Failed("it is locked".into()));
            }
            shelves.versions.retain(|stored| !is_it(stored));
            Ok(())
        })
    }
}
