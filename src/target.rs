//! Finding the volume that a command is about: mounted here, served, or else opened for the
//! command's own use.

use crate::output::{confirm, warn};
use annal_daemon::OpenOptions;
use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use annal_api::commands::{KeyOrder, KeysReply, ManageKeys, Proof, ShowStatus, StatusReply};
use annal_api::mounts::MountInfo;
use annal_api::socket::Client;
use annal_api::text::printable;
use annal_api::{
    Failure, Message, MountPoint, Notice, Passphrase, Request, Result, Sink, Spot, Viewpoint,
    WebOrder, mounts, remote, stores, this_user,
};
use annal_client::Address;
use annal_daemon::{Context, Handle, Plan, Session, gateways, process};

use crate::cli::Global;
use crate::notes::Listener;
use crate::output::{Progress, emit};
use crate::{passphrase, servers};

/// It leaves room for the program itself within 64 MiB.
const RESCUE_MEMORY_BYTES: u64 = 48 << 20;
const LEAST_PAUSE: Duration = Duration::from_secs(1);
const MOST_PAUSE: Duration = Duration::from_secs(60);

pub struct Target<'a> {
    flags: &'a Global,
    place: Place,
    /// The store by which it was named, unless that was by a path in a mount.
    location: Option<String>,
    passphrase: OnceCell<Passphrase>,
    names: RefCell<HashMap<u32, String>>,
    /// How long to wait for a writer elsewhere.
    patience: Duration,
    /// A total for progress that comes without one, once it is known.
    expected_bytes: Arc<AtomicU64>,
}

enum Place {
    Mounted(Client, Option<MountInfo>),
    Served(Box<Address>),
    Stored(Plan),
}

pub fn daemon_of(mount: &MountInfo) -> Result<Client> {
    if mount.source == mounts::JOBS_SOURCE || annal_sandbox::is_inside() {
        return Err(Failure::new(
            "a job may not use annal's commands",
            "run this outside the job",
        ));
    }
    let dead = || {
        Failure::new(
            format!("the daemon behind {} has ended", mount.point.display()),
            "mount the volume there again; all that was synced is safe",
        )
    };
    let unreachable = || {
        Failure::new(
            format!(
                "the daemon behind {} cannot be reached from this namespace",
                mount.point.display()
            ),
            "run this where it was mounted, or set ANNAL_STATE_DIR to that daemon's state \
             directory",
        )
    };
    Client::find(&mount.source, mount.uid).ok_or_else(|| {
        if mount.is_dead() {
            dead()
        } else {
            unreachable()
        }
    })
}

/// The daemon that writes this volume from this state directory.
pub fn writer_of(plan: &Plan) -> Result<Option<Client>> {
    Ok(plan
        .state()?
        .writer()
        .and_then(|socket| Client::find(&socket, this_user().uid)))
}

impl<'a> Target<'a> {
    /// A store, or any path inside a mount.
    pub fn volume(flags: &'a Global, typed: &OsStr) -> Result<Self> {
        // A name or a size that is given alone would be taken for the target, and the command would
        // seem to work.
        let misplaced = || {
            Failure::new(
                format!("{} is not a volume or a path", typed.display()),
                "the target comes first; `.` or `/` will do, and then what is to be set",
            )
        };
        if let Some(volume) = &flags.volume {
            let is_path = typed == volume
                || typed.as_bytes().starts_with(b"/")
                || typed.as_bytes().starts_with(b".");
            return if is_path {
                Self::stored(flags, volume)
            } else {
                Err(misplaced())
            };
        }
        let mount = mounts::resolve(Path::new(typed))
            .ok()
            .filter(|_| !stores::is_remote(typed))
            .and_then(|path| mounts::containing(&path));
        match mount {
            Some(mount)
                if mounts::resolve(Path::new(typed)).is_ok_and(|path| path != mount.point)
                    && is_missing(typed) =>
            {
                Err(misplaced())
            }
            // One volume's store may be kept in another's mount.
            Some(mount)
                if Path::new(typed).file_name().is_none()
                    || !stores::holds_volume(typed, &mount) =>
            {
                Ok(Self::new(
                    flags,
                    None,
                    Place::Mounted(daemon_of(&mount)?, Some(mount)),
                ))
            }
            _ => Self::stored(flags, typed),
        }
    }

