//! Joining the events of thinned versions, so that a name that is saved all day costs a few rows
//! and keeps its numbers.

use annal_env::WallNanos;
use annal_fs::Kind;
use annal_log::codec::{decode, encode};
use annal_rows::{BranchId, Event, Ino, Result, RowKey, Save, Seq, Table};

use super::{Pass, SECOND};

/// Events are read one part at a time, so that a long pass holds no replaced run for long.
const MEMORY_PER_EVENT: usize = 8192;
const LEAST_PART: usize = 8;
/// A file this old is no temporary, so a rename would take all of its name's history along.
const SETTLED_AFTER: WallNanos = 60 * SECOND;

/// Some of one name's events, in order.
struct Stretch {
    name: RowKey,
    events: Vec<(Seq, Event)>,
    is_start: bool,
    /// If no event follows these, a time at which that was so.
    is_end_at: Option<WallNanos>,
}

impl Pass<'_> {
    /// Goes on from where the last pass stopped, and round to there. It stops sooner if
    /// `has_done_enough` says so, given the number of events so far.
    pub(super) fn thin_events(&self, has_done_enough: impl Fn(u64) -> bool) -> Result<()> {
        let history = &self.db.tables.history;
        let resume = &self.collector.next_name;
        let moves = history
            .sweep(&RowKey::new(Table::Move), RowKey::prefix_bytes(0))
            .map(|row| Ok(Seq(RowKey(row?.key).number_at(0))));
        let moves: Vec<Seq> = moves.collect::<Result<_>>()?;
        let start = resume
            .lock()
            .take()
            .unwrap_or_else(|| RowKey::new(Table::Event));
        let tables = || {
            self.catalog
                .branches
                .keys()
                .map(|branch| RowKey::new(Table::Event).on(*branch))
        };
        let later = tables()
            .filter(|table| table.branch() >= start.branch())
            .map(|table| table.max(start.clone()));
        let earlier = tables().filter(|table| *table < start);
        let mut count = 0;
        for (mut from, has_wrapped) in later
            .map(|from| (from, false))
            .chain(earlier.map(|from| (from, true)))
        {
            let mut split_name = None;
            while let Some(next) = self.thin_part(&from, &mut split_name, &moves, &mut count)? {
                from = next;
                if split_name.is_none() && has_wrapped && from >= start {
                    break;
                } else if split_name.is_none() && has_done_enough(count) {
                    *resume.lock() = Some(from);
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Returns the key to go on from in this branch. `split_name` is the name in whose middle a
    /// part has ended.
    fn thin_part(
        &self,
        from: &RowKey,
        split_name: &mut Option<RowKey>,
        moves: &[Seq],
        count: &mut u64,
    ) -> Result<Option<RowKey>> {
        let history = &self.db.tables.history;
        let reach = self.catalog.reach(from.branch());
        let limit = (self.db.memory_bytes / MEMORY_PER_EVENT).max(LEAST_PART);
        // The scan may miss what happens after it has begun.
        let is_end_at = Some(self.db.env().wall());
        let mut open = None;
        let continued = split_name.take();
        for (at, row) in history.sweep(from, RowKey::prefix_bytes(0)).enumerate() {
            let row = row?;
            let key = RowKey(row.key);
            let mut name = key.clone();
            let seq = name.pop_seq();
            let begin = || {
                let is_start = continued.as_ref() != Some(&name);
                Stretch {
                    name: name.clone(),
                    events: Vec::new(),
                    is_start,
                    is_end_at,
                }
            };
            let stretch = open.get_or_insert_with(begin);
            if stretch.name != name {
                self.join(&std::mem::replace(stretch, begin()), moves)?;
                if at >= limit {
                    return Ok(Some(key));
                }
            } else if stretch.events.len() == limit {
                stretch.is_end_at = None;
                *split_name = Some(name);
                return self.join(stretch, moves).map(|()| Some(key));
            }
            let is_dead = reach.is_none_or(|reach| seq > reach);
            if is_dead {
                self.db.commit(|_, batch| batch.put_history(&key, None));
            } else {
                stretch.events.push((seq, decode(&row.value)?));
            }
            *count += 1;
            self.db.pace(is_dead)?;
        }
        open.map_or(Ok(()), |stretch| self.join(&stretch, moves))
            .map(|()| None)
    }

    /// A branch that is about to be dropped must leave none.
    pub(super) fn drop_events_of(&self, branch: BranchId) -> Result<()> {
        let history = &self.db.tables.history;
        for row in history.sweep(
            &RowKey::new(Table::Event).on(branch),
            RowKey::prefix_bytes(0),
        ) {
            let key = row?.key;
            self.db.commit(|_, batch| batch.put_history(&key, None));
            self.db.pace(true)?;
        }
        Ok(())
    }

    /// Folds each version that no save has, and no kept moment sees under this name into the next,
    /// unless some other path counts only one of the two. That takes a rename: of a folder, or of
    /// this name to one that continues it.
    fn join(
        &self,
        Stretch {
            name,
            events,
            is_start,
            is_end_at,
        }: &Stretch,
        moves: &[Seq],
    ) -> Result<()> {
        let mut earlier: Option<(usize, Save)> = None;
        for (at, (seq, event)) in events
            .iter()
            .enumerate()
            .take_while(|(_, (seq, _))| *seq <= self.catalog.kept.horizon)
        {
            let Some(mut save) = event.save() else {
                earlier = earlier.filter(|_| matches!(event, Event::Left));
                continue;
            };
            // The first arrival may continue another name, and a folder's says where the names in
            // it came from.
            let is_plain = matches!(event, Event::Saved(_))
                || (save.kind != Kind::Folder && (at > 0 || !is_start));
            let has_own_life = || match events[at..]
                .iter()
                .find(|(_, event)| event.save().is_none())
            {
                // One that is newer than the pass may yet be taken back.
                Some((ended, end)) => matches!(end, Event::Left) && *ended <= self.newest,
                None => {
                    is_end_at.is_some_and(|time| save.time.saturating_add(SETTLED_AFTER) < time)
                }
            };
            if let Some((start, old)) = earlier.filter(|_| is_plain)
                && !self.catalog.sees(name.branch(), old.at, *seq)
                && moves
                    .get(moves.partition_point(|moved| *moved < old.at))
                    .is_none_or(|moved| moved > seq)
                && (start + 1 == at || has_own_life())
                && (old.kind != Kind::Folder || self.has_held_nothing(old.ino)?)
                && !self.is_saved(name.branch(), &old)?
            {
                save.skipped += old.skipped + 1;
                let no_tracing = self.db.tables.joining_events().write();
                self.db.commit(|_, batch| {
                    batch.put_history(
                        &name.clone().number(*seq),
                        Some(encode(&Event::Saved(save)).into()),
                    );
                    for (folded, _) in &events[start..at] {
                        batch.put_history(&name.clone().number(*folded), None);
                    }
                });
                drop(no_tracing);
                self.db.pace(true)?;
            }
            earlier = is_plain.then_some((at, save));
        }
        Ok(())
    }

    fn is_saved(&self, branch: BranchId, version: &Save) -> Result<bool> {
        Ok(version.kind == Kind::File
            && self
                .db
                .tables
                .save_of(branch, version, annal_rows::NOW)?
                .is_some())
    }

    fn has_held_nothing(&self, folder: Ino) -> Result<bool> {
        for branch in self.catalog.branches.keys() {
            let start = RowKey::new(Table::Event).on(*branch).number(folder);
            if self
                .db
                .tables
                .history
                .scan_prefix(&start, RowKey::prefix_bytes(1))
                .next()
                .transpose()?
                .is_some()
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
