//! Reading the journal back: at the start, and for a reader, whenever a writer elsewhere has added to it.

use std::sync::atomic::Ordering;

use annal_index::Index;
use annal_log::codec::for_each_section;
use annal_log::{Error, Recovered, Result};

use super::flush::{PACKED, RIDE};
use super::{Engine, SUFFIXES, Source};

impl Engine {
    /// Returns whether anything had changed.
    pub fn follow(&self, source: &dyn Source) -> Result<bool> {
        let _one_at_a_time = self.flusher.lock();
        let attempt = || {
            self.log.follow().and_then(|recovered| {
                let Some(recovered) = recovered else { return Ok(false) };
                let applied = match &recovered.manifest {
                    // The new state is built aside, so that readers go from one whole state to the next.
                    Some(manifest) => self.index.beside(manifest).and_then(|staged| {
                        self.replay(&staged, recovered)?;
                        source.replace_rows(&mut || {
                            self.index.take_from(&staged);
                            Ok(())
                        })
                    }),
                    None => {
                        let mut recovered = Some(recovered);
                        source.replace_rows(&mut || {
                            recovered.take().map_or(Ok(()), |recovered| self.replay(&self.index, recovered))
                        })
                    }
                };
                applied
                    .and_then(|()| self.content.end_replay())
                    .and_then(|()| self.load_scrub())
                    .inspect_err(|_| self.log.forget_position())?;
                self.count_stored_bytes();
                Ok(true)
            })
        };
        // The writer may have merged away a run of the checkpoint that was read.
        let followed =
            attempt().or_else(|error| if matches!(error, Error::Damaged(_)) { attempt() } else { Err(error) });
        *self.failure.lock() = followed.clone().err();
        followed
    }

    pub(super) fn replay(&self, index: &Index, recovered: Recovered) -> Result<()> {
        let rows = |tree: u8, batch: &[u8]| {
            if usize::from(tree) < SUFFIXES.len() {
                index.tree(tree.into()).replay(batch).map(|()| true)
            } else {
                Ok(false)
            }
        };
        for body in recovered.into_changes() {
            let body = body?;
            self.journal_bytes.fetch_add(body.len(), Ordering::Relaxed);
            self.journal_records.fetch_add(1, Ordering::Relaxed);
            for_each_section(&body, |tag, bytes| match tag {
                RIDE => self.content.replay_ride(bytes).map(|()| true),
                PACKED => {
                    let size = zstd::zstd_safe::get_frame_content_size(bytes).ok().flatten();
                    let size = size.filter(|size| *size <= annal_store::MAX_OBJECT_BYTES);
                    let sections = size.and_then(|size| zstd::bulk::decompress(bytes, size as usize).ok());
                    let sections = sections.ok_or_else(|| Error::Damaged("a record does not decompress".into()))?;
                    for_each_section(&sections, rows).map(|()| true)
                }
                _ => rows(tag, bytes),
            })?;
        }
        Ok(())
    }
}
