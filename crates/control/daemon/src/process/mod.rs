//! The processes that stay: behind a local mount, behind a remote one, and a server, alone or in a
//! cluster.

pub mod local;
pub mod node;
mod offering;
pub mod remote;
mod replicas;
pub mod server;
mod switch;
pub mod web;

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::time::{Duration, Instant};

use annal_api::{DaemonReply, Failure, MountOrder, Outbox, Result, mounts, this_user};
use annal_fs::Caller;
use annal_volume::Volume;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

/// The kernel keeps a mount alive while another mount namespace has a copy of it.
const LET_GO_WITHIN: Duration = Duration::from_secs(2);
const RETRY_CLOSE_EVERY: Duration = Duration::from_secs(3);
/// The signal that ends a daemon at logout or shutdown also tells the programs that use its mount
/// to save their work. It serves them until they have changed nothing for this long,
const LAST_CHANGES_GAP: Duration = Duration::from_millis(500);
/// or at most for this long, which leaves time to store it within the 5 s that Ubuntu gives a
/// user's units.
const LAST_CHANGES_WITHIN: Duration = Duration::from_secs(2);
/// How long a command waits for a daemon that has no mount left to end.
const END_WITHIN: Duration = Duration::from_secs(60);

/// The process behind a mount.
pub trait Mounted {
    /// What the user should know about a mount that worked.
    fn warning(&self) -> Option<String>;
    /// Returns once nothing is mounted and everything is in the stores.
    fn run(&self);
}

pub fn start_logging() {
    use tracing_subscriber::prelude::*;
    // The S3 library tells of each retry, and names no store. What fails for good is logged above
    // it.
    let wanted = tracing_subscriber::filter::Targets::new()
        .with_default(tracing::Level::INFO)
        .with_target("object_store", tracing::Level::WARN);
    // A line that cannot be written, as on a full disk, is dropped. Reporting that on the same
    // stream would panic.
    let lines = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    lines.finish().with(wanted).init();
}

/// For a unit of `Type=notify`, so that what depends on it starts only now.
pub fn tell_systemd_ready() {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET") else {
        return;
    };
    let address = match socket.as_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name),
        _ => SocketAddr::from_pathname(&socket),
    };
    if let Err(error) =
        address.and_then(|address| UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address))
    {
        tracing::warn!("cannot tell systemd that it is ready: {error}");
    }
}

fn trouble(volume: &Volume) -> Option<String> {
    if let Some(alarm) = volume.outlook().alarm {
        return Some(format!(
            "{}; see `annal alarm`",
            annal_api::text::describe_alarm(&alarm)
        ));
    }
    let status = volume.status();
    let state = if status.health == annal_volume::Health::ReadOnly {
        "read-only and may be stale"
    } else {
        "degraded"
    };
    status
        .problem
        .map(|problem| format!("the volume is {state}: {problem}"))
}

fn is_admin(caller: &Caller) -> bool {
    caller.is_root() || caller.uid == this_user().uid
}

fn out_of_resources(error: std::io::Error) -> Failure {
    Failure::new(
        error,
        "check this user's limits on processes and open files",
    )
}

/// Calls `stop` each time that the process is asked to end.
fn on_signal(stop: impl Fn() + Send + 'static) -> Result<()> {
    let mut signals =
        signal_hook::iterator::Signals::new([SIGTERM, SIGINT, SIGHUP]).map_err(out_of_resources)?;
    let thread = std::thread::Builder::new().name("annal-signals".into());
    thread
        .spawn(move || {
            for _ in signals.forever() {
                stop();
            }
        })
        .map(drop)
        .map_err(out_of_resources)
}

/// Returns once programs have stopped adding to a count of their changes, or have had their time.
fn await_last_changes(count: impl Fn() -> u64) {
    let deadline = Instant::now() + LAST_CHANGES_WITHIN;
    loop {
        let before = count();
        std::thread::sleep(LAST_CHANGES_GAP);
        if count() == before || Instant::now() >= deadline {
            return;
        }
    }
}

/// The answer of a daemon that is storing its last changes. Usually the process ends first, and
/// whoever asked finds the volume free.
fn await_own_end() -> Result<()> {
    std::thread::sleep(END_WITHIN);
    Err(Failure::new(
        format!(
            "process {} is still storing the volume's last changes",
            std::process::id()
        ),
        "see its log in the state directory, and try again once the stores are back",
    ))
}

/// Returns once the caller has hung up.
fn await_hangup(outbox: &mut Outbox) {
    while outbox.reply(DaemonReply::Pause) {
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Keeps trying for as long as the stores may still take the last changes. Returns whether they
/// did.
fn close(volume: &Volume) -> bool {
    while let Err(error) = volume.close() {
        tracing::error!("cannot store the last changes: {error}");
        if !volume.log().is_writable() {
            return false;
        }
        std::thread::sleep(RETRY_CLOSE_EVERY);
    }
    true
}

fn unmount(point: &Path) -> Result<()> {
    annal_fuse::unmount(point, false).map_err(|error| unmount_failure(point, error))
}

pub fn unmount_failure(point: &Path, error: std::io::Error) -> Failure {
    match error.kind() {
        std::io::ErrorKind::ResourceBusy => Failure::new(
            "it is in use",
            format!(
                "leave it and close its files; `fuser -vm {}` shows who has not",
                point.display()
            ),
        ),
        _ => Failure::at(point, error),
    }
}

/// After a lazy unmount the daemon lives on, and what is at the path may be another's.
fn detach(point: &Path, source: &str) {
    if mounts::containing(point).is_none_or(|mount| mount.point != point || mount.source != source)
    {
        return;
    }
    annal_fuse::unmount(point, true)
        .unwrap_or_else(|error| tracing::warn!("cannot unmount: {error}"));
}

fn not_the_original() -> Failure {
    Failure::new(
        "it is a copy of a mount that was made elsewhere",
        "use `umount`",
    )
}

fn mount_failure(order: &MountOrder, error: std::io::Error) -> Failure {
    let hint = if order.view.allow_other && !this_user().is_root() {
        "--allow-other needs the line user_allow_other in /etc/fuse.conf"
    } else {
        "install fuse3, and check that you may open /dev/fuse and write the folder"
    };
    Failure::new(
        format!("the kernel did not mount it: {}", error.to_string().trim()),
        hint,
    )
}
