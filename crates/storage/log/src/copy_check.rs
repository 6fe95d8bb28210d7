//! Checking off-site copies against the stores, and healing either from the other.
//!
//! A copy trails, so an object that it lacks is a fault only if it is known to have been sent
//! there.

use std::sync::Arc;

use annal_store::Error as StoreError;
use bytes::Bytes;

use crate::fence::{newest, require_still_a_copy};
use crate::label::Sealed;
use crate::listing::list_whole;
use crate::members::{Member, Members};
use crate::record::{Record, parse_object_name};
use crate::recover::{Chain, Scanner};
use crate::roll_call::identify;
use crate::{Error, Fault, Inspection, Log, ObjectId, Result, Spread};

/// The copies that can be read, with what each should hold.
pub struct Copies(Vec<Expected>);

struct Expected {
    copy: Arc<Member>,
    /// It should hold every live object that was written before this epoch.
    before_epoch: u32,
}

impl Expected {
    fn includes(&self, id: ObjectId) -> bool {
        // While a round holds the list, nothing more is known.
        let shipped = self.copy.shipped.try_lock();
        let was_sent = shipped.is_some_and(|shipped| {
            shipped
                .as_ref()
                .is_some_and(|sent| sent.objects.contains_key(&id))
        });
        was_sent || id.epoch < self.before_epoch
    }
}

fn fault(copy: &Member, object: &str, problem: impl ToString) -> Fault {
    Fault {
        location: copy.store.location().into(),
        object: object.into(),
        problem: problem.to_string(),
    }
}

impl Log {
    /// Writes the sound blocks of each copy over what the stores gave of an object, so that the two
    /// need only be damaged in different places. Fails if a copy that might have helped could not
    /// be asked.
    pub(crate) fn complete_from_copies(
        &self,
        spread: &Spread,
        mut object: Vec<u8>,
        authentic: &dyn Fn(&[u8]) -> bool,
    ) -> annal_store::Result<Option<Bytes>> {
        let mut outcome = Ok(None);
        for copy in &self.members().copies {
            let whole = spread.whole_in(copy.entry.number);
            let shard = match copy.store.get(&spread.id.name()) {
                Ok(shard) => shard,
                Err(StoreError::NotFound) => continue,
                Err(cause) => {
                    outcome = Err(cause);
                    continue;
                }
            };
            for block in 0..whole.blocks() {
                if let Some(data) = whole.sound_block(0, &shard, block) {
                    object[whole.block_range(block)].copy_from_slice(data);
                }
            }
            if authentic(&object) {
                return Ok(Some(object.into()));
            }
            // It may be a checksum that is damaged.
            if let Some(data) = shard
                .get(whole.data_offset()..)
                .filter(|data| authentic(data))
            {
                return Ok(Some(Bytes::copy_from_slice(data)));
            }
        }
        outcome
    }

    /// For a writer, without asking them anything.
    pub fn answering_copies(&self) -> Copies {
        let members = self.members();
        let answering = members.copies.iter().filter(|copy| copy.is_up());
        Copies(
            answering
                .map(|copy| Expected {
                    copy: copy.clone(),
                    before_epoch: 0,
                })
                .collect(),
        )
    }

    /// Verifies the label and the journal of every copy. A writer sends them again, at the next
    /// round, to one that has a fault.
    pub fn inspect_copies(&self) -> (Copies, Vec<Fault>) {
        let mut copies = Vec::new();
        let mut faults = Vec::new();
        for copy in &self.members().copies {
            let faults_before = faults.len();
            match self.inspect_copy(copy, &mut faults) {
                Ok(before_epoch) => copies.push(Expected {
                    copy: copy.clone(),
                    before_epoch,
                }),
                Err(error) => faults.push(fault(
                    copy,
                    "everything",
                    format!("the copy cannot be checked: {error}"),
                )),
            }
            if faults.len() > faults_before
                && let Some(mut shipped) = copy.shipped.try_lock()
            {
                *shipped = None;
            }
        }
        (Copies(copies), faults)
    }

