//! Looking up, listing and reading.

use std::sync::Arc;
use std::time::Duration;

use annal_fs::{
    Attributes, Caller, Errno, Kind, Listed, Lookup, MAX_NAME_BYTES, NodeId, Result, Rights,
};
use annal_wire::{
    MAX_DATA_BYTES, MAX_LISTED_ENTRIES, Outcome, PageEntry, Step, is_made_up, window_of,
};

use crate::Remote;
use crate::blocks::BLOCK_BYTES;
use crate::cache::{Found, OWN_COOKIES};
use crate::calls::{Attempt, Need};
use crate::state::State;

/// The cookies of `.` and `..` come first.
const DOTS: u64 = 2;
/// After a race has been lost, a file that is looked up is kept this long for the open that
/// follows. Otherwise a client that keeps replacing it would win each time.
const OPEN_FOLLOWS_WITHIN: Duration = Duration::from_millis(50);
const LOOKUP_TRIES: usize = 4;

impl State {
    pub fn entry(&mut self, folder: NodeId, name: &[u8]) -> Attempt<Found> {
        match self.cache.fact(folder) {
            Some(fact) if fact.attributes.kind != Kind::Folder => return Err(Errno::NOTDIR.into()),
            Some(fact) if !fact.rights.has(Rights::PASS) => {
                return Err(Need::Denied(folder, Rights::PASS));
            }
            Some(_) => {}
            None => self.require_arrived(folder)?,
        }
        if name.len() > MAX_NAME_BYTES {
            return Err(Errno::NAMETOOLONG.into());
        }
        self.cache.entry(folder, name).ok_or_else(|| {
            // A folder that was made here is listed, so this one is there.
            let walk = vec![
                Step::Walk(name.to_vec().into()),
                Step::Peek(None, BLOCK_BYTES as u32),
            ];
            let start = self.ask_for_turn(folder).unwrap_or_else(|| {
                [vec![Step::At(folder)], self.explore_from(folder, true)].concat()
            });
            Need::Ask([start, walk].concat())
        })
    }

    fn looked_up(&mut self, attributes: Attributes) -> Lookup {
        let now = self.env.uptime();
        if now < self.is_racing_until && attributes.kind != Kind::Folder {
            self.link
                .recalls
                .keep(attributes.node, now + OPEN_FOLLOWS_WITHIN);
        }
        self.past.count(attributes.node);
        Lookup {
            found: Some(self.shown(attributes)),
            cacheable: window_of(attributes.node) == 0,
        }
    }

    fn offer(
        &mut self,
        folder: NodeId,
        entry: &PageEntry,
        accept: &mut dyn FnMut(Listed) -> bool,
    ) -> bool {
        let is_leased =
            self.cache.entry(folder, &entry.name) == Some(Some((entry.node, entry.kind)));
        let found = self
            .cache
            .fact(entry.node)
            .filter(|_| is_leased)
            .map(|fact| fact.attributes);
        let lookup = found.map(|found| Lookup {
            found: Some(self.shown(found)),
            cacheable: window_of(folder) == 0,
        });
        let is_accepted = accept(Listed {
            name: &entry.name,
            cookie: entry.cookie,
            node: entry.node,
            kind: entry.kind,
            lookup,
        });
        if let Some(found) = found.filter(|_| is_accepted) {
            self.past.count(found.node);
        }
        is_accepted
    }

    fn list(
        &mut self,
        folder: NodeId,
        mut cookie: u64,
        accept: &mut dyn FnMut(Listed) -> bool,
    ) -> Attempt<()> {
        self.node(folder, Rights::READ)?;
        let cached = self.cache.add(folder);
        if !cached.is_listed || (cached.lacks_children && cookie <= DOTS) {
            return Err(Need::Ask(
                [
                    vec![Step::At(folder), Step::List],
                    self.explore_from(folder, false),
                ]
                .concat(),
            ));
        }
        loop {
            let entry = |(cookie, name, node, kind): (u64, &[u8], _, _)| PageEntry {
                name: name.to_vec().into(),
                cookie,
                node,
                kind,
            };
            let next = self.cache.entries(folder, cookie).next().map(entry);
            let Some(next) = next.filter(|next| self.offer(folder, next, accept)) else {
                return Ok(());
            };
            cookie = next.cookie;
        }
    }

