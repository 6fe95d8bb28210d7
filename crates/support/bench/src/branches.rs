//! How little one branch costs another.

use std::time::Duration;

use crate::history::write_tar;
use crate::shell::seconds;
use crate::systems::{Instance, System, memory_bytes};
use crate::table::Table;
use crate::{Options, Result};

const MOUNTS: usize = 20;
const RESTORED_FILES: usize = 100_000;
const BETWEEN_SAVES: Duration = Duration::from_millis(5);

pub fn run(options: &Options) -> Result<()> {
    let mut table = Table::default();
    let mut systems = Vec::from_iter(System::baseline(options));
    systems.push(System::annal("annal", "store"));
    for system in (0..options.rounds).flat_map(|_| &systems) {
        let instance = Instance::new(system, &options.scratch)?;
        let measured = mount_branches(&instance, &mut table)
            .and_then(|()| save_beside_a_restore(&instance, &mut table));
        instance.sh("for point in b*; do $ANNAL unmount $point; done")?;
        measured?;
    }
    table.print("", "baseline ÷ annal", |row| {
        Some(table.median(row, "baseline")? / table.median(row, "annal")?)
    });
    Ok(())
}

fn mount_branches(instance: &Instance, table: &mut Table) -> Result<()> {
    let name = instance.system.name;
    instance.sh(&format!(
        "for n in $(seq {MOUNTS}); do $ANNAL branch create mnt b$n; mkdir b$n; done"
    ))?;
    let pid = instance.pid()?;
    let threads =
        || std::fs::read_dir(format!("/proc/{pid}/task")).map(|tasks| tasks.count() as f64);
    let mebibytes = || memory_bytes(&pid, "VmRSS").map(|bytes| bytes as f64 / f64::from(1 << 20));
    let threads_before = threads()?;
    let mebibytes_before = mebibytes()?;
    let mount = format!(
        "for n in $(seq {MOUNTS}); do ANNAL_STATE_DIR=state $ANNAL mount --branch b$n store \
         b$n; done"
    );
    let time = seconds(|| instance.sh(&mount).map(drop))?;
    instance.sh("ls b*/")?;
    let each = MOUNTS as f64;
    table.add("a further mount (ms)", name, time * 1000.0 / each);
    table.add(
        "its memory (MiB)",
        name,
        (mebibytes()? - mebibytes_before) / each,
    );
    table.add("its threads", name, (threads()? - threads_before) / each);
    Ok(())
}

fn save_beside_a_restore(instance: &Instance, table: &mut Table) -> Result<()> {
    let home = instance.home.path();
    write_tar(&home.join("files.tar"), RESTORED_FILES)?;
    instance.sh("$ANNAL import files.tar mnt/tree; $ANNAL snapshot create mnt whole")?;
    instance.sync()?;
    let restore = || {
        instance
            .sh("$ANNAL restore mnt/tree@@whole mnt/again")
            .map(drop)
    };
    let mut longest: f64 = 0.0;
    let restored = std::thread::scope(|scope| -> Result<f64> {
        let restoring = scope.spawn(|| seconds(restore).map_err(|error| error.to_string()));
        while !restoring.is_finished() {
            let save = || Ok(std::fs::write(home.join("b1/notes"), [b'x'; 4096])?);
            longest = longest.max(seconds(save)?);
            std::thread::sleep(BETWEEN_SAVES);
        }
        Ok(restoring.join().expect("it does not panic")?)
    })?;
    let name = instance.system.name;
    table.add("restoring 100,000 files (ms)", name, restored * 1000.0);
    table.add(
        "the longest save on another branch meanwhile (ms)",
        name,
        longest * 1000.0,
    );
    Ok(())
}
