//! Reading whole files and folders, and telling whether two are alike.

use annal_fs::{Errno, Kind, Seek, Xattrs};

use crate::{
    Body, Database, Entry, Ino, Inode, Name, Placed, Reading, Result, Seq, View, seek, unless,
};

const EXTENTS_PER_LOCK: usize = 1024;
const ENTRIES_PER_LOCK: usize = 1024;
const COMPARED_BYTES: usize = 1 << 20;

/// An entry, with its inode.
#[derive(Clone)]
pub struct Side {
    pub name: Name,
    pub ino: Ino,
    pub inode: Inode,
}

impl Side {
    pub fn is_folder(&self) -> bool {
        self.inode.kind == Kind::Folder
    }

    pub fn of(view: &View, name: Name, entry: Entry) -> Result<Self> {
        Ok(Self {
            inode: view.named_inode(entry.ino)?,
            ino: entry.ino,
            name,
        })
    }

    pub fn find(view: &View, name: &Name) -> Result<Option<Self>> {
        view.entry(name.folder, &name.name)?
            .map(|entry| Self::of(view, name.clone(), entry))
            .transpose()
    }
}

/// An entry, and the view that it is in.
pub type Seen<'a> = (&'a View, &'a Side);

impl Database {
    /// Up to `limit` entries after a cookie, each with its own.
    pub fn page(
        &self,
        view: &View,
        folder: Ino,
        mut cookie: u64,
        limit: usize,
    ) -> Result<Vec<(u64, Vec<u8>, Entry)>> {
        let mut page = Vec::new();
        loop {
            let _unchanging = self.lock_to_read(view)?;
            let before = page.len();
            let is_overtaken = self.log().is_follower() && self.newest() > view.until();
            if is_overtaken && self.may_have_lost_gaps(view) && view.is_off_inside(folder)? {
                return Err(Errno::STALE.into());
            }
            for row in view
                .entries(folder, cookie)
                .take(ENTRIES_PER_LOCK.min(limit - before))
            {
                let (key, entry) = row?;
                cookie = key.number_at(1);
                page.push((cookie, key.name_after(2).to_vec(), entry));
            }
            if page.len() < before + ENTRIES_PER_LOCK || page.len() == limit {
                return Ok(page);
            }
        }
    }

    /// The next extents of a file that end after `offset`.
    pub fn extents_after(
        &self,
        view: &View,
        ino: Ino,
        inode: &Inode,
        offset: u64,
    ) -> Result<Vec<Placed>> {
        self.read(view, |view| {
            view.extents(ino, inode, offset)
                .take(EXTENTS_PER_LOCK)
                .collect()
        })
    }

    pub fn plan_read(&self, view: &View, ino: Ino, offset: u64, bytes: usize) -> Result<Reading> {
        self.read(view, |view| {
            Reading::plan(view, ino, offset, bytes as u64, usize::MAX)
        })
    }

    /// Returns less than `out` holds only at the end of the file.
    pub fn read_at(&self, view: &View, ino: Ino, offset: u64, out: &mut [u8]) -> Result<usize> {
        self.following(|| {
            self.plan_read(view, ino, offset, out.len())?
                .read(&self.engine.content, out)
        })
    }

    /// The next data or hole, or `None` at the end.
    pub fn seek_in(&self, view: &View, ino: Ino, offset: u64, to: Seek) -> Result<Option<u64>> {
        unless(
            Errno::NXIO,
            self.read(view, |view| seek(view, ino, offset, to)),
        )
    }

    /// `None` unless it is a file of at most this size.
    pub fn read_whole(&self, (view, side): Seen, limit: u64) -> Result<Option<Vec<u8>>> {
        if side.inode.kind != Kind::File || side.inode.size > limit {
            return Ok(None);
        }
        let mut bytes = vec![0; side.inode.size as usize];
        self.read_at(view, side.ino, 0, &mut bytes)?;
        Ok(Some(bytes))
    }

    /// The same, if it has no zero byte.
    pub fn read_text(&self, seen: Seen, limit: u64) -> Result<Option<Vec<u8>>> {
        let bytes = self.read_whole(seen, limit)?;
        Ok(bytes.filter(|bytes| memchr::memchr(0, bytes).is_none()))
    }

    pub fn xattrs(&self, (view, side): Seen) -> Result<Xattrs> {
        let _unchanging = (side.inode.xattr_bytes > 0)
            .then(|| self.lock_to_read(view))
            .transpose()?;
        let with_value = |name: Vec<u8>| {
            Ok((
                name.clone(),
                view.xattr(side.ino, &side.inode, &name)?
                    .unwrap_or_default(),
            ))
        };
        view.xattr_names(side.ino, &side.inode)?
            .into_iter()
            .map(with_value)
            .collect()
    }

    /// Whether they have the same mode, owner and extended attributes.
    pub fn has_same_attributes(&self, a: Seen, b: Seen) -> Result<bool> {
        let fields = |inode: &Inode| (inode.mode, inode.uid, inode.gid, inode.xattr_bytes);
        Ok(fields(&a.1.inode) == fields(&b.1.inode) && self.xattrs(a)? == self.xattrs(b)?)
    }

    /// Whether they are known to hold the same without reading any of it.
    pub fn shares_content(&self, (a_view, a): Seen, (b_view, b): Seen) -> Result<bool> {
        let shape = |inode: &Inode| {
            (
                inode.kind,
                inode.device,
                if inode.kind == Kind::Folder {
                    0
                } else {
                    inode.size
                },
            )
        };
        if shape(&a.inode) != shape(&b.inode) {
            return Ok(false);
        }
        if (a.ino, a.inode.written) == (b.ino, b.inode.written) && a.inode.written != Seq::ZERO {
            return Ok(true);
        }
        if (&a.inode.body, &b.inode.body) != (&Body::Extents, &Body::Extents) {
            return Ok(a.inode.body == b.inode.body);
        }
        let mut offset = 0;
        loop {
            let extents = self.extents_after(a_view, a.ino, &a.inode, offset)?;
            match extents.last() {
                _ if extents != self.extents_after(b_view, b.ino, &b.inode, offset)? => {
                    return Ok(false);
                }
                Some(last) => offset = last.end(),
                None => return Ok(true),
            }
        }
    }

    pub fn has_same_content(&self, a: Seen, b: Seen) -> Result<bool> {
        let size = a.1.inode.size;
        let are_files = (a.1.inode.kind, b.1.inode.kind) == (Kind::File, Kind::File);
        let shares = self.shares_content(a, b)?;
        if shares || !are_files || size != b.1.inode.size {
            return Ok(shares);
        }
        let mut buffers = [0, 1].map(|_| vec![0; COMPARED_BYTES.min(size as usize)]);
        let mut offset = 0;
        let data = |(view, side): Seen, offset| self.seek_in(view, side.ino, offset, Seek::Data);
        while let Some(start) = data(a, offset)?.into_iter().chain(data(b, offset)?).min() {
            let bytes = self.read_at(a.0, a.1.ino, start, &mut buffers[0])?;
            self.read_at(b.0, b.1.ino, start, &mut buffers[1])?;
            if buffers[0][..bytes] != buffers[1][..bytes] {
                return Ok(false);
            }
            offset = start + bytes as u64;
        }
        Ok(true)
    }
}
