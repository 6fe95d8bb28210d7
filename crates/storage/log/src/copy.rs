//! Off-site copies: stores that hold every object whole, and trail the volume.
//!
//! A round sends objects first and records last, so whatever a copy's journal names is there. No
//! flush waits for one. So a copy is always the volume at one moment, and in a bucket that keeps
//! versions under a lock, its objects as of any time are a whole volume.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::fence::require_still_a_copy;
use crate::label::Sealed;
use crate::members::{Member, Shipped};
use crate::objects::list_shards;
use crate::record::parse_object_name;
use crate::recover::{Chain, Scanner};
use crate::roll_call::identify;
use crate::{Error, Log, ObjectId, Result, Spread};

/// Whatever reaches a locked copy is paid for until its lock ends, so churn must not.
const LOCKED_ROUND_EVERY: Duration = Duration::from_secs(3600);
const LOCKED_RETRY_AFTER: Duration = Duration::from_secs(30);

/// Which copies a round is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Recipients {
    All,
    Unlocked,
}

/// The acknowledged journal, for one round.
pub struct Shipment(Chain);

impl Log {
    fn is_trailing(&self, copy: &Member) -> bool {
        let changed = self
            .acknowledged
            .load(annal_env::sync::atomic::Ordering::Relaxed);
        let tip = copy
            .shipped
            .try_lock()
            .and_then(|shipped| shipped.as_ref()?.tip);
        tip.is_none_or(|(head, _)| head.number < changed)
    }

    /// Whether a copy lacks a change, or its locks are to be renewed.
    pub fn has_trailing_copy(&self) -> bool {
        self.members()
            .copies
            .iter()
            .any(|copy| self.is_trailing(copy) || copy.lock_needs_renewal())
    }

    pub fn has_trailing_unlocked_copy(&self) -> bool {
        self.members()
            .copies
            .iter()
            .any(|copy| !copy.is_locked() && self.is_trailing(copy))
    }

    pub fn has_locked_copy(&self) -> bool {
        self.members().copies.iter().any(|copy| copy.is_locked())
    }

    pub fn has_due_locked_copy(&self) -> bool {
        self.members()
            .copies
            .iter()
            .filter(|copy| copy.is_locked() && self.is_trailing(copy))
            .any(|copy| {
                let health = copy.health.lock();
                // A round that fails at its end has still locked in what it sent.
                let pause = match health.failed_rounds {
                    0 => LOCKED_ROUND_EVERY,
                    count => LOCKED_ROUND_EVERY.min(LOCKED_RETRY_AFTER * (1 << count.min(8)) / 2),
                };
                health
                    .last_round
                    .is_none_or(|at| self.env.uptime() >= at + pause)
            })
    }

    fn is_renewal_due(&self, copy: &Member) -> bool {
        let failed_at = copy
            .health
            .lock()
            .failed_renewal
            .as_ref()
            .map(|(at, _)| *at);
        copy.lock_needs_renewal()
            && failed_at.is_none_or(|at| self.env.uptime() >= at + LOCKED_RETRY_AFTER)
    }

    pub fn has_due_renewal(&self) -> bool {
        self.members()
            .copies
            .iter()
            .any(|copy| self.is_renewal_due(copy))
    }

    /// Extends the locks on what each copy holds, and sends it nothing new.
    pub fn renew_locks(&self) {
        for copy in self
            .members()
            .copies
            .iter()
            .filter(|copy| self.is_renewal_due(copy))
        {
            let shipped = copy.shipped.lock();
            self.renew_locks_of(copy, &|id| {
                shipped
                    .as_ref()
                    .is_some_and(|shipped| shipped.objects.contains_key(&id))
            });
        }
    }

    fn renew_locks_of(&self, copy: &Member, is_needed: &dyn Fn(ObjectId) -> bool) {
        let renewed = copy
            .store
            .renew_locks(&|name| ObjectId::parse(name).is_some_and(is_needed));
        let failure = renewed.err().map(|cause| {
            copy.count_error(&copy.error(cause.clone()));
            (self.env.uptime(), cause.to_string())
        });
        copy.health.lock().failed_renewal = failure;
    }

    /// For before a round, which counts as failed until it has ended well.
    pub fn note_round(&self, recipients: Recipients) {
        for copy in self.recipients(recipients) {
            let mut health = copy.health.lock();
            health.last_round = Some(self.env.uptime());
            health.failed_rounds += 1;
        }
    }

    fn recipients(&self, recipients: Recipients) -> Vec<Arc<Member>> {
        let mut copies = self.members().copies.clone();
        copies.retain(|copy| recipients == Recipients::All || !copy.is_locked());
        copies
    }

    /// `None` if a checkpoint has come meanwhile. The next try has better luck.
    pub fn begin_shipment(&self) -> Result<Option<Shipment>> {
        let mut journal = self.journal.lock();
        self.send_all(&mut journal)?;
        let members = self.members();
        let (_, hash) = journal.newest();
        drop(journal);
        let scanner = self
            .scanner
            .lock()
            .get_or_insert_with(|| Scanner::new(&self.keys))
            .clone();
        let mut chain = Chain::read(&members, &scanner, members.quorum(), false)?;
        // Anything later may not be acknowledged.
        let end = chain
            .records
            .iter()
            .position(|record| record.hash == hash && record.head.base == chain.tip().head.base);
        let Some(end) = end else { return Ok(None) };
        chain.records.truncate(end + 1);
        Ok(Some(Shipment(chain)))
    }

