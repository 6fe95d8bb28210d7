//! The process behind a mount of a served volume. Commands ask it only where the server is.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use annal_api::commands::StatusReply;
use annal_api::socket::Handler;
use annal_api::state::VolumeState;
use annal_api::{
    AnyCommand, Concern, DaemonInfo, DaemonReply, Failure, JobView, MountOrder, MountPoint, Notice,
    Outbox, PinOrder, Request, Result, Secrets, Viewpoint, identity, mounts, socket, this_user,
};
use annal_client::{Address, DiskCache, Journal, Options, Remote};
use annal_env::Env;
use annal_fs::{Caller, Errno, FileSystem, NodeId};
use annal_fuse::Connection;
use annal_offline::Pins;
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::{LET_GO_WITHIN, Mounted, mount_failure};
use crate::Context;
use crate::answering::dispatch;
use crate::context::not_an_admin;
use crate::jobs::{Jobs, Opened};

/// Each job has a session of its own, whose caches get this part of the mount's memory on top.
const JOB_MEMORY_SHARE: usize = 8;

/// With pinned folders, a mount waits no longer than this for its server.
const CONTACT_WITHIN: Duration = Duration::from_secs(2);

/// Which served volume to mount, and how.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub address: Address,
    #[serde(with = "annal_api::path_bytes")]
    pub state_root: PathBuf,
    pub memory_bytes: u64,
    pub cache_bytes: u64,
    pub timeout: Duration,
}

pub struct Daemon {
    address: Address,
    order: MountOrder,
    socket: String,
    state_root: PathBuf,
    remote: Arc<Remote>,
    journal: Arc<Journal>,
    pins: Arc<Pins>,
    disk: Option<Arc<DiskCache>>,
    timeout: Duration,
    jobs: Arc<Jobs>,
    /// Set once it is mounted.
    kernel: OnceLock<Connection>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    has_ended: bool,
    /// Commands that are unmounting. Each gets its answer before the process ends.
    unmounting: Vec<std::thread::ThreadId>,
}

impl Plan {
    pub fn state(&self) -> VolumeState {
        VolumeState::of_server(&self.state_root, self.address.server_key)
    }
}

impl Daemon {
    /// Returns once the mount can be used.
    pub fn start(plan: Plan, order: MountOrder) -> Result<Arc<Self>> {
        let env = Env::system();
        let user = this_user();
        let state = plan.state();
        let address = plan.address;
        state.prepare()?;
        let disk = DiskCache::open(
            &state.cache_path(),
            plan.cache_bytes,
            address.identity.seed(),
            env.clone(),
        );
        let options = Options {
            env,
            memory_bytes: plan.memory_bytes as usize,
            disk: disk.clone(),
            timeout: plan.timeout,
            marker: order.view.marker.clone(),
            shown_owner: (!address.view.numeric_owners).then_some((user.uid, user.gid)),
            is_resident: false,
        };
        let keeper = super::replicas::keeper(state.pins_path(), &address, plan.memory_bytes / 2);
        let needs_server = !keeper.as_ref().is_ok_and(|keeper| keeper.exists());
        let journal = Journal::open(&state.journals_path(), &address, needs_server, options);
        let remote = journal.remote().clone();
        let pins = Pins::new(
            remote.clone(),
            address.clone(),
            keeper,
            (user.uid, user.gid),
        )?;
        if pins.has_pins() {
            remote.dial_in_background(address.clone());
            pins.await_contact(CONTACT_WITHIN);
        } else {
            remote.dial(address.clone())?;
            identity::remember(&address.hosts, address.server_key);
        }
        let daemon = Arc::new(Self {
            address,
            order,
            socket: socket::new_socket_name(),
            jobs: Jobs::new(&plan.state_root, remote.memory_bytes(), true),
            timeout: plan.timeout,
            state_root: plan.state_root,
            remote,
            journal,
            pins,
            disk,
            kernel: OnceLock::new(),
            state: Mutex::default(),
            changed: Condvar::new(),
        });
        if let Err(failure) = daemon.mount() {
            let _ = daemon.pins.close();
            daemon.leave();
            return Err(failure);
        }
        Ok(daemon)
    }

