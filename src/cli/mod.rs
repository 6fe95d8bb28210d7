//! The commands and their flags.

mod backup;
mod cluster;
mod help;
mod history;
mod install;
mod jobs;
mod mount;
mod protection;
mod search;
mod sharing;
mod stores;

use std::ffi::OsString;
use std::path::PathBuf;

use annal_api::{Failure, Result};
use clap::{Args, FromArgMatches, Parser, Subcommand};

pub use self::backup::*;
pub use self::cluster::*;
pub use self::help::command;
pub use self::history::*;
pub use self::install::*;
pub use self::jobs::*;
pub use self::mount::*;
pub use self::protection::*;
pub use self::search::*;
pub use self::sharing::*;
pub use self::stores::*;

const MOMENTS: &str = "\
Any name in a mount can be followed by @@ and a moment:
  report.txt@@prev        the version before this one
  report.txt@@v3          the third version
  report.txt@@            a folder of all its versions
  .@@yesterday            this folder as it was (also 2h, 14:30, tuesday, 2026-07-09)
  .@@all                  every name that this folder ever held

Example:
  annal mount --create ~/vault ~/work";

/// A file system that keeps its past.
#[derive(Parser)]
#[command(version, after_help = MOMENTS)]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

/// Reads and checks annal's volumes, with little memory and nothing installed.
#[derive(Parser)]
#[command(name = "annal-rescue", version)]
#[command(after_help = "Example:\n  annal-rescue --volume /mnt/usb/vault export / --to restored")]
pub struct RescueCli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: ReadCommand,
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
    /// Take each PATH from the root of this volume, which need not be mounted. It goes before the
    /// command
    #[arg(long = "volume", id = "global-volume", value_name = "VOLUME")]
    pub volume: Option<OsString>,
    /// With --volume, the branch to work on. It goes before the command
    #[arg(
        long = "branch",
        id = "global-branch",
        value_name = "BRANCH",
        requires = "global-volume"
    )]
    pub branch: Option<String>,
    /// Read the passphrase from the first line of this file
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        conflicts_with = "passphrase_command"
    )]
    pub passphrase_file: Option<PathBuf>,
    /// Take the passphrase from the first line that this shell command prints
    #[arg(long, global = true, value_name = "COMMAND")]
    pub passphrase_command: Option<OsString>,
    /// Open a locked copy, read-only, as its bucket was at this time
    #[arg(long, global = true, value_name = "TIME", value_parser = parse_as_of)]
    pub as_of: Option<i64>,
    /// Send at most this much a second to the volume's buckets, such as 2MB or 10Mbit
    #[arg(long, global = true, value_name = "RATE", value_parser = crate::units::parse_rate)]
    pub limit_upload: Option<std::num::NonZeroU64>,
    /// The key that the server at an annal:// URL must have, as `annal identity` prints it there.
    /// It is remembered
    #[arg(long, global = true, value_name = "KEY")]
    pub server_key: Option<annal_wire::PublicKey>,
    /// Come to a server with this token from `annal share`, or with ANNAL_TOKEN, instead of as a
    /// user
    #[arg(long, global = true, value_name = "TOKEN")]
    pub token: Option<String>,
}

fn parse_as_of(text: &str) -> std::result::Result<i64, String> {
    let hint = "give a time like 2026-07-09T14:30, yesterday or 3d";
    annal_volume::parse_instant(text).ok_or(hint.into())
}

