//! The past goes only by the policy or by a command, whatever fails or is written meanwhile.

use annal_volume::Authority;
use annal_volume::Forgetting;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use annal_fs::{Errno, FileSystem, Rename};
use annal_log::Mode;
use annal_sim::{Driver, Op, Process, Studio, Tree, World, for_seeds};
use annal_volume::{Prefer, Volume};
use parking_lot::Mutex;

fn busy_studio(world: &World) -> (Studio, Arc<annal_sim::Life>) {
    let process = world.mount();
    process
        .volume
        .writer()
        .unwrap()
        .set_policy("all:1s".parse().unwrap(), Authority::Passphrase)
        .unwrap();
    let mut studio = Studio::new(world, &process.volume);
    for _ in 0..6 {
        let branch = studio.any_branch();
        studio.work(&branch, 20, |_| true);
        match (world.rng.below(8), studio.any_snapshot()) {
            (0, _) => _ = studio.snapshot(&branch),
            (1, from) => _ = studio.branch(&branch, from.as_deref()),
            (2, _) if branch != "main" => studio.delete_branch(&branch),
            (3, Some(name)) => {
                studio.snapshots.remove(&name);
                studio
                    .volume
                    .writer()
                    .unwrap()
                    .delete_snapshot(&name, Authority::Passphrase)
                    .unwrap();
            }
            _ => studio.volume.sync().unwrap(),
        }
    }
    world.advance(Duration::from_secs(5));
    (studio, process.life)
}

fn trees(studio: &Studio) -> Vec<(String, Tree)> {
    studio
        .branches
        .iter()
        .map(|(name, bench)| (name.clone(), bench.model.tree()))
        .chain(studio.snapshots.clone())
        .collect()
}

/// Runs `work` in a process that fails or dies, and returns the trees that the next one finds.
fn through_a_crash(
    studio: Studio,
    life: &Arc<annal_sim::Life>,
    work: impl FnOnce(&Studio),
) -> Studio {
    let world = studio.world.clone();
    studio.volume.sync().unwrap();
    life.failures
        .store(world.rng.pick(&[0, 0, 10, 80]), Relaxed);
    life.doom(world.rng.pick(&[20, 150, 1000]));
    work(&studio);
    life.kill();
    drop(studio);
    world.cut_power();
    // A reader, which finishes nothing, must not see half of a large change either.
    let reader = Studio::new(
        &world,
        &world
            .elsewhere()
            .open(&world.life(), 0, Mode::Read)
            .unwrap()
            .volume,
    );
    let after = Studio::new(&world, &world.mount().volume);
    assert_eq!(trees(&reader), trees(&after));
    after.volume.tick(); // A store that missed a write catches up.
    after.verify();
    after
}

#[test]
fn a_collection_that_fails_or_dies_loses_nothing() {
    for_seeds(60, |seed| {
        let world = if seed % 4 == 0 {
            World::new(seed, 3, 2)
        } else {
            World::new(seed, 1, 1)
        };
        for _ in 0..3 {
            let (studio, life) = busy_studio(&world);
            let before = trees(&studio);
            let after = through_a_crash(studio, &life, |studio| {
                _ = studio.volume.writer().unwrap().collect(&mut |_, _| {})
            });
            assert_eq!(trees(&after), before);
            after.volume.close().unwrap();
        }
    });
}

/// The scripts write a dozen patterns over and over, so most of what they write is a chunk that has
/// just become garbage.
#[test]
fn writers_may_reuse_what_is_being_collected() {
    for_seeds(60, |seed| {
        let world = World::new(seed, 1, 1);
        let studio = Arc::new(Mutex::new(busy_studio(&world).0));
        let volume = studio.lock().volume.clone();
        for _ in 0..3 {
            let shared = studio.clone();
            let rng = world.rng.clone();
            let odds = world.rng.pick(&[10, 60]);
            let meanwhile = move || {
                let studio = &mut *shared.lock();
                let branch = studio.any_branch();
                let world = studio.world.clone();
                match (rng.below(odds * 12), studio.any_snapshot()) {
                    (0..10, _) => studio.work(&branch, 3, |_| true),
                    (10, _) => _ = studio.snapshot(&branch),
                    (11, Some(snapshot)) => {
                        studio
                            .restore(&branch, &format!("/.@@{snapshot}"), None)
                            .unwrap();
                        assert_eq!(studio.tree(&branch), studio.snapshots[&snapshot]);
                        studio.bench(&branch).learn(&world);
                    }
                    _ => {}
                }
            };
            world
                .interleaving(meanwhile, || {
                    volume.writer().unwrap().collect(&mut |_, _| {})
                })
                .unwrap();
            studio.lock().verify();
            world.advance(Duration::from_secs(5));
        }
        volume.close().unwrap();
        assert_eq!(
            trees(&Studio::new(&world, &world.elsewhere().mount().volume)),
            trees(&studio.lock())
        );
    });
}

