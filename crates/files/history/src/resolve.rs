//! From a path and a list of steps to something in the past.

use annal_rows::Save;
use std::sync::Arc;

use annal_fs::{Errno, Kind};
use annal_rows::{
    ActionId, BranchId, BranchState, Error, Ino, NOW, ROOT, Result, Seq, View, declined, path,
    unless,
};
use jiff::Timestamp;

use crate::lineage::{Lineage, Version};
use crate::moment::{MOMENT_FORMS, parse_dawn, parse_weekday};
use crate::{History, Lineages, Step, local_time, parse_steps};

/// A file or folder at a moment.
#[derive(Clone)]
pub struct Item {
    pub view: View,
    pub ino: Ino,
    pub kind: Kind,
    /// The folder that held it then.
    pub folder: Ino,
}

impl Item {
    fn of_save(view: View, ino: Ino) -> Result<Self> {
        let inode = view.linked_inode(ino)?.ok_or(Errno::NOENT)?;
        Ok(Self {
            view,
            ino,
            kind: inode.kind,
            folder: inode.home.folder,
        })
    }
}

#[derive(Clone)]
pub enum Target {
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
        let (Self::Item(item) | Self::All(_, item) | Self::Versions(_, item) | Self::Stat(_, item)) =
            self;
        item
    }
}

/// Where the steps so far have led.
#[derive(Clone, Copy)]
enum Position {
    Moment(Seq),
    Version(u64),
}

/// A question about one path, as seen from one view.
pub struct Question<'a> {
    pub history: &'a History,
    pub view: &'a View,
    pub path: &'a [u8],
    /// Whoever asks sees nothing earlier, so a version that was still there then is shown as of
    /// then.
    pub past_starts: Seq,
}

impl History {
    /// The tree at a moment that a command names.
    pub fn moment(&self, view: &View, text: &str) -> Result<View> {
        let steps = parse_steps(
            text.trim_start_matches("@@").as_bytes(),
            &local_time(&self.db),
        )
        .filter(|steps| !steps.is_empty());
        let hint = steps
            .iter()
            .flatten()
            .find_map(Step::why_absent)
            .unwrap_or(MOMENT_FORMS);
        let found = steps.map_or(Ok(None), |steps| {
            unless(
                Errno::NOENT,
                Question {
                    history: self,
                    view,
                    path: b"",
                    past_starts: Seq::ZERO,
                }
                .moment(&steps),
            )
        })?;
        found.ok_or_else(|| {
            declined(
                format!("{text:?} is not a moment that this volume has"),
                hint,
            )
        })
    }

    /// The date that a name stands for, if it is that of a day of the week and of nothing else.
    pub(crate) fn weekday(&self, name: &str) -> Option<String> {
        let date = parse_weekday(name, &local_time(&self.db))?;
        let catalog = self.db.catalog();
        let is_taken =
            catalog.snapshot_named(name).is_some() || catalog.branch_named(name).is_some();
        (!is_taken).then(|| date.to_string())
    }

    /// The end of the action that a name such as `a41` stands for, if nothing else has that name.
    fn end_of_action(&self, name: &str) -> Option<Step> {
        let id = ActionId::parse(name).filter(|_| self.db.catalog().require_free(name).is_ok())?;
        Some(Step::Seq(self.db.action(id).ok()??.last, None))
    }

    /// Like [`Self::end_of`], but a day counts from its start.
    pub fn start_of(&self, view: &View, text: &str) -> Result<annal_env::WallNanos> {
        let date = self.weekday(text);
        parse_dawn(date.as_deref().unwrap_or(text), &local_time(&self.db))
            .map_or_else(|| self.end_of(view, text), |dawn| Ok(nanos(dawn)))
    }

    /// When a moment that a command names was.
    pub fn end_of(&self, view: &View, text: &str) -> Result<annal_env::WallNanos> {
        let date = self.weekday(text);
        let text = date.as_deref().unwrap_or(text);
        if let Some([Step::At(time)]) =
            parse_steps(text.as_bytes(), &local_time(&self.db)).as_deref()
        {
            return Ok(nanos(*time));
        }
        let seq = self.db.end_of(&self.moment(view, text)?);
        Ok(self
            .db
            .tables
            .moments(seq)
            .next()
            .transpose()?
            .map_or(0, |(_, moment)| moment.time + 1))
    }
}

