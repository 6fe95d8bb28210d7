//! Cutting a replica's history into steps.
//!
//! A merge is one transaction, and so makes one version of a file. Each save that is later replaced
//! must therefore be there at the end of some step. One step for each save was rejected: installing a
//! package twice would take a merge for each of its files.

use std::collections::{BTreeSet, HashMap};

use annal_fs::{Kind, Program};
use annal_rows::{ActionId, Change, Database, Ino, MAIN, Moment, Name, Result, Seq, View, path};

/// A merge plans a step in memory, and a step that is cut short is sent again.
const MAX_CHANGES: usize = 30_000;
const MAX_BYTES: u64 = 64 << 20;
/// The rest waits for the next push.
const MAX_STEPS: usize = 10_000;
const FOLDERS_REMEMBERED: usize = 1 << 14;

/// The moments of the present's branch that changed something, after one and up to another.
pub fn moments(
    db: &Database,
    after: Seq,
    until: Seq,
) -> impl Iterator<Item = Result<(Seq, Moment)>> {
    let rows = db.tables.moments(after + 1);
    rows.take_while(move |row| !matches!(row, Ok((seq, _)) if *seq > until))
        .filter(|row| !matches!(row, Ok((_, moment)) if moment.branch != MAIN || moment.changes.is_empty()))
}

/// A save that no step is known to end with.
struct Pending {
    ino: Ino,
    saved: Seq,
    /// When it lost its name to a rename.
    left: Option<Seq>,
}

struct Cutter<'a> {
    present: &'a View,
    cuts: BTreeSet<Seq>,
    /// The moments of the saves. At those a program has finished something.
    saves: Vec<Seq>,
    pending: HashMap<Name, Pending>,
    names: HashMap<Ino, Name>,
    /// When each name was last given up.
    vacated: HashMap<Name, (Ino, Seq)>,
    sizes: HashMap<Ino, u64>,
    changes: usize,
    bytes: u64,
    is_in_git: HashMap<Ino, bool>,
}

/// The moment that ends each step.
pub fn cuts(db: &Database, present: &View, after: Seq) -> Result<Vec<Seq>> {
    let mut cutter = Cutter {
        present,
        cuts: BTreeSet::new(),
        saves: Vec::new(),
        pending: HashMap::new(),
        names: HashMap::new(),
        vacated: HashMap::new(),
        sizes: HashMap::new(),
        changes: 0,
        bytes: 0,
        is_in_git: HashMap::new(),
    };
    let mut last = None;
    for row in moments(db, after, present.until()) {
        let (seq, moment) = row?;
        if let Some(last) = last.filter(|last| *last < seq && cutter.is_full()) {
            cutter.start_anew(last);
            if cutter.cuts.len() >= MAX_STEPS {
                return Ok(cutter.cuts.into_iter().collect());
            }
        }
        for change in &moment.changes {
            cutter.hear(seq, change)?;
        }
        last = Some(seq);
    }
    cutter.cuts.extend(last);
    Ok(cutter.cuts.into_iter().collect())
}

