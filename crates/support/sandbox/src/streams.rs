//! A command's standard streams.
//!
//! A descriptor of a file is on a mount that can be written, and would let the command change the
//! file's mode or open it again for writing. So the command gets a pipe in its place. A terminal is
//! [replaced](crate::terminal) too.

use std::fs::File;
use std::io::{self, IsTerminal, PipeReader, Seek, SeekFrom, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use rustix::fs::{FileType, fstat};
use rustix::stdio::{stderr, stdin, stdout};

pub struct Streams {
    pub given: [OwnedFd; 3],
    /// These are to be the command's own terminal, and what is given for them is not used.
    pub on_terminal: [bool; 3],
    pub copiers: Copiers,
}

/// The threads between the command's pipes and the files. Each returns how much it has copied.
#[derive(Default)]
pub struct Copiers {
    output: Vec<JoinHandle<io::Result<u64>>>,
    input: Option<Feeder>,
}

struct Feeder {
    thread: JoinHandle<io::Result<u64>>,
    is_stopped: Arc<AtomicBool>,
    unread: PipeReader,
    file: File,
}

impl Feeder {
    fn start(mut file: File) -> io::Result<(Self, OwnedFd)> {
        let (reader, mut writer) = io::pipe()?;
        let start = file.stream_position()?;
        let is_stopped = Arc::new(AtomicBool::new(false));
        let source = file.try_clone()?;
        let stop = is_stopped.clone();
        let thread = std::thread::spawn(move || {
            let mut bytes = vec![0; 64 << 10];
            let mut copied = 0;
            while !stop.load(Ordering::Relaxed)
                && let count @ 1.. = source.read_at(&mut bytes, start + copied)?
            {
                writer.write_all(&bytes[..count])?;
                copied += count as u64;
            }
            Ok(copied)
        });
        Ok((
            Self {
                thread,
                is_stopped,
                unread: reader.try_clone()?,
                file,
            },
            reader.into(),
        ))
    }

    /// Leaves the file just after what the command has read, for the next one in a loop.
    fn finish(mut self) -> io::Result<()> {
        self.is_stopped.store(true, Ordering::Relaxed);
        let unread = io::copy(&mut self.unread, &mut io::sink())?;
        let copied = self.thread.join().expect("it only copies")?;
        self.file
            .seek(SeekFrom::Current(copied.saturating_sub(unread) as i64))
            .map(drop)
    }
}

impl Copiers {
    /// Call it when no process has the pipes any more.
    pub fn finish(self) -> io::Result<()> {
        let join =
            |thread: JoinHandle<io::Result<u64>>| thread.join().expect("it only copies").map(drop);
        self.output.into_iter().try_for_each(join)?;
        self.input.map_or(Ok(()), Feeder::finish)
    }

    fn for_output(&mut self, stream: BorrowedFd) -> io::Result<OwnedFd> {
        if stream.is_terminal() {
            return nothing();
        } else if !is_stored(stream)? {
            return stream.try_clone_to_owned();
        }
        let (mut reader, writer) = io::pipe()?;
        let mut file = File::from(stream.try_clone_to_owned()?);
        // With its own types `io::copy` would splice. That keeps the file's offset while it waits, and
        // so writes over what others have added meanwhile.
        let copy = move || io::copy::<dyn io::Read, dyn Write>(&mut reader, &mut file);
        self.output.push(std::thread::spawn(copy));
        Ok(writer.into())
    }

    fn for_input(&mut self, stream: BorrowedFd) -> io::Result<OwnedFd> {
        if stream.is_terminal() {
            return nothing();
        } else if !is_stored(stream)? {
            return stream.try_clone_to_owned();
        }
        let (feeder, reader) = Feeder::start(stream.try_clone_to_owned()?.into())?;
        self.input = Some(feeder);
        Ok(reader)
    }
}

fn nothing() -> io::Result<OwnedFd> {
    Ok(File::open("/dev/null")?.into())
}

fn is_stored(stream: BorrowedFd) -> io::Result<bool> {
    let kind = FileType::from_raw_mode(fstat(stream)?.st_mode);
    Ok(matches!(
        kind,
        FileType::RegularFile | FileType::BlockDevice | FileType::Directory
    ))
}

impl Streams {
    pub fn new(has_input: bool) -> io::Result<Self> {
        let mut copiers = Copiers::default();
        let output = copiers.for_output(stdout())?;
        let identity = |stream| fstat(stream).map(|found| (found.st_dev, found.st_ino));
        // One pipe keeps the two in order.
        let is_one_file = is_stored(stderr())? && identity(stdout())? == identity(stderr())?;
        let errors = if is_one_file {
            output.try_clone()?
        } else {
            copiers.for_output(stderr())?
        };
        let input = if has_input {
            copiers.for_input(stdin())?
        } else {
            nothing()?
        };
        Ok(Self {
            given: [input, output, errors],
            on_terminal: [
                has_input && stdin().is_terminal(),
                stdout().is_terminal(),
                stderr().is_terminal(),
            ],
            copiers,
        })
    }
}
