//! Passing over every version of every row, of all branches.

use annal_index::after_prefix;
use annal_log::codec::decode;
use bytes::Bytes;

use crate::keys::HEAD_BYTES;
use crate::view::born_at;
use crate::{Body, Database, Extent, Inode, NOW, Result, RowKey, Seq, Table, Tables, split_born};

/// A leap reads a block of each level, which costs about as much as stepping over this many rows.
const STEPS_PER_LEAP: usize = 256;
/// A scan holds the memtables and runs that it began with, so a long pass begins anew this often.
const ROWS_PER_SCAN: usize = 8192;

/// One version of a row.
pub struct Swept {
    /// Without the sequence number of its death.
    pub key: RowKey,
    pub born: Seq,
    /// [`NOW`] in the present tree.
    pub died: Seq,
    /// Empty if it only hides a row of an older layer.
    pub payload: Bytes,
}

impl Swept {
    pub fn inode(&self) -> Result<Option<Inode>> {
        let is_inode = self.key.is_in(Table::Inode) && !self.payload.is_empty();
        Ok(is_inode.then(|| decode(&self.payload)).transpose()?)
    }

    /// The content that it refers to.
    pub fn extent(&self) -> Result<Option<Extent>> {
        if self.key.is_in(Table::Extent) && !self.payload.is_empty() {
            return Ok(Some(decode(&self.payload)?));
        }
        Ok(self.inode()?.and_then(|inode| {
            if let Body::Single(extent) = inode.body {
                Some(extent)
            } else {
                None
            }
        }))
    }
}

/// Leaps over the other tables, since events and moments can far outnumber the rows that are
/// wanted.
fn versioned(
    tree: annal_index::Table,
    prefix: Vec<u8>,
) -> impl Iterator<Item = Result<(RowKey, Bytes)>> {
    // A short pass is likely to be followed by one beside it.
    let is_short = prefix.len() > HEAD_BYTES;
    let mut rows = if is_short {
        tree.scan_prefix(&prefix, prefix.len())
    } else {
        tree.sweep(&prefix, prefix.len())
    };
    let mut count = 0usize;
    std::iter::from_fn(move || {
        let mut steps = 0;
        loop {
            let (key, value) = match rows.next()? {
                Ok(row) => (RowKey(row.key), row.value),
                Err(error) => return Some(Err(error.into())),
            };
            if key.is_versioned() {
                count += 1;
                if count.is_multiple_of(ROWS_PER_SCAN) {
                    rows = tree.sweep(&[&key[..], &[0]].concat(), prefix.len());
                }
                return Some(Ok((key, value)));
            }
            steps += 1;
            if let Some(table) = key.get(..HEAD_BYTES).filter(|_| steps >= STEPS_PER_LEAP) {
                let next_table =
                    Some(after_prefix(table)).filter(|next| next.starts_with(&prefix))?;
                rows = tree.sweep(&next_table, prefix.len());
                steps = 0;
            }
        }
    })
}

impl Tables {
    /// The versioned rows whose keys start with `prefix`: the present, and then the history. A row
    /// that is replaced meanwhile is met at least once, since the pass over the history begins only
    /// when that over the present has ended.
    pub fn sweep(&self, prefix: &[u8]) -> impl Iterator<Item = Result<Swept>> + use<> {
        let tables = self.clone();
        let prefix = prefix.to_vec();
        [true, false].into_iter().flat_map(move |is_present| {
            let tree = if is_present {
                &tables.present
            } else {
                &tables.history
            };
            versioned(tree.clone(), prefix.clone()).map(move |row| {
                let (mut key, value) = row?;
                let (born, payload) = split_born(&value)?;
                let died = if is_present { NOW } else { key.pop_seq() };
                Ok(Swept {
                    key,
                    born,
                    died,
                    payload,
                })
            })
        })
    }
}

impl Database {
    /// Replaces the payload of a version where it is, or with none, takes the version away. A
    /// present row that has been replaced since it was read is left alone, so for one of those its
    /// branch must be locked.
    pub fn amend(&self, row: &Swept, payload: Option<&[u8]>) -> Result<()> {
        let value = payload.map(|payload| born_at(row.born, payload));
        if row.died != NOW {
            self.commit(|_, batch| batch.put_history(&row.key.clone().number(row.died), value));
        } else if let Some(current) = self.tables.present.get(&row.key)?
            && split_born(&current)?.0 == row.born
        {
            self.commit(|_, batch| batch.put_present(&row.key, value));
        }
        Ok(())
    }
}
