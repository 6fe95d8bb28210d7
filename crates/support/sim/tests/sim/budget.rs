//! `saves` and `budget` over long times, and erasing older versions by choice.

use std::time::Duration;

use annal_fs::{Errno, FileSystem, Open, Write};
use annal_sim::{Op, Process, Studio, World, for_seeds};
use annal_volume::{Authority, Forgetting, Holder};

const HOUR: Duration = Duration::from_secs(3600);

fn mount_with(world: &World, policy: &str) -> Process {
    let process = world.mount();
    process
        .volume
        .writer()
        .unwrap()
        .set_policy(policy.parse().unwrap(), Authority::Passphrase)
        .unwrap();
    process
}

fn collect(process: &Process) {
    process
        .volume
        .writer()
        .unwrap()
        .collect(&mut |_, _| {})
        .unwrap();
}

/// Changes the start of a file in place, as one save.
fn overwrite(process: &Process, path: &str, bytes: &[u8]) {
    let driver = &process.driver;
    driver
        .at(path, |found| {
            driver
                .files
                .open(&driver.caller, found.node, Open { writing: true })?;
            driver
                .files
                .write(&driver.caller, found.node, 0, bytes, Write::default())?;
            driver.files.release(found.node, true);
            Ok(())
        })
        .unwrap();
}

#[test]
fn a_year_of_a_busy_database_stays_in_the_budget_and_costs_no_document_a_save() {
    const QUOTA_BYTES: u64 = 20 << 20;
    const PAGES_BYTES: usize = 16 << 10;
    let mut world = World::new(1, 1, 1);
    world.memory_bytes = 64 << 20;
    let mut process = world.mount();
    process
        .volume
        .writer()
        .unwrap()
        .set_quota(Some(QUOTA_BYTES), Authority::Passphrase)
        .unwrap();
    process.driver.apply(&Op::Mkdir("/docs".into())).unwrap();
    // One is small enough for `saves`, and so competes with the documents.
    process
        .driver
        .save("/large.db", &world.rng.noise(1_100_000))
        .unwrap();
    process
        .driver
        .save("/small.db", &world.rng.noise(PAGES_BYTES))
        .unwrap();
    let text = |document: usize, day: usize| {
        format!("Document {document}, as of day {day}.\n")
            .repeat(20)
            .into_bytes()
    };
    let mut most_bytes = 0;
    for day in 0..365 {
        for document in 0..3 {
            process
                .driver
                .save(&format!("/docs/{document}"), &text(document, day))
                .unwrap();
        }
        for _ in 0..40 {
            for database in ["/large.db", "/small.db"] {
                overwrite(&process, database, &world.rng.noise(PAGES_BYTES));
            }
            world.advance(Duration::from_secs(5));
        }
        world.idle(&process, 2);
        world.advance(24 * HOUR - Duration::from_secs(202));
        if day % 30 == 4 {
            // Each thinned moment has pages of its own in both databases.
            let thinned_bytes = (day.min(90) + day / 28 + 2) * 2 * (PAGES_BYTES + 1024);
            let history_bytes = process.volume.space_use().unwrap().total.history;
            assert!(
                history_bytes <= QUOTA_BYTES / 10 + thinned_bytes as u64,
                "{history_bytes} on day {day}"
            );
        }
        most_bytes = most_bytes.max(process.volume.status().stored_bytes);
    }
    // The databases have written 478 MB.
    assert!(most_bytes < QUOTA_BYTES / 4 * 3, "{most_bytes}");
    for document in 0..3 {
        for day in 0..365 {
            assert_eq!(
                process
                    .driver
                    .read(&format!("/docs/{document}@@v{}", day + 1)),
                Ok(text(document, day)),
                "day {day}"
            );
        }
    }
    assert!(
        process
            .volume
            .check(false, &mut |_, _| true)
            .unwrap()
            .is_whole()
    );
}

#[test]
fn a_save_is_no_tree_and_ends_with_its_span() {
    let world = World::new(1, 1, 1);
    let mut process = mount_with(&world, "all:1s,saves:2h");
    let driver = &mut process.driver;
    for folder in ["/gone", "/gone/deep", "/.git"] {
        driver.apply(&Op::Mkdir(folder.into())).unwrap();
    }
    let paths = ["/gone/deep/f", "/.git/index", "/f~", "/large"];
    let mut first = String::new();
    for text in ["one", "two"] {
        for path in paths {
            driver
                .save(
                    path,
                    text.repeat(if path == "/large" { 400_000 } else { 200 })
                        .as_bytes(),
                )
                .unwrap();
        }
        first = if first.is_empty() {
            world.moment()
        } else {
            first
        };
    }
    driver.apply(&Op::Unlink("/gone/deep/f".into())).unwrap();
    driver.apply(&Op::Rmdir("/gone/deep".into())).unwrap();
    driver.apply(&Op::Rmdir("/gone".into())).unwrap();
    world.advance(Duration::from_secs(5));
    collect(&process);
    let driver = &process.driver;
    assert_eq!(
        driver.read("/.@@all/gone/deep/f@@v1"),
        Ok("one".repeat(200).into_bytes())
    );
    assert_eq!(
        driver.read("/gone@@all/deep/f"),
        Ok("two".repeat(200).into_bytes())
    );
    for lost in [
        "/gone@@latest",
        "/.git/index@@v1",
        "/f~@@v1",
        "/large@@v1",
        &format!("/.@@{first}"),
    ] {
        assert_eq!(driver.read(lost), Err(Errno::NOENT), "{lost}");
    }

    // What is open stays whole after its span, and nothing else does.
    let open = driver
        .at("/gone@@all/deep/f@@v1", |found| {
            driver
                .files
                .open(&driver.caller, found.node, Open::default())
                .map(|_| found.node)
        })
        .unwrap();
    world.advance(3 * HOUR);
    collect(&process);
    let mut bytes = [0; 600];
    assert_eq!(driver.files.read(open, 0, &mut bytes), Ok(600));
    assert_eq!(bytes, "one".repeat(200).as_bytes());
    assert_eq!(driver.list("/gone@@all"), Err(Errno::NOENT));
}

