//! The source of an import, on its way to a server.
//!
//! The server first says which files it has, and then only listens, so the whole costs one round
//! trip.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use annal_fs::{Found, Kind, Member, MemberSource, Xattrs};
use annal_volume::{Excludes, Note, Selection};
use annal_wire::{MAX_FRAME_TO_SERVER_BYTES, Receiver, Sender, decode, encode};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::commands::ImportSource;
use crate::{Result, state};

const DATA_BYTES: usize = 256 << 10;
const NAMES_PER_PART: usize = 1024;
const MAX_NAMES_BYTES: usize = 256 << 20;

/// After a member come its attributes, then its names or its data, and then `Done` or `Failed`.
#[derive(Serialize, Deserialize)]
enum Part {
    Begin {
        is_ordered: bool,
    },
    Member(Member),
    Unreadable(Vec<u8>, String),
    Xattrs(Xattrs),
    Names(Vec<Vec<u8>>),
    Data(u64, ByteBuf),
    Done,
    Failed(String),
    /// With the cause, if the source broke off.
    End(Option<String>),
}

/// Stands for a file that is as it was when it was last imported.
pub fn stamp_of(member: &Member) -> Option<u64> {
    (member.kind == Kind::File && member.stamp != 0)
        .then(|| xxhash_rust::xxh3::xxh3_64_with_seed(&member.path, member.stamp))
}

pub struct Upload {
    source: ImportSource,
    own: Vec<PathBuf>,
    excludes: Excludes,
    /// What the server has.
    pub known: HashSet<u64>,
}

impl Upload {
    pub fn new(
        source: ImportSource,
        mount_point: Option<&Path>,
        selection: &Selection,
    ) -> Result<Self> {
        crate::source::require_outside(&source, mount_point)?;
        let own = mount_point
            .map(Into::into)
            .into_iter()
            .chain([state::root()?])
            .collect();
        Ok(Self {
            source,
            own,
            excludes: Excludes::new(&selection.exclude)?,
            known: HashSet::new(),
        })
    }

    /// Returns what the user should be told.
    pub fn send(self, mut to: Sender) -> Vec<Note> {
        let mut notes = Vec::new();
        let sent = crate::source::read(
            &self.source,
            &self.own,
            &mut |note| {
                notes.push(note);
                true
            },
            |source, _| {
                Ok(self
                    .send_all(source, &mut |part| to.send(&encode(&part)))
                    .map_err(|error| error.to_string()))
            },
        );
        let cause = sent
            .unwrap_or_else(|failure| Err(failure.cause().into()))
            .err();
        let _ = to.send(&encode(&Part::End(cause)));
        notes
    }

    fn send_all(
        &self,
        source: &mut dyn MemberSource,
        send: &mut dyn FnMut(Part) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut buffer = vec![0; DATA_BYTES];
        send(Part::Begin {
            is_ordered: source.is_ordered(),
        })?;
        while let Some(found) = source.next()? {
            let member = match found {
                Ok(member) if self.excludes.covers(&member.path) => continue,
                Ok(member) => member,
                Err((path, error)) => {
                    send(Part::Unreadable(path, error.to_string()))?;
                    continue;
                }
            };
            let kind = member.kind;
            let is_known = stamp_of(&member).is_some_and(|stamp| self.known.contains(&stamp));
            send(Part::Member(member))?;
            let mut send_rest = || {
                if is_known {
                    return Err(io::Error::other(
                        "it was changed in the volume during the import",
                    ));
                }
                send(Part::Xattrs(source.xattrs()?))?;
                if kind == Kind::Folder && source.is_ordered() {
                    for names in source.names()?.chunks(NAMES_PER_PART) {
                        send(Part::Names(names.to_vec()))?;
                    }
                }
                while kind == Kind::File
                    && let Some((offset, bytes)) = source.read(&mut buffer)?
                {
                    send(Part::Data(offset, buffer[..bytes].to_vec().into()))?;
                }
                Ok(())
            };
            let last =
                send_rest().map_or_else(|error| Part::Failed(error.to_string()), |()| Part::Done);
            send(last)?;
        }
        Ok(())
    }
}

