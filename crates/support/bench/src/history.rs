//! What the commands of history cost as a volume grows, and whether its size levels off.

use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::shell::seconds;
use crate::systems::{Instance, System};
use crate::table::Table;
use crate::{Options, Result};

pub const SIZES: [(&str, usize); 2] = [("1,000 files", 1000), ("1,000,000 files", 1_000_000)];
const DEPTH: usize = 16;
const FILES_READ: usize = 20_000;

pub fn path_of(file: usize) -> String {
    format!("{:02}/{:02}/{file}", file / 10_000, file / 100 % 100)
}

pub fn write_tar(path: &Path, files: usize) -> Result<()> {
    let mut tar = tar::Builder::new(BufWriter::new(std::fs::File::create(path)?));
    for file in 0..files {
        let mut header = tar::Header::new_gnu();
        let text = format!("{file}\n").repeat(60);
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        header.set_uid(rustix::process::getuid().as_raw().into());
        header.set_gid(rustix::process::getgid().as_raw().into());
        tar.append_data(&mut header, path_of(file), text.as_bytes())?;
    }
    Ok(tar.into_inner()?.flush()?)
}

fn change_ten(root: &Path, files: usize, rng: &mut fastrand::Rng) -> Result<()> {
    for _ in 0..10 {
        std::fs::write(
            root.join(path_of(rng.usize(..files))),
            rng.u64(..).to_string(),
        )?;
    }
    Ok(())
}

pub fn run(options: &Options) -> Result<()> {
    let mut table = Table::default();
    let mut reads = Table::default();
    let rng = &mut fastrand::Rng::with_seed(1);
    for (column, files) in SIZES {
        let mut instance = Instance::new(&System::annal("annal", "store"), &options.scratch)?;
        let home = instance.home.path().to_owned();
        let root = instance.root();
        write_tar(&home.join("files.tar"), files)?;
        instance.sh("$ANNAL import files.tar mnt; rm files.tar; mkdir other")?;
        instance.remount()?;
        let mount = |branch: &str| {
            instance.sh(&format!(
                "ANNAL_STATE_DIR=state $ANNAL mount --branch {branch} store other"
            ))
        };
        for round in 0..options.rounds {
            let mut time = |row, script: String| {
                seconds(|| instance.sh(&script).map(drop))
                    .map(|time| table.add(row, column, time * 1000.0))
            };
            time("snapshot", format!("$ANNAL snapshot create mnt s{round}x"))?;
            time("branch", format!("$ANNAL branch create mnt b{round}"))?;
            mount(&format!("b{round}"))?;
            change_ten(&root, files / 2, rng)?;
            for _ in 0..10 {
                std::fs::write(
                    home.join("other")
                        .join(path_of(rng.usize(files / 2..files))),
                    format!("{round}"),
                )?;
            }
            time(
                "diff of ten changes",
                format!("[ $($ANNAL diff mnt/.@@s{round}x | grep -c ^diff) -ge 8 ]"),
            )?;
            time("merge of ten changes", format!("$ANNAL merge mnt b{round}"))?;
            instance.sh("$ANNAL unmount other")?;
        }
        for depth in 1..=DEPTH {
            let parent = if depth == 1 {
                "main".into()
            } else {
                format!("deep{}", depth - 1)
            };
            instance.sh(&format!(
                "$ANNAL branch create mnt deep{depth} --from {parent}"
            ))?;
            mount(&format!("deep{depth}"))?;
            change_ten(&home.join("other"), files, rng)?;
            instance.sh("$ANNAL unmount other")?;
        }
        for branch in (0..options.rounds).flat_map(|_| ["main".into(), format!("deep{DEPTH}")]) {
            instance.system.mount =
                format!("ANNAL_STATE_DIR=state $ANNAL mount --branch {branch} store mnt");
            instance.remount()?;
            let tops = (0..files.min(FILES_READ).div_ceil(10_000))
                .map(|top| format!("{top:02}"))
                .collect::<Vec<_>>()
                .join(" ");
            let time = seconds(|| {
                instance
                    .sh(&format!("tar -cC mnt {tops} | cat >/dev/null"))
                    .map(drop)
            })?;
            reads.add(
                column,
                if branch == "main" {
                    "main"
                } else {
                    "16 branches deep"
                },
                time * 1000.0,
            );
        }
    }
    table.print("ms", "ratio", |row| {
        Some(table.median(row, SIZES[1].0)? / table.median(row, SIZES[0].0)?)
    });
    reads.print("ms to read up to 20,000 of", "ratio", |row| {
        Some(reads.median(row, "16 branches deep")? / reads.median(row, "main")?)
    });
    Ok(())
}

/// Each commit rewrites twenty random rows of a table of 50 MB.
pub fn database(options: &Options) -> Result<()> {
    let mut instance = Instance::new(&System::annal("annal", "store"), &options.scratch)?;
    let mut table = Table::default();
    instance.sh(
        "$ANNAL retain mnt all:30s --yes; sqlite3 mnt/db 'create table t(x); insert into t \
         select randomblob(1000) from generate_series(1, 50000)'",
    )?;
    let mut sqlite = Command::new("sqlite3")
        .arg("-bail")
        .arg(instance.root().join("db"))
        .stdin(Stdio::piped())
        .spawn()?;
    let mut input = sqlite.stdin.take().expect("it was piped");
    let rng = &mut fastrand::Rng::with_seed(1);
    for minute in 1..=10 {
        let row = format!("minute {minute}");
        let began = Instant::now();
        let mut commits = 0.0;
        for sample in 1..=12 {
            while began.elapsed() < Duration::from_secs(5 * sample) {
                let rows: Vec<String> = (0..20).map(|_| rng.u32(1..=50_000).to_string()).collect();
                writeln!(
                    input,
                    "update t set x = randomblob(1000) where rowid in ({});",
                    rows.join(",")
                )?;
                commits += 1.0;
            }
            // A pack may be deleted while it is counted.
            let bytes: f64 = instance
                .sh("{ du -sb --exclude reserve store 2>/dev/null || true; } | cut -f1")?
                .trim()
                .parse()?;
            table.add(&row, "stored (MiB)", bytes / f64::from(1 << 20));
        }
        table.add(&row, "commits", commits);
    }
    drop(input);
    if !sqlite.wait()?.success()
        || instance
            .sh("sqlite3 mnt/db 'pragma integrity_check'")?
            .trim()
            != "ok"
    {
        return Err("SQLite failed".into());
    }
    instance.measure_memory()?;
    table.print("", "stored ÷ minute 2", |row| {
        Some(table.median(row, "stored (MiB)")? / table.median("minute 2", "stored (MiB)")?)
    });
    println!("\nPeak memory: {} MiB", instance.peak_bytes >> 20);
    Ok(())
}
