//! The last replies to changes. A client whose connection broke sends a call again, and must not be
//! told that the file which it has just removed is not there.

use std::collections::VecDeque;

use parking_lot::Mutex;

const KEPT: usize = 1024;

/// By a hash of the caller's address and the whole call.
#[derive(Default)]
pub struct Replies(Mutex<VecDeque<(u128, Vec<u8>)>>);

impl Replies {
    pub fn get(&self, call: u128) -> Option<Vec<u8>> {
        self.0
            .lock()
            .iter()
            .find(|(known, _)| *known == call)
            .map(|(_, reply)| reply.clone())
    }

    pub fn add(&self, call: u128, reply: &[u8]) {
        let mut replies = self.0.lock();
        replies.truncate(KEPT - 1);
        replies.push_front((call, reply.to_vec()));
    }
}
