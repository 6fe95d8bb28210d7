//! Changing the list of stores, one store at a time, so that any majority of the old list meets any
//! of the new.

use crate::StoreStatus;
use std::sync::Arc;

use annal_store::Store;

use crate::create::require_vacant;
use crate::label::{Label, Name, Role, StoreEntry};
use crate::listing::{list_whole, prepare};
use crate::members::{Member, Members};
use crate::recover::{Chain, Scanner};
use crate::roll_call::identify;
use crate::shard::check_shape;
use crate::{Error, Log, Result};

/// Unless told otherwise, a volume that could lose a store still can.
fn need_for_rest(members: &Members, left: usize) -> usize {
    let could_lose_one = members.need < members.all.len();
    let most = if could_lose_one && left < members.all.len() {
        left.max(2) - 1
    } else {
        left
    };
    members.need.min(most)
}

impl Log {
    /// Writes a changed label to the stores, and then goes by it. `newcomer` is a store that it
    /// lists for the first time.
    pub(crate) fn relabel(
        &self,
        newcomer: Option<Arc<Member>>,
        change: impl FnOnce(&mut Label) -> Result<()>,
    ) -> Result<()> {
        // No record is written meanwhile, so each is acknowledged wholly under one list or the
        // other.
        let mut journal = self.journal.lock();
        self.send_all(&mut journal)?;
        self.recall_stores();
        let fence = self.writer()?.clone();
        let old = self.members_with_quorum()?;
        let current = self.label();
        let mut label = Label::clone(&current);
        label.private.number = Label::number_after(current.private.number, fence.epoch, &self.env)?;
        change(&mut label)?;
        let connect = &self.access.as_ref().ok_or(Error::ReadOnly)?.connect;
        let store_of = |entry: &StoreEntry| {
            newcomer
                .as_ref()
                .filter(|new| new.entry.store == entry.store)
                .map_or_else(|| connect(&entry.location), |new| new.store.clone())
        };
        let new = Members::of(&self.env, &label, Some(&old), store_of);
        let label = Arc::new(label);
        if new.up().len() < new.quorum() {
            return Err(new.shortage(new.quorum(), new.up().len()));
        }
        let newcomer = newcomer.and_then(|arrived| {
            new.all
                .iter()
                .find(|member| member.entry.store == arrived.entry.store)
        });
        if let Some(member) = newcomer {
            current.write(&self.keys, member)?; // From here on, it is known by its identity.
            member.try_lock()?;
            fence.join(member)?;
            member.health.lock().behind = true;
        }
        // Each store that stays must hold the whole chain, or two changes in a row could leave a
        // record on too few.
        journal.await_every_store(&old);
        let chain = Chain::read(&old, &Scanner::new(&self.keys), old.quorum(), false)?;
        for member in new.up() {
            let holding = chain
                .holdings
                .iter()
                .find(|(holder, _)| Arc::ptr_eq(holder, &member));
            chain.copy_to(
                &member,
                fence.epoch,
                holding.map(|(_, holding)| holding),
                Some(journal.last_cut),
            )?;
        }
        journal.start_new_object();

        let write = |members: &Members| {
            let label = label.clone();
            let keys = self.keys.clone();
            let fence = fence.clone();
            members
                .on_quorum(move |member| label.bring_up_to_date(&keys, &fence, member))
                .map(drop)
        };
        let written = write(&old);
        // Even one store with the new label makes it the volume's, so it is not taken back. Any
        // store that lacks it is away, and gets it before it counts again.
        let _no_recall = self.recalling.lock();
        *self.label.write() = label.clone();
        self.keys.extend(&label.private.generations);
        let written = written.and_then(|()| write(&new));
        if let Err(error) = &written {
            for member in new.all.iter() {
                member.set_away(error.clone());
            }
        }
        for member in old
            .all
            .iter()
            .filter(|member| !label.private.is_member(member.entry.store))
        {
            member.unlock();
        }
        *self.members.write() = Arc::new(new);
        drop(_no_recall);
        written
            .and_then(|()| self.push(&mut journal, &[], None))
            .and_then(|()| self.send_all(&mut journal))
    }

    /// Makes a location ready to be one of this volume's stores. It must be empty, or a former
    /// store that holds nothing that the volume lacks.
    fn admit(&self, store: Arc<dyn Store>, number: u16, role: Role) -> Result<Arc<Member>> {
        self.writer()?;
        let member = Member::new(
            StoreEntry::new(&self.env, number, &*store, role),
            store.clone(),
        );
        let former = Name::find(&*store)
            .ok()
            .filter(|name| name.volume == self.keys.volume());
        // Labels stay, so that it is still recognised if this is cut short. What comes after the
        // check is not its past.
        let shelves = if former.is_some() {
            &["journal", "fence"][..]
        } else {
            &[]
        };
        let past = shelves
            .iter()
            .map(|shelf| match list_whole(&*store, shelf) {
                Err(annal_store::Error::Gone) => Ok(Vec::new()),
                listed => listed.map_err(|cause| member.error(cause)),
            });
        let past = past.collect::<Result<Vec<_>>>()?.concat();
        match former {
            Some(name)
                if self
                    .label()
                    .private
                    .entries
                    .iter()
                    .any(|entry| entry.store == name.store) =>
            {
                return Err(Error::Invalid(format!(
                    "{} is already one of the volume's stores",
                    store.location()
                )));
            }
            Some(_) => {
                let terms = self.journal.lock().terms().to_vec();
                Scanner::new(&self.keys).require_not_diverged(&member, &terms)?;
            }
            None => require_vacant(&*store)?,
        }
        store.measure_locks().map_err(|cause| member.error(cause))?;
        let cleared = prepare(&*store).and_then(|()| {
            past.iter()
                .try_for_each(|object| store.delete(&object.name))
        });
        cleared
            .map_err(|cause| member.error(cause))
            .map(|()| member)
    }

