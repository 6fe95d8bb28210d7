//! `annal import` and `annal export`.

use std::ffi::OsStr;
use std::fs::File;
use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::path::Path;

use annal_api::commands::ImportSource;
use annal_api::{Failure, Result, commands as api, mounts, source};
use annal_archive::Sparse;

use super::Answer;
use super::restore::{Done, change_tree};
use crate::cli::{Global, Import};
use crate::notes::Listener;
use crate::target::Target;

pub fn import(flags: &Global, import: &Import) -> Result<Answer> {
    let failed = |error| Failure::at(&import.source, error);
    let (opened, own_path) = match &import.source {
        dash if dash == "-" && std::io::stdin().is_terminal() => {
            return Err(Failure::new(
                "standard input is a terminal",
                "pipe a tar in",
            ));
        }
        dash if dash == "-" => {
            let input = std::io::stdin()
                .as_fd()
                .try_clone_to_owned()
                .map_err(failed)?;
            (File::from(input), "standard input".into())
        }
        typed => (
            File::open(typed).map_err(failed)?,
            mounts::resolve(Path::new(typed)).map_err(failed)?,
        ),
    };
    // People also write what to leave out by its whole path.
    let mut selection = import.selection.with(flags);
    let top = format!("{}/", own_path.display());
    for pattern in selection
        .exclude
        .iter_mut()
        .filter(|pattern| pattern.starts_with(&top))
    {
        pattern.replace_range(..top.len(), "/");
    }
    let (target, path) = Target::path(flags, &import.path)?;
    let (failures, read_failure) = std::sync::mpsc::channel();
    let opened = Some(source::offer(opened, failures).map_err(failed)?);
    let source = ImportSource {
        opened,
        path: own_path,
        one_file_system: import.one_file_system,
    };
    // Only `last` makes an import shorten history, and stretching a passphrase takes time.
    let may_displace = !target.opens_volume()
        && target
            .get(api::ShowLimits)
            .is_ok_and(|limits| limits.policy.last > 0);
    let proof = if may_displace {
        target.offered_proof()?
    } else {
        None
    };
    let command = api::Import {
        proof,
        source,
        path,
        selection: selection.clone(),
    };
    change_tree(flags, &target, command, &selection, Done::Imported)
        // To the importer, a tar that could not be read only looks cut short.
        .map_err(|failure| read_failure.try_recv().map_or(failure, failed))
}

pub fn export(flags: &Global, typed: &OsStr, sparse: Sparse) -> Result<Answer> {
    if std::io::stdout().is_terminal() {
        return Err(Failure::new(
            "a tar is not written to a terminal",
            "redirect the output to a file or a pipe",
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
