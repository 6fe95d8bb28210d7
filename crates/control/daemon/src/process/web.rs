//! The process behind `annal web`, when no daemon on this machine has the volume open.

use std::sync::mpsc;

use annal_api::{Failure, Result, Viewpoint, WebOrder};
use annal_client::Address;

use super::server::Offered;
use crate::gateways::{Entrance, Tell};
use crate::{Plan, gateways};

/// Returns a function that says whether the process is still wanted.
fn until_signal() -> Result<impl Fn() -> bool> {
    let (stop, is_stopped) = mpsc::channel();
    super::on_signal(move || _ = stop.send(())).map(|()| move || is_stopped.try_recv().is_err())
}

pub fn of_served(address: Address, order: &WebOrder, tell: Tell) -> Result<()> {
    gateways::browse(
        Entrance::remote(&order.name, address)?,
        order,
        &until_signal()?,
        tell,
    )
}

/// Other commands reach the volume through this process meanwhile.
pub fn of_stored(
    plan: &Plan,
    passphrase: &[u8],
    (through, order): (&Viewpoint, &WebOrder),
    tell: Tell,
) -> Result<()> {
    let is_wanted = until_signal()?;
    let offered = Offered::open(
        None,
        Plan {
            writing: true,
            ..plan.clone()
        },
        passphrase,
    )?;
    super::server::keep_time(vec![offered.clone()]);
    let browsed = offered.browse(through, order, &is_wanted, tell);
    let unstored = || Failure::new("the last changes were not stored", "run `annal check`");
    offered
        .close()
        .then_some(())
        .ok_or_else(unstored)
        .and(browsed)
}
