//! What the audit says of a command.

use annal_volume::{AuditResult, AuditSubject};

use super::Asker;
use crate::control::{KeyOrder, PastQuery, Query, StoreOrder, TreeQuery, Viewpoint};
use crate::failure::Result;
use crate::units::show_size;

pub struct Act {
    name: &'static str,
    /// It holds no path in the volume, so that there is none to forget.
    detail: String,
    about: Option<AuditSubject>,
    /// The volume itself records a change to its users or rules, once that has been made.
    records_itself: bool,
    /// What shortens history is in the stores before the command returns, and so must its record be.
    is_destructive: bool,
}

impl Act {
    /// `None` for a command that changes nothing.
    pub fn of(asker: &Asker, through: &Viewpoint, query: &Query) -> Option<Self> {
        let is_rehearsal = matches!(query, Query::Tree(TreeQuery::Import { selection, .. }) if selection.dry_run);
        if !query.writes() || is_rehearsal {
            return None;
        }
        let path = match query {
            Query::Past(PastQuery::SetHistory { path, .. }) => Some(path),
            Query::Tree(TreeQuery::Merge { path, .. } | TreeQuery::Undo { path, .. }) => Some(path),
            Query::Tree(TreeQuery::Import { path, .. }) => Some(path),
            _ => None,
        };
        let is_harmless = matches!(query, Query::Past(PastQuery::CreateSnapshot(_) | PastQuery::CreateBranch { .. }));
        Some(Self {
            name: query.name(),
            detail: detail(query),
            about: path.and_then(|path| asker.files(through).ok()?.sharing().place_of(path)),
            records_itself: matches!(query, Query::Team(_)),
            is_destructive: matches!(query, Query::Past(_)) && !is_harmless,
        })
    }

    pub fn record(self, asker: &Asker, result: AuditResult) -> Result<()> {
        let is_ok = result == AuditResult::Ok;
        // Those of a client who is not an admin are recorded at a limited rate, as refusals.
        let is_limited = asker.visit.is_some() && !asker.caller.is_root();
        if (is_ok && self.records_itself) || (!is_ok && is_limited) {
            return Ok(());
        }
        let user = asker.visit.as_ref().map_or(asker.caller.uid, |visit| visit.author);
        asker.volume.team().note_command(result, user, (self.name, &self.detail), self.about);
        if is_ok && self.is_destructive {
            asker.volume.sync()?;
        }
        Ok(())
    }
}

fn detail(query: &Query) -> String {
    let flag = |is_set: &bool, flag: &str| if *is_set { flag.to_owned() } else { String::new() };
    match query {
        Query::Past(query) => match query {
            PastQuery::CreateSnapshot(name)
            | PastQuery::DeleteSnapshot(name)
            | PastQuery::CreateBranch { name, .. }
            | PastQuery::DeleteBranch(name) => name.clone(),
            PastQuery::SetPolicy(policy) => policy.to_string(),
            PastQuery::SetQuota(bytes) => bytes.map_or("none".into(), show_size),
            PastQuery::SetHistory { off, glob, .. } => {
                let switch = if *off { "off" } else { "on" };
                format!("{switch} {}", flag(&glob.is_some(), "--glob"))
            }
            PastQuery::Forget { keeps_present, .. } => flag(keeps_present, "--past"),
            PastQuery::Collect { trusts_clock, .. } => flag(trusts_clock, "--trust-clock"),
            PastQuery::Snapshots | PastQuery::Branches | PastQuery::Limits | PastQuery::SpaceUse { .. } => {
                String::new()
            }
        },
        Query::Tree(TreeQuery::Merge { branch, .. }) => branch.clone(),
        Query::Tree(TreeQuery::Undo { change, .. }) => change.to_string(),
        Query::Check { repair } => flag(repair, "--repair"),
        Query::Stores(order) => match order {
            StoreOrder::Add { location, .. } => format!("add {location}"),
            StoreOrder::AddCopy(location) => format!("add --copy {location}"),
            StoreOrder::Remove { location, .. } => format!("remove {location}"),
            StoreOrder::Replace { old, new } => format!("replace {old} {new}"),
            StoreOrder::Need(need) => format!("need {need}"),
        },
        Query::Keys { order, .. } => match order {
            KeyOrder::Add { name, .. } => format!("add {name}"),
            KeyOrder::Change { name, .. } => format!("change {}", name.as_deref().unwrap_or_default()),
            KeyOrder::Remove(name) => format!("remove {name}"),
            KeyOrder::Recovery(_) => "recovery".into(),
            KeyOrder::Destroy => "destroy".into(),
            KeyOrder::List => String::new(),
        },
        Query::Status | Query::Tree(_) | Query::Team(_) | Query::Search(_) => String::new(),
    }
}
