//! A local mount's file system, which goes through a client's leases once its volume is served.
//!
//! It stays so until the unmount. The kernel then has pages that only the client knows to be stale.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use annal_client::Remote;
use annal_fs::{
    Allocate, AttributeChange, Attributes, Caller, Errno, FileSystem, Listed, Lookup, NewNode,
    NodeId, Observer, Open, Origin, Rename, Result, Seek, Stale, SyncPoint, Usage, Write, Xattr,
};
use annal_volume::Files;
use parking_lot::{Mutex, RwLock};

pub struct Switch {
    files: Arc<Files>,
    /// Each call holds it, so that none is under way while it is set.
    client: RwLock<Option<Arc<Remote>>>,
    /// The same, for whoever must not wait for that lock.
    is_client: Arc<AtomicBool>,
    /// How often each node of the present is open, for reading and for writing, until then.
    handles: Mutex<HashMap<(NodeId, bool), u32>>,
    observer: Arc<OnceLock<Observer>>,
}

impl Switch {
    pub fn new(files: Arc<Files>) -> Arc<Self> {
        Arc::new(Self {
            files,
            client: RwLock::default(),
            is_client: Arc::default(),
            handles: Mutex::default(),
            observer: Arc::default(),
        })
    }

    pub fn client(&self) -> Option<Arc<Remote>> {
        self.client.read().clone()
    }

    fn forwarder(&self) -> Observer {
        let observer = self.observer.clone();
        Box::new(move |stale, origin| {
            if let Some(observer) = observer.get() {
                observer(stale, origin);
            }
        })
    }

    /// Call it before any other client can come. This one must know of no marker.
    pub fn go_through(&self, client: Arc<Remote>) -> Result<()> {
        client.observe(self.forwarder());
        client.doubt_pages();
        let mut own = self.client.write();
        let mut handles = self.handles.lock();
        for ((node, writing), count) in handles.iter() {
            for _ in 0..*count {
                client.take_over(*node, *writing)?;
            }
        }
        // The server must have a file open before its last other handle goes, in case it has no name.
        client.await_all_applied()?;
        let report = self.forwarder();
        for ((node, writing), count) in handles.drain() {
            for _ in 0..count {
                self.files.release(node, writing);
            }
            report(Stale::Attributes(node), Origin::Call);
        }
        *own = Some(client);
        self.is_client.store(true, Ordering::Release);
        report(Stale::Names, Origin::Call);
        report(Stale::Attributes(NodeId::ROOT), Origin::Call);
        Ok(())
    }

    /// The past is always read from the volume itself.
    fn on<T>(&self, node: NodeId, call: impl FnOnce(&dyn FileSystem) -> T) -> T {
        match &*self.client.read() {
            Some(client) if !node.is_past() => call(&**client),
            _ => call(&*self.files),
        }
    }

    fn note_open(&self, side: &dyn FileSystem, node: NodeId, writing: bool) {
        if !node.is_past() && std::ptr::addr_eq(side, &*self.files) {
            *self.handles.lock().entry((node, writing)).or_default() += 1;
        }
    }
}

