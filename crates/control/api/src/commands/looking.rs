//! Commands that look at what is at a path, or was.

use annal_archive::Sparse;
use annal_volume::{FolderChange, Note, Patch, VersionInfo};
use serde::{Deserialize, Serialize};

use crate::{Audit, Command, Concern, Needs, Permission, Reply, Spot, Viewer};

/// A file's versions, or the changes below a folder, newest first.
#[derive(Serialize, Deserialize)]
pub struct Log {
    pub path: Vec<u8>,
    /// Lists what is gone from a folder instead.
    pub deleted: bool,
    pub limit: Option<u64>,
}

impl Command for Log {
    type Reply = LogReply;

    fn name(&self) -> &'static str {
        "log"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AnyoneWithPast
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        vec![&mut self.path]
    }

    fn needs(&self) -> Needs {
        Needs::to_read(Concern::Names)
    }

    fn audit(&self) -> Audit {
        Audit::Never
    }
}

#[derive(Serialize, Deserialize)]
pub enum LogReply {
    Version(VersionInfo),
    /// A name that is gone, and its last version.
    Deleted(Vec<u8>, VersionInfo),
    Change(FolderChange),
}

impl Reply for LogReply {
    fn shown_to(self, viewer: &Viewer) -> Option<Self> {
        let shown = |version: VersionInfo| VersionInfo {
            path: version.path.as_deref().and_then(|path| viewer.path(path)),
            ..version
        };
        Some(match self {
            Self::Version(version) => Self::Version(shown(version)),
            Self::Deleted(path, version) => Self::Deleted(viewer.path(&path)?, shown(version)),
            Self::Change(mut change) => {
                change.path = viewer.path(&change.path)?;
                change.from = change.from.and_then(|from| viewer.path(&from));
                Self::Change(change)
            }
        })
    }

    fn user(&self) -> Option<u32> {
        match self {
            Self::Version(version) | Self::Deleted(_, version) => Some(version.user),
            Self::Change(change) => Some(change.user),
        }
    }
}

/// How two files or trees differ.
#[derive(Serialize, Deserialize)]
pub struct Diff {
    pub old: Vec<u8>,
    /// Without it, the old one as it is now.
    pub new: Option<Spot>,
    pub with_patches: bool,
}

impl Command for Diff {
    type Reply = DiffReply;

    fn name(&self) -> &'static str {
        "diff"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::Anyone
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        let mut paths = vec![&mut self.old];
        paths.extend(self.new.as_mut().map(|new| &mut new.path));
        paths
    }

    fn needs(&self) -> Needs {
        Needs::to_read(Concern::Content)
    }

    fn audit(&self) -> Audit {
        Audit::Never
    }
}

/// Its paths start at the trees that are compared.
#[derive(Serialize, Deserialize)]
pub enum DiffReply {
    /// What parts a name from a moment where the volume is seen from. It comes first.
    Marker(Option<Vec<u8>>),
    Note(Note),
    Patch(Patch),
}

impl Reply for DiffReply {
    fn shown_to(self, _: &Viewer) -> Option<Self> {
        Some(self)
    }

    fn user(&self) -> Option<u32> {
        None
    }
}

/// A tar of what is below a path. It comes as [`crate::Message::Output`].
#[derive(Serialize, Deserialize)]
pub struct Export {
    pub path: Vec<u8>,
    pub sparse: Sparse,
}

impl Command for Export {
    type Reply = Note;

    fn name(&self) -> &'static str {
        "export"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::Anyone
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        vec![&mut self.path]
    }

    fn needs(&self) -> Needs {
        Needs::to_read(Concern::Content)
    }

    fn audit(&self) -> Audit {
        Audit::Never
    }
}
