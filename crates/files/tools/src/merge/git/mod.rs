//! A git repository in a merge or an undo: its refs and index go together or not at all, objects are
//! only ever added, and nothing that git would run is taken.
//!
//! It reads git's files itself. Running git was rejected: it would obey the branch's configuration,
//! and a server or a volume that is not mounted has no folder to run it in.

mod bare;
mod index;
mod layout;
mod refs;

use annal_fs::{Errno, Kind};
use annal_history::{Comparison, Delta, Dirty};
use annal_rows::{Ino, Name, Result, Seen, Side, View, path, unless};

pub(super) use self::layout::is_own;
pub(super) use self::refs::Rescue;

use self::layout::Role;
use super::changes::{Choice, Gatherer};
use super::{Merge, Prefer};

const MAX_SETTINGS_BYTES: u64 = 64 << 10;
const RUNS_CODE: &str = "git would run what it says; copy it by hand if you trust it";

/// The one that the walk is in.
pub(super) struct Repository {
    /// Of its `.git`, on the branch.
    path: Vec<u8>,
    on_target: Vec<u8>,
    worked: Worked,
}

/// Who has changed its refs, `HEAD` or staged content.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Worked {
    NotTheBranch,
    /// The same, but it has new objects, and among them may be a commit that only its reflog names.
    OnlyForObjects,
    OnlyTheBranch,
    Both,
    /// In a reconnection: the target has changed nothing at all in it.
    Unopposed,
}

pub(super) fn is_top(delta: &Delta) -> bool {
    delta.sides().any(|side| side.name.name == layout::FOLDER)
}

/// The path is from `.git`.
fn is_worktree(folder: &[u8]) -> bool {
    path::names(folder).nth_back(1) == Some(b"worktrees")
}

impl Merge<'_> {
    /// What the target and the branch have under a name, in a folder of either.
    fn in_either(&self, folder: Ino, name: &[u8]) -> Result<[Option<Side>; 2]> {
        let Merge { ours, theirs, .. } = self;
        let on_target = if ours.linked_inode(folder)?.is_some() {
            Some(folder)
        } else {
            let found = unless(Errno::NODATA, ours.walk(&theirs.path_of(folder)?))?.flatten();
            found
                .filter(|entry| entry.kind == Kind::Folder)
                .map(|entry| entry.ino)
        };
        let own = on_target.map_or(Ok(None), |folder| {
            Side::find(ours, &Name::new(folder, name))
        })?;
        Ok([own, Side::find(theirs, &Name::new(folder, name))?])
    }

    /// `None` unless it is a small file of text.
    fn settings_in(&self, file: Seen) -> Result<Option<String>> {
        let text = self.db.read_text(file, MAX_SETTINGS_BYTES)?;
        Ok(text.map(|text| String::from_utf8_lossy(&text).into_owned()))
    }
}

