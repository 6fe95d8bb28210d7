//! The commands that make a volume and change its stores and keys, and their flags.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::TargetArg;

#[derive(Args)]
pub struct Init {
    /// Folders that are empty or do not exist yet, or s3://bucket/prefix
    #[arg(required = true, value_name = "STORE")]
    pub stores: Vec<OsString>,
    /// How many of the stores must be enough to rebuild the volume [default: all but one, at least
    /// 1]
    #[arg(long, value_name = "M")]
    pub need: Option<usize>,
}

#[derive(Subcommand)]
pub enum StoreCommand {
    /// Show each store and its state
    #[command(after_help = "Example:\n  annal store list ~/work")]
    List(TargetArg),
    /// Add a store, and return once the data is spread over it
    #[command(
        after_help = "Examples:\n  annal store add ~/work /mnt/disk3/vault --need 2\n  annal store add \
             ~/work s3://bucket/vault --copy"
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
        /// With --copy, in a bucket that has Object Lock: let nobody delete what reaches it, for
        /// this long after it is last needed
        #[arg(long, value_name = "SPAN", requires = "copy", value_parser = crate::units::parse_span)]
        lock: Option<std::time::Duration>,
    },
    /// Spread the data over the other stores, and stop using this one
    #[command(after_help = "Example:\n  annal store remove ~/work /mnt/disk3/vault")]
    Remove {
        target: OsString,
        store: OsString,
        /// How many stores must be enough from now on [default: as many as now, if that leaves one
        /// to spare]
        #[arg(long, value_name = "M")]
        need: Option<usize>,
    },
    /// Rebuild a lost or failing store in a new place
    #[command(after_help = "Example:\n  annal store replace ~/work /mnt/dead/vault /mnt/new/vault")]
    Replace {
        target: OsString,
        old: OsString,
        new: OsString,
    },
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
    #[command(
        after_help = "Exits with 1 if a store was not reached.\n\nExample:\n  annal key destroy ~/vault"
    )]
    Destroy { target: OsString },
}

#[derive(Args)]
pub struct NewPassphrase {
    /// Read the new passphrase from this file, instead of ANNAL_NEW_PASSPHRASE or a prompt
    #[arg(long, value_name = "FILE")]
    pub new_passphrase_file: Option<PathBuf>,
}
