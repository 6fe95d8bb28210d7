//! Fuzzing of everything that is read from the stores. Bytes are garbled as they are stored, and also beneath their
//! checksums and seals, where only a faulty writer could. Anything may fail, and nothing may panic or hang.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use annal_fs::{FileSystem, Kind, Rights};
use annal_log::Mode;
use annal_log::codec::{decode, encode, for_each_section, put_section};
use annal_seal::{HEADER_BYTES, Header, Keyring, Kind as SegmentKind, TAG_BYTES};
use annal_sim::{Driver, Rng, SimDisk, Studio, World, for_seeds, garble};
use annal_volume::{ShareOrder, TeamChange};

const TRIALS_PER_VOLUME: usize = 25;

/// Gives a volume rows of every kind, and leaves them in the journal unless it `closes`.
fn fill(world: &World, closes: bool) -> Arc<Keyring> {
    let process = world.mount();
    let (volume, files, caller) = (&process.volume, &process.driver.files, &process.driver.caller);
    volume.writer().unwrap().set_policy("all:1s,hourly:1d".parse().unwrap()).unwrap();
    volume
        .team()
        .change_team(caller, &TeamChange::AddUser { name: "u".into(), key: [1; 32], is_admin: false })
        .unwrap();
    files.sharing().set_rule(caller, b"", "u", Some(Rights::ALL), false).unwrap();
    let order = ShareOrder {
        may_write: true,
        lasts: Duration::from_secs(99),
        branch: None,
        sees_past: true,
        sees_earlier: false,
    };
    files.sharing().share(caller, b"", &order).unwrap();
    volume.team().change_session(7, |record| record.applied = 3);
    let mut studio = Studio::new(world, volume);
    studio.work("main", 25, |_| true);
    studio.snapshot("main");
    let branch = studio.branch("main", None);
    studio.work(&branch, 10, |_| true);
    studio.merge("main", &branch, None).unwrap();
    if closes { volume.close() } else { volume.sync() }.unwrap();
    process.life.kill();
    volume.log().keys().clone()
}

/// Reads the ends of each file, since a size may be anything.
fn walk(driver: &Driver, path: &str, depth: usize) {
    let _ = driver.at(path, |found| {
        for name in driver.files.list_xattrs(found.node).unwrap_or_default() {
            let _ = driver.files.get_xattr(&driver.caller, found.node, &name);
        }
        if found.kind == Kind::File {
            let _ = [0, found.size.saturating_sub(9000)].map(|at| driver.files.read(found.node, at, &mut [0; 9000]));
        }
        driver.files.read_link(found.node)
    });
    for name in driver.list(path).unwrap_or_default().iter().take(if depth > 0 { 8 } else { 0 }) {
        walk(driver, &format!("{path}/{name}"), depth - 1);
    }
}

/// Returns whether the volume opened, and was found whole.
fn use_everything(world: &World) -> bool {
    let mode = if world.rng.one_in(2) { Mode::Read } else { World::writer(true) };
    let Ok(mut process) = world.open(&world.life(), 0, mode) else { return false };
    let (volume, files, caller) = (process.volume.clone(), process.driver.files.clone(), process.driver.caller.clone());
    ["", "/.@@all", "/.@@1s", "/a@@", "/b@@"].iter().for_each(|path| walk(&process.driver, path, 2));
    for name in volume.snapshots().into_iter().map(|snapshot| snapshot.name) {
        walk(&process.driver, &format!("/.@@{name}"), 2);
        let _ = files.names().diff(&caller, format!("/.@@{name}").as_bytes(), None, None, &mut |_| true);
    }
    volume
        .branches()
        .into_iter()
        .flatten()
        .for_each(|branch| walk(&process.driver, &format!("/.@@{}", branch.name), 2));
    let _ = (files.names().changes(&caller, b"", &mut |_| true), files.names().deleted(&caller, b"", &mut |_, _| true));
    let _ = (
        files.space_use(&caller, b""),
        files.sharing().audit(&caller, None, &mut |_| true),
        files.sharing().rules(&caller, b""),
    );
    let _ = (
        volume.team().users(),
        volume.team().groups(),
        volume.team().shares(&caller),
        files.sharing().explain_rights(&caller, b"/a", "u"),
    );
    let is_whole = volume.check(false, &mut |_, _| true).is_ok_and(|report| report.is_whole());
    let _ = process.driver.save("/a", b"new");
    world.advance(Duration::from_secs(5));
    let _ = volume.writer().and_then(|writer| writer.collect(&mut |_, _| {}));
    let _ = volume.close();
    is_whole
}

