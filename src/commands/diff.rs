//! `annal diff`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use annal_api::commands::DiffReply;
use annal_api::{Failure, Result, commands as api, mounts, remote};
use annal_volume::{Excludes, Note};

use super::Answer;
use crate::cli::{Diff, Global};
use crate::folders;
use crate::notes::Listener;
use crate::patches::{Statistics, show_patch};
use crate::target::Target;

pub fn run(flags: &Global, diff: &Diff) -> Result<Answer> {
    let name = Path::new(diff.new.as_ref().unwrap_or(&diff.old))
        .file_name()
        .map_or(&b"."[..], OsStrExt::as_bytes);
    let mut listener = Listener::new(flags, name);
    let mut statistics = Statistics::default();
    let with_patches = diff.form.needs_patches(flags);
    let hear = |reply| match reply {
        DiffReply::Marker(None) => {}
        DiffReply::Marker(Some(marker)) => {
            let end = name
                .windows(marker.len())
                .rposition(|part| part == marker)
                .filter(|end| *end > 0);
            listener = Listener::new(flags, &name[..end.unwrap_or(name.len())]);
        }
        DiffReply::Note(note) => listener.hear(note),
        DiffReply::Patch(patch) => {
            listener.has_differences = true;
            if diff.form.stat {
                statistics.add(flags, &listener, &patch);
            } else {
                show_patch(flags, &listener, patch);
            }
        }
    };
    crate::terminal::use_pager();
    match &diff.new {
        Some(new) if flags.volume.is_none() && are_apart(&diff.old, new) => {
            compare_here(diff, new, with_patches, hear)?
        }
        _ => compare_in_volume(flags, diff, with_patches, hear)?,
    }
    statistics.show();
    if listener.has_unreadable {
        return Err(Failure::new(
            "not everything could be read",
            "the past needs the permissions of both then and now",
        ));
    }
    Ok(if listener.has_differences {
        Answer::No
    } else {
        Answer::Yes
    })
}

/// Whether one is in a mount, and the other is outside it or in one of another daemon.
fn are_apart(old: &OsStr, new: &OsStr) -> bool {
    let daemon = |typed: &OsStr| {
        // A link is compared itself, and is where its folder is.
        let whole = std::path::absolute(typed).ok()?;
        let place = if whole.is_symlink() && !whole.is_dir() {
            whole.parent()?
        } else {
            &whole
        };
        Some(mounts::containing(&mounts::resolve(place).ok()?)?.source)
    };
    !remote::is_url(old) && !remote::is_url(new) && daemon(old) != daemon(new)
}

fn compare_in_volume(
    flags: &Global,
    diff: &Diff,
    with_patches: bool,
    hear: impl FnMut(DiffReply),
) -> Result<()> {
    let (target, old) = Target::path(flags, &diff.old)?;
    let new = diff
        .new
        .as_ref()
        .map(|typed| target.beside(typed))
        .transpose()?;
    let command = api::Diff {
        old,
        new: new.map(|(other, path)| other.spot(path)),
        exclude: diff.form.exclude.clone(),
        with_patches,
    };
    target.ask(command, hear)
}

fn compare_here(
    diff: &Diff,
    new: &OsStr,
    with_patches: bool,
    mut hear: impl FnMut(DiffReply),
) -> Result<()> {
    let excludes = Excludes::new(&diff.form.exclude)?;
    folders::compare(
        [Path::new(&diff.old), Path::new(new)],
        &excludes,
        &mut |unlike| {
            hear(if with_patches {
                DiffReply::Patch(unlike.patch()?)
            } else {
                DiffReply::Note(Note::Differs(unlike.difference))
            });
            Ok(())
        },
    )
}
