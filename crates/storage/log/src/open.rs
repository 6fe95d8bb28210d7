//! Finding a volume's stores, and opening it.

use crate::recover::Term;
use std::sync::{Arc, Weak};

use annal_env::Env;
use annal_seal::{Keyring, OpenSlot, VolumeId};
use annal_store::Store;

use crate::fence::{Claimant, Fence, require_still_a_copy};
use crate::journal::Journal;
use crate::label::{Label, Name, Role, Sealed, StoreEntry};
use crate::listing::describe;
use crate::log::Access;
use crate::marker::Marker;
use crate::members::{Member, Members};
use crate::recover::{Chain, Checkpoint, Scanner};
use crate::roll_call::identify;
use crate::{Connect, Error, Log, Owner, Recovered, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mode {
    Read,
    Write {
        owner: Owner,
        /// Replaces a writer that may be alive, or makes an off-site copy the volume.
        take_over: bool,
        /// If the stores that answer are no majority, evicts the others.
        degraded: bool,
    },
}

/// What it takes to open a volume.
pub struct Open<'a> {
    pub env: Env,
    /// One of its stores, and then any that are no longer where the list says.
    pub stores: Vec<Arc<dyn Store>>,
    pub connect: Connect,
    /// This machine's files about this volume.
    pub state: Arc<dyn Store>,
    pub passphrase: &'a [u8],
    pub head_start: Option<HeadStart>,
    pub mode: Mode,
    /// Opens stores that were rolled back, or whose journal is damaged, as far as they go.
    pub accept_rollback: bool,
}

/// What an earlier opening of the same volume has learnt, so that the next need not stretch the
/// passphrase, or fetch records again. It decides nothing: the label and the listings are read
/// anew.
#[derive(Clone)]
pub struct HeadStart {
    slot: OpenSlot,
    /// It is of use only while the reader that has it is still there.
    scanner: Weak<Scanner>,
}

/// Which volume a store belongs to. This needs no key.
pub fn volume_id(store: &dyn Store) -> Result<VolumeId> {
    Ok(Name::find(store)?.volume)
}

/// A volume whose label is open, and whose journal has not been read.
struct Opening<'a> {
    open: Open<'a>,
    keys: Arc<Keyring>,
    label: Label,
    members: Members,
    scanner: Arc<Scanner>,
    marker: Option<Marker>,
    /// Whether it is being opened through an off-site copy, alone.
    is_copy: bool,
}

