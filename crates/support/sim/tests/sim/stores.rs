//! Several stores, folders and buckets mixed, that are lost, paused, rotted and rolled back;
//! writers that are paused and replaced; and changes to the list of stores that a crash cuts short.

use annal_volume::Authority;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use annal_log::{Cost, Error as LogError, Mode, StoreRole};
use annal_sim::{Life, Op, Process, Rng, SimDisk, Story, World, for_seeds};
use annal_volume::{Error, Health, StoreChange};
use parking_lot::Mutex;

const DISKS: usize = 9;

struct Trial {
    story: Story,
    world: World,
    rng: Rng,
    /// The disks that are members, as the last mount said.
    members: Vec<usize>,
    need: usize,
    unused_disk: usize,
}

impl Trial {
    fn new(seed: u64) -> Self {
        let rng = Rng::new(!seed);
        let (stores, need) = rng.pick(&[
            (1, 1),
            (2, 1),
            (3, 1),
            (3, 2),
            (3, 2),
            (3, 3),
            (4, 2),
            (5, 3),
        ]);
        let buckets = rng.pick(&[0, 0, 1, 3]);
        let disk = |_| {
            let disk = Arc::new(SimDisk::default());
            disk.is_bucket.store(rng.below(3) < buckets, Relaxed);
            disk.is_racy.store(seed.is_multiple_of(4), Relaxed);
            disk
        };
        let world = World::with_disks(seed, (0..DISKS).map(disk).collect(), stores, need);
        Self {
            story: Story::new(world.clone()),
            rng: world.rng.clone(),
            world,
            members: (0..stores).collect(),
            need,
            unused_disk: stores,
        }
    }

    /// How many stores can be away without stopping a writer.
    fn writable_without(&self) -> usize {
        self.members.len() - (self.members.len() / 2 + 1).max(self.need)
    }

    fn some(&self, count: usize) -> Vec<usize> {
        let mut chosen = self.members.clone();
        while chosen.len() > count {
            chosen.remove(self.rng.below(chosen.len()));
        }
        chosen
    }

    fn disks(&self, numbers: &[usize]) -> Vec<Arc<SimDisk>> {
        numbers
            .iter()
            .map(|number| self.world.disks[*number].clone())
            .collect()
    }

    /// A process that cannot reach some stores, and a store that it can.
    fn life_without(&self, absent: &[usize]) -> (Arc<Life>, usize) {
        let life = self.world.life();
        life.cut_off(self.disks(absent));
        (
            life,
            self.rng.pick(
                &self
                    .members
                    .iter()
                    .copied()
                    .filter(|disk| !absent.contains(disk))
                    .collect::<Vec<_>>(),
            ),
        )
    }

    fn mount_without(&mut self, absent: &[usize]) -> Process {
        let open = || {
            let (life, through) = self.life_without(absent);
            self.world.open(&life, through, World::writer(false))
        };
        let process = open().or_else(|error| {
            // With only buckets and a new state directory, the dead writer's heartbeat must lapse
            // first.
            assert!(
                matches!(error, Error::Storage(LogError::Busy(_))),
                "{error}"
            );
            self.world.advance(Duration::from_secs(100));
            open()
        });
        let process = process.unwrap();
        let status = process.volume.status();
        assert_ne!(status.health, Health::ReadOnly, "{status:?}");
        let members = status
            .stores
            .iter()
            .filter(|store| store.role == StoreRole::Member);
        self.members = members
            .map(|store| store.location.parse().unwrap())
            .collect();
        self.need = status.need;
        self.story.recognise(&process);
        process
    }

    /// With every store back, the volume must become whole by itself.
    fn mount_and_heal(&mut self) -> Process {
        let process = self.mount_without(&[]);
        self.heal(&process);
        process
    }

    fn heal(&self, process: &Process) {
        self.world.idle(process, 40);
        let status = process.volume.status();
        let report = process.volume.check(false, &mut |_, _| true).unwrap();
        assert!(
            status.health == Health::Ok && report.is_whole(),
            "{status:?}\n{report:?}"
        );
    }

    fn work_and_sync(&mut self, process: &mut Process) {
        self.story.work(process, 25, false);
        process.volume.sync().unwrap();
        self.story.all_is_durable();
    }

