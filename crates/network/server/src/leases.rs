//! Who may cache what, and who may change it without asking.
//!
//! A lease is good only within the connection that it was granted on. So to take one from a client
//! that does not answer, it is enough to close that connection once the client's own term has
//! surely ended.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use annal_fs::NodeId;
use annal_volume::BranchId;
use annal_wire::{LEASE_TERM, ToClient};
use foldhash::{HashMap, HashSet};

use crate::outbox::Outbox;
use crate::recent::RecentNames;
use crate::visitor::translate;

/// A client that is heard from may take this long to answer a recall, since its changes come first.
const ANSWER_WITHIN: Duration = Duration::from_secs(3 * LEASE_TERM.as_secs());
/// After a restart or a recall, nobody waits longer than this for a client that is still sending.
const RECOVER_WITHIN: Duration = Duration::from_secs(12 * LEASE_TERM.as_secs());

pub(crate) type SessionId = u128;
/// The branch whose present a session sees, or `None` for a moment, which nobody changes.
pub(crate) type Space = Option<BranchId>;

pub(crate) struct Leases {
    pub lessees: BTreeMap<SessionId, Lessee>,
    /// Those who wait, by age. Nobody is granted what an older one wants, so nobody starves.
    wants: BTreeMap<u64, Want>,
    /// While a command runs, nothing is leased exclusively on its branch, or with `None` on any.
    pub pauses: Vec<Option<BranchId>>,
    /// It starts at random, so that an answer to an earlier server means nothing.
    last_recall: u64,
    began: Option<Duration>,
    /// Counts whatever may have ended somebody's wait.
    pub releases: u64,
    pub recent_names: RecentNames,
}

#[derive(Default)]
pub(crate) struct Lessee {
    pub space: Space,
    /// What it takes for the root, once it has connected.
    pub root: Option<NodeId>,
    /// The count of recent names when it last gave up all its leases. Its rights, or the files, may
    /// have changed then in ways that those names do not tell.
    pub catches_up_from: u64,
    /// The recalls that its changes have caused by taking rights from others.
    pub caused_recalls: Vec<(SessionId, u64)>,
    pub outbox: Option<Arc<Outbox>>,
    pub heard: Duration,
    /// It had leases from the last server, and may still be sending what it did under them.
    pub is_recovering: bool,
    /// Its files and locks have been freed.
    pub is_set_aside: bool,
    /// While its changes are being made, it is the server that keeps it waiting.
    pub is_applying: bool,
    /// The number of its last change that has been dealt with.
    pub applied: u64,
    /// Each with whether it is exclusive.
    nodes: HashMap<NodeId, bool>,
    may_have_exclusive: bool,
    /// Nodes that it has made, and that nobody else has seen.
    made: HashSet<NodeId>,
    recalls: BTreeMap<u64, Recall>,
    /// Answers that have leases in them and are not yet in the outbox. A recall must not overtake
    /// them.
    open_answers: u32,
    was_held_up: bool,
}

struct Recall {
    /// Sorted.
    nodes: Option<Vec<NodeId>>,
    stays_shared: bool,
    since: Duration,
    excused: Duration,
    names_changed: u64,
    is_sent: bool,
}

#[derive(Clone)]
pub(crate) struct Want {
    pub session: SessionId,
    pub nodes: Vec<NodeId>,
    pub is_exclusive: bool,
}

impl Lessee {
    pub fn is_silent(&self, now: Duration) -> bool {
        !self.is_applying && now > self.heard + LEASE_TERM
    }

    pub fn holds(&self, node: NodeId) -> Option<bool> {
        self.nodes.get(&node).copied()
    }

    pub fn count(&self) -> usize {
        self.nodes.len()
    }

    pub fn may_be_writing(&self) -> bool {
        self.may_have_exclusive || self.is_recovering
    }

    pub fn add(&mut self, node: NodeId, is_exclusive: bool) {
        *self.nodes.entry(node).or_default() |= is_exclusive;
        self.may_have_exclusive |= is_exclusive;
    }

    pub fn add_made(&mut self, node: NodeId) {
        self.add(node, true);
        self.made.insert(node);
    }

    pub fn has_made(&self, node: NodeId) -> bool {
        self.made.contains(&node)
    }

    fn is_recalled(&self, node: NodeId) -> bool {
        self.recalls.values().any(|recall| {
            recall
                .nodes
                .as_ref()
                .is_none_or(|nodes| nodes.binary_search(&node).is_ok())
        })
    }

