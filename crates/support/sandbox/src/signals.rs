//! Passing this process's signals on to the commands that it runs. With none, they do as usual.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, Weak};

use signal_hook::consts::{
    SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGWINCH,
};
use signal_hook::low_level::emulate_default_handler;

use crate::link::send_signal;
use crate::terminal::copy_size;

const ENDING: [i32; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];
const OTHERS: [i32; 4] = [SIGTSTP, SIGUSR1, SIGUSR2, SIGWINCH];

static LISTENERS: Mutex<Vec<Weak<Listener>>> = Mutex::new(Vec::new());
static INTERRUPTION: AtomicI32 = AtomicI32::new(0);

/// A command that is running.
pub struct Listener {
    pub link: UnixStream,
    /// The outer end of its terminal.
    pub terminal: Option<OwnedFd>,
    pub is_interactive: bool,
}

/// The last signal that has asked this process to end, and was passed on instead.
pub fn interruption() -> Option<i32> {
    Some(INTERRUPTION.load(Ordering::Relaxed)).filter(|signal| *signal != 0)
}

/// Ends as a command has, so that whoever started this sees the same.
pub fn die_of(signal: i32) -> ! {
    let _ = emulate_default_handler(signal);
    std::process::exit(128 + signal)
}

/// Returns once this process is told to go on.
pub fn suspend() {
    let _ = emulate_default_handler(SIGTSTP);
}

fn listeners() -> MutexGuard<'static, Vec<Weak<Listener>>> {
    LISTENERS.lock().expect("nothing panics with it")
}

/// For as long as it lives.
pub fn listen(listener: &Arc<Listener>) {
    static BEGUN: Once = Once::new();
    let mut listeners = listeners();
    listeners.retain(|other| other.strong_count() > 0);
    listeners.push(Arc::downgrade(listener));
    BEGUN.call_once(|| {
        // What `nohup` has had ignored stays so.
        let ignored = ignored_signals();
        let wanted = ENDING
            .into_iter()
            .chain(OTHERS)
            .filter(|signal| ignored >> (signal - 1) & 1 == 0);
        if let Ok(mut signals) = signal_hook::iterator::Signals::new(wanted) {
            std::thread::spawn(move || signals.forever().for_each(pass_on));
        }
    });
}

fn ignored_signals() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .unwrap_or(0)
}

fn pass_on(signal: i32) {
    let running: Vec<Arc<Listener>> = listeners().iter().filter_map(Weak::upgrade).collect();
    if running.is_empty() {
        let _ = emulate_default_handler(signal);
    } else if ENDING.contains(&signal) {
        INTERRUPTION.store(signal, Ordering::Relaxed);
    }
    for listener in &running {
        match &listener.terminal {
            Some(terminal) if signal == SIGWINCH => copy_size(terminal),
            _ => send_signal(&listener.link, signal),
        }
    }
    // For one that is interactive, this stops when it hears that the command has.
    if signal == SIGTSTP && running.iter().any(|listener| !listener.is_interactive) {
        suspend();
        running
            .iter()
            .for_each(|listener| send_signal(&listener.link, SIGCONT));
    }
}
