//! The nodes and names that leases cover.
//!
//! While a lease lasts, only this client changes what it covers. So a fact from the server fills a
//! gap, and never replaces what is known: that may already include changes which the server has not
//! seen.

use std::collections::BTreeMap;

use annal_fs::{Kind, NodeId};
use annal_wire::NodeFact;
use foldhash::{HashMap, HashSet};

const NODE_BYTES: usize = 2 * size_of::<Node>();
const ENTRY_BYTES: usize = 96;
/// A listing from here has cookies above this, and one from the server has them below.
pub(crate) const OWN_COOKIES: u64 = (1 << 62) + 4;

pub(crate) type Found = Option<(NodeId, Kind)>;
/// By cookie and name.
pub(crate) type Entries = BTreeMap<(u64, Box<[u8]>), Found>;

pub(crate) struct Cache {
    pub nodes: HashMap<NodeId, Node>,
    /// Folders whose subfolders have been asked for once. That is too dear to do again after each
    /// recall.
    pub outlined: HashSet<NodeId>,
    /// Files that an exclusive lease has been asked for, and folders all of whose files have.
    pub claimed: HashSet<NodeId>,
    /// Folders that were listed until a recall. What is below them is likely to be here still.
    pub recalled: HashSet<NodeId>,
    /// About how much it takes.
    pub bytes: usize,
    seed: u64,
    last_generation: u64,
}

#[derive(Default)]
pub(crate) struct Node {
    /// `None` after a change whose effects only the server knows.
    pub fact: Option<NodeFact>,
    pub is_exclusive: bool,
    /// It was made here, and nobody else has seen it, so it has no rules of its own.
    pub is_new: bool,
    /// The numbers of that change, and of the last of any kind. Facts from before them are out of
    /// date.
    pub known_from: u64,
    pub changed_at: u64,
    /// Names its blocks.
    pub generation: u64,
    /// Whether the kernel's pages of it, if it has any, are right.
    pub has_current_pages: bool,
    /// Whether its content, or for a folder all the content below, has been fetched ahead.
    pub was_fetched: bool,
    /// Unless it is listed, some are missing, and some are known to be absent.
    pub entries: Entries,
    pub is_listed: bool,
    /// Its listing has been caught up, which brings names and not what they lead to.
    pub lacks_children: bool,
}

impl Cache {
    pub fn new(seed: u64) -> Self {
        Self {
            nodes: HashMap::default(),
            outlined: HashSet::default(),
            claimed: HashSet::default(),
            recalled: HashSet::default(),
            bytes: 0,
            seed,
            last_generation: 0,
        }
    }

    /// Cookies are the same wherever this is. Clear it next.
    pub fn reseed(&mut self, seed: [u8; 16]) {
        self.seed = xxhash_rust::xxh3::xxh3_64(&seed);
    }

    pub fn clear(&mut self) {
        *self = Self {
            last_generation: self.last_generation,
            ..Self::new(self.seed)
        };
    }

    pub fn new_generation(&mut self) -> u64 {
        self.last_generation += 1;
        self.last_generation
    }

    pub fn fact(&self, node: NodeId) -> Option<&NodeFact> {
        self.nodes.get(&node)?.fact.as_ref()
    }

    fn key(&self, name: &[u8]) -> (u64, Box<[u8]>) {
        (
            OWN_COOKIES + 1 + (xxhash_rust::xxh3::xxh3_64_with_seed(name, self.seed) >> 3),
            name.into(),
        )
    }

    /// `None` if it is not known.
    pub fn entry(&self, folder: NodeId, name: &[u8]) -> Option<Found> {
        let folder = self.nodes.get(&folder)?;
        folder
            .entries
            .get(&self.key(name))
            .copied()
            .or(folder.is_listed.then_some(None))
    }

    /// The entries that are known, after a cookie.
    pub fn entries(
        &self,
        folder: NodeId,
        cookie: u64,
    ) -> impl Iterator<Item = (u64, &[u8], NodeId, Kind)> {
        let entries = self.nodes.get(&folder).into_iter().flat_map(move |folder| {
            folder
                .entries
                .range((cookie.saturating_add(1), Box::default())..)
        });
        entries.filter_map(|((cookie, name), found)| {
            found.map(|(node, kind)| (*cookie, &name[..], node, kind))
        })
    }

