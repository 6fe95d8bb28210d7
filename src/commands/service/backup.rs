//! The timer of a nightly backup.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use annal_api::{Failure, Result};
use annal_volume::Excludes;

use super::nightly::Run;
use super::unit::{self, CommandLine, Unit, absolute};
use crate::cli::{Global, Service};
use crate::commands::import;
use crate::target::from_root;

/// What the names of a source's units start with.
fn prefix(source: &Path) -> String {
    format!("annal-backup-{}-", unit::label(source))
}

/// Of its units and of the record of its last run. One source can go to several volumes.
pub fn name(service: &Service, source: &Path) -> Result<String> {
    let volume = unit::locate(&service.mount.volume)?;
    let destination = [volume.as_bytes(), &from_root(&service.mount.dir)].join(&0);
    let hash = xxhash_rust::xxh3::xxh3_64(&destination);
    Ok(format!("{}{:08x}", prefix(source), hash as u32))
}

pub fn install(flags: &Global, service: &Service, source: &Path) -> Result<()> {
    let source = absolute(source)?;
    std::fs::read_dir(&source).map_err(|error| Failure::at(&source, error))?;
    Excludes::new(&import::patterns(&service.omissions, &source)?)?;
    super::try_out(flags, &service.mount)?;

    let name = name(service, &source)?;
    let description = format!("annal backup of {}", unit::described(&source));
    Unit::named(format!("{name}.service"))?.write(&format!(
        "[Unit]\nDescription={description}\nStartLimitIntervalSec=6h\nStartLimitBurst=3\n\n\
         [Service]\nType=oneshot\n{}Nice=10\n\
         # A laptop that has just woken may have no network yet.\n\
         Restart=on-failure\nRestartSec=20min\nRestartPreventExitStatus=1\n",
        command_line(flags, service, &source)?.settings(flags),
    ))?;
    let time = service.time.strftime("%H:%M");
    let timer = Unit::named(format!("{name}.timer"))?;
    timer.write(&format!(
        "[Unit]\nDescription=Nightly {description}\n\n\
         [Timer]\nOnCalendar={time}\nRandomizedDelaySec=10min\nPersistent=true\n\n\
         [Install]\nWantedBy=timers.target\n",
    ))?;
    timer.enable()?;
    Run::expect(&name, service, &source)?;
    let text = format!(
        "It will be backed up at {time} each night, and `annal status` will say how that went. \
         To start the timer:\n  systemctl --user daemon-reload && systemctl --user start {}\n\
         To have it run while you are logged out:\n  loginctl enable-linger",
        timer.name
    );
    super::report(flags, &timer, &text);
    Ok(())
}

fn command_line(flags: &Global, service: &Service, source: &Path) -> Result<CommandLine> {
    let Service {
        mount, omissions, ..
    } = service;
    let path = Path::new("/").join(&mount.dir);
    let mut line = CommandLine::new(flags, ["service", "run"], &mount.volume, path.as_ref())?;
    line.add("--backup", [source]);
    line.add(
        "--sample",
        [format!("{}%", (service.sample * 100.0) as f32)],
    );
    line.add("--on-health", &mount.open.on_health);
    line.add("--exclude", &omissions.exclude);
    for file in &omissions.exclude_from {
        line.add("--exclude-from", [absolute(file)?]);
    }
    line.switch("--exclude-caches", omissions.exclude_caches);
    line.switch("--one-file-system", omissions.one_file_system);
    Ok(line)
}

pub fn remove(flags: &Global, source: &Path) -> Result<()> {
    let prefix = prefix(&absolute(source)?);
    let mut was_there = Run::remove_all(&prefix)?;
    for entry in std::fs::read_dir(unit::folder()?)
        .into_iter()
        .flatten()
        .flatten()
    {
        let name = entry.file_name().to_string_lossy().into_owned();
        if !name.starts_with(&prefix) {
            continue;
        }
        let unit = Unit::named(name)?;
        was_there |= unit.remove()?;
        if unit.name.ends_with(".timer") {
            let text = format!(
                "No more backups will be made once this has run. Those that there are stay.\n  \
                 systemctl --user stop {} && systemctl --user daemon-reload",
                unit.name
            );
            super::report(flags, &unit, &text);
        }
    }
    if was_there {
        return Ok(());
    }
    Err(Failure::new(
        "no timer backs that folder up",
        "name the folder that was given to `annal service install --backup`",
    ))
}
