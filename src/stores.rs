//! From what a user types to a store.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use annal_store::{Folder, Store};

use crate::failure::{Failure, Result};
use crate::mounts;

/// The form of a location that means the same from any working directory.
pub fn locate(typed: &OsStr) -> Result<String> {
    if is_remote(typed) {
        return Err(Failure::new(
            format!("{} is not a kind of store that annal knows", typed.display()),
            "give a folder",
        ));
    }
    let path = mounts::resolve(Path::new(typed)).map_err(|error| Failure::at(typed, error))?;
    path.into_os_string()
        .into_string()
        .map_err(|path| Failure::new(format!("{} is not UTF-8", path.display()), "rename the folder"))
}

/// Touches nothing.
pub fn connect(location: &str) -> Arc<dyn Store> {
    Arc::new(Folder::new(Path::new(location)))
}

/// Whether one of two locations is inside the other.
pub fn overlap(a: impl AsRef<Path>, b: impl AsRef<Path>) -> bool {
    a.as_ref().starts_with(&b) || b.as_ref().starts_with(&a)
}

pub fn overlap_failure(store: &str, point: &Path) -> Failure {
    let cause = format!("the store {store} and the mount point {} are inside one another", point.display());
    Failure::new(cause, "choose a mount point elsewhere, so that annal never has to wait for itself")
}

pub fn is_remote(typed: &OsStr) -> bool {
    typed.to_string_lossy().contains("://")
}

/// Whether a path inside a mount is itself a store.
pub fn holds_volume(typed: &OsStr, mount: &mounts::MountInfo) -> bool {
    locate(typed)
        .is_ok_and(|location| Path::new(&location) != mount.point && annal_log::volume_id(&*connect(&location)).is_ok())
}
