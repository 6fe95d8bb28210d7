//! Making a tree of the present equal to another tree, without copying any content.

use std::collections::{HashMap, HashSet};

use annal_branch::{Blueprint, Data, Editor};
use annal_engine::Need;
use annal_fs::{Caller, Errno, Kind};
use annal_history::{Comparison, Delta, Difference, Dirty, Note, Notes, Subject, Visitor, tell};
use annal_rows::acl::{READ, SEARCH, WRITE};
use annal_rows::{
    Database, Ino, Inode, Name, ROOT, Result, Side, View, check_name, declined, path,
};

use crate::order::deferring;
use crate::{Excludes, Outcome, Selection, Tools};

const STICKY: u16 = 0o1000;

/// What is wanted.
pub(crate) struct Graft<'a> {
    pub caller: &'a Caller,
    pub source: (&'a View, &'a Side),
    /// For a restore, whose source has its own access rules and may lack what is where history is
    /// off.
    pub subject: Option<&'a Subject<'a>>,
    pub destination: &'a [u8],
    pub excludes: &'a Excludes,
    /// Whether to fail rather than replace what has no history, and is not a copy that an import
    /// made.
    pub guards_unkept: bool,
}

impl Tools<'_> {
    /// Whether a change to a path can be undone. If it cannot, it must have been confirmed.
    pub(crate) fn require_undoable(&self, path: &[u8], selection: &Selection) -> Result<bool> {
        let view = &self.names.base;
        let Some(entry) = view.walk(path)? else {
            return Ok(true);
        };
        let is_off = view.is_off_inside(entry.ino)?;
        if is_off && !selection.is_confirmed && !selection.dry_run {
            return Err(declined(
                "history is off there, so replacing it cannot be undone",
                "take a snapshot first if you need it, and pass --yes",
            ));
        }
        Ok(!is_off)
    }

    pub(crate) fn graft(
        &self,
        graft: &Graft,
        selection: &Selection,
        notes: Notes,
    ) -> Result<Outcome> {
        let db = self.db();
        let is_undoable = self.require_undoable(graft.destination, selection)?;
        let rehearse = |notes: Notes| {
            let (now, _held) = db.freeze(&self.names.base)?;
            graft.run(self, &now, None, selection, notes)
        };
        if selection.dry_run {
            return rehearse(notes);
        }
        // A refusal halfway would be slow to take back.
        if !graft.caller.is_root() || graft.guards_unkept {
            rehearse(&mut |_| true)?;
        }
        let ((outcome, action), change) = deferring(notes, |notes| {
            self.branch_to_change()?
                .large_transaction(graft.caller.uid, Need::Rows, |editor| {
                    let program = if graft.subject.is_some() {
                        "annal restore"
                    } else {
                        crate::backups::IMPORT
                    };
                    let action = editor.make_action(program);
                    let outcome =
                        graft.run(self, &editor.before.clone(), Some(editor), selection, notes)?;
                    Ok((outcome, action))
                })
        })?;
        Ok(outcome.made_by(change.filter(|_| is_undoable), action))
    }
}

impl Graft<'_> {
    fn run(
        &self,
        tools: &Tools,
        now: &View,
        editor: Option<&mut Editor>,
        selection: &Selection,
        notes: Notes,
    ) -> Result<Outcome> {
        let db = tools.db();
        let outcome = Outcome {
            path: self.destination.to_vec(),
            ..Outcome::default()
        };
        let mut grafter = Grafter {
            graft: self,
            db,
            now,
            editor,
            notes,
            outcome,
            folders: Vec::new(),
            copies: HashMap::new(),
            claimed: HashSet::new(),
            // An import is a copy of its source, dates included.
            keeps_times: selection.keeps_times || self.subject.is_none(),
            growth: 0,
        };
        let old = grafter.reach_destination()?;
        let (view, root) = self.source;
        let is_same_folder = old
            .as_ref()
            .is_some_and(|old| old.ino == root.ino && old.is_folder());
        let dirty = if is_same_folder {
            Dirty::between(db, now, view, root.ino)?
        } else {
            None
        };
        Comparison {
            db,
            old: now,
            new: view,
            dirty,
            roots: None,
        }
        .walk(b"", old, Some(root.clone()), &mut grafter)?;
        if self.caller.guest.is_some() && grafter.editor.is_none() {
            tools.team.charge(
                self.caller.uid,
                grafter.growth.clamp(0, u64::MAX.into()) as u64,
            )?;
        }
        Ok(grafter.outcome)
    }
}