    /// Adds a store. Objects that exist stay as they are until they are spread again.
    pub fn add_store(
        &self,
        store: Arc<dyn Store>,
        need: Option<usize>,
        as_copy: bool,
    ) -> Result<()> {
        let members = self.members();
        let number = self.label().private.entries_made;
        let need = need.unwrap_or(members.need);
        check_shape(members.all.len() + usize::from(!as_copy), need)?;
        check_shape(self.label().private.entries.len() + 1, 1)?;
        let member = self.admit(
            store,
            number,
            if as_copy { Role::Copy } else { Role::Member },
        )?;
        self.relabel(Some(member.clone()), |label| {
            let private = &mut label.private;
            private
                .evicted
                .retain(|entry| entry.location != member.entry.location);
            private.entries.push(member.entry.clone());
            private.entries_made = number
                .checked_add(1)
                .ok_or(Error::Invalid("too many stores have come and gone".into()))?;
            private.need = need as u8;
            Ok(())
        })?;
        if as_copy {
            self.label().write(&self.keys, &member)
        } else {
            Ok(())
        }
    }

    pub fn set_need(&self, need: usize) -> Result<()> {
        check_shape(self.members().all.len(), need)?;
        self.relabel(None, |label| {
            label.private.need = need as u8;
            Ok(())
        })
    }

    /// How many stores are needed by default, once only this many are left.
    pub fn need_for(&self, left: usize) -> usize {
        need_for_rest(&self.members(), left)
    }

    /// Stops writing to a store. It is still read until [`Self::dismiss_leaving`].
    pub fn remove_store(&self, location: &str, need: Option<usize>) -> Result<()> {
        let members = self.members();
        self.relabel(None, |label| {
            let private = &mut label.private;
            if private
                .evicted
                .extract_if(.., |entry| entry.location == location)
                .count()
                > 0
            {
                return Ok(());
            }
            let at = private.entry_at(location)?;
            match private.entries[at].role {
                Role::Copy => _ = private.entries.remove(at),
                Role::Member | Role::Leaving => private.entries[at].role = Role::Leaving,
            }
            let left = private
                .entries
                .iter()
                .filter(|entry| entry.role == Role::Member)
                .count();
            let need = need.unwrap_or(need_for_rest(&members, left));
            private.need = need as u8;
            check_shape(left, need)
        })
    }

    /// Removes a member, and leaves it as a copy would be left. It must hold everything, and so
    /// must the others.
    pub fn detach_store(&self, location: &str) -> Result<()> {
        let members = self.members_with_quorum()?;
        let is_behind = |member: &Arc<Member>| !member.is_up() || member.health.lock().behind;
        if members.need > 1 || members.all.iter().any(is_behind) {
            return Err(Error::Invalid(
                "a store is away, or has not caught up".into(),
            ));
        }
        check_shape(members.all.len() - 1, 1)?;
        // This label is the last that it gets, and is what lets it open alone.
        self.relabel(None, |label| {
            let at = label.private.entry_at(location)?;
            label.private.entries[at].role = Role::Copy;
            Ok(())
        })?;
        self.remove_store(location, None)
    }

    /// The store that a location stands for.
    pub fn store_at(&self, location: &str) -> Option<StoreStatus> {
        let label = self.label();
        let entry = &label.private.entries[label.private.entry_at(location).ok()?];
        let members = self.members();
        let member = members
            .everyone()
            .find(|member| member.entry.store == entry.store)?;
        Some(member.status(&label))
    }

    pub fn has_leaving_store(&self) -> bool {
        !self.members().leaving.is_empty()
    }

    /// Call it once every object is well spread, durably.
    pub fn dismiss_leaving(&self) -> Result<()> {
        let members = self.members();
        self.relabel(None, |label| {
            label.private.entries.retain(|entry| {
                members
                    .leaving
                    .iter()
                    .all(|leaving| leaving.entry.store != entry.store)
            });
            Ok(())
        })?;
        // A label that does not list them keeps them from being opened as a stale volume.
        let label = self.label();
        let keys = self.keys.clone();
        let reachable = members
            .leaving
            .iter()
            .filter(|member| member.is_up())
            .cloned()
            .collect();
        members.on_each(reachable, 0, move |member| {
            identify(member, keys.volume()).and_then(|_| label.write(&keys, member))
        });
        Ok(())
    }

    pub fn is_answering_member(&self, location: &str) -> bool {
        let label = self.label();
        let members = self.members();
        let entry = label
            .private
            .entry_at(location)
            .ok()
            .map(|at| &label.private.entries[at])
            .filter(|entry| entry.role == Role::Member);
        entry
            .and_then(|entry| members.numbered(entry.number))
            .is_some_and(|member| {
                member.is_readable() && identify(member, self.keys.volume()).is_ok()
            })
    }

    /// Gives a new store the number of one that is lost. It then catches up like any store that has
    /// been away.
    pub fn replace_store(&self, location: &str, store: Arc<dyn Store>) -> Result<()> {
        let label = self.label();
        let old = &label.private.entries[label.private.entry_at(location)?];
        let member = self.admit(store, old.number, old.role)?;
        self.relabel(Some(member.clone()), |label| {
            let at = label.private.entry_at(location)?;
            // It counts only once a quorum of the others knows of it, or the old store could serve
            // a second writer.
            label.private.entries[at] = StoreEntry {
                since: label.private.number,
                holds_whole: old.holds_whole,
                ..member.entry.clone()
            };
            Ok(())
        })?;
        if old.role == Role::Copy {
            self.label().write(&self.keys, &member)
        } else {
            Ok(())
        }
    }
}
