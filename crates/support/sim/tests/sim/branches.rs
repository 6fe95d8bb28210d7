//! Branches, snapshots, restores, diffs and merges agree with the model, while retention thins
//! around them.

use annal_volume::Authority;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use annal_fs::Kind;
use annal_sim::{Op, Studio, Summary, Tree, World, for_seeds};
use annal_volume::{Difference, Note, Prefer};

pub fn studio(seed: u64) -> Studio {
    let world = World::new(seed, 1, 1);
    let mut process = world.mount();
    if seed.is_multiple_of(3) {
        process.driver.add_ballast();
    }
    process
        .volume
        .writer()
        .unwrap()
        .set_policy("all:30m,hourly:5h".parse().unwrap(), Authority::Passphrase)
        .unwrap();
    Studio::new(&world, &process.volume)
}

/// What a path holds, whatever other names that has.
pub type Flat = BTreeMap<String, (Kind, u16, u64, Option<u8>)>;

pub fn flat(tree: &Tree) -> Flat {
    tree.iter()
        .map(
            |(
                path,
                Summary {
                    kind,
                    mode,
                    digest,
                    xattr,
                    ..
                },
            )| (path.clone(), (*kind, *mode, *digest, *xattr)),
        )
        .collect()
}

fn below(tree: &Tree, top: &str) -> Flat {
    let rest = |path: &str| {
        path.strip_prefix(top)
            .filter(|rest| rest.is_empty() || rest.starts_with('/'))
            .map(String::from)
    };
    flat(tree)
        .into_iter()
        .filter_map(|(path, what)| Some((rest(&path)?, what)))
        .collect()
}

/// Applying the differences to the old tree's files gives the new one's.
fn check_diff(studio: &Studio, branch: &str, snapshot: &str) {
    let driver = &studio.branches[branch].driver;
    let mut differences = Vec::new();
    let mut hear = |note| {
        differences.extend(if let Note::Differs(difference) = note {
            Some(difference)
        } else {
            None
        });
        true
    };
    driver
        .files
        .names()
        .diff(
            &driver.caller,
            annal_volume::DiffOrder::with_now(format!("/.@@{snapshot}").as_bytes()),
            None,
            &mut hear,
        )
        .unwrap();
    let old = flat(&studio.snapshots[snapshot]);
    let new = flat(&studio.tree(branch));
    let text = |path: &[u8]| String::from_utf8(path.to_vec()).unwrap();
    let mut told = BTreeSet::new();
    let mut renames = BTreeMap::new();
    for difference in &differences {
        match difference {
            Difference::Renamed(from, to) => _ = renames.insert(text(to), text(from)),
            Difference::Added(path) | Difference::Modified(path) | Difference::Deleted(path) => {
                _ = told.insert(text(path))
            }
        }
    }
    let origin = |path: &str| {
        let nearest = renames
            .iter()
            .rfind(|(to, _)| path == *to || path.starts_with(&format!("{to}/")));
        nearest.map_or(path.to_owned(), |(to, from)| path.replacen(to, from, 1))
    };
    for (path, what) in new
        .iter()
        .filter(|(path, what)| what.0 != Kind::Folder && !renames.contains_key(*path))
    {
        let is_same = old.get(&origin(path)) == Some(what);
        assert!(
            is_same || told.contains(path),
            "{path} is missing from {differences:?}"
        );
        assert!(
            !is_same || !renames.is_empty() || !told.contains(path),
            "{path} is the same in {differences:?}"
        );
    }
    for (path, _) in old.iter().filter(|(path, what)| {
        what.0 != Kind::Folder && renames.is_empty() && !new.contains_key(*path)
    }) {
        assert!(
            told.contains(path),
            "{path} is missing from {differences:?}"
        );
    }
}

