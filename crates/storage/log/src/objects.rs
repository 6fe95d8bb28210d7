//! Writing and removing packs and runs, and finding out which of them the stores hold.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;

use crate::members::Member;
use crate::{Error, Log, ObjectId, Result, Shelf, Spread};

/// Any beyond this are found by the next scrub.
const SUSPECTS_KEPT: usize = 1024;
/// Any beyond this are strays to the next writer.
const UNDELETED_KEPT: usize = 1 << 16;

/// The shards that some stores held when they were listed.
pub struct Survey {
    listings: Vec<(Arc<Member>, u64, HashMap<ObjectId, u64>)>,
    /// As it was at the start, so that a sync since then has covered each.
    undeleted: HashSet<ObjectId>,
}

pub(crate) fn list_shards(member: &Member) -> Result<HashMap<ObjectId, u64>> {
    let mut shards = HashMap::new();
    for shelf in [Shelf::Pack, Shelf::Run] {
        let listed = member
            .store
            .list(shelf.name())
            .map_err(|cause| member.error(cause))?;
        shards.extend(
            listed
                .iter()
                .filter_map(|object| Some((ObjectId::parse(&object.name)?, object.bytes))),
        );
    }
    Ok(shards)
}

impl Log {
    /// Returns once the object is durable. Until a record names it, it is a stray that a later
    /// writer removes.
    pub fn put_object(&self, shelf: Shelf, object: &Bytes) -> Result<Spread> {
        let id = ObjectId {
            shelf,
            epoch: self.writer()?.epoch,
            random: self.env.random(),
        };
        let members = self.members_with_quorum()?;
        let mut holders: Vec<u16> = members
            .all
            .iter()
            .map(|member| member.entry.number)
            .collect();
        // Healthy reads go to the first shards, so each object starts at another store.
        holders.rotate_left(usize::from(id.random[0]) % members.all.len());
        let spread = Spread {
            id,
            bytes: object.len().try_into().expect("an object is under 4 GiB"),
            need: members.need as u8,
            holders,
        };
        let written = members
            .on_quorum(self.shard_writer(&spread, object))
            .inspect_err(|_| self.delete_object(id))?;
        for member in members.all.iter().filter(|member| {
            written
                .iter()
                .all(|(holder, ())| !Arc::ptr_eq(holder, member))
        }) {
            member.miss(spread.shard_bytes());
        }
        Ok(spread)
    }

    /// Like [`Self::put_object`], for an object that is to replace another: it fails unless every
    /// store takes its shard.
    pub fn put_whole_object(&self, shelf: Shelf, object: &Bytes) -> Result<Spread> {
        let members = self.members();
        let absences = || {
            members
                .all
                .iter()
                .map(|member| member.health.lock().absences)
                .sum::<u64>()
        };
        let before = absences();
        let shortage = || members.shortage(members.all.len(), members.up().len());
        if members.up().len() < members.all.len() {
            return Err(shortage());
        }
        let spread = self.put_object(shelf, object)?;
        if absences() != before {
            self.delete_object(spread.id);
            return Err(shortage());
        }
        Ok(spread)
    }

    pub(crate) fn shard_writer(
        &self,
        spread: &Spread,
        object: &Bytes,
    ) -> impl Fn(&Member) -> Result<()> + use<> {
        let shards = spread.encode(object);
        let spread = spread.clone();
        let volume = self.keys.volume();
        move |member| {
            let index = spread
                .holders
                .iter()
                .position(|entry| *entry == member.entry.number)
                .expect("it holds a shard");
            let parts = [
                &spread.front(volume, index, &shards[index]),
                &shards[index][..],
            ];
            member
                .store
                .put(&spread.id.name(), &parts)
                .map_err(|cause| member.error(cause))
        }
    }

    /// Best effort. Call it only once an acknowledged record has made the object needless.
    pub fn delete_object(&self, id: ObjectId) {
        let members = self.members();
        let asked = members
            .all
            .iter()
            .chain(&members.leaving)
            .filter(|member| member.is_readable())
            .cloned()
            .collect();
        let done = members.on_each(asked, 0, move |member| {
            member
                .store
                .delete(&id.name())
                .map_err(|cause| member.error(cause))
        });
        if done.len() < members.all.len() + members.leaving.len() {
            self.delete_later(id);
        }
    }

