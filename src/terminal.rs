//! What only a person gets: colour, a pager, short times and short paths.

use std::ffi::OsStr;
use std::io::IsTerminal;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};

use annal_api::text::printable;
use jiff::ZonedDateTime;

use crate::output::{local_time, timestamp, warn};
use crate::units::count;

/// As it was at the start, before any pager took its place.
static IS_TERMINAL: LazyLock<bool> = LazyLock::new(|| std::io::stdout().is_terminal());
static HAS_COLOUR: LazyLock<bool> = LazyLock::new(|| {
    let is_refused = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    *IS_TERMINAL && !is_refused && !is_dumb()
});
static WANTS_PAGER: AtomicBool = AtomicBool::new(false);
/// Set once a pager has been started. The thread that waits for it ends the program, unless that is
/// ending already.
static PAGER: OnceLock<std::sync::Mutex<Option<std::thread::JoinHandle<()>>>> = OnceLock::new();
static IS_ENDING: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy)]
pub enum Style {
    Heading = 1,
    Quiet = 2,
    Removed = 31,
    Added = 32,
    Name = 33,
    Place = 36,
}

fn is_dumb() -> bool {
    std::env::var_os("TERM").is_some_and(|name| name == "dumb")
}

pub fn is_terminal() -> bool {
    *IS_TERMINAL
}

/// The text must be printable already.
pub fn paint(style: Style, text: impl std::fmt::Display) -> String {
    if *HAS_COLOUR {
        format!("\x1b[{}m{text}\x1b[m", style as u8)
    } else {
        text.to_string()
    }
}

/// Has what is printed from now on go through a pager. That starts with the first line, so that a
/// passphrase is asked for before.
pub fn use_pager() {
    WANTS_PAGER.store(is_terminal() && !is_dumb(), Ordering::Relaxed);
}

pub fn before_output() {
    if WANTS_PAGER.swap(false, Ordering::Relaxed)
        && let Err(error) = start_pager()
    {
        warn(&format!("warning: the pager did not start: {error}"));
    }
}

fn start_pager() -> std::io::Result<()> {
    let mut command = match std::env::var_os("PAGER") {
        Some(line) if line.is_empty() => return Ok(()),
        Some(line) => {
            let mut shell = Command::new("/bin/sh");
            shell.arg("-c").arg(line);
            shell
        }
        None => Command::new("less"),
    };
    if std::env::var_os("LESS").is_none() {
        // It ends at once if all fits, shows colour, and leaves the text on the screen.
        command.env("LESS", "FRX");
    }
    command
        .env_remove(annal_api::PASSPHRASE_VARIABLE)
        .stdin(Stdio::piped());
    let mut pager = match command.spawn() {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(()),
        spawned => spawned?,
    };
    rustix::stdio::dup2_stdout(pager.stdin.take().expect("it is piped"))?;
    // Ctrl-C is for the pager, which must not be left behind on the terminal.
    signal_hook::flag::register(libc::SIGINT, Arc::default())?;
    let waiter = std::thread::spawn(move || {
        let _however_it_ended = pager.wait();
        if !IS_ENDING.load(Ordering::SeqCst) {
            std::process::exit(0);
        }
    });
    PAGER.get_or_init(|| Some(waiter).into());
    Ok(())
}

/// Returns once the reader has left the pager, if there is one.
pub fn await_pager() {
    let waiter = PAGER.get().and_then(|waiter| waiter.lock().ok()?.take());
    if let Some(waiter) = waiter {
        IS_ENDING.store(true, Ordering::SeqCst);
        // This closes the pipe.
        if rustix::stdio::dup2_stdout(std::io::stderr()).is_ok() {
            let _it_does_not_panic = waiter.join();
        }
    }
}

/// As wide as any other. A script gets all of it.
pub fn show_time(nanos: i64) -> String {
    if !is_terminal() {
        return local_time(nanos);
    }
    let zone = jiff::tz::TimeZone::system();
    let now = jiff::Timestamp::now().to_zoned_datetime(zone.clone());
    format!(
        "{:<16}",
        short_time(&timestamp(nanos).to_zoned_datetime(zone), &now)
    )
}

fn short_time(then: &ZonedDateTime, now: &ZonedDateTime) -> String {
    let form = match now.timestamp().as_second() - then.timestamp().as_second() {
        0..60 => return "just now".into(),
        seconds @ 60..3600 => return format!("{} ago", count(seconds as u64 / 60, "minute")),
        _ if then.date() == now.date() => "%H:%M",
        _ if then.date().tomorrow().is_ok_and(|next| next == now.date()) => "yesterday %H:%M",
        _ if then.year() == now.year() => "%-d %b %H:%M",
        _ => "%Y-%m-%d %H:%M",
    };
    then.strftime(form).to_string()
}

/// From the current folder, if it is below that. A script gets all of it.
pub fn show_path(path: &[u8]) -> String {
    static HERE: LazyLock<Option<std::path::PathBuf>> =
        LazyLock::new(|| std::env::current_dir().ok());
    let here = HERE
        .as_ref()
        .filter(|here| is_terminal() && here.parent().is_some());
    match here.and_then(|here| Path::new(OsStr::from_bytes(path)).strip_prefix(here).ok()) {
        Some(rest) if rest.as_os_str().is_empty() => ".".into(),
        Some(rest) => printable(rest.as_os_str().as_bytes()),
        None => printable(path),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_as_short_as_its_age_allows() {
        let at = |text: &str| {
            text.parse::<jiff::Timestamp>()
                .unwrap()
                .to_zoned_datetime(jiff::tz::TimeZone::UTC)
        };
        let now = at("2026-07-09T14:30:00Z");
        for (then, shown) in [
            ("2026-07-09T14:29:30Z", "just now"),
            ("2026-07-09T14:29:00Z", "1 minute ago"),
            ("2026-07-09T13:31:00Z", "59 minutes ago"),
            ("2026-07-09T10:14:00Z", "10:14"),
            ("2026-07-09T15:00:00Z", "15:00"),
            ("2026-07-08T23:00:00Z", "yesterday 23:00"),
            ("2026-03-02T08:05:00Z", "2 Mar 08:05"),
            ("2025-12-31T08:05:00Z", "2025-12-31 08:05"),
        ] {
            assert_eq!(short_time(&at(then), &now), shown);
        }
    }
}
