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
}
