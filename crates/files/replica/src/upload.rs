//! Making a replica's edits on a hidden branch of the server.
//!
//! A client can send anything, so each edit is an ordinary call, with the checks that such a call has.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use annal_branch::{Branch, Branches, Writer};
use annal_engine::Need;
use annal_fs::{
    AttributeChange, Caller, Errno, Kind, NewNode, Open, Rename, Rights, SetTime, Write, Xattr,
};
use annal_history::{Comparison, Delta, Visitor};
use annal_rows::{Base, Error, Ino, Inode, MAIN, Name, Result, Side, View};

use crate::messages::{Edit, Node, Source};

const MAX_PARKED: usize = 1 << 18;

pub struct Upload {
    branches: Arc<Branches>,
    pub branch: Arc<Branch>,
    pub base: Base,
    numbers: Vec<Range<u64>>,
    /// From the names that have been freed to those that stand in for them.
    parked: BTreeMap<Name, Name>,
    /// The file whose content is arriving, and what it is to be.
    writing: Option<(Ino, Box<Node>)>,
    /// How much more content it may have.
    room_bytes: u64,
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some((ino, _)) = &self.writing {
            self.branch.lock().release(*ino, true);
        }
        if let Err(error) = self.branches.abandon_base(self.branch.id()) {
            tracing::warn!("a draft is left to a later collection: {error}");
        }
    }
}

impl Upload {
    pub fn new(
        branches: &Arc<Branches>,
        base: Base,
        numbers: Vec<Range<u64>>,
        room_bytes: u64,
    ) -> Result<Self> {
        Ok(Self {
            branch: branches.get(branches.begin_base(&base.view)?),
            branches: branches.clone(),
            base,
            numbers,
            parked: BTreeMap::new(),
            writing: None,
            room_bytes,
        })
    }

    fn change<T>(
        &self,
        caller: &Caller,
        need: Need,
        change: impl FnMut(&mut Writer) -> Result<T>,
    ) -> Result<T> {
        self.branch.change(caller, need, &mut Vec::new(), change)
    }

    /// What the step has made is its own. The merge checks the same again, with others held up.
    fn require(&self, caller: &Caller, ino: Ino, wanted: Rights) -> Result<()> {
        let base = &self.base.view;
        if caller.is_root() || base.linked_inode(ino)?.is_none() && self.is_granted(ino) {
            return Ok(());
        }
        let db = &self.branch.db;
        let is_allowed_now = || {
            let allows = |present: &View| {
                present.linked_inode(ino)?.ok_or(Errno::ACCESS)?;
                present.require_reach(caller, ino, wanted.0.into())
            };
            db.read(&db.present_of(MAIN), allows)
        };
        match base.require_reach(caller, ino, wanted.0.into()) {
            // A right that is given afterwards lets the change in. It does not open the past.
            Err(Error::Refused(Errno::ACCESS)) if !wanted.has(Rights::READ) => is_allowed_now(),
            checked => checked,
        }
    }

    fn is_granted(&self, ino: Ino) -> bool {
        self.numbers.iter().any(|range| range.contains(&ino.0))
    }

    /// What has a name, which the caller must be allowed to take from it.
    fn require_removable(&self, caller: &Caller, name: &Name) -> Result<Side> {
        self.require(caller, name.folder, Rights::WRITE | Rights::PASS)?;
        let side = Side::find(&self.branch.view, name)?.ok_or(Errno::NOENT)?;
        self.require(caller, side.ino, Rights::WRITE)?;
        Ok(side)
    }

    /// For what takes rights from others.
    fn require_ownership(&self, caller: &Caller, ino: Ino, inode: &Inode) -> Result<()> {
        if inode.uid == caller.uid {
            Ok(())
        } else {
            self.require(caller, ino, Rights::OWN)
        }
    }

