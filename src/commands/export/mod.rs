//! `annal export` and `annal cat`.

mod folder;
mod marker;

use std::ffi::OsStr;
use std::io::IsTerminal;

use annal_api::{Failure, Message, Result, commands as api};
use annal_archive::Sparse;

use super::Answer;
use crate::cli::Global;
use crate::notes::Listener;
use crate::output::emit;
use crate::target::Target;

pub use folder::to_folder;

pub fn to_tar(flags: &Global, typed: &OsStr, sparse: Sparse) -> Result<Answer> {
    if std::io::stdout().is_terminal() {
        return Err(Failure::new(
            "a tar is not written to a terminal",
            "redirect the output to a file or a pipe, or write to a folder with --to DIR",
        ));
    }
    let (target, path) = Target::path(flags, typed)?;
    let mut listener = Listener::new(flags, b".");
    target.ask(api::Export { path, sparse }, |note| listener.hear(note))?;
    Ok(if listener.has_unreadable {
        Answer::No
    } else {
        Answer::Yes
    })
}

pub fn cat(flags: &Global, typed: &OsStr) -> Result<Answer> {
    let (target, path) = Target::path(flags, typed)?;
    target.converse(api::Cat { path }, &mut |message| {
        if let Message::Output(bytes) = message {
            emit(&bytes);
        }
        true
    })?;
    Ok(Answer::Yes)
}
