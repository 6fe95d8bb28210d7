//! The process behind `annal serve`.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use annal_api::socket::Handler;
use annal_api::state::VolumeState;
use annal_api::{Failure, Outbox, Request, Result, Viewpoint, WebOrder, socket, state, this_user};
use annal_fs::Caller;
use annal_server::{Claim, Commands, Directory, Listener, Served};
use annal_wire::{Identity, Purpose};

use crate::answering::dispatch;
use crate::context::{not_an_admin, user_name};
use crate::gateways::{Entrance, Gateways, Tell};
use crate::{Context, Plan, Session, gateways, health, visitors};

pub(super) const TICK: Duration = Duration::from_millis(200);
/// How long a server that is stopping waits for what its clients have written. They keep the rest
/// for the next one.
pub(super) const LAST_CHANGES_WITHIN: Duration = Duration::from_secs(5);

/// Has the allocator give back what the calling thread no longer uses.
pub type ReleaseMemory = fn();

/// One volume of a server. Commands on this machine reach it as they would a mount's daemon.
pub struct Offered {
    /// `None` if it is open only for `annal web`.
    name: Option<String>,
    session: Session,
    served: Arc<Served>,
    state_root: PathBuf,
    own_state: VolumeState,
}

/// Leaves the plan the volume's part of its memory, and returns the clients'. The quarter that is
/// left is for each connection's threads and buffers.
pub(super) fn share_out(plan: &mut Plan) -> usize {
    plan.options.memory = plan.options.memory / 8 * 3;
    plan.options.memory as usize
}

impl Offered {
    /// The plan's memory is for the volume and its clients together.
    pub fn open(name: Option<&str>, mut plan: Plan, passphrase: &[u8]) -> Result<Arc<Self>> {
        let clients_bytes = share_out(&mut plan);
        let own_state = plan.state()?;
        let session = plan.open(passphrase)?;
        let socket = socket::new_socket_name();
        let served = Served::new(session.volume.clone(), clients_bytes);
        let offered = Arc::new(Self {
            name: name.map(Into::into),
            session,
            served,
            state_root: plan.state_root,
            own_state,
        });
        let listening = socket::listen(&socket, &offered.state_root, offered.clone());
        if listening.is_err() {
            let _ = offered.close();
        }
        listening.map_err(super::out_of_resources)?;
        let volume = &offered.session.volume;
        if let Some(trouble) = super::trouble(volume) {
            tracing::warn!("{}: {trouble}", name.unwrap_or_default());
        }
        if let Some(command) = &plan.options.on_health {
            health::watch(Arc::downgrade(volume), command.clone());
        }
        if volume.log().is_writable() {
            offered.own_state.set_writer(&socket);
        }
        Ok(offered)
    }

    /// As whoever holds its key.
    pub(super) fn browse(
        &self,
        through: &Viewpoint,
        order: &WebOrder,
        is_wanted: &dyn Fn() -> bool,
        tell: Tell,
    ) -> Result<()> {
        let user = this_user();
        let branch = if let Viewpoint::Branch(branch) = through {
            branch.clone()
        } else {
            None
        };
        let claim = Claim::Keeper((user.uid, user.gid), user_name(user.uid));
        let entrance =
            Entrance::served(&order.name, &self.served, &self.state_root, (claim, branch))?;
        gateways::browse(entrance, order, is_wanted, tell)
    }

    /// Returns whether everything is in the stores.
    pub fn close(&self) -> bool {
        self.served.close(LAST_CHANGES_WITHIN);
        if self.session.volume.log().is_writable() {
            self.own_state.clear_writer();
        }
        super::close(&self.session.volume)
    }
}

impl Handler for Offered {
    fn handle(&self, caller: &Caller, request: Request, outbox: &mut Outbox) -> Result<()> {
        match request {
            Request::Hello => Ok(()),
            _ if !super::is_admin(caller) => Err(not_an_admin()),
            Request::Mount(_)
            | Request::StartJob(_)
            | Request::StopJob(_)
            | Request::Secrets
            | Request::Pins(_)
            | Request::Serve(_)
            | Request::Unmount { .. }
            | Request::Hold
            | Request::Unmounted => Err(Failure::new(
                format!(
                    "the volume is being served, by process {}",
                    std::process::id()
                ),
                self.name.as_ref().map_or(
                    "end `annal web` first, and run it on the mount".into(),
                    |name| format!("mount it as annal://HOST:PORT/{name}"),
                ),
            )),
            Request::Browse { through, order } => {
                self.browse(&through, &order, &|| true, &mut |reply| outbox.reply(reply))
            }
            Request::Ask { through, command } => {
                let context = Context::new(
                    &self.session.volume,
                    caller.as_admin(),
                    through,
                    &self.state_root,
                );
                dispatch(
                    &Context {
                        served: Some(&self.served),
                        ..context
                    },
                    command,
                    outbox,
                )
            }
        }
    }
}

pub(super) fn keep_time(volumes: Vec<Arc<Offered>>) {
    std::thread::spawn(move || {
        loop {
            for volume in volumes.iter() {
                volume.served.tick();
            }
            std::thread::sleep(TICK);
        }
    });
}

/// Takes mounts and commands from now on.
pub(super) fn listen(
    volumes: Arc<dyn Directory>,
    identity: Identity,
    socket: TcpListener,
    state_root: PathBuf,
    release_memory: ReleaseMemory,
) -> Arc<Listener> {
    let commands: Commands = Box::new(move |served, visitor, purpose, channel| match purpose {
        Purpose::Replica => annal_offline::host(served, visitor, channel),
        Purpose::Files | Purpose::Joining(_) => {
            visitors::serve(&state_root, served, visitor, channel)
        }
    });
    let listener = Listener::new(volumes, identity, commands, release_memory);
    let running = listener.clone();
    std::thread::spawn(move || running.run(&socket));
    listener
}

/// Returns once the process has been asked to end, and everything is in the stores.
pub fn run(
    volumes: &[Arc<Offered>],
    own: Option<(Identity, TcpListener)>,
    others: Gateways,
    release_memory: ReleaseMemory,
    ready: impl FnOnce(),
) -> Result<()> {
    let (stop, is_stopped) = mpsc::channel();
    super::on_signal(move || _ = stop.send(()))?;
    let state_root = state::root()?;
    let named: BTreeMap<String, Arc<Served>> = volumes
        .iter()
        .filter_map(|volume| Some((volume.name.clone()?, volume.served.clone())))
        .collect();
    keep_time(volumes.to_vec());
    let _running = others.start(&named, &state_root).inspect_err(|_| {
        for volume in volumes.iter() {
            volume.close();
        }
    })?;
    if let Some((identity, socket)) = own {
        listen(
            Arc::new(named),
            identity,
            socket,
            state_root,
            release_memory,
        );
    }
    ready();
    super::tell_systemd_ready();
    let _ = is_stopped.recv();
    let are_stored = std::thread::scope(|scope| {
        let closing: Vec<_> = volumes
            .iter()
            .map(|volume| scope.spawn(|| volume.close()))
            .collect();
        closing
            .into_iter()
            .all(|thread| thread.join().unwrap_or(false))
    });
    if are_stored {
        Ok(())
    } else {
        Err({
            Failure::new(
                "the last changes were not stored",
                "see the lines above; clients send them again to the next server",
            )
        })
    }
}
