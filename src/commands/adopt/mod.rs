//! `annal adopt`: a folder becomes a volume at the same path.
//!
//! The volume is filled and compared while it is mounted beside the folder, which is only read. The
//! two then change places in one rename. So whenever it is cut short, all files are at one of the two
//! paths, and the same command goes on from there.

mod users;

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use annal_api::commands::{ChangeReply, ImportSource};
use annal_api::text::printable;
use annal_api::{Failure, Passphrase, Result, commands as api, mounts, source, state, stores};
use annal_daemon::Plan;
use annal_volume::{Excludes, Note, Selection};
use rustix::fs::{CWD, RenameFlags};
use serde_json::json;

use crate::cli::{Adopt, Global};
use crate::output::{ask, quoted, say, warn, with_path};
use crate::target::Target;
use crate::{folders, passphrase};

/// The kernel dates a change by a clock that may be this far behind.
const CLOCK_TICK: Duration = Duration::from_millis(20);

struct Adoption<'a> {
    flags: &'a Global,
    plan: Plan,
    dir: PathBuf,
    /// The volume is mounted here at first, and the original is here in the end.
    beside: PathBuf,
    /// In the state directory while it is under way. It holds the folder's inode number.
    marker: PathBuf,
}

pub fn run(flags: &Global, adopt: &Adopt) -> Result<()> {
    let dir = adopt
        .dir
        .canonicalize()
        .map_err(|error| Failure::at(&adopt.dir, error))?;
    let plan = Plan::new(stores::locate(&adopt.store)?, true)?;
    let both = [plan.location.as_bytes(), b"\0", dir.as_os_str().as_bytes()].concat();
    let adoption = Adoption {
        flags,
        marker: plan.state_root.join(format!(
            "adopting-{:032x}",
            xxhash_rust::xxh3::xxh3_128(&both)
        )),
        beside: dir.with_added_extension("original"),
        plan,
        dir,
    };
    let is_here = std::env::current_dir().is_ok_and(|here| here.starts_with(&adoption.dir));
    let begun_on = std::fs::read_to_string(&adoption.marker)
        .ok()
        .map(|text| text.parse::<u64>().unwrap_or_default());
    let has_swapped = begun_on.is_some() && inode_of(&adoption.beside) == begun_on;
    if has_swapped {
        if mounts::containing(&adoption.dir).is_none() {
            adoption.mount_at(&passphrase::get(flags, false)?, &adoption.dir)?;
        }
    } else {
        adoption.require_adoptable(begun_on.is_some())?;
        let passphrase = adoption.make_volume(begun_on.is_some())?;
        let replaced = adoption.fill_and_swap(&passphrase);
        replaced.map_err(|failure| {
            let cause = format!("{}; the folder is as it was", failure.cause());
            Failure::new(cause, "put that right, and run the same command again")
        })?;
        adoption.mount_at(&passphrase, &adoption.dir)?;
    }
    std::fs::remove_file(&adoption.marker).map_err(|error| Failure::at(&adoption.marker, error))?;
    adoption.report();
    adoption.offer_service()?;
    if is_here && !flags.json {
        say(format!(
            "This shell is still in the original. Leave that now:\n  cd {}",
            shown(&adoption.dir)
        ));
    }
    Ok(())
}

fn inode_of(path: &Path) -> Option<u64> {
    let is_mounted = mounts::points().iter().any(|point| point == path);
    let found = path.symlink_metadata().ok().filter(|_| !is_mounted)?;
    Some(found.ino())
}

fn shown(path: &Path) -> String {
    quoted(path.as_os_str().as_bytes())
}

