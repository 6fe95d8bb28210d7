//! Holding up the changes that go straight to the server, while a folder comes to be pinned.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
pub struct Barrier {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    inside: usize,
    is_closed: bool,
}

pub struct Inside<'a>(&'a Barrier);

/// Unlike a lock's guard, it can be handed to a transaction that ends later.
pub struct Closed(Arc<Barrier>);

impl Barrier {
    pub fn enter(&self) -> Inside<'_> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.is_closed);
        state.inside += 1;
        Inside(self)
    }

    /// Returns once nobody is inside. Only one thread closes it.
    pub fn close(self: &Arc<Self>) -> Closed {
        let mut state = self.state.lock();
        state.is_closed = true;
        self.changed
            .wait_while(&mut state, |state| state.inside > 0);
        Closed(self.clone())
    }
}

impl Drop for Inside<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.inside -= 1;
        if state.is_closed {
            self.0.changed.notify_all();
        }
    }
}

impl Drop for Closed {
    fn drop(&mut self) {
        self.0.state.lock().is_closed = false;
        self.0.changed.notify_all();
    }
}