/// Runs `spoil` on many copies of a volume. Some of what it does must be noticed.
fn fuzz(seeds: u64, closes: bool, spoil: impl Fn(&World, &Keyring, &SimDisk) + Sync) {
    let noticed = AtomicU64::new(0);
    for_seeds(seeds, |seed| {
        let mut world = World::new(seed, 1, 1);
        world.memory_bytes = 64 << 20;
        let empty = SimDisk::copy_of(&world.disks[0]);
        let keys = fill(&world, closes);
        for _ in 0..TRIALS_PER_VOLUME {
            let mut copy = world.elsewhere();
            copy.disks = vec![Arc::new(SimDisk::copy_of(&world.disks[0]))];
            spoil(&copy, &keys, &empty);
            noticed.fetch_add((!use_everything(&copy.elsewhere())).into(), Relaxed);
        }
    });
    assert!(noticed.into_inner() > 0 || std::env::var("ANNAL_SEED").is_ok());
}

/// Changes one object that is on one of these shelves.
fn rewrite(world: &World, shelves: &[&str], change: impl FnOnce(&mut Vec<u8>)) {
    let mut objects = world.disks[0].files();
    objects.retain(|name, bytes| !bytes.is_empty() && shelves.iter().any(|shelf| name.starts_with(shelf)));
    if objects.is_empty() {
        return;
    }
    let (name, mut bytes) = world.rng.pick(&Vec::from_iter(objects));
    change(&mut bytes);
    world.store(0, &world.life()).put(&name, &[&bytes]).unwrap();
}

fn garble_in_place(rng: &Rng, bytes: &mut Vec<u8>) {
    let length = bytes.len();
    garble(rng, bytes);
    bytes.resize(length, 0);
}

#[test]
fn objects_as_they_are_stored() {
    fuzz(4, true, |world, _, _| rewrite(world, &annal_store::SHELVES, |bytes| garble(&world.rng, bytes)));
}

#[test]
fn labels_beneath_their_checksum_and_their_seal() {
    fuzz(4, true, |world, keys, _| {
        let (store, rng) = (world.store(0, &world.life()), &world.rng);
        store.delete(&store.list("label").unwrap()[1].name).unwrap();
        rewrite(world, &["label"], |bytes| {
            let segment = keys.reopen(Header::parse(bytes, SegmentKind::Label).unwrap()).unwrap();
            let (mut public, frame): (Vec<u8>, Vec<u8>) = decode(&bytes[HEADER_BYTES..]).unwrap();
            let (mut private, mut frame) = (segment.open(0, &frame).unwrap(), Vec::new());
            if rng.one_in(3) {
                garble(rng, &mut public);
            } else {
                // The hash, the identities and the key come first.
                let mut rest = private.split_off(75);
                garble(rng, &mut rest);
                private.extend(rest);
            }
            segment.seal(&private, &mut frame);
            *bytes = [segment.header().as_bytes(), &encode(&(public, frame))].concat();
            bytes.extend(*blake3::hash(bytes).as_bytes());
        });
    });
}

