//! `annal watch`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use annal_api::commands::WatchReply;
use annal_api::text::printable;
use annal_api::{PASSPHRASE_VARIABLE, Result, commands as api};
use annal_volume::FolderChange;
use serde_json::json;

use crate::cli::{Global, Watch};
use crate::output::{local_time, say, show_program, timestamp, warn, with_attribution, with_path};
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
                return Err(failure.during(format!(
                    "cannot watch {} after the cursor {cursor}",
                    watch.path.display()
                )));
            }
            (ended, _) => return ended,
        }
    }
}

/// Goes on after the cursor `last`, if there is one, and keeps that up to date, with when it was
/// heard.
fn tell(
    flags: &Global,
    watch: &Watch,
    (target, path): (&Target, &[u8]),
    last: &mut Option<(String, Instant)>,
) -> Result<()> {
    let cursor = last
        .clone()
        .map(|(cursor, _)| cursor)
        .or(watch.from.clone());
    let command = api::Watch {
        path: path.to_vec(),
        cursor,
        existing: watch.existing,
    };
    target.ask(command, |reply| match reply {
        WatchReply::Event(change, cursor) => {
            match &watch.exec {
                Some(command) => execute(command, target, path, &change, &cursor),
                None => show(flags, target, &change, &cursor),
            }
            *last = Some((cursor, Instant::now()));
        }
        WatchReply::Reached(cursor) => *last = Some((cursor, Instant::now())),
        WatchReply::Pause => {}
    })
}

fn relative(path: &[u8]) -> &[u8] {
    path.get(1..).unwrap_or(b".")
}

fn operation(change: &FolderChange) -> String {
    format!("{:?}", change.kind).to_lowercase()
}

fn execute(command: &OsStr, target: &Target, watched: &[u8], change: &FolderChange, cursor: &str) {
    let own = relative(&change.path);
    let whole = target.show_whole(&[watched, &change.path].concat());
    let from = change.from.as_deref().map(relative).unwrap_or_default();
    let ended = Command::new("/bin/sh")
        .arg("-c")
        .arg(command)
        .arg("annal-watch")
        .arg(OsStr::from_bytes(&whole))
        .stdin(Stdio::null())
        .env_remove(PASSPHRASE_VARIABLE)
        .env("ANNAL_OP", operation(change))
        .env("ANNAL_PATH", OsStr::from_bytes(own))
        .env("ANNAL_FROM", OsStr::from_bytes(from))
        .env("ANNAL_USER", target.user_name(change.user))
        .env(
            "ANNAL_PROGRAM",
            change
                .by
                .program
                .as_deref()
                .unwrap_or_default()
                .replace('\0', ""),
        )
        .env("ANNAL_CURSOR", cursor)
        .status();
    match ended {
        Ok(status) if status.success() => {}
        Ok(status) => warn(&format!(
            "warning: for {}, the command ended with {status}",
            printable(own)
        )),
        Err(error) => warn(&format!(
            "warning: for {}, the command did not start: {error}",
            printable(own)
        )),
    }
}

fn show(flags: &Global, target: &Target, change: &FolderChange, cursor: &str) {
    let action = operation(change);
    let user = target.user_name(change.user);
    let own = relative(&change.path);
    let from = change.from.as_deref().map(relative);
    if flags.json {
        let time = timestamp(change.time).to_string();
        let object = json!({ "cursor": cursor, "time": time, "op": action, "user": user, "moment": change.moment });
        let mut object = with_path(with_attribution(object, &change.by), "path", own);
        if let Some(from) = from {
            object = with_path(object, "from", from);
        }
        return say(object);
    }
    let from = from.map_or(String::new(), |from| format!("{} -> ", printable(from)));
    let cursor = printable(cursor.as_bytes());
    let user = printable(user.as_bytes());
    let time = local_time(change.time);
    let program = show_program(change.by.program.as_deref());
    say(format!(
        "{cursor:<16}  {time}  {action:<6}  {user:<8}  {program:<14}  {from}{}",
        printable(own)
    ));
}
