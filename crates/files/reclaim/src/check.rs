//! Reading and verifying everything, or a sample of the content, while the volume is in use.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashSet};
use std::ops::Range;

use annal_content::{PackId, StreamId};
use annal_engine::Object;
use annal_history::{History, Lineages, Question};
use annal_log::Fault;
use annal_log::codec::decode;
use annal_rows::{
    BranchId, Database, Entry, Error, Extent, Ino, MAIN, NOW, Reading, Result, Seq, Table, View,
    damaged, unless,
};

use crate::visited::Visited;

/// A report names no more files than this.
const MAX_NAMED: usize = 10_000;

#[derive(Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Report {
    pub objects: u64,
    pub bytes: u64,
    /// What the stores lack, each with whether it has been put right.
    pub faults: Vec<(Fault, bool)>,
    /// What cannot be read.
    pub damage: Vec<Damage>,
    /// Why not everything could be checked or named.
    pub incomplete: Option<String>,
    /// Of the packs that a sample has passed over.
    pub unread_bytes: u64,
}

/// A share of the packs, which are taken in the order of their age, and as a ring. Both numbers are
/// parts of 1.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Sample {
    pub start: f64,
    pub share: f64,
}

impl Sample {
    pub const ALL: Self = Self {
        start: 0.0,
        share: 1.0,
    };

