//! The alarm, for damage that takes days.

use std::time::Duration;

use annal_sim::{Process, World};
use annal_volume::Authority;

const DAY: Duration = Duration::from_secs(86_400);

fn text(file: usize, draft: usize) -> Vec<u8> {
    // The first is too large for `saves`.
    format!("Draft {draft} of letter {file}.\n")
        .repeat(if file == 0 { 60_000 } else { 30 })
        .into_bytes()
}

fn has_alarm(process: &Process) -> bool {
    process.volume.outlook().alarm.is_some()
}

#[test]
fn slow_damage_leaves_each_last_good_version_and_pauses_thinning() {
    let world = World::new(1, 1, 1);
    let mut process = world.mount();
    process
        .volume
        .writer()
        .unwrap()
        .set_policy("all:1h".parse().unwrap(), Authority::Passphrase)
        .unwrap();
    for file in 0..12 {
        assert!(!has_alarm(&process));
        for draft in 1..=2 {
            process
                .driver
                .save(&format!("/{file}"), &text(file, draft))
                .unwrap();
        }
        process
            .driver
            .save(&format!("/{file}"), &world.rng.noise(2000))
            .unwrap();
        world.idle(&process, 2);
        world.advance(DAY / 2);
        world.idle(&process, 2);
        process.volume.close().unwrap();
        process = world.mount();
    }
    let mut files = Vec::new();
    let listed = process.volume.ruined_files(&mut |file| {
        files.push(file);
        true
    });
    assert_eq!((listed, files.len()), (Ok(()), 12));

    // Clearing it takes a week without the passphrase, however old the versions are by then.
    world.advance(30 * DAY);
    world.idle(&process, 2);
    process
        .volume
        .writer()
        .unwrap()
        .clear_alarm(Authority::Account)
        .unwrap();
    assert!(!has_alarm(&process));
    world.advance(6 * DAY);
    world.idle(&process, 4);
    for file in &files {
        let path = String::from_utf8(file.path.clone()).unwrap();
        assert_eq!(
            process.driver.read(&format!("{path}@@v{}", file.version)),
            Ok(text(path[1..].parse().unwrap(), 2))
        );
    }
    world.advance(2 * DAY);
    world.idle(&process, 70);
    assert!(process.driver.read("/0@@v2").is_err());
}

#[test]
fn files_that_become_noise_now_and_then_raise_none() {
    let world = World::new(1, 1, 1);
    let mut process = world.mount();
    for file in 1..40 {
        process
            .driver
            .save(&format!("/{file}"), &text(file, 1))
            .unwrap();
        process
            .driver
            .save(&format!("/{file}"), &world.rng.noise(2000))
            .unwrap();
        world.idle(&process, 2);
        world.advance(2 * DAY);
    }
    assert!(!has_alarm(&process));
}
