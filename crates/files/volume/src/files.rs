//! A branch as a file system: each call goes to the present or to the past.

use annal_reclaim::Depth;
use std::sync::Arc;

use annal_branch::Branch;
use annal_engine::{Need, Position, Progress};
use annal_fs::{
    Allocate, AttributeChange, Attributes, Caller, Errno, FileSystem, Kind, Listed, Lookup,
    NewNode, NodeId, Observer, Open, Rename, Result, Seek, SyncPoint, Usage, Write, Xattr,
};
use annal_history::{DOTS, Node, Target, join_node, split_node};
use annal_rows::acl::READ;
use annal_rows::{Body, NOW, Name, ROOT, RowKey, Seq, View, check_xattr_name, seek};
use annal_team::Sharing;
use annal_tools::Tools;

use crate::readahead::Readahead;
use crate::trace::Call;
use crate::{FilesOptions, Forgotten, Ino, Namespace, SpaceUse, Volume};

/// What one mount, client or command sees and may change.
pub struct Files {
    volume: Arc<Volume>,
    pub(crate) names: Arc<Namespace>,
    /// `None` in a follower, and if it shows a moment.
    pub(crate) branch: Option<Arc<Branch>>,
    readahead: Arc<Readahead>,
    /// The newest moment when it was made.
    began: Seq,
}

/// How much of a path is to be forgotten.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub enum Forgetting {
    Everything,
    /// What is there now stays.
    Past,
    /// Only the versions that had been replaced by this moment.
    Before(String),
}

impl Files {
    pub fn new(volume: Arc<Volume>, options: FilesOptions) -> annal_rows::Result<Self> {
        let names = Namespace::new(&volume.history, options)?;
        let branches = volume
            .branches_in_use()
            .filter(|_| names.base.until() == NOW);
        Ok(Self {
            branch: branches.map(|branches| branches.get(names.base.branch())),
            readahead: Readahead::new(volume.db.clone()),
            began: volume.db.newest(),
            names,
            volume,
        })
    }

    /// For reading its history: versions, changes, differences and searches.
    pub fn names(&self) -> &Namespace {
        &self.names
    }