impl Cutter<'_> {
    fn is_full(&self) -> bool {
        self.changes >= MAX_CHANGES || self.bytes >= MAX_BYTES
    }

    fn start_anew(&mut self, cut: Seq) {
        self.cuts.insert(cut);
        self.saves.clear();
        self.pending.clear();
        self.names.clear();
        self.vacated.clear();
        self.sizes.clear();
        self.changes = 0;
        self.bytes = 0;
    }

    /// Has a step end at `first` or later, and before `end`.
    fn cut_between(&mut self, first: Seq, end: Seq) {
        if first >= end || self.cuts.range(first..end).next().is_some() {
            return;
        }
        let earlier = &self.saves[..self.saves.partition_point(|save| *save < end)];
        self.cuts
            .insert(earlier.last().map_or(first, |save| first.max(*save)));
    }

    /// For a name whose save is gone from this moment on.
    fn supersede(&mut self, name: &Name, seq: Seq) {
        if let Some(Pending { saved, left, .. }) = self.pending.remove(name) {
            self.cut_between(saved, left.unwrap_or(seq));
        }
    }

    fn hear(&mut self, seq: Seq, change: &Change) -> Result<()> {
        self.changes += 1;
        match change {
            Change::Written(ino) => {
                if let Some(name) = self.names.remove(ino)
                    && self
                        .pending
                        .get(&name)
                        .is_some_and(|pending| pending.ino == *ino)
                {
                    self.supersede(&name, seq);
                }
                let size = |seq| {
                    self.present
                        .at(seq)
                        .find_inode(*ino)
                        .map(|inode| inode.map_or(0, |inode| inode.allocated))
                };
                let before = self
                    .sizes
                    .get(ino)
                    .copied()
                    .map_or_else(|| size(seq - 1), Ok)?;
                let after = size(seq)?;
                self.bytes += after.saturating_sub(before);
                self.sizes.insert(*ino, after);
            }
            Change::Saved(ino) => {
                if let Some(inode) = self.present.at(seq).linked_inode(*ino)? {
                    self.save(*ino, inode.home, seq)?;
                }
            }
            Change::Unlinked(ino, name) => {
                self.supersede(name, seq);
                self.vacated.insert(name.clone(), (*ino, seq));
            }
            Change::Linked(ino, name) => self.occupy(*ino, name, seq)?,
            Change::Renamed { ino, from, to } => {
                if let Some(pending) = self
                    .pending
                    .get_mut(from)
                    .filter(|pending| pending.ino == *ino)
                {
                    pending.left.get_or_insert(seq);
                }
                self.vacated.insert(from.clone(), (*ino, seq));
                self.occupy(*ino, to, seq)?;
                if self.names.contains_key(ino) {
                    self.save(*ino, to.clone(), seq)?;
                }
            }
            Change::Attributes(_) | Change::Touched(_) => {}
        }
        Ok(())
    }

    /// Within one step, a merge would take a new folder for the old one of its name. The replica would
    /// then get the old number back, and a program that works in the folder would lose it.
    fn occupy(&mut self, ino: Ino, name: &Name, seq: Seq) -> Result<()> {
        if let Some((old, since)) = self.vacated.remove(name)
            && old != ino
            && self
                .present
                .at(seq)
                .find_inode(ino)?
                .is_some_and(|inode| inode.kind == Kind::Folder)
        {
            self.cut_between(since, seq);
        }
        Ok(())
    }

    fn save(&mut self, ino: Ino, name: Name, seq: Seq) -> Result<()> {
        self.names.insert(ino, name.clone());
        if path::is_temporary(&name.name) || self.is_in_git(name.folder, seq)? {
            return Ok(());
        }
        self.supersede(&name, seq);
        self.saves.push(seq);
        self.pending.insert(
            name,
            Pending {
                ino,
                saved: seq,
                left: None,
            },
        );
        Ok(())
    }

    /// git keeps its own history, and a step should not end in the middle of its work.
    fn is_in_git(&mut self, folder: Ino, seq: Seq) -> Result<bool> {
        if let Some(known) = self.is_in_git.get(&folder) {
            return Ok(*known);
        }
        let above = self.present.at(seq).ancestry(folder)?;
        let is_in_git = above.iter().any(|(_, inode)| inode.home.name == b".git");
        if self.is_in_git.len() > FOLDERS_REMEMBERED {
            self.is_in_git.clear();
        }
        self.is_in_git.insert(folder, is_in_git);
        Ok(is_in_git)
    }
}

/// What has made all the changes between two moments, or else the reconnection that ends with the
/// second.
pub fn program_of(db: &Database, after: Seq, until: Seq) -> Result<Program> {
    let mut only = None;
    for row in moments(db, after, until) {
        let action = row?.1.action;
        if action != ActionId::NONE && *only.get_or_insert(action) != action {
            return Ok(Program::new(u64::MAX - until.0, "reconnection"));
        }
    }
    let action = only.unwrap_or(ActionId::NONE);
    Ok(Program {
        group: action.0,
        name: db.attribution(action)?.program,
    })
}
