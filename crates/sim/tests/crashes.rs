//! Power cuts, kills, failing calls and damage. After each, the volume must be as it was at one moment, no earlier than
//! the last sync and, while nothing failed, no more than 5 s old; or else say `EIO`.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use annal_fs::Errno;
use annal_log::Mode;
use annal_sim::{Model, Process, Script, Tree, World, for_seeds};

/// What a user was told, from which follows what may be found after a crash.
struct Story {
    world: World,
    /// The states since the last that is sure to be durable, each with when it began.
    possible: Vec<(Duration, Model)>,
    /// Moments, each with the tree of then. The first `durable_past` of them are sure to be durable.
    past: Vec<(String, Tree)>,
    durable_past: usize,
}

impl Story {
    fn new(world: World) -> Self {
        Self { world, possible: vec![(Duration::ZERO, Model::default())], past: Vec::new(), durable_past: 0 }
    }

    fn all_is_durable(&mut self) {
        self.possible.drain(..self.possible.len() - 1);
        self.durable_past = self.past.len();
    }

    /// Works until the process dies or has done enough.
    fn work(&mut self, process: &mut Process, steps: usize, failing: bool) {
        let (world, mut script) = (self.world.clone(), Script::new(&self.world.rng));
        for _ in 0..steps {
            let mut model = self.possible.last().unwrap().1.clone();
            let op = script.next(&model);
            model.now = world.elapsed();
            match process.driver.apply(&op) {
                Err(Errno::IO) if failing || process.life.is_dead() => {}
                result => assert_eq!(result, model.apply(&op), "{op:?}"),
            }
            self.possible.push((world.elapsed(), model.clone()));
            let moment = world.moment();
            match world.rng.below(20) {
                0 => self.past.push((moment, model.tree())),
                1 | 2 => match process.volume.sync() {
                    Ok(()) => self.all_is_durable(),
                    Err(error) => assert!(failing || process.life.is_dead(), "{error}"),
                },
                3..=5 => {
                    world.advance(Duration::from_secs(1));
                    process.volume.tick();
                }
                _ => {}
            }
            if process.life.is_dead() {
                return;
            }
            let too_old =
                self.possible.iter().rposition(|(began, _)| *began + Duration::from_secs(5) <= world.elapsed());
            self.possible.drain(..too_old.filter(|_| !failing).unwrap_or(0));
        }
    }

    /// Finds which of the possible states the volume has, and goes on from there.
    fn recognise(&mut self, process: &Process) {
        let tree = process.driver.tree("").unwrap();
        let found = self.possible.iter().rev().find(|(_, model)| model.tree() == tree);
        let mut model = found.unwrap_or_else(|| panic!("a state that never was, or is too old: {tree:?}")).1.clone();
        model.close_all();
        self.possible = vec![(self.world.elapsed(), model)];
        self.past.truncate(self.durable_past);
        for (moment, tree) in self.past.iter().rev().take(3) {
            assert_eq!(process.driver.tree(&format!("/.@@{moment}")).as_ref(), Ok(tree), "at {moment}");
        }
    }

    fn crash(&self, process: Option<Process>) {
        process.inspect(|process| process.life.kill());
        let rng = &self.world.rng;
        if !rng.one_in(3) {
            self.world.cut_power();
        }
        if rng.one_in(4) {
            self.world.state.wipe();
        }
        self.world.advance(Duration::from_secs(1));
    }

    fn live_and_die(&mut self) {
        let (world, rng) = (self.world.clone(), self.world.rng.clone());
        let doom = |life: &std::sync::Arc<annal_sim::Life>, within: usize| {
            let dying = life.clone();
            life.interrupt_after(rng.below(within) as u64, move || dying.kill());
        };
        // Recovery itself is interrupted, too.
        while rng.one_in(3) {
            let life = world.life();
            doom(&life, 150);
            life.failures.store(rng.pick(&[0, 20]), Relaxed);
            let process = world.open(&life, 0, World::writer(false)).ok();
            life.kill();
            self.crash(process);
        }
        let mut process = world.mount();
        self.recognise(&process);
        let failures = rng.pick(&[0, 0, 5, 50]);
        process.life.failures.store(failures, Relaxed);
        doom(&process.life, rng.pick(&[30, 300, 1500]));
        self.work(&mut process, 80, failures > 0);
        if rng.one_in(3) && process.volume.close().is_ok() {
            self.all_is_durable();
        }
        self.crash(Some(process));
    }

    /// Ends in a clean volume, and then damages it.
    fn finish(&mut self) {
        let (world, rng) = (self.world.clone(), self.world.rng.clone());
        let mut process = world.mount();
        self.recognise(&process);
        let report = process.volume.check(false, &mut |_, _| true).unwrap();
        assert!(report.is_whole(), "{report:?}");
        self.work(&mut process, 20, false);
        let closed = rng.one_in(2);
        if closed {
            process.volume.close().unwrap();
        } else {
            for _ in 0..10 {
                world.advance(Duration::from_secs(1));
                process.volume.tick();
            }
        }
        process.life.kill();
        let before = world.disks[0].files();
        let name = world.disks[0].rot(&rng, |_| true).unwrap();
        // Losing the end of the journal is a rollback, which only a machine that has seen it can tell.
        let shortened = name.starts_with("journal/")
            && world.disks[0].files().get(&name).map(Vec::len) != Some(before[&name].len());
        let reader = if shortened { world.clone() } else { world.elsewhere() };
        let Ok(process) = reader.open(&world.life(), 0, Mode::Read) else {
            return assert!(
                name.starts_with("run/") || shortened || (name.starts_with("journal/") && !closed),
                "{name} must be survivable"
            );
        };
        match process.driver.tree("") {
            Ok(tree) => assert_eq!(tree, self.possible.last().unwrap().1.tree(), "after damage to {name}"),
            Err(errno) => {
                assert_eq!(errno, Errno::IO);
                assert!(
                    !process.volume.check(false, &mut |_, _| true).unwrap().is_whole(),
                    "check misses damage to {name}"
                );
            }
        }
    }
}

fn simulate(world: World) {
    let mut story = Story::new(world);
    (0..4).for_each(|_| story.live_and_die());
    story.finish();
}

#[test]
fn every_crash_leaves_one_recent_moment() {
    for_seeds(400, |seed| simulate(World::new(seed, 1, 1)));
}

/// Each of these is a sync that the folder store makes. The simulation must fail without it.
#[test]
fn a_removed_sync_is_caught() {
    for removed in [(false, "journal/"), (false, "staging/"), (true, "journal"), (true, "pack"), (true, "run")] {
        let fails = |seed| {
            let world = World::new(seed, 1, 1);
            *world.disks[0].ignored_syncs.lock() = Some(removed);
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| simulate(world))).is_err()
        };
        assert!((0..30).any(fails), "{removed:?}");
    }
}
