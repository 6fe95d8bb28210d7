//! Reading the journal back: at the start, and for a reader, whenever a writer elsewhere has added
//! to it.

use annal_content::Content;
use annal_index::Index;
use annal_log::codec::for_each_section;
use annal_log::{Error, Recovered, Result};

use crate::flush::{INLINED, PACKED};
use crate::{Engine, Ledger, SUFFIXES};

impl<L: Ledger> Engine<L> {
    /// Returns whether anything had changed.
    pub fn follow(&self) -> Result<bool> {
        let _one_at_a_time = self.flusher.lock();
        let followed = match self.follow_once() {
            // The writer may have compacted away a run of the checkpoint that was read.
            Err(Error::Damaged(_)) => self.follow_once(),
            followed => followed,
        };
        *self.failure.lock() = followed.clone().err();
        followed
    }

    fn follow_once(&self) -> Result<bool> {
        let Some(recovered) = self.log.follow()? else {
            return Ok(false);
        };
        if let Err(error) = self.take_in(recovered) {
            self.log.forget_position();
            return Err(error);
        }
        self.count_stored_bytes();
        Ok(true)
    }

    fn take_in(&self, recovered: Recovered) -> Result<()> {
        if let Some(manifest) = &recovered.manifest {
            // The new state is built aside, so that readers go from one whole state to the next.
            let staged = self.index.beside(manifest)?;
            replay(&staged, &self.content, recovered)?;
            self.ledger.lock().ledger.follow(&mut || {
                self.index.take_from(&staged);
                Ok(())
            })?;
        } else {
            let mut recovered = Some(recovered);
            self.ledger.lock().ledger.follow(&mut || {
                let recovered = recovered.take().expect("a ledger replays once");
                replay(&self.index, &self.content, recovered).map(drop)
            })?;
        }
        self.renew_quota();
        self.content.end_replay()?;
        self.load_scrub()
    }
}

/// How much of the journal has been read.
#[derive(Default)]
pub(crate) struct Replayed {
    pub bytes: usize,
    pub records: usize,
}

pub(crate) fn replay(index: &Index, content: &Content, recovered: Recovered) -> Result<Replayed> {
    // Returns whether it knows the section.
    let replay_rows = |tree: u8, batch: &[u8]| {
        if usize::from(tree) >= SUFFIXES.len() {
            return Ok(false);
        }
        index.tree(tree.into()).replay(batch)?;
        Ok(true)
    };
    let mut replayed = Replayed::default();
    for body in recovered.into_changes() {
        let body = body?;
        replayed.bytes += body.len();
        replayed.records += 1;
        for_each_section(&body, |tag, bytes| match tag {
            INLINED => content.replay_inlined(bytes).map(|()| true),
            PACKED => for_each_section(&decompress(bytes)?, replay_rows).map(|()| true),
            _ => replay_rows(tag, bytes),
        })?;
    }
    Ok(replayed)
}

fn decompress(packed: &[u8]) -> Result<Vec<u8>> {
    let damaged = || Error::Damaged("a record does not decompress".into());
    match zstd::zstd_safe::get_frame_content_size(packed) {
        Ok(Some(size)) if size <= annal_store::MAX_OBJECT_BYTES => {
            zstd::bulk::decompress(packed, size as usize).map_err(|_| damaged())
        }
        _ => Err(damaged()),
    }
}