    pub fn apply(&mut self, caller: &Caller, edit: Edit) -> Result<()> {
        if !matches!(edit, Edit::Data { .. } | Edit::Copy { .. }) {
            self.close_file(caller)?;
        }
        match edit {
            Edit::Clear => Err(Errno::INVAL.into()),
            Edit::Delete(name) => {
                self.require_removable(caller, &name)?;
                self.change(caller, Need::Nothing, |writer| {
                    writer.remove(caller, &name, false)
                })
            }
            Edit::Park(_) if self.parked.len() >= MAX_PARKED => Err(Errno::TOOBIG.into()),
            Edit::Park(name) => {
                self.require_removable(caller, &name)?;
                let random = u128::from_le_bytes(self.branch.db.env().random());
                let aside = Name::new(name.folder, format!("{random:x}").as_bytes());
                self.change(caller, Need::Rows, |writer| {
                    writer.rename(caller, &name, &aside, Rename::NoReplace)
                })?;
                self.parked
                    .insert(name, aside)
                    .map_or(Ok(()), |_| Err(Errno::INVAL.into()))
            }
            Edit::Move { from, to } => {
                let from = self.parked.remove(&from).unwrap_or(from);
                let moved = self.require_removable(caller, &from)?;
                self.require(caller, to.folder, Rights::WRITE | Rights::PASS)?;
                if from.folder != to.folder {
                    self.require(caller, moved.ino, Rights::READ)?;
                }
                self.change(caller, Need::Rows, |writer| {
                    writer.rename(caller, &from, &to, Rename::NoReplace)
                })
            }
            Edit::Link { ino, to } => {
                self.require(caller, ino, Rights::READ | Rights::WRITE)?;
                self.require(caller, to.folder, Rights::WRITE | Rights::PASS)?;
                let inode = self.branch.view.inode(ino)?;
                if inode.home.folder != to.folder {
                    self.require_ownership(caller, ino, &inode)?;
                }
                self.change(caller, Need::Rows, |writer| writer.link(caller, ino, &to))
                    .map(drop)
            }
            Edit::Put {
                ino,
                name,
                node,
                has_content,
            } => self.put(caller, ino, name, node, has_content),
            Edit::Data { offset, bytes } => {
                let ino = self.take_room(bytes.len() as u64)?;
                self.change(caller, Need::Content(bytes.len()), |writer| {
                    writer.write(caller, ino, offset, &bytes, Write::default())
                })
            }
            Edit::Copy {
                offset,
                bytes,
                source: Source::Old(source),
                from,
            } => {
                let ino = self.take_room(0)?;
                self.require(caller, source, Rights::READ)?;
                let mut done = 0;
                while done < bytes {
                    let source = (&self.base.view, source, from.saturating_add(done));
                    let target = (ino, offset.saturating_add(done));
                    match self.change(caller, Need::Content(0), |writer| {
                        writer.copy(caller, source, target, bytes - done)
                    })? {
                        0 => return Err(Errno::NOENT.into()),
                        copied => done += copied,
                    }
                }
                Ok(())
            }
            Edit::Copy { .. } => Err(Errno::INVAL.into()),
        }
    }

    /// Returns the file that is being written.
    fn take_room(&mut self, bytes: u64) -> Result<Ino> {
        self.room_bytes = self.room_bytes.checked_sub(bytes).ok_or(Errno::DQUOT)?;
        Ok(self.writing.as_ref().ok_or(Errno::INVAL)?.0)
    }

    fn put(
        &mut self,
        caller: &Caller,
        ino: Ino,
        name: Option<Name>,
        node: Box<Node>,
        has_content: bool,
    ) -> Result<()> {
        let is_device = matches!(node.kind, Kind::BlockDevice | Kind::CharacterDevice);
        if has_content && node.kind != Kind::File {
            return Err(Errno::INVAL.into());
        }
        if let Some(name) = &name {
            self.require(caller, name.folder, Rights::WRITE | Rights::PASS)?;
            let db = &self.branch.db;
            let is_used = self.branch.view.last_inode(ino)?.is_some()
                || db
                    .read(&db.present_of(MAIN), |present| present.last_inode(ino))?
                    .is_some();
            if !self.is_granted(ino) || is_used {
                return Err(Errno::STALE.into());
            } else if is_device && !caller.is_root() {
                return Err(Errno::PERM.into());
            }
            let new = NewNode {
                device: node.device,
                target: if node.kind == Kind::Symlink {
                    &node.target
                } else {
                    &[]
                },
                ..NewNode::new(node.kind, node.mode)
            };
            let place = (name.folder, Some(&name.name[..]));
            self.change(caller, Need::Rows, |writer| {
                writer.make_as(ino, caller, place, &new, has_content)
            })?;
        } else {
            self.require(caller, ino, Rights::WRITE)?;
            if has_content {
                self.change(caller, Need::Nothing, |writer| {
                    writer.open(ino, Open { writing: true })
                })?;
            }
        }
        if !has_content {
            return self.set_attributes(caller, ino, &node);
        }
        self.writing = Some((ino, node));
        if name.is_none() {
            self.resize(caller, ino, 0)?;
        }
        Ok(())
    }

