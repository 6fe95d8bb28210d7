//! The commands that fit annal into a system, and their flags.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::{Mount, Omissions};

#[derive(Subcommand)]
pub enum InstallCommand {
    /// Have systemd mount a volume at login, or make a backup each night
    #[command(subcommand, after_help = SERVICE_EXAMPLE)]
    Service(ServiceCommand),
    /// Print a script that completes annal's commands and flags
    #[command(
        after_help = "Example:\n  annal completions bash > ~/.local/share/bash-completion/completions/annal"
    )]
    Completions { shell: super::Shell },
    /// Write a manual page for each command
    #[command(after_help = "Example:\n  annal manual ~/.local/share/man/man1")]
    Manual {
        /// It is made if it does not exist
        dir: PathBuf,
    },
}

const SERVICE_EXAMPLE: &str = "Examples:\n  annal service install ~/vault ~/work --passphrase-command 'secret-tool lookup \
     annal vault'\n  annal service install s3://bucket/vault /home --backup ~ --exclude-caches \
     --passphrase-file ~/.config/annal/passphrase";

#[derive(Subcommand)]
pub enum ServiceCommand {
    /// Write and enable a systemd user unit. It takes the flags of `annal mount`
    #[command(after_help = SERVICE_EXAMPLE)]
    Install(Box<Service>),
    /// Do now what the timer of `service install --backup` does: import, thin, and check a sample
    #[command(after_help = "Exits with 1 or 2 unless all went well.\n\nExample:\n  \
             annal service run s3://bucket/vault /home --backup ~")]
    #[command(mut_arg("backup", |flag| flag.required(true)))]
    Run(Box<Service>),
    /// Remove the unit for a mount point, or the timers for a backup. What is mounted stays so
    #[command(
        after_help = "Examples:\n  annal service remove ~/work\n  annal service remove --backup ~"
    )]
    Remove {
        /// The mount point
        #[arg(required_unless_present = "backup")]
        dir: Option<PathBuf>,
        /// The folder that is backed up
        #[arg(long, value_name = "SOURCE", conflicts_with = "dir")]
        backup: Option<PathBuf>,
    },
}

/// These flags of a mount mean nothing to a backup.
const FOR_MOUNTS: [&str; 15] = [
    "create",
    "foreground",
    "timeout",
    "numeric_owners",
    "read_only",
    "branch",
    "at",
    "allow_other",
    "time_marker",
    "mount_options",
    "cache",
    "memory",
    "take_over",
    "degraded",
    "accept_rollback",
];

#[derive(Args)]
#[command(mut_arg("dir", |word| word.help("The mount point, or with --backup, the path in the volume that is to mirror SOURCE")))]
#[command(mut_group("Omissions", |flags| flags.requires("backup")))]
pub struct Service {
    #[command(flatten)]
    pub mount: Mount,
    /// Import this folder each night, and not mount anything
    #[arg(long, value_name = "SOURCE", help_heading = "Backup")]
    #[arg(conflicts_with_all = FOR_MOUNTS, conflicts_with = "moved")]
    pub backup: Option<PathBuf>,
    /// When to start. A machine that is off then makes up for it later
    #[arg(
        long,
        value_name = "HH:MM",
        default_value = "03:00",
        help_heading = "Backup"
    )]
    #[arg(requires = "backup", value_parser = parse_time_of_day)]
    pub time: jiff::civil::Time,
    /// How much of the content to verify each night
    #[arg(
        long,
        value_name = "SHARE",
        default_value = "1%",
        help_heading = "Backup"
    )]
    #[arg(requires = "backup", value_parser = crate::units::parse_share)]
    pub sample: f64,
    #[command(flatten, next_help_heading = "Backup")]
    pub omissions: Omissions,
}

fn parse_time_of_day(text: &str) -> Result<jiff::civil::Time, String> {
    jiff::civil::Time::strptime("%H:%M", text.trim())
        .map_err(|_| "write a time like 03:00 or 22:30".into())
}
