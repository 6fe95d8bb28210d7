//! A mount with pinned folders as a file system.

use std::sync::atomic::Ordering;
use std::time::Duration;

use annal_fs::{
    Allocate, AttributeChange, Attributes, Caller, Errno, FileSystem, Kind, Listed, Lock, LockKind,
    Lookup, NewNode, NodeId, Observer, Open, Rename, Result, Seek, Usage, Write, Xattr,
};
use annal_replica::Access;

use crate::pins::{Local, Pins};
use crate::routing::{Place, access, in_replica, inward, may_restrict, outward, require_writable};

const LOCK_WAITS_FOR: Duration = Duration::from_secs(1);

/// Whether the server is away, or no longer lets this user in.
fn is_shut_out<T>(result: &Result<T>) -> bool {
    matches!(result, Err(Errno::IO | Errno::ACCESS))
}

impl Local {
    /// What has a name, without counting as a lookup.
    fn peek(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<Option<Attributes>> {
        let found = self.files.lookup(caller, folder, name)?.found;
        Ok(found.inspect(|found| self.files.forget(found.node, 1)))
    }

    /// The server would refuse it, and the changes after it could then never be sent.
    fn require_removable(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<()> {
        self.peek(caller, folder, name)?
            .map_or(Ok(()), |found| require_writable(&found))
    }

    /// As at the server, a move must not make its mover an owner. `mv` then copies.
    fn require_movable(
        &self,
        caller: &Caller,
        (folder, name): (NodeId, &[u8]),
        target: &Attributes,
    ) -> Result<()> {
        let gains = |moved: Attributes| {
            let is_creator = moved.kind != Kind::Folder && moved.uid == 0;
            let is_linked = moved.kind != Kind::Folder && moved.links > 1;
            (access(target) == Access::Owned || is_linked)
                && access(&moved) != Access::Owned
                && !is_creator
        };
        if self.peek(caller, folder, name)?.is_some_and(gains) {
            Err(Errno::XDEV)
        } else {
            Ok(())
        }
    }

    fn require_makeable(&self, new: &NewNode) -> Result<()> {
        if matches!(new.kind, Kind::BlockDevice | Kind::CharacterDevice) {
            Err(Errno::PERM)
        } else if self.replica.has_numbers() {
            Ok(())
        } else {
            Err(Errno::NOSPC)
        }
    }
}

impl Pins {
    fn has_marker(&self, name: &[u8]) -> bool {
        let marker = self
            .address
            .view
            .marker
            .as_ref()
            .filter(|marker| !marker.is_empty());
        marker.is_some_and(|marker| name.windows(marker.len()).any(|part| part == &marker[..]))
    }

    fn look_up_here(
        &self,
        local: &Local,
        caller: &Caller,
        folder: NodeId,
        name: &[u8],
    ) -> Result<Lookup> {
        let lookup = local
            .files
            .lookup(&in_replica(caller), inward(folder), name)?;
        let found = match lookup.found {
            Some(stub) if !stub.node.is_past() && access(&stub) == Access::Stub => {
                Some(self.attributes(stub.node)?)
            }
            found => found.map(|found| self.shown(found)),
        };
        Ok(Lookup { found, ..lookup })
    }

    /// The server has all of the past, and the replica only what it has seen lately.
    fn look_up_moment(
        &self,
        local: &Local,
        caller: &Caller,
        folder: NodeId,
        name: &[u8],
    ) -> Result<Lookup> {
        let entry = local.peek(&in_replica(caller), folder, name).ok().flatten();
        if entry.is_none_or(|entry| entry.node.is_past()) && self.await_push() {
            match self.impatient.lookup(caller, folder, name) {
                Ok(Lookup {
                    found: Some(found), ..
                }) if !found.node.is_past() => {}
                Err(Errno::IO) => {}
                lookup => {
                    return lookup.map(|lookup| Lookup {
                        cacheable: false,
                        ..lookup
                    });
                }
            }
        }
        self.look_up_here(local, caller, folder, name)
    }

    /// A pinned folder cannot be removed through the server, which does not know what it holds here.
    fn require_unpinned(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<()> {
        match self.place(folder)? {
            Place::Stub(local, _) => match local.peek(&in_replica(caller), folder, name)? {
                Some(found) if access(&found) != Access::Stub => Err(Errno::BUSY),
                _ => Ok(()),
            },
            _ => Ok(()),
        }
    }

    fn is_here(&self, node: NodeId) -> Result<bool> {
        Ok(matches!(self.place(node)?, Place::Here(..)))
    }

    fn require_side(&self, node: NodeId, is_here: bool) -> Result<()> {
        if self.is_here(node)? == is_here {
            Ok(())
        } else {
            Err(Errno::XDEV)
        }
    }

    fn list_here(
        &self,
        local: &Local,
        caller: &Caller,
        (folder, cookie): (NodeId, u64),
        accept: &mut dyn FnMut(Listed) -> bool,
    ) -> Result<()> {
        local
            .files
            .list(&in_replica(caller), inward(folder), cookie, &mut |listed| {
                let is_stub =
                    |found: Attributes| !found.node.is_past() && access(&found) == Access::Stub;
                let lookup = listed
                    .lookup
                    .filter(|lookup| !lookup.found.is_some_and(is_stub));
                accept(Listed {
                    node: outward(listed.node),
                    lookup: lookup.map(|lookup| Lookup {
                        found: lookup.found.map(|found| self.shown(found)),
                        ..lookup
                    }),
                    ..listed
                })
            })
    }

    /// They hold on this machine only. Nobody else can have one on its copy of a file.
    fn lock_here(&self, node: NodeId, lock: Lock, wait: bool) -> Result<()> {
        let mut locks = self.locks.lock();
        let is_blocked =
            |locks: &mut annal_wire::Locks| locks.in_the_way(node, (), &lock).is_some();
        // As on Linux, or two who had it shared would wait for each other.
        if lock.is_flock && is_blocked(&mut locks) {
            locks.set(
                node,
                (),
                Lock {
                    kind: LockKind::Unlocked,
                    ..lock
                },
            );
            self.unlocked.notify_all();
        }
        if wait {
            self.unlocked
                .wait_while_for(&mut locks, is_blocked, LOCK_WAITS_FOR);
        }
        if is_blocked(&mut locks) {
            return Err(Errno::AGAIN);
        }
        locks.set(node, (), lock);
        self.unlocked.notify_all();
        Ok(())
    }

    fn sync_here(&self, local: &Local) -> Result<()> {
        local.files.sync()?;
        self.await_push();
        Ok(())
    }
}

impl FileSystem for Pins {
    fn lookup(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<Lookup> {
        match self.place(folder)? {
            Place::Here(local, _) if !folder.is_past() && self.has_marker(name) => {
                self.look_up_moment(&local, caller, folder, name)
            }
            Place::Here(_, own)
                if access(&own) == Access::Stub && own.kind == Kind::Folder && own.size == 0 =>
            {
                Err(Errno::ACCESS)
            }
            Place::Here(local, _) => self.look_up_here(&local, caller, folder, name),
            Place::Stub(local, _) => {
                if self.has_marker(name) {
                    self.await_push();
                }
                let lookup = self.impatient.lookup(caller, folder, name);
                if is_shut_out(&lookup)
                    && let Ok(own @ Lookup { found: Some(_), .. }) =
                        self.look_up_here(&local, caller, folder, name)
                {
                    return Ok(own);
                }
                self.corrected(lookup?)
            }
            place => self.corrected(self.server_for(&place).lookup(caller, folder, name)?),
        }
    }

    fn forget(&self, node: NodeId, lookups: u64) {
        if inward(node) == node {
            self.remote.forget(node, lookups);
        } else if let Some(local) = self.local() {
            local.files.forget(inward(node), lookups);
        }
    }

    fn attributes(&self, node: NodeId) -> Result<Attributes> {
        match self.place(node)? {
            Place::Here(_, own) => Ok(self.shown(own)),
            Place::Stub(_, own) => {
                let attributes = self.impatient.attributes(node);
                if is_shut_out(&attributes) {
                    Ok(self.shown(own))
                } else {
                    attributes
                }
            }
            Place::Gone(last) => self.impatient.attributes(node).or(Ok(self.shown(last))),
            Place::Server => self.remote.attributes(node),
        }
    }

    fn set_attributes(
        &self,
        caller: &Caller,
        node: NodeId,
        change: &AttributeChange,
    ) -> Result<Attributes> {
        let unowned = AttributeChange {
            uid: None,
            gid: None,
            ..*change
        };
        let is_private = |mode: u16| mode & 0o077 == 0;
        let here = |local: &Local, caller: &Caller| {
            if change.mode.is_some_and(is_private) {
                let old = local.files.attributes(node)?;
                // It would be closed to all but its maker, and later changes to it would be refused.
                if !is_private(old.mode) && old.uid != 0 {
                    return Err(Errno::PERM);
                }
            }
            Ok(self.shown(local.files.set_attributes(caller, node, &unowned)?))
        };
        self.changing(caller, node, here, |remote| {
            remote.set_attributes(caller, node, change)
        })
    }

    fn read_link(&self, node: NodeId) -> Result<Vec<u8>> {
        self.reading(
            node,
            |local, node| local.files.read_link(node),
            |remote| remote.read_link(node),
        )
    }

    fn make(
        &self,
        caller: &Caller,
        folder: NodeId,
        name: &[u8],
        new: &NewNode,
    ) -> Result<Attributes> {
        let here = |local: &Local, caller: &Caller| {
            local.require_makeable(new)?;
            Ok(self.shown(local.files.make(caller, folder, name, new)?))
        };
        self.changing(caller, folder, here, |remote| {
            remote.make(caller, folder, name, new)
        })
    }

    fn create(
        &self,
        caller: &Caller,
        folder: NodeId,
        name: Option<&[u8]>,
        new: &NewNode,
    ) -> Result<Attributes> {
        let here = |local: &Local, caller: &Caller| {
            local.require_makeable(new)?;
            let made = local.files.create(caller, folder, name, new)?;
            self.note_open(made.node, true, true);
            Ok(self.shown(made))
        };
        self.changing(caller, folder, here, |remote| {
            let made = remote.create(caller, folder, name, new)?;
            self.note_open(made.node, false, true);
            Ok(made)
        })
    }

    fn link(
        &self,
        caller: &Caller,
        node: NodeId,
        folder: NodeId,
        name: &[u8],
    ) -> Result<Attributes> {
        let here = |local: &Local, caller: &Caller| {
            let Place::Here(_, own) = self.place(node)? else {
                return Err(Errno::XDEV);
            };
            require_writable(&own)
                .map_err(|errno| if node.is_past() { Errno::XDEV } else { errno })?;
            if !may_restrict(&own)
                && local
                    .files
                    .describe(node)?
                    .is_none_or(|file| file.parent != folder)
            {
                return Err(Errno::PERM);
            }
            Ok(self.shown(local.files.link(caller, node, folder, name)?))
        };
        self.changing(caller, folder, here, |remote| {
            self.require_side(node, false)?;
            remote.link(caller, node, folder, name)
        })
    }

    fn unlink(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<()> {
        let here = |local: &Local, caller: &Caller| {
            local.require_removable(caller, folder, name)?;
            local.files.unlink(caller, folder, name)
        };
        self.changing(caller, folder, here, |remote| {
            remote.unlink(caller, folder, name)
        })
    }

    fn remove_folder(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<()> {
        let here = |local: &Local, caller: &Caller| {
            local.require_removable(caller, folder, name)?;
            local.files.remove_folder(caller, folder, name)
        };
        self.changing(caller, folder, here, |remote| {
            self.require_unpinned(caller, folder, name)?;
            remote.remove_folder(caller, folder, name)
        })
    }

    fn rename(
        &self,
        caller: &Caller,
        from: (NodeId, &[u8]),
        to: (NodeId, &[u8]),
        how: Rename,
    ) -> Result<()> {
        let here = |local: &Local, caller: &Caller| {
            let Place::Here(_, target) = self.place(to.0)? else {
                return Err(Errno::XDEV);
            };
            require_writable(&target)?;
            local.require_removable(caller, from.0, from.1)?;
            local.require_removable(caller, to.0, to.1)?;
            if from.0 != to.0 {
                local.require_movable(caller, from, &target)?;
            }
            if from.0 != to.0 && how == Rename::Exchange {
                local.require_movable(caller, to, &local.files.attributes(from.0)?)?;
            }
            local.files.rename(caller, from, to, how)
        };
        self.changing(caller, from.0, here, |remote| {
            self.require_side(to.0, false)?;
            self.require_unpinned(caller, to.0, to.1)?;
            remote.rename(caller, from, to, how)
        })
    }

    fn open(&self, caller: &Caller, node: NodeId, how: Open) -> Result<bool> {
        let mut place = self.place(node)?;
        let mut _inside = None;
        if how.writing && !matches!(place, Place::Here(..)) {
            _inside = Some(self.barrier.enter());
            place = self.place(node)?;
        }
        match place {
            // In the past, a file that the user may not read would seem empty.
            Place::Here(_, own) if access(&own) == Access::Stub && own.size == 0 => {
                Err(Errno::ACCESS)
            }
            Place::Here(local, own) => {
                if how.writing {
                    require_writable(&own)?;
                }
                let keeps = local.files.open(&in_replica(caller), inward(node), how)?;
                self.note_open(node, true, how.writing);
                Ok(keeps && self.stale_pages.load(Ordering::Acquire) == 0)
            }
            place => match (self.server_for(&place).open(caller, node, how), &place) {
                (Err(Errno::IO), Place::Stub(_, own)) if own.kind == Kind::Folder => Ok(false),
                (opened, _) => {
                    let keeps = opened?;
                    self.note_open(node, false, how.writing);
                    Ok(keeps && self.stale_pages.load(Ordering::Acquire) == 0)
                }
            },
        }
    }

    fn release(&self, node: NodeId, writing: bool) {
        self.close_handle(node, writing);
    }

    fn read(&self, node: NodeId, offset: u64, out: &mut [u8]) -> Result<usize> {
        match self.place(node)? {
            Place::Here(local, _) => local.files.read(inward(node), offset, out),
            place => self.server_for(&place).read(node, offset, out),
        }
    }

    fn write(
        &self,
        caller: &Caller,
        node: NodeId,
        offset: u64,
        bytes: &[u8],
        how: Write,
    ) -> Result<()> {
        self.changing(
            caller,
            node,
            |local, caller| local.files.write(caller, node, offset, bytes, how),
            |remote| remote.write(caller, node, offset, bytes, how),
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
        self.changing(
            caller,
            node,
            |local, caller| local.files.allocate(caller, node, offset, bytes, how),
            |remote| remote.allocate(caller, node, offset, bytes, how),
        )
    }

    fn seek(&self, node: NodeId, offset: u64, to: Seek) -> Result<u64> {
        self.reading(
            node,
            |local, node| local.files.seek(node, offset, to),
            |remote| remote.seek(node, offset, to),
        )
    }

    fn copy(
        &self,
        caller: &Caller,
        from: (NodeId, u64),
        to: (NodeId, u64),
        bytes: u64,
    ) -> Result<u64> {
        let here = |local: &Local, caller: &Caller| {
            self.require_side(from.0, true)?;
            local
                .files
                .copy(caller, (inward(from.0), from.1), to, bytes)
        };
        self.changing(caller, to.0, here, |remote| {
            self.require_side(from.0, false)?;
            remote.copy(caller, from, to, bytes)
        })
    }

    fn sync(&self) -> Result<()> {
        if let Some(local) = self.local() {
            self.sync_here(&local)?;
        }
        self.remote.sync()
    }

    fn sync_node(&self, node: NodeId) -> Result<()> {
        match self.place(node)? {
            Place::Here(local, _) => self.sync_here(&local),
            // `syncfs` comes as a sync of the root.
            Place::Stub(local, _) => self
                .sync_here(&local)
                .and_then(|()| self.remote.sync_node(node)),
            _ => self.remote.sync_node(node),
        }
    }

    fn lock(&self, node: NodeId, lock: Lock, wait: bool) -> Result<()> {
        // It may have been taken before the file changed sides.
        if lock.kind == LockKind::Unlocked {
            self.lock_here(node, lock, false)?;
            return self.remote.lock(node, lock, false);
        }
        self.reading(
            node,
            |_, _| self.lock_here(node, lock, wait),
            |remote| remote.lock(node, lock, wait),
        )
    }

    fn test_lock(&self, node: NodeId, lock: Lock) -> Result<Option<Lock>> {
        let here = |_: &Local, _| {
            Ok(self
                .locks
                .lock()
                .in_the_way(node, (), &lock)
                .map(|((), held)| held))
        };
        self.reading(node, here, |remote| remote.test_lock(node, lock))
    }

    fn list(
        &self,
        caller: &Caller,
        folder: NodeId,
        cookie: u64,
        accept: &mut dyn FnMut(Listed) -> bool,
    ) -> Result<()> {
        let place = self.place(folder)?;
        if let Place::Here(local, _) = &place {
            return self.list_here(local, caller, (folder, cookie), accept);
        }
        let mut has_listed = false;
        let listed = self
            .server_for(&place)
            .list(caller, folder, cookie, &mut |listed| {
                has_listed = true;
                let lookup = listed.lookup.and_then(|lookup| self.corrected(lookup).ok());
                accept(Listed { lookup, ..listed })
            });
        // The ways to pinned folders are listed, and the error then says that there is more.
        if let (Err(Errno::IO), Place::Stub(local, _), false) = (&listed, &place, has_listed) {
            self.list_here(local, caller, (folder, cookie), &mut |listed| {
                has_listed = true;
                accept(listed)
            })?;
            return if has_listed { Ok(()) } else { listed };
        }
        listed
    }

    fn get_xattr(&self, caller: &Caller, node: NodeId, name: &[u8]) -> Result<Vec<u8>> {
        match self.place(node)? {
            Place::Here(local, _) => local
                .files
                .get_xattr(&in_replica(caller), inward(node), name),
            place => {
                let value = self.server_for(&place).get_xattr(caller, node, name);
                // The kernel asks for the ACL of each folder that it passes.
                let is_on_the_way = matches!(place, Place::Stub(..)) && !name.starts_with(b"user.");
                if is_on_the_way && is_shut_out(&value) {
                    Err(Errno::NODATA)
                } else {
                    value
                }
            }
        }
    }

    fn list_xattrs(&self, node: NodeId) -> Result<Vec<Vec<u8>>> {
        self.reading(
            node,
            |local, node| local.files.list_xattrs(node),
            |remote| remote.list_xattrs(node),
        )
    }

    fn set_xattr(&self, caller: &Caller, node: NodeId, name: &[u8], change: Xattr) -> Result<()> {
        let here = |local: &Local, caller: &Caller| {
            if !name.starts_with(b"user.") && !name.starts_with(b"system.") {
                return Err(Errno::PERM);
            } else if name.starts_with(b"system.") && !may_restrict(&local.files.attributes(node)?)
            {
                // `cp -p` then sets only the mode.
                return Err(Errno::OPNOTSUPP);
            }
            local.files.set_xattr(caller, node, name, change)
        };
        self.changing(caller, node, here, |remote| {
            remote.set_xattr(caller, node, name, change)
        })
    }

    fn usage(&self) -> Usage {
        match self.stand_in() {
            Some(files) => files.usage(),
            None => self.remote.usage(),
        }
    }

    fn observe(&self, observer: Observer) {
        assert!(
            self.observer.set(observer).is_ok(),
            "a file system has one front end"
        );
        let shared = self.observer.clone();
        self.remote.observe(Box::new(move |stale, origin| {
            shared.get().expect("it was set")(stale, origin)
        }));
    }
}
