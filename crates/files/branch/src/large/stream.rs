//! Content that is stored before any row refers to it.

use annal_content::{Effort, StreamId};
use annal_engine::Need;
use annal_rows::{Body, Database, Extent, INLINE_BYTES, Inode, Placed, Result};

use super::Data;

const APPENDED_BYTES: usize = 1 << 20;

/// No collection touches it until this is dropped, by when its rows must have been written.
pub struct NewStream<'a> {
    db: &'a Database,
    id: Option<StreamId>,
    /// All of a file that is small enough to be kept in its inode.
    inline: Option<Vec<u8>>,
    pub extents: Vec<Placed>,
    effort: Effort,
}

impl<'a> NewStream<'a> {
    /// For a file that will have this size.
    pub fn new(db: &'a Database, size: u64) -> Self {
        Self {
            db,
            id: None,
            inline: (size <= INLINE_BYTES).then(Vec::new),
            extents: Vec::new(),
            effort: Effort::Quick,
        }
    }

    /// For content that no program waits to write, and that is kept for long.
    pub fn compressed_harder(mut self) -> Self {
        self.effort = Effort::Thorough;
        self
    }

    /// Offsets must rise, and stay within the size.
    pub fn append(&mut self, mut start: u64, bytes: &[u8]) -> Result<()> {
        if let Some(inline) = &mut self.inline {
            inline.resize(start as usize, 0);
            inline.extend(bytes);
            return Ok(());
        }
        let engine = &self.db.engine;
        for part in bytes.chunks(APPENDED_BYTES) {
            engine.admit_step(Need::Content(part.len()))?;
            let stream = *self
                .id
                .get_or_insert_with(|| engine.content.begin_stream_with(self.effort));
            let extent = Extent {
                stream,
                offset: engine.content.append(stream, part),
                bytes: part.len() as u64,
            };
            match self.extents.last_mut().filter(|last| last.end() == start) {
                Some(last) => last.extent.bytes += extent.bytes,
                None => self.extents.push(Placed { start, extent }),
            }
            start += extent.bytes;
        }
        Ok(())
    }

    /// Makes it an inode's content, and returns the extents that need rows.
    pub fn fill(&mut self, inode: &mut Inode) -> Data {
        inode.allocated = self.inline.as_ref().map_or_else(
            || self.extents.iter().map(|placed| placed.extent.bytes).sum(),
            |held| held.len() as u64,
        );
        inode.body = match &self.extents[..] {
            [] => Body::Inline(self.inline.take().unwrap_or_default()),
            [Placed { start: 0, extent }] => Body::Single(*extent),
            _ => Body::Extents,
        };
        Data::New(std::mem::take(&mut self.extents))
    }
}

impl Drop for NewStream<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.db.engine.content.end_stream(id);
        }
    }
}
