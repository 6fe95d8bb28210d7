//! A folder as a download.

use annal_api::Message;
use annal_api::commands::Export;
use annal_web::Sink;

use super::{Entrance, Result, left_out};

const TAR_END_BYTES: usize = 1024;
const MAX_LACKS_BYTES: usize = 1 << 20;

/// A download has nowhere else to say what it lacks, so that goes in a last member.
pub fn send(entrance: &Entrance, path: Vec<u8>, sink: Sink) -> Result<()> {
    let mut end = Vec::new();
    let mut lacks = String::new();
    entrance.stream(
        Export {
            path,
            sparse: annal_archive::Sparse::Auto,
        },
        |message| {
            if let Message::Reply(note) = &message
                && lacks.len() < MAX_LACKS_BYTES
            {
                lacks.extend(left_out(note).map(|line| line + "\n"));
            }
            let Message::Output(bytes) = message else {
                return true;
            };
            end.extend(bytes);
            let kept = end.split_off(end.len().saturating_sub(TAR_END_BYTES));
            sink(std::mem::replace(&mut end, kept))
        },
    )?;
    if !lacks.is_empty() {
        let size = lacks.len() as u64;
        let modified = annal_fs::Time::from_nanos(annal_env::Env::system().wall());
        let path = b"/LEFT-OUT-OF-THIS-DOWNLOAD.txt".to_vec();
        let kind = annal_fs::Kind::File;
        let member = annal_fs::Member {
            path,
            kind,
            mode: 0o644,
            uid: 0,
            gid: 0,
            device: 0,
            size,
            modified,
            target: Vec::new(),
            same_as: None,
            unchanged_from: None,
            stamp: 0,
        };
        end.clear();
        let mut tar = annal_archive::TarWriter::new(&mut end, annal_archive::Sparse::Auto);
        let written = tar
            .begin(&member, &Vec::new(), std::slice::from_ref(&(0..size)))
            .and_then(|_| tar.data(lacks.as_bytes()));
        written
            .and_then(|()| tar.finish())
            .expect("memory takes every write");
    }
    sink(end);
    Ok(())
}
