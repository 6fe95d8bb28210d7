//! The commands and their flags.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use serde::{Deserialize, Serialize};

use crate::units;

const MOMENTS: &str = "\
Any name in a mount can be followed by @@ and a moment:
  report.txt@@prev        the version before this one
  report.txt@@v3          the third version
  report.txt@@            a folder of all its versions
  .@@yesterday            this folder as it was (also 2h, 14:30, 9jul, 2026-07-09)
  .@@all                  every name that this folder ever held";

/// A file system that keeps its past.
#[derive(Parser)]
#[command(version, after_help = MOMENTS)]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Global {
    /// Print one JSON object for each line
    #[arg(long, global = true)]
    pub json: bool,
    /// Do not ask before doing something that cannot be undone
    #[arg(long, global = true)]
    pub yes: bool,
    /// Take each PATH from the root of this volume, which need not be mounted
    #[arg(long = "volume", id = "global-volume", value_name = "VOLUME")]
    pub volume: Option<OsString>,
    /// Read the passphrase from the first line of this file
    #[arg(long, global = true, value_name = "FILE", conflicts_with = "passphrase_command")]
    pub passphrase_file: Option<PathBuf>,
    /// Take the passphrase from the first line that this shell command prints
    #[arg(long, global = true, value_name = "COMMAND")]
    pub passphrase_command: Option<OsString>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Make a volume
    #[command(after_help = "Example:\n  annal init ~/vault")]
    Init(Init),
    /// Mount a volume, and return once it is ready
    #[command(after_help = "Example:\n  annal mount --create ~/vault ~/work")]
    Mount(Mount),
    /// Unmount, and return once everything is in the stores
    #[command(alias = "umount", after_help = "Example:\n  annal unmount ~/work")]
    Unmount {
        /// The mount point
        dir: PathBuf,
    },
    /// Show a volume's health, space and stores
    #[command(after_help = "Example:\n  annal status ~/work")]
    Status(TargetArg),
    /// List a file's versions, newest first
    #[command(after_help = "Example:\n  annal log ~/work/report.txt")]
    Log {
        /// A path inside a mount. It need not exist any more
        path: OsString,
    },
    /// Read and verify everything, and name the files that damage affects
    #[command(after_help = "Exits with 1 if damage remains.\n\nExample:\n  annal check ~/work")]
    Check {
        #[command(flatten)]
        target: TargetArg,
        /// Write again whatever can be rebuilt
        #[arg(long)]
        repair: bool,
    },
    /// Serve the mount that is described on standard input
    #[command(hide = true)]
    Daemon,
}

#[derive(Args)]
pub struct TargetArg {
    /// One of the volume's stores, or any path inside a mount
    #[arg(default_value = ".")]
    pub target: OsString,
}

#[derive(Args)]
pub struct Init {
    /// Folders that are empty or do not exist yet
    #[arg(required = true, value_name = "STORE")]
    pub stores: Vec<OsString>,
    /// How many of the stores must be enough to rebuild the volume [default: all but one, at least 1]
    #[arg(long, value_name = "M")]
    pub need: Option<usize>,
}

#[derive(Args)]
pub struct Mount {
    /// Any one of the volume's stores
    pub volume: OsString,
    /// An empty folder
    pub dir: PathBuf,
    /// Make the volume and the folder first, if they do not exist
    #[arg(long, conflicts_with = "read_only")]
    pub create: bool,
    /// Stay in the foreground, and unmount on Ctrl-C
    #[arg(long)]
    pub foreground: bool,
    #[command(flatten)]
    pub view: ViewFlags,
    #[command(flatten)]
    pub open: OpenFlags,
}

/// What one mount shows.
#[derive(Args, Clone, Serialize, Deserialize)]
pub struct ViewFlags {
    /// Change nothing
    #[arg(long)]
    pub read_only: bool,
    /// Let other users in, under ordinary permissions
    #[arg(long)]
    pub allow_other: bool,
    /// What parts a name from a moment, or `none`
    #[arg(long, value_name = "TEXT", default_value = "@@", value_parser = parse_marker)]
    pub time_marker: String,
}

/// How a volume is opened.
#[derive(Args, Clone, Serialize, Deserialize)]
pub struct OpenFlags {
    /// How much memory to use, at least 128MiB
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = parse_memory)]
    pub memory: u64,
    /// Replace a writer that is still running
    #[arg(long)]
    pub take_over: bool,
    /// Open stores that are older than this machine has seen, or whose journal is damaged, as far as they go
    #[arg(long)]
    pub accept_rollback: bool,
}

impl Default for OpenFlags {
    fn default() -> Self {
        Self { memory: 512 << 20, take_over: false, accept_rollback: false }
    }
}

fn parse_memory(text: &str) -> Result<u64, String> {
    Some(units::parse_size(text)?).filter(|bytes| *bytes >= 128_000_000).ok_or("annal needs at least 128MiB".into())
}

fn parse_marker(text: &str) -> Result<String, String> {
    // These occur in moments, so a name could not be split at them.
    let is_safe =
        |character: char| !character.is_alphanumeric() && !character.is_control() && !"/,.:+-=_ ".contains(character);
    let is_valid = text == "none" || (text.len() <= 16 && text.chars().any(is_safe) && !text.contains(['/', '\0']));
    is_valid
        .then(|| text.to_owned())
        .ok_or("give up to 16 bytes with a sign such as @, % or ~ among them, and no /".into())
}
