//! Every name that a tree has ever held, and the versions of each.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use annal_env::WallNanos;
use annal_fs::{Caller, Errno, Kind, NodeId};
use annal_log::codec::decode;
use annal_rows::acl::{READ, SEARCH};
use annal_rows::{
    Entry, Error, Event, Ino, NOW, ROOT, Result, RowKey, Table, View, declined, path, unless,
    unless_stopped,
};
use serde::{Deserialize, Serialize};

use super::growth::Growth;
use super::{SORTED_NAMES, Text, TextInfo};
use crate::lineage::{Lineage, Version};
use crate::namespace::Window;
use crate::resolve::Item;
use crate::{Lineages, MAX_PATH_BYTES, Namespace, Target, Tracer};

/// Moments, as a command names them. A version counts if it was saved between them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Span {
    pub since: Option<String>,
    pub until: Option<String>,
}

/// A name, as the walk meets it.
struct Name<'a> {
    /// In the view.
    path: Vec<u8>,
    /// From the root, through whatever moments lead to its folder.
    spelling: Vec<u8>,
    /// Whether that does lead to it. A version can outlast every moment of the folders that it was
    /// saved in.
    has_way: bool,
    /// Whether its folder is spelt as one with all the names that it has held. So is then each
    /// folder in that.
    is_among_all: bool,
    /// The folder that has it now, and its entry there.
    present: Option<(Ino, Entry)>,
    /// On the folders that held it, for it to be shown.
    rights: u16,
    lineage: &'a Lineage,
}

struct Trail<'a> {
    names: &'a Namespace,
    caller: &'a Caller,
    view: View,
    marker: Option<&'a [u8]>,
}

/// Which names are of interest, and what is done with each. That returns whether to go on.
type Wants<'a> = &'a dyn Fn(&[u8]) -> bool;
type Visit<'a> = &'a mut dyn FnMut(&Trail, &Name) -> Result<bool>;

/// Names by their cookies.
type Page = BTreeMap<(u64, Vec<u8>), Sighting>;

/// What the events of a name show.
struct Sighting {
    was_folder: bool,
    /// A folder that has been made again and again has many inodes. The name was in none outside
    /// these.
    folders: RangeInclusive<Ino>,
}

