//! Reading a folder of this machine. Everything is reached from its parent's descriptor, and no
//! link is followed.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use annal_fs::{Found, Kind, Member, MemberSource, Time, Xattrs};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, SeekFrom, Stat};
use rustix::io::Errno;

/// The most that Linux allows for a list of names, or for a value.
const XATTR_BYTES: usize = 64 << 10;

/// How a `CACHEDIR.TAG` starts.
const CACHE_SIGNATURE: &[u8; 43] = b"Signature: 8a477f597d28d172789f06886806bc55";

/// Which folders are read.
#[derive(Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Scope {
    pub one_file_system: bool,
    /// Whether those that are tagged as caches are treated as absent.
    pub excludes_caches: bool,
}

pub struct FolderSource {
    /// The folders that lead to the current member. The first holds only the root, as `.`.
    levels: Vec<Level>,
    current: Option<Current>,
    /// Paths that are treated as absent, and not even examined.
    avoided: Vec<Vec<u8>>,
    scope: Scope,
    device: u64,
    first_names: HashMap<(u64, u64), Vec<u8>>,
    scratch: Vec<u8>,
}

struct Level {
    folder: OwnedFd,
    path: Vec<u8>,
    names: Vec<Vec<u8>>,
    visited: usize,
}

struct Current {
    name: Vec<u8>,
    path: Vec<u8>,
    stat: Stat,
    opened: Option<OwnedFd>,
    /// Where reading has got to, and where the data there ends.
    position: (u64, u64),
}

impl FolderSource {
    /// `avoided` are paths like `/a/b` from the root.
    pub fn new(root: OwnedFd, scope: Scope, avoided: Vec<Vec<u8>>) -> io::Result<Self> {
        let device = fs::fstat(&root)?.st_dev;
        let levels = vec![Level {
            folder: root,
            path: Vec::new(),
            names: vec![b".".to_vec()],
            visited: 0,
        }];
        Ok(Self {
            levels,
            current: None,
            avoided,
            scope,
            device,
            first_names: HashMap::new(),
            scratch: vec![0; XATTR_BYTES],
        })
    }

    fn examine(&mut self, name: Vec<u8>, path: Vec<u8>) -> io::Result<Member> {
        let folder = &self.levels.last().expect("it has the name").folder;
        let stat = fs::statat(folder, &name[..], AtFlags::SYMLINK_NOFOLLOW)?;
        let kind = match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => Kind::File,
            FileType::Directory => Kind::Folder,
            FileType::Symlink => Kind::Symlink,
            FileType::Fifo => Kind::Fifo,
            FileType::Socket => Kind::Socket,
            FileType::CharacterDevice => Kind::CharacterDevice,
            FileType::BlockDevice => Kind::BlockDevice,
            FileType::Unknown => return Err(io::Error::other("it is of an unknown kind")),
        };
        let has_names = stat.st_nlink > 1 && kind != Kind::Folder;
        let first_name = has_names.then(|| {
            self.first_names
                .entry((stat.st_dev, stat.st_ino))
                .or_insert_with(|| path.clone())
                .clone()
        });
        let member = Member {
            kind,
            mode: (stat.st_mode & 0o7777) as u16,
            uid: stat.st_uid,
            gid: stat.st_gid,
            device: stat.st_rdev as u32,
            size: if kind == Kind::File {
                stat.st_size as u64
            } else {
                0
            },
            modified: Time {
                seconds: stat.st_mtime,
                nanos: stat.st_mtime_nsec as u32,
            },
            target: if kind == Kind::Symlink {
                fs::readlinkat(folder, &name[..], Vec::new())?.into_bytes()
            } else {
                Vec::new()
            },
            same_as: first_name.filter(|first| *first != path),
            unchanged_from: None,
            stamp: stamp(&stat),
            path: path.clone(),
        };
        self.current = Some(Current {
            name,
            path,
            stat,
            opened: None,
            position: (0, 0),
        });
        Ok(member)
    }

    /// In doubt it is not, and is backed up.
    fn is_cache(&self, parent: &OwnedFd, name: &[u8]) -> bool {
        let start_of_tag = || {
            let flags = OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let folder = fs::openat(parent, name, flags | OFlags::PATH, Mode::empty()).ok()?;
            if self.scope.one_file_system && fs::fstat(&folder).ok()?.st_dev != self.device {
                return None;
            }
            let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY;
            let tag = fs::openat(&folder, "CACHEDIR.TAG", flags, Mode::empty()).ok()?;
            let mut start = [0; CACHE_SIGNATURE.len()];
            rustix::io::pread(&tag, &mut start, 0).ok()?;
            Some(start)
        };
        start_of_tag().as_ref() == Some(CACHE_SIGNATURE)
    }

    /// For a file or a folder.
    fn open(&mut self) -> io::Result<(&mut Current, &mut Vec<u8>)> {
        let current = self.current.as_mut().ok_or(Errno::BADF)?;
        let folder = &self.levels.last().ok_or(Errno::BADF)?.folder;
        if current.opened.is_none() {
            let open = |flags| {
                fs::openat(
                    folder,
                    &current.name[..],
                    flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC,
                    Mode::empty(),
                )
            };
            let opened = open(OFlags::NOATIME).or_else(|errno| {
                if errno == Errno::PERM {
                    open(OFlags::RDONLY)
                } else {
                    Err(errno)
                }
            })?;
            let identity = |stat: &Stat| {
                (
                    stat.st_dev,
                    stat.st_ino,
                    FileType::from_raw_mode(stat.st_mode),
                )
            };
            // Opening a folder may set off an automount.
            if identity(&current.stat).2 != FileType::Directory
                && identity(&fs::fstat(&opened)?) != identity(&current.stat)
            {
                return Err(io::Error::other("it was replaced while it was read"));
            }
            current.opened = Some(opened);
        }
        Ok((current, &mut self.scratch))
    }
}

