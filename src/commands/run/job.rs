//! One job: its branch, what it is kept from, and its sandbox.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use annal_api::commands::{BeginJob, EndJob, Fate};
use annal_api::mounts::MountInfo;
use annal_api::socket::Client;
use annal_api::{
    DaemonReply, Failure, JobView, MountPoint, Request, Result, Secrets, mounts, state,
};
use annal_sandbox::{End, Order};
use annal_volume::{JobOrder, JobStart, Ticket};

use crate::cli::{Global, Limits};
use crate::output::warn;
use crate::target::{Target, daemon_of};

/// They name what is out of reach, or are secrets of annal's.
const UNSET: [&str; 12] = [
    annal_api::ETCD_PASSWORD_VARIABLE,
    annal_api::NEW_PASSPHRASE_VARIABLE,
    annal_api::PASSPHRASE_VARIABLE,
    crate::servers::TOKEN_VARIABLE,
    "CREDENTIALS_DIRECTORY",
    "DBUS_SESSION_BUS_ADDRESS",
    "DISPLAY",
    "GPG_AGENT_INFO",
    "SSH_AUTH_SOCK",
    "TMUX",
    "WAYLAND_DISPLAY",
    "XAUTHORITY",
];
const BUCKET_KEY_FILES: [&str; 3] = [
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
];

/// Where and how jobs are run.
pub struct Site<'a> {
    flags: &'a Global,
    limits: &'a Limits,
    pub mount: MountInfo,
    daemon: Client,
    start: PathBuf,
    writable: Vec<PathBuf>,
    hidden: Vec<PathBuf>,
    is_in_a_bucket: bool,
}

pub struct Job {
    pub branch: String,
    pub start: JobStart,
    ticket: Ticket,
}

fn existing(path: impl AsRef<Path>) -> Option<PathBuf> {
    path.as_ref().canonicalize().ok()
}

fn all_existing(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    paths
        .iter()
        .map(|path| {
            path.canonicalize()
                .map_err(|error| Failure::at(path, error))
        })
        .collect()
}

/// What has one of the user's mounted volumes or would open it, and whether any is in a bucket.
fn secrets(flags: &Global, own: &MountInfo, daemon: &Client) -> Result<(Vec<PathBuf>, bool)> {
    let mut all = Secrets::default();
    let mut hear = |reply| {
        if let DaemonReply::Secrets(some) = reply {
            all.paths.extend(some.paths);
            all.is_in_a_bucket |= some.is_in_a_bucket;
        }
        true
    };
    daemon.request(&Request::Secrets, &mut hear)?;
    let others = mounts::all()
        .into_iter()
        .filter(|mount| mount.uid == own.uid && mount.source != own.source);
    for source in BTreeSet::from_iter(others.map(|mount| mount.source)) {
        let _it_may_have_ended =
            Client::find(&source, own.uid).map(|other| other.request(&Request::Secrets, &mut hear));
    }
    let mut paths: Vec<PathBuf> = all.paths.into_iter().map(|path| path.0).collect();
    paths.extend(state::root());
    paths.extend(annal_api::identity::folder());
    paths.extend(flags.passphrase_file.clone());
    if all.is_in_a_bucket {
        paths.extend(std::env::home_dir().map(|home| home.join(".aws")));
        paths.extend(
            BUCKET_KEY_FILES
                .iter()
                .filter_map(std::env::var_os)
                .map(PathBuf::from),
        );
    }
    Ok((
        paths.into_iter().filter_map(existing).collect(),
        all.is_in_a_bucket,
    ))
}

