//! Looking up and describing the nodes of the past.

use std::sync::Arc;

use annal_fs::{Attributes, Caller, Errno, Kind, Lookup, MAX_NAME_BYTES, NodeId};
use annal_rows::{Ino, Result, Seq, View, acl, path, unless};

use super::listing::{extension, version_name, version_number};
use super::{Namespace, Window, join_node, split_node};
use crate::{Question, Step, Target, local_time, parse_steps};

/// What a node is.
pub enum Node {
    /// An inode of the mount itself.
    Base(Ino),
    /// An inode in the view of a window's item.
    Past(Arc<Window>, Ino),
    /// A window's own folder or text.
    Made(Arc<Window>),
}

/// A folder, as the place where a name with a moment is looked up.
pub struct Spot {
    pub view: View,
    pub path: Vec<u8>,
    depth: usize,
}

impl Namespace {
    pub fn node(&self, node: NodeId) -> Result<Node> {
        self.db.env().note_request();
        let (number, ino) = split_node(node);
        if number == 0 {
            // A writer elsewhere may thin the moment that is mounted here, or delete the branch.
            if self.db.log().is_follower() {
                self.db.require_kept(&self.base)?;
            }
            return Ok(Node::Base(ino));
        }
        let mut windows = self.windows.lock();
        let window = windows.get(number, &self.db)?;
        let may_be_erased = ino != Ino::NONE && windows.may_have_gaps(number);
        drop(windows);
        if may_be_erased
            && window
                .target
                .item()
                .view
                .find_inode(ino)?
                .is_none_or(|inode| inode.is_erased())
        {
            return Err(Errno::STALE.into());
        }
        Ok(if ino == Ino::NONE {
            Node::Made(window)
        } else {
            Node::Past(window, ino)
        })
    }

    /// The view and inode behind a node, if it has one.
    pub fn inode_of(&self, node: NodeId) -> Result<Option<(View, Ino)>> {
        Ok(match self.node(node)? {
            Node::Base(ino) => Some((self.base.clone(), ino)),
            Node::Past(window, ino) => Some((window.target.item().view.clone(), ino)),
            Node::Made(_) => None,
        })
    }

