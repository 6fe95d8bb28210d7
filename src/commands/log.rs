//! `annal log` and `annal blame`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use annal_api::commands::{LogFilter, LogForm, LogReply};
use annal_api::text::{printable, show_size};
use annal_api::{Failure, Result, commands as api};
use annal_volume::{ActionInfo, Attribution, BlamedLine, FolderChange, Note, VersionInfo};
use serde_json::{Value, json};

use crate::cli::{Global, Log};
use crate::notes::{Listener, describe_counts};
use crate::output::{say, show_program, suggest, timestamp, with_attribution, with_path};
use crate::patches::{show_line, show_patch};
use crate::target::Target;
use crate::terminal::{Style, is_terminal, paint, show_path, show_time, use_pager};

pub fn run(flags: &Global, log: &Log) -> Result<()> {
    let (target, path) = Target::path(flags, &log.path)?;
    let is_for_a_person = is_terminal() && !flags.json;
    let form = match log {
        Log { deleted: true, .. } => LogForm::Deleted,
        _ if log.actions || log.name_status || log.action.is_some() && !log.changes => {
            LogForm::Actions
        }
        Log { changes: false, .. } if is_for_a_person => LogForm::Summary,
        _ => LogForm::Changes,
    };
    let command = api::Log {
        path,
        form,
        limit: log.limit,
        filter: LogFilter {
            since: log.since.clone(),
            until: log.until.clone(),
            exclude: log.exclude.clone(),
            program: log.program.clone(),
            action: log.action,
            is_own: false,
        },
        with_patches: log.patch,
        with_entries: log.name_status || log.action.is_some(),
        with_lines: is_for_a_person,
    };
    let name = Path::new(&log.path)
        .file_name()
        .map_or(&b"."[..], OsStr::as_bytes);
    let mut listener = Listener::new(flags, name);
    let mut lines = None;
    let mut is_empty = true;
    use_pager();
    target.ask(command, |reply| {
        is_empty = false;
        match reply {
            LogReply::Lines(added, removed) => lines = Some((added, removed)),
            LogReply::Version(version) => show_version(flags, &target, version, None, lines.take()),
            LogReply::Deleted(gone, version) => {
                show_version(flags, &target, version, Some(target.show(&gone)), None)
            }
            LogReply::Change(change) => show_change(flags, &target, change),
            LogReply::Action(action) => show_action(flags, &target, &action),
            LogReply::Entry(difference) => listener.hear(Note::Differs(difference)),
            LogReply::Patch(patch) => show_patch(flags, &listener, patch),
        }
    })?;
    if let Some(id) = log.action.filter(|_| is_empty) {
        return Err(Failure::new(
            format!("{id} did nothing there, or is no action that is still kept"),
            "`annal log --actions` lists them",
        ));
    } else if is_empty && is_for_a_person && log.program.is_some() {
        suggest(
            "no such program has changed anything there; what another started, such as `npm run`, goes by that name",
        );
    } else if is_empty && form == LogForm::Summary {
        suggest(
            "the log goes back as far as every moment is kept; `annal diff .@@TIME` goes further",
        );
    }
    Ok(())
}

fn add_path(object: Value, name: &str, path: Option<Vec<u8>>) -> Value {
    match path {
        Some(path) => with_path(object, name, &path),
        None => object,
    }
}

fn action_column(by: &Attribution) -> String {
    let id = by.action.map_or(String::new(), |id| id.to_string());
    paint(Style::Name, format!("{id:<6}"))
}

fn program_column(by: &Attribution) -> String {
    format!("{:<14}", show_program(by.program.as_deref()))
}

/// Scripts that read the columns find them as they have always been.
fn maker_columns(by: &Attribution) -> String {
    if is_terminal() {
        format!("{} {}  ", action_column(by), program_column(by))
    } else {
        String::new()
    }
}

fn user_column(target: &Target, user: u32) -> String {
    format!("{:<8}", printable(target.user_name(user).as_bytes()))
}

