//! The differences between two files or trees.

use std::time::Duration;

use annal_document::{Format, Reader};
use annal_fs::{Caller, Errno, Kind};
use annal_rows::{Body, Database, Error, Result, Seen, declined, unless};
use similar::TextDiff;

use crate::{Comparison, Delta, Difference, Dirty, Namespace, Note, Notes, VersionInfo, tell};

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
    /// Whether they are of a document's text, and so cannot be applied to the file.
    pub is_of_document: bool,
}

impl Patch {
    /// For an entry that differs in no line.
    pub fn remarking(difference: Difference, remarks: Vec<String>) -> Self {
        Self {
            difference,
            remarks,
            hunks: Some(Vec::new()),
            is_of_document: false,
        }
    }

    /// For content that differs. `format` is what its name suggests. `read` gives each side that has
    /// content of at most a size.
    pub fn between<E>(
        difference: Difference,
        mut remarks: Vec<String>,
        format: Option<Format>,
        read: impl FnOnce(u64) -> std::result::Result<[Option<Vec<u8>>; 2], E>,
    ) -> std::result::Result<Self, E> {
        let reader = format.map(|_| Reader::await_turn());
        let sides = read(format.map_or(MAX_TEXT_BYTES, |_| annal_document::MAX_BYTES))?;
        let is_document = |format: &Format| sides.iter().flatten().any(|bytes| format.fits(bytes));
        let format = format.filter(is_document);
        let is_text = |bytes: &Vec<u8>| {
            bytes.len() as u64 <= MAX_TEXT_BYTES && memchr::memchr(0, bytes).is_none()
        };
        let hunks = match (format.zip(reader), sides) {
            (Some((format, reader)), [Some(old), Some(new)]) => {
                let text_of = |bytes: Vec<u8>| match bytes.is_empty() {
                    true => Ok(String::new()),
                    false => reader.text_of(format, &bytes),
                };
                match text_of(old).and_then(|old| Ok((old, text_of(new)?))) {
                    Ok((old, new)) if old != new => Some(hunks(old.as_bytes(), new.as_bytes())),
                    Ok((text, _)) => {
                        remarks.push(
                            if text.is_empty() {
                                "it has no text"
                            } else {
                                "its text is the same"
                            }
                            .into(),
                        );
                        None
                    }
                    Err(error) => {
                        remarks.push(format!("its text cannot be read: {error}"));
                        None
                    }
                }
            }
            (None, [Some(old), Some(new)]) if is_text(&old) && is_text(&new) => {
                Some(hunks(&old, &new))
            }
            _ => None,
        };
        Ok(Self {
            difference,
            remarks,
            hunks,
            is_of_document: format.is_some(),
        })
    }

    /// Whether both sides are there, and alike.
    pub fn is_empty(&self) -> bool {
        matches!(self.difference, Difference::Modified(_))
            && self.remarks.is_empty()
            && self.hunks.as_ref().is_some_and(Vec::is_empty)
    }

    /// How many lines it adds and removes, if it is of text.
    pub fn line_counts(&self) -> Option<(u64, u64)> {
        let lines = lines(self.hunks.as_ref()?);
        let count = |sign| lines.iter().filter(|line| line.starts_with(sign)).count() as u64;
        Some((count(b"+"), count(b"-")))
    }
}

pub struct DiffOrder<'a> {
    pub old: &'a [u8],
    /// Without it, the old one as it is now.
    pub new: Option<(&'a Namespace, &'a [u8])>,
    /// It gets paths from the trees that are compared.
    pub is_excluded: &'a dyn Fn(&[u8]) -> bool,
}

impl<'a> DiffOrder<'a> {
    pub fn with_now(old: &'a [u8]) -> Self {
        Self {
            old,
            new: None,
            is_excluded: &|_| false,
        }
    }
}

type Patches<'a> = &'a mut dyn FnMut(Patch) -> bool;

fn no_marker() -> Error {
    declined(
        "this mount has no names for moments",
        "mount it without `--time-marker none`",
    )
}

impl Namespace {
    /// A path with the marker and a moment after it.
    pub fn with_moment(&self, path: &[u8], moment: &str) -> Result<Vec<u8>> {
        let name = if path.is_empty() { b"/." } else { path };
        Ok([
            name,
            self.marker().ok_or_else(no_marker)?,
            moment.as_bytes(),
        ]
        .concat())
    }

