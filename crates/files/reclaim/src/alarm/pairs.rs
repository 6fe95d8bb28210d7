//! Finding which new file has taken the place of which old one.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use annal_branch::{Act, Deed};
use annal_env::WallNanos;
use annal_rows::{Ino, Name, SECOND};

/// For how long an act waits for its other half.
const REMEMBERED_FOR: WallNanos = 3600 * SECOND;
/// The same, for a copy that is smaller than its original, or has nothing of its name.
const AT_ONCE: WallNanos = 10 * SECOND;
/// How many endings a program may add to a name.
const ENDINGS: usize = 4;
/// What a cipher adds at most: padding, a header and a key.
const OVERHEAD_BYTES: u64 = 1024;
/// Files with these endings are noise with no signature, and are made beside their originals.
const BENIGN_ENDINGS: [&[u8]; 5] = [b".br", b".zz", b".lzma", b".sig", b".sha512"];

pub struct Pair {
    pub old: Act,
    pub new: Act,
    /// Otherwise only their sizes, and their coming together, tie them.
    pub is_by_name: bool,
}

#[derive(Clone, Copy, Hash)]
enum Index {
    Lost,
    New,
    /// These two are by inode.
    Saved,
    Renamed,
}

/// The last acts on one branch.
#[derive(Default)]
pub struct Recent {
    acts: VecDeque<Act>,
    /// How many have left `acts`.
    dropped: u64,
    /// The number of the last act with each key. A collision only makes a pair that is no ruin.
    numbers: HashMap<u64, u64>,
}

/// A name, and then what is left as each ending is taken off.
fn stems(name: &[u8]) -> impl Iterator<Item = &[u8]> {
    let dots = (1..name.len()).rev().filter(|at| name[*at] == b'.');
    [name]
        .into_iter()
        .chain(dots.map(|at| &name[..at]).take(ENDINGS))
}

fn key(index: Index, owner: Ino, stem: &[u8]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one((index, owner, stem))
}

fn is_loss(act: &Act) -> bool {
    matches!(act.what, Deed::Overwritten | Deed::Deleted)
}

/// Under which stems an act is found, and with which it looks for others. An old name loses at most
/// one ending, and a new one may have gained several.
fn keys(act: &Act, index: Index) -> impl Iterator<Item = u64> {
    let count = if is_loss(act) { 2 } else { usize::MAX };
    stems(&act.name.name)
        .take(count)
        .map(move |stem| key(index, act.name.folder, stem))
}

impl Recent {
    fn find(&self, key: u64) -> Option<&Act> {
        let position = self.numbers.get(&key)?.checked_sub(self.dropped)?;
        self.acts.get(position as usize)
    }

    pub fn is_empty(&self) -> bool {
        self.acts.is_empty()
    }

    pub fn drop_old(&mut self, now: WallNanos, limit: usize) {
        while self.acts.len() > limit
            || self
                .acts
                .front()
                .is_some_and(|act| now.abs_diff(act.time) > REMEMBERED_FOR as u64)
        {
            self.acts.pop_front();
            self.dropped += 1;
        }
        if self.numbers.len() > 4 * self.acts.len() {
            self.numbers.retain(|_, number| *number >= self.dropped);
        }
    }

    /// The last act that was about a name.
    pub fn last_at(&self, name: &Name) -> Option<&Act> {
        let is_about = |act: &&Act| {
            act.name == *name || matches!(&act.what, Deed::Renamed(_, from) if from == name)
        };
        self.acts.iter().rfind(is_about)
    }

    /// Remembers an act, and returns the pair that it completes.
    pub fn add(&mut self, act: Act) -> Option<Pair> {
        let pair = self.pair_by_name(&act).or_else(|| self.pair_by_size(&act));
        let number = self.dropped + self.acts.len() as u64;
        for key in keys(
            &act,
            if is_loss(&act) {
                Index::Lost
            } else {
                Index::New
            },
        ) {
            self.numbers.insert(key, number);
        }
        match act.what {
            Deed::Saved(_) => self.numbers.insert(key(Index::Saved, act.ino, b""), number),
            Deed::Renamed(..) => self
                .numbers
                .insert(key(Index::Renamed, act.ino, b""), number),
            Deed::Overwritten | Deed::Deleted => None,
        };
        self.acts.push_back(act);
        pair.map(|pair| Pair {
            old: self.before_rename(pair.old),
            new: self.with_its_writing(pair.new),
            ..pair
        })
    }

    /// What is renamed into place was written a little earlier, perhaps by another program.
    fn with_its_writing(&self, new: Act) -> Act {
        let is_its = |act: &&Act| {
            (act.ino, act.written) == (new.ino, new.written) && new.time - act.time < AT_ONCE
        };
        match self.find(key(Index::Saved, new.ino, b"")).filter(is_its) {
            Some(saved) => Act {
                before: saved.before,
                actor: saved.actor.clone(),
                ..new
            },
            None => new,
        }
    }

    /// Some programs rename a file first, and then encrypt it.
    fn before_rename(&self, old: Act) -> Act {
        let is_its = |act: &&Act| {
            act.ino == old.ino && act.written == old.written && old.time - act.time < AT_ONCE
        };
        match self.find(key(Index::Renamed, old.ino, b"")).filter(is_its) {
            Some(Act {
                what: Deed::Renamed(_, from),
                before,
                ..
            }) if stems(&old.name.name).any(|stem| stem == from.name) => Act {
                name: from.clone(),
                before: *before,
                ..old
            },
            _ => old,
        }
    }

    fn pair_by_name(&self, act: &Act) -> Option<Pair> {
        let others = keys(
            act,
            if is_loss(act) {
                Index::New
            } else {
                Index::Lost
            },
        );
        others.filter_map(|key| self.find(key)).find_map(|other| {
            let (old, new) = if is_loss(act) {
                (act, other)
            } else {
                (other, act)
            };
            let is_pair = if old.name == new.name {
                !is_loss(act) && (old.ino, old.written) != (new.ino, new.written)
            } else {
                is_copy(old, new)
                    && (new.size >= old.size || old.time.abs_diff(new.time) < AT_ONCE as u64)
            };
            is_pair.then(|| Pair {
                old: old.clone(),
                new: new.clone(),
                is_by_name: true,
            })
        })
    }

    fn pair_by_size(&self, act: &Act) -> Option<Pair> {
        let other = self
            .acts
            .back()
            .filter(|other| is_loss(other) != is_loss(act))?;
        let (old, new) = if is_loss(act) {
            (act, other)
        } else {
            (other, act)
        };
        let fits = |size: u64| (size..=size + OVERHEAD_BYTES).contains(&new.size);
        let is_pair = is_copy(old, new)
            && act.time - other.time < AT_ONCE
            && (fits(old.size) || fits(old.size / 3 * 4));
        is_pair.then(|| Pair {
            old: old.clone(),
            new: new.clone(),
            is_by_name: false,
        })
    }
}

/// Whether one could have been made from the other, which was then deleted.
fn is_copy(old: &Act, new: &Act) -> bool {
    let is_benign = BENIGN_ENDINGS
        .iter()
        .any(|ending| new.name.name.ends_with(ending));
    old.what == Deed::Deleted && old.ino != new.ino && new.written > old.written && !is_benign
}
