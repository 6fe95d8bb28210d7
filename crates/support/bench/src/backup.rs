//! Backing up a tree, with each program's default settings.

use crate::shell::{seconds, sh};
use crate::table::Table;
use crate::{Options, Result};

/// Each has a name, and scripts that make a repository and back up `$1`.
const PROGRAMS: [(&str, &str, &str); 3] = [
    ("restic", "restic -q init", "restic -q backup $1"),
    (
        "borg",
        "borg init -e repokey store 2>/dev/null",
        "borg create store::$RANDOM$RANDOM $1",
    ),
    (
        "annal",
        "$ANNAL init store",
        "$ANNAL --volume store import $1 /backup",
    ),
];
const SETTINGS: &str = "export RESTIC_REPOSITORY=store RESTIC_PASSWORD=benchmark RESTIC_CACHE_DIR=$PWD/state \
     BORG_PASSPHRASE=benchmark BORG_BASE_DIR=$PWD/state ANNAL_STATE_DIR=$PWD/state";

pub fn run(options: &Options) -> Result<()> {
    let mut table = Table::default();
    let tree = options.tree.canonicalize()?;
    for (name, create, back_up) in (0..options.rounds).flat_map(|_| PROGRAMS) {
        let folder = tempfile::TempDir::with_prefix_in("annal-bench-", &options.scratch)?;
        let run = |script: &str| {
            sh(
                folder.path(),
                &format!("{SETTINGS}; {script}; sync -f ."),
                &[&tree],
            )
        };
        run(&format!("{create}; tar -c $1 2>/dev/null | cat >/dev/null"))?;
        table.add(
            "first backup (s)",
            name,
            seconds(|| run(back_up).map(drop))?,
        );
        let bytes: f64 = run("du -sb --exclude reserve store | cut -f1")?
            .trim()
            .parse()?;
        table.add(
            "again, unchanged (s)",
            name,
            seconds(|| run(back_up).map(drop))?,
        );
        table.add("space (MiB)", name, bytes / f64::from(1 << 20));
    }
    let best = |row: &str| Some(table.median(row, "restic")?.min(table.median(row, "borg")?));
    table.print("", "the better peer ÷ annal", |row| {
        Some(best(row)? / table.median(row, "annal")?)
    });
    Ok(())
}
