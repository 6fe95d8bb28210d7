//! Opening the folder or tar file that an import reads.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use annal_archive::{FolderSource, TarSource};
use annal_fs::MemberSource;
use annal_volume::{Note, Notes};

use crate::control::ImportSource;
use crate::failure::{Failure, Result};

pub fn require_outside<'a>(source: &ImportSource, mount_points: impl IntoIterator<Item = &'a Path>) -> Result<()> {
    if mount_points.into_iter().any(|point| source.path.starts_with(point)) {
        return Err(Failure::new(
            "the source is in the same volume",
            "copy it with `annal restore SOURCE DEST`, or pipe a tar in as -",
        ));
    }
    Ok(())
}

/// The volume's `own` folders are left out, since one that took in its stores would double with each backup.
pub fn read<T>(
    source: &ImportSource,
    own: &[PathBuf],
    notes: Notes,
    take: impl FnOnce(&mut dyn MemberSource, Notes) -> Result<T>,
) -> Result<T> {
    let failed = |error| Failure::at(&source.path, error);
    let opened = std::fs::File::open(format!("/proc/{}/fd/{}", source.pid, source.descriptor)).map_err(failed)?;
    if !opened.metadata().map_err(failed)?.is_dir() {
        let mut tar = TarSource::new(opened)
            .map_err(|error| Failure::new(error, "give a folder, or a tar that is plain, gzip or zstd"))?;
        let taken = take(&mut tar, notes)?;
        if tar.dropped_acls {
            let reason = "ACLs given as text are not read; make the tar with --xattrs-include='*'".into();
            notes(Note::Skipped { path: Vec::new(), reason });
        }
        return Ok(taken);
    }
    let inside =
        |own: &PathBuf| Some(Path::new("/").join(own.strip_prefix(&source.path).ok()?).as_os_str().as_bytes().to_vec());
    take(
        &mut FolderSource::new(opened.into(), source.one_file_system, own.iter().filter_map(inside).collect())
            .map_err(failed)?,
        notes,
    )
}
