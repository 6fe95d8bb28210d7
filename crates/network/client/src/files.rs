//! A client as a file system.

use std::sync::Arc;

use annal_fs::{
    Allocate, AttributeChange, Attributes, Caller, Errno, FileSystem, Kind, Listed, Lock, LockKind,
    Lookup, NewNode, NodeId, Observer, Open, Origin, Rename, Result, Rights, Seek, Stale, Usage,
    Write, Xattr,
};
use annal_wire::{Change, Outcome, Step, is_made_up, window_of};

use crate::Remote;
use crate::state::State;

const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";
const MAX_XATTR_BYTES: usize = 64 << 10;

/// The mode that an ACL stands for, if it says no more than one. `cp -a` sets such an ACL on every
/// file.
fn plain_mode(acl: &[u8]) -> Option<u16> {
    let ([owner, group, others], []) = acl.strip_prefix(&2u32.to_le_bytes())?.as_chunks::<8>()
    else {
        return None;
    };
    let bits = |rule: &[u8; 8], tag| (rule[..2] == [tag, 0]).then_some(u16::from(rule[2] & 7));
    Some(bits(owner, 0x01)? << 6 | bits(group, 0x04)? << 3 | bits(others, 0x20)?)
}

impl Remote {
    /// Has the kernel drop its pages of a file, if another client may have changed it since they
    /// were read.
    fn freshen(&self, node: NodeId) -> Result<()> {
        let stale = self.run(|state| {
            state.node(node, Rights::NONE)?;
            let is_first_time = !state.ever_opened.add(node);
            let cached = state.cache.add(node);
            cached.has_current_pages |= is_first_time;
            Ok((!cached.has_current_pages).then_some((cached.generation, state.observer.clone())))
        })?;
        if let Some((generation, observer)) = stale {
            if let Some(observer) = &observer {
                observer(Stale::Node(node), Origin::Command);
            }
            let mut state = self.state.lock();
            state
                .cache
                .nodes
                .entry(node)
                .and_modify(|cached| cached.has_current_pages |= cached.generation == generation);
        }
        Ok(())
    }

    fn has_xattrs(&self, node: NodeId) -> Result<bool> {
        self.run(|state| Ok(!is_made_up(node) && state.node(node, Rights::NONE)?.has_xattrs))
    }

    fn values(&self, caller: Option<&Caller>, node: NodeId, step: Step) -> Result<Vec<Vec<u8>>> {
        self.ask(caller, node, &[step], |_, outcome| {
            if let Outcome::Values(values) = outcome? {
                Some(values.into_iter().map(|value| value.into_vec()).collect())
            } else {
                None
            }
        })
    }

    fn sync_for(&self, node: Option<NodeId>) -> Result<()> {
        let (wanted, failures) = self.with_state(|state| {
            if state.queue.durable < state.queue.last_change {
                state.queue.want_sync();
                state.link.round_trips += 1;
            }
            (state.queue.last_change, state.queue.sync_failures.0)
        });
        self.wait_until(|state| match state.queue.sync_failures {
            _ if state.queue.durable >= wanted => {
                let was_lost = node.is_some_and(|node| state.losses.nodes.remove(&node));
                Some(
                    if std::mem::take(&mut state.losses.is_unreported) || was_lost {
                        Err(Errno::IO)
                    } else {
                        Ok(())
                    },
                )
            }
            (count, errno) => errno.filter(|_| count > failures).map(Err),
        })
    }
}