    /// Like [`Self::volume`], with the path that was named in it, which need not exist. A store
    /// names the root.
    pub fn tree(flags: &'a Global, typed: &OsStr) -> Result<(Self, Vec<u8>)> {
        if let Some(volume) = &flags.volume {
            let path = if typed == volume {
                Vec::new()
            } else {
                from_root(Path::new(typed))
            };
            return Ok((Self::stored(flags, volume)?, path));
        }
        let resolved = mounts::resolve(Path::new(typed))
            .ok()
            .filter(|_| !stores::is_remote(typed));
        let mount = resolved.as_ref().and_then(|path| mounts::containing(path));
        match resolved.zip(mount) {
            Some((path, mount))
                if Path::new(typed).file_name().is_none()
                    || !stores::holds_volume(typed, &mount) =>
            {
                Self::path(flags, path.as_os_str())
            }
            _ => Ok((Self::stored(flags, typed)?, Vec::new())),
        }
    }

    /// For a setting of the whole volume, which someone who names a folder does not mean to change.
    pub fn whole_volume(flags: &'a Global, typed: &OsStr) -> Result<Self> {
        let target = Self::volume(flags, typed)?;
        if Self::tree(flags, typed)?.1.is_empty() {
            return Ok(target);
        }
        let root = crate::output::quoted(&target.show_whole(b""));
        Err(Failure::new(
            format!(
                "it is a setting of the whole volume, and {} is only a part",
                typed.display()
            ),
            format!(
                "name the root, {root}; for one folder there are `annal history off` and `annal \
                 forget --past`"
            ),
        ))
    }

    /// A path inside a mount, or inside `--volume`, and where that is from the volume's root.
    pub fn path(flags: &'a Global, typed: &OsStr) -> Result<(Self, Vec<u8>)> {
        if let Some(volume) = &flags.volume {
            return Ok((Self::stored(flags, volume)?, from_root(Path::new(typed))));
        }
        require_path(typed)?;
        // A link has a history of its own, so the last name is not followed.
        let resolve =
            |path: &Path| mounts::resolve(path).map_err(|error| Failure::at(typed, error));
        let whole = std::path::absolute(typed).map_err(|error| Failure::at(typed, error))?;
        let unfollowed = whole
            .parent()
            .zip(whole.file_name())
            .map(|(folder, name)| resolve(folder).map(|folder| folder.join(name)))
            .transpose()?;
        let path = unfollowed
            .filter(|path| mounts::containing(path).is_some())
            .map_or_else(|| resolve(&whole), Ok)?;
        let outside = || {
            Failure::new(
                format!("{} is not inside an annal mount", path.display()),
                "name a path in a mount, or put --volume VOLUME before the command; `cp` takes \
                 a version out of a mount, and `annal adopt` makes a folder one",
            )
        };
        let mount = mounts::containing(&path).ok_or_else(outside)?;
        let inside = from_root(
            &mount.root.join(
                path.strip_prefix(&mount.point)
                    .expect("the mount contains it"),
            ),
        );
        Ok((
            Self::new(flags, None, Place::Mounted(daemon_of(&mount)?, Some(mount))),
            inside,
        ))
    }

    /// Like [`Self::path`], for a command that goes into the folder that a link leads to.
    pub fn followed_path(flags: &'a Global, typed: &OsStr) -> Result<(Self, Vec<u8>)> {
        let folder = std::fs::canonicalize(typed).ok().filter(|path| {
            flags.volume.is_none() && path.is_dir() && Path::new(typed).is_symlink()
        });
        Self::path(
            flags,
            folder.as_ref().map_or(typed, |folder| folder.as_os_str()),
        )
    }

