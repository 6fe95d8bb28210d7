//! Starting a sandbox, and waiting for its end.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use signal_hook::consts::{SIGCONT, SIGTERM};

use crate::layout::Layout;
use crate::link::{self, Report, Setup, send_signal};
use crate::signals::{self, Listener};
use crate::streams::Streams;
use crate::terminal::{Relay, is_interactive};
use crate::{End, Error, INIT_PATH, Order, confine};

/// With bubblewrap alone, what is mounted later would appear inside, and not read-only.
const APART: &str = "--user --map-current-user --mount --propagation private";
/// What is in `/tmp` may go between the look at it and the mount.
const ATTEMPTS: usize = 8;
/// At whether the terminal has become the command's.
const LOOK_EVERY: Duration = Duration::from_millis(200);
/// Between the signal that asks a command to end at its timeout, and its end.
const GRACE: Duration = Duration::from_secs(5);

/// Returns once every process in it has ended. It is ended if `server`, a process, ends. `renew` is
/// called before each attempt, and `warn` with each folder that is not shown in full.
pub fn run(
    order: &mut Order,
    server: Option<BorrowedFd>,
    renew: impl Fn(&mut Order),
    warn: impl Fn(PathBuf),
) -> Result<End, Error> {
    if !confine::has_landlock() {
        return Err(Error::NoLandlock);
    }
    let Streams {
        given,
        on_terminal,
        copiers,
    } = Streams::new(order.has_input)?;
    let mut attempts = 0;
    let (mut sandbox, listener) = loop {
        attempts += 1;
        renew(order);
        match start(order, &given, on_terminal, &warn) {
            Err(Error::Setup(_)) if attempts < ATTEMPTS => {}
            started => break started?,
        }
    };
    drop(given);
    let listener = Arc::new(listener);
    signals::listen(&listener);
    let relay = listener
        .terminal
        .as_ref()
        .map(|terminal| Relay::new(terminal.as_fd(), on_terminal, listener.is_interactive));
    let mut relay = relay.transpose()?;
    send_signal(&listener.link, 0);
    let end = await_end(&listener.link, &mut relay, server, order.timeout);
    let _ = listener.link.shutdown(std::net::Shutdown::Both);
    if matches!(end, Ok(End::Exited(_))) {
        std::thread::spawn(move || sandbox.wait());
    } else {
        sandbox.wait()?;
    }
    drop(relay);
    copiers.finish()?;
    Ok(end?)
}

fn start(
    order: &Order,
    streams: &[OwnedFd; 3],
    on_terminal: [bool; 3],
    warn: impl Fn(PathBuf),
) -> Result<(Child, Listener), Error> {
    let layout = Layout::of(order, &std::env::current_exe()?);
    let (link, far_end) = UnixStream::pair()?;
    // In a group of its own it gets no signal from the terminal, at which it would kill the command.
    let started = Command::new("unshare")
        .args(APART.split(' '))
        .arg("bwrap")
        .args(&layout.arguments)
        .arg(INIT_PATH)
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
        .current_dir("/")
        .stdin(OwnedFd::from(far_end))
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .process_group(0)
        .spawn();
    let mut sandbox = match started {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(Error::NoBubblewrap),
        started => started?,
    };
    let texts = |paths: &[PathBuf]| paths.iter().map(Into::into).collect();
    let setup = Setup {
        words: order.words.clone(),
        variables: order.variables.clone(),
        start: order.start.clone().into(),
        writable: texts(&[&order.scratch[..], std::slice::from_ref(&order.place)].concat()),
        given: texts(&order.writable),
        copies: layout.copies,
        has_network: order.has_network,
        on_terminal,
    };
    let sent = link::send(&link, &setup, &streams.each_ref().map(AsFd::as_fd));
    if let Ok((Report::Ready, mut terminal)) = sent.and_then(|()| link::receive(&link)) {
        layout.incomplete.into_iter().for_each(warn);
        return Ok((
            sandbox,
            Listener {
                link,
                terminal: terminal.pop(),
                is_interactive: is_interactive(on_terminal),
            },
        ));
    }
    drop(link);
    let mut said = Vec::new();
    sandbox
        .stderr
        .take()
        .expect("it is piped")
        .read_to_end(&mut said)?;
    sandbox.wait()?;
    let said = String::from_utf8_lossy(said.trim_ascii()).into_owned();
    Err(
        if said.contains("Unknown option") || said.contains("execute bwrap") {
            Error::NoBubblewrap
        } else if ["unshare:", "namespace", "uid map", "RTM_NEWADDR"]
            .iter()
            .any(|word| said.contains(word))
        {
            Error::NoNamespaces(said)
        } else {
            Error::Setup(said)
        },
    )
}