    /// Brings copies up to the shipment. `objects` must hold all that it names, and `load`
    /// gives one's bytes.
    pub fn ship(
        &self,
        recipients: Recipients,
        shipment: &Shipment,
        objects: &[Spread],
        load: &mut dyn FnMut(usize) -> Result<Bytes>,
    ) -> Result<()> {
        let mut result = Ok(());
        for copy in &self.recipients(recipients) {
            let mut shipped = copy.shipped.lock();
            match self.ship_to(copy, shipped.take(), &shipment.0, objects, load) {
                Ok(now) => {
                    *shipped = Some(now);
                    let mut health = copy.health.lock();
                    health.away = None;
                    health.behind = false;
                    health.lag_bytes = 0;
                    health.failed_rounds = 0;
                }
                Err(error) => {
                    copy.set_away(error.clone());
                    result = Err(error);
                }
            }
        }
        result
    }

    fn ship_to(
        &self,
        copy: &Arc<Member>,
        known: Option<Shipped>,
        chain: &Chain,
        objects: &[Spread],
        load: &mut dyn FnMut(usize) -> Result<Bytes>,
    ) -> Result<Shipped> {
        let label = self.label();
        let epoch = self.epoch();
        let failed = |cause| copy.error(cause);
        let name = identify(copy, self.keys.volume())?;
        require_still_a_copy(copy)?;
        if name.number > label.private.number {
            return Err(Error::Replaced);
        }
        // Someone may have been at the bucket, so a round to a locked copy goes by what is there,
        // and writes the label and the journal anew.
        let known = known.filter(|_| !copy.is_locked());
        let live: std::collections::HashSet<ObjectId> =
            objects.iter().map(|spread| spread.id).collect();
        // New changes must reach it even if its locks cannot be extended.
        self.renew_locks_of(copy, &|id| live.contains(&id));
        if name.number < label.private.number
            || copy.is_locked()
            || (known.is_none() && Sealed::faults(&*copy.store, name).next().is_some())
        {
            label.write(&self.keys, copy)?;
        }
        let listed = || {
            copy.store
                .tidy()
                .map_err(failed)
                .and_then(|()| list_shards(copy))
                .map(|objects| Shipped { objects, tip: None })
        };
        let is_listed_anew = known.is_none();
        let mut shipped = known.map_or_else(listed, Ok)?;
        // What a later writer has sent there would look needless.
        if is_listed_anew {
            let fence = self.writer()?.clone();
            self.members()
                .on_quorum(move |member| fence.confirm(member))?;
        }
        let wholes: Vec<Spread> = objects
            .iter()
            .map(|spread| spread.whole_in(copy.entry.number))
            .collect();
        let lacking: Vec<usize> = (0..wholes.len())
            .filter(|at| {
                shipped.objects.get(&wholes[*at].id) != Some(&wholes[*at].stored_shard_bytes())
            })
            .collect();
        let mut health = copy.health.lock();
        health.away = None;
        health.lag_bytes = lacking.iter().map(|at| u64::from(wholes[*at].bytes)).sum();
        drop(health);
        for at in lacking {
            match load(at) {
                Ok(object) => self.shard_writer(&wholes[at], &object)(copy)?,
                // One lost object must not keep everything after it from being copied.
                Err(error @ Error::Damaged(_)) => {
                    copy.count_error(&error);
                    continue;
                }
                Err(error) => return Err(error),
            }
            shipped
                .objects
                .insert(wholes[at].id, wholes[at].stored_shard_bytes());
            let mut health = copy.health.lock();
            health.lag_bytes = health.lag_bytes.saturating_sub(wholes[at].bytes.into());
        }

        // A new base gets an object that starts there, so that all before it can go.
        let tip = chain.tip();
        let held = shipped
            .tip
            .filter(|(head, _)| head.base == tip.head.base)
            .and_then(|(_, hash)| chain.records.iter().position(|record| record.hash == hash));
        chain.copy_range_to(copy, epoch, &chain.records[held.map_or(0, |at| at + 1)..])?;
        shipped.tip = Some((tip.head, tip.hash));

        // Whoever takes the copy over after this sees the new tip, and needs nothing that the
        // volume no longer does.
        require_still_a_copy(copy)?;
        if held.is_none() {
            let journal = copy.store.list("journal").map_err(failed)?;
            let mut needless = journal.iter().filter(|object| {
                parse_object_name(&object.name).is_some_and(|at| at < (epoch, tip.head.base))
            });
            needless
                .try_for_each(|object| copy.store.delete(&object.name))
                .map_err(failed)?;
        }

        let mut dead: Vec<ObjectId> = shipped
            .objects
            .extract_if(|id, _| id.epoch <= epoch && !live.contains(id))
            .map(|(id, _)| id)
            .collect();
        dead.sort();
        dead.iter()
            .try_for_each(|id| copy.store.delete(&id.name()))
            .map_err(failed)?;

        Ok(shipped)
    }
}
