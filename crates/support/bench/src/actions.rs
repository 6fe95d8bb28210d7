//! What listing and undoing actions cost on a volume that has many.

use crate::history::write_tar;
use crate::shell::seconds;
use crate::systems::{Instance, System};
use crate::table::Table;
use crate::{Options, Result};

/// Each with its files and its actions.
const SIZES: [(&str, usize, usize); 2] = [
    ("1,000 files, 100 actions", 1000, 100),
    ("1,000,000 files, 100,000 actions", 1_000_000, 100_000),
];

pub fn run(options: &Options) -> Result<()> {
    let mut table = Table::default();
    for (column, files, actions) in SIZES {
        let mut instance = Instance::new(&System::annal("annal", "store"), &options.scratch)?;
        write_tar(&instance.home.path().join("files.tar"), files)?;
        // With job control, each subshell is a process group.
        instance.sh(&format!(
            "$ANNAL import files.tar mnt; rm files.tar; mkdir mnt/busy mnt/quiet
            for half in a b; do
                setsid -w bash -c 'set -m; for n in $(seq {}); do (echo $n >mnt/busy/$0$((n % 500))); done' $half &
            done; wait",
            actions / 2
        ))?;
        let listed = instance.sh(&format!(
            "$ANNAL log mnt/busy --actions -n {actions} | wc -l"
        ))?;
        if listed.trim().parse::<usize>()? < actions {
            return Err(format!("only {listed} actions were made").into());
        }
        for _ in 0..options.rounds {
            instance.sh("setsid -w sed -i 1d mnt/00/00/[0-9]")?;
            instance.remount()?;
            for (row, script) in [
                ("`log`, 100 actions", "$ANNAL log mnt --actions"),
                ("`undo` of ten files", "$ANNAL undo mnt --yes"),
                (
                    "`log` of a folder whose only action is among the first",
                    "$ANNAL log mnt/quiet --actions",
                ),
            ] {
                table.add(
                    row,
                    column,
                    1000.0 * seconds(|| instance.sh(script).map(drop))?,
                );
            }
        }
    }
    table.print("ms", "", |_| None);
    Ok(())
}
