//! The table of windows, and when a moment such as `1h` is resolved afresh.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use annal_fs::{Errno, Kind, NodeId, Stale};
use annal_rows::{Database, Hold, INO_BITS, Ino, Result};

use crate::Target;

/// Node numbers stay below 2^63, which some programs need. A mount with pinned folders takes one more
/// bit, to tell its own past from the server's.
const WINDOW_LIMIT: u32 = 1 << (62 - INO_BITS);
/// A process that has left a folder alone this long, has nothing open in it and is not working in
/// it, is done with it.
const IDLE_AFTER: Duration = Duration::from_secs(1);
const USERS_KEPT: usize = 8;
const CLIENT_WINDOWS: usize = 512;
/// About what a window costs.
const WINDOW_BYTES: usize = 600;

/// One spelling of something in the past.
pub struct Window {
    pub parent: NodeId,
    pub spelling: Vec<u8>,
    /// How many names lead to it from the mount's root.
    pub depth: usize,
    /// The path that was asked about.
    pub path: Vec<u8>,
    pub target: Target,
}

struct Slot {
    window: Arc<Window>,
    /// The kernel keeps a name long after its use, so the moment is held only during that.
    hold: Option<Hold>,
    /// What it shows has been erased.
    is_revoked: bool,
    /// Some of what is below it may have been.
    may_have_gaps: bool,
    /// Of all its nodes together.
    lookups: u64,
    /// Its inodes that are open, and how many times.
    open: HashMap<Ino, u64>,
    used: Duration,
    /// The last few processes that looked it up, and when.
    users: Vec<(u32, Duration)>,
}

pub struct Windows {
    slots: HashMap<u32, Slot>,
    /// The newest window for each spelling.
    spellings: HashMap<(NodeId, Vec<u8>), u32>,
    last_number: u32,
    budget: usize,
    /// No more are opened than this.
    limit: usize,
    /// The count at which the kernel is next asked to let go of some.
    prune_at: usize,
}

/// The window's number, which is 0 for the present, and the inode.
pub fn split_node(node: NodeId) -> (u32, Ino) {
    (
        (node.0 >> INO_BITS) as u32,
        Ino(node.0 & ((1 << INO_BITS) - 1)),
    )
}

pub fn join_node(window: u32, ino: Ino) -> NodeId {
    NodeId(u64::from(window) << INO_BITS | ino.0)
}

impl Window {
    /// The inode part of its own node. What it makes up itself has none.
    pub fn root(&self) -> Ino {
        if let Target::Item(item) = &self.target {
            item.ino
        } else {
            Ino::NONE
        }
    }

    fn shows_the_same(&self, other: &Self) -> bool {
        self.path == other.path
            && match (&self.target, &other.target) {
                (Target::Item(a), Target::Item(b)) => {
                    a.ino == b.ino
                        && a.view.layers == b.view.layers
                        && a.view.is_whole == b.view.is_whole
                        && a.view.only == b.view.only
                }
                (Target::All(a, _), Target::All(b, _))
                | (Target::Versions(a, _), Target::Versions(b, _)) => a.layers == b.layers,
                (Target::Stat(a, _), Target::Stat(b, _)) => a == b,
                _ => false,
            }
    }

    fn is_folder(&self) -> bool {
        matches!(self.target, Target::All(..) | Target::Versions(..))
            || matches!(&self.target, Target::Item(item) if item.kind == Kind::Folder)
    }
}

impl Windows {
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn new(budget_bytes: usize) -> Self {
        let budget = budget_bytes / WINDOW_BYTES;
        Self {
            slots: HashMap::new(),
            spellings: HashMap::new(),
            last_number: 0,
            budget,
            limit: usize::MAX,
            prune_at: budget,
        }
    }

    pub fn for_client(random: u32) -> Self {
        Self {
            last_number: random % WINDOW_LIMIT,
            limit: 8 * CLIENT_WINDOWS,
            ..Self::new(CLIENT_WINDOWS * WINDOW_BYTES)
        }
    }

    /// Fails with `ESTALE` if its moment has been thinned.
    pub fn get(&mut self, number: u32, db: &Database) -> Result<Arc<Window>> {
        let slot = self
            .slots
            .get_mut(&number)
            .filter(|slot| !slot.is_revoked)
            .ok_or(Errno::STALE)?;
        // A writer elsewhere knows nothing of holds.
        if slot.hold.is_none() || db.log().is_follower() {
            let view = &slot.window.target.item().view;
            let was_held = slot.hold.is_some();
            slot.hold = Some(db.hold(view)?);
            if (!was_held || db.log().is_follower()) && db.may_have_lost_gaps(view) {
                slot.is_revoked = true;
                self.spellings.retain(|_, own| *own != number);
                return Err(Errno::STALE.into());
            }
        }
        slot.used = db.env().steady();
        Ok(slot.window.clone())
    }

    pub fn release_idle(&mut self, now: Duration) {
        let is_idle = |slot: &&mut Slot| {
            slot.open.is_empty()
                && now >= slot.used + IDLE_AFTER
                && Arc::strong_count(&slot.window) == 1
        };
        for slot in self.slots.values_mut().filter(is_idle) {
            slot.hold = None;
        }
    }

    pub fn expect_gaps(&mut self) {
        for slot in self.slots.values_mut() {
            slot.may_have_gaps = true;
        }
    }

    /// Whether something that the kernel has of a window may have been erased since.
    pub fn may_have_gaps(&self, number: u32) -> bool {
        self.slots
            .get(&number)
            .is_some_and(|slot| slot.may_have_gaps)
    }

