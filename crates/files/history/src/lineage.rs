//! The versions of a path.
//!
//! A save only appends an event under its folder's inode and its name, and reads nothing. The
//! versions of a path are worked out from those events when someone asks: for each folder that has
//! been at the parent path, the events while it was there. That keeps all the cost of renamed and
//! remade folders away from the present.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use annal_fs::{Errno, Kind};
use annal_rows::{ActionId, Event, Ino, NOW, ROOT, Result, Save, Seq, View, path, unless};

/// How many paths one question may lead to.
const MAX_PATHS: usize = 200_000;
/// More than the longest path has, so that a walk does not forget its own way at each step.
const FOLDERS_REMEMBERED: usize = 8192;
const ANY_FOLDER: RangeInclusive<Ino> = Ino::NONE..=Ino(u64::MAX);

#[derive(Clone, Copy, Debug)]
pub struct Version {
    /// Counted from 1, with those that have been thinned.
    pub number: u64,
    pub save: Save,
    /// The folder that it was in.
    pub folder: Ino,
    /// When it was recorded.
    pub seq: Seq,
    /// Since when the path has shown it, which is earlier if the close came late.
    pub since: Seq,
    /// When the name was taken from it.
    pub left: Seq,
}

/// The time that one folder spent at a path.
#[derive(Clone, Debug)]
pub struct Tenure {
    pub ino: Ino,
    pub from: Seq,
    pub until: Seq,
    /// Where it came from, if it replaced an earlier one, so that each name in it must decide what
    /// to continue.
    pub source: Option<Vec<u8>>,
}

#[derive(Clone, Default)]
pub struct Lineage {
    /// Oldest first. Some may no longer be readable.
    pub versions: Vec<Version>,
    pub tenures: Vec<Tenure>,
    /// The path whose history this one continues, and from when until when that counts.
    pub continues: Option<(Vec<u8>, std::ops::Range<Seq>)>,
    /// Since when the last folder that it was in has been at the parent path.
    folder_since: Seq,
}

impl Lineage {
    pub fn position(&self, number: u64) -> Option<usize> {
        self.versions
            .binary_search_by_key(&number, |version| version.number)
            .ok()
    }

    pub fn last_number(&self) -> u64 {
        self.versions.last().map_or(0, |last| last.number)
    }

    fn vacate(&mut self, seq: Seq) {
        if let Some(last) = self.versions.last_mut() {
            last.left = last.left.min(seq);
        }
        if let Some(last) = self.tenures.last_mut() {
            last.until = last.until.min(seq);
        }
    }

    fn push(&mut self, version: Version, source: Option<Vec<u8>>) {
        self.vacate(version.seq);
        self.versions.push(Version {
            number: self.last_number() + 1 + version.save.skipped,
            ..version
        });
        if version.save.kind == Kind::Folder {
            self.tenures.push(Tenure {
                ino: version.save.ino,
                from: version.seq,
                until: NOW,
                source,
            });
        }
    }
}

pub trait Lineages {
    fn lineage(&self, path: &[u8]) -> Result<Arc<Lineage>>;
}

impl Lineages for View {
    fn lineage(&self, path: &[u8]) -> Result<Arc<Lineage>> {
        Tracer::new(self).trace(path, self.until()).map(Arc::new)
    }
}

/// Brings a lineage that was worked out at the moment `traced` up to a view's, at a cost that
/// follows what has happened since. Gives `None` if that is more than saves and deletions of the
/// name itself.
pub(crate) fn extend_lineage(
    view: &View,
    old: &Arc<Lineage>,
    path: &[u8],
    traced: Seq,
) -> Result<Option<Arc<Lineage>>> {
    let Some((parent, name)) = path::split(path) else {
        return Ok(Some(old.clone()));
    };
    let mut folder = ROOT;
    for name in path::names(parent) {
        if view.events_after(folder, name, traced).next().is_some() {
            return Ok(None);
        }
        match unless(Errno::NODATA, view.entry(folder, name))? {
            None => return Ok(None),
            Some(Some(entry)) if entry.kind == Kind::Folder => folder = entry.ino,
            Some(_) => return Ok(Some(old.clone())),
        }
    }
    let mut lineage = old.clone();
    for event in view.events_after(folder, name, traced) {
        let (seq, event) = event?;
        match event.save() {
            None => Arc::make_mut(&mut lineage).vacate(seq),
            Some(save) if save.kind == Kind::Folder || lineage.versions.is_empty() => {
                return Ok(None);
            }
            Some(save) => {
                let since = save.at.max(lineage.folder_since);
                Arc::make_mut(&mut lineage).push(
                    Version {
                        number: 0,
                        save,
                        folder,
                        seq,
                        since,
                        left: NOW,
                    },
                    None,
                );
            }
        }
    }
    Ok(Some(lineage))
}

/// Works out lineages, and remembers those of folders.
pub struct Tracer<'a> {
    view: &'a View,
    /// By the path's tag, since the paths of a deep tree would take the square of its depth.
    folders: HashMap<([u8; 16], Seq), Arc<Lineage>>,
    paths: usize,
}

impl<'a> Tracer<'a> {
    pub fn new(view: &'a View) -> Self {
        Self {
            view,
            folders: HashMap::new(),
            paths: 0,
        }
    }

