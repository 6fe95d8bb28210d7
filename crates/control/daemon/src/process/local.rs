//! The process behind the mounts of a volume whose stores it holds.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use annal_api::commands::{KeyOrder, ManageKeys};
use annal_api::socket::Handler;
use annal_api::state::VolumeState;
use annal_api::{
    AnyCommand, Concern, DaemonInfo, DaemonReply, Failure, JobView, MountOrder, MountPoint, Outbox,
    Request, Result, Secrets, ServeOrder, Viewpoint, WebOrder, mounts, socket, stores,
};
use annal_fs::{Caller, FileSystem};
use annal_fuse::Connection;
use annal_server::Served;
use annal_volume::{Files, FilesOptions};
use parking_lot::{Condvar, Mutex};

use super::switch::Switch;
use super::{LET_GO_WITHIN, Mounted, mount_failure, offering};
use crate::answering::dispatch;
use crate::context::not_an_admin;
use crate::gateways::{Entrance, Tell};
use crate::jobs::{Jobs, Opened};
use crate::{Context, Plan, Session, gateways, health};

pub struct Daemon {
    itself: Weak<Self>,
    session: Session,
    state_root: PathBuf,
    own_state: VolumeState,
    socket: String,
    jobs: Arc<Jobs>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Clone)]
struct Mount {
    order: MountOrder,
    files: Arc<Files>,
    switch: Arc<Switch>,
    kernel: Arc<Connection>,
}

#[derive(Default)]
struct State {
    mounts: Vec<Mount>,
    /// Commands that are unmounting. Each gets its answer before the process ends.
    unmounting: Vec<std::thread::ThreadId>,
    /// Set once the volume has been offered to other machines.
    served: Option<Arc<Served>>,
}

/// Ends the session of a mount that has become a client.
fn leave(mount: &Switch) {
    if let Some(client) = mount.client() {
        if let Err(errno) = client.drain() {
            tracing::error!("the last changes of a mount were not made: {errno}");
        }
        client.leave();
    }
}

impl Daemon {
    /// Returns once the mount can be used.
    pub fn start(plan: &Plan, passphrase: &[u8], order: MountOrder) -> Result<Arc<Self>> {
        let session = plan.open(passphrase)?;
        let own_state = plan.state()?;
        let socket = socket::new_socket_name();
        let daemon = Arc::new_cyclic(|itself| Self {
            itself: itself.clone(),
            state_root: plan.state_root.clone(),
            own_state,
            jobs: Jobs::new(&plan.state_root, session.volume.memory_bytes(), false),
            session,
            socket,
            state: Mutex::default(),
            changed: Condvar::new(),
        });
        let stopped = daemon.clone();
        let started = (socket::listen(&daemon.socket, &plan.state_root, daemon.clone())
            .map_err(super::out_of_resources))
        .and_then(|()| super::on_signal(move || stopped.stop()))
        .and_then(|()| daemon.mount(order, true));
        if started.is_err() {
            let _ = daemon.session.volume.close();
        }
        started?;
        if let Some(command) = &plan.options.on_health {
            health::watch(Arc::downgrade(&daemon.session.volume), command.clone());
        }
        if daemon.session.volume.log().is_writable() {
            daemon.own_state.set_writer(&daemon.socket);
        }
        Ok(daemon)
    }