    fn stores_come_and_go(&mut self) {
        // What was written while one store was away cannot be read without another, until the first
        // has caught up.
        let healed = self.mount_and_heal();
        self.story.crash(Some(healed));
        let mut process =
            self.mount_without(&self.some(self.rng.below(self.writable_without() + 1)));
        process
            .life
            .failures
            .store(self.rng.pick(&[0, 5, 30]), Relaxed);
        process.life.doom(self.rng.pick(&[300, 5000]));
        for _ in 0..5 {
            process
                .life
                .cut_off(self.disks(&self.some(self.rng.pick(&[0, 1, 1, 2]))));
            self.story.work(&mut process, 12, true);
        }
        if !process.life.is_dead() && self.rng.one_in(2) {
            process.life.interrupt_after(0, || ());
            process.life.failures.store(0, Relaxed);
            process.life.cut_off(Vec::new());
            self.heal(&process);
        }
        self.story.crash(Some(process));
        // A reader meets failures and short listings. It may give up, but what it shows with a
        // quorum is not stale.
        let (life, through) = self.life_without(&[]);
        life.failures.store(1, Relaxed);
        if let Ok(reader) = self.world.elsewhere().open(&life, through, Mode::Read)
            && reader.volume.status().health != Health::ReadOnly
        {
            assert!(
                reader
                    .driver
                    .tree("")
                    .ok()
                    .is_none_or(|tree| self.story.is_possible(&tree))
            );
        }
    }

    fn all_spare_stores_are_lost(&mut self) {
        let mut process = self.mount_and_heal();
        self.work_and_sync(&mut process);
        process.life.doom(100);
        self.story.work(&mut process, 10, false);
        self.story.crash(Some(process));
        let (life, through) = self.life_without(&self.some(self.members.len() - self.need));
        let reader = self
            .world
            .elsewhere()
            .open(&life, through, Mode::Read)
            .unwrap();
        assert!(self.story.is_possible(&reader.driver.tree("").unwrap()));
    }

    fn a_store_rots(&mut self) {
        let mut process = self.mount_and_heal();
        self.work_and_sync(&mut process);
        self.story.crash(Some(process));
        if self.members.len() > self.need {
            let disk = &self.world.disks[self.some(1)[0]];
            for _ in 0..20 {
                disk.rot(&self.rng, |name| {
                    !(name.starts_with("fence/")
                        || name.starts_with("label/") && name.ends_with('b'))
                });
            }
            let process = self.mount_without(&[]);
            assert!(
                process
                    .volume
                    .check(true, &mut |_, _| true)
                    .unwrap()
                    .is_whole()
            );
            self.heal(&process);
            self.story.crash(Some(process));
        }
    }

    fn stores_are_rolled_back(&mut self) {
        let mut process = self.mount_and_heal();
        let copies = || {
            self.world
                .disks
                .iter()
                .map(|disk| SimDisk::copy_of(disk))
                .collect::<Vec<_>>()
        };
        let old = copies();
        self.work_and_sync(&mut process);
        process
            .driver
            .save("/newer", b"")
            .and_then(|()| process.driver.apply(&Op::Unlink("/newer".into())))
            .unwrap();
        process.volume.close().unwrap();
        let new: Vec<SimDisk> = self
            .world
            .disks
            .iter()
            .map(|disk| SimDisk::copy_of(disk))
            .collect();
        for (disk, old) in self.world.disks.iter().zip(&old) {
            disk.copy_from(old);
        }
        let refusal = self
            .world
            .open(&self.world.life(), self.members[0], World::writer(true))
            .err();
        assert!(
            matches!(refusal, Some(Error::Storage(LogError::RolledBack { .. }))),
            "{refusal:?}"
        );
        let stale = self.some(usize::from(self.members.len() > self.need));
        for disk in (0..DISKS).filter(|disk| !stale.contains(disk)) {
            self.world.disks[disk].copy_from(&new[disk]);
        }
        let process = self.mount_and_heal();
        self.story.crash(Some(process));
    }

