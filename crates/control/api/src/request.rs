//! What the daemon behind a mount or a server is asked on its own machine.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{AnyCommand, Passphrase};

/// All but [`Self::Ask`] are answered with a [`DaemonReply`].
#[derive(Serialize, Deserialize)]
pub enum Request {
    Hello,
    Unmount {
        #[serde(with = "crate::path_bytes")]
        point: PathBuf,
    },
    /// For before `umount`. It stores everything, and keeps the daemon alive until the caller hangs
    /// up.
    Hold,
    /// For after `umount`, while the daemon is held. It stores what has changed meanwhile.
    Unmounted,
    /// One more mount of the volume that the daemon has open.
    Mount(MountOrder),
    Ask {
        through: Viewpoint,
        command: AnyCommand,
    },
    /// Serves a branch to a job, until it is stopped or the caller ends.
    StartJob(JobView),
    /// It takes the folder that the start gave.
    StopJob(MountPoint),
    Secrets,
    /// For the daemon of a served volume's mount.
    Pins(PinOrder),
    /// Offers the volume of a local mount to other machines, for as long as the command listens.
    Serve(ServeOrder),
    /// The history browser, for as long as the command listens.
    Browse {
        through: Viewpoint,
        order: WebOrder,
    },
}

/// Paths start at the volume's root.
#[derive(Serialize, Deserialize)]
pub enum PinOrder {
    Add(Vec<u8>),
    Remove {
        path: Vec<u8>,
        discards: bool,
    },
    /// Returns once nothing is unsent or unfetched.
    Settle {
        only_latest: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub struct ServeOrder {
    pub name: String,
    pub listen: String,
    pub identity: annal_wire::Identity,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct WebOrder {
    pub site: Site,
    /// What to call the volume.
    pub name: String,
    pub token: String,
}

#[derive(Serialize, Deserialize)]
pub struct JobView {
    pub branch: String,
    /// Where the job sees it.
    pub place: MountPoint,
    pub has_history: bool,
    /// The most bytes that it may write.
    pub space: Option<u64>,
}

/// What a job must be kept from.
#[derive(Default, Serialize, Deserialize)]
pub struct Secrets {
    /// The files and folders that have a volume, or open it.
    pub paths: Vec<MountPoint>,
    pub is_in_a_bucket: bool,
}

/// Where and how to speak HTTP.
#[derive(Clone, Serialize, Deserialize)]
pub struct Site {
    pub address: String,
    /// The certificates and the key, as PEM.
    pub tls: Option<(Vec<u8>, Passphrase)>,
    pub is_insecure: bool,
    pub names: Vec<String>,
}

/// One mount that is wanted.
#[derive(Clone, Serialize, Deserialize)]
pub struct MountOrder {
    #[serde(with = "crate::path_bytes")]
    pub point: PathBuf,
    pub view: MountView,
}

/// What one mount shows, and to whom.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct MountView {
    pub read_only: bool,
    pub branch: Option<String>,
    /// A moment to show in place of the present.
    pub at: Option<String>,
    pub allow_other: bool,
    /// What parts a name from a moment.
    pub marker: Option<Vec<u8>>,
    /// Options of `mount` that are for the kernel.
    pub mount_options: Vec<String>,
    /// Jobs must not read it.
    pub passphrase_file: Option<MountPoint>,
}

/// From where a volume is seen.
#[derive(Clone, Serialize, Deserialize)]
pub enum Viewpoint {
    Mount(MountPoint),
    /// The root of a branch, or else of the first.
    Branch(Option<String>),
}

/// A second path, which may be in another mount of the volume.
#[derive(Serialize, Deserialize)]
pub struct Spot {
    pub through: Viewpoint,
    pub path: Vec<u8>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct MountPoint(#[serde(with = "crate::path_bytes")] pub PathBuf);

#[derive(Serialize, Deserialize)]
pub enum DaemonReply {
    Daemon(DaemonInfo),
    /// From the daemon of a remote mount: its URL, and how it is doing.
    Link(String, annal_client::Report),
    Pins(annal_offline::PinsReport),
    /// Of a pin or a sync. A total of 0 is not known.
    Fetched {
        done: u64,
        total: u64,
    },
    /// How many conflicts there have been since the last sync.
    Settled(u64),
    /// The address that it listens at.
    Serving(String),
    /// The URL of the history browser.
    Browsing(String),
    /// The folder that has the root of a job's branch.
    Job(MountPoint),
    Secrets(Secrets),
    /// It is still at work. This also finds out whether anyone is listening.
    Pause,
}

#[derive(Serialize, Deserialize)]
pub struct DaemonInfo {
    pub pid: u32,
    pub mounts: Vec<MountPoint>,
}

impl DaemonInfo {
    pub fn of_this_process(mounts: impl IntoIterator<Item = PathBuf>) -> Self {
        Self {
            pid: std::process::id(),
            mounts: mounts.into_iter().map(MountPoint).collect(),
        }
    }
}

/// Paths as bytes, since they need not be UTF-8.
pub mod path_bytes {
    use std::os::unix::ffi::{OsStrExt, OsStringExt};
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(path.as_os_str().as_bytes())
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<PathBuf, D::Error> {
        Ok(std::ffi::OsString::from_vec(Vec::deserialize(from)?).into())
    }
}
