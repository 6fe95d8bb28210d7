//! Opening, writing and setting attributes, in the cache and as the server will.

use annal_fs::{
    AttributeChange, Caller, Errno, Kind, MAX_FILE_BYTES, NodeId, Open, Rights, SetTime, Stale,
    Write,
};
use annal_wire::{Change, Holding, MAX_OPEN_FILES, window_of};

use crate::blocks::BLOCK_BYTES;
use crate::calls::Attempt;
use crate::queue::PIECE_BYTES;
use crate::state::State;

/// What is written is kept for reading back only this far into a file.
const KEPT_BLOCKS: u64 = 8;
const PRIVILEGES: u16 = 0o6000;

fn is_private(mode: u16) -> bool {
    mode & 0o077 == 0
}

impl State {
    /// Returns whether it is a file.
    pub fn open(&mut self, node: NodeId, how: Open) -> Attempt<bool> {
        if how.writing && (self.read_only || window_of(node) != 0) {
            return Err(Errno::ROFS.into());
        }
        let found = self
            .node(
                node,
                if how.writing {
                    Rights::WRITE
                } else {
                    Rights::READ
                },
            )?
            .attributes;
        match found.kind {
            Kind::Folder if how.writing => return Err(Errno::ISDIR.into()),
            Kind::Folder => return Ok(false),
            _ if self.open.contains_key(&node) => {}
            // It ends at its last close, and no recall would give the chance to hold it.
            _ if found.links == 0 && window_of(node) == 0 => return Err(Errno::NOENT.into()),
            _ if self.open.len() >= MAX_OPEN_FILES => return Err(Errno::NFILE.into()),
            _ => {}
        }
        let file = self.open.entry(node).or_default();
        file.handles += 1;
        file.writers += u32::from(how.writing);
        // The close that ended the last save may still be on its way.
        if how.writing && file.held == Holding::Writing {
            self.tell(Change::Hold {
                node,
                how: Holding::Writing,
            });
        }
        Ok(true)
    }

    pub fn close(&mut self, node: NodeId, writing: bool) {
        let Some(file) = self.open.get_mut(&node) else {
            return;
        };
        file.handles = file.handles.saturating_sub(1);
        file.writers = file.writers.saturating_sub(writing.into());
        let how = match file.held {
            _ if file.handles == 0 => Holding::Closed,
            Holding::Writing if file.writers == 0 => Holding::Reading,
            held => held,
        };
        let is_closed = file.handles == 0;
        if std::mem::replace(&mut file.held, how) != how {
            self.tell(Change::Hold { node, how });
        }
        if is_closed {
            self.open.remove(&node);
        }
    }

    /// An exclusive lease on a file whose content is to change.
    pub fn own_content(&mut self, node: NodeId) -> Attempt<()> {
        if self.open.get(&node).is_some_and(|file| file.is_spoilt) {
            return Err(Errno::IO.into());
        }
        self.own(&[node])?;
        match self.edit(node).attributes.kind {
            Kind::File => Ok(()),
            kind => Err(if kind == Kind::Folder {
                Errno::ISDIR
            } else {
                Errno::INVAL
            }
            .into()),
        }
    }

    /// The server opens a file whose content is changed. This has it closed again in the end.
    pub fn note_written(&mut self, node: NodeId) {
        match self.open.get_mut(&node) {
            Some(file) => file.held = Holding::Writing,
            None => {
                _ = self.tell(Change::Hold {
                    node,
                    how: Holding::Closed,
                })
            }
        }
    }