    fn a_paused_writer_is_replaced(&mut self) {
        let mut old = self.mount_and_heal();
        let mut absent = [
            self.some(self.rng.below(self.writable_without() + 1)),
            Vec::new(),
        ];
        match self.need {
            1 => absent[1] = self.some(self.writable_without()),
            _ => absent.rotate_left(self.rng.below(2)),
        }
        let (life, through) = self.life_without(&absent[0]);
        old.life.cut_off(self.disks(&absent[1]));
        let successor = Arc::new(Mutex::new(None));
        let world = self.world.elsewhere();
        let taken = successor.clone();
        old.life
            .interrupt_after(self.rng.below(400) as u64, move || {
                let mut new = world.open(&life, through, World::writer(true)).unwrap();
                for _ in 0..world.rng.pick(&[0, 1, 40]) {
                    new.driver
                        .save("/scratch", &[1; 3000])
                        .and_then(|()| new.driver.apply(&Op::Unlink("/scratch".into())))
                        .unwrap();
                    world.idle(&new, 1);
                }
                *taken.lock() = Some(new);
            });
        // If the old writer acknowledges what the new one never saw, the story rules out the new
        // one's state.
        if self.rng.one_in(3) {
            change_keys(&old);
        }
        self.story.work(&mut old, 80, true);
        if old.volume.close().is_ok() {
            self.story.all_is_durable();
        }
        old.life.kill();
        if let Some(new) = successor.lock().take() {
            self.story.recognise(&new);
            new.life.cut_off(Vec::new());
            self.heal(&new);
            self.story.crash(Some(new));
        }
    }

    fn the_list_of_stores_changes(&mut self) {
        let mut process = self.mount_and_heal();
        self.work_and_sync(&mut process);
        let count = self.members.len();
        let chosen = self.some(1)[0];
        let location = chosen.to_string();
        let store = self.world.store(self.unused_disk, &process.life);
        self.unused_disk += 1;
        let change = match self.rng.below(4) {
            0 if count > 1 => StoreChange::Remove {
                location,
                need: Some(1 + self.rng.below(count - 1)),
            },
            1 if count > 1 => StoreChange::Replace { location, store },
            2 => StoreChange::Need(1 + self.rng.below(count)),
            _ => StoreChange::Add {
                store,
                need: Some(1 + self.rng.below(count + 1)),
            },
        };
        let replaces = matches!(change, StoreChange::Replace { .. });
        if replaces || matches!(change, StoreChange::Remove { .. }) {
            self.members.retain(|disk| *disk != chosen);
        }
        if replaces && count > (count / 2 + 1).max(self.need) && self.rng.one_in(2) {
            process.life.cut_off(self.disks(&[chosen]));
        }
        process.life.doom(self.rng.pick(&[400, 3000]));
        let changed = process.volume.writer().unwrap().change_stores(
            change,
            Authority::Passphrase,
            &mut |_, _| {},
        );
        assert!(changed.is_ok() || process.life.is_dead(), "{changed:?}");
        if replaces && changed.is_ok() {
            self.world.disks[chosen].wipe();
        }
        self.story.crash(Some(process));
        let process = self.mount_and_heal();
        assert!(
            process
                .volume
                .status()
                .stores
                .iter()
                .all(|store| store.role != StoreRole::Leaving)
        );
        self.story.crash(Some(process));
    }

    /// A change that reached one store is made again without it, and so is the key generation.
    fn a_change_of_keys_is_cut_short(&mut self) {
        let process = self.mount_and_heal();
        process.life.doom(400);
        change_keys(&process);
        self.story.crash(Some(process));
        let mut process = self.mount_without(&self.some(self.writable_without()));
        change_keys(&process);
        self.work_and_sync(&mut process);
        let slots = process.volume.log().slot_names();
        self.story.crash(Some(process));
        let process = self.mount_and_heal();
        assert_eq!(process.volume.log().slot_names(), slots);
        self.story.crash(Some(process));
    }

    fn a_copy_and_a_follower_trail(&mut self) {
        let mut process = self.mount_and_heal();
        let copy = self.unused_disk;
        self.unused_disk += 1;
        let follower = self
            .world
            .elsewhere()
            .open(&self.world.life(), self.members[0], Mode::Read)
            .unwrap();
        process
            .volume
            .writer()
            .unwrap()
            .change_stores(
                StoreChange::AddCopy(self.world.store(copy, &process.life)),
                Authority::Passphrase,
                &mut |_, _| {},
            )
            .unwrap();
        for _ in 0..2 {
            self.work_and_sync(&mut process);
            self.world.idle(&follower, 4);
            assert_eq!(follower.driver.tree(""), Ok(self.story.latest()));
        }
        process.life.doom(1500);
        self.story.work(&mut process, 100, true);
        self.story.crash(Some(process));
        let (life, _) = self.life_without(&[]);
        life.cut_off(self.disks(&self.members));
        let alone = self
            .world
            .elsewhere()
            .open(&life, copy, Mode::Read)
            .unwrap();
        assert!(self.story.ever_was(&alone.driver.tree("").unwrap()));
    }
}

