//! From a path and a list of steps to something in the past.

use std::sync::Arc;

use annal_fs::{Errno, Kind};
use jiff::{Timestamp, ZonedDateTime};

use super::{Lineage, Step, Version};
use crate::rows::{Ino, NOW, ROOT, Seq, View};
use crate::{Result, Volume, path};

/// A file or folder at a moment.
#[derive(Clone)]
pub(crate) struct Item {
    pub view: View,
    pub ino: Ino,
    pub kind: Kind,
    /// The folder that held it then.
    pub folder: Ino,
}

#[derive(Clone)]
pub(crate) enum Target {
    Item(Item),
    /// Every name that the folder has held up to the view's moment, and its latest version.
    All(View, Item),
    /// One entry for each version up to the view's moment, and the latest.
    Versions(View, Item),
    /// A description of the item.
    Stat(String, Item),
}

impl Target {
    pub fn item(&self) -> &Item {
        let (Self::Item(item) | Self::All(_, item) | Self::Versions(_, item) | Self::Stat(_, item)) = self;
        item
    }
}

/// Where the steps so far have led.
#[derive(Clone, Copy)]
enum Position {
    Moment(Seq),
    /// Counted from 0.
    Version(usize),
}

/// A question about one path, as seen from one view.
pub(crate) struct Question<'a> {
    pub volume: &'a Volume,
    pub view: &'a View,
    pub path: &'a [u8],
}

impl Volume {
    pub(crate) fn local_time(&self) -> ZonedDateTime {
        Timestamp::from_nanosecond(self.engine.log.env().wall().into())
            .unwrap_or_default()
            .to_zoned_datetime(jiff::tz::TimeZone::system())
    }
}

