//! Setting, showing and explaining access rules.

use annal_engine::Need;
use annal_fs::{Caller, Errno, Guest, Rights};
use annal_rows::{
    Change, Error, Ino, Judge, MAIN, ROOT, Result, Roster, RowKey, Rule, Scope, Table, View, Who,
    deciding, declined, is_confined, path,
};
use serde::{Deserialize, Serialize};

use crate::Sharing;

const MAX_RULES: usize = 1000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleInfo {
    /// Where it is set.
    pub path: Vec<u8>,
    pub who: String,
    pub rights: Rights,
    pub is_ceiling: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Explanation {
    pub rights: Rights,
    /// The grants that decide, and the ceilings that apply.
    pub rules: Vec<RuleInfo>,
    /// Whatever else bears on it, each with the path that it is about.
    pub remarks: Vec<(Vec<u8>, String)>,
}

fn describe(roster: &Roster, path: &[u8], rule: &Rule) -> RuleInfo {
    let who = match rule.who {
        Who::Member(id) => roster.name_of(id).unwrap_or_default(),
        Who::Others => "others".into(),
        Who::Anyone => "anyone".into(),
    };
    RuleInfo {
        path: path.to_vec(),
        who,
        rights: rule.rights,
        is_ceiling: rule.is_ceiling,
    }
}

/// Whether any user who is no admin would own an inode, with these rules on it and on the folders
/// above.
fn has_owner(roster: &Roster, chain: &[Vec<Rule>], reaches: impl Fn(&Guest) -> bool) -> bool {
    let owns = |guest: Guest| {
        let gives_it = |rules: &Vec<Rule>, ceilings| {
            deciding(&guest, rules, ceilings)
                .iter()
                .map(|rule| rule.rights.has(Rights::OWN))
                .max()
        };
        chain.iter().find_map(|rules| gives_it(rules, false)) == Some(true)
            && chain
                .iter()
                .all(|rules| gives_it(rules, true) != Some(false))
            && reaches(&guest)
    };
    roster
        .users
        .iter()
        .any(|(id, user)| !user.is_admin && owns(roster.guest(Some(*id))))
}

/// From the root down, by the names that were asked for. A file's first name may be one that the
/// caller must not learn.
fn way_to(view: &View, path: &[u8]) -> Result<Vec<(Ino, Vec<u8>)>> {
    let mut way = vec![(ROOT, Vec::new())];
    for name in path::names(path) {
        let (folder, above) = &way[way.len() - 1];
        way.push((
            view.entry(*folder, name)?.ok_or(Errno::NOENT)?.ino,
            path::join(above, name),
        ));
    }
    Ok(way)
}

impl Sharing<'_> {
    pub(super) fn require_rights(&self, caller: &Caller, ino: Ino, wanted: Rights) -> Result<()> {
        let held = match &caller.guest {
            Some(guest) => Judge::new(guest)
                .rights(&self.names.base, ino)?
                .unwrap_or(Rights::NONE),
            None if caller.is_root() => Rights::ALL,
            None => Rights::NONE,
        };
        if held.has(wanted) {
            return Ok(());
        }
        Err(declined(
            format!("that needs the rights {wanted} there, and you have {held}"),
            "ask an owner or an admin",
        ))
    }

    /// Fails unless the caller may edit the rules of a path.
    pub fn require_ownership(&self, caller: &Caller, path: &[u8]) -> Result<()> {
        self.require_rights(
            caller,
            self.names.subject(caller, path)?.root.ino,
            Rights::OWN,
        )
    }

    /// With no rights, removes the rule. Returns whether there was one.
    pub fn set_rule(
        &self,
        caller: &Caller,
        path: &[u8],
        who: &str,
        rights: Option<Rights>,
        is_ceiling: bool,
    ) -> Result<bool> {
        let team = self.team;
        let branch = team
            .branches
            .as_ref()
            .ok_or(annal_log::Error::ReadOnly)?
            .get(self.names.branch_to_change()?);
        let view = &branch.view;
        self.names.require_present(path)?;
        let ino = self.names.subject(caller, path)?.root.ino;
        let roster = team.roster();
        self.require_rights(caller, ino, Rights::OWN)?;
        let who_is_meant = roster.who(who)?;
        let inode = view.inode(ino)?;
        let reaches = |guest: &Guest| {
            !is_confined(guest, &inode)
                && Judge::new(guest)
                    .rights(view, ino)
                    .is_ok_and(|rights| rights.is_some())
        };
        let existed =
            branch
                .writer(Need::Nothing)?
                .transact(caller.uid, Scope::Alone, |transaction| {
                    let mut chain = view
                        .ancestry(ino)?
                        .iter()
                        .map(|(ino, _)| view.rules(*ino))
                        .collect::<Result<Vec<_>>>()?;
                    let rules = &mut chain[0];
                    rules.retain(|rule| roster.is_in_force(rule));
                    let existed = rules
                        .extract_if(.., |rule| {
                            (rule.who, rule.is_ceiling) == (who_is_meant, is_ceiling)
                        })
                        .count()
                        > 0;
                    rules.extend(rights.map(|rights| Rule {
                        who: who_is_meant,
                        rights,
                        is_ceiling,
                    }));
                    rules.sort_by_key(|rule| (rule.is_ceiling, rule.who));
                    if rules.len() > MAX_RULES {
                        return Err(declined(
                            format!("a path has at most {MAX_RULES} rules"),
                            "put the users in a group",
                        ));
                    } else if !caller.is_root() && !has_owner(&roster, &chain, reaches) {
                        return Err(declined(
                            "that would remove the last owner",
                            "first give someone else the right o there",
                        ));
                    }
                    transaction.put(RowKey::new(Table::Rules).number(ino), &chain[0]);
                    transaction.changes.push(Change::Touched(ino));
                    Ok(existed)
                })?;
        let act = rights.map_or(format!("acl remove {who}"), |rights| {
            format!("acl set {who} {rights}")
        });
        team.note_act(
            caller.uid,
            &(act + if is_ceiling { " --ceiling" } else { "" }),
            Some((view.branch(), ino)),
        );
        team.db.sync().map(|()| existed)
    }

    /// The rules on a path and on the folders above it, from the root down.
    pub fn rules(&self, caller: &Caller, path: &[u8]) -> Result<Vec<RuleInfo>> {
        self.names.require_present(path)?;
        let subject = self.names.subject(caller, path)?;
        let roster = self.team.roster();
        let mut found = Vec::new();
        for (ino, path) in way_to(&subject.view, &subject.path)? {
            let rules = subject.view.rules(ino)?;
            found.extend(
                rules
                    .iter()
                    .filter(|rule| roster.is_in_force(rule))
                    .map(|rule| describe(&roster, &path, rule)),
            );
        }
        Ok(found)
    }

    /// `user` may also be `anyone`, for a stranger.
    pub fn explain_rights(&self, caller: &Caller, path: &[u8], user: &str) -> Result<Explanation> {
        self.names.require_present(path)?;
        let root = self.names.subject(caller, path)?.root;
        let roster = self.team.roster();
        let view = &self.names.base;
        let guest = roster.guest(
            (roster.who(user)? != Who::Anyone)
                .then(|| roster.require_user(user))
                .transpose()?,
        );
        if guest.user != Some(caller.uid) {
            self.require_rights(caller, root.ino, Rights::OWN)?;
        }
        let rights = Judge::new(&guest)
            .rights(view, root.ino)?
            .unwrap_or(Rights::NONE);
        let mut explanation = Explanation {
            rights,
            rules: Vec::new(),
            remarks: Vec::new(),
        };
        let mut remark =
            |path: &[u8], text: &str| explanation.remarks.push((path.to_vec(), text.to_owned()));
        if guest.ignores_rules {
            remark(path, "an admin has every right");
            return Ok(explanation);
        }
        let mut grants = Vec::new();
        let mut ceilings = Vec::new();
        let mut is_open = true;
        for (ino, at) in way_to(view, path)? {
            let inode = &view.inode(ino)?;
            let rules = view.rules(ino)?;
            let ino = &ino;
            let described = |ceilings| {
                deciding(&guest, &rules, ceilings)
                    .iter()
                    .map(|rule| describe(&roster, &at, rule))
                    .collect::<Vec<_>>()
            };
            grants = Some(described(false))
                .filter(|own| !own.is_empty())
                .unwrap_or(grants);
            ceilings.extend(described(true));
            if is_confined(&guest, inode) {
                remark(
                    &at,
                    "its mode has no bits for the group or for others, which confines it to its \
                     creator",
                );
            }
            let passes = || {
                Ok::<_, Error>(
                    Judge::new(&guest)
                        .rights(view, *ino)?
                        .is_some_and(|rights| rights.has(Rights::PASS)),
                )
            };
            if is_open && *ino != root.ino && !passes()? {
                is_open = false;
                remark(&at, "this folder is on the way, and they lack x on it");
            }
        }
        if grants.is_empty() {
            remark(path, "no rule here or above applies to them");
        }
        if root.inode.has_other_names() {
            remark(
                path,
                "it has other names, and only the rights that it has under each of them",
            );
        }
        if view.branch() != MAIN {
            remark(path, "it has at most the rights that it has on main");
        }
        Ok(Explanation {
            rules: [grants, ceilings].concat(),
            ..explanation
        })
    }
}