/// Starts a key generation, unless something goes wrong.
fn change_keys(process: &Process) {
    let env = process.volume.log().env();
    let writer = process.volume.writer().unwrap();
    let passphrase = env.random::<8>();
    let same = annal_log::Stretched::new(annal_sim::PASSPHRASE, Cost::LEAST, env);
    let _ = writer.change_slots(Some("default"), Some(("default", &same)));
    let other = annal_log::Stretched::new(&passphrase, Cost::LEAST, env);
    let _ = writer.change_slots(None, Some((&format!("{passphrase:?}"), &other)));
}

#[test]
fn nothing_that_was_acknowledged_is_lost() {
    let hazards = [
        Trial::stores_come_and_go,
        Trial::stores_come_and_go,
        Trial::all_spare_stores_are_lost,
        Trial::a_store_rots,
        Trial::stores_are_rolled_back,
        Trial::a_paused_writer_is_replaced,
        Trial::a_paused_writer_is_replaced,
        Trial::the_list_of_stores_changes,
        Trial::a_change_of_keys_is_cut_short,
        Trial::a_copy_and_a_follower_trail,
    ];
    for_seeds(300, |seed| {
        let mut trial = Trial::new(seed);
        for _ in 0..3 {
            trial.rng.pick(&hazards)(&mut trial);
        }
        trial.mount_and_heal();
    });
}

/// A volume on stores, folders or buckets, where two writers can both create one name.
fn racy_world(seed: u64) -> World {
    let rng = Rng::new(!seed);
    let disk = |_| {
        let disk = Arc::new(SimDisk::default());
        disk.is_bucket.store(rng.one_in(2), Relaxed);
        disk.is_racy.store(true, Relaxed);
        disk
    };
    let (stores, need) = rng.pick(&[(1, 1), (1, 1), (2, 1), (3, 2)]);
    World::with_disks(seed, (0..stores).map(disk).collect(), stores, need)
}

/// How many calls a writer on a new machine makes to open the volume.
fn calls_to_open(world: &World) -> u64 {
    let writer = world.elsewhere().mount();
    let calls = writer.life.calls();
    writer.volume.close().unwrap();
    calls
}

fn acknowledges(writer: &mut Process, path: &str) -> bool {
    writer.driver.save(path, b"synced").is_ok() && writer.volume.sync().is_ok()
}

#[test]
fn of_two_writers_that_race_one_is_let_in_although_creating_is_not_atomic() {
    for_seeds(4, |seed| {
        for pause_at in 0..calls_to_open(&racy_world(seed)) {
            let world = racy_world(seed);
            let take_over = world.rng.one_in(3);
            let life = world.life();
            let rival = Arc::new(Mutex::new(None));
            life.interrupt_after(pause_at, {
                let world = world.elsewhere();
                let rival = rival.clone();
                move || *rival.lock() = world.open(&world.life(), 0, World::writer(take_over)).ok()
            });
            let paused = world.elsewhere().open(&life, 0, World::writer(false)).ok();
            life.interrupt_after(0, || ());
            let mut writers: Vec<Process> = paused.into_iter().chain(rival.lock().take()).collect();
            let mut acknowledged = Vec::new();
            for (number, writer) in writers.iter_mut().enumerate() {
                let path = format!("/{number}");
                if acknowledges(writer, &path) {
                    acknowledged.push(path);
                }
            }
            assert_eq!(acknowledged.len(), 1, "paused at call {pause_at}");
            let reader = world
                .elsewhere()
                .open(&world.life(), 0, Mode::Read)
                .unwrap();
            assert_eq!(reader.driver.read(&acknowledged[0]).unwrap(), b"synced");
        }
    });
}

