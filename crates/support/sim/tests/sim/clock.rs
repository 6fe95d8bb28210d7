//! Sequence numbers order, and clock times only name.

use annal_volume::Authority;
use std::time::Duration;

use annal_sim::World;

#[test]
fn a_wrong_clock_neither_reorders_nor_hides_versions() {
    let world = World::new(1, 1, 1);
    let mut driver = world.mount().driver;
    let mut moments = Vec::new();
    for (text, error_seconds) in [
        ("1", 0),
        ("2", 1_000_000_000),
        ("3", 0),
        ("4", 0),
        ("5", -1),
    ] {
        world.set_clock_error(error_seconds);
        world.advance(Duration::from_secs(60));
        driver.save("/f", text.as_bytes()).unwrap();
        moments.push(world.moment());
    }
    let read =
        |moment: &str| String::from_utf8(driver.read(&format!("/f@@{moment}")).unwrap()).unwrap();
    assert_eq!(
        ["v1", "v2", "v3", "v4", "v5", "0s"].map(read),
        ["1", "2", "3", "4", "5", "5"]
    );
    assert_eq!([0, 2, 3].map(|at| read(&moments[at])), ["1", "3", "4"]);
    world.set_clock_error(-1_000_000_000);
    driver.save("/f", b"6").unwrap();
    world.set_clock_error(0);
    assert_eq!(driver.read(&format!("/f@@{}", moments[2])).unwrap(), b"3");
}

#[test]
fn a_wrong_clock_expires_nothing() {
    for (error_seconds, remounts) in [
        (3 * 86_400, false),
        (3 * 86_400, true),
        (400 * 86_400, true),
        (-1_000_000_000, false),
        (-1_000_000_000, true),
    ] {
        let world = World::new(1, 1, 1);
        let mut process = world.mount();
        process
            .volume
            .writer()
            .unwrap()
            .set_policy("all:1d".parse().unwrap(), Authority::Passphrase)
            .unwrap();
        let save = |process: &mut annal_sim::Process, text: &str| {
            process.driver.save("/f", text.as_bytes()).unwrap();
            world.idle(process, 2);
            process
                .volume
                .writer()
                .unwrap()
                .collect(&mut |_, _| {})
                .unwrap();
        };
        for text in ["1", "2"].iter() {
            save(&mut process, text);
        }
        if remounts {
            process.volume.close().unwrap();
        }
        world.set_clock_error(error_seconds);
        if remounts {
            process = world.mount();
        }
        for text in ["3", "4"].iter() {
            save(&mut process, text);
        }
        assert!(process.volume.status().retention_paused.is_some());
        world.set_clock_error(0);
        save(&mut process, "5");
        assert_eq!(process.volume.status().retention_paused, None);
        let numbers = |process: &annal_sim::Process| -> Vec<u64> {
            process
                .driver
                .files
                .names()
                .versions(&process.driver.caller, b"/f")
                .unwrap()
                .iter()
                .map(|version| version.number)
                .collect()
        };
        assert_eq!(numbers(&process), [1, 2, 3, 4, 5]);
        // What the wrong clock dated expires in its turn.
        world.advance(Duration::from_secs(2 * 86_400));
        save(&mut process, "6");
        assert_eq!(numbers(&process), [5, 6]);
    }
}

#[test]
fn a_volume_that_was_made_in_the_future_expires_its_past_once_that_is_put_right() {
    let world = World::new(1, 1, 1);
    world.set_clock_error(3 * 365 * 86_400);
    let mut process = world.mount();
    process.volume.writer().unwrap().trust_clock().unwrap();
    process
        .volume
        .writer()
        .unwrap()
        .set_policy("all:1h".parse().unwrap(), Authority::Passphrase)
        .unwrap();
    let mut save = |text: &[u8]| {
        process.driver.save("/f", text).unwrap();
        world.idle(&process, 2);
    };
    save(b"1");
    world.set_clock_error(0);
    save(b"2");
    save(b"3");
    process.volume.writer().unwrap().trust_clock().unwrap();
    world.advance(Duration::from_secs(7200));
    process
        .volume
        .writer()
        .unwrap()
        .collect(&mut |_, _| {})
        .unwrap();
    assert_eq!(process.driver.list("/f@@").unwrap().len(), 1);
}

const DAY: Duration = Duration::from_secs(86_400);

/// Opens the volume for a moment, saves, and collects. Returns how many versions and branches there
/// are then.
fn visit(world: &World) -> (usize, usize) {
    let mut process = world.mount();
    process
        .driver
        .save("/f", &world.elapsed().as_nanos().to_le_bytes())
        .unwrap();
    world.idle(&process, 2);
    process
        .volume
        .writer()
        .unwrap()
        .collect(&mut |_, _| {})
        .unwrap();
    let found = (
        process.driver.list("/f@@").unwrap().len(),
        process.volume.branches().unwrap().len(),
    );
    process.volume.close().unwrap();
    found
}

fn world_that_keeps(policy: &str) -> World {
    let world = World::new(1, 1, 1);
    let process = world.mount();
    process
        .volume
        .writer()
        .unwrap()
        .set_policy(policy.parse().unwrap(), Authority::Passphrase)
        .unwrap();
    process
        .driver
        .files
        .tools()
        .create_branch(&process.driver.caller, "job", None, Some(2 * DAY))
        .unwrap();
    process.volume.close().unwrap();
    world
}

#[test]
fn a_clock_that_is_wrong_in_several_ways_in_turn_expires_nothing() {
    let world = world_that_keeps("all:2d");
    for (visits, error_days) in (1..).zip([0, 0, 0, 3, 0, 30, -5, 3, 400, 0]) {
        world.set_clock_error(error_days * 86_400);
        assert_eq!(visit(&world), (visits, 2), "{error_days}");
    }
    world.advance(DAY);
    assert_eq!(visit(&world), (11, 2));
}

#[test]
fn a_volume_that_is_opened_once_a_week_is_thinned_a_week_late() {
    let world = world_that_keeps("all:2d");
    let mut found = Vec::new();
    for _ in 0..6 {
        found.push(visit(&world));
        world.advance(7 * DAY);
    }
    assert_eq!(found, [(1, 2), (2, 2), (3, 1), (3, 1), (3, 1), (3, 1)]);
}

#[test]
fn the_hours_after_a_weekend_off_keep_their_own_times() {
    let world = world_that_keeps("all:1h,hourly:14d");
    world.advance(3 * DAY);
    for _ in 0..30 {
        visit(&world);
        world.advance(DAY / 24);
    }
    assert_eq!(world.mount().volume.status().retention_paused, None);
    assert_eq!(visit(&world).0, 31);
}
