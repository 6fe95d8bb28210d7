//! What is gone from a folder, for `log --deleted`.

use std::collections::BTreeMap;

use annal_fs::{Caller, Errno, Kind};
use annal_rows::{Result, Seq, path, unless};

use super::VersionInfo;
use crate::{Delta, Namespace, Subject, walk_tree};

/// About what a deleted name costs while it waits for its turn, beside its path.
const BYTES_PER_NAME: usize = 160;

/// When a name was deleted, and its path.
type Gone = (Seq, Vec<u8>);

/// The newest deletions that fit in memory.
#[derive(Default)]
struct Batch {
    names: BTreeMap<Gone, VersionInfo>,
    bytes: usize,
    /// The newest that did not fit.
    dropped: Option<Gone>,
}

impl Batch {
    fn add(&mut self, gone: Gone, version: VersionInfo, max_bytes: usize) {
        if self.dropped.as_ref().is_some_and(|dropped| gone < *dropped) {
            return;
        }
        self.bytes += BYTES_PER_NAME + gone.1.len();
        self.names.insert(gone, version);
        while self.bytes > max_bytes
            && self.names.len() > 1
            && let Some((oldest, _)) = self.names.pop_first()
        {
            self.bytes -= BYTES_PER_NAME + oldest.1.len();
            self.dropped = Some(oldest);
        }
    }
}

impl Namespace {
    /// Offers the last version of each name that is gone from a folder or from the folders below
    /// it, with its path. The last to go comes first.
    pub fn deleted(
        &self,
        caller: &Caller,
        path: &[u8],
        accept: &mut dyn FnMut(Vec<u8>, VersionInfo) -> bool,
    ) -> Result<()> {
        let subject = self.subject(caller, path)?;
        if !subject.root.is_folder() {
            return Err(Errno::NOTDIR.into());
        }
        let mut newest: Option<Gone> = None;
        loop {
            let mut batch = Batch::default();
            self.visit_deleted(caller, &subject, path, &mut |gone, version| {
                if newest.as_ref().is_none_or(|newest| gone <= *newest) {
                    batch.add(gone, version, self.db.memory_bytes / 8);
                }
            })?;
            for ((_, gone), version) in batch.names.into_iter().rev() {
                let moment = version.path.unwrap_or_default();
                let path = self
                    .marker()
                    .map(|marker| [&gone, marker, &moment].concat());
                if !accept(gone, VersionInfo { path, ..version }) {
                    return Ok(());
                }
            }
            newest = batch.dropped;
            if newest.is_none() {
                return Ok(());
            }
        }
    }

    fn visit_deleted(
        &self,
        caller: &Caller,
        subject: &Subject,
        path: &[u8],
        visit: &mut dyn FnMut(Gone, VersionInfo),
    ) -> Result<()> {
        let view = &subject.view;
        let present = self.db.present_of(view.branch());
        walk_tree(
            &self.db,
            view,
            subject.root.clone(),
            &mut |delta: &Delta| {
                let Some(folder) = delta
                    .new
                    .as_ref()
                    .filter(|side| side.is_folder() && !subject.lacks(side))
                else {
                    return Ok(false);
                };
                if unless(
                    Errno::ACCESS,
                    subject.require_readable(caller, folder.ino, &folder.inode),
                )?
                .is_none()
                {
                    return Ok(false);
                }
                self.list_all(
                    caller,
                    view,
                    &view.path_of(folder.ino)?,
                    0,
                    &mut |name, _, version, item| {
                        let is_elsewhere = subject.window.is_none()
                            && present.linked_inode(item.ino)?.is_some_and(|inode| {
                                inode.kind == Kind::Folder || inode.written == version.save.written
                            });
                        if view.entry(folder.ino, name)?.is_none() && !is_elsewhere {
                            let is_only_a_way =
                                item.kind == Kind::Folder && item.view.only.is_some();
                            let moment = if is_only_a_way {
                                "all".into()
                            } else {
                                format!("v{}", version.number)
                            };
                            let info = VersionInfo {
                                number: version.number,
                                time: version.save.time,
                                kind: item.kind,
                                size: item.view.named_inode(item.ino)?.size,
                                user: version.save.user,
                                by: self.db.attribution(version.save.action)?,
                                moment: version.save.at.0,
                                // For now, only what follows the marker.
                                path: Some(moment.into_bytes()),
                            };
                            visit(
                                (
                                    version.left,
                                    path::join(&[path, &delta.path].concat(), name),
                                ),
                                info,
                            );
                        }
                        Ok(true)
                    },
                )?;
                Ok(true)
            },
        )
    }
}
