//! The commands that fit annal into a system, and their flags.

use std::path::PathBuf;

use clap::Subcommand;

use super::Mount;

#[derive(Subcommand)]
pub enum InstallCommand {
    /// Have systemd mount a volume at login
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

const SERVICE_EXAMPLE: &str = "Example:\n  annal service install ~/vault ~/work --passphrase-command 'secret-tool lookup \
     annal vault'";

#[derive(Subcommand)]
pub enum ServiceCommand {
    /// Write and enable a systemd user unit. It takes the flags of `annal mount`
    #[command(after_help = SERVICE_EXAMPLE)]
    Install(Box<Mount>),
    /// Remove the unit for a mount point. What is mounted stays so
    #[command(after_help = "Example:\n  annal service remove ~/work")]
    Remove {
        /// The mount point
        dir: PathBuf,
    },
}
