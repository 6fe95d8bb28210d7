//! How a call runs: it is tried against the cache, and says what it lacks until nothing is left to
//! ask for.

use std::time::Duration;

use annal_env::sync::MutexGuard;
use annal_fs::{Caller, Errno, NodeId, Result, Rights, Time};
use annal_wire::{
    Change, Ending, NodeFact, Numbered, Outcome, Owner, Step, Wanted, is_made_up, window_of,
};

use crate::Remote;
use crate::blocks::BlockId;
use crate::state::State;

/// An answer that keeps being of no use means that the two ends disagree.
const MAX_ASKS: usize = 1000;
const MAX_GROUPS_SENT: usize = 1024;
const IMPATIENT_AFTER: Duration = Duration::from_secs(3);
const RACE_LASTS: Duration = Duration::from_secs(1);

pub(crate) enum Need {
    Ask(Vec<Step>),
    /// The steps bring these blocks.
    Fetch(Vec<Step>, Vec<BlockId>),
    /// The server is told, for its audit.
    Denied(NodeId, Rights),
    Wait,
    Fail(Errno),
}

impl From<Errno> for Need {
    fn from(errno: Errno) -> Self {
        Self::Fail(errno)
    }
}

pub(crate) type Attempt<T> = std::result::Result<T, Need>;

/// A name in a folder.
pub(crate) type Name<'a> = (NodeId, &'a [u8]);

/// Who makes a change, and when.
pub(crate) struct Stamp {
    pub time: Time,
    pub owner: Option<Owner>,
    pub program: Option<annal_fs::Program>,
}

impl State {
    pub fn owner(&self, caller: &Caller, with_groups: bool) -> Option<Owner> {
        let groups = || {
            if with_groups {
                caller
                    .groups()
                    .iter()
                    .copied()
                    .take(MAX_GROUPS_SENT)
                    .collect()
            } else {
                Vec::new()
            }
        };
        self.shown_owner.is_none().then(|| Owner {
            uid: caller.uid,
            gid: caller.gid,
            groups: groups(),
        })
    }

    /// Waits until the server has the changes that a question about this node depends on.
    pub fn require_arrived(&self, node: NodeId) -> Attempt<()> {
        let changed_at = self
            .cache
            .nodes
            .get(&node)
            .map_or(0, |node| node.changed_at);
        if self.queue.applied >= changed_at {
            Ok(())
        } else {
            Err(Need::Wait)
        }
    }

    pub fn node(&self, node: NodeId, wanted: Rights) -> Attempt<&NodeFact> {
        match self.cache.fact(node) {
            Some(fact) if fact.rights.has(wanted) => Ok(fact),
            Some(_) => Err(Need::Denied(node, wanted)),
            None => {
                self.require_arrived(node)?;
                Err(Need::Ask(
                    self.ask_for_turn(node)
                        .unwrap_or_else(|| vec![Step::At(node), Step::Stat]),
                ))
            }
        }
    }

    /// Exclusive leases on nodes that the user may write. They come together, so none is lost while
    /// another is awaited.
    pub fn own(&mut self, nodes: &[NodeId]) -> Attempt<()> {
        self.own_with_names(nodes, &[])
    }

    /// Likewise, and on the folders of some names and on what has those names. Their entries come
    /// too.
    pub fn own_with_names(&mut self, nodes: &[NodeId], names: &[Name]) -> Attempt<()> {
        let folders = names.iter().map(|(folder, _)| *folder);
        let entries: Vec<_> = names
            .iter()
            .map(|(folder, name)| self.cache.entry(*folder, name))
            .collect();
        let expected: Vec<NodeId> = entries
            .iter()
            .flatten()
            .flatten()
            .map(|(node, _)| *node)
            .collect();
        let all: Vec<NodeId> = folders
            .chain(nodes.iter().copied())
            .chain(expected.iter().copied())
            .collect();
        if self.read_only || all.iter().any(|node| window_of(*node) != 0) {
            return Err(Errno::ROFS.into());
        }
        // Until the entries are known, so is not whether a right is what the change would lack
        // first.
        let unknown = names
            .iter()
            .zip(&entries)
            .find(|(_, entry)| entry.is_none())
            .map(|(name, _)| name.0);
        for node in &all {
            match self.cache.fact(*node) {
                Some(fact) if unknown.is_none() && !fact.rights.has(Rights::WRITE) => {
                    return Err(Need::Denied(*node, Rights::WRITE));
                }
                Some(_) => {}
                None => self.require_arrived(*node)?,
            }
        }
        let is_owned = |node: &NodeId| {
            self.cache
                .nodes
                .get(node)
                .is_some_and(|node| node.is_exclusive && node.fact.is_some())
        };
        let Some(lacking) = all
            .iter()
            .copied()
            .rfind(|node| !is_owned(node))
            .or(unknown)
        else {
            self.wrote_at = Some(self.env.uptime());
            return if self.queue.is_full() {
                Err(Need::Wait)
            } else {
                Ok(())
            };
        };
        self.habit.note_wanted(lacking, self.queue.last);
        // One that was made here must be there before it is named.
        for node in all
            .iter()
            .filter(|node| self.cache.nodes.get(node).is_some_and(|node| node.is_new))
        {
            self.require_arrived(*node)?;
        }
        let mut steps = self.claim_ahead(lacking);
        let listings: Vec<Step> = names
            .iter()
            .flat_map(|(folder, _)| self.ask_for_listing(*folder))
            .collect();
        let names = names
            .iter()
            .map(|(folder, name)| (*folder, name.to_vec().into()))
            .collect();
        steps.push(Step::Own(Wanted {
            nodes: nodes.to_vec(),
            names,
            expected,
        }));
        steps.extend(listings);
        Err(Need::Ask(steps))
    }

