//! Sending the journal's records. Each store has a lane of its own, so a flush waits for the
//! quickest stores that are enough.

use std::collections::VecDeque;
use std::sync::Arc;

use annal_env::sync::{Condvar, Mutex};

use crate::fence::Fence;
use crate::members::{Lane, Member, Members, Outgoing, PATIENCE};
use crate::record::{Hash, Head, OBJECT_BYTES, object_name};
use crate::recover::Term;
use crate::{Error, Result};

/// How far a slow store may trail before it is left to catch up later.
const LANE_BYTES: usize = 32 << 20;

pub(crate) struct Journal {
    /// The newest record, which may still be in `unsent`.
    pub head: Head,
    pub hash: Hash,
    pub terms: Vec<Term>,
    /// Sealed but not yet acknowledged. A failed flush leaves its record here, and the same bytes
    /// are sent again.
    pub unsent: VecDeque<Outgoing>,
    pub start_object: bool,
    pub last_cut: u64,
    /// The cut of a checkpoint whose earlier records are still in the stores.
    pub untrimmed: Option<u64>,
    progress: Arc<(Mutex<()>, Condvar)>,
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

/// Sends one record and waits for a quorum, or for more stores than may be lost if that is more and
/// they are up. Returns false if it is still waiting for the quorum.
pub(crate) fn send(
    members: &Members,
    fence: &Arc<Fence>,
    journal: &Journal,
    outgoing: &Outgoing,
) -> Result<bool> {
    let number = outgoing.record.head.number;
    for member in members.all.iter().cloned() {
        let is_up = member.is_up();
        let mut lane = member.lane.lock();
        if lane.queued >= number {
            continue;
        } else if !is_up {
            drop(lane);
            member.miss(outgoing.record.bytes.len());
            continue;
        }
        if lane
            .waiting
            .iter()
            .map(|waiting| waiting.record.bytes.len())
            .sum::<usize>()
            > LANE_BYTES
        {
            drop(lane);
            member.set_too_slow();
            continue;
        }
        lane.waiting.push(outgoing.clone());
        lane.queued = number;
        if !std::mem::replace(&mut lane.busy, true) {
            drop(lane);
            let fence = fence.clone();
            let progress = journal.progress.clone();
            let work = move || drain(&member, &fence, &progress);
            if members.all.len() == 1 {
                work()
            } else {
                members.env.spawn(work)
            }
        }
    }
    let survivors = members.all.len() - members.need + 1;
    let (written, possible) = await_record(members, journal, number, |up| survivors.min(up));
    if fence.is_over() {
        return Err(Error::Replaced);
    }
    if possible < members.quorum() {
        return Err(members.shortage(members.quorum(), written));
    }
    Ok(written >= members.quorum())
}

/// Waits a while for a quorum, and then for `wanted(stores that are up)`. Returns how many hold the
/// record, and how many may yet.
fn await_record(
    members: &Members,
    journal: &Journal,
    number: u64,
    wanted: impl Fn(usize) -> usize,
) -> (usize, usize) {
    let count = |test: &dyn Fn(&Lane) -> bool| {
        members
            .all
            .iter()
            .filter(|member| test(&member.lane.lock()))
            .count()
    };
    let written = || count(&|lane| lane.written >= number);
    let possible = || count(&|lane| lane.queued >= number);
    let (lock, progress) = &*journal.progress;
    let mut guard = lock.lock();
    progress.wait_while_for(
        &mut guard,
        |()| written() < members.quorum() && possible() >= members.quorum(),
        PATIENCE,
    );
    if written() >= members.quorum()
        && progress
            .wait_while_for(&mut guard, |()| written() < wanted(possible()), PATIENCE)
            .timed_out()
    {
        let late = members
            .up()
            .into_iter()
            .filter(|member| member.lane.lock().written < number);
        for member in late {
            member.set_too_slow();
        }
    }
    (written(), possible())
}

fn drain(member: &Member, fence: &Fence, progress: &(Mutex<()>, Condvar)) {
    let mut more = true;
    while more {
        let mut lane = member.lane.lock();
        let count = 1 + lane.waiting[1..]
            .iter()
            .take_while(|next| !next.starts_object)
            .count();
        let batch: Vec<Outgoing> = lane.waiting.drain(..count).collect();
        let follows = !batch[0].starts_object && batch[0].record.head.number == lane.written + 1;
        let object = lane
            .object
            .take()
            .filter(|(_, size)| follows && *size < OBJECT_BYTES && member.store.is_local());
        drop(lane);

        let result = write(member, fence, object, &batch).map_err(|error| member.set_away(error));

        let mut lane = member.lane.lock();
        match result {
            Ok(object) => {
                lane.object = Some(object);
                lane.written = batch[count - 1].record.head.number;
            }
            // The object is abandoned, because the state of its end is unknown.
            Err(()) => {
                lane.waiting = Vec::new();
                lane.queued = lane.written;
            }
        }
        lane.busy = !lane.waiting.is_empty();
        more = lane.busy;
        drop(lane);
        let _waiter_is_parked = progress.0.lock();
        progress.1.notify_all();
    }
}

fn write(
    member: &Member,
    fence: &Fence,
    object: Option<(String, u64)>,
    batch: &[Outgoing],
) -> Result<(String, u64)> {
    let parts: Vec<&[u8]> = batch
        .iter()
        .map(|outgoing| &outgoing.record.bytes[..])
        .collect();
    let (name, size) =
        object.unwrap_or_else(|| (object_name(fence.epoch, batch[0].record.head.number), 0));
    let result = if size == 0 {
        member.store.put(&name, &parts)
    } else {
        member.store.append(&name, size, &parts)
    };
    // The fence is read even after a failure, which a later writer's tidying may have caused.
    let confirmed = fence.confirm(member);
    result.map_err(|cause| member.error(cause)).and(confirmed)?;
    Ok((
        name,
        size + parts.iter().map(|part| part.len() as u64).sum::<u64>(),
    ))
}
