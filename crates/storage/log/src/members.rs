//! The stores of an open volume: which are answering, and how many must agree.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use annal_env::Env;
use annal_env::sync::{Condvar, Mutex};
use annal_store::{Lock, Space, Store};

use crate::label::{Label, Role, StoreEntry};
use crate::record::{Hash, Head, Record};
use crate::{Error, ObjectId, Result, Spread, StoreRole, StoreStatus};

/// How long a store may keep the others waiting, once they are enough, before work goes on without
/// it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(3);

pub(crate) struct Member {
    pub entry: StoreEntry,
    pub store: Arc<dyn Store>,
    pub health: Mutex<Health>,
    pub lane: Mutex<Lane>,
    /// For a copy.
    pub shipped: Mutex<Option<Shipped>>,
    lock: Mutex<Option<Box<dyn Send + Sync>>>,
}

#[derive(Clone)]
pub(crate) struct Outgoing {
    pub record: Arc<Record>,
    pub starts_object: bool,
}

/// One store's part of the journal.
#[derive(Default)]
pub(crate) struct Lane {
    pub waiting: Vec<Outgoing>,
    pub busy: bool,
    /// The object being appended to, and its length.
    pub object: Option<(String, u64)>,
    pub queued: u64,
    pub written: u64,
}

/// What a copy is known to hold. It is forgotten after an error.
pub(crate) struct Shipped {
    pub objects: HashMap<ObjectId, u64>,
    /// The newest record.
    pub tip: Option<(Head, Hash)>,
}

#[derive(Default)]
pub(crate) struct Health {
    /// Why nothing is being written to it.
    pub away: Option<Error>,
    /// Whether it is away only because a call has not returned, so that it may yet be back.
    is_late: bool,
    /// Whether it may lack something that was written while it was away.
    pub behind: bool,
    /// How much it is known to lack.
    pub lag_bytes: u64,
    /// Counts up whenever it misses something.
    pub absences: u64,
    /// Calls that have not returned. A store that hangs gets no more.
    calls: usize,
    measuring: bool,
    /// Until then, reads go to it only if the other stores fail. It may just be busy, so writes
    /// still do.
    pub slow_until: Option<Duration>,
    pub errors: u64,
    pub last_error: Option<String>,
    pub space: Option<Space>,
    /// For a copy, the uptime at the start of its last round.
    pub last_round: Option<Duration>,
    pub failed_rounds: u32,
    /// When its locks last could not be renewed, and why.
    pub failed_renewal: Option<(Duration, String)>,
}

/// A call to a store that is under way.
pub(crate) struct Call(Arc<Member>);

impl std::ops::Deref for Call {
    type Target = Member;

    fn deref(&self) -> &Member {
        &self.0
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.0.health.lock().calls -= 1;
    }
}

impl Member {
    pub fn begin_call(self: &Arc<Self>) -> Call {
        self.health.lock().calls += 1;
        Call(self.clone())
    }

    pub fn is_idle(&self) -> bool {
        let calls = self.health.lock().calls;
        calls == 0 && !self.lane.lock().busy
    }

    /// A store that is full still answers.
    pub fn is_readable(&self) -> bool {
        self.health.lock().away.as_ref().is_none_or(Error::is_full)
    }

    /// Notes that something was written without it.
    pub fn miss(&self, bytes: usize) {
        let mut health = self.health.lock();
        health.behind = true;
        health.lag_bytes += bytes as u64;
        health.absences += 1;
    }

    pub fn new(entry: StoreEntry, store: Arc<dyn Store>) -> Arc<Self> {
        if entry.role != Role::Copy {
            store.be_patient();
        }
        Arc::new(Self {
            entry,
            store,
            health: Mutex::default(),
            lane: Mutex::default(),
            shipped: Mutex::default(),
            lock: Mutex::default(),
        })
    }

    pub fn is_locked(&self) -> bool {
        self.store.lock_state().is_some()
    }

    pub fn lock_needs_renewal(&self) -> bool {
        self.store
            .lock_state()
            .is_some_and(|state| state.needs_renewal())
    }

    pub fn is_up(&self) -> bool {
        self.health.lock().away.is_none()
    }

    pub fn error(&self, cause: annal_store::Error) -> Error {
        Error::store(&*self.store, cause)
    }

    pub fn count_error(&self, error: &Error) {
        let mut health = self.health.lock();
        health.errors += 1;
        let text = error.to_string();
        if health.last_error.as_ref() != Some(&text) {
            tracing::warn!("{text}");
        }
        health.last_error = Some(text);
    }

    pub fn set_away(&self, error: Error) {
        self.leave(error, false);
    }

    pub fn set_too_slow(&self) {
        self.leave(
            self.error(annal_store::Error::Failed(
                "it does not answer in time".into(),
            )),
            true,
        );
    }

