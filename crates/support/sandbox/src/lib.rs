//! Running a command that can change one folder and nothing else.
//!
//! bubblewrap makes its namespaces and mounts. This program is then the first process inside, where
//! it closes what mounts leave open, and passes on signals and the command's end. Making the
//! namespaces here too was rejected: distributions decide which programs may, and bubblewrap has had
//! years of review.

mod confine;
mod init;
mod layout;
mod link;
mod signals;
mod streams;
mod supervise;
mod terminal;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use init::init;
pub use signals::{die_of, interruption};
pub use supervise::run;

/// Where the first process is started from. The kernel names it after that.
const INIT_PATH: &str = "/run/annal-job";
const INIT_NAME: &str = "annal-job";

/// Every path is absolute, and has no links.
pub struct Order {
    pub words: Vec<OsString>,
    pub variables: Vec<(OsString, OsString)>,
    /// The folder that it may change,
    pub files: PathBuf,
    /// where it sees that,
    pub place: PathBuf,
    /// and where it starts.
    pub start: PathBuf,
    /// It can write these, and that is thrown away.
    pub scratch: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    pub hidden: Vec<PathBuf>,
    /// Everywhere that something is mounted.
    pub mounts: Vec<PathBuf>,
    pub has_network: bool,
    /// Otherwise it reads nothing, and does not get the terminal.
    pub has_input: bool,
    pub timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Exited(u8),
    Signalled(i32),
    /// The command could not be started, and that has been said. It has a shell's status for that.
    NotStarted(u8),
    TimedOut,
    /// The process that serves its files has ended.
    Orphaned,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it takes bubblewrap 0.11 or later, and the `unshare` of util-linux")]
    NoBubblewrap,
    #[error("this system does not let you make user namespaces: {0}")]
    NoNamespaces(String),
    #[error("this kernel has no Landlock, or one from before Linux 5.19")]
    NoLandlock,
    #[error("the sandbox could not be made: {0}")]
    Setup(String),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Io(errno.into())
    }
}

/// Whether a program that was started under this name is to call [`init`].
pub fn is_init(program: &OsStr) -> bool {
    program == INIT_PATH
}

/// Whether this process is in a sandbox.
pub fn is_inside() -> bool {
    Path::new(INIT_PATH).exists()
}

/// Whether a process is in a sandbox, or has ended so that this cannot be told. No process can leave
/// its namespace, so the first one there is always among its ancestors.
pub fn may_be_inside(asker: u32) -> bool {
    let describe = |process: u32| {
        let stat = std::fs::read(format!("/proc/{process}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
        Some((
            name == INIT_NAME,
            rest.split_whitespace().nth(1)?.parse().ok()?,
        ))
    };
    let mut process = asker;
    let mut unseen = 0;
    while process > 1 {
        match describe(process) {
            Some((true, _)) => return true,
            Some((false, parent)) => process = parent,
            None if process == asker => return true,
            // One that is missed twice is hidden, and so another user's. Otherwise it has just ended,
            // and has left its children to another.
            None if process == unseen => return false,
            None => (unseen, process) = (process, asker),
        }
    }
    false
}
