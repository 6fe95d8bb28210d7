//! The bytes in each user's files.
//!
//! They are counted when a quota first needs them. From then on growth is added and nothing is
//! taken off, so the figure is never too low, and it is counted afresh before anyone is refused. An
//! exact running total was rejected: every write on every volume would pay for it.

use std::collections::HashMap;

use annal_fs::{Errno, Kind};
use annal_log::codec::decode;
use annal_rows::{Inode, Result, RowKey, Seq, Table, split_born};

use crate::Team;

#[derive(Default)]
pub struct UsageByOwner {
    bytes: HashMap<u32, u64>,
    counted_at: Option<Seq>,
    /// How many large transactions there had been by then. Their growth is not added.
    large_transactions: u64,
}

impl Team {
    /// No client holds more than this that it has not sent.
    pub const MAX_UNSENT_BYTES: u64 = 1 << 30;

    /// A file counts on each branch that has changed it.
    fn count_usage(&self, usage: &mut UsageByOwner) -> Result<()> {
        let large_transactions = self.large_transactions();
        let moment = self.db.newest();
        let catalog = self.db.catalog();
        let branches: Vec<_> = catalog
            .branches
            .keys()
            .copied()
            .filter(|id| catalog.name_of(*id).is_some())
            .collect();
        let roster = catalog.roster.clone();
        let mut bytes = HashMap::new();
        drop(catalog);
        for branch in branches {
            for row in self.db.tables.present.sweep(
                &RowKey::new(Table::Inode).on(branch),
                RowKey::prefix_bytes(0),
            ) {
                let payload = split_born(&row?.value)?.1;
                let inode = (!payload.is_empty())
                    .then(|| decode::<Inode>(&payload))
                    .transpose()?;
                if let Some(file) = inode.filter(|inode| {
                    inode.kind == Kind::File && roster.users.contains_key(&inode.uid)
                }) {
                    let sum: &mut u64 = bytes.entry(file.uid).or_default();
                    *sum = sum.saturating_add(file.allocated);
                }
            }
        }
        *usage = UsageByOwner {
            bytes,
            counted_at: Some(moment),
            large_transactions,
        };
        Ok(())
    }

    fn large_transactions(&self) -> u64 {
        self.branches
            .as_ref()
            .map_or(0, |branches| branches.large_transactions())
    }

    /// For after a change that was not charged.
    pub fn doubt_usage(&self) {
        self.usage.lock().counted_at = None;
    }

    pub fn quota_of(&self, owner: u32) -> Option<u64> {
        self.db.catalog().roster.users.get(&owner)?.quota_bytes
    }

    /// A user's quota, and the bytes in their files.
    pub fn usage_of(&self, user: &str) -> Result<(Option<u64>, u64)> {
        let id = self.roster().require_user(user)?;
        let mut usage = self.usage.lock();
        self.count_usage(&mut usage)?;
        Ok((
            self.quota_of(id),
            usage.bytes.get(&id).copied().unwrap_or(0),
        ))
    }

    /// Adds to an owner's bytes, or fails with `EDQUOT`. Returns how many more there is surely room
    /// for.
    pub fn charge(&self, owner: u32, bytes: u64) -> Result<u64> {
        self.quota_of(owner)
            .map_or(Ok(u64::MAX), |quota| self.charge_up_to(quota, owner, bytes))
    }

    /// Like [`Self::charge`], for writes that a client has accepted and could not send. They may go
    /// beyond the quota, since a file that they change counts once more on their branch, and others
    /// may have used the room meanwhile.
    pub fn charge_unsent(&self, owner: u32, bytes: u64) -> Result<u64> {
        let limit = self.quota_of(owner).map(|quota| {
            quota
                .saturating_mul(2)
                .saturating_add(Self::MAX_UNSENT_BYTES)
        });
        limit.map_or(Ok(u64::MAX), |limit| self.charge_up_to(limit, owner, bytes))
    }

    fn charge_up_to(&self, quota: u64, owner: u32, bytes: u64) -> Result<u64> {
        let mut usage = self.usage.lock();
        let after = |usage: &UsageByOwner| {
            usage
                .bytes
                .get(&owner)
                .map_or(bytes, |used| used.saturating_add(bytes))
        };
        let is_over = |usage: &UsageByOwner| bytes > 0 && after(usage) > quota;
        if usage.large_transactions != self.large_transactions()
            || usage
                .counted_at
                .is_none_or(|counted| is_over(&usage) && counted != self.db.newest())
        {
            self.count_usage(&mut usage)?;
        }
        if is_over(&usage) {
            return Err(Errno::DQUOT.into());
        }
        let used = after(&usage);
        usage.bytes.insert(owner, used);
        Ok(quota.saturating_sub(used))
    }
}
