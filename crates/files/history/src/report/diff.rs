//! The differences between two files or trees.

use std::time::Duration;

use annal_fs::{Caller, Errno, Kind};
use annal_rows::{Body, Database, Error, Result, Seen, Side, unless};
use similar::TextDiff;

use crate::{Comparison, Delta, Difference, Dirty, Namespace, Note, Notes, Subject, tell};

/// Larger files are only said to differ.
pub const MAX_TEXT_BYTES: u64 = 16 << 20;
/// After this the hunks are still right, and no longer the fewest.
const SHORTEST_FOR: Duration = Duration::from_secs(2);

/// How one entry differs.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct Patch {
    pub difference: Difference,
    /// Lines such as `mode 0644 -> 0755`.
    pub remarks: Vec<String>,
    /// The hunks of a unified diff, or `None` if the content differs and is not text.
    pub hunks: Option<Vec<u8>>,
}

type Patches<'a> = &'a mut dyn FnMut(Patch) -> bool;

impl Namespace {
    /// Compares a path with another, or else with itself now. The differences go to `patches` if
    /// there is one.
    pub fn diff(
        &self,
        caller: &Caller,
        old: &[u8],
        new: Option<(&Namespace, &[u8])>,
        mut patches: Option<Patches>,
        notes: Notes,
    ) -> Result<()> {
        let db = &self.db;
        let no_forgetting = db.erasing.read();
        let old = self.subject(caller, old)?;
        let new = match new {
            Some((files, path)) => Some(files.subject(caller, path)?),
            None => self.find_subject(caller, &old.path)?,
        };
        let _reading: Vec<_> = [&old]
            .into_iter()
            .chain(&new)
            .map(|side| db.readers.add(&side.view, side.root.ino))
            .collect();
        drop(no_forgetting);
        let other = new.as_ref().unwrap_or(&old);
        let new_root = new.as_ref().map(|new| new.root.clone());
        let is_same_tree = old.root.is_folder()
            && new.is_some()
            && (old.root.ino == other.root.ino || old.path == other.path);
        let comparison = Comparison {
            db,
            old: &old.view,
            new: &other.view,
            dirty: if is_same_tree {
                Dirty::between(db, &old.view, &other.view, other.root.ino)?
            } else {
                None
            },
            // A rename would tell of names in folders that the caller may not be able to list.
            roots: (is_same_tree && caller.is_root()).then_some((old.root.ino, other.root.ino)),
        };
        comparison.walk(
            b"",
            Some(old.root.clone()),
            new_root,
            &mut |delta: &Delta| {
                let sides = [(&old, &delta.old), (other, &delta.new)]
                    .map(|(subject, side)| side.as_ref().map(|side| (subject, side)));
                for (subject, side) in sides.iter().flatten() {
                    let path = delta.path.clone();
                    if unless(
                        Errno::ACCESS,
                        subject.require_readable(caller, side.ino, &side.inode),
                    )?
                    .is_none()
                    {
                        return tell(
                            notes,
                            Note::Unreadable {
                                path,
                                reason: "permission denied".into(),
                            },
                        )
                        .map(|()| false);
                    } else if subject.lacks(side) && delta.path.is_empty() {
                        return Err(Errno::NODATA.into());
                    } else if subject.lacks(side) {
                        return tell(
                            notes,
                            Note::Skipped {
                                path,
                                reason: "its history is off".into(),
                            },
                        )
                        .map(|()| false);
                    }
                }
                let Some(difference) = difference(db, delta, sides)? else {
                    return Ok(true);
                };
                let goes_on = match &mut patches {
                    Some(patches) => patches(patch(db, difference, sides)?),
                    None => notes(Note::Differs(difference)),
                };
                if goes_on {
                    Ok(true)
                } else {
                    Err(Error::Stopped)
                }
            },
        )
    }
}

type Sides<'a> = [Option<(&'a Subject<'a>, &'a Side)>; 2];

/// Times are not compared. A folder that is added or deleted shows only in what it holds, unless it
/// is empty.
fn difference(db: &Database, delta: &Delta, sides: Sides) -> Result<Option<Difference>> {
    let path = delta.path.clone();
    Ok(
        match (
            sides.map(|side| side.map(|(subject, side)| (&subject.view, side))),
            &delta.moved_from,
        ) {
            (_, Some(from)) if *from != path => Some(Difference::Renamed(from.clone(), path)),
            ([Some(old), Some(new)], _) => (!db.has_same_attributes(old, new)?
                || !db.has_same_content(old, new)?)
            .then_some(Difference::Modified(path)),
            ([Some((view, side)), None] | [None, Some((view, side))], _)
                if side.is_folder() && !db.page(view, side.ino, 0, 1)?.is_empty() =>
            {
                None
            }
            ([old, _], _) => Some(if old.is_some() {
                Difference::Deleted(path)
            } else {
                Difference::Added(path)
            }),
        },
    )
}

fn patch(db: &Database, difference: Difference, sides: Sides) -> Result<Patch> {
    let seen = sides.map(|side| side.map(|(subject, side)| (&subject.view, side)));
    let mut remarks = Vec::new();
    if let [Some(old), Some(new)] = seen {
        let a = &old.1.inode;
        let b = &new.1.inode;
        if a.mode != b.mode {
            remarks.push(format!("mode {:04o} -> {:04o}", a.mode, b.mode));
        }
        if (a.uid, a.gid) != (b.uid, b.gid) {
            remarks.push(format!("owner {}:{} -> {}:{}", a.uid, a.gid, b.uid, b.gid));
        }
        if db.xattrs(old)? != db.xattrs(new)? {
            remarks.push("extended attributes differ".into());
        }
        if db.has_same_content(old, new)? {
            return Ok(Patch {
                difference,
                remarks,
                hunks: Some(Vec::new()),
            });
        }
    }
    let text = |seen: Option<Seen>| match seen.map(|(_, side)| (side.inode.kind, &side.inode.body))
    {
        Some((Kind::Symlink, Body::Inline(target))) => {
            Ok(Some([b"-> ", &target[..], b"\n"].concat()))
        }
        None | Some((Kind::Folder, _)) => Ok(Some(Vec::new())),
        Some(_) => seen.map_or(Ok(None), |seen| db.read_text(seen, MAX_TEXT_BYTES)),
    };
    let hunks = text(seen[0])?.zip(text(seen[1])?).map(|(old, new)| {
        let mut hunks = Vec::new();
        let [old, new] = [&old, &new].map(|text| lines(text));
        let diff = TextDiff::configure()
            .timeout(SHORTEST_FOR)
            .newline_terminated(true)
            .diff_slices(&old, &new);
        diff.unified_diff()
            .to_writer(&mut hunks)
            .expect("memory takes every write");
        hunks
    });
    Ok(Patch {
        difference,
        remarks,
        hunks,
    })
}

/// Only a line feed ends a line, as for `patch`.
fn lines(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|byte| *byte == b'\n').collect()
}