#[test]
fn a_writer_that_dies_as_it_arrives_keeps_nobody_out_for_long() {
    for_seeds(4, |seed| {
        for dies_at in 0..calls_to_open(&racy_world(seed)) {
            let world = racy_world(seed);
            let life = world.life();
            let dying = life.clone();
            life.interrupt_after(dies_at, move || dying.kill());
            let _however_far_it_came = world.elsewhere().open(&life, 0, World::writer(false));
            life.kill();
            world.advance(Duration::from_secs(100));
            assert!(
                acknowledges(&mut world.mount(), "/f"),
                "died at call {dies_at}"
            );
        }
    });
}

#[test]
fn a_clock_that_is_ahead_does_not_take_a_live_writer_for_dead() {
    let world = racy_world(0);
    let writer = Arc::new(Mutex::new(world.mount()));
    world.idle(&writer.lock(), 30);
    world.set_clock_error(600);
    let going_on = {
        let world = world.clone();
        let writer = writer.clone();
        move || {
            world.set_clock_error(0);
            world.idle(&writer.lock(), 1);
            world.set_clock_error(600);
        }
    };
    let refusal = world.interleaving(going_on, || {
        world
            .elsewhere()
            .open(&world.life(), 0, World::writer(false))
            .err()
    });
    assert!(
        matches!(refusal, Some(Error::Storage(LogError::Busy(Some(_))))),
        "{refusal:?}"
    );
    assert!(acknowledges(&mut writer.lock(), "/f"));
}

#[test]
fn an_idle_follower_looks_less_often_and_still_sees_a_change() {
    let disk = Arc::new(SimDisk::default());
    disk.is_bucket.store(true, Relaxed);
    let world = World::with_disks(0, vec![disk], 1, 1);
    let follower = world
        .elsewhere()
        .open(&world.life(), 0, Mode::Read)
        .unwrap();
    let looks_in = |seconds| {
        let has_looked = |_: &usize| {
            let before = follower.life.calls();
            world.idle(&follower, 1);
            follower.life.calls() > before
        };
        (0..seconds).filter(has_looked).count()
    };
    assert!(looks_in(10) >= 3);
    looks_in(100);
    assert_eq!(looks_in(360), 4);
    assert!(acknowledges(&mut world.mount(), "/f"));
    world.idle(&follower, 90);
    assert_eq!(follower.driver.read("/f").unwrap(), b"synced");
}

/// One store on disk 0 with a copy on disk 1, which hold `/f` and are closed.
fn store_and_copy(seed: u64) -> (World, Vec<u8>) {
    let world = World::with_disks(seed, vec![Arc::default(), Arc::default()], 1, 1);
    world.disks[1].is_bucket.store(world.rng.one_in(2), Relaxed);
    let content: Vec<u8> = (0..200_000).map(|_| world.rng.below(256) as u8).collect();
    let mut process = world.mount();
    process
        .volume
        .writer()
        .unwrap()
        .change_stores(
            StoreChange::AddCopy(world.store(1, &process.life)),
            Authority::Passphrase,
            &mut |_, _| {},
        )
        .unwrap();
    process.driver.save("/f", &content).unwrap();
    process.volume.close().unwrap();
    (world, content)
}

fn is_whole(world: &World, through: usize) -> bool {
    let reader = world
        .elsewhere()
        .open(&world.life(), through, Mode::Read)
        .unwrap();
    reader
        .volume
        .check(false, &mut |_, _| true)
        .unwrap()
        .is_whole()
}

#[test]
fn a_store_and_its_copy_check_and_heal_each_other() {
    for_seeds(120, |seed| {
        let (world, content) = store_and_copy(seed);
        assert!(is_whole(&world, 0));
        let (disk, shelf) = world.rng.pick(&[
            (0, "pack/"),
            (0, "run/"),
            (1, "pack/"),
            (1, "run/"),
            (1, "journal/"),
            (1, "label/"),
        ]);
        let name = world.disks[disk].rot(&world.rng, |name| {
            name.starts_with(shelf) && !name.ends_with("zz-end")
        });
        let name = name.unwrap();
        let reader = world
            .elsewhere()
            .open(&world.life(), 0, Mode::Read)
            .unwrap();
        assert!(
            reader.driver.read("/f").unwrap() == content,
            "{name} on disk {disk}"
        );
        assert!(!is_whole(&world, 0), "{name} on disk {disk}");
        let writer = world.mount();
        assert!(
            writer
                .volume
                .check(true, &mut |_, _| true)
                .unwrap()
                .is_whole(),
            "{name} on disk {disk}"
        );
        writer.volume.close().unwrap();
        assert!(
            is_whole(&world, 0) && is_whole(&world, 1),
            "{name} on disk {disk}"
        );
    });
}

