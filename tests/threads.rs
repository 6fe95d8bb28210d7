//! Real threads on one mount, each against a model of its own folder, while commands work on the
//! volume.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::Scratch;

const WORKERS: u64 = 8;
const STEPS: usize = 250;
const SIZES: [usize; 5] = [1, 200, 4096, 9000, 150_000];

type Model = BTreeMap<String, Vec<u8>>;

fn read_all(folder: &Path) -> Model {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap());
    entries
        .map(|entry| {
            (
                entry.file_name().into_string().unwrap(),
                fs::read(entry.path()).unwrap(),
            )
        })
        .collect()
}

#[track_caller]
fn assert_holds(folder: &Path, model: &Model) {
    let found = read_all(folder);
    let sizes = |model: &Model| {
        model
            .iter()
            .map(|(name, bytes)| (name.clone(), bytes.len()))
            .collect::<Vec<_>>()
    };
    assert!(
        found == *model,
        "{}: {:?} for {:?}",
        folder.display(),
        sizes(&found),
        sizes(model)
    );
}

/// A scratch folder is for one thread, so the others get their commands from it beforehand.
struct Program {
    folder: PathBuf,
    variables: Vec<(std::ffi::OsString, std::ffi::OsString)>,
}

impl Program {
    fn of(scratch: &Scratch) -> Self {
        let command = scratch.command("annal");
        let variables = command
            .get_envs()
            .filter_map(|(name, value)| Some((name.into(), value?.into())))
            .collect();
        Self {
            folder: scratch.path(""),
            variables,
        }
    }

    #[track_caller]
    fn run(&self, words: &str) {
        let mut command = std::process::Command::new(crate::support::PROGRAM);
        let done = command
            .current_dir(&self.folder)
            .envs(self.variables.clone())
            .args(words.split(' '))
            .output();
        let done = done.unwrap();
        assert!(
            done.status.success(),
            "{words}: {}",
            String::from_utf8_lossy(&done.stderr)
        );
    }
}

struct Worker<'a> {
    program: &'a Program,
    number: u64,
    folder: PathBuf,
    rng: fastrand::Rng,
    model: Model,
    snapshots: Vec<(String, Model)>,
}

impl Worker<'_> {
    fn step(&mut self, step: usize) {
        let name = format!("f{}", self.rng.u8(..5));
        let path = self.folder.join(&name);
        let mut bytes = vec![0; SIZES[self.rng.usize(..SIZES.len())]];
        self.rng.fill(&mut bytes);
        let offset = self.rng.usize(..200_000);
        let Some(content) = self.model.get_mut(&name) else {
            fs::write(&path, &bytes).unwrap();
            self.model.insert(name, bytes);
            return;
        };
        let open = || OpenOptions::new().write(true).open(&path).unwrap();
        match self.rng.u8(..100) {
            0..30 => {
                open().write_all_at(&bytes, offset as u64).unwrap();
                content.resize(content.len().max(offset + bytes.len()), 0);
                content[offset..][..bytes.len()].copy_from_slice(&bytes);
            }
            30..40 => {
                OpenOptions::new()
                    .append(true)
                    .open(&path)
                    .unwrap()
                    .write_all(&bytes)
                    .unwrap();
                content.extend(bytes);
            }
            40..48 => {
                open().set_len(offset as u64).unwrap();
                content.resize(offset, 0);
            }
            48..56 => {
                let other = format!("f{}", self.rng.u8(..5));
                fs::rename(&path, self.folder.join(&other)).unwrap();
                let content = self.model.remove(&name).unwrap();
                self.model.insert(other, content);
            }
            56..60 => {
                fs::remove_file(&path).unwrap();
                self.model.remove(&name);
            }
            60..68 => File::open(&path).unwrap().sync_all().unwrap(),
            68..82 => self.replace_shared(bytes.len()),
            82..95 => assert!(fs::read(&path).unwrap() == *content, "{}", path.display()),
            95..97 => {
                let snapshot = format!("s{}-{step}", self.number);
                self.program.run(&format!("snapshot create mnt {snapshot}"));
                self.snapshots.push((snapshot, self.model.clone()));
            }
            _ => self.restore(),
        }
    }

    /// Every worker replaces one name, which must always be there, and whole.
    fn replace_shared(&mut self, size: usize) {
        let top = self.folder.parent().unwrap();
        let temporary = top.join(format!("temporary-{}", self.number));
        fs::write(&temporary, vec![self.number as u8; size]).unwrap();
        fs::rename(temporary, top.join("shared")).unwrap();
        let found = fs::read(top.join("shared")).unwrap();
        assert!(SIZES.contains(&found.len()) && found.iter().all(|byte| *byte == found[0]));
    }

    fn restore(&mut self) {
        let Some((snapshot, model)) = self.rng.choice(&self.snapshots).cloned() else {
            return;
        };
        self.program
            .run(&format!("restore mnt/w{}@@{snapshot}", self.number));
        assert_holds(&self.folder, &model);
        self.model = model;
    }
}

#[test]
fn threads_agree_with_their_models_beside_restores_collections_and_forgets() {
    let scratch = Scratch::new();
    scratch.sh("annal mount --create store mnt --memory 128MiB; annal retain mnt all:2s --yes");
    let program = Program::of(&scratch);
    let is_over = AtomicBool::new(false);
    let workers: Vec<Worker> = std::thread::scope(|scope| {
        let upkeep = scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                fs::write(program.folder.join("mnt/secret"), [7; 5000]).unwrap();
                program.run("gc mnt");
                program.run("forget mnt/secret --yes");
            }
        });
        let start = |number| {
            let folder = program.folder.join(format!("mnt/w{number}"));
            let rng = fastrand::Rng::with_seed(number);
            let mut worker = Worker {
                program: &program,
                number,
                folder,
                rng,
                model: Model::new(),
                snapshots: vec![],
            };
            scope.spawn(move || {
                fs::create_dir(&worker.folder).unwrap();
                for step in 0..STEPS {
                    worker.step(step);
                }
                worker
            })
        };
        let threads: Vec<_> = (0..WORKERS).map(start).collect();
        let ended: Vec<_> = threads.into_iter().map(|thread| thread.join()).collect();
        is_over.store(true, Ordering::Relaxed);
        upkeep.join().unwrap();
        ended.into_iter().map(Result::unwrap).collect()
    });
    scratch.sh("sync mnt; crash mnt; rm -r state; annal mount store mnt; annal check mnt");
    for worker in workers {
        assert_holds(&worker.folder, &worker.model);
        for (snapshot, model) in &worker.snapshots {
            assert_holds(
                &scratch.path(format!("mnt/w{}@@{snapshot}", worker.number)),
                model,
            );
        }
    }
}
