//! How long small requests take while the volume has work of its own.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, CWD, OFlags, StatxFlags};

use crate::systems::{Instance, System};
use crate::table::Table;
use crate::workloads::{GIB, noise, write_file};
use crate::{Options, Result};

const PAGE: usize = 4096;
const READ_BYTES: usize = GIB / 8;
/// Between two requests, as in a program that does something with each.
const PAUSE: Duration = Duration::from_micros(200);

/// Each has a name, a script that makes the work, and one that has it done.
const WORKS: [(&str, &str, &str); 5] = [
    ("idle", "", "sleep 3"),
    (
        "gc",
        "for at in $(seq 0 2 1023); do fallocate -p -o ${at}M -l 1M mnt/big; done; $ANNAL retain mnt all:0s --yes",
        "$ANNAL gc mnt",
    ),
    ("scrub", "$ANNAL retain mnt default", "$ANNAL check mnt"),
    ("repair", "rm store/1/pack/*", "$ANNAL check --repair mnt"),
    // This changes nothing, and makes a checkpoint.
    ("checkpoint", "mkdir mnt/many; cd mnt/many; seq 35000 | xargs touch", "$ANNAL store need mnt 2"),
];

/// The 99th percentiles of a read and of a `stat`, in microseconds. Neither is answered by the kernel's cache.
fn probe(path: &Path, goes_on: impl Fn() -> bool) -> Result<[f64; 2]> {
    let file = File::from(rustix::fs::open(path, OFlags::DIRECT, rustix::fs::Mode::empty())?);
    let (mut times, mut page, mut rng) = ([Vec::new(), Vec::new()], [0; PAGE], fastrand::Rng::with_seed(1));
    while goes_on() {
        let began = Instant::now();
        file.read_exact_at(&mut page, (rng.usize(..READ_BYTES / PAGE) * PAGE) as u64)?;
        times[0].push(began.elapsed());
        std::thread::sleep(PAUSE);
        let began = Instant::now();
        rustix::fs::statx(CWD, path, AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS)?;
        times[1].push(began.elapsed());
        std::thread::sleep(PAUSE);
    }
    Ok(times.map(|mut times| {
        times.sort();
        times.get(times.len() * 99 / 100).map_or(f64::NAN, |time| time.as_secs_f64() * 1e6)
    }))
}

pub fn run(options: &Options) -> Result<()> {
    let (big, small, mut table) = (noise(GIB, 1), noise(READ_BYTES, 2), Table::default());
    for _ in 0..options.rounds {
        let mut instance = Instance::new(&System::annal("annal", "store/0 store/1 store/2"), &options.scratch)?;
        write_file(&instance.root().join("big"), &big)?;
        write_file(&instance.root().join("small"), &small)?;
        instance.remount()?;
        for (name, prepare, work) in WORKS {
            instance.sh(prepare)?;
            instance.sync()?;
            let began = Instant::now();
            let [read, stat] = std::thread::scope(|scope| {
                let worker = scope.spawn(|| {
                    // Starting the command is not the volume's work, which the daemon does.
                    rustix::process::setpriority_process(None, 19).map_err(|error| error.to_string())?;
                    instance.sh(work).map_err(|error| error.to_string())
                });
                let latencies = probe(&instance.root().join("small"), || !worker.is_finished());
                worker.join().expect("it does not panic")?;
                latencies
            })?;
            table.add(name, "read (µs)", read);
            table.add(name, "stat (µs)", stat);
            table.add(name, "took (s)", began.elapsed().as_secs_f64());
        }
    }
    let ratio = |row: &str, column| Some(table.median(row, column)? / table.median("idle", column)?);
    table.print("99th percentile during", "worse ÷ idle", |row| {
        Some(ratio(row, "read (µs)")?.max(ratio(row, "stat (µs)")?))
    });
    Ok(())
}
