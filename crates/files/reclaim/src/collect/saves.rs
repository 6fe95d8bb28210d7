//! Keeping the versions of files whose moments are about to go, and letting go of them in turn.
//!
//! A version gets its mark when the change that replaced it leaves the `all` span. Marking at each
//! save was rejected: a save would cost more, and so would each file that never changes again.

use annal_env::WallNanos;
use annal_fs::Errno;
use annal_fs::Kind;
use annal_rows::path::is_temporary;
use annal_rows::{
    BranchId, BranchState, Catalog, Change, Ino, Inode, Kept, KeptSave, Name, Policy, Reason,
    Result, SECOND, SavedAt, View,
};
use annal_rows::{Database, Side, unless};

use super::Collector;
use super::retention::{aged_moments, aging_time};

/// `saves` keeps files up to this size.
pub const SMALL_BYTES: u64 = 1 << 20;
/// As for a rename, which leaves the past of such a file's name behind.
const TEMPORARY_NANOS: i128 = 5 * SECOND as i128;
/// Each mark visits all of a file's names, so with more than this a version gets only one.
const MOST_LINKS: u32 = 16;

/// Whether a folder is in a repository's own, or keeps no history.
pub fn is_passed_over(view: &View, folder: Ino) -> Result<bool> {
    let above = view.ancestry(folder)?;
    Ok(above.iter().any(|(_, inode)| passes_over(inode)))
}

fn passes_over(folder: &Inode) -> bool {
    folder.home.name == b".git" || folder.history_off.is_some()
}

pub fn reason_for(size: u64, policy: &Policy) -> Reason {
    if size <= SMALL_BYTES && policy.saves_nanos() > 0 {
        Reason::Saves
    } else {
        Reason::Grace
    }
}

/// The name from which a change took a file's content, if it did.
fn name_lost(change: &Change, inode: &Inode, after: &View) -> Result<Option<Name>> {
    let now = after.linked_inode(change.ino())?;
    Ok(match change {
        _ if now.as_ref().is_some_and(|now| now.written != inode.written) => {
            Some(inode.home.clone())
        }

        Change::Unlinked(_, name) => Some(name.clone()),
        Change::Renamed { from, to, .. } => {
            // A file that was written to be renamed is kept under its new name.
            let age = now.map_or(0, |now| now.changed.as_nanos()) - inode.born.as_nanos();
            (age >= TEMPORARY_NANOS || is_temporary(&to.name)).then(|| from.clone())
        }
        _ => None,
    })
}

/// Whether a file's content had been saved, and was not on the way to that.
fn is_a_version(view: &View, ino: Ino, inode: &Inode, name: &Name) -> Result<bool> {
    for event in view.events_after(name.folder, &name.name, inode.written.saturating_sub(1)) {
        if let Some(save) = event?.1.save().filter(|save| save.ino == ino) {
            return Ok(save.written == inode.written);
        }
    }
    Ok(false)
}

/// Marks what one transaction replaced.
struct Marker<'a> {
    db: &'a Database,
    before: View,
    after: View,
    policy: &'a Policy,
    ended: WallNanos,
    now: WallNanos,
}

