//! `annal import`.

use std::fs::File;
use std::io::{IsTerminal, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use annal_api::commands::ImportSource;
use annal_api::{Failure, Result, commands as api, mounts, source};
use annal_archive::{FolderSource, Scope};
use annal_fs::{Kind, MEMBER_BYTES, MemberSource};
use annal_volume::{Excludes, Selection};

use super::Answer;
use super::restore::{Changed, Done, change_and_report};
use crate::cli::{Global, Import, Omissions};
use crate::target::Target;

const MAX_LIST_BYTES: u64 = 1 << 20;

pub fn run(flags: &Global, import: &Import) -> Result<Answer> {
    let (target, path) = Target::path(flags, &import.path)?;
    let outcome = into(flags, &target.waiting(import.wait), path, import)?.outcome;
    Ok(if outcome.unreadable > 0 {
        Answer::No
    } else {
        Answer::Yes
    })
}

pub fn into(flags: &Global, target: &Target, path: Vec<u8>, import: &Import) -> Result<Changed> {
    let failed = |error| Failure::at(&import.source, error);
    let (opened, own_path) = open(import)?;
    let scope = Scope {
        one_file_system: import.omissions.one_file_system,
        excludes_caches: import.omissions.exclude_caches,
    };
    let selection = Selection {
        exclude: patterns(&import.omissions, &own_path)?,
        dry_run: import.dry_run,
        is_confirmed: flags.yes,
        ..Selection::default()
    };
    let excludes = Excludes::new(&selection.exclude)?;
    let is_folder = opened.metadata().map_err(failed)?.is_dir();
    if scope.excludes_caches && !is_folder {
        return Err(Failure::new(
            "--exclude-caches is for a folder, and this is a tar",
            "give that flag to the tar that makes it",
        ));
    }
    if is_folder && std::io::stderr().is_terminal() {
        let folder = own_path.clone();
        let total = target.expected_bytes();
        let volume = target.unmounted_volume().map(PathBuf::from);
        std::thread::spawn(move || measure(&folder, volume, scope, &excludes, total));
    }
    let (failures, read_failure) = std::sync::mpsc::channel();
    let source = ImportSource {
        opened: Some(source::offer(opened, failures).map_err(failed)?),
        path: own_path,
        scope,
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
    change_and_report(flags, target, command, &selection, Done::Imported)
        // To the importer, a tar that could not be read only looks cut short.
        .map_err(|failure| read_failure.try_recv().map_or(failure, failed))
}

/// The source, and its own path.
fn open(import: &Import) -> Result<(File, PathBuf)> {
    let failed = |error| Failure::at(&import.source, error);
    if import.source != "-" {
        let opened = File::open(&import.source).map_err(failed)?;
        return Ok((
            opened,
            mounts::resolve(Path::new(&import.source)).map_err(failed)?,
        ));
    }
    if std::io::stdin().is_terminal() {
        return Err(Failure::new(
            "standard input is a terminal",
            "pipe a tar in",
        ));
    }
    let input = std::io::stdin()
        .as_fd()
        .try_clone_to_owned()
        .map_err(failed)?;
    Ok((input.into(), "standard input".into()))
}

/// Each is a name, or a path from the source.
pub fn patterns(omissions: &Omissions, source: &Path) -> Result<Vec<String>> {
    let mut patterns = omissions.exclude.clone();
    for file in &omissions.exclude_from {
        patterns.extend(read_patterns(file)?);
    }
    // People also write what to leave out by its whole path.
    let home = std::env::home_dir().and_then(|home| mounts::resolve(&home).ok());
    let top = format!("{}/", source.display());
    for pattern in &mut patterns {
        let mut in_home = ["~/", "$HOME/", "${HOME}/"]
            .iter()
            .filter_map(|start| pattern.strip_prefix(start));
        if let (Some(home), Some(rest)) = (&home, in_home.next()) {
            *pattern = home.join(rest).display().to_string();
        }
        if pattern.starts_with(&top) {
            pattern.replace_range(..top.len(), "/");
        }
    }
    Ok(patterns)
}

fn read_patterns(file: &Path) -> Result<Vec<String>> {
    let mut bytes = Vec::new();
    File::open(file)
        .and_then(|opened| opened.take(MAX_LIST_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| Failure::at(file, error))?;
    let refused =
        |cause: &str, hint| Err(Failure::new(format!("{} {cause}", file.display()), hint));
    if bytes.len() as u64 > MAX_LIST_BYTES {
        return refused(
            "is larger than 1 MiB",
            "use patterns such as *.o in place of single names",
        );
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed || text.contains('\0') {
        return refused("is not text in UTF-8", "save it as UTF-8");
    }
    let lines = text.split(['\n', '\r']).map(str::trim);
    let patterns: Vec<_> = lines
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .collect();
    let is_rule = |line: &&&str| {
        ["!", "+ ", "- "]
            .iter()
            .any(|start| line.starts_with(start))
    };
    match patterns.iter().find(is_rule) {
        Some(line) => refused(
            &format!("has the rule {line:?}, and annal takes only patterns to leave out"),
            "remove that line, or write ? for the first character of a name that starts so",
        ),
        None => Ok(patterns.into_iter().map(String::from).collect()),
    }
}

/// Adds up a folder as the import's progress will, while that runs.
fn measure(
    folder: &Path,
    volume: Option<PathBuf>,
    scope: Scope,
    excludes: &Excludes,
    total: Arc<AtomicU64>,
) -> Option<()> {
    let own = volume.into_iter().chain(annal_api::state::root());
    let inside = own.filter_map(|own| {
        Some([b"/", own.strip_prefix(folder).ok()?.as_os_str().as_bytes()].concat())
    });
    let mut members =
        FolderSource::new(File::open(folder).ok()?.into(), scope, inside.collect()).ok()?;
    let mut bytes: u64 = 0;
    while let Some(found) = members.next().ok()? {
        if let Some(member) = found.ok().filter(|member| !excludes.covers(&member.path)) {
            bytes = bytes.saturating_add(member.size + MEMBER_BYTES);
            if member.kind == Kind::Folder {
                let _the_import_will_say = members.names();
            }
        }
    }
    total.store(bytes, Ordering::Relaxed);
    Some(())
}
