//! Adding, changing and removing key slots.

use annal_env::Env;
use annal_seal::{Cost, Keyring, Secret, Slot};
use annal_store::Store;

use crate::label::{Label, MAX_SLOTS, Name, Role, Sealed};
use crate::listing::list_whole;
use crate::members::Members;
use crate::open::identify;
use crate::{Connect, Error, Log, Result};

const MAX_NAME_BYTES: usize = 64;

/// Destroys the keys in the stores that a [`Log::destroy`] missed, or that are too few for a writer. Returns the stores
/// that were not reached.
pub fn destroy_remains(env: &Env, store: &dyn Store, connect: &Connect, passphrase: &[u8]) -> Result<Vec<String>> {
    let newest = Name::find(store)?;
    let mut labels = Name::all(store)?.into_iter().filter_map(|name| Sealed::read(store, name).ok());
    let with_keys = labels.find(|sealed| !sealed.public.slots.is_empty());
    let (mut label, _) = with_keys.ok_or(Error::Destroyed)?.open_with(passphrase)?;
    let keys = Keyring::new(newest.volume, label.private.generations.clone(), env.clone());
    // An off-site copy does not speak for its volume.
    label.private.stand_alone(newest.store);
    let mut missed: Vec<String> = label.private.evicted.iter().map(|seat| seat.location.clone()).collect();
    for seat in label.private.seats.clone() {
        let other = (seat.store != newest.store).then(|| connect(&seat.location));
        let (store, mut label) = (other.as_deref().unwrap_or(store), label.clone());
        let destroyed = Name::find(store).and_then(|name| {
            let has_gone_its_own_way =
                seat.role == Role::Copy && list_whole(store, "fence").is_ok_and(|fences| !fences.is_empty());
            if (name.volume, name.store) != (newest.volume, seat.store) || has_gone_its_own_way {
                return Err(Error::Diverged(seat.location.clone()));
            }
            label.remove_keys(name.number.saturating_add(1), env);
            label.write_as(&keys, store, seat.store).map_err(|cause| Error::store(store, cause))
        });
        match destroyed {
            Err(error) if other.is_none() => return Err(error),
            destroyed => missed.extend(destroyed.err().map(|_| seat.location)),
        }
    }
    Ok(missed)
}

impl Label {
    fn remove_keys(&mut self, number: u64, env: &Env) {
        self.public.slots.clear();
        // The key of the label's own frame is stored nowhere.
        (self.private.number, self.private.generations) = (number, vec![Secret::random(env)]);
    }

    fn slot_named(&self, name: &str) -> Result<usize> {
        let names = &self.private.slot_names;
        names
            .iter()
            .position(|known| known == name)
            .ok_or_else(|| Error::Invalid(format!("there is no key slot {name:?}; there are {names:?}")))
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

    /// The name of the slot that a passphrase opens.
    pub fn slot_of(&self, passphrase: &[u8]) -> Result<String> {
        let label = self.label();
        let position = label.public.slots.iter().position(|slot| slot.open(self.keys.volume(), passphrase).is_some());
        Ok(label.private.slot_names[position.ok_or(Error::WrongPassphrase)?].clone())
    }

    pub fn was_opened_with(&self, slot_name: &str) -> bool {
        let label = self.label();
        let named = label.slot_named(slot_name).ok().zip(self.access.as_ref());
        named.is_some_and(|(at, access)| access.slot.unwrap_key(&label.public.slots[at]).is_some())
    }

    /// Removes the slot `old`, adds the slot `new`, or both at once. Removing one starts a key generation that it
    /// cannot open.
    pub fn change_slots(&self, old: Option<&str>, new: Option<(&str, &[u8], Cost)>) -> Result<()> {
        let (volume, env) = (self.keys.volume(), &self.env);
        // Stretching a passphrase takes a while, and flushes wait for the change.
        let new = new.map(|(name, passphrase, cost)| {
            (name, Slot::new(volume, &self.label().private.generations, passphrase, cost, env))
        });
        self.relabel(None, |label| {
            if let Some(old) = old {
                let at = label.slot_named(old)?;
                label.public.slots.remove(at);
                label.private.slot_names.remove(at);
                label.private.generations.push(Secret::random(env));
            }
            if let Some((name, slot)) = new {
                if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
                    return Err(Error::Invalid(format!(
                        "a key slot's name is 1 to {MAX_NAME_BYTES} bytes of plain text"
                    )));
                } else if label.slot_named(name).is_ok() {
                    return Err(Error::Invalid(format!("there already is a key slot {name:?}")));
                }
                label.public.slots.push(slot);
                label.private.slot_names.push(name.to_owned());
            }
            if !(1..=MAX_SLOTS).contains(&label.public.slots.len()) {
                return Err(Error::Invalid(format!("a volume keeps 1 to {MAX_SLOTS} key slots")));
            }
            let key = label.private.generations.last().expect("there is a first");
            label.public.slots.iter_mut().for_each(|slot| slot.wrap(volume, key, env));
            Ok(())
        })
    }

    /// Replaces every label by one that holds no key, and stops writing. Returns the stores that were not reached.
    pub fn destroy(&self) -> Result<Vec<String>> {
        self.recall_stores();
        let _no_record = self.journal.lock();
        let (members, fence, mut label) = (self.members(), self.writer()?.clone(), Label::clone(&self.label()));
        members.on_quorum(move |member| fence.confirm(member))?;
        label.remove_keys(Label::number_after(label.private.number, self.epoch(), &self.env)?, &self.env);
        self.closed.store(true, annal_env::sync::atomic::Ordering::Relaxed);
        let (keys, everyone) = (self.keys.clone(), Members::everyone(&members).cloned().collect());
        let reached = members.on_each(everyone, 1, move |member| {
            identify(member, keys.volume())?;
            if label.private.role_of(member) == Some(Role::Copy) {
                crate::copy::require_still_a_copy(member)?;
            }
            label.write(&keys, member)
        });
        members.everyone().for_each(|member| member.unlock());
        let missed = members
            .everyone()
            .filter(|member| reached.iter().all(|(other, ())| other.seat != member.seat))
            .map(|member| member.seat.location.clone());
        Ok(missed.chain(self.label().private.evicted.iter().map(|seat| seat.location.clone())).collect())
    }
}
