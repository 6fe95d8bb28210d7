//! Which moments exist: all from the horizon on, the points that retention picked before it, and
//! those that are pinned.
//!
//! The set only shrinks, apart from new moments. So whatever has been found to be kept, and is then
//! held, is whole.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use annal_env::WallNanos;
use annal_env::sync::RwLock;
use annal_fs::Errno;
use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::{BranchId, Database, Layer, NOW, Result, Seq, View};

/// The last moment of an hour, a day or longer. It counts for every branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Point {
    pub seq: Seq,
    /// A bit for each kind of period that it is the last of, and [`Point::TAKEN_EARLY`].
    pub ends: u8,
    /// When the next change came. Its age counts from then.
    pub lasted_until: WallNanos,
}

impl Point {
    /// The budget has taken the moments around it.
    pub const TAKEN_EARLY: u8 = 1;
}

/// A jump of the clock that has not been explained.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Doubt {
    /// The last moment whose time can be trusted.
    pub after: Seq,
    /// What the clock should have read, and what it did.
    pub expected: WallNanos,
    pub found: WallNanos,
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kept {
    pub horizon: Seq,
    /// The time that retention takes the horizon to have.
    pub horizon_time: WallNanos,
    pub points: Vec<Point>,
    /// When a collection last ended.
    pub collected: WallNanos,
    /// How often moments have been let go of since one last swept up after them.
    pub unswept: u64,
    /// A time at which the clock was trusted. It is renewed hourly.
    pub seen: WallNanos,
    pub doubt: Option<Doubt>,
    /// Moments after the first number and up to the second were made by a wrong clock. They age
    /// from the given time.
    pub redated: Vec<(Seq, Seq, WallNanos)>,
}

impl Kept {
    /// The latest time that has surely come, by which things may expire. `None` if the clock has
    /// gone back, so that even the earlier times may have been wrong.
    pub fn trusted_time(&self, clock: WallNanos) -> Option<WallNanos> {
        match self.doubt {
            None => Some(clock),
            Some(doubt) => doubt.is_ahead().then_some(doubt.expected.min(clock)),
        }
    }
}

impl Doubt {
    pub fn is_ahead(&self) -> bool {
        self.found > self.expected
    }
}

#[derive(Clone, Default)]
pub struct Pins {
    /// Snapshots, the starts of branches and the bases of merges.
    pub(super) lasting: BTreeSet<(BranchId, Seq)>,
    /// Those of them that a merge may compare with.
    pub bases: BTreeSet<(BranchId, Seq)>,
    /// What this process is reading, and how many times over.
    held: BTreeMap<(BranchId, Seq), usize>,
    /// The same, for saves whose moments are gone.
    held_saves: BTreeMap<(BranchId, Seq), usize>,
}

impl Pins {
    fn within(&self, branch: BranchId, from: Seq, to: Seq) -> [Option<(Seq, Seq)>; 2] {
        let range = (branch, from)..=(branch, to.max(from));
        let ends = |first: Option<&(BranchId, Seq)>, last: Option<&(BranchId, Seq)>| {
            Some((first?.1, last?.1)).filter(|_| from <= to)
        };
        let held = || self.held.range(range.clone()).map(|(pin, _)| pin);
        [
            ends(
                self.lasting.range(range.clone()).next(),
                self.lasting.range(range.clone()).next_back(),
            ),
            ends(held().next(), held().next_back()),
        ]
    }

    fn first(&self, branch: BranchId, from: Seq, to: Seq) -> Option<Seq> {
        self.within(branch, from, to)
            .into_iter()
            .flatten()
            .map(|(first, _)| first)
            .min()
    }

    pub fn last(&self, branch: BranchId, to: Seq) -> Option<Seq> {
        self.within(branch, Seq::ZERO, to)
            .into_iter()
            .flatten()
            .map(|(_, last)| last)
            .max()
    }

