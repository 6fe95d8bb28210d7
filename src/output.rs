//! Writing to the terminal. Names are bytes from users, and must stay text.

use std::io::{IsTerminal, Write};

use annal_api::text::printable;
use annal_api::{Failure, Result};
use annal_volume::Attribution;
use indicatif::{ProgressBar, ProgressStyle};
use jiff::Timestamp;
use serde_json::{Value, json};

/// Prints a line. A reader that has gone ends the program quietly, as it does `cat`.
pub fn say(line: impl std::fmt::Display) {
    emit(format!("{line}\n").as_bytes());
}

/// Writes bytes as they are.
pub fn emit(bytes: &[u8]) {
    crate::terminal::before_output();
    let mut output = std::io::stdout().lock();
    match output.write_all(bytes).and_then(|()| output.flush()) {
        Ok(()) => {}
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => std::process::exit(0),
        Err(error) => {
            warn(&format!(
                "error: cannot write the output\ncause: {error}\nhint: check where it is redirected"
            ));
            std::process::exit(2);
        }
    }
}

pub fn warn(text: &str) {
    let _ = writeln!(std::io::stderr().lock(), "{text}");
}

/// Only for a person, since a script takes silence for a plain "no".
pub fn suggest(hint: &str) {
    if std::io::stderr().is_terminal() {
        warn(&format!("hint: {hint}"));
    }
}

/// Adds a path to a JSON object. One that is not UTF-8 is also given exactly, as `NAME_hex`.
pub fn with_path(mut object: Value, name: &str, path: &[u8]) -> Value {
    object[name] = json!(String::from_utf8_lossy(path));
    if std::str::from_utf8(path).is_err() {
        object[format!("{name}_hex")] = json!(
            path.iter()
                .map(|byte| format!("{byte:02x}"))
                .collect::<String>()
        );
    }
    object
}

pub fn timestamp(nanos: i64) -> Timestamp {
    Timestamp::from_nanosecond(nanos.into()).unwrap_or_default()
}

/// Rounded up and with its offset, so that pasted after `@@` it finds what happened at that time.
pub fn local_time(nanos: i64) -> String {
    let time =
        timestamp(nanos.saturating_add(999_999)).to_zoned_datetime(jiff::tz::TimeZone::system());
    time.strftime("%Y-%m-%dT%H:%M:%S%.3f%:z").to_string()
}

/// For a time that nobody pastes after `@@`.
pub fn local_minute(nanos: i64) -> String {
    let time = timestamp(nanos).to_zoned_datetime(jiff::tz::TimeZone::system());
    time.strftime("%Y-%m-%d %H:%M").to_string()
}

/// Asks a question on the terminal; `None` if there is none.
pub fn ask(question: &str) -> Option<bool> {
    std::io::stdin().is_terminal().then(|| {
        let mut answer = String::new();
        let _ = write!(std::io::stderr(), "{question} [y/N] ")
            .and_then(|()| std::io::stdin().read_line(&mut answer));
        ["y", "yes"].contains(&answer.trim().to_lowercase().as_str())
    })
}

/// For something that cannot be undone. The answer "no" ends the program, and is no error.
pub fn confirm(flags: &crate::cli::Global, consequence: &str) -> Result<()> {
    match flags
        .yes
        .then_some(true)
        .or_else(|| ask(&format!("{consequence} Go on?")))
    {
        Some(true) => Ok(()),
        Some(false) => decline(),
        None => Err(Failure::new(
            "it cannot be undone, and there is no terminal to ask on",
            "pass --yes to go on without being asked",
        )),
    }
}

/// For when the user has answered "no".
pub fn decline() -> ! {
    warn("Nothing was changed.");
    std::process::exit(0)
}

/// Says what a command has made, and what comes next. Scripts have the output to themselves.
pub fn announce(flags: &crate::cli::Global, text: &str) {
    if !flags.json {
        warn(text);
    }
}

/// Adds `action` and `program` to a JSON object.
pub fn with_attribution(mut object: Value, by: &Attribution) -> Value {
    object["action"] = json!(by.action.map(|id| id.to_string()));
    object["program"] = json!(by.program);
    object
}

/// For a column.
pub fn show_program(program: Option<&str>) -> String {
    printable(program.unwrap_or("-").as_bytes())
}

/// A bar that appears with the first news, and only on a terminal.
#[derive(Default)]
pub struct Progress(Option<ProgressBar>);

impl Progress {
    /// A total of 0 is not known.
    pub fn set(&mut self, done: u64, total: u64) {
        let style = |template| ProgressStyle::with_template(template).expect("a valid template");
        let bar = self.0.get_or_insert_with(|| {
            ProgressBar::no_length()
                .with_style(style("{bytes}, {bytes_per_sec}"))
                .with_finish(indicatif::ProgressFinish::AndClear)
        });
        if total > 0 {
            if bar.length().is_none() {
                bar.set_style(style("{bytes} of {total_bytes} {wide_bar} {eta} left"));
            }
            bar.set_length(total.max(done));
        }
        bar.set_position(done);
    }

    pub fn add(&mut self, bytes: u64) {
        let done = self.0.as_ref().map_or(0, ProgressBar::position);
        self.set(done + bytes, 0);
    }

    /// Runs something that prints, with the bar out of its way.
    pub fn aside<T>(&self, print: impl FnOnce() -> T) -> T {
        match &self.0 {
            Some(bar) => bar.suspend(print),
            None => print(),
        }
    }
}

/// As one word of a shell command.
pub fn quoted(bytes: &[u8]) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-@=,+:".contains(byte);
    let escaped = |byte: &u8| {
        if is_plain(byte) || *byte == b' ' {
            char::from(*byte).into()
        } else {
            format!("\\x{byte:02x}")
        }
    };
    match std::str::from_utf8(bytes)
        .ok()
        .filter(|text| printable(bytes) == *text)
    {
        Some(text) if bytes.iter().all(is_plain) => text.into(),
        Some(text) => format!("'{}'", text.replace('\'', "'\\''")),
        None => format!("$'{}'", bytes.iter().map(escaped).collect::<String>()),
    }
}
