//! Everyday work. Writes are timed until the disk is synced, and reads follow a remount.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::shell::{seconds, sh};
use crate::systems::{Instance, System};
use crate::table::Table;
use crate::{Options, Result};

pub const GIB: usize = 1 << 30;
pub const PAGE: usize = 4096;
const RANDOM_PAGES: usize = 5000;
const LOCKED: &str = "under a volume-wide lock (%)";

/// What the workloads read.
pub struct Inputs {
    /// Holds `tree.tar`, `commits.sql`, a git repository `origin` of the tree, and a C project
    /// `project.tar`.
    pub folder: tempfile::TempDir,
    pub noise: Vec<u8>,
}

pub struct Workload {
    pub name: &'static str,
    /// The workload that makes what this one needs.
    after: Option<&'static str>,
    timing: Timing,
    run: fn(&Path, &Inputs) -> Result<()>,
}

#[derive(PartialEq, Eq)]
enum Timing {
    /// Until the disk is synced.
    Writing,
    Reading,
    /// With nothing of the disk in the kernel's cache.
    ColdReading,
}

fn script(root: &Path, inputs: &Inputs, script: &str) -> Result<()> {
    sh(root, script, &[inputs.folder.path()]).map(drop)
}

const UNTAR: &str = "untar";
const WRITE: &str = "write 1 GiB of noise";
pub const WORKLOADS: [Workload; 13] = [
    Workload {
        name: UNTAR,
        after: None,
        timing: Timing::Writing,
        run: |root, inputs| script(root, inputs, "mkdir tree; tar -xf $1/tree.tar -C tree"),
    },
    Workload {
        name: "`ls -lR`",
        after: Some(UNTAR),
        timing: Timing::Reading,
        run: |root, inputs| script(root, inputs, "ls -lR tree >/dev/null"),
    },
    Workload {
        name: "read the tree",
        after: Some(UNTAR),
        timing: Timing::Reading,
        run: |root, _| read_tree(&root.join("tree"), &mut vec![0; 128 << 10]),
    },
    Workload {
        name: "`rm -rf`",
        after: Some(UNTAR),
        timing: Timing::Writing,
        run: |root, inputs| script(root, inputs, "rm -rf tree"),
    },
    Workload {
        name: WRITE,
        after: None,
        timing: Timing::Writing,
        run: |root, inputs| write_file(&root.join("big"), &inputs.noise),
    },
    Workload {
        name: "read it",
        after: Some(WRITE),
        timing: Timing::Reading,
        run: |root, _| read_file(&root.join("big"), &mut vec![0; 1 << 20]),
    },
    Workload {
        name: "5,000 random 4 KiB reads",
        after: Some(WRITE),
        timing: Timing::Reading,
        run: |root, inputs| random_reads(root, inputs, 1),
    },
    Workload {
        name: "the same by 4 readers, from a cold disk",
        after: Some(WRITE),
        timing: Timing::ColdReading,
        run: |root, inputs| random_reads(root, inputs, 4),
    },
    Workload {
        name: "5,000 random 4 KiB writes",
        after: Some(WRITE),
        timing: Timing::Writing,
        run: random_writes,
    },
    Workload {
        name: "1,000 SQLite commits",
        after: None,
        timing: Timing::Writing,
        run: |root, inputs| script(root, inputs, "sqlite3 db <$1/commits.sql"),
    },
    Workload {
        name: "`git clone` and `git status`",
        after: None,
        timing: Timing::Writing,
        run: |root, inputs| {
            script(
                root,
                inputs,
                "git clone -q --no-hardlinks $1/origin clone; git -C clone status -s",
            )
        },
    },
    Workload {
        name: "build 200 C files",
        after: None,
        timing: Timing::Writing,
        run: |root, inputs| {
            script(
                root,
                inputs,
                "tar -xf $1/project.tar; make -s -j2 -C project",
            )
        },
    },
    Workload {
        name: "8 writers, 500 `fsync`s each",
        after: None,
        timing: Timing::Writing,
        run: syncing_writers,
    },
];

const PREPARE: &str = r#"
tar -cf tree.tar -C "$1" .
{ echo 'create table t(id integer primary key, text);'; seq -f "insert into t(text) values('row %g');" 1000; } >commits.sql
mkdir origin; tar -xf tree.tar -C origin --no-same-owner; git -C origin init -q; git -C origin add -Af
git -C origin -c user.name=bench -c user.email=bench@example.invalid -c gc.auto=0 commit -qm tree; git -C origin gc -q
mkdir project; echo 'int main(void) { return 0; }' >project/main.c
for n in $(seq 200); do printf '#include <stdio.h>\nint f%d(int x) { return printf("%%d", x * %d); }\n' $n $n >project/f$n.c; done
printf 'main: $(patsubst %%.c,%%.o,$(wildcard *.c))\n' >project/Makefile; tar -cf project.tar project
"#;

pub fn noise(bytes: usize, seed: u64) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut noise);
    noise
}

impl Workload {
    pub fn perform(&self, instance: &Instance, inputs: &Inputs) -> Result<()> {
        (self.run)(&instance.root(), inputs)?;
        if self.timing == Timing::Writing {
            instance.sync()
        } else {
            Ok(())
        }
    }
}

