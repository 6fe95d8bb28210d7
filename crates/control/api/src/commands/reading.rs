//! Commands that hand out names and content, with no mount.

use annal_archive::{Position, Sparse};
use annal_fs::{Member, Xattrs};
use annal_volume::Note;
use serde::{Deserialize, Serialize};

use crate::{Audit, Command, Concern, Needs, Permission, Reply, Viewer};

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

/// What is below a path, to be written to a folder. Each [`crate::Message::Output`] is some whole
/// [`Piece`]s.
#[derive(Serialize, Deserialize)]
pub struct Extract {
    pub path: Vec<u8>,
    /// The moment of an earlier attempt, and how far that got. No content before there is sent.
    pub resumed: Option<(String, Position)>,
}

#[derive(Serialize, Deserialize)]
pub enum Piece<'a> {
    /// It comes first.
    Moment(String),
    Member(Box<Member>, Xattrs),
    /// Of the last member, at this offset.
    Data(u64, #[serde(with = "serde_bytes")] &'a [u8]),
    /// Why the rest of the last member cannot be read.
    Damaged(String),
}

impl<'a> Piece<'a> {
    /// Takes the first from the front of an output.
    pub fn take(output: &mut &'a [u8]) -> std::io::Result<Self> {
        let (piece, rest) = postcard::take_from_bytes(output).map_err(std::io::Error::other)?;
        *output = rest;
        Ok(piece)
    }
}

impl Command for Extract {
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

/// A file's content. It comes as [`crate::Message::Output`].
#[derive(Serialize, Deserialize)]
pub struct Cat {
    pub path: Vec<u8>,
}

impl Command for Cat {
    type Reply = Note;

    fn name(&self) -> &'static str {
        "cat"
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

/// What is in a folder, or else the entry itself.
#[derive(Serialize, Deserialize)]
pub struct List {
    pub path: Vec<u8>,
}

impl Command for List {
    type Reply = Listed;

    fn name(&self) -> &'static str {
        "ls"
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

/// Its path is only its name.
#[derive(Serialize, Deserialize)]
pub struct Listed(pub Member);

impl Reply for Listed {
    fn shown_to(self, _: &Viewer) -> Option<Self> {
        Some(self)
    }

    fn user(&self) -> Option<u32> {
        Some(self.0.uid)
    }
}
