//! `annal mount`: the checks that come first, and starting the daemon.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use annal_api::mounts::MountInfo;
use annal_api::socket::Client;
use annal_api::text::printable;
use annal_api::{
    DaemonReply, Failure, Message, MountOrder, NEW_PASSPHRASE_VARIABLE, PASSPHRASE_VARIABLE,
    Passphrase, Request, Result, mounts, remote, state, stores,
};
use annal_client::Address;
use annal_daemon::process::Mounted;
use annal_daemon::{Plan, process};
use annal_log::Error as LogError;
use annal_store::Contents;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::cli::{Global, Mount};
use crate::output::{quoted, say, warn, with_path};
use crate::{passphrase, servers, target};

const DEFAULT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(120);
/// `mount` gives its helper none when a user runs it.
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Sent to the daemon on a pipe, so that a passphrase or a key is in no argument or variable of it.
#[derive(Serialize, Deserialize)]
struct Launch {
    source: Source,
    order: MountOrder,
}

#[derive(Serialize, Deserialize)]
enum Source {
    Stored(Plan, Passphrase),
    Served(process::remote::Plan),
}

/// The daemon's one line of output: a warning, if there is one.
type Started = Result<Option<String>>;

fn passphrase_file(flags: &Global) -> Option<annal_api::MountPoint> {
    flags
        .passphrase_file
        .as_ref()?
        .canonicalize()
        .ok()
        .map(annal_api::MountPoint)
}

pub fn run(flags: &Global, mount: &Mount) -> Result<()> {
    let point = mounts::resolve(&mount.dir).map_err(|error| Failure::at(&mount.dir, error))?;
    let state_root = state::root()?;
    let mut order = MountOrder {
        point: point.clone(),
        view: annal_api::MountView {
            passphrase_file: passphrase_file(flags),
            ..mount.view.to_view()
        },
    };
    if flags.as_of.is_some() {
        let open = &mount.open;
        if !mount.volume.as_bytes().starts_with(b"s3://")
            || mount.create
            || open.take_over
            || open.degraded
        {
            return Err(Failure::new(
                "--as-of opens a locked copy in a bucket, and only to read it",
                "give its s3:// location, without --create, --take-over or --degraded; --at \
                 shows a moment of any volume",
            ));
        }
        order.view.read_only = true;
    }
    if state_root.starts_with(&point) {
        return Err(Failure::new(
            format!(
                "the state directory {} is inside the mount point",
                state_root.display()
            ),
            "set ANNAL_STATE_DIR to a folder elsewhere",
        ));
    }
    let report = |pid: u32, warning: Option<String>| {
        // The helper for fstab has more to note.
        if !std::env::args_os()
            .next()
            .is_some_and(|program| crate::fstab::is_helper(&program))
        {
            crate::fstab::note_options(&point, &[]);
        }
        if let Some(warning) = &warning {
            warn(&format!("warning: {}", printable(warning.as_bytes())));
        }
        if flags.json {
            say(with_path(
                json!({ "pid": pid }),
                "mount",
                point.as_os_str().as_bytes(),
            ));
        } else if crate::terminal::is_terminal() {
            let point = quoted(point.as_os_str().as_bytes());
            say(format!(
                "Mounted at {point}. To see what happens there: annal log {point}"
            ));
        }
    };
    let source = if let Some(existing) = named_mount(&mount.volume) {
        check_beside(mount, &point)?;
        let daemon = target::daemon_of(&existing)?;
        match add_to(&daemon, &order)? {
            Added::To(pid) => {
                report(pid, None);
                return Ok(());
            }
            Added::Elsewhere(address) => {
                Source::Served(served(mount, &point, state_root, |view| {
                    Ok(Address { view, ..*address })
                })?)
            }
        }
    } else if remote::is_url(&mount.volume) {
        let address = |view| servers::address(flags, &mount.volume, view);
        Source::Served(served(mount, &point, state_root, address)?)
    } else {
        let plan = stored(flags, mount, &point)?;
        // A mount that follows, or one that is to replace the writer, needs a process of its own.
        let may_share = !mount.foreground
            && flags.as_of.is_none()
            && !mount.open.take_over
            && (plan.writing || mount.view.at.is_some());
        let writer = if may_share && holds_volume(&plan) {
            target::writer_of(&plan)?
        } else {
            None
        };
        if let Some(daemon) = writer {
            // Whoever may use the daemon can read and change every branch already.
            if mount.view.branch.is_none() {
                check_passphrase(&daemon, &passphrase::get(flags, false)?)?;
            }
            std::fs::create_dir_all(&point).map_err(|error| Failure::at(&point, error))?;
            if let Added::To(pid) = add_to(&daemon, &order)? {
                report(pid, None);
            }
            return Ok(());
        }
        let passphrase = unlock_or_create(flags, mount, &plan)?;
        std::fs::create_dir_all(&point).map_err(|error| Failure::at(&point, error))?;
        Source::Stored(plan, passphrase)
    };
    if !mount.foreground {
        return spawn(&Launch { source, order }).map(|(pid, warning)| report(pid, warning));
    }
    let daemon = start(Launch { source, order })?;
    report(std::process::id(), daemon.warning());
    process::tell_systemd_ready();
    daemon.run();
    Ok(())
}

