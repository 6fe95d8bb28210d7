//! Typed reads of a view.

use annal_fs::{Errno, Kind};
use annal_log::codec::decode;

use crate::{
    Body, Entry, Event, Extent, Ino, Inode, Layer, MAIN, NOW, Name, Placed, ROOT, Result, RowKey,
    Seq, Table, Tables, View, damaged, path, require_wanted,
};

impl Tables {
    /// The key of a name in the entry table, or the start of its keys in the event table.
    pub fn name_key(&self, table: Table, folder: Ino, name: &[u8]) -> RowKey {
        RowKey::new(table)
            .number(folder)
            .number(self.cookie(name))
            .name(name)
    }
}

impl View {
    pub fn find_inode(&self, ino: Ino) -> Result<Option<Inode>> {
        Ok(self
            .get(RowKey::inode(ino))?
            .map(|(_, payload)| decode(&payload))
            .transpose()?)
    }

    pub fn inode(&self, ino: Ino) -> Result<Inode> {
        self.find_inode(ino)?.ok_or(Errno::NOENT.into())
    }

    /// The inode that an entry names. Its absence is damage, and must not look like a missing file.
    pub fn named_inode(&self, ino: Ino) -> Result<Inode> {
        self.find_inode(ino)?
            .ok_or_else(|| damaged("a folder names an inode that does not exist"))
    }

    /// The inode, or what it was like when it was deleted.
    pub fn last_inode(&self, ino: Ino) -> Result<Option<Inode>> {
        match self.find_inode(ino)? {
            None => self
                .death(RowKey::inode(ino))?
                .map_or(Ok(None), |died| self.at(died - 1).find_inode(ino)),
            found => Ok(found),
        }
    }

    /// An entry, and since when it has been as it is.
    pub fn dated_entry(&self, folder: Ino, name: &[u8]) -> Result<Option<(Seq, Entry)>> {
        self.require_history(folder)?;
        let row = self.get(self.tables.name_key(Table::Entry, folder, name))?;
        let Some((born, payload)) = row else {
            return Ok(None);
        };
        let entry = decode(&payload)?;
        Ok((!self.names_erased(&entry)?).then_some((born, entry)))
    }

    /// Whether some of what it sees is from before the last `forget --before`.
    fn may_have_erased(&self) -> bool {
        let oldest = self.layers.last().expect("there is a first");
        oldest.until < self.tables.forgotten_before()
    }

    fn names_erased(&self, entry: &Entry) -> Result<bool> {
        if entry.kind != Kind::File || !self.may_have_erased() {
            return Ok(false);
        }
        Ok(self
            .find_inode(entry.ino)?
            .is_some_and(|inode| inode.is_erased()))
    }

    pub fn entry(&self, folder: Ino, name: &[u8]) -> Result<Option<Entry>> {
        Ok(self.dated_entry(folder, name)?.map(|(_, entry)| entry))
    }

    /// The entries after a cookie. Each key has the cookie as number 1, and then the name.
    pub fn entries(
        &self,
        folder: Ino,
        cookie: u64,
    ) -> impl Iterator<Item = Result<(RowKey, Entry)>> + use<> {
        let from = RowKey::new(Table::Entry)
            .number(folder)
            .number(cookie.saturating_add(1));
        let refusal = self.require_history(folder).err();
        let rows = refusal
            .is_none()
            .then(|| self.scan(from, RowKey::prefix_bytes(1)))
            .into_iter()
            .flatten();
        let checked = self.may_have_erased().then(|| self.clone());
        let parse = move |row: Result<(RowKey, bytes::Bytes)>| {
            let (key, payload) = row?;
            key.cookie_after(cookie)?;
            let entry = decode(&payload)?;
            let is_erased = checked
                .as_ref()
                .map_or(Ok(false), |view| view.names_erased(&entry))?;
            Ok((!is_erased).then_some((key, entry)))
        };
        let entries = rows.map(parse).filter_map(Result::transpose);
        refusal.map(Err).into_iter().chain(entries)
    }

