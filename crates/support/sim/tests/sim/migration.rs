//! The volumes of format 1 in `tests/volumes`: read as they are, and migrated with a power cut at
//! each step.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;

use annal_fs::FileSystem;
use annal_log::{HeadStart, Mode};
use annal_sim::{Life, Process, SimDisk, World};

const VOLUMES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../tests/volumes/v1");

/// A machine with the stores `a`, `b` and so on of an archive.
fn unpack(name: &str, stores: usize) -> World {
    let mut world = World::new(0, 1, 1).elsewhere();
    world.memory_bytes = 64 << 20;
    world.disks = (0..stores).map(|_| Arc::new(SimDisk::default())).collect();
    let file = std::fs::File::open(format!("{VOLUMES}/{name}.tar.gz")).unwrap();
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(file));
    for entry in archive.entries().unwrap() {
        let mut entry = entry.unwrap();
        let path = entry.path().unwrap().to_str().unwrap().to_owned();
        if let Some((store, path)) = path.split_once('/')
            && entry.header().entry_type().is_file()
        {
            let mut bytes = Vec::new();
            entry.read_to_end(&mut bytes).unwrap();
            world.disks[usize::from(store.as_bytes()[0] - b'a')].add_file(path, bytes);
        }
    }
    for disk in 0..stores {
        world.store(disk, &world.life()).prepare().unwrap();
    }
    world
}

/// `start` saves stretching the passphrase each time.
fn open(
    world: &World,
    life: &Arc<Life>,
    mode: Mode,
    start: &Option<HeadStart>,
) -> annal_volume::Result<Process> {
    world.open_with(life, 0, |open| {
        open.stores = (0..world.disks.len())
            .map(|disk| world.store(disk, life))
            .collect();
        open.passphrase = b"second";
        open.head_start = start.clone();
        open.mode = mode;
    })
}

/// Every branch and snapshot, some versions, and the team.
fn describe(process: &Process) -> BTreeMap<String, String> {
    let volume = &process.volume;
    let files = &process.driver.files;
    let caller = &process.driver.caller;
    let mut facts = BTreeMap::new();
    let snapshots = volume.snapshots().into_iter().map(|snapshot| snapshot.name);
    let branches = volume
        .branches()
        .unwrap()
        .into_iter()
        .map(|branch| branch.name);
    for tree in snapshots.chain(branches) {
        let mut note = |file: annal_volume::Exported| {
            let mut hash = xxhash_rust::xxh3::Xxh3::new();
            for region in &file.data.regions {
                let mut bytes = vec![0; (region.end - region.start) as usize];
                file.data.read_at(region.start, &mut bytes)?;
                hash.update(&bytes);
            }
            let path = format!("{tree}:{}", file.member.path.escape_ascii());
            facts.insert(
                path,
                format!("{:?} {:?} {}", file.member, file.xattrs, hash.digest()),
            );
            Ok(true)
        };
        let path = format!("/.@@{tree}");
        files
            .tools()
            .export(caller, path.as_bytes(), &mut note, &mut |_| true)
            .unwrap();
    }
    for path in ["/report", "/docs/text", "/gone/file"] {
        let versions = files.names().versions(caller, path.as_bytes()).unwrap();
        facts.insert(path.into(), format!("{versions:?}"));
    }
    let team = volume.team();
    let users: Vec<_> = team.users().into_iter().map(|user| user.name).collect();
    facts.insert("users".into(), users.join(" "));
    facts.insert(
        "shares".into(),
        team.shares(caller).unwrap().len().to_string(),
    );
    facts.insert("policy".into(), volume.policy().to_string());
    facts
}

fn packs(world: &World) -> BTreeMap<String, Vec<u8>> {
    let mut files = world.disks[0].files();
    files.retain(|name, _| name.starts_with("pack/"));
    files
}

fn migrates_under_any_crash(name: &str, stores: usize) {
    let released = unpack(name, stores);
    let stored = |world: &World| {
        world
            .disks
            .iter()
            .map(|disk| disk.files())
            .collect::<Vec<_>>()
    };
    let before = stored(&released);
    let reader = open(&released, &released.life(), Mode::Read, &None).unwrap();
    let expected = describe(&reader);
    let start = reader.volume.log().head_start();
    assert!(expected.contains_key("main:/many/600") && expected["users"].contains("boss"));
    reader.volume.close().unwrap();
    assert!(
        stored(&released) == before,
        "a reader has changed the stores"
    );

    let mut inodes = None;
    for step in 0.. {
        let world = released.copy(step);
        let life = world.life();
        let dying = life.clone();
        life.interrupt_after(step, move || dying.kill());
        let migrated = open(&world, &life, World::writer(true), &start);
        let has_ended = migrated.is_ok() && !life.is_dead();
        life.kill();
        world.cut_power();
        // A step that only reads leaves the same stores as the one before it.
        if stored(&world) == before && !has_ended {
            continue;
        }
        let reader = open(&world, &world.life(), Mode::Read, &start).unwrap();
        assert!(describe(&reader) == expected, "read after step {step}");
        let mut writer = open(&world, &world.life(), World::writer(true), &start).unwrap();
        assert!(describe(&writer) == expected, "migrated after step {step}");
        let counted = writer.driver.files.usage().nodes;
        assert_eq!(*inodes.get_or_insert(counted), counted, "after step {step}");
        if has_ended {
            let kept = packs(&world);
            assert!(
                packs(&released)
                    .iter()
                    .all(|(name, bytes)| kept.get(name) == Some(bytes))
            );
            writer.driver.save("/new", b"of format 2").unwrap();
            assert!(
                writer
                    .volume
                    .check(false, &mut |_, _| true)
                    .unwrap()
                    .is_whole()
            );
            break;
        }
    }
}

#[test]
fn one_store_of_format_1() {
    migrates_under_any_crash("1-of-1", 1);
}

#[test]
fn three_stores_of_format_1_that_a_crash_has_left() {
    migrates_under_any_crash("2-of-3", 3);
}