impl Log {
    pub fn open(open: Open) -> Result<(Arc<Self>, Recovered)> {
        let (mut opening, slot) = Opening::find(open)?;
        // These first readings refuse a volume before anything in it has changed.
        let label = opening.label.clone();
        let keys = opening.keys.clone();
        let members = &opening.members;
        let labels_agree = members.require_none_diverged(members.up(), move |member| {
            label.require_same_history(&keys, member, identify(member, keys.volume())?)
        })?;
        let (mut chain, mut checkpoint) = opening.read(members.need)?;
        let evicted = opening
            .label
            .private
            .evicted
            .iter()
            .filter(|_| !opening.is_copy);
        let evicted = evicted
            .map(|entry| Member::new(entry.clone(), (opening.open.connect)(&entry.location)));
        let doubtful = evicted
            .chain(
                members
                    .up()
                    .into_iter()
                    .filter(|_| labels_agree.contains(&false)),
            )
            .collect();
        let scanner = opening.scanner.clone();
        let terms = checkpoint.terms.clone();
        members.require_none_diverged(doubtful, move |store| {
            scanner.require_not_diverged(store, &terms)
        })?;
        let stored_label = opening.label.private.number;
        let mut fence = None;
        let read_only_reason = opening.settle_roster(chain.holdings.len());
        if let (
            Mode::Write {
                owner, take_over, ..
            },
            None,
        ) = (&opening.open.mode, &read_only_reason)
        {
            let claimant = Claimant::new(
                owner.clone(),
                *take_over,
                &*opening.open.state,
                &opening.open.env,
            );
            fence = Some(Fence::raise(
                &opening.members,
                &opening.keys,
                claimant,
                chain.tip().head.epoch,
            )?);
            opening.scanner.doubt_appended(&opening.members);
            (chain, checkpoint) = opening.read(opening.members.quorum())?;
            // The last writer could change the label until it was fenced.
            let volume = opening.keys.volume();
            if opening
                .members
                .on_quorum(move |member| identify(member, volume))?
                .iter()
                .any(|(_, name)| name.number > stored_label)
            {
                return Err(Error::Busy(None));
            }
        }
        let Opening {
            open,
            keys,
            mut label,
            members,
            scanner,
            marker,
            ..
        } = opening;
        if let Some(fence) = &fence {
            let has_new_features = label.public.claim_features();
            if has_new_features {
                members.on_each(members.up(), 1, |member| {
                    let _the_volume_does_without = describe(&*member.store);
                    Ok(())
                });
            }
            // A change that the last writer did not finish may be on a store that is away, or on
            // its way to one.
            if label.private.number == 0 || has_new_features || fence.follows_crash {
                label.private.number = Label::number_after(stored_label, fence.epoch, &open.env)?;
            }
        }
        let journal = Journal::after(chain.tip().head, chain.tip().hash, checkpoint.terms.clone());
        let mut terms = checkpoint.terms.clone();
        if let Some(fence) = &fence {
            // The writer that this one replaces may copy its records to a store that it cannot
            // reach.
            terms.push(Term {
                epoch: fence.epoch,
                writer: fence.writer,
                first: chain.tip().head.number + 1,
            });
        }
        let access = Some(Access {
            connect: open.connect,
            state: open.state.clone(),
            slot,
            terms,
        });
        let log = Self {
            read_only_reason,
            access,
            ..Self::new(keys.clone(), label, members, fence, journal)
        };
        if log.is_writable() {
            log.spread_label()?;
            log.adopt(&chain, &checkpoint.manifest)?;
        } else {
            *log.scanner.lock() = Some(scanner);
        }
        if open.accept_rollback {
            Marker::clear(&*open.state)?;
        }
        log.mark_seen(&chain, &checkpoint.terms, marker);
        log.measure_space();
        // No flush touches a copy, so without this `status` would vouch for one that is gone.
        let members = log.members();
        let volume = keys.volume();
        members.on_each(members.copies.clone(), 0, move |copy| {
            identify(copy, volume)?;
            require_still_a_copy(copy)?;
            copy.store
                .measure_locks()
                .map_err(|cause| copy.error(cause))
        });
        Ok((
            Arc::new(log),
            Recovered {
                manifest: Some(checkpoint.manifest),
                keys,
                records: chain.records,
            },
        ))
    }

    pub fn head_start(&self) -> Option<HeadStart> {
        let scanner = self
            .scanner
            .lock()
            .as_ref()
            .map_or_else(Weak::new, Arc::downgrade);
        self.access.as_ref().map(|access| HeadStart {
            slot: access.slot.clone(),
            scanner,
        })
    }

    /// Finishes a change of the label that a crash cut short, or makes the one that opening decided
    /// on.
    fn spread_label(&self) -> Result<()> {
        let label = self.label();
        let keys = self.keys.clone();
        let fence = self.writer()?.clone();
        self.members()
            .on_quorum(move |member| label.bring_up_to_date(&keys, &fence, member))
            .map(drop)
    }
}

