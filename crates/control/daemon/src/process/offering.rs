//! Serving a volume from the daemon that has it mounted.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use annal_api::{DaemonReply, Failure, MountView, Outbox, Result, ServeOrder, this_user};
use annal_client::{Options, Remote};
use annal_server::{Claim, Served};
use annal_volume::Volume;
use annal_wire::Attachment;

use super::switch::Switch;
use crate::context::user_name;
use crate::gateways;

/// The clients get this part of the mount's memory on top, and so does each mount's own cache.
const MEMORY_SHARE: usize = 8;
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// It keeps time until the process ends.
pub fn start(volume: &Arc<Volume>) -> Arc<Served> {
    let served = Served::new(volume.clone(), volume.memory_bytes() / MEMORY_SHARE);
    let ticked = served.clone();
    std::thread::spawn(move || {
        loop {
            ticked.tick();
            std::thread::sleep(super::server::TICK);
        }
    });
    served
}

/// Makes a mount one of the clients, so that it and the others see each other's changes.
pub fn make_client(served: &Arc<Served>, mount: &Switch, view: &MountView) -> Result<()> {
    if mount.client().is_some() || view.at.is_some() {
        return Ok(());
    }
    let client = Remote::new(Options {
        env: annal_env::Env::system(),
        memory_bytes: served.volume.memory_bytes() / MEMORY_SHARE,
        disk: None,
        timeout: Duration::from_secs(120),
        marker: None,
        shown_owner: None,
        is_resident: true,
    });
    let user = this_user();
    let claim = Claim::Keeper((user.uid, user.gid), user_name(user.uid));
    let view = Attachment {
        branch: view.branch.clone(),
        read_only: view.read_only,
        numeric_owners: true,
        ..Attachment::default()
    };
    gateways::connect_resident(&client, served, claim, view, |_| {})?;
    mount.go_through(client.clone()).map_err(|errno| {
        client.leave();
        Failure::new(
            format!("the mount's open files cannot be handed over: {errno}"),
            "close some, and try again",
        )
    })
}

/// Returns once the caller has hung up, or it is no longer wanted.
pub fn listen(
    served: &Arc<Served>,
    order: ServeOrder,
    state_root: &Path,
    is_wanted: impl Fn() -> bool,
    outbox: &mut Outbox,
) -> Result<()> {
    let socket = gateways::listen(&order.listen)?;
    let own = socket.try_clone().map_err(super::out_of_resources)?;
    let address = own.local_addr().map_err(super::out_of_resources)?;
    let volumes = Arc::new(BTreeMap::from([(order.name, served.clone())]));
    let listener = super::server::listen(volumes, order.identity, socket, state_root.into(), || {});
    outbox.reply(DaemonReply::Serving(address.to_string()));
    while is_wanted() && outbox.reply(DaemonReply::Pause) {
        std::thread::sleep(LOOK_EVERY);
    }
    // Whatever the clients still had would hold the mount up for a lease's term.
    drop(served.pause(None));
    listener.stop();
    let _ = rustix::net::shutdown(&own, rustix::net::Shutdown::Read);
    Ok(())
}
