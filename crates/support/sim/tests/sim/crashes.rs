//! Power cuts, kills, failing calls and damage. After each, the volume must be as it was at one
//! moment, no earlier than the last sync and, while nothing failed, no more than 5 s old; or else
//! say `EIO`.

use std::sync::atomic::Ordering::Relaxed;

use annal_fs::Errno;
use annal_log::Mode;
use annal_sim::{Story, World, for_seeds};

fn live_and_die(story: &mut Story) {
    let world = story.world.clone();
    let rng = story.world.rng.clone();
    // Recovery itself is interrupted, too.
    while rng.one_in(3) {
        let life = world.life();
        life.doom(150);
        life.failures.store(rng.pick(&[0, 20]), Relaxed);
        let process = world.open(&life, 0, World::writer(false)).ok();
        life.kill();
        story.crash(process);
    }
    let mut process = world.mount();
    story.recognise(&process);
    let failures = rng.pick(&[0, 0, 5, 50]);
    process.life.failures.store(failures, Relaxed);
    process.life.doom(rng.pick(&[30, 300, 1500]));
    story.work(&mut process, 80, failures > 0);
    if rng.one_in(3) && process.volume.close().is_ok() {
        story.all_is_durable();
    }
    story.crash(Some(process));
}

/// Ends in a clean volume, and then damages it.
fn finish(story: &mut Story) {
    let world = story.world.clone();
    let rng = story.world.rng.clone();
    let mut process = world.mount();
    story.recognise(&process);
    let report = process.volume.check(false, &mut |_, _| true).unwrap();
    assert!(report.is_whole(), "{report:?}");
    story.work(&mut process, 20, false);
    let closed = rng.one_in(2);
    if closed {
        process.volume.close().unwrap();
    } else {
        world.idle(&process, 10);
    }
    process.life.kill();
    let before = world.disks[0].files();
    let name = world.disks[0].rot(&rng, |_| true).unwrap();
    // Losing the end of the journal is a rollback, which only a machine that has seen it can tell.
    let shortened = name.starts_with("journal/")
        && world.disks[0].files().get(&name).map(Vec::len) != Some(before[&name].len());
    let reader = if shortened {
        world.clone()
    } else {
        world.elsewhere()
    };
    let Ok(process) = reader.open(&world.life(), 0, Mode::Read) else {
        return assert!(
            name.starts_with("run/") || shortened || (name.starts_with("journal/") && !closed),
            "{name} must be survivable"
        );
    };
    match process.driver.tree("") {
        Ok(tree) => assert_eq!(tree, story.latest(), "after damage to {name}"),
        Err(errno) => {
            assert_eq!(errno, Errno::IO);
            assert!(
                !process
                    .volume
                    .check(false, &mut |_, _| true)
                    .unwrap()
                    .is_whole(),
                "check misses damage to {name}"
            );
        }
    }
}
fn simulate(world: World) {
    let mut story = Story::new(world);
    for _ in 0..4 {
        live_and_die(&mut story);
    }
    finish(&mut story);
}

#[test]
fn every_crash_leaves_one_recent_moment() {
    for_seeds(300, |seed| simulate(World::new(seed, 1, 1)));
}

#[test]
fn a_pause_in_the_changes_stores_them() {
    let world = World::new(0, 1, 1);
    let mut process = world.mount();
    for text in ["one", "two", "three"] {
        process.driver.save("/f", text.as_bytes()).unwrap();
        process.volume.flush_if_quiet();
        assert_ne!(process.volume.status().pending_bytes, 0, "it is still busy");
    }
    process.volume.flush_if_quiet();
    process.life.kill();
    world.cut_power();
    drop(process);
    assert_eq!(world.mount().driver.read("/f").unwrap(), b"three");
}

/// Each of these is a sync that the folder store makes. The simulation must fail without it.
#[test]
fn a_removed_sync_is_caught() {
    for removed in [
        (false, "journal/"),
        (false, "staging/"),
        (true, "journal"),
        (true, "pack"),
        (true, "run"),
    ] {
        let fails = |seed| {
            let world = World::new(seed, 1, 1);
            *world.disks[0].ignored_syncs.lock() = Some(removed);
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| simulate(world))).is_err()
        };
        assert!((0..30).any(fails), "{removed:?}");
    }
}
