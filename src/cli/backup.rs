//! The commands that take files into a volume and out of it, and their flags.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};

use super::TargetArg;
use crate::units;

#[derive(Subcommand)]
pub enum BackupCommand {
    /// Make a folder mirror an outside folder or tar file, in one change
    #[command(after_help = "Exits with 1 if something could not be read.\n\n\
             Example:\n  annal --volume ~/vault import /home /backup --exclude-caches")]
    Import(Import),
    #[command(flatten)]
    Read(ReadCommand),
}

/// All that the rescue build has.
#[derive(Subcommand)]
pub enum ReadCommand {
    /// Write what is below a path to a folder, or as a tar to standard output
    #[command(
        after_help = "Exits with 1 if something could not be read or written.\n\n\
             Examples:\n  annal --volume ~/vault export /backup@@yesterday --to restored\n  \
             annal export site@@yesterday | gzip > site.tar.gz"
    )]
    Export {
        path: OsString,
        /// A new or empty folder. If the export is cut short, the same command goes on with it
        #[arg(long, value_name = "DIR", conflicts_with = "sparse")]
        to: Option<PathBuf>,
        /// When to leave holes out, and not write them as zeros. busybox cannot unpack a file whose
        /// holes are left out
        #[arg(long, value_name = "WHEN", default_value = "auto")]
        sparse: SparseFlag,
    },
    /// List a folder. With --volume it needs no mount
    #[command(after_help = "Example:\n  annal --volume ~/vault ls -l /backup@@yesterday")]
    Ls {
        #[arg(default_value = ".")]
        path: OsString,
        /// Also show modes, owners, sizes and times
        #[arg(long, short)]
        long: bool,
    },
    /// Print a file. With --volume it needs no mount
    #[command(after_help = "Example:\n  annal --volume ~/vault cat /backup/notes.txt@@yesterday")]
    Cat { path: OsString },
    /// Read and verify everything, and name the files that damage affects
    #[command(after_help = "Exits with 1 if damage remains.\n\nExample:\n  annal check ~/work")]
    Check {
        #[command(flatten)]
        target: TargetArg,
        /// Write again whatever can be rebuilt
        #[arg(long)]
        repair: bool,
        /// Read all of the index and this share of the content, such as 10%. Each run goes on
        /// from where the last ended
        #[arg(long, value_name = "SHARE", value_parser = units::parse_share)]
        sample: Option<f64>,
    },
}

#[derive(Args)]
pub struct Import {
    /// A folder, a tar file, which may be compressed, or - for a tar on standard input
    pub source: OsString,
    pub path: OsString,
    #[command(flatten)]
    pub omissions: Omissions,
    /// If the volume has a writer elsewhere, wait for it to end, or at most this long
    #[arg(long, value_name = "SPAN", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "52w", value_parser = units::parse_span)]
    pub wait: Option<Duration>,
    /// Only list what would change
    #[arg(long)]
    pub dry_run: bool,
}

/// What an import leaves out.
#[derive(Args, Clone, Default, PartialEq)]
pub struct Omissions {
    /// Leave alone what matches: a name at any depth, or with a /, a path from the tree's root. May
    /// be given several times
    #[arg(long, value_name = "PATTERN")]
    pub exclude: Vec<String>,
    /// The same, for each line of this file that is not empty and does not start with #
    #[arg(long, value_name = "FILE")]
    pub exclude_from: Vec<PathBuf>,
    /// Leave out the folders that have a CACHEDIR.TAG
    #[arg(long)]
    pub exclude_caches: bool,
    /// Do not enter other file systems
    #[arg(long)]
    pub one_file_system: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum SparseFlag {
    /// If a file has more than 32 MiB of them
    Auto,
    Always,
    Never,
}

impl From<SparseFlag> for annal_archive::Sparse {
    fn from(flag: SparseFlag) -> Self {
        match flag {
            SparseFlag::Auto => Self::Auto,
            SparseFlag::Always => Self::Always,
            SparseFlag::Never => Self::Never,
        }
    }
}
