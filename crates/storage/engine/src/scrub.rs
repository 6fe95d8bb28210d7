//! Reading everything once a month, slowly, so that rot is mended before it meets a second fault.

use annal_content::PackId;
use annal_env::WallNanos;
use annal_log::codec::{decode, encode};
use annal_log::{Result, StoreRole};
use serde::{Deserialize, Serialize};

use crate::mending::Object;
use crate::{Engine, Ledger, PACKS};

const KEY: &[u8] = b"s";
const EVERY_NANOS: WallNanos = 30 * 24 * 3600 * 1_000_000_000;
/// Reads from S3 cost money, so each scrub reads one pack in this many there, chosen by chance.
const REMOTE_SAMPLE: u8 = 16;
const PACKS_BETWEEN_SAVES: u32 = 64;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Scrub {
    /// When the last one ended, or the volume was made.
    ended: WallNanos,
    /// The last pack that the one under way has read.
    cursor: Option<PackId>,
    packs_read: u32,
    /// For each store, when one last ended with it present.
    pub stores: Vec<(String, WallNanos)>,
}

impl<L: Ledger> Engine<L> {
    pub(super) fn load_scrub(&self) -> Result<()> {
        match self.index.tree(PACKS).get(KEY)? {
            Some(row) => *self.scrub.lock() = decode(&row)?,
            None if self.log.is_writable() => self.save_scrub(Scrub {
                ended: self.log.env().wall(),
                ..Scrub::default()
            }),
            None => {}
        }
        Ok(())
    }

    fn save_scrub(&self, scrub: Scrub) {
        self.index.tree(PACKS).put(KEY, Some(encode(&scrub).into()));
        self.advance();
        *self.scrub.lock() = scrub;
    }

    /// A clock that was once far ahead must not put scrubs off for good.
    pub(super) fn scrub_is_due(&self) -> bool {
        self.log.env().wall().abs_diff(self.scrub.lock().ended) >= EVERY_NANOS as u64
    }

    /// Reads one pack, or after the last, the runs, labels and journal. Returns whether those need
    /// writing again.
    pub(super) fn scrub_step(&self) -> Result<bool> {
        let mut scrub = self.scrub.lock().clone();
        let verify = |object: &Object, remote_too| {
            if !self.log.looks_sound(object.spread(), remote_too) {
                self.mend(object)?;
            }
            if self.log.copies_look_sound(object.spread(), remote_too) {
                Ok(())
            } else {
                self.mend_copies(object)
            }
        };
        if let Some(row) = self.content.packs(scrub.cursor).next().transpose()? {
            scrub.cursor = Some(row.id);
            scrub.packs_read += 1;
            verify(
                &Object::Pack(row),
                self.log.env().random::<1>()[0].is_multiple_of(REMOTE_SAMPLE),
            )?;
            if scrub.packs_read.is_multiple_of(PACKS_BETWEEN_SAVES) {
                self.save_scrub(scrub)
            } else {
                *self.scrub.lock() = scrub
            }
            return Ok(false);
        }
        let runs = self
            .objects()
            .flatten()
            .take_while(|object| matches!(object, Object::Run(..)));
        for run in runs {
            verify(&run, true)?;
        }
        let mut faults = self.log.inspect_journal()?;
        // A round of copying that is under way can only cause a needless renewal.
        faults.extend(self.log.inspect_copies().1);
        let ended = self.log.env().wall();
        let last = |store: annal_log::StoreStatus| {
            let earlier = scrub
                .stores
                .iter()
                .find(|(location, _)| *location == store.location)
                .map(|(_, time)| *time);
            let was_read =
                store.answering && matches!(store.role, StoreRole::Member | StoreRole::Copy);
            Some((store.location, if was_read { ended } else { earlier? }))
        };
        self.save_scrub(Scrub {
            ended,
            cursor: None,
            packs_read: 0,
            stores: self.log.stores().into_iter().filter_map(last).collect(),
        });
        Ok(!faults.is_empty())
    }
}
