//! Keeping the stores whole: catching up one that has returned, mending what reads found, and
//! spreading objects anew.

use annal_log::Recipients;
use std::collections::HashSet;
use std::sync::Arc;

use annal_content::PackRow;
use annal_env::sync::atomic::Ordering;
use annal_index::HeldRuns;
use annal_log::{Error, Fault, Inspection, ObjectId, Result, Shelf, Spread};
use bytes::Bytes;

use crate::{Engine, Ledger};

/// How many packs are stored twice, at most, while they are spread anew.
const PACKS_PER_FLUSH: usize = 8;

/// A checkpoint that commits while a shipment is being put together spoils it.
const SHIPPING_ATTEMPTS: usize = 8;

/// Gets the bytes done and the bytes in all.
pub type Progress<'a> = &'a mut dyn FnMut(u64, u64);

#[derive(Clone)]
pub enum Object {
    Run(Arc<HeldRuns>, Spread),
    Pack(PackRow),
}

impl Object {
    pub fn spread(&self) -> &Spread {
        match self {
            Self::Run(_, spread) => spread,
            Self::Pack(row) => &row.spread,
        }
    }
}

impl<L: Ledger> Engine<L> {
    /// The runs and then the packs. An error ends it, and must not be taken for its end.
    pub fn objects(&self) -> impl Iterator<Item = Result<Object>> + use<L> {
        let held = Arc::new(self.index.hold_runs());
        let runs: Vec<_> = held
            .objects()
            .into_iter()
            .map(|spread| Ok(Object::Run(held.clone(), spread)))
            .collect();
        runs.into_iter()
            .chain(self.content.packs(None).map(|row| row.map(Object::Pack)))
    }

    fn is_authentic(&self, object: &Object, bytes: &[u8]) -> bool {
        match object {
            Object::Run(held, spread) => held.is_authentic(spread, bytes),
            Object::Pack(row) => self.content.is_authentic(row, bytes),
        }
    }

    pub fn inspect(&self, object: &Object) -> Inspection {
        self.log.env().rest();
        let mut inspection = self
            .log
            .inspect(object.spread(), &|bytes| self.is_authentic(object, bytes));
        if let (Object::Run(held, spread), None) = (object, &inspection.object) {
            inspection.object = held.mirrored(spread);
        }
        inspection
    }

    fn why_lost(&self, object: &Object, inspection: &Inspection) -> Error {
        let name = object.spread().id.name();
        let answered = self
            .log
            .stores()
            .iter()
            .filter(|store| store.answering)
            .count();
        if inspection.is_partial {
            Error::TooFewStores {
                needed: answered + 1,
                answered,
                causes: format!("to rebuild {name}"),
            }
        } else {
            Error::Damaged(format!("{name} is past repair"))
        }
    }

    pub(super) fn load(&self, object: &Object) -> Result<Bytes> {
        let inspection = self.inspect(object);
        inspection
            .object
            .clone()
            .ok_or_else(|| self.why_lost(object, &inspection))
    }

    /// Returns why it could not be rebuilt, if another attempt might succeed.
    pub(super) fn mend(&self, object: &Object) -> Result<Option<Error>> {
        let inspection = self.inspect(object);
        for (fault, _) in self
            .log
            .mend(&inspection, true)?
            .iter()
            .filter(|(_, mended)| *mended)
        {
            tracing::info!("wrote {} to {} again", fault.object, fault.location);
        }
        if inspection.object.is_none() && !inspection.is_partial {
            self.note_loss(object)?;
        }
        Ok((inspection.object.is_none() && inspection.is_partial)
            .then(|| self.why_lost(object, &inspection)))
    }

    pub fn note_loss(&self, object: &Object) -> Result<()> {
        *self.loss.lock() = Some(format!(
            "{} is past repair; `annal check` names the files",
            object.spread().id.name()
        ));
        if let (Object::Pack(row), true) = (object, self.log.is_writable())
            && self.content.mark_lost(row)?
        {
            self.advance();
        }
        Ok(())
    }