impl Question<'_> {
    /// The view's moment, or the newest if it shows the present.
    fn end(&self) -> Seq {
        self.view.until().min(self.volume.state.lock().seal())
    }

    pub fn lineage(&self, good_enough: impl Fn(&Lineage) -> bool) -> Result<Arc<Lineage>> {
        if self.view.until() == NOW && self.volume.engine.log.is_writable() {
            let mut writer = self.volume.lock(self.view);
            // The close that ends the last save may still be on its way.
            if let Some(entry) = self.view.walk(self.path)? {
                writer.settle(entry.ino)?;
            }
        }
        self.volume.lineages.get(self.view, self.path, self.end(), good_enough)
    }

    pub fn resolve(&self, steps: &[Step]) -> Result<Target> {
        let Some((last, before)) = steps.split_last() else {
            let lineage = self.lineage(|lineage| !lineage.versions.is_empty())?;
            return Ok(Target::Versions(
                self.view.clone(),
                self.item_of(lineage.versions.last().ok_or(Errno::NOENT)?)?,
            ));
        };
        let steps = if matches!(last, Step::All | Step::Stat) { before } else { steps };
        let position =
            steps.iter().try_fold(Position::Moment(self.view.until()), |position, step| self.step(position, step))?;
        match last {
            Step::All => self.all(position),
            Step::Stat => self.stat(position),
            _ => self.item(position).map(Target::Item),
        }
    }

    fn step(&self, position: Position, step: &Step) -> Result<Position> {
        let version = |index: Option<usize>| index.map(Position::Version).ok_or(Errno::NOENT.into());
        match (step, position) {
            (Step::At(time), _) => {
                let time = time.as_nanosecond().clamp(i64::MIN.into(), i64::MAX.into()) as i64;
                let end = self.end();
                // The present is the answer for now and later, even if the clock has been set back since the last change.
                let is_past = time < self.volume.engine.log.env().wall();
                Ok(Position::Moment(if is_past {
                    self.view.tables.seq_at(time, end)?.ok_or(Errno::NOENT)?
                } else {
                    end
                }))
            }
            (Step::Seq(seq), _) => {
                Ok(Position::Moment(Some(*seq).filter(|seq| *seq <= self.end()).ok_or(Errno::NOENT)?))
            }
            (Step::Version(number), _) => version((*number as usize).checked_sub(1)),
            (Step::Latest, _) => version(self.lineage(|_| false)?.versions.len().checked_sub(1)),
            (Step::Previous, Position::Version(index)) => version(index.checked_sub(1)),
            (Step::Next, Position::Version(index)) => version(index.checked_add(1)),
            (Step::Previous, Position::Moment(seq)) => {
                let (count, exists) = count_at(&*self.lineage(|_| false)?, seq);
                version(count.checked_sub(1 + usize::from(exists)))
            }
            (Step::Next, Position::Moment(seq)) => version(Some(count_at(&*self.lineage(|_| false)?, seq).0)),
            (Step::Name(name), _) if name == "main" => Ok(Position::Moment(self.end())),
            (Step::Name(_) | Step::All | Step::Stat, _) => Err(Errno::NOENT.into()),
        }
    }

    fn item(&self, position: Position) -> Result<Item> {
        match position {
            Position::Moment(seq) => {
                let end = self.end();
                self.find(self.path, &self.view.at(seq.min(end)), end)?.ok_or(Errno::NOENT.into())
            }
            Position::Version(index) => self.item_of(&self.version(index)?),
        }
    }

    fn version(&self, index: usize) -> Result<Version> {
        // A folder's version lasts until it leaves, which an older lineage may not know.
        let settled =
            |lineage: &Lineage| lineage.versions.get(index).is_some_and(|version| version.save.kind != Kind::Folder);
        self.lineage(settled)?.versions.get(index).copied().ok_or(Errno::NOENT.into())
    }

    /// A file as it was saved, or a folder as it last was at this path.
    pub fn item_of(&self, version: &Version) -> Result<Item> {
        let (ino, kind) = (version.save.ino, version.save.kind);
        let seq = match version.left {
            _ if kind != Kind::Folder => version.save.at,
            NOW => self.end(),
            left if self.view.at(left).find_inode(ino)?.is_some() => left - 1,
            left => self.view.tables.before_removal(ino, left)?,
        };
        Ok(Item { view: self.view.at(seq), ino, kind, folder: version.folder })
    }

    /// What was at a path then, or else what has since been renamed to it and continues its history.
    fn find(&self, path: &[u8], then: &View, until: Seq) -> Result<Option<Item>> {
        let Some((parent, name)) = path::split(path) else {
            return Ok(then.walk(path)?.map(|root| Item {
                view: then.clone(),
                ino: ROOT,
                kind: root.kind,
                folder: ROOT,
            }));
        };
        let child = |folder: Ino| {
            Ok(then.entry(folder, name)?.map(|entry| Item {
                view: then.clone(),
                ino: entry.ino,
                kind: entry.kind,
                folder,
            }))
        };
        if let Some(item) = then.walk(parent)?.map_or(Ok::<_, crate::Error>(None), |folder| child(folder.ino))? {
            return Ok(Some(item));
        }
        stacker::maybe_grow(128 << 10, 2 << 20, || match &self.view.at(until).lineage(path)?.continues {
            Some((source, counted)) if counted.contains(&then.until()) => self.find(source, then, counted.end - 1),
            _ => self.find(parent, then, until)?.map_or(Ok(None), |folder| child(folder.ino)),
        })
    }

    fn all(&self, position: Position) -> Result<Target> {
        let (view, item) = match position {
            Position::Moment(seq) if seq == self.view.until() => {
                let lineage = self.lineage(|_| false)?;
                let folder = lineage.versions.iter().rfind(|version| version.save.kind == Kind::Folder);
                (self.view.clone(), self.item_of(folder.ok_or(Errno::NOENT)?)?)
            }
            _ => self.item(position).map(|item| (item.view.clone(), item))?,
        };
        if item.kind == Kind::Folder { Ok(Target::All(view, item)) } else { Err(Errno::NOENT.into()) }
    }

    fn stat(&self, position: Position) -> Result<Target> {
        let index = match position {
            Position::Version(index) => index,
            Position::Moment(seq) => count_at(&*self.lineage(|_| false)?, seq).0.checked_sub(1).ok_or(Errno::NOENT)?,
        };
        let version = self.version(index)?;
        let item = self.item_of(&version)?;
        let inode = item.view.inode(item.ino)?;
        let time = Timestamp::from_nanosecond(version.save.time.into()).unwrap_or_default();
        let text = format!(
            "version: {}\ntime: {time}\nuser: {}\nkind: {}\nsize: {}\nmode: {:04o}\nowner: {}:{}\nmoment: ={}\n",
            index + 1,
            version.save.user,
            format!("{:?}", inode.kind).to_lowercase(),
            inode.size,
            inode.mode,
            inode.uid,
            inode.gid,
            item.view.until(),
        );
        Ok(Target::Stat(text, item))
    }
}

/// How many versions there were at a moment, and whether the name then existed.
fn count_at(lineage: &Lineage, seq: Seq) -> (usize, bool) {
    let count = lineage.versions.partition_point(|version| version.since <= seq);
    let current = count.checked_sub(1).map(|index| lineage.versions[index].left);
    (count, current.is_some_and(|left| left > seq || left == NOW))
}
