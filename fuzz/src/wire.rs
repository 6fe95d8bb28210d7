//! The frames between a client and a server.

use std::sync::LazyLock;
use std::time::Duration;

use annal_client::Remote;
use annal_fs::{FileSystem, NodeId};
use annal_sim::{Driver, Line, Network, Op, World};

use crate::parts;

static VOLUME: LazyLock<World> = LazyLock::new(|| {
    let mut world = World::new(1, 1, 1);
    world.memory_bytes = 64 << 20;
    let mut process = world.mount();
    process.driver.apply(&Op::Mkdir("/d".into())).unwrap();
    process.driver.save("/f", &[7; 5000]).unwrap();
    process.volume.close().unwrap();
    world
});

/// Sends frames on the line of a client that has leases, and then runs `afterwards`.
fn inject(
    input: &[u8],
    is_to_server: bool,
    afterwards: impl FnOnce(&Network, &mut Driver<Remote>),
) {
    Network::run_with_ample_memory(&VOLUME.copy(0), |network| {
        let mut client = network.join(true, Line::default());
        client.save("/d/g", b"leased").unwrap();
        for frame in parts(input) {
            network.inject(0, is_to_server, frame);
        }
        network.pass(Duration::from_millis(50));
        afterwards(network, &mut client);
    });
}

/// Returns whether the volume is still whole, as it must be.
pub fn to_server(input: &[u8]) -> bool {
    let mut is_whole = false;
    inject(input, true, |network, _| {
        let report = network.at_server(|volume, _| volume.check(false, &mut |_, _| true));
        is_whole = report.is_ok_and(|report| report.is_whole());
    });
    is_whole
}

/// Returns whether the client still works.
pub fn to_client(input: &[u8]) -> bool {
    let mut works = false;
    inject(input, false, |_, client| {
        let files = &client.files;
        let _ = files.list(&client.caller, NodeId::ROOT, 0, &mut |_| true);
        let _ = client.at("/f", |found| files.read(found.node, 0, &mut [0; 100]));
        works = client.apply(&Op::Mkdir("/d/new".into())).is_ok();
    });
    works
}
