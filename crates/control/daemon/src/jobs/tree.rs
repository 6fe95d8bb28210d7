//! The branches of all running jobs as one file system, so that starting one takes no mount.
//!
//! Its root lists nothing, and has each job under a name that only its runner knows. The high bits
//! of a node stand for a job and one of its windows on the past.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use annal_fs::{
    Allocate, AttributeChange, Attributes, Caller, Errno, FileSystem, Kind, Listed, Lock, Lookup,
    NewNode, NodeId, Observer, Open, Origin, Rename, Result, Seek, Stale, Time, Usage, Write,
    Xattr,
};
use parking_lot::{Mutex, RwLock};

const INODE_MASK: u64 = (1 << NodeId::INODE_BITS) - 1;
const LAST_SLOT: u64 = u64::MAX >> NodeId::INODE_BITS;
/// What a new name or attribute counts for, against a job's space.
const ENTRY_BYTES: u64 = 256;
const SET_IDS: u16 = 0o6000;

#[derive(Default)]
pub struct Tree {
    table: RwLock<Table>,
    observer: OnceLock<Observer>,
}

#[derive(Default)]
struct Table {
    jobs: HashMap<Vec<u8>, Arc<Job>>,
    /// Each with a job's own high bits.
    slots: HashMap<u64, (Arc<Job>, u64)>,
    /// None is used twice, since the kernel may still have nodes of a job that has ended.
    last_slot: u64,
}

struct Job {
    files: Arc<dyn FileSystem>,
    /// For its present.
    slot: u64,
    /// From the windows that it has used to their slots.
    windows: Mutex<HashMap<u64, u64>>,
    /// The kernel tells of a close late, and so perhaps after the job has ended.
    open: Mutex<HashMap<(NodeId, bool), u64>>,
    space_left: Option<AtomicU64>,
}

impl Table {
    fn next_slot(&mut self) -> Result<u64> {
        self.last_slot += 1;
        Some(self.last_slot)
            .filter(|slot| *slot <= LAST_SLOT)
            .ok_or(Errno::NFILE)
    }
}

impl Job {
    fn spend(&self, bytes: u64) -> Result<()> {
        let Some(left) = &self.space_left else {
            return Ok(());
        };
        let spent = left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| {
            left.checked_sub(bytes)
        });
        spent.map(drop).map_err(|_| Errno::DQUOT)
    }

    /// For before a file is changed in a way that would leave root its set-ID bits.
    fn disarm(&self, caller: &Caller, node: NodeId) -> Result<()> {
        if self.files.attributes(node)?.mode & SET_IDS != 0 {
            let change = AttributeChange {
                drop_privileges: true,
                ..AttributeChange::default()
            };
            self.files.set_attributes(caller, node, &change)?;
        }
        Ok(())
    }

    fn note_open(&self, node: NodeId, writing: bool) {
        *self.open.lock().entry((node, writing)).or_default() += 1;
    }
}

/// A merge must not bring back a program with the user's powers.
fn disarmed<'a>(new: &NewNode<'a>) -> NewNode<'a> {
    let mode = if new.kind == Kind::Folder {
        new.mode
    } else {
        new.mode & !SET_IDS
    };
    NewNode { mode, ..*new }
}

impl Tree {
    /// `space` limits all that it writes, since what it overwrites is kept too.
    pub fn add(
        self: &Arc<Self>,
        name: &[u8],
        files: Arc<dyn FileSystem>,
        space: Option<u64>,
    ) -> Result<()> {
        let mut table = self.table.write();
        let job = Arc::new(Job {
            files,
            slot: table.next_slot()?,
            windows: Mutex::default(),
            open: Mutex::default(),
            space_left: space.map(AtomicU64::new),
        });
        table.slots.insert(job.slot, (job.clone(), 0));
        table.jobs.insert(name.into(), job.clone());
        drop(table);
        let tree = Arc::downgrade(self);
        let own = Arc::downgrade(&job);
        job.files.observe(Box::new(move |stale, origin| {
            if let Some((tree, job)) = tree.upgrade().zip(own.upgrade()) {
                let _it_has_no_such_node = tree.report(&job, stale, origin);
            }
        }));
        Ok(())
    }

