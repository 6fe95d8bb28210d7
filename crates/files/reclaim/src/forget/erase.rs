//! Taking what is forgotten out of the present, and then out of the rows of the past.

use annal_branch::{Branches, Editor};
use annal_engine::Need;
use annal_fs::Kind;
use annal_history::Tracer;
use annal_log::codec::{decode, encode};
use annal_rows::NOW;
use annal_rows::{
    Body, BranchRecord, Change, Database, Entry, Error, Event, Ino, Inode, Name, ROOT, Result,
    RowKey, Save, Seq, Side, Swept, Table, View, path,
};

use super::scope::Erasure;
use super::{Order, Stage, Until};
use crate::Collector;

const REWRITTEN_BYTES: u64 = 8 << 20;
/// The tables in the order in which they are erased, where `None` is all the others. Names go
/// first, so that none is left without its inode, and inodes before their extents, so that a reader
/// gets an error and never zeros.
const PHASES: [Option<Table>; 3] = [Some(Table::Entry), Some(Table::Inode), None];

impl Collector {
    /// Leaves no present that sees a row of the scope from up to the moment that it returns.
    pub(super) fn detach(&self, order: &Order) -> Result<(Erasure, Until)> {
        let mut scope = Erasure::find(&self.db, order, true)?;
        let views = self.db.live_views();
        let until = if order.keeps_present {
            self.branches.settle_all()?;
            let mut until = Until(self.db.close_moment(), Default::default());
            for view in &views {
                // A version that was saved while writers were still let in uses the old rows too.
                let work =
                    |editor: &mut Editor| renew(editor, &scope).map(|()| editor.before.until());
                until.1.insert(
                    view.branch(),
                    self.branches
                        .get(view.branch())
                        .large_transaction(order.user, Need::Nothing, work)?
                        .0,
                );
            }
            self.make_stand_ins(&scope, &mut until)?;
            until
        } else {
            for view in &views {
                self.branches.get(view.branch()).large_transaction(
                    order.user,
                    Need::Nothing,
                    |editor| remove(editor, &scope),
                )?;
            }
            // More may have come before it was removed, and anything that has been moved away since
            // must stay.
            scope = Erasure::find(&self.db, order, false)?;
            for branch in self.branches.in_use() {
                for ino in branch
                    .open_files()
                    .into_iter()
                    .filter(|ino| scope.inodes.contains(ino))
                {
                    branch.lock().revoke(ino)?;
                }
            }
            Until(self.db.close_moment(), Default::default())
        };
        Ok((scope, until))
    }

    /// A chunk of which a file uses only a part may still hold bytes that were overwritten. This
    /// destroys nothing.
    pub(super) fn shed_old_bytes(&self, scope: &Erasure) -> Result<()> {
        for view in self.db.live_views().iter() {
            for ino in scope.inodes.iter() {
                self.shed_from_file(view, *ino)?;
            }
        }
        Ok(())
    }

    fn shed_from_file(&self, view: &View, ino: Ino) -> Result<()> {
        let mut offset = 0;
        while let Some(inode) = view.find_inode(ino)?
            && let Some(first) = self
                .db
                .extents_after(view, ino, &inode, offset)?
                .first()
                .copied()
        {
            let from = first.start.max(offset);
            let mut is_partial = false;
            offset = from.saturating_add(REWRITTEN_BYTES);
            for placed in self
                .db
                .plan_read(view, ino, from, REWRITTEN_BYTES as usize)?
                .extents
            {
                // It is judged by the whole extent, which the edge of the range may have cut.
                let whole = self
                    .db
                    .extents_after(view, ino, &inode, placed.start)?
                    .first()
                    .map_or(placed.extent, |whole| whole.extent);
                let ends = [
                    whole.offset..whole.offset + whole.bytes.min(1 << 20),
                    whole.offset + whole.bytes.saturating_sub(1 << 20)..whole.offset + whole.bytes,
                ];
                for (side, range) in ends.into_iter().enumerate() {
                    let mut chunks = Vec::new();
                    self.db
                        .engine
                        .content
                        .visit_chunks(whole.stream, range, &mut |chunk| {
                            chunks.push(chunk.is_whole);
                            Ok(())
                        })?;
                    is_partial |= (if side == 0 {
                        chunks.first()
                    } else {
                        chunks.last()
                    }) != Some(&true);
                }
                if is_partial {
                    break;
                }
            }
            if is_partial {
                self.rewrite(view, ino, from..offset)?;
            }
        }
        Ok(())
    }

