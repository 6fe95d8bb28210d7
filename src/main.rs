//! The `annal` program: its flags, and what it prints.

mod allocator;
mod cli;
mod commands;
mod folders;
mod fstab;
mod notes;
mod output;
mod passphrase;
mod patches;
mod secrecy;
mod servers;
mod target;
mod terminal;
mod umount;
mod units;
mod watchers;

use std::process::ExitCode;

use annal_api::stores;

/// The rescue build can reach only the commands that read, so the linker drops the rest.
const IS_RESCUE: bool = cfg!(feature = "rescue");

fn main() -> ExitCode {
    secrecy::protect_process();
    stores::make_variables_absolute();
    let words = std::env::args_os();
    let answer = match std::env::args_os().next() {
        _ if IS_RESCUE => {
            allocator::use_small_pages();
            allocator::return_memory_at_once();
            cli::parse_for_rescue(words.collect()).and_then(commands::rescue)
        }
        Some(program) if annal_sandbox::is_init(&program) => return annal_sandbox::init(),
        Some(program) if annal_document::is_reader(&program) => {
            return annal_document::read_standard_input();
        }
        Some(program) if fstab::is_helper(&program) => {
            fstab::run(words).map(|()| commands::Answer::Yes)
        }
        Some(program) if umount::is_helper(&program) => {
            umount::run(words).map(|()| commands::Answer::Yes)
        }
        _ => cli::parse(words.collect()).and_then(commands::run),
    };
    terminal::await_pager();
    match answer {
        Ok(commands::Answer::Yes) => ExitCode::SUCCESS,
        Ok(commands::Answer::No) => ExitCode::from(1),
        Ok(commands::Answer::Failed) => ExitCode::from(2),
        Ok(commands::Answer::Status(status)) => ExitCode::from(status),
        Err(failure) => {
            output::warn(&failure.to_string());
            ExitCode::from(2)
        }
    }
}
