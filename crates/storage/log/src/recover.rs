//! Reading the journal back: which records count, after any crash or race.
//!
//! The tip is the record with the highest epoch and number on a quorum. Every acknowledged record
//! is on a quorum, so the tip is it or follows it. A record is sent only after the one before was
//! acknowledged, so only the tip can be torn: any other that is missing is damage, and is reported.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use annal_env::sync::Mutex;
use annal_seal::Keyring;
use annal_store::{Error as StoreError, Listed, Reading};
use serde::{Deserialize, Serialize};

use crate::codec::decode;
use crate::fence::require_still_a_copy;
use crate::label::{Name, StoreId};
use crate::listing::list_whole;
use crate::members::{Member, Members};
use crate::record::{Hash, Head, OBJECT_BYTES, Record, object_name, parse_object_name};
use crate::{Error, Result};

/// How many writers a checkpoint remembers, for telling a rollback from a long absence.
const TERMS_KEPT: usize = 256;
/// A writer may trim the journal while it is being read. The next look finds the checkpoint that
/// allowed it.
const ATTEMPTS: usize = 3;
const PARALLEL_READS: usize = 16;
const DISK_BLOCK_BYTES: usize = 4096;
/// No record has this many zeros in a row.
const PROBED_BYTES: usize = 32;

/// The stretch of the journal that one writer made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Term {
    pub epoch: u32,
    pub writer: u64,
    pub first: u64,
}

