//! A branch as a file system: each call goes to the present or to the past.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};

use annal_fs::{
    Allocate, AttributeChange, Attributes, Caller, Errno, FileSystem, Kind, Listed, Lookup, MAX_NAME_BYTES, NewNode,
    NodeId, Observer, Open, Origin, Rename, Result, Seek, Stale, Usage, Write, Xattr,
};
use parking_lot::Mutex;

use crate::Volume;
use crate::engine::Need;
use crate::history::Target;
use crate::past::{DOTS, Node, Past, Windows, join_node, split_node};
use crate::present::acl::READ;
use crate::present::{Writer, check_xattr_name, seek};
use crate::rows::{Body, Ino, MAIN, NOW, Name, RowKey, Seq, View};
use crate::trace::Call;
use crate::watchers::Watcher;

#[derive(Clone, Debug)]
pub struct FilesOptions {
    /// What parts a name from a moment. With none, the past cannot be reached by name.
    pub marker: Option<Vec<u8>>,
    pub read_only: bool,
    /// The branch to show, if it is not the first.
    pub branch: Option<String>,
    /// A moment to show in place of the present, as it is written after the marker.
    pub at: Option<String>,
    /// Where the root appears on this machine, if it does.
    pub mount_point: Option<PathBuf>,
    /// For a client, what it takes for the root. Its node numbers of the past are unlikely to be an earlier one's.
    pub served_root: Option<NodeId>,
    /// For the holder of a token, the first moment that they may see.
    pub past_starts: u64,
}

impl Default for FilesOptions {
    fn default() -> Self {
        Self {
            marker: Some(b"@@".to_vec()),
            read_only: false,
            branch: None,
            at: None,
            mount_point: None,
            served_root: None,
            past_starts: 0,
        }
    }
}

pub struct Files {
    pub(crate) past: Arc<Past>,
    /// The newest moment when it was made.
    began: Seq,
}

impl Files {
    pub fn new(volume: Arc<Volume>, options: FilesOptions) -> crate::Result<Self> {
        let branch = volume.catalog.read().require_branch(options.branch.as_deref().unwrap_or("main"))?;
        let present = volume.present_of(branch);
        let (base, _base_held) = match &options.at {
            Some(moment) => volume.freeze(&volume.moment(&present, moment)?)?,
            None => volume.hold(&present).map(|hold| (present, hold))?,
        };
        let windows = Mutex::new(match options.served_root.is_some() {
            true => Windows::for_client(u32::from_le_bytes(volume.log().env().random())),
            false => Windows::new(volume.memory_bytes / 32),
        });
        let past = Arc::new(Past { base, _base_held, volume, options, windows, observer: OnceLock::new() });
        let mut watchers = past.volume.watchers.lock();
        past.volume.require_kept(&past.base)?; // The branch may have been deleted meanwhile.
        let watcher: Weak<Past> = Arc::downgrade(&past);
        watchers.add(
            past.options.at.is_none().then_some(branch),
            past.options.mount_point.is_some() || past.options.served_root.is_some(),
            watcher,
        );
        drop(watchers);
        Ok(Self { began: past.volume.moment_now(), past })
    }

    /// For when its front end has ended, although something may still refer to it.
    pub fn detach(&self) {
        let watcher: Weak<Past> = Arc::downgrade(&self.past);
        self.volume().watchers.lock().remove(&(watcher as Weak<dyn Watcher>));
    }

    pub fn marker(&self) -> Option<&[u8]> {
        self.past.options.marker.as_deref()
    }

    /// Whether both show the present of one branch.
    pub fn shares_branch_with(&self, other: &Self) -> bool {
        self.past.base.until() == NOW && self.past.base.layers == other.past.base.layers
    }

    pub fn volume(&self) -> &Arc<Volume> {
        &self.past.volume
    }

    /// The inode of a node that may be changed.
    fn changeable(&self, node: NodeId) -> Result<Ino> {
        let (window, ino) = split_node(node);
        if window == 0 && !self.past.options.read_only && self.past.base.until() == NOW {
            Ok(ino)
        } else {
            Err(Errno::ROFS)
        }
    }