    pub fn set_entry(&mut self, folder: NodeId, name: &[u8], found: Found) {
        let (key, Some(folder)) = (self.key(name), self.nodes.get_mut(&folder)) else {
            return;
        };
        let before = folder.entries.len();
        if found.is_none() && folder.is_listed {
            folder.entries.remove(&key)
        } else {
            folder.entries.insert(key, found)
        };
        self.bytes = (self.bytes + folder.entries.len() * (ENTRY_BYTES + name.len()))
            .saturating_sub(before * (ENTRY_BYTES + name.len()));
    }

    pub fn add(&mut self, id: NodeId) -> &mut Node {
        let generation = self.new_generation();
        self.nodes.entry(id).or_insert_with(|| {
            self.bytes += NODE_BYTES;
            Node {
                generation,
                ..Node::default()
            }
        })
    }

    pub fn remove(&mut self, id: NodeId) {
        if self.nodes.get(&id).is_some_and(|node| node.is_listed) && self.recalled.insert(id) {
            self.bytes += ENTRY_BYTES;
        }
        let freed = self
            .nodes
            .remove(&id)
            .map_or(0, |node| NODE_BYTES + node.entries.len() * ENTRY_BYTES);
        self.bytes = self.bytes.saturating_sub(freed);
    }

    /// Drops all but the lease, until the change with this number has been made.
    pub fn doubt(&mut self, id: NodeId, number: u64) {
        let kept = self
            .nodes
            .get(&id)
            .map(|node| (node.is_exclusive, node.has_current_pages));
        self.remove(id);
        let node = self.add(id);
        (node.is_exclusive, node.has_current_pages) = kept.unwrap_or_default();
        node.known_from = number;
        node.changed_at = number;
    }

    pub fn learn_node(&mut self, fact: NodeFact, after: u64) {
        self.bytes += fact.target.len();
        let node = self.add(fact.attributes.node);
        node.is_exclusive |= fact.is_exclusive;
        if after >= node.known_from {
            node.fact.get_or_insert(fact);
        }
    }

    fn may_learn_of(&self, folder: NodeId, after: u64) -> bool {
        self.nodes
            .get(&folder)
            .is_some_and(|node| node.fact.is_some() && !node.is_listed && after >= node.known_from)
    }

    pub fn learn_entry(&mut self, folder: NodeId, name: &[u8], found: Found, after: u64) {
        if self.may_learn_of(folder, after) && self.entry(folder, name).is_none() {
            self.set_entry(folder, name, found);
        }
    }

    pub fn learn_listed(&mut self, id: NodeId, after: u64) {
        if self.may_learn_of(id, after) {
            let folder = self.add(id);
            folder.entries.retain(|_, found| found.is_some());
            folder.is_listed = true;
        }
        self.nodes
            .entry(id)
            .and_modify(|folder| folder.lacks_children = false);
    }

    /// For a folder that is about to be removed.
    pub fn take_listing(&mut self, id: NodeId) -> Option<Entries> {
        let folder = self.nodes.get_mut(&id).filter(|folder| folder.is_listed)?;
        self.bytes = self
            .bytes
            .saturating_sub(folder.entries.len() * ENTRY_BYTES);
        Some(std::mem::take(&mut folder.entries))
    }

    /// Puts back a listing that was taken, with the entries that have changed since.
    pub fn restore_listing(
        &mut self,
        id: NodeId,
        entries: Entries,
        changed: Vec<(Vec<u8>, Found)>,
        after: u64,
    ) {
        if !self.may_learn_of(id, after) {
            return;
        }
        self.bytes += entries.len() * ENTRY_BYTES;
        let folder = self.add(id);
        let known = std::mem::replace(&mut folder.entries, entries);
        folder.is_listed = true;
        folder.lacks_children = true;
        self.bytes = self.bytes.saturating_sub(known.len() * ENTRY_BYTES);
        for (name, found) in changed {
            self.set_entry(id, &name, found);
        }
        for ((_, name), found) in known {
            self.set_entry(id, &name, found);
        }
    }
}
