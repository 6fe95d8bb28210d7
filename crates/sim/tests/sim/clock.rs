//! Sequence numbers order, and clock times only name.

use std::time::Duration;

use annal_sim::World;

#[test]
fn a_wrong_clock_neither_reorders_nor_hides_versions() {
    let world = World::new(1, 1, 1);
    let mut driver = world.mount().driver;
    let mut moments = Vec::new();
    for (text, error_seconds) in [("1", 0), ("2", 1_000_000_000), ("3", 0), ("4", 0), ("5", -1)] {
        world.set_clock_error(error_seconds);
        world.advance(Duration::from_secs(60));
        driver.save("/f", text.as_bytes()).unwrap();
        moments.push(world.moment());
    }
    let read = |moment: &str| String::from_utf8(driver.read(&format!("/f@@{moment}")).unwrap()).unwrap();
    assert_eq!(["v1", "v2", "v3", "v4", "v5", "0s"].map(read), ["1", "2", "3", "4", "5", "5"]);
    assert_eq!([0, 2, 3].map(|at| read(&moments[at])), ["1", "3", "4"]);
    world.set_clock_error(-1_000_000_000);
    driver.save("/f", b"6").unwrap();
    world.set_clock_error(0);
    assert_eq!(driver.read(&format!("/f@@{}", moments[2])).unwrap(), b"3");
}

#[test]
fn a_wrong_clock_expires_nothing() {
    for (error_seconds, remounts) in
        [(3 * 86_400, false), (400 * 86_400, true), (-1_000_000_000, false), (-1_000_000_000, true)]
    {
        let world = World::new(1, 1, 1);
        let mut process = world.mount();
        process.volume.set_policy("all:1d".parse().unwrap()).unwrap();
        let save = |process: &mut annal_sim::Process, text: &str| {
            process.driver.save("/f", text.as_bytes()).unwrap();
            world.idle(process, 2);
            process.volume.collect(false, &mut |_, _| {}).unwrap();
        };
        ["1", "2"].iter().for_each(|text| save(&mut process, text));
        if remounts {
            process.volume.close().unwrap();
        }
        world.set_clock_error(error_seconds);
        if remounts {
            process = world.mount();
        }
        ["3", "4"].iter().for_each(|text| save(&mut process, text));
        assert!(process.volume.status().retention_paused.is_some());
        world.set_clock_error(0);
        save(&mut process, "5");
        assert_eq!(process.volume.status().retention_paused, None);
        let numbers = |process: &annal_sim::Process| -> Vec<u64> {
            process
                .driver
                .files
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
    process.volume.trust_clock().unwrap();
    process.volume.set_policy("all:1h".parse().unwrap()).unwrap();
    let mut save = |text: &[u8]| {
        process.driver.save("/f", text).unwrap();
        world.idle(&process, 2);
    };
    save(b"1");
    world.set_clock_error(0);
    save(b"2");
    save(b"3");
    process.volume.trust_clock().unwrap();
    world.advance(Duration::from_secs(7200));
    process.volume.collect(false, &mut |_, _| {}).unwrap();
    assert_eq!(process.driver.list("/f@@").unwrap().len(), 1);
}