    pub(super) fn erase(&self, scope: &Erasure, until: Until) -> Result<()> {
        self.record_stage(Some(&Stage::Erasing(scope.clone(), until.clone())))?;
        self.unname_programs(scope)?;
        let eraser = Eraser {
            db: &self.db,
            branches: &self.branches,
            scope,
            until,
            views: self.db.live_views(),
        };
        let names: Vec<&Name> = scope.names.iter().map(|(name, _)| name).collect();
        let mut stale = Vec::new();
        for watcher in self.db.all_watchers() {
            stale.push((watcher.expect_erasure(&scope.inodes, &names)?, watcher));
        }
        let erased = eraser.erase_events().and_then(|()| {
            PHASES
                .into_iter()
                .try_for_each(|phase| eraser.erase_rows(phase))
        });
        self.db.note_rewrite();
        for (stale, watcher) in stale {
            watcher.finish_erasure(stale);
        }
        erased?;
        self.erase_traces(scope, &eraser.until)?;
        let branches: Vec<_> = self.db.catalog().branches.keys().copied().collect();
        for branch in branches {
            self.drop_erased_saves(branch, &scope.inodes)?;
        }
        self.watchman.forget(&scope.inodes, |name| {
            scope.has_name(name.folder, &name.name, Seq::ZERO..NOW)
        })?;
        self.note_garbage()?;
        self.record_stage(Some(&Stage::Purging))
    }
}

fn remove(editor: &mut Editor, scope: &Erasure) -> Result<()> {
    for (at, home) in scope.homes.iter().enumerate() {
        let Some((parent, name)) = path::split(&home.path) else {
            continue;
        };
        let found = editor.view.walk(parent)?.map_or(Ok(None), |folder| {
            Side::find(&editor.view, &Name::new(folder.ino, name))
        })?;
        if let Some(side) = found.filter(|side| at == 0 || scope.inodes.contains(&side.ino)) {
            editor.remove_tree(side)?;
        }
    }
    Ok(())
}

/// Writes every row of what is present again, so that the old rows can go. Its version keeps its
/// number.
fn renew(editor: &mut Editor, scope: &Erasure) -> Result<()> {
    let before = editor.before.clone();
    for ino in scope.inodes.iter().copied().filter(|ino| *ino != ROOT) {
        let Some(inode) = before.find_inode(ino)? else {
            continue;
        };
        let names = before.names(ino, &inode).collect::<Result<Vec<_>>>()?;
        let last = |name: &Name| {
            Ok(Tracer::new(&before)
                .trace(&before.path_to(name)?, before.until())?
                .versions
                .pop())
        };
        let versions = names.iter().map(last).collect::<Result<Vec<_>>>()?;
        editor.step(|transaction| {
            for (name, version) in names.iter().zip(versions) {
                transaction.set_entry(
                    name,
                    Some(Entry {
                        ino,
                        kind: inode.kind,
                        renamed: true,
                    }),
                );
                if *name != inode.home {
                    transaction.put(RowKey::link(ino, name.folder, &name.name), &true);
                }
                let save = transaction.save(ino, &inode);
                let save = version.map_or(save, |last| Save {
                    time: last.save.time,
                    user: last.save.user,
                    skipped: last.number - 1,
                    ..save
                });
                transaction.add_event(name, Event::Saved(save));
            }
            for name in before.xattr_names(ino, &inode)? {
                transaction.put(
                    RowKey::xattr(ino, &name),
                    serde_bytes::Bytes::new(&before.xattr(ino, &inode, &name)?.unwrap_or_default()),
                );
            }
            if inode.history_off.is_some() {
                transaction.put(RowKey::new(Table::Off).number(ino), &true);
            }
            transaction.put_inode(
                ino,
                &Inode {
                    layouts: inode.layouts + 1,
                    ..inode.clone()
                },
            );
            transaction.changes.push(Change::Touched(ino));
            Ok(())
        })?;
        if inode.body == Body::Extents {
            editor.copy_extents((&before, ino, &inode), ino, inode.layouts + 1)?;
        }
    }
    Ok(())
}

struct Eraser<'a> {
    db: &'a Database,
    branches: &'a Branches,
    scope: &'a Erasure,
    until: Until,
    views: Vec<View>,
}