#[test]
fn a_scrub_mends_a_store_from_its_copy_and_the_copy_from_the_store() {
    for disk in [0, 1] {
        let (world, _) = store_and_copy(1);
        world.disks[1].is_bucket.store(false, Relaxed);
        let process = world.mount();
        world.idle(&process, 20);
        let before = world.disks[disk].files();
        let name = world.disks[disk]
            .rot(&world.rng, |name| name.starts_with("pack/"))
            .unwrap();
        world.idle(&process, 60);
        assert_ne!(world.disks[disk].files().get(&name), before.get(&name));
        world.advance(Duration::from_secs(31 * 24 * 3600));
        world.idle(&process, 200);
        assert_eq!(world.disks[disk].files().get(&name), before.get(&name));
        assert!(
            process
                .volume
                .status()
                .stores
                .iter()
                .all(|store| store.last_scrub.is_some())
        );
    }
}

#[test]
fn a_copy_bridges_a_gap_in_the_journal() {
    for_seeds(30, |seed| {
        let (world, _) = store_and_copy(seed);
        let mut process = world.mount();
        for path in ["/a", "/b", "/c"] {
            assert!(acknowledges(&mut process, path));
        }
        world.idle(&process, 25);
        assert!(acknowledges(&mut process, "/d"));
        process.life.kill();
        let (name, bytes) = world.disks[0]
            .files()
            .into_iter()
            .rfind(|(name, _)| name.starts_with("journal/"))
            .unwrap();
        let mut damaged = bytes.clone();
        damaged[world.rng.below(bytes.len() / 2)] ^= 1;
        world
            .store(0, &world.life())
            .put(&name, &[&damaged])
            .unwrap();
        let process = world.mount();
        for path in ["/a", "/b", "/c", "/d"] {
            assert_eq!(process.driver.read(path).unwrap(), b"synced");
        }
    });
}

#[test]
fn a_scrub_mends_rot_that_no_read_has_met() {
    let mut trial = Trial::new(0);
    trial.world = World::new(0, 3, 2);
    trial.members = vec![0, 1, 2];
    trial.need = 2;
    trial.story = Story::new(trial.world.clone());
    let mut process = trial.mount_and_heal();
    process.driver.save("/f", &[1; 5000]).unwrap();
    process.volume.close().unwrap();
    let process = trial.world.mount();
    trial.heal(&process);
    let before = trial.world.disks[1].files();
    let name = trial.world.disks[1]
        .rot(&trial.rng, |name| name.starts_with("pack/"))
        .unwrap();
    trial.world.idle(&process, 60);
    assert_ne!(trial.world.disks[1].files().get(&name), before.get(&name));
    trial.world.advance(Duration::from_secs(31 * 24 * 3600));
    trial.world.idle(&process, 200);
    assert_eq!(trial.world.disks[1].files().get(&name), before.get(&name));
    assert!(
        process
            .volume
            .status()
            .stores
            .iter()
            .all(|store| store.last_scrub.is_some())
    );
}

#[test]
fn a_chore_that_outlives_the_close_deletes_nothing() {
    let world = World::new(0, 1, 1);
    let mut process = world.mount();
    process.driver.save("/f", b"kept").unwrap();
    process.volume.close().unwrap();
    assert_eq!(
        process.volume.log().sync_and_trim(),
        Err(LogError::ReadOnly)
    );
    assert_eq!(world.mount().driver.read("/f").unwrap(), b"kept");
}

#[test]
fn the_marker_advances_while_a_program_syncs_all_the_time() {
    let world = World::new(0, 1, 1);
    let mut process = world.mount();
    let old = SimDisk::copy_of(&world.disks[0]);
    for _ in 0..10 {
        process.driver.save("/f", b"again").unwrap();
        process.volume.sync().unwrap();
        world.idle(&process, 1);
    }
    process.life.kill();
    world.disks[0].copy_from(&old);
    assert!(matches!(
        world.open(&world.life(), 0, Mode::Read).err(),
        Some(Error::Storage(LogError::RolledBack { .. }))
    ));
}

