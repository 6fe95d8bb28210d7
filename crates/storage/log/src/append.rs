//! Adding records and checkpoints to the journal, and ending an epoch.

use std::sync::Arc;

use annal_env::sync::atomic::Ordering;

use crate::codec::encode;
use crate::journal::{Journal, send};
use crate::marker::Marker;
use crate::members::Outgoing;
use crate::record::{Head, Record, parse_object_name};
use crate::recover::{Chain, Checkpoint, note_term};
use crate::{Log, Result};

/// From a store that is a round trip away.
const DELETED_AT_ONCE: usize = 16;

impl Log {
    /// Adds a record of changes. It is durable once [`Self::sync`] has succeeded, now or later.
    pub fn append(&self, body: &[u8]) -> Result<()> {
        self.push(&mut self.journal.lock(), body, None)
    }

    /// Marks the point that the next checkpoint will cover everything before.
    pub fn cut(&self) -> u64 {
        let mut journal = self.journal.lock();
        journal.start_object = true;
        journal.last_cut = journal.head.number + 1;
        journal.last_cut
    }

    /// Adds two records that make `manifest` the checkpoint. With a `cut`, it stands for all
    /// changes before that. Without, it stands for the same changes as the last one. Like any
    /// record, it cannot be taken back.
    pub fn append_checkpoint(&self, manifest: Vec<u8>, cut: Option<u64>) -> Result<()> {
        let mut journal = self.journal.lock();
        let base = cut.unwrap_or(journal.head.base);
        self.push_checkpoint(&mut journal, manifest.clone(), base)?;
        journal.untrimmed = cut.or(journal.untrimmed);
        // What it replaces is about to be deleted, so it must outlast damage to any one object.
        journal.start_object = true;
        let base = base + u64::from(base == journal.head.number);
        self.push_checkpoint(&mut journal, manifest, base)
    }

    fn push_checkpoint(&self, journal: &mut Journal, manifest: Vec<u8>, base: u64) -> Result<()> {
        let body = encode(&Checkpoint {
            terms: journal.terms.clone(),
            manifest,
        });
        self.push(journal, &body, Some(base))
    }

    /// Syncs, and deletes the records that a checkpoint has made needless, for this writer and
    /// every later one.
    pub fn sync_and_trim(&self) -> Result<()> {
        let mut journal = self.journal.lock();
        self.writer()?;
        self.send_all(&mut journal)?;
        let Some(cut) = journal.untrimmed.take() else {
            return Ok(());
        };
        drop(journal);
        let members = self.members();
        let keep_from = (self.epoch(), cut);
        // A store that is still appending to an older object is left for the next time.
        let past_the_cut = members
            .up()
            .into_iter()
            .filter(|member| member.lane.lock().written >= cut)
            .collect();
        let env = members.env.clone();
        members.on_each(past_the_cut, 1, move |member| {
            let needless =
                |name: &str| parse_object_name(name).is_some_and(|position| position < keep_from);
            let listed = member
                .store
                .list("journal")
                .map_err(|cause| member.error(cause))?;
            let names: Vec<_> = listed
                .iter()
                .map(|object| &object.name)
                .filter(|name| needless(name))
                .collect();
            let delete = |name: &String| member.store.delete(name);
            names
                .chunks(DELETED_AT_ONCE)
                .try_for_each(|some| match member.store.is_local() {
                    true => some.iter().copied().try_for_each(delete),
                    false => env
                        .map_in_parallel(some.to_vec(), delete)
                        .into_iter()
                        .collect(),
                })
                .map_err(|cause| member.error(cause))
        });
        Ok(())
    }

    /// Returns once every appended record is acknowledged.
    pub fn sync(&self) -> Result<()> {
        self.send_all(&mut self.journal.lock())
    }

    /// Tells the state directory how far the journal has come.
    pub fn mark(&self) {
        // A flush holds the journal for as long as the stores take, so this is kept apart.
        let marker = self.unmarked.lock().take();
        if let Some((marker, access)) = marker.zip(self.access.as_ref()) {
            marker.save(&*access.state);
        }
    }

