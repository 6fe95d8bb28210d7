//! Writing a tree as a tar.

use std::io::{self, BufWriter, Write};

use annal_api::commands::Export;
use annal_api::{Failure, Result};
use annal_archive::TarWriter;
use annal_volume::Note;

use crate::{Context, Handle, Replies};

const PART_BYTES: usize = 1 << 20;

struct Output<'a, 'b>(&'a Replies<'b, Note>);

impl Write for Output<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.output(bytes.to_vec()) {
            Ok(bytes.len())
        } else {
            Err(io::ErrorKind::BrokenPipe.into())
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Handle for Export {
    /// After an error the tar breaks off within a member, so that no reader takes it for whole.
    fn handle(self, context: &Context, replies: &Replies<Note>) -> Result<()> {
        let files = context.files()?;
        let mut tar = TarWriter::new(
            BufWriter::with_capacity(PART_BYTES, Output(replies)),
            self.sparse,
        );
        let mut buffer = vec![0; PART_BYTES];
        let accept = &mut |exported: annal_volume::Exported| {
            let regions =
                match tar.begin(&exported.member, &exported.xattrs, &exported.data.regions) {
                    Ok(Some(regions)) => regions,
                    Ok(None) => {
                        let reason = "a tar cannot hold a socket".into();
                        return Ok(replies.send(Note::Skipped {
                            path: exported.member.path,
                            reason,
                        }));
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
        if let Err(error) = files
            .tools()
            .export(&context.caller, &self.path, accept, &mut |note| {
                replies.send(note)
            })
        {
            // Nobody may be listening any more.
            let _ = tar.abandon();
            return Err(error.into());
        }
        tar.finish()
            .map_err(|error| Failure::new(error, "check where the output is redirected"))
    }
}
