//! `annal acl` and `annal share`.

use annal_volume::{Explanation, RuleInfo, ShareInfo, ShareOrder};
use serde_json::{Value, json};

use crate::cli::{AclCommand, Global, Lent, Rule, Share, ShareCommand};
use crate::control::{Query, Reply, TeamQuery};
use crate::failure::Result;
use crate::output::{local_time, printable, say, timestamp, with_path};
use crate::target::Target;

pub fn acl(flags: &Global, command: &AclCommand) -> Result<()> {
    let (AclCommand::Set { rule: Rule { path, .. }, .. }
    | AclCommand::Remove(Rule { path, .. })
    | AclCommand::Show { path }
    | AclCommand::Explain { path, .. }) = command;
    let (target, path) = Target::path(flags, path)?;
    let query = match command {
        AclCommand::Set { rule, rights } => {
            TeamQuery::SetRule { path, who: rule.who.clone(), rights: Some(*rights), is_ceiling: rule.ceiling }
        }
        AclCommand::Remove(rule) => {
            TeamQuery::SetRule { path, who: rule.who.clone(), rights: None, is_ceiling: rule.ceiling }
        }
        AclCommand::Show { .. } => TeamQuery::Rules { path },
        AclCommand::Explain { user, .. } => TeamQuery::Explain { path, user: user.clone() },
    };
    ask(flags, &target, query)
}

pub fn share(flags: &Global, share: &Share) -> Result<()> {
    match &share.command {
        Some(ShareCommand::List(of)) => ask(flags, &Target::volume(flags, &of.target)?, TeamQuery::Shares),
        Some(ShareCommand::Revoke { target, share }) => {
            ask(flags, &Target::volume(flags, target)?, TeamQuery::Revoke(share.clone()))
        }
        None => {
            let (target, path) = Target::path(flags, share.path.as_ref().expect("it is required"))?;
            let order = ShareOrder {
                may_write: share.rights == Lent::Rw,
                lasts: share.lasts,
                branch: share.branch.clone(),
                sees_past: !share.no_history,
            };
            ask(flags, &target, TeamQuery::Share { path, order })
        }
    }
}

fn ask(flags: &Global, target: &Target, query: TeamQuery) -> Result<()> {
    target.ask(Query::Team(query), &mut |reply| {
        match reply {
            Reply::Rule(rule) if flags.json => say(as_json(target, &rule)),
            Reply::Rule(rule) => say(describe(target, &rule)),
            Reply::Explanation(explanation) => explain(flags, target, explanation),
            Reply::Token { id, token } if flags.json => say(json!({ "id": id, "token": token })),
            Reply::Token { token, .. } => say(printable(token.as_bytes())),
            Reply::Share(share) => show_share(flags, target, share),
            _ => {}
        }
        true
    })
}

fn as_json(target: &Target, rule: &RuleInfo) -> Value {
    with_path(
        json!({ "who": rule.who, "rights": rule.rights.to_string(), "ceiling": rule.is_ceiling }),
        "path",
        &target.show_whole(&rule.path),
    )
}

fn describe(target: &Target, rule: &RuleInfo) -> String {
    let (who, kind) = (printable(rule.who.as_bytes()), if rule.is_ceiling { "at most" } else { "has" });
    format!("{who:<16}  {kind:<7}  {:<4}  {}", rule.rights, printable(&target.show_whole(&rule.path)))
}

fn explain(flags: &Global, target: &Target, Explanation { rights, rules, remarks }: Explanation) {
    if flags.json {
        let rules: Vec<Value> = rules.iter().map(|rule| as_json(target, rule)).collect();
        let remarks: Vec<Value> = remarks
            .iter()
            .map(|(path, text)| with_path(json!({ "text": text }), "path", &target.show_whole(path)))
            .collect();
        return say(json!({ "rights": rights.to_string(), "rules": rules, "remarks": remarks }));
    }
    say(format!("rights  {rights}"));
    rules.iter().for_each(|rule| say(format!("rule    {}", describe(target, rule))));
    remarks.iter().for_each(|(path, text)| {
        say(format!("note    {}: {}", printable(&target.show_whole(path)), printable(text.as_bytes())))
    });
}

fn show_share(
    flags: &Global,
    target: &Target,
    ShareInfo { id, path, issuer, may_write, expires, branch, sees_past }: ShareInfo,
) {
    let (rights, path) = (if may_write { "rw" } else { "r" }, path.map(|path| target.show_whole(&path)));
    if flags.json {
        let expires = timestamp(expires).to_string();
        let object = json!({ "id": id, "rights": rights, "expires": expires, "issuer": issuer, "branch": branch, "history": sees_past, "path": null });
        return say(path.map_or(object.clone(), |path| with_path(object, "path", &path)));
    }
    let remarks = [
        issuer.map(|name| format!(", from {name}")),
        branch.map(|name| format!(", only {name}")),
        (!sees_past).then(|| ", no history".into()),
    ];
    let remarks = printable(remarks.into_iter().flatten().collect::<String>().as_bytes());
    say(format!(
        "{id:<4}  {rights:<2}  until {}  {}{remarks}",
        local_time(expires),
        path.map_or("(gone)".into(), |path| printable(&path))
    ));
}
