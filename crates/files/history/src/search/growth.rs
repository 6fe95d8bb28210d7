//! Telling that a version of a file is the one before with more at its end, without going through
//! either.
//!
//! A log gains an extent with each version, so comparing the extents of each pair would take the
//! square of its length. Its rows are gone through once instead, to learn how far down each
//! version's changes reach.

use annal_log::codec::decode;
use annal_rows::{
    Body, Database, Extent, Hold, Ino, Inode, Placed, Result, RowKey, Seq, View, split_born,
};

use super::Text;
use crate::lineage::Version;

const EXTENTS_COMPARED: usize = 4;
const ROWS_PER_LOCK: usize = 1024;

/// For the versions of one name.
pub(super) struct Growth<'a> {
    db: &'a Database,
    /// It has all the versions in its past.
    view: &'a View,
    versions: &'a [Version],
    previous: Option<Content>,
    changes: Option<Changes>,
}

struct Content {
    view: View,
    ino: Ino,
    inode: Inode,
    _held: Hold,
}

/// For one layout of one file.
struct Changes {
    layout: (Ino, u64),
    /// The moments of the versions, in order. They cut time into periods, each of which ends with
    /// one.
    moments: Vec<Seq>,
    /// For each period, the lowest offset whose extent changed in it.
    lowest: Vec<u64>,
}

impl Changes {
    fn period(&self, seq: Seq) -> usize {
        self.moments.partition_point(|moment| *moment < seq)
    }

    /// Nothing below this offset changed between two moments.
    fn lowest_between(&self, one: Seq, other: Seq) -> u64 {
        let periods = self.period(one.min(other) + 1)..self.period(one.max(other)) + 1;
        self.lowest[periods]
            .iter()
            .copied()
            .min()
            .unwrap_or(u64::MAX)
    }
}

impl<'a> Growth<'a> {
    pub fn new(db: &'a Database, view: &'a View, versions: &'a [Version]) -> Self {
        Self {
            db,
            view,
            versions,
            previous: None,
            changes: None,
        }
    }

    /// Whether a text is known to start with all of the one that was given before.
    pub fn continues(&mut self, text: &Text) -> Result<bool> {
        let held = self.db.hold(&text.view)?;
        let new = Content {
            view: text.view.clone(),
            ino: text.ino,
            inode: text.inode.clone(),
            _held: held,
        };
        let continues = self
            .previous
            .take()
            .map_or(Ok(false), |old| self.starts_with(&new, &old));
        self.previous = Some(new);
        continues
    }

    fn starts_with(&mut self, new: &Content, old: &Content) -> Result<bool> {
        let size = old.inode.size;
        if new.inode.size < size
            || [old, new]
                .iter()
                .any(|side| matches!(side.inode.body, Body::Inline(_)))
        {
            return Ok(false);
        }
        let layout = |side: &Content| {
            (side.inode.body == Body::Extents).then_some((side.ino, side.inode.layouts))
        };
        let mut offset = 0;
        while offset < size {
            let pages = [self.extents(old, offset)?, self.extents(new, offset)?];
            let full_ends = pages
                .iter()
                .filter_map(|page| page.get(EXTENTS_COMPARED - 1))
                .map(Placed::end);
            let end = full_ends.fold(size, u64::min);
            let [ours, theirs] = pages
                .each_ref()
                .map(|page| page.iter().filter_map(|placed| placed.clip(offset, end)));
            if !ours.eq(theirs) {
                return Ok(false);
            }
            offset = end;
            // Only now, since a database has many rows to go through, and differs in its first
            // extent.
            if let Some(shared) =
                layout(old).filter(|own| offset < size && Some(*own) == layout(new))
            {
                offset = offset.max(
                    self.changes(shared)?
                        .lowest_between(old.view.until(), new.view.until()),
                );
            }
        }
        Ok(true)
    }

    fn extents(&self, of: &Content, offset: u64) -> Result<Vec<Placed>> {
        let _unchanging = self.db.lock_to_read(&of.view)?;
        of.view
            .extents(of.ino, &of.inode, offset)
            .take(EXTENTS_COMPARED)
            .collect()
    }

    fn changes(&mut self, layout: (Ino, u64)) -> Result<&Changes> {
        let changes = match self.changes.take() {
            Some(known) if known.layout == layout => known,
            _ => self.find_changes(layout)?,
        };
        Ok(self.changes.insert(changes))
    }

    fn find_changes(&self, (ino, number): (Ino, u64)) -> Result<Changes> {
        let own = self
            .versions
            .iter()
            .filter(|version| version.save.ino == ino);
        let mut moments: Vec<Seq> = own.map(|version| version.save.at).collect();
        moments.sort_unstable();
        let mut changes = Changes {
            layout: (ino, number),
            lowest: vec![u64::MAX; moments.len() + 1],
            moments,
        };
        let tables = &self.view.tables;
        for layer in self.view.layers.iter() {
            let first = RowKey::extent(ino, number, 0).on(layer.branch);
            let end = annal_index::after_prefix(&first[..RowKey::prefix_bytes(2)]);
            // The present comes first, so that a row which is replaced meanwhile is met in one or
            // the other.
            for (tree, is_history) in [(&tables.present, false), (&tables.history, true)] {
                let mut from = Some(first.clone());
                while let Some(start) = from.take() {
                    let unchanging = self.db.lock_to_read(self.view)?;
                    let rows: Vec<_> = tree.scan(&start, &end).take(ROWS_PER_LOCK).collect();
                    drop(unchanging);
                    let is_full = rows.len() == ROWS_PER_LOCK;
                    for row in rows {
                        let row = row?;
                        let mut key = RowKey(row.key);
                        from = is_full.then(|| key.clone().number(0u64));
                        let died = is_history.then(|| key.pop_seq());
                        let (born, payload) = split_born(&row.value)?;
                        // A row without a payload hides one of another branch, which may start
                        // anywhere.
                        let bytes = if payload.is_empty() {
                            u64::MAX
                        } else {
                            decode::<Extent>(&payload)?.bytes
                        };
                        let start = key.number_at(2).saturating_sub(bytes);
                        for seq in died.into_iter().chain([born]) {
                            let period = changes.period(seq);
                            changes.lowest[period] = changes.lowest[period].min(start);
                        }
                    }
                    self.db.env().rest();
                }
            }
        }
        Ok(changes)
    }
}
