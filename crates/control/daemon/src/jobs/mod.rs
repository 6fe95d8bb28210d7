//! Serving the branches of jobs.
//!
//! They share one mount in the state directory, which is there while any runs. Each runner binds its
//! job's folder over the user's mount, inside its sandbox. A mount for each job was rejected: it
//! takes longer than the rest of a start, and has threads of its own.

mod tree;

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use annal_api::{Failure, Result, mounts};
use annal_fs::{Caller, FileSystem};
use annal_fuse::Connection;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use self::tree::Tree;

const FOLDER: &str = "jobs";
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// The mount stays for the next job of a script.
const LINGER: Duration = Duration::from_secs(2);

/// A job's branch.
pub struct Opened {
    pub files: Arc<dyn FileSystem>,
    /// Called once nothing uses the files.
    pub close: Box<dyn FnOnce() -> Result<()> + Send>,
}

pub struct Jobs {
    folder: PathBuf,
    /// As for [`annal_fuse::Options`].
    threads: usize,
    is_shared: bool,
    mount: Mutex<Option<Mount>>,
}

struct Mount {
    point: PathBuf,
    tree: Arc<Tree>,
    kernel: Arc<Connection>,
    running: HashMap<String, Running>,
    used: Instant,
}

struct Running {
    runner: OwnedFd,
    close: Box<dyn FnOnce() -> Result<()> + Send>,
}

fn random_name() -> String {
    format!(
        "{:032x}",
        u128::from_le_bytes(annal_env::Env::system().random())
    )
}

fn has_ended(process: &OwnedFd) -> bool {
    poll(
        &mut [PollFd::new(process, PollFlags::IN)],
        Some(&Timespec::default()),
    )
    .is_ok_and(|ready| ready > 0)
}

/// For the mounts of jobs whose daemon has been killed.
pub fn clear_dead_mounts(state_root: &Path) {
    let folders = state_root
        .join(FOLDER)
        .read_dir()
        .into_iter()
        .flatten()
        .flatten();
    for point in folders.map(|entry| entry.path()) {
        if mounts::containing(&point).is_some_and(|mount| mount.point == point && mount.is_dead()) {
            take_away(&point);
        }
    }
}

fn take_away(point: &Path) {
    let _another_may_have =
        annal_fuse::unmount(point, true).and_then(|()| std::fs::remove_dir(point));
}

impl Jobs {
    pub fn new(state_root: &Path, memory_bytes: usize, is_shared: bool) -> Arc<Self> {
        clear_dead_mounts(state_root);
        Arc::new(Self {
            folder: state_root.join(FOLDER),
            threads: annal_fuse::threads_for(memory_bytes),
            is_shared,
            mount: Mutex::default(),
        })
    }

    /// Returns the folder that has its files. It is stopped if the caller ends.
    pub fn start(
        self: &Arc<Self>,
        runner: &Caller,
        opened: Opened,
        space: Option<u64>,
    ) -> Result<PathBuf> {
        let name = random_name();
        let mut mount = self.mount.lock();
        let mut add = || {
            let process = Pid::from_raw(runner.pid as i32)
                .and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
            let process = process.ok_or_else(|| {
                Failure::new(
                    "the mount's daemon cannot see this process",
                    "run it in the container where the volume was mounted",
                )
            })?;
            let mount = match &mut *mount {
                Some(mount) => mount,
                none => none.insert(self.new_mount()?),
            };
            let added = mount.tree.add(name.as_bytes(), opened.files.clone(), space);
            added.map_err(|errno| Failure::new(errno, "let the other jobs end, and try again"))?;
            Ok(process)
        };
        let runner = match add() {
            Ok(runner) => runner,
            Err(failure) => return (opened.close)().and(Err(failure)),
        };
        let mount = mount.as_mut().expect("it was made");
        mount.running.insert(
            name.clone(),
            Running {
                runner,
                close: opened.close,
            },
        );
        Ok(mount.point.join(name))
    }

    fn new_mount(self: &Arc<Self>) -> Result<Mount> {
        let point = self.folder.join(random_name());
        let failed = |error| Failure::at(&point, error);
        std::fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&point)
            .map_err(failed)?;
        let tree = Arc::new(Tree::default());
        let options = annal_fuse::Options {
            source: mounts::JOBS_SOURCE.into(),
            read_only: false,
            allow_other: false,
            volatile: false,
            shared: self.is_shared,
            for_kernel: Vec::new(),
            threads: self.threads,
        };
        let kernel = annal_fuse::mount(tree.clone(), &point, options, || {}).map_err(failed)?;
        let jobs = self.clone();
        let watcher = std::thread::Builder::new().name("annal-jobs".into());
        if let Err(error) = watcher.spawn(move || jobs.watch()) {
            take_away(&point);
            return Err(failed(error));
        }
        Ok(Mount {
            point,
            tree,
            kernel: Arc::new(kernel),
            running: HashMap::new(),
            used: Instant::now(),
        })
    }

    /// Stops the jobs whose runners have been killed, and in the end the mount.
    fn watch(&self) {
        loop {
            std::thread::sleep(LOOK_EVERY);
            let mut mount = self.mount.lock();
            let Some(Mount {
                running,
                used,
                point,
                ..
            }) = &*mount
            else {
                return;
            };
            if running.is_empty() && used.elapsed() > LINGER {
                take_away(point);
                *mount = None;
                return;
            }
            let orphans = running.iter().filter(|(_, job)| has_ended(&job.runner));
            let orphans: Vec<PathBuf> = orphans.map(|(name, _)| point.join(name)).collect();
            drop(mount);
            for folder in orphans {
                self.stop(&folder).unwrap_or_else(|failure| {
                    tracing::warn!("cannot end a job: {}", failure.cause())
                });
            }
        }
    }

    pub fn stop(&self, folder: &Path) -> Result<()> {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        let found = self.mount.lock().as_mut().and_then(|mount| {
            mount.used = Instant::now();
            Some((mount.tree.clone(), mount.running.remove(&*name)?))
        });
        let Some((tree, job)) = found else {
            return Ok(());
        };
        tree.remove(name.as_bytes());
        (job.close)()
    }

    /// For before the last unmount.
    pub fn require_none(&self) -> Result<()> {
        let is_running = |mount: &Mount| mount.running.values().any(|job| !has_ended(&job.runner));
        if self.mount.lock().as_ref().is_some_and(is_running) {
            return Err(Failure::new(
                "a job is running on it",
                "wait for that, or end its `annal run`",
            ));
        }
        Ok(())
    }

    /// See [`Connection::write_back`].
    pub fn write_back(&self) {
        let kernel = self.mount.lock().as_ref().map(|mount| mount.kernel.clone());
        if let Some(kernel) = kernel {
            kernel.write_back();
        }
    }

    /// For when the daemon ends.
    pub fn stop_all(&self) {
        let Some(mount) = self.mount.lock().take() else {
            return;
        };
        take_away(&mount.point);
        mount.kernel.stop();
        for (name, job) in mount.running {
            mount.tree.remove(name.as_bytes());
            (job.close)()
                .unwrap_or_else(|failure| tracing::warn!("cannot end a job: {}", failure.cause()));
        }
    }
}