impl Gatherer<'_> {
    fn who_worked(&self, delta: &Delta, ours: Option<&Side>) -> Result<Worked> {
        let counts = |inside: &Delta| !inside.is_folder() && layout::shows_work(&inside.path);
        let old = delta.old.as_ref();
        Ok(
            if !self.theirs.has_changed([old, delta.new.as_ref()], counts)? {
                Worked::NotTheBranch
            } else if self.ours.has_changed([old, ours], counts)? {
                Worked::Both
            } else {
                Worked::OnlyTheBranch
            },
        )
    }

    /// For an entry of a repository, which an undo would otherwise treat as `usual`.
    pub(super) fn choose_in_undo(&self, delta: &Delta, usual: Choice) -> Result<Choice> {
        const OBJECTS: &[u8] = b"/.git/objects/";
        let merge = self.merge;
        let objects = delta
            .path
            .windows(OBJECTS.len())
            .position(|part| part == OBJECTS);
        Ok(match (&delta.old, &delta.new, objects) {
            (Some(_), ..) if is_top(delta) && delta.is_folder() => {
                match self.who_worked(delta, merge.counterpart(delta)?.as_ref())? {
                    Worked::Both => merge.unless_ours_win(
                        "git has worked in it since, and its refs and index go back only as a whole; `git reflog` has the commits",
                    ),
                    _ => usual,
                }
            }
            // Objects go only with the whole repository.
            (_, None, Some(start)) => {
                let folder = merge.theirs.walk(&delta.path[..start + OBJECTS.len()]);
                if unless(Errno::NODATA, folder)?.flatten().is_some() {
                    Choice::Leave(None)
                } else {
                    usual
                }
            }
            (Some(old), Some(new), _)
                if delta.path.ends_with(b"/.git/index")
                    && merge.means_the_same((&merge.base, old), (&merge.theirs, new))? =>
            {
                Choice::Leave(None)
            }
            _ => usual,
        })
    }

    /// If it is inside the last `.git` that was entered: where that ends in its path, and who has
    /// worked there.
    fn within(&self, delta: &Delta) -> Option<(usize, Worked)> {
        let repository = self.repository.as_ref()?;
        let inside = path::below(&delta.path, &repository.path)?;
        (!inside.is_empty()).then_some((repository.path.len(), repository.worked))
    }

    /// The same for a reconnection. Its user could have written hooks and configuration through any
    /// mount, and would lose all that is not taken, down to the lock of a git that is running.
    pub(super) fn choose_in_reconnection(
        &mut self,
        delta: &Delta,
        usual: Choice,
    ) -> Result<Choice> {
        let choice = match self.within(delta) {
            Some((_, Worked::Unopposed)) => usual,
            Some((start, worked)) => {
                let end = self.end_of_innermost(&delta.path, start)?;
                let inside = &delta.path[end.unwrap_or(delta.path.len())..];
                let stands_alone = delta.new.is_none() || inside.starts_with(b"/hooks");
                let folder = &delta.path[start..end.unwrap_or(start)];
                match layout::role_of(inside) {
                    // Each has its own HEAD and index.
                    _ if worked == Worked::Both
                        && is_worktree(folder)
                        && self.is_untouched(folder)? =>
                    {
                        usual
                    }
                    Role::Settings => usual,
                    // Such as git-annex's objects, which may be the only copy.
                    Role::Suspect if !layout::is_unfinished(inside) => usual,
                    Role::Leftover | Role::Suspect if worked != Worked::Both || stands_alone => {
                        usual
                    }
                    Role::Leftover | Role::Suspect => Choice::Ignore,
                    _ => self.choose_inside(delta, start, worked, usual)?,
                }
            }
            None if delta.is_folder() && is_top(delta) && is_own(&delta.path) => {
                let ours = self.merge.counterpart(delta)?;
                if !self
                    .ours
                    .has_changed([delta.old.as_ref(), ours.as_ref()], |_| true)?
                {
                    self.repository = Some(Repository {
                        path: delta.path.clone(),
                        on_target: Vec::new(),
                        worked: Worked::Unopposed,
                    });
                    return Ok(usual);
                }
                match self.choose_repository(delta, usual)? {
                    Choice::Look if ours.is_none() => Choice::Ignore,
                    choice => choice,
                }
            }
            None => usual,
        };
        // What is taken below a folder needs that to be among the changes.
        Ok(match (choice, &delta.old, &delta.new) {
            (Choice::Look, Some(_), Some(_)) => Choice::Pass,
            (Choice::Look, None, _) => usual,
            (choice, ..) => choice,
        })
    }

    /// The same for a merge.
    pub(super) fn choose_in_merge(&mut self, delta: &Delta, usual: Choice) -> Result<Choice> {
        match self.within(delta) {
            Some((start, worked)) => self.choose_inside(delta, start, worked, usual),
            None if delta.is_folder() => self.choose_repository(delta, usual),
            None if delta.new.is_none() || self.says(delta, layout::is_harmless_pointer)? => {
                Ok(usual)
            }
            None => Ok(Choice::Skip(
                "it could lead git to hooks and configuration of the branch's",
            )),
        }
    }

    fn says(&self, delta: &Delta, is_fine: impl Fn(&str) -> bool) -> Result<bool> {
        let Some(new) = &delta.new else {
            return Ok(false);
        };
        let text = self.merge.settings_in((&self.merge.theirs, new))?;
        Ok(text.is_some_and(|text| is_fine(&text)))
    }

    fn choose_repository(&mut self, delta: &Delta, usual: Choice) -> Result<Choice> {
        let merge = self.merge;
        let ours = merge.counterpart(delta)?.filter(Side::is_folder);
        let Some(new) = &delta.new else {
            return Ok(ours.map_or(Choice::Ignore, |_| {
                Choice::Skip("a merge deletes no repository")
            }));
        };
        let inside = |view, side: Option<&Side>, name: &[u8]| {
            side.map_or(Ok(None), |side| {
                Side::find(view, &Name::new(side.ino, name))
            })
        };
        let [old_objects, objects] = [
            inside(&merge.base, delta.old.as_ref(), b"objects")?,
            inside(&merge.theirs, Some(new), b"objects")?,
        ];
        let has = |name: &[u8]| inside(&merge.theirs, Some(new), name).map(|found| found.is_some());
        if ours.is_some() && !(has(b"HEAD")? && has(b"refs")? && objects.is_some()) {
            return Ok(Choice::Skip(
                "the branch has no repository there any more, and a merge deletes none",
            ));
        }
        // One that was made anew has none of the target's commits.
        let is_another = old_objects
            .as_ref()
            .zip(objects.as_ref())
            .is_some_and(|(old, new)| old.ino != new.ino);
        let worked = match self.who_worked(delta, ours.as_ref())? {
            Worked::OnlyTheBranch if is_another => Worked::Both,
            Worked::NotTheBranch
                if ours.is_some()
                    && self
                        .theirs
                        .has_changed([old_objects.as_ref(), objects.as_ref()], |object| {
                            object.old.is_none()
                        })? =>
            {
                Worked::OnlyForObjects
            }
            worked => worked,
        };
        self.repository = Some(Repository {
            path: delta.path.clone(),
            on_target: ours
                .as_ref()
                .map_or(Ok(Vec::new()), |ours| merge.ours.path_of(ours.ino))?,
            worked,
        });
        let is_shallower = || {
            let old = inside(&merge.base, delta.old.as_ref(), b"shallow")?;
            match (old, inside(&merge.theirs, Some(new), b"shallow")?) {
                (Some(old), Some(new)) => merge
                    .db
                    .has_same_content((&merge.base, &old), (&merge.theirs, &new))
                    .map(|same| !same),
                (_, new) => Ok(new.is_some()),
            }
        };
        Ok(match (worked, ours) {
            (Worked::NotTheBranch, _) => Choice::Look,
            (Worked::OnlyTheBranch | Worked::OnlyForObjects | Worked::Unopposed, _) => usual,
            (Worked::Both, None) if merge.prefer == Some(Prefer::Theirs) => self.bring_back(delta)?,
            (Worked::Both, None) => merge.unless_ours_win("the target deleted the repository, and the branch has worked in it"),
            (Worked::Both, Some(_)) if has(b"reftable")? || is_shallower()? => merge.unless_ours_win(
                "both sides have worked in it, and the branch has a reftable or a shallow fetch; `git fetch` from a mount of the branch",
            ),
            (Worked::Both, Some(ours)) => {
                self.keep_refs(delta, ours)?;
                usual
            }
        })
    }

    /// For one that the target has deleted. Nothing in it counts as moved from where it was.
    fn bring_back(&mut self, delta: &Delta) -> Result<Choice> {
        let merge = self.merge;
        let everything = Comparison {
            db: merge.db,
            old: &merge.base,
            new: &merge.theirs,
            dirty: None,
            roots: None,
        };
        everything.walk(&delta.path, None, delta.new.clone(), self)?;
        Ok(Choice::Ignore)
    }

    fn keep_refs(&mut self, delta: &Delta, ours: Side) -> Result<()> {
        let Some(branch) = &self.part.branch else {
            return Ok(());
        };
        let rescue = self.merge.plan_rescue(delta, ours, branch)?;
        let reason = "both sides have worked in it, so its HEAD, refs and index stay";
        let reason = match &rescue {
            Some(rescue) => format!(
                "{reason}; the branch's commits are under {}/",
                rescue.folder
            ),
            None => reason.into(),
        };
        self.changes.rescues.extend(rescue);
        self.tell_skipped(delta, reason)
    }

    /// Where in a path the folder of the innermost repository, submodule or worktree ends. `None`
    /// for a folder that only leads to submodules, whose names may have slashes.
    fn end_of_innermost(&self, path: &[u8], mut end: usize) -> Result<Option<usize>> {
        loop {
            let mut names = path::names(&path[end..]);
            match (names.next(), names.clone().next()) {
                (Some(folder @ b"worktrees"), Some(name)) => {
                    return Ok(Some(end + folder.len() + name.len() + 2));
                }
                (Some(folder @ b"modules"), Some(_)) => end += folder.len() + 1,
                _ => return Ok(Some(end)),
            }
            loop {
                let Some(name) = names.next() else {
                    return Ok(None);
                };
                end += name.len() + 1;
                if self
                    .merge
                    .theirs
                    .walk(&path::join(&path[..end], b"HEAD"))?
                    .is_some()
                {
                    break;
                }
            }
        }
    }

    /// `start` is where `.git` ends in its path.
    fn choose_inside(
        &mut self,
        delta: &Delta,
        start: usize,
        mut worked: Worked,
        usual: Choice,
    ) -> Result<Choice> {
        let merge = self.merge;
        let innermost = self.end_of_innermost(&delta.path, start)?;
        let end = innermost.unwrap_or(delta.path.len());
        let role = layout::role_of(&delta.path[end..]);
        let is_worktree = is_worktree(&delta.path[start..end]);
        let is_module = end > start && !is_worktree;
        if is_module && worked == Worked::Both {
            let own = self
                .repository
                .as_ref()
                .map_or(&[][..], |repository| &repository.on_target);
            if merge
                .ours
                .walk(&[own, &delta.path[start..end]].concat())?
                .is_none()
            {
                worked = Worked::OnlyTheBranch;
            } else if innermost == Some(delta.path.len())
                && let Some(ours) = merge.counterpart(delta)?
            {
                self.keep_refs(delta, ours)?;
            }
        }
        let is_plain = |side: &Side| matches!(side.inode.kind, Kind::File | Kind::Folder);
        let is_taken = worked == Worked::OnlyTheBranch;
        let is_new = || merge.counterpart(delta).map(|ours| ours.is_none());
        Ok(match role {
            _ if is_top(delta) || !delta.sides().all(is_plain) => Choice::Skip(RUNS_CODE),
            Role::Leftover => Choice::Ignore,
            _ if is_worktree && (delta.new.is_none() || !is_taken) => {
                if is_taken {
                    usual
                } else {
                    Choice::Ignore
                }
            }
            Role::Way if is_module && delta.new.is_none() => {
                Choice::Skip("a merge deletes no repository")
            }
            Role::Way | Role::Objects if !delta.is_folder() => Choice::Skip(RUNS_CODE),
            Role::Way if worked == Worked::NotTheBranch => Choice::Look,
            Role::Way => usual,
            Role::Objects if worked == Worked::NotTheBranch => Choice::Ignore,
            Role::Objects => self.add_objects(delta)?,
            Role::State if delta.new.is_none() && &delta.path[end..] == b"/HEAD" => Choice::Ignore,
            Role::State if is_taken && !self.is_harmless_state(delta, end, is_worktree)? => {
                Choice::Skip(
                    "git could take it for an order to write outside its work tree; `git reset` makes a new one",
                )
            }
            Role::State if is_taken => usual,
            Role::State if delta.path[end..].starts_with(b"/info/") => {
                Choice::Skip("it comes only with the branch's refs")
            }
            Role::State => Choice::Ignore,
            _ if delta.is_folder() => Choice::Look,
            Role::Settings
                if is_taken && is_new()? && self.says(delta, layout::is_harmless_config)? =>
            {
                usual
            }
            Role::CommonFolder
                if is_worktree && self.says(delta, |text| text.trim() == "../..")? =>
            {
                usual
            }
            Role::Settings | Role::CommonFolder | Role::Suspect => Choice::Skip(RUNS_CODE),
        })
    }

    /// Whether the target has left alone a folder of the last `.git`, or has none.
    fn is_untouched(&self, folder: &[u8]) -> Result<bool> {
        let Merge { base, ours, .. } = self.merge;
        let own = self
            .repository
            .as_ref()
            .map_or(&[][..], |repository| &repository.on_target);
        let Some(entry) = ours.walk(&[own, folder].concat())? else {
            return Ok(true);
        };
        let side = |view: &View| -> Result<_> {
            Ok(view.linked_inode(entry.ino)?.map(|inode| Side {
                name: inode.home.clone(),
                ino: entry.ino,
                inode,
            }))
        };
        let sides = [side(base)?, side(ours)?];
        Ok(!self
            .ours
            .has_changed(sides.each_ref().map(Option::as_ref), |_| true)?)
    }

    /// git checks a path when it is staged, and not when it is checked out. `end` is where the
    /// folder of its repository or worktree ends.
    fn is_harmless_state(&self, delta: &Delta, end: usize, is_worktree: bool) -> Result<bool> {
        let merge = self.merge;
        let name = &delta.path[end..];
        let is_index = name == b"/index" || name.starts_with(b"/sharedindex.");
        let Some(new) = delta
            .new
            .as_ref()
            .filter(|_| is_index && !merge.is_reconnection())
        else {
            return Ok(true);
        };
        let mut folder = new.name.folder;
        for _ in 0..if is_worktree { 2 } else { 0 } {
            folder = merge.theirs.named_inode(folder)?.home.folder;
        }
        // git goes by the configuration that it finds after the merge.
        let [ours, theirs] = merge.in_either(folder, b"config")?;
        let config = match (ours, theirs) {
            (Some(ours), _) => merge.settings_in((&merge.ours, &ours))?,
            (None, Some(theirs)) => merge
                .settings_in((&merge.theirs, &theirs))?
                .filter(|text| layout::is_harmless_config(text)),
            (None, None) => None,
        };
        merge.is_harmless_index(
            (&merge.theirs, new),
            layout::hash_bytes(&config.unwrap_or_default()),
        )
    }

    /// Takes every object that the target lacks, also those that it has pruned since the base.
    fn add_objects(&mut self, delta: &Delta) -> Result<Choice> {
        let Some(new) = &delta.new else {
            return Ok(Choice::Ignore);
        };
        let merge = self.merge;
        let comparison = Comparison {
            db: merge.db,
            old: &merge.ours,
            new: &merge.theirs,
            dirty: Dirty::between(merge.db, &merge.ours, &merge.theirs, new.ino)?,
            roots: None,
        };
        let mut add = |inside: &Delta| {
            let Some(new) = &inside.new else {
                return Ok(false);
            };
            let rest = &inside.path[delta.path.len()..];
            if rest == b"/info/alternates" && inside.old.is_none() {
                self.tell_skipped(inside, "it would make git read another repository".into())?;
            }
            let is_missing = || {
                Side::find(&merge.ours, &Name::new(new.name.folder, &new.name.name))
                    .map(|ours| ours.is_none())
            };
            let is_wanted = match new.inode.kind {
                Kind::Folder => true,
                Kind::File => inside.old.is_none() && is_missing()?,
                _ => false,
            };
            if !is_wanted || !layout::holds_objects(rest) {
                return Ok(false);
            }
            self.take(Delta {
                old: None,
                ..inside.clone()
            })
            .map(|()| true)
        };
        let ours = merge.counterpart(delta)?.filter(Side::is_folder);
        comparison.walk(&delta.path, ours, Some(new.clone()), &mut add)?;
        Ok(Choice::Ignore)
    }
}
