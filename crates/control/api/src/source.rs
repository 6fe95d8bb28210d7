//! Opening the folder or tar file that an import reads.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use annal_archive::{FolderSource, TarSource};
use annal_fs::MemberSource;
use annal_volume::{Note, Notes};
use rustix::event::{PollFd, PollFlags};

use crate::commands::ImportSource;
use crate::{Failure, Result};

const RELAYED_BYTES: usize = 256 << 10;

/// Returns what to hand to whoever imports. If reading a tar fails, the cause is sent to
/// `failures`.
///
/// A tar is read here and passed on through a socket. That ends when this process does, so a daemon
/// never waits for the pipe of a command that was killed, and never reads from its own mount.
pub fn offer(opened: File, failures: std::sync::mpsc::Sender<io::Error>) -> io::Result<OwnedFd> {
    if opened.metadata()?.is_dir() {
        return Ok(opened.into());
    }
    let (near, far) = UnixStream::pair()?;
    std::thread::Builder::new().spawn(move || {
        if let Err(error) = relay(&opened, &near) {
            let _ = failures.send(error);
        }
    })?;
    Ok(far.into())
}

/// Fails only if reading does. An importer that stops listening has its own cause to tell.
fn relay(mut from: &File, mut to: &UnixStream) -> io::Result<()> {
    let mut buffer = vec![0; RELAYED_BYTES];
    loop {
        match from.read(&mut buffer) {
            Ok(bytes) if bytes == 0 || to.write_all(&buffer[..bytes]).is_err() => return Ok(()),
            Ok(_) => {}
            // Whoever shares standard input may have made it non-blocking.
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                ) =>
            {
                rustix::io::retry_on_intr(|| {
                    rustix::event::poll(&mut [PollFd::new(from, PollFlags::IN)], None)
                })?;
            }
            Err(error) => return Err(error),
        }
    }
}

pub fn require_outside<'a>(
    source: &ImportSource,
    mount_points: impl IntoIterator<Item = &'a Path>,
) -> Result<()> {
    if mount_points
        .into_iter()
        .any(|point| source.path.starts_with(point))
    {
        return Err(Failure::new(
            "the source is in the same volume",
            "copy it with `annal restore SOURCE DEST`, or pipe a tar in as -",
        ));
    }
    Ok(())
}

/// The volume's `own` folders are left out, since one that took in its stores would double with
/// each backup.
pub fn read<T>(
    source: &ImportSource,
    own: &[PathBuf],
    notes: Notes,
    take: impl FnOnce(&mut dyn MemberSource, Notes) -> Result<T>,
) -> Result<T> {
    let failed = |error| Failure::at(&source.path, error);
    let missing = || {
        Failure::new(
            "the source did not reach the daemon",
            "if annal was upgraded, unmount and mount again",
        )
    };
    let opened = File::from(
        source
            .opened
            .as_ref()
            .ok_or_else(missing)?
            .try_clone()
            .map_err(failed)?,
    );
    if !opened.metadata().map_err(failed)?.is_dir() {
        let mut tar = TarSource::new(opened)
            .map_err(|error| Failure::new(error, "give a folder or a tar"))?;
        let taken = take(&mut tar, notes)?;
        for what in tar.left_out {
            notes(Note::Skipped {
                path: Vec::new(),
                reason: what,
            });
        }
        return Ok(taken);
    }
    let inside = |own: &PathBuf| {
        Some(
            Path::new("/")
                .join(own.strip_prefix(&source.path).ok()?)
                .as_os_str()
                .as_bytes()
                .to_vec(),
        )
    };
    take(
        &mut FolderSource::new(
            opened.into(),
            source.scope,
            own.iter().filter_map(inside).collect(),
        )
        .map_err(failed)?,
        notes,
    )
}
