//! The changes below a path in order, from the table of moments.
//!
//! A cursor is a place in that table. A crash can give the number of a moment that was not durable
//! to another, so a change is told of only once it is.

use annal_fs::{Caller, Errno, Kind};
use annal_log::codec::{decode, encode};
use annal_rows::acl::{READ, SEARCH};
use annal_rows::{
    Change, Entry, Error, Ino, Moment, Result, RowKey, Seq, Side, View, declined, unless,
    unless_stopped,
};

use crate::report::WatchedFolder;
use crate::{ChangeKind, Delta, FolderChange, Namespace, walk_tree};

/// The cursor from which what exists is told of again.
const START: &str = "start";
const LAST_SEQ: u64 = u64::MAX / 2;
const CHANGES_PER_PAGE: usize = 2048;

/// Gets a change, whose paths start at what is followed, and the cursor after it. Returns whether
/// to go on.
type Accept<'a> = &'a mut dyn FnMut(FolderChange, String) -> bool;

#[derive(Clone, Copy)]
struct Place {
    seq: Seq,
    /// The part and the change in it that come next, unless the moment is done with.
    next: Option<(u64, usize)>,
}

pub struct Feed<'a> {
    names: &'a Namespace,
    path: Vec<u8>,
    /// `None` while what exists is still to be told of.
    place: Option<Place>,
}

/// A change to tell of, the places before and after it, and a folder that brought its content
/// along.
type Found = (FolderChange, [Place; 2], Option<Ino>);

impl Namespace {
    /// Without a cursor it starts now, and `with_existing` by telling of all that is there.
    pub fn feed(
        &self,
        caller: &Caller,
        path: &[u8],
        cursor: Option<&str>,
        with_existing: bool,
    ) -> Result<Feed<'_>> {
        let subject = self.subject(caller, path)?;
        if subject.window.is_some() || self.options.at.is_some() {
            return Err(declined(
                "it is in the past, which does not change",
                "name it without a moment, and use --from",
            ));
        }
        subject.require_readable(caller, subject.root.ino, &subject.root.inode)?;
        if subject.view.is_off_inside(subject.root.ino)? {
            return Err(declined(
                "its history is off, so its changes are not recorded",
                "see `annal history on`",
            ));
        }
        let place = (!with_existing).then_some(Place {
            seq: subject.view.until(),
            next: None,
        });
        let mut feed = Feed {
            names: self,
            path: subject.path.clone(),
            place,
        };
        if let Some(cursor) = cursor.map(str::trim) {
            feed.place = (cursor != START).then(|| feed.parse(cursor)).transpose()?;
        }
        Ok(feed)
    }
}