impl Trail<'_> {
    /// The item, if it is kept and the caller has `wanted` on it then and now.
    fn allowed(
        &self,
        name: &Name,
        item: Result<Item>,
        wanted: Option<u16>,
    ) -> Result<Option<Item>> {
        let past = &self.names;
        let caller = self.caller;
        let check = |item: Item| {
            past.require_in(caller, &item, name.rights)?;
            if let Some(wanted) = wanted.filter(|_| !caller.is_root()) {
                item.view
                    .require(caller, item.ino, &item.view.inode(item.ino)?, wanted)?;
                let path = name.path.clone();
                let target = Target::Item(item.clone());
                past.require_now(
                    caller,
                    &Window {
                        parent: NodeId::ROOT,
                        spelling: Vec::new(),
                        depth: 0,
                        path,
                        target,
                    },
                    item.ino,
                    wanted,
                )?;
            }
            Ok(item)
        };
        Ok(unless(Errno::ACCESS, unless(Errno::NOENT, item.and_then(check)))?.flatten())
    }

    fn version(&self, name: &Name, version: &Version, wanted: Option<u16>) -> Result<Option<Item>> {
        let item = self.allowed(
            name,
            self.names.question(&self.view, &name.path).item_of(version),
            wanted,
        )?;
        // No path opens such a save here. It is met under the name that it went on to.
        Ok(item.filter(|item| name.has_way || item.view.only.is_none()))
    }

    fn present(&self, name: &Name, wanted: Option<u16>) -> Result<Option<Item>> {
        let item = name.present.map(|(folder, Entry { ino, kind, .. })| Item {
            view: self.view.clone(),
            ino,
            kind,
            folder,
        });
        self.allowed(name, item.ok_or(Errno::NOENT.into()), wanted)
    }

    /// Whether a deleted folder is known to be kept, and shown to the caller, without working out
    /// the moment that stands for it. That goes through all that was deleted with it, which would
    /// be done again for each folder above.
    fn is_plainly_kept(&self, version: &Version) -> Result<bool> {
        let horizon = self.names.db.catalog().kept.horizon;
        if !self.caller.is_root()
            || version.save.kind != Kind::Folder
            || version.left <= horizon
            || version.left == NOW
        {
            return Ok(false);
        }
        let last = self.names.db.view_at(&self.view, version.left - 1);
        let has_gaps = self.view.tables.any_off();
        Ok(last.find_inode(version.save.ino)?.is_some()
            && !(has_gaps && last.is_off_inside(version.folder)?))
    }

    /// The number of a name's last kept version that is a folder, and whether the caller may list
    /// that.
    fn last_folder(&self, name: &Name) -> Result<Option<(u64, bool)>> {
        for version in name
            .lineage
            .versions
            .iter()
            .rev()
            .filter(|version| version.save.kind == Kind::Folder)
        {
            if self.is_plainly_kept(version)? {
                return Ok(Some((version.number, true)));
            }
            if let Some(item) = unless(
                Errno::NOENT,
                self.names
                    .question(&self.view, &name.path)
                    .item_or_way(version),
            )? {
                return Ok(Some((
                    version.number,
                    self.allowed(name, Ok(item), Some(READ | SEARCH))?.is_some(),
                )));
            }
        }
        Ok(None)
    }

    /// The path that opens a version, for a name that has a way.
    fn numbered(&self, name: &Name, version: &Version) -> Vec<u8> {
        match self.marker {
            None => name.spelling.clone(),
            Some(marker) => [
                &name.spelling,
                marker,
                format!("v{}", version.number).as_bytes(),
            ]
            .concat(),
        }
    }

    /// A path that opens a version.
    fn opening(&self, name: &Name, version: &Version, item: &Item) -> Result<Vec<u8>> {
        Ok(match self.marker.filter(|_| !name.has_way) {
            None => self.numbered(name, version),
            Some(marker) => {
                let root = self
                    .caller
                    .guest
                    .as_ref()
                    .map_or(ROOT, |guest| Ino(guest.root.0));
                let whole = item.view.path_of(item.ino)?;
                let moment = self.names.spell_moment(&item.view);
                let root_then = unless(Errno::NOENT, item.view.path_of(root))?;
                [
                    &self.view.path_of(root)?[..],
                    b"/.",
                    marker,
                    moment.as_bytes(),
                    path::below(&whole, &root_then.unwrap_or_default()).unwrap_or_default(),
                ]
                .concat()
            }
        })
    }

    /// The next names of interest that some folders have held.
    fn page(
        &self,
        folders: &BTreeSet<Ino>,
        present: Option<Ino>,
        cookie: u64,
        wants: Wants,
    ) -> Result<Page> {
        let mut page = Page::new();
        // Returns whether later names may still be in the page.
        let mut add = |key: RowKey, is_folder: &dyn Fn() -> Result<bool>| {
            let found = (key.cookie_after(cookie)?, key.name_after(2));
            let is_folder = is_folder()?;
            if page.len() == SORTED_NAMES
                && page
                    .last_key_value()
                    .is_some_and(|(last, _)| (last.0, &last.1[..]) < found)
            {
                return Ok(false);
            } else if is_folder || wants(found.1) {
                let folder = key.owner();
                let first = Sighting {
                    was_folder: false,
                    folders: folder..=folder,
                };
                let seen = page.entry((found.0, found.1.to_vec())).or_insert(first);
                seen.was_folder |= is_folder;
                seen.folders = folder.min(*seen.folders.start())..=folder.max(*seen.folders.end());
            }
            if page.len() > SORTED_NAMES {
                page.pop_last();
            }
            Ok::<_, Error>(true)
        };
        for (folder, layer) in folders
            .iter()
            .flat_map(|folder| self.view.layers.iter().map(move |layer| (folder, layer)))
        {
            let from = RowKey::new(Table::Event)
                .on(layer.branch)
                .number(*folder)
                .number(cookie.saturating_add(1));
            for row in self
                .view
                .tables
                .history
                .scan_prefix(&from, RowKey::prefix_bytes(1))
            {
                if annal_env::is_interrupted() {
                    return Err(Error::Stopped);
                }
                let row = row?;
                let is_folder = || {
                    Ok(decode::<Event>(&row.value)?
                        .save()
                        .is_some_and(|save| save.kind == Kind::Folder))
                };
                if !add(RowKey(row.key.clone()), &is_folder)? {
                    break;
                }
            }
        }
        // Where history is off, names have no events.
        if let Some(folder) = present.filter(|_| self.view.tables.any_off()) {
            let mut after = Some(cookie);
            while let Some(cookie) = after.take() {
                let entries = unless(
                    Errno::NODATA,
                    self.names.db.page(&self.view, folder, cookie, SORTED_NAMES),
                )?;
                for (number, (at, name, entry)) in entries.into_iter().flatten().enumerate() {
                    let key = RowKey::new(Table::Entry)
                        .number(folder)
                        .number(at)
                        .name(&name);
                    after = (add(key, &|| Ok(entry.kind == Kind::Folder))?
                        && number + 1 == SORTED_NAMES)
                        .then_some(at);
                }
            }
        }
        Ok(page)
    }

    /// Goes through what has been in a name while it was a folder's. Its path and spelling are lent
    /// to each name below, so that a deep walk holds one of each.
    fn enter(
        &self,
        folder: &mut Name,
        tracer: &mut Tracer,
        wants: Wants,
        visit: Visit,
    ) -> Result<()> {
        let present = self
            .present(folder, Some(READ | SEARCH))?
            .filter(|item| item.kind == Kind::Folder)
            .map(|item| item.ino);
        let is_there = folder
            .present
            .is_some_and(|(_, entry)| entry.kind == Kind::Folder);
        let last = if is_there {
            None
        } else {
            self.last_folder(folder)?
        };
        let is_last = last.is_some_and(|(number, _)| number == folder.lineage.last_number());
        let may_list_last = last.is_some_and(|(_, may_list)| may_list);
        if present.is_none() && !may_list_last && !self.caller.is_root() {
            return Ok(());
        } else if folder.path.len() > MAX_PATH_BYTES {
            return Err(declined(
                "a path in it is longer than 8 KiB",
                "name a folder further down",
            ));
        }
        if let Some(marker) = self
            .marker
            .filter(|_| !(is_there || folder.is_among_all && is_last))
        {
            folder.spelling.extend([marker, b"all"].concat());
        }
        let path_bytes = folder.path.len();
        let spelling_bytes = folder.spelling.len();
        let folders = folder
            .lineage
            .tenures
            .iter()
            .map(|tenure| tenure.ino)
            .collect();
        let mut cookie = Some(0);
        while let Some(after) = cookie {
            let page = self.page(&folders, present, after, wants)?;
            cookie = page
                .last_key_value()
                .filter(|_| page.len() == SORTED_NAMES)
                .map(|((cookie, _), _)| *cookie);
            let mut names: Vec<_> = page
                .into_iter()
                .map(|((_, name), seen)| (name, seen))
                .collect();
            names.sort_unstable_by(|(one, _), (other, _)| one.cmp(other));
            for (own, seen) in names {
                for buffer in [&mut folder.path, &mut folder.spelling] {
                    buffer.push(b'/');
                    buffer.extend(&own);
                }
                let entry = present.map_or(Ok(None), |present| {
                    unless(Errno::NODATA, self.view.entry(present, &own))
                })?;
                let lineage = tracer.trace_within(&folder.path, self.view.until(), seen.folders)?;
                let mut name = Name {
                    path: std::mem::take(&mut folder.path),
                    spelling: std::mem::take(&mut folder.spelling),
                    has_way: folder.has_way && (is_there || may_list_last),
                    is_among_all: !is_there,
                    present: present.zip(entry.flatten()),
                    rights: READ | SEARCH,
                    lineage: &lineage,
                };
                self.names.db.env().rest();
                if wants(&own) && !visit(self, &name)? {
                    return Err(Error::Stopped);
                } else if seen.was_folder {
                    stacker::maybe_grow(128 << 10, 2 << 20, || {
                        self.enter(&mut name, tracer, wants, visit)
                    })?;
                }
                folder.path = name.path;
                folder.path.truncate(path_bytes);
                folder.spelling = name.spelling;
                folder.spelling.truncate(spelling_bytes);
            }
        }
        Ok(())
    }
}