    pub fn of_mount(flags: &'a Global, daemon: Client, mount: MountInfo) -> Self {
        Self::new(flags, None, Place::Mounted(daemon, Some(mount)))
    }

    fn new(flags: &'a Global, location: Option<String>, place: Place) -> Self {
        Self {
            flags,
            location,
            place,
            passphrase: OnceCell::new(),
            names: RefCell::default(),
            patience: Duration::ZERO,
            expected_bytes: Arc::default(),
        }
    }

    pub fn waiting(self, patience: Option<Duration>) -> Self {
        Self {
            patience: patience.unwrap_or_default(),
            ..self
        }
    }

    pub fn expected_bytes(&self) -> Arc<AtomicU64> {
        self.expected_bytes.clone()
    }

    pub fn stored(flags: &'a Global, typed: &OsStr) -> Result<Self> {
        if flags.as_of.is_some() {
            let options = OpenOptions {
                as_of: flags.as_of,
                ..OpenOptions::default()
            };
            let plan = Plan::with(typed, false, &options)?;
            return Ok(Self::new(
                flags,
                Some(plan.location.clone()),
                Place::Stored(plan),
            ));
        }
        if remote::is_url(typed) {
            let view = annal_wire::Attachment {
                branch: flags.branch.clone(),
                marker: Some(b"@@".to_vec().into()),
                ..Default::default()
            };
            let address = Box::new(servers::address(flags, typed, view)?);
            return Ok(Self::new(
                flags,
                Some(address.url()),
                Place::Served(address),
            ));
        }
        let mut plan = Plan::new(stores::locate(typed)?, false)?;
        plan.options.upload_limit = flags.limit_upload;
        let location = Some(plan.location.clone());
        Ok(Self::new(
            flags,
            location,
            writer_of(&plan)?.map_or(Place::Stored(plan), |client| Place::Mounted(client, None)),
        ))
    }

    pub fn daemon(&self) -> Option<&Client> {
        match &self.place {
            Place::Mounted(client, _) => Some(client),
            _ => None,
        }
    }

    /// For a number in a reply.
    pub fn user_name(&self, user: u32) -> String {
        self.names
            .borrow()
            .get(&user)
            .cloned()
            .unwrap_or_else(|| user.to_string())
    }

    /// A path from the volume's root, as the user can open it.
    pub fn show(&self, path: &[u8]) -> Vec<u8> {
        let Place::Mounted(_, Some(mount)) = &self.place else {
            return path.to_vec();
        };
        let below = Path::new(if path.is_empty() {
            "/".as_ref()
        } else {
            OsStr::from_bytes(path)
        })
        .strip_prefix(&mount.root);
        below.map_or(path.to_vec(), |below| {
            mount
                .point
                .iter()
                .chain(below)
                .collect::<PathBuf>()
                .as_os_str()
                .as_bytes()
                .to_vec()
        })
    }

    /// Like [`Self::show`], but if it is below a path that was typed, it starts as that did.
    pub fn show_below(&self, typed: &OsStr, resolved: &[u8], path: &[u8]) -> Vec<u8> {
        let start = typed
            .as_bytes()
            .strip_suffix(b"/")
            .unwrap_or(typed.as_bytes());
        let is_same_name =
            Path::new(typed).file_name() == Path::new(OsStr::from_bytes(resolved)).file_name();
        match path
            .strip_prefix(resolved)
            .filter(|_| self.flags.volume.is_none())
        {
            Some(rest) if rest.starts_with(b"/") || is_same_name => [start, rest].concat(),
            _ => self.show(path),
        }
    }

    /// Like [`Self::show`], and the root is never empty.
    pub fn show_whole(&self, path: &[u8]) -> Vec<u8> {
        self.show(if path.is_empty() { b"/" } else { path })
    }