    fn mount(self: &Arc<Self>) -> Result<()> {
        self.pins
            .attributes(NodeId::ROOT)
            .map_err(|errno| self.failure(errno, "try again"))?;
        let source = self.socket.clone();
        let stopped = self.clone();
        let ended = self.clone();
        socket::listen(&source, &self.state_root, self.clone()).map_err(super::out_of_resources)?;
        super::on_signal(move || stopped.stop())?;
        // Pinned folders can be changed whatever the server can do just now.
        let read_only = self.remote.report().read_only && !self.pins.has_pins();
        let allow_other = self.order.view.allow_other;
        let for_kernel = self.order.view.mount_options.clone();
        let options = annal_fuse::Options {
            source,
            read_only,
            allow_other,
            volatile: false,
            shared: true,
            for_kernel,
            threads: annal_fuse::threads_for(self.remote.memory_bytes()),
        };
        let kernel = annal_fuse::mount(self.pins.clone(), &self.order.point, options, move || {
            ended.end()
        })
        .map_err(|error| mount_failure(&self.order, error))?;
        self.kernel.get_or_init(|| kernel);
        Ok(())
    }

    /// With changes unsent, the session stays for the next mount.
    fn leave(&self) {
        let has_sent_all = self.remote.report().pending_bytes == 0;
        self.journal.look();
        if has_sent_all {
            self.remote.leave();
        }
    }

    fn kernel(&self) -> &Connection {
        self.kernel.wait()
    }

    fn stop(&self) {
        super::await_last_changes(|| self.kernel().changes());
        super::detach(&self.order.point, &self.socket);
        self.kernel().stop();
        self.end();
    }

    fn sync(&self) -> Result<()> {
        self.kernel().write_back();
        self.pins.store()?;
        self.send_all()
    }

    fn end(&self) {
        self.state.lock().has_ended = true;
        self.changed.notify_all();
    }

    fn failure(&self, errno: Errno, hint: &str) -> Failure {
        let report = self.remote.report();
        match report.refusal {
            Some(refusal) if refusal.is_denial => refusal.into(),
            Some(refusal) => Failure::new(refusal.cause, hint),
            None if report.is_connected => {
                Failure::new(format!("the server failed: {errno}"), hint)
            }
            None => Failure::new("the server cannot be reached", hint),
        }
    }

    /// Fails only if changes remain that the server may yet take.
    fn send_all(&self) -> Result<()> {
        let synced = self.remote.sync();
        let report = self.remote.report();
        if report.pending_bytes == 0 || report.refusal.is_some_and(|refusal| refusal.is_denial) {
            return Ok(());
        }
        if report.awaits_room {
            let hint = "this mount has the only copy of them; free some space, and try again";
            return Err(Failure::new(
                "the volume has no room for some changes",
                hint,
            ));
        }
        synced.map_err(|errno| {
            self.failure(
                errno,
                "this mount has the only copy of its last changes; try again once the server is \
                 back",
            )
        })
    }

    fn start_job(&self, runner: &Caller, view: JobView) -> Result<MountPoint> {
        let mut address = self.address.clone();
        let marker = self.order.view.marker.clone().filter(|_| view.has_history);
        address.view.branch = Some(view.branch);
        address.view.marker = marker.clone().map(Into::into);
        let user = this_user();
        let remote = Remote::new(Options {
            env: Env::system(),
            memory_bytes: self.remote.memory_bytes() / JOB_MEMORY_SHARE,
            disk: self.disk.clone(),
            timeout: self.timeout,
            marker,
            shown_owner: (!address.view.numeric_owners).then_some((user.uid, user.gid)),
            is_resident: false,
        });
        remote.dial(address)?;
        let opened = Opened {
            files: remote.clone(),
            close: Box::new(move || {
                let sent = remote.sync();
                remote.leave();
                sent.map_err(|errno| {
                    Failure::new(
                        format!("the server did not get all of the job's changes: {errno}"),
                        "`annal review` shows what its branch has",
                    )
                })
            }),
        };
        self.jobs.start(runner, opened, view.space).map(MountPoint)
    }

