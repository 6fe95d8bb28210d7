//! `annal export --to`. One thread fetches, one writes, and one saves how far that has got.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use annal_api::commands::Piece;
use annal_api::text::{printable, show_size};
use annal_api::{Failure, Message, Result, commands as api};
use annal_archive::{FolderWriter, Position};
use annal_fs::{Kind, Member};
use serde_json::json;

use super::marker::{self, Marker, State};
use crate::cli::Global;
use crate::commands::Answer;
use crate::notes::Listener;
use crate::output::{Progress, say, warn};
use crate::target::Target;
use crate::units::count;

const OUTPUTS_QUEUED: usize = 8;
const SAVE_EVERY: Duration = Duration::from_secs(1);

struct Restoration<'a> {
    folder: &'a Path,
    state: State,
    /// These two come with the first member.
    marker: Option<Arc<Marker>>,
    writer: Option<FolderWriter>,
    saving: Option<JoinHandle<io::Result<()>>>,
    saved_at: Instant,
    progress: Progress,
    files: u64,
    bytes: u64,
    problems: u64,
}

pub fn to_folder(flags: &Global, typed: &OsStr, folder: &Path) -> Result<Answer> {
    let (target, path) = Target::path(flags, typed)?;
    let mut restoration = Restoration::new(folder, &path)?;
    let state = &restoration.state;
    let resumed = restoration
        .marker
        .is_some()
        .then(|| (state.moment.clone(), state.position));
    let mut listener = Listener::new(flags, b".");
    let (outputs, received) = mpsc::sync_channel(OUTPUTS_QUEUED);
    let (asked, written) = std::thread::scope(|scope| {
        let writing = scope.spawn(|| restoration.take_all(received));
        let asked = target.converse(api::Extract { path, resumed }, &mut |message| {
            match message {
                Message::Output(pieces) => return outputs.send(pieces).is_ok(),
                Message::Reply(note) => listener.hear(note),
                Message::Notice(_) => {}
            }
            true
        });
        drop(outputs);
        (asked, writing.join().expect("writing does not panic"))
    });
    let written = written
        .map_err(|error| unwritable(folder, &error))
        .and(asked);
    let ended = written.and_then(|()| {
        restoration
            .finish()
            .map_err(|error| unwritable(folder, &error))
    });
    if let Err(failure) = ended {
        restoration.break_off();
        return Err(failure);
    }
    restoration.report(flags);
    Ok(if listener.has_unreadable || restoration.problems > 0 {
        Answer::No
    } else {
        Answer::Yes
    })
}

fn unwritable(folder: &Path, error: &io::Error) -> Failure {
    let hint = match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            "free some space there, and run the same command to go on"
        }
        _ => "give --to a new or empty folder that you may write to",
    };
    Failure::new(format!("{}: {error}", folder.display()), hint)
}

impl<'a> Restoration<'a> {
    fn new(folder: &'a Path, path: &[u8]) -> Result<Self> {
        let new = State {
            source: xxhash_rust::xxh3::xxh3_64(path),
            moment: String::new(),
            position: Position::default(),
        };
        let found = Marker::find(folder).map_err(|error| unwritable(folder, &error))?;
        if found
            .as_ref()
            .is_some_and(|(_, state)| state.source != new.source)
        {
            return Err(Failure::new(
                format!(
                    "{} has an unfinished export of another path",
                    folder.display()
                ),
                "repeat that command to finish it, or name another folder",
            ));
        }
        let (marker, state) = found.unzip();
        Ok(Self {
            folder,
            state: state.unwrap_or(new),
            marker: marker.map(Arc::new),
            writer: None,
            saving: None,
            saved_at: Instant::now(),
            progress: Progress::default(),
            files: 0,
            bytes: 0,
            problems: 0,
        })
    }

    fn take_all(&mut self, outputs: mpsc::Receiver<Vec<u8>>) -> io::Result<()> {
        for output in outputs {
            let mut rest = &output[..];
            while !rest.is_empty() {
                self.take(Piece::take(&mut rest)?)?;
            }
            self.progress.set(self.bytes, 0);
            self.tell_problems();
            self.save_if_due()?;
        }
        Ok(())
    }

