//! `annal import` and `annal export`.

use std::ffi::OsStr;
use std::io::IsTerminal;
use std::os::fd::AsRawFd;
use std::path::Path;

use super::Answer;
use super::notes::{Listener, change_tree};
use crate::cli::{Global, Import};
use crate::control::{ImportSource, Query, Reply, TreeQuery};
use crate::failure::{Failure, Result};
use crate::mounts;
use crate::output::{emit, show_progress};
use crate::target::Target;

pub fn import(flags: &Global, import: &Import) -> Result<Answer> {
    let failed = |error| Failure::at(&import.source, error);
    let (opened, own_path) = match &import.source {
        dash if dash == "-" && std::io::stdin().is_terminal() => {
            return Err(Failure::new("standard input is a terminal", "pipe a tar in"));
        }
        dash if dash == "-" => (None, "standard input".into()),
        // Whoever reads it opens it again, and a named pipe must be opened only once.
        typed => {
            let opened = rustix::fs::open(
                typed,
                rustix::fs::OFlags::PATH | rustix::fs::OFlags::CLOEXEC,
                rustix::fs::Mode::empty(),
            );
            (Some(opened.map_err(|errno| failed(errno.into()))?), mounts::resolve(Path::new(typed)).map_err(failed)?)
        }
    };
    let descriptor = opened.as_ref().map_or(std::io::stdin().as_raw_fd(), AsRawFd::as_raw_fd);
    // People also write what to leave out by its whole path.
    let (mut selection, top) = (import.selection.with(flags), format!("{}/", own_path.display()));
    selection
        .exclude
        .iter_mut()
        .filter(|pattern| pattern.starts_with(&top))
        .for_each(|pattern| pattern.replace_range(..top.len(), "/"));
    let source =
        ImportSource { pid: std::process::id(), descriptor, path: own_path, one_file_system: import.one_file_system };
    let (target, path) = Target::path(flags, &import.path)?;
    let query = TreeQuery::Import { source, path, selection };
    change_tree(flags, &target, query, import.selection.dry_run, "Imported")
}

pub fn export(flags: &Global, typed: &OsStr) -> Result<Answer> {
    if std::io::stdout().is_terminal() {
        return Err(Failure::new("a tar is not written to a terminal", "redirect the output to a file or a pipe"));
    }
    let ((target, path), mut listener, mut written) = (Target::path(flags, typed)?, Listener::new(flags, b"."), 0);
    target.ask(Query::Tree(TreeQuery::Export { path }), &mut |reply| {
        match reply {
            Reply::Note(note) => listener.hear(note),
            Reply::Output(bytes) => {
                emit(&bytes);
                written += bytes.len() as u64;
                show_progress(&listener.bar, written, 0);
            }
            _ => {}
        }
        true
    })?;
    Ok(if listener.has_unreadable { Answer::No } else { Answer::Yes })
}