impl Eraser<'_> {
    fn has(&self, ino: Ino) -> bool {
        self.scope.inodes.contains(&ino)
    }

    fn is_in_a_present(&self, row: &Swept) -> Result<bool> {
        for view in self.views.iter().filter(|view| {
            view.layers
                .iter()
                .any(|layer| layer.branch == row.key.branch())
        }) {
            if view
                .get(row.key.clone())?
                .is_some_and(|(born, payload)| born == row.born && payload == row.payload)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// What a row's payload is to become, if it is to change. An empty one hides whatever an older
    /// layer has.
    fn fate(&self, row: &Swept) -> Result<Option<Vec<u8>>> {
        let key = &row.key;
        let owner = row.key.owner();
        let when = row.born..row.died;
        let is_entry = key.is_in(Table::Entry);
        let is_own = self.has(owner) && owner != ROOT;
        if row.payload.is_empty() {
            return Ok(Some(Vec::new()));
        }
        let goes = match row.inode()? {
            _ if is_entry => {
                self.has(decode::<Entry>(&row.payload)?.ino)
                    || self.scope.has_name(owner, key.name_after(2), when)
            }
            _ if is_own => true,
            _ if key.is_in(Table::Link) => {
                self.scope
                    .has_name(Ino(key.number_at(1)), key.name_after(2), when)
            }
            Some(inode)
                if owner != ROOT
                    && self
                        .scope
                        .has_name(inode.home.folder, &inode.home.name, when) =>
            {
                let view = self.db.present_of(key.branch());
                let entry = view
                    .tables
                    .name_key(Table::Entry, inode.home.folder, &inode.home.name);
                // The name stays if it has gone on, with its folder, into a present.
                if view.at(row.born).get(entry.clone())?.is_some()
                    || view.at(row.died - 1).get(entry)?.is_some()
                {
                    return Ok(None);
                }
                // The row stays for its other names, for what is in it, or for the extents that a
                // branch shares.
                let is_forked = |branch: &BranchRecord| {
                    branch.parent.is_some_and(|(parent, seq)| {
                        parent == key.branch() && (row.born..row.died).contains(&seq)
                    })
                };
                let shares_extents = inode.body == Body::Extents
                    && self.db.catalog().branches.values().any(is_forked);
                let stays = inode.has_other_names() || inode.kind == Kind::Folder || shares_extents;
                let nameless = Inode {
                    home: Name::new(
                        if self.has(inode.home.folder) {
                            ROOT
                        } else {
                            inode.home.folder
                        },
                        b"",
                    ),
                    ..inode
                };
                return Ok((!self.is_in_a_present(row)?)
                    .then(|| if stays { encode(&nameless) } else { Vec::new() }));
            }
            _ => false,
        };
        // An abandoned layout looks present, and the one in use has been written again.
        Ok((goes && (key.is_in(Table::Extent) || !self.is_in_a_present(row)?)).then(Vec::new))
    }

    /// Parents go before their branches, whose rows may then have nothing left to hide.
    fn erase_rows(&self, phase: Option<Table>) -> Result<()> {
        let db = self.db;
        let tables = &self.db.tables;
        let branches: Vec<_> = db.catalog().branches.keys().copied().collect();
        for view in branches.into_iter().map(|branch| db.present_of(branch)) {
            let prefix = phase.map_or(RowKey::of_branch(view.branch()), |table| {
                RowKey::new(table).on(view.branch())
            });
            for row in tables.sweep(&prefix) {
                let row = row?;
                let own_phase = PHASES
                    .into_iter()
                    .flatten()
                    .find(|table| row.key.is_in(*table));
                let is_due = own_phase == phase
                    && (row.born <= self.until.on(view.branch()) || row.payload.is_empty());
                let Some(payload) = is_due.then(|| self.fate(&row)).transpose()?.flatten() else {
                    continue;
                };
                let is_needed =
                    !payload.is_empty() || view.get_below(1, row.key.clone())?.is_some();
                let changes = !is_needed || payload != row.payload;
                if changes {
                    self.branches
                        .get(view.branch())
                        .amend(&row, is_needed.then_some(&payload))?;
                }
                db.pace(changes)?;
            }
        }
        Ok(())
    }

    fn erase_events(&self) -> Result<()> {
        let db = self.db;
        let history = &self.db.tables.history;
        let branches: Vec<_> = db.catalog().branches.keys().copied().collect();
        for view in branches.into_iter().map(|branch| db.present_of(branch)) {
            for row in history.sweep(
                &RowKey::new(Table::Event).on(view.branch()),
                RowKey::prefix_bytes(0),
            ) {
                let row = row?;
                let mut key = RowKey(row.key.clone());
                let event: Event = decode(&row.value)?;
                let seq = key.pop_seq();
                let folder = key.owner();
                let name = key.name_after(2);
                let still_there = || {
                    Ok::<_, Error>(
                        view.entry(folder, name)?
                            .is_some_and(|entry| !self.has(entry.ino)),
                    )
                };
                let is_first = || {
                    Ok::<_, Error>(
                        view.events(folder, name)
                            .next()
                            .transpose()?
                            .is_some_and(|(first, _)| first == seq),
                    )
                };
                let new = match event {
                    _ if seq > self.until.on(view.branch()) => continue,
                    Event::Left | Event::Moved if is_first()? => None,
                    Event::Left | Event::Moved => continue,
                    Event::Saved(save) | Event::Arrived { save, .. } if self.has(save.ino) => None,
                    _ if self.scope.has_name(folder, name, seq..seq + 1) && !still_there()? => None,
                    Event::Arrived { save, path, .. } if self.scope.has_path(&path) => {
                        Some(Event::Saved(save))
                    }
                    _ => continue,
                };
                db.commit(|_, batch| {
                    batch.put_history(&row.key, new.map(|event| encode(&event).into()))
                });
                db.pace(true)?;
            }
        }
        Ok(())
    }
}