    /// Leaves an object to [`Self::remove_strays`]. The change that made it needless need not be
    /// durable yet.
    pub fn delete_later(&self, id: ObjectId) {
        let mut undeleted = self.undeleted.lock();
        if undeleted.len() < UNDELETED_KEPT {
            undeleted.insert(id);
        }
    }

    /// Whether an object is spread as a new one would be.
    pub fn is_well_spread(&self, spread: &Spread) -> bool {
        let members = self.members();
        let spread = members.as_held(spread);
        let is_seated = |member: &Arc<Member>| spread.holders.contains(&member.entry.number);
        usize::from(spread.need) == members.need
            && spread.holders.len() == members.all.len()
            && members.all.iter().all(is_seated)
    }

    pub(crate) fn suspect(&self, id: ObjectId) {
        let mut suspects = self.suspects.lock();
        if suspects.len() < SUSPECTS_KEPT {
            suspects.insert(id);
        }
    }

    pub fn has_suspects(&self) -> bool {
        !self.suspects.lock().is_empty()
    }

    /// The objects in which reads have met damage since the last call.
    pub fn take_suspects(&self) -> HashSet<ObjectId> {
        std::mem::take(&mut self.suspects.lock())
    }

    /// Whether a store that is up has been away, and may lack something.
    pub fn has_returned_store(&self) -> bool {
        self.members()
            .up()
            .iter()
            .any(|member| member.health.lock().behind)
    }

    /// Notes which stores are up. Finish whatever is being written, and then call [`Survey::list`].
    pub fn begin_survey(&self) -> Survey {
        let begin = |member: Arc<Member>| {
            let absences = member.health.lock().absences;
            (member, absences, HashMap::new())
        };
        let undeleted = self.undeleted.lock().clone();
        Survey {
            listings: self.members().up().into_iter().map(begin).collect(),
            undeleted,
        }
    }

    /// Removes what earlier writers stored and never named, and what this one could not delete.
    /// `live` must be complete.
    pub fn remove_strays(&self, survey: &Survey, live: &HashSet<ObjectId>) -> Result<()> {
        let epoch = self.writer()?.epoch;
        let undeleted = &survey.undeleted;
        let is_stray =
            |id: &&ObjectId| (id.epoch < epoch || undeleted.contains(id)) && !live.contains(id);
        for (member, _, shards) in &survey.listings {
            let mut strays: Vec<&ObjectId> = shards.keys().filter(is_stray).collect();
            strays.sort();
            strays
                .iter()
                .try_for_each(|id| member.store.delete(&id.name()))
                .map_err(|cause| member.error(cause))?;
        }
        Ok(())
    }

    /// Whether a surveyed store lacks its shard of this object. If so, that store counts as behind.
    pub fn is_lacking(&self, survey: &Survey, spread: &Spread) -> bool {
        let members = self.members();
        let spread = members.as_held(spread);
        let mut lacking = false;
        for (member, _, shards) in survey
            .listings
            .iter()
            .filter(|(member, ..)| spread.holders.contains(&member.entry.number))
        {
            if shards.get(&spread.id) != Some(&spread.stored_shard_bytes()) {
                member.health.lock().behind = true;
                lacking = true;
            }
        }
        lacking
    }
}

impl Survey {
    pub fn list(&mut self) -> Result<()> {
        let list = |member: &Member| {
            list_shards(member).inspect_err(|error: &Error| member.set_away(error.clone()))
        };
        for (member, _, shards) in self.listings.iter_mut() {
            list(member).map(|listed| *shards = listed)?;
        }
        Ok(())
    }

    /// Everything that was lacking has been written. Stores that have stayed up meanwhile have
    /// caught up.
    pub fn conclude(self) {
        for (member, absences, _) in self.listings {
            let mut health = member.health.lock();
            if health.absences == absences {
                health.behind = false;
                health.lag_bytes = 0;
            }
        }
    }
}
