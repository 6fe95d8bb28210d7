//! What a search goes through, and what a watcher is told, against the model.

use annal_volume::Authority;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use annal_fs::Kind;
use annal_sim::{Driver, Model, Script, World, for_seeds};
use annal_volume::{ChangeKind, FolderChange, Span, Text, Verdict};

fn string(bytes: &[u8]) -> String {
    String::from_utf8(bytes.to_vec()).unwrap()
}

/// Long holes are shortened.
fn without_zeros(bytes: &[u8]) -> Vec<u8> {
    bytes
        .chunk_by(|a, b| *a == 0 && *b == 0)
        .map(|run| run[0])
        .collect()
}

fn content(text: Text, known: &mut BTreeMap<u128, Vec<u8>>) -> Vec<u8> {
    let text = Arc::new(text);
    let read = |piece: annal_volume::Piece| {
        let mut bytes = vec![0; piece.bytes];
        text.read(piece, &mut bytes).unwrap();
        assert!(*known.entry(piece.identity).or_insert_with(|| bytes.clone()) == bytes);
        bytes
    };
    text.pieces().map(Result::unwrap).flat_map(read).collect()
}

#[test]
fn a_search_meets_each_name_and_each_version() {
    for_seeds(30, |seed| {
        let world = World::new(seed, 1, 1);
        let mut process = world.mount();
        let mut model = Model::default();
        let thins = seed % 3 == 2;
        let mut script = if seed % 20 == 0 {
            Script::new(&world.rng).with_large_files()
        } else {
            Script::new(&world.rng)
        };
        let mut held = BTreeSet::new();
        for step in 0..200 {
            let op = script.next(&model);
            model.now = world.elapsed();
            assert_eq!(process.driver.apply(&op), model.apply(&op));
            world.moment();
            held.extend(model.paths().into_iter().map(|(path, _)| path));
            if thins && step % 70 == 0 {
                process
                    .driver
                    .files
                    .tools()
                    .create_snapshot(&format!("kept-{step}"))
                    .unwrap();
            }
        }
        process.driver.close_all();
        model.close_all();
        if thins {
            process
                .volume
                .writer()
                .unwrap()
                .set_policy("all:4s".parse().unwrap(), Authority::Passphrase)
                .unwrap();
            world.idle(&process, 70);
            process
                .volume
                .writer()
                .unwrap()
                .collect(&mut |_, _| {})
                .unwrap();
        }
        let driver = &process.driver;
        let mut known = BTreeMap::new();
        let mut digests = Vec::new();
        let mut names = BTreeSet::new();
        let accept = &mut |text: Text| {
            let path = string(&text.info.path);
            assert!(
                without_zeros(&content(text, &mut known))
                    == without_zeros(&driver.read(&path).unwrap()),
                "{path}"
            );
            digests.push((path.replace("@@all", ""), driver.digest(&path).unwrap()));
            true
        };
        driver
            .files
            .names()
            .texts_ever(&driver.caller, b"", &Span::default(), accept)
            .unwrap();
        let accept = &mut |path: Vec<u8>, is_gone| {
            driver.at(&string(&path), |_| Ok(())).unwrap();
            names.insert((
                string(&path)
                    .replace("@@all", "")
                    .split("@@")
                    .next()
                    .unwrap()
                    .to_owned(),
                is_gone,
            ));
            true
        };
        driver
            .files
            .names()
            .find_ever(&driver.caller, b"", &|_| true, accept)
            .unwrap();
        let mut present = BTreeSet::new();
        let versions = model.versions();
        driver
            .files
            .names()
            .find(
                &driver.caller,
                b"",
                &mut |_, _, _| Verdict::Take,
                &mut |path| present.insert(string(&path)),
            )
            .unwrap();
        assert_eq!(
            present,
            model
                .paths()
                .into_iter()
                .map(|(path, _)| path)
                .filter(|path| !path.is_empty())
                .collect()
        );
        if !thins {
            // A path that has never existed can still continue another's history, which is met
            // under that one.
            let ever = versions.iter().filter(|(path, _)| {
                !path.is_empty()
                    && (held.contains(*path) || names.contains(&((*path).clone(), true)))
            });
            assert_eq!(
                names,
                ever.clone()
                    .map(|(path, _)| (path.clone(), !present.contains(path)))
                    .collect()
            );
            let numbered = ever.flat_map(|(path, versions)| {
                (1..)
                    .zip(versions)
                    .map(move |(number, digest)| (format!("{path}@@v{number}"), *digest))
            });
            assert_eq!(
                BTreeMap::from_iter(digests),
                numbered
                    .filter(|(_, (kind, _))| *kind == Kind::File)
                    .collect()
            );
        }
    });
}

