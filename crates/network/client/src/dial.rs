//! Keeping a session connected.

use std::sync::{Arc, Weak};
use std::time::Duration;

use annal_wire::{Channel, LEASE_TERM, MAX_FRAME_TO_CLIENT_BYTES, Refusal, Welcome};

use crate::{Address, Remote};

const TICK: Duration = Duration::from_millis(250);
const RETRY_AFTER: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(1));
const RETRY_DENIAL_AFTER: Duration = Duration::from_secs(10);

/// A connection that has been welcomed.
pub struct Line {
    /// Returns whether it still works.
    pub send: Box<dyn FnMut(Vec<u8>) -> bool + Send>,
    /// Waits for a frame, and gives `None` at the end.
    pub receive: Box<dyn FnMut() -> Option<Vec<u8>> + Send>,
    /// Ends both.
    pub close: Box<dyn Fn() + Send + Sync>,
}

impl Remote {
    /// Connects over the network. A link that has gone silent for a whole term is taken for cut.
    pub fn dial(self: &Arc<Self>, address: Address) -> Result<(), Refusal> {
        self.stay_connected(Self::dialler(address))
    }

    /// The same, and it returns at once.
    pub fn dial_in_background(self: &Arc<Self>, address: Address) {
        self.keep_connected(Self::dialler(address), None);
    }

    fn dialler(address: Address) -> impl Fn(u128) -> Result<(Line, Welcome), Refusal> {
        move |session| {
            let (mut channel, welcome) = address.connect(Some(session))?;
            let _ = channel.be_patient(Some(LEASE_TERM));
            let close = Box::new(channel.closer());
            let Channel {
                mut sender,
                mut receiver,
                ..
            } = channel;
            let send = Box::new(move |frame: Vec<u8>| sender.send(&frame).is_ok());
            Ok((
                Line {
                    send,
                    receive: Box::new(move || receiver.receive(MAX_FRAME_TO_CLIENT_BYTES).ok()),
                    close,
                },
                welcome,
            ))
        }
    }

    /// Connects with its session's number, and again whenever it must, until it leaves.
    pub fn stay_connected(
        self: &Arc<Self>,
        connect: impl Fn(u128) -> Result<(Line, Welcome), Refusal> + Send + 'static,
    ) -> Result<(), Refusal> {
        let (line, welcome) = connect(self.session)?;
        let number = self.connected(welcome)?;
        self.keep_connected(connect, Some((line, number)));
        Ok(())
    }

    fn keep_connected(
        self: &Arc<Self>,
        connect: impl Fn(u128) -> Result<(Line, Welcome), Refusal> + Send + 'static,
        first: Option<(Line, u64)>,
    ) {
        let ticked = Arc::downgrade(self);
        let remote = self.clone();
        std::thread::spawn(move || {
            while Weak::upgrade(&ticked)
                .inspect(|remote| remote.tick())
                .is_some()
            {
                std::thread::sleep(TICK);
            }
        });
        std::thread::spawn(move || {
            if let Some((line, number)) = first {
                remote.carry(line, number);
            }
            let mut pause = RETRY_AFTER.0;
            loop {
                std::thread::sleep(pause);
                if remote.state.lock().link.is_leaving {
                    return;
                }
                pause = match connect(remote.session).and_then(|(line, welcome)| {
                    remote
                        .connected(welcome)
                        .inspect_err(|_| (line.close)())
                        .map(|number| (line, number))
                }) {
                    Ok((line, number)) => {
                        remote.carry(line, number);
                        RETRY_AFTER.0
                    }
                    Err(refusal) => {
                        let pause = if refusal.is_denial {
                            RETRY_DENIAL_AFTER
                        } else {
                            (2 * pause).min(RETRY_AFTER.1)
                        };
                        remote.refused(refusal);
                        pause
                    }
                };
            }
        });
    }

    /// Returns when the connection has ended.
    fn carry(
        self: &Arc<Self>,
        Line {
            mut send,
            mut receive,
            close,
        }: Line,
        number: u64,
    ) {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while self.next_frame(number, true).is_some_and(&mut send) {}
                close();
            });
            while receive().is_some_and(|frame| self.receive(&frame)) {}
            self.disconnected(number);
            close();
        });
    }
}
