//! A mount's pinned folders: their replica, and what commands ask about them.

use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use annal_client::{Address, Remote};
use annal_fs::{FileSystem, NodeId, Observer, Origin, Stale};
use annal_replica::Replica;
use annal_volume::{Error, Files, FilesOptions, Volume};
use annal_wire::{Locks, Refusal};
use parking_lot::{Condvar, Mutex, RwLock};
use serde::{Deserialize, Serialize};

use crate::barrier::Barrier;
use crate::routing::{Handles, outward};
use crate::syncing::{Order, Syncing};

pub(crate) type Outcome<T = ()> = Result<T, Refusal>;

/// Gets the bytes fetched and those in all, or 0 if that is not known. Returns whether to go on.
pub type Progress<'a> = &'a mut dyn FnMut(u64, u64) -> bool;

/// A volume, and what keeps it ticking.
pub type Opened = (Arc<Volume>, Box<dyn Any + Send + Sync>);

/// Where the replica is kept.
pub trait Keeper: Send + Sync {
    fn exists(&self) -> bool;
    /// Makes one if there is none. Its root has the group of a stub.
    fn open(&self) -> Outcome<Opened>;
    /// It has been closed.
    fn destroy(&self);
    /// Lets another mount have it. It has been closed.
    fn release(&self);
    fn show_size(&self, bytes: u64) -> String;
}

pub(crate) struct Local {
    pub volume: Arc<Volume>,
    pub files: Arc<Files>,
    pub replica: Replica,
    _ticking: Box<dyn Any + Send + Sync>,
}

