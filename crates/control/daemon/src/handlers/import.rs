//! Reading a folder or a tar into a volume.

use std::path::PathBuf;

use annal_api::commands::{ChangeReply, Import};
use annal_api::remote::upload::{Arriving, stamp_of};
use annal_api::{Failure, Notice, Result, source};
use annal_volume::{Exported, Files, Notes, Outcome};

use super::changing::report;
use crate::{Context, Handle, Replies};

const STAMPS_PER_NOTICE: usize = 8192;

impl Handle for Import {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let files = context.files()?;
        let import = |notes: Notes| match &context.visit {
            // The source that a visitor names is on their machine, and must never be looked for on
            // this one.
            Some(visit) => {
                let Some(receiver) = &visit.receiver else {
                    return Err(Failure::new(
                        "there is nothing to import from",
                        "use `annal import`",
                    ));
                };
                send_stamps(context, &files, &self.path, replies);
                let is_welcome = || context.is_welcome();
                let receiver = &mut receiver.borrow_mut();
                let source = &mut Arriving::new(receiver, &is_welcome);
                Ok(files.tools().import(
                    &context.caller,
                    source,
                    &self.path,
                    &self.selection,
                    notes,
                )?)
            }
            None => import_from_here(context, &files, &self, notes),
        };
        let imported = report(replies, |notes| {
            let began = context.volume.log().env().wall();
            let outcome = import(notes)?;
            if !self.selection.dry_run {
                let trashed = files.tools().record_import(
                    &context.caller,
                    began,
                    &outcome,
                    context.authority(&self.proof),
                )?;
                context.tell_of_trash(trashed, replies)?;
            }
            Ok(outcome)
        });
        // A volume that only ever takes backups has no other time to collect.
        if !context.has_daemon()
            && !self.selection.dry_run
            && let Ok(writer) = context.volume.writer()
            && let Err(error) = writer.collect_if_due()
        {
            replies.send(ChangeReply::NothingFreed(error.to_string()));
        }
        imported
    }
}

fn import_from_here(
    context: &Context,
    files: &Files,
    import: &Import,
    notes: Notes,
) -> Result<Outcome> {
    let mut own: Vec<PathBuf> = context
        .mounts
        .iter()
        .map(|(point, _)| point.clone())
        .collect();
    source::require_outside(&import.source, own.iter().map(PathBuf::as_path))?;
    own.extend(
        context
            .volume
            .log()
            .stores()
            .into_iter()
            .map(|store| PathBuf::from(store.location)),
    );
    own.push(context.state_root.to_owned());
    source::read(&import.source, &own, notes, |members, notes| {
        Ok(files.tools().import(
            &context.caller,
            members,
            &import.path,
            &import.selection,
            notes,
        )?)
    })
}

/// Tells the client which files it need not send.
fn send_stamps(context: &Context, files: &Files, path: &[u8], replies: &Replies<ChangeReply>) {
    let mut stamps = Vec::new();
    let accept = &mut |exported: Exported| {
        stamps.extend(stamp_of(&exported.member));
        if stamps.len() < STAMPS_PER_NOTICE {
            return Ok(true);
        }
        Ok(replies.notice(Notice::Stamps {
            stamps: std::mem::take(&mut stamps),
            is_last: false,
        }))
    };
    // After an error it sends more than it had to, and nothing is lost.
    let _ = files
        .tools()
        .export(&context.caller, path, accept, &mut |_| true);
    replies.notice(Notice::Stamps {
        stamps,
        is_last: true,
    });
}
