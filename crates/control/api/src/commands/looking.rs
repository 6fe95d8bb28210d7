//! Commands that look at what is at a path, or was.

use annal_volume::{
    ActionId, ActionInfo, BlamedLine, Difference, FolderChange, Note, Patch, VersionInfo,
};
use serde::{Deserialize, Serialize};

use crate::{Audit, Command, Concern, Needs, Permission, Reply, Spot, Viewer};

/// What has happened to a path, newest first.
#[derive(Default, Serialize, Deserialize)]
pub struct Log {
    pub path: Vec<u8>,
    pub form: LogForm,
    pub limit: Option<u64>,
    pub filter: LogFilter,
    pub with_patches: bool,
    /// For actions, the entries that each has changed.
    pub with_entries: bool,
    /// For versions, how many lines each has added and removed.
    pub with_lines: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum LogForm {
    /// A file's versions, or each change below a folder.
    #[default]
    Changes,
    /// A file's versions, or the actions below a folder.
    Summary,
    Actions,
    /// What is gone from a folder.
    Deleted,
}

#[derive(Default, Serialize, Deserialize)]
pub struct LogFilter {
    /// Moments.
    pub since: Option<String>,
    pub until: Option<String>,
    pub exclude: Vec<String>,
    /// With or without its subcommand.
    pub program: Option<String>,
    pub action: Option<ActionId>,
    /// Only what the caller has done.
    pub is_own: bool,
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
    Action(ActionInfo),
    /// These two follow what they belong to. Their paths start at the one that was asked about.
    Entry(Difference),
    Patch(Patch),
    /// The lines that the next version has added and removed.
    Lines(u64, u64),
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
            Self::Action(_) | Self::Entry(_) | Self::Patch(_) | Self::Lines(..) => self,
        })
    }

    fn user(&self) -> Option<u32> {
        match self {
            Self::Version(version) | Self::Deleted(_, version) => Some(version.user),
            Self::Change(change) => Some(change.user),
            Self::Action(action) => Some(action.user),
            Self::Entry(_) | Self::Patch(_) | Self::Lines(..) => None,
        }
    }
}

/// For each line of a file, the version that wrote it.
#[derive(Serialize, Deserialize)]
pub struct Blame {
    pub path: Vec<u8>,
}

impl Command for Blame {
    type Reply = BlamedLine;

    fn name(&self) -> &'static str {
        "blame"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AnyoneWithPast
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

impl Reply for BlamedLine {
    fn shown_to(mut self, viewer: &Viewer) -> Option<Self> {
        self.version.path = self.version.path.and_then(|path| viewer.path(&path));
        Some(self)
    }

    fn user(&self) -> Option<u32> {
        Some(self.version.user)
    }
}

/// How two files or trees differ.
#[derive(Serialize, Deserialize)]
pub struct Diff {
    pub old: Vec<u8>,
    /// Without it, the old one as it is now. A file that names no moment is compared with its
    /// previous version.
    pub new: Option<Spot>,
    pub exclude: Vec<String>,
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
