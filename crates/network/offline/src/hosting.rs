//! Carrying a replica's messages at the server.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use annal_replica::{Reply, Request};
use annal_server::{Served, Visitor};
use annal_wire::{Channel, MAX_FRAME_TO_SERVER_BYTES, Refusal, decode, encode};
use parking_lot::Mutex;

use crate::channel::PING_EVERY;

/// Looking costs two loads. Being woken was rejected: every change would pay for it.
const LOOK_EVERY: Duration = Duration::from_millis(50);
const SILENCE_ENDS_AFTER: Duration = Duration::from_secs(30);
const REQUESTS_QUEUED: usize = 2;

/// Returns when the connection has ended.
pub fn host(served: &Arc<Served>, visitor: &Visitor, channel: &mut Channel) {
    let _ = channel.be_patient(Some(SILENCE_ENDS_AFTER));
    let close = channel.closer();
    let Channel {
        sender, receiver, ..
    } = channel;
    let sender = Mutex::new(sender);
    let send = |reply: &Reply| sender.lock().send(&encode(reply)).is_ok();
    let (heard, requests) = mpsc::sync_channel(REQUESTS_QUEUED);
    let (pinging, stop) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while let Ok(frame) = receiver.receive(MAX_FRAME_TO_SERVER_BYTES)
                && decode(&frame).is_some_and(|request| heard.send(request).is_ok())
            {}
        });
        // A client tells a server that is busy from one that is gone by these.
        scope.spawn(move || {
            while stop.recv_timeout(PING_EVERY) == Err(RecvTimeoutError::Timeout)
                && send(&Reply::Ping)
            {}
        });
        if let Err(Refusal {
            cause,
            hint,
            is_passing: false,
            ..
        }) = answer(served, visitor, &requests, &send)
        {
            send(&Reply::Refused { cause, hint });
            // Closing with frames unread would reset the connection, and the client might lose that.
            while requests
                .recv_timeout(PING_EVERY * 2)
                .is_ok_and(|request| !matches!(request, Request::Ping))
            {}
        }
        close();
        drop((pinging, requests));
    });
}

fn answer(
    served: &Arc<Served>,
    visitor: &Visitor,
    requests: &mpsc::Receiver<Request>,
    send: &dyn Fn(&Reply) -> bool,
) -> Result<(), Refusal> {
    let writer = served.volume.writer();
    let writer =
        writer.map_err(|error| Refusal::for_now(error, "see `annal status` at the server"))?;
    let mut host = writer.host_replica();
    loop {
        let request = requests.recv_timeout(LOOK_EVERY);
        // The client is only cut off. To refuse it would say that its changes are not wanted.
        if served.require_serving().is_err() {
            return Ok(());
        }
        let request = match request {
            Ok(request) => request,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            Err(RecvTimeoutError::Timeout) => {
                if host.has_news(&*visitor.principal()?) {
                    send(&Reply::News);
                }
                continue;
            }
        };
        if matches!(&request, Request::Find(_))
            || matches!(&request, Request::Pull(pull) if pull.awaits_others)
        {
            served.drain();
        }
        host.hear(&*visitor.principal()?, request, &mut |reply| send(&reply));
    }
}
