//! All that a client has in memory, and giving it up when a lease ends.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use annal_env::Env;
use annal_fs::{Attributes, Errno, NodeId, Observer, Origin, Stale, Time, Usage};
use annal_wire::{Change, Holding, Locks, MAX_GROUPS_IN_FLIGHT, Numbered};
use foldhash::HashSet;

use crate::blocks::Blocks;
use crate::cache::Cache;
use crate::contended::Contended;
use crate::link::{Habit, Link};
use crate::parked::Parked;
use crate::patterns::{Ahead, Walk};
use crate::queue::Queue;
use crate::views::Past;
use crate::{DiskCache, Options};

/// Well within what a server takes as unsent work beyond a quota or a right.
const MAX_QUEUE_BYTES: u64 = 768 << 20;

pub(crate) struct State {
    pub env: Env,
    pub marker: Option<Vec<u8>>,
    pub shown_owner: Option<(u32, u32)>,
    pub observer: Option<Arc<Observer>>,
    /// Its identity, once that is known.
    pub volume: Option<[u8; 16]>,
    pub user: String,
    pub is_admin: bool,
    pub read_only: bool,
    pub usage: Usage,
    pub room_bytes: u64,
    pub link: Link,
    pub cache: Cache,
    pub cache_budget_bytes: usize,
    /// Facts from before the change with this number are void, since it gave up leases.
    pub floor: u64,
    pub blocks: Blocks,
    pub disk: Option<Arc<DiskCache>>,
    pub queue: Queue,
    pub parked: Parked,
    /// When an exclusive lease was last used, if it may have one.
    pub wrote_at: Option<Duration>,
    pub habit: Habit,
    pub contended: Contended,
    /// Until then, lookups are likely to be second tries, after a file was gone before it could be
    /// used.
    pub is_racing_until: Duration,
    /// Inode numbers to give out.
    pub numbers: Range<u64>,
    pub open: BTreeMap<NodeId, OpenFile>,
    pub ever_opened: EverOpened,
    pub locks: Locks,
    /// A file for each unlock that the server has not confirmed.
    pub unlocking: Vec<NodeId>,
    pub past: Past,
    pub walk: Walk,
    pub page: Page,
    pub losses: Losses,
    /// For impatient calls.
    pub gives_up_at: Option<Duration>,
}

/// The last part of a large folder that was fetched: the folder, the cookie that it follows, and
/// its entries.
pub(crate) type Page = Option<(NodeId, u64, Arc<Vec<annal_wire::PageEntry>>)>;

#[derive(Default)]
pub(crate) struct OpenFile {
    pub handles: u32,
    pub writers: u32,
    /// What the server has been told.
    pub held: Holding,
    /// As on the server: bytes that arrive late from a mapping leave its times alone.
    pub times_were_set: bool,
    /// A change to it or a lock on it has been lost, so using it further would do harm.
    pub is_spoilt: bool,
    pub ahead: Ahead,
}

/// The files that the kernel may have pages of. Several share a bit.
pub(crate) struct EverOpened(Vec<u64>);

impl EverOpened {
    pub fn add_all(&mut self) {
        self.0.fill(u64::MAX);
    }

    /// Returns whether it may have been there.
    pub fn add(&mut self, node: NodeId) -> bool {
        let word = (node.0 / 64) as usize % self.0.len();
        let bit = 1 << (node.0 % 64);
        let before = self.0[word];
        self.0[word] |= bit;
        before & bit != 0
    }
}

/// Changes that did not reach their branch.
#[derive(Default)]
pub(crate) struct Losses {
    pub branches: Vec<String>,
    /// Those that could not be made even there, and those that the server kept failing on.
    pub dropped: u64,
    pub withdrawn: u64,
    /// How often some have been set aside.
    pub count: u64,
    /// The next sync fails, and so does the next of each of these.
    pub is_unreported: bool,
    pub nodes: HashSet<NodeId>,
    pub failing_since: Option<Duration>,
}

impl State {
    pub fn new(
        Options {
            env,
            memory_bytes,
            disk,
            marker,
            shown_owner,
            is_resident,
            ..
        }: Options,
    ) -> Self {
        let mut queue = Queue::default();
        queue.budget_bytes = (memory_bytes as u64 / 5).min(MAX_QUEUE_BYTES);
        queue.is_resident = is_resident;
        Self {
            cache: Cache::new(u64::from_le_bytes(env.random())),
            env,
            marker,
            shown_owner,
            observer: None,
            volume: None,
            user: String::new(),
            is_admin: false,
            read_only: false,
            usage: Usage::default(),
            room_bytes: 0,
            link: Link::default(),
            cache_budget_bytes: memory_bytes / 4,
            floor: 0,
            blocks: Blocks::new(memory_bytes / 6),
            disk,
            queue,
            parked: Default::default(),
            wrote_at: None,
            numbers: 0..0,
            open: BTreeMap::new(),
            ever_opened: EverOpened(vec![0; 1 << 14]),
            habit: Default::default(),
            contended: Default::default(),
            is_racing_until: Duration::ZERO,
            locks: Locks::default(),
            unlocking: Vec::new(),
            past: Past::default(),
            walk: Walk::default(),
            page: Default::default(),
            losses: Losses::default(),
            gives_up_at: None,
        }
    }