    fn unmount(&self) -> Result<()> {
        self.jobs.require_none()?;
        self.sync()?;
        self.state
            .lock()
            .unmounting
            .push(std::thread::current().id());
        super::unmount(&self.order.point)?;
        self.changed.wait_while_for(
            &mut self.state.lock(),
            |state| !state.has_ended,
            LET_GO_WITHIN,
        );
        self.kernel().stop();
        self.end();
        self.send_the_rest()
    }

    /// The server first gets what this mount has changed, so that whoever asks there finds it.
    fn refer_to_server(&self, outbox: &mut Outbox) -> Result<()> {
        self.pins.await_push();
        self.remote
            .drain()
            .map_err(|errno| self.failure(errno, "try again once the server is back"))?;
        outbox.notice(Notice::Elsewhere(Box::new(self.address.clone())));
        Ok(())
    }

    fn ask(&self, caller: &Caller, command: AnyCommand, outbox: &mut Outbox) -> Result<()> {
        if command.needs().concern == Concern::Content {
            self.kernel().write_back();
        }
        let stand_in = self.pins.stand_in();
        let Some((files, path)) = stand_in.zip(subject_offline(&command)) else {
            return self.refer_to_server(outbox);
        };
        if !self.pins.holds(path) {
            return self.refer_to_server(outbox);
        }
        let point = self.order.point.clone();
        let through = Viewpoint::Mount(MountPoint(point.clone()));
        let context = Context {
            mounts: vec![(point, files.clone())],
            ..Context::new(files.volume(), caller.as_admin(), through, &self.state_root)
        };
        dispatch(&context, command, outbox)
    }

    fn change_pins(&self, order: PinOrder, outbox: &mut Outbox) -> Result<()> {
        self.kernel().write_back();
        let progress = &mut |done, total| outbox.reply(DaemonReply::Fetched { done, total });
        match order {
            PinOrder::Add(path) => {
                self.remote
                    .drain()
                    .map_err(|errno| self.failure(errno, "try again once the server is back"))?;
                self.pins.pin(&path, progress)?
            }
            PinOrder::Remove { path, discards } => self.pins.unpin(&path, discards)?,
            PinOrder::Settle { only_latest } => {
                let conflicts = self.pins.settle(only_latest, progress)?;
                self.send_all()?;
                outbox.reply(DaemonReply::Settled(conflicts));
            }
        }
        Ok(())
    }

    /// For after an unmount.
    fn send_the_rest(&self) -> Result<()> {
        self.pins.store()?;
        self.send_all().map_err(|failure| {
            failure.during("it is unmounted, but its last changes were not stored")
        })?;
        match self.remote.report() {
            report if report.pending_bytes > 0 => Err(self
                .failure(Errno::ACCESS, "")
                .during("it is unmounted, and its last changes wait for a mount that is let in")),
            _ => Ok(()),
        }
    }
}

/// The path of a command that the replica can answer in the server's place.
fn subject_offline(command: &AnyCommand) -> Option<&[u8]> {
    match command {
        AnyCommand::Log(log) => Some(&log.path),
        AnyCommand::Blame(blame) => Some(&blame.path),
        AnyCommand::Diff(diff) => Some(&diff.old),
        AnyCommand::Export(export) => Some(&export.path),
        _ => None,
    }
}

impl Mounted for Daemon {
    fn warning(&self) -> Option<String> {
        if self.pins.stand_in().is_some() {
            return Some("only the pinned folders can be used for now; see `annal status`".into());
        }
        let is_unasked = self.remote.report().read_only
            && !self.order.view.read_only
            && self.order.view.at.is_none();
        (is_unasked && self.address.token.is_none())
            .then(|| "the server has the volume read-only".into())
    }

