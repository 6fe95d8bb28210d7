//! Writing, reading, verifying and removing packs and runs.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use annal_store::Error as StoreError;
use bytes::Bytes;

use crate::label::{Name, Sealed};
use crate::members::{Member, Members};
use crate::recover::Chain;
use crate::shard::{BLOCK_BYTES, COLUMN_BYTES};
use crate::{Error, Log, ObjectId, Result, Shelf, Spread};

const SUSPECTS_KEPT: usize = 1024;

/// Something that a store should hold and does not.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Fault {
    pub location: String,
    pub object: String,
    pub problem: String,
}

/// What reading every shard of an object found.
pub struct Inspection {
    /// The object, as well as it could be rebuilt.
    pub bytes: Bytes,
    pub whole: bool,
    pub faults: Vec<Fault>,
    faulty_shards: Vec<usize>,
}

impl Log {
    /// Returns once the object is durable. Until a record names it, it is a stray that a later writer removes.
    pub fn put_object(&self, shelf: Shelf, object: &Bytes) -> Result<Spread> {
        let id = ObjectId { shelf, epoch: self.writer()?.epoch, random: self.env.random() };
        let members = self.members_with_quorum()?;
        let seats = members.all.iter().map(|member| member.seat.number).collect();
        let bytes = object.len().try_into().expect("an object is under 4 GiB");
        let spread = Spread { id, bytes, need: members.need as u8, seats };
        let written = members.on_quorum(self.shard_writer(&spread, object));
        written.inspect_err(|_| self.delete_object(id)).map(|_| spread)
    }

    fn shard_writer(&self, spread: &Spread, object: &Bytes) -> impl Fn(&Member) -> Result<()> + use<> {
        let (spread, shards, volume) = (spread.clone(), spread.encode(object), self.keys.volume());
        move |member| {
            let index = spread.seats.iter().position(|seat| *seat == member.seat.number).expect("it has a seat");
            let parts = [&spread.front(volume, index, &shards[index]), &shards[index][..]];
            member.store.put(&spread.id.name(), &parts).map_err(|cause| member.error(cause))
        }
    }

    /// Best effort. Call it only once an acknowledged record has made the object needless.
    pub fn delete_object(&self, id: ObjectId) {
        let members = self.members();
        let usable = |member: &&Arc<Member>| member.health.lock().away.as_ref().is_none_or(Error::is_full);
        let asked = members.all.iter().filter(usable).cloned().collect();
        members.on_each(asked, 1, move |member| member.store.delete(&id.name()).map_err(|cause| member.error(cause)));
    }

