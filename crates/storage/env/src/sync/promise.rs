//! A value that one thread provides and another waits for.

use std::time::Duration;

use super::{Condvar, Mutex};

pub struct Promise<T> {
    value: Mutex<Option<T>>,
    fulfilled: Condvar,
}

impl<T> Default for Promise<T> {
    fn default() -> Self {
        Self {
            value: Mutex::new(None),
            fulfilled: Condvar::new(),
        }
    }
}

impl<T> Promise<T> {
    pub fn fulfil(&self, value: T) {
        let earlier = self.value.lock().replace(value);
        assert!(earlier.is_none(), "a promise is fulfilled once");
        self.fulfilled.notify_all();
    }

    pub fn take(&self) -> T {
        let mut value = self.value.lock();
        self.fulfilled
            .wait_while(&mut value, |value| value.is_none());
        value.take().expect("the wait ends only when there is one")
    }

    /// `None` if the time runs out.
    pub fn take_within(&self, limit: Duration) -> Option<T> {
        let mut value = self.value.lock();
        self.fulfilled
            .wait_while_for(&mut value, |value| value.is_none(), limit);
        value.take()
    }
}
