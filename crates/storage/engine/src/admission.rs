//! Deciding, before a change is made, that there is memory and space for it.

use std::sync::Arc;

use annal_env::sync::atomic::Ordering;

use crate::{Engine, Ledger};

/// Kept free for the journal, checkpoints and deletions.
const MARGIN_BYTES: u64 = 16 << 20;
/// About what the rows of one transaction take.
const TRANSACTION_BYTES: u64 = 512;
/// Reported for stores that have no limit.
const UNLIMITED_BYTES: u64 = 1 << 50;

/// What stores without a limit count as, where something is a share of them.
const NOTIONAL_BYTES: u64 = 100 << 30;

/// How much a volume can hold, before redundancy.
#[derive(Clone, Copy)]
pub struct Capacity {
    /// `None` if they have no limit.
    stores_bytes: Option<u64>,
    width: u64,
    need: u64,
}

impl Capacity {
    /// With a limit on the bytes in all stores together.
    pub fn under(self, quota_bytes: Option<u64>) -> u64 {
        let quota_bytes = quota_bytes.map(|bytes| bytes / self.width * self.need);
        quota_bytes
            .into_iter()
            .chain(self.stores_bytes)
            .min()
            .unwrap_or(NOTIONAL_BYTES)
    }
}

/// What a change asks of the stores.
#[derive(Clone, Copy)]
pub enum Need {
    /// It must work on a full disk, because it is how one is emptied.
    Nothing,
    Rows,
    Content(usize),
}

/// Why a change may not be made.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the volume's quota is used up")]
    QuotaFull,
    #[error("the stores are full")]
    StoresFull,
    #[error(transparent)]
    Storage(#[from] annal_log::Error),
}

impl<L: Ledger> Engine<L> {
    /// Waits for memory, and reserves space. Call it with no lock held.
    pub fn admit(self: &Arc<Self>, need: Need) -> Result<(), Refusal> {
        self.make_room(self.fresh_budget_bytes)?;
        self.reserve(need)
    }

    /// The same, for a step of long work. That waits while some memory is left, so that short
    /// requests need not.
    pub fn admit_step(self: &Arc<Self>, need: Need) -> Result<(), Refusal> {
        self.make_room(self.fresh_budget_bytes / 8 * 7)?;
        self.reserve(need)
    }

    fn make_room(self: &Arc<Self>, limit_bytes: usize) -> annal_log::Result<()> {
        self.log.require_writable()?;
        // Recovery reads the journal into memory, so it is bounded like the rows.
        let load = || {
            self.index
                .fresh_bytes()
                .max(self.journal_bytes.load(Ordering::Relaxed) / 2)
        };
        let bytes = load();
        if bytes > limit_bytes {
            self.checkpoint(|| load() > limit_bytes)?;
        } else if bytes > self.fresh_budget_bytes / 4 * 3 {
            self.start_checkpoint();
        }
        Ok(())
    }

    fn reserve(&self, need: Need) -> Result<(), Refusal> {
        let bytes = match need {
            Need::Nothing => return Ok(()),
            Need::Rows => TRANSACTION_BYTES,
            Need::Content(bytes) => {
                self.content.wait_for_room(bytes)?;
                TRANSACTION_BYTES + bytes as u64
            }
        };
        if self.credit_bytes.fetch_sub(bytes as i64, Ordering::Relaxed) >= bytes as i64 {
            return Ok(());
        }
        // What was written may have shrunk on its way, and a checkpoint frees the journal.
        let fits = || self.renew_credit() >= 2 * bytes;
        let has_long_journal = || self.journal_bytes.load(Ordering::Relaxed) > 1 << 20;
        if fits()
            || (self.sync().is_ok() && fits())
            || (self.checkpoint(has_long_journal).is_ok() && fits())
        {
            return Ok(());
        }
        self.credit_bytes.store(0, Ordering::Relaxed);
        self.refused_bytes.fetch_max(bytes, Ordering::Relaxed);
        Err(self.refusal())
    }

