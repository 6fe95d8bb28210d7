//! A file's content as pieces that are known by what they hold, so that a reader need not read the
//! same twice.

use std::sync::Arc;

use annal_env::WallNanos;
use annal_fs::{Caller, Errno, Kind};
use annal_log::codec::encode;
use annal_rows::{
    Body, Database, Error, Extent, Hold, Ino, Inode, Result, View, path, unless, unless_stopped,
};
use serde::{Deserialize, Serialize};

use crate::{Delta, Namespace, Note, Notes, tell, walk_tree};

const PAGE_BYTES: u64 = 64 << 20;
/// Of what has not been cut into chunks yet.
const PIECE_BYTES: u64 = 1 << 20;
/// A longer hole is taken to be this long, since zeros hold no text.
const HOLE_BYTES: u64 = 4096;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TextInfo {
    /// From the root. It opens this content, unless moments are switched off.
    pub path: Vec<u8>,
    /// Its number, and when it was saved. The present, where that is searched by itself, has
    /// neither.
    pub version: Option<(u64, WallNanos)>,
}

pub struct Text {
    pub info: TextInfo,
    /// Without a moment.
    pub name: Vec<u8>,
    /// Whether it is known to start with all of the text that was offered before it.
    pub continues: bool,
    db: Arc<Database>,
    pub(super) view: View,
    pub(super) ino: Ino,
    pub(super) inode: Inode,
    _held: Hold,
}

#[derive(Clone, Copy)]
pub struct Piece {
    /// Pieces with the same have the same bytes.
    pub identity: u128,
    pub offset: u64,
    pub bytes: usize,
}

impl Text {
    pub(super) fn new(
        db: &Arc<Database>,
        view: &View,
        ino: Ino,
        path: &[u8],
        info: TextInfo,
    ) -> Result<Self> {
        let _held = db.hold(view)?;
        let name = path::names(path).next_back().unwrap_or_default().to_vec();
        Ok(Self {
            info,
            name,
            continues: false,
            db: db.clone(),
            view: view.clone(),
            ino,
            inode: view.named_inode(ino)?,
            _held,
        })
    }

    pub fn size(&self) -> u64 {
        self.inode.size
    }

    /// `out` is as long as the piece.
    pub fn read(&self, piece: Piece, out: &mut [u8]) -> Result<()> {
        self.db.env().rest();
        self.db
            .read_at(&self.view, self.ino, piece.offset, out)
            .map(drop)
    }

    /// All of it, in order.
    pub fn pieces(self: &Arc<Self>) -> impl Iterator<Item = Result<Piece>> + Send + use<> {
        self.pieces_from(0)
    }

    /// The rest of it, after the text that it [continues](Self::continues), whose size is `offset`.
    pub fn pieces_from(
        self: &Arc<Self>,
        mut offset: u64,
    ) -> impl Iterator<Item = Result<Piece>> + Send + use<> {
        let text = self.clone();
        let page = move || {
            let mut pieces = Vec::new();
            let reached = (offset < text.size()).then(|| text.page(offset, &mut pieces))?;
            offset = reached.clone().unwrap_or(u64::MAX);
            Some(pieces.into_iter().map(Ok).chain(reached.err().map(Err)))
        };
        std::iter::from_fn(page).flatten()
    }

    /// Adds some pieces from `offset` on, and returns where they end.
    fn page(&self, mut offset: u64, pieces: &mut Vec<Piece>) -> Result<u64> {
        let tagged = |what: &[u8]| u128::from_le_bytes(self.view.tables.tag(what));
        let hole = |offset: u64, end: u64| {
            let bytes = (end - offset).min(HOLE_BYTES);
            (bytes > 0).then_some(Piece {
                identity: bytes.into(),
                offset,
                bytes: bytes as usize,
            })
        };
        if let (Body::Inline(start), 0) = (&self.inode.body, offset) {
            if !start.is_empty() {
                pieces.push(Piece {
                    identity: tagged(&encode(&(0, start))),
                    offset,
                    bytes: start.len(),
                });
            }
            offset = start.len() as u64;
        }
        let extents = self
            .db
            .extents_after(&self.view, self.ino, &self.inode, offset)?;
        let Some(start) = extents
            .first()
            .map(|first| first.start.max(offset))
            .filter(|start| *start < self.size())
        else {
            pieces.extend(hole(offset.min(self.size()), self.size()));
            return Ok(self.size());
        };
        for placed in extents
            .iter()
            .filter_map(|placed| placed.clip(start, self.size().min(start + PAGE_BYTES)))
        {
            let Extent {
                stream,
                offset: first,
                bytes,
            } = placed.extent;
            pieces.extend(hole(offset, placed.start));
            offset = placed.start;
            self.db
                .engine
                .content
                .visit_chunks(stream, first..first + bytes, &mut |chunk| {
                    pieces.push(Piece {
                        identity: chunk.identity(),
                        offset,
                        bytes: chunk.part.len(),
                    });
                    offset += chunk.part.len() as u64;
                    Ok(())
                })?;
            while let Some(rest) = placed.clip(offset, offset + PIECE_BYTES) {
                pieces.push(Piece {
                    identity: tagged(&encode(&(1, rest.extent))),
                    offset,
                    bytes: rest.extent.bytes as usize,
                });
                offset = rest.end();
            }
        }
        Ok(offset)
    }
}

impl Namespace {
    /// Offers a file, or the files below a folder, as they are at one moment.
    pub fn texts(
        &self,
        caller: &Caller,
        path: &[u8],
        accept: &mut dyn FnMut(Text) -> bool,
        notes: Notes,
    ) -> Result<()> {
        let db = &self.db;
        let subject = self.subject(caller, path)?;
        subject.require_readable(caller, subject.root.ino, &subject.root.inode)?;
        let walked = walk_tree(
            db,
            &subject.view,
            subject.root.clone(),
            &mut |delta: &Delta| {
                let side = delta.new.as_ref().expect("it is one tree");
                let path = [path, &delta.path].concat();
                if unless(
                    Errno::ACCESS,
                    subject.require_readable(caller, side.ino, &side.inode),
                )?
                .is_none()
                {
                    return tell(
                        notes,
                        Note::Unreadable {
                            path,
                            reason: "permission denied".into(),
                        },
                    )
                    .map(|()| false);
                }
                let text = || {
                    Text::new(
                        db,
                        &subject.view,
                        side.ino,
                        &side.name.name,
                        TextInfo {
                            path,
                            version: None,
                        },
                    )
                };
                if side.inode.kind != Kind::File || accept(text()?) {
                    Ok(!subject.lacks(side))
                } else {
                    Err(Error::Stopped)
                }
            },
        );
        unless_stopped(walked).map(drop)
    }

    /// While it lasts nothing is forgotten, so texts stay as they are.
    pub fn keep_texts(&self) -> impl Drop {
        self.db.erasing.read()
    }
}