    /// Revokes the windows onto what has been erased, and returns what the kernel must drop. Names
    /// in the past are looked up each time, so only what is open can still be reached.
    pub fn after_erasure(&mut self) -> Vec<Stale> {
        self.expect_gaps();
        let mut stale = Vec::new();
        for (number, slot) in &mut self.slots {
            stale.extend(
                slot.open
                    .keys()
                    .map(|ino| Stale::Node(join_node(*number, *ino))),
            );
            let item = slot.window.target.item();
            if !matches!(item.view.find_inode(item.ino), Ok(Some(inode)) if !inode.is_erased()) {
                slot.hold = None;
                slot.is_revoked = true;
                stale.push(Stale::Node(join_node(*number, slot.window.root())));
            }
        }
        self.spellings
            .retain(|_, number| !self.slots[number].is_revoked);
        stale
    }

    /// Counts a lookup of `window`, and returns the window to use for it. A folder that is in use
    /// keeps its moment, so that `cp -r d@@1h` copies one tree and a shell inside keeps its working
    /// directory.
    pub fn admit(
        &mut self,
        window: Window,
        process: u32,
        db: &Database,
        mount_point: Option<&Path>,
    ) -> Result<(u32, Arc<Window>)> {
        let key = (window.parent, window.spelling.clone());
        let now = db.env().steady();
        let hold = db.hold(&window.target.item().view)?;
        let is_at_work = |(user, at): &(u32, Duration)| {
            now < *at + IDLE_AFTER && Path::new(&format!("/proc/{user}")).exists()
        };
        let stays = |slot: &Slot| {
            let in_use = || {
                !slot.open.is_empty()
                    || slot.users.iter().any(is_at_work)
                    || WorkingFolders::below(mount_point).pass(&key.1)
            };

            let may_stay = slot.window.is_folder() && slot.window.path == window.path;
            db.require_kept(&slot.window.target.item().view).is_ok()
                && (slot.window.shows_the_same(&window) || (may_stay && in_use()))
        };
        let number = match self
            .spellings
            .get(&key)
            .filter(|number| stays(&self.slots[number]))
        {
            Some(number) => *number,
            None if self.slots.len() >= self.limit => return Err(Errno::NFILE.into()),
            None => {
                let numbers = (self.last_number + 1..WINDOW_LIMIT).chain(1..=self.last_number);
                self.last_number = { numbers }
                    .find(|number| !self.slots.contains_key(number))
                    .ok_or(Errno::NFILE)?;
                self.slots.insert(
                    self.last_number,
                    Slot {
                        window: Arc::new(window),
                        hold: Some(hold),
                        is_revoked: false,
                        lookups: 0,
                        may_have_gaps: false,
                        open: HashMap::new(),
                        used: now,
                        users: Vec::new(),
                    },
                );
                self.spellings.insert(key, self.last_number);
                self.last_number
            }
        };
        self.count(number, 1);
        if let Some(slot) = self.slots.get_mut(&number) {
            slot.users.retain(|(user, _)| *user != process);
            slot.users.truncate(USERS_KEPT - 1);
            slot.users.insert(0, (process, now));
        }
        self.get(number, db)
            .map(|window| (number, window))
            .inspect_err(|_| self.count(number, -1))
    }

    pub fn open(&mut self, node: NodeId) {
        let (number, ino) = split_node(node);
        if let Some(slot) = self.slots.get_mut(&number) {
            *slot.open.entry(ino).or_default() += 1;
        }
    }

    pub fn release(&mut self, node: NodeId) {
        let (number, ino) = split_node(node);
        let Some(slot) = self.slots.get_mut(&number) else {
            return;
        };
        match slot.open.get_mut(&ino) {
            Some(count @ 2..) => *count -= 1,
            _ => {
                slot.open.remove(&ino);
            }
        }
        self.count(number, 0);
    }

    pub fn count(&mut self, number: u32, lookups: i64) {
        let Some(slot) = self.slots.get_mut(&number) else {
            return;
        };
        slot.lookups = slot.lookups.saturating_add_signed(lookups);
        if slot.lookups == 0 && slot.open.is_empty() {
            let key = (slot.window.parent, slot.window.spelling.clone());
            if self.spellings.get(&key) == Some(&number) {
                self.spellings.remove(&key);
            }
            self.slots.remove(&number);
        }
    }

    /// The kernel keeps names for as long as it has memory. These are the ones to make it drop, if
    /// there are too many.
    pub fn surplus(&mut self, now: Duration, mount_point: Option<&Path>) -> Vec<Stale> {
        self.prune_at = self
            .prune_at
            .min(self.budget.max(self.slots.len() + self.budget / 2));
        if self.slots.len() <= self.prune_at {
            return Vec::new();
        }
        self.prune_at = self.slots.len() + self.budget / 2;
        let working = WorkingFolders::below(mount_point);
        let idle = |slot: &&Slot| {
            slot.open.is_empty()
                && (!slot.window.is_folder()
                    || (now >= slot.used + IDLE_AFTER && !working.pass(&slot.window.spelling)))
        };
        self.slots
            .values()
            .filter(idle)
            .map(|slot| Stale::Name(slot.window.parent, slot.window.spelling.clone()))
            .collect()
    }
}

/// The working directories of this machine's processes. The kernel tells a file system nothing
/// about them.
struct WorkingFolders(Vec<PathBuf>);

impl WorkingFolders {
    /// Reading these links does not enter the mount.
    fn below(mount_point: Option<&Path>) -> Self {
        let Some(mount_point) = mount_point else {
            return Self(Vec::new());
        };
        let processes = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let folders =
            processes.filter_map(|process| std::fs::read_link(process.path().join("cwd")).ok());
        Self(
            folders
                .filter(|folder| folder.starts_with(mount_point))
                .collect(),
        )
    }

    fn pass(&self, name: &[u8]) -> bool {
        self.0
            .iter()
            .flatten()
            .any(|component| component.as_bytes() == name)
    }
}
