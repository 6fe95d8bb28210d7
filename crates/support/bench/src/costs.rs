//! What the daemon does for each workload, counted from outside. Tracing slows it, so nothing here
//! is timed.

use crate::systems::{Instance, System};
use crate::table::Table;
use crate::workloads::{Inputs, WORKLOADS};
use crate::{Options, Result};

const TRACE: &str = r#"
    strace -f -qq -c -U name,calls -e trace=writev,futex,fsync,fdatasync -o calls -p $DAEMON &>/dev/null &
    echo $! >tracer; sleep 0.5"#;
const END_TRACE: &str = "kill -INT $(<tracer); timeout 20 sh -c 'until grep -qs total calls; do sleep 0.1; done'; \
     cat calls; rm calls";

/// The bytes that system calls have copied in and out, and the pages that were touched for the
/// first time.
fn copied_and_faulted(pid: &str) -> Result<[f64; 2]> {
    let read = |file| std::fs::read_to_string(format!("/proc/{pid}/{file}"));
    let faults = read("stat")?
        .split(' ')
        .nth(9)
        .unwrap_or_default()
        .parse()?;
    Ok([sum(&read("io")?, &["rchar:", "wchar:"]), faults])
}

fn sum(lines: &str, names: &[&str]) -> f64 {
    let pairs = lines
        .lines()
        .filter_map(|line| line.trim().split_once(' '))
        .filter(|(name, _)| names.contains(name));
    pairs
        .filter_map(|(_, count)| count.trim().parse::<f64>().ok())
        .fold(0.0, |sum, count| sum + count)
}

pub fn run(options: &Options) -> Result<()> {
    let inputs = Inputs::prepare(options)?;
    let mut table = Table::default();
    let mut instance = Instance::new(&System::annal("annal", "store"), &options.scratch)?;
    for workload in &WORKLOADS {
        instance.remount()?;
        let pid = instance.pid()?;
        instance.sh(&format!("DAEMON={pid}{TRACE}"))?;
        let before = copied_and_faulted(&pid)?;
        workload.perform(&instance, &inputs)?;
        let after = copied_and_faulted(&pid)?;
        let calls = instance.sh(END_TRACE)?;
        table.add(workload.name, "kernel requests", sum(&calls, &["writev"]));
        table.add(
            workload.name,
            "copied (MiB)",
            (after[0] - before[0]) / f64::from(1 << 20),
        );
        table.add(workload.name, "page faults", after[1] - before[1]);
        table.add(workload.name, "waits and wakes", sum(&calls, &["futex"]));
        table.add(workload.name, "syncs", sum(&calls, &["fsync", "fdatasync"]));
    }
    table.print("", "", |_| None);
    Ok(())
}