fn await_end(
    link: &UnixStream,
    relay: &mut Option<Relay>,
    server: Option<BorrowedFd>,
    timeout: Option<Duration>,
) -> io::Result<End> {
    let mut deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let mut has_timed_out = false;
    loop {
        let typing = relay.as_ref().filter(|relay| relay.listens());
        let may_listen = typing.is_none() && relay.as_ref().is_some_and(|relay| relay.has_input);
        let look_again = may_listen.then(|| Instant::now() + LOOK_EVERY);
        let passing = relay.as_ref().map(|relay| {
            let room = if relay.typed.is_empty() {
                PollFlags::empty()
            } else {
                PollFlags::OUT
            };
            (relay.terminal, PollFlags::IN | room)
        });
        let to_read = |source| (source, PollFlags::IN);
        let sources = [
            Some(to_read(link.as_fd())),
            server.map(to_read),
            typing.map(|_| to_read(rustix::stdio::stdin())),
            passing,
        ];
        let [has_report, is_orphaned, is_typed, _] =
            wait_for(sources, deadline.into_iter().chain(look_again).min())?;
        if let Some(relay) = relay {
            if is_typed && relay.listens() {
                relay.hear();
            }
            relay.pass();
        }
        if is_orphaned {
            return Ok(End::Orphaned);
        } else if has_report {
            match (link::receive(link).map(|(report, _)| report), &mut *relay) {
                (Ok(Report::Stopped), Some(relay)) if relay.is_raw => {
                    while relay.pass() {}
                    relay.hand_back();
                    signals::suspend();
                    relay.take_over();
                    send_signal(link, SIGCONT);
                }
                (Ok(Report::Stopped | Report::Ready), _) => {}
                _ if has_timed_out => return Ok(End::TimedOut),
                (Ok(Report::NotStarted(status)), _) => return Ok(End::NotStarted(status)),
                (Ok(Report::Exited(status)), _) => return Ok(End::Exited(status)),
                (Ok(Report::Signalled(signal)), _) => return Ok(End::Signalled(signal)),
                (Err(_), _) => return Ok(End::Signalled(libc::SIGKILL)),
            }
        } else if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            if std::mem::replace(&mut has_timed_out, true) {
                return Ok(End::TimedOut);
            }
            send_signal(link, SIGTERM);
            deadline = Some(Instant::now() + GRACE);
        }
    }
}

/// Returns which of them are ready.
fn wait_for<const N: usize>(
    sources: [Option<(BorrowedFd, PollFlags)>; N],
    deadline: Option<Instant>,
) -> io::Result<[bool; N]> {
    let mut watched: Vec<_> = sources
        .iter()
        .flatten()
        .map(|(source, flags)| PollFd::new(source, *flags))
        .collect();
    let left = deadline.and_then(|deadline| {
        deadline
            .saturating_duration_since(Instant::now())
            .try_into()
            .ok()
    });
    match poll(&mut watched, left.as_ref()) {
        Ok(_) | Err(Errno::INTR) => {}
        Err(errno) => return Err(errno.into()),
    }
    let mut ready = watched.iter().map(|source| !source.revents().is_empty());
    Ok(sources
        .each_ref()
        .map(|source| source.is_some() && ready.next() == Some(true)))
}
