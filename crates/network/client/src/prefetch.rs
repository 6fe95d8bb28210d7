//! Guessing what will be asked for next. Each guess grows with how long the pattern has lasted,
//! which bounds the waste.

use annal_fs::{Kind, NodeId, Rights};
use annal_wire::{MAX_DATA_BYTES, MAX_GROUP_STEPS, MAX_GROUPS_IN_FLIGHT, MAX_LISTED_ENTRIES, Step};

use crate::blocks::{BLOCK_BYTES, BlockId};
use crate::patterns::Ahead;
use crate::state::State;

/// A lookup brings its whole folder, up to this size.
const SMALL_FOLDER_ENTRIES: u64 = 1024;
const OUTLINE_ENTRIES: u32 = 32_768;
const MAX_ROOTS: usize = 2048;
/// Misses in this many folders in a row are a walk.
const WALK_FROM: u64 = 3;
/// What a file counts for, beyond its bytes.
const FILE_BYTES: u64 = 2048;
/// Of a larger file, a walk fetches only this much ahead.
const WALKED_FILE_BYTES: u64 = 4 << 20;
const MAX_DEPTH: usize = 64;

impl State {
    /// Sends a group that nobody waits for, if there is room.
    pub fn hint(&mut self, steps: Vec<Step>, blocks: Vec<BlockId>) -> bool {
        let has_room = self.may_ask() && self.link.groups.len() < MAX_GROUPS_IN_FLIGHT * 3 / 4;
        has_room
            .then(|| self.link.send_group(None, steps, blocks, true))
            .is_some()
    }

    /// The folders that have not been listed, nearest to this one first.
    fn frontier(&self, folder: NodeId) -> Vec<NodeId> {
        let above = std::iter::successors(Some(folder), |node| {
            Some(self.cache.fact(*node)?.parent).filter(|parent| parent != node)
        });
        let way: Vec<NodeId> = above.take(MAX_DEPTH).collect();
        let mut roots = vec![folder];
        let mut waiting = Vec::from_iter(way[1..].iter().rev().copied());
        let mut left = OUTLINE_ENTRIES as usize;
        while let Some(listed) = waiting.pop() {
            for (_, _, node, kind) in self.cache.entries(listed, 0).take(left) {
                left -= 1;
                if kind == Kind::Folder
                    && !way.contains(&node)
                    && !self.cache.recalled.contains(&node)
                {
                    if self
                        .cache
                        .nodes
                        .get(&node)
                        .is_some_and(|node| node.is_listed)
                    {
                        &mut waiting
                    } else {
                        &mut roots
                    }
                    .push(node);
                }
            }
        }
        roots.truncate(MAX_ROOTS);
        roots
    }

    /// The hints to send with a question about a folder. The kernel asks for a path name by name,
    /// so the first lookup below a folder brings the folders beneath it.
    pub fn explore_from(&mut self, folder: NodeId, is_lookup: bool) -> Vec<Step> {
        let size = self
            .cache
            .fact(folder)
            .filter(|fact| fact.rights.has(Rights::READ))
            .map(|fact| fact.attributes.size);
        if !self.may_ask()
            || (size.is_none_or(|size| size > MAX_LISTED_ENTRIES)
                && self.cache.fact(folder).is_some())
        {
            return Vec::new();
        }
        let is_new = !self.walk.recent_folders.contains(&Some(folder))
            && !self.cache.recalled.contains(&folder);
        if is_new {
            self.walk.recent_folders.rotate_right(1);
            self.walk.recent_folders[0] = Some(folder);
        }
        let walked = self.walk.folders.add(is_new.into(), self.env.uptime());
        let mut steps = Vec::new();
        if walked >= WALK_FROM && is_new {
            steps.push(Step::Explore {
                roots: self.frontier(folder),
                entries: 1024 << (walked - WALK_FROM).min(4),
                folders_only: false,
            });
        } else if is_lookup {
            let entries = size
                .filter(|size| *size <= SMALL_FOLDER_ENTRIES)
                .map(|size| size as u32 + 1);
            steps.extend(entries.map(|entries| Step::Explore {
                roots: vec![folder],
                entries,
                folders_only: false,
            }));
            if self.cache.outlined.insert(folder) {
                steps.push(Step::Explore {
                    roots: vec![folder],
                    entries: OUTLINE_ENTRIES,
                    folders_only: true,
                });
            }
        }
        steps
    }

