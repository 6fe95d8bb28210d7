//! One writer at a time.
//!
//! On each store a writer puts a bid under a name of its own, `fence/EPOCH-by-WRITER`, and then
//! lists the fences. If it sees no rival's bid for that epoch it creates `fence/EPOCH`, and it
//! needs that on a quorum. It also puts `fence/EARLIER-over` for each earlier epoch, and
//! acknowledges a record only if afterwards it finds its own not over.
//!
//! Of two writers that join a store, each puts before it lists, so at least one sees the other. In
//! different epochs, either the later ends the earlier or the earlier sees the later and stops. In
//! one epoch, at most one sees no rival. All this asks of a store is that a listing or a read shows
//! each write that has returned. Create-if-absent, where a store has it, also keeps out a writer of
//! format 1, which makes no bid.

use std::sync::Arc;
use std::time::Duration;

use annal_env::sync::Mutex;
use annal_env::sync::atomic::{AtomicBool, Ordering};
use annal_env::{Env, WallNanos};
use annal_seal::{Keyring, Kind};
use annal_store::{Error as StoreError, Listed, Lock, Store};
use serde::{Deserialize, Serialize};

use crate::codec::{decode, encode};
use crate::listing::list_whole;
use crate::members::{Member, Members};
use crate::{Error, Owner, Result};

const LOCK_ATTEMPTS: usize = 40;
/// In a store that has no lock which ends with its holder, a writer shows in this object that it is
/// alive.
const HEARTBEAT: &str = "fence/beat";
/// Each costs a PUT and a GET, which at this rate come to $0.35 a month.
const BEAT_EVERY: Duration = Duration::from_secs(40);
const LAPSED_AFTER_NANOS: WallNanos = 90_000_000_000;
const WATCHED_SECONDS: u64 = BEAT_EVERY.as_secs() + 10;
/// In the state directory.
const MACHINE: &str = "label/machine";

#[derive(Clone, Default, Serialize, Deserialize)]
struct Claim {
    owner: Owner,
    time: WallNanos,
    /// The identity of a state directory whose lock the writer holds for as long as it lives.
    machine: Option<[u8; 16]>,
}

/// A process that wants to write.
#[derive(Default)]
pub(crate) struct Claimant {
    claim: Claim,
    take_over: bool,
    machine_lock: Option<Box<dyn Send + Sync>>,
}

impl Claimant {
    pub fn new(owner: Owner, take_over: bool, state: &dyn Store, env: &Env) -> Self {
        let machine_lock = patiently(env, || state.lock(), |lock| matches!(lock, Ok(Lock::Busy)));
        let machine_lock = if let Ok(Lock::Held(guard)) = machine_lock {
            Some(guard)
        } else {
            None
        };
        let _made_or_there = state.create(MACHINE, &env.random::<16>());
        let machine = machine_lock
            .as_ref()
            .and_then(|_| state.get(MACHINE).ok()?.try_into().ok());
        Self {
            claim: Claim {
                owner,
                time: env.wall(),
                machine,
            },
            take_over,
            machine_lock,
        }
    }
}

/// A writer that has just been killed holds its locks until its last thread has ended.
fn patiently<T>(env: &Env, attempt: impl Fn() -> T, is_busy: impl Fn(&T) -> bool) -> T {
    for _ in 0..LOCK_ATTEMPTS {
        match attempt() {
            result if is_busy(&result) => env.sleep(Duration::from_millis(25)),
            result => return result,
        }
    }
    attempt()
}

/// A heartbeat that looks old may only be by another clock than ours, so this watches for the next
/// one.
fn stays_silent<T>(env: &Env, stores: &[(Arc<Member>, T)]) -> bool {
    let heartbeats = || {
        stores
            .iter()
            .map(|(member, _)| member.store.get(HEARTBEAT).ok())
            .collect::<Vec<_>>()
    };
    let first = heartbeats();
    for _ in 0..WATCHED_SECONDS {
        env.sleep(Duration::from_secs(1));
        if heartbeats()
            .iter()
            .zip(&first)
            .any(|(now, first)| now.is_some() && now != first)
        {
            return false;
        }
    }
    true
}

