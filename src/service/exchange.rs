//! Joining a volume to the folders and tar files outside it.

use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use annal_archive::{FolderSource, TarSource, TarWriter};
use annal_fs::Caller;
use annal_volume::{Files, Note, Notes, Outcome, Selection};

use super::Asker;
use crate::control::{ImportSource, Reply};
use crate::failure::{Failure, Result};

const PART_BYTES: usize = 1 << 20;

pub fn import(
    asker: &Asker,
    files: &Files,
    source: &ImportSource,
    (path, selection): (&[u8], &Selection),
    notes: Notes,
) -> Result<Outcome> {
    if asker.mounts.iter().any(|(point, _)| source.path.starts_with(point)) {
        return Err(Failure::new(
            "the source is in the same volume",
            "copy it with `annal restore SOURCE DEST`, or pipe a tar in as -",
        ));
    }
    let failed = |error| Failure::at(&source.path, error);
    let opened = std::fs::File::open(format!("/proc/{}/fd/{}", source.pid, source.descriptor)).map_err(failed)?;
    if !opened.metadata().map_err(failed)?.is_dir() {
        let mut tar = TarSource::new(opened)
            .map_err(|error| Failure::new(error, "give a folder, or a tar that is plain, gzip or zstd"))?;
        let outcome = files.import(&asker.caller, &mut tar, path, selection, notes)?;
        if tar.dropped_acls {
            let reason = "ACLs given as text are not read; make the tar with --xattrs-include='*'".into();
            notes(Note::Skipped { path: Vec::new(), reason });
        }
        return Ok(outcome);
    }
    // A volume that took in its own stores would double with each backup.
    let stores = asker.volume.log().stores().into_iter().map(|store| PathBuf::from(store.location));
    let own: Vec<PathBuf> =
        asker.mounts.iter().map(|(point, _)| point.clone()).chain(stores).chain([asker.state_root.clone()]).collect();
    let inside =
        |own: &PathBuf| Some(Path::new("/").join(own.strip_prefix(&source.path).ok()?).as_os_str().as_bytes().to_vec());
    let mut folder = FolderSource::new(opened.into(), source.one_file_system, own.iter().filter_map(inside).collect())
        .map_err(failed)?;
    Ok(files.import(&asker.caller, &mut folder, path, selection, notes)?)
}

struct Output<'a>(&'a dyn Fn(Reply) -> bool);

impl Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0(Reply::Output(bytes.to_vec())) { Ok(bytes.len()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// After an error the tar has no end, so that no reader takes it for whole.
pub fn export(caller: &Caller, files: &Files, path: &[u8], reply: &dyn Fn(Reply) -> bool) -> Result<()> {
    let (mut tar, mut buffer) =
        (TarWriter::new(BufWriter::with_capacity(PART_BYTES, Output(reply))), vec![0; PART_BYTES]);
    let accept = &mut |exported: annal_volume::Exported| {
        let Ok(is_written) = tar.begin(&exported.member, &exported.xattrs, &exported.data.regions) else {
            return Ok(false);
        };
        for region in &exported.data.regions {
            for offset in region.clone().step_by(PART_BYTES) {
                let part = &mut buffer[..(region.end - offset).min(PART_BYTES as u64) as usize];
                exported.data.read_at(offset, part)?;
                if tar.data(part).is_err() {
                    return Ok(false);
                }
            }
        }
        Ok(is_written
            || reply(Reply::Note(Note::Skipped {
                path: exported.member.path,
                reason: "a tar cannot hold a socket".into(),
            })))
    };
    files.export(caller, path, accept, &mut |note| reply(Reply::Note(note)))?;
    tar.finish().map_err(|error| Failure::new(error, "check where the output is redirected"))
}