impl Namespace {
    /// Visits what is below a path, and `with_top` the path itself. It need not exist any more, and
    /// nor need its folder.
    fn follow_trail(
        &self,
        caller: &Caller,
        typed: &[u8],
        with_top: bool,
        wants: Wants,
        visit: Visit,
    ) -> Result<()> {
        let db = &self.db;
        let marker = self.options.marker.as_deref();
        self.history.settle_all()?;
        let (view, path, spelling) = match self.find_subject(caller, typed)? {
            Some(subject) if subject.window.is_some() && !subject.root.is_folder() => {
                return Err(declined(
                    "it is one version",
                    "name the file without a moment, and use --since and --until",
                ));
            }
            Some(subject) if subject.window.is_some() => (
                subject.view.clone(),
                subject.view.path_of(subject.root.ino)?,
                typed.to_vec(),
            ),
            _ => {
                let (folder, walk) = self.deepest_folder(caller, typed)?;
                self.require(caller, walk.end(), SEARCH)?;
                let spot = self.spot(&self.node(walk.end())?)?;
                let rest = &typed[folder.len()..];
                let through_all = [
                    marker
                        .map(|marker| [marker, b"all"].concat())
                        .unwrap_or_default(),
                    b"/".to_vec(),
                ]
                .concat();
                let below = path::names(rest).collect::<Vec<_>>().join(&through_all[..]);
                (
                    spot.view,
                    [&spot.path, rest].concat(),
                    if rest.is_empty() {
                        folder.to_vec()
                    } else {
                        path::join(folder, &below)
                    },
                )
            }
        };
        let (view, _held) = db.freeze(&view)?;
        let above = path::split(&path)
            .map_or(Ok(None), |(above, _)| view.walk(above))?
            .map_or(ROOT, |above| above.ino);
        let present = view.walk(&path)?.map(|entry| (above, entry));
        let lineage = &*view.lineage(&path)?;
        let trail = Trail {
            names: self,
            caller,
            view,
            marker,
        };
        let mut top = Name {
            path,
            spelling,
            has_way: true,
            is_among_all: false,
            present,
            rights: SEARCH,
            lineage,
        };
        let is_known = |version| trail.version(&top, version, Some(READ)).transpose();
        if trail.present(&top, Some(READ))?.is_none()
            && lineage
                .versions
                .iter()
                .rev()
                .find_map(is_known)
                .transpose()?
                .is_none()
        {
            return Err(self.explain(
                typed,
                if present.is_some() {
                    Errno::ACCESS
                } else {
                    Errno::NOENT
                }
                .into(),
            ));
        }
        if with_top && !visit(&trail, &top)? {
            return Ok(());
        }
        unless_stopped(trail.enter(&mut top, &mut Tracer::new(&trail.view), wants, visit)).map(drop)
    }