#[test]
fn a_flood_takes_only_its_own_versions() {
    let mut world = World::new(1, 1, 1);
    world.memory_bytes = 64 << 20;
    let mut process = mount_with(&world, "all:2d,saves:1y,budget:8MiB");
    let old = world.rng.noise(300_000);
    let large = world.rng.noise(1_500_000);
    process.driver.save("/old", &old).unwrap();
    process.driver.save("/old", b"new").unwrap();
    world.advance(8 * 24 * HOUR);
    process.driver.save("/large", &large).unwrap();
    process.driver.save("/large", b"ruined").unwrap();
    for _ in 0..10 {
        process
            .driver
            .save("/flood", &world.rng.noise(2 << 20))
            .unwrap();
    }
    collect(&process);
    assert_eq!(process.driver.read("/large@@v1"), Ok(large));
    let used = process.volume.space_use().unwrap();
    assert!(used.total.history <= 8 << 20, "{used:?}");
    assert_eq!(used.holders[0].0, Holder::Name(b"/flood".into()));

    // Each of these names costs less than the old save does.
    for name in 0..150 {
        process
            .driver
            .save(&format!("/{name}"), &world.rng.noise(100_000))
            .unwrap();
        process
            .driver
            .apply(&Op::Unlink(format!("/{name}")))
            .unwrap();
    }
    collect(&process);
    assert!(process.volume.space_use().unwrap().total.history <= 8 << 20);
    assert_eq!(process.driver.read("/old@@v1"), Ok(old));
    assert!(process.volume.outlook().saves_trimmed_until.is_some());
}

#[test]
fn forgetting_older_versions_takes_only_those_at_any_crash() {
    for_seeds(40, |seed| {
        let world = World::new(seed, 1, 1);
        let life = world.life();
        let process = world.open(&life, 0, World::writer(false)).unwrap();
        let mut studio = Studio::new(&world, &process.volume);
        let mut snapshots = Vec::new();
        for round in 0..6 {
            let branch = if round == 2 {
                studio.branch("main", None)
            } else {
                studio.any_branch()
            };
            studio.work(&branch, 40, |_| true);
            snapshots.push(studio.snapshot(&branch));
        }
        let before = &snapshots[3];
        let files = studio.branches["main"].driver.files.clone();
        let erase = |files: &annal_volume::Files| {
            files.erase(
                &process.driver.caller,
                b"",
                &Forgetting::Before(before.clone()),
                &mut |_, _| {},
            )
        };
        let presents: Vec<_> = studio
            .branches
            .keys()
            .map(|name| (name.clone(), studio.tree(name)))
            .collect();
        life.doom(world.rng.pick(&[30, 300, 100_000]));
        let was_done = erase(&files).is_ok();
        life.kill();
        world.cut_power();

        let process = world.mount();
        if !was_done {
            erase(&process.driver.files).unwrap();
        }
        collect(&process);
        let after = Studio::new(&world, &process.volume);
        for (name, tree) in presents {
            assert_eq!(after.tree(&name), tree, "{name}");
        }
        let mut lost = 0;
        for (at, name) in snapshots.iter().enumerate() {
            let then = &studio.snapshots[name];
            let now = &after.snapshots[name];
            assert!(
                now.iter()
                    .all(|(path, summary)| then.get(path) == Some(summary)),
                "{name} has what it never had"
            );
            assert!(at < 3 || now == then, "{name} has lost something");
            lost += then.len() - now.len();
        }
        assert!(seed != 0 || lost > 0);
        after.verify();
    });
}

#[test]
fn a_save_is_kept_however_its_file_is_hidden_before_it_is_deleted() {
    let world = World::new(1, 1, 1);
    let mut process = mount_with(&world, "all:1s,saves:1d");
    let driver = &mut process.driver;
    for folder in ["/a", "/b", "/c"] {
        driver.apply(&Op::Mkdir(folder.into())).unwrap();
        driver
            .save(&format!("{folder}/f"), folder.as_bytes())
            .unwrap();
    }
    let mut ops = vec![
        Op::Rename("/a".into(), "/.git".into(), annal_fs::Rename::Replace),
        Op::Unlink("/.git/f".into()),
    ];
    ops.extend((0..20).map(|link| Op::Link("/c/f".into(), format!("/c/{link}~"))));
    ops.extend([Op::Unlink("/c/f".into()), Op::Unlink("/b/f".into())]);
    ops.extend((0..20).map(|link| Op::Unlink(format!("/c/{link}~"))));
    driver
        .save(
            "/b/CACHEDIR.TAG",
            b"Signature: 8a477f597d28d172789f06886806bc55",
        )
        .unwrap();
    for op in ops {
        driver.apply(&op).unwrap();
    }
    world.advance(Duration::from_secs(5));
    collect(&process);
    for folder in ["/a", "/b", "/c"] {
        assert_eq!(
            process.driver.read(&format!("{folder}@@all/f@@v1")),
            Ok(folder.into())
        );
    }
    // A longer `all` loses nothing.
    process
        .volume
        .writer()
        .unwrap()
        .set_policy("all:forever".parse().unwrap(), Authority::Passphrase)
        .unwrap();
    world.advance(30 * 24 * HOUR);
    collect(&process);
    assert_eq!(process.driver.read("/a@@all/f@@v1"), Ok("/a".into()));
}
