//! Answering a query, in a daemon or in the command's own process.

mod audit;
mod exchange;
mod grep;
mod keys;
mod live;
mod past;
mod search;
mod team;
mod trees;
pub mod visitors;

use std::path::PathBuf;
use std::sync::Arc;

use annal_fs::Caller;
use annal_volume::{AuditResult, Files, FilesOptions, StoreChange, Volume};

use crate::control::{KeyOrder, Query, Replies, Reply, StoreOrder, Viewpoint};
use crate::failure::{Failure, Result};
use crate::stores;

pub const RECOVERY_SLOT: &str = "recovery";

/// Who asks, and what they can see.
pub struct Asker<'a> {
    pub volume: &'a Arc<Volume>,
    pub caller: Caller,
    /// The mounts that the caller may use.
    pub mounts: Vec<(PathBuf, Arc<Files>)>,
    /// This machine's state directory.
    pub state_root: PathBuf,
    /// Set if the volume is being served.
    pub served: Option<&'a Arc<annal_server::Served>>,
    /// Set if the caller is on another machine.
    pub visit: Option<visitors::Visit<'a>>,
}

impl Asker<'_> {
    /// While it lasts, no client changes anything. Afterwards, none has anything cached.
    fn pause_clients(&self) -> Result<Option<annal_server::Pause>> {
        let paused = self.served.map(|served| served.pause(None));
        self.require_welcome().map(|()| paused)
    }

    /// For after a wait, during which the caller may have been removed, or the volume handed over.
    fn require_welcome(&self) -> Result<()> {
        self.served.map_or(Ok(()), |served| served.require_serving())?;
        let gone = || Failure::new("your rights were taken away meanwhile", "ask an admin");
        self.is_welcome().then_some(()).ok_or_else(gone)
    }

    fn is_welcome(&self) -> bool {
        self.visit.as_ref().is_none_or(|visit| (visit.is_welcome)())
    }

    /// For an answer that goes on, with the groups that the caller has by now.
    fn caller_now(&self) -> Result<Caller> {
        self.visit.as_ref().map_or(Ok(self.caller.clone()), |visit| Ok(visit.visitor.standing()?.caller.clone()))
    }

    fn files(&self, viewpoint: &Viewpoint) -> Result<Arc<Files>> {
        if let Some(visit) = &self.visit {
            return Ok(visit.visitor.files.clone());
        }
        let mount = if let Viewpoint::Mount(point) = viewpoint {
            self.mounts.iter().find(|(own, _)| *own == point.0)
        } else {
            None
        };
        let branch = match (mount, viewpoint) {
            (Some((_, files)), _) => return Ok(files.clone()),
            _ if !self.caller.is_root() => return Err(not_an_admin()),
            (_, Viewpoint::Branch(branch)) => branch.clone(),
            // It is a bind mount, which can only be told from the others if there are none.
            (_, Viewpoint::Mount(_)) => match &self.mounts[..] {
                [(_, only)] => return Ok(only.clone()),
                _ => {
                    return Err(Failure::new("it is a copy of one of several mounts", "name the path in the original"));
                }
            },
        };
        Ok(Arc::new(Files::new(self.volume.clone(), FilesOptions { branch, ..FilesOptions::default() })?))
    }
}

pub fn not_an_admin() -> Failure {
    Failure::new("only the user who mounted the volume, or root, may do this", "ask that user")
}

/// Answers, and puts in the audit what was changed or tried.
pub fn answer(asker: &Asker, through: &Viewpoint, query: Query, replies: Replies) -> Result<()> {
    let act = audit::Act::of(asker, through, &query);
    if asker.visit.is_none() && !asker.caller.is_root() && (query.needs_admin() || asker.files(through).is_err()) {
        if let Some(act) = act {
            act.record(asker, AuditResult::Refused)?;
        }
        return Err(not_an_admin());
    }
    let mut has_conflicts = false;
    let answered = dispatch(asker, through, query, &mut |reply| {
        has_conflicts |= matches!(&reply, Reply::Outcome(outcome) if outcome.conflicts > 0);
        replies(reply)
    });
    let result = if answered.is_ok() && !has_conflicts { AuditResult::Ok } else { AuditResult::Failed };
    let recorded = act.map_or(Ok(()), |act| act.record(asker, result));
    answered.and(recorded)
}

