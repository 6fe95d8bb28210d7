//! Serving a volume for a cluster, which can take that right away, and which may have readers on other servers.
//!
//! A server that only follows the writer promises its clients nothing beyond one term after it last caught up. So the
//! writer needs no answer from it: one term after a change is durable, nobody anywhere has the older state cached.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use annal_volume::Followed;
use annal_wire::{LEASE_TERM, Refusal};
use parking_lot::Mutex;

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
    /// For a follower: what it has, and until when that may be served, by the clock that runs during sleep.
    followed: Mutex<(Followed, Duration)>,
}

impl Served {
    /// Like [`Self::new`]. If the volume is only followed, it serves nobody until [`Self::catch_up`].
    pub fn for_cluster(volume: Arc<annal_volume::Volume>, memory_bytes: usize, tenancy: Box<dyn Tenancy>) -> Arc<Self> {
        let served = Self::new(volume, memory_bytes);
        served.tenant.get_or_init(|| Tenant { tenancy, followed: Mutex::default() });
        served
    }

    /// For how long a client's leases may be renewed now.
    pub(crate) fn term(&self) -> Duration {
        let follower = self.tenant.get().filter(|_| self.volume.log().epoch() == 0);
        follower.map_or(LEASE_TERM, |tenant| tenant.followed.lock().1.saturating_sub(self.env.uptime()))
    }

    pub(crate) fn why_closing(&self) -> &'static str {
        if self.tenant.get().is_some() { "the volume is passing to another server" } else { "the server is stopping" }
    }

    pub(crate) fn farewell(&self, cause: &str) -> Refusal {
        Refusal { is_passing: self.tenant.get().is_some(), ..Refusal::for_now(cause, "try again shortly") }
    }

    pub fn require_serving(&self) -> Result<(), Refusal> {
        match self.tenant.get() {
            Some(tenant) if !tenant.tenancy.is_valid() => Err(self.farewell("the server has lost touch with etcd")),
            _ if self.term().is_zero() => Err(self.farewell("the server has lost touch with the volume's stores")),
            _ if self.table.lock().is_closing => Err(self.farewell(self.why_closing())),
            _ => Ok(()),
        }
    }

    /// For a follower: brings in the writer's changes, and has clients drop what those may have outdated.
    pub fn catch_up(&self) -> annal_volume::Result<()> {
        let (Some(tenant), began) = (self.tenant.get(), self.env.uptime()) else { return Ok(()) };
        let (now, before) = (self.volume.catch_up()?, tenant.followed.lock().0);
        if now != before {
            let is_outdated = |_, lessee: &crate::leases::Lessee| {
                lessee.outbox.is_some() && lessee.count() > 0 && (lessee.space.is_some() || now.acts != before.acts)
            };
            self.table.lock().leases.recall_all(is_outdated, false, self.env.steady());
        }
        *tenant.followed.lock() = (now, began + LEASE_TERM);
        Ok(())
    }

    pub(crate) fn await_readers_elsewhere(&self) {
        let Some(tenant) = self.tenant.get() else { return };
        // A follower that announces itself after this sync catches up before it serves.
        if self.volume.sync().is_ok() && tenant.tenancy.has_readers_elsewhere() {
            std::thread::sleep(LEASE_TERM);
        }
    }

    /// Whether a client is connected, or is expected back from the last server.
    pub fn is_mounted(&self) -> bool {
        let table = self.table.lock();
        table.leases.lessees.values().any(|lessee| lessee.outbox.is_some() || lessee.is_recovering)
    }

    pub fn has_commands(&self) -> bool {
        self.commands.load(Ordering::Relaxed) > 0
    }

    /// Whether a client, perhaps one that is away, has changes that would go to a branch if the volume were closed.
    pub fn may_have_unsent(&self) -> bool {
        self.table.lock().leases.lessees.values().any(crate::leases::Lessee::may_be_writing)
    }
}
