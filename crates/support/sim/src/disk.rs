//! A disk that forgets what was not synced, and a process's fallible view of it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use annal_store::disk::{Access, Disk, File};
use annal_store::{Lock, Space};
use parking_lot::Mutex;

use crate::Rng;

const SECTOR_BYTES: usize = 512;

#[derive(Clone, Default)]
struct Content {
    bytes: Vec<u8>,
    /// This much of the length is safe.
    synced: usize,
    /// From here, zeros have been written over since the last sync. Nothing else ever is.
    filled_from: Option<usize>,
    /// After a failed sync the kernel takes the pages for clean, and later syncs succeed without
    /// writing them.
    doomed: bool,
}

type Names = BTreeMap<String, Arc<Mutex<Content>>>;

#[derive(Default)]
struct Platter {
    folders: BTreeSet<String>,
    names: Names,
    durable_names: Names,
    holder: Option<(Weak<()>, Arc<Life>)>,
}

#[derive(Default)]
pub struct SimDisk {
    platter: Mutex<Platter>,
    /// Whether its store behaves as S3 does.
    pub is_bucket: AtomicBool,
    /// Whether creating a name is a look and then a write, which two processes can both pass. It
    /// then has no lock either.
    pub is_racy: AtomicBool,
    /// Syncs of files and folders whose path starts with this do nothing, to show that the tests
    /// notice.
    pub ignored_syncs: Mutex<Option<(bool, &'static str)>>,
}

/// One run of a process.
pub struct Life {
    pub(crate) rng: Rng,
    calls: AtomicU64,
    pub bytes_read: AtomicU64,
    /// What its requests to buckets would cost at AWS.
    pub nanodollars: AtomicU64,
    dead: AtomicBool,
    /// How many calls in a thousand fail.
    pub failures: AtomicU32,
    unreachable: Mutex<Vec<Arc<SimDisk>>>,
    interruption: Mutex<Option<(u64, Interruption)>>,
}

type Interruption = Box<dyn FnOnce() + Send>;

impl Life {
    pub fn new(rng: Rng) -> Arc<Self> {
        Arc::new(Self {
            rng,
            calls: 0.into(),
            bytes_read: 0.into(),
            dead: false.into(),
            failures: 0.into(),
            nanodollars: 0.into(),
            unreachable: Mutex::default(),
            interruption: Mutex::default(),
        })
    }

    /// Stops the process just before its `calls`th call from now, for as long as `meanwhile` takes.
    pub fn interrupt_after(&self, calls: u64, meanwhile: impl FnOnce() + Send + 'static) {
        *self.interruption.lock() = Some((self.calls.load(Relaxed) + calls, Box::new(meanwhile)));
    }

    /// Kills it at some call among the next `within`.
    pub fn doom(self: &Arc<Self>, within: usize) {
        let dying = self.clone();
        self.interrupt_after(self.rng.below(within) as u64, move || dying.kill());
    }

    /// Runs `work` with no failure and no interruption.
    pub(crate) fn undisturbed<T>(&self, work: impl FnOnce() -> T) -> T {
        let failures = self.failures.swap(0, Relaxed);
        let interruption = self.interruption.lock().take();
        let result = work();
        self.failures.store(failures, Relaxed);
        *self.interruption.lock() = interruption;
        result
    }

    /// These disks are out of this process's reach, though not out of others'.
    pub fn cut_off(&self, disks: Vec<Arc<SimDisk>>) {
        *self.unreachable.lock() = disks;
    }

    /// From now on its calls fail and change nothing.
    pub fn kill(&self) {
        self.dead.store(true, Relaxed);
        self.interruption.lock().take();
    }

    /// How many calls it has made to disks.
    pub fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }

    pub fn is_dead(&self) -> bool {
        self.dead.load(Relaxed)
    }
}

impl SimDisk {
    pub fn port(self: &Arc<Self>, life: &Arc<Life>) -> Arc<dyn Disk> {
        Arc::new(Port {
            disk: self.clone(),
            life: life.clone(),
        })
    }

    /// Each name and each sector that was not synced is kept or lost by chance.
    pub fn cut_power(&self, rng: &Rng) {
        let mut platter = self.platter.lock();
        let Platter {
            names,
            durable_names,
            ..
        } = &mut *platter;
        for name in names
            .keys()
            .chain(durable_names.keys())
            .cloned()
            .collect::<BTreeSet<_>>()
        {
            if rng.one_in(2) {
                match names.get(&name) {
                    Some(file) => durable_names.insert(name, file.clone()),
                    None => durable_names.remove(&name),
                };
            }
        }
        *names = durable_names.clone();
        for file in names.values() {
            let file = &mut *file.lock();
            if rng.one_in(2) {
                file.bytes
                    .truncate(file.synced + rng.below(file.bytes.len() - file.synced + 1));
            }
            if !rng.one_in(3) {
                let safe_bytes = file.filled_from.unwrap_or(file.synced).min(file.synced);
                for sector in file.bytes[safe_bytes..]
                    .chunks_mut(SECTOR_BYTES)
                    .filter(|_| rng.one_in(2))
                {
                    sector.fill(0);
                }
            }
            file.synced = file.bytes.len();
            file.filled_from = None;
            file.doomed = false;
        }
    }

