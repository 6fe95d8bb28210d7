//! Where a daemon listens.
//!
//! Its socket has a random name, which is also the mount's source, so any user who can see the
//! mount can find it without touching the mount. That is an abstract name, which only the daemon's
//! network namespace has. So it also listens on a file of that name in the state directory, for a
//! command in a container or under `PrivateNetwork=`.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::state;

const FOLDER: &str = "sockets";
const PREFIX: &str = "annal-";
/// A younger socket that refuses may be one that is about to listen.
const STALE_AFTER: Duration = Duration::from_secs(60);

pub fn new_socket_name() -> String {
    format!(
        "{PREFIX}{:016x}",
        u64::from_le_bytes(annal_env::Env::system().random())
    )
}

/// A socket's address holds only 107 bytes, and a folder's own path may be longer.
fn short_path(folder: &File, name: impl AsRef<Path>) -> PathBuf {
    Path::new("/proc/self/fd")
        .join(folder.as_raw_fd().to_string())
        .join(name)
}

pub fn bind(name: &str, state_root: &Path) -> io::Result<Vec<UnixListener>> {
    let mut listeners = vec![UnixListener::bind_addr(&SocketAddr::from_abstract_name(
        name,
    )?)?];
    // A state directory that is full, or cannot hold sockets, must not prevent a mount.
    match bind_file(name, &state_root.join(FOLDER)) {
        Ok(listener) => listeners.push(listener),
        Err(error) => tracing::warn!(
            "commands in other network namespaces will not reach this process: {error}"
        ),
    }
    Ok(listeners)
}

fn bind_file(name: &str, path: &Path) -> io::Result<UnixListener> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    let folder = File::open(path)?;
    // Daemons leave their sockets behind, as they must when they are killed.
    for entry in std::fs::read_dir(path)?.flatten() {
        let age = entry
            .metadata()
            .ok()
            .and_then(|found| found.modified().ok()?.elapsed().ok());
        let socket = short_path(&folder, entry.file_name());
        let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
        if age.is_some_and(|age| age > STALE_AFTER)
            && UnixStream::connect(&socket).is_err_and(is_refused)
        {
            let _ = std::fs::remove_file(socket);
        }
    }
    UnixListener::bind(short_path(&folder, name))
}

pub fn connect(name: &str) -> io::Result<UnixStream> {
    // Whoever mounts chooses the source, and it must not lead to some other socket.
    if !name.starts_with(PREFIX) || name.contains('/') {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?).or_else(|error| {
        let state_root = state::root().map_err(|_| error)?;
        let folder = File::open(state_root.join(FOLDER))?;
        UnixStream::connect(short_path(&folder, name))
    })
}
