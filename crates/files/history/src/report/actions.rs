//! What each action has done below a path, for `log`.
//!
//! Only what an action leaves changed counts: each name is compared before its first change and after
//! its last. Storing counts with the action was rejected, since they differ for each path and each
//! user who asks.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::RangeInclusive;

use annal_env::WallNanos;
use annal_fs::{Caller, Errno};
use annal_rows::{
    Action, ActionId, Attribution, Change, ImportRun, Ino, Name, ROOT, Result, RowKey, Seq, Table,
    View, path, require_wanted, unless,
};
use serde::{Deserialize, Serialize};

use super::WatchedFolder;
use crate::{Difference, Namespace};

const ACTIONS_PER_PAGE: u64 = 256;
/// About what a changed name or inode costs here.
const BYTES_PER_CHANGE: usize = 256;
const FOLDERS_REMEMBERED: usize = 16_384;
/// Of a file with several.
const NAMES_TRIED: usize = 64;
/// These change a repository's index on purpose. Any other only refreshes it.
const STAGING_PROGRAMS: [&str; 4] = ["git add", "git reset", "git restore", "git rm"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ActionInfo {
    pub by: Attribution,
    pub user: u32,
    pub began: WallNanos,
    /// When it ended, and what follows the marker to name that moment.
    pub time: WallNanos,
    pub moment: String,
    pub added: u64,
    pub modified: u64,
    pub deleted: u64,
    pub renamed: u64,
    /// Whether it did more than could be counted in the memory.
    pub has_more: bool,
    /// If it changed just one entry, its path from the one that is asked about.
    pub sole: Option<Vec<u8>>,
}

pub struct ActionQuery<'a> {
    pub path: &'a [u8],
    /// Only these are looked at.
    pub ids: RangeInclusive<ActionId>,
    pub is_wanted: &'a dyn Fn(&Action) -> bool,
    /// It gets paths from the one that is asked about.
    pub is_excluded: &'a dyn Fn(&[u8]) -> bool,
}

/// It gets the view that the effects are in, and returns whether more are wanted.
type Accept<'a> = &'a mut dyn FnMut(ActionInfo, &View, Vec<Effect>) -> Result<bool>;

/// A name at a moment.
type Dated = (Seq, Name);

/// One entry that an action has left changed.
pub struct Effect {
    /// Its paths start at the one that is asked about.
    pub difference: Difference,
    old: Option<Dated>,
    new: Option<Dated>,
}

/// The first and the last transaction that changed each name and inode.
#[derive(Default)]
struct Touched {
    names: BTreeMap<Name, (Seq, Seq)>,
    inodes: BTreeMap<Ino, (Seq, Seq)>,
    /// Those that were given a name or lost one.
    relinked: HashSet<Ino>,
    has_more: bool,
}

struct Lister<'a> {
    names: &'a Namespace,
    caller: &'a Caller,
    query: &'a ActionQuery<'a>,
    folder: WatchedFolder<'a>,
    /// The transactions that renamed a folder. Between two, every folder keeps its path.
    moves: Vec<Seq>,
    /// By folder and how many of those had happened, its path from the one that is asked about.
    places: HashMap<(Ino, u64), Option<Vec<u8>>>,
}

