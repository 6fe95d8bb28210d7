//! Passing bytes between the user's terminal and a command's own.
//!
//! With the real one, a command in the background could read what is typed at the shell. If the
//! command has both the input and the output, the user's terminal is raw meanwhile, and the command's
//! does all the work. Otherwise the user's is shared with others, and stays as it is.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{
    LocalModes, OptionalActions, OutputModes, SpecialCodeIndex, Termios, tcgetattr, tcgetpgrp,
    tcgetwinsize, tcsetattr, tcsetwinsize,
};

fn is_in_foreground() -> bool {
    tcgetpgrp(stdin()).is_ok_and(|group| group == rustix::process::getpgrp())
}

/// Whether a command with these streams on the terminal has it to itself.
pub fn is_interactive([input, output, _]: [bool; 3]) -> bool {
    input && output && is_in_foreground()
}

/// Gives a command's terminal the size of the user's. That tells the command.
pub fn copy_size(terminal: impl AsFd) {
    let size = [stdout(), stderr(), stdin()]
        .into_iter()
        .find_map(|own| tcgetwinsize(own).ok());
    let _it_may_have_gone = size.map(|size| tcsetwinsize(terminal, size));
}

pub struct Relay<'a> {
    /// The outer end of the command's.
    pub terminal: BorrowedFd<'a>,
    own: File,
    usual: Termios,
    pub is_raw: bool,
    /// Whether the command's input is the terminal, and that has not gone.
    pub has_input: bool,
    /// What the command's terminal has had no room for yet.
    pub typed: Vec<u8>,
}

impl<'a> Relay<'a> {
    pub fn new(terminal: BorrowedFd<'a>, on_terminal: [bool; 3], is_raw: bool) -> io::Result<Self> {
        let own = match on_terminal {
            [_, true, _] => stdout(),
            [_, _, true] => stderr(),
            _ => stdin(),
        };
        let usual = tcgetattr(own)?;
        let mut modes = if is_raw {
            usual.clone()
        } else {
            tcgetattr(terminal)?
        };
        if !is_raw {
            // The user's does these.
            modes.local_modes -= LocalModes::ECHO;
            modes.output_modes -= OutputModes::OPOST;
        }
        tcsetattr(terminal, OptionalActions::Now, &modes)?;
        rustix::io::ioctl_fionbio(terminal, true)?;
        let own = own.try_clone_to_owned()?.into();
        let relay = Self {
            terminal,
            own,
            usual,
            is_raw,
            has_input: on_terminal[0],
            typed: Vec::new(),
        };
        relay.take_over();
        Ok(relay)
    }

    pub fn take_over(&self) {
        let mut raw = self.usual.clone();
        raw.make_raw();
        self.set_modes(OptionalActions::Drain, &raw);
        copy_size(self.terminal);
    }

    pub fn hand_back(&self) {
        self.set_modes(OptionalActions::Drain, &self.usual);
    }

    fn set_modes(&self, when: OptionalActions, modes: &Termios) {
        if self.is_raw {
            let _it_may_have_gone = tcsetattr(&self.own, when, modes);
        }
    }

    /// Whether what is typed now is meant for the command. A pager, which reads single keys, comes first.
    pub fn listens(&self) -> bool {
        let reads_lines =
            || tcgetattr(stdin()).is_ok_and(|modes| modes.local_modes.contains(LocalModes::ICANON));
        self.has_input
            && self.typed.is_empty()
            && (self.is_raw || (is_in_foreground() && reads_lines()))
    }

    /// Call it when there is something to read.
    pub fn hear(&mut self) {
        let mut bytes = [0; 4096];
        match rustix::io::read(stdin(), &mut bytes) {
            Ok(count @ 1..) => self.typed.extend(&bytes[..count]),
            Err(Errno::INTR | Errno::AGAIN) => {}
            Ok(0) if !self.is_raw && is_in_foreground() => {
                let modes = tcgetattr(self.terminal);
                self.typed
                    .extend(modes.map(|modes| modes.special_codes[SpecialCodeIndex::VEOF]));
            }
            Ok(0) | Err(_) => self.has_input = false,
        }
    }

    /// Moves what it can without waiting for the command. Returns whether that had written anything.
    pub fn pass(&mut self) -> bool {
        if let Ok(count) = rustix::io::write(self.terminal, &self.typed) {
            self.typed.drain(..count);
        }
        let mut bytes = [0; 16 << 10];
        let count = rustix::io::read(self.terminal, &mut bytes).unwrap_or(0);
        let _it_may_have_gone = self.own.write_all(&bytes[..count]);
        count > 0
    }
}

impl Drop for Relay<'_> {
    /// What has not been read is dropped: it may be the terminal's answer to something that the
    /// command wrote, and must not reach a shell.
    fn drop(&mut self) {
        while self.pass() {}
        self.set_modes(OptionalActions::Flush, &self.usual);
    }
}
