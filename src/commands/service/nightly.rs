//! One night's backup, and the record of how it went.

use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use annal_api::text::printable;
use annal_api::{Failure, Result, state};
use annal_env::{Env, WallNanos};
use serde::{Deserialize, Serialize};

use super::unit::{absolute, locate};
use crate::cli::{Global, Import, Service};
use crate::commands::restore::Changed;
use crate::commands::{Answer, check, import};
use crate::output::{local_minute, warn};
use crate::target::{Target, from_root};
use crate::units::count;

/// For a writer elsewhere, such as another machine's backup.
const PATIENCE: Duration = Duration::from_secs(6 * 3600);
/// A timer that was never started fails in no other way.
const OVERDUE_AFTER: WallNanos = 3 * 24 * 3600 * 1_000_000_000;

/// The last run of a backup.
#[derive(Default, Serialize, Deserialize)]
pub struct Run {
    pub source: String,
    pub volume: String,
    /// Before the first run, when the timer was installed.
    began: WallNanos,
    is_unfinished: bool,
    failure: Option<String>,
    pub succeeded: Option<WallNanos>,
}

fn folder() -> Result<PathBuf> {
    Ok(state::root()?.join("backups"))
}

fn records() -> impl Iterator<Item = PathBuf> {
    let entries = folder()
        .ok()
        .and_then(|folder| std::fs::read_dir(folder).ok());
    let paths = entries
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    paths.filter(|path| {
        path.extension()
            .is_some_and(|extension| extension == "json")
    })
}

/// `None` while a run has it.
fn try_lock(record: &Path) -> io::Result<Option<File>> {
    let lock = File::create(record.with_extension("lock"))?;
    match lock.try_lock() {
        Ok(()) => Ok(Some(lock)),
        Err(std::fs::TryLockError::WouldBlock) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Each with what is wrong with it, if anything is.
pub fn last_runs() -> Vec<(Run, Option<String>)> {
    let mut paths: Vec<_> = records().collect();
    paths.sort();
    let judged = |path: PathBuf| {
        let run = Run::read(&path)?;
        let problem = run.problem(&path);
        Some((run, problem))
    };
    paths.into_iter().filter_map(judged).collect()
}

impl Run {
    fn read(path: &Path) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(path).ok()?).ok()
    }

    /// Its record, and what that has or would start with.
    fn find(name: &str, service: &Service, source: &Path) -> Result<(PathBuf, Self)> {
        let folder = folder()?;
        state::make_private(&folder).map_err(|error| Failure::at(&folder, error))?;
        let path = folder.join(name).with_extension("json");
        let run = Self {
            source: printable(source.as_os_str().as_bytes()),
            volume: printable(locate(&service.mount.volume)?.as_bytes()),
            began: Env::system().wall(),
            ..Self::read(&path).unwrap_or_default()
        };
        Ok((path, run))
    }

    fn write(&self, path: &Path) -> Result<()> {
        let staged = path.with_extension("new");
        let text = serde_json::to_vec(self).expect("it is plain data");
        let written = std::fs::write(&staged, text).and_then(|()| std::fs::rename(&staged, path));
        written.map_err(|error| Failure::at(path, error))
    }

    /// For a timer that has been installed.
    pub(super) fn expect(name: &str, service: &Service, source: &Path) -> Result<()> {
        let (path, run) = Self::find(name, service, source)?;
        if path.exists() {
            Ok(())
        } else {
            run.write(&path)
        }
    }

    /// Returns whether there were any.
    pub(super) fn remove_all(prefix: &str) -> Result<bool> {
        let is_named = |path: &PathBuf| {
            path.file_name()
                .is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes()))
        };
        let paths: Vec<_> = records().filter(is_named).collect();
        for path in &paths {
            std::fs::remove_file(path).map_err(|error| Failure::at(path, error))?;
        }
        Ok(!paths.is_empty())
    }

    fn problem(&self, record: &Path) -> Option<String> {
        let began = local_minute(self.began);
        if self.is_unfinished && matches!(try_lock(record), Ok(Some(_))) {
            Some(format!("the run of {began} was cut short"))
        } else if let Some(failure) = &self.failure {
            Some(failure.clone())
        } else if !self.is_unfinished && Env::system().wall() > self.began + OVERDUE_AFTER {
            Some(format!(
                "it has not run since {began}; see `systemctl --user list-timers`"
            ))
        } else {
            None
        }
    }
}

