//! One user's way into one volume, for the web: a tree for the files, and queries for the rest.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use annal_fs::Stale;
use annal_gate::{Shortcuts, Tree};
use annal_server::{Claim, Served, Visitor};
use annal_volume::{Files, FilesOptions, Volume};
use annal_web::{Door, Parameters, Problem, Sink};

use super::{questions, resident};
use crate::control::{MountPoint, Query, Replies, Viewpoint};
use crate::failure::Result;
use crate::service::{self, Asker};
use crate::session::this_user;

/// For each entrance's caches.
pub const MEMORY_BYTES: usize = 32 << 20;
const MAX_QUESTIONS: usize = 16;

type Ask = Box<dyn Fn(Query, Replies) -> Result<()> + Send + Sync>;

pub struct Entrance {
    volume: String,
    user: String,
    place: Vec<u8>,
    is_read_only: bool,
    pub(super) tree: Tree,
    pub(super) ask: Ask,
    /// If it is to a volume that is served here.
    pub(super) visitor: Option<Arc<Visitor>>,
    questions: AtomicUsize,
}

/// Files that have the branch open beside a mount.
struct Beside(Arc<Files>);

impl Shortcuts for Beside {
    fn announce(&self, stale: Stale) {
        self.0.announce(&stale);
    }

    fn content_version(&self, node: annal_fs::NodeId) -> Option<u64> {
        Some(self.0.describe(node).ok()??.content_version)
    }
}

/// It is no process, so no folder of the past stays pinned for it.
fn keeper() -> annal_fs::Caller {
    let user = this_user();
    annal_fs::Caller::new(user.uid, user.gid, Vec::new()).as_admin()
}

impl Entrance {
    fn new(volume: &str, user: String, is_read_only: bool, tree: Tree, ask: Ask) -> Self {
        Self {
            volume: volume.into(),
            user,
            place: Vec::new(),
            is_read_only,
            tree,
            ask,
            visitor: None,
            questions: 0.into(),
        }
    }

    /// To a volume that is mounted by this process.
    pub fn local(name: &str, volume: &Arc<Volume>, state_root: &Path, options: FilesOptions) -> Result<Self> {
        let is_read_only = options.read_only || options.at.is_some() || !volume.log().is_writable();
        let (files, caller, state_root) =
            (Arc::new(Files::new(volume.clone(), options)?), keeper(), state_root.to_owned());
        let tree = Tree { files: files.clone(), caller: caller.clone(), shortcuts: Arc::new(Beside(files.clone())) };
        let user = crate::output::user_name(caller.uid);
        let ask = Box::new(move |query, replies: Replies| {
            let (volume, mounts) = (files.volume(), vec![(Default::default(), files.clone())]);
            let asker = Asker {
                volume,
                caller: caller.clone(),
                mounts,
                state_root: state_root.clone(),
                served: None,
                visit: None,
            };
            let through = Viewpoint::Mount(MountPoint(Default::default()));
            volume.log().env().in_background(|| service::answer(&asker, &through, query, replies))
        });
        Ok(Self::new(name, user, is_read_only, tree, ask))
    }

    /// To a volume that is served by this process, on a branch if one is named.
    pub fn served(
        name: &str,
        served: &Arc<Served>,
        state_root: &Path,
        (claim, branch): (Claim, Option<String>),
    ) -> std::result::Result<Self, annal_wire::Refusal> {
        let view = resident::view(branch);
        let visitor = Arc::new(Visitor::admit(&served.volume, claim.clone(), &view)?);
        let (standing, tree, branch) =
            (visitor.standing()?, resident::enter(served, claim, view, MEMORY_BYTES)?, visitor.files.branch());
        let root = served
            .volume
            .team()
            .visible_path(&standing.caller, branch, annal_volume::Ino(visitor.root.0))
            .ok()
            .flatten()
            .unwrap_or_default();
        let is_read_only = visitor.read_only || !served.volume.log().is_writable();
        let (served, asking, state_root) = (served.clone(), visitor.clone(), state_root.to_owned());
        let ask = Box::new(move |query, replies: Replies| {
            service::visitors::ask(&state_root, (&served, &asking), None, query, replies)
        });
        let place = [format!("/{name}/{}", branch.0).as_bytes(), &root].concat();
        Ok(Self { place, visitor: Some(visitor), ..Self::new(name, standing.name.clone(), is_read_only, tree, ask) })
    }

    /// To a volume that is served elsewhere.
    pub fn remote(name: &str, mut address: annal_client::Address) -> Result<Self> {
        address.view = annal_wire::View {
            at: address.view.at,
            read_only: address.view.read_only,
            ..resident::view(address.view.branch)
        };
        let (tree, report) = resident::dial(address.clone(), 8 * MEMORY_BYTES)?;
        let ask = Box::new(move |query, replies: Replies| crate::remote::ask(&address, None, query, replies));
        Ok(Self::new(name, report.user, report.read_only, tree, ask))
    }
}

impl Door for Entrance {
    fn volume(&self) -> &str {
        &self.volume
    }

    fn user(&self) -> String {
        self.user.clone()
    }

    fn tree(&self) -> Tree {
        self.tree.clone()
    }

    fn place(&self) -> Vec<u8> {
        self.place.clone()
    }

    fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    fn answer(&self, question: &str, parameters: &Parameters, sink: Sink) -> std::result::Result<(), Problem> {
        let answered = match self.questions.fetch_add(1, Ordering::Relaxed) {
            MAX_QUESTIONS.. => {
                Err(Problem::new(429, format!("{MAX_QUESTIONS} requests with this token are running"), "wait for one"))
            }
            _ => questions::answer(self, question, parameters, sink),
        };
        self.questions.fetch_sub(1, Ordering::Relaxed);
        answered
    }
}
