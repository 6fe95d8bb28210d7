//! Operations, and a source of likely ones.

use std::collections::VecDeque;

use annal_fs::{Kind, Rename};

use crate::{Model, Rng};

/// Each is one transaction at most. A path is `/a/b`, and a handle is a small number.
#[derive(Clone, Debug)]
pub enum Op {
    Mkdir(String),
    Symlink(String, String),
    /// Opens for writing, and creates if need be.
    Open {
        handle: usize,
        path: String,
        truncate: bool,
    },
    Close(usize),
    Write {
        handle: usize,
        offset: usize,
        bytes: usize,
        pattern: u64,
    },
    Resize(usize, usize),
    Punch {
        handle: usize,
        offset: usize,
        bytes: usize,
    },
    Copy {
        from: String,
        from_offset: usize,
        handle: usize,
        offset: usize,
        bytes: usize,
    },
    Truncate(String, usize),
    Chmod(String, u16),
    Xattr(String, Option<u8>),
    Link(String, String),
    Unlink(String),
    Rmdir(String),
    Rename(String, String, Rename),
}

impl Op {
    /// The open file that it needs.
    pub fn handle(&self) -> Option<usize> {
        match *self {
            Self::Close(handle) | Self::Resize(handle, _) => Some(handle),
            Self::Write { handle, .. } | Self::Punch { handle, .. } | Self::Copy { handle, .. } => {
                Some(handle)
            }
            _ => None,
        }
    }
}

/// Bytes that are never zero. Even patterns compress, and a pattern always gives the same bytes.
pub(crate) fn pattern_bytes(pattern: u64, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    fastrand::Rng::with_seed(pattern).fill(&mut bytes);
    let mask = if pattern.is_multiple_of(2) {
        0x06
    } else {
        0xff
    };
    for byte in bytes.iter_mut() {
        *byte = *byte & mask | 1;
    }
    bytes
}

const HANDLES: usize = 4;

pub struct Script {
    rng: Rng,
    planned: VecDeque<Op>,
    sizes: &'static [usize],
}

impl Script {
    pub fn new(rng: &Rng) -> Self {
        Self {
            rng: rng.clone(),
            planned: VecDeque::new(),
            sizes: &[8, 200, 300, 5000, 20_000, 70_000],
        }
    }

    /// Some writes are large enough to be cut in several pieces.
    pub fn with_large_files(self) -> Self {
        Self {
            sizes: &[8, 200, 300, 5000, 70_000, 70_000, 5 << 20],
            ..self
        }
    }

    /// There are few names, so that they are often reused.
    pub fn next(&mut self, model: &Model) -> Op {
        if let Some(op) = self.planned.pop_front() {
            return op;
        }
        let rng = &self.rng;
        let paths = model.paths();
        let of_kind = |kind| {
            paths
                .iter()
                .filter(|(_, found)| *found == kind)
                .map(|(path, _)| path.clone())
                .collect::<Vec<_>>()
        };
        let folders = of_kind(Kind::Folder);
        let files = of_kind(Kind::File);
        let shallow: Vec<String> = folders
            .iter()
            .filter(|path| path.len() < 6)
            .cloned()
            .chain([String::new()])
            .collect();
        let any = || format!("{}/{}", rng.pick(&shallow), rng.pick(&["a", "b", "c", "d"]));
        let among = |choices: &[String]| {
            if choices.is_empty() || rng.one_in(10) {
                any()
            } else {
                rng.pick(choices)
            }
        };
        let size = || rng.below(rng.pick(self.sizes));
        let handle = rng.below(HANDLES);
        let write = |offset| Op::Write {
            handle,
            offset,
            bytes: 1 + size(),
            pattern: rng.below(12) as u64,
        };
        let Some(length) = model.handle_size(handle) else {
            return match rng.below(16) {
                0..=4 => {
                    self.planned.extend([write(0), Op::Close(handle)]);
                    Op::Open {
                        handle,
                        path: any(),
                        truncate: true,
                    }
                }
                5 => Op::Open {
                    handle,
                    path: among(&files),
                    truncate: false,
                },
                6 | 7 => Op::Mkdir(any()),
                8 => Op::Unlink(among(&files)),
                9 => Op::Rmdir(among(&folders)),
                10 | 11 => Op::Rename(
                    among(&files),
                    any(),
                    rng.pick(&[
                        Rename::Replace,
                        Rename::Replace,
                        Rename::NoReplace,
                        Rename::Exchange,
                    ]),
                ),
                12 | 13 => Op::Rename(
                    among(&folders),
                    any(),
                    rng.pick(&[Rename::Replace, Rename::Replace, Rename::Exchange]),
                ),
                _ => match rng.below(5) {
                    0 => Op::Symlink(any(), rng.pick(&["x", "y/z"]).into()),
                    1 => Op::Link(among(&files), any()),
                    2 => Op::Truncate(among(&files), size()),
                    3 => Op::Chmod(among(&files), rng.pick(&[0o600, 0o644, 0o755])),
                    _ => Op::Xattr(among(&files), rng.pick(&[None, Some(0), Some(9)])),
                },
            };
        };
        let place = || {
            rng.pick(&[0, length, rng.below(length + 1), length + size()])
                .min(6 << 20)
        };
        match rng.below(10) {
            0..=4 => write(place()),
            5 => Op::Resize(handle, place()),
            6 => Op::Punch {
                handle,
                offset: place(),
                bytes: 1 + size(),
            },
            7 => Op::Copy {
                from: among(&files),
                from_offset: size() / 4,
                handle,
                offset: place(),
                bytes: size(),
            },
            _ => Op::Close(handle),
        }
    }
}