    /// The steps to send with a request for an exclusive lease. Whoever changes file after file
    /// gets folders of them.
    pub fn claim_ahead(&mut self, node: NodeId) -> Vec<Step> {
        let Some(fact) = self
            .cache
            .fact(node)
            .filter(|fact| fact.attributes.kind != Kind::Folder && self.may_ask())
        else {
            return Vec::new();
        };
        let folder = fact.parent;
        // Two clients that take turns with a few files must not take each other's whole folders.
        let is_first_time = self.cache.claimed.insert(node);
        let claims = self
            .walk
            .claims
            .add(is_first_time.into(), self.env.uptime());
        if claims >= 4 * WALK_FROM && is_first_time && self.cache.claimed.insert(folder) {
            vec![Step::At(folder), Step::Claim]
        } else {
            Vec::new()
        }
    }

    /// Whether a block is neither here nor on its way.
    fn lacks(&self, node: NodeId, block: u64) -> bool {
        let Some(node) = self
            .cache
            .nodes
            .get(&node)
            .filter(|node| node.changed_at <= self.queue.applied)
        else {
            return false;
        };
        let id = (node.generation, block);
        let tag = node.fact.as_ref().and_then(|fact| fact.content_tag);
        self.blocks.get(id).is_none()
            && !self.link.fetching.contains(&id)
            && !self
                .disk
                .as_ref()
                .zip(tag)
                .is_some_and(|(disk, tag)| disk.has((tag, block)))
    }

    /// For a read of these blocks.
    pub fn read_ahead(&mut self, node: NodeId, blocks: std::ops::Range<u64>, is_miss: bool) {
        let Some(fact) = self.cache.fact(node) else {
            return;
        };
        let size = fact.attributes.size;
        let parent = fact.parent;
        if blocks.start == 0 && self.walk.last_file.replace(node) != Some(node) {
            self.fetch_neighbours(node, parent, size.min(WALKED_FILE_BYTES), is_miss);
        }
        let Some(Ahead {
            next_block,
            run_blocks,
            asked_to_block,
        }) = self.open.get_mut(&node).map(|file| &mut file.ahead)
        else {
            return;
        };
        if next_block.abs_diff(blocks.start) > 2 {
            *next_block = blocks.end;
            *run_blocks = 0;
            *asked_to_block = 0;
        }
        *run_blocks += blocks.end.saturating_sub(*next_block);
        *next_block = blocks.end.max(*next_block);
        let window = if *run_blocks < 2 {
            0
        } else {
            (4 * *run_blocks).min(self.blocks.window_bytes() / BLOCK_BYTES)
        };
        let wanted = blocks.end.max(*asked_to_block)..blocks.end + window;
        let reached = self.fetch_blocks(node, wanted);
        self.open
            .entry(node)
            .and_modify(|file| file.ahead.asked_to_block = reached);
    }

    /// Asks for those that are lacking, in full groups. Returns the block that it has come to.
    fn fetch_blocks(
        &mut self,
        node: NodeId,
        std::ops::Range {
            start: mut from,
            end,
        }: std::ops::Range<u64>,
    ) -> u64 {
        let count = self
            .cache
            .fact(node)
            .map_or(0, |fact| fact.attributes.size.div_ceil(BLOCK_BYTES));
        let generation = self.cache.add(node).generation;
        while from < end.min(count) {
            let group = (from..count).take(MAX_DATA_BYTES / BLOCK_BYTES as usize);
            let wanted: Vec<BlockId> = group
                .take_while(|block| self.lacks(node, *block))
                .map(|block| (generation, block))
                .collect();
            let asked = wanted.len() as u64;
            let offset = from * BLOCK_BYTES;
            if asked > 0
                && !self.hint(
                    vec![
                        Step::At(node),
                        Step::Read {
                            offset,
                            bytes: (asked * BLOCK_BYTES) as u32,
                        },
                    ],
                    wanted,
                )
            {
                break;
            }
            from += asked.max(1);
        }
        from
    }