/// Only a writer makes fences, so a copy that has one has been made a volume of its own.
pub(crate) fn require_still_a_copy(copy: &Member) -> Result<()> {
    match list_whole(&*copy.store, "fence") {
        Ok(fences) if !fences.is_empty() => Err(Error::Diverged(copy.store.location().to_owned())),
        Ok(_) | Err(annal_store::Error::Gone) => Ok(()),
        Err(cause) => Err(copy.error(cause)),
    }
}

pub(crate) struct Fence {
    pub epoch: u32,
    /// Tells apart two writers that were given one epoch by stores that could not see each other.
    pub writer: u64,
    /// Whether the last writer ended without closing, or may still be running.
    pub follows_crash: bool,
    /// Sealed under a fresh salt, so no other writer's bytes are the same.
    claim: Vec<u8>,
    over: AtomicBool,
    claimant: Mutex<Claimant>,
    last_beat: Mutex<Duration>,
    env: Env,
}

fn name(epoch: u32) -> String {
    format!("fence/{epoch:08x}")
}

fn over_name(epoch: u32) -> String {
    format!("fence/{epoch:08x}-over")
}

/// What the names of an epoch's bids start with. They sort between its fence and its end.
fn bid_prefix(epoch: u32) -> String {
    format!("fence/{epoch:08x}-by-")
}

fn epoch_of(object: &Listed) -> Option<u32> {
    u32::from_str_radix(object.name.get(6..14)?, 16).ok()
}

/// The names of the bids for an epoch, in order.
fn bids(listed: &[Listed], epoch: u32) -> impl Iterator<Item = &String> {
    let prefix = bid_prefix(epoch);
    listed
        .iter()
        .map(|object| &object.name)
        .filter(move |name| name.starts_with(&prefix))
}

/// The epochs in a listing, in order, each with whether it is over.
fn epochs(listed: &[Listed]) -> Vec<(u32, bool)> {
    let mut epochs: Vec<(u32, bool)> = Vec::new();
    for object in listed {
        let Some(epoch) = epoch_of(object) else {
            continue;
        };
        epochs.pop_if(|(last, _)| *last == epoch);
        epochs.push((epoch, object.name.ends_with("-over")));
    }
    epochs
}

/// The newest epoch that a store has seen, with whether it is over there.
pub(crate) fn newest(member: &Member) -> Result<(u32, bool)> {
    let listed = list_whole(&*member.store, "fence").map_err(|cause| member.error(cause))?;
    Ok(epochs(&listed).pop().unwrap_or((0, true)))
}

