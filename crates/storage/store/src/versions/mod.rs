//! Buckets that keep every version of an object, each under a lock.
//!
//! [`Locked`] writes one, and [`AsOf`] reads it as it was. Both go by the bucket's clock, since
//! whoever has the machine can set that one's.

mod as_of;
mod locked;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use annal_env::WallNanos;
use bytes::Bytes;

use crate::{Result, Store};

pub use as_of::AsOf;
pub use locked::{LockState, Locked};

/// What a location ends with if its store is locked, before the number of seconds.
const LOCK_SUFFIX: &str = "#lock=";

/// One version of an object, or the marker that a deletion leaves.
#[derive(Clone, Debug)]
pub struct Version {
    /// With its shelf.
    pub name: String,
    pub id: String,
    pub time: WallNanos,
    /// `None` for a marker.
    pub bytes: Option<u64>,
}

/// A store whose bucket may have Object Lock. Its plain calls go to the newest versions.
pub trait Versions: Store {
    /// The bucket's time. Fails with [`crate::Error::CannotLock`] if it has no Object Lock.
    fn clock(&self) -> Result<WallNanos>;

    /// Writes a new version, which nobody can delete before `until`.
    fn put_locked(&self, name: &str, parts: &[&[u8]], until: WallNanos) -> Result<()>;

    /// Those of the objects whose names start so. Of one name, the newest comes first.
    fn versions(&self, prefix: &str) -> Result<Vec<Version>>;

    /// `None` if it has never been locked.
    fn locked_until(&self, version: &Version) -> Result<Option<WallNanos>>;

    /// Fails if that would shorten its lock.
    fn extend_lock(&self, version: &Version, until: WallNanos) -> Result<()>;

    /// Shorter than asked if the object ends in the range.
    fn read_version(&self, version: &Version, range: Range<u64>) -> Result<Bytes>;

    /// Fails while it is locked.
    fn delete_version(&self, version: &Version) -> Result<()>;
}

/// The location of a locked store, as the list of stores has it.
pub fn with_lock(location: &str, span: Duration) -> String {
    format!("{location}{LOCK_SUFFIX}{}", span.as_secs())
}

/// The reverse of [`with_lock`], for any location. That of a folder starts with `/`.
pub fn split_lock(location: &str) -> (&str, Option<Duration>) {
    let split = location
        .rsplit_once(LOCK_SUFFIX)
        .filter(|_| !location.starts_with('/'));
    match split.map(|(bare, seconds)| (bare, seconds.parse())) {
        Some((bare, Ok(seconds))) => (bare, Some(Duration::from_secs(seconds))),
        _ => (location, None),
    }
}

/// The versions of each object on a shelf, newest first.
fn by_name(bucket: &dyn Versions, shelf: &str) -> Result<BTreeMap<String, Vec<Version>>> {
    let mut objects: BTreeMap<String, Vec<Version>> = BTreeMap::new();
    for version in bucket.versions(&format!("{shelf}/"))? {
        objects
            .entry(version.name.clone())
            .or_default()
            .push(version);
    }
    Ok(objects)
}

/// Whether an object is only ever written with the same bytes. Its first version is then the true
/// one, whatever has been put on top of it.
fn is_immutable(name: &str) -> bool {
    name.starts_with("pack/") || name.starts_with("run/")
}

/// Of an object's versions, newest first, the one that has its bytes.
fn true_version(versions: &[Version]) -> Option<&Version> {
    let mut written = versions.iter().filter(|version| version.bytes.is_some());
    if is_immutable(&versions.first()?.name) {
        written.next_back()
    } else {
        written.next()
    }
}
