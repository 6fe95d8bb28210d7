//! The imports that have been made, which are a user's backups, and those that were cut short.

use std::collections::{BTreeSet, HashMap};

use annal_env::WallNanos;
use serde::{Deserialize, Serialize};

use super::{Authority, Catalog, CatalogEdit, Discarded, Pin, Snapshot, TrashId};
use crate::{Action, ActionId, Database, Ino, Result, Seq, View};

/// Beyond this many, the oldest that the policy does not keep are no longer listed.
const MAX_IMPORTS: usize = 10_000;
const MAX_UNFINISHED: usize = 64;
/// A volume that has had this many more is at other work, whose garbage must not pile up.
const TRANSACTIONS_WAITED: u64 = 10_000;

/// It stands for a path, so that there is none here to forget.
type Tag = [u8; 16];

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Imports {
    /// Oldest first.
    made: Vec<Import>,
    unfinished: Vec<Unfinished>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Import {
    path: Tag,
    moment: Snapshot,
    /// Up to this moment only other imports followed, and they left its folder alone.
    same_until: Seq,
    run: ImportRun,
}

/// What is known of an import for as long as a moment with its result is kept.
#[derive(Clone, Serialize, Deserialize)]
pub struct ImportRun {
    pub id: ActionId,
    pub action: Action,
    pub folder: Ino,
    pub added: u64,
    pub modified: u64,
    pub deleted: u64,
}

#[derive(Clone, Serialize, Deserialize)]
struct Unfinished {
    path: Tag,
    began: Seq,
    expires: WallNanos,
}

impl Catalog {
    /// Oldest first, each with a kept moment that has its result.
    pub fn imports(&self) -> impl Iterator<Item = (&ImportRun, Seq)> {
        let made = self.protection.imports.made.iter();
        made.map(|import| (&import.run, import.moment.seq))
    }

    /// For each import, whether it is among the last of its path that the policy keeps.
    fn imports_kept(&self) -> Vec<bool> {
        let last = self.policies().map(|policy| policy.last).max().unwrap_or(0);
        let mut later: HashMap<_, u32> = HashMap::new();
        let mut kept = Vec::new();
        for import in self.protection.imports.made.iter().rev() {
            let count = later
                .entry((import.moment.branch, import.path))
                .or_default();
            *count += 1;
            kept.push(*count <= last && self.is_live(import.moment.branch));
        }
        kept.reverse();
        kept
    }

    pub(super) fn import_pins(&self) -> impl Iterator<Item = Pin> {
        let imports = self.protection.imports.made.iter().zip(self.imports_kept());
        imports
            .filter(|(_, is_kept)| *is_kept)
            .map(|(import, _)| (import.moment.branch, import.moment.seq))
    }

    /// The first moment with an import's result that retention keeps, or that is `named`.
    fn kept_result(&self, import: &Import, named: &BTreeSet<Pin>) -> Option<Seq> {
        let Snapshot { branch, seq, .. } = import.moment;
        let points = &self.kept.points;
        let point = points.get(points.partition_point(|point| point.seq < seq));
        let snapshot = named
            .range((branch, seq)..=(branch, import.same_until))
            .next();
        let candidates = [
            Some(seq.max(self.kept.horizon)),
            point.map(|point| point.seq),
            snapshot.map(|(_, seq)| *seq),
        ];
        let first = candidates.into_iter().flatten().min();
        first.filter(|first| *first <= import.same_until && self.is_live(branch))
    }
}

impl CatalogEdit<'_> {
    /// What is no longer pinned may lose its rows, so a longer policy must not find it listed.
    pub(super) fn drop_lapsed_imports(&mut self) {
        let made = &self.protection.imports.made;
        if made.is_empty() {
            return;
        }
        let surplus = made.len().saturating_sub(MAX_IMPORTS);
        let named = self
            .snapshots
            .values()
            .map(|it| (it.branch, it.seq))
            .collect();
        let mut moments = Vec::new();
        for (at, (import, is_pinned)) in made.iter().zip(self.imports_kept()).enumerate() {
            moments.push(if is_pinned {
                Some(import.moment.seq)
            } else {
                self.kept_result(import, &named).filter(|_| at >= surplus)
            });
        }
        if made
            .iter()
            .map(|import| Some(import.moment.seq))
            .eq(moments.iter().copied())
        {
            return;
        }
        let mut moments = moments.into_iter();
        self.change_protection(|protection| {
            protection.imports.made.retain_mut(|import| {
                let moment = moments.next().flatten();
                import.moment.seq = moment.unwrap_or_default();
                moment.is_some()
            });
        });
        self.note_garbage();
    }
}

impl Database {
    /// Says that an import is storing content. If it is cut short, that stays for the next attempt.
    pub fn begin_import(&self, path: &[u8]) -> Result<()> {
        let begun = Unfinished {
            path: self.tables.tag(path),
            began: self.newest(),
            expires: self.in_a_week(),
        };
        self.edit_catalog(|catalog| {
            catalog.change_protection(|protection| {
                let unfinished = &mut protection.imports.unfinished;
                unfinished.retain(|earlier| earlier.path != begun.path);
                unfinished.truncate(MAX_UNFINISHED - 1);
                unfinished.insert(0, begun);
            });
            Ok(())
        })
    }

    /// Whether content that no file has may yet be wanted by an import.
    pub fn awaits_import(&self) -> bool {
        let now = self.env().wall();
        let newest = self.newest();
        let catalog = self.catalog();
        let mut unfinished = catalog.protection.imports.unfinished.iter();
        unfinished.any(|import| now < import.expires && newest < import.began + TRANSACTIONS_WAITED)
    }

    /// The view must be held. `untouched` are the folders of earlier imports that this one has left
    /// alone. Without the passphrase, the import that it displaces from `last:N` goes in the trash
    /// as a snapshot.
    pub fn record_import(
        &self,
        view: &View,
        path: &[u8],
        run: ImportRun,
        untouched: &BTreeSet<Ino>,
        authority: Authority,
    ) -> Result<Option<TrashId>> {
        let seq = view.until();
        let import = Import {
            path: self.tables.tag(path),
            moment: Snapshot {
                branch: view.branch(),
                seq,
                time: run.action.ended,
                is_whole: false,
            },
            same_until: seq,
            run,
        };
        let expires = self.in_a_week();
        self.edit_catalog(|catalog| {
            let kept_before = catalog.imports_kept();
            // The import has been made, and then only displaces none.
            let is_listed = authority == Authority::Passphrase || catalog.has_room_in_trash();
            catalog.change_protection(|protection| {
                let Imports { made, unfinished } = &mut protection.imports;
                unfinished.retain(|begun| begun.path != import.path);
                for earlier in made.iter_mut() {
                    if earlier.same_until + 1 == seq && untouched.contains(&earlier.run.folder) {
                        earlier.same_until = seq;
                    }
                }
                if is_listed {
                    made.push(import);
                }
            });
            let mut changes = kept_before.into_iter().zip(catalog.imports_kept());
            let Some(at) = changes.position(|(before, now)| before && !now) else {
                return Ok(None);
            };
            if authority == Authority::Passphrase {
                return Ok(None);
            }
            let displaced = catalog.protection.imports.made[at].moment;
            let name = Snapshot::name_for("import", displaced.time);
            Ok(Some(catalog.put_in_trash(
                Discarded::Snapshot(name, displaced),
                expires,
            )))
        })
    }
}