    fn run(&self) {
        self.changed.wait_while(&mut self.state.lock(), |state| {
            !state.has_ended || !state.unmounting.is_empty()
        });
        self.jobs.stop_all();
        while let Err(refusal) = self.pins.close() {
            tracing::error!("cannot store the last changes: {}", refusal.cause);
            std::thread::sleep(super::RETRY_CLOSE_EVERY);
        }
        while let Err(failure) = self.send_all() {
            tracing::error!("cannot store the last changes: {}", failure.cause());
            std::thread::sleep(super::RETRY_CLOSE_EVERY);
        }
        self.leave();
        if let Some(disk) = &self.disk {
            disk.flush();
        }
    }
}

impl Handler for Daemon {
    fn handle(&self, caller: &Caller, request: Request, outbox: &mut Outbox) -> Result<()> {
        let is_admin = super::is_admin(caller);
        let point = &self.order.point;
        let may_look =
            is_admin || (self.order.view.allow_other && mounts::is_reachable(point, caller));
        match request {
            Request::Hello if self.kernel().has_ended() => super::await_own_end(),
            Request::Hello => Ok(()),
            Request::Ask {
                command: AnyCommand::ShowStatus(_),
                ..
            } if may_look => {
                outbox.reply(StatusReply::Daemon(DaemonInfo::of_this_process([
                    point.clone()
                ])));
                outbox.reply(StatusReply::Link(self.address.url(), self.remote.report()));
                let pins = self.pins.report()?.filter(|_| is_admin);
                let is_away = pins
                    .as_ref()
                    .is_some_and(|pins| !pins.is_connected && pins.refusal.is_none());
                if let Some(pins) = pins {
                    outbox.reply(StatusReply::Pins(pins));
                }
                if is_admin && !is_away && self.remote.report().is_connected {
                    outbox.notice(Notice::Elsewhere(Box::new(self.address.clone())));
                }
                Ok(())
            }
            _ if !is_admin => Err(not_an_admin()),
            Request::Hold => {
                self.sync()?;
                self.state
                    .lock()
                    .unmounting
                    .push(std::thread::current().id());
                super::await_hangup(outbox);
                Ok(())
            }
            Request::Unmounted => {
                self.send_the_rest()?;
                let left = (!self.kernel().has_ended()).then(|| point.clone());
                outbox.reply(DaemonReply::Daemon(DaemonInfo::of_this_process(left)));
                Ok(())
            }
            Request::Unmount { point: asked } if asked != *point => Err(super::not_the_original()),
            Request::Unmount { .. } => {
                self.unmount()?;
                outbox.reply(DaemonReply::Link(self.address.url(), self.remote.report()));
                if let Some(pins) = self.pins.report()? {
                    outbox.reply(DaemonReply::Pins(pins));
                }
                outbox.reply(DaemonReply::Daemon(DaemonInfo::of_this_process([])));
                Ok(())
            }
            Request::Ask { command, .. } => self.ask(caller, command, outbox),
            Request::Pins(order) => self.change_pins(order, outbox),
            Request::Serve(_) => Err(Failure::new(
                format!("it is a mount of {}", self.address.url()),
                "serve a volume on the machine that has its stores",
            )),
            Request::StartJob(view) => {
                self.pins.await_push();
                outbox.reply(DaemonReply::Job(self.start_job(caller, view)?));
                Ok(())
            }
            Request::Secrets => {
                let paths = vec![MountPoint(self.state_root.clone())];
                outbox.reply(DaemonReply::Secrets(Secrets {
                    paths,
                    is_in_a_bucket: false,
                }));
                Ok(())
            }
            Request::StopJob(folder) => self.jobs.stop(&folder.0),
            Request::Browse { .. } | Request::Mount(_) => self.refer_to_server(outbox),
        }
    }

    fn answered(&self) {
        self.state
            .lock()
            .unmounting
            .retain(|thread| *thread != std::thread::current().id());
        self.changed.notify_all();
    }
}
