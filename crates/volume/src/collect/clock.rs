//! Noticing that the clock is wrong, so that it expires nothing.

use std::time::Duration;

use annal_env::WallNanos;
use jiff::Timestamp;

use super::SECOND;
use crate::catalog::Doubt;
use crate::rows::Seq;
use crate::{Result, Volume};

const DAY: WallNanos = 86_400 * SECOND;
/// How far the clock may be set while the volume is open.
const SLACK: WallNanos = 600 * SECOND;
/// How long a volume may have been closed. A longer gap cannot be told from a jump.
const LONGEST_ABSENCE: WallNanos = 9 * DAY;
/// A jump ahead by less than this is believed once the clock has kept to it for a day.
const LONGEST_BELIEVED: WallNanos = 366 * DAY;

/// The last time that was believed.
#[derive(Default)]
pub(super) struct Anchor(Option<Believed>);

#[derive(Clone, Copy)]
struct Believed {
    time: WallNanos,
    uptime: Duration,
    /// How much later than expected the next may be.
    slack: WallNanos,
    seq: Seq,
}

impl Volume {
    /// Pauses retention after a jump, and resumes it once the time is plausible again.
    pub(crate) fn watch_clock(&self) -> Result<()> {
        self.judge_clock(false)
    }

    /// Takes the time to be right, whatever it has done.
    pub fn trust_clock(&self) -> Result<()> {
        self.judge_clock(true)
    }

    fn judge_clock(&self, is_vouched_for: bool) -> Result<()> {
        let (env, mut state) = (self.engine.log.env(), self.state.lock());
        let (now, uptime, seq, mut anchor) =
            (env.wall(), env.uptime(), state.counters.seq, self.collector.clock.lock());
        let catalog = self.catalog.read();
        let (doubt, seen) = (catalog.kept.doubt, catalog.kept.seen);
        drop(catalog);
        let stored = doubt.map_or(seen, |doubt| doubt.expected);
        let last = *anchor.0.get_or_insert(Believed { time: stored, uptime, slack: LONGEST_ABSENCE, seq });
        let expected = last.time.saturating_add((uptime - last.uptime).as_nanos() as WallNanos);
        let has_kept_to_it = |doubt: Doubt| {
            (0..LONGEST_BELIEVED).contains(&doubt.found.saturating_sub(doubt.expected))
                && (DAY..LONGEST_BELIEVED).contains(&now.saturating_sub(doubt.found))
        };
        let is_plausible = is_vouched_for
            || seen == 0
            || (-SLACK..=last.slack).contains(&now.saturating_sub(expected))
            || doubt.is_some_and(has_kept_to_it);
        if is_plausible {
            anchor.0 = Some(Believed { time: now, uptime, slack: SLACK, seq });
        }
        if is_plausible == doubt.is_none() && (!is_plausible || now.abs_diff(seen) < DAY as u64) {
            return Ok(());
        }
        state.seal();
        self.edit_catalog(|catalog| {
            catalog.change_kept(|kept| match kept.doubt.take() {
                _ if !is_plausible => kept.doubt = Some(Doubt { after: last.seq, expected, found: now }),
                doubt => {
                    kept.redated.extend(doubt.map(|doubt| (doubt.after, seq, now)));
                    // A time that was once believed may have been far ahead.
                    (kept.seen, kept.horizon_time, kept.collected) =
                        (now, kept.horizon_time.min(now), if seen == 0 { now } else { kept.collected.min(now) });
                }
            });
            Ok(())
        })
    }

    pub(crate) fn retention_pause(&self) -> Option<String> {
        let show =
            |time: WallNanos| Timestamp::from_nanosecond(time.into()).unwrap_or_default().strftime("%Y-%m-%dT%H:%MZ");
        let Doubt { expected, found, .. } = self.catalog.read().kept.doubt?;
        Some(format!(
            "the clock jumped from {} to {}; set it right, or if it is, run `annal gc --trust-clock`",
            show(expected),
            show(found)
        ))
    }
}