    fn shared(&mut self, path: &[u8], until: Seq) -> Result<Arc<Lineage>> {
        let key = (self.view.tables.tag(path), until);
        if let Some(known) = self.folders.get(&key) {
            return Ok(known.clone());
        }
        let lineage = Arc::new(self.trace_deeper(path, until, ANY_FOLDER)?);
        self.folders.insert(key, lineage.clone());
        Ok(lineage)
    }

    pub fn trace(&mut self, path: &[u8], until: Seq) -> Result<Lineage> {
        self.trace_within(path, until, ANY_FOLDER)
    }

    /// For a name that is known to have no events in folders outside this range.
    pub fn trace_within(
        &mut self,
        path: &[u8],
        until: Seq,
        folders: RangeInclusive<Ino>,
    ) -> Result<Lineage> {
        self.paths = 0;
        if self.folders.len() > FOLDERS_REMEMBERED {
            self.folders.clear();
        }
        let _no_joining = self.view.tables.joining_events().read();
        self.trace_deeper(path, until, folders)
    }

    fn trace_deeper(
        &mut self,
        path: &[u8],
        until: Seq,
        folders: RangeInclusive<Ino>,
    ) -> Result<Lineage> {
        self.paths += 1;
        if self.paths > MAX_PATHS {
            return Err(Errno::LOOP.into());
        }
        // A file can be renamed, and folders nested, more times than a stack has frames.
        stacker::maybe_grow(128 << 10, 2 << 20, || self.trace_here(path, until, folders))
    }

    fn trace_here(
        &mut self,
        path: &[u8],
        until: Seq,
        folders: RangeInclusive<Ino>,
    ) -> Result<Lineage> {
        let mut lineage = Lineage::default();
        let Some((parent, name)) = path::split(path) else {
            let time = View::main(&self.view.tables).inode(ROOT)?.born.as_nanos() as i64;
            let save = Save {
                ino: ROOT,
                kind: Kind::Folder,
                at: Seq(1),
                written: Seq(1),
                time,
                user: 0,
                skipped: 0,
                action: ActionId::NONE,
            };
            lineage.push(
                Version {
                    number: 0,
                    save,
                    folder: ROOT,
                    seq: Seq(1),
                    since: Seq(1),
                    left: NOW,
                },
                None,
            );
            return Ok(lineage);
        };
        for tenure in &self.shared(parent, until)?.tenures {
            let version = |seq, save: Save| Version {
                number: 0,
                save,
                folder: tenure.ino,
                seq,
                since: save.at.max(tenure.from),
                left: NOW,
            };
            let end = tenure.until.min(until.saturating_add(1));
            let events = folders
                .contains(&tenure.ino)
                .then(|| self.view.events(tenure.ino, name));
            let mut events = events
                .into_iter()
                .flatten()
                .take_while(|event| !matches!(event, Ok((seq, _)) if *seq >= end))
                .peekable();
            let mut brought = None;
            while let Some(event) =
                events.next_if(|event| !matches!(event, Ok((seq, _)) if *seq >= tenure.from))
            {
                brought = event?.1.save().map(|save| Save { skipped: 0, ..save });
            }
            if let Some(source) = &tenure.source {
                let unchanged = lineage.versions.last_mut().filter(|last| {
                    brought.is_some_and(|save| {
                        save.kind != Kind::Folder
                            && (save.ino, save.written) == (last.save.ino, last.save.written)
                    })
                });
                match unchanged {
                    Some(last) => last.left = NOW,
                    None => self.arrive(
                        &mut lineage,
                        path::join(source, name),
                        Seq::ZERO..tenure.from,
                        brought.map(|save| version(tenure.from, save)),
                    )?,
                }
            }
            for event in events {
                match event? {
                    (seq, Event::Saved(save)) => lineage.push(version(seq, save), None),
                    (seq, Event::Arrived { save, path, since }) => {
                        self.arrive(&mut lineage, path, since..seq, Some(version(seq, save)))?
                    }
                    (seq, Event::Left | Event::Moved) => lineage.vacate(seq),
                }
            }
            lineage.vacate(tenure.until);
            lineage.folder_since = tenure.from;
        }
        Ok(lineage)
    }

    /// A name without history continues the source's. One with history gets one more version.
    fn arrive(
        &mut self,
        lineage: &mut Lineage,
        source: Vec<u8>,
        counted: std::ops::Range<Seq>,
        new: Option<Version>,
    ) -> Result<()> {
        if lineage.versions.is_empty() {
            *lineage = self.trace_deeper(&source, counted.end - 1, ANY_FOLDER)?;
            lineage
                .versions
                .retain(|version| version.seq >= counted.start);
            let left_behind = lineage
                .versions
                .first()
                .map_or(0, |first| first.number - 1 - first.save.skipped);
            for version in lineage.versions.iter_mut() {
                version.number -= left_behind;
            }
            lineage
                .tenures
                .retain(|tenure| tenure.from >= counted.start);
            lineage.continues = Some((source.clone(), counted));
            if !lineage.versions.is_empty() {
                return Ok(());
            }
        }
        if let Some(version) = new {
            lineage.push(version, Some(source.clone()));
        }
        Ok(())
    }
}
