//! `annal watch`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::json;

use crate::cli::{Global, Watch};
use crate::control::{Query, Reply, SearchQuery};
use crate::failure::Result;
use crate::output::{local_time, printable, say, timestamp, warn, with_path};
use crate::target::Target;

/// When a cluster's volume is changing hands.
const RESUME_AFTER: Duration = Duration::from_millis(500);
const RESUME_WITHIN: Duration = Duration::from_secs(120);

pub fn run(flags: &Global, watch: &Watch) -> Result<()> {
    let (target, path) = Target::followed_path(flags, &watch.path)?;
    let mut last = None;
    loop {
        let ended = tell(flags, watch, (&target, &path), &mut last);
        match (ended, &last) {
            (Err(failure), Some((_, at))) if failure.is_passing && at.elapsed() < RESUME_WITHIN => {
                std::thread::sleep(RESUME_AFTER)
            }
            (Err(failure), Some((cursor, _))) => {
                return Err(failure.during(format!("cannot watch {} after the cursor {cursor}", watch.path.display())));
            }
            (ended, _) => return ended,
        }
    }
}

/// Goes on after the cursor `last`, if there is one, and keeps that up to date, with when it was heard.
fn tell(
    flags: &Global,
    watch: &Watch,
    (target, path): (&Target, &[u8]),
    last: &mut Option<(String, Instant)>,
) -> Result<()> {
    let cursor = last.clone().map(|(cursor, _)| cursor).or(watch.from.clone());
    let query = SearchQuery::Watch { path: path.to_vec(), cursor, existing: watch.existing };
    target.ask(Query::Search(query), &mut |reply| {
        if let Reply::Reached(cursor) = &reply {
            *last = Some((cursor.clone(), Instant::now()));
        }
        let Reply::Event(change, cursor) = reply else { return true };
        let (action, user) = (format!("{:?}", change.action).to_lowercase(), target.user_name(change.user));
        let relative = |path: &[u8]| path.get(1..).unwrap_or(b".").to_vec();
        let (time, own, from) = (change.time, relative(&change.path), change.from.as_deref().map(relative));
        if let Some(command) = &watch.exec {
            let whole = target.show_whole(&[path, &change.path].concat());
            let variables = [("OP", action.as_bytes()), ("PATH", &own), ("FROM", &from.unwrap_or_default()), ("USER", user.as_bytes()), ("CURSOR", cursor.as_bytes())];
            let mut shell = Command::new("/bin/sh");
            shell.arg("-c").arg(command).arg("annal-watch").arg(OsStr::from_bytes(&whole)).stdin(Stdio::null());
            shell.env_remove("ANNAL_PASSPHRASE").envs(variables.map(|(name, value)| (format!("ANNAL_{name}"), OsStr::from_bytes(value))));
            match shell.status() {
                Ok(status) if status.success() => {}
                Ok(status) => warn(&format!("warning: for {}, the command ended with {status}", printable(&own))),
                Err(error) => warn(&format!("warning: for {}, the command did not start: {error}", printable(&own))),
            }
        } else if flags.json {
            let object = json!({ "cursor": cursor, "time": timestamp(time).to_string(), "op": action, "user": user, "moment": change.moment });
            let object = with_path(object, "path", &own);
            say(from.map_or(object.clone(), |from| with_path(object, "from", &from)));
        } else {
            let from = from.map_or(String::new(), |from| format!("{} -> ", printable(&from)));
            say(format!("{:<16}  {}  {action:<6}  {:<8}  {from}{}", printable(cursor.as_bytes()), local_time(time), printable(user.as_bytes()), printable(&own)));
        }
        *last = Some((cursor, Instant::now()));
        true
    })
}
