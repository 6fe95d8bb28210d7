//! Answering about which of the past is kept.

use super::Asker;
use crate::control::{PastQuery, Replies, Reply, Viewpoint};
use crate::failure::Result;

pub fn answer(asker: &Asker, through: &Viewpoint, query: PastQuery, replies: Replies) -> Result<()> {
    let (volume, caller, files) = (asker.volume, &asker.caller, || asker.files(through));
    let progress = &mut |done, total| _ = replies(Reply::Progress { done, total });
    let limits = |()| {
        vec![Reply::Limits {
            policy: volume.policy(),
            quota_bytes: volume.quota(),
            stored_bytes: volume.status().stored_bytes,
        }]
    };
    let nothing = |()| Vec::new();
    let answers = match query {
        PastQuery::Snapshots => volume.snapshots().into_iter().map(Reply::Snapshot).collect(),
        PastQuery::CreateSnapshot(name) => files()?.tools().create_snapshot(&name).map(nothing)?,
        PastQuery::DeleteSnapshot(name) => volume.writer()?.delete_snapshot(&name).map(nothing)?,
        PastQuery::Branches => volume.branches()?.into_iter().map(Reply::Branch).collect(),
        PastQuery::CreateBranch { name, from, lasts } => {
            files()?.tools().create_branch(caller, &name, from.as_deref(), lasts).map(nothing)?
        }
        PastQuery::DeleteBranch(name) => volume.writer()?.delete_branch(&name).map(nothing)?,
        PastQuery::Limits => limits(()),
        PastQuery::SetPolicy(policy) => volume.writer()?.set_policy(policy).map(limits)?,
        PastQuery::SetQuota(bytes) => {
            let _paused = asker.pause_clients()?;
            volume.writer()?.set_quota(bytes).map(limits)?
        }
        PastQuery::SetHistory { path, off, glob } => {
            vec![Reply::Switched(files()?.tools().set_history(caller, &path, off, glob.as_deref())?)]
        }
        PastQuery::Forget { path, keeps_present, passphrase } => {
            // Being at a mounted volume's keyboard must not be enough to erase its past.
            volume.log().slot_of(&passphrase)?;
            let _paused = asker.pause_clients()?;
            vec![Reply::Forgotten(files()?.erase(caller, &path, keeps_present, progress)?)]
        }
        PastQuery::Collect { dry_run, trusts_clock } => {
            if trusts_clock {
                volume.writer()?.trust_clock()?;
            }
            vec![Reply::Collected(if dry_run {
                volume.estimate_collection()?
            } else {
                volume.writer()?.collect(progress)?
            })]
        }
        PastQuery::SpaceUse { path } => vec![Reply::SpaceUse(files()?.space_use(caller, &path)?)],
    };
    answers.into_iter().all(replies);
    Ok(())
}
