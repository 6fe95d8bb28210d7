//! The thread that keeps a replica and its server alike.

use std::any::Any;
use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Weak, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use annal_fs::{Errno, FileSystem};
use annal_replica::{Link, Pull, Pulled, Reply, Request, Seq};
use annal_volume::{Error, Ino, Result};
use annal_wire::Refusal;

use crate::barrier::Closed;
use crate::channel::{Connection, Event};
use crate::pins::{Local, Outcome, Pins, Progress, refusal};

/// Changes are sent once a look finds no new one, so that a save goes whole,
const LOOK_EVERY: Duration = Duration::from_millis(60);
/// or else after this long.
const PUSH_WITHIN: Duration = Duration::from_secs(2);
/// A pull shows the server that the replica is still in use.
const PULL_WITHIN: Duration = Duration::from_secs(3600);
/// One that an open file has held up is fetched again after this, or once that is closed.
const RETRY_BLOCKED_AFTER: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_millis(50);
const RETRY_CUT_WITHIN: Duration = Duration::from_secs(1);
/// Each attempt sends a step again.
const RETRY_REFUSAL_WITHIN: Duration = Duration::from_secs(60);
/// Each attempt fetches everything again.
const RETRY_UNFETCHED_AFTER: Duration = Duration::from_secs(300);
/// How long calls on the way to a pinned folder wait after the link has ended, for a quick restart.
const GRACE: Duration = Duration::from_secs(2);

pub(crate) enum Order {
    Pin(Vec<u8>),
    /// Only these are to stay pinned.
    Keep(BTreeSet<Ino>),
    Discard {
        even_unsent: bool,
    },
    Settle {
        only_latest: bool,
    },
}

#[derive(Default)]
pub(crate) struct Syncing {
    /// Whether there is a connection, on which nothing has been refused.
    pub is_in_touch: bool,
    /// Why there is none.
    pub trouble: Option<Refusal>,
    pub blocked: Option<(Ino, Instant)>,
    /// Why this machine could not take the last pull, and when that was. Its own changes still go.
    pub unfetched: Option<(Refusal, Instant)>,
    has_news: bool,
    /// A program waits for its changes to be sent.
    is_urgent: bool,
    /// Each with what lasts for as long as someone waits for it.
    orders: VecDeque<(Order, mpsc::Sender<Outcome>, Weak<()>)>,
    /// The bytes that the order at hand has fetched, and those that it is to.
    progress: (u64, u64),
    /// Counts them, so that an old one's end is not taken for the present one's.
    connection: u64,
    close: Option<Box<dyn Fn() + Send>>,
    is_stopping: bool,
    thread: Option<JoinHandle<()>>,
}

/// Counts what arrives, and stops fetching once a caller has gone.
struct Metered<'a>(&'a mut Connection, &'a Pins, Option<Weak<()>>);

impl Link for Metered<'_> {
    fn send(&mut self, request: Request) -> Result<()> {
        self.0.send(request)
    }

    fn receive(&mut self, waits: bool) -> Result<Option<Reply>> {
        let reply = self.0.receive(waits)?;
        if let Some(Reply::Edits(edits)) = &reply {
            if self
                .2
                .as_ref()
                .is_some_and(|caller| caller.strong_count() == 0)
            {
                return Err(Error::Stopped);
            }
            self.1.syncing.lock().progress.0 +=
                edits.iter().map(|edit| edit.weight() as u64).sum::<u64>();
        }
        Ok(reply)
    }
}

/// While it lasts, nothing is changed without the replica.
struct Switching {
    pins: Arc<Pins>,
    _closed: Closed,
}

impl Drop for Switching {
    fn drop(&mut self) {
        self.pins.move_handles();
        self.pins.remote.doubt_pages();
    }
}

struct Syncer {
    pins: Arc<Pins>,
    connection: Option<Connection>,
    retry: (Instant, Duration),
    pulled_at: Instant,
    /// The newest moment at the last look, and since when there have been unsent changes.
    seen: Seq,
    unsent_since: Option<Instant>,
    is_out_of_step: bool,
    /// The connection has the rest of a pull that was given up.
    needs_new_connection: bool,
    /// Of the order at hand.
    caller: Option<Weak<()>>,
}

impl Pins {
    pub(crate) fn start_syncing(self: &Arc<Self>) {
        let syncer = Syncer {
            pins: self.clone(),
            connection: None,
            retry: (Instant::now(), RETRY_AFTER),
            pulled_at: Instant::now(),
            seen: Seq::ZERO,
            unsent_since: None,
            is_out_of_step: false,
            needs_new_connection: false,
            caller: None,
        };
        self.syncing
            .lock()
            .thread
            .get_or_insert_with(|| std::thread::spawn(|| syncer.run()));
    }