impl Fence {
    /// Becomes the writer, in an epoch later than `after`, if the last one has left or died or is
    /// to be replaced.
    pub fn raise(
        members: &Members,
        keys: &Keyring,
        claimant: Claimant,
        after: u32,
    ) -> Result<Arc<Self>> {
        let env = members.env.clone();
        let found = members.on_quorum(move |member| {
            Ok((
                patiently(&env, || member.try_lock(), |lock| *lock == Ok(Some(false)))?,
                newest(member)?,
            ))
        })?;
        let (last, over) = found
            .iter()
            .map(|(_, (_, newest))| *newest)
            .max()
            .expect("a quorum is not empty");
        let is_locked = found.iter().any(|(_, (lock, _))| *lock == Some(false));
        // A free lock says nothing of a writer that never reached that store.
        let has_let_go = found
            .iter()
            .any(|(_, (lock, (epoch, _)))| *lock == Some(true) && *epoch == last);
        if !claimant.take_over && (is_locked || !(over || has_let_go)) {
            let is_unsure = std::cell::Cell::new(false);
            let read = |member: &Member, name: &str| {
                let sealed = member.store.get(name);
                is_unsure.set(
                    is_unsure.get()
                        || sealed
                            .as_ref()
                            .is_err_and(|cause| *cause != StoreError::NotFound),
                );
                decode::<Claim>(&keys.open_whole(Kind::Fence, &sealed.ok()?).ok()?).ok()
            };
            let newest = |name: &str| {
                found
                    .iter()
                    .filter_map(|(member, _)| read(member, name))
                    .max_by_key(|claim| claim.time)
            };
            // A writer that is just arriving, or that died as it did, has left only a bid.
            let newest_bid = || {
                let listed: Vec<Listed> = found
                    .iter()
                    .flat_map(|(member, _)| member.store.list("fence").unwrap_or_default())
                    .collect();
                bids(&listed, last)
                    .filter_map(|bid| newest(bid))
                    .max_by_key(|claim| claim.time)
            };
            let claim = newest(&name(last)).or_else(newest_bid);
            let beat = newest(HEARTBEAT);
            let died_here = claim.as_ref().is_some_and(|claim| {
                claim.machine.is_some() && claim.machine == claimant.claim.machine
            });
            let own_cluster = claimant.claim.owner.cluster;
            let is_peer = own_cluster.is_some()
                && claim
                    .as_ref()
                    .is_some_and(|claim| claim.owner.cluster == own_cluster);
            let last_sign = claim.iter().chain(&beat).map(|claim| claim.time).max();
            let lapsed = claim.is_some()
                && !is_unsure.get()
                && last_sign.is_some_and(|time| {
                    members.env.wall().saturating_sub(time) > LAPSED_AFTER_NANOS
                });
            if is_locked
                || !(died_here || is_peer || (lapsed && stays_silent(&members.env, &found)))
            {
                return Err(Error::Busy(claim.map(|claim| claim.owner)));
            }
        }
        let fence = Arc::new(Self {
            epoch: last
                .max(after)
                .checked_add(1)
                .ok_or_else(|| Error::Damaged("a store holds an impossible fence".into()))?,
            writer: u64::from_le_bytes(members.env.random()),
            follows_crash: !over,
            claim: keys.seal_whole(Kind::Fence, &encode(&claimant.claim)),
            over: AtomicBool::new(false),
            claimant: Mutex::new(claimant),
            last_beat: Mutex::new(members.env.steady()),
            env: members.env.clone(),
        });
        let joining = fence.clone();
        let joined = members.on_quorum(move |member| joining.join(member))?;
        let won = joined.iter().filter(|(_, won)| *won).count();
        if won >= members.quorum() && !fence.is_over() {
            return Ok(fence);
        }
        // It will write nothing, so its bids need keep nobody out.
        let bid = fence.bid_name();
        members.on_each(members.up(), members.quorum(), move |member| {
            member
                .store
                .delete(&bid)
                .map_err(|cause| member.error(cause))
        });
        Err(Error::Busy(None))
    }

    fn bid_name(&self) -> String {
        format!("{}{:016x}", bid_prefix(self.epoch), self.writer)
    }

    /// Puts this writer's bid, and then lists the fences. Of bids that cross, the first by name
    /// waits for the others to be withdrawn, so that one of the writers gets in.
    fn bid(&self, store: &dyn Store) -> annal_store::Result<Vec<Listed>> {
        let own = self.bid_name();
        // A store that returns has it already, and may have no room for it again.
        if !store.exists(&own)? {
            store.put(&own, &[&self.claim])?;
        }
        let should_wait = |listed: &[Listed]| {
            let bids: Vec<_> = bids(listed, self.epoch).collect();
            bids.len() > 1
                && *bids[0] == own
                && listed.iter().all(|object| object.name != name(self.epoch))
        };
        patiently(
            &self.env,
            || list_whole(store, "fence"),
            |listed| listed.as_deref().is_ok_and(should_wait),
        )
    }