impl Namespace {
    /// Offers the actions that have changed something which the caller may see, newest first, as far
    /// back as their moments are kept. The path need not exist any more.
    pub fn actions(&self, caller: &Caller, query: &ActionQuery, accept: Accept) -> Result<()> {
        let db = &self.db;
        let subject = self.find_subject(caller, query.path)?;
        let (view, _held) = match &subject {
            Some(subject) => {
                subject.require_readable(caller, subject.root.ino, &subject.root.inode)?;
                db.freeze(&subject.view)?
            }
            None => {
                self.versions(caller, query.path)?;
                db.freeze(&self.base)?
            }
        };
        let folder = WatchedFolder {
            view: &view,
            ino: subject
                .as_ref()
                .filter(|it| it.root.is_folder())
                .map(|it| it.root.ino),
            path: subject.as_ref().map_or(query.path, |subject| &subject.path),
        };
        let kept_moves = RowKey::new(Table::Move).number(Seq::ZERO);
        let moves = db
            .tables
            .history
            .scan_prefix(&kept_moves, RowKey::prefix_bytes(0));
        let mut lister = Lister {
            names: self,
            caller,
            query,
            folder,
            moves: moves
                .map(|row| Ok(Seq(RowKey(row?.key).number_at(0))))
                .collect::<Result<_>>()?,
            places: HashMap::new(),
        };
        // An import's counts are of all that it did, which only an admin may know.
        let imports: BTreeMap<ActionId, (ImportRun, Seq)> = db
            .catalog()
            .imports()
            .filter(|_| caller.is_root())
            .map(|(run, seq)| (run.id, (run.clone(), seq)))
            .collect();
        let mut last = db.last_action().min(*query.ids.end());
        while last > ActionId::NONE && last >= *query.ids.start() {
            require_wanted()?;
            let first =
                ActionId(last.0.saturating_sub(ACTIONS_PER_PAGE) + 1).max(*query.ids.start());
            let mut page = db
                .actions(first..=last)
                .collect::<Result<BTreeMap<_, _>>>()?;
            for (id, (run, _)) in imports.range(first..=last) {
                page.entry(*id).or_insert_with(|| run.action.clone());
            }
            for (id, action) in page.into_iter().rev() {
                if view.branch_at(action.first) != Some(action.branch)
                    || !(query.is_wanted)(&action)
                {
                    continue;
                }
                let held = unless(Errno::STALE, self.hold_action(&view, &action))?;
                let mut described = match held {
                    Some(_) => lister.describe(id, action)?,
                    None => None,
                };
                if let (None, Some((run, seq))) = (&described, imports.get(&id)) {
                    described = lister
                        .describe_import(run, *seq)?
                        .map(|info| (info, Vec::new()));
                }
                if let Some((info, effects)) = described
                    && !accept(info, &view, effects)?
                {
                    return Ok(());
                }
            }
            last = ActionId(first.0 - 1);
        }
        Ok(())
    }

    /// Fails with `ESTALE` unless all that the action did can still be told.
    pub fn hold_action(&self, view: &View, action: &Action) -> Result<impl Sized + use<>> {
        let db = &self.db;
        if action.first < action.last && action.first <= db.catalog().kept.horizon {
            return Err(Errno::STALE.into());
        }
        Ok([
            db.hold(&view.at(action.first - 1))?,
            db.hold(&view.at(action.first))?,
        ])
    }

    /// The paths that open an entry as it was before and after.
    pub fn spell_effect(&self, view: &View, effect: &Effect) -> Result<[Option<Vec<u8>>; 2]> {
        let spell = |dated: &Option<Dated>| -> Result<_> {
            let Some((seq, name)) = dated else {
                return Ok(None);
            };
            let then = view.at(*seq);
            let path = if name.name.is_empty() {
                Vec::new()
            } else {
                then.path_to(name)?
            };
            let root = self.with_moment(b"", &self.spell_moment(&then))?;
            Ok(Some([root, path].concat()))
        };
        Ok([spell(&effect.old)?, spell(&effect.new)?])
    }
}

