//! Making, linking, removing and renaming, in the cache and as the server will.

use annal_fs::{
    Attributes, Caller, Errno, Kind, MAX_NAME_BYTES, NewNode, NodeId, Rename, Result, Rights, Time,
};
use annal_wire::{Change, Holding, MAX_OPEN_FILES, New, NodeFact, Step, window_of};

use crate::Remote;
use crate::cache::Found;
use crate::calls::{Attempt, Name, Need};
use crate::state::State;

const MAX_TARGET_BYTES: usize = 4095;
/// Near the limit on links, the server decides.
const MANY_LINKS: u32 = 60_000;
const SETGID: u16 = 0o2000;

fn is_valid(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0)
}

impl State {
    /// For a node that is owned.
    pub fn edit(&mut self, node: NodeId) -> &mut NodeFact {
        self.cache.add(node).fact.as_mut().expect("it is owned")
    }

    fn entry_to_change(&mut self, (folder, name): Name) -> Attempt<Found> {
        if self.read_only || window_of(folder) != 0 {
            return Err(Errno::ROFS.into());
        } else if !is_valid(name) {
            return Err(Errno::INVAL.into());
        }
        self.entry(folder, name)
    }

    /// Asks for the entries that a change lacks together with its leases. Asked for one after the
    /// other, the entries could be recalled each time that the leases are awaited. What is wrong
    /// with a name is left for the caller to find.
    fn ask_for_entries(&mut self, nodes: &[NodeId], names: &[Name]) -> Attempt<()> {
        let may_look = |(folder, name): &Name| {
            let may_pass = |fact: &NodeFact| {
                fact.attributes.kind == Kind::Folder && fact.rights.has(Rights::PASS)
            };
            is_valid(name)
                && name.len() <= MAX_NAME_BYTES
                && !self.has_marker(name)
                && self.cache.fact(*folder).is_none_or(may_pass)
        };
        let is_unknown = |(folder, name): &Name| self.cache.entry(*folder, name).is_none();
        if names.iter().any(is_unknown) && names.iter().all(may_look) {
            self.own_with_names(nodes, names)
        } else {
            Ok(())
        }
    }

    /// A name that is missing because it is really a moment is refused as the past.
    fn existing(&mut self, name: Name) -> Attempt<(NodeId, Kind)> {
        let missing = if self.has_marker(name.1) {
            Errno::ROFS
        } else {
            Errno::NOENT
        };
        Ok(self.entry_to_change(name)?.ok_or(missing)?)
    }

    fn replace_entry(&mut self, (folder, name): Name, old: Found, new: Found, time: Time) {
        self.cache.set_entry(folder, name, new);
        let is_folder =
            |found: Found| u32::from(found.is_some_and(|(_, kind)| kind == Kind::Folder));
        let folder = &mut self.edit(folder).attributes;
        folder.size = (folder.size + u64::from(new.is_some())).saturating_sub(old.is_some().into());
        folder.links = folder.links.saturating_sub(is_folder(old)) + is_folder(new);
        folder.modified = time;
        folder.changed = time;
    }

    fn drop_name(&mut self, node: NodeId, time: Time) {
        let dropped = &mut self.edit(node).attributes;
        dropped.links = if dropped.kind == Kind::Folder {
            0
        } else {
            dropped.links.saturating_sub(1)
        };
        dropped.changed = time;
    }

    fn is_full_folder(&mut self, (node, kind): (NodeId, Kind)) -> bool {
        kind == Kind::Folder && self.edit(node).attributes.size > 0
    }

