//! The system calls under a folder store, as an interface, so that a simulated disk can lose what
//! was not synced.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{CWD, FallocateFlags, RenameFlags};
use rustix::io::Errno;

use crate::{Lock, Space};

/// NFS, CIFS, SMB2, 9P, Ceph and FUSE. A folder's lock there says nothing of other machines.
const SHARED_FILE_SYSTEMS: [u32; 6] = [
    0x6969,
    0xff53_4d42,
    0xfe53_4d42,
    0x0102_1997,
    0x00c3_6400,
    0x6573_5546,
];

/// A tree of files. Paths are relative to its root, which is the empty path.
pub trait Disk: Send + Sync {
    /// Makes a folder and its parents, if they are missing.
    fn make_folder(&self, path: &str) -> io::Result<()>;
    /// Makes the names in a folder durable.
    fn sync_folder(&self, path: &str) -> io::Result<()>;
    /// Names and lengths.
    fn list(&self, path: &str) -> io::Result<Vec<(String, u64)>>;
    fn exists(&self, path: &str) -> io::Result<bool>;
    fn open(&self, path: &str, access: Access) -> io::Result<Arc<dyn File>>;
    fn rename(&self, from: &str, to: &str, replace: bool) -> io::Result<()>;
    fn remove(&self, path: &str) -> io::Result<()>;
    fn space(&self) -> io::Result<Space>;
    fn lock(&self) -> io::Result<Lock>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    CreateNew,
}

pub trait File: Send + Sync {
    fn size(&self) -> io::Result<u64>;
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
    /// Fills the buffer only if that takes no waiting.
    fn read_if_cached(&self, offset: u64, buffer: &mut [u8]) -> bool;
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    /// Takes space from the disk without writing to it.
    fn allocate(&self, bytes: u64) -> io::Result<()>;
    /// Gives back all but this much of what was allocated.
    fn truncate(&self, bytes: u64) -> io::Result<()>;
    /// Makes the content and length durable, but not the name.
    fn sync(&self) -> io::Result<()>;
}

/// A folder of this machine, given as its path.
impl Disk for PathBuf {
    fn make_folder(&self, path: &str) -> io::Result<()> {
        let path = self.join(path);
        let missing = path
            .ancestors()
            .take_while(|folder| !folder.exists())
            .count();
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&path)?;
        path.ancestors()
            .skip(1)
            .take(missing)
            .try_for_each(sync_folder)
    }

    fn sync_folder(&self, path: &str) -> io::Result<()> {
        sync_folder(&self.join(path))
    }

    fn list(&self, path: &str) -> io::Result<Vec<(String, u64)>> {
        let mut found = Vec::new();
        for entry in fs::read_dir(self.join(path))? {
            let entry = entry?;
            match entry.metadata() {
                Ok(metadata) => found.push((
                    entry.file_name().to_string_lossy().into_owned(),
                    metadata.len(),
                )),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        Ok(found)
    }

    fn exists(&self, path: &str) -> io::Result<bool> {
        let path = self.join(path);
        // NFS remembers that a name was absent, until its folder is opened.
        let _ = path.parent().map(fs::File::open);
        path.try_exists()
    }

    fn open(&self, path: &str, access: Access) -> io::Result<Arc<dyn File>> {
        let mut options = fs::File::options();
        options
            .read(true)
            .write(access != Access::Read)
            .create_new(access == Access::CreateNew)
            .mode(0o600);
        Ok(Arc::new(options.open(self.join(path))?))
    }

    fn rename(&self, from: &str, to: &str, replace: bool) -> io::Result<()> {
        let from = self.join(from);
        let to = self.join(to);
        if replace {
            return fs::rename(from, to);
        }
        match rustix::fs::renameat_with(CWD, &from, CWD, &to, RenameFlags::NOREPLACE) {
            Err(Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP) => {
                rename_without_the_flag(&from, &to)
            }
            result => Ok(result?),
        }
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        fs::remove_file(self.join(path))
    }

    fn space(&self) -> io::Result<Space> {
        let stat = rustix::fs::statvfs(self)?;
        let [total_bytes, free_bytes] =
            [stat.f_blocks, stat.f_bavail].map(|blocks| blocks * stat.f_frsize);
        Ok(Space {
            total_bytes,
            free_bytes,
            reserve_bytes: 0,
        })
    }

    fn lock(&self) -> io::Result<Lock> {
        let folder = fs::File::open(self)?;
        if SHARED_FILE_SYSTEMS.contains(&(rustix::fs::fstatfs(&folder)?.f_type as u32)) {
            return Ok(Lock::Unsupported);
        }
        Ok(match folder.try_lock() {
            Ok(()) => Lock::Held(Box::new(folder)),
            Err(fs::TryLockError::WouldBlock) => Lock::Busy,
            Err(fs::TryLockError::Error(_)) => Lock::Unsupported,
        })
    }
}

/// NFS cannot be told not to replace a name, but its links are exclusive. exFAT through FUSE has no
/// links either, so there it comes down to a look and a rename, which two callers in a race can
/// both pass.
fn rename_without_the_flag(from: &Path, to: &Path) -> io::Result<()> {
    match rustix::fs::link(from, to) {
        Ok(()) => fs::remove_file(from),
        Err(Errno::PERM | Errno::NOSYS | Errno::OPNOTSUPP) if to.try_exists()? => {
            Err(ErrorKind::AlreadyExists.into())
        }
        Err(Errno::PERM | Errno::NOSYS | Errno::OPNOTSUPP) => fs::rename(from, to),
        Err(errno) => Err(errno.into()),
    }
}

fn sync_folder(path: &Path) -> io::Result<()> {
    fs::File::open(path)?.sync_all()
}

impl File for fs::File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }

    fn read_if_cached(&self, offset: u64, buffer: &mut [u8]) -> bool {
        let wanted = buffer.len();
        rustix::io::preadv2(
            self,
            &mut [io::IoSliceMut::new(buffer)],
            offset,
            rustix::io::ReadWriteFlags::NOWAIT,
        ) == Ok(wanted)
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn allocate(&self, bytes: u64) -> io::Result<()> {
        Ok(rustix::fs::fallocate(
            self,
            FallocateFlags::empty(),
            0,
            bytes,
        )?)
    }

    fn truncate(&self, bytes: u64) -> io::Result<()> {
        self.set_len(bytes)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}
