//! Whose branches of unsent changes are whose.
//!
//! Their names tell a reader, but anyone may name a branch, and a removed user's name can be given
//! to another.

use annal_rows::{Result, Roster};

use crate::Team;

impl Team {
    /// The user or share whose client could not send the changes that a branch has. `None` for any
    /// other branch.
    pub fn unsent_owner(&self, branch: &str) -> Option<u32> {
        let catalog = self.db.catalog();
        catalog
            .roster
            .unsent_owners
            .get(&catalog.branch_named(branch)?)
            .copied()
    }

    /// It is durable with the next flush.
    pub fn note_unsent_owner(&self, branch: &str, author: u32) -> Result<()> {
        if self.unsent_owner(branch).is_some() {
            return Ok(());
        }
        self.db.edit_catalog(|catalog| {
            let id = catalog.require_branch(branch)?;
            let mut roster = Roster::clone(&catalog.roster);
            roster
                .unsent_owners
                .retain(|other, _| catalog.name_of(*other).is_some());
            roster.unsent_owners.insert(id, author);
            catalog.set_roster(roster);
            Ok(())
        })
    }
}