    fn mount(self: &Arc<Self>, order: MountOrder, is_first: bool) -> Result<()> {
        let volume = &self.session.volume;
        if let Some(store) = volume
            .log()
            .stores()
            .iter()
            .find(|store| stores::overlap(&store.location, &order.point))
        {
            return Err(stores::overlap_failure(&store.location, &order.point));
        }
        let read_only =
            order.view.read_only || order.view.at.is_some() || !volume.log().is_writable();
        let marker = order.view.marker.clone();
        let files = Arc::new(Files::new(
            volume.clone(),
            FilesOptions {
                marker,
                read_only,
                branch: order.view.branch.clone(),
                at: order.view.at.clone(),
                mount_point: Some(order.point.clone()),
                ..FilesOptions::default()
            },
        )?);
        if let Some(branch) = &order.view.branch
            && !read_only
            && files.names().is_only_mount()
        {
            volume.writer()?.void_ticket(branch)?;
        }
        let options = annal_fuse::Options {
            source: self.socket.clone(),
            read_only,
            allow_other: order.view.allow_other,
            volatile: volume.log().is_follower(),
            shared: false,
            threads: if is_first {
                annal_fuse::threads_for(volume.memory_bytes())
            } else {
                annal_fuse::FEW_THREADS
            },
            for_kernel: order.view.mount_options.clone(),
        };
        let daemon = self.clone();
        let ended = files.clone();
        let mut state = self.state.lock();
        if state.mounts.is_empty() && !is_first {
            return Err(Failure::new(
                "the volume is being unmounted",
                "try again in a moment",
            ));
        }
        // Each mount has its own caches and locks in the kernel, which know nothing of the other's
        // writes.
        if let Some(other) = state
            .mounts
            .iter()
            .find(|mount| mount.files.shares_branch_with(&files))
        {
            let hint = if annal_api::mounts::points().contains(&other.order.point) {
                "use that mount, bind it with `mount --bind`, add --branch, or name a store and \
                 add --read-only"
            } else {
                "it has been unmounted there, and a program or a job still holds it; wait for that to end"
            };
            return Err(Failure::new(
                format!(
                    "the volume is in use: this branch is mounted at {}",
                    other.order.point.display()
                ),
                hint,
            ));
        }
        if order.view.at.is_none() && !files.names().is_only_mount() {
            return Err(Failure::new(
                "a job is running on this branch",
                "wait for it, or read the branch as PATH@@BRANCH",
            ));
        }
        let switch = Switch::new(files.clone());
        if let Some(served) = &state.served {
            offering::make_client(served, &switch, &order.view)?;
        }
        let kernel = annal_fuse::mount(switch.clone(), &order.point, options, move || {
            daemon.remove(&ended)
        })
        .map_err(|error| {
            leave(&switch);
            mount_failure(&order, error)
        })?;
        state.mounts.push(Mount {
            order,
            files,
            switch,
            kernel: Arc::new(kernel),
        });
        Ok(())
    }

    fn remove(&self, files: &Arc<Files>) {
        files.detach();
        for mount in self
            .mounts()
            .iter()
            .filter(|mount| Arc::ptr_eq(&mount.files, files))
        {
            leave(&mount.switch);
        }
        let mut state = self.state.lock();
        state
            .mounts
            .retain(|mount| !Arc::ptr_eq(&mount.files, files));
        self.changed.notify_all();
    }

    fn mounts(&self) -> Vec<Mount> {
        self.state.lock().mounts.clone()
    }

    fn mount_at(&self, point: &Path) -> Option<Mount> {
        self.state
            .lock()
            .mounts
            .iter()
            .find(|mount| mount.order.point == point)
            .cloned()
    }

    /// Whether the kernel has any of its mounts. This is exact as soon as `umount` has returned.
    fn is_in_use(&self) -> bool {
        let mounts = self.mounts();
        for mount in mounts.iter().filter(|mount| mount.kernel.has_ended()) {
            self.remove(&mount.files);
        }
        !self.state.lock().mounts.is_empty()
    }

    fn write_back(&self) {
        for mount in self.mounts() {
            mount.kernel.write_back();
        }
        self.jobs.write_back();
    }

    fn sync(&self) -> Result<()> {
        self.write_back();
        let volume = &self.session.volume;
        // A writer that has been replaced can store nothing, and that must not keep it mounted.
        if volume.log().is_writable() {
            for client in self
                .mounts()
                .iter()
                .filter_map(|mount| mount.switch.client())
            {
                client.sync().map_err(annal_volume::Error::from)?;
            }
            volume.sync()?;
        }
        Ok(())
    }

    fn unmount(&self, point: &Path) -> Result<()> {
        let Mount { files, kernel, .. } =
            self.mount_at(point).ok_or_else(super::not_the_original)?;
        if self.mounts().len() == 1 {
            self.jobs.require_none()?;
        }
        // While the stores fail, the mount stays, since it is the only way to the changes that they
        // lack.
        self.sync()?;
        self.state
            .lock()
            .unmounting
            .push(std::thread::current().id());
        super::unmount(point)?;
        let is_mounted = |state: &mut State| {
            state
                .mounts
                .iter()
                .any(|mount| Arc::ptr_eq(&mount.files, &files))
        };
        self.changed
            .wait_while_for(&mut self.state.lock(), is_mounted, LET_GO_WITHIN);
        kernel.stop();
        self.remove(&files);
        Ok(())
    }

