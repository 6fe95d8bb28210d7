//! The files that a program seems to have ruined, each with its last good version.

use annal_env::WallNanos;
use annal_log::codec::{decode, encode_exactly};
use serde::{Deserialize, Serialize};

use crate::{Database, Result, RowKey, SavedAt, Seq, Table, Tables};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ruin {
    /// A save keeps it.
    pub last_good: SavedAt,
    /// When that was written.
    pub written: Seq,
    /// The last moment before the program began on this file, and before it began on any.
    pub before: Seq,
    pub before_program: Seq,
    pub time: WallNanos,
    pub program: Option<String>,
    pub user: u32,
    /// Otherwise only a size ties what was made to what was deleted.
    pub is_sure: bool,
}

/// One for each name, by its tag.
fn key(tag: u64) -> RowKey {
    RowKey::new(Table::Ruin).number(tag)
}

impl Tables {
    pub fn ruin(&self, tag: u64) -> Result<Option<Ruin>> {
        Ok(self
            .history
            .get(&key(tag))?
            .map(|row| decode(&row))
            .transpose()?)
    }

    pub fn ruins(&self) -> impl Iterator<Item = Result<(u64, Ruin)>> + use<> {
        let rows = self
            .history
            .sweep(&RowKey::new(Table::Ruin), RowKey::prefix_bytes(0));
        rows.map(|row| {
            let row = row?;
            Ok((RowKey(row.key).number_at(0), decode(&row.value)?))
        })
    }
}

impl Database {
    pub fn set_ruin(&self, tag: u64, ruin: Option<&Ruin>) {
        self.commit(|_, batch| batch.put_history(&key(tag), ruin.map(encode_exactly)));
    }
}
