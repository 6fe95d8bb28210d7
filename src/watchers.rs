//! Telling editors and file watchers what a command has changed.
//!
//! The kernel makes events only for calls that go through it, and gives a FUSE daemon no way to add
//! any. So the command makes a call for each file that changes nothing, and looks like a write.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use annal_api::commands::{Log, LogFilter, LogForm, LogReply};
use annal_volume::{Difference, Outcome};
use rustix::fs::{FallocateFlags, FileType, Mode, OFlags};

use crate::target::Target;

/// With more, a watcher's queue would overflow.
const MOST_FILES: u64 = 8192;

/// Best effort: the change has been made either way.
pub fn tell_of(target: &Target, outcome: &Outcome) {
    let files = outcome.added + outcome.modified + outcome.renamed;
    if outcome.action.is_none() || !target.is_in_a_mount() || !(1..=MOST_FILES).contains(&files) {
        return;
    }
    let log = Log {
        path: outcome.path.clone(),
        form: LogForm::Actions,
        filter: LogFilter {
            action: outcome.action,
            ..LogFilter::default()
        },
        with_entries: true,
        ..Log::default()
    };
    let mut paths = Vec::new();
    let _ = target.ask(log, |reply| match reply {
        LogReply::Entry(Difference::Deleted(_)) => {}
        LogReply::Entry(entry) => {
            paths.push(target.show_whole(&[&outcome.path, entry.path()].concat()))
        }
        _ => {}
    });
    for path in paths {
        let _ = touch_in_vain(Path::new(OsStr::from_bytes(&path)));
    }
}

fn touch_in_vain(path: &Path) -> rustix::io::Result<()> {
    let mode = rustix::fs::lstat(path)?.st_mode;
    // Any write takes a program's privileges away.
    let is_privileged = mode & 0o6000 != 0
        || rustix::fs::lgetxattr(path, "security.capability", &mut [0u8; 0]).is_ok();
    if FileType::from_raw_mode(mode) != FileType::RegularFile || is_privileged {
        return Ok(());
    }
    let flags = OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = rustix::fs::open(path, flags, Mode::empty())?;
    // annal sets no space aside, so to ask for some changes nothing.
    rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, 0, 1)
}
