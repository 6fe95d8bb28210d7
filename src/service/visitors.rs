//! Answering a command from another machine: what its user may ask, and what they are shown.

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use annal_fs::{NodeId, Rights};
use annal_server::{Served, Visitor};
use annal_volume::{Note, Standing, VersionInfo};
use annal_wire::{Channel, MAX_FRAME_TO_SERVER_BYTES, Receiver};

use super::Asker;
use crate::control::{self, GrepOrder, PastQuery, Query, Replies, Reply, SearchQuery, TeamQuery, TreeQuery, Viewpoint};
use crate::failure::{Failure, Result};
use crate::remote::Outgoing;

/// For the query to come, and for the client to hang up.
const PATIENCE: Duration = Duration::from_secs(10);

const MAX_PATH_BYTES: usize = 4096;

pub struct Visit<'a> {
    pub(super) visitor: &'a Visitor,
    pub(super) author: u32,
    /// Whether they still have the standing that the command began with.
    pub(super) is_welcome: &'a dyn Fn() -> bool,
    /// Where the files of an import come from.
    pub(super) receiver: Option<RefCell<&'a mut Receiver>>,
}

pub fn serve(
    state_root: &Path,
    served: &Arc<Served>,
    visitor: &Visitor,
    Channel { sender, receiver, .. }: &mut Channel,
) {
    let Ok(frame) = receiver.receive_by(Instant::now() + PATIENCE, MAX_FRAME_TO_SERVER_BYTES) else { return };
    let socket = sender.socket();
    control::answer(Outgoing(sender), |replies| {
        let unknown =
            |error| Failure::new(format!("the server does not know that command: {error}"), "upgrade annal there");
        let query = serde_json::from_slice(&frame).map_err(unknown)?;
        control::while_connected(socket, || ask(state_root, (served, visitor), Some(receiver), query, replies))
    });
    // Closing with frames unread would reset the connection, and the client might lose the end of the answer.
    let deadline = Instant::now() + PATIENCE;
    while receiver.receive_by(deadline, MAX_FRAME_TO_SERVER_BYTES).is_ok() {}
}

pub fn ask(
    state_root: &Path,
    (served, visitor): (&Arc<Served>, &Visitor),
    receiver: Option<&mut Receiver>,
    query: Query,
    replies: Replies,
) -> Result<()> {
    let (standing, name, is_a_change) = (visitor.standing()?, query.name(), query.writes());
    permit(visitor, &standing, &query).inspect_err(|_| visitor.note_refusal(name, None))?;
    let is_welcome = &|| visitor.standing().is_ok_and(|now| now.caller.is_root() || !standing.caller.is_root());
    let asker = Asker {
        volume: &served.volume,
        caller: standing.caller.clone(),
        mounts: Vec::new(),
        state_root: state_root.into(),
        served: Some(served),
        visit: Some(Visit { visitor, author: standing.author, is_welcome, receiver: receiver.map(RefCell::new) }),
    };
    let answered = served.volume.log().env().in_background(|| answer(&asker, visitor, &standing, query, replies));
    answered.inspect_err(|_| _ = (is_a_change && !standing.caller.is_root()).then(|| visitor.note_refusal(name, None)))
}

/// Whether it is a token for the whole volume, with its past and its branches.
fn opens_all(standing: &Standing) -> bool {
    let is_whole =
        |guest: &Arc<annal_fs::Guest>| guest.root == NodeId::ROOT && guest.sees_past && guest.branch.is_none();
    standing.share.is_some() && standing.caller.guest.as_ref().is_some_and(is_whole)
}

/// What passes here is still subject to the rules on each path.
fn permit(visitor: &Visitor, standing: &Standing, query: &Query) -> Result<()> {
    let Some(guest) = &standing.caller.guest else { return Ok(()) };
    let is_inside =
        || visitor.files.inspector(&standing.caller).rights(visitor.root).is_ok_and(|held| held.has(Rights::PASS));
    let is_own_unsent = |branch: &str| visitor.files.volume().team().unsent_owner(branch) == Some(standing.author);
    let is_for_users = match query {
        Query::Tree(TreeQuery::Merge { branch, .. }) | Query::Past(PastQuery::DeleteBranch(branch))
            if is_own_unsent(branch) =>
        {
            return Ok(());
        }
        Query::Past(_) if !is_inside() => {
            return Err(Failure::new("you may not enter the volume's root", "ask an admin for the right x there"));
        }
        Query::Status
        | Query::Tree(
            TreeQuery::Diff { .. } | TreeQuery::Export { .. } | TreeQuery::Restore { .. } | TreeQuery::Undo { .. },
        ) => {
            return Ok(());
        }
        Query::Search(SearchQuery::Trace | SearchQuery::Top { .. }) => true,
        Query::Search(
            SearchQuery::Grep { order: GrepOrder { history: None, .. }, .. }
            | SearchQuery::Find { history: false, .. }
            | SearchQuery::Where { .. }
            | SearchQuery::Watch { cursor: None, .. },
        ) => return Ok(()),
        Query::Tree(TreeQuery::Log { .. }) | Query::Search(_) if guest.sees_past => return Ok(()),
        Query::Tree(TreeQuery::Log { .. }) | Query::Search(_) => {
            return Err(Failure::new("the token does not open the past", "ask for one that does"));
        }
        Query::Past(PastQuery::Snapshots | PastQuery::Branches | PastQuery::Limits) if opens_all(standing) => {
            return Ok(());
        }
        Query::Past(query) => matches!(
            query,
            PastQuery::Snapshots
                | PastQuery::CreateSnapshot(_)
                | PastQuery::Branches
                | PastQuery::CreateBranch { .. }
                | PastQuery::Limits
        ),
        Query::Team(TeamQuery::Usage { user }) => user.to_lowercase() == standing.name.to_lowercase(),
        Query::Team(query) => !matches!(query, TeamQuery::Change(_) | TeamQuery::Audit { .. }),
        Query::Tree(_) | Query::Check { .. } | Query::Stores(_) | Query::Keys { .. } => false,
    };
    match (is_for_users, standing.is_user) {
        (true, true) => Ok(()),
        (true, false) => {
            Err(Failure::new("only a user of the volume may do this", "a token is not enough; ask an admin to add you"))
        }
        (false, _) => Err(Failure::new(
            format!("only an admin may do this, and {} is not one", standing.name),
            "`annal user list` shows the admins",
        )),
    }
}

