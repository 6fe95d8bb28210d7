//! Listing the folders that windows make up: the versions of a name, and all the names of a folder.

use std::collections::BTreeSet;

use annal_fs::{Caller, Errno, Kind, Listed, NodeId};
use annal_rows::acl::{READ, SEARCH};
use annal_rows::{Ino, NOW, Result, RowKey, Table, View, damaged, path, unless};
use jiff::Timestamp;

use super::{Namespace, Window};
use crate::lineage::Version;
use crate::resolve::Item;
use crate::{Lineages, Target, Tracer};

const NAMES_PER_PAGE: usize = 128;
const MAX_EXTENSION_BYTES: usize = 24;
/// The cookies of `.` and `..` come first.
pub const DOTS: u64 = 2;

type Offer<'a> = &'a mut dyn FnMut(&[u8], u64, &Version, &Item) -> Result<bool>;

/// Sorts by age, whatever the clock did.
pub(super) fn version_name(version: &Version) -> String {
    let time = Timestamp::from_nanosecond(version.save.time.into()).unwrap_or_default();
    format!(
        "{:08}_{}",
        version.number,
        time.strftime("%Y-%m-%dT%H%M%SZ")
    )
}

/// What follows that in a listing, so that a file manager knows what to open it with.
pub(super) fn extension<'a>(version: &Version, path: &'a [u8]) -> &'a [u8] {
    let name = path::split(path).map_or(path, |(_, name)| name);
    let from_dot = |end: usize| {
        name[..end]
            .iter()
            .rposition(|byte| *byte == b'.')
            .filter(|dot| *dot > 0)
    };
    let Some(dot) = from_dot(name.len()).filter(|_| version.save.kind != Kind::Folder) else {
        return b"";
    };
    let start = from_dot(dot)
        .filter(|before| &name[*before..dot] == b".tar")
        .unwrap_or(dot);
    let is_plain = name[start..]
        .iter()
        .all(|byte| byte.is_ascii_alphanumeric() || b"._+-".contains(byte));
    if is_plain && name.len() - start <= MAX_EXTENSION_BYTES {
        &name[start..]
    } else {
        b""
    }
}

pub(super) fn version_number(name: &[u8]) -> Option<u64> {
    std::str::from_utf8(name)
        .ok()?
        .split_once('_')?
        .0
        .parse()
        .ok()
        .filter(|number| *number > 0)
}

impl Namespace {
    /// An entry here gets its node only when it is looked up, so the listing gives the folder's
    /// own.
    pub fn list_made(
        &self,
        caller: &Caller,
        node: NodeId,
        window: &Window,
        cookie: u64,
        accept: &mut dyn FnMut(Listed) -> bool,
    ) -> Result<()> {
        let mut offer = |name: &[u8], cookie, kind| {
            accept(Listed {
                name,
                cookie,
                node,
                kind,
                lookup: None,
            })
        };
        match &window.target {
            Target::Versions(view, _) => {
                let listed = cookie.max(DOTS) - DOTS;
                let question = self.question(view, &window.path);
                let lineage =
                    question.lineage(|lineage| listed > 0 && lineage.last_number() > listed)?;
                for version in &lineage.versions[lineage
                    .versions
                    .partition_point(|version| version.number <= listed)..]
                {
                    let is_shown =
                        |item: Item| unless(Errno::ACCESS, self.require_in(caller, &item, SEARCH));
                    let is_kept = unless(Errno::NOENT, question.item_of(version))?
                        .map_or(Ok(None), is_shown)?
                        .is_some();
                    if is_kept
                        && !offer(
                            &[
                                version_name(version).as_bytes(),
                                extension(version, &window.path),
                            ]
                            .concat(),
                            version.number + DOTS,
                            version.save.kind,
                        )
                    {
                        break;
                    }
                }
                Ok(())
            }
            Target::All(view, _) => {
                let mut offer = |name: &[u8], cookie, _: &Version, item: &Item| {
                    Ok(offer(name, cookie, item.kind))
                };
                self.list_all(caller, view, &self.all_path(window)?, cookie, &mut offer)
            }
            _ => Err(Errno::NOTDIR.into()),
        }
    }

    /// Offers each name that a folder has held with its cookie, and the last of its versions that
    /// is kept.
    pub fn list_all(
        &self,
        caller: &Caller,
        view: &View,
        path: &[u8],
        mut cookie: u64,
        offer: Offer,
    ) -> Result<()> {
        if view.until() == NOW && cookie <= DOTS {
            self.history.settle_all()?;
        }
        let view = &view.at(self.db.end_of(view));
        let folders: BTreeSet<Ino> = view
            .lineage(path)?
            .tenures
            .iter()
            .map(|tenure| tenure.ino)
            .collect();
        loop {
            let mut names = BTreeSet::new();
            for folder in &folders {
                names_with_events(view, *folder, cookie, &mut names)?;
            }
            if names.is_empty() {
                return Ok(());
            }
            let mut tracer = Tracer::new(view);
            for (next, name) in names {
                cookie = next;
                let path = path::join(path, &name);
                let lineage = tracer.trace(&path, view.until())?;
                let last = self
                    .question(view, &path)
                    .first_listed(lineage.versions.iter().rev());
                let Some((version, item)) = unless(Errno::NOENT, last)? else {
                    continue;
                };
                let visible =
                    unless(Errno::ACCESS, self.require_in(caller, &item, READ))?.is_some();
                if visible && !offer(&name, cookie, &version, &item)? {
                    return Ok(());
                }
            }
        }
    }
}

/// Adds the names after `cookie` that have events in a folder, keeping only the first page of
/// `names`.
fn names_with_events(
    view: &View,
    folder: Ino,
    cookie: u64,
    names: &mut BTreeSet<(u64, Vec<u8>)>,
) -> Result<()> {
    for layer in view.layers.iter() {
        let mut from = RowKey::new(Table::Event)
            .on(layer.branch)
            .number(folder)
            .number(cookie.saturating_add(1));
        // One seek for each name steps over its versions.
        while let Some(row) = view
            .tables
            .history
            .scan_prefix(&from, RowKey::prefix_bytes(1))
            .next()
        {
            let key = RowKey(row?.key);
            let found = (key.cookie_after(cookie)?, key.name_after(2).to_vec());
            names.insert(found.clone());
            if names.len() > NAMES_PER_PAGE && names.pop_last() == Some(found) {
                break;
            }
            let before = std::mem::replace(&mut from, key);
            from.pop_seq();
            from = from.number(NOW);
            if from <= before {
                return Err(damaged("an event's key does not parse"));
            }
        }
    }
    Ok(())
}