#[test]
fn branches_snapshots_and_restores_agree_with_the_model() {
    for_seeds(50, |seed| {
        let mut studio = studio(seed);
        let world = studio.world.clone();
        let rng = studio.world.rng.clone();
        let mut moments = Vec::new();
        let mut ever: Vec<Tree> = vec![Tree::new()];
        for _ in 0..40 {
            let branch = studio.any_branch();
            for _ in 0..rng.below(12) {
                studio.work(&branch, 1, |_| true);
                ever.push(studio.branches[&branch].model.tree());
            }
            moments.push((
                branch.clone(),
                world.moment(),
                world.elapsed(),
                studio.branches[&branch].model.tree(),
            ));
            match (rng.below(14), studio.any_snapshot()) {
                (0 | 1, _) => _ = studio.snapshot(&branch),
                (2, snapshot) => {
                    let from = snapshot.filter(|_| rng.one_in(2));
                    let expected = from
                        .as_ref()
                        .map_or(studio.tree(&branch), |name| studio.snapshots[name].clone());
                    let new = studio.branch(&branch, from.as_deref());
                    assert_eq!(studio.tree(&new), expected);
                }
                (3, _) if branch != "main" => studio.delete_branch(&branch),
                (4, Some(snapshot)) => {
                    studio.snapshots.remove(&snapshot);
                    studio
                        .volume
                        .writer()
                        .unwrap()
                        .delete_snapshot(&snapshot, Authority::Passphrase)
                        .unwrap();
                }
                (5, Some(snapshot)) => {
                    let before = studio.tree(&branch);
                    let outcome = studio
                        .restore(&branch, &format!("/.@@{snapshot}"), None)
                        .unwrap();
                    assert_eq!(studio.tree(&branch), studio.snapshots[&snapshot]);
                    if let Some(change) = outcome.change.filter(|_| rng.one_in(2)) {
                        assert_eq!(studio.undo(&branch, change).unwrap().conflicts, 0);
                        assert_eq!(studio.tree(&branch), before);
                    }
                    studio.bench(&branch).learn(&world);
                }
                (6, Some(snapshot)) if studio.snapshots[&snapshot].contains_key("/a") => {
                    let to = rng.pick(&["/a", "/b", "/e/f"]);
                    if studio
                        .restore(&branch, &format!("/.@@{snapshot}/a"), Some(to))
                        .is_ok()
                    {
                        assert_eq!(
                            below(&studio.tree(&branch), to),
                            below(&studio.snapshots[&snapshot], "/a")
                        );
                    }
                    studio.bench(&branch).learn(&world);
                }
                (7 | 8, Some(snapshot)) => check_diff(&studio, &branch, &snapshot),
                (9 | 10, _) => {
                    world.advance(Duration::from_secs(rng.pick(&[600, 2000, 7000])));
                    studio
                        .volume
                        .writer()
                        .unwrap()
                        .collect(&mut |_, _| {})
                        .unwrap();
                }
                (11, _) => {
                    for bench in studio.branches.values_mut() {
                        bench.close_all();
                    }
                    studio.verify();
                    studio.volume.close().unwrap();
                    let reopened = Studio::new(&world, &world.elsewhere().mount().volume);
                    assert_eq!(reopened.snapshots, studio.snapshots);
                    for (name, bench) in studio.branches.iter() {
                        assert_eq!(reopened.tree(name), bench.model.tree());
                    }
                    studio = reopened;
                }
                _ => {}
            }
            ever.extend(studio.branches.values().map(|bench| bench.model.tree()));
        }
        studio.verify();
        for (branch, moment, when, tree) in moments
            .iter()
            .filter(|(branch, ..)| studio.branches.contains_key(branch))
        {
            match studio.tree_at(branch, moment) {
                found if world.elapsed() < *when + Duration::from_secs(1800) => {
                    assert_eq!(found.as_ref(), Ok(tree))
                }
                Ok(found) => assert!(
                    ever.contains(&found),
                    "a thinned past that never was: {found:?}"
                ),
                Err(errno) => assert_eq!(errno, annal_fs::Errno::NOENT),
            }
        }
    });
}

/// The textbook merge by path, of each field by itself. `None` if something conflicts.
pub fn merged_by_path(base: &Flat, ours: &Flat, theirs: &Flat) -> Option<Flat> {
    fn pick<T: PartialEq>(base: T, ours: T, theirs: T) -> Option<T> {
        if ours == theirs || base == theirs {
            Some(ours)
        } else {
            (base == ours).then_some(theirs)
        }
    }
    let mut merged = Flat::new();
    for path in ours.keys().chain(theirs.keys()) {
        let what = match [base, ours, theirs].map(|tree| tree.get(path).copied()) {
            [Some(b), Some(o), Some(t)] if b.0 == o.0 && b.0 == t.0 => Some((
                b.0,
                pick(b.1, o.1, t.1)?,
                pick(b.2, o.2, t.2)?,
                pick(b.3, o.3, t.3)?,
            )),
            [base, ours, theirs] => pick(base, ours, theirs)?,
        };
        merged.extend(what.map(|what| (path.clone(), what)));
    }
    let has_folder = |path: &String| {
        path.rsplit_once('/').is_some_and(|(folder, _)| {
            folder.is_empty()
                || merged
                    .get(folder)
                    .is_some_and(|what| what.0 == Kind::Folder)
        })
    };
    merged.keys().all(has_folder).then_some(merged)
}

