//! The past obeys the permissions of then and of now.
//!
//! The front end checks the attributes of then, from the window down. Here are the folders above
//! the window as they were then, and everything as it is now: the same inode wherever it has gone,
//! and whatever now has its name.

use annal_fs::{Caller, Errno, Kind, Rights};
use annal_rows::acl::{READ, SEARCH};
use annal_rows::{Ino, Judge, NOW, ROOT, Result, View, path, unless};

use super::{Namespace, Window};
use crate::Target;
use crate::resolve::Item;

impl Namespace {
    /// Runs a check in the present of the mounted branch, and in that of the item's own. One that
    /// has never had what is asked about, or has thinned it away, has no say.
    fn in_each_present(&self, then: &View, check: impl Fn(&View) -> Result<()>) -> Result<()> {
        let own = Some(then.branch()).filter(|branch| *branch != self.base.branch());
        let branches = [self.base.branch()].into_iter().chain(own);
        for branch in branches {
            unless(Errno::NOENT, check(&self.db.present_of(branch))).map(drop)?;
        }
        Ok(())
    }

    /// A mount of a moment is capped by the present of its branch.
    pub fn cap_on_base(&self, judge: &mut Judge, ino: Ino) -> Result<Rights> {
        if self.base.until() == NOW {
            return Ok(Rights::ALL);
        }
        Ok(judge
            .cap(&self.db.present_of(self.base.branch()), &self.base, ino)?
            .ok_or(Errno::ACCESS)?)
    }

    pub fn require_way_to(&self, caller: &Caller, target: &Target) -> Result<()> {
        match target {
            // They show nothing of the item itself.
            Target::Versions(..) => Ok(()),
            target => self.require_in(caller, target.item(), SEARCH),
        }
    }

    /// Requires rights on the folder that held an item, and the way to that folder.
    pub fn require_in(&self, caller: &Caller, item: &Item, wanted: u16) -> Result<()> {
        if caller.is_root() || item.ino == ROOT {
            return Ok(());
        }
        item.view.require_reach(caller, item.folder, wanted)?;
        self.in_each_present(&item.view, |now| {
            now.require_reach(caller, item.folder, wanted)
        })
    }

    pub fn require_now(
        &self,
        caller: &Caller,
        window: &Window,
        ino: Ino,
        wanted: u16,
    ) -> Result<()> {
        if caller.is_root() {
            return Ok(());
        }
        let item = window.target.item();
        let then = item.view.path_of(ino)?;
        let root = item.view.path_of(item.ino)?;
        let path =
            path::below(&then, &root).map_or(then.clone(), |below| [&window.path, below].concat());
        self.require_now_at(caller, (&item.view, ino), &path, wanted)
    }

    /// The same, for what a local mount of a moment shows. A guest has [`Self::cap_on_base`].
    pub fn require_now_on_base(&self, caller: &Caller, ino: Ino, wanted: u16) -> Result<()> {
        if caller.is_root() || caller.guest.is_some() || self.base.until() == NOW {
            return Ok(());
        }
        self.require_now_at(caller, (&self.base, ino), &self.base.path_of(ino)?, wanted)
    }

    fn require_now_at(
        &self,
        caller: &Caller,
        (then, ino): (&View, Ino),
        path: &[u8],
        wanted: u16,
    ) -> Result<()> {
        self.in_each_present(then, |now| match now.last_inode(ino)? {
            // Its first name may be in a folder that has nothing to do with the one asked for.
            Some(inode) if inode.has_other_names() => now.require(caller, ino, &inode, wanted),
            _ => now.require_reach(caller, ino, wanted),
        })?;
        let kind = then.inode(ino)?.kind;
        self.in_each_present(then, |now| {
            self.require_on_name(caller, now, path, kind, wanted)
        })
    }

    /// An editor's save makes a new inode, so a `chmod` of the name must reach the old ones.
    fn require_on_name(
        &self,
        caller: &Caller,
        now: &View,
        path: &[u8],
        kind: Kind,
        wanted: u16,
    ) -> Result<()> {
        let present = now.walk(path)?;
        let last = match present {
            Some(entry) => Some((entry.ino, entry.kind)),
            None => self
                .question(now, path)
                .lineage(|_| false)?
                .versions
                .last()
                .map(|last| (last.save.ino, last.save.kind)),
        };
        if let Some((ino, _)) = last.filter(|(_, last_kind)| *last_kind == kind)
            && let Some(inode) = now.last_inode(ino)?
        {
            now.require(caller, ino, &inode, wanted)?;
        }
        let mut folder = ROOT;
        for name in path::split(path)
            .map(|(parent, _)| path::names(parent))
            .into_iter()
            .flatten()
        {
            let Some(entry) = now
                .entry(folder, name)?
                .filter(|entry| entry.kind == Kind::Folder)
            else {
                break;
            };
            folder = entry.ino;
        }
        // Rules are inherited, so those of the folder that is now in its place count for what is
        // gone.
        now.require_reach(
            caller,
            folder,
            if caller.guest.is_some() && present.is_none() {
                wanted | SEARCH
            } else {
                SEARCH
            },
        )
    }

    /// Requires the right to list an `all` folder.
    pub fn require_listing(&self, caller: &Caller, window: &Window) -> Result<()> {
        match &window.target {
            Target::All(_, item) => self.require_now(caller, window, item.ino, READ),
            _ => Ok(()),
        }
    }
}
