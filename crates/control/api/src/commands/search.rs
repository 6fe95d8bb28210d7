//! Commands that search names and content.

use annal_volume::{Span, TextInfo};
use serde::{Deserialize, Serialize};

use crate::{Audit, Command, Concern, Needs, Permission, Reply, Viewer};

/// The lines that match a pattern.
#[derive(Serialize, Deserialize)]
pub struct Grep {
    pub path: Vec<u8>,
    pub order: GrepOrder,
}

impl Command for Grep {
    type Reply = GrepReply;

    fn name(&self) -> &'static str {
        "grep"
    }

    fn permission(&self) -> Permission<'_> {
        if self.order.history.is_some() {
            Permission::AnyoneWithPast
        } else {
            Permission::Anyone
        }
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

#[derive(Clone, Serialize, Deserialize)]
pub struct GrepOrder {
    pub pattern: annal_matcher::Query,
    /// Without it, the present is searched.
    pub history: Option<Span>,
    /// Globs for the names of files. With none to include, all are.
    pub include: Vec<Vec<u8>>,
    pub exclude: Vec<Vec<u8>>,
    pub inverts: bool,
    pub before: usize,
    pub after: usize,
    pub is_text: bool,
    /// Whether a document stands for its text.
    pub reads_documents: bool,
    /// How many records to select in one file.
    pub most: u64,
}

/// A record that was found, or is beside one.
#[derive(Clone, Serialize, Deserialize)]
pub struct Line {
    pub bytes: Vec<u8>,
    pub number: u64,
    pub is_selected: bool,
    pub is_adjacent: bool,
    pub is_binary: bool,
}

#[derive(Serialize, Deserialize)]
pub enum GrepReply {
    /// Some of a file's lines. The last, which may be none, say so.
    Lines {
        of: TextInfo,
        lines: Vec<Line>,
        is_last: bool,
    },
    Unreadable {
        path: Vec<u8>,
        reason: String,
    },
    /// All that there is for now has been told.
    Pause,
}

impl Reply for GrepReply {
    fn shown_to(self, viewer: &Viewer) -> Option<Self> {
        Some(match self {
            Self::Lines { of, lines, is_last } => Self::Lines {
                of: TextInfo {
                    path: viewer.path(&of.path)?,
                    ..of
                },
                lines,
                is_last,
            },
            Self::Unreadable { path, reason } => Self::Unreadable {
                path: viewer.path(&path)?,
                reason,
            },
            Self::Pause => Self::Pause,
        })
    }

    fn user(&self) -> Option<u32> {
        None
    }
}

/// The names that match a pattern.
#[derive(Serialize, Deserialize)]
pub struct Find {
    pub path: Vec<u8>,
    pub pattern: annal_matcher::Query,
    /// Also those that are gone.
    pub history: bool,
}

impl Command for Find {
    type Reply = Found;

    fn name(&self) -> &'static str {
        "find"
    }

    fn permission(&self) -> Permission<'_> {
        if self.history {
            Permission::AnyoneWithPast
        } else {
            Permission::Anyone
        }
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

/// The shallowest folders whose paths have all the words.
#[derive(Serialize, Deserialize)]
pub struct Where {
    pub path: Vec<u8>,
    pub words: Vec<Vec<u8>>,
}

impl Command for Where {
    type Reply = Found;

    fn name(&self) -> &'static str {
        "find"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::Anyone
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

/// Paths, each with whether its name is gone.
#[derive(Serialize, Deserialize)]
pub struct Found(pub Vec<(Vec<u8>, bool)>);

impl Reply for Found {
    fn shown_to(self, viewer: &Viewer) -> Option<Self> {
        let shown = self
            .0
            .into_iter()
            .filter_map(|(path, is_gone)| Some((viewer.path(&path)?, is_gone)));
        Some(Self(shown.collect()))
    }

    fn user(&self) -> Option<u32> {
        None
    }
}