/// Runs a routine collection, beside a writer if `is_busy`, and counts the rows that it goes
/// through.
fn routine_steps(world: &World, volume: &Arc<Volume>, is_busy: bool) -> u64 {
    let steps = Arc::new(AtomicU64::new(0));
    let mut writer = Driver::on_branch(volume, "main").unwrap();
    writer.save("/busy", b"before").unwrap();
    world.advance(Duration::from_secs(100));
    let counted = steps.clone();
    let meanwhile = move || {
        if counted.fetch_add(1, Relaxed).is_multiple_of(8) && is_busy {
            writer.apply(&Op::Chmod("/busy".into(), 0o600)).unwrap();
        }
    };
    world
        .interleaving(meanwhile, || volume.writer().unwrap().collect_if_due())
        .unwrap();
    volume.tick(); // Levels are merged.
    steps.load(Relaxed)
}

#[test]
fn names_that_are_long_gone_do_not_hold_up_a_collection_and_all_get_their_turn() {
    const NAMES: u64 = 6000;
    const SAVES: u64 = 4000;
    let mut world = World::new(1, 1, 1);
    world.memory_bytes = 8 << 20;
    let Process {
        volume, mut driver, ..
    } = world.mount();
    volume
        .writer()
        .unwrap()
        .set_policy("all:1s".parse().unwrap(), Authority::Passphrase)
        .unwrap();
    for path in (0..NAMES).map(|number| format!("/{number}")) {
        driver
            .save(&path, b"")
            .and_then(|()| driver.apply(&Op::Unlink(path)))
            .unwrap();
    }
    routine_steps(&world, &volume, false);
    let whole = routine_steps(&world, &volume, false);
    assert!(whole > 2 * NAMES, "{whole}");
    // These lie all over the table, and expire only once no collection goes through all of it.
    volume
        .writer()
        .unwrap()
        .set_policy("all:1d".parse().unwrap(), Authority::Passphrase)
        .unwrap();
    for number in 0..SAVES {
        driver
            .save(&format!("/{}", number % 100), b"again")
            .unwrap();
    }
    volume.writer().unwrap().collect(&mut |_, _| {}).unwrap();
    volume
        .writer()
        .unwrap()
        .set_policy("all:1s".parse().unwrap(), Authority::Passphrase)
        .unwrap();
    let busy: Vec<u64> = (0..16)
        .map(|_| routine_steps(&world, &volume, true))
        .collect();
    assert!(
        busy[8..].iter().all(|steps| *steps < whole / 2),
        "{busy:?} of {whole}"
    );
    let after = routine_steps(&world, &volume, false);
    assert!(after < whole + SAVES, "{after} of {whole}");
    let versions = driver
        .files
        .names()
        .versions(&driver.caller, b"/0")
        .unwrap();
    assert_eq!(
        versions
            .iter()
            .map(|version| version.number)
            .collect::<Vec<_>>(),
        [1 + SAVES / 100]
    );
}

