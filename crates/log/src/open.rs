//! Making a volume, finding its stores, and opening it.

use std::sync::Arc;

use annal_env::Env;
use annal_seal::{Cost, Keyring, Secret, Slot, VolumeId};
use annal_store::{Contents, Store};
use parking_lot::{Mutex, RwLock};

use crate::fence::Fence;
use crate::journal::Journal;
use crate::label::{Label, Name, Private, Public, Sealed, Seat};
use crate::marker::Marker;
use crate::members::{Member, Members};
use crate::record::Head;
use crate::recover::Chain;
use crate::{Error, Log, Owner, Recovered, Result, Settings};

const MAX_STORES: usize = 32;

/// Turns a location from the list of stores into a store, without touching it.
pub type Connect = Arc<dyn Fn(&str) -> Arc<dyn Store> + Send + Sync>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mode {
    Read,
    Write { owner: Owner, take_over: bool },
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
    pub mode: Mode,
    /// Opens stores that were rolled back, or whose journal is damaged, as far as they go.
    pub accept_rollback: bool,
}

/// Which volume a store belongs to. This needs no key.
pub fn volume_id(store: &dyn Store) -> Result<VolumeId> {
    Ok(Name::find(store)?.volume)
}

/// Makes an empty volume that any `need` of `stores` can rebuild.
pub fn create(
    env: &Env,
    stores: &[Arc<dyn Store>],
    need: usize,
    settings: Settings,
    passphrase: &[u8],
    cost: Cost,
) -> Result<()> {
    check_fit(stores, need)?;
    let (volume, generations) = (VolumeId(env.random()), vec![Secret::random(env)]);
    let seat = |(number, store): (u16, &Arc<dyn Store>)| Seat {
        number,
        store: u64::from_le_bytes(env.random()),
        location: store.location().to_owned(),
    };
    let seats: Vec<Seat> = (0..).zip(stores).map(seat).collect();
    let all = seats.iter().zip(stores).map(|(seat, store)| Member::new(seat.clone(), store.clone())).collect();
    let label = Label {
        public: Public { features: Vec::new(), slots: vec![Slot::new(volume, &generations, passphrase, cost, env)] },
        private: Private {
            number: 1,
            generations,
            slot_names: vec!["default".into()],
            settings,
            need: need as u8,
            seats,
        },
    };
    let keys = Arc::new(Keyring::new(volume, label.private.generations.clone(), env.clone()));
    let members = Members { env: env.clone(), all, need };
    for member in &members.all {
        member.store.prepare().map_err(|cause| member.error(cause))?;
    }
    let fence = Fence::raise(&members, &keys, Owner::default(), false)?;
    let journal = Journal::after(Head { label: 1, ..Head::default() }, [0; 32], Vec::new());
    let log = Log::new(keys, label, members, stores[0].clone(), Some(fence), journal);
    log.append_checkpoint(Vec::new(), Some(1))?;
    log.sync()?;
    // The labels come last, so a crash before this leaves nothing that could be taken for a volume.
    for member in &log.members().all {
        log.label.read().write(&log.keys, &*member.store, member.seat.store).map_err(|cause| member.error(cause))?;
    }
    log.close(Some(Vec::new()))
}

/// Whether a volume could be made in these stores. It changes nothing.
pub fn check_fit(stores: &[Arc<dyn Store>], need: usize) -> Result<()> {
    if !(1..=stores.len()).contains(&need) || stores.len() > MAX_STORES {
        return Err(Error::Invalid(format!("a volume has 1 to {MAX_STORES} stores, and needs from 1 to all of them")));
    }
    stores.iter().try_for_each(|store| require_vacant(&**store))
}

pub(crate) fn require_vacant(store: &dyn Store) -> Result<()> {
    match store.contents().map_err(|cause| Error::store(store, cause))? {
        Contents::Missing | Contents::Empty => Ok(()),
        Contents::Something => {
            Err(Error::Occupied { location: store.location().to_owned(), is_volume: Name::find(store).is_ok() })
        }
    }
}

