//! Access rules, and the rights that they give a guest.
//!
//! A rule sits on an inode and is inherited by what is below, so moving a tree or changing a rule
//! touches one row.

use std::collections::HashMap;

use annal_fs::{Errno, Guest, Kind, Rights};
use annal_log::codec::decode;
use serde::{Deserialize, Serialize};

use crate::{
    BranchId, Error, Ino, Inode, MAIN, NOW, ROOT, Result, RowKey, Seq, Table, View, unless,
};

/// Users, groups and shares are numbered from above this, clear of any machine's own users. It
/// stands for strangers.
pub const STRANGER: u32 = 0x4000_0000;
const FOLDERS_REMEMBERED: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Who {
    /// A user or a group.
    Member(u32),
    Others,
    Anyone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub who: Who,
    pub rights: Rights,
    /// It grants nothing, and limits what other rules grant here and below.
    pub is_ceiling: bool,
}

impl View {
    pub fn rules(&self, ino: Ino) -> Result<Vec<Rule>> {
        let row = self.get(RowKey::new(Table::Rules).number(ino))?;
        Ok(row.map_or(Ok(Vec::new()), |(_, payload)| decode(&payload))?)
    }
}

/// Of one inode's grants or ceilings, those that are nearest to a guest.
pub fn deciding(guest: &Guest, rules: &[Rule], ceilings: bool) -> Vec<Rule> {
    let distance = |rule: &Rule| match rule.who {
        _ if rule.is_ceiling != ceilings => None,
        Who::Member(id) if Some(id) == guest.user => Some(0),
        Who::Member(id) => guest
            .groups
            .iter()
            .find(|(group, _)| *group == id)
            .map(|(_, distance)| *distance),
        Who::Others => guest.user.map(|_| u32::MAX - 1),
        Who::Anyone => Some(u32::MAX),
    };
    let nearest = rules.iter().filter_map(distance).min();
    rules
        .iter()
        .filter(|rule| nearest.is_some() && distance(rule) == nearest)
        .copied()
        .collect()
}

pub fn is_confined(guest: &Guest, inode: &Inode) -> bool {
    inode.mode & 0o077 == 0 && inode.uid != guest.user.unwrap_or(STRANGER)
}

/// What holds at an inode, by way of one of its names.
#[derive(Clone, Copy)]
struct Place {
    granted: Rights,
    ceiling: Rights,
    /// Whether each folder on the way may be passed.
    is_reached: bool,
    /// Whether it is at or below the guest's bound.
    is_in_bound: bool,
    /// Whether it is at or below the guest's root, and that within the bound.
    is_inside: bool,
    rights: Rights,
}

const ABOVE_ROOT: Place = Place {
    granted: Rights::NONE,
    ceiling: Rights::ALL,
    is_reached: true,
    is_in_bound: false,
    is_inside: false,
    rights: Rights::PASS,
};

/// It remembers folders, so it must not outlast a change to them.
pub struct Judge<'a> {
    guest: &'a Guest,
    folders: HashMap<(BranchId, Seq, Ino), Place>,
}

impl<'a> Judge<'a> {
    pub fn new(guest: &'a Guest) -> Self {
        Self {
            guest,
            folders: HashMap::new(),
        }
    }

    fn enter(&self, view: &View, above: Place, ino: Ino, inode: &Inode) -> Result<Place> {
        let guest = self.guest;
        let is_in_bound = above.is_in_bound || ino == Ino(guest.bound.0);
        let is_inside = above.is_inside || (is_in_bound && ino == Ino(guest.root.0));
        if guest.ignores_rules {
            return Ok(Place {
                is_in_bound,
                is_inside,
                rights: Rights::ALL,
                ..above
            });
        }
        let rules = view.rules(ino)?;
        let joined = |ceilings| {
            deciding(guest, &rules, ceilings)
                .iter()
                .map(|rule| rule.rights)
                .reduce(|a, b| a | b)
        };
        let granted = joined(false).unwrap_or(above.granted);
        let ceiling = above.ceiling & joined(true).unwrap_or(Rights::ALL);
        let is_reached = above.rights.has(Rights::PASS);
        let rights = if is_reached && !is_confined(guest, inode) {
            granted & ceiling
        } else {
            Rights::NONE
        };
        Ok(Place {
            granted,
            ceiling,
            is_reached,
            is_in_bound,
            is_inside,
            rights,
        })
    }

    fn folder(&mut self, view: &View, ino: Ino) -> Result<Place> {
        let key = |ino| (view.branch(), view.until(), ino);
        if let Some(known) = self.folders.get(&key(ino)) {
            return Ok(*known);
        } else if self.folders.len() > FOLDERS_REMEMBERED {
            self.folders.clear();
        }
        view.ancestry(ino)?
            .iter()
            .rev()
            .try_fold(ABOVE_ROOT, |above, (ino, inode)| {
                let known = self.folders.get(&key(*ino)).copied();
                let place = known.map_or_else(|| self.enter(view, above, *ino, inode), Ok)?;
                self.folders.insert(key(*ino), place);
                Ok(place)
            })
    }