/// The holder of a token takes a folder for the root, and is told nothing of where that is.
fn answer(asker: &Asker, visitor: &Visitor, standing: &Standing, mut query: Query, replies: Replies) -> Result<()> {
    let root = match visitor.root {
        NodeId::ROOT => Some(Vec::new()),
        root => asker.volume.team().visible_path(&asker.caller, visitor.files.branch(), annal_volume::Ino(root.0))?,
    };
    let root = root.ok_or_else(|| Failure::new("what the token shares is gone", "ask for a new token"))?;
    let paths = match &mut query {
        Query::Tree(TreeQuery::Log { path, .. } | TreeQuery::Export { path, .. }) => [Some(path), None],
        Query::Tree(TreeQuery::Merge { path, .. } | TreeQuery::Undo { path, .. }) => [Some(path), None],
        Query::Tree(TreeQuery::Diff { old, new, .. }) => [Some(old), new.as_mut().map(|new| &mut new.path)],
        Query::Tree(TreeQuery::Restore { source, destination, .. }) => [Some(&mut source.path), destination.as_mut()],
        Query::Search(query) => [query.path(), None],
        _ => [None, None],
    };
    for path in paths.into_iter().flatten() {
        if path.len() > MAX_PATH_BYTES {
            return Err(Failure::new(format!("a path has at most {MAX_PATH_BYTES} bytes"), "name a folder above it"));
        } else if !root.is_empty() {
            *path = [&root[..], b"/", path.strip_prefix(b"/").unwrap_or(path)].concat();
        }
    }
    let (is_search, is_a_change) = (matches!(query, Query::Search(_)), query.writes());
    let inside =
        |path: &[u8]| path.strip_prefix(&root[..]).filter(|rest| matches!(rest, [] | [b'/', ..])).map(<[u8]>::to_vec);
    let version = |version: VersionInfo| VersionInfo { path: version.path.as_deref().and_then(inside), ..version };
    let shown = |reply| {
        Some(match reply {
            Reply::Version(own) => Reply::Version(version(own)),
            Reply::Deleted(path, own) => Reply::Deleted(inside(&path)?, version(own)),
            Reply::Change(mut change) => {
                (change.path, change.from) = (inside(&change.path)?, change.from.as_deref().and_then(inside));
                Reply::Change(change)
            }
            Reply::Outcome(outcome) => {
                Reply::Outcome(annal_volume::Outcome { path: inside(&outcome.path)?, ..outcome })
            }
            Reply::Lines { of, lines, is_last } => {
                Reply::Lines { of: annal_volume::TextInfo { path: inside(&of.path)?, ..of }, lines, is_last }
            }
            Reply::Found(found) => {
                Reply::Found(found.into_iter().filter_map(|(path, is_gone)| Some((inside(&path)?, is_gone))).collect())
            }
            Reply::Note(Note::Unreadable { path, reason }) if is_search => {
                Reply::Note(Note::Unreadable { path: inside(&path)?, reason })
            }
            Reply::Clients(_) if !standing.is_user => return None,
            // A problem may name a store.
            Reply::Status(status) if !standing.caller.is_root() => {
                let is_an_admins =
                    opens_all(standing) && standing.caller.guest.as_ref().is_some_and(|guest| guest.ignores_rules);
                let nameless = |(store, number)| annal_log::StoreStatus {
                    location: format!("store {number}"),
                    last_error: None,
                    ..store
                };
                let stores = status.stores.into_iter().filter(|_| is_an_admins).zip(1..).map(nameless).collect();
                Reply::Status(annal_volume::Status { stores, problem: None, ..status })
            }
            reply => reply,
        })
    };
    // A long answer stops when its reader is removed, the token ends, or the volume is handed over.
    let answered = super::answer(asker, &Viewpoint::Branch(None), query, &mut |reply| {
        let may_tell = if is_a_change { asker.is_welcome() } else { asker.require_welcome().is_ok() };
        may_tell && shown(reply).is_none_or(&mut *replies)
    });
    // What has been cut short must not pass for whole.
    if is_a_change { answered } else { asker.require_welcome().and(answered) }
}
