//! The commands. Each turns its flags into a request, and the replies into text or JSON.

mod check;
mod init;
mod key;
mod log;
mod mount;
mod status;
mod store;
mod unmount;

use crate::cli::{Cli, Command, StoreCommand};
use crate::failure::Result;

/// The outcome of a command that worked.
pub enum Answer {
    Yes,
    /// Differences, conflicts or damage were found.
    No,
}

pub fn run(Cli { global, command }: Cli) -> Result<Answer> {
    let flags = &global;
    let yes = |result: Result<()>| result.map(|()| Answer::Yes);
    let (what, result) = match &command {
        Command::Init(init) => ("make a volume".into(), yes(init::run(flags, init))),
        Command::Mount(mount) => (format!("mount at {}", mount.dir.display()), yes(mount::run(flags, mount))),
        Command::Store(command @ StoreCommand::List(_)) => ("list the stores".into(), yes(store::run(flags, command))),
        Command::Store(command) => ("change the stores".into(), yes(store::run(flags, command))),
        Command::Key(command) => ("manage the keys".into(), key::run(flags, command)),
        Command::Daemon => ("serve the mount".into(), yes(mount::serve())),
        Command::Unmount { dir } => (format!("unmount {}", dir.display()), yes(unmount::run(flags, dir))),
        Command::Status(of) => {
            (format!("show the status of {}", of.target.display()), yes(status::run(flags, &of.target)))
        }
        Command::Log { path } => (format!("list the versions of {}", path.display()), yes(log::run(flags, path))),
        Command::Check { target: of, repair } => {
            (format!("check {}", of.target.display()), check::run(flags, &of.target, *repair))
        }
    };
    result.map_err(|failure| failure.during(format!("cannot {what}")))
}