    fn refusal(&self) -> Refusal {
        if self.left_of_quota() < self.left_in_stores() {
            Refusal::QuotaFull
        } else {
            Refusal::StoresFull
        }
    }

    /// Why writes fail, if one that has failed would fail again, or even the smallest would.
    pub(crate) fn fullness(&self) -> Option<Refusal> {
        let bytes = self
            .refused_bytes
            .load(Ordering::Relaxed)
            .max(TRANSACTION_BYTES);
        (self.free_bytes() < 2 * bytes).then(|| self.refusal())
    }

    /// What can still be written, unless nothing limits that.
    pub(crate) fn limited_free_bytes(&self) -> Option<u64> {
        let has_quota = self.quota_bytes.load(Ordering::Relaxed) != u64::MAX;
        (has_quota || self.log.space().is_some()).then(|| self.free_bytes())
    }

    /// Whether less than a tenth of the stores, or of the quota, is left.
    pub(crate) fn is_nearly_full(&self) -> bool {
        let quota_bytes =
            Some(self.quota_bytes.load(Ordering::Relaxed)).filter(|bytes| *bytes != u64::MAX);
        self.free_bytes() < self.capacity().under(quota_bytes) / 10
    }

    pub fn capacity(&self) -> Capacity {
        let stores_bytes = match self.log.space() {
            // A disk that has not been measured must not be taken for a small one.
            None if self.log.has_local_store() => Some(UNLIMITED_BYTES),
            space => space.map(|space| space.total_bytes),
        };
        Capacity {
            stores_bytes,
            width: self.log.width() as u64,
            need: self.log.need() as u64,
        }
    }

    /// Goes by what the ledger says of the quota from now on.
    pub fn renew_quota(&self) {
        self.read_ledger(|ledger| {
            self.quota_bytes
                .store(ledger.quota_bytes().unwrap_or(u64::MAX), Ordering::Relaxed)
        });
        self.credit_bytes.store(0, Ordering::Relaxed);
    }

    /// Measures the stores, and returns their free space.
    pub fn renew_credit(&self) -> u64 {
        self.log.measure_space();
        self.count_stored_bytes();
        let free = self.free_bytes();
        if self.fullness().is_none() {
            self.refused_bytes.store(0, Ordering::Relaxed);
        }
        // Content that is inlined in the journal is for a while in every store as well as in its
        // pack.
        self.credit_bytes.store(
            (free / (self.log.need() as u64 + 1)) as i64,
            Ordering::Relaxed,
        );
        free
    }

    /// What can still be written, as last measured.
    pub fn free_bytes(&self) -> u64 {
        self.left_in_stores().min(self.left_of_quota())
    }

    fn left_of_quota(&self) -> u64 {
        let quota = self.quota_bytes.load(Ordering::Relaxed) / self.log.width() as u64
            * self.log.need() as u64;
        quota.saturating_sub(self.used_bytes() + self.index.fresh_bytes() as u64 / 8)
    }

    fn left_in_stores(&self) -> u64 {
        let promised = self.content.writing_bytes()
            + self.content.open_pack_bytes().0
            + self.index.fresh_bytes() / 2;
        // A compaction needs room for a second copy of the index.
        let kept = MARGIN_BYTES * self.log.need() as u64
            + self
                .index
                .objects()
                .iter()
                .map(|run| u64::from(run.bytes))
                .sum::<u64>();
        self.log.space().map_or(UNLIMITED_BYTES, |space| {
            space.free_bytes.saturating_sub(promised as u64 + kept)
        })
    }

    /// What is stored, before redundancy.
    pub fn used_bytes(&self) -> u64 {
        let stored = self.stored_bytes.load(Ordering::Relaxed);
        stored / self.log.width() as u64 * self.log.need() as u64
            + self.content.writing_bytes() as u64
    }
}
