//! The commands for the trash and the alarm, and their flags.

use std::ffi::OsString;

use clap::{Args, Subcommand};

use super::TargetArg;

#[derive(Subcommand)]
pub enum TrashCommand {
    /// Show what is kept, until when, and the space that it holds
    #[command(after_help = "Example:\n  annal trash list ~/work")]
    List(TargetArg),
    /// Undo the command that put something there
    #[command(after_help = "Example:\n  annal trash restore ~/work before-upgrade")]
    Restore {
        #[command(flatten)]
        target: TargetArg,
        /// Or its number, as in '#12' [default: everything]
        name: Option<String>,
        /// Give a snapshot or a branch another name
        #[arg(long = "as", value_name = "NAME")]
        new_name: Option<String>,
    },
    /// Destroy it now. This needs the passphrase
    #[command(after_help = "Example:\n  annal trash empty ~/work")]
    Empty {
        #[command(flatten)]
        target: TargetArg,
        /// Or its number, as in '#12' [default: everything]
        name: Option<String>,
    },
}

#[derive(Args)]
pub struct Alarm {
    #[command(flatten)]
    pub target: TargetArg,
    /// End it, and let history be thinned again. Its snapshot stays
    #[arg(long, conflicts_with = "decoy")]
    pub clear: bool,
    /// Raise it whenever this file is changed, renamed or deleted
    #[arg(long, value_name = "PATH")]
    pub decoy: Option<OsString>,
    /// With --decoy, make it an ordinary file again
    #[arg(long, requires = "decoy")]
    pub remove: bool,
}
