//! Content in memory, first in and first out. What was fetched ahead must last until it is read,
//! and the kernel keeps what is read again.

use std::collections::VecDeque;

use foldhash::HashMap;

pub(crate) const BLOCK_BYTES: u64 = 128 << 10;
const MAX_AHEAD_BYTES: u64 = 16 << 20;
const KEY_BYTES: usize = 96;

/// A node's generation, and the number of a block.
pub(crate) type BlockId = (u64, u64);

/// Whatever of a block lies beyond its bytes, and within its file, is zeros.
pub(crate) struct Blocks {
    blocks: HashMap<BlockId, Vec<u8>>,
    order: VecDeque<BlockId>,
    bytes: usize,
    budget_bytes: usize,
}

impl Blocks {
    pub fn new(budget_bytes: usize) -> Self {
        Self {
            blocks: HashMap::default(),
            order: VecDeque::new(),
            bytes: 0,
            budget_bytes,
        }
    }

    /// How much may be fetched ahead for one reader.
    pub fn window_bytes(&self) -> u64 {
        MAX_AHEAD_BYTES.min(self.budget_bytes as u64 / 3)
    }

    pub fn get(&self, id: BlockId) -> Option<&[u8]> {
        self.blocks.get(&id).map(Vec::as_slice)
    }

    pub fn insert(&mut self, id: BlockId, bytes: Vec<u8>) {
        self.remove(id);
        self.bytes += bytes.capacity() + KEY_BYTES;
        self.blocks.insert(id, bytes);
        self.order.push_back(id);
        self.trim();
    }

    pub fn remove(&mut self, id: BlockId) {
        self.bytes -= self.blocks.remove(&id).map_or(0, |old| old.capacity());
    }

    /// Does nothing to a block that is not here.
    pub fn patch(&mut self, id: BlockId, offset: usize, bytes: &[u8]) {
        let Some(block) = self.blocks.get_mut(&id) else {
            return;
        };
        let before = block.capacity();
        block.resize(block.len().max(offset + bytes.len()), 0);
        block[offset..offset + bytes.len()].copy_from_slice(bytes);
        self.bytes += block.capacity() - before;
        self.trim();
    }

    fn trim(&mut self) {
        while self.bytes > self.budget_bytes
            && let Some(oldest) = self.order.pop_front()
        {
            self.remove(oldest);
            self.bytes -= KEY_BYTES;
        }
    }
}
