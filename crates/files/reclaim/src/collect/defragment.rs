//! Rewriting the parts of files that small overwrites have cut into many extents. It makes no
//! version.

use std::ops::Range;

use annal_branch::NewStream;
use annal_engine::Need;
use annal_fs::Errno;
use annal_rows::{Error, Ino, NOW, Placed, Reading, Result, RowKey, Scope, Table, View, unless};

use super::{Collector, Pass};

const REGION_BYTES: u64 = 1 << 20;
/// A region is rewritten once it has this many extents that are older than the horizon. So a file
/// that stays busy is rewritten no faster than its history expires, and at a cost of at most eight
/// times its overwrites of 4 KiB.
const OLD_EXTENTS_PER_REGION: usize = 64;
/// It is also rewritten once it has this many of any age. That takes overwriting about half of its
/// pages, and reading it is by then several times as slow.
const EXTENTS_PER_REGION: usize = 192;

impl Pass<'_> {
    pub(super) fn defragment(&self) -> Result<()> {
        for branch in self
            .catalog
            .branches
            .keys()
            .filter(|branch| self.catalog.name_of(**branch).is_some())
        {
            let view = self.db.present_of(*branch);
            let rows = self
                .db
                .tables
                .sweep(&RowKey::new(Table::Extent).on(*branch));
            let mut region = None::<(Ino, u64, u64)>;
            let mut count = 0;
            let mut old_count = 0;
            let mut is_done = false;
            let mut end = 0;
            let mut is_off = false;
            for row in rows.take_while(|row| row.as_ref().map_or(true, |row| row.died == NOW)) {
                let row = row?;
                let Some(extent) = row.extent()? else {
                    continue;
                };
                let ino = row.key.owner();
                let layout = row.key.number_at(1);
                let start = row.key.number_at(2).saturating_sub(extent.bytes);
                if region.is_none_or(|(known, ..)| known != ino) && self.db.tables.any_off() {
                    is_off = view
                        .find_inode(ino)?
                        .map_or(Ok(false), |inode| view.is_off_inside(inode.home.folder))?;
                }
                if region.replace((ino, layout, start / REGION_BYTES)) != region {
                    count = 0;
                    old_count = 0;
                    is_done = false;
                }
                // Extents with holes between them cannot be joined.
                if std::mem::replace(&mut end, start + extent.bytes) == start {
                    count += 1;
                    old_count += usize::from(is_off || row.born <= self.catalog.kept.horizon);
                }
                if !is_done
                    && (count == EXTENTS_PER_REGION || old_count == OLD_EXTENTS_PER_REGION)
                    && view
                        .find_inode(ino)?
                        .is_some_and(|inode| inode.layouts == layout)
                {
                    is_done = true;
                    let from = start / REGION_BYTES * REGION_BYTES;
                    match self
                        .collector
                        .rewrite(&view, ino, from..from + REGION_BYTES)
                    {
                        // It can wait for space, which this collection is about to free, or for a
                        // repair.
                        Err(
                            Error::Refused(Errno::NOSPC | Errno::DQUOT)
                            | Error::Storage(annal_log::Error::Damaged(_)),
                        ) => return Ok(()),
                        result => result?,
                    }
                }
                self.db.pace(false)?;
            }
        }
        Ok(())
    }
}

impl Collector {
    /// Stores a range of a file afresh, apart from what is changed meanwhile. It is read into
    /// memory.
    pub fn rewrite(&self, view: &View, ino: Ino, range: Range<u64>) -> Result<()> {
        let bytes = range.end - range.start;
        let Some(planned) = unless(
            Errno::NOENT,
            self.db.plan_read(view, ino, range.start, bytes as usize),
        )?
        else {
            return Ok(());
        };
        let mut content = vec![0; planned.bytes as usize];
        let mut stream = NewStream::new(&self.db, u64::MAX);
        planned.read(&self.db.engine.content, &mut content)?;
        for placed in &planned.extents {
            stream.append(
                placed.start,
                &content
                    [(placed.start - range.start) as usize..(placed.end() - range.start) as usize],
            )?;
        }
        let covering = |extents: &[Placed], part: &Placed| {
            extents
                .get(extents.partition_point(|placed| placed.end() <= part.start))?
                .clip(part.start, part.end())
        };
        self.branches
            .get(view.branch())
            .writer(Need::Rows)?
            .transact(0, Scope::Upkeep, |transaction| {
                let Some(mut inode) = view.find_inode(ino)? else {
                    return Ok(());
                };
                let current = Reading::plan(view, ino, range.start, bytes, usize::MAX)?.extents;
                let renew = |part: &Placed| {
                    covering(&stream.extents, part)
                        .filter(|_| covering(&planned.extents, part) == Some(*part))
                        .unwrap_or(*part)
                };
                let new: Vec<Placed> = current.iter().map(renew).collect();
                if new != current {
                    transaction.replace_range(ino, &mut inode, range.clone(), &new)?;
                    transaction.put_inode(ino, &inode);
                }
                Ok(())
            })
    }
}
