//! One user's way into one volume, for the web: a tree for the files, and commands for the rest.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use annal_api::{MountPoint, Result, Viewpoint, remote, this_user};
use annal_fs::Stale;
use annal_gate::{Shortcuts, Tree};
use annal_server::{Claim, Served, Visitor};
use annal_volume::{Files, FilesOptions, Volume};
use annal_web::{Door, Parameters, Problem, Reach, Sink};

use super::{questions, resident};
use crate::context::user_name;
use crate::{Context, Handle, answer, visitors};

/// For each entrance's caches.
pub const MEMORY_BYTES: usize = 32 << 20;
const MAX_QUESTIONS: usize = 16;

/// Where its commands go.
enum Route {
    Local {
        files: Arc<Files>,
        state_root: PathBuf,
    },
    Served {
        served: Arc<Served>,
        visitor: Arc<Visitor>,
        state_root: PathBuf,
    },
    Remote(Box<annal_client::Address>),
}

pub struct Entrance {
    volume: String,
    user: String,
    place: Vec<u8>,
    is_read_only: bool,
    pub(super) tree: Tree,
    route: Route,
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
    fn new(volume: &str, user: String, is_read_only: bool, tree: Tree, route: Route) -> Self {
        Self {
            volume: volume.into(),
            user,
            place: Vec::new(),
            is_read_only,
            tree,
            route,
            questions: 0.into(),
        }
    }

    /// If it is to a volume that is served here.
    pub(super) fn visitor(&self) -> Option<&Visitor> {
        match &self.route {
            Route::Served { visitor, .. } => Some(visitor),
            Route::Local { .. } | Route::Remote(_) => None,
        }
    }

    pub(super) fn send<C: Handle>(
        &self,
        command: C,
        sink: annal_api::Sink<C::Reply>,
    ) -> Result<()> {
        match &self.route {
            Route::Local { files, state_root } => {
                let through = Viewpoint::Mount(MountPoint(PathBuf::new()));
                let mounts = vec![(PathBuf::new(), files.clone())];
                let context = Context {
                    mounts,
                    ..Context::new(files.volume(), keeper(), through, state_root)
                };
                answer(&context, command, sink)
            }
            Route::Served {
                served,
                visitor,
                state_root,
            } => answer(
                &visitors::context_of(state_root, served, visitor, None)?,
                command,
                sink,
            ),
            Route::Remote(address) => remote::ask(address, command, sink),
        }
    }

    /// To a volume that is mounted by this process.
    pub fn local(
        name: &str,
        volume: &Arc<Volume>,
        state_root: &Path,
        options: FilesOptions,
    ) -> Result<Self> {
        let is_read_only = options.read_only || options.at.is_some() || !volume.log().is_writable();
        let files = Arc::new(Files::new(volume.clone(), options)?);
        let caller = keeper();
        let state_root = state_root.to_owned();
        let tree = Tree {
            files: files.clone(),
            caller: caller.clone(),
            shortcuts: Arc::new(Beside(files.clone())),
        };
        let user = user_name(caller.uid);
        Ok(Self::new(
            name,
            user,
            is_read_only,
            tree,
            Route::Local { files, state_root },
        ))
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
        let principal = visitor.principal()?;
        let tree = resident::enter(served, claim, view, MEMORY_BYTES)?;
        let branch = visitor.files.branch();
        let root = served
            .volume
            .team()
            .visible_path(&principal.caller, branch, annal_volume::Ino(visitor.root.0))
            .ok()
            .flatten()
            .unwrap_or_default();
        let is_read_only = visitor.read_only || !served.volume.log().is_writable();
        let route = Route::Served {
            served: served.clone(),
            visitor,
            state_root: state_root.to_owned(),
        };
        let place = [format!("/{name}/{}", branch.0).as_bytes(), &root].concat();
        Ok(Self {
            place,
            ..Self::new(name, principal.name.clone(), is_read_only, tree, route)
        })
    }

    /// To a volume that is served elsewhere.
    pub fn remote(name: &str, mut address: annal_client::Address) -> Result<Self> {
        address.view = annal_wire::Attachment {
            at: address.view.at,
            read_only: address.view.read_only,
            ..resident::view(address.view.branch)
        };
        let (tree, report) = resident::dial(address.clone(), 8 * MEMORY_BYTES)?;
        Ok(Self::new(
            name,
            report.user,
            report.read_only,
            tree,
            Route::Remote(Box::new(address)),
        ))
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

    fn may_share(&self) -> bool {
        match &self.route {
            Route::Local { .. } => false,
            Route::Remote(_) => true,
            Route::Served {
                served, visitor, ..
            } => {
                let share = visitor
                    .principal()
                    .ok()
                    .and_then(|own| own.caller.guest.as_ref()?.share);
                !share.is_some_and(|share| served.volume.team().is_link(share))
            }
        }
    }

    fn reach(&self) -> Reach {
        let Some(visitor) = self.visitor() else {
            return Reach::User;
        };
        let principal = visitor.principal().ok();
        match principal
            .as_ref()
            .and_then(|principal| principal.caller.guest.as_ref())
        {
            Some(guest) if crate::permission::opens_all(guest) => Reach::Volume,
            _ => Reach::Folder,
        }
    }

    fn answer(
        &self,
        question: &str,
        parameters: &Parameters,
        sink: Sink,
    ) -> std::result::Result<(), Problem> {
        let answered = match self.questions.fetch_add(1, Ordering::Relaxed) {
            MAX_QUESTIONS.. => Err(Problem::new(
                429,
                format!("{MAX_QUESTIONS} requests with this token are running"),
                "wait for one",
            )),
            _ => questions::answer(self, question, parameters, sink),
        };
        self.questions.fetch_sub(1, Ordering::Relaxed);
        answered
    }
}