impl FileSystem for Switch {
    fn lookup(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<Lookup> {
        let client = self.client.read();
        let Some(client) = client.as_ref().filter(|_| !folder.is_past()) else {
            return self.files.lookup(caller, folder, name);
        };
        let entry = client.lookup(caller, folder, name);
        if entry.is_ok_and(|entry| entry.found.is_some())
            || self.files.names().split_moment(name).is_none()
        {
            return entry;
        }
        client.await_all_applied()?;
        self.files
            .lookup(caller, folder, name)
            .map(|lookup| Lookup {
                cacheable: false,
                ..lookup
            })
    }

    fn forget(&self, node: NodeId, lookups: u64) {
        self.files.forget(node, lookups);
    }

    fn attributes(&self, node: NodeId) -> Result<Attributes> {
        self.on(node, |side| side.attributes(node))
    }

    fn set_attributes(
        &self,
        caller: &Caller,
        node: NodeId,
        change: &AttributeChange,
    ) -> Result<Attributes> {
        self.on(node, |side| side.set_attributes(caller, node, change))
    }

    fn read_link(&self, node: NodeId) -> Result<Vec<u8>> {
        self.on(node, |side| side.read_link(node))
    }

    fn make(
        &self,
        caller: &Caller,
        folder: NodeId,
        name: &[u8],
        new: &NewNode,
    ) -> Result<Attributes> {
        self.on(folder, |side| side.make(caller, folder, name, new))
    }

    fn create(
        &self,
        caller: &Caller,
        folder: NodeId,
        name: Option<&[u8]>,
        new: &NewNode,
    ) -> Result<Attributes> {
        self.on(folder, |side| {
            let made = side.create(caller, folder, name, new)?;
            self.note_open(side, made.node, true);
            Ok(made)
        })
    }

    fn link(
        &self,
        caller: &Caller,
        node: NodeId,
        folder: NodeId,
        name: &[u8],
    ) -> Result<Attributes> {
        self.on(node.max(folder), |side| {
            side.link(caller, node, folder, name)
        })
    }

    fn unlink(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<()> {
        self.on(folder, |side| side.unlink(caller, folder, name))
    }

    fn remove_folder(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<()> {
        self.on(folder, |side| side.remove_folder(caller, folder, name))
    }

    fn rename(
        &self,
        caller: &Caller,
        from: (NodeId, &[u8]),
        to: (NodeId, &[u8]),
        how: Rename,
    ) -> Result<()> {
        self.on(from.0.max(to.0), |side| side.rename(caller, from, to, how))
    }

    fn open(&self, caller: &Caller, node: NodeId, how: Open) -> Result<bool> {
        self.on(node, |side| {
            let keeps = side.open(caller, node, how)?;
            self.note_open(side, node, how.writing);
            Ok(keeps)
        })
    }

    fn release(&self, node: NodeId, writing: bool) {
        self.on(node, |side| {
            let mut handles = self.handles.lock();
            match handles.get_mut(&(node, writing)) {
                Some(count @ 2..) => *count -= 1,
                _ => _ = handles.remove(&(node, writing)),
            }
            drop(handles);
            side.release(node, writing);
        });
    }

    fn read(&self, node: NodeId, offset: u64, out: &mut [u8]) -> Result<usize> {
        self.on(node, |side| side.read(node, offset, out))
    }

    fn write(
        &self,
        caller: &Caller,
        node: NodeId,
        offset: u64,
        bytes: &[u8],
        how: Write,
    ) -> Result<()> {
        self.on(node, |side| side.write(caller, node, offset, bytes, how))
    }

    fn allocate(
        &self,
        caller: &Caller,
        node: NodeId,
        offset: u64,
        bytes: u64,
        how: Allocate,
    ) -> Result<()> {
        self.on(node, |side| side.allocate(caller, node, offset, bytes, how))
    }

    fn seek(&self, node: NodeId, offset: u64, to: Seek) -> Result<u64> {
        self.on(node, |side| side.seek(node, offset, to))
    }

    fn copy(
        &self,
        caller: &Caller,
        from: (NodeId, u64),
        to: (NodeId, u64),
        bytes: u64,
    ) -> Result<u64> {
        self.on(to.0, |side| {
            // The client does not know that number, and `cp` then reads and writes.
            if from.0.is_past() && !std::ptr::addr_eq(side, &*self.files) {
                return Err(Errno::XDEV);
            }
            side.copy(caller, from, to, bytes)
        })
    }

    fn sync(&self) -> Result<()> {
        self.on(NodeId::ROOT, |side| side.sync())
    }

    fn sync_node(&self, node: NodeId) -> Result<()> {
        self.on(node, |side| side.sync_node(node))
    }

    fn sync_point(&self) -> Option<SyncPoint> {
        self.on(NodeId::ROOT, |side| side.sync_point())
    }

    fn prepare_sync(&self, node: NodeId) {
        self.on(node, |side| side.prepare_sync(node));
    }

    fn sync_node_to(&self, node: NodeId, point: SyncPoint) -> Result<()> {
        self.on(node, |side| side.sync_node_to(node, point))
    }

    fn list(
        &self,
        caller: &Caller,
        folder: NodeId,
        cookie: u64,
        accept: &mut dyn FnMut(Listed) -> bool,
    ) -> Result<()> {
        self.on(folder, |side| side.list(caller, folder, cookie, accept))
    }

    fn get_xattr(&self, caller: &Caller, node: NodeId, name: &[u8]) -> Result<Vec<u8>> {
        self.on(node, |side| side.get_xattr(caller, node, name))
    }

    fn list_xattrs(&self, node: NodeId) -> Result<Vec<Vec<u8>>> {
        self.on(node, |side| side.list_xattrs(node))
    }

    fn set_xattr(&self, caller: &Caller, node: NodeId, name: &[u8], change: Xattr) -> Result<()> {
        self.on(node, |side| side.set_xattr(caller, node, name, change))
    }

    fn usage(&self) -> Usage {
        self.files.usage()
    }

    fn observe(&self, observer: Observer) {
        assert!(
            self.observer.set(observer).is_ok(),
            "a file system has one front end"
        );
        let forward = self.forwarder();
        let is_client = self.is_client.clone();
        // A command holds up the clients until it has told of its changes. It must then wait for no lock
        // in the kernel, which a call that is held up may have. The client's recall tells of them too.
        self.files
            .observe(Box::new(move |stale, origin| match stale {
                _ if !is_client.load(Ordering::Acquire) => forward(stale, origin),
                Stale::Name(folder, _) if !folder.is_past() => forward(Stale::Names, origin),
                Stale::Node(node) if !node.is_past() => forward(stale, Origin::Call),
                _ => forward(stale, origin),
            }));
    }
}