impl<'a> Site<'a> {
    /// For the mount that has `folder`. Jobs start in the current folder if that is in it.
    pub fn new(flags: &'a Global, limits: &'a Limits, folder: &Path) -> Result<Self> {
        let folder = mounts::resolve(folder).map_err(|error| Failure::at(folder, error))?;
        let mount = mounts::containing(&folder)
            .filter(|_| flags.volume.is_none())
            .ok_or_else(|| {
                Failure::new(
                    format!("{} is not inside an annal mount", folder.display()),
                    "go into one, or make this folder one with `annal adopt STORE .`",
                )
            })?;
        let here = std::env::current_dir()
            .ok()
            .filter(|here| here.starts_with(&mount.point));
        let writable = all_existing(&limits.write)?;
        if let Some(path) = writable
            .iter()
            .find(|path| mounts::containing(path).is_some())
        {
            return Err(Failure::new(
                format!(
                    "{} is in a volume, and --write is for what is not",
                    path.display()
                ),
                "the job changes its own branch, and --keep brings that in",
            ));
        }
        let daemon = daemon_of(&mount)?;
        let (mut hidden, is_in_a_bucket) = secrets(flags, &mount, &daemon)?;
        // A folder above one could be renamed, and the next job would then find that uncovered.
        let overlaps = |path: &&PathBuf| {
            hidden
                .iter()
                .any(|secret| annal_api::stores::overlap(secret, path))
        };
        if let Some(path) = writable.iter().find(overlaps) {
            return Err(Failure::new(
                format!(
                    "{} has a volume, or annal's state or keys, and no job may write there",
                    path.display()
                ),
                "give --write just the folder that the job needs",
            ));
        }
        hidden.extend(all_existing(&limits.hide)?);
        let is_in_the_past = |path: &&PathBuf| limits.history && path.starts_with(&mount.point);
        if let Some(path) = hidden.iter().find(is_in_the_past) {
            return Err(Failure::new(
                format!(
                    "{} is to be hidden, and --history would show its past",
                    path.display()
                ),
                "leave out --history",
            ));
        }
        Ok(Self {
            flags,
            limits,
            daemon,
            is_in_a_bucket,
            start: here.unwrap_or_else(|| mount.point.clone()),
            mount,
            writable,
            hidden,
        })
    }