    /// Returns the changes that the server must be heard on.
    pub fn write(
        &mut self,
        caller: &Caller,
        node: NodeId,
        mut offset: u64,
        bytes: &[u8],
        how: Write,
    ) -> Attempt<Vec<u64>> {
        self.own_content(node)?;
        let fact = self.edit(node);
        let old = fact.attributes;
        let is_charged_to_other = fact.is_charged_to_other;
        // Another client has appended since the kernel last asked for the size.
        if how.appends && offset != old.size {
            offset = old.size;
            for stale in [Stale::Attributes(node), Stale::Node(node)] {
                self.report(stale);
            }
        }
        let end = offset
            .checked_add(bytes.len() as u64)
            .filter(|end| *end <= MAX_FILE_BYTES)
            .ok_or(Errno::FBIG)?;
        let pieces = (offset..)
            .step_by(PIECE_BYTES)
            .zip(bytes.chunks(PIECE_BYTES));
        let changes = pieces.map(|(offset, piece)| Change::Write {
            node,
            offset,
            how,
            bytes: piece.to_vec().into(),
        });
        let may_be_refused = is_charged_to_other
            || self.queue.unapplied_bytes() + bytes.len() as u64 > self.room_bytes;
        if bytes.is_empty() || may_be_refused || old.mode & PRIVILEGES != 0 {
            let numbers = changes
                .map(|change| self.defer(caller, change, &[]))
                .collect();
            self.report(Stale::Attributes(node));
            self.note_written(node);
            return Ok(numbers);
        }
        let stamp = self.stamp(caller);
        let generation = self.cache.add(node).generation;
        for change in changes {
            self.submit(&stamp, change, &[]);
        }
        for block in offset / BLOCK_BYTES..end.div_ceil(BLOCK_BYTES) {
            let id = (generation, block);
            let start = block * BLOCK_BYTES;
            if start >= old.size && block < KEPT_BLOCKS {
                self.blocks.insert(id, Vec::new());
            }
            let from = offset.max(start);
            let to = end.min(start + BLOCK_BYTES);
            self.blocks.patch(
                id,
                (from - start) as usize,
                &bytes[(from - offset) as usize..(to - offset) as usize],
            );
        }
        let keeps_times = self.open.get_mut(&node).is_some_and(|file| {
            file.times_were_set &= how.from_mapping;
            file.times_were_set
        });
        let fact = self.edit(node);
        let size = old.size.max(end);
        let allocated = (old.allocated + bytes.len() as u64).min(size);
        let modified = if keeps_times {
            old.modified
        } else {
            stamp.time
        };
        fact.attributes = annal_fs::Attributes {
            size,
            allocated,
            modified,
            changed: stamp.time,
            ..old
        };
        fact.content_tag = None;
        fact.content_version = None;
        self.note_written(node);
        Ok(Vec::new())
    }

    /// Returns the number of the change if the server must be heard.
    pub fn set_attributes(
        &mut self,
        caller: &Caller,
        node: NodeId,
        mut change: AttributeChange,
    ) -> Attempt<Option<u64>> {
        // Everything appears to be the mounting user's, so there is no owner to change.
        if self.shown_owner.is_some() {
            change.uid = None;
            change.gid = None;
        }
        change.through_open_file &= change.size.is_some();
        if change.size.is_some() {
            self.own_content(node)
        } else {
            self.own(&[node])
        }?;
        if change.size.is_some_and(|size| size > MAX_FILE_BYTES) {
            return Err(Errno::FBIG.into());
        }
        let stamp = self.stamp(caller);
        let is_new = self.cache.add(node).is_new;
        let is_admin = self.is_admin;
        let fact = self.edit(node);
        let changes_more =
            fact.attributes.mode & PRIVILEGES != 0 && fact.attributes.kind != Kind::Folder;
        // That takes it from those who see it in the past or on a branch, whom only the server can
        // tell.
        let confines =
            !is_new && change.mode.is_some_and(is_private) && !is_private(fact.attributes.mode);
        let changes_rights =
            confines || (change.mode.is_some() && (fact.has_xattrs || !(is_admin || is_new)));
        let deferred = if changes_more
            || changes_rights
            || fact.attributes.links == 0 && fact.attributes.kind != Kind::File
        {
            Some(self.defer(caller, Change::Set { node, change }, &[]))
        } else {
            let old = fact.attributes;
            let time = |time| {
                if let SetTime::To(time) = time {
                    time
                } else {
                    stamp.time
                }
            };
            let size = change.size.unwrap_or(old.size);
            fact.attributes = annal_fs::Attributes {
                mode: change.mode.map_or(old.mode, |mode| mode & 0o7777),
                uid: change.uid.unwrap_or(old.uid),
                gid: change.gid.unwrap_or(old.gid),
                size,
                allocated: old.allocated.min(size),
                accessed: change.accessed.map_or(old.accessed, time),
                modified: change.modified.map_or(
                    if change.size.is_some() {
                        stamp.time
                    } else {
                        old.modified
                    },
                    time,
                ),
                changed: stamp.time,
                ..old
            };
            if change.size.is_some() {
                fact.content_tag = None;
                fact.content_version = None;
            }
            if size < old.size {
                self.cache.add(node).generation = self.cache.new_generation();
            }
            self.submit(&stamp, Change::Set { node, change }, &[]);
            None
        };
        self.open.entry(node).and_modify(|file| {
            file.times_were_set |= change.modified.is_some() && change.size.is_none()
        });
        if change.through_open_file {
            self.note_written(node);
        }
        Ok(deferred)
    }
}
