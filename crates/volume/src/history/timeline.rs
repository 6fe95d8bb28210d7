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

    /// The last moment up to `until` whose clock read `time` or earlier.
    pub fn seq_at(&self, time: WallNanos, until: Seq) -> Result<Option<Seq>> {
        // Times rise within an era. A later era overrules an earlier one that covers the same times.
        let (mut first, mut last) = (0, until);
        let mut ended = false;
        for row in self.history.scan_prefix(&RowKey::new(Table::Era), RowKey::prefix_bytes(0)) {
            let row = row?;
            let (began, seq) = (decode::<WallNanos>(&row.value)?, RowKey(row.key).number_at(0));
            if seq > until {
                break;
            } else if began <= time {
                (first, last, ended) = (seq, until, false);
            } else if !ended {
                (last, ended) = (seq - 1, true);
            }
        }
        let mut found = None;
        while first <= last {
            let middle = first + (last - first) / 2;
            match self.moments(middle).next().transpose()? {
                Some((seq, moment)) if seq <= last && moment.time <= time => (found, first) = (Some(seq), seq + 1),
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
