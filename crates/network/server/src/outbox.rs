//! The frames that wait to be sent on one connection.

use std::collections::VecDeque;
use std::sync::OnceLock;

use annal_env::sync::{Condvar, Mutex};
use annal_wire::{MAX_FRAME_TO_CLIENT_BYTES, Refusal, ToClient, encode};

#[derive(Default)]
pub struct Outbox {
    state: Mutex<State>,
    changed: Condvar,
    /// Ends the socket.
    pub(crate) closer: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

#[derive(Default)]
struct State {
    frames: VecDeque<Vec<u8>>,
    bytes: usize,
    is_closed: bool,
}

/// What a frame costs beyond its bytes.
const FRAME_BYTES: usize = 64;

impl Outbox {
    /// A client that has stopped reading is cut off.
    pub(crate) fn push(&self, message: &ToClient) {
        let frame = encode(message);
        let mut state = self.state.lock();
        if state.bytes > MAX_FRAME_TO_CLIENT_BYTES {
            drop(state);
            return self.abort();
        } else if !state.is_closed {
            state.bytes += frame.len() + FRAME_BYTES;
            state.frames.push_back(frame);
        }
        self.changed.notify_one();
    }

    pub(crate) fn refuse(&self, refusal: Refusal) {
        self.push(&ToClient::Refused(refusal));
        self.close();
    }

    /// What is in it is still sent.
    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_one();
    }

    /// What is in it is dropped, and so is what is being sent.
    pub(crate) fn abort(&self) {
        *self.state.lock() = State {
            is_closed: true,
            ..State::default()
        };
        if let Some(close) = self.closer.get() {
            close();
        }
        self.changed.notify_one();
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }

    pub(crate) fn bytes(&self) -> usize {
        self.state.lock().bytes
    }

    /// With `wait`, gives `None` only once it is closed.
    pub(crate) fn pop(&self, wait: bool) -> Option<Vec<u8>> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| {
            wait && state.frames.is_empty() && !state.is_closed
        });
        state
            .frames
            .pop_front()
            .inspect(|frame| state.bytes -= frame.len() + FRAME_BYTES)
    }
}
