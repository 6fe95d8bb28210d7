//! The `annal` program: the commands, the daemon behind a mount, and the server.

mod allocator;
mod cli;
mod commands;
mod control;
mod daemon;
mod failure;
mod gateways;
mod health;
mod identity;
mod mounts;
mod output;
mod passphrase;
mod patterns;
mod remote;
mod service;
mod session;
mod source;
mod state;
mod stores;
mod target;
mod units;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    match commands::run(cli::Cli::parse_from(cli::spell_out_errors(std::env::args_os().collect()))) {
        Ok(commands::Answer::Yes) => ExitCode::SUCCESS,
        Ok(commands::Answer::No) => ExitCode::from(1),
        Ok(commands::Answer::Failed) => ExitCode::from(2),
        Err(failure) => {
            output::warn(&failure.to_string());
            ExitCode::from(2)
        }
    }
}
