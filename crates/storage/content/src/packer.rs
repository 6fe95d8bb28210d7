//! Filling packs, and getting them into the stores.
//!
//! A flush does not wait for the open pack to fill. If little of it is new, those sealed bytes are
//! inlined in the journal, from which recovery puts the pack together again. Their places are the
//! same either way.

use std::collections::BTreeMap;
use std::sync::Arc;

use annal_env::sync::MutexGuard;
use annal_log::codec::{decode, encode, encode_exactly};
use annal_log::{Error, Result, Shelf, Spread};
use annal_seal::{Header, Kind, Segment};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::filling::OpenPack;
use crate::pack::{self, Listing};
use crate::rows::{ChunkName, Coding, PackId, PackRow, Place, TOTAL_KEY};
use crate::{Content, Ticket};

#[derive(Default)]
pub(crate) struct Packer {
    pack_count: u32,
    new_bytes: u64,
    open: Option<OpenPack>,
    /// How many threads are waiting for all spans of the open pack to be back. None is given out
    /// meanwhile.
    draining: usize,
    /// Not yet in the stores.
    closed: BTreeMap<PackId, ClosedPack>,
    /// Parts of packs from the journal. A writer closes them; a reader goes on adding to them.
    recovered: BTreeMap<PackId, RecoveredPack>,
}

struct RecoveredPack {
    segment: Arc<Segment>,
    bytes: Vec<u8>,
    listing: Listing,
}

struct ClosedPack {
    segment: Arc<Segment>,
    bytes: Bytes,
    /// They are the start of this, which is kept for another pack.
    buffer: Bytes,
    chunks: u32,
    writing: bool,
}

impl ClosedPack {
    fn new(segment: Arc<Segment>, buffer: Bytes, pack_bytes: usize, chunks: usize) -> Self {
        Self {
            segment,
            bytes: buffer.slice(..pack_bytes),
            buffer,
            chunks: chunks as u32,
            writing: false,
        }
    }
}

/// A part of a pack that is inlined in the journal.
#[derive(Serialize, Deserialize)]
struct Inlined<'a> {
    pack: PackId,
    offset: u32,
    #[serde(with = "serde_bytes")]
    bytes: &'a [u8],
    listing: Listing,
}

/// Content's share of a flush.
pub struct Cut {
    pub streams: Vec<u8>,
    pub places: Vec<u8>,
    /// Give it to [`Content::replay_inlined`] when the journal is read back.
    pub inlined: Vec<u8>,
    /// Must be in the stores before the rest is in the journal.
    awaited: Vec<PackId>,
}

impl Packer {
    /// Runs `read` on a pack that is still in memory.
    pub fn with_pack<T>(&self, id: PackId, read: impl FnOnce(&Segment, &[u8]) -> T) -> Option<T> {
        if let Some(open) = self.open.as_ref().filter(|open| open.id == id) {
            Some(read(&open.segment, &open.bytes))
        } else if let Some(recovered) = self.recovered.get(&id) {
            Some(read(&recovered.segment, &recovered.bytes))
        } else {
            let closed = self.closed.get(&id)?;
            Some(read(&closed.segment, &closed.bytes))
        }
    }
}

impl Content {
    /// The table of places has the chunk once [`Self::await_listing`] has returned, for this place
    /// or a later one.
    pub(crate) fn pack_chunk(
        self: &Arc<Self>,
        name: ChunkName,
        coding: Coding,
        coded: &[u8],
    ) -> Place {
        let full_bytes = self
            .intake
            .lock()
            .pace
            .pack_bytes()
            .min(self.budget.pack_bytes);
        let mut packer = self.packer.lock();
        loop {
            self.span_returned
                .wait_while(&mut packer, |packer| packer.draining > 0);
            if !self.close_if_due(&mut packer, full_bytes) {
                break;
            }
        }
        let holding = self.lock_time.start(self.log.env());
        if packer.open.is_none() {
            packer.pack_count += 1;
            let id = PackId {
                epoch: self.log.epoch(),
                number: packer.pack_count,
            };
            let segment = self.log.keys().begin(Kind::Pack);
            packer.open = Some(OpenPack::new(id, segment, self.spare_packs.take_full()));
        }
        let open = packer.open.as_mut().expect("it was just opened");
        let segment = open.segment.clone();
        let mut span = open.take_span(name, coding, coded.len());
        let place = span.place;
        packer.new_bytes += span.bytes.len() as u64;
        drop(holding);

        MutexGuard::unlocked(&mut packer, || place.seal(&segment, coded, &mut span.bytes));

        let holding = self.lock_time.start(self.log.env());
        let open = packer
            .open
            .as_mut()
            .expect("it stays open while a span is out");
        for (name, place) in open.give_back(span) {
            self.tables.places.put(name, Some(encode_exactly(place)));
        }
        self.span_returned.notify_all();
        drop(holding);
        self.close_if_due(&mut packer, full_bytes);
        place
    }

