//! Finding the processes that use a folder. They would go on in the original, unnoticed.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use annal_api::{Failure, Result};
use nix::unistd::{Pid, getpgid, getpgrp};

fn parent_of(process: u32) -> Option<u32> {
    let status = std::fs::read(format!("/proc/{process}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
    parent.trim().parse().ok()
}

/// A file can be changed through a mapping after it has been closed.
fn mapped_by(process: u32) -> Vec<PathBuf> {
    let table = std::fs::read(format!("/proc/{process}/maps")).unwrap_or_default();
    let path_in = |line: &[u8]| {
        let start = line.iter().position(|byte| *byte == b'/')?;
        Some(OsStr::from_bytes(&line[start..]).into())
    };
    table
        .split(|byte| *byte == b'\n')
        .filter_map(path_in)
        .collect()
}

/// Whether it is a later part of this command's pipeline.
fn follows_in_pipeline(process: u32) -> bool {
    let group = getpgid(Some(Pid::from_raw(process as i32)));
    let input = std::fs::metadata(format!("/proc/{process}/fd/0"));
    group == Ok(getpgrp()) && input.is_ok_and(|input| input.file_type().is_fifo())
}

/// It sees only the processes that this user may look into. The shell that has started this one may
/// be in the folder, since it is told.
pub fn require_none(folder: &Path) -> Result<()> {
    let own: Vec<u32> =
        std::iter::successors(Some(std::process::id()), |process| parent_of(*process)).collect();
    let processes = std::fs::read_dir("/proc").map_err(|error| Failure::at("/proc", error))?;
    for process in processes.flatten() {
        let Ok(number) = process.file_name().to_string_lossy().parse() else {
            continue;
        };
        let files = process
            .path()
            .join("fd")
            .read_dir()
            .into_iter()
            .flatten()
            .flatten();
        let is_own = own.contains(&number) || follows_in_pipeline(number);
        let here = (!is_own).then(|| process.path().join("cwd"));
        let links = files
            .map(|file| file.path())
            .chain(here)
            .chain([process.path().join("exe")]);
        if let Some(used) = links
            .filter_map(|link| link.read_link().ok())
            .chain(mapped_by(number))
            .find(|used| used.starts_with(folder))
        {
            let name = std::fs::read(process.path().join("comm")).unwrap_or_default();
            let name = String::from_utf8_lossy(name.trim_ascii());
            return Err(Failure::new(
                format!("{name} (process {number}) is using {}", used.display()),
                "end that program, or have it leave the folder, and run the same command again",
            ));
        }
    }
    Ok(())
}
