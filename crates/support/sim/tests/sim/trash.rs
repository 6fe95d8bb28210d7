//! Without a passphrase, nothing is lost within a week.

use std::sync::Arc;
use std::time::Duration;

use annal_log::Mode;
use annal_sim::{Op, Process, Studio, Tree, World, for_seeds};
use annal_volume::{Authority, StoreChange, TrashKind};

const DAY: Duration = Duration::from_secs(86_400);

/// Does one thing that a script of the user's could, whether or not it is refused.
fn vandalise(world: &World, process: &mut Process) {
    let rng = &world.rng;
    let volume = process.volume.clone();
    let writer = volume.writer().unwrap();
    let driver = &mut process.driver;
    let tools = driver.files.tools();
    let names = volume.snapshots().into_iter().map(|snapshot| snapshot.name);
    let name = rng.pick(
        &names
            .chain(
                volume
                    .branches()
                    .unwrap()
                    .into_iter()
                    .map(|branch| branch.name),
            )
            .collect::<Vec<_>>(),
    );
    let path = rng.pick(
        &driver
            .tree("")
            .unwrap()
            .into_keys()
            .chain([String::new()])
            .collect::<Vec<_>>(),
    );
    let account = Authority::Account;
    match rng.below(13) {
        0 => _ = writer.delete_snapshot(&name, account),
        1 => _ = writer.delete_branch(&name, account),
        2 => {
            let policy = rng.pick(&[
                "all:0s",
                "all:1s,budget:1MiB",
                "all:forever,budget:0.01%",
                "saves:1s,last:1",
                "all:forever,budget:4MiB",
            ]);
            writer.set_policy(policy.parse().unwrap(), account).unwrap();
        }
        3 => {
            _ = writer
                .set_quota(rng.pick(&[Some(1 << 20), None, None]), account)
                .unwrap()
        }
        4 => {
            _ = tools.set_history(
                &driver.caller,
                path.as_bytes(),
                true,
                rng.pick(&[None, Some("*")]),
                account,
            )
        }
        5 => {
            for _ in 0..4 {
                let _ = driver.save("/flood", &rng.noise(rng.pick(&[900_000, 1_200_000])));
            }
            let _ = driver.apply(&Op::Unlink("/flood".into()));
        }
        6 | 7 if path.is_empty() => {}
        6 => _ = driver.save(&path, b"ruined"),
        7 => _ = driver.apply(&Op::Unlink(path)),
        8 => {
            // The name of what has been deleted is taken, and deleted again.
            for info in volume
                .trash()
                .unwrap()
                .iter()
                .filter(|info| info.kind == TrashKind::Snapshot)
                .take(1)
            {
                let _ = tools.create_snapshot(&info.name);
                let _ = writer.delete_snapshot(&info.name, account);
            }
        }
        9 => {
            let trash = volume.trash().unwrap();
            if !trash.is_empty() {
                let _ =
                    writer.restore_from_trash(rng.pick(&trash).id, None, account, &mut |_, _| {});
            }
        }
        10 => _ = writer.clear_alarm(account).unwrap(),
        _ => _ = writer.collect(&mut |_, _| {}).unwrap(),
    }
}

#[test]
fn a_script_loses_nothing_within_a_week_and_then_has_its_way() {
    for_seeds(10, |seed| {
        let mut world = World::new(seed, 1, 1);
        world.memory_bytes = 64 << 20;
        let mut process = world.mount();
        let policy = "all:2d,hourly:14d,saves:1y,budget:4MiB".parse().unwrap();
        process
            .volume
            .writer()
            .unwrap()
            .set_policy(policy, Authority::Passphrase)
            .unwrap();
        let mut studio = Studio::new(&world, &process.volume);
        let mut hours = Vec::new();
        for round in 0..5 {
            let branch = if round % 2 == 1 {
                studio.branch("main", None)
            } else {
                "main".into()
            };
            studio.work(&branch, 25, |_| true);
            studio.bench(&branch).close_all();
            studio.snapshot(&branch);
            hours.push((world.moment(), studio.tree("main")));
            world.advance(DAY / 24);
        }
        let mut named: Vec<Tree> = studio.snapshots.values().cloned().collect();
        named.extend(
            studio
                .branches
                .keys()
                .filter(|name| *name != "main")
                .map(|name| studio.tree(name)),
        );
        drop(studio);
        for draft in ["first", "second", "third"] {
            process
                .driver
                .save("/essay", draft.repeat(100).as_bytes())
                .unwrap();
        }
        process.volume.sync().unwrap();

        for _ in 0..40 {
            vandalise(&world, &mut process);
            world.advance(DAY / 7);
            world.idle(&process, 2);
            if world.rng.one_in(12) {
                process.life.kill();
                world.cut_power();
                process = world.mount();
            }
        }
        for (moment, tree) in &hours {
            assert_eq!(
                process.driver.tree(&format!("/.@@{moment}")).as_ref(),
                Ok(tree),
                "at {moment}"
            );
        }
        assert_eq!(
            process.driver.read("/essay@@v1"),
            Ok("first".repeat(100).into_bytes())
        );
        process.volume.close().unwrap();

        let later = world.copy(seed);
        let process = world.mount();
        let writer = process.volume.writer().unwrap();
        for info in process.volume.trash().unwrap() {
            if matches!(info.kind, TrashKind::Snapshot | TrashKind::Branch) {
                writer
                    .restore_from_trash(
                        info.id,
                        Some(&format!("back-{}", info.id.0)),
                        Authority::Account,
                        &mut |_, _| {},
                    )
                    .unwrap();
            }
        }
        let found = Studio::new(&world, &process.volume);
        let branches = found.branches.keys().map(|name| found.tree(name));
        let trees: Vec<Tree> = found.snapshots.values().cloned().chain(branches).collect();
        assert!(named.iter().all(|tree| trees.contains(tree)));
        found.verify();

        let process = later.mount();
        later.advance(8 * DAY);
        later.idle(&process, 3);
        assert!(process.volume.trash().unwrap().is_empty());
        assert!(
            process
                .volume
                .check(false, &mut |_, _| true)
                .unwrap()
                .is_whole()
        );
    });
}