    /// Returns the node, and the number of the change if the server must be heard.
    fn make(
        &mut self,
        caller: &Caller,
        (folder, name): (NodeId, Option<&[u8]>),
        new: &NewNode,
        open: bool,
    ) -> Attempt<(NodeId, Option<u64>)> {
        let names = Vec::from_iter(name.map(|name| (folder, name)));
        let asked = self.ask_for_entries(&[], &names);
        self.with_numbers(asked)?;
        if name
            .map_or(Ok(None), |name| self.entry_to_change((folder, name)))?
            .is_some()
        {
            return Err(Errno::EXIST.into());
        } else if new.target.len() > MAX_TARGET_BYTES {
            return Err(Errno::NAMETOOLONG.into());
        } else if open && self.open.len() >= MAX_OPEN_FILES {
            return Err(Errno::NFILE.into());
        } else if !self.is_admin && matches!(new.kind, Kind::BlockDevice | Kind::CharacterDevice) {
            return Err(Errno::PERM.into());
        }
        let owned = self.own_with_names(&[folder], &names);
        self.with_numbers(owned)?;
        if self.numbers.is_empty() {
            return Err(Need::Ask(vec![Step::Numbers]));
        }
        let above = self.node(folder, Rights::PASS)?.clone();
        let stamp = self.stamp(caller);
        if above.attributes.links == 0 {
            return Err(Errno::NOENT.into());
        }
        let node = NodeId(self.numbers.next().expect("there are some"));
        let NewNode {
            kind,
            mode,
            umask,
            device,
            target,
        } = *new;
        let new = New {
            kind,
            mode,
            umask,
            device,
            target: target.to_vec().into(),
        };
        let change = Change::Make {
            folder,
            name: name.map(|name| name.to_vec().into()),
            node,
            new,
            open,
        };
        if open {
            self.ever_opened.add(node);
            let file = self.open.entry(node).or_default();
            file.handles = 1;
            file.writers = 1;
            file.held = Holding::Writing;
        }
        // The folder may have a default ACL.
        if above.has_xattrs || self.queue.unapplied_bytes() >= self.room_bytes.max(self.row_room())
        {
            let number = self.defer(caller, change, &[]);
            self.cache.add(node).is_exclusive = true;
            return Ok((node, Some(number)));
        }
        let passes_group = above.attributes.mode & SETGID != 0;
        let mode = (mode & 0o7777 & !if kind == Kind::Symlink { 0 } else { umask })
            | if passes_group && kind == Kind::Folder {
                SETGID
            } else {
                0
            };
        let attributes = Attributes {
            node,
            kind,
            mode,
            links: if kind == Kind::Folder {
                2
            } else {
                name.is_some().into()
            },
            uid: caller.uid,
            gid: if passes_group {
                above.attributes.gid
            } else {
                caller.gid
            },
            device,
            size: target.len() as u64,
            allocated: 0,
            accessed: stamp.time,
            modified: stamp.time,
            changed: stamp.time,
            born: stamp.time,
            cacheable: true,
        };
        let made = self.cache.add(node);
        made.fact = Some(NodeFact {
            attributes,
            parent: folder,
            is_charged_to_other: false,
            content_tag: None,
            content_version: None,
            target: target.to_vec().into(),
            ..above
        });
        made.is_exclusive = true;
        made.is_new = true;
        made.is_listed = true;
        made.has_current_pages = true;
        made.was_fetched = true;
        if let Some(name) = &name {
            self.replace_entry((folder, name), None, Some((node, kind)), stamp.time);
        }
        self.submit(&stamp, change, &[]);
        Ok((node, None))
    }

    /// Has a question also bring inode numbers, if there are none left.
    fn with_numbers(&self, attempt: Attempt<()>) -> Attempt<()> {
        match attempt {
            Err(Need::Ask(steps)) if self.numbers.is_empty() => {
                Err(Need::Ask([steps, vec![Step::Numbers]].concat()))
            }
            attempt => attempt,
        }
    }

    /// A user's quota is on content, so names need only room in the stores.
    fn row_room(&self) -> u64 {
        self.usage.free_bytes / 4
    }

    fn rights(&self, node: NodeId) -> Option<Rights> {
        self.cache.fact(node).map(|fact| fact.rights)
    }

    /// The rights on a file follow its names. Those on one that was made here are its folder's.
    fn can_tell_rights(&self, node: NodeId, folder: NodeId) -> bool {
        self.is_admin
            || (self.cache.nodes.get(&node).is_some_and(|node| node.is_new)
                && self.rights(node) == self.rights(folder))
    }

    fn link(&mut self, caller: &Caller, node: NodeId, name: Name) -> Attempt<Option<u64>> {
        if window_of(node) != 0 && window_of(name.0) == 0 {
            return Err(Errno::XDEV.into());
        }
        self.ask_for_entries(&[node], &[name])?;
        if self.entry_to_change(name)?.is_some() {
            return Err(Errno::EXIST.into());
        }
        self.own_with_names(&[node], &[name])?;
        let old = self.node(node, Rights::READ)?.attributes;
        let stamp = self.stamp(caller);
        let change = Change::Link {
            node,
            folder: name.0,
            name: name.1.to_vec().into(),
        };
        let is_plain = old.kind != Kind::Folder
            && (1..MANY_LINKS).contains(&old.links)
            && self.edit(name.0).attributes.links > 0;
        if !is_plain || !self.can_tell_rights(node, name.0) {
            return Ok(Some(self.defer(caller, change, &[])));
        }
        self.edit(node).attributes = Attributes {
            links: old.links + 1,
            changed: stamp.time,
            ..old
        };
        self.replace_entry(name, None, Some((node, old.kind)), stamp.time);
        self.submit(&stamp, change, &[]);
        Ok(None)
    }

