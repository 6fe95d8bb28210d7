//! Finding annal's mounts, where possible without touching them: one may be dead, or waiting for a
//! store.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Gid, Uid};

/// The source of a mount that has the branches of jobs. It names no socket.
pub const JOBS_SOURCE: &str = "job";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MountInfo {
    pub point: PathBuf,
    /// The folder of the volume that is shown there, which is the root unless it is a bind mount.
    pub root: PathBuf,
    /// Names the daemon's socket.
    pub source: String,
    pub uid: u32,
    pub gid: u32,
}

impl MountInfo {
    /// Whether the kernel says that no daemon serves it. One that cannot be reached may be in
    /// another namespace.
    pub fn is_dead(&self) -> bool {
        let Ok(root) = rustix::fs::open(&self.point, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
        else {
            return false;
        };
        let ask = || {
            // The kernel may tell only the user who mounted. Root can be that user, on this one
            // thread.
            let gid = Gid::from_raw(self.gid);
            let uid = Uid::from_raw(self.uid);
            let _ = rustix::thread::set_thread_res_gid(gid, gid, gid);
            let _ = rustix::thread::set_thread_res_uid(uid, uid, uid);
            matches!(
                rustix::fs::fstatfs(&root),
                Err(Errno::NOTCONN | Errno::CONNABORTED)
            )
        };
        std::thread::scope(|scope| scope.spawn(ask).join().unwrap_or(false))
    }
}

/// Whether the kernel mounts something at this folder when it is first used.
pub fn is_automount_point(point: &Path) -> bool {
    let table = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
    lines(&table).any(|(own, fields)| {
        own == point
            && fields
                .last_chunk::<3>()
                .is_some_and(|last| last[0] == b"autofs")
    })
}

/// Where anything is mounted, in the order in which it was.
pub fn points() -> Vec<PathBuf> {
    let table = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
    lines(&table).map(|(point, _)| point).collect()
}

/// Every annal mount that can be seen.
pub fn all() -> Vec<MountInfo> {
    let table = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
    let own = lines(&table).filter(|(_, fields)| fields.contains(&annal_fuse::TYPE.as_bytes()));
    let points = std::collections::BTreeSet::from_iter(own.map(|(point, _)| point));
    points
        .iter()
        .filter_map(|point| find(&table, point).filter(|mount| mount.point == *point))
        .collect()
}

/// The annal mount that an absolute path is in.
pub fn containing(path: &Path) -> Option<MountInfo> {
    find(&std::fs::read("/proc/self/mountinfo").ok()?, path)
}

/// Whether the modes of the folders above a mount point let someone through.
pub fn is_reachable(point: &Path, caller: &annal_fs::Caller) -> bool {
    let lets_through = |folder: std::fs::Metadata| {
        let class = if folder.uid() == caller.uid {
            6
        } else if caller.is_in(folder.gid()) {
            3
        } else {
            0
        };
        folder.mode() >> class & 1 == 1
    };
    point
        .ancestors()
        .skip(1)
        .all(|folder| folder.metadata().is_ok_and(lets_through))
}

/// Each mount's point, and all its fields.
fn lines(table: &[u8]) -> impl Iterator<Item = (PathBuf, Vec<&[u8]>)> {
    let lines = table
        .split(|byte| *byte == b'\n')
        .map(|line| line.split(|byte| *byte == b' ').collect::<Vec<_>>());
    lines.filter_map(|fields| Some((unescape(fields.get(4)?), fields)))
}

fn find(table: &[u8], path: &Path) -> Option<MountInfo> {
    let above = lines(table).filter(|(point, _)| path.starts_with(point));
    // Of mounts on one point, the last is on top.
    let (point, fields) = above.max_by_key(|(point, _)| point.as_os_str().len())?;
    let [kind, source, options] = fields.last_chunk::<3>()?.map(String::from_utf8_lossy);
    let number = |name| {
        options
            .split(',')
            .find_map(|option| option.strip_prefix(name)?.parse().ok())
    };
    let uid = number("user_id=")?;
    let gid = number("group_id=")?;
    (kind == annal_fuse::TYPE).then(|| MountInfo {
        point,
        root: unescape(fields[3]),
        source: source.into(),
        uid,
        gid,
    })
}

fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let Some(byte) = field.split_off_first() {
        let octal = field
            .get(..3)
            .and_then(|digits| u8::from_str_radix(std::str::from_utf8(digits).ok()?, 8).ok());
        match octal.filter(|_| *byte == b'\\') {
            Some(escaped) => {
                bytes.push(escaped);
                field = &field[3..];
            }
            None => bytes.push(*byte),
        }
    }
    OsString::from_vec(bytes).into()
}

/// An absolute path without links, as far as it exists. The rest is kept as it was written.
pub fn resolve(path: &Path) -> std::io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    let mut resolved = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => _ = resolved.pop(),
            _ => resolved.push(component),
        }
        if let Ok(target) = std::fs::read_link(&resolved) {
            resolved = std::fs::canonicalize(&resolved).unwrap_or_else(|_| {
                if target.is_absolute() {
                    target
                } else {
                    resolved
                }
            });
        }
    }
    Ok(resolved)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_mount_decides() {
        let table = b"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n\
            2 1 0:9 / /my\\040work rw shared:3 - fuse.annal annal-1 rw,user_id=7,group_id=7\n\
            3 2 0:8 / /my\\040work/tmp rw - tmpfs tmpfs rw\n";
        let found = find(table, Path::new("/my work/a")).unwrap();
        assert_eq!(
            found,
            MountInfo {
                point: "/my work".into(),
                root: "/".into(),
                source: "annal-1".into(),
                uid: 7,
                gid: 7
            }
        );
        assert_eq!(
            [
                find(table, Path::new("/my work/tmp/a")),
                find(table, Path::new("/my workshop"))
            ],
            [None, None]
        );
    }
}