    fn resize(&self, caller: &Caller, ino: Ino, size: u64) -> Result<()> {
        let change = AttributeChange {
            size: Some(size),
            through_open_file: true,
            ..AttributeChange::default()
        };
        self.change(caller, Need::Rows, |writer| {
            writer.set_attributes(caller, ino, &change)
        })
        .map(drop)
    }

    fn close_file(&mut self, caller: &Caller) -> Result<()> {
        let Some((ino, node)) = &self.writing else {
            return Ok(());
        };
        if self.branch.view.inode(*ino)?.size != node.size {
            self.resize(caller, *ino, node.size)?;
        }
        self.set_attributes(caller, *ino, node)?;
        self.branch.lock().release(*ino, true);
        self.writing = None;
        Ok(())
    }

    fn set_attributes(&self, caller: &Caller, ino: Ino, node: &Node) -> Result<()> {
        let view = &self.branch.view;
        let inode = view.inode(ino)?;
        let is_private = |mode: u16| mode & 0o077 == 0;
        if is_private(node.mode) && !is_private(inode.mode) {
            self.require_ownership(caller, ino, &inode)?;
        }
        let mut changes: BTreeMap<Vec<u8>, Xattr> = BTreeMap::new();
        for name in view.xattr_names(ino, &inode)? {
            changes.insert(name, Xattr::Remove);
        }
        for (name, value) in &node.xattrs {
            if view.xattr(ino, &inode, name)?.as_ref() == Some(value) {
                changes.remove(name);
            } else {
                changes.insert(name.clone(), Xattr::Set(value));
            }
        }
        for (name, change) in changes {
            if name.starts_with(b"system.") {
                self.require_ownership(caller, ino, &inode)?;
            } else if !name.starts_with(b"user.") && !caller.is_root() {
                return Err(Errno::PERM.into());
            }
            self.change(caller, Need::Rows, |writer| {
                writer.set_xattr(caller, ino, &name, change)
            })?;
        }
        let mut modified = node.modified;
        modified.nanos %= 1_000_000_000;
        let change = AttributeChange {
            mode: Some(node.mode),
            modified: Some(SetTime::To(modified)),
            ..AttributeChange::default()
        };
        self.change(caller, Need::Rows, |writer| {
            writer.set_attributes(caller, ino, &change)
        })
        .map(drop)
    }

    /// Deletes what is still parked.
    pub fn finish(&mut self, caller: &Caller) -> Result<()> {
        self.close_file(caller)?;
        let db = self.branch.db.clone();
        let (view, _held) = db.freeze(&self.branch.view)?;
        let comparison = Comparison {
            db: &db,
            old: &view,
            new: &view,
            dirty: None,
            roots: None,
        };
        for name in std::mem::take(&mut self.parked).into_values() {
            // It may have gone with a folder above it.
            if Side::find(&self.branch.view, &name)?.is_some() {
                comparison.walk(
                    b"",
                    Side::find(&view, &name)?,
                    None,
                    &mut Remover(self, caller),
                )?;
            }
        }
        Ok(())
    }
}

struct Remover<'a>(&'a Upload, &'a Caller);

impl Remover<'_> {
    fn remove(&self, delta: &Delta) -> Result<()> {
        let Self(upload, caller) = self;
        let side = delta.old.as_ref().expect("it is in the tree");
        upload.change(caller, Need::Nothing, |writer| {
            writer.remove(caller, &side.name, side.is_folder())
        })
    }
}

impl Visitor for Remover<'_> {
    fn enter(&mut self, delta: &Delta) -> Result<bool> {
        let name = &delta.old.as_ref().expect("it is in the tree").name;
        let is_there = Side::find(&self.0.branch.view, name)?.is_some();
        if is_there && !delta.is_folder() {
            self.remove(delta)?;
        }
        Ok(is_there)
    }

    fn leave(&mut self, delta: &Delta) -> Result<()> {
        self.remove(delta)
    }
}
