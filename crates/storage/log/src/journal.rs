//! Writing the journal. Each store has a lane of its own, so a flush waits for the quickest stores that are enough.

use std::collections::VecDeque;
use std::sync::Arc;

use annal_env::sync::atomic::Ordering;
use annal_env::sync::{Condvar, Mutex};

use crate::codec::encode;
use crate::fence::Fence;
use crate::marker::Marker;
use crate::members::{Member, Members, PATIENCE};
use crate::record::{Hash, Head, Record, object_name, parse_object_name};
use crate::recover::{Chain, Checkpoint, Term, note_term};
use crate::{Error, Log, Result};

/// An object that has grown past this is not appended to, so that it can be read in one piece.
pub(crate) const OBJECT_BYTES: u64 = 16 << 20;
/// How far a slow store may trail before it is left to catch up later.
const LANE_BYTES: usize = 32 << 20;

pub(crate) struct Journal {
    /// The newest record, which may still be in `unsent`.
    head: Head,
    hash: Hash,
    terms: Vec<Term>,
    /// Sealed but not yet acknowledged. A failed flush leaves its record here, and the same bytes are sent again.
    unsent: VecDeque<Outgoing>,
    start_object: bool,
    pub last_cut: u64,
    /// The cut of a checkpoint whose earlier records are still in the stores.
    untrimmed: Option<u64>,
    progress: Arc<(Mutex<()>, Condvar)>,
}

#[derive(Clone)]
struct Outgoing {
    record: Arc<Record>,
    starts_object: bool,
}

/// One store's part of the journal.
#[derive(Default)]
pub(crate) struct Lane {
    waiting: Vec<Outgoing>,
    busy: bool,
    /// The object being appended to, and its length.
    object: Option<(String, u64)>,
    queued: u64,
    written: u64,
}

impl Lane {
    pub fn is_busy(&self) -> bool {
        self.busy
    }
}

impl Journal {
    pub fn after(head: Head, hash: Hash, terms: Vec<Term>) -> Self {
        Self {
            head,
            hash,
            terms,
            unsent: VecDeque::new(),
            start_object: true,
            untrimmed: None,
            last_cut: 0,
            progress: Arc::default(),
        }
    }

    pub fn newest(&self) -> (Head, Hash) {
        (self.head, self.hash)
    }

    pub fn terms(&self) -> &[Term] {
        &self.terms
    }

    pub fn start_new_object(&mut self) {
        self.start_object = true;
    }

