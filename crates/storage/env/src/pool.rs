//! Threads that are reused while there is work and end when there is none.
//!
//! The pool has no fixed size, because work that hangs on one store must not hold up work for
//! another.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

type Work = Box<dyn FnOnce() + Send>;

const LINGER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Pool {
    state: Mutex<State>,
    work_arrived: Condvar,
}

#[derive(Default)]
struct State {
    /// Never longer than `idle`.
    handed_over: VecDeque<Work>,
    idle: usize,
}

impl Pool {
    pub(crate) fn spawn(self: &Arc<Self>, work: Work) {
        let mut state = self.state.lock();
        if state.idle > state.handed_over.len() {
            state.handed_over.push_back(work);
            drop(state);
            self.work_arrived.notify_one();
            return;
        }
        drop(state);
        let pool = self.clone();
        let serve = move || {
            work();
            while let Some(work) = pool.wait_for_work() {
                work();
            }
        };
        std::thread::Builder::new()
            .name("annal-worker".into())
            .spawn(serve)
            .expect("the system can start a thread");
    }

    fn wait_for_work(&self) -> Option<Work> {
        let mut state = self.state.lock();
        state.idle += 1;
        self.work_arrived
            .wait_while_for(&mut state, |state| state.handed_over.is_empty(), LINGER);
        state.idle -= 1;
        state.handed_over.pop_front()
    }
}
