//! What a small read costs after small writes, and a journal that is written into zeros.

use std::sync::atomic::Ordering::Relaxed;

use annal_fs::{FileSystem, Open, Write};
use annal_log::Mode;
use annal_sim::{Process, World};

const PAGE: usize = 4096;
const PAGES: usize = 1024;

fn text(world: &World, bytes: usize) -> Vec<u8> {
    let letters = world.rng.noise(bytes).into_iter();
    letters.map(|byte| b'a' + byte % 8).collect()
}

/// A file of which every page has been written over, in no order, with a snapshot from before.
fn scattered(world: &World, fill: impl Fn(usize) -> Vec<u8>) -> (Process, Vec<u8>) {
    let mut process = world.mount();
    process.driver.save("/f", &fill(PAGES * PAGE)).unwrap();
    let driver = &process.driver;
    driver.files.tools().create_snapshot("new").unwrap();
    let content = fill(PAGES * PAGE);
    let node = driver.at("/f", |found| Ok(found.node)).unwrap();
    driver
        .files
        .open(&driver.caller, node, Open { writing: true })
        .unwrap();
    for offset in (0..PAGES).map(|step| step * 389 % PAGES * PAGE) {
        let page = &content[offset..][..PAGE];
        driver
            .files
            .write(&driver.caller, node, offset as u64, page, Write::default())
            .unwrap();
    }
    driver.files.release(node, true);
    process.volume.close().unwrap();
    (world.mount(), content)
}

/// Checks the bytes, and returns how many calls to the disk they took, and how many bytes.
fn read(process: &Process, content: &[u8], offset: usize, bytes: usize) -> (u64, u64) {
    let so_far = || (process.life.calls(), process.life.bytes_read.load(Relaxed));
    let node = process.driver.at("/f", |found| Ok(found.node)).unwrap();
    let before = so_far();
    let mut found = vec![0; bytes];
    process
        .driver
        .files
        .read(node, offset as u64, &mut found)
        .unwrap();
    assert!(found == content[offset..][..bytes], "at {offset}");
    (so_far().0 - before.0, so_far().1 - before.1)
}

#[test]
fn a_page_that_was_written_alone_is_read_alone() {
    for is_text in [false, true] {
        let mut world = World::new(1, 1, 1);
        world.memory_bytes = 256 << 20;
        let fill = |bytes| {
            if is_text {
                text(&world, bytes)
            } else {
                world.rng.noise(bytes)
            }
        };
        let (process, content) = scattered(&world, fill);
        let costs = (0..PAGES)
            .step_by(16)
            .map(|page| read(&process, &content, page * PAGE, PAGE).1);
        let mut costs: Vec<u64> = costs.collect();
        costs.sort();
        // The simulation's chunks are no multiple of a page, so most pages lie in two frames.
        let most = if is_text { PAGE } else { 2 * PAGE + 32 };
        assert!(
            (1..=most as u64).contains(&costs[costs.len() / 2]),
            "{costs:?}"
        );
        for _ in 0..200 {
            let offset = world.rng.below(content.len());
            read(
                &process,
                &content,
                offset,
                world.rng.below(3 * PAGE).min(content.len() - offset),
            );
        }
        assert!(
            process
                .volume
                .check(false, &mut |_, _| true)
                .unwrap()
                .is_whole()
        );
    }
}

#[test]
fn a_collection_joins_a_file_of_fragments_however_new_they_are() {
    let mut world = World::new(1, 1, 1);
    world.memory_bytes = 256 << 20;
    let (process, content) = scattered(&world, |bytes| world.rng.noise(bytes));
    let extents = |process: &Process| {
        let view = &process.driver.files.names().base;
        let ino = view.walk(b"/f").unwrap().unwrap().ino;
        view.extents(ino, &view.inode(ino).unwrap(), 0).count()
    };
    assert_eq!(extents(&process), PAGES);
    let old = process.driver.tree("/.@@new").unwrap();
    process
        .volume
        .writer()
        .unwrap()
        .collect(&mut |_, _| {})
        .unwrap();
    assert!(extents(&process) <= 8, "{}", extents(&process));
    read(&process, &content, 0, content.len());
    assert!(process.driver.tree("/.@@new").unwrap() == old);
}

#[test]
fn a_follower_sees_each_record_although_the_journal_keeps_its_length() {
    let mut world = World::new(1, 1, 1);
    world.memory_bytes = 64 << 20;
    let mut writer = world.mount();
    let follower = world
        .elsewhere()
        .open(&world.life(), 0, Mode::Read)
        .unwrap();
    let store = world.store(0, &world.life());
    let mut kept_length = 0;
    for save in 0..100 {
        let before = store.list("journal").unwrap();
        writer
            .driver
            .save("/f", save.to_string().as_bytes())
            .unwrap();
        writer.volume.sync().unwrap();
        kept_length += usize::from(store.list("journal").unwrap() == before);
        world.idle(&follower, 1);
        assert_eq!(follower.driver.tree(""), writer.driver.tree(""));
    }
    assert!(kept_length > 60, "{kept_length}");
    let before = follower.life.bytes_read.load(Relaxed);
    world.idle(&follower, 10);
    assert!(follower.life.bytes_read.load(Relaxed) - before < 5000);
}