#[test]
fn frames_of_runs_packs_and_fences_beneath_their_seal() {
    fuzz(4, true, |world, keys, _| {
        let (rng, kinds) = (
            &world.rng,
            [SegmentKind::Run, SegmentKind::Run, SegmentKind::Pack, SegmentKind::Listing, SegmentKind::Fence],
        );
        let kind = rng.pick(&kinds);
        let shelf = match kind {
            SegmentKind::Run => "run",
            SegmentKind::Fence => "fence",
            _ => "pack",
        };
        rewrite(world, &[shelf], |object| {
            let start = object.windows(12).position(|bytes| bytes == Header::prefix(kind)).unwrap();
            let bytes = &mut object[start..];
            let segment = keys.reopen(Header::parse(bytes, kind).unwrap()).unwrap();
            // A frame ends where it opens.
            let frame_at = |at: usize| {
                (at + TAG_BYTES..=bytes.len().min(at + 5000))
                    .find_map(|end| Some((at, segment.open(at as u64, &bytes[at..end]).ok()?)))
            };
            let frames: Vec<_> =
                std::iter::successors(frame_at(HEADER_BYTES), |(at, plain)| frame_at(at + plain.len() + TAG_BYTES))
                    .take(8)
                    .collect();
            let Some((at, mut plain)) = frames.get(rng.below(frames.len().max(1))).cloned() else { return };
            garble_in_place(rng, &mut plain);
            let mut sealed = bytes[..at].to_vec();
            segment.seal(&plain, &mut sealed);
            bytes[..sealed.len()].copy_from_slice(&sealed);
        });
    });
}

#[test]
fn manifests() {
    fuzz(4, true, |world, _, _| {
        let (log, recovered) = world.open_log(World::writer(true));
        let mut manifest = recovered.manifest.unwrap();
        garble(&world.rng, &mut manifest);
        log.append_checkpoint(manifest, None).and_then(|()| log.sync()).unwrap();
    });
}

/// Garbles a key or a value, and keeps the lengths right.
fn garble_row(rng: &Rng, mut batch: &[u8]) -> Vec<u8> {
    let mut rows = Vec::new();
    while !batch.is_empty() {
        let lengths: (usize, usize) = decode(batch).unwrap();
        let (key, rest) = batch[encode(&lengths).len()..].split_at(lengths.0);
        let (value, rest) = rest.split_at(lengths.1.saturating_sub(1));
        rows.push((key.to_vec(), (lengths.1 > 0).then(|| value.to_vec())));
        batch = rest;
    }
    // The tables that have few rows must not be passed over.
    let table = rng.pick(&rows).0.get(4).copied();
    let tables: std::collections::BTreeSet<_> = rows.iter().map(|(key, _)| key.get(4).copied()).collect();
    let table = if rng.one_in(2) { table } else { rng.pick(&Vec::from_iter(tables)) };
    let chosen = rng.pick(&(0..rows.len()).filter(|at| rows[*at].0.get(4).copied() == table).collect::<Vec<_>>());
    match &mut rows[chosen] {
        (_, Some(value)) if !rng.one_in(4) => garble(rng, value),
        (key, _) => garble(rng, key),
    }
    let row = |(key, value): (Vec<u8>, Option<Vec<u8>>)| {
        [encode(&(key.len(), value.as_ref().map_or(0, |value| value.len() + 1))), key, value.unwrap_or_default()]
            .concat()
    };
    rows.into_iter().flat_map(row).collect()
}

#[test]
fn rows_and_sections_of_the_journal() {
    fuzz(12, false, |world, _, empty| {
        let (rng, (_, recovered)) = (&world.rng, world.open_log(Mode::Read));
        let mut records = Vec::new();
        for body in recovered.into_changes() {
            let mut sections = Vec::new();
            for_each_section(&body.unwrap(), |tag, bytes| {
                sections.push((tag, bytes.to_vec()));
                Ok(true)
            })
            .unwrap();
            records.push(sections);
        }
        let mut sections: Vec<_> = records.iter_mut().flatten().collect();
        let chosen = rng.below(sections.len());
        match &mut sections[chosen] {
            (..5, batch) if !rng.one_in(10) => *batch = garble_row(rng, batch),
            (_, bytes) => garble(rng, bytes),
        }
        // The packs stay, and the same records are written once more.
        let (store, packs) = (world.store(0, &world.life()), world.disks[0].files());
        world.disks[0].copy_from(empty);
        packs
            .iter()
            .filter(|(name, _)| name.starts_with("pack/"))
            .for_each(|(name, bytes)| store.put(name, &[bytes]).unwrap());
        let log = world.elsewhere().open_log(World::writer(true)).0;
        for sections in records {
            let mut body = Vec::new();
            sections.iter().for_each(|(tag, bytes)| put_section(&mut body, *tag, bytes));
            log.append(&body).unwrap();
        }
        log.sync().unwrap();
    });
}
