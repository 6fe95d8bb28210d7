//! A clock, some disks, and the processes that open the volume on them.

use crate::vault::{self, Vault};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use annal_env::{Clock, Env, Threads, Waiter, WallNanos, Work};
use annal_fs::Caller;
use annal_log::{Chunking, Cost, Log, Mode, Open, Owner, Settings};
use annal_store::{Folder, Store};
use annal_volume::{Files, FilesOptions, Resources, Volume};
use parking_lot::Mutex;

use crate::bucket::Bucket;
use crate::{Driver, Life, Rng, SimDisk};

pub const PASSPHRASE: &[u8] = b"simulated";

#[derive(Default)]
struct SimClock {
    elapsed: AtomicI64,
    error: AtomicI64,
    /// How many nanoseconds pass between two looks at it.
    drag: AtomicI64,
    meanwhile: Mutex<Option<Box<dyn FnMut() + Send>>>,
}

impl Clock for SimClock {
    fn wall(&self) -> WallNanos {
        1_800_000_000_000_000_000 + self.elapsed.load(Relaxed) + self.error.load(Relaxed)
    }

    fn steady(&self) -> Duration {
        Duration::from_nanos(self.elapsed.fetch_add(self.drag.load(Relaxed), Relaxed) as u64)
    }

    fn give_way(&self) {
        let Some(mut other) = self.meanwhile.lock().take() else {
            return;
        };
        other();
        *self.meanwhile.lock() = Some(other);
    }
}

/// Work runs on the one thread that there is, as soon as it is started. Whoever waits lets the
/// test's others in.
struct Inline(Arc<SimClock>);

impl Threads for Inline {
    fn spawn(&self, work: Work<'static>) {
        work();
    }

    fn run_all(&self, works: Vec<Work>) {
        for work in works {
            work();
        }
    }

    fn sleep(&self, _: Duration) {
        self.0.give_way();
    }

    fn wait(&self, waiter: &mut dyn Waiter) {
        waiter.unlocked(&mut || self.0.give_way());
    }
}

#[derive(Clone)]
pub struct World {
    pub rng: Rng,
    clock: Arc<SimClock>,
    threads: Arc<dyn Threads>,
    /// Store `i` has the location `i`.
    pub disks: Vec<Arc<SimDisk>>,
    /// The state directory.
    pub state: Arc<SimDisk>,
    shelves: Arc<Mutex<vault::Shelves>>,
    /// Small, so that short scripts fill packs and cause checkpoints and merges.
    pub memory_bytes: usize,
}

/// A volume that is open.
pub struct Process {
    pub life: Arc<Life>,
    pub volume: Arc<Volume>,
    pub driver: Driver,
}

impl World {
    /// A new volume, which any `need` of its `stores` rebuild.
    pub fn new(seed: u64, stores: usize, need: usize) -> Self {
        Self::with_disks(
            seed,
            (0..stores).map(|_| Arc::default()).collect(),
            stores,
            need,
        )
    }

    /// The volume is on the first `stores` of the disks.
    pub fn with_disks(seed: u64, disks: Vec<Arc<SimDisk>>, stores: usize, need: usize) -> Self {
        let rng = Rng::new(seed);
        let clock = Arc::new(SimClock::default());
        let world = Self {
            memory_bytes: rng.pick(&[150_000, 600_000, 64 << 20]),
            rng,
            threads: Arc::new(Inline(clock.clone())),
            clock,
            disks,
            state: Arc::default(),
            shelves: Arc::default(),
        };
        let life = world.life();
        let stores: Vec<_> = (0..stores).map(|disk| world.store(disk, &life)).collect();
        let settings = Settings {
            chunking: Chunking {
                min_bytes: 1024,
                average_bytes: 4096,
                max_bytes: 40_000,
            },
        };
        annal_log::create(
            &world.env(),
            &stores,
            need,
            settings,
            PASSPHRASE,
            Cost::LEAST,
        )
        .unwrap();
        world.mount().volume.close().unwrap();
        world
    }

    pub fn env(&self) -> Env {
        Env::new(
            self.clock.clone(),
            Arc::new(self.rng.clone()),
            self.threads.clone(),
        )
    }

    pub fn life(&self) -> Arc<Life> {
        Life::new(self.rng.clone())
    }

    pub fn store(&self, disk: usize, life: &Arc<Life>) -> Arc<dyn Store> {
        let folder = Folder::on_disk(&disk.to_string(), self.disks[disk].port(life));
        if self.disks[disk].is_bucket.load(Relaxed) {
            Arc::new(Bucket {
                folder,
                life: life.clone(),
                is_racy: self.disks[disk].is_racy.load(Relaxed),
            })
        } else {
            Arc::new(folder)
        }
    }

    /// The one bucket with Object Lock. Its clock is never wrong.
    pub fn vault(&self, life: &Arc<Life>) -> Arc<Vault> {
        let clock = self.clock.clone();
        self.state_store(&self.life()).prepare().unwrap();
        let probe = self.state_store(life);
        Arc::new(Vault {
            shelves: self.shelves.clone(),
            clock: Box::new(move || clock.wall() - clock.error.load(Relaxed)),
            reach: Box::new(move || probe.exists("label/reachable").map(drop)),
        })
    }