/// Wherever a name's events are cut into parts, its last file may turn out to be a temporary.
#[test]
fn a_temporary_takes_no_thinned_versions_along() {
    for (lives, saves) in (1..12).flat_map(|lives| [(lives, 1), (lives, 2)]) {
        let mut world = World::new(1, 1, 1);
        world.memory_bytes = 40_000;
        let Process {
            volume, mut driver, ..
        } = world.mount();
        volume
            .writer()
            .unwrap()
            .set_policy("all:1s".parse().unwrap(), Authority::Passphrase)
            .unwrap();
        for _ in 1..saves {
            driver.save("/tmp", b"first").unwrap();
        }
        for _ in 0..lives {
            driver
                .save("/tmp", b"old")
                .and_then(|()| driver.apply(&Op::Unlink("/tmp".into())))
                .unwrap();
        }
        driver.save("/tmp", b"new").unwrap();
        driver
            .apply(&Op::Rename("/tmp".into(), "/f".into(), Rename::Replace))
            .unwrap();
        world.advance(Duration::from_secs(100));
        volume.writer().unwrap().collect(&mut |_, _| {}).unwrap();
        assert_eq!(
            driver.read("/f@@v1").as_deref(),
            Ok(&b"new"[..]),
            "{lives} {saves}"
        );
    }
}

#[test]
fn a_restore_or_merge_that_dies_is_whole_or_absent() {
    for_seeds(24, |seed| {
        let mut world = World::new(seed, 1, 1);
        world.memory_bytes = 40_000; // Every few steps bring a checkpoint.
        let (mut studio, life) = busy_studio(&world);
        let other = studio.branch("main", None);
        studio.work(&other, 80, |_| true);
        let before = studio.tree("main");
        let after = studio.tree(&other);
        let crashed = through_a_crash(studio, &life, |studio| match seed % 2 {
            0 => _ = studio.restore("main", &format!("/.@@{other}"), None),
            _ => _ = studio.merge("main", &other, Some(Prefer::Theirs)),
        });
        let digests = |tree: &Tree| {
            tree.iter()
                .map(|(path, summary)| (path.clone(), summary.digest))
                .collect::<Vec<_>>()
        };
        assert!(
            [&before, &after]
                .map(digests)
                .contains(&digests(&crashed.tree("main")))
        );
        crashed.merge("main", &other, Some(Prefer::Theirs)).unwrap();
        assert_eq!(digests(&crashed.tree("main")), digests(&after));
    });
}

#[test]
fn forgetting_takes_the_path_and_nothing_else() {
    for_seeds(60, |seed| {
        let world = World::new(seed, 1, 1);
        let (mut studio, life) = busy_studio(&world);
        let keeps_present = seed % 3 == 0;
        studio
            .bench("main")
            .driver
            .apply(&Op::Mkdir("/draft".into()))
            .unwrap();
        for round in 0..4u8 {
            let branch = if round < 2 {
                "main".into()
            } else {
                studio.any_branch()
            };
            let mut secret = vec![0; 300_000];
            fastrand::Rng::with_seed(round.into()).fill(&mut secret);
            let driver = &mut studio.bench(&branch).driver;
            if round == 1 {
                driver
                    .apply(&Op::Rename(
                        "/draft".into(),
                        "/secret".into(),
                        annal_fs::Rename::Replace,
                    ))
                    .unwrap();
            }
            let _ = driver.save(if round == 0 { "/draft/x" } else { "/secret/x" }, &secret);
            studio.bench(&branch).learn(&world);
            studio.snapshot(&branch);
            studio.branch(&branch, None);
        }
        let before = trees(&studio);
        let erase = |studio: &Studio| {
            let driver = &studio.branches["main"].driver;
            driver.files.erase(
                &driver.caller,
                b"/secret",
                &forgetting(keeps_present),
                &mut |_, _| {},
            )
        };
        studio.volume.sync().unwrap();
        let failures = world.rng.pick(&[0, 0, 10]);
        life.failures.store(failures, Relaxed);
        life.doom(world.rng.pick(&[20, 300, 3000]));
        let _ = erase(&studio);
        life.kill();
        world.cut_power();
        let after = Studio::new(&world, &world.mount().volume);
        // A crash leaves all of it or none. An error may leave it deleted and not yet erased.
        if trees(&after) == before
            || (failures > 0
                && after.branches["main"]
                    .driver
                    .list("/secret@@")
                    .is_ok_and(|_| !keeps_present))
            || (failures > 0 && keeps_present)
        {
            assert_eq!(erase(&after).unwrap().unfinished, None);
        }
        after
            .volume
            .writer()
            .unwrap()
            .collect(&mut |_, _| {})
            .unwrap();
        let after = Studio::new(&world, &after.volume);
        after.verify();
        let mut expected = before;
        for (_, tree) in expected
            .iter_mut()
            .filter(|(name, _)| !(keeps_present && after.branches.contains_key(name)))
        {
            tree.retain(|path, _| !path.starts_with("/secret") && !path.starts_with("/draft"));
        }
        assert_eq!(trees(&after), expected);
        let driver = &after.branches["main"].driver;
        assert_eq!(driver.read("/.@@all/secret/x@@v1"), Err(Errno::NOENT));
        assert_eq!(
            driver
                .list("/.@@all")
                .unwrap()
                .iter()
                .filter(|name| name.len() > 1)
                .count(),
            usize::from(keeps_present)
        );
    });
}