    /// Ends every earlier epoch on one store. Returns whether the fence there is this writer's.
    pub fn join(&self, member: &Member) -> Result<bool> {
        let store = &member.store;
        let is_outranked = |epochs: &[(u32, bool)]| {
            let is_outranked = epochs
                .last()
                .is_some_and(|last| *last > (self.epoch, false));
            self.over.fetch_or(is_outranked, Ordering::Relaxed);
            is_outranked
        };
        let join = || {
            // What is half done in a folder may be a later writer's.
            if store.is_local()
                && store
                    .list("fence")
                    .is_ok_and(|listed| is_outranked(&epochs(&listed)))
            {
                return Ok(false);
            }
            store.tidy()?;
            let listed = self.bid(&**store)?;
            let earlier = epochs(&listed);
            if is_outranked(&earlier) {
                return Ok(false);
            }
            let has_rival = bids(&listed, self.epoch).any(|bid| *bid != self.bid_name());
            let won = !has_rival && self.claim_fence(&**store, &listed)?;
            for (epoch, _) in earlier
                .into_iter()
                .filter(|(epoch, over)| *epoch < self.epoch && !over)
            {
                store.put(&over_name(epoch), &[&self.claim])?;
            }
            // Whoever still bids for an earlier epoch sees this one's fence, which stays, and
            // stops.
            let is_spent = |object: &&Listed| {
                epoch_of(object).is_some_and(|epoch| {
                    epoch < self.epoch && object.name.starts_with(&bid_prefix(epoch))
                })
            };
            for spent in listed.iter().filter(|object| won && is_spent(object)) {
                let _the_next_writer_tries_again = store.delete(&spent.name);
            }
            Ok(won)
        };
        join().map_err(|cause| member.error(cause))
    }

    /// Creates this epoch's fence, and returns whether it is this writer's.
    fn claim_fence(&self, store: &dyn Store, listed: &[Listed]) -> annal_store::Result<bool> {
        let name = name(self.epoch);
        // Some servers would replace it.
        let created = if listed.iter().any(|object| object.name == name) {
            Err(StoreError::Exists)
        } else {
            store.create(&name, &self.claim)
        };
        match created {
            // This may be our own write, if its reply was lost.
            Err(StoreError::Exists) => Ok(store.get(&name)? == self.claim),
            created => created.map(|()| true),
        }
    }

    /// Call after a write. Success means that any later writer which reads this store will see that
    /// write.
    pub fn confirm(&self, member: &Member) -> Result<()> {
        if member
            .store
            .exists(&over_name(self.epoch))
            .map_err(|cause| member.error(cause))?
        {
            self.over.store(true, Ordering::Relaxed);
        }
        if self.is_over() {
            Err(Error::Replaced)
        } else {
            Ok(())
        }
    }

    pub fn is_over(&self) -> bool {
        self.over.load(Ordering::Relaxed)
    }

    pub fn heartbeat_if_due(&self, keys: &Keyring, env: &Env) -> Option<Vec<u8>> {
        let mut last_beat = self.last_beat.lock();
        (env.steady() >= *last_beat + BEAT_EVERY).then(|| {
            *last_beat = env.steady();
            keys.seal_whole(
                Kind::Fence,
                &encode(&Claim {
                    time: env.wall(),
                    ..self.claimant.lock().claim.clone()
                }),
            )
        })
    }

    pub fn beat(&self, member: &Member, heartbeat: &[u8]) -> Result<()> {
        member
            .store
            .put(HEARTBEAT, &[heartbeat])
            .map_err(|cause| member.error(cause))
    }

    pub fn release_machine(&self) {
        self.claimant.lock().machine_lock.take();
    }

    /// Lets the next writer in without a wait.
    pub fn lower(&self, member: &Member) -> Result<()> {
        member
            .store
            .put(&over_name(self.epoch), &[&self.claim])
            .map_err(|cause| member.error(cause))
    }
}
