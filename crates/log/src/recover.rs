//! Reading the journal back: which records count, after any crash or race.
//!
//! The tip is the record with the highest epoch and number on a quorum. Every acknowledged record is on a quorum, so
//! the tip is it or follows it. A record is sent only after the one before was acknowledged, so only the tip can be
//! torn: any other that is missing is damage, and is reported.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use annal_seal::Keyring;
use annal_store::Error as StoreError;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::codec::decode;
use crate::members::{Member, Members};
use crate::record::{Hash, Head, Record, object_name, parse_object_name};
use crate::{Error, Result, fence};

/// How many writers a checkpoint remembers, for telling a rollback from a long absence.
const TERMS_KEPT: usize = 256;
/// A writer may trim the journal while it is being read. The next look finds the checkpoint that allowed it.
const ATTEMPTS: usize = 3;

/// The stretch of the journal that one writer made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Term {
    pub epoch: u32,
    pub writer: u64,
    pub first: u64,
}

pub(crate) fn note_term(terms: &mut Vec<Term>, head: &Head) {
    if terms.last().is_none_or(|last| last.epoch < head.epoch) {
        terms.push(Term { epoch: head.epoch, writer: head.writer, first: head.number });
        terms.drain(..terms.len().saturating_sub(TERMS_KEPT));
    }
}

/// The body of a checkpoint record.
#[derive(Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub terms: Vec<Term>,
    #[serde(with = "serde_bytes")]
    pub manifest: Vec<u8>,
}

/// The state of the volume: a checkpoint, and the changes since.
pub struct Recovered {
    /// Empty for a new volume.
    pub manifest: Vec<u8>,
    pub(crate) keys: Arc<Keyring>,
    pub(crate) records: Vec<Record>,
}

impl Recovered {
    /// The bodies that were appended after the checkpoint's cut, oldest first.
    pub fn into_changes(self) -> impl Iterator<Item = Result<Vec<u8>>> {
        let changes = self.records.into_iter().filter(|record| record.head.checkpoint != record.head.number);
        changes.map(move |record| record.body(&self.keys))
    }
}

/// The records from the base to the tip.
pub(crate) struct Chain {
    pub records: Vec<Record>,
    pub holdings: Vec<(Arc<Member>, Holding)>,
}

/// The whole records in one store.
#[derive(Default)]
pub(crate) struct Holding {
    pub records: HashSet<Hash>,
    /// Those that end an object, and so may never have been synced.
    pub unsure: HashSet<Hash>,
}

type Found = Mutex<HashMap<Hash, Record>>;

impl Chain {
    /// Reads at least `enough` stores. With `salvage`, the chain ends before damage instead of failing.
    pub fn read(members: &Members, keys: &Arc<Keyring>, enough: usize, salvage: bool) -> Result<Self> {
        let mut attempt = 1;
        loop {
            let found = Arc::new(Found::default());
            let (shared, keys) = (found.clone(), keys.clone());
            let holdings = members.on_each(members.up(), members.quorum(), move |member| scan(member, &keys, &shared));
            if holdings.len() < enough {
                return Err(members.shortage(enough, holdings.len()));
            }
            let found = std::mem::take(&mut *found.lock());
            match link(found, salvage && attempt == ATTEMPTS) {
                Err(_) if attempt < ATTEMPTS => attempt += 1,
                records => return Ok(Self { records: records?, holdings }),
            }
        }
    }

    pub fn tip(&self) -> &Record {
        self.records.last().expect("a chain holds a checkpoint")
    }

    /// The newest checkpoint, with its terms brought up to the tip.
    pub fn checkpoint(&self, keys: &Keyring) -> Result<Checkpoint> {
        let number = self.tip().head.checkpoint;
        let record =
            self.records.iter().find(|record| record.head.number == number).ok_or(Error::JournalGap(number))?;
        let mut checkpoint: Checkpoint = decode(&record.body(keys)?)?;
        self.records.iter().for_each(|record| note_term(&mut checkpoint.terms, &record.head));
        Ok(checkpoint)
    }
}

fn scan(member: &Member, keys: &Keyring, found: &Found) -> Result<Holding> {
    let mut holding = Holding::default();
    let mut read = |name: &str| -> Result<Option<(u32, u64)>> {
        let object = match member.store.get(name) {
            Err(StoreError::NotFound) => return Ok(None),
            object => object.map_err(|cause| member.error(cause))?,
        };
        let (mut last_whole, mut newest) = (None, None);
        for record in Record::scan(keys, &object) {
            newest = newest.max(Some((record.head.epoch, record.head.number)));
            if record.is_whole() {
                holding.records.insert(record.hash);
                last_whole = Some(record.hash);
                found.lock().insert(record.hash, record);
            } else {
                found.lock().entry(record.hash).or_insert(record);
            }
        }
        holding.unsure.extend(last_whole.filter(|_| member.store.can_append()));
        Ok(newest)
    };
    let (last_epoch, _) = fence::newest(member)?;
    let mut newest = (1, 0);
    for object in member.store.list("journal").map_err(|cause| member.error(cause))? {
        if parse_object_name(&object.name).is_some() {
            newest = newest.max(read(&object.name)?.unwrap_or_default());
        }
    }
    // A listing may be short, so ask by name for what would come next, from this writer or a later one.
    let mut epoch = newest.0.max(last_epoch.saturating_sub(64));
    while epoch <= last_epoch {
        match read(&object_name(epoch, newest.1 + 1))? {
            Some(later) if later > newest => newest = later,
            _ if epoch == u32::MAX => break,
            _ => epoch += 1,
        }
    }
    Ok(holding)
}

fn link(mut found: HashMap<Hash, Record>, salvage: bool) -> Result<Vec<Record>> {
    let mut candidates: Vec<&Record> = found.values().collect();
    candidates.sort_by_key(|record| std::cmp::Reverse((record.head.epoch, record.head.number, record.hash)));
    let (mut gap, mut hashes) = (None, None);
    for tip in candidates {
        if gap.is_some_and(|gap| tip.head.number >= gap) {
            continue;
        }
        match walk_back(&found, tip) {
            Ok(chain) => hashes = Some(chain),
            Err(number) => gap = Some(number),
        }
        if hashes.is_some() || !salvage {
            break;
        }
    }
    let hashes = hashes.ok_or(Error::JournalGap(gap.unwrap_or(1)))?;
    Ok(hashes.iter().rev().map(|hash| found.remove(hash).expect("it was walked")).collect())
}

/// The hashes from `tip` back to its base, or the number of the first record on the way that is not whole.
fn walk_back(found: &HashMap<Hash, Record>, tip: &Record) -> std::result::Result<Vec<Hash>, u64> {
    let before = |record: &Record| {
        let previous = found.get(&record.head.previous).filter(|previous| previous.is_whole());
        previous.ok_or(record.head.number.saturating_sub(1).max(1))
    };
    let mut record = if tip.is_whole() { tip } else { before(tip)? };
    let (base, mut hashes) = (record.head.base, vec![record.hash]);
    while record.head.number > base {
        record = before(record)?;
        hashes.push(record.hash);
    }
    Ok(hashes)
}
