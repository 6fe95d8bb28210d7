//! Listings that are known not to have stopped short.
//!
//! A server lists in pages, and a faulty one or a proxy can end early without saying so. The
//! shelves that decide which state is the newest therefore hold an object that sorts after all
//! others.

use annal_store::{Error, Listed, README, Result, Store};

const SHELVES: [&str; 3] = ["label", "fence", "journal"];
const ATTEMPTS: usize = 8;

fn last_name(shelf: &str) -> String {
    format!("{shelf}/zz-end")
}

/// Makes a location ready to be a store.
pub(crate) fn prepare(store: &dyn Store) -> Result<()> {
    store.prepare()?;
    for shelf in SHELVES.iter().filter(|_| !store.is_local()) {
        // In a locked copy, the lock of one of these stands for those of all other objects.
        if store.lock_state().is_none() || !store.exists(&last_name(shelf))? {
            store.put(&last_name(shelf), &[b"end"])?;
        }
    }
    describe(store)
}

/// Leaves a note for whoever finds the store. annal never reads it.
pub(crate) fn describe(store: &dyn Store) -> Result<()> {
    if store.exists(README)? {
        return Ok(());
    }
    store.put(README, &[include_bytes!("store-readme.txt")])
}

pub(crate) fn list_whole(store: &dyn Store, shelf: &str) -> Result<Vec<Listed>> {
    let last = last_name(shelf);
    for _ in 0..ATTEMPTS {
        let mut listed = store.list(shelf)?;
        if listed.extract_if(.., |object| object.name == last).count() > 0
            || store.is_local()
            || !store.exists(&last)?
        {
            return Ok(listed);
        }
    }
    Err(Error::Failed("its listings stop short".into()))
}
