//! Generated operations give the same results, trees, past trees and versions as the model.

use annal_volume::Authority;
use std::time::Duration;

use annal_fs::Kind;
use annal_sim::{Driver, Model, Script, World, for_seeds};

#[test]
fn agrees_with_the_model() {
    for_seeds(100, |seed| {
        let world = World::new(seed, 1, 1);
        let rng = &world.rng;
        let mut process = world.mount();
        let mut model = Model::default();
        let mut past = Vec::new();
        let mut script = if seed % 25 == 0 {
            Script::new(rng).with_large_files()
        } else {
            Script::new(rng)
        };
        let thins = seed % 2 == 1;
        // In one of these the moments expire, and in the other the budget takes them.
        let keeps_saves = thins && seed % 8 > 3 && seed % 25 != 0;
        let has_budget = keeps_saves && seed % 8 == 7;
        let policy = match (keeps_saves, has_budget) {
            (false, _) => "all:4s",
            (true, false) => "all:4s,saves:1y",
            (true, true) => "all:2d,saves:1y,budget:6MiB",
        };
        if thins {
            process
                .volume
                .writer()
                .unwrap()
                .set_policy(policy.parse().unwrap(), Authority::Passphrase)
                .unwrap();
        }
        for _ in 0..250 {
            let op = script.next(&model);
            model.now = world.elapsed();
            assert_eq!(process.driver.apply(&op), model.apply(&op), "{op:?}");
            let moment = world.moment();
            match rng.below(100) {
                0..6 if !thins => past.push((moment, model.tree())),
                0 => {
                    let name = format!("kept-{}", past.len());
                    process.driver.files.tools().create_snapshot(&name).unwrap();
                    model.settle_all();
                    past.push((name, model.tree()));
                }
                6..9 => assert_eq!(process.driver.tree(""), Ok(model.tree()), "after {op:?}"),
                9..13 => process.volume.sync().unwrap(),
                13..17 => {
                    world.advance(Duration::from_secs(3));
                    model.now = world.elapsed();
                    process.volume.tick();
                    model.tick();
                }
                17 => {
                    process.volume.close().unwrap();
                    model.close_all();
                    process = if rng.one_in(2) {
                        world.mount()
                    } else {
                        world.elsewhere().mount()
                    };
                }
                _ => {}
            }
        }
        process.volume.close().unwrap();
        model.close_all();
        let mut process = world.mount();
        assert_eq!(process.driver.tree(""), Ok(model.tree()));
        if has_budget {
            flood(&mut process, &world);
        }
        if thins {
            world.idle(&process, 70);
        }
        for (moment, tree) in past {
            assert_eq!(
                process.driver.tree(&format!("/.@@{moment}")),
                Ok(tree),
                "at {moment}"
            );
        }
        if thins {
            process
                .volume
                .writer()
                .unwrap()
                .collect(&mut |_, _| {})
                .unwrap();
            check_numbers(&process.driver, &model, keeps_saves);
            let history_bytes = process.volume.space_use().unwrap().total.history;
            assert!(!has_budget || history_bytes < 7 << 20, "{history_bytes}");
            assert!(process.volume.outlook().moments_since.is_some());
        } else {
            check_versions(&process.driver, &model);
        }
        assert!(
            process
                .volume
                .check(false, &mut |_, _| true)
                .unwrap()
                .is_whole()
        );
    });
}

fn check_versions(driver: &Driver, model: &Model) {
    let versions = model.versions();
    for (path, expected) in &versions {
        let listed = driver
            .files
            .names()
            .versions(&driver.caller, path.as_bytes())
            .unwrap_or_else(|error| panic!("{path}: {error}"));
        let opened = listed.iter().map(|version| {
            let path = String::from_utf8(version.path.clone().unwrap()).unwrap();
            driver
                .digest(&path)
                .unwrap_or_else(|error| panic!("{path}: {error}"))
        });
        // A link that is itself the old version is rewritten to stay at its moment.
        let comparable = |(kind, digest)| (kind, if kind == Kind::Symlink { 0 } else { digest });
        let expected: Vec<_> = expected.iter().copied().map(comparable).collect();
        assert_eq!(
            opened.map(comparable).collect::<Vec<_>>(),
            expected,
            "{path}"
        );
    }
    let top: Vec<&str> = versions
        .keys()
        .filter_map(|path| path[1..].split_once('/').map_or(Some(&path[1..]), |_| None))
        .collect();
    assert_eq!(driver.list("/.@@all").unwrap(), top);
}

/// What is left after thinning has the numbers that it always had, and includes the present.
fn check_numbers(driver: &Driver, model: &Model, keeps_saves: bool) {
    for (path, expected) in &model.versions() {
        let listed = driver
            .files
            .names()
            .versions(&driver.caller, path.as_bytes())
            .unwrap_or_default();
        for version in &listed {
            let opened = driver
                .digest(&String::from_utf8(version.path.clone().unwrap()).unwrap())
                .unwrap();
            let expected = expected[version.number as usize - 1];
            assert!(
                opened == expected || (opened.0, expected.0) == (Kind::Symlink, Kind::Symlink),
                "{path}: {version:?}"
            );
        }
        for number in model.saves(path).into_iter().filter(|_| keeps_saves) {
            assert!(
                listed.iter().any(|version| version.number == number),
                "{path} lacks v{number}"
            );
        }
        if model.tree().contains_key(path) {
            assert_eq!(
                listed.last().map(|last| last.number as usize),
                Some(expected.len()),
                "{path}"
            );
        }
    }
}

/// Writes twice the budget over one file, in the folder that trees leave out.
fn flood(process: &mut annal_sim::Process, world: &World) {
    process
        .driver
        .apply(&annal_sim::Op::Mkdir("/ballast".into()))
        .unwrap();
    for _ in 0..12 {
        let size = world.rng.pick(&[1_000_000, 1_100_000]);
        process
            .driver
            .save("/ballast/flood", &world.rng.noise(size))
            .unwrap();
    }
}