    /// Closes what it has open, and has the kernel drop what it has cached of it.
    pub fn remove(&self, name: &[u8]) {
        let mut table = self.table.write();
        let Some(job) = table.jobs.remove(name) else {
            return;
        };
        table
            .slots
            .retain(|_, (other, _)| !Arc::ptr_eq(other, &job));
        drop(table);
        // A release that has begun ends first.
        for ((node, writing), count) in job.open.lock().drain() {
            (0..count).for_each(|_| job.files.release(node, writing));
        }
        if let Some(observer) = self.observer.get() {
            observer(Stale::Name(NodeId::ROOT, name.into()), Origin::Call);
        }
    }

    fn report(&self, job: &Arc<Job>, stale: Stale, origin: Origin) -> Result<()> {
        let stale = match stale {
            Stale::Name(folder, name) => Stale::Name(self.outer(job, folder)?, name),
            Stale::Names => Stale::Names,
            Stale::Attributes(node) => Stale::Attributes(self.outer(job, node)?),
            Stale::Node(node) => Stale::Node(self.outer(job, node)?),
        };
        if let Some(observer) = self.observer.get() {
            observer(stale, origin);
        }
        Ok(())
    }

    fn inner(&self, node: NodeId) -> Result<(Arc<Job>, NodeId)> {
        let table = self.table.read();
        let missing = if node == NodeId::ROOT {
            Errno::ACCESS
        } else {
            Errno::STALE
        };
        let (job, window) = table
            .slots
            .get(&(node.0 >> NodeId::INODE_BITS))
            .ok_or(missing)?;
        Ok((
            job.clone(),
            NodeId(window << NodeId::INODE_BITS | node.0 & INODE_MASK),
        ))
    }

    /// For a second node of a call.
    fn inner_of(&self, job: &Arc<Job>, node: NodeId) -> Result<NodeId> {
        let (other, node) = self.inner(node)?;
        Arc::ptr_eq(job, &other).then_some(node).ok_or(Errno::XDEV)
    }

    fn outer(&self, job: &Arc<Job>, node: NodeId) -> Result<NodeId> {
        let slot = match node.0 >> NodeId::INODE_BITS {
            0 => job.slot,
            window => {
                let mut windows = job.windows.lock();
                if let Some(slot) = windows.get(&window) {
                    *slot
                } else {
                    let mut table = self.table.write();
                    table.slots.get(&job.slot).ok_or(Errno::STALE)?;
                    let slot = table.next_slot()?;
                    table.slots.insert(slot, (job.clone(), window));
                    windows.insert(window, slot);
                    slot
                }
            }
        };
        Ok(NodeId(slot << NodeId::INODE_BITS | node.0 & INODE_MASK))
    }

    fn shown(&self, job: &Arc<Job>, attributes: Attributes) -> Result<Attributes> {
        Ok(Attributes {
            node: self.outer(job, attributes.node)?,
            ..attributes
        })
    }

    fn shown_lookup(&self, job: &Arc<Job>, lookup: Lookup) -> Result<Lookup> {
        let found = lookup
            .found
            .map(|found| self.shown(job, found))
            .transpose()?;
        Ok(Lookup { found, ..lookup })
    }

    fn root() -> Attributes {
        let user = annal_api::this_user();
        Attributes {
            node: NodeId::ROOT,
            kind: Kind::Folder,
            mode: 0o500,
            links: 2,
            uid: user.uid,
            gid: user.gid,
            device: 0,
            size: 0,
            allocated: 0,
            accessed: Time::default(),
            modified: Time::default(),
            changed: Time::default(),
            born: Time::default(),
            cacheable: true,
        }
    }
}

