//! `annal run` and `annal bisect`.

pub mod bisect;
mod job;
mod sweep;

use std::io::{IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use annal_api::{Failure, Result, commands as api};
use annal_sandbox::End;
use annal_volume::{JobStart, Outcome, Selection};
use serde_json::json;

use self::job::{Job, Site};
use super::restore::{Done, change_and_report};
use super::{Answer, review};
use crate::cli::{DiffForm, Global, Run};
use crate::output::{quoted, say, warn};

/// As `timeout` has it.
const TIMED_OUT: u8 = 124;

/// What becomes of a job's branch.
#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Fate {
    Kept,
    Discarded,
    Left,
    /// It was to be kept, and is left.
    Conflicts,
}

pub fn run(flags: &Global, run: &Run) -> Result<Answer> {
    let site = Site::new(flags, &run.limits, ".".as_ref())?;
    if !run.each.is_empty() {
        return sweep::run(flags, run, &site);
    }
    let words = run.limits.words.clone();
    let name = run
        .name
        .clone()
        .unwrap_or_else(|| name_for(Path::new(&words[0])));
    let job = site.begin(name, None, true)?;
    let end = site.run(&job, words, true)?;
    leave_output(flags)?;
    let wanted = match end {
        End::NotStarted(status) => return Ok(Answer::Status(status)),
        _ if run.keep || run.discard => wanted_by_flags(run, end),
        _ => choose(flags, run, &site, &job)?,
    };
    if end == End::TimedOut {
        warn("The job was ended at its timeout.");
    }
    let fate = settle(flags, &site, &job, end, wanted)?;
    if flags.json {
        say(json!({ "branch": job.branch, "status": status_of(end), "fate": fate }));
    } else if matches!(fate, Fate::Left | Fate::Conflicts) {
        let both = format!(
            "{} {}",
            quoted(site.mount.point.as_os_str().as_bytes()),
            quoted(job.branch.as_bytes())
        );
        warn(&format!(
            "Its work is on the branch {}. To see it, keep it or drop it:\n  annal review {both}\n  annal merge {both}\n  annal branch delete {both}",
            quoted(job.branch.as_bytes())
        ));
    }
    match end {
        End::Signalled(signal) => annal_sandbox::die_of(signal),
        End::Exited(0) if fate == Fate::Conflicts || (run.keep && fate == Fate::Left) => {
            Ok(Answer::No)
        }
        _ => Ok(Answer::Status(status_of(end))),
    }
}

/// Such as `npm-4821`.
fn name_for(program: &Path) -> String {
    let name = program.file_stem().unwrap_or_default().to_string_lossy();
    let name: String = name
        .chars()
        .filter(|letter| letter.is_alphanumeric())
        .take(24)
        .collect();
    let number = u32::from_le_bytes(annal_env::Env::system().random()) >> 8;
    format!(
        "{}-{number:06x}",
        if name.starts_with(char::is_alphabetic) {
            &name
        } else {
            "job"
        }
    )
}

/// The output is the command's, so all that annal says from here on goes with the errors.
fn leave_output(flags: &Global) -> Result<()> {
    if flags.json {
        return Ok(());
    }
    rustix::stdio::dup2_stdout(std::io::stderr())
        .map_err(|errno| Failure::at("standard error", errno.into()))
}

/// As a shell would give it.
fn status_of(end: End) -> u8 {
    match end {
        End::Exited(status) | End::NotStarted(status) => status,
        End::Signalled(signal) => 128 + signal as u8,
        End::TimedOut => TIMED_OUT,
        End::Orphaned => 2,
    }
}

/// A command that has been asked to end may exit with 0 and leave its work half done.
fn has_succeeded(end: End) -> bool {
    end == End::Exited(0) && annal_sandbox::interruption().is_none()
}

fn wanted_by_flags(run: &Run, end: End) -> Fate {
    if run.discard {
        Fate::Discarded
    } else if run.keep && has_succeeded(end) {
        Fate::Kept
    } else {
        Fate::Left
    }
}

/// Asks, if there is a terminal. A branch that nobody has named and that has nothing is not left.
fn choose(flags: &Global, run: &Run, site: &Site, job: &Job) -> Result<Fate> {
    let asks = std::io::stdin().is_terminal()
        && std::io::stderr().is_terminal()
        && !flags.json
        && !flags.yes;
    if !asks && run.name.is_some() {
        return Ok(Fate::Left);
    }
    let target = site.target();
    let Some(summary) = review::summary(&target, &job.branch)? else {
        warn("The job has changed nothing.");
        let is_disposable = run.name.is_none() && job.start == JobStart::NewBranch;
        return Ok(if is_disposable {
            Fate::Discarded
        } else {
            Fate::Left
        });
    };
    if !asks {
        return Ok(Fate::Left);
    }
    warn(&format!("The job's branch has {summary}."));
    loop {
        // Nothing that the job has had the terminal type may pass for the answer.
        let _ = rustix::termios::tcflush(std::io::stdin(), rustix::termios::QueueSelector::IFlush);
        let mut answer = String::new();
        let _ = write!(
            std::io::stderr(),
            "Keep, discard or leave it, or see the files or the patch? [k/d/L/f/p] "
        )
        .and_then(|()| std::io::stdin().read_line(&mut answer));
        let stat = match answer.trim().to_lowercase().as_str() {
            "k" | "keep" => return Ok(Fate::Kept),
            "d" | "discard" => return Ok(Fate::Discarded),
            "" | "l" | "leave" => return Ok(Fate::Left),
            "f" | "files" => true,
            "p" | "patch" => false,
            _ => continue,
        };
        let form = DiffForm {
            stat,
            name_status: false,
            exclude: Vec::new(),
        };
        review::show(flags, &target, (Vec::new(), job.branch.clone()), &form)?;
    }
}

/// Does what is wanted with a job's branch, and returns what it has done.
fn settle(flags: &Global, site: &Site, job: &Job, end: End, wanted: Fate) -> Result<Fate> {
    let leave = || site.leave(job, has_succeeded(end));
    match wanted {
        Fate::Left | Fate::Conflicts => leave()?,
        Fate::Discarded => site.discard(job, false)?,
        Fate::Kept => match merge(flags, site, job) {
            // What the merge has not brought is then in the trash for a week.
            Ok(outcome) if outcome.conflicts == 0 => site.discard(job, outcome.skipped > 0)?,
            Ok(_) => return leave().map(|()| Fate::Conflicts),
            Err(failure) => return leave().and(Err(failure)),
        },
    }
    Ok(wanted)
}

fn merge(flags: &Global, site: &Site, job: &Job) -> Result<Outcome> {
    let selection = Selection::default();
    let merge = api::Merge {
        path: Vec::new(),
        branch: job.branch.clone(),
        prefer: None,
        selection: selection.clone(),
    };
    change_and_report(flags, &site.target(), merge, &selection, Done::Merged)
        .map(|changed| changed.outcome)
        .map_err(|failure| failure.during(format!("cannot merge {}, which is left", job.branch)))
}
