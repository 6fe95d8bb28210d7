//! Giving space back: deleting packs that hold nothing, rewriting those that hold little, and
//! purging the index.

use std::sync::Arc;
use std::time::Duration;

use annal_content::{Frontier, PackRow, PackUse, Roots};
use annal_env::sync::atomic::Ordering;
use annal_log::{Error, Result};

use crate::{Engine, Ledger, Need, Object, Progress, Refusal};

/// Each flush leaves a small pack at worst. Once there are this many, they are worth joining.
const SMALL_PACKS_JOINED: usize = 16;
/// Less than a pack for the slowest store, which joining would only make again.
const SMALL_PACK_BYTES: u32 = 512 << 10;
/// How much is stored twice while packs are rewritten: a quarter of the free space, within these.
/// The least fits the margin that writers leave free.
const BYTES_PER_STEP: (u64, u64) = (8 << 20, 256 << 20);
/// For the checkpoint after a step.
const SPARE_BYTES: u64 = 2 << 20;
/// How long a purge waits for scans to let go of the runs that it has replaced.
const SCANS_END_WITHIN: Duration = Duration::from_secs(60);
const LOOK_FOR_SCANS_EVERY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Thoroughness {
    /// Rewrites a pack only if that frees about as much as it writes.
    Routine,
    /// Someone wants space now.
    Asked,
    /// No byte that is not needed may stay.
    Erasing,
}

pub struct Reclaimed {
    /// The content that is in use.
    pub live_bytes: u64,
    /// Why some garbage is still in the stores.
    pub left: Option<Error>,
}

impl Thoroughness {
    fn rewrites(self, pack: &PackUse) -> bool {
        let live_percent = pack.live_bytes * 100 / u64::from(pack.row.spread.bytes).max(1);
        pack.has_garbage()
            && (self == Self::Erasing || live_percent < if self == Self::Asked { 90 } else { 60 })
    }
}

impl<L: Ledger> Engine<L> {
    /// Whether every store of the volume takes part in what is written now.
    pub fn has_every_store(&self) -> bool {
        self.log
            .stores()
            .iter()
            .all(|store| store.role != annal_log::StoreRole::Member || store.answering)
    }

    /// Whether the store has returned whose absence cut the last collection short.
    pub fn can_resume_reclaiming(&self) -> bool {
        self.reclaim_awaits_stores.load(Ordering::Relaxed) && self.has_every_store()
    }

    /// Frees the content that no row refers to. `roots` visits what rows do refer to, in a pass
    /// that begins after `frontier` was taken, and during which `held` keeps every row from
    /// vanishing. `pace` is called for each step.
    pub fn collect_content<E: From<Error> + From<Refusal>>(
        self: &Arc<Self>,
        (frontier, held): (Frontier, impl Sized),
        roots: Roots<E>,
        pace: &dyn Fn() -> std::result::Result<(), E>,
        (how, budget_bytes): (Thoroughness, usize),
        progress: Progress,
    ) -> std::result::Result<Reclaimed, E> {
        let mut collection = self.content.begin_collection(budget_bytes)?;
        self.sync()?; // No crash brings back a row that the marking does not meet.
        let pace = |has_changed: bool| {
            if has_changed {
                self.advance();
                self.admit_step(Need::Nothing)?;
            }
            pace()
        };
        collection.trim_streams(&frontier, roots, &pace)?;
        drop(held);
        collection.drop_chunks(&pace)?;
        let is_short = how == Thoroughness::Erasing && collection.spared_chunks > 0;
        let packs = collection.into_packs();
        let live_bytes = packs.iter().map(|pack| pack.live_bytes).sum();
        let mut left = self.reclaim(packs, how, progress)?;
        if is_short && left.is_none() {
            left = Some(Error::Invalid(
                "files that were being written held up some of it".into(),
            ));
        }
        Ok(Reclaimed { live_bytes, left })
    }