    fn leave(&self, error: Error, is_late: bool) {
        self.count_error(&error);
        let mut health = self.health.lock();
        health.away = Some(error);
        health.is_late = is_late;
        drop(health);
        self.miss(0);
    }

    /// Whether it is up, or has at least not failed.
    pub fn may_answer(&self) -> bool {
        let health = self.health.lock();
        health.away.is_none() || health.is_late
    }

    /// Whether the lock is ours; `None` if the store has none.
    pub fn try_lock(&self) -> Result<Option<bool>> {
        if self.lock.lock().is_some() {
            return Ok(Some(true));
        }
        Ok(
            match self.store.lock().map_err(|cause| self.error(cause))? {
                Lock::Held(guard) => Some(self.lock.lock().replace(guard).is_none()),
                Lock::Busy => Some(false),
                Lock::Unsupported => None,
            },
        )
    }

    pub fn unlock(&self) {
        self.lock.lock().take();
    }

    pub fn status(&self, label: &Label) -> StoreStatus {
        let health = self.health.lock();
        StoreStatus {
            location: annal_store::split_lock(self.store.location()).0.to_owned(),
            role: match label.private.role_of(self.entry.store) {
                Some(Role::Member) => StoreRole::Member,
                Some(Role::Copy) => StoreRole::Copy,
                _ => StoreRole::Leaving,
            },
            lag_bytes: health.lag_bytes,
            last_scrub: None,
            answering: health.away.is_none(),
            behind: health.behind,
            errors: health.errors,
            last_error: health.last_error.clone(),
            versioned: self.store.is_versioned(),
            lock: self.store.lock_state(),
            renewal_error: health
                .failed_renewal
                .as_ref()
                .map(|(_, cause)| cause.clone()),
        }
    }
}

pub(crate) struct Members {
    pub env: Env,
    /// Those that are written, and count towards a quorum.
    pub all: Vec<Arc<Member>>,
    pub leaving: Vec<Arc<Member>>,
    pub copies: Vec<Arc<Member>>,
    pub need: usize,
}

impl Members {
    /// The stores that a label lists. Those that `known` has keep their state.
    pub fn of(
        env: &Env,
        label: &Label,
        known: Option<&Self>,
        store_of: impl Fn(&StoreEntry) -> Arc<dyn Store>,
    ) -> Self {
        let member = |entry: &StoreEntry| {
            let known = known
                .into_iter()
                .flat_map(Self::everyone)
                .find(|member| member.entry.store == entry.store);
            known
                .cloned()
                .unwrap_or_else(|| Member::new(entry.clone(), store_of(entry)))
        };
        let with_role = |role| {
            label
                .private
                .entries
                .iter()
                .filter(|entry| entry.role == role)
                .map(member)
                .collect()
        };
        let [all, leaving, copies] = [Role::Member, Role::Leaving, Role::Copy].map(with_role);
        Self {
            env: env.clone(),
            all,
            leaving,
            copies,
            need: label.private.need.into(),
        }
    }

    pub fn everyone(&self) -> impl Iterator<Item = &Arc<Member>> {
        self.all.iter().chain(&self.leaving).chain(&self.copies)
    }