    /// Gives the slower stores time to write the newest record too.
    pub fn await_every_store(&self, members: &Members) {
        await_record(members, self, self.head.number, |up| up);
    }
}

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

    /// Adds two records that make `manifest` the checkpoint. With a `cut`, it stands for all changes before that.
    /// Without, it stands for the same changes as the last one. Like any record, it cannot be taken back.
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
        let body = encode(&Checkpoint { terms: journal.terms.clone(), manifest });
        self.push(journal, &body, Some(base))
    }

    /// Syncs, and deletes the records that a checkpoint has made needless, for this writer and every later one.
    pub fn sync_and_trim(&self) -> Result<()> {
        let mut journal = self.journal.lock();
        self.writer()?;
        self.send_all(&mut journal)?;
        let Some(cut) = journal.untrimmed.take() else { return Ok(()) };
        drop(journal);
        let (members, keep_from) = (self.members(), (self.epoch(), cut));
        // A store that is still appending to an older object is left for the next time.
        let past_the_cut = members.up().into_iter().filter(|member| member.lane.lock().written >= cut).collect();
        members.on_each(past_the_cut, 1, move |member| {
            let needless = |name: &str| parse_object_name(name).is_some_and(|position| position < keep_from);
            let listed = member.store.list("journal").map_err(|cause| member.error(cause))?;
            let mut names = listed.iter().map(|object| &object.name).filter(|name| needless(name));
            names.try_for_each(|name| member.store.delete(name)).map_err(|cause| member.error(cause))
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
        marker.zip(self.access.as_ref()).inspect(|(marker, access)| marker.save(&*access.state));
    }

    /// Ends this writer's epoch. If `manifest` is given it must stand for every change so far. It is recorded once
    /// more, in an object of its own, so that either of the last two objects is enough to open the volume.
    pub fn close(&self, manifest: Option<Vec<u8>>) -> Result<()> {
        let Ok(fence) = self.writer().cloned() else { return Ok(()) };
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
        members.on_each(members.up(), members.quorum(), move |member| fence.lower(member));
        members.all.iter().for_each(|member| member.unlock());
        Ok(())
    }

    /// Stops writing as a crash would, and touches no store. A call that is under way may still land, until the next
    /// writer's fence.
    pub fn abandon(&self) {
        self.closed.store(true, Ordering::Relaxed);
        self.fence.as_ref().inspect(|fence| fence.release_machine());
        self.members().all.iter().for_each(|member| member.unlock());
    }

    /// Takes over the chain that an earlier writer left. Its records may be on too few stores, or not synced, so they
    /// are copied before this epoch's first record makes them final.
    pub(crate) fn adopt(&self, chain: &Chain, manifest: &[u8]) -> Result<()> {
        let (fence, members) = (self.writer()?, self.members());
        for (member, holding) in &chain.holdings {
            if let Err(error) = chain.copy_to(member, fence.epoch, Some(holding), None) {
                member.set_away(error);
            }
        }
        // No store may rejoin here: one that did would count towards the quorum without holding the chain.
        let mut journal = self.journal.lock();
        match &chain.stand_in {
            Some(_) => self.push_checkpoint(&mut journal, manifest.to_vec(), chain.records[0].head.number)?,
            None => self.push(&mut journal, &[], None)?,
        }
        while !send(&members, fence, &journal, &journal.unsent[0])? {}
        self.acknowledged.store(journal.head.number, Ordering::Relaxed);
        journal.unsent.clear();
        Ok(())
    }

    pub(crate) fn push(&self, journal: &mut Journal, body: &[u8], checkpoint_base: Option<u64>) -> Result<()> {
        let (fence, last) = (self.writer()?, journal.head);
        let (number, label) = (last.number + 1, self.label.read().private.number);
        let changes = (checkpoint_base.is_none() && !body.is_empty()) || label != last.label;
        let head = Head {
            epoch: fence.epoch,
            writer: fence.writer,
            number,
            checkpoint: if checkpoint_base.is_some() { number } else { last.checkpoint },
            base: checkpoint_base.unwrap_or(last.base),
            label,
            changed: if changes { number } else { last.changed },
            previous: journal.hash,
        };
        let record = Arc::new(Record::seal(&self.keys, head, body));
        (journal.head, journal.hash) = (head, record.hash);
        note_term(&mut journal.terms, &head);
        let starts_object = std::mem::take(&mut journal.start_object);
        journal.unsent.push_back(Outgoing { record, starts_object });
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
            self.acknowledged.store(next.record.head.number, Ordering::Relaxed);
            if next.record.head.changed == next.record.head.number {
                *self.unmarked.lock() = Marker::at(&journal.terms, next.record.head.number);
            }
            journal.unsent.pop_front();
        }
        Ok(())
    }
}

