//! The `annal` program: the commands, and the daemon behind a mount.

mod cli;
mod commands;
mod control;
mod daemon;
mod failure;
mod health;
mod mounts;
mod output;
mod passphrase;
mod service;
mod session;
mod state;
mod stores;
mod target;
mod units;

use std::process::ExitCode;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// By default the allocator keeps freed memory for a second, which during a fast write doubles what is resident.
#[expect(unsafe_code)]
fn return_memory_at_once() {
    // SAFETY: options are plain integers, and no other thread exists yet to read them.
    unsafe { libmimalloc_sys::mi_option_set(libmimalloc_sys::mi_option_purge_delay, 0) }
}

fn main() -> ExitCode {
    let cli = cli::Cli::parse();
    // A command's own use is far below the limit, and taking pages afresh would slow it.
    if matches!(cli.command, cli::Command::Daemon | cli::Command::Mount(_)) {
        return_memory_at_once();
    }
    match commands::run(cli) {
        Ok(commands::Answer::Yes) => ExitCode::SUCCESS,
        Ok(commands::Answer::No) => ExitCode::from(1),
        Err(failure) => {
            output::warn(&failure.to_string());
            ExitCode::from(2)
        }
    }
}
