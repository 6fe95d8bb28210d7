//! The real code on several threads, under schedules that `shuttle` chooses.
//!
//! `cargo test --workspace --features annal-sim/shuttle --test schedules` runs them. A seed fixes
//! the schedule too, so `ANNAL_SEED` replays a failure. A deadlock fails like a wrong result.

use annal_volume::Authority;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use annal_client::{Options, Remote};
use annal_env::{Threads, Work};
use annal_fs::{Errno, FileSystem, Rename};
use annal_server::{Claim, Served};
use annal_sim::{Driver, Op, Process, World, for_seeds};
use annal_volume::{Selection, Volume};
use annal_wire::Attachment;
use shuttle::scheduler::{RandomScheduler, Scheduler};
use shuttle::thread;

struct Scheduled;

impl Threads for Scheduled {
    fn spawn(&self, work: Work<'static>) {
        thread::spawn(work);
    }

    fn run_all(&self, works: Vec<Work>) {
        thread::scope(|scope| {
            for work in works {
                scope.spawn(work);
            }
        });
    }

    fn sleep(&self, _: Duration) {
        thread::yield_now();
    }
}

/// Lets a thread run for a while, since a race often needs one to stand still while another does
/// a whole flush. A fresh choice at each of thousands of steps would almost never do that.
struct InBursts {
    choices: RandomScheduler,
    rng: fastrand::Rng,
    mean_burst: usize,
}

impl Scheduler for InBursts {
    fn new_execution(&mut self) -> Option<shuttle::scheduler::Schedule> {
        self.choices.new_execution()
    }

    fn next_task(
        &mut self,
        runnable: &[&shuttle::scheduler::Task],
        current: Option<shuttle::scheduler::TaskId>,
        is_yielding: bool,
    ) -> Option<shuttle::scheduler::TaskId> {
        let can_go_on = runnable.iter().any(|task| Some(task.id()) == current);
        if can_go_on && !is_yielding && self.rng.usize(..self.mean_burst) != 0 {
            return current;
        }
        self.choices.next_task(runnable, current, is_yielding)
    }

    fn next_u64(&mut self) -> u64 {
        self.choices.next_u64()
    }
}

/// Runs `test` on a new volume, under one schedule for each seed.
fn for_schedules(count: u64, test: fn(&World)) {
    for_seeds(count, |seed| {
        let mut config = shuttle::Config::new();
        config.stack_size = 1 << 20;
        config.max_steps = shuttle::MaxSteps::FailAfter(20_000_000);
        config.failure_persistence = shuttle::FailurePersistence::None;
        config.silence_warnings = true;
        let scheduler = InBursts {
            choices: RandomScheduler::new_from_seed(seed, 1),
            rng: fastrand::Rng::with_seed(seed),
            mean_burst: [2, 10, 50, 400][seed as usize % 4],
        };
        shuttle::Runner::new(scheduler, config)
            .run(move || test(&World::new(seed, 1, 1).with_threads(Arc::new(Scheduled))));
    });
}

fn side_by_side<const N: usize>(works: [&(dyn Fn() + Sync); N]) {
    Scheduled.run_all(
        works
            .into_iter()
            .map(|work| Box::new(work) as Work)
            .collect(),
    );
}

fn driver(volume: &Arc<Volume>, branch: &str) -> Driver {
    Driver::on_branch(volume, branch).unwrap()
}

fn add_branch(process: &Process, name: &str) {
    let Driver { files, caller, .. } = &process.driver;
    files
        .tools()
        .create_branch(caller, name, None, None)
        .unwrap();
}

/// The same for the same number, and long enough not to be kept in a row.
fn content(number: u64, bytes: usize) -> Vec<u8> {
    let mut content = vec![0; bytes];
    fastrand::Rng::with_seed(number).fill(&mut content);
    content
}

fn crash(world: &World, process: &Process) -> Process {
    process.life.kill();
    world.cut_power();
    world.mount()
}

fn require_whole(volume: &Volume) {
    let report = volume.check(false, &mut |_, _| true).unwrap();
    assert!(report.is_whole(), "{report:?}");
}