    /// Where the volume is served, if it was named by its URL or by a mount of that.
    pub fn server_address(&self) -> Option<Address> {
        match &self.place {
            Place::Mounted(client, _) => {
                let request = Request::Ask {
                    through: self.viewpoint(),
                    command: ShowStatus.into(),
                };
                client
                    .ask_or_refer::<StatusReply>(&request, &mut |_| true)
                    .ok()?
            }
            Place::Served(address) => Some((**address).clone()),
            Place::Stored(_) => None,
        }
    }

    /// How a command about the same volume starts, if its paths are as [`Self::show`] gives them.
    pub fn program(&self) -> String {
        match self.location.as_ref() {
            Some(volume) => format!(
                "annal --volume {}",
                crate::output::quoted(volume.as_bytes())
            ),
            None => "annal".into(),
        }
    }

    /// Whether each command opens the volume itself, with the passphrase.
    pub fn opens_volume(&self) -> bool {
        matches!(self.place, Place::Stored(_))
    }

    /// Whether it was named by a path in a mount.
    pub fn is_in_a_mount(&self) -> bool {
        matches!(self.place, Place::Mounted(_, Some(_)))
    }

    pub fn unmounted_volume(&self) -> Option<&str> {
        self.location.as_deref()
    }

    pub fn spot(&self, path: Vec<u8>) -> Spot {
        Spot {
            through: self.viewpoint(),
            path,
        }
    }

    /// Another path of the same volume.
    pub fn beside(&self, typed: &OsStr) -> Result<(Self, Vec<u8>)> {
        let (other, path) = Self::path(self.flags, typed)?;
        match (&self.place, &other.place) {
            (Place::Mounted(own, _), Place::Mounted(other, _)) if own != other => {
                Err(Failure::new(
                    "the two paths are not served by one process",
                    "name both in the same mount; a branch is `PATH@@BRANCH`",
                ))
            }
            _ => Ok((other, path)),
        }
    }

    fn viewpoint(&self) -> Viewpoint {
        match &self.place {
            Place::Mounted(_, Some(mount)) => Viewpoint::Mount(MountPoint(mount.point.clone())),
            _ => Viewpoint::Branch(self.flags.branch.clone()),
        }
    }

    /// It is asked for once.
    pub fn passphrase(&self) -> Result<Passphrase> {
        let known = self
            .passphrase
            .get()
            .cloned()
            .map_or_else(|| passphrase::get(self.flags, false), Ok)?;
        Ok(self.passphrase.get_or_init(|| known).clone())
    }

    /// For a command that needs the passphrase.
    pub fn proof(&self) -> Result<Proof> {
        let passphrase = self.passphrase()?;
        match self.place {
            Place::Stored(_) => Ok(None),
            _ => passphrase::prove(&passphrase, |attempt| self.get(attempt)),
        }
    }

    /// For a command that uses the trash unless a passphrase is at hand. It never prompts.
    pub fn offered_proof(&self) -> Result<Proof> {
        if self.opens_volume() {
            return Ok(None);
        }
        let Some(passphrase) = passphrase::offered(self.flags)? else {
            return Ok(None);
        };
        let is_from_flag =
            self.flags.passphrase_file.is_some() || self.flags.passphrase_command.is_some();
        let proof = passphrase::prove(&passphrase, |attempt| {
            let mut tried = self.get(attempt)?;
            // The variable may hold the passphrase of another volume, which a server must not get
            // in a form that is cheap to guess from.
            tried
                .stretchings
                .retain(|stretching| is_from_flag || stretching.is_costly());
            Ok(tried)
        })?;
        if proof.is_none() && is_from_flag {
            warn("warning: the passphrase opens none of the volume's key slots");
        }
        Ok(proof)
    }

