//! The process that reads one document.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::process::ExitCode;

use rustix::process::{Resource, Rlimit, setrlimit};

use crate::{DAMAGED, Format, READER, parse};

const LIMITS: [(Resource, u64); 5] = [
    (Resource::Cpu, 10),
    (Resource::Data, 512 << 20),
    (Resource::Core, 0),
    (Resource::Fsize, 0),
    // It can open no file and no socket.
    (Resource::Nofile, 0),
];

/// Whether a program that was started under this name is to call [`read_standard_input`].
pub fn is_reader(program: &OsStr) -> bool {
    program == READER
}

/// Prints the text of the document there.
pub fn read_standard_input() -> ExitCode {
    for (resource, most) in LIMITS {
        let limit = Rlimit {
            current: Some(most),
            maximum: Some(most),
        };
        let _it_is_lower_already = setrlimit(resource, limit);
    }
    // The parsers panic on some files that are merely damaged.
    std::panic::set_hook(Box::new(|_| std::process::exit(DAMAGED.into())));
    let format = std::env::args_os()
        .nth(1)
        .and_then(|name| Format::named(&name));
    let mut document = Vec::new();
    if std::io::stdin().read_to_end(&mut document).is_err() {
        return ExitCode::FAILURE;
    }
    match format.map(|format| parse::text_of(format, &document)) {
        Some(Ok(text)) if std::io::stdout().write_all(text.as_bytes()).is_ok() => ExitCode::SUCCESS,
        Some(Err(error)) if !parse::is_for_lack_of_memory(&*error) => ExitCode::from(DAMAGED),
        _ => ExitCode::FAILURE,
    }
}