struct Grafter<'a, 'e> {
    graft: &'a Graft<'a>,
    db: &'a Database,
    now: &'a View,
    /// `None` for a rehearsal.
    editor: Option<&'a mut Editor<'e>>,
    notes: Notes<'a>,
    outcome: Outcome,
    /// The folders of the present that lead to where the walk is, each with whether something in it
    /// is left alone.
    folders: Vec<(Ino, bool)>,
    /// For the source's files that have several names, the inodes that stand for them.
    copies: HashMap<Ino, Ino>,
    /// The present's files that have several names, and already stand for one of the source's.
    claimed: HashSet<Ino>,
    /// Otherwise a file whose content is replaced is dated now, and one whose content stays keeps
    /// its date.
    keeps_times: bool,
    /// Of the bytes in the caller's files.
    growth: i128,
}

impl Grafter<'_, '_> {
    /// Makes the folders above the destination, and returns what is there.
    fn reach_destination(&mut self) -> Result<Option<Side>> {
        let caller = self.graft.caller;
        let Some((parent, name)) = path::split(self.graft.destination) else {
            return Ok(Some(Side {
                name: Name::default(),
                ino: ROOT,
                inode: self.now.inode(ROOT)?,
            }));
        };
        path::names(parent).chain([name]).try_for_each(check_name)?;
        let mut folder = ROOT;
        for name in path::names(parent) {
            self.require(folder, SEARCH)?;
            let name = Name::new(folder, name);
            folder = match Side::find(self.now, &name)? {
                Some(side) if side.is_folder() => side.ino,
                Some(_) => return Err(Errno::NOTDIR.into()),
                None => {
                    let inode = Inode {
                        uid: caller.uid,
                        gid: caller.gid,
                        ..Inode::new(Kind::Folder, 0o755, self.db.now())
                    };
                    self.create(
                        &name,
                        &Blueprint {
                            inode,
                            xattrs: Vec::new(),
                            data: Data::Unchanged,
                        },
                    )?
                }
            };
        }
        self.require(folder, SEARCH)?;
        self.folders.push((folder, false));
        Side::find(self.now, &Name::new(folder, name))
    }

    /// A folder that is being made is the caller's.
    fn require(&self, folder: Ino, wanted: u16) -> Result<()> {
        let existing = if self.graft.caller.is_root() {
            None
        } else {
            self.now.find_inode(folder)?
        };
        match existing {
            Some(inode) => self.now.require(self.graft.caller, folder, &inode, wanted),
            None => Ok(()),
        }
    }

    /// Under access rules, it takes the right to write something itself to replace or change it.
    fn require_as_guest(&self, ino: Ino) -> Result<()> {
        if self.graft.caller.guest.is_some() {
            self.require(ino, WRITE)
        } else {
            Ok(())
        }
    }

    fn require_dispensable(&self, old: &Side) -> Result<()> {
        let is_guarded = self.graft.guards_unkept && !old.is_folder() && old.inode.origin == 0;
        if is_guarded && self.now.is_off_inside(old.name.folder)? {
            let folder = self.now.path_of(old.name.folder)?;
            return Err(declined(
                format!(
                    "it would replace files in {}, whose history is off, and that cannot be undone",
                    path::show(&folder)
                ),
                "nothing has changed; --exclude that folder, or pass --yes",
            ));
        }
        Ok(())
    }

    fn owns(&self, inode: &Inode) -> bool {
        self.graft.caller.is_root() || self.graft.caller.uid == inode.uid
    }

    fn create(&mut self, name: &Name, blueprint: &Blueprint) -> Result<Ino> {
        self.require(name.folder, WRITE)?;
        self.growth += i128::from(blueprint.inode.allocated);
        let Some(editor) = &mut self.editor else {
            return Ok(Ino::NONE);
        };
        let ino = editor.new_ino()?;
        editor.create(Some(name), ino, blueprint).map(|()| ino)
    }

    fn unlink(&mut self, old: &Side) -> Result<()> {
        self.require(old.name.folder, WRITE)?;
        self.require_as_guest(old.ino)?;
        self.require_dispensable(old)?;
        if !self.owns(&old.inode)
            && self
                .now
                .inode(old.name.folder)
                .map(|folder| folder.mode & STICKY != 0 && !self.owns(&folder))?
        {
            return Err(Errno::PERM.into());
        }
        self.growth -= i128::from(if self.owns(&old.inode) && old.inode.links == 1 {
            old.inode.allocated
        } else {
            0
        });
        match self.editor.as_mut() {
            Some(editor) => editor.unlink(&old.name),
            None => Ok(()),
        }
    }

