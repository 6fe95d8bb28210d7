//! Answers that go on until nobody listens: changes, operations and their summary.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use annal_api::commands::{Load, Sample, Top, Trace, Watch, WatchReply};
use annal_api::{Failure, Result};
use annal_fs::Caller;
use annal_volume::Operation;

use crate::{Context, Handle, Replies};

/// Looking costs a lock. Being woken was rejected: every change would pay for it, watched or not.
const LOOK_EVERY: Duration = Duration::from_millis(100);
const PAUSE_EVERY: Duration = Duration::from_secs(2);
const PERIODS: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_secs(60);
const FILES_COUNTED: usize = 20_000;
const FILES_LISTED: usize = 20;

/// What a look has led to.
enum Looked {
    /// Something has been told, and more is waiting.
    More,
    /// Something has been told, and that was all.
    All,
    Nothing,
    /// Nobody listens any more.
    End,
}

/// A `pause` follows whatever has been told, and is repeated to find out whether anyone listens.
fn keep_looking(
    context: &Context,
    pause: impl Fn() -> bool,
    mut look: impl FnMut(&Caller) -> Result<Looked>,
) -> Result<()> {
    let mut paused: Option<Instant> = None;
    loop {
        let looked = look(&context.caller_now()?)?;
        let pauses = match looked {
            Looked::End => return Ok(()),
            Looked::More | Looked::All => true,
            Looked::Nothing => paused.is_none_or(|at| at.elapsed() > PAUSE_EVERY),
        };
        if pauses {
            paused = Some(Instant::now());
            if !pause() {
                return Ok(());
            }
        }
        if !matches!(looked, Looked::More) {
            std::thread::sleep(LOOK_EVERY);
        }
    }
}

fn tell_all<R>(replies: &Replies<R>, all: Vec<R>) -> Looked {
    if all.is_empty() {
        Looked::Nothing
    } else if replies.send_all(all) {
        Looked::All
    } else {
        Looked::End
    }
}

impl Handle for Watch {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let files = context.files()?;
        let mut feed = files.names().feed(
            &context.caller,
            &self.path,
            self.cursor.as_deref(),
            self.existing,
        )?;
        let mut marked: Option<Instant> = None;
        keep_looking(
            context,
            || replies.send(WatchReply::Pause),
            |caller| {
                // A client whose server goes away needs a cursor to go on from at the next.
                if context.visit.is_some() && marked.is_none_or(|at| at.elapsed() > PAUSE_EVERY) {
                    marked = Some(Instant::now());
                    if let Some(cursor) = feed.cursor()?
                        && !replies.send(WatchReply::Reached(cursor))
                    {
                        return Ok(Looked::End);
                    }
                }
                let mut has_told = false;
                let has_more = feed.poll(caller, &mut |change, cursor| {
                    has_told = true;
                    replies.send(WatchReply::Event(change, cursor))
                })?;
                Ok(match has_more {
                    None => Looked::End,
                    Some(true) => Looked::More,
                    Some(false) if has_told => Looked::All,
                    Some(false) => Looked::Nothing,
                })
            },
        )
    }
}

fn require_daemon(context: &Context) -> Result<()> {
    if context.has_daemon() {
        return Ok(());
    }
    Err(Failure::new(
        "the volume is neither mounted nor served here",
        "name a mount, or the volume's URL",
    ))
}

impl Handle for Trace {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        require_daemon(context)?;
        let files = context.files()?;
        let tap = files.tap();
        keep_looking(
            context,
            || replies.send(Sample::Pause),
            |caller| {
                let (operations, missed) = tap.take(caller);
                let mut samples: Vec<_> = operations.into_iter().map(Sample::Taken).collect();
                if missed > 0 {
                    samples.push(Sample::Missed(missed));
                }
                Ok(tell_all(replies, samples))
            },
        )
    }
}

fn add_to(load: &mut Load, operation: &Operation) {
    // Programs look for names all the time, and that one is missing is an answer.
    if operation.errno.is_some() && !matches!(&operation.name[..], "lookup" | "getxattr") {
        load.errors += 1;
    }
    if operation.name == "read" {
        load.read_bytes += operation.bytes;
    } else {
        load.written_bytes += operation.bytes;
    }
    load.operations += 1;
    load.working += operation.working;
    load.waiting += operation.waiting;
}

impl Handle for Top {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        if !PERIODS.contains(&self.period) {
            return Err(Failure::new(
                "the interval is from 100ms to 1m",
                "give one like 2s",
            ));
        }
        require_daemon(context)?;
        let files = context.files()?;
        let tap = files.tap();
        let mut loads = HashMap::<_, Load>::new();
        let mut missed = 0;
        let mut due = Instant::now() + self.period;
        keep_looking(
            context,
            || replies.send(Sample::Pause),
            |caller| {
                let (operations, dropped) = tap.take(caller);
                missed += dropped;
                for operation in operations {
                    for key in [
                        (operation.user, operation.program.clone(), None),
                        (
                            operation.user,
                            operation.program.clone(),
                            Some(operation.path.clone()),
                        ),
                    ] {
                        let room = if key.2.is_none() {
                            2 * FILES_COUNTED
                        } else {
                            FILES_COUNTED
                        };
                        if loads.len() < room || loads.contains_key(&key) {
                            add_to(loads.entry(key).or_default(), &operation);
                        }
                    }
                }
                if Instant::now() < due {
                    return Ok(Looked::Nothing);
                }
                due = Instant::now().max(due + self.period);
                let mut loads: Vec<Load> = loads
                    .drain()
                    .map(|((user, program, path), load)| Load {
                        user,
                        program,
                        path,
                        ..load
                    })
                    .collect();
                loads.sort_by_key(|load| {
                    (
                        load.path.is_some(),
                        std::cmp::Reverse(load.working + load.waiting),
                    )
                });
                loads.truncate(loads.partition_point(|load| load.path.is_none()) + FILES_LISTED);
                let mut samples: Vec<_> = loads.into_iter().map(Sample::Taken).collect();
                samples.push(Sample::Missed(std::mem::take(&mut missed)));
                Ok(tell_all(replies, samples))
            },
        )
    }
}
