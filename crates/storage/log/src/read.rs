//! Reading a range of an object: from one shard if that works, and otherwise from any that rebuild
//! it.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use annal_env::sync::{Promise, thread_local};
use annal_store::{Error as StoreError, Reading};

use crate::members::{Member, Members, PATIENCE};
use crate::shard::{BLOCK_BYTES, COLUMN_BYTES, Column};
use crate::{Error, Log, Result, Spread};

#[derive(Clone, Copy)]
enum Way {
    /// Trusts what the stores and their caches return, and avoids stores that are away.
    Quick,
    /// Uses only blocks that match their checksums, and leaves out one shard if it is given.
    Checked(Option<usize>),
}

impl Log {
    /// Fills `buffer` from an object, trying other shards until `authentic` accepts the bytes.
    pub fn read_object(
        &self,
        spread: &Spread,
        offset: usize,
        buffer: &mut [u8],
        authentic: &mut dyn FnMut(&[u8]) -> bool,
    ) -> Result<()> {
        let members = self.members();
        let held = &*members.as_held(spread);
        let name = spread.id.name();
        let is_follower = self.is_follower();
        let mut reader = Reader {
            members: &members,
            spread: held,
            name,
            is_follower,
            damaged: false,
            failure: None,
            has_left_behind: false,
            waits_for_all: false,
        };
        let liars = if held.has_spare() {
            held.holders.len()
        } else {
            0
        };
        // A checksum stops accidents only. A store that lies is found by leaving out each in turn.
        let mut ways = [Way::Quick, Way::Checked(None)]
            .into_iter()
            .chain((0..liars).map(|liar| Way::Checked(Some(liar))));
        let mut accepted = false;
        while offset + buffer.len() <= spread.bytes as usize
            && !accepted
            && let Some(way) = ways.next()
        {
            reader.has_left_behind = false;
            let mut filled = reader.read(way, offset, buffer);
            if !filled && reader.has_left_behind && matches!(way, Way::Checked(_)) {
                // A store that was only slow is needed after all.
                reader.waits_for_all = true;
                filled = reader.read(way, offset, buffer);
            }
            accepted = filled && authentic(buffer);
            if filled && !accepted && !std::mem::replace(&mut reader.damaged, true) {
                for member in members.holders(held).flatten() {
                    member.store.distrust(&reader.name);
                }
            }
            // Without enough shards there is nobody to leave out, and a store that hangs is asked
            // once only.
            if !filled
                && (matches!(way, Way::Checked(None))
                    || (reader.failure.is_some() && !held.has_spare()))
            {
                break;
            }
        }
        if !accepted && offset + buffer.len() <= spread.bytes as usize {
            accepted = members
                .copies
                .iter()
                .any(|copy| read_copy(copy, spread, offset, buffer) && authentic(buffer));
        }
        if reader.damaged {
            self.suspect(spread.id);
        }
        match reader.failure {
            _ if accepted => Ok(()),
            Some(failure) => Err(failure),
            None if is_follower && !reader.damaged => Err(Error::Damaged(format!(
                "{} is missing, or the writer has just replaced it",
                reader.name
            ))),
            None => Err(Error::Damaged(format!("{} is damaged", reader.name))),
        }
    }
}

fn read_copy(copy: &Member, spread: &Spread, offset: usize, buffer: &mut [u8]) -> bool {
    let offset = spread.whole_in(copy.entry.number).data_offset() + offset;
    copy.store
        .read_at(&spread.id.name(), offset as u64, buffer, Reading::Direct)
        .is_ok()
}

struct Reader<'a> {
    members: &'a Members,
    spread: &'a Spread,
    name: String,
    is_follower: bool,
    damaged: bool,
    /// An error that says nothing about the object, and may pass.
    failure: Option<Error>,
    /// Whether it has stopped waiting for a store, in the hope that the others will do.
    has_left_behind: bool,
    waits_for_all: bool,
}

