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

/// Each has a name, a script that makes the work, one that has it done, and how often. A short one
/// is repeated, since the 99th percentile of a few hundred requests is one or two of them.
const WORKS: [(&str, &str, &str, usize); 5] = [
    ("idle", "", "sleep 3", 1),
    (
        "gc",
        "for at in $(seq 0 2 1023); do fallocate -p -o ${at}M -l 1M mnt/big; done; $ANNAL \
         retain mnt all:0s --yes",
        "$ANNAL gc mnt",
        1,
    ),
    ("scrub", "$ANNAL retain mnt default", "$ANNAL check mnt", 1),
    (
        "repair",
        "rm store/1/pack/*",
        "$ANNAL check --repair mnt",
        1,
    ),
    // This changes nothing, and makes a checkpoint.
    (
        "checkpoint",
        "cd $(mktemp -dp mnt); seq 35000 | xargs touch",
        "$ANNAL store need mnt 2",
        8,
    ),
];

/// Adds the times of reads and of `stat`s. Neither is answered by the kernel's cache.
fn probe(path: &Path, times: &mut [Vec<Duration>; 2], goes_on: impl Fn() -> bool) -> Result<()> {
    let file = File::from(rustix::fs::open(
        path,
        OFlags::DIRECT,
        rustix::fs::Mode::empty(),
    )?);
    let mut page = [0; PAGE];
    let mut rng = fastrand::Rng::with_seed(times[0].len() as u64);
    while goes_on() {
        let began = Instant::now();
        file.read_exact_at(&mut page, (rng.usize(..READ_BYTES / PAGE) * PAGE) as u64)?;
        times[0].push(began.elapsed());
        std::thread::sleep(PAUSE);
        let began = Instant::now();
        rustix::fs::statx(
            CWD,
            path,
            AtFlags::STATX_FORCE_SYNC,
            StatxFlags::BASIC_STATS,
        )?;
        times[1].push(began.elapsed());
        std::thread::sleep(PAUSE);
    }
    Ok(())
}

fn ninety_ninth_micros(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times
        .get(times.len() * 99 / 100)
        .map_or(f64::NAN, |time| time.as_secs_f64() * 1e6)
}

pub fn run(options: &Options) -> Result<()> {
    let big = noise(GIB, 1);
    let small = noise(READ_BYTES, 2);
    let mut table = Table::default();
    for _ in 0..options.rounds {
        let mut instance = Instance::new(
            &System::annal("annal", "store/0 store/1 store/2"),
            &options.scratch,
        )?;
        write_file(&instance.root().join("big"), &big)?;
        write_file(&instance.root().join("small"), &small)?;
        instance.remount()?;
        for (name, prepare, work, repeats) in WORKS {
            let mut times = Default::default();
            let mut took = 0.0;
            for _ in 0..repeats {
                instance.sh(prepare)?;
                instance.sync()?;
                let began = Instant::now();
                std::thread::scope(|scope| {
                    let worker = scope.spawn(|| {
                        // Starting the command is not the volume's work, which the daemon does.
                        rustix::process::setpriority_process(None, 19)
                            .map_err(|error| error.to_string())?;
                        instance.sh(work).map_err(|error| error.to_string())
                    });
                    let latencies = probe(&instance.root().join("small"), &mut times, || {
                        !worker.is_finished()
                    });
                    worker.join().expect("it does not panic")?;
                    latencies
                })?;
                took += began.elapsed().as_secs_f64();
            }
            let [read, stat] = times.map(ninety_ninth_micros);
            table.add(name, "read (µs)", read);
            table.add(name, "stat (µs)", stat);
            table.add(name, "took (s)", took / repeats as f64);
        }
    }
    let ratio =
        |row: &str, column| Some(table.median(row, column)? / table.median("idle", column)?);
    table.print("99th percentile during", "worse ÷ idle", |row| {
        Some(ratio(row, "read (µs)")?.max(ratio(row, "stat (µs)")?))
    });
    Ok(())
}
