//! Everything that is read from the stores. Bytes are garbled as they are stored, and also beneath
//! their checksums and seals, where only a faulty writer could. Each target returns whether the
//! damage was noticed.

use annal_volume::Authority;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use annal_fs::{FileSystem, Kind, Rights};
use annal_log::Mode;
use annal_log::codec::{decode, encode, for_each_section, put_section};
use annal_seal::{HEADER_BYTES, Header, Keyring, Kind as SegmentKind, TAG_BYTES};
use annal_sim::{Driver, Rng, SimDisk, Studio, World, garble};
use annal_volume::{ShareOrder, TeamChange};

static CLOSED: LazyLock<Base> = LazyLock::new(|| Base::new(true));
/// Its rows are still in the journal.
static CRASHED: LazyLock<Base> = LazyLock::new(|| Base::new(false));

/// The volume of which each trial gets a copy.
struct Base {
    world: World,
    keys: Arc<Keyring>,
    /// Its store before it was filled.
    empty: SimDisk,
}

impl Base {
    fn new(closes: bool) -> Self {
        let mut world = World::new(1, 1, 1);
        world.memory_bytes = 64 << 20;
        let empty = SimDisk::copy_of(&world.disks[0]);
        let keys = fill(&world, closes);
        Self { world, keys, empty }
    }
}

/// Gives a volume rows of every kind, and leaves them in the journal unless it `closes`.
fn fill(world: &World, closes: bool) -> Arc<Keyring> {
    let process = world.mount();
    let volume = &process.volume;
    let files = &process.driver.files;
    let caller = &process.driver.caller;
    volume
        .writer()
        .unwrap()
        .set_policy("all:1s,hourly:1d".parse().unwrap(), Authority::Passphrase)
        .unwrap();
    volume
        .team()
        .change_team(
            caller,
            &TeamChange::AddUser {
                name: "u".into(),
                key: [1; 32],
                is_admin: false,
            },
        )
        .unwrap();
    files
        .sharing()
        .set_rule(caller, b"", "u", Some(Rights::ALL), false)
        .unwrap();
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
    if closes {
        volume.close()
    } else {
        volume.sync()
    }
    .unwrap();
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
            let _ = [0, found.size.saturating_sub(9000)]
                .map(|at| driver.files.read(found.node, at, &mut [0; 9000]));
        }
        driver.files.read_link(found.node)
    });
    for name in driver
        .list(path)
        .unwrap_or_default()
        .iter()
        .take(if depth > 0 { 8 } else { 0 })
    {
        walk(driver, &format!("{path}/{name}"), depth - 1);
    }
}

/// Returns whether the volume opened, and was found whole.
fn use_everything(world: &World, mode: Mode) -> bool {
    let Ok(mut process) = world.open(&world.life(), 0, mode) else {
        return false;
    };
    let volume = process.volume.clone();
    let files = process.driver.files.clone();
    let caller = process.driver.caller.clone();
    for path in ["", "/.@@all", "/.@@1s", "/a@@", "/b@@"].iter() {
        walk(&process.driver, path, 2);
    }
    for name in volume.snapshots().into_iter().map(|snapshot| snapshot.name) {
        walk(&process.driver, &format!("/.@@{name}"), 2);
        let _ = files.names().diff(
            &caller,
            annal_volume::DiffOrder::with_now(format!("/.@@{name}").as_bytes()),
            None,
            &mut |_| true,
        );
    }
    for branch in volume.branches().into_iter().flatten() {
        walk(&process.driver, &format!("/.@@{}", branch.name), 2);
    }
    let _ = (
        files.names().changes(&caller, b"", &mut |_| true),
        files.names().deleted(&caller, b"", &mut |_, _| true),
    );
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
    let is_whole = volume
        .check(false, &mut |_, _| true)
        .is_ok_and(|report| report.is_whole());
    let _ = process.driver.save("/a", b"new");
    world.advance(Duration::from_secs(5));
    let _ = volume
        .writer()
        .and_then(|writer| writer.collect(&mut |_, _| {}));
    let _ = volume.close();
    is_whole
}

/// Returns whether what `spoil` has done to a copy of the volume was noticed.
fn spoil_and_use(base: &Base, spoil: impl FnOnce(&World, &Base)) -> bool {
    let world = base.world.copy(0);
    spoil(&world, base);
    let is_whole_to_reader = use_everything(&world.elsewhere(), Mode::Read);
    let is_whole_to_writer = use_everything(&world.elsewhere(), World::writer(true));
    !is_whole_to_reader || !is_whole_to_writer
}

/// Changes one object that is on one of these shelves.
fn rewrite(world: &World, rng: &Rng, shelves: &[&str], change: impl FnOnce(&mut Vec<u8>)) {
    let mut objects = world.disks[0].files();
    objects.retain(|name, bytes| {
        !bytes.is_empty() && shelves.iter().any(|shelf| name.starts_with(shelf))
    });
    if objects.is_empty() {
        return;
    }
    let (name, mut bytes) = rng.pick(&Vec::from_iter(objects));
    change(&mut bytes);
    world.store(0, &world.life()).put(&name, &[&bytes]).unwrap();
}