    pub(crate) fn await_listing(&self, place: Place) {
        self.span_returned
            .wait_while(&mut self.packer.lock(), |packer| {
                let open = packer.open.as_ref();
                open.is_some_and(|open| {
                    open.id == place.pack && open.bytes.len() <= place.offset as usize
                })
            });
    }

    /// Waits until no chunk is being sealed.
    fn drain(&self, packer: &mut MutexGuard<Packer>) {
        packer.draining += 1;
        self.span_returned.wait_while(packer, |packer| {
            packer.open.as_ref().is_some_and(OpenPack::is_being_sealed)
        });
        packer.draining -= 1;
        self.span_returned.notify_all();
    }

    /// Sends the open pack off if no more may go in it. Returns whether the lock may have been let
    /// go.
    fn close_if_due(self: &Arc<Self>, packer: &mut MutexGuard<Packer>, full_bytes: usize) -> bool {
        // A key slot that has been removed must not read what comes now.
        let is_due = |packer: &Packer| {
            packer.open.as_ref().is_some_and(|open| {
                open.weight() >= full_bytes || !self.log.keys().is_newest(open.segment.header())
            })
        };
        if !is_due(packer) {
            return false;
        }
        self.drain(packer);
        if is_due(packer) {
            let id = self.close_open(packer).expect("it is open");
            MutexGuard::unlocked(packer, || self.send_pack(id));
        }
        true
    }

    /// Stores a closed pack in the background.
    fn send_pack(self: &Arc<Self>, id: PackId) {
        self.intake.lock().sending += 1;
        let content = self.clone();
        self.log.env().spawn(move || {
            // A failure is kept in the intake, and the next flush tries again.
            let _ = content.write_pack(id);
            content.intake.lock().sending -= 1;
            content.progress.notify_all();
        });
    }

    fn close_open(&self, packer: &mut Packer) -> Option<PackId> {
        let open = packer.open.take()?;
        let id = open.id;
        let segment = open.segment.clone();
        let chunks = open.listing.len();
        let ending = pack::ending(self.log.keys(), &open.listing);
        let (buffer, pack_bytes) = open.finish(&ending);
        self.add_closed(
            packer,
            id,
            ClosedPack::new(segment, buffer.freeze(), pack_bytes, chunks),
        );
        Some(id)
    }

    fn add_closed(&self, packer: &mut Packer, id: PackId, pack: ClosedPack) {
        self.intake.lock().closed_bytes += pack.bytes.len();
        packer.closed.insert(id, pack);
    }

