//! From clock times to sequence numbers.

use annal_env::WallNanos;
use annal_log::codec::decode;

use crate::{Moment, Result, RowKey, Seq, Table, Tables};

impl Tables {
    /// The moments from `seq` on. A large one comes in several parts.
    pub fn moments(&self, seq: Seq) -> impl Iterator<Item = Result<(Seq, Moment)>> + use<> {
        let rows = self
            .history
            .scan_prefix(&RowKey::moment(seq, 0), RowKey::prefix_bytes(0));
        rows.map(|row| {
            let row = row?;
            Ok((Seq(RowKey(row.key).number_at(0)), decode(&row.value)?))
        })
    }

    /// The moment up to `until` whose clock read closest to `time`, and no later.
    pub fn seq_at(&self, time: WallNanos, until: Seq) -> Result<Option<Seq>> {
        // Times rise within an era. One change by a clock that is years behind must not stand for
        // all those years.
        let eras = self
            .history
            .scan_prefix(&RowKey::new(Table::Era), RowKey::prefix_bytes(0))
            .map(|row| Ok(Seq(RowKey(row?.key).number_at(0))));
        let mut starts = [Ok(Seq::ZERO)]
            .into_iter()
            .chain(eras)
            .collect::<Result<Vec<Seq>>>()?;
        starts.retain(|start| *start <= until);
        let ends = starts[1..].iter().map(|next| *next - 1).chain([until]);
        let found = starts
            .iter()
            .zip(ends)
            .map(|(first, last)| self.last_in_era(time, *first, last))
            .collect::<Result<Vec<_>>>()?;
        Ok(found.into_iter().flatten().max().map(|(_, seq)| seq))
    }

    fn last_in_era(
        &self,
        time: WallNanos,
        mut first: Seq,
        mut last: Seq,
    ) -> Result<Option<(WallNanos, Seq)>> {
        let mut found = None;
        while first <= last {
            let middle = first + (last.0 - first.0) / 2;
            match self.moments(middle).next().transpose()? {
                Some((seq, moment)) if seq <= last && moment.time <= time => {
                    found = Some((moment.time, seq));
                    first = seq + 1;
                }
                _ if middle == Seq::ZERO => break,
                _ => last = middle - 1,
            }
        }
        Ok(found)
    }
}