    pub fn is_all_recalled(&self) -> bool {
        self.recalls.values().any(|recall| recall.nodes.is_none())
    }

    pub fn awaits(&self, recall: u64) -> bool {
        self.recalls.contains_key(&recall)
    }

    fn send_recalls(&mut self) {
        let Some(outbox) = self.outbox.as_ref().filter(|_| self.open_answers == 0) else {
            return;
        };
        for (id, recall) in self
            .recalls
            .iter_mut()
            .filter(|(_, recall)| !recall.is_sent)
        {
            let root = self.root.unwrap_or(NodeId::ROOT);
            let nodes = recall
                .nodes
                .as_ref()
                .map(|nodes| nodes.iter().map(|node| translate(root, *node)).collect());
            let Recall {
                stays_shared,
                names_changed,
                ..
            } = *recall;
            outbox.push(&ToClient::Recall {
                id: *id,
                nodes,
                stays_shared,
                names_changed,
            });
            recall.is_sent = true;
        }
    }

    /// Returns false if a recall is waiting to be sent.
    pub fn open_answer(&mut self) -> bool {
        let is_held_up =
            self.open_answers > 0 && self.recalls.values().any(|recall| !recall.is_sent);
        self.was_held_up |= is_held_up;
        let may = !is_held_up && !self.is_all_recalled();
        self.open_answers += u32::from(may);
        may
    }

    fn release(&mut self, nodes: Option<&[NodeId]>, stays_shared: bool) {
        match nodes {
            Some(nodes) if stays_shared => {
                for node in nodes.iter() {
                    self.nodes.entry(*node).insert_entry(false);
                }
            }
            Some(nodes) => {
                for node in nodes.iter() {
                    self.nodes.remove(node);
                }
            }
            None if stays_shared => {
                for is_exclusive in self.nodes.values_mut() {
                    *is_exclusive = false;
                }
            }
            None => self.nodes = HashMap::default(),
        }
        self.may_have_exclusive &= nodes.is_some();
        match nodes {
            Some(nodes) => {
                for node in nodes.iter() {
                    self.made.remove(node);
                }
            }
            None => self.made = HashSet::default(),
        }
    }
}

impl Leases {
    pub fn new(random: u64) -> Self {
        Self {
            lessees: BTreeMap::new(),
            wants: BTreeMap::new(),
            pauses: Vec::new(),
            last_recall: random >> 1,
            began: None,
            releases: 0,
            recent_names: RecentNames::default(),
        }
    }

    pub fn is_in_grace(&self) -> bool {
        self.lessees.values().any(|lessee| lessee.is_recovering)
    }

    pub fn recall(
        &mut self,
        session: SessionId,
        nodes: Option<Vec<NodeId>>,
        stays_shared: bool,
        since: Duration,
    ) -> u64 {
        self.last_recall += 1;
        if let Some(lessee) = self.lessees.get_mut(&session) {
            let names_changed = self.recent_names.count();
            let recall = Recall {
                nodes,
                stays_shared,
                since,
                excused: Duration::ZERO,
                names_changed,
                is_sent: false,
            };
            lessee.recalls.insert(self.last_recall, recall);
            lessee.send_recalls();
        }
        self.last_recall
    }

    /// Recalls everything from those that `is_meant` picks. Returns what to wait for.
    pub fn recall_all(
        &mut self,
        is_meant: impl Fn(SessionId, &Lessee) -> bool,
        stays_shared: bool,
        now: Duration,
    ) -> Vec<(SessionId, u64)> {
        let is_due = |(id, lessee): &(&SessionId, &Lessee)| {
            is_meant(**id, lessee) && (!stays_shared || lessee.may_have_exclusive)
        };
        let sessions: Vec<SessionId> = self
            .lessees
            .iter()
            .filter(is_due)
            .map(|(id, _)| *id)
            .collect();
        sessions
            .into_iter()
            .map(|session| (session, self.recall(session, None, stays_shared, now)))
            .collect()
    }

    pub fn are_answered(&self, recalls: &[(SessionId, u64)]) -> bool {
        recalls.iter().all(|(session, id)| {
            self.lessees
                .get(session)
                .is_none_or(|lessee| !lessee.awaits(*id))
        })
    }

