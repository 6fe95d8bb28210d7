//! Whether costs stay flat as a volume, a folder or a history grows. Each figure is beside that of
//! a small one.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::shell::seconds;
use crate::systems::{Instance, System};
use crate::table::Table;
use crate::workloads::{GIB, noise};
use crate::{Options, Result};

/// How many entries each figure is taken over.
const SAMPLE: usize = 20_000;
const FILES_PER_FOLDER: usize = 1000;
const COLUMNS: [&str; 2] = ["small", "large"];

fn micros_each(count: usize, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    Ok(seconds(work)? * 1e6 / count as f64)
}

fn list(folder: &Path) -> Result<usize> {
    Ok(fs::read_dir(folder)?.try_fold(0, |count, entry| entry.map(|_| count + 1))?)
}

struct Growth<'a> {
    instance: &'a mut Instance,
    /// How many files share a folder.
    per_folder: usize,
    top: &'static str,
}

impl Growth<'_> {
    fn path(&self, file: usize) -> PathBuf {
        self.instance.root().join(format!(
            "{}{}/file-{file}",
            self.top,
            file / self.per_folder
        ))
    }

    fn create(&self, files: Range<usize>) -> Result<()> {
        for file in files {
            if file % self.per_folder == 0 {
                fs::create_dir(self.path(file).parent().expect("it has a folder"))?;
            }
            File::create(self.path(file))?;
        }
        self.instance.sync()
    }

    /// Grows from `from` files to `to`, and measures at the end. Creating is timed over the last
    /// half.
    fn measure(
        &mut self,
        table: &mut Table,
        (row, column): (&str, &str),
        from: usize,
        to: usize,
        rounds: usize,
    ) -> Result<()> {
        self.create(from..to / 2)?;
        table.add(
            &format!("create, {row} (µs)"),
            column,
            micros_each(to / 2, || self.create(to / 2..to))?,
        );
        let rng = &mut fastrand::Rng::with_seed(1);
        for _ in 0..rounds {
            self.instance.remount()?;
            let start = rng.usize(..=to - SAMPLE);
            let mut files = rng.choose_multiple(
                if self.per_folder > to {
                    0..to
                } else {
                    start..start + SAMPLE
                },
                SAMPLE,
            );
            rng.shuffle(&mut files);
            let lookup = micros_each(SAMPLE, || {
                files
                    .iter()
                    .try_for_each(|file| Ok(fs::metadata(self.path(*file)).map(drop)?))
            })?;
            table.add(&format!("lookup, {row} (µs)"), column, lookup);
            self.instance.remount()?;
            let mut folders = (start..start + SAMPLE).step_by(self.per_folder);
            let mut listed = 0;
            let time = seconds(|| {
                folders.try_for_each(|file| {
                    list(self.path(file).parent().expect("it has a folder"))
                        .map(|count| listed += count)
                })
            })?;
            table.add(
                &format!("list, {row} (µs)"),
                column,
                time * 1e6 / listed as f64,
            );
        }
        Ok(())
    }
}

pub fn run(options: &Options, files: usize, large_gib: usize) -> Result<()> {
    let mut instance = Instance::new(&System::annal("annal", "store"), &options.scratch)?;
    let mut table = Table::default();
    let mut single = Table::default();
    let mut tree = Growth {
        instance: &mut instance,
        per_folder: FILES_PER_FOLDER,
        top: "tree",
    };
    let row = format!("{} and {files} files", files / 10);
    tree.measure(
        &mut table,
        (&row, COLUMNS[0]),
        0,
        files / 10,
        options.rounds,
    )?;
    tree.measure(
        &mut table,
        (&row, COLUMNS[1]),
        files / 10,
        files,
        options.rounds,
    )?;
    time_mounts(&mut instance, &mut single)?;

    let mut wide = Growth {
        instance: &mut instance,
        per_folder: usize::MAX,
        top: "wide",
    };
    let row = format!("one folder of {} and {}", files / 20, files / 2);
    wide.measure(
        &mut table,
        (&row, COLUMNS[0]),
        0,
        files / 20,
        options.rounds,
    )?;
    wide.measure(
        &mut table,
        (&row, COLUMNS[1]),
        files / 20,
        files / 2,
        options.rounds,
    )?;
    for file in 0..files / 2 {
        fs::remove_file(wide.path(file))?;
    }
    time_worn(&mut instance, &mut table, files, options.rounds)?;

    fill_memory(&mut instance, large_gib)?;
    single.add(
        "peak memory (MiB)",
        "annal",
        (instance.peak_bytes >> 20) as f64,
    );
    watch_idle(&instance, &mut single)?;
    table.print("", "large ÷ small", |row| {
        Some(table.median(row, COLUMNS[1])? / table.median(row, COLUMNS[0])?)
    });
    single.print("", "", |_| None);
    Ok(())
}

