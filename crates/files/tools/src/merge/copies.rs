//! Putting the loser of a conflict beside the winner.

use std::collections::{HashMap, HashSet};

use annal_branch::{Blueprint, Editor};
use annal_fs::{Errno, Kind, MAX_NAME_BYTES};
use annal_history::{Delta, walk_tree};
use annal_rows::acl::{READ, SEARCH, WRITE};
use annal_rows::{Diverted, Ino, Name, Result, Side, unless};
use annal_team::Team;

use super::Merge;
use super::databases::{JOURNAL_ENDINGS, stem_of};

const MAX_DIVERTED: usize = 10_000;
const MAX_EXTENSION_BYTES: usize = 16;
const MAX_ENDING_BYTES: usize = 8;

/// `NAME.conflict-LABEL.EXT`, so that it still opens in its program.
fn conflict_name(name: &[u8], label: &str, number: usize) -> Vec<u8> {
    let dot = name.iter().rposition(|byte| *byte == b'.');
    let dot = dot.filter(|dot| *dot > 0 && name.len() - dot <= MAX_EXTENSION_BYTES);
    let (start, extension) = name.split_at(dot.unwrap_or(name.len()));
    let mark = match number {
        1 => format!(".conflict-{label}"),
        _ => format!(".conflict-{label}-{number}"),
    };
    let room = MAX_NAME_BYTES - MAX_ENDING_BYTES - mark.len() - extension.len();
    let kept =
        str::from_utf8(start).map_or(room.min(start.len()), |text| text.floor_char_boundary(room));
    [&start[..kept], mark.as_bytes(), extension].concat()
}

fn with_ending(name: &Name, ending: &[u8]) -> Name {
    Name::new(name.folder, &[&name.name, ending].concat())
}

/// A database and its journals go together, under one name.
fn endings(has_journals: bool) -> impl Iterator<Item = &'static [u8]> {
    let journals = JOURNAL_ENDINGS.into_iter().filter(move |_| has_journals);
    [&b""[..]].into_iter().chain(journals)
}

fn is_file(side: &Side) -> bool {
    side.inode.kind == Kind::File
}

pub(super) struct Copier<'a, 'e> {
    merge: &'a Merge<'a>,
    team: &'a Team,
    editor: &'a mut Editor<'e>,
    label: String,
    diverted: Diverted,
    /// From the branch's folders to the target's.
    folders: HashMap<Ino, Ino>,
    done: HashSet<Name>,
}

impl<'a, 'e> Copier<'a, 'e> {
    pub fn new(
        merge: &'a Merge<'a>,
        team: &'a Team,
        editor: &'a mut Editor<'e>,
        label: String,
    ) -> Self {
        Self {
            merge,
            team,
            editor,
            label,
            diverted: merge.diverted.cloned().unwrap_or_default(),
            folders: HashMap::new(),
            done: HashSet::new(),
        }
    }

    /// `alike` are the files to which both sides have made the same change. A later step that takes
    /// the replica's back would take the other's too.
    pub fn finish(mut self, alike: &[Name]) -> Diverted {
        let room = (MAX_DIVERTED / 2).saturating_sub(self.diverted.len());
        for name in alike.iter().take(room) {
            let key = (name.folder, self.merge.db.tables.cookie(&name.name));
            self.diverted.entry(key).or_default();
        }
        self.diverted
    }

    /// Returns the copy, and whether it has had to take another name. `None` if there is nothing more
    /// to keep.
    pub fn keep(&mut self, delta: &Delta) -> Result<Option<(Ino, bool)>> {
        let own = &delta
            .new
            .as_ref()
            .or(delta.old.as_ref())
            .expect("it has a side")
            .name;
        let stem = Name::new(own.folder, stem_of(&own.name));
        let is_database =
            delta.sides().all(is_file) && self.find(&stem)?.as_ref().is_some_and(is_file);
        let source = if is_database { stem } else { own.clone() };
        let mut family = Vec::new();
        for ending in endings(is_database) {
            let found = self.find(&with_ending(&source, ending))?;
            family.extend(
                found
                    .filter(|side| ending.is_empty() || is_file(side))
                    .map(|side| (ending, side)),
            );
        }
        if family.is_empty() || !self.done.insert(source.clone()) {
            return Ok(None);
        }

        let key = (source.folder, self.merge.db.tables.cookie(&source.name));
        let place = match self.clear_earlier_copy(key, is_database)? {
            Some(place) => place,
            None => {
                let folder = self.folder_for(source.folder)?;
                self.free_name(&Name::new(folder, &source.name), is_database)?
            }
        };
        let mut first = None;
        for (ending, side) in &family {
            let copy = self.copy_tree(side, &with_ending(&place, ending))?;
            first.get_or_insert(copy);
        }
        let copy = first.expect("it has a member");
        let is_renamed = place.name != source.name;
        if is_renamed && (self.diverted.len() < MAX_DIVERTED || self.diverted.contains_key(&key)) {
            self.diverted.insert(key, Some((copy, self.editor.seq())));
        }
        Ok(Some((copy, is_renamed)))
    }

    /// The branch has all that the server had, also what the replica was never shown. A copy of that
    /// would be the user's to read.
    fn may_read(&self, side: &Side) -> Result<bool> {
        let Some(caller) = self.merge.caller else {
            return Ok(true);
        };
        let base = &self.merge.base;
        let wanted = if side.is_folder() {
            READ | SEARCH
        } else {
            READ
        };
        Ok(base.linked_inode(side.ino)?.is_none()
            || unless(Errno::ACCESS, base.require_reach(caller, side.ino, wanted))?.is_some())
    }