    fn name(&self, folder: NodeId, name: &[u8]) -> Result<Name> {
        Ok(Name::new(self.changeable(folder)?, name))
    }

    fn change<T>(
        &self,
        caller: &Caller,
        need: Need,
        mut change: impl FnMut(&mut Writer) -> crate::Result<T>,
    ) -> Result<T> {
        let (volume, mut stale) = (self.volume(), Vec::new());
        volume.engine.admit(volume, need)?;
        let result = volume.locked(
            || volume.lock(&self.past.base),
            |writer| {
                // A copy of an ended mount can live on in another namespace, while its branch is deleted.
                if self.past.base.branch() != MAIN {
                    volume.require_kept(&self.past.base)?;
                }
                if volume.hush.get().is_none() {
                    writer.state.lapse_sessions();
                }
                writer.behind = caller.behind;
                let result = change(writer).inspect(|_| writer.receipt());
                stale.append(&mut writer.stale);
                result
            },
        );
        self.report(stale);
        Ok(result?)
    }

    fn report(&self, stale: Vec<Stale>) {
        self.past.observer.get().inspect(|observer| stale.into_iter().for_each(|stale| observer(stale, Origin::Call)));
    }

    /// Changes a name. One that is missing because it is really a moment is refused as the past.
    fn change_name(
        &self,
        caller: &Caller,
        name: &[u8],
        need: Need,
        change: impl FnMut(&mut Writer) -> crate::Result<()>,
    ) -> Result<()> {
        let is_moment =
            |errno| matches!(errno, Errno::NOENT | Errno::NAMETOOLONG) && self.past.split_moment(name).is_some();
        self.change(caller, need, change).map_err(|errno| if is_moment(errno) { Errno::ROFS } else { errno })
    }

    fn read_rows<T>(
        &self,
        node: NodeId,
        made: Errno,
        mut read: impl FnMut(&View, Ino) -> crate::Result<T>,
    ) -> Result<T> {
        let (view, ino) = self.past.inode_of(node)?.ok_or(made)?;
        self.even_if_deleted(&view, ino, |view| self.volume().read_locked(|| read(view, ino)))
    }

    /// A writer elsewhere does not know what is open here, and so deletes it. That is then read as it last was.
    fn even_if_deleted<T>(&self, view: &View, ino: Ino, mut read: impl FnMut(&View) -> crate::Result<T>) -> Result<T> {
        let volume = self.volume();
        let result = read(view).map_err(Errno::from);
        if !matches!(result, Err(Errno::NOENT)) || view.until() != NOW || volume.log().epoch() != 0 {
            return result;
        }
        // What was deleted before cannot be open, and a client must not reach it by its number.
        let died = volume.read_locked(|| view.death(RowKey::inode(ino)))?.filter(|died| *died > self.began);
        let last = view.at(died.ok_or(Errno::NOENT)? - 1);
        let inode = last.inode(ino)?;
        // Where history is off, the last rows that were kept are not the last that it had.
        if inode.kind == Kind::Folder || (last.may_have_gaps() && last.is_off_inside(inode.home.folder)?) {
            return result;
        }
        let result = read(&last);
        volume.require_kept(&last)?;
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
        let (ino, inode) = self.change(caller, Need::Rows, |writer| writer.make(caller, folder, name, new, open))?;
        Ok(inode.attributes(NodeId(ino)))
    }

    fn lookup_present(&self, folder: Ino, name: &[u8]) -> crate::Result<Option<Attributes>> {
        let view = &self.past.base;
        self.volume().read_locked(|| {
            view.entry(folder, name)?
                .map(|entry| Ok(view.named_inode(entry.ino)?.attributes(NodeId(entry.ino))))
                .transpose()
        })
    }
}