#[test]
fn merges_agree_with_the_model() {
    for_seeds(200, |seed| {
        let mut studio = studio(seed);
        let world = studio.world.clone();
        let rng = studio.world.rng.clone();
        let is_plain = seed % 2 == 0;
        let is_wanted = |op: &Op| !is_plain || !matches!(op, Op::Rename(..) | Op::Link(..));
        studio.work("main", 60, is_wanted);
        let pair = ["main".to_owned(), studio.branch("main", None)];
        let mut base = flat(&studio.tree("main"));
        for _ in 0..8 {
            let (target, source) = if rng.one_in(3) {
                (&pair[1], &pair[0])
            } else {
                (&pair[0], &pair[1])
            };
            let steps = [rng.pick(&[0, 3, 12]), rng.pick(&[3, 12, 30])];
            for (branch, steps) in [target, source].iter().zip(steps) {
                studio.work(branch, steps, is_wanted);
            }
            if rng.one_in(3) {
                world.advance(Duration::from_secs(30_000));
                studio
                    .volume
                    .writer()
                    .unwrap()
                    .collect(&mut |_, _| {})
                    .unwrap();
            }
            let ours = studio.tree(target);
            let theirs = studio.tree(source);
            let (outcome, notes) = studio.merge(target, source, None).unwrap();
            let expected = merged_by_path(&base, &flat(&ours), &flat(&theirs)).filter(|_| is_plain);
            if outcome.conflicts == 0 {
                assert!(
                    expected.is_none_or(|expected| expected == flat(&studio.tree(target))),
                    "{base:?}\n{ours:?}\n{theirs:?}"
                );
            } else {
                assert_eq!(expected, None, "{notes:?}");
                assert_eq!(studio.tree(target), ours, "a conflict changes nothing");
                let settled = |prefer| {
                    studio
                        .merge(target, source, Some(prefer))
                        .unwrap()
                        .0
                        .conflicts
                        == 0
                };
                assert!(
                    settled(rng.pick(&[Prefer::Ours, Prefer::Theirs])) || settled(Prefer::Ours)
                );
            }
            let result = studio.tree(target);
            let again = studio.merge(target, source, None).unwrap().0;
            assert_eq!(
                (again.conflicts, again.change, studio.tree(source)),
                (0, None, theirs.clone())
            );
            studio.bench(target).learn(&world);
            base = flat(&theirs);
            if rng.one_in(2) {
                // The other side has changed nothing since, so it takes everything.
                let (outcome, notes) = studio.merge(source, target, None).unwrap();
                assert_eq!(
                    (outcome.conflicts, flat(&studio.tree(source))),
                    (0, flat(&result)),
                    "{notes:?}\n{theirs:?}"
                );
                studio.bench(source).learn(&world);
                base = flat(&result);
            }
        }
        studio.verify();
    });
}

#[test]
fn a_deleted_branch_stays_gone() {
    let mut studio = studio(1);
    let branch = studio.branch("main", None);
    studio.bench(&branch).driver.save("/early", b"1").unwrap();
    studio.bench(&branch).learn(&World::new(1, 1, 1));
    let snapshot = studio.snapshot(&branch);
    let driver = &mut studio.bench(&branch).driver;
    driver.save("/late", b"2").unwrap();
    let moment = String::from_utf8(driver.read("/late@@stat").unwrap()).unwrap();
    let late = format!(
        "{}.1",
        moment
            .lines()
            .last()
            .unwrap()
            .trim_start_matches("moment: ")
    );
    // Its mount ends with a deleted file still open.
    for op in [
        Op::Open {
            handle: 0,
            path: "/open".into(),
            truncate: false,
        },
        Op::Unlink("/open".into()),
    ]
    .iter()
    {
        driver.apply(op).unwrap();
    }
    studio.merge("main", &branch, None).unwrap();
    assert_eq!(studio.tree_at("main", &late).unwrap().len(), 2);
    studio.branches.remove(&branch);
    studio
        .volume
        .writer()
        .unwrap()
        .delete_branch(&branch, Authority::Passphrase)
        .unwrap();
    studio
        .volume
        .writer()
        .unwrap()
        .collect(&mut |_, _| {})
        .unwrap();
    studio.branch("main", Some(&snapshot));
    assert_eq!(studio.tree_at("main", &late), Err(annal_fs::Errno::NOENT));
    studio.volume.close().unwrap();
    assert_eq!(
        studio.world.mount().driver.list("").unwrap(),
        ["early", "late"]
    );
}
