//! Joining the events of thinned versions, so that a name that is saved all day costs a few rows and keeps its numbers.

use annal_env::WallNanos;
use annal_fs::Kind;
use annal_log::codec::{decode, encode};

use super::{Pass, SECOND};
use crate::Result;
use crate::rows::{Event, RowKey, Save, Seq, Table};

/// A name's events are taken this many at a time.
const EVENTS_PER_PART: usize = 50_000;
/// A file this old is no temporary, so a rename would take all of its name's history along.
const SETTLED_AFTER: WallNanos = 60 * SECOND;

impl Pass<'_> {
    pub(super) fn thin_events(&self) -> Result<()> {
        let history = &self.volume.tables.history;
        let moves = history
            .sweep(&RowKey::new(Table::Move), RowKey::prefix_bytes(0))
            .map(|row| Ok(RowKey(row?.key).number_at(0)));
        let moves: Vec<Seq> = moves.collect::<Result<_>>()?;
        for branch in self.catalog.branches.keys() {
            let (mut name, mut events, mut is_start) = (RowKey::new(Table::Event), Vec::new(), true);
            for row in history.sweep(&RowKey::new(Table::Event).on(*branch), RowKey::prefix_bytes(0)) {
                let row = row?;
                let mut key = RowKey(row.key);
                let seq = key.pop_seq();
                if key != name || events.len() == EVENTS_PER_PART {
                    self.join(&name, &std::mem::take(&mut events), is_start, &moves)?;
                    (is_start, name) = (key != name, key.clone());
                }
                let is_dead = self.catalog.reach(*branch).is_none_or(|reach| seq > reach);
                if is_dead {
                    history.put(&key.number(seq), None);
                } else {
                    events.push((seq, decode(&row.value)?));
                }
                self.volume.pace(is_dead)?;
            }
            self.join(&name, &events, is_start, &moves)?;
        }
        Ok(())
    }

    /// Folds each version that no kept moment sees under this name into the next, unless some other path counts only
    /// one of the two. That takes a rename: of a folder, or of this name to one that continues it.
    fn join(&self, name: &RowKey, events: &[(Seq, Event)], is_start: bool, moves: &[Seq]) -> Result<()> {
        let (mut earlier, history): (Option<(usize, Save)>, _) = (None, &self.volume.tables.history);
        for (at, (seq, event)) in
            events.iter().enumerate().take_while(|(_, (seq, _))| *seq <= self.catalog.kept.horizon)
        {
            let Some(mut save) = event.save() else {
                earlier = earlier.filter(|_| matches!(event, Event::Left));
                continue;
            };
            // The first arrival may continue another name, and a folder's says where the names in it came from.
            let is_plain = matches!(event, Event::Saved(_)) || (save.kind != Kind::Folder && (at > 0 || !is_start));
            let has_own_life = || match events[at..].iter().find(|(_, event)| event.save().is_none()) {
                Some((_, end)) => matches!(end, Event::Left),
                None => save.time.saturating_add(SETTLED_AFTER) < self.volume.engine.log.env().wall(),
            };
            if let Some((start, old)) = earlier.filter(|_| is_plain)
                && !self.catalog.sees(name.branch(), old.at, *seq)
                && moves.get(moves.partition_point(|moved| *moved < old.at)).is_none_or(|moved| moved > seq)
                && (start + 1 == at || has_own_life())
                && (old.kind != Kind::Folder || self.has_held_nothing(old.ino)?)
            {
                save.skipped += old.skipped + 1;
                let no_tracing = self.volume.tables.joining_events.write();
                let at_rest = self.volume.state.lock();
                history.put(&name.clone().number(*seq), Some(encode(&Event::Saved(save)).into()));
                events[start..at].iter().for_each(|(seq, _)| history.put(&name.clone().number(*seq), None));
                drop((at_rest, no_tracing));
                self.volume.pace(true)?;
            }
            earlier = is_plain.then_some((at, save));
        }
        Ok(())
    }

    fn has_held_nothing(&self, folder: crate::rows::Ino) -> Result<bool> {
        for branch in self.catalog.branches.keys() {
            let start = RowKey::new(Table::Event).on(*branch).number(folder);
            if self.volume.tables.history.scan_prefix(&start, RowKey::prefix_bytes(1)).next().transpose()?.is_some() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