    /// Someone who is not an admin gets what `cp -a` would give them.
    fn blueprint(&self, new: &Side) -> Result<Blueprint> {
        let mut blueprint = Blueprint::of(self.db, self.graft.source.0, new)?;
        let caller = self.graft.caller;
        if !caller.is_root() {
            let inode = &mut blueprint.inode;
            if matches!(inode.kind, Kind::BlockDevice | Kind::CharacterDevice) {
                return Err(Errno::PERM.into());
            }
            inode.mode &= if inode.uid == caller.uid && caller.is_in(inode.gid) {
                !0
            } else {
                !0o6000
            };
            inode.uid = caller.uid;
            inode.gid = if caller.is_in(inode.gid) {
                inode.gid
            } else {
                caller.gid
            };
            blueprint
                .xattrs
                .retain(|(name, _)| name.starts_with(b"user.") || name.starts_with(b"system."));
        }
        Ok(blueprint)
    }

    fn record(&mut self, difference: Difference) -> Result<()> {
        self.outcome.count(&difference);
        if self.editor.is_none() {
            tell(self.notes, Note::Differs(difference))
        } else {
            Ok(())
        }
    }

    /// Whether to leave a path as it is.
    fn leaves(&mut self, delta: &Delta) -> Result<bool> {
        let Some(subject) = self.graft.subject else {
            return Ok(self.graft.excludes.covers(&delta.path));
        };
        if delta.path.is_empty() && delta.new.as_ref().is_some_and(|new| subject.lacks(new)) {
            return Err(declined(
                "its history was off at that moment",
                "only a snapshot keeps what is in such a folder",
            ));
        }
        if delta.path.is_empty() {
            return Ok(false);
        }
        let reason = if self.graft.excludes.covers(&delta.path) {
            return Ok(true);
        } else if delta.sides().any(|side| side.inode.history_off.is_some()) {
            "its history is off"
        } else if delta
            .old
            .as_ref()
            .is_some_and(|old| old.name.name == b".git")
        {
            "it may have later commits; name it to restore it too"
        } else {
            return Ok(false);
        };
        tell(
            self.notes,
            Note::Skipped {
                path: delta.path.clone(),
                reason: reason.into(),
            },
        )?;
        Ok(true)
    }

    /// `make` and its like must see new content as new, and the same content as no older than it
    /// was.
    fn dated(&self, mut blueprint: Blueprint, old: Option<&Side>, same_content: bool) -> Blueprint {
        if let Some(old) = old.filter(|_| !self.keeps_times) {
            blueprint.inode.modified = if same_content {
                old.inode.modified
            } else {
                self.db.now()
            };
        }
        blueprint
    }

    fn place_file(&mut self, name: &Name, old: Option<&Side>, new: &Side) -> Result<bool> {
        let copy = self.copies.get(&new.ino).copied();
        let source = (self.graft.source.0, new);
        let mut same_content = false;
        if let Some(old) = old {
            if copy == Some(old.ino) {
                return Ok(false);
            }
            let is_counterpart = copy.is_none()
                && (old.ino == new.ino || old.inode.links == new.inode.links)
                && !self.claimed.contains(&old.ino);
            // A name elsewhere changes with it only if it is the very file that is put back.
            let root = self
                .folders
                .get(usize::from(!self.graft.destination.is_empty()))
                .map_or(Ino::NONE, |(root, _)| *root);
            let is_counterpart = is_counterpart
                && (old.ino == new.ino || !self.now.has_name_outside(old.ino, &old.inode, root)?);
            same_content = self.db.shares_content((self.now, old), source)?;
            let is_same = same_content
                && (old.inode.modified == new.inode.modified || !self.keeps_times)
                && self.db.has_same_attributes((self.now, old), source)?;
            if is_counterpart
                && (is_same
                    || (self.owns(&old.inode) && (same_content || old.inode.kind == Kind::File)))
            {
                if old.inode.has_other_names() {
                    self.claimed.insert(old.ino);
                }
                if new.inode.has_other_names() {
                    self.copies.insert(new.ino, old.ino);
                }
                if !is_same
                    || (self.graft.subject.is_none() && old.inode.origin != new.inode.origin)
                {
                    self.require_as_guest(old.ino)?;
                    if !same_content {
                        self.require_dispensable(old)?;
                    }
                    self.growth +=
                        i128::from(new.inode.allocated) - i128::from(old.inode.allocated);
                    let blueprint = self.dated(self.blueprint(new)?, Some(old), same_content);
                    let blueprint = if same_content {
                        Blueprint {
                            data: Data::Unchanged,
                            ..blueprint
                        }
                    } else {
                        blueprint
                    };
                    if let Some(editor) = self.editor.as_mut() {
                        editor.update(old.ino, &blueprint)?;
                    }
                }
                return Ok(!is_same);
            }
            self.unlink(old)?;
        }
        match copy {
            Some(copy) => {
                self.require(name.folder, WRITE)?;
                self.editor
                    .as_mut()
                    .map_or(Ok(()), |editor| editor.link(copy, name))?
            }
            None => {
                let ino =
                    self.create(name, &self.dated(self.blueprint(new)?, old, same_content))?;
                if new.inode.has_other_names() {
                    self.copies.insert(new.ino, ino);
                }
            }
        }
        Ok(true)
    }
}