impl Reader<'_> {
    fn read(&mut self, way: Way, mut offset: usize, mut buffer: &mut [u8]) -> bool {
        let size = self.spread.shard_bytes();
        while !buffer.is_empty() {
            let index = offset / size;
            let start = offset % size;
            let end = match way {
                Way::Quick => size,
                Way::Checked(_) => self.spread.block_range(start / BLOCK_BYTES).end,
            };
            let piece = buffer
                .split_off_mut(..(end - start).min(buffer.len()))
                .expect("it was limited");
            let direct = matches!(way, Way::Quick)
                && self.fetch(way, index, self.spread.data_offset() + start, piece);
            if !direct && !self.rebuild(way, index, start, piece) {
                return false;
            }
            offset += piece.len();
        }
        true
    }

    fn rebuild(&mut self, way: Way, wanted: usize, start: usize, piece: &mut [u8]) -> bool {
        thread_local!(static PARTS: RefCell<Vec<Column>> = RefCell::default());
        let spread = self.spread;
        let need = usize::from(self.spread.need);
        let range = match way {
            Way::Quick => {
                start / COLUMN_BYTES * COLUMN_BYTES
                    ..(start + piece.len())
                        .next_multiple_of(COLUMN_BYTES)
                        .min(spread.shard_bytes())
            }
            Way::Checked(_) => spread.block_range(start / BLOCK_BYTES),
        };
        // Stores that are away are asked last, since they may hang.
        let mut order: Vec<usize> = (0..spread.holders.len())
            .filter(|index| *index != wanted || matches!(way, Way::Checked(_)))
            .collect();
        order.sort_by_key(|index| {
            (
                !self
                    .members
                    .numbered(spread.holders[*index])
                    .is_some_and(|member| self.members.reads_promptly(member)),
                *index != wanted,
            )
        });
        PARTS.with(|parts| {
            let parts = &mut *parts.borrow_mut();
            let columns = range.len().div_ceil(COLUMN_BYTES);
            let mut found = Vec::new();
            parts.resize(parts.len().max(need * columns), [0; COLUMN_BYTES]);
            for index in order {
                let part = parts[found.len() * columns..][..columns].as_flattened_mut();
                if self.fetch_range(way, index, &range, &mut part[..range.len()]) {
                    found.push(index);
                    if index == wanted || found.len() == need {
                        let whole = if index == wanted {
                            part
                        } else {
                            spread.decode(wanted, &found, &mut parts[..need * columns])
                        };
                        piece.copy_from_slice(&whole[start - range.start..][..piece.len()]);
                        return true;
                    }
                }
            }
            false
        })
    }

    fn fetch_range(
        &mut self,
        way: Way,
        index: usize,
        range: &Range<usize>,
        data: &mut [u8],
    ) -> bool {
        if !self.fetch(way, index, self.spread.data_offset() + range.start, data) {
            return false;
        }
        let block = range.start / BLOCK_BYTES;
        let mut checksum = [0; 4];
        matches!(way, Way::Quick)
            || self.fetch(
                way,
                index,
                self.spread.checksum_offset(block),
                &mut checksum,
            ) && {
                let matches = checksum == self.spread.checksum(index, block, data);
                if let Some(member) = self
                    .members
                    .numbered(self.spread.holders[index])
                    .filter(|_| !matches)
                {
                    member.count_error(
                        &member.error(StoreError::Failed(format!("{} is damaged", self.name))),
                    );
                    self.damaged = true;
                }
                matches
            }
    }

    fn fetch(&mut self, way: Way, index: usize, offset: usize, buffer: &mut [u8]) -> bool {
        let Some(member) = self.members.numbered(self.spread.holders[index]) else {
            return false;
        };
        let offset = offset as u64;
        let others_will_do = self.spread.has_spare() && self.members.reads_promptly(member);
        let result = match way {
            Way::Checked(Some(liar)) if liar == index => return false,
            Way::Checked(_) if others_will_do && !self.waits_for_all => {
                self.fetch_in_time(member, offset, buffer, Reading::Direct)
            }
            Way::Checked(_) => member
                .store
                .read_at(&self.name, offset, buffer, Reading::Direct),
            Way::Quick if others_will_do => {
                let ready = member
                    .store
                    .read_at(&self.name, offset, buffer, Reading::IfReady);
                ready.or_else(|_| self.fetch_in_time(member, offset, buffer, Reading::Cached))
            }
            Way::Quick if self.spread.has_spare() => return false,
            Way::Quick => member
                .store
                .read_at(&self.name, offset, buffer, Reading::Cached),
        };
        let Err(cause) = result else { return true };
        let error = member.error(cause.clone());
        match cause {
            // The writer deletes what it has compacted or repacked, and tells no follower.
            StoreError::NotFound if self.is_follower && member.is_readable() => {}
            StoreError::NotFound | StoreError::Short if member.is_readable() => {
                member.count_error(&error);
                self.damaged = true;
            }
            StoreError::NotFound | StoreError::Short | StoreError::Gone => {
                member.set_away(error.clone());
                self.failure = Some(error);
            }
            _ if !self.members.reads_promptly(member) => {
                member.count_error(&error);
                self.failure = Some(error);
            }
            _ => {
                // A bad sector looks like this, and writing the shard again cures it.
                member.count_error(&error);
                self.damaged = true;
                self.failure = Some(error);
            }
        }
        false
    }

    /// Reads on another thread, so that a store which hangs can be left behind.
    fn fetch_in_time(
        &mut self,
        member: &Arc<Member>,
        offset: u64,
        buffer: &mut [u8],
        how: Reading,
    ) -> annal_store::Result<()> {
        let answer = Arc::new(Promise::default());
        let promised = answer.clone();
        let call = member.begin_call();
        let name = self.name.clone();
        let mut bytes = vec![0; buffer.len()];
        self.members.env.spawn(move || {
            promised.fulfil(
                call.store
                    .read_at(&name, offset, &mut bytes, how)
                    .map(|()| bytes),
            )
        });
        let Some(bytes) = answer.take_within(PATIENCE) else {
            member.health.lock().slow_until = Some(self.members.env.steady() + 10 * PATIENCE);
            self.has_left_behind = true;
            return Err(StoreError::Failed("it does not answer in time".into()));
        };
        buffer.copy_from_slice(&bytes?);
        Ok(())
    }
}