    /// Like [`Self::entries`], and faster in the present of the first branch. It goes on while
    /// `take` returns true.
    pub fn visit_entries(
        &self,
        folder: Ino,
        cookie: u64,
        mut take: impl FnMut(u64, &[u8], Entry) -> bool,
    ) -> Result<()> {
        if !self.capped().eq([Layer {
            branch: MAIN,
            until: NOW,
        }]) {
            let ends = |row: Result<(RowKey, Entry)>| {
                row.map(|(key, entry)| take(key.number_at(1), key.name_after(2), entry))
                    .map_or_else(
                        |error| Some(Err(error)),
                        |goes_on| (!goes_on).then_some(Ok(())),
                    )
            };
            return self
                .entries(folder, cookie)
                .find_map(ends)
                .unwrap_or(Ok(()));
        }
        let from = RowKey::new(Table::Entry)
            .number(folder)
            .number(cookie.saturating_add(1));
        let mut is_whole = true;
        self.tables
            .present
            .scan_prefix(&from, RowKey::prefix_bytes(1))
            .visit(|key, value| {
                let (Some((cookie, [name @ .., 0])), Ok((_, entry))) = (
                    key[RowKey::prefix_bytes(1)..].split_first_chunk(),
                    decode::<(Seq, Entry)>(value),
                ) else {
                    is_whole = false;
                    return false;
                };
                take(u64::from_be_bytes(*cookie), name, entry)
            })?;
        if is_whole {
            Ok(())
        } else {
            Err(damaged("an entry does not parse"))
        }
    }

    /// The extents that end after `offset`, in order. An inline body has none.
    pub fn extents(
        &self,
        ino: Ino,
        inode: &Inode,
        offset: u64,
    ) -> impl Iterator<Item = Result<Placed>> + use<> {
        let (single, rows) = match inode.body {
            Body::Inline(_) => (None, None),
            Body::Single(extent) => (
                (extent.bytes > offset).then_some(Ok(Placed { start: 0, extent })),
                None,
            ),
            Body::Extents => {
                // None ends beyond the size. In the past of a log, all that was appended later lies
                // there.
                let from = RowKey::extent(ino, inode.layouts, offset.saturating_add(1));
                let to = RowKey::extent(ino, inode.layouts, inode.size.saturating_add(1));
                (
                    None,
                    (offset < inode.size).then(|| self.scan_to(from, to, RowKey::prefix_bytes(2))),
                )
            }
        };
        single
            .into_iter()
            .chain(rows.into_iter().flatten().map(|row| {
                let (key, payload) = row?;
                let extent: Extent = decode(&payload)?;
                let start = key
                    .number_at(2)
                    .checked_sub(extent.bytes)
                    .ok_or_else(|| damaged("an extent starts before its file"))?;
                Ok(Placed { start, extent })
            }))
    }

    /// An inode's names other than its home.
    pub fn other_names(&self, ino: Ino) -> impl Iterator<Item = Result<Name>> + use<> {
        let rows = self.scan(
            RowKey::new(Table::Link).number(ino),
            RowKey::prefix_bytes(1),
        );
        rows.map(|row| row.map(|(key, _)| Name::new(Ino(key.number_at(1)), key.name_after(2))))
    }

    /// Each of an inode's names.
    pub fn names(&self, ino: Ino, inode: &Inode) -> impl Iterator<Item = Result<Name>> + use<> {
        let others = inode
            .has_other_names()
            .then(|| self.other_names(ino))
            .into_iter()
            .flatten();
        (inode.links > 0)
            .then(|| Ok(inode.home.clone()))
            .into_iter()
            .chain(others)
    }