    fn remove(&mut self, caller: &Caller, name: Name, is_folder: bool) -> Attempt<Option<u64>> {
        self.ask_for_entries(&[], &[name])?;
        let (node, kind) = self.existing(name)?;
        if is_folder != (kind == Kind::Folder) {
            return Err(if is_folder {
                Errno::NOTDIR
            } else {
                Errno::ISDIR
            }
            .into());
        }
        self.own_with_names(&[], &[name])?;
        self.hold_if_open(node);
        let change = Change::Remove {
            folder: name.0,
            name: name.1.to_vec().into(),
            is_folder,
        };
        let stamp = self.stamp(caller);
        if self.is_full_folder((node, kind)) {
            return if self.cache.entries(node, 0).next().is_some() {
                Err(Errno::NOTEMPTY.into())
            } else {
                Ok(Some(self.defer(caller, change, &[node])))
            };
        }
        self.drop_name(node, stamp.time);
        self.replace_entry(name, Some((node, kind)), None, stamp.time);
        self.submit(&stamp, change, &[node]);
        Ok(None)
    }

    fn rename(
        &mut self,
        caller: &Caller,
        from: Name,
        to: Name,
        how: Rename,
    ) -> Attempt<Option<u64>> {
        self.ask_for_entries(&[], &[from, to])?;
        let moved = self.existing(from)?;
        let replaced = self.entry_to_change(to)?;
        let is_folder = moved.1 == Kind::Folder;
        match (
            how,
            replaced.map(|(node, kind)| (node, kind == Kind::Folder)),
        ) {
            (Rename::NoReplace, Some(_)) => return Err(Errno::EXIST.into()),
            (Rename::Exchange, None) => return Err(Errno::NOENT.into()),
            (_, Some((node, _))) if node == moved.0 => return Ok(None),
            (Rename::Replace, Some((_, true))) if !is_folder => return Err(Errno::ISDIR.into()),
            (Rename::Replace, Some((_, false))) if is_folder => return Err(Errno::NOTDIR.into()),
            _ => {}
        }
        let children: Vec<NodeId> = replaced
            .iter()
            .chain([&moved])
            .map(|(node, _)| *node)
            .collect();
        self.own_with_names(&[], &[from, to])?;
        if let Some((node, _)) = &replaced {
            self.hold_if_open(*node);
        }
        let change = Change::Rename {
            from: (from.0, from.1.to_vec().into()),
            to: (to.0, to.1.to_vec().into()),
            how,
        };
        // It takes over the rules of what it replaces, which its creator may always let it.
        let may_take_rules = self.is_admin || (!is_folder && self.cache.add(moved.0).is_new);
        let is_foreseeable = how != Rename::Exchange
            && (from.0 == to.0 || (!is_folder && self.can_tell_rights(moved.0, to.0)))
            && !replaced.is_some_and(|replaced| self.is_full_folder(replaced))
            && self.edit(to.0).attributes.links > 0
            && !self.has_marker(to.1)
            && replaced
                .is_none_or(|(old, _)| may_take_rules && self.rights(old) == self.rights(moved.0));
        if !is_foreseeable {
            let number = self.defer(caller, change, &children);
            // The rights below a folder that moves are those of its new place.
            if !self.is_admin
                && from.0 != to.0
                && [Some(moved), replaced]
                    .iter()
                    .flatten()
                    .any(|(_, kind)| *kind == Kind::Folder)
            {
                self.give_up();
            }
            return Ok(Some(number));
        }
        let stamp = self.stamp(caller);
        if let Some((node, _)) = &replaced {
            self.drop_name(*node, stamp.time);
        }
        self.replace_entry(from, Some(moved), None, stamp.time);
        self.replace_entry(to, replaced, Some(moved), stamp.time);
        let fact = self.edit(moved.0);
        fact.parent = to.0;
        fact.attributes.changed = stamp.time;
        self.submit(&stamp, change, &children);
        Ok(None)
    }
}

impl Remote {
    pub(crate) fn make_node(
        &self,
        caller: &Caller,
        name: (NodeId, Option<&[u8]>),
        new: &NewNode,
        open: bool,
    ) -> Result<Attributes> {
        let (node, deferred, made) = self.run(|state| {
            let (node, deferred) = state.make(caller, name, new, open)?;
            Ok((
                node,
                deferred,
                state
                    .cache
                    .fact(node)
                    .map(|fact| state.shown(fact.attributes)),
            ))
        })?;
        let made = self
            .outcome(deferred)
            .and_then(|()| made.map_or_else(|| self.attributes_of(node), Ok));
        made.inspect_err(|_| self.with_state(|state| state.close(node, true)))
    }

    pub(crate) fn add_link(&self, caller: &Caller, node: NodeId, name: Name) -> Result<Attributes> {
        self.outcome(self.run(|state| state.link(caller, node, name))?)
            .and_then(|()| self.attributes_of(node))
    }

    pub(crate) fn remove_name(&self, caller: &Caller, name: Name, is_folder: bool) -> Result<()> {
        self.outcome(self.run(|state| state.remove(caller, name, is_folder))?)
    }

    pub(crate) fn move_name(
        &self,
        caller: &Caller,
        from: Name,
        to: Name,
        how: Rename,
    ) -> Result<()> {
        self.outcome(self.run(|state| state.rename(caller, from, to, how))?)
    }
}
