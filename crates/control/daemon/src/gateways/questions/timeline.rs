//! How much changed when, and the change before or after a moment.

use annal_api::commands::{Diff, DiffReply, Find, Found, Log, LogFilter, LogReply};
use annal_volume::{ActionInfo, Note};
use annal_web::Parameters;
use serde_json::json;

use super::past::{actions_below, spell};
use super::{Entrance, Lines, Result, spot};

const MAX_BARS: i64 = 120;
/// A bar is no taller for more.
const CHANGES_PER_BAR: usize = 2000;
const MILLISECOND: i64 = 1_000_000;

/// A folder through time.
struct Folder<'a> {
    entrance: &'a Entrance,
    path: Vec<u8>,
}

impl Folder<'_> {
    fn at(&self, time: i64) -> Vec<u8> {
        [b"/.@@", spell(time).as_bytes(), &self.path].concat()
    }

    /// How many names differ, up to `most`. A diff counts only what the user may see, and costs the
    /// same in a thinned past.
    fn count_changes(&self, from: i64, to: i64, most: usize) -> usize {
        let mut changes = 0;
        let diff = Diff {
            old: self.at(from),
            new: Some(spot(self.at(to))),
            exclude: Vec::new(),
            with_patches: false,
        };
        let compared = self.entrance.ask(diff, |reply| {
            changes += usize::from(matches!(reply, DiffReply::Note(Note::Differs(_))));
            changes < most
        });
        if compared.is_ok() {
            return changes;
        }
        // If the folder is there at only one end, all that it holds has come or gone.
        for time in [to, from] {
            let find = Find {
                path: self.at(time),
                pattern: annal_matcher::Query {
                    patterns: vec![b"*".into()],
                    syntax: annal_matcher::Syntax::Glob,
                    ..Default::default()
                },
                history: false,
            };
            let listed = self.entrance.ask(find, |Found(found)| {
                changes += found.len();
                changes < most
            });
            if listed.is_ok() {
                break;
            }
        }
        changes
    }

    /// The time nearest to `at`, on the way to `far`, at which it differs from then. This serves
    /// where actions have been thinned.
    fn bisect(&self, at: i64, mut far: i64) -> Option<i64> {
        let differs = |other: i64| self.count_changes(at.min(other), at.max(other), 1) > 0;
        if !differs(far) {
            return None;
        }
        let mut near = at;
        while near.abs_diff(far) > MILLISECOND as u64 {
            let middle = near.midpoint(far);
            *(if differs(middle) { &mut far } else { &mut near }) = middle;
        }
        Some(far)
    }

    /// Offers those that overlap a time, newest first.
    fn actions(
        &self,
        from: i64,
        to: i64,
        mut accept: impl FnMut(ActionInfo) -> bool,
    ) -> Result<()> {
        let log = Log {
            filter: LogFilter {
                since: Some(spell(from)),
                until: Some(spell(to)),
                ..LogFilter::default()
            },
            ..actions_below(self.path.clone(), u64::MAX)
        };
        self.entrance.ask(log, |reply| match reply {
            LogReply::Action(action) => accept(action),
            _ => true,
        })
    }

    /// The end of the change before the last one that `at` shows.
    fn previous(&self, at: i64, born: i64) -> Result<Option<i64>> {
        let mut found = Vec::new();
        self.actions(0, at, |action| {
            found.push(action);
            found.len() < 2
        })?;
        Ok(match &found[..] {
            [] => self.bisect(at, born.min(at)),
            [last, before] if before.time < last.began => Some(before.time),
            [last, ..] => Some(last.began - 1),
        })
    }

    /// The end of the first change that `at` does not show.
    fn next(&self, at: i64, now: i64) -> Result<Option<i64>> {
        let mut first: Option<ActionInfo> = None;
        // Actions are listed newest first, so a short span is tried first.
        let mut span = 1000 * MILLISECOND;
        let mut until = at;
        while first.is_none() && until < now {
            until = at.saturating_add(span);
            span = span.saturating_mul(8);
            self.actions(at + 1, until, |action| {
                if first.as_ref().is_none_or(|first| action.time < first.time) {
                    first = Some(action);
                }
                true
            })?;
        }
        let before_first = first.as_ref().map_or(now, |first| first.began - 1);
        Ok(self
            .bisect(at, before_first.max(at))
            .or(first.map(|first| first.time)))
    }
}

fn nanos(parameters: &Parameters, name: &str) -> Result<i64> {
    Ok(parameters.number::<i64>(name)?.clamp(0, 1 << 42) * MILLISECOND)
}

/// For each of some spans, newest first.
pub fn bars(entrance: &Entrance, parameters: &Parameters, lines: Lines) -> Result<()> {
    let path = parameters.path("path")?;
    let folder = Folder { entrance, path };
    let from = nanos(parameters, "from")?;
    let bars = parameters.number::<i64>("bars")?.clamp(1, MAX_BARS);
    let width = (nanos(parameters, "to")? - from) / bars;
    for bar in (0..bars).rev() {
        let start = from + width * bar;
        let changes = folder.count_changes(start, start + width, CHANGES_PER_BAR);
        if !lines(json!({ "bar": bar, "changes": changes })) {
            break;
        }
    }
    Ok(())
}

/// It gives no line if there is no further change.
pub fn step(entrance: &Entrance, parameters: &Parameters, lines: Lines) -> Result<()> {
    let path = parameters.path("path")?;
    let folder = Folder { entrance, path };
    let now = annal_env::Env::system().wall();
    let typed = parameters
        .text("at")
        .and_then(|at| at.parse::<jiff::Timestamp>().ok());
    let at = typed.map_or(now, |at| at.as_nanosecond().clamp(0, now.into()) as i64);
    let found = match parameters.text("later") {
        Some(_) => folder.next(at, now)?,
        None => folder.previous(at, nanos(parameters, "born")?)?,
    };
    if let Some(time) = found {
        lines(json!({ "at": spell(time) }));
    }
    Ok(())
}