    /// Whether a file with several names has one that is not below a folder.
    pub fn has_name_outside(&self, ino: Ino, inode: &Inode, folder: Ino) -> Result<bool> {
        for name in self.names(ino, inode).take(if inode.has_other_names() {
            usize::MAX
        } else {
            0
        }) {
            if self
                .ancestry(name?.folder)?
                .iter()
                .all(|(above, _)| *above != folder)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The inode, unless it has been deleted or has no name.
    pub fn linked_inode(&self, ino: Ino) -> Result<Option<Inode>> {
        Ok(self.find_inode(ino)?.filter(|inode| inode.links > 0))
    }

    /// The events of one name in one folder, oldest first.
    pub fn events(&self, folder: Ino, name: &[u8]) -> impl Iterator<Item = Result<(Seq, Event)>> {
        self.events_after(folder, name, Seq::ZERO)
    }

    pub fn events_after(
        &self,
        folder: Ino,
        name: &[u8],
        seq: Seq,
    ) -> impl Iterator<Item = Result<(Seq, Event)>> {
        let key = self.tables.name_key(Table::Event, folder, name);
        self.capped().rev().flat_map(move |layer| {
            let rows = self
                .tables
                .history
                .scan_family(&key.clone().on(layer.branch).number(seq + 1));
            let events = rows.map(|row| {
                require_wanted()?;
                let row = row?;
                Ok((RowKey(row.key).pop_seq(), decode(&row.value)?))
            });
            events.take_while(move |event| !matches!(event, Ok((seq, _)) if *seq > layer.until))
        })
    }

    pub fn has_events(&self, name: &Name) -> Result<bool> {
        Ok(self
            .events(name.folder, &name.name)
            .next()
            .transpose()?
            .is_some())
    }

    pub fn xattr(&self, ino: Ino, inode: &Inode, name: &[u8]) -> Result<Option<Vec<u8>>> {
        let row = if inode.xattr_bytes == 0 {
            None
        } else {
            self.get(RowKey::xattr(ino, name))?
        };
        Ok(row
            .map(|(_, payload)| decode::<&[u8]>(&payload).map(<[u8]>::to_vec))
            .transpose()?)
    }

    /// For an inode that has been deleted, the value that it had at the end.
    pub fn xattr_even_if_deleted(&self, ino: Ino, name: &[u8]) -> Result<Option<Vec<u8>>> {
        let view = match self.death(RowKey::inode(ino))? {
            Some(died) => &self.at(died - 1),
            None => self,
        };
        view.find_inode(ino)?
            .map_or(Ok(None), |inode| view.xattr(ino, &inode, name))
    }

    pub fn xattr_names(&self, ino: Ino, inode: &Inode) -> Result<Vec<Vec<u8>>> {
        let rows = (inode.xattr_bytes > 0).then(|| {
            self.scan(
                RowKey::new(Table::Xattr).number(ino),
                RowKey::prefix_bytes(1),
            )
        });
        rows.into_iter()
            .flatten()
            .map(|row| Ok(row?.0.name_after(1).to_vec()))
            .collect()
    }

    /// The inode and the folders above it, ending with the root. Those that are deleted appear as
    /// they last were.
    pub fn ancestry(&self, ino: Ino) -> Result<Vec<(Ino, Inode)>> {
        let mut chain: Vec<(Ino, Inode)> = Vec::new();
        let mut next = Some(ino);
        while let Some(ino) = next {
            let inode = self.last_inode(ino)?.ok_or(Errno::NOENT)?;
            // Comparing with the ancestor halfway back finds any loop in linear time.
            if chain
                .get(chain.len() / 2)
                .is_some_and(|(seen, _)| *seen == ino)
            {
                return Err(Errno::LOOP.into());
            }
            next = (ino != ROOT).then_some(inode.home.folder);
            chain.push((ino, inode));
        }
        Ok(chain)
    }

    pub fn path_of(&self, ino: Ino) -> Result<Vec<u8>> {
        let ancestry = self.ancestry(ino)?;
        Ok(ancestry
            .iter()
            .rev()
            .skip(1)
            .flat_map(|(_, inode)| b"/".iter().chain(&inode.home.name))
            .copied()
            .collect())
    }

    pub fn path_to(&self, name: &Name) -> Result<Vec<u8>> {
        Ok(path::join(&self.path_of(name.folder)?, &name.name))
    }

    /// What is at a path. Symbolic links are not followed.
    pub fn walk(&self, path: &[u8]) -> Result<Option<Entry>> {
        let mut at = self.get(RowKey::inode(ROOT))?.map(|_| Entry {
            ino: ROOT,
            kind: Kind::Folder,
            renamed: false,
        });
        for name in path::names(path) {
            let Some(folder) = at else { break };
            at = self.entry(folder.ino, name)?;
        }
        Ok(at)
    }
}
