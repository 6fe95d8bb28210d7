//! Advisory locks, as POSIX splits and joins them. The server has everyone's, and a client its own
//! to reclaim.

use std::collections::BTreeMap;

use annal_fs::{Lock, LockKind, NodeId};

/// `F` names a file, and `H` whoever holds locks for several owners.
pub struct Locks<F = NodeId, H = ()>(BTreeMap<F, Vec<(H, Lock)>>);

impl<F, H> Default for Locks<F, H> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

fn overlap(a: &Lock, b: &Lock) -> bool {
    a.is_flock == b.is_flock && a.first <= b.last && b.first <= a.last
}

impl<F: Ord + Copy, H: PartialEq + Copy> Locks<F, H> {
    pub fn on(&self, file: F) -> &[(H, Lock)] {
        self.0.get(&file).map_or(&[], Vec::as_slice)
    }

    pub fn in_the_way(&self, file: F, holder: H, wanted: &Lock) -> Option<(H, Lock)> {
        self.all_in_the_way(file, holder, *wanted).next()
    }

    pub fn all_in_the_way(
        &self,
        file: F,
        holder: H,
        wanted: Lock,
    ) -> impl Iterator<Item = (H, Lock)> {
        self.on(file).iter().copied().filter(move |(other, held)| {
            let is_own = *other == holder && held.owner == wanted.owner;
            let excludes = wanted.kind != LockKind::Unlocked
                && [held.kind, wanted.kind].contains(&LockKind::Exclusive);
            !is_own && excludes && overlap(held, &wanted)
        })
    }

    /// Replaces what its owner had of the range.
    pub fn set(&mut self, file: F, holder: H, new: Lock) {
        let held = self.0.entry(file).or_default();
        let is_replaced = |(other, old): &mut (H, Lock)| {
            (*other, old.owner) == (holder, new.owner) && overlap(old, &new)
        };
        for (_, old) in held.extract_if(.., is_replaced).collect::<Vec<_>>() {
            if old.first < new.first {
                held.push((
                    holder,
                    Lock {
                        last: new.first - 1,
                        ..old
                    },
                ));
            }
            if old.last > new.last {
                held.push((
                    holder,
                    Lock {
                        first: new.last + 1,
                        ..old
                    },
                ));
            }
        }
        if new.kind != LockKind::Unlocked {
            held.push((holder, new));
        }
        if held.is_empty() {
            self.0.remove(&file);
        }
    }

    pub fn of(&self, holder: H) -> impl Iterator<Item = (F, Lock)> {
        let all = self.0.iter().flat_map(|(file, held)| {
            held.iter()
                .map(move |(holder, lock)| (*file, *holder, *lock))
        });
        all.filter(move |(_, other, _)| *other == holder)
            .map(|(file, _, lock)| (file, lock))
    }

    pub fn free(&mut self, holder: H) {
        for held in self.0.values_mut() {
            held.retain(|(other, _)| *other != holder);
        }
        self.0.retain(|_, held| !held.is_empty());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_agree_with_a_table_of_bytes() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut locks = Locks::<u8, usize>::default();
        let mut bytes = [[LockKind::Unlocked; 12]; 3];
        for _ in 0..20_000 {
            let holder = random.usize(..3);
            let first = random.usize(..12);
            let last = random.usize(first..12);
            let kind =
                [LockKind::Shared, LockKind::Exclusive, LockKind::Unlocked][random.usize(..3)];
            let lock = Lock {
                owner: 1,
                process: 1,
                is_flock: false,
                first: first as u64,
                last: last as u64,
                kind,
                pid: 0,
            };
            let mut others = (0..3)
                .filter(|other| *other != holder)
                .flat_map(|other| &bytes[other][first..=last]);
            let is_blocked = others.any(|held| {
                ![kind, *held].contains(&LockKind::Unlocked)
                    && [kind, *held].contains(&LockKind::Exclusive)
            });
            assert_eq!(locks.in_the_way(0, holder, &lock).is_some(), is_blocked);
            if !is_blocked {
                locks.set(0, holder, lock);
                bytes[holder][first..=last].fill(kind);
            }
        }
    }
}
