//! Putting an answer together: each fact comes with a lease, and is read only once that has been
//! granted.

use std::collections::VecDeque;

use annal_env::sync::atomic::Ordering;
use annal_fs::{Attributes, Caller, Errno, FileSystem, Kind, NodeId, Rights};
use annal_volume::Inspector;
use annal_wire::{
    Ending, Fact, MAX_LISTED_ENTRIES, NodeFact, PageEntry, ToClient, Wanted, is_made_up, window_of,
};
use foldhash::HashMap;

use crate::Connection;
use crate::leases::Want;

const MAX_EXPLORED_ENTRIES: u32 = 32_768;
/// A fact costs about this much on the wire.
const FACT_BYTES: usize = 128;

pub(crate) enum Halt {
    Failed(Errno),
    /// It must wait, unless the count of releases has passed this.
    Blocked(u64),
}

impl From<Errno> for Halt {
    fn from(errno: Errno) -> Self {
        Self::Failed(errno)
    }
}

pub(crate) type Result<T> = std::result::Result<T, Halt>;

/// While it lasts, recalls to its client are held back. So nothing that has one may wait for
/// another client.
pub(crate) struct Opening<'a> {
    connection: &'a Connection,
    after: u64,
}

pub(crate) struct Answer<'a> {
    pub connection: &'a Connection,
    pub caller: &'a Caller,
    inspector: Inspector<'a>,
    /// Of the group, which gives it its place in the queue.
    age: u64,
    opening: Opening<'a>,
    facts: Vec<Fact>,
    told: HashMap<NodeId, (Attributes, Rights)>,
    /// The nodes that the answer is of no use without.
    reached: Vec<NodeId>,
    pub bytes: usize,
}

/// What a client wants to own, as the volume has it now.
struct Resolved {
    /// Each with whether the caller may write it.
    nodes: Vec<(NodeId, bool)>,
    entries: Vec<Fact>,
}

impl<'a> Opening<'a> {
    pub fn new(connection: &'a Connection) -> Result<Self> {
        let mut table = connection.served.table.lock();
        let releases = table.leases.releases;
        let lessee = table
            .leases
            .lessees
            .get_mut(&connection.session.id)
            .ok_or(Errno::STALE)?;
        let after = lessee
            .open_answer()
            .then_some(lessee.applied)
            .ok_or(Halt::Blocked(releases))?;
        Ok(Self { connection, after })
    }

    pub fn answer(self, caller: &'a Caller, age: u64) -> Answer<'a> {
        let connection = self.connection;
        let inspector = self.connection.session.visitor.files.inspector(caller);
        Answer {
            connection,
            caller,
            inspector,
            age,
            opening: self,
            facts: Vec::new(),
            told: HashMap::default(),
            reached: Vec::new(),
            bytes: 0,
        }
    }
}

impl Drop for Opening<'_> {
    fn drop(&mut self) {
        let mut table = self.connection.served.table.lock();
        table.leases.close_answer(self.connection.session.id);
        self.connection.served.settle(table);
    }
}

