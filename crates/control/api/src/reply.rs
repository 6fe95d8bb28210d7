//! What every reply must say of itself, and what the volume's own types say.

use annal_volume::{
    AuditEntry, BranchInfo, Collected, Explanation, Forgotten, GroupInfo, Note, Report, RuleInfo,
    ShareInfo, SnapshotInfo, Status, UserInfo,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::commands;

pub trait Reply: Serialize + DeserializeOwned {
    /// As much of it as a caller on another machine may see, if any.
    fn shown_to(self, viewer: &Viewer) -> Option<Self>;

    /// The user whose number it holds. Their name is sent before it.
    fn user(&self) -> Option<u32>;
}

/// A caller on another machine.
pub struct Viewer {
    /// What they take for the root. The holder of a token is told nothing of where that is.
    pub root: Vec<u8>,
    pub is_admin: bool,
    /// Neither a stranger nor the holder of a token.
    pub is_user: bool,
    /// Whether they have a token for the whole volume from an admin, as a monitor does.
    pub may_count_stores: bool,
}

impl Viewer {
    /// A path from the volume's root as they would write it, unless it is outside what they see.
    pub fn path(&self, path: &[u8]) -> Option<Vec<u8>> {
        let rest = path.strip_prefix(&self.root[..])?;
        matches!(rest, [] | [b'/', ..]).then(|| rest.to_vec())
    }

    /// For a reply whose paths cannot be translated.
    pub fn if_at_root<T>(&self, reply: T) -> Option<T> {
        self.root.is_empty().then_some(reply)
    }
}

/// For replies that name no user, and that only someone who sees the volume from its root may have.
macro_rules! replies_for_the_root {
    ($($reply:ty),*) => {$(
        impl Reply for $reply {
            fn shown_to(self, viewer: &Viewer) -> Option<Self> {
                viewer.if_at_root(self)
            }

            fn user(&self) -> Option<u32> {
                None
            }
        }
    )*};
}

replies_for_the_root!(
    (),
    commands::Invited,
    BranchInfo,
    Collected,
    Explanation,
    Forgotten,
    GroupInfo,
    Report,
    RuleInfo,
    ShareInfo,
    SnapshotInfo,
    UserInfo,
    annal_volume::Finding,
    annal_volume::Forecast,
    annal_volume::JobStart,
    annal_volume::TrashInfo,
    commands::Freeable,
    commands::Measured,
    commands::TrashEntry,
    commands::KeysReply,
    commands::Limits,
    commands::Switched,
    commands::UserQuota
);

/// Its paths start at the tree that a command is about.
impl Reply for Note {
    fn shown_to(self, _: &Viewer) -> Option<Self> {
        Some(self)
    }

    fn user(&self) -> Option<u32> {
        None
    }
}

impl Reply for AuditEntry {
    fn shown_to(self, viewer: &Viewer) -> Option<Self> {
        viewer.if_at_root(self)
    }

    fn user(&self) -> Option<u32> {
        Some(self.user)
    }
}

impl Reply for Status {
    fn shown_to(mut self, viewer: &Viewer) -> Option<Self> {
        if viewer.is_admin {
            return Some(self);
        }
        if !viewer.may_count_stores {
            self.stores.clear();
        }
        // A location may be secret, and an error may name one.
        self.problem = None;
        for (number, store) in (1..).zip(&mut self.stores) {
            store.location = format!("store {number}");
            store.last_error = None;
            store.renewal_error = None;
        }
        Some(self)
    }

    fn user(&self) -> Option<u32> {
        None
    }
}
