//! Adding, changing and removing key slots.

use annal_env::Env;
use annal_seal::{Keyring, Secret, Slot, Stretched, Stretching};
use annal_store::Store;

use crate::fence::require_still_a_copy;
use crate::label::{Label, MAX_SLOTS, Name, Role, Sealed};
use crate::listing::list_whole;
use crate::members::Members;
use crate::roll_call::identify;
use crate::{Connect, Error, Log, Result};

const MAX_NAME_BYTES: usize = 64;

/// Destroys the keys in the stores that a [`Log::destroy`] missed, or that are too few for a
/// writer. Returns the stores that were not reached.
pub fn destroy_remains(
    env: &Env,
    store: &dyn Store,
    connect: &Connect,
    passphrase: &[u8],
) -> Result<Vec<String>> {
    let newest = Name::find(store)?;
    let mut labels = Name::all(store)?
        .into_iter()
        .filter_map(|name| Sealed::read(store, name).ok());
    let with_keys = labels.find(|sealed| !sealed.public.slots.is_empty());
    let (mut label, _) = with_keys.ok_or(Error::Destroyed)?.open_with(passphrase)?;
    let keys = Keyring::new(
        newest.volume,
        label.private.generations.clone(),
        env.clone(),
    );
    // An off-site copy does not speak for its volume.
    label.private.stand_alone(newest.store);
    let mut missed: Vec<String> = label
        .private
        .evicted
        .iter()
        .map(|entry| entry.location.clone())
        .collect();
    for entry in label.private.entries.clone() {
        let other = (entry.store != newest.store).then(|| connect(&entry.location));
        let store = other.as_deref().unwrap_or(store);
        let mut label = label.clone();
        let destroyed = Name::find(store).and_then(|name| {
            let has_gone_its_own_way = entry.role == Role::Copy
                && list_whole(store, "fence").is_ok_and(|fences| !fences.is_empty());
            if (name.volume, name.store) != (newest.volume, entry.store) || has_gone_its_own_way {
                return Err(Error::Diverged(entry.location.clone()));
            }
            label.remove_keys(name.number.saturating_add(1), env);
            label
                .write_as(&keys, store, entry.store)
                .map_err(|cause| Error::store(store, cause))
        });
        match destroyed {
            Err(error) if other.is_none() => return Err(error),
            destroyed => missed.extend(destroyed.err().map(|_| entry.location)),
        }
    }
    Ok(missed)
}

impl Label {
    fn remove_keys(&mut self, number: u64, env: &Env) {
        self.public.slots.clear();
        // The key of the label's own frame is stored nowhere.
        self.private.number = number;
        self.private.generations = vec![Secret::random(env)];
    }

    fn slot_named(&self, name: &str) -> Result<usize> {
        let names = &self.private.slot_names;
        names.iter().position(|known| known == name).ok_or_else(|| {
            Error::Invalid(format!(
                "there is no key slot {name:?}; there are {names:?}"
            ))
        })
    }
}

impl Log {
    pub fn slot_names(&self) -> Vec<String> {
        self.label().private.slot_names.clone()
    }

    /// Counted from 1.
    pub fn key_generation(&self) -> usize {
        self.label().private.generations.len()
    }

    /// For each slot.
    pub fn stretchings(&self) -> Vec<Stretching> {
        self.label()
            .public
            .slots
            .iter()
            .map(|slot| slot.stretching)
            .collect()
    }

    /// The name of the slot that a passphrase opens.
    pub fn slot_of(&self, key: &Stretched) -> Result<String> {
        self.find_slot(|slot| slot.open_with(self.keys.volume(), key).is_some())
    }

    /// The name of the slot through which the volume was opened, unless that has been removed.
    pub fn own_slot(&self) -> Result<String> {
        let own = &self.access.as_ref().ok_or(Error::WrongPassphrase)?.slot;
        self.find_slot(|slot| own.unwrap_key(slot).is_some())
    }

    fn find_slot(&self, is_it: impl Fn(&Slot) -> bool) -> Result<String> {
        let label = self.label();
        let position = label
            .public
            .slots
            .iter()
            .position(is_it)
            .ok_or(Error::WrongPassphrase)?;
        Ok(label.private.slot_names[position].clone())
    }

    /// Removes the slot `old`, adds the slot `new`, or both at once. Removing one starts a key
    /// generation that it cannot open.
    pub fn change_slots(&self, old: Option<&str>, new: Option<(&str, &Stretched)>) -> Result<()> {
        let volume = self.keys.volume();
        let env = &self.env;
        let generations = &self.label().private.generations;
        let new = new.map(|(name, key)| (name, Slot::new(volume, generations, key, env)));
        self.relabel(None, |label| {
            if let Some(old) = old {
                let at = label.slot_named(old)?;
                label.public.slots.remove(at);
                label.private.slot_names.remove(at);
                label.private.generations.push(Secret::random(env));
            }
            if let Some((name, slot)) = new {
                if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control)
                {
                    return Err(Error::Invalid(format!(
                        "a key slot's name is 1 to {MAX_NAME_BYTES} bytes of plain text"
                    )));
                } else if label.slot_named(name).is_ok() {
                    return Err(Error::Invalid(format!(
                        "there already is a key slot {name:?}"
                    )));
                }
                label.public.slots.push(slot);
                label.private.slot_names.push(name.to_owned());
            }
            if !(1..=MAX_SLOTS).contains(&label.public.slots.len()) {
                return Err(Error::Invalid(format!(
                    "a volume keeps 1 to {MAX_SLOTS} key slots"
                )));
            }
            let key = label.private.generations.last().expect("there is a first");
            for slot in label.public.slots.iter_mut() {
                slot.wrap(volume, key, env);
            }
            Ok(())
        })
    }

    /// Replaces every label by one that holds no key, and stops writing. Returns the stores that
    /// were not reached.
    pub fn destroy(&self) -> Result<Vec<String>> {
        self.recall_stores();
        let _no_record = self.journal.lock();
        let members = self.members();
        let fence = self.writer()?.clone();
        let mut label = Label::clone(&self.label());
        members.on_quorum(move |member| fence.confirm(member))?;
        label.remove_keys(
            Label::number_after(label.private.number, self.epoch(), &self.env)?,
            &self.env,
        );
        self.closed
            .store(true, annal_env::sync::atomic::Ordering::Relaxed);
        let keys = self.keys.clone();
        let everyone = Members::everyone(&members).cloned().collect();
        let reached = members.on_each(everyone, 1, move |member| {
            identify(member, keys.volume())?;
            if label.private.role_of(member.entry.store) == Some(Role::Copy) {
                require_still_a_copy(member)?;
            }
            label.write(&keys, member)
        });
        for member in members.everyone() {
            member.unlock();
        }
        let missed = members
            .everyone()
            .filter(|member| {
                reached
                    .iter()
                    .all(|(other, ())| other.entry != member.entry)
            })
            .map(|member| member.entry.location.clone());
        Ok(missed
            .chain(
                self.label()
                    .private
                    .evicted
                    .iter()
                    .map(|entry| entry.location.clone()),
            )
            .collect())
    }
}
