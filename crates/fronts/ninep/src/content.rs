//! Opening, reading and writing files and extended attributes.

use annal_fs::{AttributeChange, Errno, Kind, Result, Write, Xattr};

use crate::codec::{Reader, Writer};
use crate::fids::{Fid, Fids, Use};

const ACCESS_MODE: u32 = 0o3;
const EXCLUSIVE: u32 = 0o200;
const TRUNCATE: u32 = 0o1000;
const APPEND: u32 = 0o2000;
/// `DSYNC` and `SYNC`. Linux sends no `Tfsync` after such a write.
const SYNC: u32 = 0o4010000;
const MAX_XATTR_BYTES: usize = 64 << 10;
/// For all of a connection's fids together.
const MAX_HELD_XATTR_BYTES: usize = 1 << 20;

impl Fid<'_> {
    fn require_unused(&self) -> Result<()> {
        if matches!(self.usage, Use::None) {
            Ok(())
        } else {
            Err(Errno::BADF)
        }
    }
}

pub fn open(fid: &mut Fid, mut input: Reader, out: &mut Writer) -> Result<()> {
    open_with(fid, input.word()?, out)
}

fn open_with(fid: &mut Fid, flags: u32, out: &mut Writer) -> Result<()> {
    let kind = fid.place.held.attributes.kind;
    let tree = fid.tree;
    fid.require_unused()?;
    if !matches!(kind, Kind::File | Kind::Folder) {
        return Err(if kind == Kind::Symlink {
            Errno::LOOP
        } else {
            Errno::NXIO
        });
    }
    let file = tree.open(fid.node(), flags & ACCESS_MODE != 0)?;
    if file.is_writing && flags & TRUNCATE != 0 {
        let emptied = AttributeChange {
            size: Some(0),
            through_open_file: true,
            ..AttributeChange::default()
        };
        tree.files
            .set_attributes(&tree.caller, file.node, &emptied)?;
    }
    out.qid(file.node, kind).word(0);
    fid.usage = Use::Open { file, flags };
    Ok(())
}

pub fn create(fid: &mut Fid, mut input: Reader, out: &mut Writer) -> Result<()> {
    let name = input.text()?;
    let flags = input.word()?;
    let mode = input.word()?;
    fid.require_unused()?;
    let (made, file) = match fid
        .tree
        .create(fid.node(), Some(name), (mode & 0o7777) as u16)
    {
        // Someone else can make it after the client has found it missing.
        Err(Errno::EXIST) if flags & EXCLUSIVE == 0 => {
            let mut old = fid.at(
                fid.place.below(name, fid.tree.entry(fid.node(), name)?)?,
                Use::None,
            );
            if old.place.held.attributes.kind != Kind::File {
                return Err(Errno::EXIST);
            }
            return open_with(&mut old, flags, out).map(|()| *fid = old);
        }
        made => made?,
    };
    out.qid(made.node, made.kind).word(0);
    *fid = fid.at(
        fid.place.below(name, fid.tree.hold(made))?,
        Use::Open { file, flags },
    );
    Ok(())
}

pub fn read(fid: &Fid, mut input: Reader, room: usize, out: &mut Writer) -> Result<()> {
    let offset = input.long()?;
    let wanted = room.min(input.word()? as usize);
    out.counted(|out| match &fid.usage {
        Use::Open { file, .. } => {
            let start = out.0.len();
            out.0.resize(start + wanted, 0);
            file.read(offset, &mut out.0[start..])
                .map(|read| out.0.truncate(start + read))
        }
        Use::ReadingXattr(value) => {
            out.0
                .extend(value.iter().skip(offset as usize).take(wanted));
            Ok(())
        }
        _ => Err(Errno::BADF),
    })
}

pub fn write(fid: &mut Fid, mut input: Reader, out: &mut Writer) -> Result<()> {
    let offset = input.long()?;
    let count = input.word()?;
    let bytes = input.take(count as usize)?;
    match &mut fid.usage {
        Use::Open { file, flags } if file.is_writing => {
            let how = Write {
                appends: *flags & APPEND != 0,
                ..Write::default()
            };
            fid.tree
                .files
                .write(&fid.tree.caller, file.node, offset, bytes, how)?;
            (*flags & SYNC != 0)
                .then(|| fid.tree.files.sync_node(file.node))
                .transpose()?;
        }
        Use::WritingXattr { value, size, .. }
            if offset == value.len() as u64 && value.len() + bytes.len() <= *size =>
        {
            value.extend(bytes)
        }
        Use::WritingXattr { .. } => return Err(Errno::INVAL),
        _ => return Err(Errno::BADF),
    }
    out.word(count);
    Ok(())
}

/// How much of extended attributes a connection's fids hold.
#[derive(Default)]
pub struct XattrBytes(usize);

impl XattrBytes {
    fn with(&self, more: usize) -> Result<usize> {
        Some(self.0 + more)
            .filter(|total| *total <= MAX_HELD_XATTR_BYTES)
            .ok_or(Errno::NOMEM)
    }

    pub fn read(
        &mut self,
        fids: &mut Fids,
        number: u32,
        mut input: Reader,
        out: &mut Writer,
    ) -> Result<()> {
        let fid = fids.get(number)?;
        let new_number = input.word()?;
        let value = match input.text()? {
            b"" => fid
                .tree
                .files
                .list_xattrs(fid.node())?
                .into_iter()
                .flat_map(|name| name.into_iter().chain([0]))
                .collect(),
            name => fid
                .tree
                .files
                .get_xattr(&fid.tree.caller, fid.node(), name)?,
        };
        out.longs(&[value.len() as u64]);
        let total = self.with(value.len())?;
        let new = fid.at(fid.place.clone(), Use::ReadingXattr(value));
        fids.add(new_number, new).map(|()| self.0 = total)
    }

    pub fn write(&mut self, fid: &mut Fid, mut input: Reader) -> Result<()> {
        let name = input.text()?.to_vec();
        let size = input.long()? as usize;
        let flags = input.word()?;
        fid.require_unused()?;
        self.0 = if size <= MAX_XATTR_BYTES {
            self.with(name.len() + size)?
        } else {
            return Err(Errno::TOOBIG);
        };
        fid.usage = Use::WritingXattr {
            name,
            value: Vec::new(),
            size,
            flags,
        };
        Ok(())
    }

    /// For a fid that is given up.
    pub fn finish(&mut self, fid: &mut Fid) -> Result<()> {
        match std::mem::take(&mut fid.usage) {
            Use::ReadingXattr(value) => self.0 -= value.len(),
            Use::WritingXattr {
                name,
                value,
                size,
                flags,
            } => {
                self.0 -= name.len() + size;
                let change = match flags {
                    _ if value.len() != size => return Err(Errno::INVAL),
                    1 => Xattr::Create(&value),
                    2 if size == 0 => Xattr::Remove,
                    2 => Xattr::Replace(&value),
                    _ => Xattr::Set(&value),
                };
                fid.tree
                    .files
                    .set_xattr(&fid.tree.caller, fid.node(), &name, change)?;
            }
            _ => {}
        }
        Ok(())
    }
}