pub fn run(flags: &Global, service: &Service) -> Result<Answer> {
    let source = absolute(service.backup.as_ref().expect("it is required"))?;
    let what = format!("back up {}", source.display());
    let (record, mut run) = Run::find(&super::backup::name(service, &source)?, service, &source)?;
    let Some(_running) = try_lock(&record).map_err(|error| Failure::at(&record, error))? else {
        let failure = Failure::new("that backup is running already", "wait for it to end");
        return Err(failure.during(format!("cannot {what}")));
    };
    run.is_unfinished = true;
    // A full disk is no reason to make no backup.
    let recorded = run.write(&record);

    let result = back_up(flags, service, &source);
    let failure = match &result {
        Ok(problem) => problem.clone(),
        Err(failure) => Some(failure.cause().to_owned()),
    };
    match &failure {
        Some(cause) => announce(service, &run, "backup-failed", cause),
        None if run.failure.is_some() => announce(service, &run, "ok", ""),
        None => {}
    }
    run.is_unfinished = false;
    run.succeeded = if failure.is_none() {
        Some(run.began)
    } else {
        run.succeeded
    };
    run.failure =
        failure.map(|cause| format!("the run of {} failed: {cause}", local_minute(run.began)));
    let recorded = recorded.and(run.write(&record));
    match result.map_err(|failure| failure.during(format!("cannot {what}")))? {
        Some(problem) => {
            warn(&format!("The backup was made, but {problem}."));
            Ok(Answer::No)
        }
        None => recorded.map(|()| Answer::Yes),
    }
}

/// Returns what is wrong with a backup that was made.
fn back_up(flags: &Global, service: &Service, source: &Path) -> Result<Option<String>> {
    let target = Target::stored(flags, &service.mount.volume)?.waiting(Some(PATIENCE));
    let order = Import {
        source: source.into(),
        path: service.mount.dir.clone().into(),
        omissions: service.omissions.clone(),
        wait: None,
        dry_run: false,
    };
    let Changed { outcome, unfreed } =
        import::into(flags, &target, from_root(&service.mount.dir), &order)?;
    let mut problems = Vec::new();
    if outcome.unreadable > 0 {
        problems.push(format!(
            "{} could not be read",
            count(outcome.unreadable, "file")
        ));
    }
    // The import has thinned history. `gc` would also fetch and rewrite much that frees little.
    problems.extend(unfreed.map(|cause| format!("no space was freed: {cause}")));
    if !matches!(
        check::check(flags, &target, false, Some(service.sample))?,
        Answer::Yes
    ) {
        problems.push("`annal check` finds damage".into());
    }
    Ok((!problems.is_empty()).then(|| problems.join(", and ")))
}

/// Tells the desktop, if there is one, and runs the user's command.
fn announce(service: &Service, run: &Run, health: &str, problem: &str) {
    if !problem.is_empty() {
        // The body of a notification is markup.
        let body = printable(problem.as_bytes())
            .replace('&', "&amp;")
            .replace('<', "&lt;");
        let _there_may_be_no_desktop = Command::new("notify-send")
            .args(["--urgency=critical", "--app-name=annal", "--"])
            .args([format!("The backup of {} has failed", run.source), body])
            .env_remove(annal_api::PASSPHRASE_VARIABLE)
            .stdin(Stdio::null())
            .stderr(Stdio::null())
            .status();
    }
    if let Some(command) = &service.mount.open.on_health {
        annal_daemon::run_health_command(command, &run.volume, health, problem);
    }
}