#[test]
fn what_a_sync_has_acknowledged_is_stored_whoever_flushed_it() {
    for_schedules(200, |world| {
        let process = world.mount();
        add_branch(&process, "side");
        process.volume.sync().unwrap();
        let acknowledged = parking_lot::Mutex::new(Vec::new());
        let last = 1 + world.rng.below(6);
        let write = |branch: &'static str, first: u64| {
            let mut driver = driver(&process.volume, branch);
            for number in first..first + 2 {
                let saved = driver.save(&format!("/{number}"), &content(number, 6000));
                if saved.is_ok() && process.volume.sync().is_ok() {
                    let mut acknowledged = acknowledged.lock();
                    acknowledged.push((branch, number));
                    if acknowledged.len() == last {
                        process.life.kill();
                    }
                }
            }
        };
        side_by_side([&|| write("main", 0), &|| write("main", 2), &|| {
            write("side", 4)
        }]);
        let after = crash(world, &process);
        assert!(acknowledged.lock().len() >= last);
        for (branch, number) in acknowledged.into_inner() {
            let found = driver(&after.volume, branch).read(&format!("/{number}"));
            assert!(found == Ok(content(number, 6000)), "{number} on {branch}");
        }
        require_whole(&after.volume);
    });
}

#[test]
fn a_checkpoint_hides_no_row_from_readers_or_from_recovery() {
    for_schedules(60, |world| {
        let mut world = world.clone();
        world.memory_bytes = 150_000;
        let mut process = world.mount();
        process.driver.save("/f", &content(0, 500)).unwrap();
        let replace = || {
            let mut driver = driver(&process.volume, "main");
            for number in 1..=20 {
                driver.save("/new", &content(number, 500)).unwrap();
                driver
                    .apply(&Op::Rename("/new".into(), "/f".into(), Rename::Replace))
                    .unwrap();
            }
        };
        let read = || {
            let driver = driver(&process.volume, "main");
            for _ in 0..10 {
                assert_eq!(driver.at("/f", |found| Ok(found.size)), Ok(500));
                assert!(driver.read("/f@@v1") == Ok(content(0, 500)));
            }
        };
        side_by_side([&replace, &read, &|| world.idle(&process, 6)]);
        process.volume.sync().unwrap();
        let after = crash(&world, &process);
        for number in 0..=20 {
            let found = after.driver.read(&format!("/f@@v{}", number + 1));
            assert!(found == Ok(content(number, 500)), "version {number}");
        }
        require_whole(&after.volume);
    });
}

#[test]
fn a_collection_keeps_content_that_is_written_again_or_held_meanwhile() {
    for_schedules(60, |world| {
        let mut process = world.mount();
        let volume = process.volume.clone();
        let writer = volume.writer().unwrap();
        writer
            .set_policy("all:0s".parse().unwrap(), Authority::Passphrase)
            .unwrap();
        for (path, number) in [("/garbage", 1), ("/doomed", 2)] {
            process.driver.save(path, &content(number, 30_000)).unwrap();
        }
        process
            .driver
            .apply(&Op::Unlink("/garbage".into()))
            .unwrap();
        volume.sync().unwrap();
        world.advance(Duration::from_secs(5));
        let collect = || {
            writer.collect(&mut |_, _| {}).unwrap();
        };
        let write_again = || {
            driver(&volume, "main")
                .save("/again", &content(1, 30_000))
                .unwrap()
        };
        let snapshot_and_delete = || {
            let mut driver = driver(&volume, "main");
            driver.files.tools().create_snapshot("s").unwrap();
            driver.apply(&Op::Unlink("/doomed".into())).unwrap();
        };
        side_by_side([&collect, &write_again, &snapshot_and_delete]);
        volume.sync().unwrap();
        let after = crash(world, &process);
        assert!(after.driver.read("/again") == Ok(content(1, 30_000)));
        assert!(after.driver.read("/doomed@@s") == Ok(content(2, 30_000)));
        require_whole(&after.volume);
    });
}