    /// A file with several names has only the rights that it has under each, or a link would be a
    /// way round a rule.
    fn place(&mut self, view: &View, ino: Ino) -> Result<Place> {
        let inode = view.last_inode(ino)?.ok_or(Errno::NOENT)?;
        if inode.kind == Kind::Folder {
            return self.folder(view, ino);
        }
        let above = self.folder(view, inode.home.folder)?;
        let mut place = self.enter(view, above, ino, &inode)?;
        for name in view.names(ino, &inode).skip(1) {
            let above = self.folder(view, name?.folder)?;
            let other = self.enter(view, above, ino, &inode)?;
            place.rights = place.rights & other.rights;
            place.is_reached |= other.is_reached;
            place.is_inside |= other.is_inside;
        }
        Ok(place)
    }

    /// What a present allows of an inode from another view: by the inode itself, and if that has no
    /// name there, by what has or last had its name, as after an editor's save, and by the nearest
    /// folder above.
    fn in_present(&mut self, present: &View, view: &View, ino: Ino) -> Result<Place> {
        if present.linked_inode(ino)?.is_some() {
            return self.place(present, ino);
        }
        let mut at = ROOT;
        let mut below = Vec::new();
        for (above, inode) in view.ancestry(ino)? {
            if present.linked_inode(above)?.is_some() {
                at = above;
                break;
            }
            below.push(inode);
        }
        while let Some(next) = below.last()
            && let Some(entry) = present
                .entry(at, &next.home.name)?
                .filter(|entry| entry.kind == next.kind)
        {
            at = entry.ino;
            below.pop();
        }
        let mut place = self.place(present, at)?;
        place.is_reached &= below.is_empty() || place.rights.has(Rights::PASS);
        let own = unless(Errno::NOENT, self.place(present, ino))?;
        let mut successor = own.and(Some(at));
        for inode in below.iter().rev() {
            successor = successor
                .map(|folder| last_with_name(present, folder, inode))
                .transpose()?
                .flatten();
        }
        let successor = successor
            .map(|last| unless(Errno::NOENT, self.place(present, last)))
            .transpose()?
            .flatten();
        let own = own.unwrap_or(place);
        Ok(Place {
            rights: own.rights & place.rights & successor.map_or(Rights::ALL, |last| last.rights),
            is_reached: own.is_reached && place.is_reached,
            is_inside: own.is_inside,
            ..place
        })
    }

    /// The most that a present allows of an inode from another view.
    pub fn cap(&mut self, present: &View, view: &View, ino: Ino) -> Result<Option<Rights>> {
        let place = self.in_present(present, view, ino)?;
        let is_inside = place.is_inside || present.linked_inode(Ino(self.guest.root.0))?.is_none();
        Ok((is_inside && place.is_reached).then_some(place.rights))
    }

    /// By the view's own rules, whatever the present allows.
    pub fn rights_then(&mut self, view: &View, ino: Ino) -> Result<Option<Rights>> {
        let place = self.place(view, ino)?;
        Ok(place.is_reached.then_some(place.rights))
    }

    /// `None` if the guest may not even know that it is there.
    pub fn rights(&mut self, view: &View, ino: Ino) -> Result<Option<Rights>> {
        if self
            .guest
            .branch
            .is_some_and(|branch| branch != view.branch().0)
            || view.until().0 < self.guest.past_starts
        {
            return Ok(None);
        }
        let own = self.place(view, ino)?;
        let cap = if (view.branch(), view.until()) == (MAIN, NOW) {
            Some(Rights::ALL)
        } else {
            self.cap(&View::main(&view.tables), view, ino)?
        };
        Ok(cap
            .filter(|_| own.is_inside && own.is_reached)
            .map(|cap| own.rights & cap & self.guest.most))
    }
}

fn last_with_name(present: &View, folder: Ino, of: &Inode) -> Result<Option<Ino>> {
    present
        .events(folder, &of.home.name)
        .try_fold(None, |last, event| {
            Ok(event?
                .1
                .save()
                .filter(|save| save.kind == of.kind)
                .map(|save| save.ino)
                .or(last))
        })
}

/// For paths, which start at the volume's root and so pass the folders above the guest's.
pub fn require(guest: &Guest, view: &View, ino: Ino, wanted: Rights) -> Result<()> {
    let leads_to_root = || {
        let way = unless(Errno::NOENT, view.ancestry(Ino(guest.root.0)))?.unwrap_or_default();
        Ok::<_, Error>(way.iter().skip(1).any(|(above, _)| *above == ino))
    };
    let has_it = Judge::new(guest)
        .rights(view, ino)?
        .is_some_and(|rights| rights.has(wanted));
    if has_it || (wanted == Rights::PASS && leads_to_root()?) {
        Ok(())
    } else {
        Err(Errno::ACCESS.into())
    }
}
