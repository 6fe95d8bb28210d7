//! Taking a command from another machine.

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use annal_api::remote::Outgoing;
use annal_api::{Failure, Outbox, Result, Viewpoint, socket};
use annal_server::{Served, Visitor};
use annal_wire::{Channel, MAX_FRAME_TO_SERVER_BYTES, Receiver};

use crate::Context;
use crate::answering::dispatch;
use crate::context::Visit;

/// For the command to come, and for the client to hang up.
const PATIENCE: Duration = Duration::from_secs(10);

pub fn serve(state_root: &Path, served: &Arc<Served>, visitor: &Visitor, channel: &mut Channel) {
    let Channel {
        sender, receiver, ..
    } = channel;
    let Ok(frame) = receiver.receive_by(Instant::now() + PATIENCE, MAX_FRAME_TO_SERVER_BYTES)
    else {
        return;
    };
    let connection = sender.socket();
    Outbox::answer(Outgoing(sender), |outbox| {
        let unknown = |error| {
            Failure::new(
                format!("the server does not know that command: {error}"),
                "upgrade annal there",
            )
        };
        let command = serde_json::from_slice(&frame).map_err(unknown)?;
        let context = context_of(state_root, served, visitor, Some(receiver))?;
        socket::while_connected(connection, || dispatch(&context, command, outbox))
    });
    // Closing with frames unread would reset the connection, and the client might lose the end of
    // the answer.
    let deadline = Instant::now() + PATIENCE;
    while receiver
        .receive_by(deadline, MAX_FRAME_TO_SERVER_BYTES)
        .is_ok()
    {}
}

pub fn context_of<'a>(
    state_root: &'a Path,
    served: &'a Arc<Served>,
    visitor: &'a Visitor,
    receiver: Option<&'a mut Receiver>,
) -> Result<Context<'a>> {
    let principal = visitor.principal()?;
    let visit = Visit {
        visitor,
        author: principal.author,
        was_admin: principal.caller.is_root(),
        receiver: receiver.map(RefCell::new),
    };
    let context = Context::new(
        &served.volume,
        principal.caller.clone(),
        Viewpoint::Branch(None),
        state_root,
    );
    Ok(Context {
        served: Some(served),
        visit: Some(visit),
        ..context
    })
}
