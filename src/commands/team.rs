//! `annal user`, `annal group`, `annal quota --user` and `annal audit`.

use std::ffi::OsStr;

use annal_volume::{AuditEntry, GroupInfo, TeamChange, UserInfo};
use annal_wire::PublicKey;
use serde_json::json;

use crate::cli::{Audit, Global, GroupCommand, Limit, UserCommand};
use crate::control::{Query, Reply, TeamQuery};
use crate::failure::Result;
use crate::output::{local_time, printable, say, timestamp, with_path};
use crate::target::Target;

pub fn user(flags: &Global, command: &UserCommand) -> Result<()> {
    let (target, query) = match command {
        UserCommand::List(of) => (&of.target, TeamQuery::Users),
        UserCommand::Add { target, name, key, admin } => {
            (target, TeamQuery::Change(TeamChange::AddUser { name: name.clone(), key: key.0, is_admin: *admin }))
        }
        UserCommand::Remove { target, name } => (target, TeamQuery::Change(TeamChange::RemoveUser(name.clone()))),
    };
    ask(flags, &Target::volume(flags, target)?, query)
}

pub fn group(flags: &Global, command: &GroupCommand) -> Result<()> {
    let (target, query) = match command {
        GroupCommand::List(of) => (&of.target, TeamQuery::Groups),
        GroupCommand::Add { target, group, members } => {
            (target, TeamQuery::Change(TeamChange::AddToGroup { group: group.clone(), members: members.clone() }))
        }
        GroupCommand::Remove { target, group, members } => {
            (target, TeamQuery::Change(TeamChange::RemoveFromGroup { group: group.clone(), members: members.clone() }))
        }
    };
    ask(flags, &Target::volume(flags, target)?, query)
}

pub fn quota(flags: &Global, typed: &OsStr, user: &str, new: Option<Limit>) -> Result<()> {
    let target = Target::volume(flags, typed)?;
    if let Some(Limit(bytes)) = new {
        ask(flags, &target, TeamQuery::Change(TeamChange::SetQuota { user: user.into(), bytes }))?;
    }
    target.ask(Query::Team(TeamQuery::Usage { user: user.into() }), &mut |reply| {
        match reply {
            Reply::Usage { quota_bytes, used_bytes } if flags.json => {
                say(json!({ "user": user, "quota_bytes": quota_bytes, "used_bytes": used_bytes }))
            }
            Reply::Usage { quota_bytes, used_bytes } => super::space::show_quota(quota_bytes, used_bytes),
            _ => {}
        }
        true
    })
}

pub fn audit(flags: &Global, Audit { target, user, since, limit }: &Audit) -> Result<()> {
    ask(
        flags,
        &Target::volume(flags, &target.target)?,
        TeamQuery::Audit { user: user.clone(), since: since.clone(), limit: *limit },
    )
}

fn ask(flags: &Global, target: &Target, query: TeamQuery) -> Result<()> {
    target.ask(Query::Team(query), &mut |reply| {
        match reply {
            Reply::User(user) => show_user(flags, user),
            Reply::Group(GroupInfo { name, members }) if flags.json => say(json!({ "name": name, "members": members })),
            Reply::Group(GroupInfo { name, members }) => {
                say(printable(format!("{name:<16}  {}", members.join(" ")).trim_end().as_bytes()))
            }
            Reply::Audit(entry) => show_entry(flags, target, entry),
            _ => {}
        }
        true
    })
}

fn show_user(flags: &Global, UserInfo { name, key, is_admin, quota_bytes, groups }: UserInfo) {
    let key = PublicKey(key).to_string();
    if flags.json {
        return say(
            json!({ "name": name, "key": key, "admin": is_admin, "quota_bytes": quota_bytes, "groups": groups }),
        );
    }
    let remarks = [
        is_admin.then(|| "admin".into()),
        quota_bytes.map(|bytes| format!("at most {}", crate::units::show_size(bytes))),
        (!groups.is_empty()).then(|| format!("in {}", groups.join(" "))),
    ];
    let line = format!("{name:<16}  {key}  {}", remarks.into_iter().flatten().collect::<Vec<_>>().join(", "));
    say(printable(line.trim_end().as_bytes()));
}

fn show_entry(flags: &Global, target: &Target, AuditEntry { time, user, act, detail, path, result }: AuditEntry) {
    let user = target.user_name(user);
    let path = path.map_or(Vec::new(), |path| target.show_whole(&path));
    if flags.json {
        return say(with_path(
            json!({ "time": timestamp(time).to_string(), "user": user, "op": act, "detail": detail, "result": result }),
            "path",
            &path,
        ));
    }
    let result = format!("{result:?}").to_lowercase();
    let act = if detail.is_empty() { act } else { format!("{act} {detail}") };
    let start = format!("{}  {user:<12}  {result:<7}  {act:<6}", local_time(time));
    say(format!("{}  {}", printable(start.as_bytes()), printable(&path)).trim_end());
}
