//! Asking stores for their labels: which store each is, and whether it has kept up with the others.

use std::sync::Arc;

use annal_seal::{Keyring, VolumeId};

use crate::fence::Fence;
use crate::label::{Label, Name, Sealed};
use crate::members::{Member, Members};
use crate::{Error, Result};

/// A store that hangs must not keep the volume from opening without it.
const ANSWER_WITHIN: std::time::Duration = std::time::Duration::from_secs(15);

/// Checks that a location holds the store that the list says.
pub(crate) fn identify(member: &Member, volume: VolumeId) -> Result<Name> {
    let name = Name::find(&*member.store)?;
    let wrong = |what: &str| Err(member.error(annal_store::Error::Failed(what.into())));
    match name {
        _ if name.volume != volume => wrong("it belongs to another volume"),
        _ if name.store != member.entry.store => wrong("it holds another of this volume's stores"),
        _ => Ok(name),
    }
}

impl Members {
    /// Returns what the test says of those that answer.
    pub fn require_none_diverged<T: Send + 'static>(
        &self,
        asked: Vec<Arc<Member>>,
        test: impl Fn(&Member) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        let answers = self.on_each_within(asked.clone(), asked.len(), Some(ANSWER_WITHIN), test);
        let mut errors = asked
            .iter()
            .filter_map(|member| member.health.lock().away.clone());
        if let Some(error) = errors.find(|error| matches!(error, Error::Diverged(_))) {
            return Err(error);
        }
        Ok(answers.into_iter().map(|(_, answer)| answer).collect())
    }

    /// Identifies every store, and sets away those that are not what they should be. Returns the
    /// newest label after `number`, and where it is.
    pub fn newer_label(&self, volume: VolumeId, number: u64) -> Result<Option<(Sealed, String)>> {
        let identify_listed = move |member: &Member| match identify(member, volume)? {
            name if name.number < member.entry.since => Err(member.error(
                annal_store::Error::Failed("it has not taken its place yet".into()),
            )),
            name => Ok(name),
        };
        let mut found = self.on_each_within(
            self.up(),
            self.quorum(),
            Some(ANSWER_WITHIN),
            identify_listed,
        );
        found.retain(|(_, name)| name.number > number);
        found.sort_by_key(|(_, name)| std::cmp::Reverse(name.number));
        let read = |(member, name): &(Arc<Member>, Name)| match Sealed::read(&*member.store, *name)
        {
            Ok(sealed) => Some(Ok((sealed, member.store.location().to_owned()))),
            Err(error @ Error::Unsupported(_)) => Some(Err(error)),
            Err(_) => None,
        };
        found.iter().find_map(read).transpose()
    }
}

impl Label {
    /// Fails if a store's label shows that it went on without the stores of this one. Returns false
    /// if that label is under a key generation that this one lacks. Then only its records tell
    /// whether it did, or a change was cut short.
    pub fn require_same_history(
        &self,
        keys: &Keyring,
        member: &Member,
        name: Name,
    ) -> Result<bool> {
        if name.number == self.private.number {
            return Ok(true);
        }
        let Ok(sealed) = Sealed::read(&*member.store, name) else {
            return Ok(true);
        };
        let Some(theirs) = sealed.peek(keys)? else {
            return Ok(false);
        };
        if theirs
            .evicted
            .iter()
            .any(|evicted| self.private.role_of(evicted.store).is_some())
        {
            return Err(Error::Diverged(member.store.location().to_owned()));
        }
        Ok(true)
    }

    /// Writes this label to a store that has an older one, or lacks a copy of it.
    pub fn bring_up_to_date(&self, keys: &Keyring, fence: &Fence, member: &Member) -> Result<()> {
        let name = identify(member, keys.volume())?;
        if name.number < self.private.number
            || (name.number == self.private.number
                && Sealed::faults(&*member.store, name).next().is_some())
        {
            fence.confirm(member)?;
            self.write(keys, member)?;
        }
        fence.confirm(member)
    }

    /// Writes both copies, and removes older labels.
    pub fn write(&self, keys: &Keyring, member: &Member) -> Result<()> {
        self.write_as(keys, &*member.store, member.entry.store)
            .map_err(|cause| member.error(cause))
    }
}