/// A change just after this look could get the same change time, so a recent one vouches for
/// nothing.
fn stamp(stat: &Stat) -> u64 {
    let changed =
        UNIX_EPOCH + Duration::new(stat.st_ctime.max(0) as u64, stat.st_ctime_nsec as u32);
    let grain = Duration::from_millis(if stat.st_ctime_nsec == 0 { 2000 } else { 50 });
    let fields = [
        stat.st_ino,
        stat.st_size as u64,
        stat.st_ctime as u64,
        stat.st_ctime_nsec,
        stat.st_mtime as u64,
        stat.st_mtime_nsec,
    ];
    let is_settled = SystemTime::now()
        .duration_since(changed)
        .is_ok_and(|age| age > grain);
    if is_settled {
        xxhash_rust::xxh3::xxh3_64(fields.map(u64::to_le_bytes).as_flattened()).max(1)
    } else {
        0
    }
}

impl MemberSource for FolderSource {
    fn is_ordered(&self) -> bool {
        true
    }

    fn next(&mut self) -> io::Result<Option<Found>> {
        self.current = None;
        while let Some(level) = self.levels.last_mut() {
            let Some(name) = level.names.get_mut(level.visited).map(std::mem::take) else {
                self.levels.pop();
                continue;
            };
            level.visited += 1;
            let path = if name == b"." {
                Vec::new()
            } else {
                [&level.path[..], b"/", &name].concat()
            };
            return Ok(Some(
                self.examine(name, path.clone())
                    .map_err(|error| (path, error)),
            ));
        }
        Ok(None)
    }

