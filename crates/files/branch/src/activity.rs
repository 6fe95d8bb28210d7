//! What programs have just done to files, for the alarm to judge.
//!
//! A change only notes what it has at hand. Reading content here was rejected: every save would
//! wait for it.

use annal_env::sync::atomic::Ordering;
use std::collections::HashMap;
use std::sync::Arc;

use annal_env::WallNanos;
use annal_fs::Kind;
use annal_rows::{Ino, Inode, Name, SECOND, Seq};

use crate::Writer;

const MEMORY_PER_ACT: usize = 32 << 10;
/// What comes beyond the limit between two looks is not judged. An attack that fast has shown
/// itself long before.
const LEAST_ACTS: usize = 1024;
const PROCESSES_REMEMBERED: usize = 256;
/// A process is looked up again after this, since it may have become another program.
const NAME_LASTS: WallNanos = SECOND;
/// One that has changed nothing for this long is taken to begin anew.
const RUN_ENDS_AFTER: WallNanos = 10 * SECOND;

/// Who made a change.
#[derive(Clone)]
pub struct Actor {
    /// `None` if it does not run on this machine.
    pub program: Option<Arc<str>>,
    pub user: u32,
    /// The last moment before its present run of changes.
    pub began: Seq,
}

/// A file's content, under one name.
#[derive(Clone)]
pub struct Act {
    pub what: Deed,
    pub ino: Ino,
    pub name: Name,
    pub size: u64,
    pub written: Seq,
    /// The last moment before the act.
    pub before: Seq,
    pub time: WallNanos,
    pub actor: Actor,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Deed {
    /// It is being written over.
    Overwritten,
    /// It has lost the name.
    Deleted,
    /// It is new, and this moment has it.
    Saved(Seq),
    /// It has come from another name, and this moment has it.
    Renamed(Seq, Name),
}

#[derive(Default)]
pub(crate) struct Activity {
    pub acts: Vec<Act>,
    processes: HashMap<u32, Process>,
}

struct Process {
    actor: Actor,
    looked_up: WallNanos,
    acted: WallNanos,
}

/// Neither file is in a mount, or needs a lock that a process could hold while it waits for one.
fn program_of(thread: u32) -> Option<Arc<str>> {
    let status = std::fs::read(format!("/proc/{thread}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let process = status
        .lines()
        .find_map(|line| line.strip_prefix("Tgid:"))?
        .trim();
    let name = std::fs::read(format!("/proc/{process}/comm")).ok()?;
    Some(String::from_utf8_lossy(name.trim_ascii_end()).into())
}

impl Writer<'_> {
    /// Whoever is about to make a change, and the last moment before it.
    pub(crate) fn actor(&mut self) -> (Actor, Seq) {
        let (pid, user) = self.process;
        let now = self.db.env().wall();
        let newest = self.db.newest();
        let processes = &mut self.state.activity.processes;
        if processes.len() >= PROCESSES_REMEMBERED && !processes.contains_key(&pid) {
            processes.clear();
        }
        let unknown = || Process {
            actor: Actor {
                program: None,
                user,
                began: newest,
            },
            looked_up: 0,
            acted: now,
        };
        let process = processes.entry(pid).or_insert_with(unknown);
        // All clients have the number 0, so nothing tells where one's run began.
        if pid == 0 || now.saturating_sub(process.acted) > RUN_ENDS_AFTER {
            process.actor.began = newest;
        }
        if pid != 0 && now.abs_diff(process.looked_up) > NAME_LASTS as u64 {
            process.actor.program = program_of(pid);
            process.looked_up = now;
        }
        process.acted = now;
        process.actor.user = user;
        (process.actor.clone(), newest)
    }

    pub(crate) fn note_act(
        &mut self,
        what: Deed,
        (ino, inode): (Ino, &Inode),
        name: &Name,
        (actor, before): (Actor, Seq),
    ) {
        let acts = &mut self.state.activity.acts;
        if inode.kind != Kind::File
            || inode.size == 0
            || acts.len() >= LEAST_ACTS.max(self.db.memory_bytes / MEMORY_PER_ACT)
        {
            return;
        }
        if acts.is_empty() {
            self.branch.shared.has_acts.store(true, Ordering::Relaxed);
        }
        let time = self.db.env().wall();
        acts.push(Act {
            what,
            ino,
            name: name.clone(),
            size: inode.size,
            written: inode.written,
            before,
            time,
            actor,
        });
    }

    /// For before a change to a file's content. Only the first of a version counts.
    pub(crate) fn note_overwrite(&mut self, ino: Ino, inode: &Inode) {
        if self
            .open_file(ino)
            .is_some_and(|file| file.origin.is_some())
        {
            return;
        }
        let origin = self.actor();
        self.note_act(Deed::Overwritten, (ino, inode), &inode.home, origin.clone());
        self.state.open.entry(ino).or_default().origin = Some(origin);
    }
}
