//! `annal log`.

use std::ffi::OsStr;

use serde_json::json;

use crate::cli::Global;
use crate::control::{Query, Reply};
use crate::failure::Result;
use crate::output::{local_time, printable, say, timestamp, user_name, with_path};
use crate::target::Target;
use crate::units::show_size;

pub fn run(flags: &Global, typed: &OsStr) -> Result<()> {
    let (target, path) = Target::path(flags, typed)?;
    target.ask(Query::Versions { path }, &mut |reply| {
        let Reply::Version(version) = reply else { return true };
        let (path, user) = (version.path.map(|path| target.show(&path)), user_name(version.user));
        if flags.json {
            let time = timestamp(version.time).to_string();
            let object = json!({ "version": version.number, "time": time, "size": version.size, "user": user, "uid": version.user, "path": null });
            say(path.map_or(object.clone(), |path| with_path(object, "path", &path)));
        } else {
            let (time, size, path) = (local_time(version.time), show_size(version.size), printable(&path.unwrap_or_default()));
            say(format!("v{:<4} {time}  {size:>10}  {:<8}  {path}", version.number, printable(user.as_bytes())));
        }
        true
    })
}
