//! Joining a volume to the folders and tar files outside it.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use annal_archive::{Sparse, TarWriter};
use annal_fs::Caller;
use annal_volume::{Files, Note, Outcome, Selection};

use super::Asker;
use crate::control::{ImportSource, Reply};
use crate::failure::{Failure, Result};
use crate::remote::upload::{Arriving, stamp_of};
use crate::source;

const PART_BYTES: usize = 1 << 20;
const STAMPS_PER_REPLY: usize = 8192;

pub fn import(
    asker: &Asker,
    files: &Files,
    source: &ImportSource,
    (path, selection): (&[u8], &Selection),
    reply: &dyn Fn(Reply) -> bool,
) -> Result<Outcome> {
    let (caller, notes) = (&asker.caller, &mut |note| reply(Reply::Note(note)));
    // The source that a visitor names is on their machine, and must never be looked for on this one.
    if let Some(visit) = &asker.visit {
        let receiver = visit
            .receiver
            .as_ref()
            .ok_or_else(|| Failure::new("there is nothing to import from", "use `annal import`"))?;
        let mut stamps = Vec::new();
        let accept = &mut |exported: annal_volume::Exported| {
            stamps.extend(stamp_of(&exported.member));
            Ok(stamps.len() < STAMPS_PER_REPLY
                || reply(Reply::Stamps { stamps: std::mem::take(&mut stamps), is_last: false }))
        };
        let _what_is_not_listed_is_sent = files.tools().export(caller, path, accept, &mut |_| true);
        reply(Reply::Stamps { stamps, is_last: true });
        return Ok(files.tools().import(
            caller,
            &mut Arriving::new(&mut receiver.borrow_mut(), visit.is_welcome),
            path,
            selection,
            notes,
        )?);
    }
    source::require_outside(source, asker.mounts.iter().map(|(point, _)| point.as_path()))?;
    let stores = asker.volume.log().stores().into_iter().map(|store| PathBuf::from(store.location));
    let own: Vec<PathBuf> =
        asker.mounts.iter().map(|(point, _)| point.clone()).chain(stores).chain([asker.state_root.clone()]).collect();
    source::read(source, &own, notes, |source, notes| {
        Ok(files.tools().import(caller, source, path, selection, notes)?)
    })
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

/// After an error the tar breaks off within a member, so that no reader takes it for whole.
pub fn export(
    caller: &Caller,
    files: &Files,
    path: &[u8],
    sparse: Sparse,
    reply: &dyn Fn(Reply) -> bool,
) -> Result<()> {
    let mut tar = TarWriter::new(BufWriter::with_capacity(PART_BYTES, Output(reply)), sparse);
    let mut buffer = vec![0; PART_BYTES];
    let accept = &mut |exported: annal_volume::Exported| {
        let regions = match tar.begin(&exported.member, &exported.xattrs, &exported.data.regions) {
            Ok(Some(regions)) => regions,
            Ok(None) => {
                let reason = "a tar cannot hold a socket".into();
                return Ok(reply(Reply::Note(Note::Skipped { path: exported.member.path, reason })));
            }
            Err(_) => return Ok(false),
        };
        for region in regions {
            for offset in region.clone().step_by(PART_BYTES) {
                let part = &mut buffer[..(region.end - offset).min(PART_BYTES as u64) as usize];
                exported.data.read_at(offset, part)?;
                if tar.data(part).is_err() {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    };
    if let Err(error) = files.tools().export(caller, path, accept, &mut |note| reply(Reply::Note(note))) {
        // Nobody may be listening any more.
        let _ = tar.abandon();
        return Err(error.into());
    }
    tar.finish().map_err(|error| Failure::new(error, "check where the output is redirected"))
}
