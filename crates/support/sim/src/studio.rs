//! A volume with branches and snapshots, each beside what it should hold.

use annal_volume::Authority;
use std::collections::BTreeMap;
use std::sync::Arc;

use annal_fs::Errno;
use annal_volume::{Note, Outcome, Prefer, Selection, Undone, Volume};

use crate::{Driver, Model, Op, Script, Tree, World};

/// One branch.
pub struct Workbench {
    pub driver: Driver,
    pub model: Model,
    script: Script,
}

pub struct Studio {
    pub world: World,
    pub volume: Arc<Volume>,
    pub branches: BTreeMap<String, Workbench>,
    pub snapshots: BTreeMap<String, Tree>,
    names_given: usize,
}

impl Workbench {
    /// Does one operation that `is_wanted`, on the volume and the model. With faults about, it may
    /// fail on the volume.
    pub fn step(&mut self, world: &World, is_wanted: impl Fn(&Op) -> bool) -> Result<(), Errno> {
        let op = std::iter::repeat_with(|| self.script.next(&self.model))
            .find(is_wanted)
            .expect("there is no end to them");
        self.model.now = world.elapsed();
        match self.driver.apply(&op) {
            Err(errno @ (Errno::IO | Errno::ROFS)) => return Err(errno),
            result => assert_eq!(result, self.model.apply(&op), "{op:?}"),
        }
        world.moment();
        Ok(())
    }

    pub fn close_all(&mut self) {
        self.driver.close_all();
        self.model.close_all();
    }

    /// For after a command, once its result has been checked.
    pub fn learn(&mut self, world: &World) {
        self.driver.close_all();
        self.model = Model::learn(&self.driver).unwrap();
        self.script = Script::new(&world.rng);
    }
}

impl Studio {
    /// Takes the volume's branches and snapshots as they are.
    pub fn new(world: &World, volume: &Arc<Volume>) -> Self {
        let mut studio = Self {
            world: world.clone(),
            volume: volume.clone(),
            branches: BTreeMap::new(),
            snapshots: BTreeMap::new(),
            names_given: world.rng.below(1 << 30),
        };
        for branch in volume.branches().unwrap().iter() {
            studio.open(&branch.name);
        }
        for snapshot in volume.snapshots() {
            studio.snapshots.insert(
                snapshot.name.clone(),
                studio.tree_at("main", &snapshot.name).unwrap(),
            );
        }
        studio
    }

    fn open(&mut self, name: &str) {
        let driver = Driver::on_branch(&self.volume, name).unwrap();
        let model = Model::learn(&driver).unwrap();
        self.branches.insert(
            name.into(),
            Workbench {
                driver,
                model,
                script: Script::new(&self.world.rng),
            },
        );
    }

    fn new_name(&mut self) -> String {
        self.names_given += 1;
        format!("n{}", self.names_given)
    }

    pub fn any_branch(&self) -> String {
        self.world
            .rng
            .pick(&self.branches.keys().cloned().collect::<Vec<_>>())
    }

    pub fn any_snapshot(&self) -> Option<String> {
        (!self.snapshots.is_empty()).then(|| {
            self.world
                .rng
                .pick(&self.snapshots.keys().cloned().collect::<Vec<_>>())
        })
    }

    pub fn bench(&mut self, branch: &str) -> &mut Workbench {
        self.branches.get_mut(branch).expect("it is a branch")
    }

    pub fn tree(&self, branch: &str) -> Tree {
        self.branches[branch].driver.tree("").unwrap()
    }

    pub fn tree_at(&self, branch: &str, moment: &str) -> Result<Tree, Errno> {
        self.branches[branch].driver.tree(&format!("/.@@{moment}"))
    }

    pub fn work(&mut self, branch: &str, steps: usize, is_wanted: impl Fn(&Op) -> bool) {
        let world = self.world.clone();
        for _ in 0..steps {
            self.bench(branch).step(&world, &is_wanted).unwrap();
        }
    }

    pub fn snapshot(&mut self, branch: &str) -> String {
        let name = self.new_name();
        let bench = &self.branches[branch];
        bench.driver.files.tools().create_snapshot(&name).unwrap();
        self.snapshots.insert(name.clone(), bench.model.tree());
        name
    }

    pub fn branch(&mut self, parent: &str, from: Option<&str>) -> String {
        let name = self.new_name();
        let driver = &self.branches[parent].driver;
        driver
            .files
            .tools()
            .create_branch(&driver.caller, &name, from, None)
            .unwrap();
        self.open(&name);
        name
    }

    pub fn delete_branch(&mut self, name: &str) {
        self.bench(name).close_all();
        self.branches.remove(name);
        self.volume
            .writer()
            .unwrap()
            .delete_branch(name, Authority::Passphrase)
            .unwrap();
    }

    pub fn restore(
        &self,
        branch: &str,
        source: &str,
        to: Option<&str>,
    ) -> annal_volume::Result<Outcome> {
        let Driver { files, caller, .. } = &self.branches[branch].driver;
        files.tools().restore(
            caller,
            (files.names(), source.as_bytes()),
            to.map(str::as_bytes),
            &Selection::default(),
            &mut |_| true,
        )
    }

    pub fn undo(&self, branch: &str, change: u64) -> annal_volume::Result<Outcome> {
        let Driver { files, caller, .. } = &self.branches[branch].driver;
        files.tools().undo(
            caller,
            (b"", Undone::Change(change)),
            None,
            &Selection::default(),
            &mut |_| true,
        )
    }

    pub fn merge(
        &self,
        target: &str,
        source: &str,
        prefer: Option<Prefer>,
    ) -> annal_volume::Result<(Outcome, Vec<Note>)> {
        let Driver { files, caller, .. } = &self.branches[target].driver;
        let mut notes = Vec::new();
        let outcome = files.tools().merge(
            caller,
            (b"", source),
            prefer,
            &Selection::default(),
            &mut |note| {
                notes.push(note);
                true
            },
        );
        outcome.map(|outcome| (outcome, notes))
    }

    /// Every branch and snapshot holds what it should, and nothing refers to what is gone.
    pub fn verify(&self) {
        for (name, bench) in self.branches.iter() {
            assert_eq!(self.tree(name), bench.model.tree(), "on {name}");
        }
        for (name, tree) in self.snapshots.iter() {
            assert_eq!(self.tree_at("main", name).as_ref(), Ok(tree), "in {name}");
        }
        let report = self.volume.check(false, &mut |_, _| true).unwrap();
        assert!(report.is_whole(), "{report:?}");
    }
}
