//! Handing a tree out, as a tar or in pieces.

use std::io::{self, BufWriter, Write};

use annal_api::commands::{Export, Extract, Piece};
use annal_api::{Failure, Result};
use annal_archive::TarWriter;
use annal_log::codec::encode_onto;
use annal_volume::{Error, Exported, Files, Note};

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
        let accept = &mut |exported: Exported| {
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

/// Gathers pieces into outputs.
struct Pieces<'a, 'b> {
    replies: &'a Replies<'b, Note>,
    gathered: Vec<u8>,
}

impl Pieces<'_, '_> {
    fn add(&mut self, piece: &Piece) -> annal_volume::Result<()> {
        self.gathered = encode_onto(piece, std::mem::take(&mut self.gathered));
        if self.gathered.len() < PART_BYTES {
            return Ok(());
        }
        let full = std::mem::replace(&mut self.gathered, Vec::with_capacity(2 * PART_BYTES));
        if self.replies.output(full) {
            Ok(())
        } else {
            Err(Error::Stopped)
        }
    }

    fn add_content(
        &mut self,
        file: &Exported,
        from: u64,
        buffer: &mut [u8],
    ) -> annal_volume::Result<()> {
        for region in &file.data.regions {
            for offset in (region.start.max(from)..region.end).step_by(buffer.len()) {
                let bytes = (region.end - offset).min(buffer.len() as u64) as usize;
                match file.data.read_at(offset, &mut buffer[..bytes]) {
                    // The other files are worth having.
                    Err(Error::Storage(annal_log::Error::Damaged(cause))) => {
                        return self.add(&Piece::Damaged(cause));
                    }
                    read => read?,
                };
                self.add(&Piece::Data(offset, &buffer[..bytes]))?;
            }
        }
        Ok(())
    }
}

/// The path that opens what `path` did at the moment of an earlier attempt.
fn path_at(context: &Context, files: &Files, path: &[u8], moment: &str) -> Result<Vec<u8>> {
    let names = files.names();
    let then = match names.find_subject(&context.caller, path)? {
        Some(now) if names.spell_moment(&now.view) == moment => return Ok(path.to_vec()),
        Some(now) => names.with_moment(&now.path, moment)?,
        None => names.with_moment(path, moment)?,
    };
    match names.subject(&context.caller, &then) {
        Ok(found) if names.spell_moment(&found.view) == moment => Ok(then),
        Err(error @ Error::Storage(_)) => Err(error.into()),
        _ => Err(Failure::new(
            "the folder has an unfinished export of a moment that this volume does not keep",
            "delete the folder, or name another",
        )),
    }
}

impl Handle for Extract {
    fn handle(self, context: &Context, replies: &Replies<Note>) -> Result<()> {
        let files = context.files()?;
        let (path, done) = match self.resumed {
            Some((moment, done)) => (path_at(context, &files, &self.path, &moment)?, done),
            None => (self.path, Default::default()),
        };
        let mut pieces = Pieces {
            replies,
            gathered: Vec::new(),
        };
        let mut buffer = vec![0; PART_BYTES];
        let mut members = 0;
        let accept = &mut |mut exported: Exported| {
            if members == 0 {
                pieces.add(&Piece::Moment(files.names().spell_moment(exported.view)))?;
            }
            members += 1;
            let xattrs = std::mem::take(&mut exported.xattrs);
            pieces.add(&Piece::Member(exported.member.clone().into(), xattrs))?;
            if members >= done.members {
                let from = if members == done.members {
                    done.offset
                } else {
                    0
                };
                pieces.add_content(&exported, from, &mut buffer)?;
            }
            Ok(true)
        };
        let notes = &mut |note| replies.send(note);
        let exported = files.tools().export(&context.caller, &path, accept, notes);
        replies.output(pieces.gathered);
        Ok(exported?)
    }
}
