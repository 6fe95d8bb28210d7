//! Taking back stores that were away.

use std::sync::Arc;
use std::time::Duration;

use crate::members::{Member, Members};
use crate::recover::Scanner;
use crate::roll_call::identify;
use crate::{Error, Log, Result};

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
            // A store that was left behind for being slow is needed after all, so its call is
            // waited for.
            let hoped_for = members
                .all
                .iter()
                .filter(|member| member.may_answer())
                .count();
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
        // Whoever finds too few stores must wait for a recall that is under way, not give up beside
        // it.
        let Some(_one_at_a_time) = (if wanted > 0 {
            Some(self.recalling.lock())
        } else {
            self.recalling.try_lock()
        }) else {
            return;
        };
        let label = self.label();
        let keys = self.keys.clone();
        let fence = self.writer().ok().cloned();
        let idle = |member: &&Arc<Member>| !member.is_up() && member.is_idle();
        let asked = members
            .all
            .iter()
            .chain(&members.leaving)
            .filter(idle)
            .cloned()
            .collect();
        let terms = self
            .access
            .as_ref()
            .map(|access| access.terms.clone())
            .unwrap_or_default();
        let recalled = members.on_each(
            asked,
            members.quorum().saturating_sub(members.up().len()),
            move |member| {
                let name = identify(member, keys.volume())?;
                if name.number <= label.private.number {
                    if !label.require_same_history(&keys, member, name)? {
                        Scanner::new(&keys).require_not_diverged(member, &terms)?;
                    }
                } else if fence.is_some() {
                    return Err(Error::Diverged(member.store.location().to_owned()));
                }
                if let Some(fence) = fence
                    .as_ref()
                    .filter(|_| label.private.is_member(member.entry.store))
                {
                    member.unlock();
                    member.try_lock()?;
                    fence.join(member)?;
                    label.bring_up_to_date(&keys, fence, member)?;
                }
                Ok(label.private.number)
            },
        );
        // A store must not count towards a quorum with an older label than the others.
        for (member, _) in recalled
            .iter()
            .filter(|(_, number)| *number == self.label().private.number)
        {
            let mut health = member.health.lock();
            // Only a writer can tell what a store lacks.
            health.away = None;
            health.behind = self.fence.is_some();
        }
    }
}
