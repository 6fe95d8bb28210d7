//! Whom a thread is serving. Only a trace asks, so it is not worth an argument of every call.

use std::cell::Cell;
use std::sync::Arc;

thread_local!(static REQUESTER: Cell<Option<Requester>> = const { Cell::new(None) });

#[derive(Clone)]
pub struct Requester {
    pub user: u32,
    /// 0 if it is not of this machine.
    pub thread: u32,
    /// What another machine calls the program.
    pub program: Option<Arc<str>>,
}

impl Requester {
    pub fn elsewhere(user: u32) -> Self {
        Self {
            user,
            thread: 0,
            program: None,
        }
    }
}

/// While it lasts, this thread's calls are someone's, or with `None` nobody's.
pub struct Acting {
    pub before: Option<Requester>,
}

impl Acting {
    pub fn new(requester: Option<Requester>) -> Self {
        Self {
            before: REQUESTER.replace(requester),
        }
    }
}

impl Drop for Acting {
    fn drop(&mut self) {
        REQUESTER.set(self.before.take());
    }
}