impl Log {
    pub fn open(open: Open) -> Result<(Arc<Self>, Recovered)> {
        let (volume, label, members) = find_members(&open)?;
        let keys = Arc::new(Keyring::new(volume, label.private.generations.clone(), open.env.clone()));
        let marker = if open.accept_rollback { None } else { Marker::load(&*open.state)? };
        let read = |enough| -> Result<_> {
            let chain = Chain::read(&members, &keys, enough, open.accept_rollback)?;
            let checkpoint = chain.checkpoint(&keys)?;
            marker.map_or(Ok(()), |marker| marker.check(&checkpoint.terms, &chain.tip().head))?;
            if chain.tip().head.label > label.private.number && !open.accept_rollback {
                return Err(Error::Damaged("the volume's newest label is missing from every store".into()));
            }
            Ok((chain, checkpoint))
        };
        // This first reading refuses a volume before anything in it has changed.
        let (mut chain, mut checkpoint) = read(members.need)?;
        let (mut fence, mut read_only_reason) = (None, None);
        if chain.holdings.len() < members.quorum() {
            read_only_reason = Some(members.shortage(members.quorum(), chain.holdings.len()).to_string());
        } else if let Mode::Write { owner, take_over } = &open.mode {
            drop((chain, checkpoint));
            fence = Some(Fence::raise(&members, &keys, owner.clone(), *take_over)?);
            (chain, checkpoint) = read(members.quorum())?;
        }
        if open.accept_rollback {
            Marker::clear(&*open.state)?;
        }
        let terms = checkpoint.terms;
        let journal = Journal::after(chain.tip().head, chain.tip().hash, terms.clone());
        let log = Self { read_only_reason, ..Self::new(keys.clone(), label, members, open.state, fence, journal) };
        if log.is_writable() {
            log.adopt(&chain)?;
        }
        // A reader may have seen a tip that was never acknowledged, but every record before it was.
        let settled =
            if log.is_writable() { chain.tip() } else { &chain.records[chain.records.len().saturating_sub(2)] };
        if let Some(seen) = Marker::at(&terms, settled.head.changed).filter(|seen| Some(*seen) > marker) {
            seen.save(&*log.state);
        }
        log.measure_space();
        Ok((Arc::new(log), Recovered { manifest: checkpoint.manifest, keys, records: chain.records }))
    }

    fn new(
        keys: Arc<Keyring>,
        label: Label,
        members: Members,
        state: Arc<dyn Store>,
        fence: Option<Arc<Fence>>,
        journal: Journal,
    ) -> Self {
        Self {
            env: members.env.clone(),
            keys,
            label: RwLock::new(Arc::new(label)),
            members: RwLock::new(Arc::new(members)),
            state,
            fence,
            journal: Mutex::new(journal),
            suspects: Mutex::default(),
            read_only_reason: None,
            closed: false.into(),
        }
    }

    /// The stores, after an attempt to bring back those that are away if the rest are too few.
    pub(crate) fn members_with_quorum(&self) -> Result<Arc<Members>> {
        let members = self.members();
        if members.up().len() < members.quorum() {
            self.recall_stores();
        }
        match members.up().len() {
            up if up < members.quorum() => Err(members.shortage(members.quorum(), up)),
            _ => Ok(members),
        }
    }

    /// Looks for the stores that are away, and takes back those that answer.
    pub fn recall_stores(&self) {
        let (members, label, keys, fence) =
            (self.members(), self.label.read().clone(), self.keys.clone(), self.writer().ok().cloned());
        let idle =
            |member: &&Arc<Member>| !member.is_up() && !member.lane.lock().is_busy() && member.health.lock().calls == 0;
        let wanted = members.quorum().saturating_sub(members.up().len());
        members.on_each(members.all.iter().filter(idle).cloned().collect(), wanted, move |member| {
            let name = identify(member, keys.volume())?;
            if let Some(fence) = &fence {
                member.unlock();
                member.try_lock()?;
                fence.join(member)?;
                fence.confirm(member)?;
                if name.number < label.private.number {
                    label.write(&keys, &*member.store, member.seat.store).map_err(|cause| member.error(cause))?;
                }
            }
            member.health.lock().away = None;
            Ok(())
        });
    }
}

/// Checks that a location holds the store that the list says.
fn identify(member: &Member, volume: VolumeId) -> Result<Name> {
    let name = Name::find(&*member.store)?;
    let wrong = |what: &str| Err(member.error(annal_store::Error::Failed(what.into())));
    match name {
        _ if name.volume != volume => wrong("it belongs to another volume"),
        _ if name.store != member.seat.store => wrong("it holds another of this volume's stores"),
        _ => Ok(name),
    }
}

/// Follows the labels from the first store to the newest.
fn find_members(open: &Open) -> Result<(VolumeId, Label, Members)> {
    let given: Vec<Name> = open.stores.iter().map(|store| Name::find(&**store)).collect::<Result<_>>()?;
    let volume = given[0].volume;
    if let Some(at) = given.iter().position(|name| name.volume != volume) {
        return Err(Error::store(&*open.stores[at], annal_store::Error::Failed("it belongs to another volume".into())));
    }
    let mut sealed = Sealed::read(&*open.stores[0], given[0])?;
    loop {
        sealed.public.check_features(open.mode != Mode::Read)?;
        let label = sealed.open(&sealed.try_passphrase(open.passphrase)?)?;
        let member = |seat: &Seat| match given.iter().position(|name| name.store == seat.store) {
            Some(at) => Member::new(seat.clone(), open.stores[at].clone()),
            None => Member::new(seat.clone(), (open.connect)(&seat.location)),
        };
        let all = label.private.seats.iter().map(member).collect();
        let members = Members { env: open.env.clone(), all, need: label.private.need.into() };
        let mut found = members.on_each(members.up(), members.need, move |member| identify(member, volume));
        found.retain(|(_, name)| name.number > label.private.number);
        found.sort_by_key(|(_, name)| std::cmp::Reverse(name.number));
        match found.iter().find_map(|(member, name)| Sealed::read(&*member.store, *name).ok()) {
            Some(newer) => sealed = newer,
            None => return Ok((volume, label, members)),
        }
    }
}