fn garble_in_place(rng: &Rng, bytes: &mut Vec<u8>) {
    let length = bytes.len();
    garble(rng, bytes);
    bytes.resize(length, 0);
}

/// Any object, as it is stored.
pub fn objects(rng: &Rng) -> bool {
    spoil_and_use(&CLOSED, |world, _| {
        rewrite(world, rng, &annal_store::SHELVES, |bytes| {
            garble(rng, bytes)
        })
    })
}

/// A label, beneath its checksum and its seal.
pub fn labels(rng: &Rng) -> bool {
    spoil_and_use(&CLOSED, |world, base| {
        let store = world.store(0, &world.life());
        store.delete(&store.list("label").unwrap()[1].name).unwrap();
        rewrite(world, rng, &["label"], |bytes| {
            let segment = base
                .keys
                .reopen(Header::parse(bytes, SegmentKind::Label).unwrap())
                .unwrap();
            let (mut public, frame): (Vec<u8>, Vec<u8>) = decode(&bytes[HEADER_BYTES..]).unwrap();
            let mut private = segment.open(0, &frame).unwrap();
            let mut frame = Vec::new();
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
    })
}

/// A frame of a run, pack or fence, beneath its seal.
pub fn frames(rng: &Rng) -> bool {
    spoil_and_use(&CLOSED, |world, base| {
        let kinds = [
            SegmentKind::Run,
            SegmentKind::Run,
            SegmentKind::Pack,
            SegmentKind::Listing,
            SegmentKind::Fence,
        ];
        let kind = rng.pick(&kinds);
        let shelf = match kind {
            SegmentKind::Run => "run",
            SegmentKind::Fence => "fence",
            _ => "pack",
        };
        rewrite(world, rng, &[shelf], |object| {
            let start = object
                .windows(12)
                .position(|bytes| bytes == Header::prefix(kind))
                .unwrap();
            let bytes = &mut object[start..];
            let segment = base
                .keys
                .reopen(Header::parse(bytes, kind).unwrap())
                .unwrap();
            // A frame ends where it opens.
            let frame_at = |at: usize| {
                (at + TAG_BYTES..=bytes.len().min(at + 5000))
                    .find_map(|end| Some((at, segment.open(at as u64, &bytes[at..end]).ok()?)))
            };
            let frames: Vec<_> = std::iter::successors(frame_at(HEADER_BYTES), |(at, plain)| {
                frame_at(at + plain.len() + TAG_BYTES)
            })
            .take(8)
            .collect();
            let Some((at, mut plain)) = frames.get(rng.below(frames.len().max(1))).cloned() else {
                return;
            };
            garble_in_place(rng, &mut plain);
            let mut sealed = bytes[..at].to_vec();
            segment.seal(&plain, &mut sealed);
            bytes[..sealed.len()].copy_from_slice(&sealed);
        });
    })
}

/// A checkpoint's manifest.
pub fn manifests(rng: &Rng) -> bool {
    spoil_and_use(&CLOSED, |world, _| {
        let (log, recovered) = world.open_log(World::writer(true));
        let mut manifest = recovered.manifest.unwrap();
        garble(rng, &mut manifest);
        log.append_checkpoint(manifest, None)
            .and_then(|()| log.sync())
            .unwrap();
    })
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
    let tables: std::collections::BTreeSet<_> =
        rows.iter().map(|(key, _)| key.get(4).copied()).collect();
    let table = if rng.one_in(2) {
        table
    } else {
        rng.pick(&Vec::from_iter(tables))
    };
    let chosen = rng.pick(
        &(0..rows.len())
            .filter(|at| rows[*at].0.get(4).copied() == table)
            .collect::<Vec<_>>(),
    );
    match &mut rows[chosen] {
        (_, Some(value)) if !rng.one_in(4) => garble(rng, value),
        (key, _) => garble(rng, key),
    }
    let row = |(key, value): (Vec<u8>, Option<Vec<u8>>)| {
        [
            encode(&(key.len(), value.as_ref().map_or(0, |value| value.len() + 1))),
            key,
            value.unwrap_or_default(),
        ]
        .concat()
    };
    rows.into_iter().flat_map(row).collect()
}

/// A row or a section of a record.
pub fn journal(rng: &Rng) -> bool {
    spoil_and_use(&CRASHED, |world, base| {
        let (_, recovered) = world.open_log(Mode::Read);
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
        let store = world.store(0, &world.life());
        let packs = world.disks[0].files();
        world.disks[0].copy_from(&base.empty);
        for (name, bytes) in packs.iter().filter(|(name, _)| name.starts_with("pack/")) {
            store.put(name, &[bytes]).unwrap();
        }
        let log = world.elsewhere().open_log(World::writer(true)).0;
        for sections in records {
            let mut body = Vec::new();
            for (tag, bytes) in sections.iter() {
                put_section(&mut body, *tag, bytes);
            }
            log.append(&body).unwrap();
        }
        log.sync().unwrap();
    })
}