pub(crate) fn note_term(terms: &mut Vec<Term>, head: &Head) {
    if terms.last().is_none_or(|last| last.epoch < head.epoch) {
        terms.push(Term {
            epoch: head.epoch,
            writer: head.writer,
            first: head.number,
        });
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
    /// Empty for a new volume. `None` if the changes continue those that a reader already has.
    pub manifest: Option<Vec<u8>>,
    pub(crate) keys: Arc<Keyring>,
    pub(crate) records: Vec<Arc<Record>>,
}

impl Recovered {
    /// The bodies that were appended after the checkpoint's cut, oldest first.
    pub fn into_changes(self) -> impl Iterator<Item = Result<Vec<u8>>> {
        let changes = self
            .records
            .into_iter()
            .filter(|record| record.head.checkpoint != record.head.number);
        changes.map(move |record| record.body(&self.keys))
    }
}

/// The records from the base to the tip.
pub(crate) struct Chain {
    pub records: Vec<Arc<Record>>,
    pub holdings: Vec<(Arc<Member>, Holding)>,
    /// After a salvage: a checkpoint from beyond the damage, with the same base. The runs of an
    /// earlier one may be gone.
    pub stand_in: Option<Arc<Record>>,
}

/// The whole records in one store.
#[derive(Default)]
pub(crate) struct Holding {
    pub records: HashSet<Hash>,
    /// Of those, and of the records whose bodies are not whole.
    pub heads: HashMap<Hash, Head>,
    /// Those that end an object, and so may never have been synced.
    pub unsure: HashSet<Hash>,
}

type Found = HashMap<Hash, Arc<Record>>;

/// Reads journals, and remembers what it has read, so that a second look fetches only what has
/// changed.
pub(crate) struct Scanner {
    keys: Arc<Keyring>,
    found: Mutex<Found>,
    objects: Mutex<HashMap<StoreId, HashMap<String, Scanned>>>,
}

/// What an object held when it was read.
#[derive(Clone)]
struct Scanned {
    bytes: u64,
    /// Only zeros followed these, and a writer may be filling them in.
    used_bytes: u64,
    /// The head of each record, with whether the record is whole.
    records: Vec<(Hash, Head, bool)>,
}

impl Scanned {
    fn has_grown(&self, member: &Member, name: &str) -> bool {
        let next =
            &mut [0; PROBED_BYTES][..PROBED_BYTES.min((self.bytes - self.used_bytes) as usize)];
        if next.is_empty() {
            return false;
        }
        // NFS shows what another machine has written only to a file that is opened anew.
        member.store.distrust(name);
        let read = member
            .store
            .read_at(name, self.used_bytes, next, Reading::Direct);
        read.is_err() || next.iter().any(|byte| *byte != 0)
    }
}

impl Chain {
    /// Reads at least `enough` stores. With `salvage`, the chain ends before damage instead of
    /// failing.
    pub fn read(
        members: &Members,
        scanner: &Arc<Scanner>,
        enough: usize,
        salvage: bool,
    ) -> Result<Self> {
        let mut attempt = 1;
        loop {
            let shared = scanner.clone();
            let scan = move |member: &Member| shared.scan(member, salvage);
            let holdings = members.on_each(members.up(), members.quorum(), scan);
            if holdings.len() < enough {
                return Err(members.shortage(enough, holdings.len()));
            }
            // Only what the stores that answered hold now may count.
            let held = |(hash, _): &(&Hash, &Arc<Record>)| {
                holdings
                    .iter()
                    .any(|(_, holding)| holding.heads.contains_key(*hash))
            };
            let mut found: Found = scanner
                .found
                .lock()
                .iter()
                .filter(held)
                .map(|(hash, record)| (*hash, record.clone()))
                .collect();
            if attempt == ATTEMPTS {
                scanner.fill_from_copies(members, &mut found);
            }
            match link(&found, salvage && attempt == ATTEMPTS) {
                Ok(chain) => {
                    scanner
                        .found
                        .lock()
                        .retain(|_, record| record.head.number >= chain.records[0].head.number);
                    return Ok(Self { holdings, ..chain });
                }
                Err(error) if attempt == ATTEMPTS => return Err(error),
                Err(_) => scanner.objects.lock().clear(),
            }
            attempt += 1;
        }
    }

    /// Gives a store the records that it lacks, and for a new writer, which has no `cut` yet, those
    /// that it may not have synced. No object spans the cut, where the journal is going to be
    /// trimmed.
    pub fn copy_to(
        &self,
        member: &Member,
        epoch: u32,
        holding: Option<&Holding>,
        cut: Option<u64>,
    ) -> Result<()> {
        let lacks = |record: &Arc<Record>| {
            holding.is_none_or(|holding| {
                !holding.records.contains(&record.hash)
                    || (cut.is_none() && holding.unsure.contains(&record.hash))
            })
        };
        // The copies run on to the tip, because they may replace an object of this epoch that
        // starts where they do.
        let first = self
            .records
            .iter()
            .position(lacks)
            .unwrap_or(self.records.len());
        let records: Vec<_> = self.records[first..]
            .iter()
            .filter(|record| lacks(record) || record.head.epoch == epoch)
            .cloned()
            .collect();
        let (before, after) =
            records.split_at(records.partition_point(|record| Some(record.head.number) < cut));
        for records in [after, before].iter() {
            self.copy_range_to(member, epoch, records)?;
        }
        Ok(())
    }

    pub fn copy_range_to(
        &self,
        member: &Member,
        epoch: u32,
        records: &[Arc<Record>],
    ) -> Result<()> {
        let mut size = 0;
        let same_object = |before: &Arc<Record>, _: &Arc<Record>| {
            size = if size < OBJECT_BYTES {
                size + before.bytes.len() as u64
            } else {
                0
            };
            size > 0
        };
        for batch in records.chunk_by(same_object) {
            let parts: Vec<&[u8]> = batch.iter().map(|record| &record.bytes[..]).collect();
            member
                .store
                .put(&object_name(epoch, batch[0].head.number), &parts)
                .map_err(|cause| member.error(cause))?;
        }
        Ok(())
    }

    pub fn tip(&self) -> &Record {
        self.records.last().expect("a chain holds a checkpoint")
    }

    /// The newest checkpoint, with its terms brought up to the tip.
    pub fn checkpoint(&self, keys: &Keyring) -> Result<Checkpoint> {
        let number = self.tip().head.checkpoint;
        let record = self.stand_in.as_ref().or(self
            .records
            .iter()
            .find(|record| record.head.number == number));
        let mut checkpoint: Checkpoint =
            decode(&record.ok_or(Error::JournalGap(number))?.body(keys)?)?;
        checkpoint
            .terms
            .retain(|term| term.first <= self.tip().head.number);
        for record in self.records.iter() {
            note_term(&mut checkpoint.terms, &record.head);
        }
        Ok(checkpoint)
    }
}

impl Scanner {
    pub fn new(keys: &Arc<Keyring>) -> Arc<Self> {
        Arc::new(Self {
            keys: keys.clone(),
            found: Mutex::default(),
            objects: Mutex::default(),
        })
    }

    /// Takes the objects that were understood to their last byte. Another may be under a key that
    /// came later.
    pub fn inherit(&self, earlier: &Self) {
        if earlier.keys.volume() != self.keys.volume() {
            return;
        }
        let mut objects = earlier.objects.lock().clone();
        let found = earlier.found.lock().clone();
        let length = |(hash, _, is_whole): &(Hash, Head, bool)| {
            found
                .get(hash)
                .filter(|_| *is_whole)
                .map(|record| record.bytes.len() as u64)
        };
        for objects in objects.values_mut() {
            objects.retain(|_, scanned| {
                scanned.records.iter().map(length).sum::<Option<u64>>() == Some(scanned.used_bytes)
            });
        }
        *self.objects.lock() = objects;
        *self.found.lock() = found;
    }

    /// Has the newest object in each folder read again, since NFS may go on listing it with an old
    /// length.
    pub fn doubt_appended(&self, members: &Members) {
        let mut objects = self.objects.lock();
        for member in members.all.iter().filter(|member| member.store.is_local()) {
            let Some(objects) = objects.get_mut(&member.entry.store) else {
                continue;
            };
            if let Some(newest) = objects.keys().max().cloned() {
                objects.remove(&newest);
            }
        }
    }

    /// `None` if the object has been trimmed since it was listed. The chain then has a gap, and is
    /// read again.
    fn read_object(
        &self,
        member: &Member,
        listed: &Listed,
        salvage: bool,
    ) -> Result<Option<Scanned>> {
        let mut object = match member.store.get(&listed.name) {
            Err(StoreError::NotFound) => return Ok(None),
            Err(StoreError::Failed(_)) if salvage && member.store.is_local() => {
                read_around_bad_blocks(member, listed)
            }
            object => object.map_err(|cause| member.error(cause))?,
        };
        let mut records: Vec<Record> = Record::scan(&self.keys, &object).collect();
        let whole_bytes: usize = records.iter().map(|record| record.bytes.len()).sum();
        let nonzero_bytes = object
            .iter()
            .rposition(|byte| *byte != 0)
            .map_or(0, |last| last + 1);
        if whole_bytes < nonzero_bytes && member.store.is_local() {
            // A writer that is filling in zeros may have overtaken the read. All before the last
            // byte that was seen is there by now.
            let mut again = object.clone();
            member.store.distrust(&listed.name);
            if member
                .store
                .read_at(
                    &listed.name,
                    0,
                    &mut again[..nonzero_bytes],
                    Reading::Direct,
                )
                .is_ok()
            {
                object = again;
                records = Record::scan(&self.keys, &object).collect();
            }
        }
        let note = |record: Record| {
            let seen = (record.hash, record.head, record.is_whole());
            let mut found = self.found.lock();
            if found
                .get(&record.hash)
                .is_none_or(|known| !known.is_whole())
            {
                found.insert(record.hash, Arc::new(record));
            }
            seen
        };
        Ok(Some(Scanned {
            bytes: object.len() as u64,
            used_bytes: whole_bytes.max(nonzero_bytes) as u64,
            records: records.into_iter().map(note).collect(),
        }))
    }

    fn scan(&self, member: &Member, salvage: bool) -> Result<Holding> {
        let mut listed =
            list_whole(&*member.store, "journal").map_err(|cause| member.error(cause))?;
        let mut objects = self
            .objects
            .lock()
            .remove(&member.entry.store)
            .unwrap_or_default();
        objects.retain(|name, scanned| {
            let as_it_was = Listed {
                name: name.clone(),
                bytes: scanned.bytes,
            };
            listed.binary_search(&as_it_was).is_ok() && !scanned.has_grown(member, name)
        });
        listed.retain(|object| {
            parse_object_name(&object.name).is_some() && !objects.contains_key(&object.name)
        });
        let read = |part: &[Listed]| {
            part.iter()
                .map(|object| {
                    Ok((
                        object.name.clone(),
                        self.read_object(member, object, salvage)?,
                    ))
                })
                .collect::<Result<Vec<_>>>()
        };
        // S3 has an object for each flush, and a round trip for each object.
        let parts = if member.store.is_local() {
            vec![read(&listed)]
        } else {
            self.keys.env().map_in_parallel(
                listed.chunks(listed.len() / PARALLEL_READS + 1).collect(),
                read,
            )
        };
        for part in parts {
            objects.extend(
                part?
                    .into_iter()
                    .filter_map(|(name, scanned)| Some((name, scanned?))),
            );
        }
        let mut holding = Holding::default();
        for Scanned { records, .. } in objects.values() {
            let mut whole = records
                .iter()
                .filter(|(.., whole)| *whole)
                .map(|(hash, ..)| *hash);
            holding
                .heads
                .extend(records.iter().map(|(hash, head, _)| (*hash, *head)));
            holding.records.extend(whole.clone());
            holding
                .unsure
                .extend(whole.next_back().filter(|_| member.store.is_local()));
        }
        self.objects.lock().insert(member.entry.store, objects);
        Ok(holding)
    }

    /// Adds the records of off-site copies, which may bridge a gap. Only the stores say where the
    /// journal ends: a copy trails them, or has been made a volume of its own.
    fn fill_from_copies(&self, members: &Members, found: &mut Found) {
        let place = |record: &Record| (record.head.epoch, record.head.number);
        let end = found.values().map(|record| place(record)).max();
        for copy in &members.copies {
            let scanner = Self::new(&self.keys);
            if require_still_a_copy(copy).is_ok() && scanner.scan(copy, false).is_ok() {
                let records = std::mem::take(&mut *scanner.found.lock());
                found.extend(
                    records
                        .into_iter()
                        .filter(|(_, record)| record.is_whole() && Some(place(record)) < end),
                );
            }
        }
    }

    /// Fails if a store that is not one of the volume's holds changes that are not in these terms.
    pub fn require_not_diverged(&self, former: &Member, terms: &[Term]) -> Result<()> {
        if Name::find(&*former.store)?.volume != self.keys.volume() {
            return Ok(());
        }
        let holding = Self::new(&self.keys).scan(former, false)?;
        // Records that do not open are under a key generation that the other side began.
        let is_unreadable = holding.heads.is_empty()
            && !list_whole(&*former.store, "journal")
                .map_err(|cause| former.error(cause))?
                .is_empty();
        let is_foreign = |head: &Head| match terms
            .iter()
            .position(|term| (term.epoch, term.writer) == (head.epoch, head.writer))
        {
            // A replaced writer can leave one record that was never acknowledged.
            Some(at) => terms
                .get(at + 1)
                .is_some_and(|next| head.number > next.first && head.changed >= next.first),
            None => {
                // A writer's first record may name a new label, and may never have been
                // acknowledged.
                let is_not_first = || {
                    holding
                        .heads
                        .get(&head.previous)
                        .is_none_or(|before| before.epoch == head.epoch)
                };
                terms
                    .first()
                    .is_some_and(|oldest| head.epoch >= oldest.epoch)
                    && (head.checkpoint == head.number
                        || (head.changed == head.number && is_not_first()))
            }
        };
        if is_unreadable || holding.heads.values().any(is_foreign) {
            Err(Error::Diverged(former.store.location().to_owned()))
        } else {
            Ok(())
        }
    }
}

/// What cannot be read is left as zeros, and so shows as damage.
fn read_around_bad_blocks(member: &Member, listed: &Listed) -> Vec<u8> {
    let mut object = vec![0; listed.bytes.min(4 * OBJECT_BYTES) as usize];
    for (offset, block) in (0..)
        .step_by(DISK_BLOCK_BYTES)
        .zip(object.chunks_mut(DISK_BLOCK_BYTES))
    {
        if (0..ATTEMPTS).all(|_| {
            member
                .store
                .read_at(&listed.name, offset, block, Reading::Direct)
                .is_err()
        }) {
            block.fill(0);
        }
    }
    object
}

/// The chain, without its holdings.
fn link(found: &Found, salvage: bool) -> Result<Chain> {
    let mut candidates: Vec<&Arc<Record>> = found.values().collect();
    candidates.sort_by_key(|record| {
        std::cmp::Reverse((record.head.epoch, record.head.number, record.hash))
    });
    let newest_checkpoint = candidates
        .iter()
        .copied()
        .find(|record| record.is_whole() && record.head.checkpoint == record.head.number);
    let mut gap = None;
    for tip in candidates {
        if gap.is_some_and(|gap| tip.head.number >= gap) {
            continue;
        }
        let stand_in =
            newest_checkpoint.filter(|later| gap.is_some() && tip.head.number < later.head.number);
        let base = stand_in.map(|later| later.head.base);
        if base > Some(tip.head.number) {
            break;
        }
        match if gap.is_some() && !tip.is_whole() {
            Err(tip.head.number)
        } else {
            walk_back(found, tip, base)
        } {
            Ok(hashes) => {
                let records = hashes
                    .iter()
                    .rev()
                    .map(|hash| found[hash].clone())
                    .collect();
                return Ok(Chain {
                    records,
                    holdings: Vec::new(),
                    stand_in: stand_in.cloned(),
                });
            }
            Err(number) if salvage => gap = Some(number),
            Err(number) => return Err(Error::JournalGap(number)),
        }
    }
    // None of the changes after the checkpoint can be had.
    let alone = newest_checkpoint.ok_or(Error::JournalGap(gap.unwrap_or(1)))?;
    Ok(Chain {
        records: vec![alone.clone()],
        holdings: Vec::new(),
        stand_in: Some(alone.clone()),
    })
}

/// The hashes from `tip` back to `base` or else its own, or the number of the first record on the
/// way that is not whole.
fn walk_back(
    found: &Found,
    tip: &Record,
    base: Option<u64>,
) -> std::result::Result<Vec<Hash>, u64> {
    let before = |record: &Record| {
        let previous = found
            .get(&record.head.previous)
            .filter(|previous| previous.is_whole());
        previous
            .map(|previous| &**previous)
            .ok_or(record.head.number.saturating_sub(1).max(1))
    };
    let mut record = if tip.is_whole() { tip } else { before(tip)? };
    let base = base.unwrap_or(record.head.base);
    let mut hashes = vec![record.hash];
    while record.head.number > base {
        record = before(record)?;
        hashes.push(record.hash);
    }
    Ok(hashes)
}