    pub fn stamp(&self, caller: &Caller) -> Stamp {
        Stamp {
            time: Time::from_nanos(self.env.wall()),
            owner: self.owner(caller, false),
            program: caller.program.clone(),
        }
    }

    /// Queues a change that has been made in the cache.
    pub fn submit(
        &mut self,
        Stamp {
            time,
            owner,
            program,
        }: &Stamp,
        change: Change,
        also: &[NodeId],
    ) {
        let nodes = change.nodes();
        let number = self.queue.push(
            Numbered {
                number: 0,
                time: *time,
                owner: owner.clone(),
                program: program.clone(),
                aside: None,
                change,
            },
            true,
        );
        for node in nodes.chain(also.iter().copied()) {
            self.cache.add(node).changed_at = number;
            self.use_turn(node);
        }
    }

    /// Queues a change whose result only the server can tell. Give its number to
    /// [`Remote::outcome`].
    pub fn defer(&mut self, caller: &Caller, change: Change, also: &[NodeId]) -> u64 {
        let nodes = change.nodes();
        let time = Time::from_nanos(self.env.wall());
        let owner = self.owner(caller, true);
        let number = self.queue.push(
            Numbered {
                number: 0,
                time,
                owner,
                program: caller.program.clone(),
                aside: None,
                change,
            },
            false,
        );
        for node in nodes.chain(also.iter().copied()) {
            self.save_listing(node);
            self.cache.doubt(node, number);
            self.use_turn(node);
        }
        self.queue.awaited.insert(number, None);
        self.link.round_trips += 1;
        number
    }
}

/// One call's hold on the state.
struct Call<'a> {
    remote: &'a Remote,
    state: MutexGuard<'a, State>,
    cut_off_since: Option<Duration>,
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        if self.state.cache.bytes > self.state.cache_budget_bytes {
            self.state.give_up();
        }
        self.let_others_on();
    }
}

impl<'a> Call<'a> {
    fn new(remote: &'a Remote) -> Self {
        Self {
            remote,
            state: remote.state.lock(),
            cut_off_since: None,
        }
    }

    fn let_others_on(&mut self) {
        self.state.answer_recalls();
        if self.state.has_frame() || !self.state.link.recalls.is_empty() {
            self.remote.sendable.notify_all();
        }
    }

    fn require_welcome(&self) -> Result<()> {
        if self
            .state
            .link
            .refusal
            .as_ref()
            .is_some_and(|refusal| refusal.is_denial)
        {
            Err(Errno::ACCESS)
        } else {
            Ok(())
        }
    }

    /// Returns when something has changed. Fails once the server has been out of reach for too
    /// long.
    fn wait(&mut self) -> Result<()> {
        // A server that keeps failing the first change answers nothing that comes after it.
        let is_stuck = self.state.losses.failing_since.is_some()
            && self.state.queue.applied < self.state.queue.last;
        let env = &self.remote.env;
        let is_in_touch = self.state.link.is_up && self.state.is_leased() && !is_stuck;
        self.require_welcome()?;
        self.cut_off_since = self
            .cut_off_since
            .or(Some(env.uptime()))
            .filter(|_| !is_in_touch);
        if self
            .cut_off_since
            .is_some_and(|since| env.uptime() > since + self.remote.timeout)
        {
            return Err(Errno::IO);
        }
        let cut_off_until = self.cut_off_since.map(|since| since + IMPATIENT_AFTER);
        let has_given_up = self
            .state
            .gives_up_at
            .into_iter()
            .chain(cut_off_until)
            .any(|time| env.uptime() >= time);
        if self.remote.is_impatient && has_given_up {
            return Err(Errno::IO);
        }
        self.state.queue.is_urgent = true;
        self.let_others_on();
        env.wait(&self.remote.changed, &mut self.state);
        Ok(())
    }