/// Mounts a volume in the usual way, with a passphrase that is at hand.
pub fn start_daemon(
    flags: &Global,
    plan: &Plan,
    passphrase: &Passphrase,
    point: &Path,
) -> Result<()> {
    let view = annal_api::MountView {
        marker: Some(b"@@".into()),
        passphrase_file: passphrase_file(flags),
        ..Default::default()
    };
    let launch = Launch {
        source: Source::Stored(plan.clone(), passphrase.clone()),
        order: MountOrder {
            point: point.into(),
            view,
        },
    };
    spawn(&launch)?;
    crate::fstab::note_options(point, &[]);
    Ok(())
}

/// The same for a served volume. Returns the daemon's number.
pub fn start_client(address: Address, point: &Path) -> Result<u32> {
    let options = annal_daemon::OpenOptions::default();
    let view = annal_api::MountView {
        marker: address.view.marker.as_deref().cloned(),
        ..Default::default()
    };
    let launch = Launch {
        source: Source::Served(process::remote::Plan {
            address,
            state_root: state::root()?,
            memory_bytes: options.memory,
            cache_bytes: options.cache,
            timeout: DEFAULT_TIMEOUT,
        }),
        order: MountOrder {
            point: point.into(),
            view,
        },
    };
    let (pid, _) = spawn(&launch)?;
    crate::fstab::note_options(point, &[]);
    Ok(pid)
}

fn stored(flags: &Global, mount: &Mount, point: &Path) -> Result<Plan> {
    if mount.numeric_owners || mount.timeout.is_some() || flags.token.is_some() {
        return Err(Failure::new(
            "--token, --timeout and --numeric-owners are for a served volume",
            "give its URL, or leave them out",
        ));
    }
    let writing = !mount.view.read_only && mount.view.at.is_none() && flags.as_of.is_none();
    let options = annal_daemon::OpenOptions {
        as_of: flags.as_of,
        ..mount.open.to_options(flags)
    };
    let plan = Plan::with(&mount.volume, writing, &options)?;
    if stores::overlap(&plan.location, point) {
        return Err(stores::overlap_failure(&plan.location, point));
    }
    check_point(point, mount.create)?;
    Ok(plan)
}

fn holds_volume(plan: &Plan) -> bool {
    plan.state().is_ok()
}

fn unlock_or_create(flags: &Global, mount: &Mount, plan: &Plan) -> Result<Passphrase> {
    if flags.as_of.is_some() {
        plan.state()?;
        return passphrase::get(flags, false);
    }
    match annal_log::volume_id(&*stores::connect(&plan.location)) {
        Err(LogError::NotAVolume {
            contents: Contents::Missing | Contents::Empty,
            ..
        }) if mount.create => {
            super::init::create(flags, std::slice::from_ref(&plan.location), None)
        }
        Err(error) => Err(error.into()),
        Ok(_) => passphrase::get(flags, false),
    }
}