    /// Offers a path for each name that has ever been below a folder and that `wants` takes, with
    /// whether it is gone.
    pub fn find_ever(
        &self,
        caller: &Caller,
        path: &[u8],
        wants: Wants,
        accept: &mut dyn FnMut(Vec<u8>, bool) -> bool,
    ) -> Result<()> {
        self.follow_trail(caller, path, false, wants, &mut |trail, name| {
            if trail.present(name, None)?.is_some() {
                return Ok(accept(name.spelling.clone(), false));
            }
            for version in name.lineage.versions.iter().rev() {
                if name.has_way && trail.is_plainly_kept(version)? {
                    return Ok(accept(trail.numbered(name, version), true));
                } else if let Some(item) = trail.version(name, version, None)? {
                    return Ok(accept(trail.opening(name, version, &item)?, true));
                }
            }
            Ok(true)
        })
    }

    /// Offers each kept version of a file, or of each file that has ever been below a folder,
    /// oldest first.
    pub fn texts_ever(
        &self,
        caller: &Caller,
        path: &[u8],
        span: &Span,
        accept: &mut dyn FnMut(Text) -> bool,
    ) -> Result<()> {
        let db = &self.db;
        let base = &self.base;
        let since = span.since.as_ref().map_or(Ok(WallNanos::MIN), |moment| {
            self.history.start_of(base, moment)
        })?;
        let times = since..=span.until.as_ref().map_or(Ok(WallNanos::MAX), |moment| {
            self.history.end_of(base, moment)
        })?;
        if times.is_empty() {
            return Err(declined("--since is later than --until", "swap them"));
        }
        self.follow_trail(caller, path, true, &|_| true, &mut |trail, name| {
            let mut growth = Growth::new(db, &trail.view, &name.lineage.versions);
            let mut offer = |item: Item, info| {
                let text = Text::new(db, &item.view, item.ino, &name.path, info);
                let Some(mut text) = unless(Errno::STALE, text)? else {
                    return Ok(true);
                };
                // If its rows are damaged, reading it will say so.
                text.continues = growth.continues(&text).unwrap_or(false);
                Ok::<_, Error>(accept(text))
            };
            let mut is_last_refused = false;
            let is_due = |version: &&Version| {
                version.save.kind == Kind::File && times.contains(&version.save.time)
            };
            for version in name.lineage.versions.iter().filter(is_due) {
                let item = trail.version(name, version, Some(READ))?;
                is_last_refused = item.is_none() && version.number == name.lineage.last_number();
                if let Some(item) = item {
                    let info = TextInfo {
                        path: trail.opening(name, version, &item)?,
                        version: Some((version.number, version.save.time)),
                    };
                    if !offer(item, info)? {
                        return Ok(false);
                    }
                }
            }
            // The present counts by itself if it is no version, or if that was saved before the
            // caller could read it.
            let Some((_, entry)) = name.present.filter(|(_, entry)| entry.kind == Kind::File)
            else {
                return Ok(true);
            };
            let inode = trail.view.named_inode(entry.ino)?;
            let last = name.lineage.versions.last();
            let is_a_version = last.is_some_and(|last| {
                (last.save.ino, last.save.written, last.left) == (entry.ino, inode.written, NOW)
            });
            if !(if is_a_version {
                is_last_refused
            } else {
                times.contains(&(inode.changed.as_nanos() as i64))
            }) {
                return Ok(true);
            }
            trail.present(name, Some(READ))?.map_or(Ok(true), |item| {
                offer(
                    item,
                    TextInfo {
                        path: name.spelling.clone(),
                        version: None,
                    },
                )
            })
        })
    }
}
