//! The FUSE front end. It translates, and decides only how long the kernel may cache each answer.
//!
//! The kernel's round trip is the main cost, so everything that can be cached is, and locks are
//! left to the kernel unless the files are shared. Its write-back cache was rejected: it reorders
//! writes and renames, and a crash could then leave a state that never was.

mod connection;
mod convert;
mod flags;
mod locks;
mod notices;
mod pool;
mod races;
mod requests;
mod syncs;
mod waiting;

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use annal_fs::FileSystem;
use fuser::{Config, MountOption, Session, SessionACL};
use rustix::mount::UnmountFlags;

pub use connection::Connection;

/// The file system type that a mount has in `/proc/self/mountinfo`.
pub const TYPE: &str = "fuse.annal";

/// For [`Options::threads`]. Each takes a few MiB once it has served large requests.
pub fn threads_for(memory_bytes: usize) -> usize {
    (memory_bytes / (32 << 20)).clamp(FEW_THREADS, 16)
}
/// For a volume's further mounts, of which there may be dozens. `fuser` cannot share threads
/// between mounts.
pub const FEW_THREADS: usize = 4;

pub struct Options {
    /// Shown by `df` and `mount`.
    pub source: String,
    pub read_only: bool,
    pub allow_other: bool,
    /// The files change by themselves, unannounced, so the kernel may keep nothing for long.
    pub volatile: bool,
    /// Other machines use the files too, so locks are the file system's, and it may have every name
    /// dropped at once.
    pub shared: bool,
    /// Options of `mount` that are for the kernel. See [`is_kernel_option`].
    pub for_kernel: Vec<String>,
    /// How many requests are served at once. Reads and syncs that wait for a store do not count.
    pub threads: usize,
}

/// Whether this option of `mount` is one that [`Options::for_kernel`] takes.
pub fn is_kernel_option(option: &str) -> bool {
    kernel_option(option).is_some()
}

fn kernel_option(option: &str) -> Option<MountOption> {
    match option.split_once('=') {
        // SELinux labels for the whole mount.
        Some(("context" | "fscontext" | "defcontext" | "rootcontext", _)) => {
            Some(MountOption::CUSTOM(option.into()))
        }
        _ => match option {
            "noexec" => Some(MountOption::NoExec),
            "suid" => Some(MountOption::Suid),
            "dev" => Some(MountOption::Dev),
            "sync" => Some(MountOption::Sync),
            "dirsync" => Some(MountOption::DirSync),
            _ => None,
        },
    }
}

/// Mounts `files`, and calls `ended` once the kernel has let go of the mount.
pub fn mount(
    files: Arc<dyn FileSystem>,
    at: &Path,
    options: Options,
    ended: impl FnOnce() + Send + 'static,
) -> io::Result<Connection> {
    let mut config = Config::default();
    config.mount_options = vec![
        MountOption::FSName(options.source),
        // `Subtype` does not reach the kernel when root mounts.
        MountOption::CUSTOM("subtype=annal".into()),
        MountOption::DefaultPermissions,
        MountOption::NoAtime,
        if options.read_only {
            MountOption::RO
        } else {
            MountOption::RW
        },
    ];
    config.mount_options.extend(
        options
            .for_kernel
            .iter()
            .filter_map(|option| kernel_option(option)),
    );
    let is_synchronous = options
        .for_kernel
        .iter()
        .any(|option| option == "sync" || option == "dirsync");
    let activity = Arc::new(connection::Activity::default());
    config.acl = if options.allow_other {
        SessionACL::All
    } else {
        SessionACL::Owner
    };
    config.n_threads = Some(options.threads);
    let pool = Arc::new(pool::Pool::new(options.threads));
    let keeps_names = Arc::new(AtomicBool::new(!options.shared));
    let session = Session::new(
        requests::Adapter {
            files: files.clone(),
            pool: pool.clone(),
            activity: activity.clone(),
            is_synchronous,
            honours_privileges: options.for_kernel.iter().any(|option| option == "suid"),
            openers: Default::default(),
            last_handle: 0.into(),
            lockers: Default::default(),
            races: races::Races::new(files.clone()),
            waiting: Arc::default(),
            programs: Default::default(),
            syncs: Arc::default(),
            volatile: options.volatile,
            shared: options.shared,
            keeps_names: keeps_names.clone(),
        },
        at,
        &config,
    )?;
    pool.watch(session.as_fd().try_clone_to_owned()?);
    let connection = Connection {
        kernel: session.notifier(),
        device: session.as_fd().try_clone_to_owned()?,
        activity,
    };

    // Dropping one name waits for its folder's lock, which a call that waits for another machine
    // may hold. Dropping all of them does not, and takes Linux 6.16. Without that, the kernel asks
    // for each name each time.
    if options.shared && session.notifier().inc_epoch().is_ok() {
        keeps_names.store(true, Ordering::Relaxed);
    }
    let notices = notices::Notices::new(session.notifier());
    files.observe(Box::new(move |change, origin| notices.post(change, origin)));
    std::thread::Builder::new()
        .name("annal-session".into())
        .spawn(move || {
            if let Err(error) = session.run() {
                tracing::error!("the connection to the kernel failed: {error}");
            }
            ended();
        })?;
    Ok(connection)
}

/// Takes a mount away. Unless it is `lazy`, this fails while the mount is in use.
pub fn unmount(at: &Path, lazy: bool) -> io::Result<()> {
    match rustix::mount::unmount(
        at,
        UnmountFlags::NOFOLLOW
            | if lazy {
                UnmountFlags::DETACH
            } else {
                UnmountFlags::empty()
            },
    ) {
        Err(rustix::io::Errno::PERM) => {}
        result => return Ok(result?),
    }
    let mut helper = Command::new("fusermount3");
    let done = helper
        .arg(if lazy { "-uz" } else { "-u" })
        .arg("--")
        .arg(at)
        .env("LC_ALL", "C")
        .stdin(Stdio::null())
        .output()?;
    match String::from_utf8_lossy(&done.stderr).trim() {
        _ if done.status.success() => Ok(()),
        said if said.ends_with("busy") => Err(io::ErrorKind::ResourceBusy.into()),
        said => Err(io::Error::other(said)),
    }
}