/// The mount that is named in place of a store. A folder inside one is a store of another volume.
pub fn named_mount(typed: &OsStr) -> Option<MountInfo> {
    if stores::is_remote(typed) {
        return None;
    }
    let path = mounts::resolve(Path::new(typed)).ok()?;
    mounts::containing(&path).filter(|mount| {
        mount.point == path
            && annal_log::volume_id(&*stores::connect(&path.to_string_lossy())).is_err()
    })
}

fn check_beside(mount: &Mount, point: &Path) -> Result<()> {
    let open = &mount.open;
    if mount.create
        || mount.foreground
        || open.take_over
        || open.degraded
        || open.accept_rollback
        || !open.moved.is_empty()
    {
        return Err(Failure::new(
            "--create, --foreground, --store, --take-over, --degraded and --accept-rollback are \
             for opening a volume, and this one is open",
            "leave them out, or name one of its stores",
        ));
    }
    check_point(point, false)
}

enum Added {
    /// By the process with this number.
    To(u32),
    /// The daemon is that of a served volume, and each mount of one is a client of its own.
    Elsewhere(Box<Address>),
}

fn check_passphrase(daemon: &Client, passphrase: &[u8]) -> Result<()> {
    let proof = passphrase::prove(passphrase, |attempt| {
        let mut tried = Default::default();
        daemon.ask(
            annal_api::Viewpoint::Branch(None),
            attempt,
            &mut |message| {
                if let Message::Reply(reply) = message {
                    tried = reply;
                }
                true
            },
        )?;
        Ok(tried)
    })?;
    if proof.is_none() {
        return Err(annal_log::Error::WrongPassphrase.into());
    }
    Ok(())
}

/// Has a daemon that has the volume open make one more mount.
fn add_to(daemon: &Client, order: &MountOrder) -> Result<Added> {
    // The kernel would have that daemon wait for this very mount.
    if mounts::is_automount_point(&order.point) {
        return Err(Failure::new(
            "the volume is mounted already, and only its first mount can be an automount",
            "leave x-systemd.automount out of this line",
        ));
    }
    let mut pid = 0;
    let referred = daemon.ask_or_refer(&Request::Mount(order.clone()), &mut |message| {
        if let Message::Reply(DaemonReply::Daemon(daemon)) = message {
            pid = daemon.pid;
        }
        true
    })?;
    Ok(referred.map_or(Added::To(pid), |address| {
        Added::Elsewhere(Box::new(address))
    }))
}

fn served(
    mount: &Mount,
    point: &Path,
    state_root: PathBuf,
    address: impl FnOnce(annal_wire::Attachment) -> Result<Address>,
) -> Result<process::remote::Plan> {
    let open = &mount.open;
    let view = &mount.view;
    if mount.create
        || open.take_over
        || open.degraded
        || open.accept_rollback
        || open.on_health.is_some()
        || !open.moved.is_empty()
    {
        return Err(Failure::new(
            "--create, --store, --take-over, --degraded, --accept-rollback and --on-health are \
             about stores, which the server holds",
            "leave them out here",
        ));
    }
    // Without the owners, whoever can write the volume would choose what runs as this user, and
    // what it may open.
    if !mount.numeric_owners
        && view
            .mount_options
            .iter()
            .any(|option| option == "suid" || option == "dev")
    {
        return Err(Failure::new(
            "suid and dev need the true owners of a served volume's files",
            "add --numeric-owners, or leave them out",
        ));
    }
    check_point(point, false)?;
    let view = annal_wire::Attachment {
        branch: view.branch.clone(),
        at: view.at.clone(),
        marker: view.to_view().marker.map(Into::into),
        read_only: view.read_only,
        numeric_owners: mount.numeric_owners,
        mount_point: Some(point.as_os_str().as_bytes().to_vec().into()),
    };
    let address = address(view)?;
    let timeout = mount.timeout.unwrap_or(DEFAULT_TIMEOUT);
    Ok(process::remote::Plan {
        address,
        state_root,
        memory_bytes: open.memory,
        cache_bytes: open.cache,
        timeout,
    })
}

