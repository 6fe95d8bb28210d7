//! `annal log`.

use annal_api::commands::LogReply;
use annal_api::text::{printable, show_size};
use annal_api::{Result, commands as api};
use annal_volume::{FolderChange, VersionInfo};
use serde_json::{Value, json};

use crate::cli::{Global, Log};
use crate::output::{local_time, say, timestamp, with_path};
use crate::target::Target;

pub fn run(flags: &Global, log: &Log) -> Result<()> {
    let (target, path) = Target::path(flags, &log.path)?;
    target.ask(
        api::Log {
            path,
            deleted: log.deleted,
            limit: log.limit,
        },
        |reply| match reply {
            LogReply::Version(version) => show_version(flags, &target, version, None),
            LogReply::Deleted(gone, version) => {
                show_version(flags, &target, version, Some(target.show(&gone)))
            }
            LogReply::Change(change) => show_change(flags, &target, change),
        },
    )
}

fn add_path(object: Value, name: &str, path: Option<Vec<u8>>) -> Value {
    path.map_or(object.clone(), |path| with_path(object, name, &path))
}

fn show_version(flags: &Global, target: &Target, version: VersionInfo, gone: Option<Vec<u8>>) {
    let path = version.path.map(|path| target.show(&path));
    let user = target.user_name(version.user);
    if flags.json {
        let time = timestamp(version.time).to_string();
        let object = json!({ "version": version.number, "time": time, "size": version.size, "user": user, "uid": version.user, "path": null });
        return say(add_path(add_path(object, "path", path), "deleted", gone));
    }
    let size = if version.kind == annal_fs::Kind::Folder {
        "folder".into()
    } else {
        show_size(version.size)
    };
    let time = local_time(version.time);
    let path = printable(&path.or(gone).unwrap_or_default());
    say(format!(
        "v{:<4} {time}  {size:>10}  {:<8}  {path}",
        version.number,
        printable(user.as_bytes())
    ));
}

fn show_change(flags: &Global, target: &Target, change: FolderChange) {
    let path = target.show(&change.path);
    let from = change.from.map(|from| target.show(&from));
    let user = target.user_name(change.user);
    if flags.json {
        let time = timestamp(change.time).to_string();
        let object = json!({ "time": time, "op": change.action, "user": user, "uid": change.user, "moment": change.moment });
        return say(add_path(with_path(object, "path", &path), "from", from));
    }
    let action = format!("{:?}", change.action).to_lowercase();
    let from = from.map_or(String::new(), |from| format!("{} -> ", printable(&from)));
    say(format!(
        "{}  {action:<6}  {:<8}  {from}{}",
        local_time(change.time),
        printable(user.as_bytes()),
        printable(&path)
    ));
}