    /// For after an unmount.
    fn store_the_rest(&self, outbox: &mut Outbox) -> Result<()> {
        let volume = &self.session.volume;
        let stored = if self.is_in_use() {
            volume.sync()
        } else {
            self.stop_others();
            volume.close()
        };
        let hint = if volume.log().is_writable() {
            "the daemon keeps trying until the stores are back"
        } else {
            "mount again to see what the other writer has"
        };
        stored.map_err(|error| {
            Failure::new(error, hint)
                .during("it is unmounted, but its last changes were not stored")
        })?;
        let points = self.mounts().into_iter().map(|mount| mount.order.point);
        outbox.reply(DaemonReply::Daemon(DaemonInfo::of_this_process(points)));
        Ok(())
    }

    /// Ends the jobs, and sends the clients away.
    fn stop_others(&self) {
        self.jobs.stop_all();
        if let Some(served) = self.served() {
            served.close(super::server::LAST_CHANGES_WITHIN);
        }
    }

    fn served(&self) -> Option<Arc<Served>> {
        self.state.lock().served.clone()
    }

    fn serve(&self, order: ServeOrder, outbox: &mut Outbox) -> Result<()> {
        let volume = &self.session.volume;
        volume.writer()?;
        // A mistake in the address must not cost the mount its speed.
        drop(gateways::listen(&order.listen)?);
        let mut state = self.state.lock();
        if !state
            .mounts
            .iter()
            .all(|mount| mount.kernel.drop_all_names())
        {
            return Err(Failure::new(
                "before Linux 6.16 a local mount cannot be kept in step with clients",
                "unmount it, serve its store, and mount the URL",
            ));
        }
        let served = state
            .served
            .get_or_insert_with(|| offering::start(volume))
            .clone();
        for mount in &state.mounts {
            offering::make_client(&served, &mount.switch, &mount.order.view)?;
        }
        drop(state);
        offering::listen(
            &served,
            order,
            &self.state_root,
            || !self.mounts().is_empty(),
            outbox,
        )
    }

    fn start_job(&self, runner: &Caller, view: JobView) -> Result<MountPoint> {
        let volume = &self.session.volume;
        let mounts = self.mounts();
        let marker = mounts
            .iter()
            .find_map(|mount| mount.order.view.marker.clone());
        let options = FilesOptions {
            marker: marker.filter(|_| view.has_history),
            branch: Some(view.branch),
            mount_point: Some(view.place.0),
            ..FilesOptions::default()
        };
        let files = Arc::new(Files::new(volume.clone(), options)?);
        if !files.names().is_only_mount() {
            return Err(Failure::new(
                "the branch is mounted, or another job is running on it",
                "choose another name",
            ));
        }
        let opened = Opened {
            files: files.clone(),
            close: Box::new(move || {
                files.detach();
                Ok(())
            }),
        };
        self.jobs.start(runner, opened, view.space).map(MountPoint)
    }

    fn secrets(&self) -> Secrets {
        let locations: Vec<String> = self
            .session
            .volume
            .log()
            .stores()
            .into_iter()
            .map(|store| store.location)
            .collect();
        let (buckets, folders): (Vec<_>, Vec<_>) = locations
            .iter()
            .partition(|location| stores::is_remote(location.as_ref()));
        let places = folders
            .into_iter()
            .map(PathBuf::from)
            .chain([self.state_root.clone()]);
        let passphrases = self
            .mounts()
            .into_iter()
            .filter_map(|mount| mount.order.view.passphrase_file);
        Secrets {
            paths: places.map(MountPoint).chain(passphrases).collect(),
            is_in_a_bucket: !buckets.is_empty(),
        }
    }

    /// It shows what a mount shows, and ends with that.
    fn browse(&self, through: &Viewpoint, order: &WebOrder, tell: Tell) -> Result<()> {
        let find = |point: &Path| self.mount_at(point).map(|mount| mount.order);
        let (options, point) = match through {
            Viewpoint::Branch(branch) => (
                FilesOptions {
                    branch: branch.clone(),
                    ..Default::default()
                },
                None,
            ),
            Viewpoint::Mount(point) => {
                let MountOrder { point, view } =
                    find(&point.0).ok_or_else(super::not_the_original)?;
                (
                    FilesOptions {
                        branch: view.branch,
                        at: view.at,
                        read_only: view.read_only,
                        ..Default::default()
                    },
                    Some(point),
                )
            }
        };
        let is_mounted = || {
            point.as_ref().map_or_else(
                || !self.state.lock().mounts.is_empty(),
                |point| find(point).is_some(),
            )
        };
        let entrance = match self.served() {
            Some(served) if options.at.is_none() && !options.read_only => {
                let user = annal_api::this_user();
                let claim = annal_server::Claim::Keeper(
                    (user.uid, user.gid),
                    crate::context::user_name(user.uid),
                );
                Entrance::served(
                    &order.name,
                    &served,
                    &self.state_root,
                    (claim, options.branch),
                )?
            }
            _ => Entrance::local(&order.name, &self.session.volume, &self.state_root, options)?,
        };
        gateways::browse(entrance, order, &is_mounted, tell)
    }

