//! The newest record that this machine has seen, kept apart from the index so that a rollback is
//! noticed.

use annal_store::Store;
use serde::{Deserialize, Serialize};

use crate::codec::{decode, encode};
use crate::record::Head;
use crate::recover::Term;
use crate::{Error, Result};

const NAME: &str = "label/marker";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Serialize, Deserialize)]
pub(crate) struct Marker {
    epoch: u32,
    writer: u64,
    number: u64,
}

impl Marker {
    pub fn at(terms: &[Term], number: u64) -> Option<Self> {
        let term = terms.iter().rfind(|term| term.first <= number)?;
        Some(Self {
            epoch: term.epoch,
            writer: term.writer,
            number,
        })
    }

    /// A marker that cannot be read is an error, since ignoring it would switch the protection off.
    pub fn load(state: &dyn Store) -> Result<Option<Self>> {
        match state.get(NAME) {
            Ok(bytes) => decode(&bytes).map(Some),
            Err(annal_store::Error::NotFound) => Ok(None),
            Err(cause) => Err(Error::store(state, cause)),
        }
    }

    /// Best effort: a full state directory must not stop the volume.
    pub fn save(&self, state: &dyn Store) {
        if let Err(cause) = state.put(NAME, &[&encode(self)]) {
            tracing::warn!(
                "cannot record the volume's position: {}",
                Error::store(state, cause)
            );
        }
    }

    pub fn clear(state: &dyn Store) -> Result<()> {
        state
            .delete(NAME)
            .map_err(|cause| Error::store(state, cause))
    }

    /// Fails unless the journal that has these terms and this tip passes through the marked record.
    pub fn check(&self, terms: &[Term], tip: &Head) -> Result<()> {
        let passes = match terms
            .iter()
            .position(|term| (term.epoch, term.writer) == (self.epoch, self.writer))
        {
            Some(at) => self.number < terms.get(at + 1).map_or(tip.number + 1, |next| next.first),
            None => terms
                .first()
                .is_some_and(|oldest| self.epoch < oldest.epoch && self.number < oldest.first),
        };
        if passes {
            Ok(())
        } else {
            Err(Error::RolledBack { seen: self.number })
        }
    }
}