    /// Whether any of the recalls that a session has caused is still unanswered.
    pub fn has_caused_recalls(&mut self, session: SessionId) -> bool {
        let Some(lessee) = self.lessees.get_mut(&session) else {
            return false;
        };
        let mut recalls = std::mem::take(&mut lessee.caused_recalls);
        recalls.retain(|recall| !self.are_answered(&[*recall]));
        let has_any = !recalls.is_empty();
        self.lessees
            .entry(session)
            .and_modify(|lessee| lessee.caused_recalls = recalls);
        has_any
    }

    /// Whether a lease can be had without anyone giving one up or being passed over.
    pub fn is_free(&self, session: SessionId, node: NodeId, is_exclusive: bool, age: u64) -> bool {
        let Some(own) = self
            .lessees
            .get(&session)
            .filter(|own| !own.is_recalled(node))
        else {
            return false;
        };
        if own.holds(node).is_some_and(|held| held || !is_exclusive) {
            return true;
        }
        let is_rival = |id: &SessionId, other: &Lessee| {
            *id != session && own.space.is_some() && other.space == own.space
        };
        let is_held = |(id, other): (&SessionId, &Lessee)| {
            other.is_recovering
                || (is_rival(id, other)
                    && other.holds(node).is_some_and(|held| held || is_exclusive))
        };
        let is_wanted = |(_, want): (&u64, &Want)| {
            (is_exclusive || want.is_exclusive)
                && want.nodes.binary_search(&node).is_ok()
                && self
                    .lessees
                    .get(&want.session)
                    .is_some_and(|other| is_rival(&want.session, other))
        };
        let is_paused = is_exclusive
            && self
                .pauses
                .iter()
                .any(|branch| branch.is_none() || *branch == own.space);
        !is_paused && !self.lessees.iter().any(is_held) && !self.wants.range(..age).any(is_wanted)
    }

    /// Takes a place in the queue, and asks for the leases that are in the way.
    pub fn want(&mut self, age: u64, mut want: Want, now: Duration) {
        // A group keeps its place for all that it has waited for. Otherwise a busy client could
        // take back the first node each time that the group waits for the second.
        if let Some(earlier) = self
            .wants
            .get(&age)
            .filter(|earlier| earlier.is_exclusive == want.is_exclusive)
        {
            want.nodes.extend(&earlier.nodes);
        }
        want.nodes.sort();
        want.nodes.dedup();
        let Some(space) = self.lessees.get(&want.session).and_then(|own| own.space) else {
            return;
        };
        let in_the_way = |(id, other): (&SessionId, &Lessee)| {
            let is_due = |node: &NodeId| {
                other
                    .holds(*node)
                    .is_some_and(|held| held || want.is_exclusive)
                    && !other.is_recalled(*node)
            };
            let is_rival = *id != want.session && other.space == Some(space);
            Some((
                *id,
                is_rival.then(|| {
                    want.nodes
                        .iter()
                        .copied()
                        .filter(is_due)
                        .collect::<Vec<_>>()
                })?,
            ))
        };
        let recalls: Vec<_> = self
            .lessees
            .iter()
            .filter_map(in_the_way)
            .filter(|(_, nodes)| !nodes.is_empty())
            .collect();
        for (session, nodes) in recalls {
            self.recall(session, Some(nodes), !want.is_exclusive, now);
        }
        self.wants.insert(age, want);
    }

    /// Whether someone with a place in the queue must go on waiting. If so, it asks for the leases
    /// that are now in the way.
    pub fn must_wait(&mut self, age: u64, now: Duration) -> bool {
        let is_busy = |want: &&Want| {
            want.nodes
                .iter()
                .any(|node| !self.is_free(want.session, *node, want.is_exclusive, age))
        };
        self.wants
            .get(&age)
            .filter(is_busy)
            .cloned()
            .map(|want| self.want(age, want, now))
            .is_some()
    }

    pub fn withdraw(&mut self, age: u64) {
        self.releases += u64::from(self.wants.remove(&age).is_some());
    }

    pub fn close_answer(&mut self, session: SessionId) {
        if let Some(lessee) = self.lessees.get_mut(&session) {
            lessee.open_answers = lessee.open_answers.saturating_sub(1);
            self.releases +=
                u64::from(lessee.open_answers == 0 && std::mem::take(&mut lessee.was_held_up));
            lessee.send_recalls();
        }
    }