    /// The store for each shard.
    pub fn holders<'a>(
        &'a self,
        spread: &'a Spread,
    ) -> impl Iterator<Item = Option<&'a Arc<Member>>> {
        spread.holders.iter().map(|entry| self.numbered(*entry))
    }

    /// Where an object is now: a copy that has become the volume holds the earlier objects whole.
    pub fn as_held<'a>(&self, spread: &'a Spread) -> Cow<'a, Spread> {
        let heir = self
            .all
            .iter()
            .chain(&self.leaving)
            .find(|member| member.entry.holds_whole);
        let heir = heir.filter(|_| self.holders(spread).all(|holder| holder.is_none()));
        heir.map_or(Cow::Borrowed(spread), |heir| {
            Cow::Owned(spread.whole_in(heir.entry.number))
        })
    }

    /// Any two sets of this size share a store, and each can rebuild the volume.
    pub fn quorum(&self) -> usize {
        (self.all.len() / 2 + 1).max(self.need)
    }

    pub fn reads_promptly(&self, member: &Member) -> bool {
        member.is_readable()
            && member
                .health
                .lock()
                .slow_until
                .is_none_or(|until| self.env.steady() >= until)
    }

    pub fn up(&self) -> Vec<Arc<Member>> {
        self.all
            .iter()
            .filter(|member| member.is_up())
            .cloned()
            .collect()
    }

    pub fn numbered(&self, entry: u16) -> Option<&Arc<Member>> {
        self.all
            .iter()
            .chain(&self.leaving)
            .find(|member| member.entry.number == entry)
    }

    /// Runs `call` on every store that is up, and fails unless a quorum succeeds.
    pub fn on_quorum<T: Send + 'static>(
        &self,
        call: impl Fn(&Member) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<(Arc<Member>, T)>> {
        let answers = self.on_each(self.up(), self.quorum(), call);
        if answers.len() < self.quorum() {
            Err(self.shortage(self.quorum(), answers.len()))
        } else {
            Ok(answers)
        }
    }

    /// Runs `call` on the given stores at once, and returns the successes. A store that fails is
    /// set away, as is one that is still working well after `enough` others have succeeded.
    pub fn on_each<T: Send + 'static>(
        &self,
        asked: Vec<Arc<Member>>,
        enough: usize,
        call: impl Fn(&Member) -> Result<T> + Send + Sync + 'static,
    ) -> Vec<(Arc<Member>, T)> {
        self.on_each_within(asked, enough, None, call)
    }

    /// Gives up after `limit`, even on stores that are needed.
    pub fn on_each_within<T: Send + 'static>(
        &self,
        asked: Vec<Arc<Member>>,
        enough: usize,
        limit: Option<Duration>,
        call: impl Fn(&Member) -> Result<T> + Send + Sync + 'static,
    ) -> Vec<(Arc<Member>, T)> {
        let started = self.env.steady();
        let answers: Vec<Option<Option<T>>> = asked.iter().map(|_| None).collect();
        let shared = Arc::new((Mutex::new(answers), Condvar::new(), call));
        for (index, member) in asked.iter().map(Member::begin_call).enumerate() {
            let shared = shared.clone();
            let work = move || {
                let answer = shared.2(&member)
                    .map_err(|error| member.set_away(error))
                    .ok();
                drop(member);
                if let Some(slot) = shared.0.lock().get_mut(index) {
                    *slot = Some(answer);
                }
                shared.1.notify_one();
            };
            if self.everyone().count() == 1 && limit.is_none() {
                work()
            } else {
                self.env.spawn(work)
            }
        }
        let mut answers = shared.0.lock();
        let open = |answers: &[Option<Option<T>>]| answers.iter().any(Option::is_none);
        let short = |answers: &mut Vec<Option<Option<T>>>| {
            open(answers) && answers.iter().flatten().flatten().count() < enough
        };
        match limit {
            Some(limit) => _ = shared.1.wait_while_for(&mut answers, short, limit),
            None => shared.1.wait_while(&mut answers, short),
        }
        // A link that is slow for every store is not the fault of the last one to finish.
        let patience = PATIENCE + limit.map_or(self.env.steady() - started, |_| Duration::ZERO);
        shared
            .1
            .wait_while_for(&mut answers, |answers| open(answers), patience);
        let answers = std::mem::take(&mut *answers);
        let mut successes = Vec::new();
        for (member, answer) in asked.into_iter().zip(answers) {
            match answer {
                Some(Some(value)) => successes.push((member, value)),
                Some(None) => {}
                None => member.set_too_slow(),
            }
        }
        successes
    }

    /// The error for too few answers: the one cause that explains it, or else all of them.
    pub fn shortage(&self, needed: usize, answered: usize) -> Error {
        let causes: Vec<Error> = self
            .all
            .iter()
            .filter_map(|member| member.health.lock().away.clone())
            .collect();
        let decisive =
            |error: &&Error| self.all.len() == 1 || error.is_full() || **error == Error::Replaced;
        causes.iter().find(decisive).cloned().unwrap_or_else(|| {
            let causes = causes
                .iter()
                .map(Error::to_string)
                .collect::<Vec<_>>()
                .join("; ");
            Error::TooFewStores {
                needed,
                answered,
                causes,
            }
        })
    }

    pub fn measure_space(&self) {
        let begin = |member: &&Arc<Member>| {
            member.store.is_local()
                && member.is_readable()
                && !std::mem::replace(&mut member.health.lock().measuring, true)
        };
        self.on_each(
            self.all.iter().filter(begin).cloned().collect(),
            0,
            |member| {
                let space = member.store.space();
                let mut health = member.health.lock();
                health.space = space.unwrap_or(health.space);
                health.measuring = false;
                Ok(())
            },
        );
    }

    /// Every store takes an equal share, so the smallest decides.
    pub fn space(&self) -> Option<Space> {
        let spaces: Vec<Space> = self
            .all
            .iter()
            .filter(|member| member.is_readable())
            .filter_map(|member| member.health.lock().space)
            .collect();
        let free_bytes = spaces.iter().map(|space| space.free_bytes).min()?;
        let with_reserve = spaces
            .iter()
            .map(|space| space.free_bytes + space.reserve_bytes)
            .min()?;
        Some(Space {
            total_bytes: spaces.iter().map(|space| space.total_bytes).min()? * self.need as u64,
            free_bytes: free_bytes * self.need as u64,
            reserve_bytes: (with_reserve - free_bytes) * self.need as u64,
        })
    }
}