impl Adoption<'_> {
    fn require_adoptable(&self, has_begun: bool) -> Result<()> {
        let dir = &self.dir;
        let passphrase_file = self
            .flags
            .passphrase_file
            .as_ref()
            .and_then(|path| path.canonicalize().ok());
        if self.flags.volume.is_some() {
            return Err(Failure::new(
                "it does not take --volume",
                "write `annal adopt STORE DIR`",
            ));
        } else if !dir.is_dir() {
            return Err(Failure::new(
                "it is not a folder",
                "write `annal adopt STORE DIR`",
            ));
        } else if passphrase_file.is_some_and(|path| path.starts_with(dir)) {
            return Err(Failure::new(
                "the passphrase file is inside it, and could not be read without the passphrase",
                "keep that file elsewhere",
            ));
        } else if mounts::containing(dir).is_some() {
            return Err(Failure::new(
                "it is in a volume already",
                "`annal status` shows which",
            ));
        } else if let Some(point) = mounts::points().iter().find(|point| point.starts_with(dir)) {
            return Err(Failure::new(
                format!("a file system is mounted at {}", point.display()),
                "unmount it, or copy the files with `annal import`",
            ));
        } else if stores::overlap(&self.plan.location, dir)
            || stores::overlap(&self.plan.location, &self.beside)
        {
            return Err(Failure::new(
                "the store and the folder are inside each other",
                "choose a store elsewhere",
            ));
        } else if state::root()?.starts_with(dir) {
            return Err(Failure::new(
                "annal's state directory is inside it",
                "set ANNAL_STATE_DIR to a folder elsewhere",
            ));
        } else if !has_begun && self.beside.symlink_metadata().is_ok() {
            return Err(Failure::new(
                format!(
                    "{} exists, and the original is to be kept there",
                    self.beside.display()
                ),
                "move it away",
            ));
        }
        users::require_none(dir)
    }

    fn make_volume(&self, has_begun: bool) -> Result<Passphrase> {
        let exists = self.plan.state().is_ok();
        if has_begun && exists {
            self.mark()?;
            return passphrase::get(self.flags, false);
        } else if !exists {
            self.mark()?;
        }
        let made = super::init::create(self.flags, std::slice::from_ref(&self.plan.location), None);
        if made.is_err() && self.plan.state().is_err() {
            let _it_is_harmless = std::fs::remove_file(&self.marker);
        }
        made
    }

    fn mark(&self) -> Result<()> {
        let inode = inode_of(&self.dir).unwrap_or_default();
        let marked = std::fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.plan.state_root)
            .and_then(|()| std::fs::write(&self.marker, inode.to_string()))
            .and_then(|()| File::open(&self.marker)?.sync_all());
        marked.map_err(|error| Failure::at(&self.marker, error))
    }

    fn mount_at(&self, passphrase: &Passphrase, point: &Path) -> Result<()> {
        super::mount::start_daemon(self.flags, &self.plan, passphrase, point)
    }

    fn unmount_beside(&self) -> Result<()> {
        if let Some(mount) = mounts::containing(&self.beside) {
            super::unmount::unmount(&mount)?;
        }
        Ok(())
    }

    fn fill_and_swap(&self, passphrase: &Passphrase) -> Result<()> {
        self.unmount_beside()?;
        std::fs::create_dir_all(&self.beside).map_err(|error| Failure::at(&self.beside, error))?;
        let attempt = || {
            if self
                .beside
                .read_dir()
                .is_ok_and(|mut entries| entries.next().is_some())
            {
                return Err(Failure::new(
                    format!("{} is not empty", self.beside.display()),
                    "",
                ));
            }
            self.mount_at(passphrase, &self.beside)?;
            self.import()?;
            // What is compared is then read from the store.
            self.unmount_beside()?;
            self.mount_at(passphrase, &self.beside)?;
            let compared_from = SystemTime::now() - CLOCK_TICK;
            self.compare()?;
            self.unmount_beside()?;
            users::require_none(&self.dir)?;
            self.swap()?;
            let unchanged = require_unchanged(&self.beside, compared_from);
            if unchanged.is_err() {
                self.swap()?;
            }
            unchanged
        };
        let result = attempt();
        if result.is_err() && self.unmount_beside().is_ok() {
            let _only_if_it_is_empty = std::fs::remove_dir(&self.beside);
        }
        result
    }

    fn import(&self) -> Result<()> {
        let failed = |error| Failure::at(&self.dir, error);
        let opened = source::offer(
            File::open(&self.dir).map_err(failed)?,
            std::sync::mpsc::channel().0,
        );
        let (target, path) = Target::path(self.flags, self.beside.as_os_str())?;
        let command = api::Import {
            source: ImportSource {
                opened: Some(opened.map_err(failed)?),
                path: self.dir.clone(),
                scope: annal_archive::Scope {
                    one_file_system: false,
                    excludes_caches: false,
                },
            },
            proof: None,
            path,
            selection: Selection::default(),
        };
        let mut unreadable = None;
        target.ask(command, |reply| {
            if let ChangeReply::Note(Note::Unreadable { path, reason }) = reply {
                unreadable.get_or_insert(format!(
                    "{}{} cannot be read: {reason}",
                    self.dir.display(),
                    printable(&path)
                ));
            }
        })?;
        unreadable.map_or(Ok(()), |cause| Err(Failure::new(cause, "")))
    }

    fn compare(&self) -> Result<()> {
        folders::compare(
            [&self.dir, &self.beside],
            &Excludes::default(),
            &mut |unlike| {
                let path = printable(unlike.difference.path());
                Err(Failure::new(
                    format!("{}{path} differs from its copy", self.dir.display()),
                    "",
                ))
            },
        )
    }

    fn swap(&self) -> Result<()> {
        let swapped =
            rustix::fs::renameat_with(CWD, &self.dir, CWD, &self.beside, RenameFlags::EXCHANGE);
        swapped.map_err(|errno| Failure::at(&self.dir, errno.into()))
    }

    fn report(&self) {
        if self.flags.json {
            let object = with_path(json!({}), "mount", self.dir.as_os_str().as_bytes());
            return say(with_path(
                object,
                "original",
                self.beside.as_os_str().as_bytes(),
            ));
        }
        say(format!(
            "{} is now a mount, and keeps its past. Every byte has been compared.",
            shown(&self.dir)
        ));
        say(format!(
            "The original is kept, unencrypted, until you remove it:\n  rm -rf {}",
            shown(&self.beside)
        ));
    }

    /// A unit needs a passphrase that nobody has to type.
    fn offer_service(&self) -> Result<()> {
        let flags = self.flags;
        if flags.json {
            return Ok(());
        }
        let can_unlock = flags.passphrase_file.is_some() || flags.passphrase_command.is_some();
        if can_unlock && !flags.yes && ask("Mount it at each login?") == Some(true) {
            let words = ["annal", "service", "install", &self.plan.location].map(Into::into);
            let words = words.into_iter().chain([self.dir.clone().into()]).collect();
            if let crate::cli::Command::Install(crate::cli::InstallCommand::Service(install)) =
                crate::cli::parse(words)?.command
            {
                return super::service::run(flags, &install).map(drop);
            }
        }
        let both = format!(
            "{} {}",
            quoted(self.plan.location.as_bytes()),
            shown(&self.dir)
        );
        warn(&format!(
            "After a restart the folder is empty until it is mounted, by hand or at each login:\n  \
             annal mount {both}\n  annal service install {both} --passphrase-command COMMAND"
        ));
        Ok(())
    }
}

/// For what a program has written after it was compared.
fn require_unchanged(original: &Path, since: SystemTime) -> Result<()> {
    for entry in walkdir::WalkDir::new(original) {
        let entry = entry.map_err(|error| Failure::at(original, error.into()))?;
        let found = entry
            .path()
            .symlink_metadata()
            .map_err(|error| Failure::at(entry.path(), error))?;
        // The rename has just changed the folder itself, but not its entries.
        let (seconds, nanos) = if entry.depth() == 0 {
            (found.mtime(), found.mtime_nsec())
        } else {
            (found.ctime(), found.ctime_nsec())
        };
        let changed = SystemTime::UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanos as u32);
        // A date that is still to come says nothing.
        if (since..=SystemTime::now()).contains(&changed) {
            let name = entry.path().strip_prefix(original).unwrap_or(entry.path());
            return Err(Failure::new(
                format!("./{} was changed meanwhile", name.display()),
                "",
            ));
        }
    }
    Ok(())
}