    /// Ends this writer's epoch. If `manifest` is given it must stand for every change so far. It
    /// is recorded once more, in an object of its own, so that either of the last two objects is
    /// enough to open the volume.
    pub fn close(&self, manifest: Option<Vec<u8>>) -> Result<()> {
        let Ok(fence) = self.writer().cloned() else {
            return Ok(());
        };
        let mut journal = self.journal.lock();
        let itself = journal.head.number + 1;
        journal.start_object |= manifest.is_some();
        match manifest {
            Some(manifest) => self.push_checkpoint(&mut journal, manifest, itself)?,
            None => self.push(&mut journal, &[], None)?,
        }
        self.send_all(&mut journal)?;
        let members = self.members();
        journal.await_every_store(&members);
        self.closed.store(true, Ordering::Relaxed);
        drop(journal);
        self.mark();
        fence.release_machine();
        members.on_each(members.up(), members.quorum(), move |member| {
            fence.lower(member)
        });
        for member in members.all.iter() {
            member.unlock();
        }
        Ok(())
    }

    /// Stops writing as a crash would, and touches no store. A call that is under way may still
    /// land, until the next writer's fence.
    pub fn abandon(&self) {
        self.closed.store(true, Ordering::Relaxed);
        if let Some(fence) = &self.fence {
            fence.release_machine();
        }
        for member in self.members().all.iter() {
            member.unlock();
        }
    }

    /// Takes over the chain that an earlier writer left. Its records may be on too few stores, or
    /// not synced, so they are copied before this epoch's first record makes them final.
    pub(crate) fn adopt(&self, chain: &Chain, manifest: &[u8]) -> Result<()> {
        let fence = self.writer()?;
        let members = self.members();
        for (member, holding) in &chain.holdings {
            if let Err(error) = chain.copy_to(member, fence.epoch, Some(holding), None) {
                member.set_away(error);
            }
        }
        // No store may rejoin here: one that did would count towards the quorum without holding the
        // chain.
        let mut journal = self.journal.lock();
        match &chain.stand_in {
            Some(_) => self.push_checkpoint(
                &mut journal,
                manifest.to_vec(),
                chain.records[0].head.number,
            )?,
            None => self.push(&mut journal, &[], None)?,
        }
        while !send(&members, fence, &journal, &journal.unsent[0])? {}
        self.acknowledged
            .store(journal.head.number, Ordering::Relaxed);
        journal.unsent.clear();
        Ok(())
    }

    pub(crate) fn push(
        &self,
        journal: &mut Journal,
        body: &[u8],
        checkpoint_base: Option<u64>,
    ) -> Result<()> {
        let fence = self.writer()?;
        let last = journal.head;
        let number = last.number + 1;
        let label = self.label.read().private.number;
        let changes = (checkpoint_base.is_none() && !body.is_empty()) || label != last.label;
        let head = Head {
            epoch: fence.epoch,
            writer: fence.writer,
            number,
            checkpoint: if checkpoint_base.is_some() {
                number
            } else {
                last.checkpoint
            },
            base: checkpoint_base.unwrap_or(last.base),
            label,
            changed: if changes { number } else { last.changed },
            previous: journal.hash,
        };
        let record = Arc::new(Record::seal(&self.keys, head, body));
        journal.head = head;
        journal.hash = record.hash;
        note_term(&mut journal.terms, &head);
        let starts_object = std::mem::take(&mut journal.start_object);
        journal.unsent.push_back(Outgoing {
            record,
            starts_object,
        });
        Ok(())
    }

    pub(crate) fn send_all(&self, journal: &mut Journal) -> Result<()> {
        while let Some(next) = journal.unsent.front() {
            let fence = self.writer()?;
            if !send(&*self.members_with_quorum()?, fence, journal, next)? {
                // One store hangs, and another that failed may be back by now.
                self.recall_stores();
                continue;
            }
            self.acknowledged
                .store(next.record.head.number, Ordering::Relaxed);
            if next.record.head.changed == next.record.head.number {
                *self.unmarked.lock() = Marker::at(&journal.terms, next.record.head.number);
            }
            journal.unsent.pop_front();
        }
        Ok(())
    }
}
