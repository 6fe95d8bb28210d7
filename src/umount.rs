//! Being run by `umount`, under the name `umount.fuse.annal`.
//!
//! The kernel does not wait for a daemon when it unmounts. Whoever comes next, such as systemd on
//! its way to taking the network down, assumes that everything is stored. This returns only once it
//! is.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use annal_api::socket::Client;
use annal_api::{DaemonInfo, DaemonReply, Failure, Request, Result, mounts, this_user};
use annal_daemon::process;

use crate::target;

pub const HELPER: &str = "/sbin/umount.fuse.annal";
/// At shutdown, how long programs get to let go of the mount. It is within the 90 s that systemd
/// gives `umount`.
const AWAIT_PROGRAMS_FOR: Duration = Duration::from_secs(75);
const RETRY_EVERY: Duration = Duration::from_millis(250);

pub fn is_helper(program: &OsStr) -> bool {
    Path::new(program).file_name() == Path::new(HELPER).file_name()
}

/// Reads `DIR [-flnrv] [-t TYPE]`.
pub fn run(words: impl Iterator<Item = OsString>) -> Result<()> {
    let mut words = words.skip(1);
    let mut letters = Vec::new();
    let mut dirs = Vec::new();
    while let Some(word) = words.next() {
        match word.as_bytes() {
            b"-t" => drop(words.next()),
            [b'-', given @ ..] if given.iter().all(|letter| b"flnrv".contains(letter)) => {
                letters.extend(given)
            }
            _ => dirs.push(PathBuf::from(word)),
        }
    }
    let [dir] = &dirs[..] else {
        return Err(Failure::new("give one folder", "write `umount DIR`")
            .during("cannot read the command line"));
    };
    unmount(dir, &letters)
        .map_err(|failure| failure.during(format!("cannot unmount {}", dir.display())))
}

fn unmount(dir: &Path, letters: &[u8]) -> Result<()> {
    let failed = |error| process::unmount_failure(dir, error);
    // These two are the way out when a daemon or its stores are stuck, so they wait for neither.
    if letters.contains(&b'l') || letters.contains(&b'f') {
        return take_away(dir, letters).map_err(failed);
    }
    let point = mounts::resolve(dir).map_err(failed)?;
    let mount = mounts::containing(&point).filter(|mount| mount.point == point);
    let Some(daemon) = mount.and_then(|mount| target::daemon_of(&mount).ok()) else {
        return take_away(&point, letters).map_err(failed);
    };

    let deadline = Instant::now() + AWAIT_PROGRAMS_FOR;
    loop {
        // While the stores fail, the mount stays, since it is the only way to the changes that they
        // lack.
        let mut outcome = None;
        daemon.request(&Request::Hold, |_| {
            outcome = Some(take_away(&point, letters).map(|()| store_the_rest(&daemon)));
            false
        })?;
        match outcome.expect("a daemon that is held says so") {
            Ok(is_ending) => {
                if is_ending? {
                    daemon.await_end();
                }
                return Ok(());
            }
            // A service that does not name the mount is stopped at the same time, and may still be
            // saving its work.
            Err(error)
                if error.kind() == io::ErrorKind::ResourceBusy
                    && Instant::now() < deadline
                    && is_shutting_down() =>
            {
                std::thread::sleep(RETRY_EVERY);
            }
            Err(error) => return Err(failed(error)),
        }
    }
}

/// Stores what was changed between the last sync and the unmount. Returns whether the daemon has no
/// mount left.
fn store_the_rest(daemon: &Client) -> Result<bool> {
    let mut is_ending = false;
    daemon.request(&Request::Unmounted, |reply| {
        if let DaemonReply::Daemon(DaemonInfo { mounts, .. }) = reply {
            is_ending = mounts.is_empty();
        }
        true
    })?;
    Ok(is_ending)
}

fn take_away(point: &Path, letters: &[u8]) -> io::Result<()> {
    if !this_user().is_root() {
        return annal_fuse::unmount(point, letters.contains(&b'l'));
    }
    // `umount` also keeps its table of options such as `_netdev`.
    let mut umount = Command::new("umount");
    umount.args(["--internal-only", "--no-canonicalize"]);
    umount.args(
        letters
            .iter()
            .map(|letter| format!("-{}", char::from(*letter))),
    );
    let done = umount.arg("--").arg(point).env("LC_ALL", "C").output()?;
    match String::from_utf8_lossy(&done.stderr).trim() {
        _ if done.status.success() => Ok(()),
        said if said.contains("target is busy") => Err(io::ErrorKind::ResourceBusy.into()),
        said => Err(io::Error::other(said)),
    }
}

fn is_shutting_down() -> bool {
    let state = Command::new("systemctl").arg("is-system-running").output();
    state.is_ok_and(|state| state.stdout == b"stopping\n")
}
