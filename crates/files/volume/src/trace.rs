//! Recording each call of the interface, for as long as someone is looking. Otherwise it costs a
//! call one load.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use annal_env::WallNanos;
use annal_env::sync::Mutex;
use annal_env::sync::atomic::{AtomicBool, Ordering};
use annal_fs::{Acting, Caller, Errno, Kind, NodeId, Programs};
use annal_history::{Node, split_node};
use annal_rows::acl::{READ, SEARCH};
use annal_rows::{NOW, View, path};
use serde::{Deserialize, Serialize};

use crate::{BranchId, Files, Ino, Result};

/// For each tap. Calls never wait for one, so those beyond this are only counted.
const CALLS_QUEUED: usize = 16_384;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Operation {
    pub time: WallNanos,
    pub user: u32,
    pub program: Option<Arc<str>>,
    pub name: String,
    /// From the root. What is in the past has its moment.
    pub path: Vec<u8>,
    /// Unless it is that of whoever is looking.
    pub branch: Option<String>,
    pub bytes: u64,
    pub errno: Option<i32>,
    /// On a processor.
    pub working: Duration,
    /// For a store, a lock, memory or a processor.
    pub waiting: Duration,
}

pub(crate) struct Call<'a> {
    name: &'a str,
    node: NodeId,
    entry: &'a [u8],
}

impl<'a> Call<'a> {
    pub fn on(name: &'a str, node: NodeId) -> Self {
        Self::named(name, node, b"")
    }

    pub fn named(name: &'a str, node: NodeId, entry: &'a [u8]) -> Self {
        Self { name, node, entry }
    }
}

/// An operation whose `path` is only the name that it gave, and the inode that it was made on.
type Recorded = (Operation, View, Ino);

#[derive(Default)]
struct Queue {
    calls: Vec<Recorded>,
    dropped: u64,
}

#[derive(Default)]
pub(crate) struct Taps {
    is_any: AtomicBool,
    programs: Programs,
    queues: Mutex<Vec<Weak<Mutex<Queue>>>>,
}

/// The calls on all of a volume's mounts and from all its clients, until it is dropped.
pub struct Tap<'a> {
    files: &'a Files,
    queue: Arc<Mutex<Queue>>,
}

impl Files {
    pub fn tap(&self) -> Tap<'_> {
        let taps = &self.volume().taps;
        let queue = Arc::default();
        let mut queues = taps.queues.lock();
        queues.push(Arc::downgrade(&queue));
        taps.is_any.store(true, Ordering::Relaxed);
        Tap { files: self, queue }
    }

    pub(crate) fn traced<T>(
        &self,
        call: Call,
        work: impl FnOnce() -> annal_fs::Result<T>,
    ) -> annal_fs::Result<T> {
        self.traced_as(call, |_| Ok(0), work)
    }

    /// For an operation that a server has refused before it came here.
    pub fn trace_refusal(&self, name: &str, node: NodeId) {
        let _ = self.traced(Call::on(name, node), || Err::<(), _>(Errno::ACCESS));
    }

    /// `outcome` tells how many bytes a success has moved, or that it counts as a failure.
    pub(crate) fn traced_as<T>(
        &self,
        call: Call,
        outcome: impl FnOnce(&T) -> annal_fs::Result<u64>,
        work: impl FnOnce() -> annal_fs::Result<T>,
    ) -> annal_fs::Result<T> {
        // The calls that this one makes are a part of it.
        let env = self.names.db.env();
        let inner = self
            .volume()
            .taps
            .is_any
            .load(Ordering::Relaxed)
            .then(|| Acting::new(None));
        let began = inner
            .as_ref()
            .and_then(|inner| inner.before.as_ref())
            .map(|who| {
                let own = || self.volume().taps.programs.of(who.thread)?.name;
                (
                    who.user,
                    who.program.clone().or_else(own),
                    env.wall(),
                    env.steady(),
                    env.thread_time(),
                )
            });
        let result = work();
        if let Some((user, program, time, steady, thread_time)) = began {
            let working = env.thread_time() - thread_time;
            let outcome = result.as_ref().map_err(|errno| *errno).and_then(outcome);
            let operation = Operation {
                time,
                user,
                program,
                name: call.name.into(),
                path: call.entry.to_vec(),
                branch: None,
                bytes: outcome.unwrap_or(0),
                errno: outcome.err().map(|errno| errno.raw_os_error()),
                waiting: (env.steady() - steady).saturating_sub(working),
                working,
            };
            self.record(operation, call.node);
        }
        result
    }

    fn record(&self, operation: Operation, node: NodeId) {
        let (view, ino) = match self.names.node(node) {
            Ok(Node::Past(window, ino)) => (window.target.item().view.clone(), ino),
            Ok(Node::Made(window)) => (window.target.item().view.clone(), window.target.item().ino),
            _ => (self.names.base.clone(), split_node(node).1),
        };
        for queue in self
            .volume()
            .taps
            .queues
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
        {
            match &mut *queue.lock() {
                Queue { calls, dropped } if calls.len() >= CALLS_QUEUED => *dropped += 1,
                Queue { calls, .. } => calls.push((operation.clone(), view.clone(), ino)),
            }
        }
    }
}

impl Tap<'_> {
    /// Fails unless the caller may read the inode and list the folders above it, in the present of
    /// their own branch.
    fn place(&self, caller: &Caller, view: &View, ino: Ino) -> Result<Vec<u8>> {
        let names = &self.files.names;
        if !caller.is_root() {
            if view.layers != names.base.layers {
                return Err(Errno::ACCESS.into());
            }
            view.require_way(caller, ino)?;
            let inode = view.last_inode(ino)?.ok_or(Errno::NOENT)?;
            view.require(
                caller,
                ino,
                &inode,
                if inode.kind == Kind::Folder {
                    READ | SEARCH
                } else {
                    READ
                },
            )?;
        }
        let marker = names
            .options
            .marker
            .as_deref()
            .filter(|_| view.until() != NOW && view.layers != names.base.layers);
        let root =
            marker.map(|marker| [b"/.", marker, names.spell_moment(view).as_bytes()].concat());
        Ok([root.unwrap_or_default(), view.path_of(ino)?].concat())
    }

    /// What has been recorded since the last time and may be shown to the caller, and how many
    /// calls were missed.
    pub fn take(&self, caller: &Caller) -> (Vec<Operation>, u64) {
        let Queue { calls, dropped } = std::mem::take(&mut *self.queue.lock());
        let mut places = HashMap::new();
        let name_of = |branch: BranchId| self.files.names.db.catalog().name_of(branch);
        let shown = calls.into_iter().filter_map(|(operation, view, ino)| {
            let place = places
                .entry((view.branch(), view.until(), ino))
                .or_insert_with(|| self.place(caller, &view, ino));
            let place = place
                .as_deref()
                .ok()
                .or(caller.is_root().then_some(b"/?"))?;
            let path = if operation.path.is_empty() {
                place.to_vec()
            } else {
                path::join(place, &operation.path)
            };
            let branch = Some(view.branch())
                .filter(|branch| *branch != self.files.branch())
                .and_then(name_of);
            Some(Operation {
                path,
                branch,
                ..operation
            })
        });
        (shown.collect(), dropped)
    }
}

impl Drop for Tap<'_> {
    fn drop(&mut self) {
        let taps = &self.files.volume().taps;
        let mut queues = taps.queues.lock();
        queues.retain(|queue| queue.as_ptr() != Arc::as_ptr(&self.queue));
        taps.is_any.store(!queues.is_empty(), Ordering::Relaxed);
    }
}