    /// Returns why a pack that should have been rewritten is still there.
    fn reclaim(
        &self,
        packs: Vec<PackUse>,
        how: Thoroughness,
        progress: Progress,
    ) -> Result<Option<Error>> {
        let is_small = |pack: &PackUse| pack.row.spread.bytes < SMALL_PACK_BYTES;
        let (empty, mut used): (Vec<_>, Vec<_>) =
            packs.into_iter().partition(|pack| pack.live_bytes == 0);
        self.delete_packs(&empty)?;
        let joins = used.iter().filter(|pack| is_small(pack)).count() >= SMALL_PACKS_JOINED;
        used.retain(|pack| how.rewrites(pack) || (joins && is_small(pack)));
        // On a full disk, those that need least room make room for the others.
        used.sort_by_key(|pack| pack.live_bytes);
        let total = used.iter().map(|pack| pack.live_bytes).sum();
        let mut done = 0;
        let mut emptied = Vec::<PackUse>::new();
        let mut left = None;
        self.reclaim_awaits_stores.store(false, Ordering::Relaxed);
        let degraded = || {
            self.reclaim_awaits_stores.store(true, Ordering::Relaxed);
            Error::Invalid("packs are not rewritten while a store is away".into())
        };
        let step_bytes = (self.renew_credit() / 4).clamp(BYTES_PER_STEP.0, BYTES_PER_STEP.1);
        for pack in used.into_iter().map(Some).chain([None]) {
            let pending: u64 = emptied
                .iter()
                .chain(&pack)
                .map(|pack| pack.live_bytes)
                .sum();
            if pack.is_none() || pending > step_bytes {
                // With a record alone, whoever salvages a damaged journal could look for chunks in
                // their old places.
                if emptied.is_empty() {
                    self.sync()
                } else {
                    self.checkpoint_all()
                }?;
                if !emptied.is_empty() && !self.has_every_store() {
                    return Ok(Some(degraded()));
                }
                self.delete_packs(&std::mem::take(&mut emptied))?;
            }
            let Some(pack) = pack else { break };
            self.log.env().give_way();
            self.require_open()?;
            if !self.has_every_store() {
                return Ok(Some(degraded()));
            }
            done += pack.live_bytes;
            // A pack that cannot be stored would hold up every later flush.
            let has_room = self.log.space().is_none_or(|space| {
                pack.live_bytes + SPARE_BYTES + self.content.open_pack_bytes().0 as u64
                    <= space.free_bytes + space.reserve_bytes
            });
            let no_room = || Error::Invalid("the disk is too full to rewrite a pack".into());
            match if has_room {
                self.load_pack(&pack.row)
            } else {
                Err(no_room())
            } {
                Ok(object) => {
                    self.content.repack(&pack.row, &object)?;
                    self.advance();
                    emptied.push(pack);
                }
                Err(error) => left = Some(error),
            }
            progress(done, total);
        }
        Ok(left)
    }

    fn load_pack(&self, row: &PackRow) -> Result<bytes::Bytes> {
        let _nothing_moves = self.relocating.lock();
        self.load(&Object::Pack(self.content.current_row(row)?))
    }

    /// No chunk has its place in these any more.
    fn delete_packs(&self, packs: &[PackUse]) -> Result<()> {
        if packs.is_empty() {
            return Ok(());
        }
        let _nobody_reads_them_whole = (self.mending.lock(), self.relocating.lock());
        self.require_open()?;
        self.advance();
        self.sync()?; // No record may lose a pack and keep a place in it.
        let rows = packs
            .iter()
            .map(|pack| self.content.current_row(&pack.row))
            .collect::<Result<Vec<_>>>()?;
        self.replacing(|removed| {
            for row in rows.iter() {
                self.content
                    .remove_pack(row)
                    .map(|()| removed.push(row.spread.id))?;
            }
            self.advance();
            self.sync() // From here on no writer looks for them, and a crash leaves only strays.
        })?;
        self.renew_credit();
        Ok(())
    }

    /// Leaves no deleted row in a run, a record or the state directory.
    pub fn purge_index(&self) -> Result<()> {
        self.checkpoint_all()?;
        self.index.purge()?;
        // Earlier manifests name the first and last key of each run.
        self.checkpoint_all()?;
        let mut waited = Duration::ZERO;
        while self.index.has_retired() {
            if waited > SCANS_END_WITHIN {
                return Err(Error::Invalid(
                    "a long read still holds an old part of the index".into(),
                ));
            }
            self.log.env().sleep(LOOK_FOR_SCANS_EVERY);
            waited += LOOK_FOR_SCANS_EVERY;
            self.index.delete_retired()?;
        }
        self.index.refresh_mirror();
        self.renew_credit();
        Ok(())
    }
}
