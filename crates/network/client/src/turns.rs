//! Folders that several clients are changing.
//!
//! To make a file, the kernel asks for its folder's attributes, looks the name up, and only then
//! makes it. Each of these would cost a round trip and a recall. So a client that has lost a folder
//! which it was changing asks, the next time that it needs anything of it, for a *turn*: the
//! exclusive lease, and the names that have changed since. It keeps that while changes follow each
//! other closely, for about as long as it takes to hand it on.

use std::time::Duration;

use annal_fs::{Kind, NodeId};
use annal_wire::{MAX_LISTED_ENTRIES, Step, Wanted};

use crate::cache::Found;
use crate::contended::{Folder, Turn};
use crate::state::State;

/// How long a turn waits for its first change, and for each later one.
const FIRST_CHANGE_WITHIN: Duration = Duration::from_millis(20);
const NEXT_CHANGE_WITHIN: Duration = Duration::from_millis(2);
const SHORTEST_TURN: Duration = Duration::from_millis(10);

const MAX_FOLDERS: usize = 64;
/// A folder that is listed afresh may have grown by this much.
const GROWTH_ENTRIES: u64 = 256;

impl State {
    /// The steps that get a turn, if the folder is contended. They leave it current.
    pub fn ask_for_turn(&self, folder: NodeId) -> Option<Vec<Step>> {
        self.contended.0.get(&folder).filter(|_| !self.read_only)?;
        let own = Step::Own(Wanted {
            nodes: vec![folder],
            ..Wanted::default()
        });
        Some([vec![own, Step::At(folder)], self.ask_for_listing(folder)].concat())
    }

    /// The hints that make the listing of a contended folder whole again.
    pub fn ask_for_listing(&self, folder: NodeId) -> Vec<Step> {
        match self.contended.0.get(&folder) {
            Some(Folder {
                listing: Some(_),
                names_changed,
                ..
            }) => {
                vec![Step::At(folder), Step::CatchUp(*names_changed)]
            }
            Some(Folder { size, .. }) if *size < MAX_LISTED_ENTRIES => {
                let entries = (size + GROWTH_ENTRIES) as u32;
                vec![Step::Explore {
                    roots: vec![folder],
                    entries,
                    folders_only: false,
                }]
            }
            _ => Vec::new(),
        }
    }

    /// For an exclusive lease that has just come.
    pub fn begin_turn(&mut self, node: NodeId) {
        if let Some(folder) = self
            .contended
            .0
            .get_mut(&node)
            .filter(|folder| folder.turn.is_none())
        {
            let began = self.env.uptime();
            folder.turn = Some(Turn {
                began,
                first_change: None,
            });
            self.link.recalls.keep(node, began + FIRST_CHANGE_WITHIN);
        }
    }

    pub fn use_turn(&mut self, node: NodeId) {
        if let Some(turn) = self
            .contended
            .0
            .get_mut(&node)
            .and_then(|folder| folder.turn.as_mut())
        {
            let now = self.env.uptime();
            let end =
                *turn.first_change.get_or_insert(now) + self.link.round_trip.max(SHORTEST_TURN);
            self.link
                .recalls
                .keep(node, end.min(now + NEXT_CHANGE_WITHIN));
        }
    }

    /// For a node that is about to be given back.
    pub fn end_turn(&mut self, node: NodeId, stays_shared: bool, names_changed: u64) {
        let now = self.env.uptime();
        let turn = self
            .contended
            .0
            .get_mut(&node)
            .and_then(|folder| folder.turn.take());
        if turn.is_some_and(|turn| {
            turn.first_change.is_none() && now >= turn.began + FIRST_CHANGE_WITHIN
        }) {
            // This client only reads it now, and has kept the others waiting for nothing.
            self.contended.0.remove(&node);
            return;
        }
        let Some(cached) = self.cache.nodes.get_mut(&node).filter(|_| !stays_shared) else {
            return;
        };
        let size = match (&cached.fact, self.contended.0.get(&node)) {
            (_, None) if cached.changed_at == 0 || self.contended.0.len() >= MAX_FOLDERS => return,
            (Some(fact), _) if fact.attributes.kind == Kind::Folder => fact.attributes.size,
            (None, Some(folder)) => folder.size,
            _ => return,
        };
        // An older listing is dropped. If it was not caught up, the server may no longer be able
        // to.
        let listing = self.cache.take_listing(node);
        self.contended.0.insert(
            node,
            Folder {
                lost_at: now,
                size,
                names_changed,
                listing,
                turn: None,
            },
        );
    }

    /// For a node that is about to be changed in a way that only the server can tell.
    pub fn save_listing(&mut self, node: NodeId) {
        if let Some(folder) = self.contended.0.get_mut(&node) {
            folder.listing = self.cache.take_listing(node).or(folder.listing.take());
        }
    }

    pub fn catch_up(
        &mut self,
        node: NodeId,
        since: u64,
        changed: Vec<(Vec<u8>, Found)>,
        after: u64,
    ) {
        let Some(folder) = self.contended.0.get_mut(&node) else {
            return;
        };
        if let Some(entries) = folder.listing.take_if(|_| folder.names_changed == since) {
            self.cache.restore_listing(node, entries, changed, after);
        }
    }
}
