//! `annal unmount`.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde_json::json;

use crate::cli::Global;
use crate::control::Request;
use crate::failure::{Failure, Result};
use crate::output::{say, warn, with_path};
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
        Ok(daemon) => daemon.ask(&Request::Unmount { point: point.clone() }, &mut |_| true)?,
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
