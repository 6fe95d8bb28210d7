//! Which command a process is a part of.
//!
//! A shell gives each command a process group, so that is what is followed. A call costs one system
//! call, and `/proc` is read when a group begins.

mod naming;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::unistd::{Pid, getpgid};
use serde::{Deserialize, Serialize};

/// Changes that are further apart than this are not one action.
pub const ACTION_PAUSE: Duration = Duration::from_secs(5);
/// The same for a shell at a prompt, which does `echo a > f` itself. Nobody types faster.
const PROMPT_PAUSE: Duration = Duration::from_millis(300);
/// For `sort a > b`, the shell's child makes the file before it becomes `sort`.
const LOOKS_FOR_EXEC: u8 = 8;
const GROUPS_REMEMBERED: usize = 4096;

/// What a change is made by.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// One user's changes with the same number are one action, until they pause.
    pub group: u64,
    /// Such as `sed` or `git commit`. It has no other argument.
    pub name: Option<Arc<str>>,
}

impl Program {
    pub const MAX_NAME_BYTES: usize = 48;

    pub fn new(group: u64, name: &str) -> Self {
        let name = &name[..name.floor_char_boundary(Self::MAX_NAME_BYTES)];
        Self {
            group,
            name: Some(name.into()),
        }
    }

    /// As a server takes it from a client, which can say anything, and numbers its groups itself.
    pub fn in_session(&self, session: u128) -> Self {
        let group = self.group ^ session as u64;
        match &self.name {
            Some(name) if name.len() > Self::MAX_NAME_BYTES => Self::new(group, name),
            name => Self {
                group,
                name: name.clone(),
            },
        }
    }
}

#[derive(Default)]
pub struct Programs(Mutex<Groups>);

#[derive(Default)]
struct Groups {
    by_leader: HashMap<u32, Group>,
    count: u64,
}

struct Group {
    program: Program,
    seen: Instant,
    pause: Duration,
    looks_left: u8,
}

impl Programs {
    /// `None` if the call is not from a thread of this machine. Hold no lock that a call needs.
    pub fn of(&self, thread: u32) -> Option<Program> {
        let thread_id = i32::try_from(thread).ok().filter(|id| *id > 0)?;
        let leader = getpgid(Some(Pid::from_raw(thread_id))).ok()?.as_raw() as u32;
        let now = Instant::now();
        let mut groups = self.0.lock().expect("nothing panics with it");
        let known = groups.by_leader.get_mut(&leader);
        let (number, looks_left) = match known.filter(|group| now < group.seen + group.pause) {
            Some(group) if group.looks_left == 0 => {
                group.seen = now;
                return Some(group.program.clone());
            }
            Some(group) => (group.program.group, group.looks_left - 1),
            None => {
                groups.count += 1;
                (groups.count << 32 | u64::from(leader), LOOKS_FOR_EXEC)
            }
        };
        drop(groups);

        let found = naming::look_up(leader, thread)?;
        let mut groups = self.0.lock().expect("nothing panics with it");
        // Another of its processes may have been looked up meanwhile.
        let rival = groups
            .by_leader
            .get(&leader)
            .filter(|group| group.seen + group.pause > now);
        let program = Program::new(
            rival.map_or(number, |group| group.program.group),
            &found.name,
        );
        if groups.by_leader.len() >= GROUPS_REMEMBERED {
            drop_older_half(&mut groups.by_leader, |group| group.seen);
        }
        let group = Group {
            program: program.clone(),
            seen: Instant::now(),
            pause: if found.is_at_prompt {
                PROMPT_PAUSE
            } else {
                ACTION_PAUSE
            },
            looks_left: if found.may_exec { looks_left } else { 0 },
        };
        groups.by_leader.insert(leader, group);
        Some(program)
    }
}

/// Makes room in a table of what has been at work lately.
pub fn drop_older_half<K, V, T: Ord + Copy>(table: &mut HashMap<K, V>, time: impl Fn(&V) -> T) {
    let mut times: Vec<T> = table.values().map(&time).collect();
    times.sort_unstable();
    if let Some(middle) = times.get(times.len() / 2) {
        table.retain(|_, value| time(value) > *middle);
    }
}
