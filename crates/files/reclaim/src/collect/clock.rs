//! Noticing that the clock is wrong, so that it expires nothing.

use annal_rows::{DAY, SECOND};
use std::time::Duration;

use annal_env::WallNanos;
use annal_rows::{Database, Doubt, Result, Seq};
use jiff::Timestamp;

use super::Collector;

/// How far the clock may be set while the volume is open.
const SLACK: WallNanos = 600 * SECOND;
/// The time that was last believed is stored this often.
const NOTE_EVERY: WallNanos = 3600 * SECOND;
/// A longer gap between two uses of a volume cannot be told from a jump of the clock.
const LONGEST_ABSENCE: WallNanos = DAY + NOTE_EVERY;
/// A jump ahead by less than this is believed once the clock has kept to it for a day.
const LONGEST_BELIEVED: WallNanos = 366 * DAY;

#[derive(Default)]
pub(super) struct Anchor {
    /// The last time that was believed.
    believed: Option<Believed>,
    /// The last reading of the clock, and the uptime then.
    read: Option<(WallNanos, Duration)>,
}

#[derive(Clone, Copy)]
struct Believed {
    time: WallNanos,
    uptime: Duration,
    /// How much later than expected the next may be.
    slack: WallNanos,
    seq: Seq,
}

impl Collector {
    /// Pauses retention after a jump, and resumes it once the time is plausible again.
    pub fn watch_clock(&self) -> Result<()> {
        self.judge_clock(false)
    }

    /// Takes the time to be right, whatever it has done.
    pub fn trust_clock(&self) -> Result<()> {
        self.judge_clock(true)
    }

    fn judge_clock(&self, is_vouched_for: bool) -> Result<()> {
        let env = self.db.env();

        let mut anchor = self.clock.lock();
        let now = env.wall();
        let uptime = env.uptime();
        let seq = self.db.newest();
        let catalog = self.db.catalog();
        let doubt = catalog.kept.doubt;
        let seen = catalog.kept.seen;
        drop(catalog);

        let advanced = |time: WallNanos, since: Duration| {
            time.saturating_add((uptime - since).as_nanos() as WallNanos)
        };
        let stored = doubt.map_or(seen, |doubt| doubt.expected);
        let last = *anchor.believed.get_or_insert(Believed {
            time: stored,
            uptime,
            slack: LONGEST_ABSENCE,
            seq,
        });
        let expected = advanced(last.time, last.uptime);
        let previous = anchor.read.replace((now, uptime));
        let has_just_jumped =
            previous.is_some_and(|(time, at)| now.abs_diff(advanced(time, at)) > SLACK as u64);
        let is_as_expected = (-SLACK..=last.slack).contains(&now.saturating_sub(expected));
        let course = doubt.map(|doubt| course(&doubt, now, has_just_jumped));

        let verdict = match (doubt, course) {
            (_, Some(Course::Confirmed)) => Verdict::Believed { was_wrong: false },
            (Some(doubt), Some(Course::Steady | Course::ConfirmedBeforeGap)) if is_vouched_for => {
                Verdict::Believed {
                    was_wrong: !doubt.is_ahead(),
                }
            }
            _ if is_vouched_for || seen == 0 || is_as_expected => Verdict::Believed {
                was_wrong: doubt.is_some(),
            },
            (_, Some(Course::Steady)) => return Ok(()),
            (Some(doubt), Some(Course::ConfirmedBeforeGap)) => {
                anchor.believed = Some(Believed {
                    time: doubt.found,
                    uptime,
                    slack: LONGEST_ABSENCE,
                    seq,
                });
                Verdict::Doubted(Doubt {
                    after: seq,
                    expected: doubt.found,
                    found: now,
                })
            }
            _ => Verdict::Doubted(Doubt {
                after: last.seq,
                expected,
                found: now,
            }),
        };
        if let Verdict::Believed { .. } = verdict {
            anchor.believed = Some(Believed {
                time: now,
                uptime,
                slack: SLACK,
                seq,
            });
            if doubt.is_none() && now.abs_diff(seen) < NOTE_EVERY as u64 {
                return Ok(());
            }
        }
        self.db.close_moment();
        self.db.edit_catalog(|catalog| {
            catalog.change_kept(|kept| match verdict {
                Verdict::Doubted(new) => {
                    // A clock that has left the time which it had jumped to dated the moments since
                    // then wrongly.
                    if let (Some(old), Some(Course::Left)) = (doubt, course) {
                        kept.redated
                            .push((old.after, seq, old.expected.max(now.min(old.found))));
                        kept.doubt = Some(Doubt { after: seq, ..new });
                    } else {
                        kept.doubt = Some(new);
                    }
                }
                Verdict::Believed { was_wrong } => {
                    if let Some(old) = kept.doubt.take().filter(|_| was_wrong) {
                        kept.redated.push((old.after, seq, now));
                    }
                    kept.seen = now;
                    // A time that was once believed may have been far ahead.
                    kept.horizon_time = kept.horizon_time.min(now);
                    kept.collected = if seen == 0 {
                        now
                    } else {
                        kept.collected.min(now)
                    };
                }
            });
            Ok(())
        })
    }
}

/// What a clock that is in doubt has done since.
#[derive(Clone, Copy)]
enum Course {
    /// It keeps to its new time, which is not proved by that yet.
    Steady,
    /// It has kept to it for a day.
    Confirmed,
    /// The same, but it has then gone on by more than an absence, which is in doubt in its turn.
    ConfirmedBeforeGap,
    /// It has jumped again.
    Left,
}

#[derive(Clone, Copy)]
enum Verdict {
    /// `was_wrong` says that the moments since the doubt began have wrong times.
    Believed {
        was_wrong: bool,
    },
    Doubted(Doubt),
}

pub fn retention_pause(db: &Database) -> Option<String> {
    let show = |time: WallNanos| {
        Timestamp::from_nanosecond(time.into())
            .unwrap_or_default()
            .strftime("%Y-%m-%dT%H:%MZ")
    };
    let catalog = db.catalog();
    if catalog.protection.alarm.is_some() {
        return Some("the alarm has been raised; see `annal alarm`".into());
    }
    if catalog.pausing_alarm().is_some() {
        return Some("the alarm was cleared without the passphrase; see `annal trash list`".into());
    }
    let doubt = catalog.kept.doubt?;
    let gap = format!(
        "the clock went from {} to {}",
        show(doubt.expected),
        show(doubt.found)
    );
    Some(if may_be_confirmed(&doubt) {
        format!(
            "{gap}; if that is right, history ages again after a day, or at `annal gc \
             --trust-clock`"
        )
    } else {
        format!("{gap}; set it right, or if it is, run `annal gc --trust-clock`")
    })
}

fn may_be_confirmed(doubt: &Doubt) -> bool {
    (0..LONGEST_BELIEVED).contains(&doubt.found.saturating_sub(doubt.expected))
}

fn course(doubt: &Doubt, now: WallNanos, has_just_jumped: bool) -> Course {
    match now.saturating_sub(doubt.found) {
        lasted if has_just_jumped || lasted < -SLACK => Course::Left,
        lasted if lasted < DAY || !may_be_confirmed(doubt) => Course::Steady,
        lasted if lasted <= DAY + LONGEST_ABSENCE => Course::Confirmed,
        _ => Course::ConfirmedBeforeGap,
    }
}