#[test]
fn history_goes_off_after_its_week() {
    let world = World::new(1, 1, 1);
    let mut process = world.mount();
    process.driver.apply(&Op::Mkdir("/d".into())).unwrap();
    let is_kept = |process: &mut Process| {
        process.driver.save("/d/f", b"x").unwrap();
        let moment = world.moment();
        process.driver.save("/d/f", b"y").unwrap();
        process.driver.read(&format!("/.@@{moment}/d/f")).is_ok()
    };
    let mut kept = Vec::new();
    for _ in 0..9 {
        // Giving the order again does not put it off.
        process
            .driver
            .files
            .tools()
            .set_history(
                &process.driver.caller,
                b"/d",
                true,
                None,
                Authority::Account,
            )
            .unwrap();
        world.idle(&process, 2);
        kept.push(is_kept(&mut process));
        world.advance(DAY);
    }
    assert_eq!(
        kept,
        [true, true, true, true, true, true, true, false, false]
    );
}

#[test]
fn the_first_stores_still_open_after_any_changes_to_the_list() {
    for_seeds(60, |seed| {
        let (count, need) = [(1, 1), (2, 1), (3, 2), (4, 2), (3, 3)][seed as usize % 5];
        let world = World::with_disks(seed, (0..10).map(|_| Arc::default()).collect(), count, need);
        let rng = &world.rng;
        let mut process = world.mount();
        let content = rng.noise(50_000);
        process.driver.save("/f", &content).unwrap();
        process.driver.save("/f", b"ruined").unwrap();
        process.volume.sync().unwrap();
        let mut changed = 0;
        for _ in 0..12 {
            let location = rng.pick(&process.volume.status().stores).location;
            let store = world.store(rng.below(10), &process.life);
            let need = rng.pick(&[None, None, Some(1), Some(2), Some(3), Some(4)]);
            let change = match rng.below(7) {
                0 | 1 => StoreChange::Add { store, need },
                2..=4 => StoreChange::Remove { location, need },
                5 => StoreChange::Replace { location, store },
                _ => StoreChange::Need(1 + rng.below(4)),
            };
            let writer = process.volume.writer().unwrap();
            changed += usize::from(
                writer
                    .change_stores(change, Authority::Account, &mut |_, _| {})
                    .is_ok(),
            );
            writer.collect(&mut |_, _| {}).unwrap();
            assert_eq!(process.driver.read("/f@@v1").as_ref(), Ok(&content));
        }
        assert!(seed >= 5 || changed > 0);
        process.volume.close().unwrap();

        // The script could delete whatever it has added.
        for disk in &world.disks[count..] {
            disk.wipe();
        }
        let has_it = |disk| {
            world
                .elsewhere()
                .open(&world.life(), disk, Mode::Read)
                .is_ok_and(|reader| reader.driver.read("/f@@v1").as_ref() == Ok(&content))
        };
        assert!((0..count).any(has_it));
    });
}

#[test]
fn a_removal_that_fails_late_still_guards_the_store() {
    let world = World::with_disks(1, (0..3).map(|_| Arc::default()).collect(), 1, 1);
    let process = world.mount();
    let store = |disk| world.store(disk, &process.life);
    let change = |change| {
        process
            .volume
            .writer()
            .unwrap()
            .change_stores(change, Authority::Account, &mut |_, _| {})
    };
    change(StoreChange::AddCopy(store(1))).unwrap();
    change(StoreChange::Add {
        store: store(2),
        need: None,
    })
    .unwrap();
    process.life.cut_off(vec![world.disks[1].clone()]);
    assert!(
        change(StoreChange::Remove {
            location: "0".into(),
            need: None
        })
        .is_err()
    );
    process.life.cut_off(Vec::new());
    change(StoreChange::Remove {
        location: "1".into(),
        need: None,
    })
    .unwrap();
    for disk in [0, 1] {
        let error = change(StoreChange::Add {
            store: store(disk),
            need: None,
        })
        .unwrap_err();
        assert!(error.to_string().contains("only safe copy"), "{error}");
    }
}