    /// Returns once the pack is in the stores, whoever put it there.
    fn write_pack(&self, id: PackId) -> Result<()> {
        let mut packer = self.packer.lock();
        self.pack_written.wait_while(&mut packer, |packer| {
            packer.closed.get(&id).is_some_and(|pack| pack.writing)
        });
        let Some(pack) = packer.closed.get_mut(&id) else {
            return Ok(());
        };
        pack.writing = true;
        let bytes = pack.bytes.clone();
        let header = pack.segment.header();
        let chunks = pack.chunks;
        drop(packer);

        let start = self.intake.lock().pace.start(self.log.env().steady());
        let spread = self.log.put_object(Shelf::Pack, &bytes); // A crash here leaves a pack that nothing names.

        let mut packer = self.packer.lock();
        let result = spread.and_then(|spread| {
            self.put_pack_row(
                &PackRow {
                    id,
                    spread,
                    header,
                    chunks,
                    is_lost: false,
                },
                0,
            )
        });
        let mut intake = self.intake.lock();
        match result {
            Ok(()) => {
                let ClosedPack { buffer, .. } = packer
                    .closed
                    .remove(&id)
                    .expect("only its writer removes it");
                intake.closed_bytes -= bytes.len();
                intake
                    .pace
                    .finish(start, bytes.len(), self.log.env().steady());
                drop(bytes);
                if let Ok(buffer) = buffer.try_into_mut() {
                    self.spare_packs.give(buffer.into());
                }
            }
            Err(_) => {
                packer
                    .closed
                    .get_mut(&id)
                    .expect("only its writer removes it")
                    .writing = false
            }
        }
        let stuck = packer.closed.values().any(|pack| !pack.writing);
        intake.failure = result
            .clone()
            .err()
            .or(intake.failure.take())
            .filter(|_| stuck);
        self.pack_written.notify_all();
        self.progress.notify_all();
        result
    }

    /// Call it with the packer locked.
    fn put_pack_row(&self, row: &PackRow, replaced_bytes: u64) -> Result<()> {
        let total =
            (self.stored_bytes()? + row.spread.stored_bytes()).saturating_sub(replaced_bytes);
        self.tables
            .packs
            .put(&row.id.key(), Some(encode(row).into()));
        self.tables
            .packs
            .put(TOTAL_KEY, Some(encode(&total).into()));
        Ok(())
    }

    /// Records that a pack's bytes are now in another object.
    pub fn relocate(&self, old: &PackRow, spread: Spread) -> Result<()> {
        let _packer = self.packer.lock();
        self.put_pack_row(
            &PackRow {
                spread,
                ..old.clone()
            },
            old.spread.stored_bytes(),
        )?;
        self.caches.forget_pack(old.id);
        Ok(())
    }

    /// Returns whether that is news. The pack may have been deleted or moved since `row` was read.
    pub fn mark_lost(&self, row: &PackRow) -> Result<bool> {
        let _packer = self.packer.lock();
        let is_news = self
            .current_row(row)
            .is_ok_and(|now| now.spread == row.spread && !now.is_lost);
        if is_news {
            self.put_pack_row(
                &PackRow {
                    is_lost: true,
                    ..row.clone()
                },
                row.spread.stored_bytes(),
            )?;
            self.caches.forget_pack(row.id);
        }
        Ok(is_news)
    }

    /// Takes a pack in which no chunk has its place out of the table. Its object can go once that
    /// is durable.
    pub fn remove_pack(&self, row: &PackRow) -> Result<()> {
        let _packer = self.packer.lock();
        let total = self
            .stored_bytes()?
            .saturating_sub(row.spread.stored_bytes());
        self.tables.packs.put(&row.id.key(), None);
        self.tables
            .packs
            .put(TOTAL_KEY, Some(encode(&total).into()));
        self.caches.forget_pack(row.id);
        Ok(())
    }

    /// Of all the chunks that have been packed since the volume was opened.
    pub fn new_bytes(&self) -> u64 {
        self.packer.lock().new_bytes
    }

    /// The space that packs take in all stores together.
    pub fn stored_bytes(&self) -> Result<u64> {
        self.tables
            .packs
            .get(TOTAL_KEY)?
            .map_or(Ok(0), |total| decode(&total))
    }

    /// The bytes of the open pack, and how many of them are not in the journal either.
    pub fn open_pack_bytes(&self) -> (usize, usize) {
        self.packer.lock().open.as_ref().map_or((0, 0), |open| {
            (open.bytes.len(), open.bytes.len() - open.journaled.0)
        })
    }

