//! Attributes as NFS writes them.

use annal_fs::{AttributeChange, Attributes, Kind, Result, SetTime, Time};

use crate::call::Call;
use crate::xdr::{GARBAGE, Reader};

/// In the order of their numbers, from 1.
pub const KINDS: [Kind; 7] = [
    Kind::File,
    Kind::Folder,
    Kind::BlockDevice,
    Kind::CharacterDevice,
    Kind::Symlink,
    Kind::Socket,
    Kind::Fifo,
];

pub fn time_words(time: Time) -> [u32; 2] {
    [time.seconds.clamp(0, u32::MAX.into()) as u32, time.nanos]
}

impl Call<'_> {
    /// Rules decide who may do what, so everything appears to be the caller's.
    pub fn put_attributes(&mut self, of: &Attributes) {
        let of = of.unprivileged_if_past();
        let kind = KINDS
            .iter()
            .position(|kind| *kind == of.kind)
            .expect("they are all there") as u32
            + 1;
        self.out
            .words(&[kind, of.mode.into(), of.links, self.owner.0, self.owner.1])
            .long(of.size)
            .long(of.allocated);
        self.out.words(&[
            rustix::fs::major(of.device.into()),
            rustix::fs::minor(of.device.into()),
        ]);
        self.out.long(self.share.export.identity).long(of.node.0);
        self.out.words(
            [of.accessed, of.modified, of.changed]
                .map(time_words)
                .as_flattened(),
        );
    }

    pub fn put_optional(&mut self, attributes: Option<&Attributes>) {
        self.out.word(attributes.is_some());
        if let Some(attributes) = &attributes {
            self.put_attributes(attributes);
        }
    }

    /// What a node is after a change. What it was before is left out, since another change may have
    /// come between.
    pub fn put_changed(&mut self, node: annal_fs::NodeId) {
        self.out.word(false);
        self.put_optional(self.tree.files.attributes(node).ok().as_ref());
    }
}

impl Reader<'_> {
    /// Owners are read and dropped.
    pub fn change(&mut self) -> Result<AttributeChange> {
        let mode = self
            .optional(Self::word)?
            .map(|mode| (mode & 0o7777) as u16);
        let _owner = self.optional(Self::word)?;
        let _group = self.optional(Self::word)?;
        let size = self.optional(Self::long)?;
        let mut time = || match self.word()? {
            0 => Ok(None),
            1 => Ok(Some(SetTime::Now)),
            2 => Ok(Some(SetTime::To(Time {
                seconds: self.word()?.into(),
                nanos: self.word()?.min(999_999_999),
            }))),
            _ => Err(GARBAGE),
        };
        Ok(AttributeChange {
            mode,
            size,
            accessed: time()?,
            modified: time()?,
            ..AttributeChange::default()
        })
    }
}
