//! A volume that this process has open, and the thread that keeps it ticking.

use annal_api::Failure;
use annal_env::WallNanos;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use annal_api::state::VolumeState;
use annal_api::{Result, state, stores, this_user};
use annal_env::Env;
use annal_log::{Connect, HeadStart, Log, Mode, Open, Owner};
use annal_store::{Cache, Throttle};
use annal_volume::{Resources, Volume};
use serde::{Deserialize, Serialize};

const TICK: Duration = Duration::from_secs(1);
/// A flush begins between one and two of these after the last change.
const QUIET_AFTER: Duration = Duration::from_millis(100);

/// Which volume to open, and how.
#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    pub location: String,
    #[serde(with = "annal_api::path_bytes")]
    pub state_root: PathBuf,
    pub writing: bool,
    pub options: OpenOptions,
}

/// How a volume is opened.
#[derive(Clone, Serialize, Deserialize)]
pub struct OpenOptions {
    pub memory: u64,
    /// How much of S3's data is kept in the state directory.
    pub cache: u64,
    /// Where stores have moved to.
    pub moved: Vec<String>,
    pub take_over: bool,
    pub degraded: bool,
    /// A shell command.
    pub on_health: Option<String>,
    pub accept_rollback: bool,
    /// The time as of which its bucket is read.
    pub as_of: Option<WallNanos>,
    /// In bytes a second, for all its buckets together.
    pub upload_limit: Option<NonZeroU64>,
}

impl Default for OpenOptions {
    fn default() -> Self {
        Self {
            memory: 512 << 20,
            cache: 4 << 30,
            moved: Vec::new(),
            take_over: false,
            degraded: false,
            on_health: None,
            accept_rollback: false,
            as_of: None,
            upload_limit: None,
        }
    }
}

pub struct Session {
    pub volume: Arc<Volume>,
    /// The ticker ends when this is dropped.
    _ticking: mpsc::Sender<()>,
}

impl Plan {
    pub fn new(location: String, writing: bool) -> Result<Self> {
        Ok(Self {
            location,
            state_root: state::root()?,
            writing,
            options: OpenOptions::default(),
        })
    }

    /// From what was typed.
    pub fn with(volume: &std::ffi::OsStr, writing: bool, options: &OpenOptions) -> Result<Self> {
        let moved = options
            .moved
            .iter()
            .map(|store| stores::locate(store.as_ref()))
            .collect::<Result<_>>()?;
        Ok(Self {
            options: OpenOptions {
                moved,
                ..options.clone()
            },
            ..Self::new(stores::locate(volume)?, writing)?
        })
    }

    /// Fails if the location holds no volume. It needs no passphrase.
    pub fn state(&self) -> Result<VolumeState> {
        let store = match self.options.as_of {
            None => stores::connect(&self.location),
            Some(_) if !self.location.starts_with("s3://") => {
                return Err(Failure::new(
                    "--as-of is for a locked copy in a bucket",
                    "give its s3:// location; for a moment of any volume there are PATH@@TIME \
                     and `mount --at`",
                ));
            }
            Some(_) if self.writing => {
                return Err(Failure::new(
                    "a bucket as it was cannot be changed",
                    "leave --as-of out, or export what it had into a new volume",
                ));
            }
            Some(time) => stores::connect_as_of(&self.location, time, None),
        };
        Ok(VolumeState::of(
            &self.state_root,
            annal_log::volume_id(&*store)?,
        ))
    }

    pub fn open(&self, passphrase: &[u8]) -> Result<Session> {
        self.open_for(passphrase, None, None)
    }

    /// With a `cluster`, a writer replaces any other of that cluster.
    pub fn open_for(
        &self,
        passphrase: &[u8],
        cluster: Option<[u8; 32]>,
        head_start: Option<HeadStart>,
    ) -> Result<Session> {
        self.open_as(passphrase, &this_user(), cluster, head_start)
    }

    /// The root of a new volume belongs to `founder`.
    pub(crate) fn open_as(
        &self,
        passphrase: &[u8],
        founder: &annal_fs::Caller,
        cluster: Option<[u8; 32]>,
        head_start: Option<HeadStart>,
    ) -> Result<Session> {
        let state = self.state()?;
        state.prepare()?;
        let owner = Owner {
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            pid: std::process::id(),
            cluster,
        };
        let env = Env::system();
        let cache = OnceLock::new();
        let open_cache = {
            let path = state.cache_path();
            let bytes = self.options.cache;
            let env = env.clone();
            move || Cache::open(&path, bytes, env.clone())
        };
        let as_of = self.options.as_of;
        let throttle = self.options.upload_limit.map(Throttle::new);
        let connect: Connect = Arc::new(move |location| {
            let cache = || Some(cache.get_or_init(&open_cache).clone());
            match as_of {
                Some(time) => stores::connect_as_of(location, time, cache()),
                None => stores::connect_with(location, cluster.is_some(), throttle.clone(), cache),
            }
        });
        let mode = if self.writing {
            Mode::Write {
                owner,
                take_over: self.options.take_over,
                degraded: self.options.degraded,
            }
        } else {
            Mode::Read
        };
        let open = |head_start| {
            let locations = [&self.location].into_iter().chain(&self.options.moved);
            let log = Log::open(Open {
                env: env.clone(),
                stores: locations.map(|location| connect(location)).collect(),
                connect: connect.clone(),
                state: Arc::new(state.folder()),
                passphrase,
                head_start,
                mode: mode.clone(),
                accept_rollback: self.options.accept_rollback,
            })?;
            let mirror = Arc::new(state.folder().disposable());
            Volume::open(
                log,
                Resources {
                    memory_bytes: self.options.memory as usize,
                    mirror,
                },
                founder,
            )
        };
        // A writer elsewhere may merge away a part of the index that a reader was about to load.
        let volume = match open(head_start.clone()) {
            Err(annal_volume::Error::Storage(annal_log::Error::Damaged(_))) if !self.writing => {
                open(head_start)
            }
            opened => opened,
        }?;
        let ticked = volume.clone();
        let (_ticking, stop) = mpsc::channel();
        std::thread::spawn(move || {
            let mut last_tick = Instant::now();
            while stop.recv_timeout(QUIET_AFTER) == Err(mpsc::RecvTimeoutError::Timeout) {
                ticked.flush_if_quiet();
                if last_tick.elapsed() >= TICK {
                    ticked.tick();
                    last_tick = Instant::now();
                }
            }
        });
        Ok(Session { volume, _ticking })
    }
}
