//! Large buffers that are kept for the next use while data is flowing.
//!
//! A fresh page costs more than hashing and sealing its bytes does. No more are kept than were once in use together.

use parking_lot::Mutex;

pub(crate) struct Spares {
    capacity: usize,
    buffers: Mutex<Vec<Vec<u8>>>,
}

impl Spares {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, buffers: Mutex::default() }
    }

    /// An empty buffer.
    pub fn take(&self) -> Vec<u8> {
        self.buffers.lock().pop().unwrap_or_else(|| Vec::with_capacity(self.capacity))
    }

    /// Drops a buffer that did not come from [`Self::take`], or has outgrown it.
    pub fn give(&self, mut buffer: Vec<u8>) {
        if buffer.capacity() == self.capacity {
            buffer.clear();
            self.buffers.lock().push(buffer);
        }
    }

    pub fn clear(&self) {
        self.buffers.lock().clear();
    }
}