/// Clears a mount whose daemon has died, and refuses a folder whose contents a mount would hide.
pub fn check_point(point: &Path, may_be_missing: bool) -> Result<()> {
    while let Some(mount) = mounts::containing(point).filter(|mount| mount.point == point) {
        if target::daemon_of(&mount).is_ok() || !mount.is_dead() {
            return Err(Failure::new(
                format!("a volume is already mounted at {}", point.display()),
                "unmount it first, or choose another folder",
            ));
        }
        annal_fuse::unmount(point, true).map_err(|error| Failure::at(point, error))?;
    }
    match std::fs::read_dir(point).map(|mut entries| entries.next().is_none()) {
        Ok(true) => Ok(()),
        Ok(false) => Err(Failure::new(
            format!("{} is not empty", point.display()),
            "choose an empty folder; a mount would hide what is there",
        )),
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
            Err(Failure::at(point, error))
        }
        Err(_) if may_be_missing => Ok(()),
        Err(_) => Err(Failure::new(
            format!("{} does not exist", point.display()),
            "make it with `mkdir`",
        )),
    }
}

fn spawn(launch: &Launch) -> Result<(u32, Option<String>)> {
    let state = match &launch.source {
        Source::Stored(plan, _) => plan.state()?,
        Source::Served(plan) => plan.state(),
    };
    state.prepare()?;
    let failed = |cause: String| {
        Failure::new(
            format!("the daemon did not start: {cause}"),
            format!("see {}", state.log_path().display()),
        )
    };
    let mut command =
        Command::new(std::env::current_exe().map_err(|error| failed(error.to_string()))?);
    // A search path that leads into the mount would make the daemon wait for itself.
    let search_path = std::env::var_os("PATH").unwrap_or(DEFAULT_PATH.into());
    let outside = std::env::split_paths(&search_path)
        .filter(|folder| folder.is_absolute() && !folder.starts_with(&launch.order.point));
    command
        .arg("daemon")
        .env_remove(PASSPHRASE_VARIABLE)
        .env_remove(NEW_PASSPHRASE_VARIABLE)
        .env_remove(servers::TOKEN_VARIABLE)
        .env("PATH", std::env::join_paths(outside).unwrap_or_default());
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        // A full disk must not prevent a mount.
        .stderr(state.open_log().map_or(Stdio::null(), Stdio::from))
        .spawn()
        .map_err(|error| failed(error.to_string()))?;
    let mut line = String::new();
    let sent = serde_json::to_writer(child.stdin.take().expect("it was piped"), launch)
        .map_err(std::io::Error::from);
    let _ = sent.and_then(|()| {
        BufReader::new(child.stdout.take().expect("it was piped")).read_line(&mut line)
    });
    let started = serde_json::from_str::<Started>(&line)
        .unwrap_or_else(|_| Err(failed("it ended without a word".into())));
    if started.is_err() {
        let _ = child.wait();
    }
    Ok((child.id(), started?))
}

/// The daemon's side of [`spawn`].
pub fn serve() -> Result<()> {
    // The buffer of `stdin` itself would keep the passphrase for good.
    let pipe = std::io::stdin()
        .as_fd()
        .try_clone_to_owned()
        .map_err(|error| Failure::at("/dev/stdin", error))?;
    let launch = serde_json::from_reader(BufReader::new(std::fs::File::from(pipe)))
        .map_err(|error| Failure::new(error, "use `annal mount`"))?;
    let daemon = start(launch);
    // Not before: at an automount point, autofs lets only the caller's process group through to
    // mount.
    let _ = rustix::process::setsid();
    let started: Started = daemon
        .as_ref()
        .map(|daemon| daemon.warning())
        .map_err(Failure::clone);
    let _ = writeln!(std::io::stdout(), "{}", json!(started));
    daemon.map(|daemon| daemon.run())
}

fn start(Launch { source, order }: Launch) -> Result<std::sync::Arc<dyn Mounted>> {
    process::start_logging();
    // It must not keep any file system busy, its own least of all.
    std::env::set_current_dir("/").map_err(|error| Failure::at("/", error))?;
    crate::allocator::use_small_pages();
    Ok(match source {
        Source::Stored(plan, passphrase) => {
            crate::allocator::return_memory_at_once();
            process::local::Daemon::start(&plan, &passphrase, order)?
        }
        Source::Served(plan) => process::remote::Daemon::start(plan, order)?,
    })
}
