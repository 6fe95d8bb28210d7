//! `annal manual` and `annal completions`, both made from the definitions of the flags.

use std::path::Path;

use annal_api::{Failure, Result};
use clap::CommandFactory;

use crate::cli::{Cli, Shell};
use crate::output::emit;

pub fn write_pages(dir: &Path) -> Result<()> {
    let written =
        std::fs::create_dir_all(dir).and_then(|()| clap_mangen::generate_to(Cli::command(), dir));
    written.map_err(|error| Failure::at(dir, error))
}

pub fn print_completions(shell: Shell) {
    let shell = match shell {
        Shell::Bash => clap_complete::Shell::Bash,
        Shell::Zsh => clap_complete::Shell::Zsh,
        Shell::Fish => clap_complete::Shell::Fish,
    };
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "annal", &mut script);
    emit(&script);
}