    /// Runs `work`, which makes rows stop naming the objects that it lists, and deletes those once
    /// that is durable.
    pub(super) fn replacing(
        &self,
        work: impl FnOnce(&mut Vec<ObjectId>) -> Result<()>,
    ) -> Result<()> {
        let mut needless = Vec::new();
        let done = work(&mut needless);
        if done.is_ok() {
            for id in needless {
                self.log.delete_object(id);
            }
        } else {
            self.advance();
            for id in needless {
                self.log.delete_later(id);
            }
            self.survey_later();
        }
        done
    }

    pub fn require_open(&self) -> Result<()> {
        if self.closing.load(Ordering::Relaxed) {
            Err(Error::Closing)
        } else {
            Ok(())
        }
    }

    pub(super) fn mend_suspects(&self) -> Result<()> {
        let suspects = self.log.take_suspects();
        for object in self
            .objects()
            .take(if suspects.is_empty() { 0 } else { usize::MAX })
        {
            let object = object?;
            if suspects.contains(&object.spread().id) {
                self.require_open()?;
                self.mend(&object)?;
            }
        }
        Ok(())
    }

    /// Compares the stores that are up with what they should hold, writes what they lack, and
    /// removes strays.
    pub fn catch_up(&self, progress: Progress) -> Result<()> {
        let _one_at_a_time = self.mending.lock();
        let mut survey = self.log.begin_survey();
        if self.log.has_returned_store() {
            // This leaves no record that a store missed in use, and no object that it missed
            // unnamed.
            self.checkpoint_all()?;
            self.index.await_compaction();
        }
        let objects: Vec<Object> = self.objects().collect::<Result<_>>()?;
        survey.list()?;
        let live: HashSet<ObjectId> = objects
            .iter()
            .map(|object| object.spread().id)
            .chain(self.opening_runs.iter().copied())
            .collect();
        // An object is a stray only once a durable record says so.
        self.sync().and_then(|()| self.log.sync())?;
        self.log.remove_strays(&survey, &live)?;
        let lacking: Vec<Object> = objects
            .into_iter()
            .filter(|object| self.log.is_lacking(&survey, object.spread()))
            .collect();
        let total = lacking
            .iter()
            .map(|object| u64::from(object.spread().bytes))
            .sum();
        let mut done = 0;
        let mut unfinished = None;
        for object in lacking {
            self.require_open()?;
            unfinished = self.mend(&object)?.or(unfinished);
            done += u64::from(object.spread().bytes);
            progress(done, total);
        }
        if let Some(error) = unfinished {
            return Err(error);
        }
        survey.conclude();
        Ok(())
    }

    /// Spreads every object over the present stores, and then lets go of those that are leaving.
    /// What is done is durable as it goes, so after a crash this carries on where it was.
    pub fn respread(&self, progress: Progress) -> Result<()> {
        let _one_at_a_time = self.relocating.lock();
        let is_astray = |spread: &Spread| !self.log.is_well_spread(spread);
        // Whatever was being written under the old list of stores is in the tables after this.
        if self.log.has_leaving_store() {
            self.checkpoint_all()?;
        }
        let packs = self
            .content
            .packs(None)
            .filter(|row| row.as_ref().map_or(true, |row| is_astray(&row.spread)))
            .collect::<Result<Vec<_>>>()?;
        let total = packs.iter().map(|row| u64::from(row.spread.bytes)).sum();
        let mut done = 0;
        let mut lost = Ok(());
        for batch in packs.chunks(PACKS_PER_FLUSH) {
            self.replacing(|replaced| {
                for row in batch {
                    self.require_open()?;
                    match self.load(&Object::Pack(row.clone())) {
                        Ok(bytes) => {
                            self.content
                                .relocate(row, self.log.put_whole_object(Shelf::Pack, &bytes)?)?;
                            self.advance();
                            replaced.push(row.spread.id);
                        }
                        Err(error) => lost = Err(error),
                    }
                    done += u64::from(row.spread.bytes);
                    progress(done, total);
                }
                // From here on no writer looks for the old objects, even one that salvages a
                // damaged journal.
                if replaced.is_empty() {
                    Ok(())
                } else {
                    self.checkpoint_all()
                }
            })?;
        }
        self.index.respread(&is_astray, &|held, spread| {
            self.load(&Object::Run(held.clone(), spread.clone()))
        })?;
        self.count_stored_bytes();
        lost?;
        if self.log.has_leaving_store() {
            self.sync().and_then(|()| self.log.dismiss_leaving())
        } else {
            Ok(())
        }
    }

