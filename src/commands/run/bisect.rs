//! `annal bisect`.
//!
//! It first looks among the ends of actions, since a tree in the middle of one is often broken for
//! other reasons, and then among the changes of the action that it has found.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use annal_api::commands::{Log, LogFilter, LogForm, LogReply};
use annal_api::{Failure, Result};
use annal_sandbox::End;
use annal_volume::Attribution;
use serde_json::json;

use super::job::Site;
use super::name_for;
use crate::cli::{Bisect, Global};
use crate::output::{announce, local_time, quoted, say, show_program, with_attribution};
use crate::target::Target;
use crate::terminal::show_path;

/// As for `git bisect run`.
const CANNOT_JUDGE: u8 = 125;

/// The moment just after a change.
#[derive(Clone)]
struct Point {
    moment: String,
    time: i64,
    by: Attribution,
    path: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Good,
    Bad,
    Unknown,
}

struct Search<'a> {
    flags: &'a Global,
    bisect: &'a Bisect,
    site: Site<'a>,
}

pub fn run(flags: &Global, bisect: &Bisect) -> Result<()> {
    let typed = bisect.good.as_bytes();
    let at = typed.windows(2).rposition(|pair| pair == b"@@");
    let parts = at.and_then(|at| Some((&typed[..at], std::str::from_utf8(&typed[at + 2..]).ok()?)));
    let (path, good) = parts.filter(|(_, good)| !good.is_empty()).ok_or_else(|| {
        Failure::new(
            "it needs a moment when all was well",
            "write it after the path, as in .@@yesterday",
        )
    })?;
    let path = Path::new(OsStr::from_bytes(if path.is_empty() { b"." } else { path }));
    let search = Search {
        flags,
        bisect,
        site: Site::new(flags, &bisect.limits, path)?,
    };
    let (target, inside) = Target::path(flags, path.as_os_str())?;
    let points = changes_since(&target, inside, good)?;
    let Some(last) = points.last() else {
        return Err(Failure::new(
            format!("nothing has changed there since {good}"),
            "name an earlier moment, or a folder above",
        ));
    };
    if search.judge(good)? != Verdict::Good {
        let hint =
            "name an earlier moment; folders without history are empty at any but a snapshot";
        return Err(Failure::new(
            format!("the command does not succeed at {good}"),
            hint,
        ));
    } else if search.judge(&last.moment)? != Verdict::Bad {
        let hint = "if it fails now, the cause is outside that path";
        return Err(Failure::new(
            "the command does not fail after the last change there",
            hint,
        ));
    }
    let ends_an_action = |at: &usize| {
        points[*at].by.action.is_none() || points[*at].by.action != points[at + 1].by.action
    };
    let mut bounds = (None, points.len() - 1);
    let mut unknown = Vec::new();
    search.narrow(
        &points,
        (0..bounds.1).filter(ends_an_action).collect(),
        &mut bounds,
        &mut unknown,
    )?;
    let between = bounds.0.map_or(0, |good| good + 1)..bounds.1;
    search.narrow(
        &points,
        between.filter(|at| !unknown.contains(at)).collect(),
        &mut bounds,
        &mut unknown,
    )?;

    let last_good = bounds.0.map_or(good, |at| &points[at].moment);
    let unjudged = bounds.1 - bounds.0.map_or(0, |good| good + 1);
    report(flags, &target, last_good, &points[bounds.1], unjudged);
    Ok(())
}

/// Oldest first.
fn changes_since(target: &Target, path: Vec<u8>, good: &str) -> Result<Vec<Point>> {
    let log = Log {
        path,
        form: LogForm::Changes,
        filter: LogFilter {
            since: Some(good.into()),
            ..LogFilter::default()
        },
        ..Log::default()
    };
    let mut points = Vec::new();
    target.ask(log, |reply| match reply {
        LogReply::Change(change) => points.push(Point {
            moment: change.moment,
            time: change.time,
            by: change.by,
            path: change.path,
        }),
        LogReply::Version(version) => points.push(Point {
            moment: format!("={}", version.moment),
            time: version.time,
            by: version.by,
            path: version.path.unwrap_or_default(),
        }),
        _ => {}
    })?;
    points.reverse();
    points.dedup_by(|later, earlier| later.moment == earlier.moment);
    Ok(points)
}

impl Search<'_> {
    fn judge(&self, moment: &str) -> Result<Verdict> {
        let site = &self.site;
        let job = site.begin(name_for("bisect".as_ref()), Some(moment.into()), true)?;
        let end = site.run(&job, self.bisect.limits.words.clone(), false)?;
        if !matches!(end, End::NotStarted(_)) {
            site.discard(&job, false)?;
        }
        if let Some(signal) = annal_sandbox::interruption() {
            annal_sandbox::die_of(signal);
        }
        let (verdict, word) = match end {
            End::Exited(0) => (Verdict::Good, "good"),
            End::Exited(CANNOT_JUDGE) => (Verdict::Unknown, "cannot be judged"),
            _ => (Verdict::Bad, "bad"),
        };
        announce(self.flags, &format!("@@{moment}: {word}"));
        Ok(verdict)
    }

    /// `bounds` are the last point that is known to be good, and the first that is bad.
    fn narrow(
        &self,
        points: &[Point],
        mut open: Vec<usize>,
        bounds: &mut (Option<usize>, usize),
        unknown: &mut Vec<usize>,
    ) -> Result<()> {
        while !open.is_empty() {
            let at = open.remove(open.len() / 2);
            match self.judge(&points[at].moment)? {
                Verdict::Good => bounds.0 = Some(at),
                Verdict::Bad => bounds.1 = at,
                Verdict::Unknown => unknown.push(at),
            }
            open.retain(|other| Some(*other) > bounds.0 && *other < bounds.1);
        }
        Ok(())
    }
}

fn report(flags: &Global, target: &Target, last_good: &str, bad: &Point, unjudged: usize) {
    if flags.json {
        let object =
            json!({ "last_good": last_good, "first_bad": bad.moment, "unjudged": unjudged });
        return say(with_attribution(object, &bad.by));
    }
    let action = bad.by.action.map_or(String::new(), |id| format!(" ({id})"));
    say(format!(
        "It fails from the change to {} by {}{action}, at {}.",
        show_path(&target.show_whole(&bad.path)),
        show_program(bad.by.program.as_deref()),
        local_time(bad.time)
    ));
    if unjudged > 0 {
        say(format!(
            "The {} before it could not be judged.",
            crate::units::count(unjudged as u64, "change")
        ));
    }
    let root = target.show(b"");
    let [good, first] = [last_good, &bad.moment]
        .map(|moment| quoted(&[&root[..], b"/.@@", moment.as_bytes()].concat()));
    say(format!("To see that:\n  annal diff {good} {first}"));
}
