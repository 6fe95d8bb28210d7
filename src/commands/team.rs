//! `annal user`, `annal group`, `annal quota --user` and `annal audit`.

use std::ffi::OsStr;

use annal_api::commands::UserQuota;
use annal_api::text::{printable, show_size};
use annal_api::{Result, commands as api};
use annal_volume::{AuditEntry, GroupInfo, TeamChange, UserInfo};
use annal_wire::PublicKey;
use serde_json::json;

use crate::cli::{Audit, Global, GroupCommand, Limit, UserCommand};
use crate::output::{local_time, say, show_program, timestamp, with_attribution, with_path};
use crate::target::Target;

fn change(flags: &Global, typed: &OsStr, change: TeamChange) -> Result<()> {
    Target::volume(flags, typed)?.run(api::ChangeTeam(change))
}

pub fn user(flags: &Global, command: &UserCommand) -> Result<()> {
    match command {
        UserCommand::List(of) => {
            Target::volume(flags, &of.target)?.ask(api::ListUsers, |user| show_user(flags, user))
        }
        UserCommand::Add {
            target,
            name,
            key,
            admin,
        } => change(
            flags,
            target,
            TeamChange::AddUser {
                name: name.clone(),
                key: key.0,
                is_admin: *admin,
            },
        ),
        UserCommand::Remove { target, name } => {
            change(flags, target, TeamChange::RemoveUser(name.clone()))
        }
    }
}

pub fn group(flags: &Global, command: &GroupCommand) -> Result<()> {
    match command {
        GroupCommand::List(of) => Target::volume(flags, &of.target)?
            .ask(api::ListGroups, |group| show_group(flags, group)),
        GroupCommand::Add {
            target,
            group,
            members,
        } => change(
            flags,
            target,
            TeamChange::AddToGroup {
                group: group.clone(),
                members: members.clone(),
            },
        ),
        GroupCommand::Remove {
            target,
            group,
            members,
        } => change(
            flags,
            target,
            TeamChange::RemoveFromGroup {
                group: group.clone(),
                members: members.clone(),
            },
        ),
    }
}

pub fn quota(flags: &Global, typed: &OsStr, user: &str, new: Option<Limit>) -> Result<()> {
    let target = Target::volume(flags, typed)?;
    if let Some(Limit(bytes)) = new {
        target.run(api::ChangeTeam(TeamChange::SetQuota {
            user: user.into(),
            bytes,
        }))?;
    }
    let UserQuota {
        quota_bytes,
        used_bytes,
    } = target.get(api::ShowUserQuota { user: user.into() })?;
    if flags.json {
        say(json!({ "user": user, "quota_bytes": quota_bytes, "used_bytes": used_bytes }));
    } else {
        super::space::show_quota(quota_bytes, used_bytes);
    }
    Ok(())
}

pub fn audit(flags: &Global, audit: &Audit) -> Result<()> {
    let target = Target::volume(flags, &audit.target.target)?;
    let command = api::ListAudit {
        user: audit.user.clone(),
        since: audit.since.clone(),
        limit: audit.limit,
    };
    crate::terminal::use_pager();
    target.ask(command, |entry| show_entry(flags, &target, entry))
}

fn show_group(flags: &Global, GroupInfo { name, members }: GroupInfo) {
    if flags.json {
        return say(json!({ "name": name, "members": members }));
    }
    let line = format!("{name:<16}  {}", members.join(" "));
    say(printable(line.trim_end().as_bytes()));
}

fn show_user(
    flags: &Global,
    UserInfo {
        name,
        key,
        is_admin,
        quota_bytes,
        groups,
    }: UserInfo,
) {
    let key = Some(key)
        .filter(|key| *key != [0; 32])
        .map(|key| PublicKey(key).to_string());
    if flags.json {
        return say(
            json!({ "name": name, "key": key, "admin": is_admin, "quota_bytes": quota_bytes, "groups": groups }),
        );
    }
    let key = key.unwrap_or("invited, and has not joined".into());
    let remarks = [
        is_admin.then(|| "admin".into()),
        quota_bytes.map(|bytes| format!("at most {}", show_size(bytes))),
        (!groups.is_empty()).then(|| format!("in {}", groups.join(" "))),
    ];
    let line = format!(
        "{name:<16}  {key}  {}",
        remarks.into_iter().flatten().collect::<Vec<_>>().join(", ")
    );
    say(printable(line.trim_end().as_bytes()));
}

fn show_entry(
    flags: &Global,
    target: &Target,
    AuditEntry {
        time,
        user,
        by,
        act,
        detail,
        path,
        result,
    }: AuditEntry,
) {
    let user = target.user_name(user);
    let path = path.map_or(Vec::new(), |path| target.show_whole(&path));
    if flags.json {
        return say(with_path(
            with_attribution(
                json!({ "time": timestamp(time).to_string(), "user": user, "op": act, "detail": detail, "result": result }),
                &by,
            ),
            "path",
            &path,
        ));
    }
    let result = format!("{result:?}").to_lowercase();
    let act = if detail.is_empty() {
        act
    } else {
        format!("{act} {detail}")
    };
    let program = show_program(by.program.as_deref());
    let start = format!(
        "{}  {user:<12}  {result:<7}  {program:<14}  {act:<6}",
        local_time(time)
    );
    say(format!("{}  {}", printable(start.as_bytes()), printable(&path)).trim_end());
}
