//! From clock times to sequence numbers.

use std::collections::HashSet;

use annal_env::WallNanos;
use annal_log::codec::decode;

use crate::Result;
use crate::rows::{Change, Ino, Moment, RowKey, Seq, Table, Tables};

/// Deletions that follow each other this closely are taken for one `rm -r`.
const ONE_REMOVAL_NANOS: WallNanos = 5_000_000_000;
const MOMENTS_PER_PAGE: Seq = 1024;

impl Tables {
    /// The moments from `seq` on. A large one comes in several parts.
    pub fn moments(&self, seq: Seq) -> impl Iterator<Item = Result<(Seq, Moment)>> + use<> {
        let rows = self.history.scan_prefix(&RowKey::moment(seq, 0), RowKey::prefix_bytes(0));
        rows.map(|row| {
            let row = row?;
            Ok((RowKey(row.key).number_at(0), decode(&row.value)?))
        })
    }

    /// The moment up to `until` whose clock read closest to `time`, and no later.
    pub fn seq_at(&self, time: WallNanos, until: Seq) -> Result<Option<Seq>> {
        // Times rise within an era. One change by a clock that is years behind must not stand for all those years.
        let eras = self
            .history
            .scan_prefix(&RowKey::new(Table::Era), RowKey::prefix_bytes(0))
            .map(|row| Ok(RowKey(row?.key).number_at(0)));
        let mut starts = [Ok(0)].into_iter().chain(eras).collect::<Result<Vec<Seq>>>()?;
        starts.retain(|start| *start <= until);
        let ends = starts[1..].iter().map(|next| next - 1).chain([until]);
        let found = starts
            .iter()
            .zip(ends)
            .map(|(first, last)| self.last_in_era(time, *first, last))
            .collect::<Result<Vec<_>>>()?;
        Ok(found.into_iter().flatten().max().map(|(_, seq)| seq))
    }

    fn last_in_era(&self, time: WallNanos, mut first: Seq, mut last: Seq) -> Result<Option<(WallNanos, Seq)>> {
        let mut found = None;
        while first <= last {
            let middle = first + (last - first) / 2;
            match self.moments(middle).next().transpose()? {
                Some((seq, moment)) if seq <= last && moment.time <= time => {
                    (found, first) = (Some((moment.time, seq)), seq + 1)
                }
                _ if middle == 0 => break,
                _ => last = middle - 1,
            }
        }
        Ok(found)
    }

    /// The last moment before the deletions that ended with a folder's own at `gone`. Just before `gone` it was empty,
    /// which is not what anyone who asks for a deleted folder wants.
    pub fn before_removal(&self, folder: Ino, gone: Seq, horizon: Seq) -> Result<Seq> {
        let (mut within, mut earliest, mut time) = (HashSet::from([folder]), gone, None);
        let mut end = gone + 1;
        while end > horizon {
            let start = end.saturating_sub(MOMENTS_PER_PAGE);
            let page = self.moments(start).take_while(|row| !row.as_ref().is_ok_and(|(seq, _)| *seq >= end));
            for (seq, moment) in page.collect::<Result<Vec<_>>>()?.into_iter().rev() {
                if *time.get_or_insert(moment.time) - moment.time > ONE_REMOVAL_NANOS {
                    return Ok(earliest - 1);
                }
                for change in moment.changes.iter().rev().filter(|_| seq < gone) {
                    match change {
                        Change::Linked(ino, _) | Change::Renamed { ino, .. } | Change::Saved(ino)
                            if within.contains(ino) =>
                        {
                            return Ok(earliest - 1);
                        }
                        Change::Linked(_, name) | Change::Renamed { to: name, .. } if within.contains(&name.folder) => {
                            return Ok(earliest - 1);
                        }
                        Change::Unlinked(ino, name) if within.contains(&name.folder) => {
                            within.insert(*ino);
                            (earliest, time) = (seq, Some(moment.time));
                        }
                        _ => {}
                    }
                }
            }
            end = start;
        }
        Ok(earliest - 1)
    }
}