/// Sends one record and waits for a quorum, or for more stores than may be lost if that is more and they are up.
/// Returns false if it is still waiting for the quorum.
fn send(members: &Members, fence: &Arc<Fence>, journal: &Journal, outgoing: &Outgoing) -> Result<bool> {
    let number = outgoing.record.head.number;
    for member in members.all.iter().cloned() {
        let (is_up, mut lane) = (member.is_up(), member.lane.lock());
        if lane.queued >= number {
            continue;
        } else if !is_up {
            drop(lane);
            member.miss(outgoing.record.bytes.len());
            continue;
        }
        if lane.waiting.iter().map(|waiting| waiting.record.bytes.len()).sum::<usize>() > LANE_BYTES {
            drop(lane);
            member.set_too_slow();
            continue;
        }
        lane.waiting.push(outgoing.clone());
        lane.queued = number;
        if !std::mem::replace(&mut lane.busy, true) {
            drop(lane);
            let (fence, progress) = (fence.clone(), journal.progress.clone());
            let work = move || drain(&member, &fence, &progress);
            if members.all.len() == 1 { work() } else { members.env.spawn(work) }
        }
    }
    let survivors = members.all.len() - members.need + 1;
    let (written, possible) = await_record(members, journal, number, |up| survivors.min(up));
    match () {
        () if fence.is_over() => Err(Error::Replaced),
        () if possible < members.quorum() => Err(members.shortage(members.quorum(), written)),
        () => Ok(written >= members.quorum()),
    }
}

/// Waits a while for a quorum, and then for `wanted(stores that are up)`. Returns how many hold the record, and how many may yet.
fn await_record(members: &Members, journal: &Journal, number: u64, wanted: impl Fn(usize) -> usize) -> (usize, usize) {
    let count = |test: &dyn Fn(&Lane) -> bool| members.all.iter().filter(|member| test(&member.lane.lock())).count();
    let written = || count(&|lane| lane.written >= number);
    let possible = || count(&|lane| lane.queued >= number);
    let (lock, progress) = &*journal.progress;
    let mut guard = lock.lock();
    progress.wait_while_for(&mut guard, |()| written() < members.quorum() && possible() >= members.quorum(), PATIENCE);
    if written() >= members.quorum()
        && progress.wait_while_for(&mut guard, |()| written() < wanted(possible()), PATIENCE).timed_out()
    {
        let late = members.up().into_iter().filter(|member| member.lane.lock().written < number);
        late.for_each(|member| member.set_too_slow());
    }
    (written(), possible())
}

fn drain(member: &Member, fence: &Fence, progress: &(Mutex<()>, Condvar)) {
    let mut more = true;
    while more {
        let mut lane = member.lane.lock();
        let count = 1 + lane.waiting[1..].iter().take_while(|next| !next.starts_object).count();
        let batch: Vec<Outgoing> = lane.waiting.drain(..count).collect();
        let follows = !batch[0].starts_object && batch[0].record.head.number == lane.written + 1;
        let object = lane.object.take().filter(|(_, size)| follows && *size < OBJECT_BYTES && member.store.is_local());
        drop(lane);

        let result = write(member, fence, object, &batch).map_err(|error| member.set_away(error));

        let mut lane = member.lane.lock();
        match result {
            Ok(object) => (lane.object, lane.written) = (Some(object), batch[count - 1].record.head.number),
            // The object is abandoned, because the state of its end is unknown.
            Err(()) => (lane.waiting, lane.queued) = (Vec::new(), lane.written),
        }
        lane.busy = !lane.waiting.is_empty();
        more = lane.busy;
        drop(lane);
        let _waiter_is_parked = progress.0.lock();
        progress.1.notify_all();
    }
}

fn write(member: &Member, fence: &Fence, object: Option<(String, u64)>, batch: &[Outgoing]) -> Result<(String, u64)> {
    let parts: Vec<&[u8]> = batch.iter().map(|outgoing| &outgoing.record.bytes[..]).collect();
    let (name, size) = object.unwrap_or_else(|| (object_name(fence.epoch, batch[0].record.head.number), 0));
    let result = if size == 0 { member.store.put(&name, &parts) } else { member.store.append(&name, size, &parts) };
    // The fence is read even after a failure, which a later writer's tidying may have caused.
    let confirmed = fence.confirm(member);
    result.map_err(|cause| member.error(cause)).and(confirmed)?;
    Ok((name, size + parts.iter().map(|part| part.len() as u64).sum::<u64>()))
}