#[test]
fn large_transactions_on_two_branches_are_each_whole_or_absent() {
    const FILES: usize = 12;
    for_schedules(60, |world| {
        let mut process = world.mount();
        let paths = || (0..FILES).map(|number| format!("/d/{number}"));
        process.driver.apply(&Op::Mkdir("/d".into())).unwrap();
        for path in paths() {
            process.driver.save(&path, b"old").unwrap();
        }
        process.driver.files.tools().create_snapshot("old").unwrap();
        for path in paths() {
            process.driver.save(&path, b"new").unwrap();
        }
        add_branch(&process, "side");
        add_branch(&process, "third");
        let volume = &process.volume;
        let restore = |branch| {
            let Driver { files, caller, .. } = &driver(volume, branch);
            let source = (files.names(), &b"/d@@old"[..]);
            files
                .tools()
                .restore(caller, source, None, &Selection::default(), &mut |_| true)
                .is_ok()
        };
        let old_files = |driver: &Driver, moment: &str| {
            let is_old = |path: &String| driver.read(&format!("{moment}{path}")).unwrap() == b"old";
            paths().filter(is_old).count()
        };
        let go_on_and_crash = || {
            let mut third = driver(volume, "third");
            third.save("/meanwhile", b"saved").unwrap();
            volume.writer().unwrap().collect(&mut |_, _| {}).unwrap();
            driver(volume, "main")
                .files
                .tools()
                .create_snapshot("during")
                .unwrap();
            volume.sync().unwrap();
            process.life.kill();
        };
        let restore_one = |branch| assert!(restore(branch) || process.life.is_dead());
        side_by_side([
            &|| restore_one("main"),
            &|| restore_one("side"),
            &go_on_and_crash,
        ]);
        let after = crash(world, &process);
        for (branch, moment) in [("main", ""), ("side", ""), ("main", "/.@@during")] {
            let old = old_files(&driver(&after.volume, branch), moment);
            assert!(old == 0 || old == FILES, "{old} on {branch}{moment}");
        }
        let third = driver(&after.volume, "third");
        assert_eq!(third.read("/meanwhile").unwrap(), b"saved");
        assert_eq!(old_files(&third, ""), 0);
        require_whole(&after.volume);
    });
}

/// A client, with a thread for each direction of its connection.
fn connect(world: &World, served: &Arc<Served>) -> Arc<Remote> {
    let remote = Remote::new(Options {
        env: world.env(),
        memory_bytes: 64 << 20,
        disk: None,
        timeout: Duration::from_secs(120),
        marker: None,
        shown_owner: Some((0, 0)),
        is_resident: false,
    });
    let claim = Claim::Keeper((0, 0), "client".into());
    let (connection, welcome) = served
        .connect(&claim, &Attachment::default(), remote.session())
        .unwrap();
    let number = remote.connected(welcome).unwrap();
    let client = remote.clone();
    let server = connection.clone();
    thread::spawn(move || {
        while let Some(frame) = client.next_frame(number, true) {
            server.receive(&frame);
        }
    });
    let client = remote.clone();
    thread::spawn(move || {
        while let Some(frame) = connection.next_frame(true) {
            assert!(client.receive(&frame));
        }
        client.disconnected(number);
    });
    remote
}

#[test]
fn leases_let_one_client_make_a_name_and_show_it_to_the_other() {
    for_schedules(100, |world| {
        let process = world.mount();
        let served = Served::new(process.volume.clone(), 64 << 20);
        let clients = [connect(world, &served), connect(world, &served)];
        let winners = parking_lot::Mutex::new(Vec::new());
        let has_ended = [AtomicBool::new(false), AtomicBool::new(false)];
        let work = |own: usize| {
            let mut driver = Driver::new(clients[own].clone());
            driver.knows_holes = false;
            for round in 0..3 {
                let path = format!("/{round}");
                match driver.apply(&Op::Symlink(path.clone(), own.to_string())) {
                    Ok(()) => winners.lock().push((path, own)),
                    Err(errno) => {
                        assert_eq!(errno, Errno::EXIST);
                        assert_eq!(
                            driver.read(&path).unwrap(),
                            (1 - own).to_string().as_bytes()
                        );
                    }
                }
            }
            driver.files.sync().unwrap();
            has_ended[own].store(true, Relaxed);
        };
        // Some leases are kept for a few milliseconds. None may lapse, so the clock stops early.
        let keep_time = || {
            let end = world.elapsed() + annal_wire::LEASE_TERM / 2;
            while !has_ended.iter().all(|has_ended| has_ended.load(Relaxed)) {
                if world.elapsed() < end {
                    world.advance(Duration::from_micros(200));
                }
                for client in &clients {
                    client.tick();
                }
                thread::yield_now();
            }
        };
        side_by_side([&|| work(0), &|| work(1), &keep_time]);
        for client in &clients {
            client.leave();
        }
        let winners = winners.into_inner();
        assert_eq!(winners.len(), 3, "{winners:?}");
        for (path, winner) in winners {
            assert_eq!(
                process.driver.read(&path).unwrap(),
                winner.to_string().as_bytes()
            );
        }
    });
}