    /// Fills the start of `out`, as far as the blocks are here.
    fn read(
        &mut self,
        node: NodeId,
        offset: u64,
        out: &mut [u8],
        is_first_try: bool,
    ) -> Attempt<usize> {
        if self.open.get(&node).is_some_and(|file| file.is_spoilt) {
            return Err(Errno::IO.into());
        } else if self.cache.fact(node).is_none() {
            self.require_arrived(node)?;
            let start = offset / BLOCK_BYTES * BLOCK_BYTES;
            return Err(Need::Ask(vec![
                Step::At(node),
                Step::Read {
                    offset: start,
                    bytes: BLOCK_BYTES as u32,
                },
            ]));
        }
        let fact = self.node(node, Rights::READ)?;
        let end = offset
            .saturating_add(out.len() as u64)
            .min(fact.attributes.size);
        let tag = fact.content_tag;
        match fact.attributes.kind {
            Kind::File if offset >= end => return Ok(0),
            Kind::File => {}
            kind => {
                return Err(if kind == Kind::Folder {
                    Errno::ISDIR
                } else {
                    Errno::INVAL
                }
                .into());
            }
        }
        let generation = self.cache.add(node).generation;
        let blocks = offset / BLOCK_BYTES..end.div_ceil(BLOCK_BYTES);
        let is_missing = |state: &Self, block: u64| state.blocks.get((generation, block)).is_none();
        for block in blocks.clone() {
            let on_disk = self.disk.as_ref().zip(tag).filter(|_| {
                is_missing(self, block) && !self.link.fetching.contains(&(generation, block))
            });
            if let Some(bytes) = on_disk.and_then(|(disk, tag)| disk.get((tag, block))) {
                self.blocks.insert((generation, block), bytes);
            }
        }
        let missing = blocks.clone().find(|block| is_missing(self, *block));
        let is_unasked = |state: &Self, block: u64| {
            is_missing(state, block) && !state.link.fetching.contains(&(generation, block))
        };
        if is_first_try {
            self.read_ahead(
                node,
                blocks.clone(),
                missing.is_some_and(|block| is_unasked(self, block)),
            );
        }
        if let Some(first) = missing.filter(|first| *first == blocks.start) {
            self.require_arrived(node)?;
            let run = (first..blocks.end)
                .take(MAX_DATA_BYTES / BLOCK_BYTES as usize)
                .take_while(|block| is_unasked(self, *block));
            let wanted: Vec<_> = run.map(|block| (generation, block)).collect();
            let read = Step::Read {
                offset: first * BLOCK_BYTES,
                bytes: wanted.len() as u32 * BLOCK_BYTES as u32,
            };
            return Err(if wanted.is_empty() {
                Need::Wait
            } else {
                Need::Fetch(vec![Step::At(node), read], wanted)
            });
        }
        let end = missing.map_or(end, |block| block * BLOCK_BYTES);
        for block in blocks.start..missing.unwrap_or(blocks.end) {
            let from = offset.max(block * BLOCK_BYTES);
            let to = end.min((block + 1) * BLOCK_BYTES);
            let part = &mut out[(from - offset) as usize..(to - offset) as usize];
            let held = self
                .blocks
                .get((generation, block))
                .and_then(|bytes| bytes.get((from % BLOCK_BYTES) as usize..))
                .unwrap_or_default();
            let (data, zeros) = part.split_at_mut(held.len().min(part.len()));
            data.copy_from_slice(&held[..data.len()]);
            zeros.fill(0);
        }
        Ok((end - offset) as usize)
    }
}

