//! The flags for opening and mounting a volume.

use std::ffi::OsString;
use std::path::PathBuf;

use annal_api::MountView;
use annal_daemon::OpenOptions;
use clap::Args;

use crate::units;

#[derive(Args)]
#[command(mut_arg("read_only", |flag| flag.conflicts_with_all(["take_over", "degraded"])))]
pub struct Mount {
    /// Any one of the volume's stores, annal://HOST:PORT/NAME, or a mount of it that is there
    /// already
    pub volume: OsString,
    /// An empty folder
    pub dir: PathBuf,
    /// Make the volume and the folder first, if they do not exist
    #[arg(long, conflicts_with_all = ["read_only", "at", "branch"])]
    pub create: bool,
    /// Stay in the foreground, and unmount on Ctrl-C
    #[arg(long)]
    pub foreground: bool,
    /// How long a call waits for a server that cannot be reached, before it fails [default: 2m]
    #[arg(long, value_name = "SPAN", value_parser = units::parse_span)]
    pub timeout: Option<std::time::Duration>,
    /// Show and set a served volume's owners by their numbers, as a local mount does. It takes an
    /// admin
    #[arg(long)]
    pub numeric_owners: bool,
    #[command(flatten)]
    pub view: ViewFlags,
    #[command(flatten)]
    pub open: OpenFlags,
}

#[derive(Args)]
pub struct Adopt {
    /// Where the volume is to be kept: a new or empty folder, or s3://BUCKET/PREFIX
    pub store: OsString,
    /// The folder whose files it is to have
    pub dir: PathBuf,
}

/// What one mount shows.
#[derive(Args)]
pub struct ViewFlags {
    /// Change nothing, and follow the writer if there is one
    #[arg(long)]
    pub read_only: bool,
    /// Show this branch instead of main
    #[arg(long, value_name = "BRANCH")]
    pub branch: Option<String>,
    /// Show the tree as it was at this moment, read-only
    #[arg(long, value_name = "MOMENT")]
    pub at: Option<String>,
    /// Let other users in, under ordinary permissions
    #[arg(long)]
    pub allow_other: bool,
    /// What parts a name from a moment, or `none`
    #[arg(long, value_name = "TEXT", default_value = "@@", value_parser = parse_marker)]
    pub time_marker: String,
    /// Have the kernel apply noexec, sync, dirsync, suid, dev or an SELinux context=. May be given
    /// several times
    #[arg(long = "mount-option", value_name = "OPTION", value_parser = parse_mount_option)]
    pub mount_options: Vec<String>,
}

impl ViewFlags {
    pub fn to_view(&self) -> MountView {
        MountView {
            read_only: self.read_only,
            branch: self.branch.clone(),
            at: self.at.clone(),
            allow_other: self.allow_other,
            marker: (self.time_marker != "none").then(|| self.time_marker.clone().into_bytes()),
            mount_options: self.mount_options.clone(),
            passphrase_file: None,
        }
    }
}

/// How a volume is opened.
#[derive(Args)]
pub struct OpenFlags {
    /// How much memory to use, at least 128MiB
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = parse_memory)]
    pub memory: u64,
    /// How much of S3's or a server's data to keep, sealed, in the state directory
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = units::parse_size)]
    pub cache: u64,
    /// Where one of the stores has moved to. May be given several times
    #[arg(long = "store", value_name = "LOCATION")]
    pub moved: Vec<String>,
    /// Replace a writer that may still be running, or make an off-site copy writable
    #[arg(long)]
    pub take_over: bool,
    /// Write without a majority of the stores, and evict those that are absent
    #[arg(long)]
    pub degraded: bool,
    /// Run this shell command whenever the health changes or the alarm is raised, with ANNAL_HEALTH
    /// and ANNAL_PROBLEM set
    #[arg(long, value_name = "COMMAND")]
    pub on_health: Option<String>,
    /// Open stores that are older than this machine has seen, or whose journal is damaged, as far
    /// as they go
    #[arg(long)]
    pub accept_rollback: bool,
}

impl OpenFlags {
    pub fn to_options(&self, flags: &super::Global) -> OpenOptions {
        OpenOptions {
            memory: self.memory,
            cache: self.cache,
            moved: self.moved.clone(),
            take_over: self.take_over,
            degraded: self.degraded,
            on_health: self.on_health.clone(),
            accept_rollback: self.accept_rollback,
            as_of: None,
            upload_limit: flags.limit_upload,
        }
    }
}

fn parse_memory(text: &str) -> Result<u64, String> {
    Some(units::parse_size(text)?)
        .filter(|bytes| *bytes >= 128_000_000)
        .ok_or("annal needs at least 128MiB".into())
}

fn parse_mount_option(text: &str) -> Result<String, String> {
    if annal_fuse::is_kernel_option(text) {
        Ok(text.to_owned())
    } else {
        Err("give noexec, sync, dirsync, suid, dev or context=LABEL".into())
    }
}

fn parse_marker(text: &str) -> Result<String, String> {
    // These occur in moments, so a name could not be split at them.
    let is_safe = |character: char| {
        !character.is_alphanumeric() && !character.is_control() && !"/,.:+-=_ ".contains(character)
    };
    let is_valid = text == "none"
        || (text.len() <= 16 && text.chars().any(is_safe) && !text.contains(['/', '\0']));
    if is_valid {
        Ok(text.to_owned())
    } else {
        Err("give up to 16 bytes with a sign such as @, % or ~ among them, and no /".into())
    }
}