    /// Verifies the labels and the journal, in the stores and in their copies.
    pub fn inspect_journals(&self) -> Result<Vec<Fault>> {
        let mut faults = self.log.inspect_journal()?;
        let _nothing_is_shipped = self.relocating.lock();
        faults.extend(self.log.inspect_copies().1);
        Ok(faults)
    }

    /// Writes an object again to each copy that has it wrong.
    pub(super) fn mend_copies(&self, object: &Object) -> Result<()> {
        let faults =
            self.log
                .mend_copies(&self.log.answering_copies(), &self.inspect(object), true)?;
        for (fault, _) in faults.iter().filter(|(_, mended)| *mended) {
            tracing::info!("wrote {} to {} again", fault.object, fault.location);
        }
        Ok(())
    }

    pub fn ship_if_trailing(&self) -> Result<()> {
        if self.log.has_trailing_copy() {
            self.ship(&mut |_, _| {})
        } else {
            Ok(())
        }
    }

    fn gather_shipment(&self) -> Result<(annal_log::Shipment, Vec<Object>)> {
        for _ in 0..SHIPPING_ATTEMPTS {
            self.log.require_writable()?;
            let runs = self.index.settled_objects();
            let Some(shipment) = self.log.begin_shipment()? else {
                continue;
            };
            let objects = self.objects().collect::<Result<Vec<_>>>()?;
            // The same runs before and after are the ones that the shipment's checkpoint names.
            if objects
                .iter()
                .map(Object::spread)
                .filter(|spread| spread.id.shelf == Shelf::Run)
                .eq(&runs)
            {
                return Ok((shipment, objects));
            }
        }
        Err(Error::Invalid(
            "checkpoints came too quickly for a copy to be made between them".into(),
        ))
    }

    /// While it lasts, no object is moved or deleted.
    #[must_use]
    pub fn hold_objects(&self) -> impl Sized {
        self.relocating.lock()
    }

    /// For the start of a check, which meets again whatever is still lost.
    pub fn forget_loss(&self) {
        self.loss.lock().take();
    }

    /// Brings the off-site copies up to the last flush.
    pub fn ship(&self, progress: Progress) -> Result<()> {
        // Each round locks in the whole journal, which is next to nothing after a checkpoint. It
        // goes on without one, since locks must be renewed on a full disk too.
        if self.log.has_locked_copy()
            && self.index.fresh_bytes() > 0
            && let Err(error) = self.checkpoint_all()
        {
            self.warn_once(error);
        }
        self.ship_to(Recipients::All, progress)
    }

    pub(super) fn ship_to(&self, recipients: Recipients, progress: Progress) -> Result<()> {
        self.log.note_round(recipients);
        let _nothing_moves = self.relocating.lock();
        let (shipment, objects) = self.gather_shipment()?;
        let spreads: Vec<Spread> = objects
            .iter()
            .map(|object| object.spread().clone())
            .collect();
        let total = spreads.iter().map(|spread| u64::from(spread.bytes)).sum();
        let mut done = 0;
        self.log.ship(recipients, &shipment, &spreads, &mut |at| {
            done += u64::from(spreads[at].bytes);
            progress(done, total);
            self.load(&objects[at])
        })
    }
}
