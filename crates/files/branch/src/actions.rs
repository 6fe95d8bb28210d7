//! Which action a change belongs to.

use std::collections::HashMap;

use annal_env::WallNanos;
use annal_fs::{ACTION_PAUSE, Program, drop_older_half};
use annal_rows::{Database, OpenAction, SECOND, Stamp};

/// A program that never pauses, such as a database, begins a new one after this. What it did in the
/// last hours can then be listed and undone, although its start has been thinned.
const LONGEST_NANOS: WallNanos = 3600 * SECOND;
const ACTIONS_OPEN: usize = 4096;

/// A user, and what they make a change with.
pub(crate) type Author = (u32, Program);

/// For each user and group, its last action, and when that last made a change.
#[derive(Default)]
pub(crate) struct Actions(HashMap<(u32, u64), (OpenAction, WallNanos)>);

impl Actions {
    /// The action that a transaction at this time would add to.
    pub fn next(&mut self, db: &Database, (user, program): &Author, time: WallNanos) -> OpenAction {
        let key = (*user, program.group);
        if let Some((action, last)) = self.0.get_mut(&key)
            && u128::from(time.abs_diff(*last)) <= ACTION_PAUSE.as_nanos()
            && action
                .first
                .is_none_or(|first| time.saturating_sub(first.time) < LONGEST_NANOS)
        {
            // A process is named anew when it becomes another program.
            action.program.clone_from(&program.name);
            return action.clone();
        }
        if self.0.len() >= ACTIONS_OPEN {
            drop_older_half(&mut self.0, |(_, last)| *last);
        }
        let action = db.begin_action(*user, program.name.clone());
        self.0.insert(key, (action.clone(), time));
        action
    }

    /// For once that transaction has taken effect.
    pub fn note(&mut self, (user, program): &Author, stamp: Stamp) {
        let (action, last) = self
            .0
            .get_mut(&(*user, program.group))
            .expect("it was given out");
        action.first.get_or_insert(stamp);
        *last = stamp.time;
    }
}