impl<'a> Opening<'a> {
    /// Follows the labels from the first store to the newest.
    fn find(open: Open<'a>) -> Result<(Self, OpenSlot)> {
        let given: Vec<Name> = open
            .stores
            .iter()
            .map(|store| Name::find(&**store))
            .collect::<Result<_>>()?;
        let volume = given[0].volume;
        if let Some(at) = given.iter().position(|name| name.volume != volume) {
            return Err(Error::store(
                &*open.stores[at],
                annal_store::Error::Failed("it belongs to another volume".into()),
            ));
        }
        let store_of =
            |entry: &StoreEntry| match given.iter().position(|name| name.store == entry.store) {
                Some(at) => open.stores[at].clone(),
                None => (open.connect)(&entry.location),
            };
        let mut sealed = Sealed::read(&*open.stores[0], given[0])?;
        let mut slot = open.head_start.as_ref().map(|start| start.slot.clone());
        let mut newer_in = None;
        let (label, members, slot, is_copy) = loop {
            sealed.public.check_features(open.mode != Mode::Read)?;
            let known = slot
                .take()
                .and_then(|slot| Some((sealed.open(&slot).ok()?, slot)));
            let (mut label, opened) = match (
                known.map_or_else(|| sealed.open_with(open.passphrase), Ok),
                newer_in,
            ) {
                (Err(Error::WrongPassphrase), Some(location)) => {
                    return Err(Error::KeysChanged(location));
                }
                (opened, _) => opened?,
            };
            let is_copy = label.private.stand_alone(given[0].store);
            let members = Members::of(&open.env, &label, None, store_of);
            if let Some((newer, location)) = members.newer_label(volume, label.private.number)? {
                sealed = newer;
                slot = Some(opened);
                newer_in = Some(location);
                continue;
            }
            break (label, members, opened, is_copy);
        };
        if let Some(at) = given.iter().position(|name| {
            label
                .private
                .entries
                .iter()
                .chain(&label.private.evicted)
                .all(|entry| entry.store != name.store)
        }) {
            return Err(Error::Removed(open.stores[at].location().to_owned()));
        }
        let keys = Arc::new(Keyring::new(
            volume,
            label.private.generations.clone(),
            open.env.clone(),
        ));
        // A copy trails by design, so it is an older state only to someone who means to write to
        // it.
        let lenient = open.accept_rollback
            || (is_copy
                && !matches!(
                    open.mode,
                    Mode::Write {
                        take_over: true,
                        ..
                    }
                ));
        let marker = if lenient {
            None
        } else {
            Marker::load(&*open.state)?
        };
        let scanner = Scanner::new(&keys);
        let earlier = open
            .head_start
            .as_ref()
            .and_then(|start| start.scanner.upgrade());
        if let Some(earlier) = &earlier {
            scanner.inherit(earlier);
        }
        Ok((
            Self {
                scanner,
                open,
                keys,
                label,
                members,
                marker,
                is_copy,
            },
            slot,
        ))
    }

    fn read(&self, enough: usize) -> Result<(Chain, Checkpoint)> {
        let chain = Chain::read(
            &self.members,
            &self.scanner,
            enough,
            self.open.accept_rollback,
        )?;
        let checkpoint = chain.checkpoint(&self.keys)?;
        if let Some(marker) = self.marker {
            marker.check(&checkpoint.terms, &chain.tip().head)?;
        }
        if chain.tip().head.label > self.label.private.number
            && self.label.private.number > 0
            && !self.open.accept_rollback
        {
            return Err(Error::Damaged(
                "the volume's newest label is missing from every store".into(),
            ));
        }
        Ok((chain, checkpoint))
    }

    /// Decides which stores the volume is written to, or says why it cannot be. A label that has
    /// changed gets the number 0, until there is an epoch to number it by.
    fn settle_roster(&mut self, answering: usize) -> Option<String> {
        let (take_over, degraded) = match self.open.mode {
            Mode::Write {
                take_over,
                degraded,
                ..
            } => (Some(take_over), degraded),
            Mode::Read => (None, false),
        };
        let too_few = answering < self.members.quorum();
        if self.is_copy && take_over != Some(true) {
            return Some(
                "this is an off-site copy, which is written and repaired through its volume; \
                 after a disaster, --take-over makes it writable"
                    .into(),
            );
        } else if too_few && !degraded {
            return Some(format!(
                "{}; --degraded writes without them",
                self.members.shortage(self.members.quorum(), answering)
            ));
        }
        take_over?;
        let private = &mut self.label.private;
        let before = private.entries.clone();
        for entry in &mut private.entries {
            if let Some(member) = self.members.numbered(entry.number) {
                entry.location = member.store.location().to_owned();
            }
        }
        if too_few {
            let is_absent = |entry: &mut StoreEntry| {
                entry.role == Role::Member
                    && self
                        .members
                        .numbered(entry.number)
                        .is_some_and(|member| !member.is_up())
            };
            private
                .evicted
                .extend(private.entries.extract_if(.., is_absent));
        }
        if self.is_copy || private.entries != before {
            private.number = 0;
            self.members = Members::of(&self.open.env, &self.label, Some(&self.members), |entry| {
                (self.open.connect)(&entry.location)
            });
        }
        None
    }
}
