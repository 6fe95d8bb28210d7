//! A bucket as it was at a time, whatever has been written or deleted since.

use std::collections::BTreeMap;
use std::sync::Arc;

use annal_env::WallNanos;
use bytes::Bytes;
use parking_lot::Mutex;

use super::{Version, Versions, by_name, true_version};
use crate::cache::Origin;
use crate::{Cache, Contents, Error, Listed, Lock, Reading, Result, SHELVES, Space, Store};

pub struct AsOf {
    past: Arc<Past>,
    cache: Option<Arc<Cache>>,
}

struct Past {
    bucket: Arc<dyn Versions>,
    time: WallNanos,
    /// It differs from the bucket's, whose cached blocks may be of other versions.
    cache_name: String,
    /// They are listed once.
    objects: Mutex<Option<Arc<BTreeMap<String, Version>>>>,
}

fn read_only<T>() -> Result<T> {
    Err(Error::Failed(
        "it is read as of a time, and cannot be changed".into(),
    ))
}

impl AsOf {
    /// Touches nothing until the first call.
    pub fn new(bucket: Arc<dyn Versions>, time: WallNanos, cache: Option<Arc<Cache>>) -> Self {
        let cache_name = format!("{} as of {time}", bucket.location());
        Self {
            past: Arc::new(Past {
                bucket,
                time,
                cache_name,
                objects: Mutex::default(),
            }),
            cache,
        }
    }
}

impl Past {
    fn objects(&self) -> Result<Arc<BTreeMap<String, Version>>> {
        let mut known = self.objects.lock();
        match &*known {
            Some(objects) => Ok(objects.clone()),
            None => Ok(known.insert(Arc::new(self.list_objects()?)).clone()),
        }
    }

    fn list_objects(&self) -> Result<BTreeMap<String, Version>> {
        let mut objects = BTreeMap::new();
        let mut first_record: Option<WallNanos> = None;
        for shelf in SHELVES {
            for (name, mut versions) in by_name(&*self.bucket, shelf)? {
                let is_record = shelf == "journal" && !name.ends_with("zz-end");
                if is_record {
                    let written = versions.iter().filter(|version| version.bytes.is_some());
                    first_record = written
                        .map(|version| version.time)
                        .chain(first_record)
                        .min();
                }
                versions.retain(|version| version.time <= self.time);
                // Anyone can add a marker, so one hides nothing that could be needed. Old records
                // are not, and would each be read.
                if is_record
                    && versions
                        .first()
                        .is_some_and(|newest| newest.bytes.is_none())
                {
                    continue;
                }
                objects.extend(true_version(&versions).map(|version| (name, version.clone())));
            }
        }
        match first_record {
            Some(first) if first > self.time => {
                // Rounded up, so that it can be given as it is shown.
                let second =
                    jiff::Timestamp::from_second(first / 1_000_000_000 + 1).unwrap_or_default();
                Err(Error::TooEarly(second.to_string()))
            }
            _ => Ok(objects),
        }
    }

    fn version(&self, name: &str) -> Result<Version> {
        self.objects()?.get(name).cloned().ok_or(Error::NotFound)
    }
}

impl Origin for Past {
    fn cache_name(&self) -> &str {
        &self.cache_name
    }

    fn get_range(&self, name: &str, range: std::ops::Range<u64>) -> Result<Bytes> {
        self.bucket.read_version(&self.version(name)?, range)
    }
}

impl Store for AsOf {
    fn location(&self) -> &str {
        self.past.bucket.location()
    }

    fn contents(&self) -> Result<Contents> {
        Ok(if self.past.objects()?.is_empty() {
            Contents::Empty
        } else {
            Contents::Something
        })
    }

    fn prepare(&self) -> Result<()> {
        read_only()
    }

    fn put(&self, _: &str, _: &[&[u8]]) -> Result<()> {
        read_only()
    }

    fn create(&self, _: &str, _: &[u8]) -> Result<()> {
        read_only()
    }

    fn is_local(&self) -> bool {
        false
    }

    fn append(&self, _: &str, _: u64, _: &[&[u8]]) -> Result<()> {
        read_only()
    }

    fn get(&self, name: &str) -> Result<Vec<u8>> {
        match self.past.version(name)?.bytes {
            Some(bytes @ 1..) => Ok(self.past.get_range(name, 0..bytes)?.into()),
            _ => Ok(Vec::new()),
        }
    }

    fn read_at(&self, name: &str, offset: u64, buffer: &mut [u8], how: Reading) -> Result<()> {
        crate::cache::read_through(
            self.cache.as_ref(),
            self.past.clone(),
            name,
            (offset, buffer),
            how,
        )
    }

    fn distrust(&self, name: &str) {
        if let Some(cache) = &self.cache {
            cache.discard(&*self.past, name);
        }
    }

    fn exists(&self, name: &str) -> Result<bool> {
        Ok(self.past.objects()?.contains_key(name))
    }

    fn list(&self, shelf: &str) -> Result<Vec<Listed>> {
        let objects = self.past.objects()?;
        let on_shelf = objects.range(format!("{shelf}/")..format!("{shelf}0"));
        let describe = |(name, version): (&String, &Version)| Listed {
            name: name.clone(),
            bytes: version.bytes.unwrap_or(0),
        };
        Ok(on_shelf.map(describe).collect())
    }

    fn delete(&self, _: &str) -> Result<()> {
        read_only()
    }

    fn space(&self) -> Result<Option<Space>> {
        Ok(None)
    }

    fn lock(&self) -> Result<Lock> {
        Ok(Lock::Unsupported)
    }

    fn tidy(&self) -> Result<()> {
        read_only()
    }
}