impl Question<'_> {
    /// The view's moment, or the newest if it shows the present.
    fn end(&self) -> Seq {
        self.history.db.end_of(self.view)
    }

    pub fn lineage(&self, good_enough: impl Fn(&Lineage) -> bool) -> Result<Arc<Lineage>> {
        if self.view.until() == NOW
            && let Some(open_files) = self.history.open_files()
            && let Some(entry) = self.view.walk(self.path)?
        {
            open_files.settle(self.view.branch(), entry.ino)?;
        }
        self.history
            .lineages
            .get(&self.history.db, self.view, self.path, good_enough)
    }

    pub fn resolve(&self, steps: &[Step]) -> Result<Target> {
        let Some((last, before)) = steps.split_last() else {
            return Ok(Target::Versions(
                self.view.clone(),
                self.last_listed(|_| true)?,
            ));
        };
        let (view, position) = self.follow(if matches!(last, Step::All | Step::Stat) {
            before
        } else {
            steps
        })?;
        let question = Question {
            view: &view,
            ..*self
        };
        match last {
            Step::All => question.all(position),
            Step::Stat => question.stat(position),
            _ => question.item(position).map(Target::Item),
        }
    }

    /// The whole tree at the moment that the steps lead to. For the name of a branch, that is its
    /// present.
    pub fn moment(&self, steps: &[Step]) -> Result<View> {
        match self.follow(steps)? {
            (view, Position::Moment(seq)) => Ok(self.history.db.view_at(&view, seq)),
            _ => Err(Errno::NOENT.into()),
        }
    }

    fn follow(&self, steps: &[Step]) -> Result<(View, Position)> {
        let start = (self.view.clone(), Position::Moment(self.view.until()));
        steps
            .iter()
            .try_fold(start, |(view, position), step| match step {
                Step::Name(name) if let Some(date) = self.history.weekday(name) => {
                    let steps = parse_steps(date.as_bytes(), &local_time(&self.history.db));
                    let question = Question {
                        view: &view,
                        ..*self
                    };
                    let position = question.step(position, &steps.ok_or(Errno::NOENT)?[0])?;
                    Ok((view, position))
                }
                Step::Name(name) if let Some(end) = self.history.end_of_action(name) => {
                    let question = Question {
                        view: &view,
                        ..*self
                    };
                    let position = question.step(position, &end)?;
                    Ok((view, position))
                }
                Step::Name(name) => {
                    let catalog = self.history.db.catalog();
                    let snapshot = catalog
                        .snapshot_named(name)
                        .map(|snapshot| (snapshot.branch, snapshot.seq));
                    let (branch, seq) = snapshot
                        .or_else(|| Some((catalog.branch_named(name)?, NOW)))
                        .ok_or(Errno::NOENT)?;
                    drop(catalog);
                    Ok((self.reaching(view, branch, seq)?, Position::Moment(seq)))
                }
                Step::Seq(seq, Some(branch)) => {
                    let view = self.reaching(view, *branch, *seq)?;
                    Question {
                        view: &view,
                        ..*self
                    }
                    .step(position, step)
                    .map(|position| (view, position))
                }
                _ => Question {
                    view: &view,
                    ..*self
                }
                .step(position, step)
                .map(|position| (view, position)),
            })
    }

    /// A view that has a moment of a branch in its past. One that is in use is best, since its
    /// later renames count.
    fn reaching(&self, view: View, branch: BranchId, seq: Seq) -> Result<View> {
        let present = self.history.db.present_of(branch);
        let catalog = self.history.db.catalog();
        let state = catalog.branches.get(&branch).map(|branch| &branch.state);
        let is_visible = matches!(
            state,
            Some(BranchState::Named(_) | BranchState::Deleted | BranchState::Trashed)
        );
        let reach = catalog
            .reach(branch)
            .filter(|reach| is_visible && *reach >= seq)
            .ok_or(Errno::NOENT)?;
        let has_it = seq <= view.until() && view.at(seq).top() == present.at(seq).top();
        Ok(if has_it { view } else { present.at(reach) })
    }

    fn step(&self, position: Position, step: &Step) -> Result<Position> {
        let kept = |seq: Option<Seq>| {
            let kept = seq.and_then(|seq| self.history.db.catalog().last_kept(self.view, seq));
            kept.map(Position::Moment).ok_or(Errno::NOENT.into())
        };
        match (step, position) {
            (Step::At(time), _) => {
                let time = nanos(*time);
                // The present is the answer for now and later, even if the clock has been set back
                // since the last change.
                let end = self.end();
                let is_past = time < self.history.db.env().wall();
                kept(if is_past {
                    self.view.tables.seq_at(time, end)?
                } else {
                    Some(end)
                })
            }
            // Undoing a restore must never bring back some other state.
            (Step::Seq(seq, _), _) => match kept(Some(*seq).filter(|seq| *seq <= self.end()))? {
                Position::Moment(found) if found == *seq => Ok(Position::Moment(found)),
                _ => Err(Errno::NOENT.into()),
            },
            (Step::Version(number), _) => {
                let lineage = self.lineage(|lineage| is_settled(lineage, *number))?;
                lineage
                    .position(*number)
                    .map(|_| Position::Version(*number))
                    .ok_or(Errno::NOENT.into())
            }
            (Step::Latest | Step::Previous | Step::Next, _) => {
                let lineage = self.lineage(|_| false)?;
                let (before, after) = match position {
                    Position::Version(number) => lineage
                        .position(number)
                        .map(|at| (at, at + 1))
                        .ok_or(Errno::NOENT)?,
                    Position::Moment(seq) => {
                        let (count, exists) = count_at(&lineage, seq);
                        (count - usize::from(exists), count)
                    }
                };
                let found = match step {
                    Step::Latest => self.first_kept(lineage.versions.iter().rev()),
                    Step::Previous => self.first_kept(lineage.versions[..before].iter().rev()),
                    _ => self.first_kept(lineage.versions[after..].iter()),
                };
                Ok(Position::Version(found?.0.number))
            }
            (Step::Name(_) | Step::All | Step::Stat, _) => Err(Errno::NOENT.into()),
        }
    }

    fn item(&self, position: Position) -> Result<Item> {
        match position {
            Position::Moment(seq) => {
                let end = self.end();
                self.find(
                    self.path,
                    &self.history.db.view_at(self.view, seq.min(end)),
                    end,
                )?
                .ok_or(Errno::NOENT.into())
            }
            Position::Version(number) => self.item_of(&self.version(number)?),
        }
    }

    fn version(&self, number: u64) -> Result<Version> {
        let lineage = self.lineage(|lineage| is_settled(lineage, number))?;
        lineage
            .position(number)
            .map(|at| lineage.versions[at])
            .ok_or(Errno::NOENT.into())
    }

    /// The first of some versions that has not been thinned.
    pub fn first_kept<'v>(
        &self,
        versions: impl Iterator<Item = &'v Version>,
    ) -> Result<(Version, Item)> {
        for version in versions {
            if let Some(item) = unless(Errno::NOENT, self.item_of(version))? {
                return Ok((*version, item));
            }
        }
        Err(Errno::NOENT.into())
    }

    /// Like [`Self::first_kept`], and a folder also counts if it only leads to saves. Its item is
    /// then good only for [`Target::All`].
    pub fn first_listed<'v>(
        &self,
        versions: impl Iterator<Item = &'v Version>,
    ) -> Result<(Version, Item)> {
        for version in versions {
            if let Some(item) = unless(Errno::NOENT, self.item_or_way(version))? {
                return Ok((*version, item));
            }
        }
        Err(Errno::NOENT.into())
    }

    /// The same, for the newest version that is `wanted`.
    pub fn last_listed(&self, wanted: impl Fn(Kind) -> bool) -> Result<Item> {
        let lineage = self.lineage(|_| false)?;
        let versions = lineage.versions.iter().rev();
        Ok(self
            .first_listed(versions.filter(|version| wanted(version.save.kind)))?
            .1)
    }

    pub fn item_or_way(&self, version: &Version) -> Result<Item> {
        let Save { ino, kind, at, .. } = version.save;
        match self.item_of(version) {
            Err(Error::Refused(Errno::NOENT)) if kind == Kind::Folder => {
                // It may have brought them along from another path.
                let view = match self.view.saved_folder(ino, at)? {
                    None => self.view.saved_folder(ino, Seq::ZERO)?,
                    view => view,
                };
                Item::of_save(view.ok_or(Errno::NOENT)?, ino)
            }
            item => item,
        }
    }

    /// A file as it was saved, or a folder as it last was at this path. Fails with `ENOENT` if no
    /// kept moment or save has it.
    pub fn item_of(&self, version: &Version) -> Result<Item> {
        let ino = version.save.ino;
        let kind = version.save.kind;
        let end = self.end();
        let earliest = if version.left > self.past_starts {
            self.past_starts
        } else {
            Seq::ZERO
        };
        let seq = match version.left {
            _ if kind != Kind::Folder => self
                .history
                .db
                .catalog()
                .first_kept(self.view, version.save.at.max(earliest)),
            NOW => Some(end),
            left => self.last_of_folder(ino, left)?,
        };
        // Where history has been forgotten or was off, only the end may still have the same
        // content.
        for seq in seq.into_iter().chain((kind != Kind::Folder).then_some(end)) {
            let view = self.history.db.view_at(self.view, seq);
            let Some(inode) = view
                .find_inode(ino)?
                .filter(|inode| kind == Kind::Folder || inode.written == version.save.written)
            else {
                continue;
            };
            let is_as_saved = kind == Kind::Folder || seq == version.save.at;
            let folder = if is_as_saved && view.find_inode(version.folder)?.is_some() {
                version.folder
            } else {
                inode.home.folder
            };
            let is_in_gap = view.may_have_gaps() && ino != ROOT && view.is_off_inside(folder)?;
            if !is_in_gap && (is_as_saved || inode.links > 0) {
                return Ok(Item {
                    view,
                    ino,
                    kind,
                    folder,
                });
            }
        }
        match kind {
            Kind::File => Item::of_save(
                self.view
                    .saved_version(&version.save)?
                    .ok_or(Errno::NOENT)?,
                ino,
            ),
            _ => Err(Errno::NOENT.into()),
        }
    }

    /// What was at a path then, or else what has since been renamed to it and continues its
    /// history.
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
        if let Some(item) = then
            .walk(parent)?
            .map_or(Ok::<_, Error>(None), |folder| child(folder.ino))?
        {
            return Ok(Some(item));
        }
        stacker::maybe_grow(128 << 10, 2 << 20, || {
            match &self.view.at(until).lineage(path)?.continues {
                Some((source, counted)) if counted.contains(&then.until()) => {
                    self.find(source, then, counted.end - 1)
                }
                _ => self
                    .find(parent, then, until)?
                    .map_or(Ok(None), |folder| child(folder.ino)),
            }
        })
    }

    fn all(&self, position: Position) -> Result<Target> {
        let (view, item) = match position {
            Position::Moment(seq) if seq == self.view.until() => (
                self.view.clone(),
                self.last_listed(|kind| kind == Kind::Folder)?,
            ),
            _ => self.item(position).map(|item| (item.view.clone(), item))?,
        };
        if item.kind == Kind::Folder {
            Ok(Target::All(view, item))
        } else {
            Err(Errno::NOENT.into())
        }
    }

    fn stat(&self, position: Position) -> Result<Target> {
        let version = match position {
            Position::Version(number) => self.version(number)?,
            Position::Moment(seq) => {
                let lineage = self.lineage(|_| false)?;
                *lineage.versions[..count_at(&lineage, seq).0]
                    .last()
                    .ok_or(Errno::NOENT)?
            }
        };
        let item = self.item_of(&version)?;
        let inode = item.view.inode(item.ino)?;
        let time = Timestamp::from_nanosecond(version.save.time.into()).unwrap_or_default();
        let moment = match item.view.only {
            None => format!("moment: ={}\n", item.view.until()),
            Some(_) => String::new(),
        };
        let text = format!(
            "version: {}\ntime: {time}\nuser: {}\nkind: {}\nsize: {}\nmode: {:04o}\n\
             owner: {}:{}\n{moment}",
            version.number,
            version.save.user,
            format!("{:?}", inode.kind).to_lowercase(),
            inode.size,
            inode.mode,
            inode.uid,
            inode.gid
        );
        Ok(Target::Stat(text, item))
    }
}

/// Whether a lineage that may be old has all there is to know of a version. A folder's lasts until
/// it leaves.
fn is_settled(lineage: &Lineage, number: u64) -> bool {
    lineage
        .position(number)
        .is_some_and(|at| lineage.versions[at].save.kind != Kind::Folder)
}

/// How many versions there were at a moment, and whether the name then existed.
fn count_at(lineage: &Lineage, seq: Seq) -> (usize, bool) {
    let count = lineage
        .versions
        .partition_point(|version| version.since <= seq);
    let current = count
        .checked_sub(1)
        .map(|index| lineage.versions[index].left);
    (count, current.is_some_and(|left| left > seq || left == NOW))
}

fn nanos(time: Timestamp) -> annal_env::WallNanos {
    time.as_nanosecond().clamp(i64::MIN.into(), i64::MAX.into()) as i64
}
