//! Keeping in touch with the stores: a writer's heartbeat, and a reader that follows a writer.

use std::sync::Arc;

use crate::journal::Journal;
use crate::label::Sealed;
use crate::log::Access;
use crate::marker::Marker;
use crate::members::Members;
use crate::recover::{Chain, Term};
use crate::{Error, Log, Recovered, Result};

impl Log {
    /// Shows that this writer is alive, and finds out if a store has gone or the writer has been
    /// replaced.
    pub fn beat(&self) {
        let (Ok(fence), members) = (self.writer().cloned(), self.members()) else {
            return;
        };
        let keys = self.keys.clone();
        let env = self.env.clone();
        let heartbeat = fence.heartbeat_if_due(&keys, &env);
        let asked = members
            .up()
            .into_iter()
            .filter(|member| member.store.is_local() || heartbeat.is_some());
        members.on_each(asked.collect(), 1, move |member| {
            let has_lock = member.try_lock()? == Some(true);
            fence.confirm(member)?;
            if heartbeat.is_some() {
                member.store.keep_reserve();
            }
            match heartbeat.as_ref().filter(|_| !has_lock) {
                Some(beat) => fence.beat(member, beat),
                None => Ok(()),
            }
        });
    }

    /// For a reader: what has changed since the last call, if anything has.
    pub fn follow(&self) -> Result<Option<Recovered>> {
        let (Some(scanner), Some(access)) = (self.scanner.lock().clone(), &self.access) else {
            return Ok(None);
        };
        let mut journal = self.journal.lock();
        self.recall_stores();
        if let Some((newer, _)) = self
            .members()
            .newer_label(self.keys.volume(), self.label().private.number)?
        {
            self.take_label(&newer, access)?;
        }
        // A writer on this machine moves the marker, so it is read before the journal.
        let members = self.members();
        let marker = Marker::load(&*access.state)?;
        let enough = if self.read_only_reason.is_some() {
            members.need
        } else {
            members.quorum()
        };
        let mut chain = Chain::read(&members, &scanner, enough, false)?;
        let (seen, seen_hash) = journal.newest();
        let tip = chain.tip();
        // Stores that lag must not take a reader back in time.
        if (tip.head.epoch, tip.head.number) <= (seen.epoch, seen.number) {
            return Ok(None);
        }
        let checkpoint = chain.checkpoint(&self.keys)?;
        let is_copy = self.read_only_reason.is_some() && members.all[0].entry.holds_whole;
        if let Some(marker) = marker.filter(|_| !is_copy) {
            marker.check(&checkpoint.terms, &tip.head)?;
        }
        self.mark_seen(&chain, &checkpoint.terms, None);
        *journal = Journal::after(tip.head, tip.hash, checkpoint.terms);
        let continues = chain
            .records
            .iter()
            .position(|record| record.hash == seen_hash)
            .filter(|_| tip.head.checkpoint == seen.checkpoint);
        chain.records.drain(..continues.map_or(0, |at| at + 1));
        Ok(Some(Recovered {
            manifest: continues.is_none().then_some(checkpoint.manifest),
            keys: self.keys.clone(),
            records: chain.records,
        }))
    }

    /// Makes the next [`Self::follow`] start again from the checkpoint.
    pub fn forget_position(&self) {
        *self.journal.lock() = Journal::after(Default::default(), [0; 32], Vec::new());
    }

    fn take_label(&self, sealed: &Sealed, access: &Access) -> Result<()> {
        let mut label = sealed.open(&access.slot)?;
        let members = self.members();
        label.private.stand_alone(members.all[0].entry.store);
        if !self.keys.extend(&label.private.generations) {
            return Err(Error::Invalid(
                "a change of keys has been undone; mount again".into(),
            ));
        }
        *self.members.write() = Arc::new(Members::of(&self.env, &label, Some(&members), |entry| {
            (access.connect)(&entry.location)
        }));
        *self.label.write() = Arc::new(label);
        Ok(())
    }

    pub(crate) fn mark_seen(&self, chain: &Chain, terms: &[Term], marked: Option<Marker>) {
        let Some(access) = &self.access else { return };
        // A reader may have seen a tip that was never acknowledged, but the record before it in the
        // same epoch was.
        let before_tip = chain
            .records
            .iter()
            .rev()
            .nth(1)
            .filter(|before| before.head.epoch == chain.tip().head.epoch);
        let settled = if self.is_writable() || chain.records.len() == 1 {
            chain.records.last()
        } else {
            before_tip
        };
        let seen = settled.and_then(|record| Marker::at(terms, record.head.changed));
        if let Some(seen) = seen
            .filter(|seen| Some(*seen) > marked.or_else(|| Marker::load(&*access.state).ok()?))
        {
            seen.save(&*access.state);
        }
    }
}