    pub fn has_frame(&self) -> bool {
        !self.link.frames.is_empty() || !self.link.hints.is_empty() || self.queue.has_frame()
    }

    pub fn is_leased(&self) -> bool {
        self.env.uptime() < self.link.leases_end
    }

    pub fn may_ask(&self) -> bool {
        self.link.is_up
            && self.queue.applied >= self.floor
            && self.link.groups.len() < MAX_GROUPS_IN_FLIGHT
    }

    pub fn shown(&self, attributes: Attributes) -> Attributes {
        let (uid, gid) = self.shown_owner.unwrap_or((attributes.uid, attributes.gid));
        Attributes {
            uid,
            gid,
            ..attributes
        }
    }

    pub fn has_marker(&self, name: &[u8]) -> bool {
        self.marker.as_ref().is_some_and(|marker| {
            name.windows(marker.len().max(1))
                .skip(1)
                .any(|part| part == marker)
        })
    }

    pub fn report(&self, stale: Stale) {
        if let Some(observer) = &self.observer {
            observer(stale, Origin::Call);
        }
    }

    /// Queues something that changes no file.
    pub fn tell(&mut self, change: Change) -> u64 {
        self.queue.is_urgent |= !matches!(change, Change::Hold { .. });
        self.queue.push(
            Numbered {
                number: 0,
                time: Time::from_nanos(self.env.wall()),
                owner: None,
                program: None,
                aside: None,
                change,
            },
            false,
        )
    }

    /// Has the server keep a file that is open here, before anyone can remove it.
    pub fn hold_if_open(&mut self, node: NodeId) {
        if let Some(file) = self
            .open
            .get_mut(&node)
            .filter(|file| file.held == Holding::Closed && annal_wire::window_of(node) == 0)
        {
            file.held = Holding::Reading;
            self.tell(Change::Hold {
                node,
                how: Holding::Reading,
            });
        }
    }

    /// Has the kernel drop what it has of some nodes, or of all.
    pub fn invalidate(&self, nodes: Option<&[NodeId]>) {
        self.report(Stale::Names);
        for node in self.some_or_all(nodes) {
            self.report(Stale::Attributes(node));
            if self.open.contains_key(&node) {
                self.report(Stale::Node(node));
            }
        }
    }

    fn some_or_all(&self, nodes: Option<&[NodeId]>) -> Vec<NodeId> {
        match nodes {
            Some(nodes) => nodes.to_vec(),
            None => self.cache.nodes.keys().copied().collect(),
        }
    }

    /// Stops relying on the leases on some nodes, or on all.
    pub fn release(&mut self, nodes: Option<&[NodeId]>, stays_shared: bool) {
        if nodes.is_none() {
            self.wrote_at = None;
        }
        if stays_shared {
            for node in self.some_or_all(nodes) {
                if let Some(node) = self.cache.nodes.get_mut(&node) {
                    node.is_exclusive = false;
                    node.is_new = false;
                }
            }
            return;
        }
        self.invalidate(nodes);
        for node in nodes.map_or_else(|| self.open.keys().copied().collect(), <[_]>::to_vec) {
            self.hold_if_open(node);
        }
        match nodes {
            // The answer to a lookup may reach the kernel after this recall has, so the next open
            // must tell it again.
            Some(nodes) => {
                for node in nodes {
                    self.ever_opened.add(*node);
                    self.cache.remove(*node);
                }
            }
            None => {
                for node in self.cache.nodes.keys() {
                    self.ever_opened.add(*node);
                }
                self.cache.clear();
                self.contended = Default::default();
                self.past.unpin_all();
                self.page = Default::default();
            }
        }
    }

    pub fn give_up(&mut self) {
        self.release(None, false);
        self.link.recalls = Default::default();
        self.floor = self.tell(Change::GiveUp);
    }

    /// Sends a change that has failed, and all that may depend on it, to a branch of their own.
    pub fn set_aside(&mut self, number: u64) {
        for numbered in self.queue.from(number) {
            numbered.aside.get_or_insert(number);
            self.losses.nodes.extend(numbered.change.nodes());
        }
        // Whoever is still waiting can simply be told.
        for awaited in self
            .queue
            .awaited
            .range(number..)
            .map(|(number, _)| *number)
            .collect::<Vec<_>>()
        {
            self.withdraw(awaited, Errno::IO);
        }
        for (node, file) in self.open.iter_mut() {
            file.is_spoilt |= self.losses.nodes.contains(node);
        }
        self.losses.is_unreported = true;
        self.losses.count += 1;
        self.give_up();
    }

    pub fn withdraw(&mut self, number: u64, errno: Errno) {
        for numbered in self.queue.from(number).take(1) {
            numbered.change = Change::Nothing;
        }
        self.queue
            .awaited
            .entry(number)
            .and_modify(|result| *result = Some(Err(errno)));
    }
}