impl FileSystem for Tree {
    fn lookup(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<Lookup> {
        if folder == NodeId::ROOT {
            let job = self.table.read().jobs.get(name).cloned();
            let found = job
                .map(|job| self.shown(&job, job.files.attributes(NodeId::ROOT)?))
                .transpose()?;
            return Ok(Lookup {
                found,
                cacheable: found.is_some(),
            });
        }
        let (job, folder) = self.inner(folder)?;
        self.shown_lookup(&job, job.files.lookup(caller, folder, name)?)
    }

    fn forget(&self, node: NodeId, lookups: u64) {
        if let Ok((job, node)) = self.inner(node)
            && node != NodeId::ROOT
        {
            job.files.forget(node, lookups);
        }
    }

    fn attributes(&self, node: NodeId) -> Result<Attributes> {
        if node == NodeId::ROOT {
            return Ok(Self::root());
        }
        let (job, node) = self.inner(node)?;
        self.shown(&job, job.files.attributes(node)?)
    }

    fn set_attributes(
        &self,
        caller: &Caller,
        node: NodeId,
        change: &AttributeChange,
    ) -> Result<Attributes> {
        let (job, node) = self.inner(node)?;
        let mut change = *change;
        if let Some(mode) = change.mode.as_mut().filter(|mode| **mode & SET_IDS != 0)
            && job.files.attributes(node)?.kind != Kind::Folder
        {
            *mode &= !SET_IDS;
        }
        self.shown(&job, job.files.set_attributes(caller, node, &change)?)
    }

    fn read_link(&self, node: NodeId) -> Result<Vec<u8>> {
        let (job, node) = self.inner(node)?;
        job.files.read_link(node)
    }

    fn make(
        &self,
        caller: &Caller,
        folder: NodeId,
        name: &[u8],
        new: &NewNode,
    ) -> Result<Attributes> {
        let (job, folder) = self.inner(folder)?;
        job.spend(ENTRY_BYTES + new.target.len() as u64)?;
        self.shown(&job, job.files.make(caller, folder, name, &disarmed(new))?)
    }

    fn create(
        &self,
        caller: &Caller,
        folder: NodeId,
        name: Option<&[u8]>,
        new: &NewNode,
    ) -> Result<Attributes> {
        let (job, folder) = self.inner(folder)?;
        job.spend(ENTRY_BYTES)?;
        let made = job.files.create(caller, folder, name, &disarmed(new))?;
        job.note_open(made.node, true);
        self.shown(&job, made)
    }

    fn link(
        &self,
        caller: &Caller,
        node: NodeId,
        folder: NodeId,
        name: &[u8],
    ) -> Result<Attributes> {
        let (job, folder) = self.inner(folder)?;
        job.spend(ENTRY_BYTES)?;
        self.shown(
            &job,
            job.files
                .link(caller, self.inner_of(&job, node)?, folder, name)?,
        )
    }

    fn unlink(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<()> {
        let (job, folder) = self.inner(folder)?;
        job.files.unlink(caller, folder, name)
    }

    fn remove_folder(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<()> {
        let (job, folder) = self.inner(folder)?;
        job.files.remove_folder(caller, folder, name)
    }

    fn rename(
        &self,
        caller: &Caller,
        from: (NodeId, &[u8]),
        to: (NodeId, &[u8]),
        how: Rename,
    ) -> Result<()> {
        let (job, folder) = self.inner(from.0)?;
        job.spend(ENTRY_BYTES)?;
        job.files.rename(
            caller,
            (folder, from.1),
            (self.inner_of(&job, to.0)?, to.1),
            how,
        )
    }

    fn open(&self, caller: &Caller, node: NodeId, how: Open) -> Result<bool> {
        if node == NodeId::ROOT {
            return Ok(true);
        }
        let (job, node) = self.inner(node)?;
        let keeps = job.files.open(caller, node, how)?;
        job.note_open(node, how.writing);
        Ok(keeps)
    }

    fn release(&self, node: NodeId, writing: bool) {
        let Ok((job, node)) = self.inner(node) else {
            return;
        };
        let mut open = job.open.lock();
        match open.get_mut(&(node, writing)) {
            Some(count @ 2..) => *count -= 1,
            Some(_) => _ = open.remove(&(node, writing)),
            None => return,
        }
        job.files.release(node, writing);
    }

    fn read(&self, node: NodeId, offset: u64, out: &mut [u8]) -> Result<usize> {
        let (job, node) = self.inner(node)?;
        job.files.read(node, offset, out)
    }

    fn write(
        &self,
        caller: &Caller,
        node: NodeId,
        offset: u64,
        bytes: &[u8],
        how: Write,
    ) -> Result<()> {
        let (job, node) = self.inner(node)?;
        job.spend(bytes.len() as u64)?;
        // The kernel does not ask for this when a mapping is written back.
        let how = Write {
            drop_privileges: true,
            ..how
        };
        job.files.write(caller, node, offset, bytes, how)
    }

    fn allocate(
        &self,
        caller: &Caller,
        node: NodeId,
        offset: u64,
        bytes: u64,
        how: Allocate,
    ) -> Result<()> {
        let (job, node) = self.inner(node)?;
        job.disarm(caller, node)?;
        job.files.allocate(caller, node, offset, bytes, how)
    }

    fn seek(&self, node: NodeId, offset: u64, to: Seek) -> Result<u64> {
        let (job, node) = self.inner(node)?;
        job.files.seek(node, offset, to)
    }

    fn copy(
        &self,
        caller: &Caller,
        from: (NodeId, u64),
        to: (NodeId, u64),
        bytes: u64,
    ) -> Result<u64> {
        let (job, target) = self.inner(to.0)?;
        job.spend(ENTRY_BYTES)?;
        job.disarm(caller, target)?;
        job.files.copy(
            caller,
            (self.inner_of(&job, from.0)?, from.1),
            (target, to.1),
            bytes,
        )
    }

    /// A job does not outlive a crash, so nothing can depend on what it has synced. Its branch is
    /// stored when it ends.
    fn sync(&self) -> Result<()> {
        Ok(())
    }

    fn lock(&self, node: NodeId, lock: Lock, wait: bool) -> Result<()> {
        let (job, node) = self.inner(node)?;
        job.files.lock(node, lock, wait)
    }

    fn test_lock(&self, node: NodeId, lock: Lock) -> Result<Option<Lock>> {
        let (job, node) = self.inner(node)?;
        job.files.test_lock(node, lock)
    }

    fn list(
        &self,
        caller: &Caller,
        folder: NodeId,
        cookie: u64,
        accept: &mut dyn FnMut(Listed) -> bool,
    ) -> Result<()> {
        if folder == NodeId::ROOT {
            return Ok(());
        }
        let (job, folder) = self.inner(folder)?;
        let mut outcome = Ok(());
        job.files.list(caller, folder, cookie, &mut |entry| {
            let lookup = entry
                .lookup
                .map(|lookup| self.shown_lookup(&job, lookup))
                .transpose();
            match lookup.and_then(|lookup| Ok((lookup, self.outer(&job, entry.node)?))) {
                Ok((lookup, node)) => accept(Listed {
                    node,
                    lookup,
                    ..entry
                }),
                Err(errno) => {
                    outcome = Err(errno);
                    false
                }
            }
        })?;
        outcome
    }

    fn get_xattr(&self, caller: &Caller, node: NodeId, name: &[u8]) -> Result<Vec<u8>> {
        if node == NodeId::ROOT {
            return Err(Errno::NODATA);
        }
        let (job, node) = self.inner(node)?;
        job.files.get_xattr(caller, node, name)
    }

    fn list_xattrs(&self, node: NodeId) -> Result<Vec<Vec<u8>>> {
        if node == NodeId::ROOT {
            return Ok(Vec::new());
        }
        let (job, node) = self.inner(node)?;
        job.files.list_xattrs(node)
    }

    fn set_xattr(&self, caller: &Caller, node: NodeId, name: &[u8], change: Xattr) -> Result<()> {
        let (job, node) = self.inner(node)?;
        if let Xattr::Set(value) | Xattr::Create(value) | Xattr::Replace(value) = change {
            if name == b"security.capability" {
                return Err(Errno::PERM);
            }
            job.spend(ENTRY_BYTES + value.len() as u64)?;
        }
        job.files.set_xattr(caller, node, name, change)
    }

    fn usage(&self) -> Usage {
        let any = self.table.read().jobs.values().next().cloned();
        any.map(|job| job.files.usage()).unwrap_or_default()
    }

    fn observe(&self, observer: Observer) {
        assert!(
            self.observer.set(observer).is_ok(),
            "a file system has one front end"
        );
    }
}