    /// Flips a bit, cuts short or deletes one object that `eligible` accepts, and returns its name.
    pub fn rot(&self, rng: &Rng, eligible: impl Fn(&str) -> bool) -> Option<String> {
        let mut platter = self.platter.lock();
        let names: Vec<String> = platter
            .names
            .keys()
            .filter(|name| name.contains('/') && eligible(name))
            .cloned()
            .collect();
        let name = names.get(rng.below(names.len().max(1)))?.clone();
        let file = platter.names[&name].clone();
        let file = &mut *file.lock();
        let at = rng.below(file.bytes.len().max(1));
        match rng.below(8) {
            0 => {
                _ = (
                    platter.names.remove(&name),
                    platter.durable_names.remove(&name),
                )
            }
            1 => file.bytes.truncate(at),
            _ => {
                for byte in file.bytes.iter_mut().skip(at).take(1) {
                    *byte ^= 1 << rng.below(8);
                }
            }
        }
        file.synced = file.synced.min(file.bytes.len());
        Some(name)
    }

    /// Replaces what this disk holds by a copy of what another holds now.
    pub fn copy_from(&self, other: &Self) {
        let other = other.platter.lock();
        let copy = |file: &Content| {
            Arc::new(Mutex::new(Content {
                synced: file.bytes.len(),
                filled_from: None,
                ..file.clone()
            }))
        };
        let names: Names = other
            .names
            .iter()
            .map(|(name, file)| (name.clone(), copy(&file.lock())))
            .collect();
        *self.platter.lock() = Platter {
            folders: other.folders.clone(),
            durable_names: names.clone(),
            names,
            holder: None,
        };
    }

    pub fn copy_of(other: &Self) -> Self {
        let copy = Self::default();
        copy.copy_from(other);
        copy
    }

    pub fn wipe(&self) {
        self.copy_from(&Self::default());
    }

    /// Adds a file that is already durable.
    pub fn add_file(&self, path: &str, bytes: Vec<u8>) {
        let mut platter = self.platter.lock();
        let file = Arc::new(Mutex::new(Content {
            filled_from: None,
            synced: bytes.len(),
            bytes,
            doomed: false,
        }));
        platter.folders.insert(parent(path).into());
        platter.durable_names.insert(path.into(), file.clone());
        platter.names.insert(path.into(), file);
    }

    /// Every file, with its bytes.
    pub fn files(&self) -> BTreeMap<String, Vec<u8>> {
        self.platter
            .lock()
            .names
            .iter()
            .map(|(name, file)| (name.clone(), file.lock().bytes.clone()))
            .collect()
    }
}

#[derive(Clone)]
struct Port {
    disk: Arc<SimDisk>,
    life: Arc<Life>,
}

impl Port {
    /// A call that fails may have had its effect all the same.
    fn call<T>(&self, effect: impl FnOnce(&mut Platter) -> io::Result<T>) -> io::Result<T> {
        let life = &self.life;
        let calls = life.calls.fetch_add(1, Relaxed);
        let due = life.interruption.lock().take_if(|(at, _)| *at <= calls);
        // Another process does not share this one's thread-local buffers.
        if let Some((_, meanwhile)) = due {
            std::thread::spawn(meanwhile).join().unwrap();
        }
        let fails = life.rng.below(1000) < life.failures.load(Relaxed) as usize;
        if life.is_dead()
            || life
                .unreachable
                .lock()
                .iter()
                .any(|disk| Arc::ptr_eq(disk, &self.disk))
            || (fails && life.rng.one_in(2))
        {
            return Err(io::Error::other("simulated failure"));
        }
        let result = effect(&mut self.disk.platter.lock());
        if fails {
            Err(io::Error::other("simulated loss of the reply"))
        } else {
            result
        }
    }

    fn ignores_sync(&self, of_folder: bool, path: &str) -> bool {
        self.disk
            .ignored_syncs
            .lock()
            .is_some_and(|(folders, start)| folders == of_folder && path.starts_with(start))
    }
}

fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}

impl Platter {
    fn require(&self, folder: &str) -> io::Result<()> {
        if folder.is_empty() || self.folders.contains(folder) {
            Ok(())
        } else {
            Err(ErrorKind::NotFound.into())
        }
    }
}

impl Disk for Port {
    fn make_folder(&self, path: &str) -> io::Result<()> {
        self.call(|platter| Ok(platter.folders.insert(path.into())))
            .map(drop)
    }

    fn sync_folder(&self, path: &str) -> io::Result<()> {
        self.call(|platter| {
            if !self.ignores_sync(true, path) {
                platter.durable_names.retain(|name, _| parent(name) != path);
                let within = platter
                    .names
                    .iter()
                    .filter(|(name, _)| parent(name) == path);
                platter
                    .durable_names
                    .extend(within.map(|(name, file)| (name.clone(), file.clone())));
            }
            platter.require(path)
        })
    }

