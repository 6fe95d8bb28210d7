//! Locks, atomics and thread-local storage.
//!
//! Every crate that keeps a volume's state takes them from here. With the feature `shuttle` they
//! are that tool's, so a test can run the real code under many schedules, and replay one.

mod promise;
#[cfg(feature = "shuttle")]
mod scheduled;

#[cfg(not(feature = "shuttle"))]
pub use std::{sync::atomic, thread_local};

#[cfg(not(feature = "shuttle"))]
pub use parking_lot::{Condvar, Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};
pub use promise::Promise;
#[cfg(feature = "shuttle")]
pub use scheduled::{Condvar, Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};
#[cfg(feature = "shuttle")]
pub use shuttle::{sync::atomic, thread_local};