    /// Returns the epoch before which it should hold every object.
    fn inspect_copy(&self, copy: &Arc<Member>, faults: &mut Vec<Fault>) -> Result<u32> {
        let failed = |cause| copy.error(cause);
        let name = identify(copy, self.keys.volume())?;
        require_still_a_copy(copy)?;
        for (object, _) in Sealed::faults(&*copy.store, name) {
            faults.push(fault(copy, &object, "it is damaged or missing"));
        }
        // A copy's objects are written whole, so unlike a store's last one, none can be torn.
        let listed = list_whole(&*copy.store, "journal").map_err(failed)?;
        for object in listed
            .iter()
            .filter(|object| parse_object_name(&object.name).is_some())
        {
            let bytes = match copy.store.get(&object.name) {
                Err(StoreError::NotFound) => continue,
                bytes => bytes.map_err(failed)?,
            };
            let whole_bytes: usize = Record::scan(&self.keys, &bytes)
                .map(|record| record.bytes.len())
                .sum();
            if whole_bytes != bytes.len() || bytes.is_empty() {
                faults.push(fault(copy, &object.name, "it is damaged"));
            }
        }
        // Standing alone it is a store like any other, and has a health of its own.
        let all = vec![Member::new(copy.entry.clone(), copy.store.clone())];
        let alone = Members {
            env: self.env.clone(),
            all,
            leaving: Vec::new(),
            copies: Vec::new(),
            need: 1,
        };
        let chain = match Chain::read(&alone, &Scanner::new(&self.keys), 1, false) {
            Err(Error::JournalGap(_)) => {
                faults.push(fault(
                    copy,
                    "journal",
                    "some of its records are damaged or missing",
                ));
                return Ok(0);
            }
            chain => chain?,
        };
        let tip = chain.tip().head;
        if self.fence.is_some() {
            let sent = copy
                .shipped
                .try_lock()
                .and_then(|shipped| shipped.as_ref()?.tip);
            if sent.is_some_and(|(sent, _)| tip.number < sent.number) {
                faults.push(fault(
                    copy,
                    "journal",
                    "its newest records are damaged or missing",
                ));
            }
            return Ok(tip.epoch);
        }
        // A writer brings its copies up to date as it closes, and nothing else will.
        let members = self.members();
        let own = Chain::read(&members, &Scanner::new(&self.keys), 1, false)?;
        let epoch = own.tip().head.epoch;
        if !members
            .up()
            .iter()
            .any(|member| newest(member) == Ok((epoch, true)))
        {
            return Ok(tip.epoch);
        }
        if tip.changed < own.tip().head.changed {
            faults.push(fault(copy, "journal", "it lacks the newest changes"));
            return Ok(tip.epoch);
        }
        let has_same_runs =
            chain.checkpoint(&self.keys)?.manifest == own.checkpoint(&self.keys)?.manifest;
        Ok(if has_same_runs { epoch + 1 } else { tip.epoch })
    }

    /// A cheaper look than mending: whether the copies in folders, and those in S3 if asked, match
    /// their checksums.
    pub fn copies_look_sound(&self, spread: &Spread, remote_too: bool) -> bool {
        let looks_sound = |expected: &Expected| {
            // A round may send it at any time, so this is asked first.
            let is_expected = expected.includes(spread.id);
            match expected.copy.store.get(&spread.id.name()) {
                Ok(shard) => spread.whole_in(expected.copy.entry.number).is_sound(
                    self.keys.volume(),
                    0,
                    &shard,
                ),
                Err(cause) => cause == StoreError::NotFound && !is_expected,
            }
        };
        self.answering_copies()
            .0
            .iter()
            .filter(|expected| remote_too || expected.copy.store.is_local())
            .all(looks_sound)
    }

    /// What is wrong with an object in the copies, each with whether it has been put right, which
    /// needs `repair`.
    pub fn mend_copies(
        &self,
        copies: &Copies,
        inspection: &Inspection,
        repair: bool,
    ) -> Result<Vec<(Fault, bool)>> {
        let name = inspection.spread.id.name();
        let mut faults = Vec::new();
        for expected in &copies.0 {
            let copy = &expected.copy;
            let whole = inspection.spread.whole_in(copy.entry.number);
            let is_right = |shard: &[u8]| {
                whole.is_sound(self.keys.volume(), 0, shard)
                    && inspection
                        .object
                        .as_ref()
                        .is_none_or(|object| shard.ends_with(object))
            };
            let is_expected = expected.includes(whole.id);
            let (problem, writing_helps) = match copy.store.get(&name) {
                Ok(shard) if is_right(&shard) => continue,
                Err(StoreError::NotFound) if !is_expected => continue,
                Ok(_) => ("it is damaged".to_owned(), true),
                // In a folder any other error may be a bad sector. In S3 it says nothing against
                // the object.
                Err(cause) => (
                    cause.to_string(),
                    cause == StoreError::NotFound || copy.store.is_local(),
                ),
            };
            let mut is_mended = false;
            if let Some(object) = inspection
                .object
                .as_ref()
                .filter(|_| repair && writing_helps)
            {
                self.writer()?;
                // Another disk may have been put in its place.
                let written = identify(copy, self.keys.volume())
                    .and_then(|_| require_still_a_copy(copy))
                    .and_then(|()| self.shard_writer(&whole, object)(copy));
                match written {
                    Ok(()) => is_mended = true,
                    Err(error) => copy.count_error(&error),
                }
            }
            faults.push((fault(copy, &name, problem), is_mended));
        }
        Ok(faults)
    }
}
