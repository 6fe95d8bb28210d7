//! Working on a volume while things go wrong, and knowing what may be found afterwards.

use std::time::Duration;

use annal_fs::Errno;

use crate::{Model, Process, Script, Tree, World};

/// What a user was told, from which follows what may be found after a crash.
pub struct Story {
    pub world: World,
    /// The states since the last that is sure to be durable, each with when it began.
    possible: Vec<(Duration, Model)>,
    /// Moments, each with the tree of then. The first `durable_past` of them are sure to be
    /// durable.
    past: Vec<(String, Tree)>,
    durable_past: usize,
    ever: Vec<Model>,
}

impl Story {
    pub fn new(world: World) -> Self {
        Self {
            world,
            possible: vec![(Duration::ZERO, Model::default())],
            past: Vec::new(),
            durable_past: 0,
            ever: Vec::new(),
        }
    }

    pub fn all_is_durable(&mut self) {
        self.possible.drain(..self.possible.len() - 1);
        self.durable_past = self.past.len();
    }

    /// Works until the process dies or has done enough.
    pub fn work(&mut self, process: &mut Process, steps: usize, failing: bool) {
        let world = self.world.clone();
        let mut script = Script::new(&self.world.rng);
        for _ in 0..steps {
            let mut model = self.possible.last().unwrap().1.clone();
            let op = script.next(&model);
            model.now = world.elapsed();
            match process.driver.apply(&op) {
                Err(Errno::IO | Errno::ROFS) if failing || process.life.is_dead() => {}
                result => assert_eq!(result, model.apply(&op), "{op:?}"),
            }
            self.possible.push((world.elapsed(), model.clone()));
            self.ever.push(model.clone());
            let moment = world.moment();
            match world.rng.below(20) {
                0 => self.past.push((moment, model.tree())),
                1 | 2 => match process.volume.sync() {
                    // One that was killed during the call has answered nobody, although its code
                    // ran on without that store.
                    Ok(()) if process.life.is_dead() => {}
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
            let too_old = self
                .possible
                .iter()
                .rposition(|(began, _)| *began + Duration::from_secs(5) <= world.elapsed());
            self.possible
                .drain(..too_old.filter(|_| !failing).unwrap_or(0));
        }
    }

    /// Finds which of the possible states the volume has, and goes on from there.
    pub fn recognise(&mut self, process: &Process) {
        let tree = process.driver.tree("").unwrap();
        let found = self
            .possible
            .iter()
            .rev()
            .find(|(_, model)| model.tree() == tree);
        let mut model = found
            .unwrap_or_else(|| panic!("a state that never was, or is too old: {tree:?}"))
            .1
            .clone();
        model.close_all();
        self.possible = vec![(self.world.elapsed(), model)];
        self.past.truncate(self.durable_past);
        for (moment, tree) in self.past.iter().rev().take(3) {
            assert_eq!(
                process.driver.tree(&format!("/.@@{moment}")).as_ref(),
                Ok(tree),
                "at {moment}"
            );
        }
    }

    pub fn crash(&self, process: Option<Process>) {
        if let Some(process) = &process {
            process.life.kill();
        }
        let rng = &self.world.rng;
        if !rng.one_in(3) {
            self.world.cut_power();
        }
        if rng.one_in(4) {
            self.world.state.wipe();
        }
        self.world.advance(Duration::from_secs(1));
    }

    pub fn latest(&self) -> Tree {
        self.possible.last().unwrap().1.tree()
    }

    pub fn is_possible(&self, tree: &Tree) -> bool {
        self.possible.iter().any(|(_, model)| model.tree() == *tree)
    }

    /// Whether the volume has been in this state, however long ago.
    pub fn ever_was(&self, tree: &Tree) -> bool {
        tree.is_empty() || self.ever.iter().any(|model| model.tree() == *tree)
    }
}
