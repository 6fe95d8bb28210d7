//! What a large copy costs a program that saves beside it.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::shell::seconds;
use crate::systems::{Instance, System};
use crate::table::Table;
use crate::workloads::{GIB, noise, write_file};
use crate::{Options, Result, relay, stores};

const BETWEEN_SAVES: Duration = Duration::from_millis(10);
const SLOW_LINK: relay::Link = relay::Link {
    round_trip: Duration::from_millis(30),
    bits_per_second: Some(20_000_000),
};
/// How long saves go on over the slow link, and then changes that are not synced.
const SLOW_PHASE: Duration = Duration::from_secs(10);

pub fn run(options: &Options) -> Result<()> {
    let noise = noise(GIB, 1);
    let mut table = Table::default();
    let mut systems = System::peers()[1..].to_vec();
    systems.extend(System::baseline(options));
    systems.push(System::annal("annal", "store"));
    options.choose(&mut systems);
    for system in (0..options.rounds).flat_map(|_| &systems) {
        if options.wants("disk") {
            on_a_disk(
                &Instance::new(system, &options.scratch)?,
                &noise,
                &mut table,
            )?;
        }
        if options.wants("S3") && system.is_annal() {
            over_a_slow_link(options, system, &noise, &mut table)?;
        }
    }
    table.print("", "gocryptfs ÷ annal", |row| {
        Some(table.median(row, "gocryptfs")? / table.median(row, "annal")?)
    });
    Ok(())
}

/// Saves 4 KiB again and again. Returns the seconds that each took, in ascending order.
fn save_until(root: &Path, noise: &[u8], is_over: impl Fn() -> bool) -> Result<Vec<f64>> {
    let mut file = File::create(root.join("notes"))?;
    let mut times = Vec::new();
    for page in noise.rchunks(4096) {
        std::thread::sleep(BETWEEN_SAVES);
        times.push(seconds(|| {
            Ok(file.write_all(page).and_then(|()| file.sync_data())?)
        })?);
        if is_over() {
            break;
        }
    }
    times.sort_by(f64::total_cmp);
    Ok(times)
}

fn on_a_disk(instance: &Instance, noise: &[u8], table: &mut Table) -> Result<()> {
    let root = instance.root();
    let name = instance.system.name;
    let copy = || write_file(&root.join("big"), noise).and_then(|()| instance.sync());
    instance.sync()?;
    std::thread::scope(|scope| {
        let copying = scope.spawn(|| seconds(copy).map_err(|error| error.to_string()));
        let times = save_until(&root, noise, || copying.is_finished())?;
        table.add(
            "disk: the median save (ms)",
            name,
            times[times.len() / 2] * 1000.0,
        );
        let copied = copying.join().expect("it does not panic")?;
        table.add("disk: the copy of 1 GiB (s)", name, copied);
        Ok(())
    })
}

fn over_a_slow_link(
    options: &Options,
    system: &System,
    noise: &[u8],
    table: &mut Table,
) -> Result<()> {
    let folder = tempfile::TempDir::with_prefix_in("annal-bench-", &options.scratch)?;
    let (_minio, endpoint) = stores::start_minio(folder.path())?;
    let (_, port) = endpoint.rsplit_once(':').ok_or("MinIO has no port")?;
    let port = relay::start(port.parse()?, SLOW_LINK)?;
    let store = format!("s3://bucket/volume?endpoint=http://127.0.0.1:{port}");
    let system = System {
        program: system.program.clone(),
        ..System::annal(system.name, &store)
    };
    let instance = Instance::new(&system, &options.scratch)?;
    let root = instance.root();
    let kill = format!("kill -KILL {}", instance.pid()?);
    let start = Instant::now();
    let (times, killed) = std::thread::scope(|scope| -> Result<_> {
        // The kill ends it.
        scope.spawn(|| _ = write_file(&root.join("big"), noise));
        let times = save_until(&root, noise, || start.elapsed() > SLOW_PHASE);
        let logged = log_the_time(&root.join("log"), start);
        let killed = start.elapsed().as_secs_f64();
        instance.sh(&kill)?;
        Ok((logged.and(times)?, killed))
    })?;
    instance.sh(&format!("{} --take-over", system.mount))?;
    let log = std::fs::read_to_string(root.join("log"))?;
    let kept: f64 = log.lines().last().ok_or("the log is empty")?.parse()?;
    let bits = std::fs::metadata(root.join("big"))?.len() as f64 * 8.0;
    table.add(
        "S3: the median save (s)",
        system.name,
        times[times.len() / 2],
    );
    table.add(
        "S3: the longest save (s)",
        system.name,
        times[times.len() - 1],
    );
    table.add("S3: what a kill loses (s)", system.name, killed - kept);
    table.add("S3: the copy (Mbit/s)", system.name, bits / killed / 1e6);
    Ok(())
}

/// Appends the seconds since `start` for a while, and syncs only the first line.
fn log_the_time(path: &Path, start: Instant) -> Result<()> {
    let mut log = File::create(path)?;
    let line = || format!("{}\n", start.elapsed().as_secs_f64());
    log.write_all(line().as_bytes())?;
    log.sync_data()?;
    let end = Instant::now() + SLOW_PHASE;
    while Instant::now() < end {
        std::thread::sleep(BETWEEN_SAVES);
        log.write_all(line().as_bytes())?;
    }
    Ok(())
}
