//! The process behind `annal serve`.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use annal_fs::Caller;
use annal_server::{Claim, Directory, Listener, Served};
use annal_wire::Identity;

use crate::control::{self, Handler, Replies, Reply, Request, Viewpoint, WebOrder};
use crate::failure::{Failure, Result};
use crate::gateways::{self, Entrance, Gateways};
use crate::service;
use crate::session::{Plan, Session, this_user};
use crate::state::VolumeState;

pub(super) const TICK: Duration = Duration::from_millis(200);
/// How long a server that is stopping waits for what its clients have written. They keep the rest for the next one.
const LAST_CHANGES_WITHIN: Duration = Duration::from_secs(5);

/// One volume of a server. Commands on this machine reach it as they would a mount's daemon.
pub struct Offered {
    /// `None` if it is open only for `annal web`.
    name: Option<String>,
    session: Session,
    served: Arc<Served>,
    state_root: PathBuf,
    own_state: VolumeState,
}

/// Leaves the plan the volume's part of its memory, and returns the clients'. The quarter that is left is for each
/// connection's threads and buffers.
pub(super) fn share_out(plan: &mut Plan) -> usize {
    plan.flags.memory = plan.flags.memory / 8 * 3;
    plan.flags.memory as usize
}

impl Offered {
    /// The plan's memory is for the volume and its clients together.
    pub fn open(name: Option<&str>, mut plan: Plan, passphrase: &[u8]) -> Result<Arc<Self>> {
        let clients_bytes = share_out(&mut plan);
        let (own_state, session, socket) = (plan.state()?, plan.open(passphrase)?, control::new_socket_name());
        let served = Served::new(session.volume.clone(), clients_bytes);
        let offered =
            Arc::new(Self { name: name.map(Into::into), session, served, state_root: plan.state_root, own_state });
        control::listen(&socket, &offered.state_root, offered.clone())
            .map_err(super::out_of_resources)
            .inspect_err(|_| _ = offered.close())?;
        let volume = &offered.session.volume;
        super::trouble(volume).inspect(|trouble| tracing::warn!("{}: {trouble}", name.unwrap_or_default()));
        plan.flags.on_health.inspect(|command| crate::health::watch(Arc::downgrade(volume), command.clone()));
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
        replies: Replies,
    ) -> Result<()> {
        let (user, branch) = (this_user(), if let Viewpoint::Branch(branch) = through { branch.clone() } else { None });
        let claim = Claim::Keeper((user.uid, user.gid), crate::output::user_name(user.uid));
        let entrance = Entrance::served(&order.name, &self.served, &self.state_root, (claim, branch))?;
        gateways::browse(entrance, order, is_wanted, replies)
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
    fn handle(&self, caller: &Caller, request: Request, replies: Replies) -> Result<()> {
        match request {
            Request::Hello => Ok(()),
            _ if !super::is_admin(caller) => Err(service::not_an_admin()),
            Request::Mount { .. } | Request::Unmount { .. } | Request::Hold | Request::Unmounted => Err(Failure::new(
                format!("the volume is being served, by process {}", std::process::id()),
                self.name.as_ref().map_or("end `annal web` first, and run it on the mount".into(), |name| {
                    format!("mount it as annal://HOST:PORT/{name}")
                }),
            )),
            Request::Browse { through, order } => self.browse(&through, &order, &|| true, replies),
            Request::Ask { through, query } => {
                replies(Reply::Daemon { pid: std::process::id(), mounts: Vec::new() });
                let asker = service::Asker {
                    volume: &self.session.volume,
                    caller: caller.as_admin(),
                    mounts: Vec::new(),
                    state_root: self.state_root.clone(),
                    served: Some(&self.served),
                    visit: None,
                };
                asker.volume.log().env().in_background(|| service::answer(&asker, &through, query, replies))
            }
        }
    }
}

pub(super) fn keep_time(volumes: Vec<Arc<Offered>>) {
    std::thread::spawn(move || {
        loop {
            volumes.iter().for_each(|volume| volume.served.tick());
            std::thread::sleep(TICK);
        }
    });
}

/// Takes mounts and commands from now on.
pub(super) fn listen(volumes: Arc<dyn Directory>, identity: Identity, socket: TcpListener, state_root: PathBuf) {
    let commands = Box::new(move |served: &_, visitor: &_, channel: &mut _| {
        service::visitors::serve(&state_root, served, visitor, channel)
    });
    let listener = Listener::new(volumes, identity, commands, crate::allocator::empty_this_threads_cache);
    std::thread::spawn(move || listener.run(&socket));
}

/// Returns once the process has been asked to end, and everything is in the stores.
pub fn run(
    volumes: &[Arc<Offered>],
    own: Option<(Identity, TcpListener)>,
    others: Gateways,
    ready: impl FnOnce(),
) -> Result<()> {
    let (stop, is_stopped) = mpsc::channel();
    super::on_signal(move || _ = stop.send(()))?;
    let state_root = crate::state::root()?;
    let named: BTreeMap<String, Arc<Served>> =
        volumes.iter().filter_map(|volume| Some((volume.name.clone()?, volume.served.clone()))).collect();
    keep_time(volumes.to_vec());
    let _running =
        others.start(&named, &state_root).inspect_err(|_| volumes.iter().for_each(|volume| _ = volume.close()))?;
    if let Some((identity, socket)) = own {
        listen(Arc::new(named), identity, socket, state_root);
    }
    ready();
    super::tell_systemd_ready();
    let _ = is_stopped.recv();
    let are_stored = std::thread::scope(|scope| {
        let closing: Vec<_> = volumes.iter().map(|volume| scope.spawn(|| volume.close())).collect();
        closing.into_iter().all(|thread| thread.join().unwrap_or(false))
    });
    are_stored.then_some(()).ok_or_else(|| {
        Failure::new(
            "the last changes were not stored",
            "see the lines above; clients send them again to the next server",
        )
    })
}