#[test]
fn a_folder_without_history_keeps_only_snapshots() {
    for_seeds(40, |seed| {
        let world = World::new(seed, 1, 1);
        let mut studio = Studio::new(&world, &world.mount().volume);
        let mut moments = Vec::new();
        for _ in 0..30 {
            studio.work("main", 8, |_| true);
            moments.push((world.moment(), studio.branches["main"].model.tree()));
            let driver = &studio.branches["main"].driver;
            let folder = world.rng.pick(&["/a", "/b", "/a/b"]);
            match world.rng.below(8) {
                choice @ 0..3 => {
                    _ = driver.files.tools().set_history(
                        &driver.caller,
                        folder.as_bytes(),
                        choice > 0,
                        None,
                        Authority::Passphrase,
                    )
                }
                3 => _ = studio.snapshot("main"),
                4 => {
                    _ = studio
                        .volume
                        .writer()
                        .unwrap()
                        .collect(&mut |_, _| {})
                        .unwrap()
                }
                5 => _ = studio.branch("main", None),
                _ => {}
            }
        }
        studio.verify();
        for (moment, tree) in moments {
            for (path, summary) in &tree {
                let found = studio.branches["main"]
                    .driver
                    .digest(&format!("/.@@{moment}{path}"));
                let is_off = found == Err(Errno::NODATA) && path.len() > 2;
                assert!(
                    is_off || found == Ok((summary.kind, summary.digest)),
                    "{path} at {moment}: {found:?}"
                );
            }
        }
    });
}

/// Any path, after any renames and links on any branch. What has never been near it stays, and all
/// still opens.
#[test]
fn forgetting_anything_leaves_every_tree_sound() {
    for_seeds(100, |seed| {
        let world = World::new(seed, 1, 1);
        let (mut studio, _) = busy_studio(&world);
        for bench in studio.branches.values_mut() {
            bench.close_all();
        }
        let before = trees(&studio);
        let path = world.rng.pick(&["/a", "/b", "/a/b"]);
        let keeps_present = seed % 3 == 0;
        let driver = &studio.branches["main"].driver;
        let Ok(done) = driver.files.erase(
            &driver.caller,
            path.as_bytes(),
            &forgetting(keeps_present),
            &mut |_, _| {},
        ) else {
            return;
        };
        assert_eq!(done.unfinished, None);
        let after = Studio::new(&world, &studio.volume);
        after.verify();
        for ((name, old), (_, new)) in before.iter().zip(trees(&after)) {
            assert!(
                new.iter()
                    .all(|(path, what)| old.get(path).is_some_and(|old| old.digest == what.digest)),
                "in {name}"
            );
            let is_there = |own: &&String| {
                own.strip_prefix(path)
                    .is_none_or(|rest| !rest.is_empty() && !rest.starts_with('/'))
            };
            match after.branches.contains_key(name) {
                true if keeps_present => assert_eq!(&new, old),
                true if name == "main" => assert!(new.keys().eq(old.keys().filter(is_there))),
                true => assert!(!new.contains_key(path)),
                false => {}
            }
        }
    });
}