/// Each includes Argon2, and a first look at the files.
fn time_mounts(instance: &mut Instance, table: &mut Table) -> Result<()> {
    let mount = format!("{}; ls mnt/tree0 >/dev/null", instance.system.mount);
    instance.unmount()?;
    table.add(
        "mount after an unmount (s)",
        "annal",
        seconds(|| instance.sh(&mount).map(drop))?,
    );
    instance.sh("mkdir mnt/last; cd mnt/last; seq 30000 | xargs touch; sync .")?;
    instance.measure_memory()?;
    instance.sh(&format!(
        "kill -9 {0}; while [ -e /proc/{0}/fd/0 ]; do sleep 0.02; done",
        instance.pid()?
    ))?;
    table.add(
        "mount after a kill (s)",
        "annal",
        seconds(|| instance.sh(&mount).map(drop))?,
    );
    instance.unmount()?;
    instance.sh("rm -r state")?;
    table.add(
        "mount with no state directory (s)",
        "annal",
        seconds(|| instance.sh(&mount).map(drop))?,
    );
    Ok(())
}

/// A file with many versions and a folder that has been emptied, beside new ones.
fn time_worn(
    instance: &mut Instance,
    table: &mut Table,
    files: usize,
    rounds: usize,
) -> Result<()> {
    let root = instance.root();
    let versions = files / 20;
    let uses = 2000;
    for version in 0..versions {
        fs::write(root.join("old"), version.to_string())?;
    }
    for round in 0..rounds {
        let file = root.join(format!("new{round}"));
        let folder = root.join(format!("fresh{round}"));
        fs::create_dir(&folder)?;
        instance.remount()?;
        for (column, file, folder) in [
            (COLUMNS[0], file, folder),
            (COLUMNS[1], root.join("old"), root.join("wide0")),
        ] {
            let save = |_| {
                Ok(fs::write(&file, "text")
                    .and_then(|()| fs::read(&file))
                    .map(drop)?)
            };
            table.add(
                &format!("save and read, new and after {versions} versions (µs)"),
                column,
                micros_each(uses, || (0..uses).try_for_each(save))?,
            );
            let churn = |number: usize| {
                let path = folder.join(format!("{round}-{number}"));
                File::create(&path)?;
                list(&folder)?;
                Ok(fs::remove_file(&path)?)
            };
            table.add(
                &format!(
                    "create, list and delete, new and after {} deletions (µs)",
                    files / 2
                ),
                column,
                micros_each(uses, || (0..uses).try_for_each(churn))?,
            );
        }
    }
    Ok(())
}

/// Writes and reads a large file, and walks forty snapshots.
fn fill_memory(instance: &mut Instance, large_gib: usize) -> Result<()> {
    let mut block = noise(GIB / 16, 1);
    let path = instance.root().join("large");
    let mut file = File::create(&path)?;
    for number in 0..large_gib as u64 * 16 {
        // No chunk may repeat.
        for page in block.chunks_mut(4096) {
            page[..8].copy_from_slice(&number.to_le_bytes());
        }
        file.write_all(&block)?;
    }
    drop(file);
    let mut file = File::open(&path)?;
    while file.read(&mut block)? > 0 {}
    drop(file);
    instance.sh(
        "for n in $(seq 40); do touch mnt/tree0/$n; $ANNAL snapshot create mnt s${n}x; done; \
         find mnt/.@@s{1..40}x/tree? -ls >/dev/null",
    )?;
    instance.measure_memory()
}

fn watch_idle(instance: &Instance, table: &mut Table) -> Result<()> {
    let script = format!(
        "awk '{{ print $14 + $15 }}' /proc/{}/stat; find store state -type f -printf '%p %s \
         %T@\\n' | sort",
        instance.pid()?
    );
    std::thread::sleep(Duration::from_secs(15));
    let before = instance.sh(&script)?;
    std::thread::sleep(Duration::from_secs(30));
    let after = instance.sh(&script)?;
    let ticks = |text: &str| text.lines().next().unwrap_or_default().parse::<f64>();
    table.add(
        "idle for 30 s: processor time (ms)",
        "annal",
        (ticks(&after)? - ticks(&before)?) * 10.0,
    );
    table.add(
        "idle for 30 s: files written",
        "annal",
        after
            .lines()
            .skip(1)
            .filter(|file| !before.contains(file))
            .count() as f64,
    );
    Ok(())
}