    /// Programs walk a tree in many orders, so this takes the nearest files: those beside, below,
    /// and then further up.
    fn fetch_neighbours(&mut self, file: NodeId, mut folder: NodeId, bytes: u64, is_miss: bool) {
        let read = self
            .walk
            .read_bytes
            .add(bytes + FILE_BYTES, self.env.uptime());
        let walk = &mut self.walk;
        let window = (4 * read).min(self.blocks.window_bytes());
        walk.ahead_bytes = if is_miss {
            0
        } else {
            walk.ahead_bytes.saturating_sub(bytes + FILE_BYTES)
        };
        self.cache.add(file).was_fetched = true;
        if read == bytes + FILE_BYTES || self.walk.ahead_bytes > window / 2 || !self.may_ask() {
            return;
        }
        let mut left = window / 2;
        let mut files = Vec::new();
        self.walk.ahead_bytes += left;
        for _ in 0..MAX_DEPTH {
            self.gather(folder, 0, &mut left, &mut files);
            let Some(parent) = self
                .cache
                .fact(folder)
                .map(|fact| fact.parent)
                .filter(|parent| left > 0 && *parent != folder)
            else {
                break;
            };
            folder = parent;
        }
        let (small, large): (Vec<_>, Vec<_>) = files
            .into_iter()
            .partition(|(.., size)| *size <= MAX_DATA_BYTES as u64);
        let mut files = small.into_iter().peekable();
        while files.peek().is_some() {
            let mut steps = Vec::new();
            let mut blocks = Vec::new();
            let mut nodes = Vec::new();
            let mut room = MAX_DATA_BYTES as u64;
            while let Some((node, generation, size)) =
                files.next_if(|(.., size)| *size <= room && steps.len() < MAX_GROUP_STEPS)
            {
                room -= size;
                steps.push(Step::Peek(Some(node), size as u32));
                blocks.extend((0..size.div_ceil(BLOCK_BYTES)).map(|block| (generation, block)));
                nodes.push(node);
            }
            if !self.hint(steps, blocks) {
                for node in nodes {
                    self.cache.add(node).was_fetched = false;
                }
            }
        }
        for (node, _, size) in large {
            self.fetch_blocks(node, 0..size.div_ceil(BLOCK_BYTES));
        }
    }

    /// Adds files at and below a folder. Returns whether none is left there.
    fn gather(
        &mut self,
        folder: NodeId,
        depth: usize,
        left: &mut u64,
        files: &mut Vec<(NodeId, u64, u64)>,
    ) -> bool {
        let is_due = |node: &NodeId| {
            self.cache
                .nodes
                .get(node)
                .is_some_and(|node| !node.was_fetched)
        };
        let entries = self
            .cache
            .entries(folder, 0)
            .take(MAX_LISTED_ENTRIES as usize)
            .map(|(_, _, node, kind)| (kind == Kind::Folder, node));
        let mut entries: Vec<_> = entries
            .filter(|(_, node)| depth < MAX_DEPTH && is_due(node))
            .collect();
        entries.sort_by_key(|(is_folder, _)| *is_folder);
        let mut is_done = self
            .cache
            .nodes
            .get(&folder)
            .is_some_and(|folder| folder.is_listed);
        for (is_folder, node) in entries {
            if *left == 0 {
                return false;
            } else if is_folder {
                let is_all = self.gather(node, depth + 1, left, files);
                self.cache.add(node).was_fetched = is_all;
                is_done = is_done && is_all;
                continue;
            }
            let is_wanted = |fact: &&annal_wire::NodeFact| {
                fact.attributes.kind == Kind::File && fact.rights.has(Rights::READ)
            };
            let size = self
                .cache
                .fact(node)
                .filter(is_wanted)
                .map_or(0, |fact| fact.attributes.size);
            // A short walk leaves large files alone.
            let is_due =
                size <= MAX_DATA_BYTES as u64 || self.walk.ahead_bytes >= WALKED_FILE_BYTES;
            let is_lacking = size > 0 && is_due && self.lacks(node, 0);
            let size = size.min(WALKED_FILE_BYTES);
            *left = left.saturating_sub(FILE_BYTES + if is_lacking { size } else { 0 });
            let cached = self.cache.add(node);
            cached.was_fetched = true;
            if is_lacking {
                files.push((node, cached.generation, size));
            }
        }
        is_done
    }
}
