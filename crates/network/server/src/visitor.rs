//! Who a client is, and what it sees.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::Duration;

use annal_env::sync::Mutex;
use annal_fs::{Caller, NodeId};
use annal_volume::{Error, Files, FilesOptions, Principal, Volume};
use annal_wire::{Attachment, Owner, PublicKey, Refusal};

use crate::leases::Space;

/// The key in the record of a session that is in the server's own process, and so cannot be resumed
/// after it.
pub(crate) const RESIDENT: [u8; 32] = [0; 32];

/// Who someone is. All but the first are for a client in the server's own process.
#[derive(Clone, PartialEq)]
pub enum Claim {
    /// A key that has been proved, and a token to come in by.
    Key(PublicKey, Option<String>),
    Token(String),
    /// A user by name, or else a stranger.
    User(Option<String>),
    /// The user and group of this machine that hold the volume's key, and that user's name.
    Keeper((u32, u32), String),
}

impl Claim {
    pub(crate) fn key(&self) -> [u8; 32] {
        if let Self::Key(key, _) = self {
            key.0
        } else {
            RESIDENT
        }
    }

    fn principal(&self, volume: &Volume) -> Result<Principal, Refusal> {
        match self {
            Self::Key(key, token) => volume.team().principal(&key.0, token.as_deref()),
            Self::Token(token) => volume.team().principal(&RESIDENT, Some(token)),
            Self::User(name) => volume.team().principal_of(name.as_deref()),
            Self::Keeper(owner, name) => Ok(volume.team().principal_of_keeper(*owner, name)),
        }
        .map_err(refusal)
    }

    fn unknown(&self) -> Refusal {
        match self {
            Self::Key(key, _) => Refusal::denial(
                "you are not a user of this volume",
                format!("ask an admin to run `annal user add TARGET NAME {key}`"),
            ),
            _ => Refusal::denial(
                "strangers have no rights on this volume",
                "name a user with --as, or set a rule for `anyone`",
            ),
        }
    }
}

/// No more of one client's refusals are audited than this, and then one in each such time.
const REFUSALS_AUDITED: (u32, Duration) = (100, Duration::from_secs(1));

/// Someone who has been let in, and what they see.
pub struct Visitor {
    pub files: Arc<Files>,
    /// What they take for the root.
    pub root: NodeId,
    pub(crate) claim: Claim,
    pub author: u32,
    pub read_only: bool,
    pub(crate) numeric_owners: bool,
    is_fixed: bool,
    principal: Mutex<Arc<Principal>>,
    audited_until: Mutex<Duration>,
}

/// Between the volume's numbers and those of a client that takes `root` for the root, either way.
pub(crate) fn translate(root: NodeId, node: NodeId) -> NodeId {
    match node {
        NodeId::ROOT => root,
        _ if node == root => NodeId::ROOT,
        _ => node,
    }
}

pub(crate) fn refusal(error: Error) -> Refusal {
    match error {
        Error::Declined { cause, hint } => Refusal::denial(cause, hint),
        error => Refusal::for_now(error, "see the server's log"),
    }
}

impl Visitor {
    pub fn admit(volume: &Arc<Volume>, claim: Claim, view: &Attachment) -> Result<Self, Refusal> {
        let principal = claim.principal(volume)?;
        let guest = principal.caller.guest.clone();
        if guest.as_ref().is_some_and(|guest| !guest.sees_past) && view.at.is_some() {
            return Err(Refusal::denial(
                "the token does not open the past",
                "mount it without --at",
            ));
        } else if view.numeric_owners && guest.is_some() {
            return Err(Refusal::denial(
                "only an admin may set owners",
                "mount without --numeric-owners",
            ));
        }
        let read_only = view.read_only
            || view.at.is_some()
            || guest
                .as_ref()
                .is_some_and(|guest| !guest.most.has(annal_fs::Rights::WRITE));
        let root = guest.as_ref().map_or(NodeId::ROOT, |guest| guest.root);
        let options = FilesOptions {
            marker: view
                .marker
                .as_deref()
                .filter(|marker| !marker.is_empty())
                .cloned(),
            read_only,
            branch: view
                .branch
                .clone()
                .or(principal.share.clone().map(|(_, branch)| branch)),
            at: view.at.clone(),
            mount_point: view
                .mount_point
                .as_ref()
                .map(|path| OsStr::from_bytes(path).into()),
            served_root: Some(root),
            past_starts: guest.as_ref().map_or(0, |guest| guest.past_starts),
        };
        // A stranger learns nothing of the branches before it is known that they may come in.
        if !principal.is_user && principal.share.is_none() {
            let main = Files::new(volume.clone(), FilesOptions::default()).map_err(refusal)?;
            if main
                .inspector(&principal.caller)
                .rights(NodeId::ROOT)
                .is_ok_and(|rights| rights == annal_fs::Rights::NONE)
            {
                return Err(claim.unknown());
            }
        }
        let visitor = Self {
            files: Arc::new(Files::new(volume.clone(), options).map_err(refusal)?),
            root,
            claim,
            author: principal.author,
            read_only,
            numeric_owners: view.numeric_owners,
            is_fixed: view.at.is_some(),

            principal: Mutex::new(Arc::new(principal)),
            audited_until: Mutex::default(),
        };
        let principal = visitor.principal()?;
        if guest.is_some_and(|guest| visitor.files.shows_moment_before(guest.past_starts)) {
            let cause = "the token opens the past only from when it was issued";
            return Err(Refusal::denial(
                cause,
                "name a later moment, or ask for a token from `annal share --history`",
            ));
        }
        if visitor
            .files
            .inspector(&principal.caller)
            .rights(visitor.root)
            .is_err()
        {
            let cause = "what the token shares is not there, or its issuer may no longer reach it";
            return Err(Refusal::denial(
                cause,
                "mount it without --branch and --at, or ask for a new token",
            ));
        }
        Ok(visitor)
    }

    /// Fails once they may no longer be here.
    pub fn principal(&self) -> Result<Arc<Principal>, Refusal> {
        let volume = self.files.volume();
        let mut principal = self.principal.lock();
        if !volume.team().is_current(&principal) {
            let now = self.claim.principal(volume)?;
            if now.author != self.author || (self.numeric_owners && !now.caller.is_root()) {
                return Err(Refusal::denial(
                    "your user has been removed or changed",
                    "ask an admin, and mount again",
                ));
            }
            *principal = Arc::new(now);
        }
        Ok(principal.clone())
    }

    pub(crate) fn is_guest(&self) -> bool {
        self.principal.lock().caller.guest.is_some()
    }

    pub(crate) fn caller(&self, principal: &Principal, owner: Option<&Owner>) -> Caller {
        let owner = owner.filter(|_| self.numeric_owners);
        owner.map_or_else(
            || principal.caller.clone(),
            |owner| Caller::new(owner.uid, owner.gid, owner.groups.clone()),
        )
    }

    pub(crate) fn space(&self) -> Space {
        (!self.is_fixed).then(|| self.files.branch())
    }

    pub(crate) fn translate(&self, node: NodeId) -> NodeId {
        translate(self.root, node)
    }

    pub fn note_refusal(&self, act: &str, node: Option<NodeId>) {
        if let Some(node) = &node {
            self.files.trace_refusal(act, *node);
        }
        let volume = self.files.volume();
        let mut until = self.audited_until.lock();
        let now = volume.log().env().steady();
        let (burst, each) = REFUSALS_AUDITED;
        if *until < now + each * burst {
            *until = now.max(*until) + each;
            volume.team().note_refusal(
                self.author,
                act,
                node.map(|node| (self.files.branch(), node)),
            );
        }
    }
}
