//! What can go wrong below the files, as facts. The command line adds the hints.

use annal_store::Contents;

use crate::{ObjectId, Owner};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{location} {}", match contents {
        Contents::Missing => "does not exist",
        Contents::Empty => "is empty",
        Contents::Something => "holds something other than an annal volume",
    })]
    NotAVolume {
        location: String,
        contents: Contents,
    },
    #[error("{location} {}", if *is_volume { "already holds a volume" } else { "is not an empty folder or prefix" })]
    Occupied { location: String, is_volume: bool },
    #[error("the passphrase opens none of the volume's key slots")]
    WrongPassphrase,
    #[error(
        "the passphrase opens none of the volume's key slots since they were changed, as store \
         {0} shows"
    )]
    KeysChanged(String),
    #[error("the volume's keys have been destroyed")]
    Destroyed,
    #[error("{0} has been removed from its volume")]
    Removed(String),
    #[error(
        "store {0} has diverged: it was written separately, and holds changes that the other \
         stores do not"
    )]
    Diverged(String),
    #[error("the volume uses {0}, which this version of annal does not know")]
    Unsupported(String),
    #[error("the volume has a writer{}", .0.as_ref().map_or(String::new(), |owner| format!(": {owner}")))]
    Busy(Option<Owner>),
    #[error("another writer has taken over the volume")]
    Replaced,
    #[error("the volume is open read-only")]
    ReadOnly,
    #[error("the volume is being closed")]
    Closing,
    /// For a read that was told not to wait. Fetch that frame of the run, and read again.
    #[error("a part of the index has yet to be fetched")]
    WouldWait { run: ObjectId, frame: (u32, u32) },
    #[error("the volume is read-only: {0}")]
    Unwritable(String),
    #[error(
        "the stores have been rolled back: this machine has seen record {seen}, and they do not \
         hold it"
    )]
    RolledBack { seen: u64 },
    #[error("record {0} of the journal is damaged or missing in every store")]
    JournalGap(u64),
    #[error("{0}")]
    Damaged(String),
    #[error("store {location}: {cause}")]
    Store {
        location: String,
        cause: annal_store::Error,
    },
    #[error("{needed} stores are needed and {answered} answered ({causes})")]
    TooFewStores {
        needed: usize,
        answered: usize,
        causes: String,
    },
    #[error("{0}")]
    Invalid(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn store(store: &dyn annal_store::Store, cause: annal_store::Error) -> Self {
        let location = store.location().to_owned();
        Self::Store { location, cause }
    }

    pub fn is_full(&self) -> bool {
        matches!(
            self,
            Self::Store {
                cause: annal_store::Error::Full,
                ..
            }
        )
    }
}
