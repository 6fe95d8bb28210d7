//! Snapshots and branches of what a mount shows.

use std::time::Duration;

use annal_branch::{Blueprint, Editor};
use annal_engine::Need;
use annal_fs::{Caller, Errno, Kind};
use annal_history::{Step, local_time, parse_steps};
use annal_rows::{
    BranchState, Change, Database, Entry, Error, Inode, JobRecord, MAIN, NOW, ROOT, Result, Seq,
    Side, View, declined, normal_name,
};

use crate::Tools;

const MAX_NAME_BYTES: usize = 128;

impl Tools<'_> {
    pub fn create_snapshot(&self, name: &str) -> Result<()> {
        self.branch_to_change()?
            .create_snapshot(checked_name(self.db(), name)?)
    }

    /// From a moment, or else from what this shows. After `lasts`, it is deleted once it is not in
    /// use.
    pub fn create_branch(
        &self,
        caller: &Caller,
        name: &str,
        from: Option<&str>,
        lasts: Option<Duration>,
    ) -> Result<()> {
        self.add_branch(caller, name, from, (lasts, None), &self.db().erasing.read())?;
        self.db().sync()
    }

    /// For a client's changes that came too late. Gives `EAGAIN` while a path is being forgotten,
    /// since that waits for the client.
    pub fn create_branch_for_unsent(
        &self,
        author: u32,
        name: &str,
        from: Option<u64>,
    ) -> Result<()> {
        let no_forgetting = self.db().erasing.try_read().ok_or(Errno::AGAIN)?;
        let add = |from: Option<String>| {
            self.add_branch(
                &Caller::new(author, author, Vec::new()),
                name,
                from.as_deref(),
                (None, None),
                &no_forgetting,
            )
        };
        // On any other state the changes may not fit, so only the moment's being gone is a reason
        // to take one.
        let is_kept = |moment: &u64| {
            self.db()
                .require_kept(&self.names.base.at(Seq(*moment)))
                .is_ok()
        };
        match add(from.filter(is_kept).map(|moment| format!("={moment}"))) {
            Err(Error::Declined { .. }) => add(None),
            added => added,
        }?;
        self.db().sync()
    }

    /// It is durable with the next flush.
    pub(crate) fn add_branch(
        &self,
        caller: &Caller,
        name: &str,
        from: Option<&str>,
        (lasts, job): (Option<Duration>, Option<JobRecord>),
        _no_forgetting: &annal_env::sync::RwLockReadGuard<()>,
    ) -> Result<()> {
        let db = self.db();
        let base = &self.names.base;
        let name = checked_name(self.db(), name)?;
        let from = from.map_or(Ok(base.clone()), |moment| {
            self.names.history.moment(base, moment)
        })?;
        // Only the rules of main would cap it, and not those that its parent has been given since.
        if caller.guest.is_some() && from.branch() != MAIN && from.until() != NOW {
            return Err(declined(
                "only an admin may branch from the past of a branch other than main",
                "branch from its present",
            ));
        }
        let branches = self.branches()?;
        branches.get(from.branch()).settle()?;
        let (from, _held) = db.freeze(&from)?;
        let now = db.env().wall();
        let times = (
            now,
            lasts.map(|lasts| {
                db.latest_likely_time()
                    .saturating_add(lasts.as_nanos().try_into().unwrap_or(i64::MAX))
            }),
        );
        // One that needs its gaps closed first stays hidden until they are.
        let state = if from.may_have_gaps() {
            BranchState::Draft
        } else {
            BranchState::Named(name.clone())
        };

        let id = db.edit_catalog(|catalog| {
            catalog.require_free(&name)?;
            let id = catalog.add_branch(&from, state, times)?;
            catalog.change_branch(id, |branch| branch.job = job);
            Ok(id)
        })?;
        if from.may_have_gaps() {
            let closed = branches
                .get(id)
                .large_transaction(caller.uid, Need::Rows, |editor| close_gaps(editor, &from));

            db.edit_catalog(|catalog| {
                let named = closed.and_then(|_| catalog.require_free(&name));
                let state = if named.is_ok() {
                    BranchState::Named(name)
                } else {
                    BranchState::Deleted
                };
                catalog.change_branch(id, |branch| branch.state = state);
                Ok(named)
            })??;
        }
        Ok(())
    }
}

/// The name as it is stored, if a snapshot or a branch may have it.
pub fn checked_name(db: &Database, name: &str) -> Result<String> {
    let name = normal_name(name);
    let is_odd = |character: char| character.is_control() || matches!(character, '/' | ',');
    let problem = match parse_steps(name.as_bytes(), &local_time(db)).as_deref() {
        _ if name.is_empty() || name.len() > MAX_NAME_BYTES => {
            format!("must have 1 to {MAX_NAME_BYTES} bytes")
        }
        _ if name.contains(is_odd) || name.contains("@@") => {
            "holds /, a comma, @@ or a control character".into()
        }
        _ if name.trim() != name || name.starts_with(['@', '=']) => {
            "starts or ends with a space, or starts with @ or =".into()
        }
        Some([Step::Name(_)]) => return Ok(name),
        _ => "reads as a moment".into(),
    };
    Err(declined(
        format!("the name {name:?} {problem}"),
        "choose one like before-upgrade or release-1.2",
    ))
}

/// Puts an empty folder in the place of each whose history was off, since only scraps are left of
/// what it held.
fn close_gaps(editor: &mut Editor, from: &View) -> Result<()> {
    let folders = from.off_folders().collect::<Result<Vec<_>>>()?;

    for ino in folders {
        let Some(old) = from.linked_inode(ino)? else {
            continue;
        };
        if ino == ROOT {
            return Err(declined(
                "the whole volume's history was off at that moment",
                "branch from a snapshot, or from now",
            ));
        } else if from.is_off_inside(old.home.folder)? {
            continue;
        }
        let blueprint = Blueprint::of(
            editor.db,
            from,
            &Side {
                name: old.home.clone(),
                ino,
                inode: old.clone(),
            },
        )?;
        editor.step(|transaction| {
            transaction.replace_entry(
                &old.home,
                Some(Entry {
                    ino,
                    kind: Kind::Folder,
                    renamed: false,
                }),
                None,
            )?;
            transaction.put_inode(
                ino,
                &Inode {
                    links: 0,
                    ..old.clone()
                },
            );
            transaction
                .changes
                .push(Change::Unlinked(ino, old.home.clone()));
            Ok(())
        })?;
        editor.create(Some(&old.home), editor.new_ino()?, &blueprint)?;
    }
    Ok(())
}
