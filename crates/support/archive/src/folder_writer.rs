//! Writing a tree into a folder of this machine.
//!
//! The tree may come from a server, so everything is made from its parent's descriptor, and no link
//! is followed. A folder is closed to other users until all that is in it has been written.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

use annal_fs::{Kind, Member, Xattrs};
use rustix::fs::{
    self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

const FOLDER: OFlags = OFlags::DIRECTORY
    .union(OFlags::NOFOLLOW)
    .union(OFlags::CLOEXEC);
const FILE: OFlags = OFlags::WRONLY
    .union(OFlags::NOFOLLOW)
    .union(OFlags::CLOEXEC);
const ACLS: [&str; 2] = ["system.posix_acl_access", "system.posix_acl_default"];
const SET_ID: u16 = 0o6000;

/// How far a tree has been written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// Those that have been begun.
    pub members: u64,
    /// In the last of them.
    pub offset: u64,
    /// Of their paths, sizes and times.
    digest: u64,
}

struct Open<T> {
    handle: T,
    member: Member,
    xattrs: Xattrs,
}

pub struct FolderWriter {
    root: OwnedFd,
    /// The folders that lead to the last member. The root is among them if it is a member.
    folders: Vec<Open<OwnedFd>>,
    file: Option<Open<File>>,
    position: Position,
    /// Where an earlier attempt is known to have got to. It may have left more.
    resumed: Option<Position>,
    is_root: bool,
    lost_attributes: HashSet<String>,
    /// The paths that are not as they should be, each with the cause.
    pub problems: Vec<(Vec<u8>, String)>,
}

/// Whether the next member would fare no better.
fn is_fatal(error: &io::Error) -> bool {
    let errno = Errno::from_io_error(error);
    matches!(
        errno,
        Some(Errno::NOSPC | Errno::DQUOT | Errno::IO | Errno::ROFS | Errno::NOTCONN)
    )
}

fn split(path: &[u8]) -> io::Result<(&[u8], &[u8])> {
    let at = path.iter().rposition(|byte| *byte == b'/');
    match at.map(|at| (&path[..at], &path[at + 1..])) {
        None | Some((_, b"" | b"." | b"..")) => Err(io::Error::other("its name is not valid")),
        Some(parts) => Ok(parts),
    }
}

fn times_of(member: &Member) -> Timestamps {
    let time = Timespec {
        tv_sec: member.modified.seconds,
        tv_nsec: member.modified.nanos.into(),
    };
    Timestamps {
        last_access: time,
        last_modification: time,
    }
}

impl FolderWriter {
    pub fn new(root: OwnedFd, resumed: Option<Position>) -> Self {
        Self {
            root,
            folders: Vec::new(),
            file: None,
            position: Position::default(),
            resumed,
            is_root: rustix::process::geteuid().is_root(),
            lost_attributes: HashSet::new(),
            problems: Vec::new(),
        }
    }

    pub fn position(&self) -> Position {
        let ahead = self
            .resumed
            .filter(|resumed| resumed.members > self.position.members);
        ahead.unwrap_or(self.position)
    }

    /// Each folder comes before what is in it. This ends the member before.
    pub fn begin(&mut self, member: Member, xattrs: Xattrs) -> io::Result<()> {
        self.end_file()?;
        let facts = format!("{} {:?}", member.size, member.modified);
        let digest = xxh3_64_with_seed(&member.path, self.position.digest);
        let mut next = Position {
            members: self.position.members + 1,
            offset: 0,
            digest: xxh3_64_with_seed(facts.as_bytes(), digest),
        };
        if let Some(resumed) = self
            .resumed
            .filter(|resumed| resumed.members == next.members)
        {
            if resumed.digest != next.digest {
                return Err(io::Error::other(
                    "what is there is the start of another tree",
                ));
            }
            next.offset = resumed.offset;
        }
        let path = member.path.clone();
        let made = self.make(member, xattrs, next);
        self.tolerate(path, made)?;
        self.position = next;
        Ok(())
    }

