//! Finding what still holds forgotten content: files that went on under other names, and copies.

use std::collections::{BTreeSet, HashSet};

use annal_content::StreamId;
use annal_fs::{Errno, Kind};
use annal_rows::{Body, BranchId, Database, Ino, Result, Swept, unless};

use super::Remnant;
use super::scope::Erasure;
use crate::visited::Visited;

const REMNANTS_NAMED: usize = 1000;
/// About what a fingerprint costs.
const PRINT_BYTES: usize = 24;

/// Fingerprints of the content. If it is too large, they are of its first part.
#[derive(Default)]
pub(super) struct Prints {
    chunks: HashSet<u64>,
    inline: HashSet<u64>,
}

/// Calls `visit` with each fingerprint of a row's content, and whether that is a chunk's. It leaves
/// out the chunks that the same file has shown before, and all of them without `shown`.
fn visit_prints(
    db: &Database,
    row: &Swept,
    shown: Option<&mut Visited<(BranchId, Ino, StreamId)>>,
    visit: &mut dyn FnMut(u64, bool),
) -> Result<()> {
    if let Some(inode) = row.inode()?
        && let (Kind::File, Body::Inline(held)) = (inode.kind, &inode.body)
        && !held.is_empty()
    {
        visit(
            u64::from_le_bytes(
                *blake3::hash(held)
                    .as_bytes()
                    .first_chunk()
                    .expect("a hash is longer"),
            ),
            false,
        );
    }
    if let Some((extent, shown)) = row.extent()?.zip(shown) {
        // What is damaged can still be forgotten.
        let key = (row.key.branch(), row.key.owner(), extent.stream);
        let _ = shown.visit_rest(key, (extent.offset, extent.bytes), |range| {
            db.engine
                .content
                .visit_chunks(extent.stream, range, &mut |chunk| {
                    visit(chunk.fingerprint, true);
                    Ok(())
                })
        });
    }
    Ok(())
}

impl Prints {
    pub fn of(db: &Database, scope: &Erasure) -> Result<Self> {
        let mut prints = Self::default();
        let limit = db.memory_bytes / 16 / PRINT_BYTES;
        let mut shown = Visited::new();
        for row in db.tables.sweep(&[]) {
            let row = row?;
            if scope.inodes.contains(&row.key.owner()) {
                visit_prints(
                    db,
                    &row,
                    (prints.chunks.len() < limit).then_some(&mut shown),
                    &mut |print, is_chunk| {
                        let set = if is_chunk {
                            &mut prints.chunks
                        } else {
                            &mut prints.inline
                        };
                        if set.len() < limit {
                            set.insert(print);
                        }
                    },
                )?;
            }
        }
        Ok(prints)
    }

    pub fn remnants(&self, db: &Database, scope: &Erasure) -> Result<Vec<Remnant>> {
        let chunks = db.engine.content.still_stored(&self.chunks)?;
        let mut found = BTreeSet::<(BranchId, Ino)>::new();
        let mut shown = Visited::new();
        for row in db.tables.sweep(&[]) {
            let row = row?;
            let mut matches = false;
            let ino = row.key.owner();
            visit_prints(
                db,
                &row,
                (!chunks.is_empty()).then_some(&mut shown),
                &mut |print, is_chunk| {
                    matches |= if is_chunk { &chunks } else { &self.inline }.contains(&print)
                },
            )?;
            let is_spared = scope.spared.contains(&ino) && row.inode()?.is_some();
            if (is_spared || (matches && !scope.inodes.contains(&ino)))
                && found.len() < REMNANTS_NAMED
            {
                found.insert((row.key.branch(), ino));
            }
        }
        let mut remnants = BTreeSet::new();
        let live = db.live_views();
        for (branch, ino) in found {
            let own = db.present_of(branch);
            // A branch may still have what its parent has deleted.
            let others = if own.linked_inode(ino)?.is_some() {
                &[][..]
            } else {
                &live
            };
            for view in [&own].into_iter().chain(others) {
                let is_present = view.linked_inode(ino)?.is_some();
                let name = db.catalog().name_of(view.branch());
                let path = if is_present || view.branch() == branch {
                    unless(Errno::NOENT, view.path_of(ino))?
                } else {
                    None
                };
                // What has no name left cannot be opened.
                let path = path.filter(|path| !path.ends_with(b"/"));
                remnants.extend(path.map(|path| Remnant {
                    path,
                    is_present: is_present && name.is_some(),
                    branch: name,
                }));
            }
        }
        Ok(remnants.into_iter().collect())
    }
}