    /// Takes what the journal needs for everything that `ticket` stands for. With `freeze`, for a
    /// checkpoint, nothing is inlined, so that no earlier record is needed afterwards.
    pub fn cut(self: &Arc<Self>, ticket: Ticket, freeze: bool) -> Cut {
        self.redeem(ticket);
        let streams = self.tables.streams.cut(freeze);
        let mut packer = self.packer.lock();
        self.drain(&mut packer);
        let places = self.tables.places.cut(freeze);
        let mut inlined = Vec::new();
        let most_inlined = self.intake.lock().pace.inlined_bytes();
        match &mut packer.open {
            Some(open) if !freeze && open.bytes.len() - open.journaled.0 <= most_inlined => {
                let (offset, entry) =
                    std::mem::replace(&mut open.journaled, (open.bytes.len(), open.listing.len()));
                if offset < open.bytes.len() {
                    let bytes = &open.bytes[offset..];
                    let listing = open.listing[entry..].to_vec();
                    inlined = annal_log::codec::encode_onto(
                        &Inlined {
                            pack: open.id,
                            offset: offset as u32,
                            bytes,
                            listing,
                        },
                        Vec::with_capacity(bytes.len() + 256),
                    );
                }
            }
            _ => _ = self.close_open(&mut packer),
        }
        Cut {
            streams,
            places,
            inlined,
            awaited: packer.closed.keys().copied().collect(),
        }
    }

    /// Stores the packs that `cut` needs, and takes the changes to the packs table. It can be tried
    /// again.
    pub fn complete(&self, cut: &Cut, freeze: bool) -> Result<Vec<u8>> {
        // The newest is the one that nobody is writing yet.
        for id in cut.awaited.iter().rev() {
            self.write_pack(*id)?;
        }
        let _both_rows_or_neither = self.packer.lock();
        Ok(self.tables.packs.cut(freeze))
    }

    /// A part that it already has changes nothing, since a reader may replay a record twice.
    pub fn replay_inlined(&self, inlined: &[u8]) -> Result<()> {
        let inlined: Inlined = decode(inlined)?;
        let mut packer = self.packer.lock();
        if inlined.offset == 0 && !packer.recovered.contains_key(&inlined.pack) {
            self.drop_stored(&mut packer)?;
            let segment = Header::parse(inlined.bytes, Kind::Pack)
                .and_then(|header| self.log.keys().reopen(header));
            let segment = Arc::new(
                segment
                    .map_err(|error| Error::Damaged(format!("a pack in the journal: {error}")))?,
            );
            packer.recovered.insert(
                inlined.pack,
                RecoveredPack {
                    segment,
                    bytes: Vec::new(),
                    listing: Vec::new(),
                },
            );
        }
        match packer.recovered.get_mut(&inlined.pack) {
            Some(pack) if pack.bytes.len() == inlined.offset as usize => {
                pack.bytes.extend(inlined.bytes);
                pack.listing.extend(inlined.listing);
                Ok(())
            }
            Some(pack) if pack.bytes.len() > inlined.offset as usize => Ok(()),
            None if self.tables.packs.get(&inlined.pack.key())?.is_some() => Ok(()),
            _ => Err(Error::Damaged("the journal skips a part of a pack".into())),
        }
    }

    /// A writer closes the packs that only the journal holds. Adding to them could repeat a nonce.
    pub fn end_replay(&self) -> Result<()> {
        let mut packer = self.packer.lock();
        self.drop_stored(&mut packer)?;
        while !self.log.is_follower()
            && let Some((id, mut pack)) = packer.recovered.pop_first()
        {
            pack.bytes
                .extend(pack::ending(self.log.keys(), &pack.listing));
            let pack_bytes = pack.bytes.len();
            let closed = ClosedPack::new(
                pack.segment,
                pack.bytes.into(),
                pack_bytes,
                pack.listing.len(),
            );
            self.add_closed(&mut packer, id, closed);
        }
        Ok(())
    }

    fn drop_stored(&self, packer: &mut Packer) -> Result<()> {
        for id in packer.recovered.keys().copied().collect::<Vec<_>>() {
            if self.tables.packs.get(&id.key())?.is_some() {
                packer.recovered.remove(&id);
            }
        }
        Ok(())
    }
}
