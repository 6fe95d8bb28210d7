//! How far a copy may run ahead of the stores.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, RwLock};
use std::time::Duration;

use annal_env::{Threads, Work};
use annal_fs::FileSystem;
use annal_sim::{Driver, Op, World};

const MIB: usize = 1 << 20;

fn with_a_bucket() -> World {
    let mut world = World::new(1, 1, 1);
    world.memory_bytes = 512 * MIB;
    world.disks[0].is_bucket.store(true, Relaxed);
    world
}

/// Makes each pack take this long, and returns the size of the largest that a copy then leaves.
fn largest_pack_mib(
    world: &World,
    driver: &mut Driver,
    pack_time: Duration,
    bytes: usize,
) -> usize {
    let before = world.disks[0].files();
    world.set_drag(pack_time);
    driver.save("/copy", &world.rng.noise(bytes)).unwrap();
    let files = world.disks[0].files();
    let new_packs = files
        .iter()
        .filter(|(name, _)| name.starts_with("pack/") && !before.contains_key(*name));
    new_packs
        .map(|(_, pack)| (pack.len() + MIB / 2) / MIB)
        .max()
        .unwrap()
}

#[test]
fn packs_grow_and_shrink_with_the_speed_of_the_stores() {
    let world = with_a_bucket();
    let driver = &mut world.mount().driver;
    let slow = Duration::from_secs(1);
    assert_eq!(largest_pack_mib(&world, driver, slow, 6 * MIB), 1);
    assert_eq!(
        largest_pack_mib(&world, driver, Duration::from_millis(1), 30 * MIB),
        21
    );
    largest_pack_mib(&world, driver, slow * 20, 24 * MIB);
    assert_eq!(largest_pack_mib(&world, driver, slow, 6 * MIB), 1);
}

#[test]
fn only_a_sync_beside_a_copy_shortens_the_backlog_and_only_for_a_while() {
    let mut world = World::new(1, 1, 1);
    world.memory_bytes = 512 * MIB;
    let mut process = world.mount();
    let driver = &mut process.driver;
    let pack_time = Duration::from_millis(20);
    driver.save("/notes", &[1; 4096]).unwrap();
    driver.files.sync().unwrap();
    assert!(largest_pack_mib(&world, driver, pack_time, 22 * MIB) > 15);

    let mut copier = Driver::new(driver.files.clone());
    process
        .life
        .interrupt_after(0, move || copier.save("/other", &[2; 1 << 16]).unwrap());
    driver.files.sync().unwrap();
    assert!(largest_pack_mib(&world, driver, pack_time, 22 * MIB) < 5);

    world.advance(Duration::from_secs(3));
    assert!(largest_pack_mib(&world, driver, pack_time, 40 * MIB) > 15);
}

/// Work that is spawned, such as the storing of a pack, starts only while the gate is not locked.
#[derive(Default)]
struct Gated {
    gate: Arc<RwLock<()>>,
}

impl Threads for Gated {
    fn spawn(&self, work: Work<'static>) {
        let gate = self.gate.clone();
        std::thread::spawn(move || {
            drop(gate.read());
            work();
        });
    }

    fn run_all(&self, works: Vec<Work>) {
        for work in works {
            work();
        }
    }

    fn sleep(&self, span: Duration) {
        std::thread::sleep(span);
    }
}

#[test]
fn a_copy_waits_for_a_slow_store_and_a_small_write_does_not() {
    let threads = Arc::new(Gated::default());
    let world = with_a_bucket().with_threads(threads.clone());
    let mut process = world.mount();
    let mut copier = Driver::new(process.driver.files.clone());
    let written_mib = AtomicUsize::new(0);
    let copy = || {
        let open = Op::Open {
            handle: 0,
            path: "/copy".into(),
            truncate: true,
        };
        copier.apply(&open).unwrap();
        for part in 0..12 {
            // An odd pattern hardly compresses.
            let write = Op::Write {
                handle: 0,
                offset: part * MIB,
                bytes: MIB,
                pattern: 2 * part as u64 + 1,
            };
            copier.apply(&write).unwrap();
            written_mib.fetch_add(1, Relaxed);
        }
    };
    std::thread::scope(|scope| {
        let _stalled = threads.gate.write();
        scope.spawn(copy);
        while written_mib.load(Relaxed) < 2 {
            std::thread::yield_now();
        }
        // A copy that was not held back would go on meanwhile.
        std::thread::sleep(Duration::from_millis(300));
        process.driver.save("/notes", &[1; 4096]).unwrap();
        assert_eq!(written_mib.load(Relaxed), 2);
    });
    assert_eq!(process.driver.read("/copy").unwrap().len(), 12 * MIB);
}