    pub(crate) fn stop_syncing(&self) {
        let mut syncing = self.syncing.lock();
        syncing.is_stopping = true;
        // One that is only trying to connect is not waited for. It will touch nothing.
        let close = syncing.close.take();
        let thread = syncing.thread.take();
        drop(syncing);
        self.changed.notify_all();
        if let Some((close, thread)) = close.zip(thread) {
            close();
            let _ = thread.join();
        }
    }

    /// Returns once the first attempt to connect has had its result, or its time.
    pub fn await_contact(&self, patience: Duration) {
        let is_open = |syncing: &mut Syncing| !syncing.is_in_touch && syncing.trouble.is_none();
        self.changed
            .wait_while_for(&mut self.syncing.lock(), is_open, patience);
    }

    pub(crate) fn order(self: &Arc<Self>, order: Order, progress: Progress) -> Outcome {
        let (done, outcome) = mpsc::channel();
        let is_wanted = Arc::new(());
        self.syncing
            .lock()
            .orders
            .push_back((order, done, Arc::downgrade(&is_wanted)));
        self.start_syncing();
        self.changed.notify_all();
        loop {
            match outcome.recv_timeout(Duration::from_millis(200)) {
                Ok(outcome) => return outcome,
                Err(mpsc::RecvTimeoutError::Timeout) if !self.syncing.lock().is_stopping => {
                    let (done, total) = self.syncing.lock().progress;
                    if !progress(if total > 0 { done.min(total) } else { done }, total) {
                        return Err(refusal(Error::Stopped));
                    }
                }
                Err(_) => return Err(Refusal::for_now("it is being unmounted", "mount it again")),
            }
        }
    }

    /// Returns whether the server has every change so far, once it has or cannot be given them.
    pub fn await_push(&self) -> bool {
        let Some(local) = self.local() else {
            return true;
        };
        if !self.syncing.lock().is_in_touch {
            return false;
        }
        let now = local.replica.now();
        while local.replica.has_unsent(now) {
            let mut syncing = self.syncing.lock();
            if !syncing.is_in_touch {
                return false;
            }
            syncing.is_urgent = true;
            self.changed.notify_all();
            let sent = local.replica.sent();
            let is_waiting =
                |syncing: &mut Syncing| syncing.is_in_touch && local.replica.sent() == sent;
            self.changed
                .wait_while_for(&mut syncing, is_waiting, LOOK_EVERY);
        }
        true
    }
}

impl Syncer {
    fn run(mut self) {
        let pins = self.pins.clone();
        loop {
            let mut syncing = pins.syncing.lock();
            let has_work = |syncing: &Syncing| {
                let is_asked = syncing.is_in_touch && (syncing.is_urgent || syncing.has_news);
                syncing.is_stopping || !syncing.orders.is_empty() || is_asked
            };
            let patience = if pins.has_pins() {
                LOOK_EVERY
            } else {
                PULL_WITHIN
            };
            pins.changed
                .wait_while_for(&mut syncing, |syncing| !has_work(syncing), patience);
            if syncing.is_stopping {
                return;
            }
            let order = syncing.orders.pop_front();
            syncing.progress = (0, 0);
            drop(syncing);
            match (order, pins.local()) {
                (Some((order, done, caller)), _) => {
                    self.caller = Some(caller);
                    let _ = done.send(self.obey(order));
                    self.caller = None;
                }
                (None, Some(local))
                    if self.connection.is_some() || Instant::now() >= self.retry.0 =>
                {
                    let _ = self.attempt(&local, Self::keep_up);
                }
                (None, _) => {}
            }
        }
    }