    /// Whether it overlaps these bytes of a total.
    fn touches(&self, bytes: Range<u64>, total: u64) -> bool {
        let [from, to] = [bytes.start, bytes.end].map(|at| at as f64 / total as f64);
        let overlaps = |start: f64| from < start + self.share && start < to;
        self.share >= 1.0 || overlaps(self.start) || overlaps(self.start - 1.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Damage {
    /// From the volume's root.
    pub path: Vec<u8>,
    /// Unless it is the first.
    pub branch: Option<String>,
    /// Whether the file as it is now is affected.
    pub present: bool,
    pub versions: Vec<u64>,
}

impl Report {
    pub fn is_whole(&self) -> bool {
        self.faults.iter().all(|(_, mended)| *mended)
            && self.damage.is_empty()
            && self.incomplete.is_none()
    }
}

struct Checker<'a> {
    db: &'a Database,
    history: &'a History,
    repair: bool,
    /// Each is one fault, not one for every object.
    away: Vec<String>,
    report: Report,
    doubtful_packs: HashSet<PackId>,
    doubtful_files: BTreeSet<(BranchId, Ino)>,
    readable: RefCell<Visited<StreamId>>,
}

/// `progress` gets the bytes that have been read and the bytes in all, and returns whether to go
/// on.
pub fn check(
    history: &History,
    repair: bool,
    sample: Sample,
    progress: &mut dyn FnMut(u64, u64) -> bool,
) -> Result<Report> {
    let db = &*history.db;
    let log = &db.engine.log;
    let _no_collection = db.collecting.lock();
    if repair {
        log.require_writable()?;
    }
    log.recall_stores();
    let mut unsynced = db.sync().err();
    if repair {
        let engine = &db.engine;
        let mut shown = |done, total| _ = progress(done, total);
        let caught_up = engine.catch_up(&mut shown);
        // What cannot be spread, or copied, shows below as a fault.
        let _ = (
            engine.respread(&mut shown),
            log.has_trailing_copy().then(|| engine.ship(&mut shown)),
        );
        unsynced = unsynced.or(caught_up.err().map(Error::from));
    }
    db.engine.forget_loss();
    let away = log
        .stores()
        .into_iter()
        .filter(|store| !store.answering)
        .map(|store| store.location)
        .collect();
    let mut checker = Checker {
        db,
        history,
        away,
        repair,
        report: Report::default(),
        doubtful_packs: HashSet::new(),
        doubtful_files: BTreeSet::new(),
        readable: RefCell::new(Visited::new()),
    };
    checker.check_journal()?;
    // Damage to the index ends a scan, and must not be taken for the end of the rows.
    let scanned = checker
        .check_objects(sample, progress)
        .and_then(|()| checker.check_rows());
    let named = checker.name_damage();
    checker.report.incomplete = unsynced
        .or(scanned.and(named).err())
        .map(|error| error.to_string());
    Ok(checker.report)
}

impl Checker<'_> {
    fn check_journal(&mut self) -> Result<()> {
        let engine = &self.db.engine;
        let faults = engine.inspect_journals()?;
        let mut left = faults.clone();
        if self.repair && !faults.is_empty() {
            engine.renew_journal()?;
            let _what_is_not_copied_stays_a_fault = engine.ship_if_trailing();
            left = engine.inspect_journals()?;
        }
        let mended = |fault: &Fault| {
            left.iter()
                .all(|still| (&still.location, &still.object) != (&fault.location, &fault.object))
        };
        self.report
            .faults
            .extend(faults.iter().map(|fault| (fault.clone(), mended(fault))));
        Ok(())
    }

    /// Leaves out the packs that are not in the sample, unless a listing shows them to be missing or
    /// of the wrong size.
    fn choose_objects(&mut self, sample: Sample) -> Result<Vec<Object>> {
        let engine = &self.db.engine;
        let mut objects = engine.objects().collect::<annal_log::Result<Vec<_>>>()?;
        if sample.share >= 1.0 {
            return Ok(objects);
        }
        let mut survey = engine.log.begin_survey();
        survey.list()?;
        let pack_bytes = |object: &Object| match object {
            Object::Pack(row) => row.spread.stored_bytes(),
            Object::Run(..) => 0,
        };
        let total = objects.iter().map(pack_bytes).sum();
        let mut end = 0;
        objects.retain(|object| {
            let start = end;
            end += pack_bytes(object);
            let is_chosen = start == end
                || sample.touches(start..end, total)
                || engine.log.is_lacking(&survey, object.spread());
            if !is_chosen {
                self.report.unread_bytes += end - start;
            }
            is_chosen
        });
        Ok(objects)
    }

    fn check_objects(
        &mut self,
        sample: Sample,
        progress: &mut dyn FnMut(u64, u64) -> bool,
    ) -> Result<()> {
        let engine = &self.db.engine;
        let _nothing_moves = engine.hold_objects();
        let (copies, _) = engine.log.inspect_copies();
        let objects = self.choose_objects(sample)?;
        let total = objects
            .iter()
            .map(|object| object.spread().stored_bytes())
            .sum();
        for object in objects {
            let inspection = engine.inspect(&object);
            if let (Object::Pack(row), None) = (&object, &inspection.object) {
                self.doubtful_packs.insert(row.id);
            }
            if inspection.object.is_none() && !inspection.is_partial {
                engine.note_loss(&object)?;
            }
            self.report.faults.extend(
                engine
                    .log
                    .mend(&inspection, self.repair)?
                    .into_iter()
                    .filter(|(fault, _)| !self.away.contains(&fault.location)),
            );
            self.report
                .faults
                .extend(engine.log.mend_copies(&copies, &inspection, self.repair)?);
            self.report.objects += 1;
            self.report.bytes += object.spread().stored_bytes();
            if !progress(self.report.bytes, total) {
                return Err(Error::Stopped);
            }
        }
        Ok(())
    }

    /// Follows every row, present and past, to what it refers to.
    fn check_rows(&mut self) -> Result<()> {
        for row in self.db.tables.sweep(&[]) {
            let row = row?;
            let branch = row.key.branch();
            let owner = row.key.owner();
            if row.key.is_in(Table::Entry) && row.died == NOW && !row.payload.is_empty() {
                let view = self.db.present_of(branch);
                let ino = decode::<Entry>(&row.payload)?.ino;
                let is_lost = |view: &View| {
                    Ok::<_, Error>(
                        view.find_inode(ino)?.is_none()
                            && view
                                .get(row.key.clone())?
                                .is_some_and(|(_, now)| now == row.payload),
                    )
                };
                // The entry may have been removed since the pass met it.
                if is_lost(&view)?
                    && self.db.catalog().is_live(branch)
                    && self.db.read(&view, is_lost)?
                {
                    return Err(damaged("a folder names an inode that does not exist"));
                }
            }
            if !row
                .extent()?
                .map_or(Ok(true), |extent| self.is_readable(extent))?
                && self.doubtful_files.len() < MAX_NAMED
            {
                self.doubtful_files.insert((branch, owner));
            }
        }
        Ok(())
    }

    fn is_readable(&self, extent: Extent) -> Result<bool> {
        let verify = |range| {
            self.db
                .engine
                .content
                .verify_range(extent.stream, range, &self.doubtful_packs)
        };
        match self.readable.borrow_mut().visit_rest(
            extent.stream,
            (extent.offset, extent.bytes),
            verify,
        ) {
            Ok(()) => Ok(true),
            Err(annal_log::Error::Unsupported(what)) => {
                Err(annal_log::Error::Unsupported(what).into())
            }
            Err(_) => Ok(false),
        }
    }

    fn is_affected(&self, view: &View, ino: Ino) -> Result<bool> {
        let mut offset = 0;
        loop {
            let reading = match self.db.read(view, |view| {
                Reading::plan(view, ino, offset, u64::MAX, 1024)
            }) {
                Err(Error::Refused(_)) => return Ok(false),
                reading => reading?,
            };
            for placed in &reading.extents {
                if !self.is_readable(placed.extent)? {
                    return Ok(true);
                }
            }
            offset += reading.bytes;
            if reading.bytes == 0 {
                return Ok(false);
            }
        }
    }

    fn name_damage(&mut self) -> Result<()> {
        for (branch, ino) in std::mem::take(&mut self.doubtful_files) {
            let view = self.db.present_of(branch);
            // Rows that only wait to be collected have no name.
            let Some(path) = unless(annal_fs::Errno::NOENT, view.path_of(ino))? else {
                continue;
            };
            let question = Question {
                history: self.history,
                view: &view,
                path: &path,
                past_starts: Seq::ZERO,
            };
            let mut versions = Vec::new();
            for version in view
                .lineage(&path)?
                .versions
                .iter()
                .filter(|version| version.save.ino == ino)
            {
                if unless(annal_fs::Errno::NOENT, question.item_of(version))?
                    .map_or(Ok(false), |item| self.is_affected(&item.view, ino))?
                {
                    versions.push(version.number);
                }
            }
            let branch = self.db.catalog().name_of(branch).filter(|_| branch != MAIN);
            let damage = Damage {
                present: self.is_affected(&view, ino)?,
                versions,
                path,
                branch,
            };
            match self
                .report
                .damage
                .iter_mut()
                .find(|known| (&known.path, &known.branch) == (&damage.path, &damage.branch))
            {
                Some(known) => {
                    known.present |= damage.present;
                    known.versions.extend(damage.versions);
                }
                None => self.report.damage.push(damage),
            }
        }
        if self.report.damage.len() < MAX_NAMED {
            Ok(())
        } else {
            Err(damaged("more files are damaged than are named"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_in_a_row_cover_every_pack_and_each_takes_few() {
        let packs = || (0..100).map(|at| at * 10..at * 10 + 10);
        let mut seen = HashSet::new();
        for run in 0..10 {
            let sample = Sample {
                start: (0.555 + f64::from(run) / 10.0).fract(),
                share: 0.1,
            };
            let chosen: Vec<_> = packs()
                .filter(|pack| sample.touches(pack.clone(), 1000))
                .collect();
            assert_eq!(chosen.len(), 11);
            seen.extend(chosen);
        }
        assert_eq!(seen.len(), 100);
    }
}
