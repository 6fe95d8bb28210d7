//! Serving a volume for a cluster, which can take that right away, and which may have readers on
//! other servers.
//!
//! A server that only follows the writer promises its clients nothing beyond one term after it last
//! caught up. So the writer needs no answer from it: one term after a change is durable, nobody
//! anywhere has the older state cached.

use std::sync::Arc;
use std::time::Duration;

use annal_env::sync::Mutex;
use annal_env::sync::atomic::{AtomicBool, Ordering};
use annal_volume::Followed;
use annal_wire::{LEASE_TERM, Refusal};

use crate::Served;

/// A server's right to a volume.
pub trait Tenancy: Send + Sync {
    /// Once it is false it stays so. It is asked for each frame.
    fn is_valid(&self) -> bool;
    /// Whether another server may have served readers within the last term.
    fn has_readers_elsewhere(&self) -> bool;
}

pub(crate) struct Tenant {
    tenancy: Box<dyn Tenancy>,
    /// For a follower: what it has, and until when that may be served, by the clock that runs
    /// during sleep.
    followed: Mutex<(Followed, Duration)>,
    has_failed: AtomicBool,
}

impl Served {
    /// Like [`Self::new`]. If the volume is only followed, it serves nobody until
    /// [`Self::catch_up`].
    pub fn for_cluster(
        volume: Arc<annal_volume::Volume>,
        memory_bytes: usize,
        tenancy: Box<dyn Tenancy>,
    ) -> Arc<Self> {
        if let Some(follower) = volume.follower() {
            follower.stand_by();
        }
        let served = Self::new(volume, memory_bytes);
        served.tenant.get_or_init(|| Tenant {
            tenancy,
            followed: Mutex::default(),
            has_failed: false.into(),
        });
        served
    }

    pub fn is_in_cluster(&self) -> bool {
        self.tenant.get().is_some()
    }

    /// Whether another server of its cluster writes the volume.
    pub(crate) fn is_following(&self) -> bool {
        self.is_in_cluster() && self.volume.log().is_follower()
    }

    /// Whether a session has asked this follower for something that only the writer can give.
    pub fn must_send_on(&self, session: u128) -> bool {
        self.table
            .lock()
            .sessions
            .get(&session)
            .is_some_and(|session| session.needs_writer.load(Ordering::Relaxed))
    }

    /// For how long a client's leases may be renewed now.
    pub(crate) fn term(&self) -> Duration {
        let follower = self
            .tenant
            .get()
            .filter(|_| self.volume.log().is_follower());
        follower.map_or(LEASE_TERM, |tenant| {
            tenant.followed.lock().1.saturating_sub(self.env.uptime())
        })
    }

    pub(crate) fn why_closing(&self) -> &'static str {
        if self.is_in_cluster() {
            "the volume is passing to another server"
        } else {
            "the server is stopping"
        }
    }

    pub(crate) fn farewell(&self, cause: &str) -> Refusal {
        Refusal {
            is_passing: self.is_in_cluster(),
            ..Refusal::for_now(cause, "try again shortly")
        }
    }

    pub fn require_serving(&self) -> Result<(), Refusal> {
        let log = self.volume.log();
        match self.tenant.get() {
            Some(_) if !log.is_follower() && !log.is_writable() => {
                Err(self.farewell(self.why_closing()))
            }
            None if !log.is_follower() && log.read_only_reason().is_some() => {
                Err(Refusal::for_now(
                    "another writer has taken the volume over from the server",
                    "restart the server once the other writer is done",
                ))
            }
            Some(tenant) if !tenant.tenancy.is_valid() => {
                Err(self.farewell("the server has lost touch with etcd"))
            }
            _ if self.term().is_zero() || self.has_failed() => {
                Err(self.farewell("the server has lost touch with the volume's stores"))
            }
            _ if self.table.lock().is_closing => Err(self.farewell(self.why_closing())),
            _ => Ok(()),
        }
    }

    /// Another server may reach the stores, and the clients still have what this one could not
    /// store.
    pub(crate) fn note_failed_sync(&self, errno: annal_fs::Errno) {
        let tenant = self.tenant.get().filter(|_| errno == annal_fs::Errno::IO);
        if let Some(tenant) = &tenant {
            tenant.has_failed.store(true, Ordering::Relaxed);
        }
    }

    /// Whether it has stopped serving because a sync has failed.
    pub fn has_failed(&self) -> bool {
        self.tenant
            .get()
            .is_some_and(|tenant| tenant.has_failed.load(Ordering::Relaxed))
    }

    /// For a follower: brings in the writer's changes, and has clients drop what those may have
    /// outdated.
    pub fn catch_up(&self) -> annal_volume::Result<()> {
        let (Some(tenant), began) = (self.tenant.get(), self.env.uptime()) else {
            return Ok(());
        };
        let Some(follower) = self.volume.follower() else {
            return Ok(());
        };
        let now = follower.catch_up()?;
        let before = tenant.followed.lock().0;
        if now != before {
            let is_outdated = |_, lessee: &crate::leases::Lessee| {
                let has_the_present = lessee.count() > 0 && lessee.space.is_some();
                lessee.outbox.is_some() && (has_the_present || now.upheavals != before.upheavals)
            };
            self.table
                .lock()
                .leases
                .recall_all(is_outdated, false, self.env.steady());
        }
        *tenant.followed.lock() = (now, began + LEASE_TERM);
        Ok(())
    }

    pub(crate) fn await_readers_elsewhere(&self) {
        let Some(tenant) = self.tenant.get() else {
            return;
        };
        self.volume.team().note_upheaval();
        // A follower that announces itself after this sync catches up before it serves.
        if self.volume.sync().is_ok() && tenant.tenancy.has_readers_elsewhere() {
            self.env.sleep(LEASE_TERM);
        }
    }

    /// Whether a client is connected, or is expected back from the last server.
    pub fn is_mounted(&self) -> bool {
        let table = self.table.lock();
        table
            .leases
            .lessees
            .values()
            .any(|lessee| lessee.outbox.is_some() || lessee.is_recovering)
    }

    pub fn has_commands(&self) -> bool {
        self.commands.load(Ordering::Relaxed) > 0
    }

    /// Whether a client, perhaps one that is away, has changes that would go to a branch if the
    /// volume were closed.
    pub fn may_have_unsent(&self) -> bool {
        self.table
            .lock()
            .leases
            .lessees
            .values()
            .any(crate::leases::Lessee::may_be_writing)
    }
}