    /// The same, and it asks first if what the command takes is then gone for good.
    pub fn confirmed_proof(&self, consequence: &str) -> Result<Proof> {
        let proof = self.offered_proof()?;
        if proof.is_some() || self.opens_volume() {
            confirm(self.flags, consequence)?;
        }
        Ok(proof)
    }

    /// Shows progress and writes output as they come. `accept` takes each reply, and returns
    /// whether more are wanted.
    pub fn ask_while<C: Handle>(
        &self,
        command: C,
        mut accept: impl FnMut(C::Reply) -> bool,
    ) -> Result<()> {
        let mut progress = Progress::default();
        let sink = &mut |message| {
            match message {
                Message::Reply(reply) => return progress.aside(|| accept(reply)),
                Message::Output(bytes) => {
                    emit(&bytes);
                    progress.add(bytes.len() as u64);
                }
                Message::Notice(Notice::Progress { done, total }) => {
                    progress.set(
                        done,
                        total.max(self.expected_bytes.swap(0, Ordering::Relaxed)),
                    );
                }
                Message::Notice(Notice::Name(user, name)) => {
                    self.names.borrow_mut().insert(user, name);
                }
                Message::Notice(Notice::LeftOut(note)) => {
                    progress.aside(|| Listener::new(self.flags, b".").hear(note))
                }
                Message::Notice(Notice::Trashed(info)) => {
                    progress.aside(|| warn(&crate::notes::of_trashed(&info)))
                }
                Message::Notice(Notice::Stamps { .. } | Notice::Elsewhere(_)) => {}
            }
            true
        };
        self.converse(command, sink)
    }

    /// Hands every message to `sink`.
    pub fn converse<C: Handle>(&self, command: C, sink: Sink<C::Reply>) -> Result<()> {
        if self.flags.limit_upload.is_some() && !self.opens_volume() && command.needs().writes {
            warn(
                "warning: the volume is open in a mount or a server, whose own --limit-upload applies",
            );
        }
        if self.flags.as_of.is_some() && !self.opens_volume() {
            return Err(Failure::new(
                "--as-of is for a locked copy, and this is a mount",
                "give the copy's s3:// location; a moment of a mount is PATH@@TIME",
            ));
        }
        match &self.place {
            Place::Mounted(client, _) => client.ask(self.viewpoint(), command, sink),
            Place::Served(address) => remote::ask(address, command, sink),
            Place::Stored(plan) => {
                let mut plan = plan.clone();
                plan.writing = command.needs().writes;
                if crate::IS_RESCUE {
                    plan.options.memory = RESCUE_MEMORY_BYTES;
                }
                self.answer_here(&plan, &self.open(&plan)?, command, sink)
            }
        }
    }

    fn open(&self, plan: &Plan) -> Result<Session> {
        let passphrase = self.passphrase()?;
        let began = Instant::now();
        let mut has_told = false;
        loop {
            let left = self.patience.saturating_sub(began.elapsed());
            match plan.open(&passphrase) {
                Err(failure) if failure.is_busy && !left.is_zero() => {
                    if !std::mem::replace(&mut has_told, true) {
                        warn(&format!(
                            "Waiting, since {}.",
                            printable(failure.cause().as_bytes())
                        ));
                    }
                    // Each attempt stretches the passphrase, and costs some requests.
                    std::thread::sleep(
                        (began.elapsed() / 4)
                            .clamp(LEAST_PAUSE, MOST_PAUSE)
                            .min(left),
                    );
                }
                opened => return opened,
            }
        }
    }

    fn answer_here<C: Handle>(
        &self,
        plan: &Plan,
        session: &Session,
        command: C,
        sink: Sink<C::Reply>,
    ) -> Result<()> {
        let context = Context::of_opener(&session.volume, self.viewpoint(), &plan.state_root);
        let answered = annal_daemon::answer(&context, command, sink);
        let closed = session.volume.close();
        answered?;
        Ok(closed?)
    }

