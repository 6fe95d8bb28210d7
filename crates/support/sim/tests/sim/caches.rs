//! What is read ahead, and what stays in memory.

use std::time::Duration;

use annal_fs::FileSystem;
use annal_sim::{Op, Process, World};

fn noise(bytes: usize, seed: u64) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut noise);
    noise
}

fn remounted(memory_bytes: usize, fill: impl FnOnce(&mut Process)) -> (World, Process) {
    let mut world = World::new(1, 1, 1);
    world.memory_bytes = memory_bytes;
    let mut process = world.mount();
    fill(&mut process);
    process.volume.close().unwrap();
    let process = world.mount();
    (world, process)
}

#[test]
fn readahead_serves_regular_readers_of_slow_stores_only() {
    const PAGE: usize = 4096;
    let content = noise(24 << 20, 1);
    let sequential: Vec<usize> = (0..content.len() / PAGE).collect();
    let strided: Vec<usize> = sequential.iter().copied().step_by(40).collect();
    let random = fastrand::Rng::with_seed(1).choose_multiple(0..sequential.len(), 500);
    for (pages, is_slow, is_foreseen) in [
        (&sequential, true, true),
        (&strided, true, true),
        (&random, true, false),
        (&sequential, false, false),
    ] {
        let (world, process) = remounted(64 << 20, |process| {
            process.driver.save("/f", &content).unwrap()
        });
        world.set_drag(Duration::from_millis(is_slow.into()));
        let node = process.driver.at("/f", |found| Ok(found.node)).unwrap();
        let mut page = [0; PAGE];
        for offset in pages.iter().map(|page| page * PAGE) {
            process
                .driver
                .files
                .read(node, offset as u64, &mut page)
                .unwrap();
            assert_eq!(page, content[offset..offset + PAGE]);
        }
        let counts = process.volume.status().readahead;
        let used = counts.fetched_bytes - counts.wasted_bytes;
        let read = (pages.len() * PAGE) as u64;
        assert!(
            if is_foreseen {
                used > read * 9 / 10 && counts.wasted_bytes < read / 20
            } else {
                counts.fetched_bytes < read / 20
            },
            "{counts:?}"
        );
    }
}

#[test]
fn a_walk_over_small_files_is_read_ahead_and_a_stop_is_counted() {
    let (world, process) = remounted(64 << 20, |process| {
        for file in 0..300 {
            process
                .driver
                .save(&format!("/{file}"), &noise(2000, file))
                .unwrap();
        }
    });
    world.set_drag(Duration::from_millis(1));
    let read = |file: u64| {
        assert_eq!(
            process.driver.read(&format!("/{file}")).unwrap(),
            noise(2000, file)
        )
    };
    (0..10).for_each(read);
    assert!(process.volume.status().readahead.wasted_bytes > 10 * 2000);
    (10..300).for_each(read);
    let counts = process.volume.status().readahead;
    assert!(
        counts.fetched_bytes - counts.wasted_bytes > 140 * 2000,
        "{counts:?}"
    );
}

#[test]
fn one_long_scan_does_not_flush_the_cache() {
    let (world, process) = remounted(24 << 20, |process| {
        for folder in 0..400 {
            process
                .driver
                .apply(&Op::Mkdir(format!("/{folder}")))
                .unwrap();
            for file in 0..100 {
                process
                    .driver
                    .save(&format!("/{folder}/{file}"), &noise(250, file))
                    .unwrap();
            }
        }
    });
    let calls_for = |folders: std::ops::Range<usize>| {
        world.advance(Duration::from_secs(2));
        let before = process.life.calls();
        for folder in folders {
            assert_eq!(
                process.driver.list(&format!("/{folder}")).unwrap().len(),
                100
            );
        }
        process.life.calls() - before
    };
    let cold = calls_for(0..5);
    let warm = calls_for(0..5);
    let scan = calls_for(5..400);
    let again = calls_for(0..5);
    assert!(
        warm == 0 && again <= cold / 5,
        "{cold} cold, {warm} warm, {again} after a scan"
    );
    assert!(calls_for(5..400) > scan / 2, "the scan must not fit");
}

#[test]
fn a_store_that_hangs_holds_up_only_the_request_that_needs_it() {
    const FILES: usize = 3000;
    let fill = |process: &mut Process| {
        for n in 0..FILES {
            process.driver.save(&format!("/{n}"), b"x").unwrap();
        }
    };
    let (world, process) = remounted(64 << 20, fill);
    process.volume.close().unwrap();
    let (world, slow) = (world.elsewhere(), world.life());
    let store = world.store(0, &slow);
    let mut process = world
        .open_with(&world.life(), 0, |open| {
            open.env = annal_env::Env::system();
            open.stores = vec![store.clone()];
            open.connect = std::sync::Arc::new(move |_| store.clone());
        })
        .unwrap();
    process.driver.save("/near", b"at hand").unwrap();
    let (outcome, outcomes) = std::sync::mpsc::channel();
    for n in 0..60 {
        let other = annal_sim::Driver::new(process.driver.files.clone());
        let outcome = outcome.clone();
        slow.interrupt_after(0, move || {
            let (done, is_done) = std::sync::mpsc::channel();
            std::thread::spawn(move || done.send(other.read("/near")));
            outcome
                .send(is_done.recv_timeout(Duration::from_secs(60)))
                .unwrap();
        });
        let path = format!("/{}", n * FILES / 60);
        match n % 3 {
            0 => assert_eq!(process.driver.read(&path).unwrap(), b"x"),
            1 => process.driver.save(&path, b"y").unwrap(),
            _ => process
                .driver
                .apply(&Op::Mkdir(format!("{path}d")))
                .unwrap(),
        }
    }
    let outcomes: Vec<_> = outcomes.try_iter().collect();
    assert!(
        outcomes.len() > 10
            && outcomes
                .iter()
                .all(|read| *read == Ok(Ok(b"at hand".to_vec()))),
        "{outcomes:?}"
    );
    assert_eq!(process.driver.list("/").unwrap().len(), FILES + 21);
}
