//! Answers that go on until nobody listens: changes, operations and their summary.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use annal_fs::Caller;
use annal_volume::{Feed, Files, Operation};

use super::Asker;
use crate::control::{Load, Replies, Reply};
use crate::failure::{Failure, Result};

/// Looking costs a lock. Being woken was rejected: every change would pay for it, watched or not.
const LOOK_EVERY: Duration = Duration::from_millis(100);
const PAUSE_EVERY: Duration = Duration::from_secs(2);
const PERIODS: std::ops::RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(60);
const FILES_COUNTED: usize = 20_000;
const FILES_LISTED: usize = 20;

/// `look` returns whether to look again at once, or `None` to end. A pause follows whatever it has told.
fn keep_looking(
    asker: &Asker,
    replies: Replies,
    mut look: impl FnMut(&Caller, Replies) -> Result<Option<bool>>,
) -> Result<()> {
    let mut paused: Option<Instant> = None;
    loop {
        let tell: Replies = &mut |reply| {
            paused = None;
            replies(reply)
        };
        let Some(has_more) = look(&asker.caller_now()?, tell)? else { return Ok(()) };
        if paused.is_none_or(|at| at.elapsed() > PAUSE_EVERY) {
            paused = Some(Instant::now());
            if !replies(Reply::Pause) {
                return Ok(());
            }
        }
        std::thread::sleep(LOOK_EVERY * u32::from(!has_more));
    }
}

pub fn watch(asker: &Asker, mut feed: Feed, replies: Replies) -> Result<()> {
    let mut marked: Option<Instant> = None;
    keep_looking(asker, replies, |caller, replies| {
        if asker.visit.is_some() && marked.is_none_or(|at| at.elapsed() > PAUSE_EVERY) {
            marked = Some(Instant::now());
            if feed.cursor()?.is_some_and(|cursor| !replies(Reply::Reached(cursor))) {
                return Ok(None);
            }
        }
        Ok(feed.poll(caller, &mut |change, cursor| replies(Reply::Event(change, cursor)))?)
    })
}

fn require_daemon(asker: &Asker) -> Result<()> {
    let is_in_use = asker.served.is_some() || !asker.mounts.is_empty();
    is_in_use.then_some(()).ok_or_else(|| {
        Failure::new("the volume is neither mounted nor served here", "name a mount, or the volume's URL")
    })
}

pub fn trace(asker: &Asker, files: &Files, replies: Replies) -> Result<()> {
    let tap = require_daemon(asker).map(|()| files.tap())?;
    keep_looking(asker, replies, |caller, replies| {
        let (operations, missed) = tap.take(caller);
        Ok(operations
            .into_iter()
            .map(Reply::Operation)
            .chain((missed > 0).then_some(Reply::Missed(missed)))
            .all(replies)
            .then_some(false))
    })
}

impl Load {
    fn add(&mut self, operation: &Operation) {
        // Programs look for names all the time, and that one is missing is an answer.
        self.errors += u64::from(operation.errno.is_some() && !matches!(&operation.name[..], "lookup" | "getxattr"));
        *if operation.name == "read" { &mut self.read_bytes } else { &mut self.written_bytes } += operation.bytes;
        (self.operations, self.working, self.waiting) =
            (self.operations + 1, self.working + operation.working, self.waiting + operation.waiting);
    }
}

/// After each period, the load of each user, then of the busiest files, and then how many operations were missed.
pub fn top(asker: &Asker, files: &Files, period: Duration, replies: Replies) -> Result<()> {
    if !PERIODS.contains(&period) {
        return Err(Failure::new("the interval is from 100ms to 1m", "give one like 2s"));
    }
    let tap = require_daemon(asker).map(|()| files.tap())?;
    let (mut loads, mut missed, mut due) = (HashMap::<_, Load>::new(), 0, Instant::now() + period);
    keep_looking(asker, replies, |caller, replies| {
        let (operations, dropped) = tap.take(caller);
        missed += dropped;
        for operation in operations {
            for key in [(operation.user, None), (operation.user, Some(operation.path.clone()))] {
                if key.1.is_none() || loads.len() < FILES_COUNTED || loads.contains_key(&key) {
                    loads.entry(key).or_default().add(&operation);
                }
            }
        }
        if Instant::now() < due {
            return Ok(Some(false));
        }
        due = Instant::now().max(due + period);
        let mut loads: Vec<Load> = loads.drain().map(|((user, path), load)| Load { user, path, ..load }).collect();
        loads.sort_by_key(|load| (load.path.is_some(), std::cmp::Reverse(load.working + load.waiting)));
        loads.truncate(loads.partition_point(|load| load.path.is_none()) + FILES_LISTED);
        Ok(loads
            .into_iter()
            .map(Reply::Load)
            .chain([Reply::Missed(std::mem::take(&mut missed))])
            .all(replies)
            .then_some(false))
    })
}