    /// Like [`Self::ask_while`], for all the replies.
    pub fn ask<C: Handle>(&self, command: C, mut take: impl FnMut(C::Reply)) -> Result<()> {
        self.ask_while(command, |reply| {
            take(reply);
            true
        })
    }

    /// For a command that has one reply.
    pub fn get<C: Handle>(&self, command: C) -> Result<C::Reply> {
        let mut answer = None;
        self.ask(command, |reply| answer = Some(reply))?;
        answer.ok_or_else(|| {
            Failure::new(
                "the daemon gave no answer",
                "if annal was upgraded, unmount and mount again",
            )
        })
    }

    /// For a command that has none.
    pub fn run(&self, command: impl Handle<Reply = ()>) -> Result<()> {
        self.ask(command, drop)
    }

    /// It also reaches a volume that no longer opens, because too few of its stores are left or
    /// still have their keys.
    pub fn destroy_keys(&self, mut take: impl FnMut(KeysReply)) -> Result<()> {
        let passphrase = self.passphrase()?;
        let command = ManageKeys {
            proof: self.proof()?,
            order: KeyOrder::Destroy,
        };
        let Place::Stored(plan) = &self.place else {
            return self.ask(command, take);
        };
        match (Plan {
            writing: true,
            ..plan.clone()
        })
        .open(&passphrase)
        {
            Ok(session) if session.volume.log().is_writable() => {
                return self.answer_here(plan, &session, command, &mut |message| {
                    if let Message::Reply(reply) = message {
                        take(reply);
                    }
                    true
                });
            }
            Err(failure) if !failure.only_remains => return Err(failure),
            Ok(_) | Err(_) => {}
        }
        let connect: annal_log::Connect = Arc::new(stores::connect);
        let store = stores::connect(&plan.location);
        for missed in
            annal_log::destroy_remains(&annal_env::Env::system(), &*store, &connect, &passphrase)?
        {
            take(KeysReply::KeepsOldKeys(missed));
        }
        Ok(())
    }

    /// Serves the history browser, wherever the volume is open, until this process is asked to end.
    pub fn browse(&self, order: WebOrder, tell: gateways::Tell) -> Result<()> {
        let client = match &self.place {
            Place::Stored(plan) => {
                return process::web::of_stored(
                    plan,
                    &self.passphrase()?,
                    (&self.viewpoint(), &order),
                    tell,
                );
            }
            Place::Served(address) => {
                return process::web::of_served((**address).clone(), &order, tell);
            }
            Place::Mounted(client, _) => client,
        };
        let request = Request::Browse {
            through: self.viewpoint(),
            order: order.clone(),
        };
        let mut has_begun = false;
        let referred = client.ask_or_refer(&request, &mut |message| {
            has_begun = true;
            match message {
                Message::Reply(reply) => tell(reply),
                Message::Notice(_) | Message::Output(_) => true,
            }
        });
        match referred {
            Ok(Some(address)) => process::web::of_served(address, &order, tell),
            Ok(None) => Ok(()),
            Err(_) if has_begun => Err(Failure::new(
                "the mount or server that had the volume open has ended",
                "run `annal web` again",
            )),
            Err(failure) => Err(failure),
        }
    }
}

pub fn require_path(typed: &OsStr) -> Result<()> {
    let hint = "write `annal --volume URL COMMAND …`, with paths from the volume's root";
    if remote::is_url(typed) {
        Err(Failure::new(
            format!("{} is a URL, and a path is needed", typed.display()),
            hint,
        ))
    } else {
        Ok(())
    }
}

pub fn from_root(path: &Path) -> Vec<u8> {
    let mut names = Vec::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => names.push([b"/", name.as_bytes()].concat()),
            Component::ParentDir => _ = names.pop(),
            _ => {}
        }
    }
    names.concat()
}

fn is_missing(path: &OsStr) -> bool {
    std::fs::symlink_metadata(path).is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
}