impl Remote {
    pub(crate) fn look_up(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<Lookup> {
        // What had the name can be gone without trace by the time that it is asked about. Another
        // may have the name.
        let mut tries = 1;
        loop {
            match self.look_up_cached(folder, name) {
                Err(Errno::NOENT) if tries < LOOKUP_TRIES => tries += 1,
                cached => {
                    return cached?.map_or_else(|| self.look_into_past(caller, folder, name), Ok);
                }
            }
        }
    }

    /// `None` for a name that may open another view.
    fn look_up_cached(&self, folder: NodeId, name: &[u8]) -> Result<Option<Lookup>> {
        self.run(|state| {
            let is_real = |state: &State| state.cache.entry(folder, name).flatten().is_some();
            if is_made_up(folder) || (state.has_marker(name) && !is_real(state)) {
                return Ok(None);
            }
            Ok(Some(match state.entry(folder, name)? {
                Some((node, _)) => state
                    .node(node, Rights::NONE)
                    .map(|fact| fact.attributes)
                    .map(|found| state.looked_up(found))?,
                None => Lookup {
                    found: None,
                    cacheable: window_of(folder) == 0,
                },
            }))
        })
    }

    pub(crate) fn attributes_of(&self, node: NodeId) -> Result<Attributes> {
        if !is_made_up(node) {
            return self.run(|state| Ok(state.shown(state.node(node, Rights::NONE)?.attributes)));
        }
        self.ask(None, node, &[Step::Stat], |state, outcome| {
            if let Outcome::Found(found) = outcome? {
                Some(state.shown(found?))
            } else {
                None
            }
        })
    }

    pub(crate) fn read_at(&self, node: NodeId, offset: u64, out: &mut [u8]) -> Result<usize> {
        if !is_made_up(node) {
            let mut is_first_try = true;
            let mut done = 0;
            while done < out.len() {
                let read = self.run(|state| {
                    let is_first_try =
                        state.cache.fact(node).is_some() && std::mem::take(&mut is_first_try);
                    state.read(node, offset + done as u64, &mut out[done..], is_first_try)
                })?;
                match read {
                    0 => break,
                    read => done += read,
                }
            }
            return Ok(done);
        }
        self.ask(
            None,
            node,
            &[Step::Read {
                offset,
                bytes: out.len().min(MAX_DATA_BYTES) as u32,
            }],
            |_, outcome| {
                let Outcome::Text(text) = outcome? else {
                    return None;
                };
                out.get_mut(..text.len())
                    .map(|out| out.copy_from_slice(&text))
                    .map(|()| text.len())
            },
        )
    }

    /// A small folder is listed from the cache. A large one is paged from the server, whose cookies
    /// outlast a recall.
    pub(crate) fn list_from(
        &self,
        caller: &Caller,
        folder: NodeId,
        cookie: u64,
        accept: &mut dyn FnMut(Listed) -> bool,
    ) -> Result<()> {
        let (parent, is_small) = self.run(|state| {
            let fact = (!is_made_up(folder))
                .then(|| state.node(folder, Rights::READ))
                .transpose()?;
            if fact.is_some_and(|fact| fact.attributes.kind != Kind::Folder) {
                return Err(Errno::NOTDIR.into());
            }
            let is_small = fact.is_some_and(|fact| {
                fact.attributes.size <= MAX_LISTED_ENTRIES / 2 && fact.rights.has(Rights::PASS)
            });
            Ok((fact.map_or(folder, |fact| fact.parent), is_small))
        })?;
        for (cookie, name, node) in [(1, &b"."[..], folder), (DOTS, b"..", parent)]
            .into_iter()
            .skip(cookie.min(DOTS) as usize)
        {
            if !accept(Listed {
                name,
                cookie,
                node,
                kind: Kind::Folder,
                lookup: None,
            }) {
                return Ok(());
            }
        }
        if cookie > OWN_COOKIES || (cookie <= DOTS && is_small) {
            return self.run(|state| state.list(folder, cookie, accept));
        }
        let cookie = cookie.max(DOTS);
        let has_more = |(of, after, page): &(NodeId, u64, Arc<Vec<PageEntry>>)| {
            *of == folder
                && cookie > DOTS
                && cookie >= *after
                && page.last().is_some_and(|last| last.cookie > cookie)
        };
        let page = match self.with_state(|state| state.page.clone().filter(has_more)) {
            Some((.., page)) => page,
            None => self.ask(
                Some(caller),
                folder,
                &[Step::Page(cookie)],
                |state, outcome| {
                    let Outcome::Page(page) = outcome? else {
                        return None;
                    };
                    Some(
                        state
                            .page
                            .insert((folder, cookie, Arc::new(page)))
                            .2
                            .clone(),
                    )
                },
            )?,
        };
        self.run(|state| {
            Ok(page
                .iter()
                .filter(|entry| entry.cookie > cookie)
                .all(|entry| state.offer(folder, entry, accept)))
        })
        .map(drop)
    }
}