impl Lister<'_> {
    fn describe(
        &mut self,
        id: ActionId,
        action: Action,
    ) -> Result<Option<(ActionInfo, Vec<Effect>)>> {
        let touched = self.touched(id, &action)?;
        let effects = self.effects(&touched)?;
        let is_index = |effect: &Effect| matches!(&effect.difference, Difference::Modified(path) if path.ends_with(b"/.git/index"));
        let stages = action
            .program
            .as_deref()
            .is_some_and(|name| STAGING_PROGRAMS.contains(&name));
        if effects.is_empty() || (!stages && effects.iter().all(is_index)) {
            return Ok(None);
        }
        let view = self.folder.view;
        let mut info = ActionInfo {
            by: Attribution {
                action: Some(id),
                program: action.program,
            },
            user: action.user,
            began: action.began,
            time: action.ended,
            moment: self
                .names
                .spell_moment(&view.at(action.last.min(view.until()))),
            added: 0,
            modified: 0,
            deleted: 0,
            renamed: 0,
            has_more: touched.has_more,
            sole: (effects.len() == 1).then(|| effects[0].difference.path().to_vec()),
        };
        for effect in &effects {
            *match effect.difference {
                Difference::Added(_) => &mut info.added,
                Difference::Modified(_) => &mut info.modified,
                Difference::Deleted(_) => &mut info.deleted,
                Difference::Renamed(..) => &mut info.renamed,
            } += 1;
        }
        Ok(Some((info, effects)))
    }

    /// For a backup of this folder or of one below it, which changed nothing or whose changes can
    /// no longer be told.
    fn describe_import(&self, run: &ImportRun, seq: Seq) -> Result<Option<ActionInfo>> {
        let now = self.folder.view;
        if seq > now.until() || run.folder == Ino::NONE {
            return Ok(None);
        }
        let then = now.at(seq);
        let Some(_held) = unless(Errno::STALE, self.names.db.hold(&then))? else {
            return Ok(None);
        };
        let Some(path) = unless(Errno::NOENT, then.path_of(run.folder))? else {
            return Ok(None);
        };
        let below = path::below(&path, self.folder.path);
        let is_inside = below.is_some_and(|below| !(self.query.is_excluded)(below));
        if !is_inside && self.folder.ino != Some(run.folder) {
            return Ok(None);
        }
        Ok(Some(ActionInfo {
            by: Attribution {
                action: Some(run.id),
                program: run.action.program.clone(),
            },
            user: run.action.user,
            began: run.action.began,
            time: run.action.ended,
            moment: self.names.spell_moment(&then),
            added: run.added,
            modified: run.modified,
            deleted: run.deleted,
            renamed: 0,
            has_more: false,
            sole: None,
        }))
    }

    fn touched(&self, id: ActionId, action: &Action) -> Result<Touched> {
        let db = &self.names.db;
        let most = db.memory_bytes.max(64 << 20) / 8 / BYTES_PER_CHANGE;
        let past_starts = self
            .caller
            .guest
            .as_ref()
            .map_or(0, |guest| guest.past_starts);
        let mut touched = Touched::default();
        for row in db.tables.moments(action.first) {
            let (seq, moment) = row?;
            if seq > action.last || self.folder.view.branch_at(seq) != Some(action.branch) {
                break;
            } else if moment.action != id || seq.0 <= past_starts {
                continue;
            } else if touched.names.len() + touched.inodes.len() > most {
                touched.has_more = true;
                break;
            }
            for change in &moment.changes {
                for name in change.names() {
                    touched.names.entry(name.clone()).or_insert((seq, seq)).1 = seq;
                    touched.relinked.insert(change.ino());
                }
                if let Change::Written(ino) | Change::Attributes(ino) = change {
                    touched.inodes.entry(*ino).or_insert((seq, seq)).1 = seq;
                }
            }
        }
        Ok(touched)
    }

    fn effects(&mut self, touched: &Touched) -> Result<Vec<Effect>> {
        let view = self.folder.view;
        let mut effects = Vec::new();
        // Each with its place in `effects`.
        let mut deleted = HashMap::new();
        let mut added = Vec::new();
        for (name, (first, last)) in &touched.names {
            let Some(path) = self.place(name, [*last, *first - 1])? else {
                continue;
            };
            let ino_at = |seq| -> Result<_> {
                let entry = unless(Errno::NODATA, view.at(seq).entry(name.folder, &name.name))?;
                Ok(entry.flatten().map(|entry| entry.ino))
            };
            let old = ino_at(*first - 1)?;
            let new = ino_at(*last)?;
            let written = new.and_then(|ino| touched.inodes.get(&ino));
            let difference = match (old, new) {
                _ if old == new && written.is_none() => continue,
                (None, Some(ino)) => {
                    added.push((ino, effects.len()));
                    Difference::Added(path)
                }
                (Some(ino), None) => {
                    deleted.insert(ino, effects.len());
                    Difference::Deleted(path)
                }
                _ => Difference::Modified(path),
            };
            let (first, last) =
                written.map_or((*first, *last), |own| (own.0.min(*first), own.1.max(*last)));
            effects.push(Some(Effect {
                difference,
                old: old.map(|_| (first - 1, name.clone())),
                new: new.map(|_| (last, name.clone())),
            }));
        }
        for (ino, to) in added {
            if let Some(from) = deleted.remove(&ino).and_then(|from| effects[from].take())
                && let Some(to) = &mut effects[to]
            {
                to.difference =
                    Difference::Renamed(from.difference.path().into(), to.difference.path().into());
                to.old = from.old;
            }
        }
        for (ino, (first, last)) in &touched.inodes {
            if !touched.relinked.contains(ino) {
                effects.push(self.modification(*ino, *first, *last)?);
            }
        }
        let mut effects: Vec<Effect> = effects.into_iter().flatten().collect();
        effects.sort_by(|a, b| a.difference.path().cmp(b.difference.path()));
        Ok(effects)
    }

    /// For an inode that was changed where it is.
    fn modification(&mut self, ino: Ino, first: Seq, last: Seq) -> Result<Option<Effect>> {
        let after = self.folder.view.at(last);
        let Some(inode) = after.linked_inode(ino)? else {
            return Ok(None);
        };
        for name in after.names(ino, &inode).take(NAMES_TRIED) {
            let name = name?;
            if let Some(path) = self.place(&name, [last, first - 1])? {
                return Ok(Some(Effect {
                    difference: Difference::Modified(path),
                    old: Some((first - 1, name.clone())),
                    new: Some((last, name)),
                }));
            }
        }
        Ok(None)
    }

    /// A name's path from the one that is asked about, if it is to be shown at one of these moments.
    fn place(&mut self, name: &Name, moments: [Seq; 2]) -> Result<Option<Vec<u8>>> {
        let own_name = path::split(self.folder.path).map_or(&[][..], |(_, name)| name);
        if name.name != own_name && path::is_temporary(&name.name) {
            return Ok(None);
        }
        for seq in moments {
            let path = if name.name == own_name || name.folder < ROOT {
                self.place_anew(name, seq)?
            } else {
                self.place_of_folder(name.folder, seq)?
                    .map(|folder| path::join(folder, &name.name))
            };
            if let Some(path) = path {
                return Ok(Some(path).filter(|path| !(self.query.is_excluded)(path)));
            }
        }
        Ok(None)
    }

    fn place_of_folder(&mut self, folder: Ino, seq: Seq) -> Result<Option<&[u8]>> {
        // Rights change without a rename.
        let era = if self.caller.is_root() {
            self.moves.partition_point(|moved| *moved <= seq) as u64
        } else {
            seq.0
        };
        let key = (folder, era);
        if !self.places.contains_key(&key) {
            if self.places.len() > FOLDERS_REMEMBERED {
                self.places.clear();
            }
            if self.folder.view.at(seq).last_inode(folder)?.is_none() {
                return Ok(None);
            }
            // No entry has this name, so it stands for any.
            let inside = self.place_anew(&Name::new(folder, b"."), seq)?;
            let own = inside.and_then(|path| Some(path.strip_suffix(b"/.")?.to_vec()));
            self.places.insert(key, own);
        }
        Ok(self.places[&key].as_deref())
    }

    fn place_anew(&self, name: &Name, seq: Seq) -> Result<Option<Vec<u8>>> {
        let then = self.folder.view.at(seq);
        let placed = unless(
            Errno::NOENT,
            self.names.place(self.caller, &self.folder, &then, name),
        )?;
        let inside = placed.flatten().filter(|(is_inside, _)| *is_inside);
        Ok(inside.and_then(|(_, path)| Some(path::below(&path, self.folder.path)?.to_vec())))
    }
}
