//! What has reached a locked copy can be read back, whoever has every key.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use annal_env::WallNanos;
use annal_log::Mode;
use annal_sim::{Process, Studio, Tree, World, for_seeds, garble};
use annal_store::{AsOf, Store, Versions};
use annal_volume::{Authority, Forgetting, Health, StoreChange};

const HOUR: Duration = Duration::from_secs(3600);
const SPAN: Duration = Duration::from_secs(12 * 3600);

fn with_locked_copy(world: &World) -> Process {
    let process = world.mount();
    let writer = process.volume.writer().unwrap();
    writer
        .set_policy("all:1s".parse().unwrap(), Authority::Passphrase)
        .unwrap();
    writer
        .change_stores(
            StoreChange::AddCopy(world.locked(&process.life, SPAN)),
            Authority::Passphrase,
            &mut |_, _| {},
        )
        .unwrap();
    process
}

fn now(world: &World) -> WallNanos {
    world.vault(&world.life()).clock().unwrap()
}

fn open_as_of(world: &World, time: WallNanos) -> annal_volume::Result<Process> {
    let life = world.life();
    world.elsewhere().open_with(&life, 0, |open| {
        open.stores = vec![Arc::new(AsOf::new(world.vault(&life), time, None))];
        open.mode = Mode::Read;
    })
}

/// Does one thing that the bucket's keys allow, to the objects whose names start so.
fn tamper(world: &World, prefix: &str) {
    let rng = &world.rng;
    let vault = world.vault(&world.life());
    let versions = vault.versions(prefix).unwrap();
    if versions.is_empty() {
        return;
    }
    let version = rng.pick(&versions);
    let mut bytes = vault
        .read_version(&rng.pick(&versions), 0..u64::MAX)
        .unwrap_or_default()
        .to_vec();
    match rng.below(5) {
        0 => vault.delete(&version.name).unwrap(),
        1 => vault.put(&version.name, &[&bytes]).unwrap(),
        2 if !bytes.is_empty() => {
            garble(rng, &mut bytes);
            vault.put(&version.name, &[&bytes]).unwrap();
        }
        3 => _ = vault.extend_lock(&version, now(world) + rng.pick(&[1, 1 << 55])),
        _ => _ = vault.delete_version(&version),
    }
}

/// With the passphrase, these make records and labels that pass every check.
fn forge(world: &World) {
    let life = world.life();
    let heir = world.elsewhere().open_with(&life, 0, |open| {
        open.stores = vec![world.vault(&life)];
        open.mode = World::writer(true);
    });
    if let Ok(mut heir) = heir {
        let _ = heir.driver.save("/a", b"forged");
        let _ =
            heir.driver
                .files
                .erase(&heir.driver.caller, b"", &Forgetting::Past, &mut |_, _| {});
        let _ = if world.rng.one_in(2) {
            heir.volume.log().destroy().map(drop).is_ok()
        } else {
            heir.volume.close().is_ok()
        };
    }
}

#[test]
fn each_state_can_be_read_for_a_span_whatever_is_done_afterwards() {
    for_seeds(24, |seed| {
        let world = World::new(seed, 1, 1);
        let rng = &world.rng;
        let mut process = with_locked_copy(&world);
        process
            .driver
            .save("/unchanged", &rng.noise(60_000))
            .unwrap();
        let mut states: Vec<(WallNanos, Tree)> = Vec::new();
        for _ in 0..30 {
            let mut studio = Studio::new(&world, &process.volume);
            studio.work("main", 6, |_| true);
            studio.bench("main").close_all();
            drop(studio);
            process.volume.sync().unwrap();
            // The attack may begin long before it is noticed.
            tamper(&world, rng.pick(&["pack/", "run/"]));
            world.advance(HOUR);
            if rng.one_in(6) {
                process.life.failures.store(20, Relaxed);
                process.life.doom(300);
                world.idle(&process, 2);
                process.life.kill();
                world.cut_power();
                world.set_clock_error(rng.pick(&[0, 0, -400_000, 400_000]));
                process = world.mount();
            }
            world.idle(&process, 2);
            states.push((now(&world), process.driver.tree("").unwrap()));
            world.advance(Duration::from_secs(1));
        }
        assert_eq!(process.volume.status().health, Health::Ok);

        let _ = process.driver.files.erase(
            &process.driver.caller,
            b"/unchanged",
            &Forgetting::Everything,
            &mut |_, _| {},
        );
        process.volume.close().unwrap();
        forge(&world);
        world.disks[0].wipe();
        world.advance(HOUR * rng.below(10) as u32);
        for _ in 0..50 {
            tamper(&world, "");
        }
        let vault = world.vault(&world.life());
        for version in vault.versions("").unwrap() {
            let _ = vault.delete_version(&version);
        }

        let oldest = now(&world) - SPAN.as_nanos() as WallNanos;
        states.retain(|(time, _)| *time > oldest);
        assert!(!states.is_empty());
        for (time, tree) in states {
            let reader = open_as_of(&world, time).unwrap();
            assert_eq!(reader.driver.tree(""), Ok(tree));
            assert!(
                reader
                    .volume
                    .check(false, &mut |_, _| true)
                    .unwrap()
                    .is_whole()
            );
        }
    });
}

#[test]
fn churn_is_not_locked_in_and_what_has_expired_is_deleted() {
    let world = World::new(1, 1, 1);
    let mut process = with_locked_copy(&world);
    let start = now(&world);
    let held_bytes = || {
        world
            .vault(&world.life())
            .versions("")
            .unwrap()
            .iter()
            .filter_map(|version| version.bytes)
            .sum::<u64>()
    };
    for _ in 0..60 * 6 {
        process.driver.save("/f", &world.rng.noise(50_000)).unwrap();
        world.advance(HOUR / 6);
        world.idle(&process, 2);
    }
    // It has two of each hour's six versions at most, for a span and a half.
    assert!(
        (500_000..2_500_000).contains(&held_bytes()),
        "{}",
        held_bytes()
    );
    let error = open_as_of(&world, start).err().unwrap().to_string();
    assert!(
        error.contains("the oldest state that it has is from"),
        "{error}"
    );
}

#[test]
fn a_lock_that_is_about_to_end_is_told_of_and_renewed() {
    let world = World::new(1, 1, 1);
    with_locked_copy(&world).volume.close().unwrap();
    let problem = || {
        world
            .open(&world.life(), 0, Mode::Read)
            .unwrap()
            .volume
            .status()
            .problem
    };
    world.advance(SPAN / 2);
    assert_eq!(problem(), None);
    world.advance(SPAN / 2);
    assert!(problem().unwrap().contains("the lock on vault ends at"));
    world.advance(SPAN);
    assert!(problem().unwrap().contains("the lock on vault ended at"));
    world.idle(&world.mount(), 1);
    assert_eq!(problem(), None);
}