    /// Splits a name at its last marker.
    pub fn split_moment<'a>(&self, name: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
        let marker = self.options.marker.as_deref()?;
        let at = memchr::memmem::rfind(name, marker).filter(|at| *at > 0)?;
        Some((&name[..at], &name[at + marker.len()..]))
    }

    pub fn question<'a>(&'a self, view: &'a View, path: &'a [u8]) -> Question<'a> {
        Question {
            history: &self.history,
            view,
            path,
            past_starts: Seq(self.options.past_starts),
        }
    }

    /// As [`annal_fs::FileSystem::lookup`].
    pub fn lookup(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<Lookup> {
        let (window, ino) = split_node(folder);
        if window == 0 && name.len() <= MAX_NAME_BYTES {
            self.node(folder)?;
            let found = self.db.following(|| self.lookup_present(ino, name))?;
            if found.is_some() || self.split_moment(name).is_none() {
                return Ok(Lookup {
                    found,
                    cacheable: true,
                });
            }
        }
        let found = unless(Errno::NOENT, self.lookup_past(caller, folder, name))?;
        if found.is_none() && name.len() > MAX_NAME_BYTES {
            return Err(Errno::NAMETOOLONG.into());
        }
        let surplus = self
            .windows
            .lock()
            .surplus(self.db.env().steady(), self.options.mount_point.as_deref());
        self.report(surplus);
        Ok(Lookup {
            found,
            cacheable: false,
        })
    }

    pub fn forget(&self, node: NodeId, lookups: u64) {
        if let (window @ 1.., _) = split_node(node) {
            self.windows.lock().count(window, -(lookups as i64));
        }
    }

    pub fn attributes(&self, node: NodeId) -> Result<Attributes> {
        let (number, ino) = split_node(node);
        if let Node::Past(window, _) | Node::Made(window) = self.node(node)? {
            return self.describe(number, &window, ino);
        }
        if let Some(inode) = self.base.find_inode(ino)? {
            return Ok(inode.attributes(node));
        }
        // The kernel can hold a deleted node without having it open: a working directory, or a
        // pipe.
        let last = self.base.last_inode(ino)?.ok_or(Errno::NOENT)?;
        Ok(Attributes {
            links: 0,
            ..last.attributes(node)
        })
    }

    fn lookup_present(&self, folder: Ino, name: &[u8]) -> Result<Option<Attributes>> {
        self.db.read(&self.base, |view| {
            let Some(entry) = view.entry(folder, name)? else {
                return Ok(None);
            };
            Ok(Some(
                view.named_inode(entry.ino)?.attributes(entry.ino.node()),
            ))
        })
    }

    /// Looks up a name in a folder of the past, or a name with a moment in any folder.
    fn lookup_past(&self, caller: &Caller, folder: NodeId, name: &[u8]) -> Result<Attributes> {
        let node = self.node(folder)?;
        let sees_past = caller.guest.as_ref().is_none_or(|guest| guest.sees_past);
        // A name is joined to paths below, so it must be one name, and of a length that one could
        // have.
        let own = self.split_moment(name).map_or(name, |(base, _)| base);
        if name.contains(&b'/')
            || name.contains(&0)
            || own.len() > MAX_NAME_BYTES
            || name.len() > annal_fs::MAX_SPELLING_BYTES
        {
            return Err(Errno::NOENT.into());
        }
        if let Node::Made(window) = &node
            && let Target::All(_, folder) = &window.target
            && caller.guest.is_some()
        {
            self.require_now(caller, window, folder.ino, acl::SEARCH)?;
        }
        let plain = match &node {
            Node::Base(_) => Err(Errno::NOENT.into()),
            Node::Past(window, ino) => self.lookup_entry(caller, folder, window, *ino, name),
            Node::Made(window) => self.lookup_made(caller, folder, window, name),
        };
        let Some((base, moment)) = self
            .split_moment(name)
            .filter(|_| sees_past && plain == Err(Errno::NOENT.into()))
        else {
            return plain;
        };
        let steps = parse_steps(moment, &local_time(&self.db)).ok_or(Errno::NOENT)?;
        let spot = self.spot(&node)?;
        let path = match base {
            b"." => spot.path,
            b".."
                if caller
                    .guest
                    .as_ref()
                    .is_some_and(|guest| guest.root != NodeId::ROOT) =>
            {
                return Err(Errno::NOENT.into());
            }
            b".." => path::split(&spot.path).ok_or(Errno::NOENT)?.0.to_vec(),
            _ => path::join(&spot.path, base),
        };
        let target = self.question(&spot.view, &path).resolve(&steps)?;
        self.open_window(
            caller,
            Window {
                parent: folder,
                spelling: name.to_vec(),
                depth: spot.depth + 1,
                path,
                target,
            },
        )
    }

    fn lookup_entry(
        &self,
        caller: &Caller,
        node: NodeId,
        window: &Window,
        folder: Ino,
        name: &[u8],
    ) -> Result<Attributes> {
        self.require_now(caller, window, folder, acl::SEARCH)?;
        let entry = window
            .target
            .item()
            .view
            .entry(folder, name)?
            .ok_or(Errno::NOENT)?;
        let number = split_node(node).0;
        let attributes = self.describe(number, window, entry.ino)?;
        self.windows.lock().count(number, 1);
        Ok(attributes)
    }

    fn lookup_made(
        &self,
        caller: &Caller,
        folder: NodeId,
        window: &Window,
        name: &[u8],
    ) -> Result<Attributes> {
        let (path, target) = match &window.target {
            Target::All(view, _) => {
                let path = path::join(&self.all_path(window)?, name);
                let item = self.question(view, &path).last_listed(|_| true)?;
                (
                    path,
                    if item.kind == Kind::Folder {
                        Target::All(view.clone(), item)
                    } else {
                        Target::Item(item)
                    },
                )
            }
            Target::Versions(view, _) => {
                let number = version_number(name).ok_or(Errno::NOENT)?;
                let question = self.question(view, &window.path);
                let lineage = question.lineage(|lineage| lineage.last_number() >= number)?;
                let version = &lineage.versions[lineage.position(number).ok_or(Errno::NOENT)?];
                let rest = name.strip_prefix(version_name(version).as_bytes());
                rest.filter(|rest| rest.is_empty() || *rest == extension(version, &window.path))
                    .ok_or(Errno::NOENT)?;
                (
                    window.path.clone(),
                    question.resolve(&[Step::Version(number)])?,
                )
            }
            _ => return Err(Errno::NOTDIR.into()),
        };
        self.open_window(
            caller,
            Window {
                parent: folder,
                spelling: name.to_vec(),
                depth: window.depth + 1,
                path,
                target,
            },
        )
    }

    /// The path of an `all` folder in its own view, where it may have had another.
    pub(super) fn all_path(&self, window: &Window) -> Result<Vec<u8>> {
        match &window.target {
            Target::All(view, item)
                if view.layers == item.view.layers && view.until() != self.base.until() =>
            {
                view.path_of(item.ino)
            }
            _ => Ok(window.path.clone()),
        }
    }

    pub fn spot(&self, node: &Node) -> Result<Spot> {
        match node {
            Node::Base(ino) => {
                let path = self.base.path_of(*ino)?;
                Ok(Spot {
                    view: self.base.clone(),
                    depth: path::names(&path).count(),
                    path,
                })
            }
            Node::Past(window, ino) => {
                let view = window.target.item().view.clone();
                let path = view.path_of(*ino)?;
                let root = view.path_of(window.root())?;
                Ok(Spot {
                    view,
                    depth: window.depth
                        + path::names(&path)
                            .count()
                            .saturating_sub(path::names(&root).count()),
                    path,
                })
            }
            Node::Made(window) => match &window.target {
                Target::All(view, _) => Ok(Spot {
                    view: view.clone(),
                    path: self.all_path(window)?,
                    depth: window.depth,
                }),
                _ => Err(Errno::NOENT.into()),
            },
        }
    }

    fn open_window(&self, caller: &Caller, window: Window) -> Result<Attributes> {
        self.require_way_to(caller, &window.target)?;
        let (number, window) = self.windows.lock().admit(
            window,
            caller.pid,
            &self.db,
            self.options.mount_point.as_deref(),
        )?;
        let described = self
            .require_way_to(caller, &window.target)
            .and_then(|()| self.describe(number, &window, window.root()));
        described.inspect_err(|_| self.windows.lock().count(number, -1))
    }

    pub fn describe(&self, number: u32, window: &Window, ino: Ino) -> Result<Attributes> {
        let item = window.target.item();
        let inode = item
            .view
            .named_inode(if ino == Ino::NONE { item.ino } else { ino })?;
        let attributes = inode.attributes(join_node(number, ino));
        let made = |kind, mode, size| Attributes {
            kind,
            mode,
            size,
            links: 1,
            allocated: 0,
            device: 0,
            cacheable: false,
            ..attributes
        };
        Ok(match &window.target {
            Target::Stat(text, _) => made(Kind::File, 0o444, text.len() as u64),
            // What is in these is checked entry by entry.
            Target::Versions(..) | Target::All(..) => made(Kind::Folder, 0o555, 0),
            Target::Item(_) => attributes,
        })
    }
}
