//! `annal unmount`.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde_json::json;

use crate::cli::Global;
use crate::control::{Reply, Request};
use crate::failure::{Failure, Result};
use crate::output::{printable, say, warn, with_path};
use crate::{mounts, target};

pub fn run(flags: &Global, dir: &Path) -> Result<()> {
    let point = mounts::resolve(dir).map_err(|error| Failure::at(dir, error))?;
    let mount = match mounts::containing(&point) {
        Some(mount) if mount.point == point => mount,
        Some(mount) => return Err(Failure::new("it is inside a mount", format!("unmount {}", mount.point.display()))),
        None => return Err(Failure::new("no volume is mounted there", "`findmnt -t fuse.annal` lists the mounts")),
    };
    let daemon = target::daemon_of(&mount);
    match &daemon {
        Ok(daemon) => {
            let mut ending = None;
            daemon.ask(&Request::Unmount { point: point.clone() }, &mut |reply| {
                if let Reply::Link(_, link) = &reply {
                    super::status::losses(link)
                        .for_each(|loss| warn(&format!("warning: {}", printable(loss.as_bytes()))));
                }
                if let Reply::Daemon { pid, mounts } = reply
                    && mounts.is_empty()
                {
                    ending = Pid::from_raw(pid as i32).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
                }
                true
            })?;
            // Until it has ended it has files open in the stores, and their disk cannot be taken away.
            if let Some(process) = ending {
                let _ = poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Timespec { tv_sec: 5, tv_nsec: 0 }));
            }
        }
        Err(failure) if !mount.is_dead() => return Err(failure.clone()),
        Err(_) => {
            annal_fuse::unmount(&point, true).map_err(|error| Failure::at(&point, error))?;
            warn("warning: its daemon had ended, so changes from its last seconds that were not synced may be lost");
        }
    }
    if flags.json {
        say(with_path(json!({ "clean": daemon.is_ok() }), "mount", point.as_os_str().as_bytes()));
    }
    Ok(())
}