    /// The moment of the last save that is being read on a branch, from `from` up to `to`.
    pub fn last_save(&self, branch: BranchId, from: Seq, to: Seq) -> Option<Seq> {
        let mut held = self
            .held_saves
            .range((branch, from)..=(branch, to.max(from)));
        held.next_back()
            .map(|((_, seq), _)| *seq)
            .filter(|_| from <= to)
    }

    /// Of all branches.
    pub fn all(&self) -> impl Iterator<Item = Seq> {
        self.lasting
            .iter()
            .chain(self.held.keys())
            .map(|(_, seq)| *seq)
    }
}

impl Catalog {
    /// The last moment that matters on a branch. One that is newer than this catalog is live.
    pub fn reach(&self, branch: BranchId) -> Option<Seq> {
        if self.is_live(branch) || branch > self.settings.last_branch {
            Some(NOW)
        } else {
            self.pins
                .last(branch, NOW)
                .max(self.pins.last_save(branch, Seq::ZERO, NOW))
        }
    }

    /// The first kept moment of a branch's own timeline from `from` up to `to`.
    fn first_on(&self, branch: BranchId, from: Seq, to: Seq) -> Option<Seq> {
        let to = to.min(self.reach(branch)?);
        let points = &self.kept.points;
        let point = points
            .get(points.partition_point(|point| point.seq < from))
            .map(|point| point.seq);
        let candidates = [
            point,
            Some(from.max(self.kept.horizon)),
            self.pins.first(branch, from, to),
        ];
        candidates
            .into_iter()
            .flatten()
            .min()
            .filter(|seq| *seq <= to)
    }

    /// Whether a kept moment sees a row of a branch.
    pub fn sees(&self, branch: BranchId, born: Seq, died: Seq) -> bool {
        born < died && self.first_on(branch, born, died - 1).is_some()
    }

    /// Whether the start of a branch or the base of a merge does.
    pub fn base_sees(&self, branch: BranchId, born: Seq, died: Seq) -> bool {
        let is_seen = |(own, seq): (BranchId, Seq)| own == branch && (born..died).contains(&seq);
        let forks = self.branches.values().filter_map(|branch| branch.parent);
        let bases = self.pins.bases.iter().map(|base| self.rows_of_base(*base));
        let is_pinned = born < died
            && self
                .pins
                .lasting
                .range((branch, born)..(branch, died))
                .next()
                .is_some();
        is_pinned && forks.chain(bases).any(is_seen)
    }

    /// Each layer of a view, with the first moment that is on its timeline.
    fn spans(view: &View) -> impl Iterator<Item = (Layer, Seq)> {
        view.layers.iter().enumerate().map(|(at, layer)| {
            (
                *layer,
                view.layers
                    .get(at + 1)
                    .map_or(Seq::ZERO, |older| older.until + 1),
            )
        })
    }

    /// The first kept moment of a view's past, from `seq` on.
    pub fn first_kept(&self, view: &View, seq: Seq) -> Option<Seq> {
        Self::spans(view)
            .filter_map(|(layer, start)| self.first_on(layer.branch, seq.max(start), layer.until))
            .min()
    }

    /// The last kept moment of a view's past, up to `seq`.
    pub fn last_kept(&self, view: &View, seq: Seq) -> Option<Seq> {
        let last_on = |(layer, start): (Layer, Seq)| {
            let to = seq.min(layer.until).min(self.reach(layer.branch)?);
            let points = &self.kept.points;
            let point = points[..points.partition_point(|point| point.seq <= to)]
                .last()
                .map(|point| point.seq);
            let candidates = [
                point,
                Some(to).filter(|to| *to >= self.kept.horizon),
                self.pins.last(layer.branch, to),
            ];
            candidates
                .into_iter()
                .flatten()
                .max()
                .filter(|seq| *seq >= start)
        };
        Self::spans(view).filter_map(last_on).max()
    }

