//! What a job costs, beside other ways to get a throwaway copy of a project.

use crate::history::write_tar;
use crate::shell::seconds;
use crate::systems::{Instance, System, peak_bytes};
use crate::table::Table;
use crate::{Options, Result};

/// Of an empty job, in each sample.
const REPEATS: usize = 20;
const AT_ONCE: usize = 200;
const DISCARDED: usize = 10_000;
/// Each runs `$JOB` in a copy of the project, and drops that.
const WAYS: [(&str, &str); 4] = [
    (
        "bwrap --tmp-overlay",
        r#"bwrap --unshare-all --ro-bind / / --dev /dev --proc /proc --tmpfs /tmp --overlay-src plain --tmp-overlay "$PWD/plain" --chdir "$PWD/plain" sh -ec "$JOB""#,
    ),
    (
        "fuse-overlayfs",
        r#"mkdir upper work over; fuse-overlayfs -o lowerdir=plain,upperdir=upper,workdir=work over 2>/dev/null
        (cd over; sh -ec "$JOB"); fusermount3 -u over; rm -rf upper work over"#,
    ),
    (
        "git worktree",
        r#"git -C plain worktree add -q --detach ../copy; (cd copy; sh -ec "$JOB"); git -C plain worktree remove -f ../copy"#,
    ),
    (
        "annal",
        r#"(cd mnt; $ANNAL run --discard -- sh -ec "$JOB")"#,
    ),
];
const WORK: [(&str, &str); 3] = [
    ("an empty job", "true"),
    ("copy the tree", "cp -r tree copy"),
    (
        "build 200 C files",
        "make -s -j2 -C code $(seq -f %g.o 200)",
    ),
];

pub fn run(options: &Options) -> Result<()> {
    let instance = Instance::new(&System::annal("annal", "store"), &options.scratch)?;
    instance.sh(&format!(
        r#"mkdir -p plain/code; cp -r '{}' plain/tree
        for n in $(seq 200); do printf '#include <stdio.h>\nint f%s(void) {{ return puts("%s"); }}\n' $n $n >plain/code/$n.c; done
        git -C plain init -q; git -C plain add .; git -C plain -c user.name=b -c user.email=b@example.invalid -c gc.auto=0 commit -qm all
        $ANNAL import plain mnt; sync"#,
        options.tree.display()
    ))?;
    let mut table = Table::default();
    for _ in 0..options.rounds {
        for (row, job) in WORK.into_iter().filter(|(row, _)| options.wants(row)) {
            for (column, way) in WAYS {
                let repeats = if job == "true" && column != "git worktree" {
                    REPEATS
                } else {
                    1
                };
                table.add(row, column, milliseconds(&instance, way, job, repeats)?);
            }
        }
    }
    table.print("ms, from start to discard", "", |_| None);
    if options.wants("many") {
        many(options, &instance)?;
    }
    Ok(())
}

fn milliseconds(instance: &Instance, way: &str, job: &str, repeats: usize) -> Result<f64> {
    let script = format!("JOB='{job}'; for _ in $(seq {repeats}); do {way}; done");
    Ok(1000.0 * seconds(|| instance.sh(&script).map(drop))? / repeats as f64)
}

fn many(options: &Options, instance: &Instance) -> Result<()> {
    let mut table = Table::default();
    let mut measure = |row: &str, instance: &Instance| -> Result<()> {
        for _ in 0..options.rounds {
            for (column, way) in [WAYS[0], WAYS[3]] {
                table.add(row, column, milliseconds(instance, way, "true", REPEATS)?);
            }
        }
        Ok(())
    };
    let in_a_home = format!("export HOME=$PWD; {}", WAYS[3].1);
    instance.sh("mkdir folder{1..30}; touch file{1..20}")?;
    let mut at_home = Table::default();
    for _ in 0..options.rounds {
        at_home.add(
            "the mount is in a home folder with 50 other entries",
            "annal",
            milliseconds(instance, &in_a_home, "true", REPEATS)?,
        );
    }
    at_home.print("ms for an empty job", "", |_| None);
    let stored = || instance.sh(r#"$ANNAL gc mnt --json | grep -oP '"stored_bytes":\K\d+'"#);
    measure("at first", instance)?;

    // Each waits, with a file written, until all the others have begun.
    instance.sh(&format!(
        r#"mkdir begun; cd mnt; $ANNAL run --name all --discard --each $(seq -s, {AT_ONCE}) -j {AT_ONCE} --write ../begun -- sh -ec '
            head -c 1M /dev/urandom >noise; cat code/*.c >all.c; touch ../begun/{{}}
            until [ $(ls ../begun | wc -l) = {AT_ONCE} ]; do sleep 1; done' 2>/dev/null"#
    ))?;
    let peak = peak_bytes(&instance.pid()?)? >> 20;
    let before = stored()?;
    instance.sh(&format!(
        "cd mnt; $ANNAL run --name each --discard --each $(seq -s, {DISCARDED}) -j 3 -- sh -c 'head -c 10k /dev/urandom >noise' 2>/dev/null"
    ))?;
    measure("after 10,000 discarded jobs", instance)?;
    let after = stored()?;

    let large = Instance::new(&System::annal("annal", "store"), &options.scratch)?;
    write_tar(&large.home.path().join("files.tar"), 1_000_000)?;
    large.sh("$ANNAL import files.tar mnt; rm files.tar; mkdir plain; sync")?;
    measure("among 1,000,000 files", &large)?;
    table.print("ms for an empty job", "", |_| None);
    println!("With {AT_ONCE} jobs at once, the daemon's memory peaked at {peak} MiB.");
    println!(
        "The volume had {} bytes before the {DISCARDED} jobs, and {} after them.",
        before.trim(),
        after.trim()
    );
    Ok(())
}