    /// Removes what earlier writers stored and never named. `live` must be complete.
    pub fn remove_strays(&self, live: &HashSet<ObjectId>) -> Result<()> {
        let epoch = self.writer()?.epoch;
        for member in self.members().up() {
            for shelf in [Shelf::Pack, Shelf::Run] {
                for object in member.store.list(shelf.name()).map_err(|cause| member.error(cause))? {
                    if ObjectId::parse(&object.name).is_some_and(|id| id.epoch < epoch && !live.contains(&id)) {
                        member.store.delete(&object.name).map_err(|cause| member.error(cause))?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Fills `buffer` from an object, trying other shards until `authentic` accepts the bytes.
    pub fn read_object(
        &self,
        spread: &Spread,
        offset: usize,
        buffer: &mut [u8],
        authentic: &mut dyn FnMut(&[u8]) -> bool,
    ) -> Result<()> {
        let members = self.members();
        let mut reader = Reader { members: &members, spread, name: spread.id.name(), damaged: false, failure: None };
        let spare = if spread.seats.len() > spread.need.into() { spread.seats.len() } else { 0 };
        // A checksum stops accidents only. A store that lies is found by leaving out each in turn.
        let mut ways =
            [Way::Quick, Way::Checked(None)].into_iter().chain((0..spare).map(|liar| Way::Checked(Some(liar))));
        let inside = offset + buffer.len() <= spread.bytes as usize;
        let read = inside
            && ways.any(|way| {
                let filled = reader.read(way, offset, buffer);
                let accepted = filled && authentic(buffer);
                reader.damaged |= filled && !accepted;
                accepted
            });
        if reader.damaged {
            let mut suspects = self.suspects.lock();
            if suspects.len() < SUSPECTS_KEPT && !suspects.contains(spread) {
                suspects.push(spread.clone());
            }
        }
        match reader.failure {
            _ if read => Ok(()),
            Some(failure) => Err(failure),
            None => Err(Error::Damaged(format!("{} is damaged", reader.name))),
        }
    }

    /// The objects in which reads have met damage since the last call.
    pub fn take_suspects(&self) -> Vec<Spread> {
        std::mem::take(&mut self.suspects.lock())
    }

    /// Reads every shard in full.
    pub fn inspect(&self, spread: &Spread) -> Inspection {
        let (members, name, need) = (self.members(), spread.id.name(), usize::from(spread.need));
        let (size, data_offset) = (spread.shard_bytes(), spread.data_offset());
        let mut problems = vec![None; spread.seats.len()];
        let mut shards = Vec::new();
        for (index, seat) in spread.seats.iter().enumerate() {
            let member = members.seated(*seat).filter(|member| member.is_up() || members.up().len() < need);
            let shard =
                member.map_or(Err(StoreError::Failed("its store is away".into())), |member| member.store.get(&name));
            let shard = shard.map_err(|cause| problems[index] = Some(cause.to_string())).unwrap_or_default();
            if shard.len() != data_offset + size || !shard.starts_with(&spread.preamble(self.keys.volume(), index)) {
                problems[index].get_or_insert("it is damaged".into());
            }
            shards.push(shard);
        }
        let (mut object, mut whole) = (vec![0; size * need], true);
        for block in 0..spread.blocks() {
            let range = spread.block_range(block);
            let data = |index: usize| shards[index].get(data_offset + range.start..data_offset + range.end);
            let mut sound = Vec::new();
            for (index, shard) in shards.iter().enumerate() {
                match data(index).filter(|data| {
                    shard[spread.checksum_offset(block)..].starts_with(&spread.checksum(index, block, data))
                }) {
                    Some(data) => sound.push((index, data)),
                    None => _ = problems[index].get_or_insert("it is damaged".into()),
                }
            }
            whole &= sound.len() >= need;
            for index in 0..need {
                let out = &mut object[index * size..][range.clone()];
                if sound.len() >= need && sound.iter().all(|(sound, _)| *sound != index) {
                    spread.decode(index, &sound[..need], out);
                } else if let Some(data) = data(index) {
                    out.copy_from_slice(data);
                }
            }
        }
        object.truncate(spread.bytes as usize);
        let faulty_shards: Vec<usize> = (0..problems.len()).filter(|index| problems[*index].is_some()).collect();
        let fault = |index: &usize| Fault {
            location: members
                .seated(spread.seats[*index])
                .map_or("a former store", |member| member.store.location())
                .into(),
            object: name.clone(),
            problem: problems[*index].take().unwrap_or_default(),
        };
        Inspection { bytes: object.into(), whole, faults: faulty_shards.iter().map(fault).collect(), faulty_shards }
    }

    /// Writes the faulty shards again from `object`, which the caller has authenticated. Returns whether all were.
    pub fn mend(&self, spread: &Spread, object: &Bytes, inspection: &Inspection) -> Result<bool> {
        self.writer()?;
        let members = self.members();
        let faulty = inspection.faulty_shards.iter().filter_map(|index| members.seated(spread.seats[*index]));
        let asked = faulty.filter(|member| member.is_up()).cloned().collect();
        Ok(members.on_each(asked, 1, self.shard_writer(spread, object)).len() == inspection.faulty_shards.len())
    }

    /// For an object that is wrong although every checksum is right.
    pub fn blame_all(&self, spread: &Spread, inspection: &mut Inspection) {
        inspection.faulty_shards = (0..spread.seats.len()).collect();
        let problem = "it does not pass authentication".into();
        inspection.faults = vec![Fault { location: "one of the stores".into(), object: spread.id.name(), problem }];
    }

    /// Writes the label again to every store that is up.
    pub fn rewrite_labels(&self) {
        let (members, label, keys) = (self.members(), self.label.read().clone(), self.keys.clone());
        members.on_each(members.up(), members.quorum(), move |member| {
            label.write(&keys, &*member.store, member.seat.store).map_err(|cause| member.error(cause))
        });
    }

    /// Verifies the labels and the journal in every store.
    pub fn inspect_journal(&self) -> Result<Vec<Fault>> {
        let (members, mut faults) = (self.members(), Vec::new());
        let mut report = |member: &Member, object: String, problem: String| {
            faults.push(Fault { location: member.store.location().into(), object, problem });
        };
        // Holding the journal keeps this writer from adding records that a store would then seem to lack.
        let (chain, newest) = {
            let journal = self.journal.lock();
            journal.await_every_store(&members);
            (Chain::read(&members, &self.keys, 1, false), self.label.read().private.number)
        };
        for member in &members.all {
            let away = member.health.lock().away.clone();
            if let Some(error) = away.filter(|error| !error.is_full()) {
                report(member, "everything".into(), error.to_string());
                continue;
            }
            let name = Name { volume: self.keys.volume(), store: member.seat.store, number: newest };
            Sealed::faults(&*member.store, name)
                .for_each(|(object, _)| report(member, object, "it is damaged or missing".into()));
        }
        match chain {
            Err(error @ Error::JournalGap(_)) => report(&members.all[0], "journal".into(), error.to_string()),
            chain => {
                let chain = chain?;
                for (member, holding) in &chain.holdings {
                    let lacking = chain.records.iter().filter(|record| !holding.records.contains(&record.hash)).count();
                    if lacking > 0 {
                        report(member, "journal".into(), format!("{lacking} of its records are damaged or missing"));
                    }
                }
            }
        }
        Ok(faults)
    }
}

#[derive(Clone, Copy)]
enum Way {
    /// Trusts what the stores return, and avoids those that are away.
    Quick,
    /// Uses only blocks that match their checksums, and leaves out one shard if it is given.
    Checked(Option<usize>),
}

struct Reader<'a> {
    members: &'a Members,
    spread: &'a Spread,
    name: String,
    damaged: bool,
    /// An error that says nothing about the object, and may pass.
    failure: Option<Error>,
}

impl Reader<'_> {
    fn read(&mut self, way: Way, mut offset: usize, mut buffer: &mut [u8]) -> bool {
        let size = self.spread.shard_bytes();
        while !buffer.is_empty() {
            let (index, start) = (offset / size, offset % size);
            let end = match way {
                Way::Quick => size,
                Way::Checked(_) => self.spread.block_range(start / BLOCK_BYTES).end,
            };
            let (piece, rest) = buffer.split_at_mut((end - start).min(buffer.len()));
            let direct = matches!(way, Way::Quick) && self.fetch(way, index, self.spread.data_offset() + start, piece);
            if !direct && !self.rebuild(way, index, start, piece) {
                return false;
            }
            offset += piece.len();
            buffer = rest;
        }
        true
    }

    fn rebuild(&mut self, way: Way, wanted: usize, start: usize, piece: &mut [u8]) -> bool {
        let (spread, need) = (self.spread, usize::from(self.spread.need));
        let range = match way {
            Way::Quick => {
                let end = (start + piece.len()).next_multiple_of(COLUMN_BYTES).min(spread.shard_bytes());
                start / COLUMN_BYTES * COLUMN_BYTES..end
            }
            Way::Checked(_) => spread.block_range(start / BLOCK_BYTES),
        };
        let within = start - range.start..start - range.start + piece.len();
        if let Way::Checked(_) = way
            && let Some(data) = self.fetch_range(way, wanted, &range)
        {
            piece.copy_from_slice(&data[within]);
            return true;
        }
        // Stores that are away are asked last, since they may hang.
        let mut order: Vec<usize> = (0..spread.seats.len()).filter(|index| *index != wanted).collect();
        order.sort_by_key(|index| !self.members.seated(spread.seats[*index]).is_some_and(|member| member.is_up()));
        let fetched = order.into_iter().filter_map(|index| Some((index, self.fetch_range(way, index, &range)?)));
        let others: Vec<(usize, Vec<u8>)> = fetched.take(need).collect();
        if others.len() < need {
            return false;
        }
        let mut data = vec![0; range.len()];
        spread.decode(wanted, &others.iter().map(|(index, data)| (*index, &data[..])).collect::<Vec<_>>(), &mut data);
        piece.copy_from_slice(&data[within]);
        true
    }

    fn fetch_range(&mut self, way: Way, index: usize, range: &Range<usize>) -> Option<Vec<u8>> {
        let mut data = vec![0; range.len()];
        self.fetch(way, index, self.spread.data_offset() + range.start, &mut data).then_some(())?;
        if let Way::Checked(_) = way {
            let (block, mut checksum) = (range.start / BLOCK_BYTES, [0; 4]);
            self.fetch(way, index, self.spread.checksum_offset(block), &mut checksum).then_some(())?;
            if checksum != self.spread.checksum(index, block, &data) {
                self.damaged = true;
                return None;
            }
        }
        Some(data)
    }

    fn fetch(&mut self, way: Way, index: usize, offset: usize, buffer: &mut [u8]) -> bool {
        let Some(member) = self.members.seated(self.spread.seats[index]) else { return false };
        match way {
            Way::Quick if self.spread.seats.len() > self.spread.need.into() && !member.is_up() => return false,
            Way::Checked(Some(liar)) if liar == index => return false,
            _ => {}
        }
        let Err(cause) = member.store.read_at(&self.name, offset as u64, buffer) else { return true };
        let error = member.error(cause.clone());
        member.count_error(&error);
        match cause {
            StoreError::NotFound | StoreError::Short => self.damaged = true,
            _ => self.failure = Some(error),
        }
        false
    }
}