#[derive(Subcommand)]
pub enum Command {
    /// Make a volume
    #[command(after_help = "Example:\n  annal init ~/vault")]
    Init(Init),
    /// Make a volume of a folder, and mount it in its place
    #[command(
        after_help = "The original is kept beside it.\n\nExample:\n  annal adopt ~/vault ~/project"
    )]
    Adopt(Adopt),
    /// Mount a volume, and return once it is ready
    #[command(
        after_help = "Examples:\n  annal mount --create ~/vault ~/work\n  annal mount \
             annal://files.example:7447/team ~/team"
    )]
    Mount(Mount),
    /// Unmount, and return once everything is in the stores
    #[command(alias = "umount", after_help = "Example:\n  annal unmount ~/work")]
    Unmount {
        /// The mount point
        dir: PathBuf,
    },
    /// Show a volume's health, space and stores, or outside one, your mounts
    #[command(after_help = "Example:\n  annal status ~/work")]
    Status(TargetArg),
    #[command(flatten)]
    History(HistoryCommand),
    #[command(flatten)]
    Backup(BackupCommand),
    #[command(flatten)]
    Job(JobCommand),
    #[command(flatten)]
    Offline(OfflineCommand),
    /// List, restore or destroy what commands without the passphrase have deleted
    #[command(subcommand, after_help = "Example:\n  annal trash list ~/work")]
    Trash(TrashCommand),
    /// Show the files that a program seems to have ruined, clear the alarm, or set a decoy
    #[command(
        after_help = "Examples:\n  annal alarm ~/work\n  annal alarm ~/work --decoy ~/work/passwords.txt"
    )]
    Alarm(Alarm),
    #[command(flatten)]
    Search(SearchCommand),
    /// List, add, remove or replace a volume's stores
    #[command(subcommand, after_help = "Example:\n  annal store list ~/work")]
    Store(StoreCommand),
    /// List or change the passphrases that open a volume
    #[command(subcommand, after_help = "Example:\n  annal key recovery ~/work")]
    Key(KeyCommand),
    #[command(flatten)]
    Sharing(SharingCommand),
    #[command(flatten)]
    Install(InstallCommand),
    /// Serve the mount that is described on standard input
    #[command(hide = true)]
    Daemon,
}

#[derive(Args)]
pub struct TargetArg {
    /// One of the volume's stores, its URL, or any path inside a mount
    #[arg(default_value = ".")]
    pub target: OsString,
}

/// Ends the program if help or the version is asked for.
pub fn parse(words: Vec<OsString>) -> Result<Cli> {
    parse_by(command(), spell_out_errors(words))
}

pub fn parse_for_rescue(words: Vec<OsString>) -> Result<RescueCli> {
    parse_by(<RescueCli as clap::CommandFactory>::command(), words)
}

fn parse_by<T: FromArgMatches>(command: clap::Command, words: Vec<OsString>) -> Result<T> {
    use clap::error::ErrorKind::*;
    let matches = command.try_get_matches_from(words);
    let error = match matches.and_then(|matches| T::from_arg_matches(&matches)) {
        Ok(cli) => return Ok(cli),
        Err(error)
            if matches!(
                error.kind(),
                DisplayHelp | DisplayVersion | DisplayHelpOnMissingArgumentOrSubcommand
            ) =>
        {
            error.exit()
        }
        Err(error) => error.to_string(),
    };
    let mut paragraphs = error
        .split("\n\n")
        .map(|lines| lines.split_whitespace().collect::<Vec<_>>().join(" "));
    let cause = paragraphs.next().unwrap_or_default();
    let advice = paragraphs.find_map(|text| {
        Some(
            text.strip_prefix("tip: ")
                .or(text.strip_prefix("Usage: "))?
                .to_owned(),
        )
    });
    let advice = if cause.contains("argument '--volume'") {
        Some("put it before the command".into())
    } else {
        advice
    };
    let hint = advice.map_or("add --help to see the flags".into(), |advice| {
        format!("{advice}; --help has the rest")
    });
    Err(Failure::new(cause.trim_start_matches("error: "), hint)
        .during("cannot read the command line"))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_flags_of_every_command_fit_together() {
        Cli::command().debug_assert();
    }

    #[test]
    fn every_command_has_an_example_that_parses() {
        let key = annal_wire::PublicKey([7; 32]).to_string();
        let mut waiting = vec![Cli::command()];
        while let Some(command) = waiting.pop() {
            waiting.extend(
                command
                    .get_subcommands()
                    .filter(|command| !command.is_hide_set())
                    .cloned(),
            );
            let help = command
                .get_after_help()
                .map(ToString::to_string)
                .unwrap_or_default();
            let examples: Vec<&str> = help
                .lines()
                .map(str::trim)
                .filter(|line| line.starts_with("annal "))
                .collect();
            assert!(
                !examples.is_empty(),
                "{} has no example",
                command.get_name()
            );
            for example in examples {
                let words = shlex::split(&example.replace("annal-key-…", &key)).unwrap();
                let words = words
                    .into_iter()
                    .take_while(|word| !["|", ">"].contains(&&word[..]));
                parse(words.map(Into::into).collect())
                    .unwrap_or_else(|failure| panic!("{example}\n{failure}"));
            }
        }
    }
}
