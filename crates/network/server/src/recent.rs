//! The names that clients have changed lately.
//!
//! Clients that take turns with a folder bring their listings up to date from here, so a turn costs
//! the same however large the folder is.

use std::collections::{BTreeSet, VecDeque};

use annal_fs::NodeId;
use annal_volume::BranchId;

const NAMES_KEPT: usize = 4096;

#[derive(Default)]
pub(crate) struct RecentNames {
    /// Each with its branch and its folder, oldest first.
    names: VecDeque<(BranchId, NodeId, Vec<u8>)>,
    count: u64,
}

impl RecentNames {
    /// How many have ever been added.
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn add(&mut self, branch: BranchId, folder: NodeId, name: &[u8]) {
        if self.names.len() == NAMES_KEPT {
            self.names.pop_front();
        }
        self.names.push_back((branch, folder, name.to_vec()));
        self.count += 1;
    }

    /// The names in a folder that were added after an earlier count. `None` if they are no longer
    /// all here.
    pub fn since(&self, count: u64, branch: BranchId, folder: NodeId) -> Option<BTreeSet<Vec<u8>>> {
        let newer = usize::try_from(self.count.checked_sub(count)?).ok()?;
        let first = self.names.len().checked_sub(newer)?;
        let in_folder = self
            .names
            .range(first..)
            .filter(|name| name.0 == branch && name.1 == folder);
        Some(in_folder.map(|(_, _, name)| name.clone()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_all_of_a_folders_names_or_none() {
        let mut recent = RecentNames::default();
        recent.add(BranchId(0), NodeId(2), b"early");
        recent.add(BranchId(0), NodeId(2), b"late");
        recent.add(BranchId(1), NodeId(2), b"on another branch");
        assert_eq!(
            recent.since(1, BranchId(0), NodeId(2)),
            Some([b"late".to_vec()].into())
        );
        assert_eq!(recent.since(4, BranchId(0), NodeId(2)), None);
        for _ in 0..NAMES_KEPT - 2 {
            recent.add(BranchId(0), NodeId(3), b"in another folder");
        }
        assert_eq!(
            recent.since(1, BranchId(0), NodeId(2)),
            Some([b"late".to_vec()].into())
        );
        assert_eq!(recent.since(0, BranchId(0), NodeId(2)), None);
    }
}
