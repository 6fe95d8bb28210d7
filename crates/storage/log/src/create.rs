//! Making a volume.

use std::sync::Arc;

use annal_env::Env;
use annal_seal::{Cost, Keyring, Secret, Slot, Stretched, VolumeId};
use annal_store::{Contents, Store};

use crate::fence::{Claimant, Fence};
use crate::journal::Journal;
use crate::label::{Label, Name, Private, Public, Role, StoreEntry};
use crate::listing::prepare;
use crate::members::Members;
use crate::record::Head;
use crate::shard::check_shape;
use crate::{Error, Log, Result, Settings};

/// Whether a volume could be made in these stores. It changes nothing.
pub fn check_fit(stores: &[Arc<dyn Store>], need: usize) -> Result<()> {
    check_shape(stores.len(), need)?;
    for store in stores.iter() {
        require_vacant(&**store)?;
    }
    Ok(())
}

pub(crate) fn require_vacant(store: &dyn Store) -> Result<()> {
    match store
        .contents()
        .map_err(|cause| Error::store(store, cause))?
    {
        Contents::Missing | Contents::Empty => Ok(()),
        Contents::Something => Err(Error::Occupied {
            location: store.location().to_owned(),
            is_volume: Name::find(store).is_ok(),
        }),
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
    let volume = VolumeId(env.random());
    let generations = vec![Secret::random(env)];
    let entries = (0..)
        .zip(stores)
        .map(|(number, store)| StoreEntry::new(env, number, &**store, Role::Member))
        .collect();
    let slot = Slot::new(
        volume,
        &generations,
        &Stretched::new(passphrase, cost, env),
        env,
    );
    let private = Private {
        number: 1,
        generations,
        slot_names: vec!["default".into()],
        settings,
        need: need as u8,
        entries,
        entries_made: stores.len() as u16,
        evicted: Vec::new(),
    };
    let mut label = Label {
        public: Public {
            features: Vec::new(),
            slots: vec![slot],
        },
        private,
    };
    label.public.claim_features();
    let keys = Arc::new(Keyring::new(
        volume,
        label.private.generations.clone(),
        env.clone(),
    ));
    let members = Members::of(env, &label, None, |entry| {
        stores[usize::from(entry.number)].clone()
    });
    for member in &members.all {
        prepare(&*member.store).map_err(|cause| member.error(cause))?;
    }
    let fence = Fence::raise(&members, &keys, Claimant::default(), 0)?;
    let journal = Journal::after(
        Head {
            label: 1,
            ..Head::default()
        },
        [0; 32],
        Vec::new(),
    );
    let log = Log::new(keys, label, members, Some(fence), journal);
    log.append_checkpoint(Vec::new(), Some(1))?;
    log.sync()?;
    // The labels come last, so a crash before this leaves nothing that could be taken for a volume.
    for member in log.members().all.iter() {
        log.label().write(&log.keys, member)?;
    }
    log.close(Some(Vec::new()))
}