    /// For restoring, merging, importing and the like.
    pub fn tools(&self) -> Tools<'_> {
        Tools {
            names: &self.names,
            branches: self.volume.branches_in_use(),
            team: &self.volume.team,
        }
    }

    /// For access rules, tokens and the audit.
    pub fn sharing(&self) -> Sharing<'_> {
        Sharing {
            team: &self.volume.team,
            names: &self.names,
        }
    }

    /// Only for an admin. The path need not exist any more.
    pub fn space_use(&self, caller: &Caller, path: &[u8]) -> annal_rows::Result<SpaceUse> {
        if let Some(subject) = self.names.find_subject(caller, path)? {
            return annal_reclaim::space_use(&self.volume.db, &subject.view, &subject.path);
        }
        self.names.versions(caller, path)?;
        annal_reclaim::space_use(&self.volume.db, &self.names.base, path)
    }

    /// Only for an admin. It erases the path on every branch. `progress` gets the bytes rewritten,
    /// and those in all.
    pub fn erase(
        &self,
        caller: &Caller,
        path: &[u8],
        what: &Forgetting,
        progress: Progress,
    ) -> annal_rows::Result<Forgotten> {
        self.names.require_present(path)?;
        let branch = self.names.branch_to_change()?;
        self.volume.writer()?.collector.forget(
            (branch, path),
            self.depth_of(what)?,
            caller.uid,
            progress,
        )
    }

    /// About what that would free, before redundancy.
    pub fn estimate_erasure(&self, path: &[u8], what: &Forgetting) -> annal_rows::Result<u64> {
        self.names.require_present(path)?;
        annal_reclaim::estimate_forgetting(
            &self.volume.db,
            self.branch(),
            path,
            self.depth_of(what)?,
        )
    }

    fn depth_of(&self, what: &Forgetting) -> annal_rows::Result<Depth> {
        Ok(match what {
            Forgetting::Everything => Depth::Everything,
            Forgetting::Past => Depth::Past,
            Forgetting::Before(moment) => Depth::Before(
                self.volume
                    .db
                    .end_of(&self.names.history.moment(&self.names.base, moment)?),
            ),
        })
    }

    /// Only for an admin. Makes a file a decoy, or an ordinary file again.
    pub fn set_decoy(&self, path: &[u8], is_decoy: bool) -> annal_rows::Result<()> {
        self.names.require_present(path)?;
        let branch = self.names.branch_to_change()?;
        let (folder, name) = annal_rows::path::split(path).ok_or(Errno::ISDIR)?;
        let name = Name::new(self.names.base.walk(folder)?.ok_or(Errno::NOENT)?.ino, name);
        let watchman = &self.volume.writer()?.collector.watchman;
        if is_decoy {
            watchman.add_decoy(branch, name)
        } else {
            watchman.remove_decoy(branch, &name)
        }
    }

    /// For when its front end has ended, although something may still refer to it.
    pub fn detach(&self) {
        self.names.detach();
    }

    /// Whether both show the present of one branch.
    pub fn shares_branch_with(&self, other: &Self) -> bool {
        self.names.base.until() == NOW && self.names.base.layers == other.names.base.layers
    }

    pub fn volume(&self) -> &Arc<Volume> {
        &self.volume
    }

    /// The inode of a node that may be changed.
    fn changeable(&self, node: NodeId) -> Result<Ino> {
        match split_node(node) {
            (0, ino) if self.names.is_changeable() => Ok(ino),
            _ => Err(Errno::ROFS),
        }
    }

    fn name(&self, folder: NodeId, name: &[u8]) -> Result<Name> {
        Ok(Name::new(self.changeable(folder)?, name))
    }

    fn change<T>(
        &self,
        caller: &Caller,
        need: Need,
        change: impl FnMut(&mut annal_branch::Writer) -> annal_rows::Result<T>,
    ) -> Result<T> {
        let branch = self.branch.as_ref().ok_or(Errno::ROFS)?;
        let mut stale = Vec::new();
        let result = branch.change(caller, need, &mut stale, change);
        self.names.report(stale);
        Ok(result?)
    }

    /// Changes a name. One that is missing because it is really a moment is refused as the past.
    fn change_name(
        &self,
        caller: &Caller,
        name: &[u8],
        need: Need,
        change: impl FnMut(&mut annal_branch::Writer) -> annal_rows::Result<()>,
    ) -> Result<()> {
        let is_moment = |errno| {
            matches!(errno, Errno::NOENT | Errno::NAMETOOLONG)
                && self.names.split_moment(name).is_some()
        };
        self.change(caller, need, change)
            .map_err(|errno| if is_moment(errno) { Errno::ROFS } else { errno })
    }

    fn read_rows<T>(
        &self,
        node: NodeId,
        made: Errno,
        mut read: impl FnMut(&View, Ino) -> annal_rows::Result<T>,
    ) -> Result<T> {
        let (view, ino) = self.names.inode_of(node)?.ok_or(made)?;
        self.even_if_deleted(&view, ino, |view| {
            self.volume.db.read(view, |view| read(view, ino))
        })
    }

    /// A writer elsewhere does not know what is open here, and so deletes it. That is then read as
    /// it last was.
    fn even_if_deleted<T>(
        &self,
        view: &View,
        ino: Ino,
        mut read: impl FnMut(&View) -> annal_rows::Result<T>,
    ) -> Result<T> {
        let db = &self.volume.db;
        let result = read(view).map_err(Errno::from);
        if !matches!(result, Err(Errno::NOENT)) || view.until() != NOW || !db.log().is_follower() {
            return result;
        }
        // What was deleted before cannot be open, and a client must not reach it by its number.
        let died = db
            .read(view, |view| view.death(RowKey::inode(ino)))?
            .filter(|died| *died > self.began);
        let last = view.at(died.ok_or(Errno::NOENT)? - 1);
        let inode = last.inode(ino)?;
        // Where history is off, the last rows that were kept are not the last that it had.
        if inode.kind == Kind::Folder
            || (last.may_have_gaps() && last.is_off_inside(inode.home.folder)?)
        {
            return result;
        }
        let result = read(&last);
        db.require_kept(&last)?;
        Ok(result?)
    }

    fn new_node(
        &self,
        caller: &Caller,
        folder: NodeId,
        name: Option<&[u8]>,
        new: &NewNode,
        open: bool,
    ) -> Result<Attributes> {
        let folder = self.changeable(folder)?;
        let (ino, inode) = self.change(caller, Need::Rows, |writer| {
            writer.make(caller, folder, name, new, open)
        })?;
        Ok(inode.attributes(ino.node()))
    }
}

