//! `annal acl` and `annal share`.

use annal_api::commands::IssuedToken;
use annal_api::text::printable;
use annal_api::{Result, commands as api};
use annal_volume::{Explanation, RuleInfo, ShareInfo, ShareOrder};
use serde_json::{Value, json};

use crate::cli::{AclCommand, Global, Lent, Rule, Share, ShareCommand};
use crate::output::{local_time, say, timestamp, warn, with_path};
use crate::target::Target;

pub fn acl(flags: &Global, command: &AclCommand) -> Result<()> {
    let (AclCommand::Set {
        rule: Rule { path, .. },
        ..
    }
    | AclCommand::Remove(Rule { path, .. })
    | AclCommand::Show { path }
    | AclCommand::Explain { path, .. }) = command;
    let (target, path) = Target::path(flags, path)?;
    let set = |rule: &Rule, rights| {
        target.run(api::SetRule {
            path: path.clone(),
            who: rule.who.clone(),
            rights,
            is_ceiling: rule.ceiling,
        })
    };
    match command {
        AclCommand::Set { rule, rights } => set(rule, Some(*rights)),
        AclCommand::Remove(rule) => set(rule, None),
        AclCommand::Show { .. } => target.ask(api::ListRules { path }, |rule| {
            if flags.json {
                say(as_json(&target, &rule))
            } else {
                say(describe(&target, &rule))
            }
        }),
        AclCommand::Explain { user, .. } => target.ask(
            api::ExplainRights {
                path,
                user: user.clone(),
            },
            |explanation| explain(flags, &target, explanation),
        ),
    }
}

pub fn share(flags: &Global, share: &Share) -> Result<()> {
    match &share.command {
        Some(ShareCommand::List(of)) => {
            let target = Target::volume(flags, &of.target)?;
            target.ask(api::ListShares, |share| show_share(flags, &target, share))
        }
        Some(ShareCommand::Revoke { target, share }) => {
            Target::volume(flags, target)?.run(api::RevokeShare {
                which: share.clone(),
            })
        }
        None => {
            let (target, path) = Target::path(flags, share.path.as_ref().expect("it is required"))?;
            let order = ShareOrder {
                may_write: share.rights == Lent::Rw,
                lasts: share.lasts,
                branch: share.branch.clone(),
                sees_past: !share.no_history,
                sees_earlier: share.history,
            };
            let IssuedToken { id, token } = target.get(api::IssueToken { path, order })?;
            if flags.json {
                say(json!({ "id": id, "token": token }));
            } else {
                say(printable(token.as_bytes()));
            }
            explain_token(share, target.server_address());
            Ok(())
        }
    }
}

/// On standard error, so that a script still gets the token alone.
fn explain_token(share: &Share, server: Option<annal_client::Address>) {
    let act = if share.rights == Lent::Rw {
        "read and change"
    } else {
        "read"
    };
    let past = match (share.history, share.no_history) {
        (true, _) => "and see all of its past, including what has been deleted",
        (_, true) => "and see none of its past",
        _ => "and see its past from now on",
    };
    let (url, key) = match &server {
        Some(server) => (server.url(), server.server_key.to_string()),
        None => ("annal://HOST:PORT/NAME".to_owned(), "SERVER_KEY".to_owned()),
    };
    warn(&format!(
        "Whoever has this token can {act} the folder, {past}."
    ));
    warn(&format!(
        "Send it privately. {} they run:",
        if server.is_some() {
            "With it"
        } else {
            "Once `annal serve` offers the volume,"
        }
    ));
    warn(&format!(
        "  annal mount {} DIR --server-key {key} --token TOKEN",
        printable(url.as_bytes())
    ));
    warn(
        "It is also the password for the server's web page and WebDAV. `annal share revoke` \
         ends it early.",
    );
}

fn as_json(target: &Target, rule: &RuleInfo) -> Value {
    with_path(
        json!({ "who": rule.who, "rights": rule.rights.to_string(), "ceiling": rule.is_ceiling }),
        "path",
        &target.show_whole(&rule.path),
    )
}

fn describe(target: &Target, rule: &RuleInfo) -> String {
    let who = printable(rule.who.as_bytes());
    let kind = if rule.is_ceiling { "at most" } else { "has" };
    format!(
        "{who:<16}  {kind:<7}  {:<4}  {}",
        rule.rights,
        printable(&target.show_whole(&rule.path))
    )
}

fn explain(
    flags: &Global,
    target: &Target,
    Explanation {
        rights,
        rules,
        remarks,
    }: Explanation,
) {
    if flags.json {
        let rules: Vec<Value> = rules.iter().map(|rule| as_json(target, rule)).collect();
        let remarks: Vec<Value> = remarks
            .iter()
            .map(|(path, text)| {
                with_path(json!({ "text": text }), "path", &target.show_whole(path))
            })
            .collect();
        return say(json!({ "rights": rights.to_string(), "rules": rules, "remarks": remarks }));
    }
    say(format!("rights  {rights}"));
    for rule in rules.iter() {
        say(format!("rule    {}", describe(target, rule)));
    }
    for (path, text) in remarks.iter() {
        say(format!(
            "note    {}: {}",
            printable(&target.show_whole(path)),
            printable(text.as_bytes())
        ));
    }
}

fn show_share(
    flags: &Global,
    target: &Target,
    ShareInfo {
        id,
        path,
        issuer,
        may_write,
        expires,
        branch,
        sees_past,
        past_starts,
    }: ShareInfo,
) {
    let rights = if may_write { "rw" } else { "r" };
    let path = path.map(|path| target.show_whole(&path));
    if flags.json {
        let expires = timestamp(expires).to_string();
        let object = json!({
            "id": id,
            "rights": rights,
            "expires": expires,
            "issuer": issuer,
            "branch": branch,
            "history": sees_past,
            "history_since": past_starts.map(|time| timestamp(time).to_string()),
            "path": null,
        });
        return say(path.map_or(object.clone(), |path| with_path(object, "path", &path)));
    }
    let remarks = [
        issuer.map(|name| format!(", from {name}")),
        branch.map(|name| format!(", only {name}")),
        (!sees_past).then(|| ", no history".into()),
        past_starts.map(|time| format!(", history since {}", local_time(time))),
    ];
    let remarks = printable(remarks.into_iter().flatten().collect::<String>().as_bytes());
    say(format!(
        "{id:<4}  {rights:<2}  until {}  {}{remarks}",
        local_time(expires),
        path.map_or("(gone)".into(), |path| printable(&path))
    ));
}
