//! Listing the folders that windows make up: the versions of a name, and all the names of a folder.

use std::collections::BTreeSet;

use annal_fs::{Caller, Errno, Kind, Listed, NodeId};
use jiff::Timestamp;

use super::{Past, Window};
use crate::history::{Item, Target, Tracer, Version};
use crate::present::acl::READ;
use crate::rows::{Ino, NOW, RowKey, Table, View};
use crate::{Result, path};

const NAMES_PER_PAGE: usize = 128;
/// The cookies of `.` and `..` come first.
pub(crate) const DOTS: u64 = 2;

/// Sorts by age, whatever the clock did.
pub(super) fn version_name(number: usize, version: &Version) -> String {
    let time = Timestamp::from_nanosecond(version.save.time.into()).unwrap_or_default();
    format!("{number:08}_{}", time.strftime("%Y-%m-%dT%H%M%SZ"))
}

pub(super) fn version_number(name: &[u8]) -> Option<usize> {
    std::str::from_utf8(name).ok()?.split_once('_')?.0.parse().ok().filter(|number| *number > 0)
}

impl Past {
    /// An entry here gets its node only when it is looked up, so the listing gives the folder's own.
    pub fn list_made(
        &self,
        caller: &Caller,
        node: NodeId,
        window: &Window,
        cookie: u64,
        accept: &mut dyn FnMut(Listed) -> bool,
    ) -> Result<()> {
        let mut offer = |name: &[u8], cookie, kind| accept(Listed { name, cookie, node, kind, lookup: None });
        match &window.target {
            Target::Versions(view, _) => {
                let listed = (cookie.max(DOTS) - DOTS) as usize;
                let lineage = self
                    .question(view, &window.path)
                    .lineage(|lineage| listed > 0 && lineage.versions.len() > listed)?;
                let mut versions = (1..).zip(&lineage.versions).skip(listed);
                versions.all(|(number, version)| {
                    offer(version_name(number, version).as_bytes(), number as u64 + DOTS, version.save.kind)
                });
                Ok(())
            }
            Target::All(view, _) => self.list_all(caller, view, &self.all_path(window)?, cookie, &mut offer),
            _ => Err(Errno::NOTDIR.into()),
        }
    }

    fn list_all(
        &self,
        caller: &Caller,
        view: &View,
        path: &[u8],
        mut cookie: u64,
        offer: &mut dyn FnMut(&[u8], u64, Kind) -> bool,
    ) -> Result<()> {
        let mut writer = self.volume.lock(view);
        if view.until() == NOW && cookie <= DOTS && self.volume.engine.log.is_writable() {
            writer.settle_everything()?;
        }
        let view = &view.at(view.until().min(writer.seal()));
        drop(writer);
        let folders: BTreeSet<Ino> = view.lineage(path)?.tenures.iter().map(|tenure| tenure.ino).collect();
        loop {
            let mut names = BTreeSet::new();
            for folder in &folders {
                view.names_with_events(*folder, cookie, &mut names)?;
            }
            if names.is_empty() {
                return Ok(());
            }
            let mut tracer = Tracer::new(view);
            for (next, name) in names {
                cookie = next;
                let Some(last) = tracer.trace(&path::join(path, &name), view.until())?.versions.pop() else { continue };
                let Version { save, folder, .. } = last;
                let visible = match self.require_in(
                    caller,
                    &Item { view: view.at(save.at), ino: save.ino, kind: save.kind, folder },
                    READ,
                ) {
                    Err(crate::Error::Refused(Errno::ACCESS)) => false,
                    allowed => allowed.map(|()| true)?,
                };
                if visible && !offer(&name, cookie, save.kind) {
                    return Ok(());
                }
            }
        }
    }
}

impl View {
    /// Adds the names after `cookie` that have events in a folder, keeping only the first page of `names`.
    fn names_with_events(&self, folder: Ino, cookie: u64, names: &mut BTreeSet<(u64, Vec<u8>)>) -> Result<()> {
        for layer in self.layers.iter() {
            let mut from = RowKey::new(Table::Event).on(layer.branch).number(folder).number(cookie.saturating_add(1));
            // One seek for each name steps over its versions.
            while let Some(row) = self.tables.history.scan_prefix(&from, RowKey::prefix_bytes(1)).next() {
                from = RowKey(row?.key);
                let found = (from.number_at(1), from.name_after(2).to_vec());
                names.insert(found.clone());
                if names.len() > NAMES_PER_PAGE && names.pop_last() == Some(found) {
                    break;
                }
                from.pop_seq();
                from = from.number(NOW);
            }
        }
        Ok(())
    }
}