impl Marker<'_> {
    fn mark_for(&self, change: &Change) -> Result<()> {
        if matches!(change, Change::Linked(..) | Change::Touched(_)) {
            return Ok(());
        }
        let ino = change.ino();
        let Some(inode) = self.before.linked_inode(ino)? else {
            return Ok(());
        };
        match inode.kind {
            Kind::File => match name_lost(change, &inode, &self.after)? {
                Some(name) if !is_passed_over(&self.before, name.folder)? => {
                    self.mark(ino, &inode, &name)
                }
                _ => Ok(()),
            },
            // What happens to its files from here on is not marked.
            Kind::Folder
                if !matches!(change, Change::Unlinked(..))
                    && is_passed_over(&self.after, ino)?
                    && !is_passed_over(&self.before, ino)? =>
            {
                self.mark_tree(ino)
            }
            _ => Ok(()),
        }
    }

    fn mark_tree(&self, root: Ino) -> Result<()> {
        let mut folders = vec![root];
        while let Some(folder) = folders.pop() {
            for row in self.before.entries(folder, 0) {
                let (key, entry) = row?;
                let side = Side::of(&self.before, Name::new(folder, key.name_after(2)), entry)?;
                match entry.kind {
                    Kind::File => self.mark(side.ino, &side.inode, &side.name)?,
                    Kind::Folder if !passes_over(&side.inode) => folders.push(side.ino),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn mark(&self, ino: Ino, inode: &Inode, name: &Name) -> Result<()> {
        let reason = reason_for(inode.size, self.policy);
        let has_expired = self.now.saturating_sub(self.ended) >= reason.span(self.policy);
        if has_expired || is_temporary(&name.name) || !is_a_version(&self.after, ino, inode, name)?
        {
            return Ok(());
        }
        if inode.links > MOST_LINKS
            && self
                .db
                .tables
                .first_save(self.after.top().branch, ino, inode.written)?
                .is_some()
        {
            return Ok(());
        }
        self.db
            .keep_save(&self.before, (ino, name), self.ended, reason)?;
        self.db.pace(true)
    }
}

impl Collector {
    /// Marks the versions that the moments up to the next horizon have replaced. Returns since when
    /// every save is then kept.
    pub(super) fn mark_saves(&self, catalog: &Catalog, next: &Kept) -> Result<WallNanos> {
        let db = &*self.db;
        let Some(now) = aging_time(db, catalog) else {
            return Ok(0);
        };
        let policy = catalog.retention().spans;
        let is_wanted = |ended: WallNanos| now.saturating_sub(ended) < Reason::Saves.span(&policy);
        // A replica's server has them, and may be told to forget them.
        let is_a_replica = catalog.replication.origin.is_some();
        if is_a_replica || !is_wanted(next.horizon_time) {
            return Ok(next.horizon_time);
        }
        for row in aged_moments(db, &catalog.kept) {
            let (seq, moment) = row?;
            if seq > next.horizon {
                break;
            }
            let state = catalog
                .branches
                .get(&moment.branch)
                .map(|branch| &branch.state);
            let is_hidden = matches!(state, Some(BranchState::Draft | BranchState::Base { .. }));
            if is_hidden || catalog.reach(moment.branch) < Some(seq) || !is_wanted(moment.time) {
                continue;
            }
            let present = View::new(&db.tables, catalog.layers(moment.branch));
            let before = present.at(seq - 1);
            let after = present.at(seq);
            // The start of a branch is kept for as long as the branch is.
            if before.top().branch != moment.branch {
                continue;
            }
            let marker = Marker {
                db,
                before,
                after,
                policy: &policy,
                ended: moment.time,
                now,
            };
            for change in &moment.changes {
                // What is missing lay where history is off.
                unless(Errno::NOENT, marker.mark_for(change))?;
            }
            db.pace(false)?;
        }
        Ok(next
            .horizon_time
            .min(now.saturating_sub(policy.saves_nanos())))
    }

    pub(super) fn expire_saves(&self) -> Result<()> {
        let catalog = self.db.catalog().clone();
        let Some(now) = aging_time(&self.db, &catalog) else {
            return Ok(());
        };
        let policy = catalog.retention().spans;
        let has_expired =
            |_, save: &KeptSave| now.saturating_sub(save.ended) >= save.reason.span(&policy);
        if let Some(newest) = self.drop_saves(&catalog, has_expired)? {
            self.db.edit_catalog(|catalog| {
                catalog.change_protection(|protection| {
                    protection.saves_since = protection.saves_since.max(newest)
                });
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Returns when the newest of those that it drops was replaced.
    pub(super) fn drop_saves(
        &self,
        catalog: &Catalog,
        goes: impl Fn(SavedAt, &KeptSave) -> bool,
    ) -> Result<Option<WallNanos>> {
        let mut newest = None;
        for row in catalog
            .branches
            .keys()
            .flat_map(|branch| self.db.tables.kept_saves(*branch))
        {
            let (at, save) = row?;
            let goes = goes(at, &save);
            if goes && !self.db.catalog().ages_like(catalog) {
                break;
            }
            if goes && newest.is_none() {
                self.note_garbage()?;
            }
            if goes {
                self.db.drop_save(at, &save);
                newest = newest.max(Some(save.ended));
            }
            self.db.pace(goes)?;
        }
        Ok(newest)
    }

    /// Whatever has become of the policy, for saves whose rows are gone.
    pub(crate) fn drop_saves_of(
        &self,
        branch: BranchId,
        is_gone: impl Fn(SavedAt) -> Result<bool>,
    ) -> Result<()> {
        for row in self.db.tables.kept_saves(branch) {
            let (at, save) = row?;
            let is_gone = is_gone(at)?;
            if is_gone {
                self.db.drop_save(at, &save);
            }
            self.db.pace(is_gone)?;
        }
        Ok(())
    }

    pub(crate) fn note_garbage(&self) -> Result<()> {
        self.db.edit_catalog(|catalog| {
            catalog.note_garbage();
            Ok(())
        })
    }
}
