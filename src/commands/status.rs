//! `annal status`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use annal_volume::Status;
use serde_json::json;

use crate::cli::Global;
use crate::control::{MountPoint, Query, Reply};
use crate::failure::Result;
use crate::output::{printable, say};
use crate::target::Target;
use crate::units::{count, show_size};

pub fn run(flags: &Global, target: &OsStr) -> Result<()> {
    let (mut pid, mut points) = (None, Vec::new());
    Target::volume(flags, target)?.ask(Query::Status, &mut |reply| {
        match reply {
            Reply::Daemon { pid: daemon, mounts } => (pid, points) = (Some(daemon), mounts),
            Reply::Status(status) if flags.json => {
                let mut object = json!(status);
                object["stores"] = status.stores.iter().map(super::store::as_json).collect();
                object["pid"] = json!(pid);
                object["mounts"] = points.iter().map(|point| point.0.to_string_lossy()).collect();
                say(object);
            }
            Reply::Status(status) => show(&status, pid, &points),
            _ => {}
        }
        true
    })
}

fn show(status: &Status, pid: Option<u32>, points: &[MountPoint]) {
    let problem =
        status.problem.as_ref().map_or(String::new(), |problem| format!(": {}", printable(problem.as_bytes())));
    say(format!("health   {}{problem}", status.health));
    status.retention_paused.iter().for_each(|why| say(format!("paused   no history is thinned: {why}")));
    for point in points {
        say(format!("mounted  {} (process {})", printable(point.0.as_os_str().as_bytes()), pid.unwrap_or(0)));
    }
    say(format!("stored   {}", show_size(status.stored_bytes)));
    say(format!("pending  {}", show_size(status.pending_bytes)));
    let members = status.stores.iter().filter(|store| store.role == annal_log::StoreRole::Member).count();
    say(format!("needs    {} of {}", status.need, count(members as u64, "store")));
    status.stores.iter().for_each(|store| say(format!("store    {}", super::store::describe(store))));
}
