//! The listings that GNU tar's incremental dumps have for each folder.
//!
//! A later dump holds only what changed, and names the rest. A mirror of its members alone would
//! delete that rest.

use annal_fs::{Kind, Member, Time};

use crate::normal;

/// Stands for the place where a folder waits while others swap names. No real path has a zero byte.
const TEMPORARY: &[u8] = b"/\0";

#[derive(Default)]
pub(crate) struct Dump {
    /// The folders that were renamed since the dump before, from and to, in order.
    renames: Vec<(Vec<u8>, Vec<u8>)>,
    /// The folder whose listing this is, and where it was in the dump before.
    folder: Vec<u8>,
    folder_before: Vec<u8>,
    listing: Vec<u8>,
    position: usize,
}

impl Dump {
    /// Each entry of a listing is a letter, a name and a zero byte.
    pub fn enter(&mut self, folder: &[u8], listing: Vec<u8>) {
        let place = |name: &[u8]| {
            if name.is_empty() {
                TEMPORARY.to_vec()
            } else {
                normal(name)
            }
        };
        let mut from = None;
        for entry in listing.split(|byte| *byte == 0) {
            match entry {
                [b'R', name @ ..] => from = Some(place(name)),
                [b'T', name @ ..] => self
                    .renames
                    .extend(from.take().map(|from| (from, place(name)))),
                _ => {}
            }
        }
        self.folder = folder.to_vec();
        self.folder_before = folder.to_vec();
        for (from, to) in self.renames.iter().rev() {
            if let Some(rest @ ([] | [b'/', ..])) = self.folder_before.strip_prefix(&to[..]) {
                self.folder_before = [from, rest].concat();
            }
        }
        self.listing = listing;
        self.position = 0;
    }

    /// The next file of the current folder that is named, and is not in the dump.
    pub fn next_unchanged(&mut self) -> Option<Member> {
        loop {
            let entry = crate::header::text(self.listing.get(self.position..)?);
            self.position += entry.len() + 1;
            if let [b'N', name @ ..] = entry {
                return Some(Member {
                    path: [&self.folder[..], b"/", name].concat(),
                    unchanged_from: Some([&self.folder_before[..], b"/", name].concat()),
                    kind: Kind::File,
                    mode: 0,
                    uid: 0,
                    gid: 0,
                    device: 0,
                    size: 0,
                    modified: Time::from_nanos(0),
                    target: Vec::new(),
                    same_as: None,
                    stamp: 0,
                });
            }
        }
    }
}
