//! Whom a thread is serving. Only a trace asks, so it is not worth an argument of every call.

use std::cell::Cell;

thread_local!(static USER: Cell<Option<u32>> = const { Cell::new(None) });

/// While it lasts, this thread's calls are a user's, or with `None` nobody's.
pub struct Acting {
    pub before: Option<u32>,
}

impl Acting {
    pub fn new(user: Option<u32>) -> Self {
        Self {
            before: USER.replace(user),
        }
    }
}

impl Drop for Acting {
    fn drop(&mut self) {
        USER.set(self.before);
    }
}