impl FileSystem for Remote {
    fn lookup(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<Lookup> {
        self.look_up(caller, folder, name)
    }

    fn forget(&self, node: NodeId, lookups: u64) {
        if window_of(node) != 0 {
            self.with_state(|state| state.forget(node, lookups));
        }
    }

    fn attributes(&self, node: NodeId) -> Result<Attributes> {
        self.chasing(self.attributes_of(node))
    }

    fn set_attributes(
        &self,
        caller: &Caller,
        node: NodeId,
        change: &AttributeChange,
    ) -> Result<Attributes> {
        self.outcome(self.chasing(self.run(|state| state.set_attributes(caller, node, *change)))?)?;
        self.attributes_of(node)
    }

    fn read_link(&self, node: NodeId) -> Result<Vec<u8>> {
        self.chasing(self.run(|state| match state.node(node, Rights::NONE)? {
            // It has been removed, and nobody had it held.
            link if link.attributes.links == 0 && link.target.is_empty() => {
                Err(Errno::NOENT.into())
            }
            link if link.attributes.kind == Kind::Symlink => Ok(link.target.to_vec()),
            _ => Err(Errno::INVAL.into()),
        }))
    }

    fn make(
        &self,
        caller: &Caller,
        folder: NodeId,
        name: &[u8],
        new: &NewNode,
    ) -> Result<Attributes> {
        self.make_node(caller, (folder, Some(name)), new, false)
    }

    fn create(
        &self,
        caller: &Caller,
        folder: NodeId,
        name: Option<&[u8]>,
        new: &NewNode,
    ) -> Result<Attributes> {
        self.make_node(
            caller,
            (folder, name),
            &NewNode {
                kind: Kind::File,
                ..*new
            },
            true,
        )
    }

    fn link(
        &self,
        caller: &Caller,
        node: NodeId,
        folder: NodeId,
        name: &[u8],
    ) -> Result<Attributes> {
        self.add_link(caller, node, (folder, name))
    }

    fn unlink(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<()> {
        self.remove_name(caller, (folder, name), false)
    }

    fn remove_folder(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<()> {
        self.remove_name(caller, (folder, name), true)
    }

    fn rename(
        &self,
        caller: &Caller,
        from: (NodeId, &[u8]),
        to: (NodeId, &[u8]),
        how: Rename,
    ) -> Result<()> {
        self.move_name(caller, from, to, how)
    }

    fn open(&self, caller: &Caller, node: NodeId, how: Open) -> Result<bool> {
        // With numeric owners, what may be read of the past depends on the caller, and the cache
        // does not.
        if !how.writing
            && (is_made_up(node)
                || (window_of(node) != 0 && self.state.lock().shown_owner.is_none()))
        {
            self.ask(
                Some(caller),
                node,
                &[Step::Require(Rights::READ)],
                |_, _| Some(()),
            )?;
            if is_made_up(node) {
                return Ok(false);
            }
        }
        let open = |state: &mut State| {
            let is_file = state.open(node, how)?;
            // From here on a recall has the server hold it.
            if is_file {
                state.link.recalls.let_go(node);
            }
            Ok(is_file)
        };
        let is_file = self.chasing(self.run(open))?;
        is_file
            .then(|| self.freshen(node))
            .transpose()
            .inspect_err(|_| self.release(node, how.writing))
            .map(|_| is_file)
    }

    fn release(&self, node: NodeId, writing: bool) {
        self.with_state(|state| state.close(node, writing));
    }

    fn read(&self, node: NodeId, offset: u64, out: &mut [u8]) -> Result<usize> {
        self.read_at(node, offset, out)
    }

    fn write(
        &self,
        caller: &Caller,
        node: NodeId,
        offset: u64,
        bytes: &[u8],
        how: Write,
    ) -> Result<()> {
        self.outcome(self.run(|state| state.write(caller, node, offset, bytes, how))?)
    }

    fn allocate(
        &self,
        caller: &Caller,
        node: NodeId,
        offset: u64,
        bytes: u64,
        how: Allocate,
    ) -> Result<()> {
        self.outcome([self.run(|state| {
            state.own_content(node)?;
            let number = state.defer(
                caller,
                Change::Allocate {
                    node,
                    offset,
                    bytes,
                    how,
                },
                &[],
            );
            state.note_written(node);
            Ok(number)
        })?])
    }

    fn seek(&self, node: NodeId, offset: u64, to: Seek) -> Result<u64> {
        match self.attributes_of(node)? {
            file if offset >= file.size => Err(Errno::NXIO),
            file if file.allocated >= file.size => {
                Ok(if to == Seek::Data { offset } else { file.size })
            }
            _ => self.ask(None, node, &[Step::Seek(offset, to)], |_, outcome| {
                if let Outcome::Offset(found) = outcome? {
                    Some(found)
                } else {
                    None
                }
            }),
        }
    }

    fn copy(
        &self,
        caller: &Caller,
        from: (NodeId, u64),
        to: (NodeId, u64),
        bytes: u64,
    ) -> Result<u64> {
        let (number, bytes) = self.run(|state| {
            let source = (!is_made_up(from.0))
                .then(|| state.node(from.0, Rights::READ))
                .ok_or(Errno::XDEV)??;
            let bytes = source.attributes.size.saturating_sub(from.1).min(bytes);
            state.own_content(to.0)?;
            let number =
                (bytes > 0).then(|| state.defer(caller, Change::Copy { from, to, bytes }, &[]));
            if number.is_some() {
                state.note_written(to.0);
            }
            Ok((number, bytes))
        })?;
        self.outcome(number).map(|()| bytes)
    }

    fn sync(&self) -> Result<()> {
        self.sync_for(None)
    }

    fn sync_node(&self, node: NodeId) -> Result<()> {
        self.sync_for(Some(node))
    }

    fn lock(&self, node: NodeId, lock: Lock, wait: bool) -> Result<()> {
        if lock.kind == LockKind::Unlocked {
            return self.unlock(node, lock);
        }
        self.take_lock(node, lock, wait)?;
        if is_made_up(node) {
            Ok(())
        } else {
            self.freshen(node)
        }
    }

    fn test_lock(&self, node: NodeId, lock: Lock) -> Result<Option<Lock>> {
        self.await_unlocks(node)?;
        self.ask(None, node, &[Step::TestLock(lock)], |_, outcome| {
            if let Outcome::Lock(found) = outcome? {
                Some(found)
            } else {
                None
            }
        })
    }

    fn list(
        &self,
        caller: &Caller,
        folder: NodeId,
        cookie: u64,
        accept: &mut dyn FnMut(Listed) -> bool,
    ) -> Result<()> {
        self.list_from(caller, folder, cookie, accept)
    }

    fn get_xattr(&self, caller: &Caller, node: NodeId, name: &[u8]) -> Result<Vec<u8>> {
        match name {
            b"security.selinux" => Err(Errno::OPNOTSUPP),
            _ if name.len() > annal_fs::MAX_NAME_BYTES => Err(Errno::RANGE),
            _ if !self.chasing(self.has_xattrs(node))? => Err(Errno::NODATA),
            _ => self
                .values(Some(caller), node, Step::GetXattr(name.to_vec().into()))?
                .pop()
                .ok_or(Errno::IO),
        }
    }

    fn list_xattrs(&self, node: NodeId) -> Result<Vec<Vec<u8>>> {
        if self.chasing(self.has_xattrs(node))? {
            self.values(None, node, Step::ListXattrs)
        } else {
            Ok(Vec::new())
        }
    }

    fn set_xattr(&self, caller: &Caller, node: NodeId, name: &[u8], change: Xattr) -> Result<()> {
        let (value, exists) = match change {
            Xattr::Set(value) => (Some(value), None),
            Xattr::Create(value) => (Some(value), Some(false)),
            Xattr::Replace(value) => (Some(value), Some(true)),
            Xattr::Remove => (None, None),
        };
        if value.is_some_and(|value| value.len() > MAX_XATTR_BYTES) {
            return Err(Errno::TOOBIG);
        }
        self.outcome(self.run(|state| {
            state.own(&[node])?;
            let fact = state.edit(node);
            let is_bare =
                !fact.has_xattrs && exists.is_none() && fact.attributes.mode & 0o2000 == 0;
            let special = fact.attributes.mode & 0o7000;
            match (name, value.map(plain_mode)) {
                (ACCESS_ACL | DEFAULT_ACL, None) if is_bare => Ok(None),
                (ACCESS_ACL, Some(Some(mode))) if is_bare => state.set_attributes(
                    caller,
                    node,
                    AttributeChange {
                        mode: Some(special | mode),
                        ..AttributeChange::default()
                    },
                ),
                _ => {
                    let name = name.to_vec().into();
                    let value = value.map(|value| value.to_vec().into());
                    Ok(Some(state.defer(
                        caller,
                        Change::Xattr {
                            node,
                            name,
                            value,
                            exists,
                        },
                        &[],
                    )))
                }
            }
        })?)
    }

    fn usage(&self) -> Usage {
        self.state.lock().usage
    }

    fn observe(&self, observer: Observer) {
        assert!(
            self.state
                .lock()
                .observer
                .replace(Arc::new(observer))
                .is_none(),
            "a file system has one front end"
        );
    }
}
