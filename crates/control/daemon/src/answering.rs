//! The steps that every command takes: its permission, its paths, its handler and the audit.

use std::collections::HashSet;

use annal_api::{
    AnyCommand, Audit, Command, Concern, Failure, Message, Needs, Notice, Outbox, Reply, Result,
    Sink, Viewer, commands,
};
use annal_volume::{AuditResult, AuditSubject};

use crate::{Context, Replies, permission};

const MAX_PATH_BYTES: usize = 4096;

/// What a command does.
pub trait Handle: Command {
    /// The caller has its permission, and its paths start at the volume's root.
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()>;
}

macro_rules! define_dispatch {
    ($($command:ident,)*) => {
        /// For a command that has come over a socket.
        pub(crate) fn dispatch(context: &Context, command: AnyCommand, outbox: &mut Outbox) -> Result<()> {
            match command {
                $(AnyCommand::$command(command) => {
                    answer::<commands::$command>(context, command, &mut |message| outbox.send(message))
                })*
            }
        }
    };
}

annal_api::with_commands!(define_dispatch);

pub fn answer<C: Handle>(context: &Context, mut command: C, sink: Sink<C::Reply>) -> Result<()> {
    let needs = command.needs();
    if let Err(refusal) = permission::require(context, command.permission()) {
        match &context.visit {
            Some(visit) => visit.visitor.note_refusal(command.name(), None),
            None => Record::new(context, command.name(), command.audit())
                .write(context, AuditResult::Refused)?,
        }
        return Err(refusal);
    }
    let viewer = permission::viewer(context)?;
    for path in command.paths() {
        *path = from_root(viewer.as_ref(), path)?;
    }
    let record = Record::new(context, command.name(), command.audit());

    let mut named = HashSet::new();
    let mut tell = |message: Message<C::Reply>| {
        // A long answer stops when its reader is removed, the token ends, or the volume is handed
        // over.
        if viewer.is_some() && require_audience(context, needs).is_err() {
            return false;
        }
        let Message::Reply(mut reply) = message else {
            return sink(message);
        };
        if let Some(viewer) = &viewer {
            let Some(shown) = reply.shown_to(viewer) else {
                return true;
            };
            reply = shown;
        }
        if let Some(user) = reply.user()
            && named.insert(user)
        {
            sink(Message::Notice(Notice::Name(user, context.name_of(user))));
        }
        sink(Message::Reply(reply))
    };
    let replies = Replies::new(&mut tell);
    let answered = await_clients(context, needs).and_then(|()| {
        let handle = || command.handle(context, &replies);
        if context.has_daemon() {
            context.volume.log().env().in_background(handle)
        } else {
            handle()
        }
    });

    let has_failed = answered.is_err() || replies.has_failed();
    let recorded = record.write(
        context,
        if has_failed {
            AuditResult::Failed
        } else {
            AuditResult::Ok
        },
    );
    if viewer.is_some() && !needs.writes {
        // What has been cut short must not pass for whole.
        context.require_welcome()?;
    }
    answered.and(recorded)
}

/// Whoever has changed something must hear of it, even if the volume has been handed over since.
fn require_audience(context: &Context, needs: Needs) -> Result<()> {
    if needs.writes && context.is_welcome() {
        Ok(())
    } else {
        context.require_welcome()
    }
}

/// Returns once the changes that clients have queued have arrived, if the command could see them.
fn await_clients(context: &Context, needs: Needs) -> Result<()> {
    if let Some(served) = context.served
        && needs.concern >= Concern::Names
    {
        served.drain();
        context.require_welcome()?;
    }
    Ok(())
}

/// A path as it was given, in the one form that the volume takes.
fn from_root(viewer: Option<&Viewer>, given: &[u8]) -> Result<Vec<u8>> {
    if viewer.is_some() && given.len() > MAX_PATH_BYTES {
        return Err(Failure::new(
            format!("a path has at most {MAX_PATH_BYTES} bytes"),
            "name a folder above it",
        ));
    }
    let mut path = viewer.map_or(Vec::new(), |viewer| viewer.root.clone());
    for name in given
        .split(|byte| *byte == b'/')
        .filter(|name| !name.is_empty())
    {
        path.push(b'/');
        path.extend_from_slice(name);
    }
    Ok(path)
}

/// What the audit will say of a command. It is made first, since the command may remove what it is
/// about.
struct Record {
    name: &'static str,
    audit: Audit,
    subject: Option<AuditSubject>,
}

impl Record {
    fn new(context: &Context, name: &'static str, audit: Audit) -> Self {
        let about = match &audit {
            Audit::Never | Audit::IfItFails => None,
            Audit::Always { about, .. } | Audit::Durably { about, .. } => about.as_ref(),
        };
        let subject = about.and_then(|path| context.files().ok()?.sharing().place_of(path));
        Self {
            name,
            audit,
            subject,
        }
    }

    fn write(self, context: &Context, result: AuditResult) -> Result<()> {
        let is_ok = result == AuditResult::Ok;
        let detail = match &self.audit {
            Audit::Never => return Ok(()),
            Audit::IfItFails if is_ok => return Ok(()),
            Audit::IfItFails => "",
            Audit::Always { detail, .. } | Audit::Durably { detail, .. } => detail,
        };
        // The failures of a client who is not an admin are recorded at a limited rate, as refusals.
        if let Some(visit) = &context.visit
            && !is_ok
            && !context.caller.is_root()
        {
            visit.visitor.note_refusal(self.name, None);
            return Ok(());
        }
        context.volume.team().note_command(
            result,
            context.author(),
            (self.name, detail),
            self.subject,
        );
        if is_ok && matches!(self.audit, Audit::Durably { .. }) {
            context.volume.sync()?;
        }
        Ok(())
    }
}