    /// On the branch.
    fn find(&self, name: &Name) -> Result<Option<Side>> {
        match Side::find(&self.merge.theirs, name)? {
            Some(side) if self.may_read(&side)? => Ok(Some(side)),
            _ => Ok(None),
        }
    }

    /// Frees the name of the copy that an earlier step has made, unless someone has worked on that.
    fn clear_earlier_copy(&mut self, key: (Ino, u64), has_journals: bool) -> Result<Option<Name>> {
        let Some((ino, written)) = self.diverted.get(&key).copied().flatten() else {
            return Ok(None);
        };
        let inode = self.editor.view.linked_inode(ino)?;
        let Some(inode) = inode.filter(|inode| inode.written == written) else {
            return Ok(None);
        };
        let mut family = Vec::new();
        for ending in endings(has_journals) {
            family.extend(Side::find(
                &self.editor.view,
                &with_ending(&inode.home, ending),
            )?);
        }
        let mut is_untouched = true;
        for side in &family {
            walk_tree(
                self.merge.db,
                &self.editor.view,
                side.clone(),
                &mut |inside: &Delta| {
                    is_untouched &= inside.sides().all(|side| side.inode.written == written);
                    Ok(is_untouched)
                },
            )?;
        }
        if !is_untouched {
            return Ok(None);
        }
        self.require_writable(inode.home.folder)?;
        for side in family {
            self.editor.remove_tree(side)?;
        }
        Ok(Some(inode.home))
    }

    /// Its own name if the target has deleted what had that.
    fn free_name(&self, own: &Name, has_journals: bool) -> Result<Name> {
        let mut name = own.clone();
        for number in 1.. {
            let mut is_free = true;
            for ending in endings(has_journals) {
                let member = with_ending(&name, ending);
                is_free &= self
                    .editor
                    .view
                    .entry(member.folder, &member.name)?
                    .is_none();
            }
            if is_free {
                break;
            }
            name.name = conflict_name(&own.name, &self.label, number);
        }
        Ok(name)
    }

    /// The target's folder for one of the branch's. It is made again if it has been deleted.
    fn folder_for(&mut self, folder: Ino) -> Result<Ino> {
        if let Some(known) = self.folders.get(&folder) {
            return Ok(*known);
        } else if self.editor.view.linked_inode(folder)?.is_some() {
            return Ok(folder);
        }
        let inode = self.merge.theirs.named_inode(folder)?;
        let parent =
            stacker::maybe_grow(128 << 10, 2 << 20, || self.folder_for(inode.home.folder))?;
        let name = Name::new(parent, &inode.home.name);
        let found = match self.editor.view.entry(parent, &name.name)? {
            Some(entry) if entry.kind == Kind::Folder => entry.ino,
            _ => {
                let side = Side {
                    name: inode.home.clone(),
                    ino: folder,
                    inode,
                };
                self.copy(&side, &self.free_name(&name, false)?)?
            }
        };
        self.folders.insert(folder, found);
        Ok(found)
    }

    fn copy_tree(&mut self, top: &Side, place: &Name) -> Result<Ino> {
        let merge = self.merge;
        let mut made = HashMap::new();
        walk_tree(
            merge.db,
            &merge.theirs,
            top.clone(),
            &mut |delta: &Delta| {
                let side = delta.new.as_ref().expect("it is in the tree");
                if !self.may_read(side)? {
                    return Ok(false);
                }
                let name = match made.get(&side.name.folder) {
                    Some(folder) => Name::new(*folder, &side.name.name),
                    None => place.clone(),
                };
                let copy = self.copy(side, &name)?;
                if side.is_folder() || made.is_empty() {
                    made.insert(side.ino, copy);
                }
                Ok(true)
            },
        )?;
        Ok(made[&top.ino])
    }

    /// It keeps its number where it can, so that the replica sees a rename.
    fn copy(&mut self, side: &Side, name: &Name) -> Result<Ino> {
        let merge = self.merge;
        self.require_writable(name.folder)?;
        let mut blueprint = Blueprint::of(merge.db, &merge.theirs, side)?;
        if let Some(caller) = merge.caller {
            // A private file of another's would be one that its maker cannot read.
            blueprint.inode.uid = caller.uid;
            self.team.charge(caller.uid, side.inode.allocated)?;
        }
        merge.disarm(&mut blueprint);
        let ino = match self.editor.view.find_inode(side.ino)? {
            None => side.ino,
            Some(_) => self.editor.new_ino()?,
        };
        self.editor.create(Some(name), ino, &blueprint)?;
        Ok(ino)
    }

    /// A folder that this step has made is covered by the one that it was made in.
    fn require_writable(&self, folder: Ino) -> Result<()> {
        let ours = &self.merge.ours;
        match self.merge.caller {
            Some(caller) if ours.linked_inode(folder)?.is_some() => {
                ours.require_reach(caller, folder, WRITE | SEARCH)
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_keeps_its_extension_and_fits() {
        let name = |own: &str, number| {
            String::from_utf8(conflict_name(own.as_bytes(), "dev-2026-01-02", number)).unwrap()
        };
        assert_eq!(name("a.tar.gz", 1), "a.tar.conflict-dev-2026-01-02.gz");
        assert_eq!(name(".env", 2), ".env.conflict-dev-2026-01-02-2");
        let long = name(&format!("{}.txt", "é".repeat(125)), 1);
        assert!(long.len() + "-journal".len() <= MAX_NAME_BYTES && long.ends_with("-02.txt"));
    }
}