    fn names(&mut self) -> io::Result<&[Vec<u8>]> {
        if self.scope.one_file_system
            && self
                .current
                .as_ref()
                .is_some_and(|current| current.stat.st_dev != self.device)
        {
            return Ok(&[]);
        }
        let current = self.open()?.0;
        let folder = current.opened.take().expect("it was opened");
        let path = current.path.clone();
        let is_avoided = |name: &[u8]| {
            self.avoided.iter().any(|avoided| {
                avoided
                    .strip_prefix(&path[..])
                    .and_then(|rest| rest.strip_prefix(b"/"))
                    == Some(name)
            })
        };
        let mut names = Vec::new();
        for entry in fs::Dir::read_from(&folder)? {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            if name == b"." || name == b".." || is_avoided(name) {
                continue;
            }
            let may_be_folder =
                matches!(entry.file_type(), FileType::Directory | FileType::Unknown);
            if !(self.scope.excludes_caches && may_be_folder && self.is_cache(&folder, name)) {
                names.push(name.to_vec());
            }
        }
        names.sort();
        self.current = None;
        self.levels.push(Level {
            folder,
            path,
            names,
            visited: 0,
        });
        Ok(&self.levels[self.levels.len() - 1].names)
    }

    fn xattrs(&mut self) -> io::Result<Xattrs> {
        let current = self.current.as_ref().ok_or(Errno::BADF)?;
        let folder = &self.levels.last().ok_or(Errno::BADF)?.folder;
        // A link or a device cannot be opened without effect, and no call takes a folder and a
        // name.
        let by_path = [
            format!("/proc/self/fd/{}/", folder.as_raw_fd()).as_bytes(),
            &current.name,
        ]
        .concat();
        let is_file = FileType::from_raw_mode(current.stat.st_mode) == FileType::RegularFile;
        let (file, scratch) = if is_file {
            self.open()
                .map(|(current, scratch)| (current.opened.as_ref(), scratch))?
        } else {
            (None, &mut self.scratch)
        };
        let listed = match file {
            Some(file) => fs::flistxattr(file, &mut scratch[..]),
            None => fs::llistxattr(&by_path[..], &mut scratch[..]),
        };
        let listed = listed.or_else(|errno| {
            if errno == Errno::OPNOTSUPP {
                Ok(0)
            } else {
                Err(errno)
            }
        })?;
        let names = scratch[..listed].to_vec();
        let mut xattrs = Vec::new();
        for name in names
            .split(|byte| *byte == 0)
            .filter(|name| !name.is_empty())
        {
            match file
                .map(|file| fs::fgetxattr(file, name, &mut scratch[..]))
                .unwrap_or_else(|| fs::lgetxattr(&by_path[..], name, &mut scratch[..]))
            {
                Err(Errno::NODATA) => {}
                size => xattrs.push((name.to_vec(), scratch[..size?].to_vec())),
            }
        }
        xattrs.sort();
        Ok(xattrs)
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<Option<(u64, usize)>> {
        let Current {
            stat,
            opened,
            position: (offset, end),
            ..
        } = self.open()?.0;
        let file = opened.as_ref().expect("it was opened");
        let size = stat.st_size as u64;
        if offset == end && *offset < size {
            let may_have_holes = stat.st_blocks as u64 * 512 < size || size > buffer.len() as u64;
            (*offset, *end) = match may_have_holes.then(|| fs::seek(file, SeekFrom::Data(*offset)))
            {
                Some(Ok(start)) => (
                    start.min(size),
                    fs::seek(file, SeekFrom::Hole(start))?
                        .clamp(start.saturating_add(1).min(size), size),
                ),
                Some(Err(Errno::NXIO)) if fs::fstat(file)?.st_size >= stat.st_size => (size, size),
                _ => (*offset, size),
            };
        }
        let wanted = (*end - *offset).min(buffer.len() as u64) as usize;
        match (wanted > 0)
            .then(|| rustix::io::pread(file, &mut buffer[..wanted], *offset))
            .transpose()?
        {
            // What was read of a file that has grown is taken to be its start.
            None => match fs::fstat(file)? {
                now if now.st_size > stat.st_size
                    || (now.st_size, now.st_mtime, now.st_mtime_nsec)
                        == (stat.st_size, stat.st_mtime, stat.st_mtime_nsec) =>
                {
                    Ok(None)
                }
                _ => Err(io::Error::other("it was changed while it was read")),
            },
            Some(0) => Err(io::Error::other("it shrank while it was read")),
            Some(bytes) => Ok(Some((
                std::mem::replace(offset, *offset + bytes as u64),
                bytes,
            ))),
        }
    }
}
