//! Backing up a tree and restoring it, with each program's default settings.

use std::path::Path;
use std::time::Duration;

use crate::relay::{self, Link};
use crate::shell::{seconds, sh};
use crate::stores::start_minio;
use crate::table::Table;
use crate::{Options, Result};

const ROUND_TRIP: Duration = Duration::from_millis(30);

/// Its scripts have the tree in `$1`, and one of its files in `$2`. They restore into `out`.
struct Program {
    name: &'static str,
    /// Makes a store at `$STORE`.
    create: &'static str,
    back_up: &'static str,
    restore: &'static str,
    print_file: &'static str,
    /// Its name for a bucket of the server at `$ENDPOINT`, if it can use one.
    bucket: Option<&'static str>,
}

const PROGRAMS: [Program; 3] = [
    Program {
        name: "restic",
        create: "restic -q -r $STORE init",
        back_up: "restic -q -r $STORE backup $1",
        restore: "restic -q -r $STORE restore latest:$1 --target out",
        print_file: "restic -q -r $STORE dump latest $1/$2",
        bucket: Some("s3:$ENDPOINT/bucket/store"),
    },
    Program {
        name: "borg",
        create: "borg init -e repokey $STORE 2>/dev/null",
        back_up: "n=$(ls -d night-* 2>/dev/null | wc -l || true); mkdir night-$n; cd $1; borg create $STORE::$n .; cd -",
        restore: "mkdir out; cd out; borg extract $STORE::1; cd -",
        print_file: "borg extract --stdout $STORE::1 $2",
        bucket: None,
    },
    Program {
        name: "annal",
        create: "$ANNAL init $STORE",
        back_up: "$ANNAL --volume $STORE import $1 /backup",
        restore: "$ANNAL --volume $STORE export /backup --to out",
        print_file: "$ANNAL --volume $STORE cat /backup/$2",
        bucket: Some("s3://bucket/store?endpoint=$ENDPOINT"),
    },
];

const SETTINGS: &str = "export RESTIC_PASSWORD=benchmark RESTIC_CACHE_DIR=$PWD/state \
     BORG_PASSPHRASE=benchmark BORG_BASE_DIR=$PWD/state ANNAL_STATE_DIR=$PWD/state; unset AWS_CA_BUNDLE";

pub fn run(options: &Options) -> Result<()> {
    let tree = options.tree.canonicalize()?;
    let in_the_middle = "find . -type f -size +8k -printf '%P\\n' | sort | awk '{ all[NR] = $0 } END { print all[int(NR / 2) + 1] }'";
    let file = sh(&tree, in_the_middle, &[])?;
    println!("{}", sh(&tree, "restic version; borg --version", &[])?);
    for (place, is_bucket) in [("In a folder", false), ("On MinIO, 30 ms away", true)] {
        if !options.wants(place) {
            continue;
        }
        let mut table = Table::default();
        for program in (0..options.rounds).flat_map(|_| &PROGRAMS) {
            let is_chosen =
                options.systems.is_empty() || options.systems.contains(&program.name.into());
            if is_chosen && (!is_bucket || program.bucket.is_some()) {
                let arguments = [&tree, Path::new(file.trim())];
                measure(options, program, is_bucket, &arguments, &mut table)?;
            }
        }
        table.print(place, "the better peer ÷ annal", |row| {
            let peers = ["restic", "borg"]
                .iter()
                .filter_map(|peer| table.median(row, peer));
            Some(peers.reduce(f64::min)? / table.median(row, "annal")?)
        });
    }
    Ok(())
}

fn measure(
    options: &Options,
    program: &Program,
    is_bucket: bool,
    arguments: &[&Path],
    table: &mut Table,
) -> Result<()> {
    let folder = tempfile::TempDir::with_prefix_in("annal-bench-", &options.scratch)?;
    let minio = is_bucket.then(|| start_minio(folder.path())).transpose()?;
    let place = match (&minio, program.bucket) {
        (Some((_, endpoint)), Some(bucket)) => {
            let port = endpoint.rsplit(':').next().unwrap_or_default().parse()?;
            let link = Link {
                round_trip: ROUND_TRIP,
                bits_per_second: None,
            };
            format!(
                "ENDPOINT=http://127.0.0.1:{}; STORE={bucket}",
                relay::start(port, link)?
            )
        }
        _ => "STORE=$PWD/store".into(),
    };
    let run = |script: &str| {
        sh(
            folder.path(),
            &format!("{SETTINGS}; {place}; {script}; sync -f ."),
            arguments,
        )
    };
    let time = |script: &str| seconds(|| run(script).map(drop));
    let mut add = |row, sample| table.add(row, program.name, sample);

    run(&format!(
        "{}; tar -c $1 2>/dev/null | cat >/dev/null",
        program.create
    ))?;
    add("first backup (s)", time(program.back_up)?);
    let stored = if is_bucket { "data/bucket" } else { "store" };
    let sizes = run(&format!(
        "find {stored} -type f ! -name reserve -printf '%s\\n'"
    ))?;
    let bytes: f64 = sizes
        .lines()
        .filter_map(|size| size.parse::<f64>().ok())
        .sum();
    add("again, unchanged (s)", time(program.back_up)?);
    run("rm -r state")?;
    add("restore all, on a new machine (s)", time(program.restore)?);
    run("diff -r --no-dereference $1 out; rm -r state")?;
    add(
        "restore one file, on a new machine (s)",
        time(&format!("{} >one", program.print_file))?,
    );
    run("cmp one $1/$2")?;
    add("space (MiB)", bytes / f64::from(1 << 20));
    Ok(())
}
