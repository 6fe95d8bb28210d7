//! Tables that are too large for one run, or for one scan.

use annal_volume::Authority;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use annal_index::Index;
use annal_sim::{Driver, Op, Process, SimDisk, World, for_seeds};
use annal_store::{Folder, Store};

/// Each round has new rows at both ends, as moments and events do, and changes a few of those
/// between.
#[test]
fn a_merge_rewrites_only_the_runs_that_change() {
    const ROWS: usize = 10_000;
    for_seeds(2, |seed| {
        let world = World::new(seed, 1, 1);
        let (log, _) = world.open_log(World::writer(false));
        let mirror = Arc::new(Folder::on_disk(
            "mirror",
            Arc::<SimDisk>::default().port(&world.life()),
        ));
        mirror.prepare().unwrap();
        let index = Index::open(log.clone(), mirror, &[], &[0], 1 << 20).unwrap();
        let tree = index.tree(0);
        let mut model = BTreeMap::new();
        let mut commit = |rows: &mut dyn Iterator<Item = (usize, Option<Vec<u8>>)>| {
            for (number, value) in rows {
                tree.put(&number.to_be_bytes(), value.clone().map(Into::into));
                model.insert(number.to_be_bytes().to_vec(), value);
            }
            tree.cut(true);
            index
                .checkpoint(log.cut())
                .and_then(|()| index.purge())
                .unwrap();
            let found = tree.sweep(&[], 0).map(|row| {
                row.map(|row| (row.key.to_vec(), row.value.to_vec()))
                    .unwrap()
            });
            assert!(
                found.eq(model
                    .iter()
                    .filter_map(|(key, value)| Some((key.clone(), value.clone()?))))
            );
            index.objects().iter().map(|run| run.id).collect::<Vec<_>>()
        };
        let mut before =
            commit(&mut (100..100 + 5 * ROWS).map(|number| (number, Some(vec![0; 400]))));
        for round in 1..4 {
            let between = (
                100 + world.rng.below(5 * ROWS),
                world.rng.pick(&[None, Some(vec![round as u8])]),
            );
            let ends = [round, 10 * ROWS + round].map(|number| (number, Some(vec![1])));
            let after = commit(&mut ends.into_iter().chain([between]));
            assert!(
                before.iter().filter(|run| after.contains(run)).count() >= 3,
                "{before:?} {after:?}"
            );
            before = after;
        }
    });
}

#[test]
fn a_collection_meets_every_row_of_a_long_table_and_those_beyond_the_events() {
    let mut world = World::new(1, 1, 1);
    world.memory_bytes = 8 << 20;
    let Process {
        volume, mut driver, ..
    } = world.mount();
    volume
        .writer()
        .unwrap()
        .set_policy("all:1s".parse().unwrap(), Authority::Passphrase)
        .unwrap();
    let content = |number: usize| format!("{number:>300}").into_bytes();
    for number in 0..9000 {
        driver
            .save(&format!("/{number}"), &content(number))
            .unwrap();
    }
    driver
        .files
        .tools()
        .create_branch(&driver.caller, "later", None, None)
        .unwrap();
    let mut later = Driver::on_branch(&volume, "later").unwrap();
    later.save("/own", &content(9000)).unwrap();
    later.files.tools().create_snapshot("s").unwrap();
    later.apply(&Op::Unlink("/own".into())).unwrap();
    world.advance(Duration::from_secs(5));
    volume.writer().unwrap().collect(&mut |_, _| {}).unwrap();
    assert_eq!(later.read("/own@@s").unwrap(), content(9000));
    for number in 0..9000 {
        assert_eq!(driver.read(&format!("/{number}")).unwrap(), content(number));
    }
}
