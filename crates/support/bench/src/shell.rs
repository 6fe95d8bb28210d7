//! Running programs, and timing work.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use crate::Result;

/// It is killed when this is dropped.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and(self.0.wait());
    }
}

/// Runs a script in `folder`, with `arguments` as `$1` and on, and returns what it printed.
pub fn sh(folder: &Path, script: &str, arguments: &[&Path]) -> Result<String> {
    let done = command(folder, script, arguments)?.output()?;
    if !done.status.success() {
        return Err(format!(
            "`{script}` failed: {}",
            String::from_utf8_lossy(&done.stderr)
        )
        .into());
    }
    Ok(String::from_utf8_lossy(&done.stdout).into_owned())
}

pub fn command(folder: &Path, script: &str, arguments: &[&Path]) -> Result<Command> {
    let program = std::env::current_exe()?.with_file_name("annal");
    let mut command = Command::new("bash");
    command
        .args(["-euo", "pipefail", "-c", script, "bench"])
        .args(arguments)
        .current_dir(folder);
    command
        .env("ANNAL", program)
        .env("ANNAL_PASSPHRASE", "benchmark")
        .env("LC_ALL", "C")
        .stdin(Stdio::null());
    // These are for the MinIO that the benchmark starts.
    command.envs([
        ("AWS_ACCESS_KEY_ID", "benchmark"),
        ("AWS_SECRET_ACCESS_KEY", "benchmark"),
        ("NO_PROXY", "127.0.0.1"),
    ]);
    Ok(command)
}

pub fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}
