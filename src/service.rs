//! Answering a query, in a daemon or in the command's own process.

use annal_fs::Caller;
use annal_volume::Files;

use crate::control::{Query, Replies, Reply};
use crate::failure::Result;

pub fn answer(files: &Files, caller: &Caller, query: Query, replies: Replies) -> Result<()> {
    let volume = files.volume();
    match query {
        Query::Status => replies(Reply::Status(volume.status())),
        Query::Versions { path } => {
            files.versions(caller, &path)?.into_iter().rev().all(|version| replies(Reply::Version(version)))
        }
        Query::Check { repair } => {
            let report = volume.check(repair, &mut |done, total| replies(Reply::Progress { done, total }))?;
            replies(Reply::Report(report))
        }
    };
    Ok(())
}