impl Answer<'_> {
    pub fn send(self, end: Option<Ending>) {
        if end.is_some() || !self.facts.is_empty() {
            self.connection.outbox.push(&ToClient::Answer {
                after: self.opening.after,
                facts: self.facts,
                end,
            });
        }
    }

    pub fn outward(&self, node: NodeId) -> NodeId {
        self.connection.session.visitor.translate(node)
    }

    pub fn push(&mut self, fact: Fact) {
        self.bytes += FACT_BYTES
            + if let Fact::Data { bytes, .. } = &fact {
                bytes.len()
            } else {
                0
            };
        self.facts.push(fact);
    }

    pub fn require(&mut self, node: NodeId, wanted: Rights) -> Result<Rights> {
        let held = self
            .told
            .get(&node)
            .map_or_else(|| self.inspector.rights(node), |(_, rights)| Ok(*rights));
        if held.is_ok_and(|held| !held.has(wanted)) || held == Err(Errno::ACCESS) {
            let act = [(Rights::WRITE, "write"), (Rights::READ, "read")]
                .into_iter()
                .find(|(right, _)| wanted.has(*right));
            self.connection
                .session
                .visitor
                .note_refusal(act.map_or("pass", |(_, act)| act), Some(node));
            return Err(Errno::ACCESS.into());
        }
        Ok(held?)
    }

    /// All of them or none. With `insists`, those that are in the way are recalled.
    pub fn lease(&self, nodes: &[NodeId], is_exclusive: bool, insists: bool) -> Result<()> {
        let served = &self.connection.served;
        let session = self.connection.session.id;
        // The past does not change.
        let present = || nodes.iter().copied().filter(|node| window_of(*node) == 0);
        let leases = &mut served.table.lock().leases;
        let busy: Vec<NodeId> = present()
            .filter(|node| !leases.is_free(session, *node, is_exclusive, self.age))
            .collect();
        if busy.is_empty() {
            let lessee = leases.lessees.get_mut(&session).ok_or(Errno::STALE)?;
            for node in present() {
                lessee.add(node, is_exclusive);
            }
            return Ok(());
        } else if insists {
            let reached = self
                .reached
                .iter()
                .copied()
                .filter(|node| window_of(*node) == 0);
            let nodes = if is_exclusive {
                present().collect()
            } else {
                reached.chain(busy).collect()
            };
            leases.want(
                self.age,
                Want {
                    session,
                    nodes,
                    is_exclusive,
                },
                served.env.steady(),
            );
        }
        Err(Halt::Blocked(leases.releases))
    }

    /// For a node that has been leased.
    pub fn tell(&mut self, node: NodeId, is_exclusive: bool) -> Result<(Attributes, Rights)> {
        if let Some(told) = self.told.get(&node).filter(|_| !is_exclusive) {
            return Ok(*told);
        }
        let visitor = &self.connection.session.visitor;
        let rights = self.inspector.rights(node)?;
        let Some(described) = visitor.files.describe(node)? else {
            return Ok((visitor.files.attributes(node)?, rights));
        };
        let attributes = Attributes {
            node: self.outward(node),
            ..described.attributes
        };
        let volume = visitor.files.volume();
        self.bytes += described.target.len();
        let is_readable = attributes.kind == Kind::File && rights.has(Rights::READ);
        self.push(Fact::Node(Box::new(NodeFact {
            attributes,
            parent: if node == visitor.root {
                NodeId::ROOT
            } else {
                self.outward(described.parent)
            },
            rights,
            is_exclusive,
            has_xattrs: described.has_xattrs,
            is_charged_to_other: attributes.uid != self.caller.uid
                && volume.team().quota_of(attributes.uid).is_some(),
            content_tag: is_readable.then_some(described.content_tag),
            content_version: is_readable.then_some(described.content_version),
            target: described.target.into(),
        })));
        self.told.insert(node, (attributes, rights));
        Ok((attributes, rights))
    }

    /// Leases and tells of a node on which the caller must have some rights.
    pub fn reach(&mut self, node: NodeId, wanted: Rights) -> Result<(Attributes, Rights)> {
        // Its mode and its place may be changing under another's lease, so the rights are checked
        // on both sides of that.
        if !self.told.contains_key(&node) {
            self.require(node, Rights::NONE)?;
            self.lease(&[node], false, true)?;
        }
        let told = self.tell(node, false)?;
        self.reached.push(node);
        self.require(node, wanted).map(|_| told)
    }

    /// Tells of a node if that disturbs nobody.
    pub fn offer(&mut self, node: NodeId) -> Option<(Attributes, Rights)> {
        if !self.told.contains_key(&node) {
            self.inspector.rights(node).ok()?;
            self.lease(&[node], false, false).ok()?;
        }
        self.tell(node, false).ok()
    }

    pub fn entries(&self, folder: NodeId, cookie: u64, limit: usize) -> Result<Vec<PageEntry>> {
        let files = &self.connection.session.visitor.files;
        let mut page = Vec::new();
        let mut lookups = 0;
        let listed = files.list(self.caller, folder, cookie, &mut |entry| {
            let is_accepted = page.len() < limit;
            if is_accepted && !matches!(entry.name, b"." | b"..") {
                lookups += u64::from(entry.lookup.is_some());
                page.push(PageEntry {
                    name: entry.name.to_vec().into(),
                    cookie: entry.cookie,
                    node: entry.node,
                    kind: entry.kind,
                });
            }
            is_accepted
        });
        files.forget(folder, lookups);
        Ok(listed.map(|()| page)?)
    }

    /// With `insists`, it waits for those that others are changing.
    pub fn tell_entries(
        &mut self,
        folder: NodeId,
        entries: &[PageEntry],
        insists: bool,
    ) -> Result<()> {
        if insists {
            self.lease(
                &entries.iter().map(|entry| entry.node).collect::<Vec<_>>(),
                false,
                true,
            )?;
        }
        for entry in entries {
            self.offer(entry.node);
            self.bytes += entry.name.len();
            self.push(Fact::Entry {
                folder: self.outward(folder),
                name: entry.name.clone(),
                found: Some((self.outward(entry.node), entry.kind)),
            });
        }
        Ok(())
    }

    /// What has a name in a folder of the present.
    fn entry(&self, folder: NodeId, name: &[u8]) -> Result<Option<(NodeId, Kind)>> {
        let files = &self.connection.session.visitor.files;
        let Some(found) = files.lookup(self.caller, folder, name)?.found else {
            return Ok(None);
        };
        files.forget(found.node, 1);
        Ok((window_of(found.node) == 0).then_some((found.node, found.kind)))
    }

    fn outward_entry(&self, found: Option<(NodeId, Kind)>) -> Option<(NodeId, Kind)> {
        found.map(|(node, kind)| (self.outward(node), kind))
    }

    /// Grants all that one change needs together, so that the client can make it before it gives
    /// any of that back.
    pub fn own(&mut self, wanted: &Wanted) -> Result<()> {
        // What has a name is certain only once the folder is leased. If it was another before, that
        // is leased next.
        let mut leased = Vec::new();
        loop {
            let Resolved { nodes, entries } = self.resolve(wanted)?;
            if nodes.iter().all(|node| leased.contains(node)) {
                for (node, is_writable) in nodes {
                    self.tell(node, is_writable)?;
                }
                for entry in entries {
                    self.push(entry);
                }
                return Ok(());
            }
            let those = |writable: bool| -> Vec<NodeId> {
                nodes
                    .iter()
                    .filter(|(_, is_writable)| *is_writable == writable)
                    .map(|(node, _)| *node)
                    .collect()
            };
            self.lease(&those(false), false, true)?;
            self.lease(&those(true), true, true)?;
            leased.extend(nodes);
            // Until now another client could change modes and places, and so rights.
            self.inspector = self.connection.session.visitor.files.inspector(self.caller);
        }
    }

    fn resolve(&mut self, wanted: &Wanted) -> Result<Resolved> {
        let visitor = &self.connection.session.visitor;
        let mut nodes: Vec<NodeId> = wanted
            .nodes
            .iter()
            .map(|node| visitor.translate(*node))
            .collect();
        let mut named: Vec<NodeId> = wanted
            .expected
            .iter()
            .map(|node| visitor.translate(*node))
            .collect();
        let mut entries = Vec::new();
        for (outward, name) in &wanted.names {
            let folder = visitor.translate(*outward);
            nodes.push(folder);
            let may_pass = self.require(folder, Rights::NONE)?.has(Rights::PASS);
            if may_pass && visitor.files.attributes(folder)?.kind == Kind::Folder {
                let found = self.entry(folder, name)?;
                named.extend(found.map(|(node, _)| node));
                entries.push(Fact::Entry {
                    folder: *outward,
                    name: name.clone(),
                    found: self.outward_entry(found),
                });
            }
        }
        let mut judged = Vec::new();
        for node in nodes {
            judged.push((node, self.require(node, Rights::NONE)?.has(Rights::WRITE)));
        }
        for node in named {
            match visitor
                .files
                .attributes(node)
                .and_then(|_| self.inspector.rights(node))
            {
                Ok(rights) => judged.push((node, rights.has(Rights::WRITE))),
                Err(Errno::NOENT) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        judged.sort();
        judged.dedup();
        Ok(Resolved {
            nodes: judged,
            entries,
        })
    }

    /// Tells what has become of the names that have changed in a folder, if that is known and the
    /// caller may list it.
    pub fn catch_up(&mut self, folder: NodeId, since: u64) -> Result<()> {
        let Some((_, rights)) = self.offer(folder).filter(|_| window_of(folder) == 0) else {
            return Ok(());
        };
        let session = &self.connection.session;
        let table = self.connection.served.table.lock();
        let is_allowed = rights.has(Rights::READ | Rights::PASS)
            && table
                .leases
                .lessees
                .get(&session.id)
                .is_some_and(|lessee| since >= lessee.catches_up_from);
        let names = table
            .leases
            .recent_names
            .since(since, session.visitor.files.branch(), folder);
        drop(table);
        let Some(names) = names.filter(|_| is_allowed) else {
            return Ok(());
        };
        let mut entries = Vec::new();
        for name in names {
            let found = self.entry(folder, &name)?;
            self.bytes += name.len();
            entries.push((name.into(), self.outward_entry(found)));
        }
        self.push(Fact::CaughtUp {
            folder: self.outward(folder),
            since,
            entries,
        });
        Ok(())
    }

    pub fn claim_entries(&mut self, folder: NodeId) -> Result<()> {
        if !self
            .inspector
            .rights(folder)?
            .has(Rights::READ | Rights::PASS)
        {
            return Ok(());
        }
        let entries = self.entries(folder, 0, MAX_LISTED_ENTRIES as usize)?;
        let is_writable = |node: &NodeId| {
            self.inspector
                .rights(*node)
                .is_ok_and(|held| held.has(Rights::WRITE))
        };
        let mut nodes: Vec<NodeId> = entries
            .iter()
            .map(|entry| entry.node)
            .filter(is_writable)
            .collect();
        nodes.sort();
        self.lease(&nodes, true, true)?;
        for node in nodes {
            self.tell(node, true).map(drop)?;
        }
        Ok(())
    }

    pub fn explore(
        &mut self,
        roots: impl Iterator<Item = NodeId>,
        entries: u32,
        folders_only: bool,
    ) {
        // The client's real question waits behind this guess.
        if !self.connection.served.volume.has_rows_at_hand() {
            return;
        }
        let mut queue = roots.collect::<VecDeque<_>>();
        let mut left = u64::from(entries.min(MAX_EXPLORED_ENTRIES));
        let allowance = self
            .connection
            .served
            .allowance_bytes
            .load(Ordering::Relaxed);
        while let Some(folder) = queue
            .pop_front()
            .filter(|_| left > 0 && self.bytes + self.connection.outbox.bytes() < allowance)
        {
            left -= 1;
            let is_open = |(found, rights): &(Attributes, Rights)| {
                found.kind == Kind::Folder
                    && found.size <= left.min(MAX_LISTED_ENTRIES)
                    && rights.has(Rights::READ | Rights::PASS)
            };
            let limit = MAX_LISTED_ENTRIES as usize + 1;
            let found = self
                .offer(folder)
                .filter(|told| !is_made_up(folder) && is_open(told));
            let Some(mut entries) = found
                .and_then(|_| self.entries(folder, 0, limit).ok())
                .filter(|entries| entries.len() < limit)
            else {
                continue;
            };
            left = left.saturating_sub(entries.len() as u64);
            queue.extend(
                entries
                    .iter()
                    .filter(|entry| entry.kind == Kind::Folder)
                    .map(|entry| entry.node),
            );
            entries.retain(|entry| !folders_only || entry.kind == Kind::Folder);
            let _never_waits = self.tell_entries(folder, &entries, false);
            self.push(if folders_only {
                Fact::Outlined
            } else {
                Fact::Listed
            }(self.outward(folder)));
        }
    }
}