fn dispatch(asker: &Asker, through: &Viewpoint, query: Query, replies: Replies) -> Result<()> {
    let (volume, mut named) = (asker.volume, std::collections::HashSet::new());
    if matches!(query, Query::Tree(_) | Query::Past(_) | Query::Team(_) | Query::Search(_)) {
        asker.served.inspect(|served| served.drain());
        asker.require_welcome()?;
    }
    let replies: Replies = &mut |reply| {
        let user = match &reply {
            Reply::Version(version) | Reply::Deleted(_, version) => Some(version.user),
            Reply::Change(change) | Reply::Event(change, _) => Some(change.user),
            Reply::Operation(operation) => Some(operation.user),
            Reply::Load(load) => Some(load.user),
            Reply::Audit(entry) => Some(entry.user),
            _ => None,
        };
        user.filter(|user| named.insert(*user)).is_none_or(|user| replies(Reply::Name(user, name_of(volume, user))))
            && replies(reply)
    };
    match query {
        Query::Status => {
            asker.served.is_none_or(|served| replies(Reply::Clients(served.clients())))
                && replies(Reply::Status(volume.status()))
        }
        Query::Team(query) => return team::answer(asker, through, query, replies),
        Query::Tree(query) => return trees::answer(asker, &*asker.files(through)?, query, replies),
        Query::Search(query) => return search::answer(asker, &*asker.files(through)?, query, replies),
        Query::Past(query) => return past::answer(asker, through, query, replies),
        Query::Check { repair } => {
            let report = volume.check(repair, &mut |done, total| replies(Reply::Progress { done, total }))?;
            replies(Reply::Report(report))
        }
        Query::Stores(order) => {
            volume.writer()?.change_stores(store_change(volume, order)?, &mut |done, total| {
                _ = replies(Reply::Progress { done, total })
            })?;
            replies(Reply::Status(volume.status()))
        }
        Query::Keys { passphrase, order } => {
            let destroys = matches!(order, KeyOrder::Destroy);
            let is_in_cluster = asker.served.is_some_and(|served| served.is_in_cluster());
            keys::answer(volume, &passphrase, order, is_in_cluster, replies)?;
            asker.served.filter(|_| destroys).inspect(|served| served.close(std::time::Duration::ZERO));
            true
        }
    };
    Ok(())
}

/// A user of the volume, or else one of this machine.
fn name_of(volume: &Volume, user: u32) -> String {
    volume.team().name_of(user).unwrap_or_else(|| crate::output::user_name(user))
}

fn store_change(volume: &Volume, order: StoreOrder) -> Result<StoreChange> {
    let log = volume.log();
    let nested =
        |new: &&str| log.stores().iter().any(|store| store.location != *new && stores::overlap(&store.location, new));
    if let Some(new) = order.new_location().filter(nested) {
        return Err(Failure::new(
            format!("{new} and one of the volume's stores are inside one another"),
            "give each store a place of its own",
        ));
    }
    Ok(match order {
        StoreOrder::Add { location, need } => StoreChange::Add { store: log.connect(&location)?, need },
        StoreOrder::AddCopy(location) => StoreChange::AddCopy(log.connect(&location)?),
        StoreOrder::Remove { location, need } => StoreChange::Remove { location, need },
        StoreOrder::Replace { old, new } => StoreChange::Replace { location: old, store: log.connect(&new)? },
        StoreOrder::Need(need) => StoreChange::Need(need),
    })
}