    /// `None` if the group could not be sent, or its connection ended. Either way, things may have
    /// changed.
    fn exchange(
        &mut self,
        owner: Option<Owner>,
        steps: Vec<Step>,
        blocks: Vec<BlockId>,
    ) -> Result<Option<Vec<Outcome>>> {
        if !self.state.may_ask() {
            return self.wait().map(|()| None);
        }
        let link = &mut self.state.link;
        // The server says nothing of a node that it has recalled, so keeping one would only delay
        // this answer.
        for step in &steps {
            match step {
                Step::At(node) => link.recalls.let_go(*node),
                Step::Own(Wanted {
                    nodes,
                    names,
                    expected,
                }) => {
                    for node in nodes
                        .iter()
                        .chain(expected)
                        .chain(names.iter().map(|(folder, _)| folder))
                    {
                        link.recalls.let_go(*node);
                    }
                }
                _ => {}
            }
        }
        let tag = link.send_group(owner, steps, blocks, false);
        link.awaited.insert(tag, None);
        link.round_trips += 1;
        while self
            .state
            .link
            .awaited
            .get(&tag)
            .is_some_and(Option::is_none)
        {
            if let Err(errno) = self.wait() {
                self.state.link.awaited.remove(&tag);
                return Err(errno);
            }
        }
        match self.state.link.awaited.remove(&tag).flatten() {
            Some(Ending {
                failure: Some(failure),
                ..
            }) => Err(failure.into()),
            ending => Ok(ending.map(|ending| ending.outcomes)),
        }
    }
}

impl Remote {
    /// `attempt` must change nothing that shows unless it succeeds.
    pub(crate) fn run<T>(&self, mut attempt: impl FnMut(&mut State) -> Attempt<T>) -> Result<T> {
        let mut call = Call::new(self);
        let mut asks = 0;
        while asks < MAX_ASKS {
            call.require_welcome()?;
            let answer = match if call.state.is_leased() {
                attempt(&mut call.state)
            } else {
                Err(Need::Wait)
            } {
                Ok(result) => return Ok(result),
                Err(Need::Fail(errno)) => return Err(errno),
                Err(Need::Wait) => call.wait().map(|()| None)?,
                Err(Need::Ask(steps)) => call.exchange(None, steps, Vec::new())?,
                Err(Need::Fetch(steps, blocks)) => call.exchange(None, steps, blocks)?,
                Err(Need::Denied(node, wanted)) => {
                    call.state
                        .hint(vec![Step::At(node), Step::Require(wanted)], Vec::new());
                    return Err(Errno::ACCESS);
                }
            };
            let Some(outcomes) = answer else { continue };
            asks += 1;
            for outcome in outcomes {
                if let Outcome::Numbers(numbers) = outcome
                    && numbers.start >= call.state.numbers.end
                {
                    call.state.numbers = numbers;
                }
            }
        }
        Err(Errno::IO)
    }

    /// Asks about a node, past the cache, once the server has this client's changes to it. `take`
    /// gets the last outcome before anything else can happen.
    pub(crate) fn ask<T>(
        &self,
        caller: Option<&Caller>,
        node: NodeId,
        steps: &[Step],
        take: impl FnOnce(&mut State, Option<Outcome>) -> Option<T>,
    ) -> Result<T> {
        let mut call = Call::new(self);
        let is_about_all = is_made_up(node) || matches!(steps.first(), Some(Step::Drain));
        let needed = if is_about_all {
            call.state.queue.last
        } else {
            call.state
                .cache
                .nodes
                .get(&node)
                .map_or(0, |node| node.changed_at)
        };
        let owner = caller.and_then(|caller| call.state.owner(caller, true));
        loop {
            call.require_welcome()?;
            if call.state.queue.applied < needed {
                call.wait()?;
            } else if let Some(mut outcomes) = call.exchange(
                owner.clone(),
                [&[Step::At(node)], steps].concat(),
                Vec::new(),
            )? {
                return take(&mut call.state, outcomes.pop()).ok_or(Errno::IO);
            }
        }
    }

    /// Needs no lease.
    pub(crate) fn wait_until<T>(
        &self,
        mut result: impl FnMut(&mut State) -> Option<Result<T>>,
    ) -> Result<T> {
        let mut call = Call::new(self);
        loop {
            match result(&mut call.state) {
                Some(result) => return result,
                None => call.wait()?,
            }
        }
    }

    /// For what never waits.
    pub(crate) fn with_state<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        work(&mut Call::new(self).state)
    }

    /// For a call on a node that was looked up. If that is gone, its name is about to be looked up
    /// again.
    pub(crate) fn chasing<T>(&self, result: Result<T>) -> Result<T> {
        if result.as_ref().is_err_and(|errno| *errno == Errno::NOENT) {
            self.state.lock().is_racing_until = self.env.uptime() + RACE_LASTS;
        }
        result
    }

    /// The result of changes that were deferred.
    pub(crate) fn outcome(&self, numbers: impl IntoIterator<Item = u64>) -> Result<()> {
        let wait = |number: u64| {
            let result = self.wait_until(|state| *state.queue.awaited.get(&number)?);
            self.state.lock().queue.awaited.remove(&number);
            result
        };
        let Some(result) = numbers.into_iter().map(wait).reduce(Result::and) else {
            return Ok(());
        };
        // A right that has been taken away is gone everywhere when the call returns.
        if result.is_ok() && self.state.lock().link.has_caused_recalls {
            return self.ask(None, NodeId::ROOT, &[Step::AwaitRecalls], |_, _| Some(()));
        }
        result
    }
}