    /// Runs `work` with a connection, which any failure ends.
    fn attempt<T>(
        &mut self,
        local: &Local,
        work: impl FnOnce(&mut Self, &Local, &mut dyn Link) -> Result<T>,
    ) -> Outcome<T> {
        let pins = self.pins.clone();
        let caller = self.caller.clone();
        let is_alive = pins.syncing.lock().is_in_touch;
        let connection = self.connection.take().filter(|_| is_alive);
        let result =
            connection
                .map_or_else(|| self.connect(local), Ok)
                .and_then(|mut connection| {
                    let result = work(self, local, &mut Metered(&mut connection, &pins, caller))
                        .map_err(refusal)?;
                    if std::mem::take(&mut self.needs_new_connection) {
                        // Its end is then no cut, and whoever waits for a push goes on waiting.
                        pins.syncing.lock().connection += 1;
                        self.retry.1 = Duration::ZERO;
                    } else {
                        self.connection = Some(connection);
                    }
                    Ok(result)
                });
        let mut syncing = pins.syncing.lock();
        syncing.trouble = result.as_ref().err().cloned();
        let longest = match &result {
            Ok(_) => RETRY_AFTER,
            Err(trouble) if trouble.is_denial => RETRY_REFUSAL_WITHIN,
            Err(_) => RETRY_CUT_WITHIN,
        };
        self.retry = (
            Instant::now() + self.retry.1.min(longest),
            (2 * self.retry.1).clamp(RETRY_AFTER, longest),
        );
        if let Err(trouble) = &result {
            syncing.is_in_touch = false;
            syncing.close = None;
            syncing.connection += 1;
            // A server that refuses is there.
            pins.remote.set_away((!trouble.is_denial).then_some(GRACE));
        }
        pins.changed.notify_all();
        result
    }

    fn connect(&mut self, local: &Local) -> Outcome<Connection> {
        let pins = self.pins.clone();
        let mut syncing = pins.syncing.lock();
        syncing.connection += 1;
        syncing.close = None;
        let number = syncing.connection;
        drop(syncing);
        let told = pins.clone();
        let mut connection = Connection::open(&pins.address, move |event| {
            let mut syncing = told.syncing.lock();
            match event {
                _ if syncing.connection != number => return,
                Event::News => syncing.has_news = true,
                Event::Ended => {
                    syncing.is_in_touch = false;
                    told.remote.set_away(Some(GRACE));
                }
            }
            told.changed.notify_all();
        })?;
        let mut syncing = pins.syncing.lock();
        if syncing.is_stopping {
            return Err(refusal(Error::Stopped));
        }
        syncing.close = Some(Box::new(connection.closer()));
        drop(syncing);
        pins.remote.set_away(None);
        pins.doubt_ways(local);
        local.replica.begin(&mut connection).map_err(refusal)?;
        let mut syncing = pins.syncing.lock();
        syncing.is_in_touch = true;
        syncing.has_news = true;
        syncing.is_urgent = true;
        pins.changed.notify_all();
        Ok(connection)
    }

    /// Does what is due.
    fn keep_up(&mut self, local: &Local, link: &mut dyn Link) -> Result<()> {
        // Nothing has been asked, so this can only be the end.
        if let Some(Reply::Refused { cause, hint }) = link.receive(false)? {
            return Err(Error::Declined { cause, hint });
        }
        let replica = &local.replica;
        let mut syncing = self.pins.syncing.lock();
        let is_urgent = std::mem::take(&mut syncing.is_urgent);
        let has_news =
            std::mem::take(&mut syncing.has_news) || self.pulled_at.elapsed() > PULL_WITHIN;
        let blocked = syncing.blocked;
        let failed_at = syncing.unfetched.as_ref().map(|(_, at)| *at);
        drop(syncing);
        let is_quiet = std::mem::replace(&mut self.seen, replica.newest()) == self.seen;
        if !is_quiet {
            self.unsent_since.get_or_insert_with(Instant::now);
        }
        let is_due = |since: Instant| is_quiet || since.elapsed() > PUSH_WITHIN;
        if is_urgent || self.unsent_since.is_some_and(is_due) {
            self.unsent_since = None;
            replica.push(link)?;
            self.pins.changed.notify_all();
        }
        let pulls = match blocked {
            Some((ino, since)) => {
                !replica.is_being_written(ino) && since.elapsed() > PUSH_WITHIN
                    || since.elapsed() > RETRY_BLOCKED_AFTER
            }
            None => has_news,
        };
        if !failed_at.map_or(pulls, |at| at.elapsed() > RETRY_UNFETCHED_AFTER) {
            return Ok(());
        }
        match self.pull(local, link, replica.roots(), false) {
            Err(error @ (Error::Declined { .. } | Error::Stopped)) => Err(error),
            Err(error) if self.is_out_of_step => Err(error),
            Err(error) => {
                self.pins.syncing.lock().unfetched = Some((refusal(error), Instant::now()));
                self.needs_new_connection = true;
                Ok(())
            }
            Ok(_) => Ok(()),
        }
    }

