//! `annal run --each`.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use annal_api::text::printable;
use annal_api::{Failure, Result};
use annal_sandbox::End;
use annal_volume::JobStart;
use serde_json::json;

use super::job::{Job, Site};
use super::{Fate, leave_output, merge, settle, status_of, wanted_by_flags};
use crate::cli::{Global, Run};
use crate::commands::Answer;
use crate::output::{say, warn};

const MAX_AT_ONCE: usize = 256;

struct Row {
    job: Job,
    end: End,
    /// `None` if it had succeeded before.
    took: Option<Duration>,
    fate: Fate,
}

pub fn run(flags: &Global, run: &Run, site: &Site) -> Result<Answer> {
    let values: Vec<&str> = run
        .each
        .iter()
        .map(|value| value.trim())
        .filter(|value| !value.is_empty())
        .collect();
    let mut seen = HashSet::new();
    if let Some(value) = values
        .iter()
        .find(|value| !seen.insert(branch_for(run, value)))
    {
        return Err(Failure::new(
            format!("{value:?} is given twice, or would have the branch of another value"),
            "each value has one branch",
        ));
    } else if values.is_empty() || run.jobs.get() > MAX_AT_ONCE {
        return Err(Failure::new(
            format!("it takes some values, and runs at most {MAX_AT_ONCE} at once"),
            "write --each A,B,C -j 2",
        ));
    }
    raise_file_limit();
    let next = AtomicUsize::new(0);
    let results = Mutex::new(Vec::new());
    let work = || {
        while annal_sandbox::interruption().is_none() {
            let at = next.fetch_add(1, Ordering::Relaxed);
            let Some(value) = values.get(at) else { break };
            let row = run_one(flags, run, site, value);
            results
                .lock()
                .expect("nothing panics with it")
                .push((at, row));
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..run.jobs.get().min(values.len()) {
            scope.spawn(work);
        }
    });
    let mut results = results.into_inner().expect("nothing panics with it");
    results.sort_by_key(|(at, _)| *at);
    leave_output(flags)?;

    let mut answer = Answer::Yes;
    let mut rows = Vec::new();
    for (at, row) in results {
        // They are merged in the order of their values, so that the result does not depend on luck.
        let row = row.and_then(|mut row| {
            if wanted_by_flags(run, row.end) == Fate::Kept {
                let has_conflicts = merge(flags, site, &row.job)?.conflicts > 0;
                row.fate = if has_conflicts {
                    Fate::Conflicts
                } else {
                    Fate::Kept
                };
            }
            Ok(row)
        });
        match row {
            Ok(row) => rows.push((values[at], row)),
            Err(failure) => {
                warn(
                    &failure
                        .during(format!("cannot run the job for {:?}", values[at]))
                        .to_string(),
                );
                answer = Answer::Failed;
            }
        }
    }
    // Until then, the branches tell the next run which values are done.
    let is_all_merged =
        rows.len() == values.len() && rows.iter().all(|(_, row)| row.fate == Fate::Kept);
    if is_all_merged {
        for (_, row) in &rows {
            site.discard(&row.job, true)?;
        }
    }
    let width = rows
        .iter()
        .map(|(_, row)| row.job.branch.chars().count())
        .max()
        .unwrap_or(0);
    for (value, row) in &rows {
        show(flags, value, row, width);
        if matches!(answer, Answer::Yes)
            && (row.end != End::Exited(0) || row.fate == Fate::Conflicts)
        {
            answer = Answer::No;
        }
    }
    annal_sandbox::interruption().map_or(Ok(answer), |signal| annal_sandbox::die_of(signal))
}

/// Each job that is running takes a few.
fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit
        .maximum
        .unwrap_or(u64::MAX)
        .min(16 * MAX_AT_ONCE as u64);
    let current = limit.current.map(|current| current.max(wanted));
    let _a_job_then_says_so = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
}

/// A value may be a path.
fn branch_for(run: &Run, value: &str) -> String {
    let name = run.name.as_deref().expect("--each requires it");
    format!("{name}-{}", value.replace('/', "_"))
}

fn run_one(flags: &Global, run: &Run, site: &Site, value: &str) -> Result<Row> {
    let job = site.begin(branch_for(run, value), None, false)?;
    let began = Instant::now();
    let (end, took) = if job.start == JobStart::Done {
        (End::Exited(0), None)
    } else {
        let words = run
            .limits
            .words
            .iter()
            .map(|word| with_value(word, value))
            .collect();
        let end = match (site.run(&job, words, false)?, annal_sandbox::interruption()) {
            (End::Exited(0), Some(signal)) => End::Signalled(signal),
            (end, _) => end,
        };
        (end, Some(began.elapsed()))
    };
    let fate = match (end, wanted_by_flags(run, end)) {
        (End::NotStarted(_), _) if job.start == JobStart::NewBranch => Fate::Discarded,
        (_, Fate::Kept) => settle(flags, site, &job, end, Fate::Left)?,
        (_, wanted) => settle(flags, site, &job, end, wanted)?,
    };
    Ok(Row {
        job,
        end,
        took,
        fate,
    })
}

fn with_value(word: &OsString, value: &str) -> OsString {
    let mut rest = word.as_bytes();
    let mut filled = Vec::new();
    while let Some(at) = rest.windows(2).position(|pair| pair == b"{}") {
        filled.extend(rest[..at].iter().chain(value.as_bytes()));
        rest = &rest[at + 2..];
    }
    filled.extend(rest);
    OsString::from_vec(filled)
}

fn show(flags: &Global, value: &str, row: &Row, width: usize) {
    let status = status_of(row.end);
    if flags.json {
        let seconds = row.took.map(|took| took.as_secs_f64());
        return say(
            json!({ "value": value, "branch": row.job.branch, "status": status, "fate": row.fate, "seconds": seconds }),
        );
    }
    let outcome = match row.end {
        End::Exited(0) => "succeeded".into(),
        End::TimedOut => "timed out".into(),
        _ => format!("failed ({status})"),
    };
    let took = row.took.map_or("earlier".into(), |took| {
        format!("{:.1} s", took.as_secs_f64())
    });
    let fate = match row.fate {
        Fate::Kept => "merged",
        Fate::Discarded => "discarded",
        Fate::Left => "left",
        Fate::Conflicts => "left, with conflicts",
    };
    say(format!(
        "{:<width$}  {outcome:<12}  {took:>9}  {fate}",
        printable(row.job.branch.as_bytes())
    ));
}
