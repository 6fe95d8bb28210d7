//! Making a volume.

use std::sync::Arc;

use annal_env::Env;
use annal_seal::{Cost, Keyring, Secret, Slot, VolumeId};
use annal_store::{Contents, Store};

use crate::fence::{self, Claimant, Fence};
use crate::journal::Journal;
use crate::label::{Label, Name, Private, Public, Role, Seat};
use crate::members::Members;
use crate::record::Head;
use crate::{Error, Log, Result, Settings};

pub(crate) const MAX_STORES: usize = 32;

pub(crate) fn check_shape(stores: usize, need: usize) -> Result<()> {
    Err(Error::Invalid(match stores {
        0 => "a volume cannot do without its last store".into(),
        _ if stores > MAX_STORES => format!("a volume has at most {MAX_STORES} stores"),
        _ if (1..=stores).contains(&need) => return Ok(()),
        _ => format!("the volume would have {stores} store(s), not counting copies, so it cannot need {need}"),
    }))
}

/// Whether a volume could be made in these stores. It changes nothing.
pub fn check_fit(stores: &[Arc<dyn Store>], need: usize) -> Result<()> {
    check_shape(stores.len(), need)?;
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
    stores.iter().try_for_each(|store| fence::require_exclusive(&**store, env))?;
    let (volume, generations) = (VolumeId(env.random()), vec![Secret::random(env)]);
    let seats = (0..).zip(stores).map(|(number, store)| Seat::new(env, number, &**store, Role::Member)).collect();
    let slot = Slot::new(volume, &generations, passphrase, cost, env);
    let private = Private {
        number: 1,
        generations,
        slot_names: vec!["default".into()],
        settings,
        need: need as u8,
        seats,
        seats_made: stores.len() as u16,
        evicted: Vec::new(),
    };
    let mut label = Label { public: Public { features: Vec::new(), slots: vec![slot] }, private };
    label.public.claim_features();
    let keys = Arc::new(Keyring::new(volume, label.private.generations.clone(), env.clone()));
    let members = Members::of(env, &label, None, |seat| stores[usize::from(seat.number)].clone());
    for member in &members.all {
        crate::listing::prepare(&*member.store).map_err(|cause| member.error(cause))?;
    }
    let fence = Fence::raise(&members, &keys, Claimant::default(), 0)?;
    let journal = Journal::after(Head { label: 1, ..Head::default() }, [0; 32], Vec::new());
    let log = Log::new(keys, label, members, Some(fence), journal);
    log.append_checkpoint(Vec::new(), Some(1))?;
    log.sync()?;
    // The labels come last, so a crash before this leaves nothing that could be taken for a volume.
    log.members().all.iter().try_for_each(|member| log.label().write(&log.keys, member))?;
    log.close(Some(Vec::new()))
}