fn show_version(
    flags: &Global,
    target: &Target,
    version: VersionInfo,
    gone: Option<Vec<u8>>,
    lines: Option<(u64, u64)>,
) {
    let path = version.path.map(|path| target.show(&path));
    if flags.json {
        let object = json!({
            "version": version.number, "time": timestamp(version.time).to_string(), "size": version.size,
            "user": target.user_name(version.user), "uid": version.user, "path": null,
        });
        let object = with_attribution(object, &version.by);
        return say(add_path(add_path(object, "path", path), "deleted", gone));
    }
    let size = if version.kind == annal_fs::Kind::Folder {
        "folder".into()
    } else {
        show_size(version.size)
    };
    let lines = match lines {
        _ if !is_terminal() || gone.is_some() => String::new(),
        Some((added, removed)) => {
            let added = paint(Style::Added, format!("{:>5}", format!("+{added}")));
            format!(
                "{added} {}  ",
                paint(Style::Removed, format!("-{removed:<4}"))
            )
        }
        None => " ".repeat(13),
    };
    say(format!(
        "{} {}  {size:>10}  {lines}{}  {}{}",
        paint(Style::Heading, format!("v{:<4}", version.number)),
        show_time(version.time),
        user_column(target, version.user),
        maker_columns(&version.by),
        show_path(&path.or(gone).unwrap_or_default()),
    ));
}

fn show_change(flags: &Global, target: &Target, change: FolderChange) {
    let path = target.show(&change.path);
    let from = change.from.map(|from| target.show(&from));
    if flags.json {
        let object = json!({
            "time": timestamp(change.time).to_string(), "op": change.kind,
            "user": target.user_name(change.user), "uid": change.user, "moment": change.moment,
        });
        let object = with_attribution(object, &change.by);
        return say(add_path(with_path(object, "path", &path), "from", from));
    }
    let kind = format!("{:?}", change.kind).to_lowercase();
    let from = from.map_or(String::new(), |from| format!("{} -> ", show_path(&from)));
    say(format!(
        "{}  {kind:<6}  {}  {}{from}{}",
        show_time(change.time),
        user_column(target, change.user),
        maker_columns(&change.by),
        show_path(&path)
    ));
}

pub fn show_action(flags: &Global, target: &Target, action: &ActionInfo) {
    let ActionInfo {
        added,
        modified,
        deleted,
        renamed,
        ..
    } = *action;
    let user = target.user_name(action.user);
    if flags.json {
        let object = json!({
            "user": user, "uid": action.user, "began": timestamp(action.began).to_string(),
            "time": timestamp(action.time).to_string(), "moment": action.moment, "added": added,
            "modified": modified, "deleted": deleted, "renamed": renamed, "more": action.has_more,
        });
        return say(with_attribution(object, &action.by));
    }
    let mut counts = describe_counts([added, modified, deleted, renamed]);
    if counts.is_empty() {
        counts += "no change";
    }
    if action.has_more {
        counts += ", and more";
    }
    if let Some([_, name @ ..]) = action.sole.as_deref().filter(|_| is_terminal()) {
        counts += &paint(Style::Quiet, format!("  {}", printable(name)));
    }
    if action.user != annal_api::this_user().uid {
        counts += &paint(Style::Quiet, format!("  by {}", printable(user.as_bytes())));
    }
    let time = paint(Style::Place, show_time(action.time));
    say(format!(
        "{} {time}  {}  {counts}",
        action_column(&action.by),
        program_column(&action.by)
    ));
}

pub fn blame(flags: &Global, typed: &OsStr) -> Result<()> {
    let (target, path) = Target::path(flags, typed)?;
    use_pager();
    target.ask(api::Blame { path }, |BlamedLine { number, text, version }| {
        if flags.json {
            let object = json!({
                "line": number, "version": version.number, "time": timestamp(version.time).to_string(),
                "user": target.user_name(version.user),
            });
            return say(with_path(with_attribution(object, &version.by), "text", &text));
        }
        say(format!(
            "v{:<4} {} {}  {}  {} {} {}",
            version.number,
            action_column(&version.by),
            paint(Style::Place, show_time(version.time)),
            user_column(&target, version.user),
            program_column(&version.by),
            paint(Style::Quiet, format!("{number:>4}")),
            show_line(&text),
        ));
    })
}