    pub fn is_kept(&self, view: &View) -> bool {
        let Layer { branch, until } = view.top();
        self.first_on(branch, until, until).is_some()
    }

    /// For a save, it also takes a mark.
    fn may_be_kept(&self, view: &View) -> bool {
        let Layer { branch, until } = view.top();
        match view.only {
            Some(_) => self.reach(branch) >= Some(until),
            None => self.is_kept(view),
        }
    }
}

/// Keeps a moment from being thinned, for as long as this process has it.
pub struct Hold {
    catalog: Arc<RwLock<Catalog>>,
    layers: Arc<[Layer]>,
    /// The moment of the save, if that is all that it keeps.
    save: Option<(BranchId, Seq)>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        let release = |held: &mut BTreeMap<_, usize>, pin| match held.get_mut(&pin) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = held.remove(&pin),
        };
        let pins = &mut self.catalog.write().pins;
        for layer in self.layers.iter() {
            release(&mut pins.held, (layer.branch, layer.until));
        }
        if let Some(save) = self.save {
            release(&mut pins.held_saves, save);
        }
    }
}

impl Database {
    /// The time from which a lifetime that starts now is counted. With a clock that is behind, it
    /// would be over as soon as that is put right.
    pub fn latest_likely_time(&self) -> WallNanos {
        let now = self.env().wall();
        self.catalog()
            .kept
            .doubt
            .map_or(now, |doubt| doubt.expected.max(now))
    }

    /// Fails with `ESTALE` if the moment, or the save, has been thinned.
    pub fn hold(&self, view: &View) -> Result<Hold> {
        let mut catalog = self.catalog.write();
        if !catalog.may_be_kept(view) {
            return Err(Errno::STALE.into());
        }
        let top = view.top();
        let is_follower = self.log().is_follower();
        let save = view
            .only
            .filter(|_| !is_follower)
            .map(|_| (top.branch, top.until));
        // The present needs no pin, and a writer elsewhere would not know of one. A pin on the
        // moment of a save would make that pass for a whole tree.
        let is_pinned = |layer: &&Layer| {
            layer.until != NOW && !is_follower && (save.is_none() || layer.until < top.until)
        };
        let layers: Arc<[Layer]> = view.layers.iter().filter(is_pinned).copied().collect();
        for layer in layers.iter() {
            *catalog
                .pins
                .held
                .entry((layer.branch, layer.until))
                .or_default() += 1;
        }
        if let Some(save) = save {
            *catalog.pins.held_saves.entry(save).or_default() += 1;
        }
        drop(catalog);
        let hold = Hold {
            catalog: self.catalog.clone(),
            layers,
            save,
        };
        // A collection drops marks before it looks at the holds, so it meets one or the other.
        view.require_marked()?;
        Ok(hold)
    }

    /// A view that stays as it is. For the present, that is this instant with all that has been
    /// written.
    pub fn freeze(&self, view: &View) -> Result<(View, Hold)> {
        if view.until() != NOW {
            return Ok((view.clone(), self.hold(view)?));
        }
        // Where history is off, the next transaction keeps what it replaces only if it finds the
        // hold.
        self.read_ledger(|ledger| {
            let frozen = view
                .at(ledger.close_moment().min(view.latch.ceiling()))
                .with_wholeness(true);
            let hold = self.hold(&frozen)?;
            Ok((frozen, hold))
        })
    }

    /// Whether a view that was whole when it was made may since have lost what is where history is
    /// off.
    pub fn may_have_lost_gaps(&self, view: &View) -> bool {
        let unnamed = self.view_at(&view.with_wholeness(false), view.until());
        view.is_whole && view.until() != NOW && unnamed.may_have_gaps()
    }

    pub fn require_kept(&self, view: &View) -> Result<()> {
        if !self.catalog().may_be_kept(view) {
            return Err(Errno::STALE.into());
        }

        view.require_marked()
    }
}
