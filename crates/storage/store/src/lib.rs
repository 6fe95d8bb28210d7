//! Places that hold named objects and may fail.
//!
//! A store knows no keys and no other store. Names have the form `shelf/name`, where the shelf is
//! one of [`SHELVES`]. `object_store`'s local backend was rejected for folders because it cannot
//! append and does not sync.

mod cache;
pub mod disk;
mod folder;
mod s3;
mod versions;

pub use cache::Cache;
pub use folder::Folder;
pub use s3::{ProfileFiles, S3, S3Address, Throttle};
pub use versions::{AsOf, LockState, Locked, Version, Versions, split_lock, with_lock};

/// The first part of every object's name.
pub const SHELVES: [&str; 5] = ["label", "fence", "journal", "pack", "run"];

/// The one object that is on no shelf. It tells whoever finds a store what that is.
pub const README: &str = "README.txt";

/// No object is larger, so a reader may refuse to load one that is.
pub const MAX_OBJECT_BYTES: u64 = 1 << 30;

/// Why a store did not do what was asked. After any error but the first two, a write may or may not
/// have landed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the object does not exist")]
    NotFound,
    #[error("the object already exists")]
    Exists,
    #[error("the object is shorter than it should be")]
    Short,
    #[error("it is missing or empty")]
    Gone,
    #[error("no space is left")]
    Full,
    #[error("it refuses create-if-absent")]
    CannotCreate,
    #[error("its bucket does not have Object Lock")]
    CannotLock,
    /// For a bucket that is read as of a time.
    #[error("the oldest state that it has is from {0}")]
    TooEarly(String),
    #[error("{0}")]
    Failed(String),
}

impl Error {
    fn too_large(name: &str) -> Self {
        Self::Failed(format!(
            "{name} is larger than any object that annal writes"
        ))
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// What is at a store's location, whoever put it there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    Missing,
    Empty,
    Something,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// What becomes free as well once a write finds no room.
    pub reserve_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Listed {
    /// With its shelf.
    pub name: String,
    pub bytes: u64,
}

/// Where a read may take its bytes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    /// From the store itself.
    Direct,
    /// From a cache, if the store has one.
    Cached,
    /// Only from a cache. It fails instead of waiting for the store.
    IfReady,
}

/// The result of asking for a store's lock.
pub enum Lock {
    /// Ours until this is dropped or the process dies.
    Held(Box<dyn Send + Sync>),
    Busy,
    Unsupported,
}

/// A place for objects. A write that returns `Ok` survives a power cut.
pub trait Store: Send + Sync {
    /// How a user would name this store.
    fn location(&self) -> &str;

    fn contents(&self) -> Result<Contents>;

    /// Makes the location ready to hold objects. Nothing else creates it, so that the empty folder
    /// left by an unplugged disk is never written to.
    fn prepare(&self) -> Result<()>;

    /// Writes an object, whole or not at all, in place of any other of that name.
    fn put(&self, name: &str, parts: &[&[u8]]) -> Result<()>;

    /// Like `put`, but fails with [`Error::Exists`] if the name is taken. Some servers replace the
    /// object all the same, and on some file systems two calls that race both succeed.
    fn create(&self, name: &str, bytes: &[u8]) -> Result<()>;

    /// Whether it can append and lock, and calls cost no money.
    fn is_local(&self) -> bool;

    /// Adds to the `offset` bytes that an object has been given. Zeros may follow them, so its length
    /// need not show the change. A crash may leave any part of the new bytes.
    /// After an error the object must not be appended to again: a later sync could succeed without
    /// writing what this one lost.
    fn append(&self, name: &str, offset: u64, parts: &[&[u8]]) -> Result<()>;

    fn get(&self, name: &str) -> Result<Vec<u8>>;

    /// Fills the whole buffer.
    fn read_at(&self, name: &str, offset: u64, buffer: &mut [u8], how: Reading) -> Result<()>;

    /// Drops what is cached of an object.
    fn distrust(&self, name: &str);

    /// An error, and not `false`, when the store itself is gone.
    fn exists(&self, name: &str) -> Result<bool>;

    /// Every object on a shelf, sorted by name, or an error: never a part.
    fn list(&self, shelf: &str) -> Result<Vec<Listed>>;

    /// Succeeds if the object is already gone. A crash may bring it back.
    fn delete(&self, name: &str) -> Result<()>;

    /// `None` if the store has no limit that it can tell.
    fn space(&self) -> Result<Option<Space>>;

    /// Tries for a lock that the system releases when its holder dies.
    fn lock(&self) -> Result<Lock>;

    /// Clears away what earlier writers left half done. Only a new writer calls this, on a store
    /// that it knows.
    fn tidy(&self) -> Result<()>;

    /// Sets space aside for a full disk, if there is none and there is room. Only a writer calls
    /// this.
    fn keep_reserve(&self) {}

    /// Says that programs wait for this store, so that its calls should outlast a longer outage
    /// than a command's do.
    fn be_patient(&self) {}

    /// Whether its answers to writes have shown that it keeps what is deleted.
    fn is_versioned(&self) -> bool {
        false
    }

    /// For a store whose objects cannot be deleted for a while: what is known of that. It asks
    /// nothing.
    fn lock_state(&self) -> Option<LockState> {
        None
    }

    /// Finds out.
    fn measure_locks(&self) -> Result<()> {
        Ok(())
    }

    /// If it is time to, extends the locks of all that it holds, and of the objects that are
    /// `needed` even if someone has deleted them.
    fn renew_locks(&self, _needed: &dyn Fn(&str) -> bool) -> Result<()> {
        Ok(())
    }
}