    pub fn path_of_version(&self, version: &VersionInfo) -> Result<Vec<u8>> {
        version.path.clone().ok_or_else(no_marker)
    }

    /// Whether a path names a file, and no moment.
    pub fn is_present_file(&self, caller: &Caller, path: &[u8]) -> bool {
        self.subject(caller, path)
            .is_ok_and(|file| file.window.is_none() && !file.root.is_folder())
    }

    /// How one entry differs between two paths, either of which may lead nowhere. `None` if the
    /// caller may not read one.
    pub fn patch_between(
        &self,
        caller: &Caller,
        path: &[u8],
        [old, new]: [Option<&[u8]>; 2],
    ) -> Result<Option<Patch>> {
        let open = |path: Option<&[u8]>| -> Result<_> {
            let Some(path) = path else {
                return Ok(None);
            };
            if unless(Errno::NOENT, self.walk(caller, path))?.is_none() {
                return Ok(None);
            }
            let subject = self.subject(caller, path)?;
            subject.require_readable(caller, subject.root.ino, &subject.root.inode)?;
            Ok(Some(subject))
        };
        let Some((old, new)) =
            unless(Errno::ACCESS, open(old))?.zip(unless(Errno::ACCESS, open(new))?)
        else {
            return Ok(None);
        };
        let difference = match (&old, &new) {
            (None, None) => return Ok(None),
            (None, _) => Difference::Added(path.into()),
            (_, None) => Difference::Deleted(path.into()),
            _ => Difference::Modified(path.into()),
        };
        let sides = [&old, &new].map(|subject| {
            subject
                .as_ref()
                .map(|subject| (&subject.view, &subject.root))
        });
        patch(&self.db, difference, sides).map(Some)
    }

    /// The differences go to `patches` if there is one.
    pub fn diff(
        &self,
        caller: &Caller,
        DiffOrder {
            old,
            new,
            is_excluded,
        }: DiffOrder,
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
                if is_excluded(&delta.path) {
                    return Ok(false);
                }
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
                let sides = sides.map(|side| side.map(|(subject, side)| (&subject.view, side)));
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

type Sides<'a> = [Option<Seen<'a>>; 2];

/// Times are not compared. A folder that is added or deleted shows only in what it holds, unless it
/// is empty.
pub fn difference(db: &Database, delta: &Delta, sides: Sides) -> Result<Option<Difference>> {
    let path = delta.path.clone();
    Ok(match (sides, &delta.moved_from) {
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
    })
}

pub fn patch(db: &Database, difference: Difference, seen: Sides) -> Result<Patch> {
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
            return Ok(Patch::remarking(difference, remarks));
        }
    }
    let names = seen.iter().flatten().map(|(_, side)| &side.name.name[..]);
    let format = names.chain([difference.path()]).find_map(Format::of_name);
    let content = |seen: Option<Seen>, max_bytes| {
        let Some((view, side)) = seen else {
            return Ok(Some(Vec::new()));
        };
        match (side.inode.kind, &side.inode.body) {
            (Kind::Symlink, Body::Inline(target)) => {
                Ok(Some([b"-> ", &target[..], b"\n"].concat()))
            }
            (Kind::Folder, _) => Ok(Some(Vec::new())),
            _ => db.read_whole((view, side), max_bytes),
        }
    };
    Patch::between(difference, remarks, format, |max_bytes| {
        Ok([content(seen[0], max_bytes)?, content(seen[1], max_bytes)?])
    })
}

/// Those of a unified diff.
fn hunks(old: &[u8], new: &[u8]) -> Vec<u8> {
    let mut hunks = Vec::new();
    let [old, new] = [old, new].map(lines);
    let diff = compare_lines(&old, &new);
    diff.unified_diff()
        .to_writer(&mut hunks)
        .expect("memory takes every write");
    hunks
}

pub(super) fn compare_lines<'a>(old: &[&'a [u8]], new: &[&'a [u8]]) -> TextDiff<'a, 'a, [u8]> {
    TextDiff::configure()
        .timeout(SHORTEST_FOR)
        .newline_terminated(true)
        .diff_slices(old, new)
}

/// Only a line feed ends a line, as for `patch`.
pub(super) fn lines(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|byte| *byte == b'\n').collect()
}
