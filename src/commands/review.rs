//! `annal review`.

use annal_api::text::printable;
use annal_api::{Failure, Result, commands as api};
use annal_volume::Finding;
use serde_json::json;

use super::Answer;
use crate::cli::{DiffForm, Global, Review};
use crate::notes::Listener;
use crate::output::{say, warn, with_path};
use crate::patches::{Statistics, show_patch};
use crate::target::Target;
use crate::terminal::{Style, paint};

const SHORT_ID: usize = 10;

pub fn run(flags: &Global, review: &Review) -> Result<Answer> {
    let (target, path) = Target::tree(flags, review.named.target())?;
    crate::terminal::use_pager();
    show(flags, &target, (path, review.named.name()?), &review.form)
}

pub fn show(
    flags: &Global,
    target: &Target,
    (path, branch): (Vec<u8>, String),
    form: &DiffForm,
) -> Result<Answer> {
    let mut listener = Listener::new(flags, b".");
    let mut statistics = Statistics::default();
    let command = api::Review {
        path,
        branch,
        exclude: form.exclude.clone(),
        with_patches: form.needs_patches(flags),
    };
    target.ask(command, |finding| match finding {
        Finding::Note(note) => listener.hear(note),
        Finding::Patch(patch) => {
            listener.has_differences = true;
            if form.stat {
                statistics.add(flags, &listener, &patch);
            } else {
                show_patch(flags, &listener, patch);
            }
        }
        Finding::Commit {
            repository,
            id,
            subject,
        } if flags.json => {
            let object = json!({ "commit": id, "subject": subject });
            say(with_path(
                object,
                "repository",
                &listener.relative(&repository),
            ));
        }
        Finding::Commit { id, subject, .. } => {
            let id = printable(&id.as_bytes()[..id.len().min(SHORT_ID)]);
            let subject = printable(subject.as_bytes());
            if form.name_status {
                warn(&format!("commit {id} {subject}"));
            } else {
                say(format!(
                    "{} {subject}",
                    paint(Style::Name, format!("commit {id}"))
                ));
            }
        }
    })?;
    statistics.show();
    if listener.has_unreadable {
        return Err(Failure::new(
            "not everything could be read",
            "ask an admin to review it",
        ));
    }
    Ok(if listener.has_differences {
        Answer::No
    } else {
        Answer::Yes
    })
}

/// What a branch has that is not merged, in a few words. `None` if it has nothing.
pub fn summary(target: &Target, branch: &str) -> Result<Option<String>> {
    let command = api::Review {
        path: Vec::new(),
        branch: branch.into(),
        exclude: Vec::new(),
        with_patches: false,
    };
    let mut outcome = annal_volume::Outcome::default();
    let mut commits = 0;
    let mut others = 0;
    target.ask(command, |finding| match finding {
        Finding::Note(annal_volume::Note::Differs(difference)) => outcome.count(&difference),
        Finding::Commit { .. } => commits += 1,
        Finding::Note(_) | Finding::Patch(_) => others += 1,
    })?;
    let counts = [
        outcome.added,
        outcome.modified,
        outcome.deleted,
        outcome.renamed,
    ];
    let parts = [
        Some(crate::notes::describe_counts(counts)).filter(|counts| !counts.is_empty()),
        (commits > 0).then(|| crate::units::count(commits, "commit")),
        (others > 0).then(|| format!("{others} that no merge takes")),
    ];
    let parts: Vec<String> = parts.into_iter().flatten().collect();
    Ok((!parts.is_empty()).then(|| parts.join(", ")))
}