impl FileSystem for Files {
    fn lookup(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<Lookup> {
        let outcome = |lookup: &Lookup| lookup.found.map(|_| 0).ok_or(Errno::NOENT);
        self.traced_as(Call::named("lookup", folder, name), outcome, || {
            let ((window, ino), has_moment) = (split_node(folder), self.past.split_moment(name).is_some());
            if window == 0 && name.len() <= MAX_NAME_BYTES {
                self.past.node(folder)?;
                let found = self.volume().reading(|| self.lookup_present(ino, name))?;
                if found.is_some() || !has_moment {
                    return Ok(Lookup { found, cacheable: true });
                }
            }
            let found = match self.past.lookup(caller, folder, name).map_err(Errno::from) {
                Err(Errno::NOENT) if name.len() > MAX_NAME_BYTES => return Err(Errno::NAMETOOLONG),
                Err(Errno::NOENT) => None,
                found => Some(found?),
            };
            let now = self.volume().engine.log.env().steady();
            let surplus = self.past.windows.lock().surplus(now, self.past.options.mount_point.as_deref());
            self.report(surplus);
            Ok(Lookup { found, cacheable: false })
        })
    }

    fn forget(&self, node: NodeId, lookups: u64) {
        if let (window @ 1.., _) = split_node(node) {
            self.past.windows.lock().count(window, -(lookups as i64));
        }
    }

    fn attributes(&self, node: NodeId) -> Result<Attributes> {
        self.traced(Call::on("stat", node), || {
            match self.past.node(node)? {
                Node::Base(ino) => match self.past.base.find_inode(ino)? {
                    Some(inode) => Ok(inode.attributes(node)),
                    // The kernel can hold a deleted node without having it open: a working directory, or a pipe.
                    None => Ok(Attributes {
                        links: 0,
                        ..self.past.base.last_inode(ino)?.ok_or(Errno::NOENT)?.attributes(node)
                    }),
                },
                Node::Past(window, _) | Node::Made(window) => {
                    Ok(self.past.describe(split_node(node).0, &window, split_node(node).1)?)
                }
            }
        })
    }

    fn set_attributes(&self, caller: &Caller, node: NodeId, change: &AttributeChange) -> Result<Attributes> {
        self.traced(Call::on("attr", node), || {
            let (ino, need) = (self.changeable(node)?, if change.size == Some(0) { Need::Nothing } else { Need::Rows });
            Ok(self.change(caller, need, |writer| writer.set_attributes(caller, ino, change))?.attributes(node))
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

    fn make(&self, caller: &Caller, folder: NodeId, name: &[u8], new: &NewNode) -> Result<Attributes> {
        self.traced(Call::named(if new.kind == Kind::Folder { "mkdir" } else { "create" }, folder, name), || {
            self.new_node(caller, folder, Some(name), new, false)
        })
    }

    fn create(&self, caller: &Caller, folder: NodeId, name: Option<&[u8]>, new: &NewNode) -> Result<Attributes> {
        self.traced(Call::named("create", folder, name.unwrap_or_default()), || {
            self.new_node(caller, folder, name, &NewNode { kind: Kind::File, ..*new }, true)
        })
    }

    fn link(&self, caller: &Caller, node: NodeId, folder: NodeId, name: &[u8]) -> Result<Attributes> {
        self.traced(Call::named("link", folder, name), || {
            let (name, ino) = (self.name(folder, name)?, self.changeable(node).map_err(|_| Errno::XDEV)?);
            Ok(self.change(caller, Need::Rows, |writer| writer.link(caller, ino, &name))?.attributes(node))
        })
    }

    fn unlink(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<()> {
        self.traced(Call::named("delete", folder, name), || {
            let entry = self.name(folder, name)?;
            self.change_name(caller, name, Need::Nothing, |writer| writer.remove(caller, &entry, false))
        })
    }

    fn remove_folder(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<()> {
        self.traced(Call::named("rmdir", folder, name), || {
            let entry = self.name(folder, name)?;
            self.change_name(caller, name, Need::Nothing, |writer| writer.remove(caller, &entry, true))
        })
    }

    fn rename(&self, caller: &Caller, from: (NodeId, &[u8]), to: (NodeId, &[u8]), how: Rename) -> Result<()> {
        self.traced(Call::named("rename", to.0, to.1), || {
            let (source, target) = (self.name(from.0, from.1)?, self.name(to.0, to.1)?);
            // Replacing what a moment shows is a change to the past, although no entry has that name.
            if self.past.split_moment(to.1).is_some()
                && let Some(shown) = self.lookup(caller, to.0, to.1)?.found
            {
                self.forget(shown.node, 1);
                self.changeable(shown.node)?;
            }
            self.change_name(caller, from.1, Need::Rows, |writer| writer.rename(caller, &source, &target, how))
        })
    }

    fn open(&self, caller: &Caller, node: NodeId, how: Open) -> Result<bool> {
        self.traced(Call::on("open", node), || {
            if how.writing {
                let ino = self.changeable(node)?;
                return self.change(caller, Need::Nothing, |writer| writer.open(ino, how)).map(|()| true);
            }
            let keep = match self.past.node(node)? {
                Node::Base(ino) if self.past.base.until() != NOW => {
                    return Ok(self.past.require_now_on_base(caller, ino, READ).map(|()| true)?);
                }
                Node::Base(ino) => {
                    let open = |view: &View| match view.until() {
                        NOW => self.volume().lock(view).open(ino, how),
                        _ => Ok(()),
                    };
                    return self.even_if_deleted(&self.past.base, ino, open).map(|()| true);
                }
                Node::Past(window, ino) => self.past.require_now(caller, &window, ino, READ).map(|()| true)?,
                Node::Made(window) => self.past.require_listing(caller, &window).map(|()| false)?,
            };
            let mut windows = self.past.windows.lock();
            windows.open(node);
            Ok(keep && !windows.may_have_gaps(split_node(node).0))
        })
    }

    fn release(&self, node: NodeId, writing: bool) {
        match split_node(node) {
            (0, _) if self.past.base.until() != NOW => {}
            (0, ino) => self.volume().lock(&self.past.base).release(ino, writing),
            _ => self.past.windows.lock().release(node),
        }
    }

    fn read(&self, node: NodeId, offset: u64, out: &mut [u8]) -> Result<usize> {
        self.traced_as(
            Call::on("read", node),
            |read| Ok(*read as u64),
            || {
                if let Node::Made(window) = self.past.node(node)? {
                    let Target::Stat(text, _) = &window.target else { return Err(Errno::ISDIR) };
                    let mut rest = text.as_bytes().get(offset as usize..).unwrap_or_default();
                    return Ok(std::io::Read::read(&mut rest, out).unwrap_or(0));
                }
                let (volume, (view, ino)) = (self.volume(), self.past.inode_of(node)?.ok_or(Errno::ISDIR)?);
                self.even_if_deleted(&view, ino, |view| volume.read_and_look_ahead(view, ino, offset, out))
            },
        )
    }

    fn write(&self, caller: &Caller, node: NodeId, offset: u64, bytes: &[u8], how: Write) -> Result<()> {
        self.traced_as(
            Call::on("write", node),
            |()| Ok(bytes.len() as u64),
            || {
                let ino = self.changeable(node)?;
                self.change(caller, Need::Content(bytes.len()), |writer| writer.write(caller, ino, offset, bytes, how))
            },
        )
    }

    fn allocate(&self, caller: &Caller, node: NodeId, offset: u64, bytes: u64, how: Allocate) -> Result<()> {
        self.traced(Call::on("allocate", node), || {
            let ino = self.changeable(node)?;
            self.change(caller, Need::Rows, |writer| writer.allocate(caller, ino, offset, bytes, how))
        })
    }

    fn seek(&self, node: NodeId, offset: u64, to: Seek) -> Result<u64> {
        self.traced(Call::on("seek", node), || {
            if let Node::Made(_) = self.past.node(node)? {
                let size = Some(self.attributes(node)?.size).filter(|size| offset < *size).ok_or(Errno::NXIO)?;
                return Ok(if to == Seek::Data { offset } else { size });
            }
            self.read_rows(node, Errno::INVAL, |view, ino| seek(view, ino, offset, to))
        })
    }

    fn copy(&self, caller: &Caller, from: (NodeId, u64), to: (NodeId, u64), bytes: u64) -> Result<u64> {
        self.traced_as(
            Call::on("copy", to.0),
            |copied| Ok(*copied),
            || {
                let (target, (view, source)) =
                    (self.changeable(to.0)?, self.past.inode_of(from.0)?.ok_or(Errno::XDEV)?);
                self.change(caller, Need::Content(0), |writer| {
                    writer.copy(caller, (&view, source, from.1), (target, to.1), bytes)
                })
            },
        )
    }

    fn sync(&self) -> Result<()> {
        self.traced(Call::on("sync", NodeId::ROOT), || Ok(self.volume().sync()?))
    }

    fn sync_node(&self, node: NodeId) -> Result<()> {
        self.traced(Call::on("sync", node), || self.sync())
    }

    fn list(&self, caller: &Caller, folder: NodeId, cookie: u64, accept: &mut dyn FnMut(Listed) -> bool) -> Result<()> {
        self.traced(Call::on("list", folder), || {
            let (node, (number, ino)) = (self.past.node(folder)?, split_node(folder));
            let parent = match &node {
                Node::Past(window, _) | Node::Made(window) if ino == window.root() => window.parent,
                _ => join_node(number, self.read_rows(folder, Errno::NOTDIR, View::inode)?.home.folder.max(1)),
            };
            for (cookie, name, node) in
                [(1, &b"."[..], folder), (DOTS, b"..", parent)].into_iter().skip(cookie.min(DOTS) as usize)
            {
                if !accept(Listed { name, cookie, node, kind: Kind::Folder, lookup: None }) {
                    return Ok(());
                }
            }
            if let Node::Made(window) = node {
                return Ok(self.past.list_made(caller, folder, &window, cookie, accept)?);
            }
            let (mut lookups, mut cookie) = (0, cookie);
            let listed = self.read_rows(folder, Errno::NOTDIR, |view, ino| {
                for row in view.entries(ino, cookie) {
                    let (key, entry) = row?;
                    let attributes = match &node {
                        Node::Past(window, _) => self.past.describe(number, window, entry.ino),
                        _ => view.named_inode(entry.ino).map(|inode| inode.attributes(NodeId(entry.ino))),
                    };
                    // One damaged inode must not hide its neighbours. Looking it up reports the error.
                    let (name, lookup) = (
                        key.name_after(2),
                        attributes.ok().map(|found| Lookup { found: Some(found), cacheable: number == 0 }),
                    );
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
            self.past.windows.lock().count(number, lookups);
            listed
        })
    }

    fn get_xattr(&self, caller: &Caller, node: NodeId, name: &[u8]) -> Result<Vec<u8>> {
        self.traced(Call::on("getxattr", node), || {
            check_xattr_name(name)?;
            match self.past.node(node)? {
                Node::Past(window, ino) if name.starts_with(b"user.") => {
                    self.past.require_now(caller, &window, ino, READ)?
                }
                Node::Base(ino) if name.starts_with(b"user.") => self.past.require_now_on_base(caller, ino, READ)?,
                _ => {}
            }
            self.read_rows(node, Errno::NODATA, |view, ino| {
                view.find_inode(ino)?.map_or(Ok(None), |inode| view.xattr(ino, &inode, name))
            })?
            // Linux applies no labels on FUSE, and saying so stops `ls -l` from asking about every file.
            .ok_or(if name == b"security.selinux" { Errno::OPNOTSUPP } else { Errno::NODATA })
        })
    }

    fn list_xattrs(&self, node: NodeId) -> Result<Vec<Vec<u8>>> {
        self.traced(Call::on("listxattr", node), || {
            let names = self.read_rows(node, Errno::NODATA, |view, ino| view.xattr_names(ino, &view.inode(ino)?));
            if names == Err(Errno::NODATA) { Ok(Vec::new()) } else { names }
        })
    }

    fn set_xattr(&self, caller: &Caller, node: NodeId, name: &[u8], change: Xattr) -> Result<()> {
        self.traced(Call::on("setxattr", node), || {
            let ino = self.changeable(node)?;
            self.change(caller, Need::Rows, |writer| writer.set_xattr(caller, ino, name, change))
        })
    }

    fn usage(&self) -> Usage {
        let volume = self.volume();
        let nodes = volume
            .state
            .try_lock_for(std::time::Duration::from_millis(100))
            .map_or(0, |state| state.inodes_on(self.past.base.branch()));
        Usage { used_bytes: volume.engine.used_bytes(), free_bytes: volume.engine.free_bytes(), nodes }
    }

    fn observe(&self, observer: Observer) {
        assert!(self.past.observer.set(observer).is_ok(), "a file system has one front end");
    }
}