#[test]
fn retention_goes_on_while_a_forget_waits_for_a_copy() {
    let world = World::with_disks(0, vec![Arc::default(), Arc::default()], 1, 1);
    let mut process = world.mount();
    let copy = annal_volume::StoreChange::AddCopy(world.store(1, &process.life));
    process
        .volume
        .writer()
        .unwrap()
        .change_stores(copy, Authority::Passphrase, &mut |_, _| {})
        .unwrap();
    process
        .volume
        .writer()
        .unwrap()
        .set_policy("all:1h".parse().unwrap(), Authority::Passphrase)
        .unwrap();
    for (path, text) in [("/secret", b"0"), ("/f", b"1"), ("/f", b"2")] {
        process.driver.save(path, text).unwrap();
        world.idle(&process, 1);
    }
    process.life.cut_off(vec![world.disks[1].clone()]);
    let forgotten = process.driver.files.erase(
        &process.driver.caller,
        b"/secret",
        &Forgetting::Everything,
        &mut |_, _| {},
    );
    assert!(forgotten.unwrap().unfinished.is_some());
    for _ in 0..30 {
        world.advance(Duration::from_secs(300));
        world.idle(&process, 2);
    }
    assert_eq!(process.driver.list("/f@@").unwrap().len(), 1);
}

#[test]
fn a_forget_that_is_tried_again_after_a_failure_leaves_no_pack_behind() {
    for_seeds(150, |seed| {
        let world = World::new(0, 1, 1);
        let mut process = world.mount();
        process
            .driver
            .save(
                "/secret",
                &(0..9000)
                    .map(|_| world.rng.below(256) as u8)
                    .collect::<Vec<_>>(),
            )
            .unwrap();
        process
            .volume
            .writer()
            .unwrap()
            .collect(&mut |_, _| {})
            .unwrap();
        let life = process.life.clone();
        let disks = world.disks.clone();
        process
            .life
            .interrupt_after(seed * 2, move || life.cut_off(disks));
        let forget = || {
            process.driver.files.erase(
                &process.driver.caller,
                b"/secret",
                &Forgetting::Everything,
                &mut |_, _| {},
            )
        };
        let _it_may_fail = forget();
        process.life.interrupt_after(0, || ());
        process.life.cut_off(Vec::new());
        world.idle(&process, 4);
        let _it_may_be_done = forget();
        assert_eq!(
            process
                .volume
                .writer()
                .unwrap()
                .collect(&mut |_, _| {})
                .unwrap()
                .unfinished,
            None
        );
        world.idle(&process, 20);
        assert_eq!(
            world.disks[0]
                .files()
                .keys()
                .find(|name| name.starts_with("pack/")),
            None
        );
    });
}

#[test]
fn forgetting_the_past_beside_a_writer_leaves_only_versions_that_were_written() {
    let mut process = World::new(0, 1, 1).mount();
    process.driver.save("/db", &[7; 60_000]).unwrap();
    let writer = annal_sim::Driver::new(process.driver.files.clone());
    let node = process.driver.at("/db", |db| Ok(db.node)).unwrap();
    writer
        .files
        .open(&writer.caller, node, annal_fs::Open { writing: true })
        .unwrap();
    let write = move |offset| {
        writer
            .files
            .write(&writer.caller, node, offset, b"x", Default::default())
            .unwrap()
    };
    write(10_000);
    // A server's clients send their last changes here.
    process
        .volume
        .writer()
        .unwrap()
        .set_quiesce(Box::new(move |_| {
            write(20_000);
            Box::new(())
        }));
    process
        .driver
        .files
        .erase(
            &process.driver.caller,
            b"/db",
            &Forgetting::Past,
            &mut |_, _| {},
        )
        .unwrap();
    let sevens = |version: &String| {
        process
            .driver
            .read(&format!("/db@@/{version}"))
            .unwrap()
            .iter()
            .filter(|byte| **byte == 7)
            .count()
    };
    assert_eq!(
        process
            .driver
            .list("/db@@")
            .unwrap()
            .iter()
            .map(sevens)
            .collect::<Vec<_>>(),
        [59_998]
    );
}

fn forgetting(keeps_present: bool) -> Forgetting {
    if keeps_present {
        Forgetting::Past
    } else {
        Forgetting::Everything
    }
}
