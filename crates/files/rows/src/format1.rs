//! The rows that format 1 wrote otherwise, and its migration.
//!
//! A follower reads them as they are. A writer rewrites them in one commit, so a crash leaves one
//! format or the other. By then the label names format 2, which keeps older programs out. No
//! content is touched.

use crate::catalog::Settings;
use annal_env::WallNanos;
use annal_log::codec::{decode, encode_exactly};
use serde::{Deserialize, Deserializer};

use crate::ledger::{Counters, Unfinished};
use crate::{
    ActionId, BranchId, Database, Ino, MAIN, Policy, Roster, RowKey, Seq, Snapshot, Table, Unsaved,
};

type OldUnsaved = (Seq, WallNanos, u32);

#[derive(Deserialize)]
struct OldCounters {
    seq: Seq,
    time: WallNanos,
    last_ino: Ino,
    inodes: u64,
    left_open: Vec<(BranchId, Ino, Option<OldUnsaved>)>,
    /// There was at most one large transaction. Its number was one more than `seq`.
    staged: Option<BranchId>,
    any_off: bool,
    audited: [u64; 2],
    upheavals: u64,
}

/// Also gives how many inodes the first branch has.
pub(crate) fn counters(row: &[u8]) -> annal_log::Result<(Counters, u64)> {
    let old: OldCounters = decode(row)?;
    let mut counters = Counters {
        seq: old.seq,
        time: old.time,
        last_ino: old.last_ino,
        any_off: old.any_off,
        audited: old.audited,
        upheavals: old.upheavals,
        ..Counters::default()
    };
    for (branch, ino, unsaved) in old.left_open {
        // Whoever finishes it looks at its inode to see whether it has a name.
        counters.unfinished.insert(
            (branch, ino),
            Unfinished {
                unsaved: unsaved.map(|(at, time, user)| Unsaved {
                    at,
                    time,
                    user,
                    action: ActionId::NONE,
                }),
                is_nameless: false,
            },
        );
    }
    if let Some(branch) = old.staged {
        counters.seq = old.seq.saturating_add(1);
        counters.staged.insert(branch, counters.seq);
    }
    Ok((counters, old.inodes))
}

/// For the last field of a moment, an event or a branch. Those of format 1 end before it, and stay as
/// they are.
pub(crate) fn last_field<'a, D: Deserializer<'a>, T: Deserialize<'a> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Ok(T::deserialize(from).unwrap_or_default())
}

/// Every share saw all of the past or none, and no branch had an owner.
pub(crate) fn roster(row: &[u8]) -> annal_log::Result<Roster> {
    let (count, names, users, groups, shares) = decode(row)?;
    Ok(Roster {
        count,
        names,
        users,
        groups,
        shares,
        ..Roster::default()
    })
}

/// Each was made of the present.
pub(crate) fn snapshot(row: &[u8]) -> annal_log::Result<Snapshot> {
    let (branch, seq, time) = decode(row)?;
    Ok(Snapshot {
        branch,
        seq,
        time,
        is_whole: true,
    })
}

/// A policy had only spans of moments. A volume keeps the one that it has, even if that was the
/// default.
pub(crate) fn settings(row: Option<&[u8]>) -> annal_log::Result<Settings> {
    let (tiers, quota_bytes, last_branch, off_globs) = match row {
        Some(row) => decode(row)?,
        None => (Policy::DEFAULT_TIERS, None, MAIN, Vec::new()),
    };
    Ok(Settings {
        policy: Policy::of_tiers(tiers),
        quota_bytes,
        last_branch,
        off_globs,
    })
}

impl Database {
    /// It comes before a writer's first flush, and is durable with that.
    pub(crate) fn migrate(&self) {
        if !self.read_ledger(|ledger| ledger.is_format_1) {
            return;
        }
        self.commit(|ledger, batch| {
            ledger.leave_format_1();
            batch.put_present(&RowKey::new(Table::Format1Counters), None);
            let catalog = self.catalog();
            batch.put_present(
                &RowKey::new(Table::Team),
                Some(encode_exactly(&catalog.roster)),
            );
            batch.put_present(
                &RowKey::new(Table::Settings),
                Some(encode_exactly(&catalog.settings)),
            );
            batch.put_present(
                &RowKey::new(Table::Protection),
                Some(encode_exactly(&catalog.protection)),
            );
            for (name, snapshot) in &catalog.snapshots {
                batch.put_present(
                    &RowKey::new(Table::Snapshot).name(name.as_bytes()),
                    Some(encode_exactly(snapshot)),
                );
            }
        });
    }
}
