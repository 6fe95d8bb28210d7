//! `annal mount`: the checks that come first, and starting the daemon.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};

use annal_log::Error as LogError;
use annal_store::Contents;
use serde::{Deserialize, Serialize};
use serde_json::json;
use zeroize::Zeroizing;

use crate::cli::{Global, Mount, OpenFlags};
use crate::control::{MountOrder, Reply, Request};
use crate::daemon::Daemon;
use crate::failure::{Failure, Result};
use crate::output::{printable, say, warn, with_path};
use crate::session::Plan;
use crate::{mounts, passphrase, stores, target};

/// Sent to the daemon on a pipe, so that the passphrase is in no argument or variable of it.
#[derive(Serialize, Deserialize)]
struct Launch {
    plan: Plan,
    order: MountOrder,
    passphrase: Zeroizing<Vec<u8>>,
}

/// The daemon's one line of output: a warning, if there is one.
type Started = Result<Option<String>>;

pub fn run(flags: &Global, mount: &Mount) -> Result<()> {
    let point = mounts::resolve(&mount.dir).map_err(|error| Failure::at(&mount.dir, error))?;
    let moved = mount.open.moved.iter().map(|store| stores::locate(store.as_ref())).collect::<Result<_>>()?;
    let plan = Plan {
        flags: OpenFlags { moved, ..mount.open.clone() },
        ..Plan::new(stores::locate(&mount.volume)?, !mount.view.read_only && mount.view.at.is_none())?
    };
    if stores::overlap(&plan.location, &point) {
        return Err(stores::overlap_failure(&plan.location, &point));
    }
    if plan.state_root.starts_with(&point) {
        return Err(Failure::new(
            format!("the state directory {} is inside the mount point", plan.state_root.display()),
            "set ANNAL_STATE_DIR to a folder elsewhere",
        ));
    }
    check_point(&point, mount.create)?;
    let passphrase = match annal_log::volume_id(&*stores::connect(&plan.location)) {
        Err(LogError::NotAVolume { contents: Contents::Missing | Contents::Empty, .. }) if mount.create => {
            super::init::create(flags, std::slice::from_ref(&plan.location), None)?
        }
        Err(error) => return Err(error.into()),
        Ok(_) => passphrase::get(flags, false)?,
    };
    std::fs::create_dir_all(&point).map_err(|error| Failure::at(&point, error))?;
    let launch = Launch { plan, order: MountOrder { point: point.clone(), view: mount.view.clone() }, passphrase };
    let report = |pid: u32, warning: Option<String>| {
        warning.inspect(|warning| warn(&format!("warning: {}", printable(warning.as_bytes()))));
        if flags.json {
            say(with_path(json!({ "pid": pid }), "mount", point.as_os_str().as_bytes()));
        }
    };
    // A mount that follows, or one that is to replace the writer, needs a process of its own.
    let may_share = !mount.foreground && !mount.open.take_over && (launch.plan.writing || mount.view.at.is_some());
    if let Some(daemon) = may_share.then(|| target::writer_of(&launch.plan)).transpose()?.flatten() {
        return daemon.ask(&Request::Mount { order: launch.order, passphrase: launch.passphrase }, &mut |reply| {
            if let Reply::Daemon { pid, .. } = reply {
                report(pid, None);
            }
            true
        });
    }
    if !mount.foreground {
        return spawn(&launch).map(|(pid, warning)| report(pid, warning));
    }
    let daemon = start(launch)?;
    report(std::process::id(), daemon.warning());
    daemon.run();
    Ok(())
}

/// Clears a mount whose daemon has died, and refuses a folder whose contents a mount would hide.
fn check_point(point: &Path, may_be_missing: bool) -> Result<()> {
    while let Some(mount) = mounts::containing(point).filter(|mount| mount.point == point) {
        if target::daemon_of(&mount).is_ok() {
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
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(Failure::at(point, error)),
        Err(_) if may_be_missing => Ok(()),
        Err(_) => Err(Failure::new(format!("{} does not exist", point.display()), "make it with `mkdir`")),
    }
}

fn spawn(launch: &Launch) -> Result<(u32, Option<String>)> {
    let state = launch.plan.state()?;
    state.prepare()?;
    let failed = |cause: String| {
        Failure::new(format!("the daemon did not start: {cause}"), format!("see {}", state.log_path().display()))
    };
    let mut command = Command::new(std::env::current_exe().map_err(|error| failed(error.to_string()))?);
    // A search path that leads into the mount would make the daemon wait for itself.
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let outside = std::env::split_paths(&search_path)
        .filter(|folder| folder.is_absolute() && !folder.starts_with(&launch.order.point));
    command
        .arg("daemon")
        .env_remove(passphrase::VARIABLE)
        .env_remove(passphrase::NEW_VARIABLE)
        .env("PATH", std::env::join_paths(outside).unwrap_or_default());
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(state.open_log()?)
        .spawn()
        .map_err(|error| failed(error.to_string()))?;
    let mut line = String::new();
    let sent = serde_json::to_writer(child.stdin.take().expect("it was piped"), launch).map_err(std::io::Error::from);
    let _ = sent.and_then(|()| BufReader::new(child.stdout.take().expect("it was piped")).read_line(&mut line));
    let started =
        serde_json::from_str::<Started>(&line).unwrap_or_else(|_| Err(failed("it ended without a word".into())));
    started.inspect_err(|_| _ = child.wait()).map(|warning| (child.id(), warning))
}

/// The daemon's side of [`spawn`].
pub fn serve() -> Result<()> {
    let launch =
        serde_json::from_reader(std::io::stdin().lock()).map_err(|error| Failure::new(error, "use `annal mount`"))?;
    let _ = rustix::process::setsid();
    let daemon = start(launch);
    let started: Started = daemon.as_ref().map(|daemon| daemon.warning()).map_err(Failure::clone);
    let _ = writeln!(std::io::stdout(), "{}", json!(started));
    daemon.map(|daemon| daemon.run())
}

fn start(Launch { plan, order, passphrase }: Launch) -> Result<std::sync::Arc<Daemon>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    // It must not keep any file system busy, its own least of all.
    std::env::set_current_dir("/").map_err(|error| Failure::at("/", error))?;
    Daemon::start(&plan, &passphrase, order)
}
