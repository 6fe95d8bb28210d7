//! `annal service`: systemd user units that mount a volume at login, or back up to it each night.

mod backup;
mod nightly;
mod unit;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use annal_api::{Failure, Result, remote, stores};
use annal_daemon::{OpenOptions, Plan};
use serde_json::json;

use super::Answer;
use crate::cli::{Global, Mount, ServiceCommand};
use crate::output::{say, warn, with_path};
use crate::{passphrase, servers};
use unit::{CommandLine, Unit, absolute};

pub use nightly::last_runs;

pub fn run(flags: &Global, command: &ServiceCommand) -> Result<Answer> {
    match command {
        ServiceCommand::Install(service) => match &service.backup {
            Some(source) => backup::install(flags, service, source)?,
            None => install(flags, &service.mount)?,
        },
        ServiceCommand::Run(service) => return nightly::run(flags, service),
        ServiceCommand::Remove { dir: Some(dir), .. } => remove(flags, dir)?,
        ServiceCommand::Remove { backup, .. } => {
            backup::remove(flags, backup.as_ref().expect("one is required"))?;
        }
    }
    Ok(Answer::Yes)
}

fn report(flags: &Global, unit: &Unit, text: &str) {
    if flags.json {
        say(with_path(
            json!({ "unit": unit.name }),
            "path",
            unit.path.as_os_str().as_bytes(),
        ));
    } else {
        say(text);
    }
}

fn unit_of(point: &Path) -> Result<Unit> {
    Unit::named(format!("annal-{}.service", unit::label(point)))
}

fn install(flags: &Global, mount: &Mount) -> Result<()> {
    if mount.create || mount.open.take_over || mount.open.degraded || mount.open.accept_rollback {
        return Err(Failure::new(
            "--create, --take-over, --degraded and --accept-rollback must not happen at each login",
            "give them to `annal mount` once, and leave them out here",
        ));
    }
    let point = absolute(&mount.dir)?;
    let unit = unit_of(&point)?;
    if !remote::is_url(&mount.volume) {
        let location = stores::locate(&mount.volume)?;
        if stores::overlap(&location, &point) {
            return Err(stores::overlap_failure(&location, &point));
        }
    }
    try_out(flags, mount)?;
    std::fs::create_dir_all(&point).map_err(|error| Failure::at(&point, error))?;
    unit.write(&format!(
        "[Unit]\nDescription=annal at {} (mounted at login)\nStartLimitIntervalSec=0\n\n\
         [Service]\nType=notify\n{}Restart=on-failure\nRestartSec=30\n\
         # The last changes are stored before it ends.\nTimeoutStopSec=10min\n\n\
         [Install]\nWantedBy=default.target\n",
        unit::described(&point),
        command_line(flags, mount, &point)?.settings(flags),
    ))?;
    unit.enable()?;
    let text = format!(
        "It will be mounted at each login. To mount it now:\n  \
         systemctl --user daemon-reload && systemctl --user start {}",
        unit.name
    );
    report(flags, &unit, &text);
    Ok(())
}

fn remove(flags: &Global, dir: &Path) -> Result<()> {
    let unit = unit_of(&absolute(dir)?)?;
    if !unit.remove()? {
        return Err(Failure::new(
            "no unit mounts a volume there",
            "name the folder that was given to `annal service install`, after --backup if it was",
        ));
    }
    report(flags, &unit, "It will no longer be mounted at login.");
    Ok(())
}

/// Finds now what would otherwise fail where nobody sees it.
fn try_out(flags: &Global, mount: &Mount) -> Result<()> {
    if remote::is_url(&mount.volume) {
        return servers::address(flags, &mount.volume, Default::default()).map(drop);
    } else if flags.passphrase_file.is_none() && flags.passphrase_command.is_none() {
        return Err(Failure::new(
            "nobody can be asked for the passphrase when the unit starts",
            "add --passphrase-command or --passphrase-file",
        ));
    }
    let plan = Plan::with(&mount.volume, false, &mount.open.to_options(flags))?;
    let session = plan.open(&passphrase::get(flags, false)?)?;
    let uses_s3 = session
        .volume
        .log()
        .stores()
        .iter()
        .any(|store| stores::is_remote(store.location.as_ref()));
    if uses_s3 && std::env::var_os("AWS_ACCESS_KEY_ID").is_some() {
        warn(
            "warning: the unit does not get AWS_ACCESS_KEY_ID; put the keys in ~/.aws/credentials",
        );
    }
    Ok(())
}

fn command_line(flags: &Global, mount: &Mount, point: &Path) -> Result<CommandLine> {
    let Mount { view, open, .. } = mount;
    let usual = OpenOptions::default();
    let unusual = |size: u64, usual| (size != usual).then(|| size.to_string());
    let mut line = CommandLine::new(
        flags,
        ["mount", "--foreground"],
        &mount.volume,
        point.as_ref(),
    )?;
    line.switch("--read-only", view.read_only);
    line.switch("--allow-other", view.allow_other);
    line.switch("--numeric-owners", mount.numeric_owners);
    line.add("--branch", &view.branch);
    line.add("--at", &view.at);
    line.add(
        "--time-marker",
        Some(&view.time_marker).filter(|marker| *marker != "@@"),
    );
    line.add(
        "--timeout",
        mount.timeout.map(|span| format!("{}s", span.as_secs())),
    );
    line.add("--memory", unusual(open.memory, usual.memory));
    line.add("--cache", unusual(open.cache, usual.cache));
    line.add("--on-health", &open.on_health);
    line.add("--mount-option", &view.mount_options);
    for store in &open.moved {
        line.add("--store", [stores::locate(store.as_ref())?]);
    }
    Ok(line)
}