    /// Each thread needs its own.
    pub fn target(&self) -> Target<'a> {
        Target::of_mount(self.flags, self.daemon.clone(), self.mount.clone())
    }

    pub fn begin(
        &self,
        branch: String,
        from: Option<String>,
        repeats_success: bool,
    ) -> Result<Job> {
        let ticket = annal_env::Env::system().random();
        let order = JobOrder {
            branch: branch.clone(),
            from,
            ticket,
            repeats_success,
        };
        let start = self.target().get(BeginJob(order))?;
        Ok(Job {
            branch,
            start,
            ticket,
        })
    }

    pub fn leave(&self, job: &Job, has_succeeded: bool) -> Result<()> {
        self.end(job, Fate::Leave { has_succeeded })
    }

    /// A branch that an earlier command made goes in the trash, and so does one that `is_needed`.
    pub fn discard(&self, job: &Job, is_needed: bool) -> Result<()> {
        self.end(job, Fate::Discard((!is_needed).then_some(job.ticket)))
    }

    fn end(&self, job: &Job, fate: Fate) -> Result<()> {
        self.target().run(EndJob {
            branch: job.branch.clone(),
            fate,
        })
    }

    /// If it cannot be started, a branch that was made for it is dropped.
    pub fn run(&self, job: &Job, words: Vec<OsString>, has_input: bool) -> Result<End> {
        let mut has_begun = false;
        let end = self.serve(job).and_then(|place| {
            let end = self.confine(job, &place.0, words, has_input);
            has_begun = !matches!(end, Err(_) | Ok(End::NotStarted(_)));
            if matches!(end, Ok(End::Orphaned)) {
                annal_daemon::clear_dead_mounts(place.0.ancestors().nth(3).unwrap_or(&place.0));
                return Err(Failure::new(
                    format!(
                        "the daemon behind {} has ended, and so has the job",
                        self.mount.point.display()
                    ),
                    format!(
                        "mount the volume again; the branch {} has its work",
                        job.branch
                    ),
                ));
            }
            self.daemon.request(&Request::StopJob(place), |_| true)?;
            end
        });
        if !has_begun && job.start == JobStart::NewBranch && self.is_untouched(job) {
            self.discard(job, false)?;
        }
        end
    }

    fn is_untouched(&self, job: &Job) -> bool {
        matches!(
            crate::commands::review::summary(&self.target(), &job.branch),
            Ok(None)
        )
    }

    fn serve(&self, job: &Job) -> Result<MountPoint> {
        let view = JobView {
            branch: job.branch.clone(),
            place: MountPoint(self.mount.point.clone()),
            has_history: self.limits.history,
            space: self.limits.space,
        };
        let mut place = None;
        self.daemon.request(&Request::StartJob(view), |reply| {
            if let DaemonReply::Job(own) = reply {
                place = Some(own);
            }
            true
        })?;
        place.ok_or_else(|| {
            Failure::new(
                "the daemon gave no answer",
                "if annal was upgraded, unmount and mount again",
            )
        })
    }

    fn confine(
        &self,
        job: &Job,
        folder: &Path,
        words: Vec<OsString>,
        has_input: bool,
    ) -> Result<End> {
        let is_kept = |(name, _): &(OsString, OsString)| {
            let is_a_key = self.is_in_a_bucket && name.as_bytes().starts_with(b"AWS_");
            !is_a_key && !UNSET.iter().any(|unset| name == OsStr::new(unset))
        };
        let mut variables: Vec<_> = std::env::vars_os().filter(is_kept).collect();
        variables.push(("ANNAL_JOB".into(), (&job.branch).into()));
        let runtime = std::env::var_os("XDG_RUNTIME_DIR").and_then(existing);
        let scratch = [
            std::env::home_dir(),
            Some("/tmp".into()),
            Some(std::env::temp_dir()),
        ];
        let scratch = scratch
            .into_iter()
            .flatten()
            .filter_map(existing)
            .chain(runtime.clone());
        let mut order = Order {
            words,
            variables,
            files: folder.join(
                self.mount
                    .root
                    .strip_prefix("/")
                    .unwrap_or(&self.mount.root),
            ),
            place: self.mount.point.clone(),
            start: self.start.clone(),
            scratch: scratch.filter(|path| path.parent().is_some()).collect(),
            writable: self.writable.clone(),
            hidden: Vec::new(),
            mounts: Vec::new(),
            has_network: !self.limits.no_network,
            has_input,
            timeout: self.limits.timeout,
        };
        let renew = |order: &mut Order| {
            let others = mounts::all()
                .into_iter()
                .map(|mount| mount.point)
                .filter(|point| *point != order.place);
            order.hidden = others.chain(self.hidden.iter().cloned()).collect();
            order.mounts = mounts::points();
        };
        let tell = |folder: PathBuf| {
            let folder = annal_api::text::printable(folder.as_os_str().as_bytes());
            warn(&format!(
                "warning: the job sees only the newest entries of {folder}, which has very many and a mount below it"
            ));
        };
        annal_sandbox::run(&mut order, self.daemon.process(), renew, tell).map_err(explained)
    }
}

fn explained(error: annal_sandbox::Error) -> Failure {
    use annal_sandbox::Error;
    let hint = match &error {
        Error::NoBubblewrap => "install the packages bubblewrap and util-linux",
        Error::NoNamespaces(_) => {
            "no job runs unconfined. Raise user.max_user_namespaces with sysctl, or set \
             kernel.unprivileged_userns_clone=1; on Ubuntu install annal's package, whose AppArmor \
             profile allows them; a container needs --privileged"
        }
        Error::NoLandlock => {
            "no job runs unconfined; add landlock to the kernel's lsm= option, or use a later kernel"
        }
        Error::Setup(_) => "if it names a folder that the job can do without, add --hide for that",
        Error::Io(_) => {
            "check this user's limits on processes and open files, and where the output goes"
        }
    };
    Failure::new(error, hint)
}