impl Feed<'_> {
    fn base(&self) -> &View {
        &self.names.base
    }

    fn spell(&self, Place { seq, next }: Place) -> Result<String> {
        let time = self
            .base()
            .tables
            .moments(seq)
            .next()
            .transpose()?
            .filter(|(found, _)| *found == seq)
            .map(|(_, moment)| moment.time);
        let [a, b, c, d, ..] = self
            .base()
            .tables
            .tag(&encode(&(seq, time, self.base().branch())));
        let next = next.map_or(String::new(), |(part, change)| format!(".{part}.{change}"));
        Ok(format!(
            "{seq}{next}-{:08x}",
            u32::from_le_bytes([a, b, c, d])
        ))
    }

    fn parse(&self, cursor: &str) -> Result<Place> {
        let numbers = cursor.split_once('-').and_then(|(place, _)| {
            place
                .split('.')
                .map(|number| number.parse().ok())
                .collect::<Option<Vec<u64>>>()
        });
        let place = match numbers.as_deref() {
            Some(&[seq @ 1..=LAST_SEQ]) => Place {
                seq: Seq(seq),
                next: None,
            },
            Some(&[seq @ 1..=LAST_SEQ, part, change]) => Place {
                seq: Seq(seq),
                next: Some((part, change as usize)),
            },
            _ => {
                return Err(declined(
                    format!("{cursor:?} is not a cursor"),
                    "give one that `annal watch` has printed",
                ));
            }
        };
        self.require_kept(place)?;
        let foreign = || {
            declined(
                "the cursor is of another volume or branch, or of changes that were rolled back",
                "start again with --existing",
            )
        };
        if self.spell(place)? == cursor {
            Ok(place)
        } else {
            Err(foreign())
        }
    }

    fn require_kept(&self, Place { seq, next }: Place) -> Result<()> {
        let db = &self.names.db;
        db.require_kept(self.base())?;
        if seq - u64::from(next.is_some()) < db.catalog().kept.horizon {
            return Err(declined(
                "retention has thinned the changes after the cursor",
                "start again with --existing; `annal retain` sets how long all are kept",
            ));
        }
        Ok(())
    }

    /// Returns false while the stores fail, and in a writer that has been replaced.
    fn make_durable(&self) -> bool {
        self.names.db.log().is_follower() || self.names.db.sync().is_ok()
    }

    /// The cursor after all that has been looked at, if another server could go on from that.
    pub fn cursor(&self) -> Result<Option<String>> {
        self.place
            .filter(|_| self.make_durable())
            .map(|place| self.spell(place))
            .transpose()
    }

    /// Tells of the next changes. Returns whether more are waiting, or `None` once `accept` wants
    /// no more.
    pub fn poll(&mut self, caller: &Caller, accept: Accept) -> Result<Option<bool>> {
        let Some(start) = self.place else {
            return unless_stopped(self.tell_existing(caller, accept));
        };
        let mut found = Vec::new();
        let end = self.names.db.end_of(self.base());
        // Nothing is held, so what has been read counts only if it is still all there afterwards.
        let read = self.read_page(caller, start, end, &mut found);
        let reached = self.require_kept(start).and(read)?;
        if !found.is_empty() && !self.make_durable() {
            return Ok(Some(false));
        }
        for (change, [before, after], brought) in found {
            let view = self.base().at(before.seq);
            let mut last = change;
            if let Some(folder) = brought {
                let _held = self.names.db.hold(&view)?;
                let cursor = self.spell(before)?;
                let Some(told) = unless_stopped(self.tell_inside(
                    caller,
                    (&view, folder),
                    Some(last),
                    &cursor,
                    accept,
                ))?
                else {
                    return Ok(None);
                };
                last = told.expect("one was given");
            }
            if !accept(last, self.spell(after)?) {
                return Ok(None);
            }
        }
        self.place = Some(reached);
        Ok(Some(reached.next.is_some() || reached.seq < end))
    }

    /// Returns the place that it has come to.
    fn read_page(
        &self,
        caller: &Caller,
        start: Place,
        end: Seq,
        found: &mut Vec<Found>,
    ) -> Result<Place> {
        let view = self.base();
        let mut changes = 0;
        let folder = WatchedFolder {
            view,
            ino: None,
            path: &self.path,
        };
        let first = start.seq + u64::from(start.next.is_none());
        let (first_part, skipped) = start.next.unwrap_or_default();
        let rows = view.tables.history.scan(
            &RowKey::moment(first, first_part),
            &RowKey::moment(end + 1, 0),
        );
        let mut reached = None;
        for row in rows {
            let row = row?;
            let key = RowKey(row.key);
            let moment = decode::<Moment>(&row.value)?;
            let seq = Seq(key.number_at(0));
            let part = key.number_at(1);
            let place = |change| Place {
                seq,
                next: Some((part, change)),
            };
            if changes >= CHANGES_PER_PAGE {
                reached = Some(if part == 0 {
                    Place {
                        seq: seq - 1,
                        next: None,
                    }
                } else {
                    place(0)
                });
                break;
            }
            changes += 1 + moment.changes.len();
            let own = moment
                .changes
                .iter()
                .enumerate()
                .filter(|_| view.at(seq).top().branch == moment.branch);
            for (at, change) in own.skip(if (seq, part) == (first, first_part) {
                skipped
            } else {
                0
            }) {
                let described = self.describe(caller, &folder, (seq, &moment, change))?;
                let last = described.len();
                for (number, (mut told, ino)) in (1..).zip(described) {
                    let brought = (told.kind == ChangeKind::Mkdir
                        && matches!(change, Change::Renamed { .. }))
                    .then_some(ino);
                    for path in [Some(&mut told.path), told.from.as_mut()]
                        .into_iter()
                        .flatten()
                    {
                        drop(path.drain(..self.path.len()));
                    }
                    found.push((
                        told,
                        [place(at), place(at + usize::from(number == last))],
                        brought,
                    ));
                }
                self.names.db.env().rest();
            }
        }
        let reached = reached.unwrap_or(Place {
            seq: end.max(start.seq),
            next: None,
        });
        // The cursor after a moment's last change needs nothing from before that moment, and so
        // lasts longest.
        for moment in found.chunk_by_mut(|a, b| a.1[1].seq == b.1[1].seq) {
            let [_, after] = &mut moment[moment.len() - 1].1;
            after.next = after
                .next
                .filter(|_| after.seq == reached.seq && reached.next.is_some());
        }
        Ok(reached)
    }

    /// A rename can also replace a tree, or take the followed path from one to another. Each is a
    /// deletion and an arrival.
    fn describe(
        &self,
        caller: &Caller,
        folder: &WatchedFolder,
        (seq, moment, change): (Seq, &Moment, &Change),
    ) -> Result<Vec<(FolderChange, Ino)>> {
        let mut described = self
            .names
            .describe_change(caller, folder, (seq, moment, change))?;
        let Change::Renamed { ino, .. } = change else {
            return Ok(described);
        };
        let at = |seq, path: &[u8]| {
            Ok::<_, Error>(unless(Errno::NODATA, self.base().at(seq).walk(path))?.flatten())
        };
        let by = self.names.db.attribution(moment.action)?;
        let told = |kind, path: &[u8], ino| {
            let moment_after = self.names.spell_moment(&self.base().at(seq));
            (
                FolderChange {
                    time: moment.time,
                    user: moment.user,
                    by: by.clone(),
                    kind,
                    path: path.to_vec(),
                    from: None,
                    moment: moment_after,
                },
                ino,
            )
        };
        let is_above = |seq, entry: Option<Entry>| {
            entry.map_or(Ok(false), |entry| {
                Ok::<_, Error>(
                    self.base()
                        .at(seq)
                        .ancestry(entry.ino)?
                        .iter()
                        .skip(1)
                        .any(|(above, _)| above == ino),
                )
            })
        };
        let old = at(seq - 1, &self.path)?;
        let new = at(seq, &self.path)?;
        if old.map(|old| old.ino) != new.map(|new| new.ino) {
            match new {
                Some(Entry { ino, kind, .. }) if is_above(seq, new)? => described.push(told(
                    if kind == Kind::Folder {
                        ChangeKind::Mkdir
                    } else {
                        ChangeKind::Save
                    },
                    &self.path,
                    ino,
                )),
                None if is_above(seq - 1, old)? => {
                    described.push(told(ChangeKind::Delete, &self.path, *ino))
                }
                _ => {}
            }
        }
        if let Some((
            FolderChange {
                kind: kind @ (ChangeKind::Save | ChangeKind::Mkdir),
                path,
                ..
            },
            _,
        )) = described.first()
            && let Some(replaced) = at(seq - 1, path)?
                .filter(|replaced| replaced.kind == Kind::Folder || *kind == ChangeKind::Mkdir)
        {
            described.insert(0, told(ChangeKind::Delete, path, replaced.ino));
        }
        Ok(described)
    }

    fn tell_existing(&mut self, caller: &Caller, accept: Accept) -> Result<bool> {
        let (view, _held) = self.names.db.freeze(self.base())?;
        if !self.make_durable() {
            return Ok(false);
        }
        let top = view.walk(&self.path)?.ok_or(Errno::NOENT)?.ino;
        let last = self.tell_inside(caller, (&view, top), None, START, accept)?;
        let place = Place {
            seq: view.until(),
            next: None,
        };
        self.place = Some(place);
        let cursor = self.spell(place)?;
        if last.is_none_or(|last| accept(last, cursor)) {
            Ok(true)
        } else {
            Err(Error::Stopped)
        }
    }

    /// Tells of `arrival` and of all that is in a folder, but returns the last instead, whose
    /// cursor will be a later one.
    fn tell_inside(
        &self,
        caller: &Caller,
        (view, ino): (&View, Ino),
        arrival: Option<FolderChange>,
        cursor: &str,
        accept: Accept,
    ) -> Result<Option<FolderChange>> {
        let db = &self.names.db;
        let inode = view.inode(ino)?;
        let mut last = arrival.clone();
        let moment = self.names.spell_moment(view);
        walk_tree(
            db,
            view,
            Side {
                name: inode.home.clone(),
                ino,
                inode,
            },
            &mut |delta: &Delta| {
                let side = delta.new.as_ref().expect("it is one tree");
                if !delta.path.is_empty() || !side.is_folder() {
                    let own = (
                        side.inode.changed.as_nanos() as i64,
                        side.inode.uid,
                        &[][..],
                    );
                    let (time, user, above) = arrival
                        .as_ref()
                        .map_or(own, |arrival| (arrival.time, arrival.user, &arrival.path));
                    let kind = if side.is_folder() {
                        ChangeKind::Mkdir
                    } else {
                        ChangeKind::Save
                    };
                    let next = FolderChange {
                        time,
                        user,
                        by: arrival
                            .as_ref()
                            .map(|arrival| arrival.by.clone())
                            .unwrap_or_default(),
                        kind,
                        path: [above, &delta.path].concat(),
                        from: None,
                        moment: moment.clone(),
                    };
                    if last
                        .replace(next)
                        .is_some_and(|last| !accept(last, cursor.into()))
                    {
                        return Err(Error::Stopped);
                    }
                }
                let may_list = |view: &View| {
                    unless(
                        Errno::NOENT,
                        view.require_reach(caller, side.ino, READ | SEARCH),
                    )
                };
                let is_open = side.is_folder() && side.inode.history_off.is_none();
                Ok(is_open
                    && unless(
                        Errno::ACCESS,
                        may_list(view).and_then(|_| may_list(self.base())),
                    )?
                    .is_some())
            },
        )?;
        Ok(last)
    }
}
