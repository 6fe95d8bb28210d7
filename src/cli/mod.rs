//! The commands and their flags.

mod cluster;
mod history;
mod search;
mod sharing;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use serde::{Deserialize, Serialize};

pub use self::cluster::*;
pub use self::history::*;
pub use self::search::*;
pub use self::sharing::*;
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
#[command(next_help_heading = "General options")]
pub struct Global {
    /// Print one JSON object for each line
    #[arg(long, global = true)]
    pub json: bool,
    /// Do not ask before doing something that cannot be undone
    #[arg(long, global = true)]
    pub yes: bool,
    /// Take each PATH from the root of this volume, which need not be mounted. It goes before the command
    #[arg(long = "volume", id = "global-volume", value_name = "VOLUME")]
    pub volume: Option<OsString>,
    /// With --volume, the branch to work on. It goes before the command
    #[arg(long = "branch", id = "global-branch", value_name = "BRANCH", requires = "global-volume")]
    pub branch: Option<String>,
    /// Read the passphrase from the first line of this file
    #[arg(long, global = true, value_name = "FILE", conflicts_with = "passphrase_command")]
    pub passphrase_file: Option<PathBuf>,
    /// Take the passphrase from the first line that this shell command prints
    #[arg(long, global = true, value_name = "COMMAND")]
    pub passphrase_command: Option<OsString>,
    /// The key that the server at an annal:// URL must have, as `annal identity` prints it there. It is remembered
    #[arg(long, global = true, value_name = "KEY")]
    pub server_key: Option<annal_wire::PublicKey>,
    /// Come to a server with this token from `annal share`, or with ANNAL_TOKEN, instead of as a user
    #[arg(long, global = true, value_name = "TOKEN")]
    pub token: Option<String>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Make a volume
    #[command(after_help = "Example:\n  annal init ~/vault")]
    Init(Init),
    /// Mount a volume, and return once it is ready
    #[command(
        after_help = "Examples:\n  annal mount --create ~/vault ~/work\n  annal mount annal://files.example:7447/team ~/team"
    )]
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
    #[command(flatten)]
    History(HistoryCommand),
    #[command(flatten)]
    Search(SearchCommand),
    /// Read and verify everything, and name the files that damage affects
    #[command(after_help = "Exits with 1 if damage remains.\n\nExample:\n  annal check ~/work")]
    Check {
        #[command(flatten)]
        target: TargetArg,
        /// Write again whatever can be rebuilt
        #[arg(long)]
        repair: bool,
    },
    /// List, add, remove or replace a volume's stores
    #[command(subcommand)]
    Store(StoreCommand),
    /// List or change the passphrases that open a volume
    #[command(subcommand)]
    Key(KeyCommand),
    #[command(flatten)]
    Sharing(SharingCommand),
    /// Serve the mount that is described on standard input
    #[command(hide = true)]
    Daemon,
}

#[derive(Subcommand)]
pub enum StoreCommand {
    /// Show each store and its state
    #[command(after_help = "Example:\n  annal store list ~/work")]
    List(TargetArg),
    /// Add a store, and return once the data is spread over it
    #[command(
        after_help = "Examples:\n  annal store add ~/work /mnt/disk3/vault --need 2\n  annal store add ~/work s3://bucket/vault --copy"
    )]
    Add {
        target: OsString,
        /// An empty folder or S3 prefix, or a former store of this volume
        store: OsString,
        /// How many stores must be enough from now on [default: as many as now]
        #[arg(long, value_name = "M")]
        need: Option<usize>,
        /// Make it a complete copy that trails behind, delays no fsync and opens alone
        #[arg(long, conflicts_with = "need")]
        copy: bool,
    },
    /// Spread the data over the other stores, and stop using this one
    #[command(after_help = "Example:\n  annal store remove ~/work /mnt/disk3/vault")]
    Remove {
        target: OsString,
        store: OsString,
        /// How many stores must be enough from now on [default: as many as now, if that leaves one to spare]
        #[arg(long, value_name = "M")]
        need: Option<usize>,
    },
    /// Rebuild a lost or failing store in a new place
    #[command(after_help = "Example:\n  annal store replace ~/work /mnt/dead/vault /mnt/new/vault")]
    Replace { target: OsString, old: OsString, new: OsString },
    /// Change how many stores must be enough, and spread the data anew
    #[command(after_help = "Example:\n  annal store need ~/work 3")]
    Need {
        target: OsString,
        #[arg(value_name = "M")]
        need: usize,
    },
}