impl Visitor for Grafter<'_, '_> {
    fn enter(&mut self, delta: &Delta) -> Result<bool> {
        if self.leaves(delta)? {
            if let Some((_, keeps)) = self.folders.last_mut() {
                *keeps |= delta.old.is_some();
            }
            return Ok(false);
        }
        if let Some(old) = delta.old.as_ref().filter(|old| old.is_folder()) {
            self.require(old.ino, READ | SEARCH)?;
            if let Some((subject, new)) = self.graft.subject.zip(delta.new.as_ref()) {
                subject.require_readable(self.graft.caller, new.ino, &new.inode)?;
            }
            self.folders.push((old.ino, false));
            return Ok(true);
        }
        let Some(new) = &delta.new else {
            for old in delta.sides() {
                self.unlink(old)?;
            }
            return self
                .record(Difference::Deleted(delta.path.clone()))
                .map(|()| false);
        };
        if let Some(subject) = self.graft.subject {
            subject.require_readable(self.graft.caller, new.ino, &new.inode)?;
        }
        let whole_path = [self.graft.destination, &delta.path].concat();
        let (Some((folder, _)), Some((_, name))) = (self.folders.last(), path::split(&whole_path))
        else {
            return Err(Errno::ISDIR.into());
        };
        let name = Name::new(*folder, name);
        // What was here, of another kind, may have had to stay.
        let is_taken = |editor: &&mut Editor| {
            editor
                .view
                .entry(name.folder, &name.name)
                .map(|entry| entry.is_some())
        };
        if delta.old.is_none() && self.editor.as_ref().map_or(Ok(false), is_taken)? {
            let reason = "what is there now is left alone".into();
            return tell(
                self.notes,
                Note::Skipped {
                    path: delta.path.clone(),
                    reason,
                },
            )
            .map(|()| false);
        }
        if new.is_folder() {
            let ino = self.create(&name, &self.blueprint(new)?)?;
            self.folders.push((ino, false));
        } else if !self.place_file(&name, delta.old.as_ref(), new)? {
            return Ok(false);
        }
        let path = delta.path.clone();
        self.record(if delta.old.is_some() {
            Difference::Modified(path)
        } else {
            Difference::Added(path)
        })?;
        Ok(true)
    }

    fn leave(&mut self, delta: &Delta) -> Result<()> {
        let (ino, keeps_some) = self.folders.pop().expect("it was entered");
        let Some(new) = &delta.new else {
            if keeps_some {
                if let Some((_, keeps)) = self.folders.last_mut() {
                    *keeps = true;
                }
                return Ok(());
            }
            for old in delta.sides() {
                self.unlink(old)?;
            }
            return self.record(Difference::Deleted(delta.path.clone()));
        };
        let source = (self.graft.source.0, new);
        let is_same = delta.old.as_ref().map_or(Ok(true), |old| {
            self.db.has_same_attributes((self.now, old), source)
        })?;
        if delta.old.as_ref().is_some_and(|old| !self.owns(&old.inode)) {
            return Ok(());
        }
        if !is_same {
            self.record(Difference::Modified(delta.path.clone()))?;
        }
        let Some(current) = self
            .editor
            .as_ref()
            .map(|editor| editor.view.inode(ino))
            .transpose()?
        else {
            return Ok(());
        };
        if !is_same
            || current.modified != new.inode.modified
            || (self.graft.subject.is_none() && current.origin != new.inode.origin)
        {
            self.require_as_guest(ino)?;
            let blueprint = self.blueprint(new)?;
            if let Some(editor) = self.editor.as_mut() {
                editor.update(ino, &blueprint)?;
            }
        }
        Ok(())
    }
}