impl FileSystem for Files {
    fn lookup(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<Lookup> {
        let outcome = |lookup: &Lookup| lookup.found.map(|_| 0).ok_or(Errno::NOENT);
        self.traced_as(Call::named("lookup", folder, name), outcome, || {
            Ok(self.names.lookup(caller, folder, name)?)
        })
    }

    fn forget(&self, node: NodeId, lookups: u64) {
        self.names.forget(node, lookups);
    }

    fn attributes(&self, node: NodeId) -> Result<Attributes> {
        self.traced(Call::on("stat", node), || {
            Ok(self.names.attributes(node)?)
        })
    }

    fn set_attributes(
        &self,
        caller: &Caller,
        node: NodeId,
        change: &AttributeChange,
    ) -> Result<Attributes> {
        self.traced(Call::on("attr", node), || {
            let ino = self.changeable(node)?;
            let need = if change.size == Some(0) {
                Need::Nothing
            } else {
                Need::Rows
            };
            Ok(self
                .change(caller, need, |writer| {
                    writer.set_attributes(caller, ino, change)
                })?
                .attributes(node))
        })
    }

    fn read_link(&self, node: NodeId) -> Result<Vec<u8>> {
        self.traced(Call::on("readlink", node), || {
            let inode = self.read_rows(node, Errno::INVAL, View::inode)?;
            match (inode.kind, inode.body) {
                (Kind::Symlink, Body::Inline(target)) => Ok(target),
                _ => Err(Errno::INVAL),
            }
        })
    }

    fn make(
        &self,
        caller: &Caller,
        folder: NodeId,
        name: &[u8],
        new: &NewNode,
    ) -> Result<Attributes> {
        self.traced(
            Call::named(
                if new.kind == Kind::Folder {
                    "mkdir"
                } else {
                    "create"
                },
                folder,
                name,
            ),
            || self.new_node(caller, folder, Some(name), new, false),
        )
    }

    fn create(
        &self,
        caller: &Caller,
        folder: NodeId,
        name: Option<&[u8]>,
        new: &NewNode,
    ) -> Result<Attributes> {
        self.traced(
            Call::named("create", folder, name.unwrap_or_default()),
            || {
                self.new_node(
                    caller,
                    folder,
                    name,
                    &NewNode {
                        kind: Kind::File,
                        ..*new
                    },
                    true,
                )
            },
        )
    }

    fn link(
        &self,
        caller: &Caller,
        node: NodeId,
        folder: NodeId,
        name: &[u8],
    ) -> Result<Attributes> {
        self.traced(Call::named("link", folder, name), || {
            let name = self.name(folder, name)?;
            let ino = self.changeable(node).map_err(|_| Errno::XDEV)?;
            Ok(self
                .change(caller, Need::Rows, |writer| writer.link(caller, ino, &name))?
                .attributes(node))
        })
    }

    fn unlink(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<()> {
        self.traced(Call::named("delete", folder, name), || {
            let entry = self.name(folder, name)?;
            self.change_name(caller, name, Need::Nothing, |writer| {
                writer.remove(caller, &entry, false)
            })
        })
    }

    fn remove_folder(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<()> {
        self.traced(Call::named("rmdir", folder, name), || {
            let entry = self.name(folder, name)?;
            self.change_name(caller, name, Need::Nothing, |writer| {
                writer.remove(caller, &entry, true)
            })
        })
    }

    fn rename(
        &self,
        caller: &Caller,
        from: (NodeId, &[u8]),
        to: (NodeId, &[u8]),
        how: Rename,
    ) -> Result<()> {
        self.traced(Call::named("rename", to.0, to.1), || {
            let source = self.name(from.0, from.1)?;
            let target = self.name(to.0, to.1)?;
            // Replacing what a moment shows is a change to the past, although no entry has that
            // name.
            if self.names.split_moment(to.1).is_some()
                && let Some(shown) = self.lookup(caller, to.0, to.1)?.found
            {
                self.forget(shown.node, 1);
                self.changeable(shown.node)?;
            }
            self.change_name(caller, from.1, Need::Rows, |writer| {
                writer.rename(caller, &source, &target, how)
            })
        })
    }

    fn open(&self, caller: &Caller, node: NodeId, how: Open) -> Result<bool> {
        self.traced(Call::on("open", node), || {
            if how.writing {
                let ino = self.changeable(node)?;
                return self
                    .change(caller, Need::Nothing, |writer| writer.open(ino, how))
                    .map(|()| true);
            }
            let keep = match self.names.node(node)? {
                Node::Base(ino) if self.names.base.until() != NOW => {
                    return Ok(self
                        .names
                        .require_now_on_base(caller, ino, READ)
                        .map(|()| true)?);
                }
                Node::Base(ino) => {
                    let open = |view: &View| match &self.branch {
                        Some(branch) => branch.lock().open(ino, how),
                        None => self.volume.db.read(view, |view| view.inode(ino)).map(drop),
                    };
                    return self
                        .even_if_deleted(&self.names.base, ino, open)
                        .map(|()| true);
                }
                Node::Past(window, ino) => self
                    .names
                    .require_now(caller, &window, ino, READ)
                    .map(|()| true)?,
                Node::Made(window) => self
                    .names
                    .require_listing(caller, &window)
                    .map(|()| false)?,
            };
            let mut windows = self.names.windows.lock();
            windows.open(node);
            Ok(keep && !windows.may_have_gaps(split_node(node).0))
        })
    }

    fn release(&self, node: NodeId, writing: bool) {
        match split_node(node) {
            (0, ino) => {
                if let Some(branch) = &self.branch {
                    branch.lock().release(ino, writing);
                }
            }
            _ => self.names.windows.lock().release(node),
        }
    }

    fn read(&self, node: NodeId, offset: u64, out: &mut [u8]) -> Result<usize> {
        self.traced_as(
            Call::on("read", node),
            |read| Ok(*read as u64),
            || {
                if let Node::Made(window) = self.names.node(node)? {
                    let Target::Stat(text, _) = &window.target else {
                        return Err(Errno::ISDIR);
                    };
                    let mut rest = text.as_bytes().get(offset as usize..).unwrap_or_default();
                    return Ok(std::io::Read::read(&mut rest, out).unwrap_or(0));
                }
                let (view, ino) = self.names.inode_of(node)?.ok_or(Errno::ISDIR)?;
                self.even_if_deleted(&view, ino, |view| {
                    self.readahead.read(view, ino, offset, out)
                })
            },
        )
    }

    fn write(
        &self,
        caller: &Caller,
        node: NodeId,
        offset: u64,
        bytes: &[u8],
        how: Write,
    ) -> Result<()> {
        self.traced_as(
            Call::on("write", node),
            |()| Ok(bytes.len() as u64),
            || {
                let ino = self.changeable(node)?;
                self.change(caller, Need::Content(bytes.len()), |writer| {
                    writer.write(caller, ino, offset, bytes, how)
                })
            },
        )
    }

    fn allocate(
        &self,
        caller: &Caller,
        node: NodeId,
        offset: u64,
        bytes: u64,
        how: Allocate,
    ) -> Result<()> {
        self.traced(Call::on("allocate", node), || {
            let ino = self.changeable(node)?;
            self.change(caller, Need::Rows, |writer| {
                writer.allocate(caller, ino, offset, bytes, how)
            })
        })
    }

    fn seek(&self, node: NodeId, offset: u64, to: Seek) -> Result<u64> {
        self.traced(Call::on("seek", node), || {
            if let Node::Made(_) = self.names.node(node)? {
                let size = Some(self.attributes(node)?.size)
                    .filter(|size| offset < *size)
                    .ok_or(Errno::NXIO)?;
                return Ok(if to == Seek::Data { offset } else { size });
            }
            self.read_rows(node, Errno::INVAL, |view, ino| seek(view, ino, offset, to))
        })
    }

    fn copy(
        &self,
        caller: &Caller,
        from: (NodeId, u64),
        to: (NodeId, u64),
        bytes: u64,
    ) -> Result<u64> {
        self.traced_as(
            Call::on("copy", to.0),
            |copied| Ok(*copied),
            || {
                let target = self.changeable(to.0)?;
                let (view, source) = self.names.inode_of(from.0)?.ok_or(Errno::XDEV)?;
                self.change(caller, Need::Content(0), |writer| {
                    writer.copy(caller, (&view, source, from.1), (target, to.1), bytes)
                })
            },
        )
    }

    fn sync(&self) -> Result<()> {
        self.traced(Call::on("sync", NodeId::ROOT), || {
            let volume = self.volume();
            Ok(volume.db.engine.content.for_a_program(|| volume.sync())?)
        })
    }

    fn sync_node(&self, node: NodeId) -> Result<()> {
        self.traced(Call::on("sync", node), || self.sync())
    }

    fn sync_point(&self) -> Option<SyncPoint> {
        Some(SyncPoint(self.volume.db.engine.position().0))
    }

    fn prepare_sync(&self, node: NodeId) {
        let stream = self
            .branch
            .as_ref()
            .and_then(|branch| branch.stream_of(self.changeable(node).ok()?));
        if let Some(stream) = stream {
            self.volume.db.engine.content.pack_short_tail(stream);
        }
    }

    fn sync_node_to(&self, node: NodeId, SyncPoint(position): SyncPoint) -> Result<()> {
        self.traced(Call::on("sync", node), || {
            let engine = &self.volume.db.engine;
            let synced = engine
                .content
                .for_a_program(|| engine.wait(Position(position)));
            Ok(synced.map_err(annal_rows::Error::from)?)
        })
    }

    fn list(
        &self,
        caller: &Caller,
        folder: NodeId,
        cookie: u64,
        accept: &mut dyn FnMut(Listed) -> bool,
    ) -> Result<()> {
        self.traced(Call::on("list", folder), || {
            let node = self.names.node(folder)?;
            let (number, ino) = split_node(folder);
            let parent = match &node {
                Node::Past(window, _) | Node::Made(window) if ino == window.root() => window.parent,
                _ => join_node(
                    number,
                    self.read_rows(folder, Errno::NOTDIR, View::inode)?
                        .home
                        .folder
                        .max(ROOT),
                ),
            };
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
            if let Node::Made(window) = node {
                return Ok(self
                    .names
                    .list_made(caller, folder, &window, cookie, accept)?);
            }
            let mut lookups = 0;
            let mut cookie = cookie;
            let listed = self.read_rows(folder, Errno::NOTDIR, |view, ino| {
                for row in view.entries(ino, cookie) {
                    let (key, entry) = row?;
                    let attributes = match &node {
                        Node::Past(window, _) => self.names.describe(number, window, entry.ino),
                        _ => view
                            .named_inode(entry.ino)
                            .map(|inode| inode.attributes(entry.ino.node())),
                    };
                    // One damaged inode must not hide its neighbours. Looking it up reports the
                    // error.
                    let name = key.name_after(2);
                    let lookup = attributes.ok().map(|found| Lookup {
                        found: Some(found),
                        cacheable: number == 0,
                    });
                    if !accept(Listed {
                        name,
                        cookie: key.number_at(1),
                        node: join_node(number, entry.ino),
                        kind: entry.kind,
                        lookup,
                    }) {
                        break;
                    }
                    lookups += i64::from(lookup.is_some());
                    cookie = key.number_at(1);
                }
                Ok(())
            });
            self.names.windows.lock().count(number, lookups);
            listed
        })
    }

    fn get_xattr(&self, caller: &Caller, node: NodeId, name: &[u8]) -> Result<Vec<u8>> {
        self.traced(Call::on("getxattr", node), || {
            check_xattr_name(name)?;
            match self.names.node(node)? {
                Node::Past(window, ino) if name.starts_with(b"user.") => {
                    self.names.require_now(caller, &window, ino, READ)?
                }
                Node::Base(ino) if name.starts_with(b"user.") => {
                    self.names.require_now_on_base(caller, ino, READ)?
                }
                _ => {}
            }
            self.read_rows(node, Errno::NODATA, |view, ino| {
                view.find_inode(ino)?
                    .map_or(Ok(None), |inode| view.xattr(ino, &inode, name))
            })?
            // Linux applies no labels on FUSE, and saying so stops `ls -l` from asking about every
            // file.
            .ok_or(if name == b"security.selinux" {
                Errno::OPNOTSUPP
            } else {
                Errno::NODATA
            })
        })
    }

    fn list_xattrs(&self, node: NodeId) -> Result<Vec<Vec<u8>>> {
        self.traced(Call::on("listxattr", node), || {
            let names = self.read_rows(node, Errno::NODATA, |view, ino| {
                view.xattr_names(ino, &view.inode(ino)?)
            });
            if names == Err(Errno::NODATA) {
                Ok(Vec::new())
            } else {
                names
            }
        })
    }

    fn set_xattr(&self, caller: &Caller, node: NodeId, name: &[u8], change: Xattr) -> Result<()> {
        self.traced(Call::on("setxattr", node), || {
            let ino = self.changeable(node)?;
            self.change(caller, Need::Rows, |writer| {
                writer.set_xattr(caller, ino, name, change)
            })
        })
    }

    fn usage(&self) -> Usage {
        let db = &self.volume.db;
        let nodes = db.read_ledger(|ledger| ledger.inodes_on(self.names.base.branch()));
        Usage {
            used_bytes: db.engine.used_bytes(),
            free_bytes: db.engine.free_bytes(),
            nodes,
        }
    }

    fn observe(&self, observer: Observer) {
        assert!(
            self.names.observer.set(observer).is_ok(),
            "a file system has one front end"
        );
    }
}
