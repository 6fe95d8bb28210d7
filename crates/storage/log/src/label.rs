//! The label: a volume's key slots, settings and list of stores. Every store holds it twice, since
//! without it nothing else can be read. Its identities are in its name, so a store is recognised
//! even when both copies are damaged.

use annal_env::Env;
use annal_seal::{Header, Keyring, Kind, OpenSlot, Secret, Slot, VolumeId};
use annal_store::Store;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::codec::{decode, encode};
use crate::listing::list_whole;
use crate::shard::check_shape;
use crate::{Error, Result};

const COPIES: [char; 2] = ['a', 'b'];
const CHECKSUM_BYTES: usize = 32;
/// What is not yet authenticated is parsed only up to this length.
const MAX_PUBLIC_BYTES: usize = 1 << 20;

pub(crate) type StoreId = u64;

/// Choices that are fixed when a volume is made.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub chunking: Chunking,
}

/// FastCDC's parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunking {
    pub min_bytes: u32,
    pub average_bytes: u32,
    pub max_bytes: u32,
}

impl Default for Chunking {
    fn default() -> Self {
        Self {
            min_bytes: 32 << 10,
            average_bytes: 64 << 10,
            max_bytes: 256 << 10,
        }
    }
}

/// What a program that does not know a feature may do with the volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Unaware {
    MayIgnore,
    MayRead,
    MustRefuse,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Public {
    /// Each writer adds [`FORMAT_2`], the only one that this version knows.
    pub features: Vec<(String, Unaware)>,
    pub slots: Vec<Slot>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Private {
    /// Grows with every change. The high half is the epoch of the writer that made it.
    pub number: u64,
    pub generations: Vec<Secret>,
    /// In the order of [`Public::slots`].
    pub slot_names: Vec<String>,
    pub settings: Settings,
    pub need: u8,
    pub entries: Vec<StoreEntry>,
    /// An entry's number is never given to another.
    pub entries_made: u16,
    /// Stores that a writer went on without. They are never written, and are read only to see if
    /// they have diverged.
    pub evicted: Vec<StoreEntry>,
}

impl Private {
    pub fn entry_at(&self, location: &str) -> Result<usize> {
        // An S3 store may be named without its options.
        let is_named = |entry: &StoreEntry| {
            let own = annal_store::split_lock(&entry.location).0;
            own == location
                || own
                    .split_once('?')
                    .is_some_and(|(bare, _)| bare == location)
        };
        let named: Vec<usize> = (0..self.entries.len())
            .filter(|at| is_named(&self.entries[*at]))
            .collect();
        if let [only] = named[..] {
            Ok(only)
        } else {
            Err(Error::Invalid(format!(
                "{location} is not exactly one of the stores that `annal store list` shows"
            )))
        }
    }

    pub fn role_of(&self, store: StoreId) -> Option<Role> {
        self.entries
            .iter()
            .find(|entry| entry.store == store)
            .map(|entry| entry.role)
    }

    /// If `store` is a copy, makes it the only store. Returns whether it was one.
    pub fn stand_alone(&mut self, store: u64) -> bool {
        let Some(at) = self
            .entries
            .iter()
            .position(|entry| entry.store == store && entry.role == Role::Copy)
        else {
            return false;
        };
        let copy = StoreEntry {
            role: Role::Member,
            since: 0,
            ..self.entries.remove(at)
        };
        self.evicted.append(&mut self.entries);
        self.entries = vec![copy];
        self.need = 1;
        true
    }

    pub fn is_member(&self, store: StoreId) -> bool {
        self.role_of(store) == Some(Role::Member)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Role {
    Member,
    /// Read, and no longer written.
    Leaving,
    Copy,
}

/// A place in the list of stores. Objects record its number, so a replaced store inherits its
/// predecessor's shards.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StoreEntry {
    pub number: u16,
    pub store: StoreId,
    pub location: String,
    pub role: Role,
    /// It is or was a copy, and so holds whole the objects that give it no shard.
    pub holds_whole: bool,
    /// It does not count until it has a label with this number or a later one.
    pub since: u64,
}

impl StoreEntry {
    pub fn new(env: &Env, number: u16, store: &dyn Store, role: Role) -> Self {
        let location = store.location().to_owned();
        let store = u64::from_le_bytes(env.random());
        Self {
            number,
            store,
            location,
            role,
            holds_whole: role == Role::Copy,
            since: 0,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Label {
    pub public: Public,
    pub private: Private,
}

/// What the name of a label says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Name {
    pub volume: VolumeId,
    pub store: StoreId,
    pub number: u64,
}

impl Name {
    fn object(&self, copy: char) -> String {
        format!(
            "label/{}-{:016x}-{:016x}-{copy}",
            self.volume, self.store, self.number
        )
    }

    fn parse(object: &str) -> Option<Self> {
        let mut fields = object
            .strip_prefix("label/")?
            .split('-')
            .map(|field| u128::from_str_radix(field, 16).ok());
        let volume = VolumeId(fields.next()??.to_be_bytes());
        Some(Self {
            volume,
            store: fields.next()??.try_into().ok()?,
            number: fields.next()??.try_into().ok()?,
        })
    }

    /// The labels in a store, newest first.
    pub fn all(store: &dyn Store) -> Result<Vec<Self>> {
        let listed = list_whole(store, "label").map_err(|cause| Error::store(store, cause))?;
        let mut names: Vec<Self> = listed
            .iter()
            .filter_map(|object| Self::parse(&object.name))
            .collect();
        names.sort_by_key(|name| std::cmp::Reverse(name.number));
        names.dedup();
        Ok(names)
    }

    /// The newest label in a store.
    pub fn find(store: &dyn Store) -> Result<Self> {
        let listed = list_whole(store, "label");
        let newest = listed
            .iter()
            .flatten()
            .filter_map(|object| Self::parse(&object.name))
            .max_by_key(|name| name.number);
        newest.ok_or_else(|| {
            match listed
                .err()
                .filter(|cause| *cause != annal_store::Error::Gone)
                .map_or_else(|| store.contents(), Err)
            {
                Err(cause) => Error::store(store, cause),
                Ok(contents) => Error::NotAVolume {
                    location: store.location().to_owned(),
                    contents,
                },
            }
        })
    }
}

/// A label as stored, not yet authenticated.
pub(crate) struct Sealed {
    name: Name,
    header: Header,
    pub public: Public,
    public_hash: [u8; 32],
    frame: Vec<u8>,
}

impl Sealed {
    /// Reads the first copy that is whole.
    pub fn read(store: &dyn Store, name: Name) -> Result<Self> {
        Self::read_copy(store, name, COPIES[0])
            .or_else(|first| Self::read_copy(store, name, COPIES[1]).map_err(|_| first))
    }

    /// What is wrong with either copy.
    pub fn faults(store: &dyn Store, name: Name) -> impl Iterator<Item = (String, Error)> {
        COPIES.into_iter().filter_map(move |copy| {
            Some((name.object(copy), Self::read_copy(store, name, copy).err()?))
        })
    }

    fn read_copy(store: &dyn Store, name: Name, copy: char) -> Result<Self> {
        let bytes = store
            .get(&name.object(copy))
            .map_err(|cause| Error::store(store, cause))?;
        let damaged = || Error::Damaged(format!("the label of {} is damaged", store.location()));
        // The checksum tells damage from a wrong passphrase and from a newer format.
        let (bytes, _) = bytes
            .split_last_chunk::<CHECKSUM_BYTES>()
            .filter(|(bytes, sum)| blake3::hash(bytes) == **sum)
            .ok_or_else(damaged)?;
        let header = Header::parse(bytes, Kind::Label).map_err(|error| match error {
            annal_seal::Error::Version(version) => {
                Error::Unsupported(format!("format version {version}"))
            }
            annal_seal::Error::Algorithms(number) => {
                Error::Unsupported(format!("the algorithms {number}"))
            }
            _ => damaged(),
        })?;
        let (public, frame): (&[u8], &[u8]) = decode(&bytes[annal_seal::HEADER_BYTES..])?;
        if public.len() > MAX_PUBLIC_BYTES {
            return Err(damaged());
        }
        // A feature may change how the slots are written.
        Public {
            features: decode(public)?,
            slots: Vec::new(),
        }
        .check_features(false)?;
        let public_hash = blake3::hash(public).into();
        let public: Public = decode(public)?;
        let is_sound = public.slots.len() <= MAX_SLOTS;
        if is_sound {
            Ok(Self {
                name,
                header,
                public,
                public_hash,
                frame: frame.to_vec(),
            })
        } else {
            Err(damaged())
        }
    }

    /// The private part, if it is sealed under a key generation that `keys` has.
    pub fn peek(&self, keys: &Keyring) -> Result<Option<Private>> {
        let Ok(plain) = keys
            .reopen(self.header)
            .and_then(|segment| segment.open(0, &self.frame))
        else {
            return Ok(None);
        };
        let (_, _, private): ([u8; 32], StoreId, Private) = decode(&Zeroizing::new(plain))?;
        Ok(Some(private))
    }

    pub fn open_with(&self, passphrase: &[u8]) -> Result<(Label, OpenSlot)> {
        let slot = self
            .public
            .slots
            .iter()
            .find_map(|slot| slot.open(self.name.volume, passphrase));
        let slot = slot.ok_or(if self.public.slots.is_empty() {
            Error::Destroyed
        } else {
            Error::WrongPassphrase
        })?;
        Ok((self.open(&slot)?, slot))
    }

    pub fn open(&self, slot: &OpenSlot) -> Result<Label> {
        let key = self
            .public
            .slots
            .iter()
            .find_map(|listed| slot.unwrap_key(listed))
            .ok_or(Error::WrongPassphrase)?;
        let forged = || Error::Damaged("the volume's label does not pass authentication".into());
        let plain = Zeroizing::new(
            key.segment(self.header)
                .open(0, &self.frame)
                .map_err(|_| forged())?,
        );
        let (public_hash, store, private): ([u8; 32], StoreId, Private) = decode(&plain)?;
        let named = Name {
            volume: self.header.volume(),
            store,
            number: private.number,
        };
        let pinned = private
            .generations
            .first()
            .is_some_and(|first| slot.pins(first));
        if !pinned || public_hash != self.public_hash || named != self.name {
            return Err(forged());
        }
        let members = private
            .entries
            .iter()
            .filter(|entry| entry.role == Role::Member)
            .count();
        if private.slot_names.len() != self.public.slots.len()
            || check_shape(members, private.need.into()).is_err()
        {
            return Err(Error::Damaged(
                "the volume's label contradicts itself".into(),
            ));
        }
        Ok(Label {
            public: self.public.clone(),
            private,
        })
    }
}

pub(crate) const MAX_SLOTS: usize = 32;

/// It keeps out the programs that would misread the rows of format 2.
const FORMAT_2: &str = "format 2";

impl Public {
    /// Lists what this version writes, and drops what it will not keep up. Returns whether that
    /// changed anything.
    pub fn claim_features(&mut self) -> bool {
        let before = self.features.clone();
        self.features
            .retain(|(_, unaware)| *unaware != Unaware::MayIgnore);
        if self.features.iter().all(|(name, _)| name != FORMAT_2) {
            self.features.push((FORMAT_2.into(), Unaware::MustRefuse));
        }
        self.features != before
    }

    /// Refuses by name a feature that forbids this use.
    pub fn check_features(&self, writing: bool) -> Result<()> {
        let forbids =
            |unaware| unaware == Unaware::MustRefuse || (writing && unaware == Unaware::MayRead);
        match self
            .features
            .iter()
            .find(|(name, unaware)| name != FORMAT_2 && forbids(*unaware))
        {
            Some((name, Unaware::MayRead)) => Err(Error::Unsupported(format!(
                "the feature {name:?} for writing"
            ))),
            Some((name, _)) => Err(Error::Unsupported(format!("the feature {name:?}"))),
            None => Ok(()),
        }
    }
}

impl Label {
    /// A number that no other label has: the writer's epoch, a count, and random bits in case two
    /// had that epoch.
    pub fn number_after(last: u64, epoch: u32, env: &Env) -> Result<u64> {
        let number = (last.max(u64::from(epoch) << 32) | 0xffff)
            + 1
            + u64::from(u16::from_le_bytes(env.random()));
        Some(number)
            .filter(|number| number >> 32 == u64::from(epoch))
            .ok_or(Error::Invalid(
                "mount again before changing keys or stores once more".into(),
            ))
    }

    pub fn write_as(
        &self,
        keys: &Keyring,
        store: &dyn Store,
        id: StoreId,
    ) -> annal_store::Result<()> {
        let name = Name {
            volume: keys.volume(),
            store: id,
            number: self.private.number,
        };
        let public = encode(&self.public);
        let plain = Zeroizing::new(encode(&(
            blake3::hash(&public).as_bytes(),
            id,
            &self.private,
        )));
        let generation = self.private.generations.len() - 1;
        let header = keys.fresh_header(Kind::Label, generation as u32);
        let mut frame = Vec::new();
        self.private.generations[generation]
            .segment(header)
            .seal(&plain, &mut frame);
        // The keys must not sit in ordinary memory while a store is slow.
        drop(plain);
        let mut bytes = [header.as_bytes(), &encode(&(public, frame))].concat();
        bytes.extend(*blake3::hash(&bytes).as_bytes());
        store.put(&name.object(COPIES[0]), &[&bytes])?;
        for object in list_whole(store, "label")? {
            if Name::parse(&object.name).is_some_and(|old| {
                old.number < name.number || (old.number == name.number && old.store != id)
            }) {
                store.delete(&object.name)?;
            }
        }
        // This sync also makes the deletions durable, so a power cut cannot bring back a slot that
        // was removed.
        store.put(&name.object(COPIES[1]), &[&bytes])
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use annal_store::Folder;

    use super::*;
    use crate::{Cost, Log, Mode, Open, Owner};

    #[test]
    fn an_unknown_feature_is_ignored_or_refused_by_name() {
        for (unaware, reads, writes) in [
            (Unaware::MayIgnore, true, true),
            (Unaware::MayRead, true, false),
            (Unaware::MustRefuse, false, false),
        ] {
            let scratch = tempfile::tempdir().unwrap();
            let [store, state] = ["store", "state"]
                .map(|name| Arc::new(Folder::new(&scratch.path().join(name))) as Arc<dyn Store>);
            state.prepare().unwrap();
            crate::create(
                &Env::system(),
                std::slice::from_ref(&store),
                1,
                Settings::default(),
                b"key",
                Cost::LEAST,
            )
            .unwrap();
            let open = |mode| {
                let stores = vec![store.clone()];
                let connect = Arc::new(|_: &str| unreachable!());
                Log::open(Open {
                    env: Env::system(),
                    stores,
                    connect,
                    state: state.clone(),
                    passphrase: b"key",
                    head_start: None,
                    mode,
                    accept_rollback: false,
                })
            };
            let (log, _) = open(Mode::Read).unwrap();
            let mut label = Label::clone(&log.label.read());
            label.public.features.push(("holograms".into(), unaware));
            label.write(&log.keys, &log.members().all[0]).unwrap();
            let fences = store.list("fence");
            for (mode, opens) in [
                (Mode::Read, reads),
                (
                    Mode::Write {
                        owner: Owner::default(),
                        take_over: false,
                        degraded: false,
                    },
                    writes,
                ),
            ] {
                let refusal = open(mode).err().map(|error| error.to_string());
                assert_eq!(
                    refusal.map(|text| text.contains("\"holograms\"")),
                    (!opens).then_some(true)
                );
            }
            assert_eq!(store.list("fence") == fences, !writes);
            let features = open(Mode::Read).map(|(log, _)| log.label().public.features.len());
            assert_eq!(features.ok(), reads.then_some(1 + usize::from(!writes)));
        }
    }
}
