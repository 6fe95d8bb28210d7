//! Merges of a part, undos, and merges after a `forget`, against the textbook merge with a base
//! that the test keeps.

use annal_volume::Forgetting;
use std::time::Duration;

use annal_sim::{Driver, Op, Studio, for_seeds};
use annal_volume::{Outcome, Prefer, Selection};

use crate::branches::{Flat, flat, merged_by_path, studio};

const TOPS: [&str; 3] = ["/a", "/b", "/c"];

fn is_plain(op: &Op) -> bool {
    !matches!(op, Op::Rename(..) | Op::Link(..))
}

fn is_below(path: &str, top: &str) -> bool {
    path.strip_prefix(top)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// One tree at and below `top`, and another elsewhere.
fn spliced(inside: &Flat, top: &str, outside: &Flat) -> Flat {
    let inside = inside.iter().filter(|(path, _)| is_below(path, top));
    let outside = outside.iter().filter(|(path, _)| !is_below(path, top));
    inside
        .chain(outside)
        .map(|(path, what)| (path.clone(), *what))
        .collect()
}

fn merge(
    studio: &Studio,
    path: &str,
    source: &str,
    exclude: Option<&str>,
    prefer: Option<Prefer>,
) -> Outcome {
    let Driver { files, caller, .. } = &studio.branches["main"].driver;
    let selection = Selection {
        exclude: exclude.map(String::from).into_iter().collect(),
        ..Selection::default()
    };
    files
        .tools()
        .merge(
            caller,
            (path.as_bytes(), source),
            prefer,
            &selection,
            &mut |_| true,
        )
        .unwrap()
}

fn work(studio: &mut Studio, branch: &str, steps: usize, is_wanted: impl Fn(&Op) -> bool) {
    let world = studio.world.clone();
    studio.bench(branch).learn(&world);
    studio.work(branch, steps, is_wanted);
    studio.bench(branch).close_all();
}

#[test]
fn what_a_merge_left_out_or_an_undo_took_back_is_merged_later() {
    for_seeds(150, |seed| {
        let mut studio = studio(seed);
        let world = studio.world.clone();
        let rng = world.rng.clone();
        work(&mut studio, "main", 60, is_plain);
        let side = studio.branch("main", None);
        let mut base = flat(&studio.tree("main"));
        for _ in 0..10 {
            work(&mut studio, "main", rng.pick(&[0, 0, 4]), is_plain);
            work(&mut studio, &side, rng.pick(&[0, 6, 20]), is_plain);
            if rng.one_in(3) {
                world.advance(Duration::from_secs(30_000));
                studio
                    .volume
                    .writer()
                    .unwrap()
                    .collect(&mut |_, _| {})
                    .unwrap();
            }
            if rng.one_in(6) {
                studio.volume.close().unwrap();
                studio = Studio::new(&world, &world.mount().volume);
            }
            let ours = flat(&studio.tree("main"));
            let theirs = flat(&studio.tree(&side));
            let top = rng.pick(&TOPS);
            let (taken, outcome) = match rng.below(3) {
                0 if ours.contains_key(top) || theirs.contains_key(top) => (
                    spliced(&theirs, top, &base),
                    merge(&studio, top, &side, None, None),
                ),
                1 => (
                    spliced(&base, top, &theirs),
                    merge(&studio, "", &side, Some(top), None),
                ),
                _ => (theirs.clone(), merge(&studio, "", &side, None, None)),
            };
            let expected = merged_by_path(&base, &ours, &taken);
            let merged = flat(&studio.tree("main"));
            if outcome.conflicts > 0 {
                assert_eq!((expected, &merged), (None, &ours));
                assert_eq!(
                    merge(&studio, "", &side, None, Some(Prefer::Ours)).conflicts,
                    0
                );
                base = theirs;
                continue;
            }
            assert!(
                expected.is_none_or(|expected| expected == merged),
                "{base:?}\n{ours:?}\n{taken:?}\n{merged:?}"
            );
            let Some(change) = outcome.change.filter(|_| rng.one_in(2)) else {
                base = taken;
                continue;
            };
            work(&mut studio, "main", rng.pick(&[0, 4]), is_plain);
            let later = flat(&studio.tree("main"));
            let undone = studio.undo("main", change).unwrap();
            let found = flat(&studio.tree("main"));
            let expected = merged_by_path(&merged, &later, &ours);
            if undone.conflicts > 0 {
                assert_eq!((expected, found), (None, later));
                base = taken;
            } else {
                assert!(
                    expected.is_none_or(|expected| expected == found),
                    "{merged:?}\n{later:?}\n{ours:?}\n{found:?}"
                );
            }
        }
        for bench in studio.branches.values_mut() {
            bench.learn(&world);
        }
        studio.verify();
    });
}

#[test]
fn a_merge_in_parts_ends_as_a_whole_one_does_whatever_was_renamed_or_linked() {
    for_seeds(150, |seed| {
        let mut studio = studio(seed);
        let rng = studio.world.rng.clone();
        work(&mut studio, "main", 60, |_| true);
        let side = studio.branch("main", None);
        work(&mut studio, &side, 30, |_| true);
        let theirs = flat(&studio.tree(&side));
        for _ in 0..3 {
            let before = flat(&studio.tree("main"));
            let top = rng.pick(&TOPS);
            let outcome = if before.contains_key(top) && rng.one_in(2) {
                merge(&studio, top, &side, None, None)
            } else {
                merge(&studio, "", &side, Some(top), None)
            };
            if let Some(change) = outcome.change.filter(|_| rng.one_in(3)) {
                assert_eq!(studio.undo("main", change).unwrap().conflicts, 0);
                assert_eq!(flat(&studio.tree("main")), before);
            }
        }
        assert_eq!(merge(&studio, "", &side, None, None).conflicts, 0);
        assert_eq!(flat(&studio.tree("main")), theirs);
    });
}

#[test]
fn forgetting_the_past_changes_no_later_merge_but_for_a_conflict() {
    for_seeds(100, |seed| {
        let mut studio = studio(seed);
        let world = studio.world.clone();
        let rng = world.rng.clone();
        work(&mut studio, "main", 60, is_plain);
        let side = studio.branch("main", None);
        let base = flat(&studio.tree("main"));
        // What both sides have changed is past on both, so one of them waits.
        let early = rng.pick(&["main", &side]);
        for _ in 0..1 + rng.below(2) {
            work(&mut studio, early, rng.pick(&[0, 10]), is_plain);
            let Driver { files, caller, .. } = &studio.branches["main"].driver;
            let top = rng.pick(&["", "/a", "/b"]);
            if top.is_empty() || base.contains_key(top) {
                files
                    .erase(caller, top.as_bytes(), &Forgetting::Past, &mut |_, _| {})
                    .unwrap();
            }
        }
        work(&mut studio, "main", rng.pick(&[0, 10]), is_plain);
        work(&mut studio, &side, rng.pick(&[0, 10]), is_plain);
        world.advance(Duration::from_secs(30_000));
        studio
            .volume
            .writer()
            .unwrap()
            .collect(&mut |_, _| {})
            .unwrap();
        let ours = flat(&studio.tree("main"));
        let expected = merged_by_path(&base, &ours, &flat(&studio.tree(&side)));
        let outcome = merge(&studio, "", &side, None, None);
        if let Some(expected) = expected {
            assert_eq!(
                (outcome.conflicts, flat(&studio.tree("main"))),
                (0, expected)
            );
        }
        for bench in studio.branches.values_mut() {
            bench.learn(&world);
        }
        studio.verify();
    });
}

#[test]
fn what_reached_both_sides_by_separate_merges_counts_as_shared() {
    let mut studio = studio(1);
    let [third, fourth, side] = [(); 3].map(|()| studio.branch("main", None));
    studio.bench(&third).driver.save("/third", b"1").unwrap();
    studio.bench(&fourth).driver.save("/fourth", b"1").unwrap();
    for source in [&third, &fourth] {
        for target in ["main", &side] {
            studio.merge(target, source, None).unwrap();
        }
    }
    for path in ["/third", "/fourth"] {
        studio
            .bench("main")
            .driver
            .apply(&Op::Unlink(path.into()))
            .unwrap();
    }
    studio.bench(&side).driver.save("/own", b"1").unwrap();
    let (outcome, notes) = studio.merge("main", &side, None).unwrap();
    assert_eq!((outcome.conflicts, notes), (0, Vec::new()));
    assert_eq!(studio.bench("main").driver.list("").unwrap(), ["own"]);
}

#[test]
fn merges_that_leave_something_out_can_be_repeated_without_end() {
    let mut studio = studio(1);
    let side = studio.branch("main", None);
    studio.bench(&side).driver.save("/left", b"later").unwrap();
    // Branches nest at most 256 deep.
    for round in 0..300u32 {
        studio
            .bench(&side)
            .driver
            .save("/taken", &round.to_le_bytes())
            .unwrap();
        let outcome = merge(&studio, "", &side, Some("left"), None);
        assert_eq!(
            (outcome.added + outcome.modified, outcome.conflicts),
            (1, 0)
        );
    }
    assert_eq!(merge(&studio, "", &side, None, None).added, 1);
}