#[derive(Subcommand)]
pub enum KeyCommand {
    /// Show the names of the key slots
    #[command(after_help = "Example:\n  annal key list ~/work")]
    List { target: OsString },
    /// Add a slot with a passphrase of its own
    #[command(after_help = "Example:\n  annal key add ~/work laptop")]
    Add {
        target: OsString,
        name: String,
        #[command(flatten)]
        new: NewPassphrase,
    },
    /// Give a slot a new passphrase, and start a new key generation
    #[command(after_help = "Example:\n  annal key change ~/work")]
    Change {
        target: OsString,
        /// [default: the slot that your passphrase opens]
        name: Option<String>,
        #[command(flatten)]
        new: NewPassphrase,
    },
    /// Remove a slot, and start a new key generation
    #[command(after_help = "Example:\n  annal key remove ~/work laptop")]
    Remove { target: OsString, name: String },
    /// Print a code that works as a passphrase, in place of any earlier one
    #[command(after_help = "Example:\n  annal key recovery ~/work")]
    Recovery { target: OsString },
    /// Make the volume unreadable for good
    #[command(after_help = "Exits with 1 if a store was not reached.\n\nExample:\n  annal key destroy ~/vault")]
    Destroy { target: OsString },
}

#[derive(Args)]
pub struct NewPassphrase {
    /// Read the new passphrase from this file, instead of ANNAL_NEW_PASSPHRASE or a prompt
    #[arg(long, value_name = "FILE")]
    pub new_passphrase_file: Option<PathBuf>,
}

#[derive(Args)]
pub struct TargetArg {
    /// One of the volume's stores, its URL, or any path inside a mount
    #[arg(default_value = ".")]
    pub target: OsString,
}

#[derive(Args)]
pub struct Init {
    /// Folders that are empty or do not exist yet, or s3://bucket/prefix
    #[arg(required = true, value_name = "STORE")]
    pub stores: Vec<OsString>,
    /// How many of the stores must be enough to rebuild the volume [default: all but one, at least 1]
    #[arg(long, value_name = "M")]
    pub need: Option<usize>,
}

#[derive(Args)]
#[command(mut_arg("read_only", |flag| flag.conflicts_with_all(["take_over", "degraded"])))]
pub struct Mount {
    /// Any one of the volume's stores, or annal://HOST:PORT/NAME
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
    /// Show and set a served volume's owners by their numbers, as a local mount does. It takes an admin
    #[arg(long)]
    pub numeric_owners: bool,
    #[command(flatten)]
    pub view: ViewFlags,
    #[command(flatten)]
    pub open: OpenFlags,
}

/// What one mount shows.
#[derive(Args, Clone, Serialize, Deserialize)]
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
}

impl ViewFlags {
    pub fn marker(&self) -> Option<Vec<u8>> {
        Some(self.time_marker.clone().into_bytes()).filter(|marker| marker != b"none")
    }
}

/// How a volume is opened.
#[derive(Args, Clone, Serialize, Deserialize)]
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
    /// Run this shell command whenever the health changes, with ANNAL_HEALTH and ANNAL_PROBLEM set
    #[arg(long, value_name = "COMMAND")]
    pub on_health: Option<String>,
    /// Open stores that are older than this machine has seen, or whose journal is damaged, as far as they go
    #[arg(long)]
    pub accept_rollback: bool,
}

impl Default for OpenFlags {
    fn default() -> Self {
        Self {
            memory: 512 << 20,
            cache: 4 << 30,
            moved: Vec::new(),
            take_over: false,
            degraded: false,
            on_health: None,
            accept_rollback: false,
        }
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

#[test]
fn the_flags_of_every_command_fit_together() {
    <Cli as clap::CommandFactory>::command().debug_assert();
}
