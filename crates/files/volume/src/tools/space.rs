//! Measuring and erasing what is at a path.

use annal_fs::Caller;

use crate::{Files, Forgotten, Result, SpaceUse};

impl Files {
    /// Only for an admin. The path need not exist any more.
    pub fn space_use(&self, caller: &Caller, path: &[u8]) -> Result<SpaceUse> {
        let volume = self.volume();
        match self.find_subject(caller, path)? {
            Some(subject) => volume.space_use(&subject.view, &subject.path),
            None => self.versions(caller, path).and_then(|_| volume.space_use(&self.past.base, path)),
        }
    }

    /// Only for an admin. It erases the path on every branch. `progress` gets the bytes rewritten, and those in all.
    pub fn erase(
        &self,
        caller: &Caller,
        path: &[u8],
        keeps_present: bool,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Forgotten> {
        self.require_present(path)?;
        self.volume().forget((self.branch_to_change()?.branch(), path), keeps_present, caller.uid, progress)
    }
}
