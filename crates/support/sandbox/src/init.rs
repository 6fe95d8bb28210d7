//! The first process in a sandbox. When it ends, the kernel ends all the others.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use rustix::process::{Pid, Signal, WaitOptions, kill_process_group};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::confine::confine;
use crate::link::{self, Report, Setup};

/// Its standard input is the link, and the runner reads its standard error if it fails. It must not
/// be dumpable, or the command could trace it.
pub fn init() -> ExitCode {
    match close_inherited().and_then(|()| serve()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

/// One of a folder would lead out of the sandbox.
#[expect(unsafe_code)]
fn close_inherited() -> io::Result<()> {
    // SAFETY: the program has only just begun, and nothing in it owns a descriptor above these.
    match unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn serve() -> io::Result<()> {
    let link = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (setup, mut streams): (Setup, _) = link::receive(&link)?;
    for copy in &setup.copies {
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(copy.mode)
            .open(&copy.path)?;
        file.write_all(&copy.content)?;
    }
    // A process can type into the terminal only of its own session.
    rustix::process::setsid()?;
    let terminal = setup
        .on_terminal
        .contains(&true)
        .then(open_terminal)
        .transpose()?;
    for (stream, _) in streams
        .iter_mut()
        .zip(setup.on_terminal)
        .filter(|(_, is_on)| *is_on)
    {
        *stream = terminal.as_ref().expect("it was opened").1.try_clone()?;
    }
    confine(&setup)?;
    let (outer, inner) = terminal.unzip();
    link::send(
        &link,
        &Report::Ready,
        outer.as_ref().map(AsFd::as_fd).as_slice(),
    )?;
    drop(outer);
    (&link).read_exact(&mut [0])?;

    let command = match start(&setup, streams) {
        Ok(command) => command,
        Err(status) => return link::send(&link, &Report::NotStarted(status), &[]),
    };
    if let Some(terminal) = &inner {
        // It is stopped if it has used the terminal already. It may also have ended.
        let _ = rustix::termios::tcsetpgrp(terminal, command);
        let _ = kill_process_group(command, Signal::CONT);
    }
    let signals = link.try_clone()?;
    std::thread::spawn(move || pass_signals(signals, command));
    await_end(&link, command)
}

/// Its outer and inner ends.
fn open_terminal() -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let outer = openpt(flags)?;
    unlockpt(&outer)?;
    let inner = ioctl_tiocgptpeer(&outer, flags)?;
    rustix::process::ioctl_tiocsctty(&inner)?;
    Ok((outer, inner))
}

/// If it fails, it says so and gives the status that a shell would.
fn start(setup: &Setup, streams: Vec<OwnedFd>) -> Result<Pid, u8> {
    let [input, output, errors] = streams.try_into().expect("there are three");
    let complaints = errors.try_clone().map(File::from);
    let complain = |what: String, error: io::Error| {
        let _ = complaints.and_then(|mut out| writeln!(out, "annal: cannot {what}: {error}"));
        if error.kind() == io::ErrorKind::NotFound {
            127
        } else {
            126
        }
    };
    if let Err(error) = std::env::set_current_dir(&setup.start) {
        return Err(complain(format!("enter {:?}", setup.start), error));
    }
    let started = Command::new(&setup.words[0])
        .args(&setup.words[1..])
        .env_clear()
        .envs(setup.variables.iter().cloned())
        .stdin(input)
        .stdout(output)
        .stderr(errors)
        .process_group(0)
        .spawn();
    started
        .map(|child| Pid::from_child(&child))
        .map_err(|error| complain(format!("run {:?}", setup.words[0]), error))
}

fn pass_signals(mut link: UnixStream, command: Pid) {
    let mut number = [0];
    while link.read_exact(&mut number).is_ok() {
        if let Some(signal) = Signal::from_named_raw(number[0].into()) {
            let _ = kill_process_group(command, signal);
        }
    }
    // The runner has ended, or wants this to.
    std::process::exit(1);
}

/// It also reaps the processes whose parents have ended.
fn await_end(link: &UnixStream, command: Pid) -> io::Result<()> {
    loop {
        let waited = rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::UNTRACED))?;
        let Some((_, status)) = waited.filter(|(process, _)| *process == command) else {
            continue;
        };
        let exit = status.exit_status().map(|code| Report::Exited(code as u8));
        if let Some(end) = exit.or(status.terminating_signal().map(Report::Signalled)) {
            end_the_others();
            return link::send(link, &end, &[]);
        }
        link::send(link, &Report::Stopped, &[])?;
    }
}

/// The kernel would do it too. But the runner would then have to wait while all the mounts are taken
/// down, to know that nothing can write any more.
fn end_the_others() {
    // The group 1 stands for every process but this.
    let _there_may_be_none = kill_process_group(Pid::INIT, Signal::KILL);
    while rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty())).is_ok() {}
}
