//! From what a user types to a store.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use annal_store::{Cache, Folder, ProfileFiles, S3, S3Address, Store, Throttle};

use crate::{Failure, Result, mounts};

/// The form of a location that means the same from any working directory.
pub fn locate(typed: &OsStr) -> Result<String> {
    if let Some(location) = typed.to_str().filter(|typed| typed.starts_with("s3://")) {
        let form = "write s3://bucket/prefix, with ?endpoint=URL&profile=NAME if need be";
        // The text is not repeated, in case it holds a secret.
        S3Address::parse(location)
            .map_err(|error| Failure::new(format!("an S3 location is not valid: {error}"), form))?;
        return Ok(location.trim_end_matches('/').replace("/?", "?"));
    } else if is_remote(typed) || typed.is_empty() {
        return Err(Failure::new(
            format!("{typed:?} is not a kind of store that annal knows"),
            "a store is a folder or s3://bucket/prefix, and a served volume is \
             annal://HOST:PORT/NAME",
        ));
    }
    let path = mounts::resolve(Path::new(typed)).map_err(|error| Failure::at(typed, error))?;
    path.into_os_string().into_string().map_err(|path| {
        Failure::new(
            format!("{} is not UTF-8", path.display()),
            "rename the folder",
        )
    })
}

/// Touches nothing.
pub fn connect(location: &str) -> Arc<dyn Store> {
    connect_with(location, false, None, || None)
}

pub fn connect_with(
    location: &str,
    is_in_cluster: bool,
    throttle: Option<Arc<Throttle>>,
    cache: impl FnOnce() -> Option<Arc<Cache>>,
) -> Arc<dyn Store> {
    if is_remote(location.as_ref()) {
        let (location, lock) = annal_store::split_lock(location);
        let store = S3::new(location, ProfileFiles::of_this_process(), cache());
        if is_in_cluster {
            store.forbid_patience();
        }
        if let Some(throttle) = throttle {
            store.limit_uploads(throttle);
        }
        match lock {
            Some(span) => Arc::new(annal_store::Locked::new(
                store,
                span,
                annal_env::Env::system(),
            )),
            None => store,
        }
    } else {
        Arc::new(Folder::new(Path::new(location)))
    }
}

/// A bucket as it was at a time.
pub fn connect_as_of(
    location: &str,
    time: annal_env::WallNanos,
    cache: Option<Arc<Cache>>,
) -> Arc<dyn Store> {
    let bucket = S3::new(
        annal_store::split_lock(location).0,
        ProfileFiles::of_this_process(),
        None,
    );
    Arc::new(annal_store::AsOf::new(bucket, time, cache))
}

/// Whether one of two locations is inside the other.
pub fn overlap(a: impl AsRef<Path>, b: impl AsRef<Path>) -> bool {
    let [a, b] = [a.as_ref(), b.as_ref()];
    let remote = |path: &Path| S3Address::parse(path.to_str()?).ok();
    remote(a)
        .zip(remote(b))
        .map_or(a.starts_with(b) || b.starts_with(a), |(a, b)| {
            a.overlaps(&b)
        })
}

pub fn overlap_failure(store: &str, point: &Path) -> Failure {
    let cause = format!(
        "the store {store} and the mount point {} are inside one another",
        point.display()
    );
    Failure::new(
        cause,
        "choose a mount point elsewhere, so that annal never has to wait for itself",
    )
}

pub fn is_remote(typed: &OsStr) -> bool {
    typed.to_string_lossy().contains("://")
}

/// Whether a path inside a mount is itself a store.
pub fn holds_volume(typed: &OsStr, mount: &mounts::MountInfo) -> bool {
    locate(typed).is_ok_and(|location| {
        Path::new(&location) != mount.point && annal_log::volume_id(&*connect(&location)).is_ok()
    })
}

/// A daemon leaves the folder that it was started in, and reads these files again later. Call it
/// before there are threads.
#[expect(unsafe_code)]
pub fn make_variables_absolute() {
    let names = [
        "AWS_CONFIG_FILE",
        "AWS_SHARED_CREDENTIALS_FILE",
        "AWS_CA_BUNDLE",
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
        "SSL_CERT_FILE",
    ];
    for name in names {
        let path = std::path::PathBuf::from(std::env::var_os(name).unwrap_or_default());
        if path.is_relative()
            && !path.starts_with("~")
            && let Ok(absolute) = std::path::absolute(path)
        {
            // SAFETY: no other thread exists that could be reading the environment.
            unsafe { std::env::set_var(name, absolute) };
        }
    }
}