    fn list(&self, path: &str) -> io::Result<Vec<(String, u64)>> {
        self.call(|platter| {
            let files = platter
                .names
                .iter()
                .map(|(name, file)| (name, file.lock().bytes.len() as u64));
            let within = files
                .chain(platter.folders.iter().map(|name| (name, 0)))
                .filter(|(name, _)| parent(name) == path);
            platter.require(path).map(|()| {
                within
                    .map(|(name, size)| (name.rsplit('/').next().unwrap().into(), size))
                    .collect()
            })
        })
    }

    fn exists(&self, path: &str) -> io::Result<bool> {
        self.call(|platter| Ok(platter.names.contains_key(path) || platter.require(path).is_ok()))
    }

    fn open(&self, path: &str, access: Access) -> io::Result<Arc<dyn File>> {
        let content = self.call(|platter| match (platter.names.get(path), access) {
            (Some(_), Access::CreateNew) => Err(ErrorKind::AlreadyExists.into()),
            (Some(file), _) => Ok(file.clone()),
            (None, Access::CreateNew) => platter
                .require(parent(path))
                .map(|()| platter.names.entry(path.into()).or_default().clone()),
            (None, _) => Err(ErrorKind::NotFound.into()),
        })?;
        Ok(Arc::new(OpenFile {
            port: self.clone(),
            path: path.into(),
            content,
        }))
    }

    fn rename(&self, from: &str, to: &str, replace: bool) -> io::Result<()> {
        if !replace && self.disk.is_racy.load(Relaxed) {
            return if self.exists(to)? {
                Err(ErrorKind::AlreadyExists.into())
            } else {
                self.rename(from, to, true)
            };
        }
        self.call(|platter| {
            platter.require(parent(to))?;
            if !replace && platter.names.contains_key(to) {
                return Err(ErrorKind::AlreadyExists.into());
            }
            let file = platter.names.remove(from).ok_or(ErrorKind::NotFound)?;
            platter.names.insert(to.into(), file);
            Ok(())
        })
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        self.call(|platter| {
            platter
                .names
                .remove(path)
                .map(drop)
                .ok_or(ErrorKind::NotFound.into())
        })
    }

    fn space(&self) -> io::Result<Space> {
        self.call(|_| {
            Ok(Space {
                total_bytes: 1 << 40,
                free_bytes: 1 << 39,
                reserve_bytes: 0,
            })
        })
    }

    fn lock(&self) -> io::Result<Lock> {
        if self.disk.is_racy.load(Relaxed) {
            return Ok(Lock::Unsupported);
        }
        self.call(|platter| {
            if platter
                .holder
                .as_ref()
                .is_some_and(|(guard, life)| guard.strong_count() > 0 && !life.is_dead())
            {
                return Ok(Lock::Busy);
            }
            let guard = Arc::new(());
            platter.holder = Some((Arc::downgrade(&guard), self.life.clone()));
            Ok(Lock::Held(Box::new(guard)))
        })
    }
}

struct OpenFile {
    port: Port,
    path: String,
    content: Arc<Mutex<Content>>,
}

impl File for OpenFile {
    fn size(&self) -> io::Result<u64> {
        self.port
            .call(|_| Ok(self.content.lock().bytes.len() as u64))
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let range = offset as usize..offset as usize + buffer.len();
        self.port
            .life
            .bytes_read
            .fetch_add(buffer.len() as u64, Relaxed);
        self.port.call(|_| {
            self.content
                .lock()
                .bytes
                .get(range)
                .map(|bytes| buffer.copy_from_slice(bytes))
                .ok_or(ErrorKind::UnexpectedEof.into())
        })
    }

    fn read_if_cached(&self, offset: u64, buffer: &mut [u8]) -> bool {
        self.read_at(offset, buffer).is_ok()
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.port.call(|_| {
            let content = &mut *self.content.lock();
            let range = offset as usize..offset as usize + bytes.len();
            content.bytes.resize(content.bytes.len().max(range.end), 0);
            // Rot may have flipped a bit of the zeros.
            let ones: u32 = content.bytes[range.clone()]
                .iter()
                .map(|byte| byte.count_ones())
                .sum();
            assert!(ones <= 1, "{} is overwritten", self.path);
            content.filled_from.get_or_insert(range.start);
            content.bytes[range].copy_from_slice(bytes);
            Ok(())
        })
    }

    fn allocate(&self, _: u64) -> io::Result<()> {
        self.port.call(|_| Ok(()))
    }

    fn truncate(&self, _: u64) -> io::Result<()> {
        unreachable!("this disk is never full")
    }

    fn sync(&self) -> io::Result<()> {
        let synced = self.port.call(|_| {
            let content = &mut *self.content.lock();
            if !content.doomed && !self.port.ignores_sync(false, &self.path) {
                content.synced = content.bytes.len();
                content.filled_from = None;
            }
            Ok(())
        });
        synced.inspect_err(|_| self.content.lock().doomed |= !self.port.life.is_dead())
    }
}
