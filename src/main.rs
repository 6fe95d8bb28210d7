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

fn main() -> ExitCode {
    match commands::run(cli::Cli::parse()) {
        Ok(commands::Answer::Yes) => ExitCode::SUCCESS,
        Ok(commands::Answer::No) => ExitCode::from(1),
        Err(failure) => {
            output::warn(&failure.to_string());
            ExitCode::from(2)
        }
    }
}
