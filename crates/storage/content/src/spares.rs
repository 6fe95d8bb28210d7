//! Large buffers that are kept for the next use while data is flowing.
//!
//! A fresh page costs more than hashing and sealing its bytes does. Spares count towards no share
//! of the budget, so those that a burst has left over must not stay.

use annal_env::sync::Mutex;

pub(crate) struct Spares {
    capacity: usize,
    /// How many are kept.
    most: usize,
    stack: Mutex<Stack>,
}

#[derive(Default)]
struct Stack {
    buffers: Vec<Vec<u8>>,
    /// How many at the bottom have not been taken since the last trim.
    unused: usize,
}

impl Spares {
    pub fn new(capacity: usize, most: usize) -> Self {
        Self {
            capacity,
            most,
            stack: Mutex::default(),
        }
    }

    /// An empty buffer.
    pub fn take(&self) -> Vec<u8> {
        let mut buffer = self
            .pop()
            .unwrap_or_else(|| Vec::with_capacity(self.capacity));
        buffer.clear();
        buffer
    }

    /// A buffer of the full length, with whatever it last held.
    pub fn take_full(&self) -> Vec<u8> {
        let mut buffer = self.pop().unwrap_or_else(|| vec![0; self.capacity]);
        buffer.resize(self.capacity, 0);
        buffer
    }

    fn pop(&self) -> Option<Vec<u8>> {
        let mut stack = self.stack.lock();
        let spare = stack.buffers.pop();
        stack.unused = stack.unused.min(stack.buffers.len());
        spare
    }

    /// Drops a buffer that did not come from here, or has grown.
    pub fn give(&self, buffer: Vec<u8>) {
        let mut stack = self.stack.lock();
        if buffer.capacity() == self.capacity && stack.buffers.len() < self.most {
            stack.buffers.push(buffer);
        }
    }

    /// Frees those that nobody has needed since the last call.
    pub fn trim(&self) {
        let mut stack = self.stack.lock();
        let unused = stack.unused;
        let _freed_after_unlocking: Vec<_> = stack.buffers.drain(..unused).collect();
        stack.unused = stack.buffers.len();
        drop(stack);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_as_many_stay_as_are_still_used_together() {
        let spares = Spares::new(16, 8);
        for (in_use, kept) in [(5, 5), (2, 2), (2, 2), (0, 0)] {
            let buffers: Vec<_> = (0..in_use).map(|_| spares.take()).collect();
            for buffer in buffers {
                spares.give(buffer);
            }
            spares.trim();
            assert_eq!(spares.stack.lock().buffers.len(), kept);
        }
    }
}
