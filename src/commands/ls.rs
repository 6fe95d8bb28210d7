//! `annal ls`.

use std::ffi::OsStr;

use annal_api::commands::Listed;
use annal_api::text::printable;
use annal_api::{Result, commands as api};
use annal_fs::{Kind, Member};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde_json::json;

use super::Answer;
use crate::cli::Global;
use crate::output::{say, with_path};
use crate::target::Target;

pub fn run(flags: &Global, typed: &OsStr, is_long: bool) -> Result<Answer> {
    let (target, path) = Target::followed_path(flags, typed)?;
    let mut entries = Vec::new();
    target.ask(api::List { path }, |Listed(entry)| entries.push(entry))?;
    entries.sort_by(|a, b| a.path.cmp(&b.path));
    for entry in entries {
        if flags.json {
            show_json(&target, &entry);
        } else if is_long {
            show_long(&target, &entry);
        } else {
            say(printable(&entry.path));
        }
    }
    Ok(Answer::Yes)
}

/// Its letter in `ls -l`, and its name.
fn describe(kind: Kind) -> (char, &'static str) {
    match kind {
        Kind::File => ('-', "file"),
        Kind::Folder => ('d', "folder"),
        Kind::Symlink => ('l', "link"),
        Kind::Fifo => ('p', "pipe"),
        Kind::Socket => ('s', "socket"),
        Kind::CharacterDevice => ('c', "character-device"),
        Kind::BlockDevice => ('b', "block-device"),
    }
}

fn modified(entry: &Member) -> Option<Timestamp> {
    Timestamp::new(entry.modified.seconds, entry.modified.nanos as i32).ok()
}

fn show_json(target: &Target, entry: &Member) {
    let mut object = json!({
        "kind": describe(entry.kind).1, "mode": entry.mode, "user": target.user_name(entry.uid),
        "uid": entry.uid, "gid": entry.gid, "size": entry.size,
        "modified": modified(entry).map(|time| time.to_string()),
    });
    if entry.kind == Kind::Symlink {
        object = with_path(object, "target", &entry.target);
    }
    say(with_path(object, "name", &entry.path));
}

fn show_mode(mode: u16) -> String {
    let mut letters = *b"rwxrwxrwx";
    for (at, letter) in letters.iter_mut().enumerate() {
        if mode & (0o400 >> at) == 0 {
            *letter = b'-';
        }
    }
    for (bit, at, letter) in [(0o4000, 2, b's'), (0o2000, 5, b's'), (0o1000, 8, b't')] {
        if mode & bit != 0 {
            letters[at] = if letters[at] == b'x' {
                letter
            } else {
                letter.to_ascii_uppercase()
            };
        }
    }
    letters.map(char::from).iter().collect()
}

fn show_long(target: &Target, entry: &Member) {
    let local = modified(entry).map(|time| time.to_zoned_datetime(TimeZone::system()));
    let mut line = format!(
        "{}{} {:<8} {:>12} {:<16} {}",
        describe(entry.kind).0,
        show_mode(entry.mode),
        printable(target.user_name(entry.uid).as_bytes()),
        entry.size,
        local.map_or("?".into(), |time| time
            .strftime("%Y-%m-%d %H:%M")
            .to_string()),
        printable(&entry.path),
    );
    if entry.kind == Kind::Symlink {
        line += &format!(" -> {}", printable(&entry.target));
    }
    say(line);
}
