//! A store that behaves as S3 does: it cannot append or lock, and when things go wrong its listings
//! stop short.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use annal_store::{Contents, Error, Folder, Listed, Lock, Reading, Result, Space, Store};

use crate::Life;

/// In nanodollars. A LIST costs what a PUT does.
const PUT: u64 = 5000;
const GET: u64 = 400;

pub(crate) struct Bucket {
    pub folder: Folder,
    pub life: Arc<Life>,
    /// Whether it ignores create-if-absent, as Garage and Google Cloud Storage do.
    pub is_racy: bool,
}

impl Bucket {
    fn charge(&self, price: u64) {
        self.life.nanodollars.fetch_add(price, Relaxed);
    }

    /// An object that can be seen is durable, however its write ended.
    fn atomically(&self, write: impl FnOnce() -> Result<()>) -> Result<()> {
        self.charge(PUT);
        self.folder.exists("label/reachable")?;
        self.life.undisturbed(write)?;
        self.folder.exists("label/reply").map(drop)
    }
}

impl Store for Bucket {
    fn location(&self) -> &str {
        self.folder.location()
    }

    fn contents(&self) -> Result<Contents> {
        let listed = |shelf| {
            self.folder.list(shelf).or_else(|error| {
                if error == Error::Gone {
                    Ok(Vec::new())
                } else {
                    Err(error)
                }
            })
        };
        let objects = annal_store::SHELVES
            .map(listed)
            .into_iter()
            .collect::<Result<Vec<_>>>()?
            .concat();
        Ok(if objects.is_empty() {
            Contents::Empty
        } else {
            Contents::Something
        })
    }

    fn prepare(&self) -> Result<()> {
        self.folder.prepare()
    }

    fn put(&self, name: &str, parts: &[&[u8]]) -> Result<()> {
        self.prepare()
            .and_then(|()| self.atomically(|| self.folder.put(name, parts)))
    }

    /// A client that retries a write whose reply was lost is told that the object exists.
    fn create(&self, name: &str, bytes: &[u8]) -> Result<()> {
        if self.is_racy {
            return self.put(name, &[bytes]);
        }
        self.atomically(|| self.folder.create(name, bytes))?;
        if self.life.rng.one_in(4) {
            Err(Error::Exists)
        } else {
            Ok(())
        }
    }

    fn is_local(&self) -> bool {
        false
    }

    fn append(&self, _: &str, _: u64, _: &[&[u8]]) -> Result<()> {
        panic!("a bucket cannot append")
    }

    fn get(&self, name: &str) -> Result<Vec<u8>> {
        self.charge(GET);
        self.folder.get(name)
    }

    fn read_at(&self, name: &str, offset: u64, buffer: &mut [u8], how: Reading) -> Result<()> {
        self.charge(GET);
        self.folder.distrust(name);
        self.folder.read_at(name, offset, buffer, how)
    }

    fn distrust(&self, _: &str) {}

    fn exists(&self, name: &str) -> Result<bool> {
        self.charge(GET);
        self.folder.exists(name)
    }

    fn list(&self, shelf: &str) -> Result<Vec<Listed>> {
        self.charge(PUT);
        let mut listed = self.folder.list(shelf)?;
        let rng = &self.life.rng;
        if self.life.failures.load(Relaxed) > 0 && rng.one_in(3) {
            listed.truncate(rng.below(listed.len() + 1));
        }
        Ok(listed)
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.folder.delete(name)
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
