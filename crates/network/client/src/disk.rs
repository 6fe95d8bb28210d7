//! Blocks on the local disk, sealed, from one mount to the next.
//!
//! A block is found by its content's tag, which the server gives only to those who may read it, so
//! none is ever stale. When the folder `new` has reached half the capacity it becomes `old`. That
//! needs no index in memory.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use annal_env::Env;
use annal_seal::{Keyring, Kind, Secret, VolumeId};

/// Blocks that arrive faster than the disk takes them are not kept.
const QUEUED_BLOCKS: usize = 256;
const SMALLEST_FILE_BYTES: u64 = 4096;

pub(crate) type Key = ([u8; 16], u64);

pub struct DiskCache {
    shelf: Arc<Shelf>,
    queue: mpsc::SyncSender<Order>,
}

enum Order {
    Store(Key, Vec<u8>),
    Confirm(mpsc::Sender<()>),
}

struct Shelf {
    folders: [PathBuf; 2],
    keys: Keyring,
    naming_key: Secret,
}

fn label((tag, block): Key) -> Vec<u8> {
    [&tag[..], &block.to_le_bytes()].concat()
}

impl Shelf {
    fn paths(&self, key: Key) -> [PathBuf; 2] {
        let name = u128::from_le_bytes(
            *self
                .naming_key
                .hash(&label(key))
                .first_chunk()
                .expect("a hash is longer"),
        );
        self.folders
            .each_ref()
            .map(|folder| folder.join(format!("{name:032x}")))
    }

    fn fill(&self, capacity_bytes: u64, orders: mpsc::Receiver<Order>) {
        let [new, old] = &self.folders;
        let sizes = fs::read_dir(new)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.metadata().ok());
        let mut bytes: u64 = sizes.map(|file| file.len().max(SMALLEST_FILE_BYTES)).sum();
        for order in orders {
            let (key, block) = match order {
                Order::Store(key, block) => (key, block),
                Order::Confirm(done) => {
                    let _ = done.send(());
                    continue;
                }
            };
            bytes += (block.len() as u64).max(SMALLEST_FILE_BYTES);
            if bytes > capacity_bytes / 2 {
                let _ = (
                    fs::remove_dir_all(old),
                    fs::rename(new, old),
                    fs::create_dir(new),
                );
                bytes = block.len() as u64;
            }
            // One that is cut short fails to open, like any other damage.
            let _ = fs::write(
                &self.paths(key)[0],
                self.keys
                    .seal_whole(Kind::Cached, &[label(key), block].concat()),
            );
        }
    }
}

impl DiskCache {
    /// `None` if there is no room for one, or the folder cannot be made.
    pub fn open(
        folder: &Path,
        capacity_bytes: u64,
        secret: &[u8; 32],
        env: Env,
    ) -> Option<Arc<Self>> {
        let folders = ["new", "old"].map(|name| folder.join(name));
        fs::create_dir_all(&folders[0])
            .ok()
            .filter(|()| capacity_bytes >= 1 << 20)?;
        let keys = Keyring::new(
            VolumeId([0; 16]),
            vec![Secret::derived_from(secret, "annal 1 client cache")],
            env,
        );
        let shelf = Arc::new(Shelf {
            folders,
            naming_key: keys.naming_key("annal 1 client cache names"),
            keys,
        });
        let (queue, orders) = mpsc::sync_channel(QUEUED_BLOCKS);
        let filled = shelf.clone();
        std::thread::Builder::new()
            .name("annal-cache".into())
            .spawn(move || filled.fill(capacity_bytes, orders))
            .ok()?;
        Some(Arc::new(Self { shelf, queue }))
    }

    pub(crate) fn has(&self, key: Key) -> bool {
        self.shelf.paths(key).iter().any(|path| path.exists())
    }

    pub(crate) fn get(&self, key: Key) -> Option<Vec<u8>> {
        let [new, old] = self.shelf.paths(key);
        let (sealed, is_old) = fs::read(new)
            .map(|sealed| (sealed, false))
            .or_else(|_| fs::read(old).map(|sealed| (sealed, true)))
            .ok()?;
        let block = self
            .shelf
            .keys
            .open_whole(Kind::Cached, &sealed)
            .ok()?
            .strip_prefix(&label(key)[..])?
            .to_vec();
        if is_old {
            self.put(key, &block);
        }
        Some(block)
    }

    pub(crate) fn put(&self, key: Key, block: &[u8]) {
        let _ = self.queue.try_send(Order::Store(key, block.to_vec()));
    }

    /// Returns once what it has been given is written.
    pub fn flush(&self) {
        let (done, is_done) = mpsc::channel();
        let _ = self
            .queue
            .send(Order::Confirm(done))
            .map(|()| is_done.recv());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_newest_within_its_capacity_and_opens_for_its_key_only() {
        let folder = tempfile::tempdir().unwrap();
        let open =
            |secret| DiskCache::open(folder.path(), 1 << 20, &[secret; 32], Env::system()).unwrap();
        let cache = open(1);
        let block = b"plain words ".repeat(5000);
        for number in 0..100 {
            cache.put(([7; 16], number), &block);
        }
        cache.flush();
        let files = ["new", "old"]
            .into_iter()
            .flat_map(|name| fs::read_dir(folder.path().join(name)).unwrap());
        let stored: Vec<u8> = files
            .flat_map(|file| fs::read(file.unwrap().path()).unwrap())
            .collect();
        assert!(stored.len() < 1 << 20 && !stored.windows(11).any(|part| part == b"plain words"));
        assert_eq!(
            [0, 99].map(|number| open(1).get(([7; 16], number))),
            [None, Some(block)]
        );
        assert_eq!(open(2).get(([7; 16], 99)), None);
        let path = |number| cache.shelf.paths(([7; 16], number))[0].clone();
        fs::copy(path(99), path(0)).unwrap();
        assert_eq!(cache.get(([7; 16], 0)), None);
    }
}
