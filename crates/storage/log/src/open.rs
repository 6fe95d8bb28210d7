//! Finding a volume's stores, and opening it.

use std::sync::{Arc, Weak};

use annal_env::Env;
use annal_seal::{Keyring, OpenSlot, VolumeId};
use annal_store::Store;

use crate::fence::{Claimant, Fence};
use crate::journal::Journal;
use crate::label::{Label, Name, Role, Sealed, Seat};
use crate::marker::Marker;
use crate::members::{Member, Members};
use crate::recover::{Chain, Checkpoint, Scanner, Term};
use crate::{Error, Log, Owner, Recovered, Result};

/// A store that hangs must not keep the volume from opening without it.
const ANSWER_WITHIN: std::time::Duration = std::time::Duration::from_secs(15);

/// Turns a location from the list of stores into a store, without touching it.
pub type Connect = Arc<dyn Fn(&str) -> Arc<dyn Store> + Send + Sync>;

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

/// What an earlier opening of the same volume has learnt, so that the next need not stretch the passphrase, or fetch
/// records again. It decides nothing: the label and the listings are read anew.
#[derive(Clone)]
pub struct HeadStart {
    slot: OpenSlot,
    /// It is of use only while the reader that has it is still there.
    scanner: Weak<Scanner>,
}

/// What a log keeps of how it was opened.
pub(crate) struct Access {
    pub connect: Connect,
    pub state: Arc<dyn Store>,
    pub slot: OpenSlot,
    /// The writers before this opening.
    pub terms: Vec<Term>,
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
        let (label, keys, members) = (opening.label.clone(), opening.keys.clone(), &opening.members);
        let labels_agree = members.require_none_diverged(members.up(), move |member| {
            label.require_same_history(&keys, member, identify(member, keys.volume())?)
        })?;
        let (mut chain, mut checkpoint) = opening.read(members.need)?;
        let evicted = opening.label.private.evicted.iter().filter(|_| !opening.is_copy);
        let evicted = evicted.map(|seat| Member::new(seat.clone(), (opening.open.connect)(&seat.location)));
        let doubtful = evicted.chain(members.up().into_iter().filter(|_| labels_agree.contains(&false))).collect();
        let (scanner, terms) = (opening.scanner.clone(), checkpoint.terms.clone());
        members.require_none_diverged(doubtful, move |store| scanner.require_not_diverged(store, &terms))?;
        let stored_label = opening.label.private.number;
        let (mut fence, read_only_reason) = (None, opening.settle_roster(chain.holdings.len()));
        if let (Mode::Write { owner, take_over, .. }, None) = (&opening.open.mode, &read_only_reason) {
            let claimant = Claimant::new(owner.clone(), *take_over, &*opening.open.state, &opening.open.env);
            fence = Some(Fence::raise(&opening.members, &opening.keys, claimant, chain.tip().head.epoch)?);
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
        let Opening { open, keys, mut label, members, scanner, marker, .. } = opening;
        if let Some(fence) = &fence {
            let has_new_features = label.public.claim_features();
            // A change that the last writer did not finish may be on a store that is away, or on its way to one.
            if label.private.number == 0 || has_new_features || fence.follows_crash {
                label.private.number = Label::number_after(stored_label, fence.epoch, &open.env)?;
            }
        }
        let journal = Journal::after(chain.tip().head, chain.tip().hash, checkpoint.terms.clone());
        let terms = checkpoint.terms.clone();
        let access = Some(Access { connect: open.connect, state: open.state.clone(), slot, terms });
        let log = Self { read_only_reason, access, ..Self::new(keys.clone(), label, members, fence, journal) };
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
        let (members, volume) = (log.members(), keys.volume());
        members.on_each(members.copies.clone(), 0, move |copy| {
            identify(copy, volume).and_then(|_| crate::copy::require_still_a_copy(copy))
        });
        Ok((Arc::new(log), Recovered { manifest: Some(checkpoint.manifest), keys, records: chain.records }))
    }

    pub fn head_start(&self) -> Option<HeadStart> {
        let scanner = self.scanner.lock().as_ref().map_or_else(Weak::new, Arc::downgrade);
        self.access.as_ref().map(|access| HeadStart { slot: access.slot.clone(), scanner })
    }

    /// Finishes a change of the label that a crash cut short, or makes the one that opening decided on.
    fn spread_label(&self) -> Result<()> {
        let (label, keys, fence) = (self.label(), self.keys.clone(), self.writer()?.clone());
        self.members().on_quorum(move |member| label.bring_up_to_date(&keys, &fence, member)).map(drop)
    }
}