impl Inputs {
    pub fn prepare(options: &Options) -> Result<Self> {
        let folder = tempfile::TempDir::with_prefix_in("annal-bench-", &options.scratch)?;
        sh(folder.path(), PREPARE, &[&options.tree.canonicalize()?])?;
        Ok(Self {
            folder,
            noise: noise(GIB, 1),
        })
    }
}

pub fn run(options: &Options, chart: Option<&Path>) -> Result<()> {
    let inputs = Inputs::prepare(options)?;
    let mut table = Table::default();
    let asked = |workload: &&Workload| options.wants(workload.name);
    let needed = |workload: &&Workload| {
        asked(workload)
            || WORKLOADS
                .iter()
                .filter(asked)
                .any(|later| later.after == Some(workload.name))
    };
    let systems = System::all(options);
    let mut shares = Table::default();
    let mut peak_bytes = 0;
    for system in (0..options.rounds).flat_map(|_| &systems) {
        let mut instance = Instance::new(system, &options.scratch)?;
        for workload in WORKLOADS.iter().filter(needed) {
            instance.remount()?;
            if workload.timing == Timing::ColdReading {
                instance.empty_disk_cache()?;
            }
            let locked = instance.locked_seconds()?;
            let took = seconds(|| workload.perform(&instance, &inputs))?;
            table.add(workload.name, system.name, took);
            if let Some((before, after)) = locked.zip(instance.locked_seconds()?) {
                shares.add(workload.name, LOCKED, (after - before) / took * 100.0);
            }
        }
        instance.measure_memory()?;
        if system.program.is_none() {
            peak_bytes = peak_bytes.max(instance.peak_bytes);
        }
    }
    beside_peers(&table);
    // Amdahl's law.
    shares.print("", "speed on 32 cores ÷ one (arithmetic)", |row| {
        let share = shares.median(row, LOCKED)? / 100.0;
        Some(1.0 / (share + (1.0 - share) / 32.0))
    });
    println!("\nannal's peak memory: {} MiB", peak_bytes >> 20);
    match chart {
        Some(path) => Ok(std::fs::write(path, crate::chart::draw(&table))?),
        None => Ok(()),
    }
}

pub fn beside_peers(table: &Table) {
    table.print("Seconds", "faster peer ÷ annal", |row| {
        let peers = ["gocryptfs", "securefs"]
            .iter()
            .filter_map(|peer| table.median(row, peer));
        Some(peers.min_by(f64::total_cmp)? / table.median(row, "annal")?)
    });
}

pub fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = File::create(path)?;
    Ok(bytes
        .chunks(1 << 20)
        .try_for_each(|chunk| file.write_all(chunk))?)
}

pub fn read_file(path: &Path, buffer: &mut [u8]) -> Result<()> {
    let mut file = File::open(path)?;
    while file.read(buffer)? > 0 {}
    Ok(())
}

pub fn read_tree(folder: &Path, buffer: &mut [u8]) -> Result<()> {
    for entry in std::fs::read_dir(folder)?.collect::<std::io::Result<Vec<_>>>()? {
        match entry.file_type()? {
            kind if kind.is_dir() => read_tree(&entry.path(), buffer)?,
            kind if kind.is_file() => read_file(&entry.path(), buffer)?,
            _ => {}
        }
    }
    Ok(())
}

fn random_offsets(seed: u64) -> impl Iterator<Item = usize> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..RANDOM_PAGES).map(move |_| random.usize(..GIB / PAGE) * PAGE)
}

fn random_reads(root: &Path, inputs: &Inputs, readers: usize) -> Result<()> {
    in_parallel(readers, |reader| {
        let file = File::open(root.join("big"))?;
        let mut page = [0; PAGE];
        for offset in random_offsets(2).skip(reader).step_by(readers) {
            file.read_exact_at(&mut page, offset as u64)?;
            if page != inputs.noise[offset..offset + PAGE] {
                return Err(std::io::Error::other("a read returned the wrong bytes"));
            }
        }
        Ok(())
    })
}

/// Runs `work` on this many threads, each with its number.
pub fn in_parallel(
    threads: usize,
    work: impl Fn(usize) -> std::io::Result<()> + Sync,
) -> Result<()> {
    let work = &work;
    std::thread::scope(|scope| {
        let running: Vec<_> = (0..threads)
            .map(|number| scope.spawn(move || work(number)))
            .collect();
        for thread in running {
            thread.join().expect("it does not panic")?;
        }
        Ok(())
    })
}

fn random_writes(root: &Path, inputs: &Inputs) -> Result<()> {
    let file = File::options().write(true).open(root.join("big"))?;
    let mut pages = random_offsets(3).zip(random_offsets(4));
    Ok(pages.try_for_each(|(to, from)| {
        file.write_all_at(&inputs.noise[from..from + PAGE], to as u64)
    })?)
}

fn syncing_writers(root: &Path, inputs: &Inputs) -> Result<()> {
    let write = |writer: usize| {
        let mut file = File::create(root.join(format!("log{writer}")))?;
        inputs
            .noise
            .chunks(PAGE)
            .skip(500 * writer)
            .take(500)
            .try_for_each(|page| file.write_all(page).and_then(|()| file.sync_data()))
    };
    in_parallel(8, write)
}
