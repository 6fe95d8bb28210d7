//! The names that exist, from the table of entries alone.

use annal_fs::{Caller, Errno, Kind};
use annal_rows::acl::{READ, SEARCH};
use annal_rows::{Entry, Error, Ino, Result, View, declined, path, unless, unless_stopped};

use super::SORTED_NAMES;
use crate::{MAX_PATH_BYTES, Namespace, Subject};

const ENTRIES_PER_LOCK: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    Take,
    /// Nothing below it is looked at.
    TakeAlone,
}

/// Gets the path of a folder from where the search began, and a name in it.
type Judge<'a> = &'a mut dyn FnMut(&[u8], &[u8], Kind) -> Verdict;

struct Finder<'a> {
    names: &'a Namespace,
    caller: &'a Caller,
    subject: &'a Subject<'a>,
    view: &'a View,
    judge: Judge<'a>,
    accept: &'a mut dyn FnMut(&[u8]) -> bool,
    /// The folders that lead here, each with whether it may be listed. Few have a match, so that is
    /// found out late.
    way: Vec<(Ino, Option<bool>)>,
}

impl Finder<'_> {
    fn may_be_shown(&mut self) -> Result<bool> {
        for (ino, may_list) in self.way.iter_mut().filter(|_| !self.caller.is_root()) {
            let check = || {
                self.view.require_reach(self.caller, *ino, READ | SEARCH)?;
                self.subject
                    .require_readable(self.caller, *ino, &self.subject.view.inode(*ino)?)
            };
            let is_allowed = || {
                Ok::<_, Error>(
                    unless(Errno::NOENT, unless(Errno::ACCESS, check()))?
                        .flatten()
                        .is_some(),
                )
            };
            if !*may_list.insert(may_list.map_or_else(is_allowed, Ok)?) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn go_through(&mut self, folder: Ino, path: &[u8]) -> Result<()> {
        if path.len() > MAX_PATH_BYTES {
            return Err(declined(
                "a path in it is longer than 8 KiB",
                "name a folder further down",
            ));
        }
        self.way.push((folder, None));
        let mut cookie = Some(0);
        let mut names = Vec::new();
        let mut page = Vec::new();
        let mut wanted = Vec::new();
        while let Some(after) = cookie.take() {
            let unchanging = self.names.db.lock_to_read(self.view)?;
            names.clear();
            let read = self.view.visit_entries(folder, after, |own, name, entry| {
                page.push((names.len()..names.len() + name.len(), entry));
                names.extend_from_slice(name);
                cookie = (page.len() == ENTRIES_PER_LOCK).then_some(own);
                cookie.is_none()
            });
            drop(unchanging);
            unless(Errno::NODATA, read)?;
            for (name, Entry { ino, kind, .. }) in page.drain(..) {
                let name = &names[name];
                let is_folder = kind == Kind::Folder;
                let verdict = (self.judge)(path, name, kind);
                if verdict != Verdict::Pass || is_folder {
                    wanted.push((
                        name.to_vec(),
                        verdict != Verdict::Pass,
                        (is_folder && verdict != Verdict::TakeAlone).then_some(ino),
                    ));
                }
            }
            self.names.db.env().rest();
            if cookie.is_some() && wanted.len() < SORTED_NAMES {
                continue;
            }
            wanted.sort_unstable();
            for (name, is_taken, inside) in wanted.drain(..) {
                let path = path::join(path, &name);
                if is_taken && self.may_be_shown()? && !(self.accept)(&path) {
                    return Err(Error::Stopped);
                }
                if let Some(ino) = inside {
                    stacker::maybe_grow(128 << 10, 2 << 20, || self.go_through(ino, &path))?;
                }
            }
        }
        self.way.pop();
        Ok(())
    }
}

impl Namespace {
    /// Offers the paths of the names below a folder that `judge` takes.
    pub fn find(
        &self,
        caller: &Caller,
        path: &[u8],
        judge: Judge,
        accept: &mut dyn FnMut(Vec<u8>) -> bool,
    ) -> Result<()> {
        let subject = &self.subject(caller, path)?;
        if !subject.root.is_folder() {
            return Err(Errno::NOTDIR.into());
        }
        subject.require_readable(caller, subject.root.ino, &subject.root.inode)?;
        // A moment, even the newest, would have to step over the history.
        let view = if subject.window.is_none() {
            &self.base
        } else {
            &subject.view
        };
        let judge = &mut |folder: &[u8], name: &[u8], kind| judge(folder, name, kind);
        let accept = &mut |below: &[u8]| accept([path, below].concat());
        let mut finder = Finder {
            names: self,
            caller,
            subject,
            view,
            judge,
            accept,
            way: Vec::new(),
        };
        unless_stopped(finder.go_through(subject.root.ino, b"")).map(drop)
    }
}