/// The file system of a mount of a served volume.
pub struct Pins {
    pub(crate) remote: Arc<Remote>,
    pub(crate) impatient: Remote,
    pub(crate) address: Address,
    /// Or why this mount can have no pinned folders.
    pub(crate) keeper: Outcome<Box<dyn Keeper>>,
    pub(crate) local: RwLock<Option<Arc<Local>>>,
    /// Who everything appears to belong to.
    pub(crate) owner: (u32, u32),
    pub(crate) barrier: Arc<Barrier>,
    pub(crate) handles: Mutex<HashMap<NodeId, Handles>>,
    pub(crate) locks: Mutex<Locks>,
    pub(crate) unlocked: Condvar,
    pub(crate) observer: Arc<OnceLock<Observer>>,
    /// How many nodes the kernel has yet to drop the pages of.
    pub(crate) stale_pages: Arc<AtomicUsize>,
    pub(crate) syncing: Mutex<Syncing>,
    pub(crate) changed: Condvar,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PinInfo {
    /// `None` if the folder has been deleted, or can no longer be reached.
    pub path: Option<Vec<u8>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PinsReport {
    pub pins: Vec<PinInfo>,
    pub is_connected: bool,
    pub unsent_bytes: u64,
    /// In nanoseconds since 1970.
    pub unsent_since: Option<i64>,
    /// Why nothing is sent or fetched, although the server can be reached.
    pub refusal: Option<Refusal>,
    /// Why this machine cannot take what others have changed.
    pub unfetched: Option<Refusal>,
    /// The open file that holds up what others have changed.
    pub blocked_by: Option<Vec<u8>>,
}

pub(crate) fn refusal(error: Error) -> Refusal {
    match error {
        Error::Declined { cause, hint } => Refusal::denial(cause, hint),
        Error::Stopped => {
            Refusal::for_now("the server cannot be reached", "try again once it is back")
        }
        error => Refusal::denial(
            format!("the pinned folders' copy on this machine failed: {error}"),
            "see whether the disk of the state directory is full",
        ),
    }
}

impl Pins {
    /// The client is not connected yet.
    pub fn new(
        remote: Arc<Remote>,
        address: Address,
        keeper: Outcome<Box<dyn Keeper>>,
        owner: (u32, u32),
    ) -> Outcome<Arc<Self>> {
        let pins = Arc::new(Self {
            impatient: remote.impatient(),
            remote,
            address,
            keeper,
            local: RwLock::default(),
            owner,
            barrier: Arc::default(),
            handles: Mutex::default(),
            locks: Mutex::default(),
            unlocked: Condvar::new(),
            observer: Arc::default(),
            stale_pages: Arc::default(),
            syncing: Mutex::default(),
            changed: Condvar::new(),
        });
        if pins.keeper.as_ref().is_ok_and(|keeper| keeper.exists()) {
            let local = pins.open_replica()?;
            if local.replica.roots().is_empty() {
                pins.drop_replica(&local);
            } else {
                pins.remote.set_away(Some(Duration::ZERO));
                pins.start_syncing();
            }
        }
        Ok(pins)
    }

    pub fn has_pins(&self) -> bool {
        self.local.read().is_some()
    }

    pub(crate) fn local(&self) -> Option<Arc<Local>> {
        self.local.read().clone()
    }

    /// The replica, for a command that only reads, if the server cannot answer that.
    pub fn stand_in(&self) -> Option<Arc<Files>> {
        let local = self.local().filter(|_| !self.syncing.lock().is_in_touch)?;
        Some(local.files.clone())
    }

    pub(crate) fn open_replica(&self) -> Outcome<Arc<Local>> {
        if let Some(local) = self.local() {
            return Ok(local);
        }
        let (volume, _ticking) = self.keeper.as_ref().map_err(Refusal::clone)?.open()?;
        let view = &self.address.view;
        let options = FilesOptions {
            marker: view.marker.as_deref().cloned(),
            mount_point: view.mount_point.as_ref().map(|point| {
                <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(point).into()
            }),
            ..FilesOptions::default()
        };
        let replica = volume
            .writer()
            .and_then(|writer| writer.as_replica())
            .map_err(refusal)?;
        let files = Arc::new(Files::new(volume.clone(), options).map_err(refusal)?);
        files.observe(self.observer_of_replica());
        let local = Arc::new(Local {
            volume,
            files,
            replica,
            _ticking,
        });
        *self.local.write() = Some(local.clone());
        Ok(local)
    }

    /// A program that waits for a push holds locks in the kernel. So the thread that pushes tells it
    /// only what takes none, and leaves pages to another.
    fn observer_of_replica(&self) -> Observer {
        let (queue, nodes) = mpsc::channel();
        let observer = self.observer.clone();
        let waiting = self.stale_pages.clone();
        std::thread::spawn(move || {
            for node in nodes {
                if let Some(observer) = observer.get() {
                    observer(Stale::Node(node), Origin::Command);
                }
                waiting.fetch_sub(1, Ordering::Release);
            }
        });
        let observer = self.observer.clone();
        let waiting = self.stale_pages.clone();
        Box::new(move |stale, origin| {
            let Some(observer) = observer.get() else {
                return;
            };
            match stale {
                Stale::Name(..) | Stale::Names if origin == Origin::Command => {
                    observer(Stale::Names, origin)
                }
                Stale::Name(folder, name) => observer(Stale::Name(outward(folder), name), origin),
                Stale::Names => observer(stale, origin),
                Stale::Attributes(node) => observer(Stale::Attributes(outward(node)), origin),
                Stale::Node(node) => {
                    waiting.fetch_add(1, Ordering::Acquire);
                    observer(Stale::Attributes(outward(node)), origin);
                    let _ = queue.send(outward(node));
                }
            }
        })
    }

    pub(crate) fn drop_replica(&self, local: &Local) {
        *self.local.write() = None;
        self.remote.set_away(None);
        if let Err(error) = local.volume.close() {
            tracing::warn!("cannot close the copy of the pinned folders: {error}");
        }
        if let Ok(keeper) = &self.keeper {
            keeper.destroy();
        }
    }

    /// Never waits for the server.
    pub fn report(&self) -> Outcome<Option<PinsReport>> {
        let Some(local) = self.local() else {
            return Ok(None);
        };
        let replica = &local.replica;
        let path_of = |ino| replica.path_of(ino).map_err(refusal);
        let pins = replica.roots().into_iter().map(|root| {
            Ok(PinInfo {
                path: path_of(root)?,
            })
        });
        let pins = pins.collect::<Outcome<_>>()?;
        let unsent = replica.unsent().map_err(refusal)?;
        let syncing = self.syncing.lock();
        let is_connected = syncing.is_in_touch;
        let refusal = syncing.trouble.clone().filter(|trouble| trouble.is_denial);
        let unfetched = syncing.unfetched.as_ref().map(|(why, _)| why.clone());
        let blocker = syncing.blocked.map(|(ino, _)| ino);
        drop(syncing);
        Ok(Some(PinsReport {
            pins,
            is_connected,
            unsent_bytes: unsent.as_ref().map_or(0, |unsent| unsent.bytes),
            unsent_since: unsent.map(|unsent| unsent.since),
            refusal,
            unfetched,
            blocked_by: blocker.map(path_of).transpose()?.flatten(),
        }))
    }

    /// Returns once all of the folder is here.
    pub fn pin(self: &Arc<Self>, path: &[u8], progress: Progress) -> Outcome {
        self.keeper.as_ref().map_err(Refusal::clone)?;
        self.order(Order::Pin(path.to_vec()), progress)
    }

    /// With `discards`, whatever is unsent is dropped, and every pin with it.
    pub fn unpin(self: &Arc<Self>, path: &[u8], discards: bool) -> Outcome {
        let not_pinned = || Refusal::denial("it is not pinned", "`annal pin --list` shows what is");
        let local = self.local().ok_or_else(not_pinned)?;
        let mut staying = local.replica.roots();
        let mut is_pinned = false;
        for root in staying.clone() {
            let own = local.replica.path_of(root).map_err(refusal)?;
            // Those that are gone go with any other, or when the path has none.
            if own.as_deref().is_none_or(|own| own == path) {
                staying.remove(&root);
                is_pinned = true;
            }
        }
        if !is_pinned {
            return Err(not_pinned());
        }
        let order = match staying.is_empty() || discards {
            true => Order::Discard {
                even_unsent: discards,
            },
            false => Order::Keep(staying),
        };
        self.order(order, &mut |_, _| true)
    }

    /// Returns once nothing is unsent or unfetched, with how many conflicts there have been since the
    /// last call. With `only_latest`, the saves that have been replaced are not sent.
    pub fn settle(self: &Arc<Self>, only_latest: bool, progress: Progress) -> Outcome<u64> {
        let Some(local) = self.local() else {
            return Ok(0);
        };
        self.order(Order::Settle { only_latest }, progress)?;
        local.replica.take_untold().map_err(refusal)
    }

    /// Whether a path, which may have a moment, is in a pinned folder.
    pub fn holds(&self, path: &[u8]) -> bool {
        let Some(local) = self.local() else {
            return false;
        };
        let marker = self
            .address
            .view
            .marker
            .as_deref()
            .map_or(&b"/"[..], |marker| marker);
        let is_below = |root: Vec<u8>| {
            let rest = path.strip_prefix(&root[..]);
            rest.is_some_and(|rest| {
                rest.is_empty() || rest.starts_with(b"/") || rest.starts_with(marker)
            })
        };
        let roots = local.replica.roots().into_iter();
        roots
            .filter_map(|root| local.replica.path_of(root).ok().flatten())
            .any(is_below)
    }

    /// Returns once their changes are on this machine's disk, and at the server if that takes them.
    pub fn store(&self) -> Outcome {
        self.local()
            .map_or(Ok(()), |local| local.volume.sync().map_err(refusal))?;
        self.await_push();
        Ok(())
    }

    /// For after an unmount. What is unsent stays for the next mount.
    pub fn close(&self) -> Outcome {
        self.await_push();
        self.stop_syncing();
        self.local()
            .map_or(Ok(()), |local| local.volume.close().map_err(refusal))?;
        if let Ok(keeper) = &self.keeper {
            keeper.release();
        }
        Ok(())
    }

    /// Has the kernel ask again about the folders above the pinned ones, which either side may have
    /// described.
    pub(crate) fn doubt_ways(&self, local: &Local) {
        let Some(observer) = self.observer.get() else {
            return;
        };
        observer(Stale::Names, Origin::Call);
        for root in local.replica.roots() {
            let mut node = Some(root.node());
            while let Some(own) = node {
                observer(Stale::Attributes(own), Origin::Call);
                let parent = local
                    .files
                    .describe(own)
                    .ok()
                    .flatten()
                    .map(|found| found.parent);
                node = parent.filter(|_| own != NodeId::ROOT);
            }
        }
    }
}
