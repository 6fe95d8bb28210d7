//! Calls that lose a race between the lookup of a name and its use.
//!
//! The kernel looks a name up, and then opens or changes the node. In between, the name can be
//! given to another file. A local file system still has the old one then, but here it may be gone.
//! `ESTALE` has the kernel walk the path again, and it does that only once. So on the second walk
//! each file that is found is held open until the call is over.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use annal_fs::{
    AttributeChange, Attributes, Caller, Errno, FileSystem, Kind, Lookup, NewNode, NodeId, Open,
    Result,
};
use parking_lot::Mutex;

/// The kernel does not say when a system call is over.
const SECOND_TRY_WITHIN: Duration = Duration::from_secs(5);
/// A path has one file, and perhaps some links on the way.
const HELD_PER_THREAD: usize = 8;
/// Each further try needs another change of the name to come between two calls that follow each
/// other at once.
const MAX_TRIES: usize = 100;
const ACCESS_ACL: &[u8] = b"system.posix_acl_access";

pub(crate) struct Races {
    files: Arc<dyn FileSystem>,
    /// By the thread that has been told to try again.
    retries: Mutex<HashMap<u32, Retry>>,
    /// Whether a thread is watching `retries`, as one does while there are any.
    is_watched: AtomicBool,
}

struct Retry {
    missed: NodeId,
    ends: Instant,
    held: VecDeque<NodeId>,
}

impl Races {
    pub fn new(files: Arc<dyn FileSystem>) -> Arc<Self> {
        Arc::new(Self {
            files,
            retries: Mutex::default(),
            is_watched: false.into(),
        })
    }

    /// For the result of a call on a node that may have been found by name.
    pub fn of_named<T>(
        self: &Arc<Self>,
        thread: u32,
        node: NodeId,
        result: Result<T>,
    ) -> Result<T> {
        if !matches!(result, Err(Errno::NOENT)) {
            return result;
        }
        let mut retries = self.retries.lock();
        // It has come to the same node again, so by no name. That is a working directory, say.
        if retries
            .get(&thread)
            .is_some_and(|retry| retry.missed == node)
        {
            return result;
        }
        let held = retries
            .remove(&thread)
            .map(|retry| retry.held)
            .unwrap_or_default();
        retries.insert(
            thread,
            Retry {
                missed: node,
                ends: Instant::now() + SECOND_TRY_WITHIN,
                held,
            },
        );
        if !self.is_watched.swap(true, Ordering::Relaxed) {
            let races = self.clone();
            std::thread::spawn(move || races.watch());
        }
        Err(Errno::STALE)
    }

    fn watch(&self) {
        let mut is_needed = true;
        while is_needed {
            std::thread::sleep(SECOND_TRY_WITHIN / 10);
            let mut retries = self.retries.lock();
            let ended: Vec<_> = retries
                .extract_if(|_, retry| retry.ends <= Instant::now())
                .collect();
            is_needed = !retries.is_empty();
            self.is_watched.store(is_needed, Ordering::Relaxed);
            drop(retries);
            for (_, retry) in ended {
                self.release(retry.held);
            }
        }
    }

    fn release(&self, held: impl IntoIterator<Item = NodeId>) {
        for node in held {
            self.files.release(node, false);
        }
    }

    fn is_retrying(&self, thread: u32) -> bool {
        self.is_watched.load(Ordering::Relaxed) && self.retries.lock().contains_key(&thread)
    }

    /// For a thread whose open has succeeded. The kernel may still truncate the file, but it is
    /// open now.
    pub fn end(&self, thread: u32) {
        if self.is_watched.load(Ordering::Relaxed) {
            let retry = self.retries.lock().remove(&thread);
            self.release(retry.into_iter().flat_map(|retry| retry.held));
        }
    }

    pub fn look_up(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<Lookup> {
        let mut lookup = self.files.lookup(caller, folder, name)?;
        if !self.is_retrying(caller.pid) {
            return Ok(lookup);
        }
        for _ in 0..MAX_TRIES {
            let may_go = |found: &Attributes| found.kind != Kind::Folder && !found.node.is_past();
            let Some(found) = lookup.found.filter(may_go) else {
                break;
            };
            match self.files.open(caller, found.node, Open::default()) {
                Ok(_) => self.hold(caller.pid, found.node),
                Err(Errno::NOENT) => {
                    self.files.forget(found.node, 1);
                    lookup = self.files.lookup(caller, folder, name)?;
                    continue;
                }
                // The call that it is for will be refused in its own words, if it must be.
                Err(_) => {}
            }
            break;
        }
        Ok(lookup)
    }

    fn hold(&self, thread: u32, node: NodeId) {
        let surplus = match self.retries.lock().get_mut(&thread) {
            Some(retry) => {
                retry.held.push_back(node);
                if retry.held.len() > HELD_PER_THREAD {
                    retry.held.pop_front()
                } else {
                    None
                }
            }
            None => Some(node),
        };
        self.release(surplus);
    }

    /// For `O_CREAT` without `O_EXCL`, on a name that was absent when it was looked up. If someone
    /// else has made it since, that file is opened for writing, as a new one would be. Also returns
    /// whether it is new.
    pub fn create_or_open(
        &self,
        caller: &Caller,
        (folder, name): (NodeId, &[u8]),
        new: &NewNode,
        flags: i32,
    ) -> Result<(Attributes, bool)> {
        for _ in 0..MAX_TRIES {
            match self.files.create(caller, folder, Some(name), new) {
                Err(Errno::EXIST) => {}
                made => return made.map(|made| (made, true)),
            }
            let Some(found) = self.files.lookup(caller, folder, name)?.found else {
                continue;
            };
            let opened = self.open_existing(caller, found, flags);
            if opened.is_err() {
                self.files.forget(found.node, 1);
            }
            if !matches!(opened, Err(Errno::NOENT)) {
                return opened.map(|opened| (opened, false));
            }
        }
        Err(Errno::STALE)
    }

    /// The kernel takes the file for a new one, so it neither checks its mode nor truncates it.
    /// What cannot be decided here is left to the kernel's second try.
    fn open_existing(&self, caller: &Caller, found: Attributes, flags: i32) -> Result<Attributes> {
        if found.kind != Kind::File || !self.surely_may_read_and_write(caller, &found) {
            return Err(Errno::STALE);
        }
        match self.files.open(caller, found.node, Open { writing: true }) {
            // It may have been wanted only for reading.
            Err(Errno::ACCESS) => return Err(Errno::STALE),
            opened => opened?,
        };
        let opened = if flags & libc::O_TRUNC == 0 {
            self.files.attributes(found.node)
        } else {
            let drop_privileges = caller.uid != 0;
            let change = AttributeChange {
                size: Some(0),
                through_open_file: true,
                drop_privileges,
                ..Default::default()
            };
            self.files.set_attributes(caller, found.node, &change)
        };
        if opened.is_err() {
            self.files.release(found.node, true);
        }
        opened
    }

    fn surely_may_read_and_write(&self, caller: &Caller, file: &Attributes) -> bool {
        let has_no_acl =
            || self.files.get_xattr(caller, file.node, ACCESS_ACL) == Err(Errno::NODATA);
        let bits = match caller.uid {
            0 => return true,
            uid if uid == file.uid => file.mode >> 6,
            _ if caller.is_in(file.gid) && has_no_acl() => file.mode >> 3,
            _ => 0,
        };
        bits & 0o6 == 0o6
    }
}