/// The names below a folder, as a watcher who is stopped and started again comes to know them.
#[derive(Default)]
struct Mirror {
    names: BTreeSet<String>,
    cursor: Option<String>,
}

impl Mirror {
    fn hear(
        &mut self,
        FolderChange {
            kind, path, from, ..
        }: FolderChange,
    ) {
        let path = string(&path);
        let from = from.map(|from| string(&from));
        let mut take = |top: &str| {
            let below = self.names.extract_if(.., |name| {
                name == top || name.starts_with(&format!("{top}/"))
            });
            below
                .map(|name| name[top.len()..].to_owned())
                .collect::<Vec<_>>()
        };
        let rests = match kind {
            ChangeKind::Delete => return drop(take(&path)),
            ChangeKind::Rename => take(&from.unwrap()),
            _ => Vec::new(),
        };
        self.names.extend(
            rests
                .iter()
                .map(|rest| format!("{path}{rest}"))
                .chain([path.clone()]),
        );
    }

    fn follow(&mut self, driver: &Driver, mut left: usize) {
        let mut feed = driver
            .files
            .names()
            .feed(&driver.caller, b"", self.cursor.as_deref(), true)
            .unwrap();
        let accept = &mut |change, cursor| {
            self.hear(change);
            self.cursor = Some(cursor);
            left -= 1;
            left > 0
        };
        while feed.poll(&driver.caller, accept).unwrap() == Some(true) {}
    }
}

#[test]
fn a_watcher_misses_nothing_across_stops_and_crashes() {
    for_seeds(120, |seed| {
        let world = World::new(seed, 1, 1);
        let rng = &world.rng;
        let mut process = world.mount();
        let mut model = Model::default();
        let mut mirror = Mirror::default();
        let mut script = Script::new(rng);
        let mut snapshots = Vec::new();
        for step in 0..200 {
            let op = script.next(&model);
            assert_eq!(process.driver.apply(&op), model.apply(&op));
            world.advance(Duration::from_millis(2));
            if step % 30 == 0 {
                snapshots.push(format!("kept-{step}"));
                process
                    .driver
                    .files
                    .tools()
                    .create_snapshot(&snapshots[step / 30])
                    .unwrap();
            } else if step > 20 && rng.one_in(5) {
                mirror.follow(
                    &process.driver,
                    if mirror.cursor.is_none() {
                        usize::MAX
                    } else {
                        1 + rng.below(9)
                    },
                );
            } else if rng.one_in(25) {
                process.driver.close_all();
                let files = &process.driver.files;
                let caller = &process.driver.caller;
                let source = format!("/.@@{}", rng.pick(&snapshots));
                files
                    .tools()
                    .restore(
                        caller,
                        (files.names(), source.as_bytes()),
                        None,
                        &Default::default(),
                        &mut |_| true,
                    )
                    .unwrap();
                model = Model::learn(&process.driver).unwrap();
            } else if rng.one_in(40) {
                process.life.kill();
                world.cut_power();
                process = world.mount();
                model = Model::learn(&process.driver).unwrap();
            }
        }
        process.driver.close_all();
        mirror.follow(&process.driver, usize::MAX);
        mirror.names.insert(String::new());
        assert_eq!(
            mirror.names,
            model
                .paths()
                .into_iter()
                .map(|(path, _)| path)
                .chain([String::new()])
                .collect()
        );
    });
}
