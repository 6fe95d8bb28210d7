//! One connection: its version, its attachments, and which message is which.

use std::net::SocketAddr;
use std::sync::Arc;

use annal_fs::{Errno, Kind, Result};
use annal_gate::Export;

use crate::codec::{Reader, Writer};
use crate::fids::{Fid, Fids, Place, Use};
use crate::{content, locks, names, nodes};

const VERSION: &[u8] = b"9P2000.L";
const MESSAGE_BYTES: std::ops::RangeInclusive<usize> = 4096..=(1 << 20) + 4096;
const MAX_WALK: u16 = 16;
/// What a reply with data has before it, at most.
const DATA_HEADER_BYTES: usize = 24;

pub struct Session<'a> {
    exports: &'a [Arc<Export>],
    peer: SocketAddr,
    pub message_bytes: usize,
    fids: Fids<'a>,
    places: std::rc::Rc<()>,
    xattr_bytes: content::XattrBytes,
}

impl<'a> Session<'a> {
    pub fn new(exports: &'a [Arc<Export>], peer: SocketAddr) -> Self {
        Self {
            exports,
            peer,
            message_bytes: *MESSAGE_BYTES.start(),
            fids: Fids::default(),
            places: Default::default(),
            xattr_bytes: Default::default(),
        }
    }

    pub fn answer(&mut self, kind: u8, mut input: Reader, out: &mut Writer) -> Result<()> {
        match kind {
            100 => return self.agree(input, out),
            // No proof is needed, or possible.
            102 => return Err(Errno::NOENT),
            104 => return self.attach(input, out),
            108 => return Ok(()),
            _ => {}
        }
        let number = input.word()?;
        let fids = &mut self.fids;
        let room = self.message_bytes - DATA_HEADER_BYTES;
        match kind {
            8 => nodes::usage(fids.get(number)?, out),
            12 => content::open(fids.get(number)?, input, out),
            14 => content::create(fids.get(number)?, input, out),
            16 => names::make_link(fids.get(number)?, input, out),
            18 => names::make_special(fids.get(number)?, input, out),
            20 => names::rename(fids, number, input),
            22 => fids
                .get(number)
                .and_then(|fid| fid.tree.files.read_link(fid.node()))
                .map(|target| _ = out.text(&target)),
            24 => nodes::attributes(fids.get(number)?, out),
            26 => nodes::set_attributes(fids, number, input),
            30 => self.xattr_bytes.read(fids, number, input, out),
            32 => self.xattr_bytes.write(fids.get(number)?, input),
            40 => names::list(fids.get(number)?, input, room, out),
            50 => fids
                .get(number)
                .and_then(|fid| fid.tree.files.sync_node(fid.node())),
            52 => locks::set(fids.get(number)?, self.peer, input, out),
            54 => locks::test(fids.get(number)?, self.peer, input, out),
            70 => names::link(fids, number, input),
            72 => names::make_folder(fids.get(number)?, input, out),
            74 => names::rename_at(fids, number, input),
            76 => names::remove_at(fids.get(number)?, input),
            110 => self.walk(number, input, out),
            116 => content::read(fids.get(number)?, input, room, out),
            118 => content::write(fids.get(number)?, input, out),
            120 | 122 => {
                let mut fid = fids.0.remove(&number).ok_or(Errno::BADF)?;
                self.xattr_bytes.finish(&mut fid)?;
                let remove = |(folder, name)| {
                    fid.tree
                        .remove(folder, name, fid.place.held.attributes.kind == Kind::Folder)
                };
                if kind == 122 {
                    fid.name().and_then(remove)
                } else {
                    Ok(())
                }
            }
            _ => Err(Errno::OPNOTSUPP),
        }
    }

    fn agree(&mut self, mut input: Reader, out: &mut Writer) -> Result<()> {
        let wanted = input.word()? as usize;
        let version = input.text()?;
        if wanted < *MESSAGE_BYTES.start() {
            return Err(Errno::MSGSIZE);
        }
        *self = Self {
            message_bytes: wanted.min(*MESSAGE_BYTES.end()),
            ..Self::new(self.exports, self.peer)
        };
        out.word(self.message_bytes as u32)
            .text(if version == VERSION {
                VERSION
            } else {
                b"unknown"
            });
        Ok(())
    }

    /// The name is a volume's, and may go on to a folder in it. With one volume it may be empty.
    fn attach(&mut self, mut input: Reader, out: &mut Writer) -> Result<()> {
        let number = input.word()?;
        let _proof = input.word()?;
        let _user = input.text()?;
        let path = input.text()?;
        let owner = input.word()?;
        let mut names = annal_gate::names(path);
        let volume = names.next();
        let is_meant = |export: &&Arc<Export>| {
            volume.map_or(self.exports.len() == 1, |name| {
                name == export.name.as_bytes()
            })
        };
        let tree = self
            .exports
            .iter()
            .find(is_meant)
            .ok_or(Errno::NOENT)?
            .tree()?;
        let root = tree.walk(&names.collect::<Vec<_>>().join(&b'/'))?;
        out.qid(root.node(), root.attributes.kind);
        let owner = if owner == u32::MAX { 0 } else { owner };
        self.fids.add(
            number,
            Fid {
                tree,
                owner,
                place: Place::root(root, self.places.clone()),
                usage: Use::None,
                locks: Vec::new(),
            },
        )
    }

    /// An error after the first name shows only as fewer names found.
    fn walk(&mut self, number: u32, mut input: Reader, out: &mut Writer) -> Result<()> {
        let new_number = input.word()?;
        let count = input.short()?;
        let fid = self.fids.get(number)?;
        if count > MAX_WALK {
            return Err(Errno::TOOBIG);
        }
        let mut place = fid.place.clone();
        let start = out.raw(&count.to_le_bytes()).0.len();
        for found in 0..count {
            let next = match input.text()? {
                _ if place.held.attributes.kind != Kind::Folder => Err(Errno::NOTDIR),
                b"." => Ok(place.clone()),
                b".." => Ok(place
                    .above
                    .as_ref()
                    .map_or(&place, |(above, _)| above)
                    .clone()),
                name => fid
                    .tree
                    .entry(place.held.node(), name)
                    .and_then(|held| place.below(name, held)),
            };
            place = match next {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) if found > 0 => {
                    out.0[start - 2..start].copy_from_slice(&found.to_le_bytes());
                    return Ok(());
                }
                next => next?,
            };
            out.qid(place.held.node(), place.held.attributes.kind);
        }
        match fid.usage {
            _ if new_number != number => {
                let new = fid.at(place, Use::None);
                self.fids.add(new_number, new)
            }
            Use::None => {
                *fid = fid.at(place, Use::None);
                Ok(())
            }
            _ => Err(Errno::BADF),
        }
    }
}