    fn answer(
        &self,
        caller: &Caller,
        through: Viewpoint,
        command: AnyCommand,
        outbox: &mut Outbox,
    ) -> Result<()> {
        let is_admin = super::is_admin(caller);
        let may_use = |order: &MountOrder| {
            is_admin || (order.view.allow_other && mounts::is_reachable(&order.point, caller))
        };
        let usable = self
            .mounts()
            .into_iter()
            .filter(|mount| may_use(&mount.order));
        let mounts: Vec<_> = usable
            .map(|mount| (mount.order.point, mount.files))
            .collect();
        if !mounts.is_empty() && command.needs().concern == Concern::Content {
            self.write_back();
        }
        let destroys = matches!(
            command,
            AnyCommand::ManageKeys(ManageKeys {
                order: KeyOrder::Destroy,
                ..
            })
        );
        let caller = if is_admin {
            caller.as_admin()
        } else {
            caller.clone()
        };
        let served = self.served();
        let context = Context {
            mounts,
            served: served.as_ref(),
            ..Context::new(&self.session.volume, caller, through, &self.state_root)
        };
        dispatch(&context, command, outbox)?;
        // This process holds the last copy of the keys.
        if destroys {
            self.state
                .lock()
                .unmounting
                .push(std::thread::current().id());
            self.detach_all();
        }
        Ok(())
    }

    fn stop(&self) {
        super::await_last_changes(|| {
            self.mounts()
                .iter()
                .map(|mount| mount.kernel.changes())
                .sum()
        });
        self.detach_all();
    }

    fn detach_all(&self) {
        for mount in self.mounts() {
            super::detach(&mount.order.point, &self.socket);
            mount.kernel.stop();
            self.remove(&mount.files);
        }
    }
}

impl Mounted for Daemon {
    fn warning(&self) -> Option<String> {
        super::trouble(&self.session.volume)
    }

    fn run(&self) {
        self.changed.wait_while(&mut self.state.lock(), |state| {
            !state.mounts.is_empty() || !state.unmounting.is_empty()
        });
        self.stop_others();
        super::close(&self.session.volume);
        if self.own_state.writer().as_ref() == Some(&self.socket) {
            self.own_state.clear_writer();
        }
    }
}

impl Handler for Daemon {
    fn handle(&self, caller: &Caller, request: Request, outbox: &mut Outbox) -> Result<()> {
        let is_admin = super::is_admin(caller);
        match request {
            Request::Hello if self.is_in_use() => Ok(()),
            Request::Hello => super::await_own_end(),
            Request::Mount(_)
            | Request::Unmount { .. }
            | Request::Browse { .. }
            | Request::StartJob(_)
            | Request::StopJob(_)
            | Request::Secrets
            | Request::Serve(_)
            | Request::Hold
            | Request::Unmounted
                if !is_admin =>
            {
                Err(not_an_admin())
            }
            Request::Hold => {
                self.sync()?;
                self.state
                    .lock()
                    .unmounting
                    .push(std::thread::current().id());
                super::await_hangup(outbox);
                Ok(())
            }
            Request::Unmounted => self.store_the_rest(outbox),
            Request::Serve(order) => self.serve(order, outbox),
            Request::Pins(_) => Err(Failure::new(
                "this machine has the volume's stores itself, and needs no server",
                "folders are pinned in a mount of annal://HOST:PORT/NAME",
            )),
            Request::StartJob(view) => {
                outbox.reply(DaemonReply::Job(self.start_job(caller, view)?));
                Ok(())
            }
            Request::Secrets => {
                outbox.reply(DaemonReply::Secrets(self.secrets()));
                Ok(())
            }
            Request::StopJob(folder) => self.jobs.stop(&folder.0),
            Request::Browse { through, order } => {
                self.browse(&through, &order, &mut |reply| outbox.reply(reply))
            }
            Request::Unmount { point } => {
                self.unmount(&point)?;
                self.store_the_rest(outbox)
            }
            Request::Mount(order) => {
                self.itself
                    .upgrade()
                    .expect("it is being called")
                    .mount(order, false)?;
                outbox.reply(DaemonReply::Daemon(DaemonInfo::of_this_process([])));
                Ok(())
            }
            Request::Ask { through, command } => self.answer(caller, through, command, outbox),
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
