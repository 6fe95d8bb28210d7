//! The commands that run something on a branch of its own, and their flags.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};

use super::{DiffForm, Named};
use crate::units;

#[derive(Subcommand)]
pub enum JobCommand {
    /// Run a command on a branch of its own, at the same path, and then keep its work or not
    #[command(
        after_help = "Exits as the command does, with 124 at its timeout, and with 1 if --keep meets a conflict.\n\n\
        Examples:\n  annal run --name fix -- ./agent \"make the tests pass\"\n  annal run --keep -- npm update\n  \
        annal run --name rate --each 0.1,0.01 -j 2 -- ./train --rate {}"
    )]
    Run(Run),
    /// Show what a branch has changed, and a merge would bring
    #[command(
        after_help = "Exits with 1 if it has changed something.\n\nExamples:\n  annal review fix\n  annal review ~/work fix --stat"
    )]
    Review(Review),
    /// Find the change after which a command fails, by running it on past moments
    #[command(
        after_help = "The command exits with 0 for good, and with 125 for a moment that it cannot judge.\n\n\
        Example:\n  annal bisect .@@yesterday -- make test"
    )]
    Bisect(Bisect),
}

#[derive(Args)]
pub struct Run {
    /// The branch. One that exists is gone on with [default: the command's name and a number]
    #[arg(long)]
    pub name: Option<String>,
    /// Merge the branch if the command succeeds
    #[arg(long, conflicts_with = "discard")]
    pub keep: bool,
    /// Drop the branch when the command ends
    #[arg(long)]
    pub discard: bool,
    /// Run a job for each value, which takes the place of {}, on the branches NAME-VALUE. One that
    /// has succeeded is not run again
    #[arg(
        long,
        value_name = "A,B,C",
        value_delimiter = ',',
        allow_hyphen_values = true,
        requires = "name"
    )]
    pub each: Vec<String>,
    /// With --each, how many run at once
    #[arg(
        long,
        short = 'j',
        value_name = "COUNT",
        default_value = "1",
        requires = "each"
    )]
    pub jobs: NonZeroUsize,
    #[command(flatten)]
    pub limits: Limits,
}

/// What a job may do, and its command.
#[derive(Args)]
pub struct Limits {
    /// Give it no network
    #[arg(long)]
    pub no_network: bool,
    /// Let it change this folder or file outside the volume, for good. May be given several times
    #[arg(long, value_name = "DIR")]
    pub write: Vec<PathBuf>,
    /// Keep it from reading this. May be given several times
    #[arg(long, value_name = "PATH")]
    pub hide: Vec<PathBuf>,
    /// Let it read the past and other branches through @@
    #[arg(long)]
    pub history: bool,
    /// End it after this long, such as 90s or 2h
    #[arg(long, value_name = "SPAN", value_parser = units::parse_span)]
    pub timeout: Option<Duration>,
    /// The most that it may write to its branch, such as 2GB
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    pub space: Option<u64>,
    #[arg(value_name = "COMMAND", required = true, last = true)]
    pub words: Vec<OsString>,
}

#[derive(Args)]
#[command(mut_arg("first", |word| word.help("What would receive the changes: a path inside a mount, or one of the volume's stores for all of it [default: .]")))]
#[command(mut_arg("second", |word| word.value_name("BRANCH")))]
pub struct Review {
    #[command(flatten)]
    pub named: Named,
    #[command(flatten)]
    pub form: DiffForm,
}

#[derive(Args)]
pub struct Bisect {
    /// The file or folder whose changes are suspected, at a moment when all was well
    #[arg(value_name = "PATH@@GOOD")]
    pub good: OsString,
    #[command(flatten)]
    pub limits: Limits,
}
