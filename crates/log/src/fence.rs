//! One writer at a time.
//!
//! A writer creates `fence/EPOCH` on a quorum, then lists the fences and creates `fence/EARLIER-over` for each earlier
//! one. It acknowledges a record only if afterwards it finds its own epoch not over. Of two writers that join a store,
//! each creates before it lists, so either the later ends the earlier or the earlier sees the later and stops.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use annal_env::WallNanos;
use annal_seal::{Keyring, Kind};
use annal_store::{Error as StoreError, Listed};
use serde::{Deserialize, Serialize};

use crate::codec::{decode, encode};
use crate::members::{Member, Members};
use crate::{Error, Result};

const LOCK_ATTEMPTS: usize = 40;

/// Who a writer is, for the message that a second one gets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub host: String,
    pub pid: u32,
}

impl fmt::Display for Owner {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "process {} on {}", self.pid, self.host.escape_debug())
    }
}

#[derive(Serialize, Deserialize)]
struct Claim {
    owner: Owner,
    time: WallNanos,
}

pub(crate) struct Fence {
    pub epoch: u32,
    /// Tells apart two writers that were given one epoch by stores that could not see each other.
    pub writer: u64,
    /// Sealed under a fresh salt, so no other writer's bytes are the same.
    claim: Vec<u8>,
    over: AtomicBool,
}

fn name(epoch: u32) -> String {
    format!("fence/{epoch:08x}")
}

fn over_name(epoch: u32) -> String {
    format!("fence/{epoch:08x}-over")
}

/// The epochs in a listing, in order, each with whether it is over.
fn epochs(listed: &[Listed]) -> Vec<(u32, bool)> {
    let mut epochs: Vec<(u32, bool)> = Vec::new();
    for object in listed {
        let Some(epoch) = object.name.get(6..14).and_then(|hex| u32::from_str_radix(hex, 16).ok()) else { continue };
        epochs.pop_if(|(last, _)| *last == epoch);
        epochs.push((epoch, object.name.ends_with("-over")));
    }
    epochs
}

/// The newest epoch that a store has seen, with whether it is over there.
pub(crate) fn newest(member: &Member) -> Result<(u32, bool)> {
    let listed = member.store.list("fence").map_err(|cause| member.error(cause))?;
    let mut newest = epochs(&listed).pop().unwrap_or((0, true));
    // A listing may be short, and epochs count up by one.
    while member.store.exists(&name(newest.0.saturating_add(1))).map_err(|cause| member.error(cause))?
        && newest.0 < u32::MAX
    {
        newest = (newest.0 + 1, false);
    }
    Ok(newest)
}

impl Fence {
    /// Becomes the writer, if the last one has left or died or `take_over` is set.
    pub fn raise(members: &Members, keys: &Keyring, owner: Owner, take_over: bool) -> Result<Arc<Self>> {
        let patient = members.env.has_threads();
        let found = members.on_quorum(move |member| {
            // A writer that has just been killed holds its lock until its last thread has ended.
            for _ in 0..LOCK_ATTEMPTS {
                if member.try_lock()? == Some(false) && patient {
                    std::thread::sleep(Duration::from_millis(25));
                }
            }
            Ok((member.try_lock()?, newest(member)?))
        })?;
        let (last, over) = found.iter().map(|(_, (_, newest))| *newest).max().expect("a quorum is not empty");
        let locked = |state| found.iter().any(|(_, (lock, _))| *lock == Some(state));
        if !take_over && (locked(false) || !(over || locked(true))) {
            let read = |member: &Member| keys.open_whole(Kind::Fence, &member.store.get(&name(last)).ok()?).ok();
            let claim = found.iter().find_map(|(member, _)| decode::<Claim>(&read(member)?).ok());
            return Err(Error::Busy(claim.map(|claim| claim.owner)));
        }
        let fence = Arc::new(Self {
            epoch: last.checked_add(1).ok_or_else(|| Error::Damaged("a store holds an impossible fence".into()))?,
            writer: u64::from_le_bytes(members.env.random()),
            claim: keys.seal_whole(Kind::Fence, &encode(&Claim { owner, time: members.env.wall() })),
            over: AtomicBool::new(false),
        });
        let joining = fence.clone();
        let joined = members.on_quorum(move |member| joining.join(member))?;
        let won = joined.iter().filter(|(_, won)| *won).count();
        if won < members.quorum() || fence.is_over() { Err(Error::Busy(None)) } else { Ok(fence) }
    }

    /// Ends every earlier epoch on one store. Returns whether the fence there is this writer's.
    pub fn join(&self, member: &Member) -> Result<bool> {
        let store = &member.store;
        let join = || {
            store.tidy()?;
            let won = match store.create(&name(self.epoch), &self.claim) {
                // This may be our own write, if its reply was lost.
                Err(StoreError::Exists) => store.get(&name(self.epoch))? == self.claim,
                result => result.map(|()| true)?,
            };
            let mut earlier = epochs(&store.list("fence")?);
            if earlier.last().is_some_and(|last| *last > (self.epoch, false)) {
                self.over.store(true, Ordering::Relaxed);
                return Ok(false);
            }
            // Even a short listing must not spare the writer just before this one.
            if self.epoch > 1 && earlier.iter().all(|(epoch, _)| *epoch != self.epoch - 1) {
                earlier.push((self.epoch - 1, false));
            }
            for (epoch, _) in earlier.into_iter().filter(|(epoch, over)| *epoch < self.epoch && !over) {
                store.put(&over_name(epoch), &[&self.claim])?;
            }
            Ok(won)
        };
        join().map_err(|cause| member.error(cause))
    }

    /// Call after a write. Success means that any later writer which reads this store will see that write.
    pub fn confirm(&self, member: &Member) -> Result<()> {
        if member.store.exists(&over_name(self.epoch)).map_err(|cause| member.error(cause))? {
            self.over.store(true, Ordering::Relaxed);
        }
        if self.is_over() { Err(Error::Replaced) } else { Ok(()) }
    }

    pub fn is_over(&self) -> bool {
        self.over.load(Ordering::Relaxed)
    }

    /// Lets the next writer in without a wait.
    pub fn lower(&self, member: &Member) -> Result<()> {
        member.store.put(&over_name(self.epoch), &[&self.claim]).map_err(|cause| member.error(cause))
    }
}
