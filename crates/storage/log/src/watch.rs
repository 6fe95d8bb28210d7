//! Keeping in touch with the stores: a writer's heartbeat, stores that come back, and a reader that follows a writer.

use std::sync::Arc;
use std::time::Duration;

use crate::label::Sealed;
use crate::marker::Marker;
use crate::members::{Member, Members};
use crate::open::identify;
use crate::recover::{Chain, Scanner, Term};
use crate::{Error, Log, Recovered, Result};

const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(250);

impl Log {
    /// The stores, after an attempt to bring back those that are away if the rest are too few.
    pub(crate) fn members_with_quorum(&self) -> Result<Arc<Members>> {
        let members = self.members();
        while members.up().len() < members.quorum() {
            self.recall_stores();
            let up = members.up().len();
            if up >= members.quorum() {
                break;
            }
            // A store that was left behind for being slow is needed after all, so its call is waited for.
            let hoped_for = members.all.iter().filter(|member| member.may_answer()).count();
            if hoped_for < members.quorum() {
                return Err(members.shortage(members.quorum(), up));
            }
            self.writer()?;
            self.env.sleep(LOOK_AGAIN_AFTER);
        }
        Ok(members)
    }

    /// Looks for the stores that are away, and takes back those that answer.
    pub fn recall_stores(&self) {
        let members = self.members();
        let wanted = members.quorum().saturating_sub(members.up().len());
        // Whoever finds too few stores must wait for a recall that is under way, not give up beside it.
        let Some(_one_at_a_time) = (if wanted > 0 { Some(self.recalling.lock()) } else { self.recalling.try_lock() })
        else {
            return;
        };
        let (label, keys, fence) = (self.label(), self.keys.clone(), self.writer().ok().cloned());
        let idle = |member: &&Arc<Member>| !member.is_up() && member.is_idle();
        let asked = members.all.iter().chain(&members.leaving).filter(idle).cloned().collect();
        let terms = self.access.as_ref().map(|access| access.terms.clone()).unwrap_or_default();
        let recalled = members.on_each(asked, members.quorum().saturating_sub(members.up().len()), move |member| {
            let name = identify(member, keys.volume())?;
            if name.number <= label.private.number {
                if !label.require_same_history(&keys, member, name)? {
                    Scanner::new(&keys).require_not_diverged(member, &terms)?;
                }
            } else if fence.is_some() {
                return Err(Error::Diverged(member.store.location().to_owned()));
            }
            if let Some(fence) = fence.as_ref().filter(|_| label.private.is_member(member)) {
                member.unlock();
                member.try_lock()?;
                fence.join(member)?;
                label.bring_up_to_date(&keys, fence, member)?;
            }
            Ok(label.private.number)
        });
        // A store must not count towards a quorum with an older label than the others.
        for (member, _) in recalled.iter().filter(|(_, number)| *number == self.label().private.number) {
            let mut health = member.health.lock();
            // Only a writer can tell what a store lacks.
            (health.away, health.behind) = (None, self.fence.is_some());
        }
    }

    /// Shows that this writer is alive, and finds out if a store has gone or the writer has been replaced.
    pub fn beat(&self) {
        let (Ok(fence), members) = (self.writer().cloned(), self.members()) else { return };
        let (keys, env) = (self.keys.clone(), self.env.clone());
        let heartbeat = fence.heartbeat_if_due(&keys, &env);
        let asked = members.up().into_iter().filter(|member| member.store.is_local() || heartbeat.is_some());
        members.on_each(asked.collect(), 1, move |member| {
            let has_lock = member.try_lock()? == Some(true);
            fence.confirm(member)?;
            heartbeat.is_some().then(|| member.store.keep_reserve());
            heartbeat.as_ref().filter(|_| !has_lock).map_or(Ok(()), |beat| fence.beat(member, beat))
        });
    }

    /// For a reader: what has changed since the last call, if anything has.
    pub fn follow(&self) -> Result<Option<Recovered>> {
        let (Some(scanner), Some(access)) = (self.scanner.lock().clone(), &self.access) else { return Ok(None) };
        let mut journal = self.journal.lock();
        self.recall_stores();
        if let Some((newer, _)) = self.members().newer_label(self.keys.volume(), self.label().private.number)? {
            self.take_label(&newer, access)?;
        }
        // A writer on this machine moves the marker, so it is read before the journal.
        let (members, marker) = (self.members(), Marker::load(&*access.state)?);
        let enough = if self.read_only_reason.is_some() { members.need } else { members.quorum() };
        let mut chain = Chain::read(&members, &scanner, enough, false)?;
        let ((seen, seen_hash), tip) = (journal.newest(), chain.tip());
        // Stores that lag must not take a reader back in time.
        if (tip.head.epoch, tip.head.number) <= (seen.epoch, seen.number) {
            return Ok(None);
        }
        let checkpoint = chain.checkpoint(&self.keys)?;
        let is_copy = self.read_only_reason.is_some() && members.all[0].seat.holds_whole;
        marker.filter(|_| !is_copy).map_or(Ok(()), |marker| marker.check(&checkpoint.terms, &tip.head))?;
        self.mark_seen(&chain, &checkpoint.terms, None);
        *journal = crate::journal::Journal::after(tip.head, tip.hash, checkpoint.terms);
        let continues = chain
            .records
            .iter()
            .position(|record| record.hash == seen_hash)
            .filter(|_| tip.head.checkpoint == seen.checkpoint);
        chain.records.drain(..continues.map_or(0, |at| at + 1));
        Ok(Some(Recovered {
            manifest: continues.is_none().then_some(checkpoint.manifest),
            keys: self.keys.clone(),
            records: chain.records,
        }))
    }

    /// Makes the next [`Self::follow`] start again from the checkpoint.
    pub fn forget_position(&self) {
        *self.journal.lock() = crate::journal::Journal::after(Default::default(), [0; 32], Vec::new());
    }

    fn take_label(&self, sealed: &Sealed, access: &crate::open::Access) -> Result<()> {
        let (mut label, members) = (sealed.open(&access.slot)?, self.members());
        label.private.stand_alone(members.all[0].seat.store);
        if !self.keys.extend(&label.private.generations) {
            return Err(Error::Invalid("a change of keys has been undone; mount again".into()));
        }
        *self.members.write() =
            Arc::new(Members::of(&self.env, &label, Some(&members), |seat| (access.connect)(&seat.location)));
        *self.label.write() = Arc::new(label);
        Ok(())
    }

    pub(crate) fn mark_seen(&self, chain: &Chain, terms: &[Term], marked: Option<Marker>) {
        let Some(access) = &self.access else { return };
        // A reader may have seen a tip that was never acknowledged, but the record before it in the same epoch was.
        let before_tip = chain.records.iter().rev().nth(1).filter(|before| before.head.epoch == chain.tip().head.epoch);
        let settled = if self.is_writable() || chain.records.len() == 1 { chain.records.last() } else { before_tip };
        let seen = settled.and_then(|record| Marker::at(terms, record.head.changed));
        if let Some(seen) = seen.filter(|seen| Some(*seen) > marked.or_else(|| Marker::load(&*access.state).ok()?)) {
            seen.save(&*access.state);
        }
    }
}
