//! From the path that a command names to the tree that it is about.

use std::sync::Arc;

use annal_fs::{Caller, Errno, Kind, NodeId};
use annal_rows::acl::{READ, SEARCH};
use annal_rows::{
    BranchId, Error, Hold, Ino, Inode, Judge, Result, Side, View, declined, path, unless,
};

use super::{Namespace, Node, Window};
use crate::moment::MOMENT_FORMS;
use crate::{Lineages, Step, local_time, parse_steps};

/// The nodes on a path, which are let go when this is dropped.
pub struct Walk<'a> {
    names: &'a Namespace,
    nodes: Vec<NodeId>,
}

impl Walk<'_> {
    pub fn end(&self) -> NodeId {
        self.nodes.last().copied().unwrap_or(NodeId::ROOT)
    }
}

impl Drop for Walk<'_> {
    fn drop(&mut self) {
        for node in self.nodes.iter() {
            self.names.forget(*node, 1);
        }
    }
}

/// A file or tree at a moment that stays as it is.
pub struct Subject<'a> {
    names: &'a Namespace,
    pub view: View,
    pub root: Side,
    /// Its path without moments.
    pub path: Vec<u8>,
    /// Set if it was named through a moment.
    pub window: Option<Arc<Window>>,
    _held: Hold,
}

impl Subject<'_> {
    /// Requires the right to read a file or list a folder in it.
    pub fn require_readable(&self, caller: &Caller, ino: Ino, inode: &Inode) -> Result<()> {
        let wanted = match inode.kind {
            Kind::File => READ,
            Kind::Folder => READ | SEARCH,
            _ => return Ok(()),
        };
        self.view.require(caller, ino, inode, wanted)?;
        if let (Some(guest), None) = (&caller.guest, &self.window)
            && !self
                .names
                .cap_on_base(&mut Judge::new(guest), ino)?
                .has(annal_fs::Rights(wanted as u8))
        {
            return Err(Errno::ACCESS.into());
        }
        match &self.window {
            Some(window) => self.names.require_now(caller, window, ino, wanted),
            None => self.names.require_now_on_base(caller, ino, wanted),
        }
    }

    /// Whether what is in a folder was not kept at this moment.
    pub fn lacks(&self, side: &Side) -> bool {
        side.inode.history_off.is_some() && !self.view.is_whole
    }
}

impl Namespace {
    /// Follows a path from the root, through moments but not through symbolic links.
    pub fn walk(&self, caller: &Caller, path: &[u8]) -> Result<Walk<'_>> {
        let mut walk = Walk {
            names: self,
            nodes: Vec::new(),
        };
        for name in path::names(path) {
            self.require(caller, walk.end(), SEARCH)?;
            walk.nodes.push(
                self.lookup(caller, walk.end(), name)?
                    .found
                    .ok_or(Errno::NOENT)?
                    .node,
            );
        }
        Ok(walk)
    }

    /// What the kernel would check against a node's attributes.
    pub fn require(&self, caller: &Caller, node: NodeId, wanted: u16) -> Result<()> {
        let Some((view, ino)) = self.inode_of(node)? else {
            return Ok(());
        };
        view.require(caller, ino, &view.inode(ino)?, wanted)
    }

    pub fn subject(&self, caller: &Caller, path: &[u8]) -> Result<Subject<'_>> {
        let walk = self
            .walk(caller, path)
            .map_err(|error| self.explain(path, error))?;
        let (view, ino, path, window) = match self.node(walk.end())? {
            Node::Base(ino) => (self.base.clone(), ino, path.to_vec(), None),
            Node::Past(window, ino) => {
                let item = window.target.item();
                // The rest was named entry by entry, so that a hard link keeps the name that was
                // asked for.
                let names: Vec<&[u8]> = path::names(path).collect();
                let below = names[window.depth.min(names.len())..].iter();
                let path = below.fold(window.path.clone(), |path, name| path::join(&path, name));
                (item.view.clone(), ino, path, Some(window))
            }
            Node::Made(_) => {
                return Err(declined(
                    "it is a list of versions or names, and not one moment",
                    MOMENT_FORMS,
                ));
            }
        };
        let (view, _held) = self.db.freeze(&view)?;
        let inode = view.inode(ino)?;
        let root = Side {
            name: inode.home.clone(),
            ino,
            inode,
        };
        Ok(Subject {
            names: self,
            view,
            root,
            path,
            window,
            _held,
        })
    }

    pub fn find_subject(&self, caller: &Caller, path: &[u8]) -> Result<Option<Subject<'_>>> {
        unless(Errno::NOENT, self.subject(caller, path))
    }

    /// Whether something has or had just this path, so that a marker in it names no moment.
    pub fn is_own_name(&self, path: &[u8]) -> Result<bool> {
        Ok(self.base.walk(path)?.is_some() || !self.base.lineage(path)?.versions.is_empty())
    }

    /// Says more, if a path with a moment in it was not found.
    pub fn explain(&self, path: &[u8], error: Error) -> Error {
        let db = &self.db;
        let now = local_time(&self.db);
        let mut steps = Vec::new();
        let mut reached = Vec::new();
        for name in path::names(path) {
            reached = path::join(&reached, name);
            if let Some((_, text)) = self.split_moment(name)
                && self.is_own_name(&reached) != Ok(true)
            {
                steps.extend(parse_steps(text, &now).unwrap_or_default());
            }
        }
        let is_known = |name: &str| {
            let catalog = db.catalog();
            catalog.snapshot_named(name).is_some() || catalog.branch_named(name).is_some()
        };
        match steps
            .iter()
            .find(|step| matches!(step, Step::Name(name) if !is_known(name)))
        {
            _ if error != Errno::NOENT.into() => error,
            Some(Step::Name(name)) if let Some(date) = self.history.weekday(name) => declined(
                format!("it did not exist at the end of {date}"),
                "`annal log PATH` shows when it changed",
            ),
            Some(Step::Name(name)) => declined(
                format!("{name:?} is not a moment, a snapshot or a branch"),
                MOMENT_FORMS,
            ),
            _ => steps
                .iter()
                .find_map(Step::why_absent)
                .map_or(error, |hint| declined("no such file or directory", hint)),
        }
    }

    /// The branch that a command may change.
    pub fn branch_to_change(&self) -> Result<BranchId> {
        self.db.log().require_writable()?;
        if !self.is_changeable() {
            return Err(declined(
                "this mount is read-only",
                "name a path in a mount that can be written",
            ));
        }
        Ok(self.base.branch())
    }

    /// Refuses a path to change that leads through a moment.
    pub fn require_present(&self, path: &[u8]) -> Result<()> {
        let mut reached = Vec::new();
        for name in path::names(path) {
            reached = path::join(&reached, name);
            if self.split_moment(name).is_some() && !self.is_own_name(&reached)? {
                return Err(declined(
                    format!(
                        "{} is in the past, which cannot be changed",
                        path::show(&reached)
                    ),
                    "name it without a moment",
                ));
            }
        }
        Ok(())
    }
}