    fn take(&mut self, piece: Piece) -> io::Result<()> {
        if let (Piece::Member(first, _), None) = (&piece, &self.writer) {
            self.start(first)?;
        }
        match (piece, &mut self.writer) {
            (Piece::Moment(moment), _) if self.marker.is_some() && moment != self.state.moment => {
                Err(io::Error::other("what is there is from another moment"))
            }
            (Piece::Moment(moment), _) => {
                self.state.moment = moment;
                Ok(())
            }
            (Piece::Member(mut member, xattrs), Some(writer)) => {
                self.files += u64::from(member.kind != Kind::Folder);
                // A backup of a folder that was being exported to has one too.
                if member.path.strip_prefix(b"/") == Some(marker::NAME.as_bytes()) {
                    member.path.push(b'~');
                }
                writer.begin(*member, xattrs)
            }
            (Piece::Data(offset, bytes), Some(writer)) => {
                self.bytes += bytes.len() as u64;
                writer.write(offset, bytes)
            }
            (Piece::Damaged(cause), Some(writer)) => {
                writer.abandon_file(format!("it is damaged in the volume: {cause}"))
            }
            (_, None) => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// A tree needs an empty folder, and one file only a name that is free.
    fn start(&mut self, first: &Member) -> io::Result<()> {
        let resumed = self.marker.is_some().then_some(self.state.position);
        if resumed.is_none() {
            std::fs::create_dir_all(self.folder)?;
            for entry in std::fs::read_dir(self.folder)? {
                let name = entry?.file_name();
                if first.path.is_empty() && name != "lost+found" {
                    return Err(io::Error::other("it is not empty"));
                } else if first.path.strip_prefix(b"/") == Some(name.as_bytes()) {
                    return Err(io::Error::other(format!(
                        "it has {} already",
                        name.display()
                    )));
                }
            }
            self.marker = Some(Arc::new(Marker::create(self.folder, &self.state)?));
        }
        self.writer = Some(FolderWriter::new(File::open(self.folder)?.into(), resumed));
        Ok(())
    }

    fn tell_problems(&mut self) {
        let problems = self
            .writer
            .iter_mut()
            .flat_map(|writer| writer.problems.drain(..));
        for (path, cause) in problems {
            self.problems += 1;
            let path = printable(path.get(1..).unwrap_or(b"."));
            self.progress.aside(|| {
                warn(&format!(
                    "cannot restore {path}: {}",
                    printable(cause.as_bytes())
                ))
            });
        }
    }

    fn await_saving(&mut self) -> io::Result<()> {
        self.saving.take().map_or(Ok(()), |saving| {
            saving.join().expect("saving does not panic")
        })
    }

    fn start_saving(&mut self) {
        let (Some(marker), Some(writer)) = (self.marker.clone(), &self.writer) else {
            return;
        };
        self.state.position = writer.position();
        let state = self.state.clone();
        self.saved_at = Instant::now();
        self.saving = Some(std::thread::spawn(move || marker.save(&state)));
    }

    fn save_if_due(&mut self) -> io::Result<()> {
        if self.saved_at.elapsed() >= SAVE_EVERY
            && self.saving.as_ref().is_none_or(JoinHandle::is_finished)
        {
            // A sync that follows a failed one can succeed, with the bytes still missing.
            self.await_saving().inspect_err(|_| self.marker = None)?;
            self.start_saving();
        }
        Ok(())
    }

    fn break_off(&mut self) {
        self.tell_problems();
        if self.await_saving().is_ok() {
            self.start_saving();
            let _the_next_attempt_starts_earlier = self.await_saving();
        }
    }

    fn finish(&mut self) -> io::Result<()> {
        let saved = self.await_saving();
        let (Some(marker), Some(writer)) = (self.marker.take(), &mut self.writer) else {
            return Err(io::ErrorKind::UnexpectedEof.into());
        };
        saved?;
        writer.sync()?;
        marker.remove()?;
        writer.finish()?;
        self.tell_problems();
        self.progress = Progress::default();
        Ok(())
    }

    fn report(&self, flags: &Global) {
        if flags.json {
            return say(json!({
                "files": self.files, "written_bytes": self.bytes, "problems": self.problems,
                "moment": self.state.moment,
            }));
        }
        let problems = match self.problems {
            0 => String::new(),
            some => format!(", with {}", count(some, "problem")),
        };
        say(format!(
            "Exported {} to {}{problems}, and wrote {}.",
            count(self.files, "file"),
            printable(self.folder.as_os_str().as_bytes()),
            show_size(self.bytes),
        ));
    }
}