/// The server's end.
pub struct Arriving<'a> {
    from: &'a mut Receiver,
    is_welcome: &'a dyn Fn() -> bool,
    is_ordered: bool,
    /// A part that has come and has not been used. What ends the whole stays here.
    held: Option<Part>,
    names: Vec<Vec<u8>>,
    /// The last folder, unless it has been entered.
    unentered: Option<Vec<u8>>,
}

impl<'a> Arriving<'a> {
    pub fn new(from: &'a mut Receiver, is_welcome: &'a dyn Fn() -> bool) -> Self {
        let mut source = Self {
            from,
            is_welcome,
            is_ordered: false,
            held: None,
            names: Vec::new(),
            unentered: None,
        };
        match source.take() {
            Part::Begin { is_ordered } => source.is_ordered = is_ordered,
            part => source.held = Some(part),
        }
        source
    }

    fn take(&mut self) -> Part {
        self.held
            .take()
            .unwrap_or_else(|| match self.from.receive(MAX_FRAME_TO_SERVER_BYTES) {
                Ok(frame) => {
                    decode(&frame).unwrap_or(Part::End(Some("a frame does not parse".into())))
                }
                Err(error) => Part::End(Some(error.to_string())),
            })
    }

    /// The next part of the current member, or `None` at its end.
    fn within(&mut self) -> io::Result<Option<Part>> {
        match self.take() {
            part @ (Part::Xattrs(_) | Part::Names(_) | Part::Data(..)) => Ok(Some(part)),
            part => match self.held.insert(part) {
                Part::Done => Ok(None),
                Part::Failed(cause) | Part::End(Some(cause)) => {
                    Err(io::Error::other(cause.clone()))
                }
                _ => Err(io::ErrorKind::InvalidData.into()),
            },
        }
    }
}

impl MemberSource for Arriving<'_> {
    fn is_ordered(&self) -> bool {
        self.is_ordered
    }

    fn next(&mut self) -> io::Result<Option<Found>> {
        loop {
            let found = match self.take() {
                Part::End(_) if !(self.is_welcome)() => {
                    return Err(io::ErrorKind::PermissionDenied.into());
                }
                Part::End(cause) => {
                    return cause.map_or(Ok(None), |cause| Err(io::Error::other(cause)));
                }
                Part::Member(member) => Ok(member),
                Part::Unreadable(path, cause) => Err((path, io::Error::other(cause))),
                _ => continue,
            };
            let path = found
                .as_ref()
                .map_or_else(|(path, _)| path, |member| &member.path);
            let below = self
                .unentered
                .as_ref()
                .and_then(|folder| path.strip_prefix(&folder[..]));
            if below.is_none_or(|rest| !rest.starts_with(b"/")) {
                self.unentered = self.is_ordered.then(|| path.clone());
                return Ok(Some(found));
            }
        }
    }

    fn names(&mut self) -> io::Result<&[Vec<u8>]> {
        let mut bytes = 0;
        self.names.clear();
        while let Some(part) = self.within()? {
            if let Part::Names(names) = part {
                bytes += names
                    .iter()
                    .map(|name| size_of_val(name) + name.len())
                    .sum::<usize>();
                self.names.extend(names);
            }
            if bytes > MAX_NAMES_BYTES {
                return Err(io::Error::other("its names take more than 256 MiB"));
            }
        }
        self.unentered = None;
        Ok(&self.names)
    }

    fn xattrs(&mut self) -> io::Result<Xattrs> {
        if let Some(Part::Xattrs(xattrs)) = self.within()? {
            Ok(xattrs)
        } else {
            Err(io::ErrorKind::InvalidData.into())
        }
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<Option<(u64, usize)>> {
        match self.within()? {
            None => Ok(None),
            Some(Part::Data(offset, bytes)) if bytes.len() <= buffer.len() => {
                buffer[..bytes.len()].copy_from_slice(&bytes);
                Ok(Some((offset, bytes.len())))
            }
            Some(_) => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}