#[test]
fn a_follower_refuses_a_rollback_that_a_new_writer_has_built_on() {
    let world = World::new(0, 1, 1);
    let old = SimDisk::copy_of(&world.disks[0]);
    let mut writer = world.elsewhere().mount();
    let follower = world.open(&world.life(), 0, Mode::Read).unwrap();
    writer.driver.save("/f", b"newer").unwrap();
    writer.volume.close().unwrap();
    world.idle(&follower, 2);
    world.disks[0].copy_from(&old);
    for _ in 0..3 {
        world.elsewhere().mount().volume.close().unwrap();
    }
    world.idle(&follower, 2);
    assert_eq!(follower.driver.read("/f").unwrap(), b"newer");
    assert!(
        follower
            .volume
            .status()
            .problem
            .unwrap()
            .contains("rolled back")
    );
}

#[test]
fn a_free_lock_on_a_store_that_the_writer_never_reached_says_nothing() {
    let disks: Vec<Arc<SimDisk>> = (0..3).map(|_| Arc::default()).collect();
    for disk in disks[1..].iter() {
        disk.is_bucket.store(true, Relaxed);
    }
    let world = World::with_disks(0, disks, 3, 1);
    let life = world.life();
    life.cut_off(vec![world.disks[0].clone()]);
    let _writer = world.open(&life, 1, World::writer(false)).unwrap();
    let refusal = world
        .elsewhere()
        .open(&world.life(), 0, World::writer(false))
        .err();
    assert!(
        matches!(refusal, Some(Error::Storage(LogError::Busy(Some(_))))),
        "{refusal:?}"
    );
}

/// What a salvage finds must not name what a merge or a collection has deleted since.
#[test]
fn salvaging_a_damaged_journal_keeps_what_was_checkpointed_before() {
    let salvages = std::sync::atomic::AtomicU32::new(0);
    for_seeds(120, |seed| {
        let world = World::new(seed, 1, 1);
        let mut process = world.mount();
        let noise = || {
            (0..20_000)
                .map(|_| world.rng.below(256) as u8)
                .collect::<Vec<u8>>()
        };
        let old = noise();
        process
            .driver
            .save("/old", &old)
            .and_then(|()| process.driver.save("/churn", &noise()))
            .unwrap();
        process.driver.save("/churn", &noise()).unwrap();
        process
            .volume
            .writer()
            .unwrap()
            .set_policy("all:0s".parse().unwrap(), Authority::Passphrase)
            .unwrap();
        process.volume.close().unwrap();
        let mut process = world.mount();
        for _ in 0..world.rng.below(12) {
            process.driver.save("/churn", &noise()).unwrap();
            world.idle(&process, 3);
        }
        process.life.kill();
        world.disks[0].rot(&world.rng, |name| name.starts_with("journal/"));
        if world.open(&world.life(), 0, Mode::Read).is_ok() {
            return;
        }
        let salvaged = world
            .open_with(&world.life(), 0, |open| open.accept_rollback = true)
            .unwrap();
        world.idle(&salvaged, 20);
        salvaged.life.kill();
        assert_eq!(world.elsewhere().mount().driver.read("/old").unwrap(), old);
        salvages.fetch_add(1, Relaxed);
    });
    assert!(salvages.into_inner() > 0 || std::env::var("ANNAL_SEED").is_ok());
}

#[test]
fn an_idle_writer_and_an_idle_reader_each_cost_under_fifty_cents_a_month() {
    const HOUR: usize = 3600;
    let disk = Arc::new(SimDisk::default());
    disk.is_bucket.store(true, Relaxed);
    let world = World::with_disks(1, vec![disk], 1, 1);
    let mut writer = world.mount();
    assert!(acknowledges(&mut writer, "/f"));
    let reader = world
        .elsewhere()
        .open(&world.life(), 0, Mode::Read)
        .unwrap();
    for process in [&writer, &reader] {
        world.idle(process, HOUR);
        process.life.nanodollars.store(0, Relaxed);
        world.idle(process, 6 * HOUR);
        let cents = process.life.nanodollars.load(Relaxed) * 4 * 31 / 10_000_000;
        assert!((10..50).contains(&cents), "{cents}");
    }
}