    fn pull(
        &mut self,
        local: &Local,
        link: &mut dyn Link,
        roots: BTreeSet<Ino>,
        awaits_others: bool,
    ) -> Result<Pulled> {
        let pins = &self.pins;
        let has_other_roots = roots != local.replica.roots();
        let switch = |is_staged: &dyn Fn(Ino) -> bool| -> Result<Option<Box<dyn Any>>> {
            if !has_other_roots && !pins.written_at_server().into_iter().any(is_staged) {
                return Ok(None);
            }
            let switching = Switching {
                pins: pins.clone(),
                _closed: pins.barrier.close(),
            };
            pins.remote.drain().map_err(|_| Error::Stopped)?;
            Ok(Some(Box::new(switching)))
        };
        let pull = Pull {
            roots,
            is_afresh: self.is_out_of_step,
            has_staged: false,
            awaits_others,
        };
        let pulled = local.replica.pull(link, &pull, &switch);
        // The two ends disagree on what the replica has, so it is sent everything on the next connection.
        self.is_out_of_step = match &pulled {
            Err(Error::Refused(Errno::NOENT | Errno::EXIST | Errno::INVAL)) => true,
            Err(_) => self.is_out_of_step,
            Ok(pulled) => self.is_out_of_step && *pulled != Pulled::Current,
        };
        self.pulled_at = Instant::now();
        pins.move_handles();
        let pulled = pulled?;
        let mut syncing = pins.syncing.lock();
        syncing.unfetched = None;
        syncing.blocked = match pulled {
            Pulled::Blocked(ino) => Some((ino, Instant::now())),
            Pulled::Current => None,
        };
        Ok(pulled)
    }

    fn obey(&mut self, order: Order) -> Outcome {
        let pins = self.pins.clone();
        let local = pins.open_replica()?;
        let outcome = self.carry_out(&local, order);
        if local.replica.roots().is_empty() {
            // Otherwise the server keeps its base until that expires.
            if let Some(mut connection) = self.connection.take() {
                let _ = local.replica.end(&mut connection);
            }
            pins.drop_replica(&local);
            let mut syncing = pins.syncing.lock();
            syncing.connection += 1;
            syncing.is_in_touch = false;
            syncing.trouble = None;
            syncing.blocked = None;
            syncing.unfetched = None;
            pins.remote.set_away(None);
        }
        outcome
    }

    fn carry_out(&mut self, local: &Local, order: Order) -> Outcome {
        let replica = &local.replica;
        let roots = match order {
            Order::Discard { even_unsent } => {
                if !even_unsent && replica.has_unsent(replica.now()) {
                    let _it_is_checked_again = self.attempt(local, |_, _, link| replica.push(link));
                }
                return replica.discard(even_unsent).map_err(refusal);
            }
            Order::Keep(roots) => roots,
            Order::Settle { only_latest } => {
                if only_latest {
                    self.attempt(local, |_, _, link| replica.push_only_latest(link))?;
                }
                replica.roots()
            }
            Order::Pin(path) => {
                let found = self.attempt(local, |_, _, link| replica.find(link, &path))?;
                let (ino, bytes) = found
                    .map_err(|cause| Refusal::denial(cause, "name a folder that you can list"))?;
                self.require_room(local, ino, bytes)?;
                self.pins.syncing.lock().progress = (0, bytes);
                replica.roots().into_iter().chain([ino]).collect()
            }
        };
        match self.attempt(local, |syncer, local, link| {
            syncer.pull(local, link, roots, true)
        })? {
            Pulled::Current => Ok(()),
            Pulled::Blocked(ino) => {
                let path = replica
                    .path_of(ino)
                    .ok()
                    .flatten()
                    .unwrap_or(b"a deleted file".into());
                Err(Refusal::for_now(
                    format!(
                        "{} is open here, and would be replaced",
                        String::from_utf8_lossy(&path)
                    ),
                    "close it, and try again",
                ))
            }
        }
    }

    fn require_room(&self, local: &Local, folder: Ino, bytes: u64) -> Outcome {
        let is_here = local.files.attributes(folder.node()).is_ok_and(|found| {
            annal_replica::Access::of_group(found.gid) != annal_replica::Access::Stub
        });
        let free_bytes = local.volume.free_bytes();
        if is_here || bytes <= free_bytes {
            return Ok(());
        }
        let keeper = self.pins.keeper.as_ref().map_err(Refusal::clone)?;
        Err(Refusal::denial(
            format!(
                "it has {}, and this machine has {} free for it",
                keeper.show_size(bytes),
                keeper.show_size(free_bytes)
            ),
            "pin a folder inside it, or set ANNAL_STATE_DIR to a larger disk",
        ))
    }
}