    /// Whether answering a recall lets others see what the session has changed.
    pub fn hands_over(&self, session: SessionId, id: u64) -> bool {
        let own = self.lessees.get(&session);
        own.and_then(|own| Some((own, own.recalls.get(&id)?)))
            .is_some_and(|(own, recall)| {
                recall
                    .nodes
                    .as_ref()
                    .is_none_or(|nodes| nodes.iter().any(|node| own.holds(*node) == Some(true)))
            })
    }

    pub fn take_back(&mut self, session: SessionId, id: u64) {
        let Some(lessee) = self.lessees.get_mut(&session) else {
            return;
        };
        if let Some(recall) = lessee.recalls.remove(&id) {
            lessee.release(recall.nodes.as_deref(), recall.stays_shared);
            if recall.nodes.is_none() && !recall.stays_shared {
                lessee.catches_up_from = self.recent_names.count();
            }
        }
        self.releases += 1;
    }

    pub fn take_back_all(&mut self, session: SessionId, stays_shared: bool) {
        let Some(lessee) = self.lessees.get_mut(&session) else {
            return;
        };
        lessee.release(None, stays_shared);
        if !stays_shared {
            lessee.recalls = BTreeMap::new();
            lessee.is_recovering = false;
            lessee.catches_up_from = self.recent_names.count();
        }
        self.releases += 1;
    }

    /// The recalls that will not be answered in time.
    pub fn overdue(&self, now: Duration) -> Vec<(SessionId, u64)> {
        let of = |(session, lessee): (&SessionId, &Lessee)| {
            let is_late = |recall: &Recall| {
                let allowed = if lessee.is_applying {
                    RECOVER_WITHIN
                } else {
                    (ANSWER_WITHIN + recall.excused).min(RECOVER_WITHIN)
                };
                lessee.is_silent(now) || now > recall.since + allowed
            };
            lessee
                .recalls
                .iter()
                .filter(|(_, recall)| is_late(recall))
                .map(|(id, _)| (*session, *id))
                .collect::<Vec<_>>()
        };
        self.lessees.iter().flat_map(of).collect()
    }

    /// The time that the server has kept a client waiting is not held against it.
    pub fn excuse(&mut self, session: SessionId, waited: Duration) {
        let recalls = self
            .lessees
            .get_mut(&session)
            .into_iter()
            .flat_map(|lessee| lessee.recalls.values_mut());
        for recall in recalls {
            recall.excused += waited;
        }
    }

    /// Nor is the time for which a recall has waited behind an answer.
    pub fn excuse_unsent(&mut self, now: Duration) {
        let present = self
            .lessees
            .values_mut()
            .filter(|lessee| lessee.outbox.is_some() && lessee.open_answers > 0);
        let unsent = present
            .flat_map(|lessee| lessee.recalls.values_mut())
            .filter(|recall| !recall.is_sent);
        for recall in unsent {
            recall.excused = now.saturating_sub(recall.since);
        }
    }

    /// Those whose grace after a restart has run out. It runs from when clients can come.
    pub fn out_of_grace(&mut self, now: Duration) -> Vec<SessionId> {
        let is_first = self.began.is_none();
        let began = *self.began.get_or_insert(now);
        for lessee in self.lessees.values_mut().filter(|_| is_first) {
            lessee.heard = now;
        }
        let is_out = |(_, lessee): &(&SessionId, &Lessee)| {
            lessee.is_recovering && (now > began + RECOVER_WITHIN || lessee.is_silent(now))
        };
        self.lessees
            .iter()
            .filter(is_out)
            .map(|(id, _)| *id)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recall_is_late_only_from_when_it_could_be_sent() {
        let mut leases = Leases::new(0);
        let mut lessee = Lessee {
            outbox: Some(Arc::default()),
            heard: RECOVER_WITHIN,
            ..Lessee::default()
        };
        assert!(lessee.open_answer());
        leases.lessees.insert(1, lessee);
        let recall = leases.recall(1, None, false, Duration::ZERO);
        let overdue = |leases: &mut Leases, now| {
            leases.excuse_unsent(now);
            leases.overdue(now)
        };
        assert_eq!(overdue(&mut leases, 2 * ANSWER_WITHIN), []);
        leases.close_answer(1);
        assert_eq!(overdue(&mut leases, 3 * ANSWER_WITHIN), []);
        assert_eq!(
            overdue(&mut leases, 3 * ANSWER_WITHIN + LEASE_TERM),
            [(1, recall)]
        );
    }
}
