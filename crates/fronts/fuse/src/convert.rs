//! Between FUSE's types and the interface's.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use annal_fs::{Attributes, Caller, Kind, NodeId, Requester, SetTime, Time};
use fuser::{Errno, FileAttr, FileType, INodeNo, Request, TimeOrNow};

/// What programs take as the best size for one read or write.
const TRANSFER_BYTES: u32 = 128 << 10;

pub(crate) fn errno(errno: annal_fs::Errno) -> Errno {
    Errno::from_i32(errno.raw_os_error())
}

pub(crate) fn node(ino: INodeNo) -> NodeId {
    NodeId(ino.0)
}

pub(crate) fn caller(request: &Request) -> Caller {
    Caller::process(
        request.uid().unwrap_or(u32::MAX),
        request.gid().unwrap_or(u32::MAX),
        request.pid(),
    )
}

pub(crate) fn requester(request: &Request) -> Option<Requester> {
    Some(Requester {
        user: request.uid()?,
        thread: request.pid(),
        program: None,
    })
}

const KINDS: [(Kind, FileType, u32); 7] = [
    (Kind::File, FileType::RegularFile, libc::S_IFREG),
    (Kind::Folder, FileType::Directory, libc::S_IFDIR),
    (Kind::Symlink, FileType::Symlink, libc::S_IFLNK),
    (Kind::Fifo, FileType::NamedPipe, libc::S_IFIFO),
    (Kind::Socket, FileType::Socket, libc::S_IFSOCK),
    (Kind::CharacterDevice, FileType::CharDevice, libc::S_IFCHR),
    (Kind::BlockDevice, FileType::BlockDevice, libc::S_IFBLK),
];

pub(crate) fn file_type(kind: Kind) -> FileType {
    KINDS
        .iter()
        .find(|row| row.0 == kind)
        .expect("every kind is listed")
        .1
}

pub(crate) fn kind_of_mode(mode: u32) -> Kind {
    KINDS
        .iter()
        .find(|row| row.2 == mode & libc::S_IFMT)
        .map_or(Kind::File, |row| row.0)
}

fn system_time(time: Time) -> SystemTime {
    let seconds = Duration::from_secs(time.seconds.unsigned_abs());
    let whole = if time.seconds < 0 {
        UNIX_EPOCH.checked_sub(seconds)
    } else {
        UNIX_EPOCH.checked_add(seconds)
    };
    whole
        .and_then(|whole| whole.checked_add(Duration::from_nanos(time.nanos.into())))
        .unwrap_or(UNIX_EPOCH)
}

pub(crate) fn set_time(time: TimeOrNow) -> SetTime {
    let TimeOrNow::SpecificTime(time) = time else {
        return SetTime::Now;
    };
    let nanos = time.duration_since(UNIX_EPOCH).map_or_else(
        |before| -(before.duration().as_nanos() as i128),
        |after| after.as_nanos() as i128,
    );
    SetTime::To(Time {
        seconds: nanos.div_euclid(1_000_000_000) as i64,
        nanos: nanos.rem_euclid(1_000_000_000) as u32,
    })
}

pub(crate) fn attributes(from: &Attributes) -> FileAttr {
    FileAttr {
        size: from.size,
        blocks: from.allocated.div_ceil(512),
        atime: system_time(from.accessed),
        mtime: system_time(from.modified),
        ctime: system_time(from.changed),
        crtime: system_time(from.born),
        perm: from.mode,
        nlink: from.links,
        uid: from.uid,
        gid: from.gid,
        rdev: from.device,
        ..bare(from.node.0, from.kind)
    }
}

/// Attributes that carry only a number and a kind.
pub(crate) fn bare(ino: u64, kind: Kind) -> FileAttr {
    FileAttr {
        ino: INodeNo(ino),
        size: 0,
        blocks: 0,
        atime: UNIX_EPOCH,
        mtime: UNIX_EPOCH,
        ctime: UNIX_EPOCH,
        crtime: UNIX_EPOCH,
        kind: file_type(kind),
        perm: 0,
        nlink: 0,
        uid: 0,
        gid: 0,
        rdev: 0,
        blksize: TRANSFER_BYTES,
        flags: 0,
    }
}
