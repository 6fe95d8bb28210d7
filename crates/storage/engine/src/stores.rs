//! Changing a volume's stores and keys while it is in use.

use std::sync::Arc;

use annal_log::{Result, Stretched};
use annal_store::Store;

use crate::{Engine, Ledger};

pub enum StoreChange {
    Add {
        store: Arc<dyn Store>,
        need: Option<usize>,
    },
    AddCopy(Arc<dyn Store>),
    Remove {
        location: String,
        need: Option<usize>,
    },
    /// Removes a store that holds everything, and leaves it so that it opens alone.
    Detach(String),
    Replace {
        location: String,
        store: Arc<dyn Store>,
    },
    Need(usize),
}

impl<L: Ledger> Engine<L> {
    /// Returns once the data is spread. If it is cut short after the list of stores has changed, a
    /// mount finishes it. `progress` gets the bytes done and the bytes in all, for each stage.
    pub fn change_stores(
        &self,
        change: StoreChange,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<()> {
        let log = &self.log;
        log.require_writable()?;
        if let StoreChange::Detach(_) = change {
            // Nothing is read from it afterwards, so the others must have everything first.
            self.checkpoint_all()?;
            self.respread(progress)?;
            self.catch_up(progress)?;
        }
        // Nothing that is being spread may finish under a list other than the one it began with.
        let no_respreading = self.relocating.lock();
        let changed = match change {
            StoreChange::Add { store, need } => log.add_store(store, need, false),
            StoreChange::AddCopy(store) => log.add_store(store, None, true),
            StoreChange::Remove { location, need } => log.remove_store(&location, need),
            // A store that still answers may hold what the others cannot rebuild, so it is read
            // until it is not needed.
            StoreChange::Replace { location, store } if log.is_answering_member(&location) => {
                let need = Some(log.need());
                log.add_store(store, need, false)
                    .and_then(|()| log.remove_store(&location, need))
            }
            StoreChange::Replace { location, store } => log.replace_store(&location, store),
            StoreChange::Detach(location) => log.detach_store(&location),
            StoreChange::Need(need) => log.set_need(need),
        };
        drop(no_respreading);
        self.survey_later();
        changed?;
        self.checkpoint_all()?;
        self.respread(progress)?;
        self.catch_up(progress)?;
        self.renew_credit();
        if log.has_trailing_copy() {
            self.ship(progress)
        } else {
            Ok(())
        }
    }

    /// Removes the slot `old`, adds the slot `new`, or both. Nothing written after this is readable
    /// through `old`.
    pub fn change_slots(&self, old: Option<&str>, new: Option<(&str, &Stretched)>) -> Result<()> {
        self.log.change_slots(old, new)?;
        // This puts all that is still to come in runs under the new key.
        self.checkpoint_all()?;
        if self.log.has_trailing_copy() {
            // A copy that is away gets the new label when it returns, and `status` shows it
            // meanwhile.
            let _ = self.ship(&mut |_, _| {});
        }
        Ok(())
    }
}