    /// Adds to the file that was last begun. What is passed over is a hole.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let Some(file) = &self.file else {
            return Ok(());
        };
        match file.handle.write_all_at(bytes, offset) {
            Ok(()) => self.position.offset = offset + bytes.len() as u64,
            Err(error) if is_fatal(&error) => return Err(error),
            Err(error) => self.abandon_file(error.to_string())?,
        }
        Ok(())
    }

    /// Removes the file that was last begun, so that a part is not taken for the whole.
    pub fn abandon_file(&mut self, cause: String) -> io::Result<()> {
        let Some(Open { member, .. }) = self.file.take() else {
            return Ok(());
        };
        fs::unlinkat(self.parent(), split(&member.path)?.1, AtFlags::empty())?;
        self.position.offset = 0;
        self.problems.push((member.path, cause));
        Ok(())
    }

    /// Ends all but the root, and waits until that is on the disk.
    pub fn sync(&mut self) -> io::Result<()> {
        if self
            .resumed
            .is_some_and(|resumed| resumed.members > self.position.members)
        {
            return Err(io::Error::other(
                "what is there is the start of another tree",
            ));
        }
        let lone_file = self.file.as_ref().filter(|_| self.folders.is_empty());
        let lone_file = lone_file.map(|file| file.handle.try_clone()).transpose()?;
        self.end_file()?;
        self.leave_folders(b"")?;
        match lone_file {
            Some(file) => file.sync_all(),
            None => Ok(fs::syncfs(&self.root)?),
        }
    }

    /// Gives the root its own attributes. Call it after [`Self::sync`].
    pub fn finish(&mut self) -> io::Result<()> {
        if let Some(root) = self.folders.pop() {
            self.describe(&root.handle, &root.member, &root.xattrs)?;
        }
        Ok(fs::fsync(&self.root)?)
    }

    fn tolerate(&mut self, path: Vec<u8>, result: io::Result<()>) -> io::Result<()> {
        match result {
            Err(error) if !is_fatal(&error) => self.problems.push((path, error.to_string())),
            result => result?,
        }
        Ok(())
    }

    fn parent(&self) -> &OwnedFd {
        self.folders
            .last()
            .map_or(&self.root, |folder| &folder.handle)
    }

    /// Ends the folders that do not lead to `path`.
    fn leave_folders(&mut self, path: &[u8]) -> io::Result<()> {
        let is_left = |folder: &mut Open<OwnedFd>| {
            let rest = path.strip_prefix(&folder.member.path[..]);
            !matches!(rest, Some([] | [b'/', ..]))
        };
        while let Some(folder) = self.folders.pop_if(is_left) {
            self.describe(&folder.handle, &folder.member, &folder.xattrs)?;
        }
        Ok(())
    }

    fn make(&mut self, member: Member, xattrs: Xattrs, at: Position) -> io::Result<()> {
        if member.path.is_empty() && at.members == 1 {
            return self.enter_root(member, xattrs);
        }
        let (above, name) = split(&member.path)?;
        self.leave_folders(above)?;
        if self
            .folders
            .last()
            .map_or(&[][..], |folder| &folder.member.path)
            != above
        {
            return Err(io::Error::other("its folder could not be made"));
        }
        let parent = self.parent();
        if member.kind == Kind::Folder {
            match fs::mkdirat(parent, name, Mode::RWXU) {
                Err(Errno::EXIST) if self.resumed.is_some() => {
                    self.reopen_to_owner(name, FileType::Directory)?;
                }
                made => made?,
            }
            let handle = fs::openat(parent, name, FOLDER, Mode::empty())?;
            self.folders.push(Open {
                handle,
                member,
                xattrs,
            });
            return Ok(());
        }
        if self
            .resumed
            .is_some_and(|resumed| at.members < resumed.members)
        {
            let found = fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).ok();
            let is_whole =
                |stat: fs::Stat| member.kind != Kind::File || stat.st_size as u64 == member.size;
            if !found.is_some_and(is_whole) {
                return Err(io::Error::other(
                    "the earlier attempt did not write it, or it has been changed since",
                ));
            }
            return Ok(());
        }
        if self.resumed.is_some() && at.offset == 0 {
            match fs::unlinkat(parent, name, AtFlags::empty()) {
                Err(Errno::NOENT) => {}
                removed => removed?,
            }
        }
        if let Some(first) = &member.same_as {
            let (folder, first_name) = split(first)?;
            return Ok(fs::linkat(
                self.reach(folder)?,
                first_name,
                parent,
                name,
                AtFlags::empty(),
            )?);
        }
        if member.kind != Kind::File {
            return self.make_special(name, &member, &xattrs);
        }
        let flags = if at.offset == 0 {
            FILE | OFlags::CREATE | OFlags::EXCL
        } else if self.reopen_to_owner(name, FileType::RegularFile)? < at.offset {
            return Err(io::Error::other(
                "it has been cut short since the earlier attempt",
            ));
        } else {
            FILE
        };
        let handle = fs::openat(parent, name, flags, Mode::RUSR | Mode::WUSR)?.into();
        self.file = Some(Open {
            handle,
            member,
            xattrs,
        });
        Ok(())
    }

    fn enter_root(&mut self, member: Member, xattrs: Xattrs) -> io::Result<()> {
        // What is made in it would inherit them.
        for acl in ACLS {
            let _it_seldom_has_one = fs::fremovexattr(&self.root, acl);
        }
        let _its_own_mode_will_fail_too = fs::fchmod(&self.root, Mode::RWXU);
        let handle = self.root.try_clone()?;
        self.folders.push(Open {
            handle,
            member,
            xattrs,
        });
        Ok(())
    }

    /// For what an earlier attempt has made, and may have finished. Returns its size.
    fn reopen_to_owner(&self, name: &[u8], kind: FileType) -> io::Result<u64> {
        let stat = fs::statat(self.parent(), name, AtFlags::SYMLINK_NOFOLLOW)?;
        if FileType::from_raw_mode(stat.st_mode) != kind {
            return Err(Errno::EXIST.into());
        }
        let _opening_it_will_tell = fs::chmodat(self.parent(), name, Mode::RWXU, AtFlags::empty());
        Ok(stat.st_size as u64)
    }

    fn reach(&self, folder: &[u8]) -> io::Result<OwnedFd> {
        if folder.is_empty() {
            return self.root.try_clone();
        }
        let mut at = self.root.try_clone()?;
        for name in folder.split(|byte| *byte == b'/').skip(1) {
            if name == b".." {
                return Err(Errno::INVAL.into());
            }
            at = fs::openat(&at, name, FOLDER | OFlags::PATH, Mode::empty())?;
        }
        Ok(at)
    }

    /// Only root can give a file away.
    fn owner_of(&self, member: &Member) -> (Option<Uid>, Option<Gid>) {
        let is_id = |id: &u32| *id != u32::MAX;
        let uid = Some(member.uid).filter(|uid| self.is_root && is_id(uid));
        (
            uid.map(Uid::from_raw),
            Some(member.gid).filter(is_id).map(Gid::from_raw),
        )
    }

    /// A link, a pipe, a socket or a device, none of which can be opened without effect.
    fn make_special(&mut self, name: &[u8], member: &Member, xattrs: &Xattrs) -> io::Result<()> {
        let parent = self.parent().try_clone()?;
        let node = |kind| fs::mknodat(&parent, name, kind, Mode::RUSR, member.device.into());
        match member.kind {
            Kind::Fifo => node(FileType::Fifo)?,
            Kind::Socket => node(FileType::Socket)?,
            Kind::CharacterDevice => node(FileType::CharacterDevice)?,
            Kind::BlockDevice => node(FileType::BlockDevice)?,
            _ => fs::symlinkat(&member.target[..], &parent, name)?,
        }
        let (uid, gid) = self.owner_of(member);
        let owned = fs::chownat(&parent, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW);
        let mode = self.mode_after(member, owned)?;
        let by_path = [
            format!("/proc/self/fd/{}/", parent.as_raw_fd()).as_bytes(),
            name,
        ]
        .concat();
        for (name, value) in xattrs {
            let set = fs::lsetxattr(&by_path[..], &name[..], value, XattrFlags::empty());
            self.note(member, || format!("attribute {}", name.escape_ascii()), set)?;
        }
        if member.kind != Kind::Symlink {
            let set = fs::chmodat(&parent, name, mode, AtFlags::empty());
            self.note(member, || "mode".into(), set)?;
        }
        let set = fs::utimensat(&parent, name, &times_of(member), AtFlags::SYMLINK_NOFOLLOW);
        self.note(member, || "time".into(), set)
    }

    fn end_file(&mut self) -> io::Result<()> {
        let Some(file) = &self.file else {
            return Ok(());
        };
        if self.position.offset < file.member.size {
            match file.handle.set_len(file.member.size) {
                Err(error) if !is_fatal(&error) => return self.abandon_file(error.to_string()),
                sized => sized?,
            }
        }
        let file = self.file.take().expect("it is open");
        self.describe(&file.handle, &file.member, &file.xattrs)
    }

    /// Gives a file or a folder its attributes.
    fn describe(
        &mut self,
        handle: &impl std::os::fd::AsFd,
        member: &Member,
        xattrs: &Xattrs,
    ) -> io::Result<()> {
        let (uid, gid) = self.owner_of(member);
        let mode = self.mode_after(member, fs::fchown(handle, uid, gid))?;
        // An ACL can take away the right to set `user.` attributes, so it comes after them.
        for (name, value) in xattrs.iter().rev() {
            let set = fs::fsetxattr(handle, &name[..], value, XattrFlags::empty());
            self.note(member, || format!("attribute {}", name.escape_ascii()), set)?;
        }
        self.note(member, || "mode".into(), fs::fchmod(handle, mode))?;
        self.note(
            member,
            || "time".into(),
            fs::futimens(handle, &times_of(member)),
        )
    }

    /// A program must not run as another user or group than it was meant to.
    fn mode_after(&mut self, member: &Member, owned: rustix::io::Result<()>) -> io::Result<Mode> {
        if self.is_root {
            self.note(member, || "owner".into(), owned)?;
        }
        let is_safe = member.mode & SET_ID == 0
            || member.kind == Kind::Folder
            || (owned.is_ok()
                && (self.is_root || rustix::process::geteuid().as_raw() == member.uid));
        let mode = if is_safe {
            member.mode
        } else {
            member.mode & !SET_ID
        };
        Ok(Mode::from_raw_mode(mode.into()))
    }

    /// A disk that cannot hold an attribute refuses it for every file, so only the first is named.
    fn note(
        &mut self,
        member: &Member,
        what: impl Fn() -> String,
        set: rustix::io::Result<()>,
    ) -> io::Result<()> {
        let Err(errno) = set else { return Ok(()) };
        if errno != Errno::NOSPC && is_fatal(&errno.into()) {
            return Err(errno.into());
        }
        let cause = format!(
            "its {} cannot be set, nor perhaps that of others: {errno}",
            what()
        );
        if self.lost_attributes.insert(cause.clone()) {
            self.problems.push((member.path.clone(), cause));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(path: &str, kind: Kind) -> Member {
        Member {
            path: path.into(),
            kind,
            mode: 0o755,
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
            device: 0,
            size: 0,
            modified: annal_fs::Time::from_nanos(0),
            target: b"..".to_vec(),
            same_as: None,
            unchanged_from: None,
            stamp: 0,
        }
    }

    #[test]
    fn no_member_reaches_outside_the_folder() {
        let top = tempfile::tempdir().unwrap();
        std::fs::create_dir(top.path().join("out")).unwrap();
        std::fs::write(top.path().join("secret"), "x").unwrap();
        let link = |path, first: &str| Member {
            same_as: Some(first.into()),
            ..member(path, Kind::File)
        };
        for resumed in [None, Some(Position::default())] {
            let root = File::open(top.path().join("out")).unwrap();
            let mut writer = FolderWriter::new(root.into(), resumed);
            let members = [
                member("", Kind::Folder),
                member("/up", Kind::Symlink),
                member("/up/made", Kind::File),
                member("/up", Kind::Folder),
                member("/..", Kind::Folder),
                member("/../made", Kind::File),
                member("made", Kind::File),
                link("/a", "/up/secret"),
                link("/b", "/../secret"),
            ];
            for member in members {
                writer.begin(member, Vec::new()).unwrap();
            }
            assert_eq!(writer.problems.len(), 7, "{:?}", writer.problems);
            let count = |folder| std::fs::read_dir(top.path().join(folder)).unwrap().count();
            assert_eq!([count(""), count("out")], [2, 1]);
        }
    }
}