impl<'a> Opening<'a> {
    /// Follows the labels from the first store to the newest.
    fn find(open: Open<'a>) -> Result<(Self, OpenSlot)> {
        let given: Vec<Name> = open.stores.iter().map(|store| Name::find(&**store)).collect::<Result<_>>()?;
        let volume = given[0].volume;
        if let Some(at) = given.iter().position(|name| name.volume != volume) {
            return Err(Error::store(
                &*open.stores[at],
                annal_store::Error::Failed("it belongs to another volume".into()),
            ));
        }
        let store_of = |seat: &Seat| match given.iter().position(|name| name.store == seat.store) {
            Some(at) => open.stores[at].clone(),
            None => (open.connect)(&seat.location),
        };
        let mut sealed = Sealed::read(&*open.stores[0], given[0])?;
        let mut slot = open.head_start.as_ref().map(|start| start.slot.clone());
        let mut newer_in = None;
        let (label, members, slot, is_copy) = loop {
            sealed.public.check_features(open.mode != Mode::Read)?;
            let known = slot.take().and_then(|slot| Some((sealed.open(&slot).ok()?, slot)));
            let (mut label, opened) = match (known.map_or_else(|| sealed.open_with(open.passphrase), Ok), newer_in) {
                (Err(Error::WrongPassphrase), Some(location)) => return Err(Error::KeysChanged(location)),
                (opened, _) => opened?,
            };
            let is_copy = label.private.stand_alone(given[0].store);
            let members = Members::of(&open.env, &label, None, store_of);
            if let Some((newer, location)) = members.newer_label(volume, label.private.number)? {
                (sealed, slot, newer_in) = (newer, Some(opened), Some(location));
                continue;
            }
            break (label, members, opened, is_copy);
        };
        if let Some(at) = given.iter().position(|name| {
            label.private.seats.iter().chain(&label.private.evicted).all(|seat| seat.store != name.store)
        }) {
            return Err(Error::Removed(open.stores[at].location().to_owned()));
        }
        let keys = Arc::new(Keyring::new(volume, label.private.generations.clone(), open.env.clone()));
        // A copy trails by design, so it is an older state only to someone who means to write to it.
        let lenient = open.accept_rollback || (is_copy && !matches!(open.mode, Mode::Write { take_over: true, .. }));
        let marker = if lenient { None } else { Marker::load(&*open.state)? };
        let scanner = Scanner::new(&keys);
        let earlier = open.head_start.as_ref().and_then(|start| start.scanner.upgrade());
        earlier.inspect(|earlier| scanner.inherit(earlier));
        Ok((Self { scanner, open, keys, label, members, marker, is_copy }, slot))
    }

    fn read(&self, enough: usize) -> Result<(Chain, Checkpoint)> {
        let chain = Chain::read(&self.members, &self.scanner, enough, self.open.accept_rollback)?;
        let checkpoint = chain.checkpoint(&self.keys)?;
        self.marker.map_or(Ok(()), |marker| marker.check(&checkpoint.terms, &chain.tip().head))?;
        if chain.tip().head.label > self.label.private.number
            && self.label.private.number > 0
            && !self.open.accept_rollback
        {
            return Err(Error::Damaged("the volume's newest label is missing from every store".into()));
        }
        Ok((chain, checkpoint))
    }

    /// Decides which stores the volume is written to, or says why it cannot be. A label that has changed gets the
    /// number 0, until there is an epoch to number it by.
    fn settle_roster(&mut self, answering: usize) -> Option<String> {
        let (take_over, degraded) = match self.open.mode {
            Mode::Write { take_over, degraded, .. } => (Some(take_over), degraded),
            Mode::Read => (None, false),
        };
        let too_few = answering < self.members.quorum();
        if self.is_copy && take_over != Some(true) {
            return Some(
                "this is an off-site copy, which is written and repaired through its volume; after a disaster, \
                 --take-over makes it writable"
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
        let before = private.seats.clone();
        for seat in &mut private.seats {
            self.members.seated(seat.number).inspect(|member| seat.location = member.store.location().to_owned());
        }
        if too_few {
            let is_absent = |seat: &mut Seat| {
                seat.role == Role::Member && self.members.seated(seat.number).is_some_and(|member| !member.is_up())
            };
            private.evicted.extend(private.seats.extract_if(.., is_absent));
        }
        if self.is_copy || private.seats != before {
            private.number = 0;
            self.members = Members::of(&self.open.env, &self.label, Some(&self.members), |seat| {
                (self.open.connect)(&seat.location)
            });
        }
        None
    }
}

/// Checks that a location holds the store that the list says.
pub(crate) fn identify(member: &Member, volume: VolumeId) -> Result<Name> {
    let name = Name::find(&*member.store)?;
    let wrong = |what: &str| Err(member.error(annal_store::Error::Failed(what.into())));
    match name {
        _ if name.volume != volume => wrong("it belongs to another volume"),
        _ if name.store != member.seat.store => wrong("it holds another of this volume's stores"),
        _ => Ok(name),
    }
}

impl Members {
    /// Returns what the test says of those that answer.
    fn require_none_diverged<T: Send + 'static>(
        &self,
        asked: Vec<Arc<Member>>,
        test: impl Fn(&Member) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        let answers = self.on_each_within(asked.clone(), asked.len(), Some(ANSWER_WITHIN), test);
        let mut errors = asked.iter().filter_map(|member| member.health.lock().away.clone());
        errors.find(|error| matches!(error, Error::Diverged(_))).map_or(Ok(()), Err)?;
        Ok(answers.into_iter().map(|(_, answer)| answer).collect())
    }

    /// Identifies every store, and sets away those that are not what they should be. Returns the newest label after
    /// `number`, and where it is.
    pub fn newer_label(&self, volume: VolumeId, number: u64) -> Result<Option<(Sealed, String)>> {
        let identify_seated = move |member: &Member| match identify(member, volume)? {
            name if name.number < member.seat.since => {
                Err(member.error(annal_store::Error::Failed("it has not taken its place yet".into())))
            }
            name => Ok(name),
        };
        let mut found = self.on_each_within(self.up(), self.quorum(), Some(ANSWER_WITHIN), identify_seated);
        found.retain(|(_, name)| name.number > number);
        found.sort_by_key(|(_, name)| std::cmp::Reverse(name.number));
        let read = |(member, name): &(Arc<Member>, Name)| match Sealed::read(&*member.store, *name) {
            Ok(sealed) => Some(Ok((sealed, member.store.location().to_owned()))),
            Err(error @ Error::Unsupported(_)) => Some(Err(error)),
            Err(_) => None,
        };
        found.iter().find_map(read).transpose()
    }
}
