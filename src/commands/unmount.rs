//! `annal unmount`.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use annal_api::mounts::MountInfo;
use annal_api::text::printable;
use annal_api::{DaemonInfo, DaemonReply, Failure, Request, Result, mounts};
use serde_json::json;

use crate::cli::Global;
use crate::output::{say, warn, with_path};
use crate::target;

pub fn run(flags: &Global, dir: &Path) -> Result<()> {
    let point = mounts::resolve(dir).map_err(|error| Failure::at(dir, error))?;
    let mount = match mounts::containing(&point) {
        Some(mount) if mount.point == point => mount,
        Some(mount) => {
            return Err(Failure::new(
                "it is inside a mount",
                format!("unmount {}", mount.point.display()),
            ));
        }
        None => {
            return Err(Failure::new(
                "no volume is mounted there",
                "`findmnt -t fuse.annal` lists the mounts",
            ));
        }
    };
    let is_clean = unmount(&mount)?;
    if flags.json {
        say(with_path(
            json!({ "clean": is_clean }),
            "mount",
            point.as_os_str().as_bytes(),
        ));
    }
    Ok(())
}

/// Returns whether its daemon was there to store everything.
pub fn unmount(mount: &MountInfo) -> Result<bool> {
    let point = &mount.point;
    let daemon = target::daemon_of(mount);
    match &daemon {
        Ok(daemon) => {
            let mut is_ending = false;
            daemon.request(
                &Request::Unmount {
                    point: point.clone(),
                },
                |reply| {
                    if let DaemonReply::Link(_, link) = &reply {
                        for loss in super::status::losses(link) {
                            warn(&format!("warning: {}", printable(loss.as_bytes())));
                        }
                    }
                    if let DaemonReply::Pins(pins) = &reply
                        && let Some(unsent) = super::pin::describe_unsent(pins)
                    {
                        warn(&format!(
                            "The next mount sends what the server lacks: {unsent}."
                        ));
                    }
                    if let DaemonReply::Daemon(DaemonInfo { mounts, .. }) = reply {
                        is_ending = mounts.is_empty();
                    }
                    true
                },
            )?;
            if is_ending {
                daemon.await_end();
            }
        }
        Err(failure) if !mount.is_dead() => return Err(failure.clone()),
        Err(_) => {
            annal_fuse::unmount(point, true).map_err(|error| Failure::at(point, error))?;
            annal_daemon::clear_dead_mounts(&annal_api::state::root()?);
            warn(
                "warning: its daemon had ended, so changes from its last seconds that were not \
                 synced may be lost",
            );
        }
    }
    Ok(daemon.is_ok())
}