    /// That bucket, as a locked copy.
    pub fn locked(&self, life: &Arc<Life>, span: Duration) -> Arc<dyn Store> {
        Arc::new(annal_store::Locked::new(self.vault(life), span, self.env()))
    }

    /// The same stores, seen from a machine that has never had the volume.
    pub fn elsewhere(&self) -> Self {
        Self {
            state: Arc::default(),
            ..self.clone()
        }
    }

    /// Copies of the stores and the clock, on a new machine whose choices start from `seed`.
    pub fn copy(&self, seed: u64) -> Self {
        let clock = Arc::new(SimClock::default());
        clock
            .elapsed
            .store(self.clock.elapsed.load(Relaxed), Relaxed);
        Self {
            rng: Rng::new(seed),
            threads: Arc::new(Inline(clock.clone())),
            clock,
            disks: self
                .disks
                .iter()
                .map(|disk| Arc::new(SimDisk::copy_of(disk)))
                .collect(),
            state: Arc::default(),
            shelves: Arc::default(),
            memory_bytes: self.memory_bytes,
        }
    }

    /// Processes that start from now on get their threads from here.
    pub fn with_threads(self, threads: Arc<dyn Threads>) -> Self {
        Self { threads, ..self }
    }

    pub fn writer(take_over: bool) -> Mode {
        Mode::Write {
            owner: Owner::default(),
            take_over,
            degraded: false,
        }
    }

    /// Opens for writing, with nothing going wrong.
    pub fn mount(&self) -> Process {
        self.open(&self.life(), 0, Self::writer(false)).unwrap()
    }

    pub fn open(
        &self,
        life: &Arc<Life>,
        through: usize,
        mode: Mode,
    ) -> annal_volume::Result<Process> {
        self.open_with(life, through, |open| open.mode = mode)
    }

    fn state_store(&self, life: &Arc<Life>) -> Folder {
        Folder::on_disk("state", self.state.port(life))
    }

    fn opening(&self, life: &Arc<Life>, through: usize) -> Open<'static> {
        self.state_store(&self.life()).prepare().unwrap();
        let world = self.clone();
        let connecting = life.clone();
        Open {
            env: self.env(),
            stores: vec![self.store(through, life)],
            connect: Arc::new(move |location| match location.parse() {
                Ok(disk) if disk < world.disks.len() => world.store(disk, &connecting),
                _ if let (vault::LOCATION, Some(span)) = annal_store::split_lock(location) => {
                    world.locked(&connecting, span)
                }
                _ => Arc::new(Folder::on_disk(
                    location,
                    Arc::<SimDisk>::default().port(&connecting),
                )),
            }),
            state: Arc::new(self.state_store(life)),
            passphrase: PASSPHRASE,
            head_start: None,
            mode: Self::writer(false),
            accept_rollback: false,
        }
    }

    /// Without the layers above it.
    pub fn open_log(&self, mode: Mode) -> (Arc<Log>, annal_log::Recovered) {
        Log::open(Open {
            mode,
            ..self.opening(&self.life(), 0)
        })
        .unwrap()
    }

    pub fn open_with(
        &self,
        life: &Arc<Life>,
        through: usize,
        adjust: impl FnOnce(&mut Open),
    ) -> annal_volume::Result<Process> {
        let mut open = self.opening(life, through);
        adjust(&mut open);
        let resources = Resources {
            memory_bytes: self.memory_bytes,
            mirror: Arc::new(self.state_store(life).disposable()),
        };
        let volume = Volume::open(Log::open(open)?, resources, &Caller::new(0, 0, Vec::new()))?;
        let driver = Driver::new(Arc::new(Files::new(
            volume.clone(),
            FilesOptions::default(),
        )?));
        Ok(Process {
            life: life.clone(),
            volume,
            driver,
        })
    }

    pub fn advance(&self, by: Duration) {
        self.clock.elapsed.fetch_add(by.as_nanos() as i64, Relaxed);
    }

    /// Lets a process do its chores for a while.
    pub fn idle(&self, process: &Process, seconds: usize) {
        for _ in 0..seconds {
            self.advance(Duration::from_secs(1));
            process.volume.tick();
        }
    }

    /// Runs `work`, and `other` wherever that would let another thread in.
    pub fn interleaving<T>(
        &self,
        other: impl FnMut() + Send + 'static,
        work: impl FnOnce() -> T,
    ) -> T {
        *self.clock.meanwhile.lock() = Some(Box::new(other));
        let result = work();
        self.clock.meanwhile.lock().take();
        result
    }

    /// Makes whatever is timed take this long.
    pub fn set_drag(&self, drag: Duration) {
        self.clock.drag.store(drag.as_nanos() as i64, Relaxed);
    }

    /// Makes the time of day wrong by this much.
    pub fn set_clock_error(&self, seconds: i64) {
        self.clock.error.store(seconds * 1_000_000_000, Relaxed);
    }

    pub fn elapsed(&self) -> Duration {
        self.clock.steady()
    }

    /// The present instant, as it is written after `@@`. The clock then moves on, so that later
    /// changes are later.
    pub fn moment(&self) -> String {
        let now = jiff::Timestamp::from_nanosecond(self.clock.wall().into())
            .unwrap()
            .to_string();
        self.advance(Duration::from_millis(2));
        now
    }

    pub fn cut_power(&self) {
        for disk in self.disks.iter().chain([&self.state]) {
            disk.cut_power(&self.rng);
        }
    }
}
