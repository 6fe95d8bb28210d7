//! Each kernel request as a call of the interface.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use annal_fs::{
    Allocate, AttributeChange, Attributes, Caller, FLAGS_XATTR, FileSystem, Kind, Listed, Lookup,
    NewNode, NodeId, Open, Programs, Rename, Result, Seek, Write, Xattr,
};
use fuser::{
    BsdFileFlags, CopyFileRangeFlags, Errno, FileHandle, FopenFlags, Generation, INodeNo,
    InitFlags, IoctlFlags, KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr,
    ReplyCreate, ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyIoctl,
    ReplyLseek, ReplyOpen, ReplyStatfs, ReplyStatx, ReplyWrite, ReplyXattr, Request, StatxAttr,
    StatxMask, TimeOrNow, WriteFlags,
};
use parking_lot::Mutex;

use crate::connection::Activity;
use crate::convert::{
    attributes, bare, caller, errno, file_type, kind_of_mode, node, requester, set_time,
};
use crate::flags;
use crate::locks::{Lockers, WHOLE_FILE, flock_owner, lock, send_lock};
use crate::pool::Pool;
use crate::races::Races;
use crate::syncs::{self, Syncs};
use crate::waiting::{Unanswered, Waiting};

const MAX_WRITE_BYTES: u32 = 1 << 20;
/// A reply counts copied bytes in 32 bits.
const MAX_COPY_BYTES: u64 = 1 << 31;
const OPENERS_KEPT: usize = 256;
const BLOCK_BYTES: u32 = 4096;
/// The lowest bit of a handle says whether its file was opened for writing.
const WRITING: u64 = 1;
/// Node numbers are not reused while the kernel knows them.
const GENERATION: Generation = Generation(0);
/// Has `sync` and `sync -f` reach the daemon. From protocol 7.47 the kernel offers it to a daemon
/// that is root's.
const HAS_SYNCFS: InitFlags = InitFlags::from_bits_retain(1 << 44);

pub(crate) struct Adapter {
    pub files: Arc<dyn FileSystem>,
    pub pool: Arc<Pool>,
    pub activity: Arc<Activity>,
    /// With the option `sync` or `dirsync`. The kernel sees to writes, and leaves every other
    /// change to the daemon.
    pub is_synchronous: bool,
    pub waiting: Arc<Waiting>,
    pub syncs: Arc<Syncs>,
    pub volatile: bool,
    pub shared: bool,
    pub keeps_names: Arc<AtomicBool>,
    pub last_handle: AtomicU64,
    pub lockers: Arc<Mutex<Lockers>>,
    pub races: Arc<Races>,
    pub programs: Programs,
    /// Whether it was mounted with `suid`.
    pub honours_privileges: bool,
    /// The threads that have opened a file for writing and done nothing with it yet, oldest first.
    /// The truncation that `O_TRUNC` asks for follows its open without a handle, and could
    /// otherwise not be told from one by name.
    pub openers: Mutex<VecDeque<(u32, INodeNo)>>,
}

/// Takes a turn, runs the call, and sends its error or hands its value to the reply.
macro_rules! answer {
    ($self:ident, $request:ident, $reply:ident, $call:expr, |$value:pat_param| $send:expr) => {{
        let _turn = $self.pool.serve($request);
        answer!($reply, $call, |$value| $send)
    }};
    ($reply:ident, $call:expr, |$value:pat_param| $send:expr) => {
        match $call {
            Ok($value) => $send,
            Err(error) => $reply.error(errno(error)),
        }
    };
}

fn send_sized(reply: ReplyXattr, room: u32, value: &[u8]) {
    match room {
        0 => reply.size(value.len() as u32),
        room if value.len() > room as usize => reply.error(Errno::ERANGE),
        _ => reply.data(value),
    }
}

fn new_node(kind: Kind, mode: u32, umask: u32) -> NewNode<'static> {
    NewNode {
        umask: (umask & 0o777) as u16,
        ..NewNode::new(kind, (mode & 0o7777) as u16)
    }
}

/// Whether the kernel drops a range from its cache after a write that bypassed it, as it does from
/// 6.19 on. Before, a reader could keep what it had read during the write.
static BYPASS_IS_COHERENT: LazyLock<bool> = LazyLock::new(|| {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let numbers = release
        .split(|character: char| !character.is_ascii_digit())
        .take(2);
    numbers
        .map(|number| number.parse().unwrap_or(0))
        .ge([6u32, 19])
});

/// What is opened only to be written cannot be mapped, and bypassing the kernel's cache spares it a
/// copy.
fn bypasses_cache(opened: i32) -> bool {
    opened & libc::O_ACCMODE == libc::O_WRONLY && *BYPASS_IS_COHERENT
}

impl Adapter {
    /// Closing needs a request of its own only to free locks: writes have already arrived, and the
    /// last close is a release.
    fn file_flags(&self, keep_cache: bool, opened: i32) -> FopenFlags {
        let mut flags = FopenFlags::empty();
        flags.set(FopenFlags::FOPEN_NOFLUSH, !self.shared);
        flags.set(FopenFlags::FOPEN_KEEP_CACHE, keep_cache);
        flags.set(FopenFlags::FOPEN_DIRECT_IO, bypasses_cache(opened));
        flags
    }

    /// The caller of a change, with its program.
    fn changer(&self, request: &Request) -> Caller {
        let mut caller = caller(request);
        caller.program = self.programs.of(caller.pid);
        caller
    }

    /// Every change but a write goes through here.
    fn change<T>(&self, change: impl FnOnce() -> Result<T>) -> Result<T> {
        let changed = self.activity.change(change)?;
        if self.is_synchronous {
            self.files.sync()?;
        }
        Ok(changed)
    }

    fn new_handle(&self, writing: bool) -> FileHandle {
        FileHandle(self.last_handle.fetch_add(2, Ordering::Relaxed) | u64::from(writing))
    }

    fn name_lifetime(&self, cacheable: bool) -> Duration {
        self.lifetime(cacheable && self.keeps_names.load(Ordering::Relaxed))
    }

    fn lifetime(&self, cacheable: bool) -> Duration {
        Duration::from_secs(if self.volatile { 1 } else { 1 << 24 }) * u32::from(cacheable)
    }

    fn shown(&self, found: &Attributes) -> fuser::FileAttr {
        attributes(&if self.honours_privileges {
            found.unprivileged_if_past()
        } else {
            *found
        })
    }

    /// For a call on a node that may have been found by name. If it has been removed since, the
    /// name may have a new one.
    fn of_named<T>(&self, request: &Request, ino: INodeNo, result: Result<T>) -> Result<T> {
        self.races.of_named(request.pid(), node(ino), result)
    }

    fn look_up(&self, request: &Request, folder: INodeNo, name: &OsStr) -> Result<Lookup> {
        let lookup = self
            .races
            .look_up(&caller(request), node(folder), name.as_bytes());
        // The kernel was not told when another folder took this one's name.
        if self.volatile && lookup.is_ok_and(|lookup| lookup.found.is_none()) {
            let links = self
                .files
                .attributes(node(folder))
                .map(|folder| folder.links);
            if matches!(links, Ok(0) | Err(annal_fs::Errno::NOENT)) {
                return self.of_named(request, folder, Err(annal_fs::Errno::NOENT));
            }
        }
        lookup
    }

    fn send_entry(&self, reply: ReplyEntry, made: &Attributes) {
        reply.entry(&self.name_lifetime(true), &attributes(made), GENERATION);
    }

    fn note_opener(&self, request: &Request, ino: INodeNo) {
        let mut openers = self.openers.lock();
        if openers.len() == OPENERS_KEPT {
            openers.pop_front();
        }
        openers.push_back((request.pid(), ino));
    }

    fn take_opener(&self, request: &Request, ino: INodeNo) -> bool {
        let mut openers = self.openers.lock();
        let position = openers
            .iter()
            .rposition(|opener| *opener == (request.pid(), ino));
        position
            .and_then(|position| openers.remove(position))
            .is_some()
    }

    fn create_open(
        &self,
        request: &Request,
        parent: INodeNo,
        name: Option<&OsStr>,
        (new, opened): (NewNode, i32),
        reply: ReplyCreate,
    ) {
        let create = || match name.map(OsStr::as_bytes) {
            Some(name) if opened & libc::O_EXCL == 0 => self.races.create_or_open(
                &self.changer(request),
                (node(parent), name),
                &new,
                opened,
            ),
            name => self
                .files
                .create(&self.changer(request), node(parent), name, &new)
                .map(|made| (made, true)),
        };
        answer!(self, request, reply, self.change(create), |(
            made,
            is_new,
        )| {
            self.races.end(request.pid());
            let handle = self.new_handle(true);
            self.activity
                .note_open(handle, INodeNo(made.node.0), opened);
            let flags = self.file_flags(is_new, opened);
            reply.created(
                &self.name_lifetime(true),
                &attributes(&made),
                GENERATION,
                handle,
                flags,
            );
        });
    }

    fn make(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new: NewNode,
        reply: ReplyEntry,
    ) {
        let make = || {
            self.files
                .make(&self.changer(request), node(parent), name.as_bytes(), &new)
        };
        answer!(self, request, reply, self.change(make), |made| self
            .send_entry(reply, &made));
    }

    fn simply(&self, request: &Request, reply: ReplyEmpty, call: impl FnOnce() -> Result<()>) {
        answer!(self, request, reply, self.change(call), |()| reply.ok());
    }

    fn sync(&self, request: &Request, ino: INodeNo, reply: ReplyEmpty) {
        let turn = self.pool.serve(request);
        let files = self.files.clone();
        let waiting = self.waiting.clone();
        let id = self.waiting.add(request, Unanswered::Sync(reply));
        let Some(point) = files.sync_point() else {
            turn.will_be_slow();
            return turn.may_wait(move || {
                let synced = files.sync_node(node(ino));
                waiting.answer(id, synced.map(|()| &[][..]).map_err(errno))
            });
        };
        let sync = syncs::Sync {
            request: id,
            requester: requester(request),
            node: node(ino),
            point,
        };
        if self.syncs.join(sync) {
            let syncs = self.syncs.clone();
            turn.will_be_slow();
            turn.may_wait(move || syncs.serve(&*files, &waiting));
        } else if !turn.is_short_handed() {
            files.prepare_sync(node(ino));
        }
    }

    /// Entries that were accepted before an error have been counted as lookups, so they must be
    /// sent.
    fn list(
        &self,
        request: &Request,
        folder: INodeNo,
        cookie: u64,
        mut is_full: impl FnMut(Listed) -> bool,
    ) -> Result<()> {
        let mut any = false;
        let listed = self
            .files
            .list(&caller(request), node(folder), cookie, &mut |entry| {
                let accepted = !is_full(entry);
                any |= accepted;
                accepted
            });
        if any { Ok(()) } else { listed }
    }
}

impl fuser::Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Not ATOMIC_O_TRUNC: it empties a file before the kernel has decided whether the open may,
        // as for a running program. Not ASYNC_DIO: a process that waits for such a read cannot be
        // interrupted.
        let wanted = InitFlags::FUSE_DONT_MASK
            | InitFlags::FUSE_POSIX_ACL
            | InitFlags::FUSE_HANDLE_KILLPRIV_V2
            | InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_CACHE_SYMLINKS
            | HAS_SYNCFS;
        let wanted = wanted
            | if self.volatile {
                InitFlags::FUSE_AUTO_INVAL_DATA
            } else {
                InitFlags::empty()
            };
        let locks = InitFlags::FUSE_POSIX_LOCKS | InitFlags::FUSE_FLOCK_LOCKS;
        let wanted = wanted
            | if self.shared {
                locks
            } else {
                InitFlags::empty()
            };
        config
            .add_capabilities(wanted & config.capabilities())
            .map_err(|_| io::ErrorKind::Unsupported)?;
        let _ = config.set_max_write(MAX_WRITE_BYTES);
        let _ = config.set_max_background(64);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        answer!(
            self,
            request,
            reply,
            self.look_up(request, parent, name),
            |lookup| {
                // Node 0 is an absence that the kernel may remember.
                let found = lookup
                    .found
                    .as_ref()
                    .map_or(bare(0, Kind::File), |found| self.shown(found));
                let attributes_last =
                    self.lifetime(lookup.found.is_some_and(|found| found.cacheable));
                reply.entry_with_ttls(
                    &attributes_last,
                    &self.name_lifetime(lookup.cacheable),
                    &found,
                    GENERATION,
                );
            }
        );
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        self.files.forget(node(ino), lookups);
    }

    fn getattr(&self, request: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        answer!(
            self,
            request,
            reply,
            self.of_named(request, ino, self.files.attributes(node(ino))),
            |found| reply.attr(&self.lifetime(found.cacheable), &self.shown(&found))
        );
    }

    fn statx(
        &self,
        request: &Request,
        ino: INodeNo,
        _: Option<FileHandle>,
        _: u32,
        _: StatxMask,
        reply: ReplyStatx,
    ) {
        answer!(
            self,
            request,
            reply,
            self.of_named(request, ino, self.files.attributes(node(ino))),
            |found| {
                let basic = self.shown(&found);
                reply.statx(
                    &self.lifetime(found.cacheable),
                    &StatxAttr {
                        btime: Some(basic.crtime),
                        ..basic.into()
                    },
                );
            }
        );
    }

    fn setattr(
        &self,
        request: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        _: Option<SystemTime>,
        handle: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        drop_privileges: bool,
        reply: ReplyAttr,
    ) {
        let change = AttributeChange {
            mode: mode.map(|mode| (mode & 0o7777) as u16),
            uid,
            gid,
            size,
            accessed: accessed.map(set_time),
            modified: modified.map(set_time),
            through_open_file: handle.is_some()
                || (size == Some(0) && self.take_opener(request, ino)),
            drop_privileges,
        };
        let set = || {
            self.of_named(
                request,
                ino,
                self.change(|| {
                    self.files
                        .set_attributes(&self.changer(request), node(ino), &change)
                }),
            )
        };
        answer!(self, request, reply, set(), |now| reply
            .attr(&self.lifetime(now.cacheable), &attributes(&now)));
    }

    fn readlink(&self, request: &Request, ino: INodeNo, reply: ReplyData) {
        answer!(
            self,
            request,
            reply,
            self.of_named(request, ino, self.files.read_link(node(ino))),
            |target| reply.data(&target)
        );
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        device: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.make(
            request,
            parent,
            name,
            NewNode {
                device,
                ..new_node(kind_of_mode(mode), mode, umask)
            },
            reply,
        );
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.make(
            request,
            parent,
            name,
            new_node(Kind::Folder, mode, umask),
            reply,
        );
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.make(
            request,
            parent,
            name,
            NewNode {
                target: target.as_os_str().as_bytes(),
                ..NewNode::new(Kind::Symlink, 0o777)
            },
            reply,
        );
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        opened: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        self.create_open(
            request,
            parent,
            Some(name),
            (new_node(Kind::File, mode, umask), opened),
            reply,
        );
    }

    fn tmpfile(
        &self,
        request: &Request,
        parent: INodeNo,
        mode: u32,
        umask: u32,
        opened: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        self.create_open(
            request,
            parent,
            None,
            (new_node(Kind::File, mode, umask), opened),
            reply,
        );
    }

    fn link(
        &self,
        request: &Request,
        ino: INodeNo,
        parent: INodeNo,
        name: &OsStr,
        reply: ReplyEntry,
    ) {
        let link = || {
            self.files.link(
                &self.changer(request),
                node(ino),
                node(parent),
                name.as_bytes(),
            )
        };
        answer!(self, request, reply, self.change(link), |linked| self
            .send_entry(reply, &linked));
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.simply(request, reply, || {
            self.files
                .unlink(&self.changer(request), node(parent), name.as_bytes())
        });
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.simply(request, reply, || {
            self.files
                .remove_folder(&self.changer(request), node(parent), name.as_bytes())
        });
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let how = match flags.bits() {
            0 => Ok(Rename::Replace),
            libc::RENAME_NOREPLACE => Ok(Rename::NoReplace),
            libc::RENAME_EXCHANGE => Ok(Rename::Exchange),
            libc::RENAME_WHITEOUT if !self.shared => Ok(Rename::Whiteout),
            _ => Err(annal_fs::Errno::INVAL),
        };
        let from = (node(parent), name.as_bytes());
        let to = (node(new_parent), new_name.as_bytes());
        self.simply(request, reply, || {
            self.files.rename(&self.changer(request), from, to, how?)
        });
    }

    fn open(
        &self,
        request: &Request,
        ino: INodeNo,
        OpenFlags(flags): OpenFlags,
        _: bool,
        reply: ReplyOpen,
    ) {
        let how = Open {
            writing: flags & libc::O_ACCMODE != libc::O_RDONLY,
        };
        if how.writing {
            self.note_opener(request, ino);
        }
        let handle = self.new_handle(how.writing);
        let open = || {
            self.of_named(
                request,
                ino,
                self.files.open(
                    &if how.writing {
                        self.changer(request)
                    } else {
                        caller(request)
                    },
                    node(ino),
                    how,
                ),
            )
        };
        answer!(self, request, reply, open(), |keep| {
            self.races.end(request.pid());
            self.activity.note_open(handle, ino, flags);
            reply.opened(handle, self.file_flags(keep && !self.volatile, flags));
        });
    }

    fn opendir(&self, request: &Request, ino: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let open = || {
            self.of_named(
                request,
                ino,
                self.files
                    .open(&caller(request), node(ino), Open::default()),
            )
        };
        answer!(self, request, reply, open(), |keep| {
            reply.opened(
                self.new_handle(false),
                if keep && !self.volatile {
                    FopenFlags::FOPEN_CACHE_DIR | FopenFlags::FOPEN_KEEP_CACHE
                } else {
                    FopenFlags::empty()
                },
            );
        });
    }

    fn release(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        flocker: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let _turn = self.pool.serve(request);
        self.unlock_through(ino, handle, flocker.is_some());
        self.activity.note_release(handle);
        self.files.release(node(ino), handle.0 & WRITING != 0);
        reply.ok();
    }

    fn flush(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        owner: LockOwner,
        reply: ReplyEmpty,
    ) {
        let _turn = self.pool.serve(request);
        self.unlock_for(ino, owner);
        reply.ok();
    }

    fn getlk(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: i32,
        pid: u32,
        reply: fuser::ReplyLock,
    ) {
        let owner = self.lockers.lock().find(ino, owner);
        answer!(
            self,
            request,
            reply,
            self.files
                .test_lock(node(ino), lock(owner, false, (first, last), kind, pid)),
            |found| send_lock(reply, found)
        );
    }

    fn setlk(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: i32,
        pid: u32,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        let number = self.lockers.lock().add(ino, owner, handle);
        let lock = annal_fs::Lock {
            process: owner.0,
            ..lock(number, false, (first, last), kind, pid)
        };
        self.set_lock(request, ino, lock, wait, reply);
    }

    fn flock(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        _: LockOwner,
        kind: i32,
        pid: u32,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        self.set_lock(
            request,
            ino,
            lock(flock_owner(handle), true, WHOLE_FILE, kind, pid),
            wait,
            reply,
        );
    }

    fn releasedir(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        flags: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.release(request, ino, handle, flags, None, false, reply);
    }

    fn read(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        thread_local!(static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        let turn = self.pool.serve(request);
        if let Err(error) = self.activity.require_running() {
            return reply.error(errno(error));
        }
        if size > 32 << 10 {
            turn.will_be_slow();
        } else if self.waiting.are_reads_slow() {
            turn.is_one_of_many_slow();
        }
        let files = self.files.clone();
        let waiting = self.waiting.clone();
        let id = self.waiting.add(request, Unanswered::Data(reply));
        turn.may_wait(move || {
            BUFFER.with_borrow_mut(|buffer| {
                buffer.resize(buffer.len().max(size as usize), 0);
                let read = files.read(node(ino), offset, &mut buffer[..size as usize]);
                waiting.answer(id, read.map(|read| &buffer[..read]).map_err(errno));
            })
        });
    }

    fn interrupt(&self, _: &Request, id: fuser::RequestId) -> std::result::Result<(), Errno> {
        self.waiting.interrupt(id)
    }

    fn write(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: &[u8],
        flags: WriteFlags,
        OpenFlags(opened): OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        self.take_opener(request, ino);
        let how = Write {
            from_mapping: flags.contains(WriteFlags::FUSE_WRITE_CACHE),
            appends: opened & libc::O_APPEND != 0 && !flags.contains(WriteFlags::FUSE_WRITE_CACHE),
            drop_privileges: flags.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID),
        };
        let turn = self.pool.serve(request);
        let caller = self.changer(request);
        // The kernel follows a synchronous write with an fsync only if the write went through its
        // cache.
        let syncs = opened & libc::O_DSYNC != 0 && !how.from_mapping && bypasses_cache(opened);
        if syncs {
            turn.will_be_slow();
        }
        let activity = self.activity.clone();
        let write = move |files: &dyn FileSystem, bytes: &[u8]| {
            let write = || files.write(&caller, node(ino), offset, bytes, how);
            // A mapping's bytes were accepted when they were put there, and a stop is waiting for
            // them.
            let written = if how.from_mapping {
                write()
            } else {
                activity.change(write)
            };
            let done = written.and_then(|()| {
                if syncs {
                    files.sync_node(node(ino))
                } else {
                    Ok(())
                }
            });
            answer!(reply, done, |()| reply.written(bytes.len() as u32))
        };
        if turn.is_short_handed() {
            let files = self.files.clone();
            let bytes = bytes.to_vec();
            turn.may_wait(move || write(&*files, &bytes));
        } else {
            write(&*self.files, bytes);
        }
    }

    fn fsync(&self, request: &Request, ino: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.sync(request, ino, reply);
    }

    fn fsyncdir(&self, request: &Request, ino: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.sync(request, ino, reply);
    }

    fn syncfs(&self, request: &Request, ino: INodeNo, reply: ReplyEmpty) {
        self.sync(request, ino, reply);
    }

    fn readdir(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        cookie: u64,
        mut reply: ReplyDirectory,
    ) {
        let add = |entry: Listed| {
            let is_full = reply.add(
                INodeNo(entry.node.0),
                entry.cookie,
                file_type(entry.kind),
                OsStr::from_bytes(entry.name),
            );
            if entry.lookup.filter(|_| !is_full).is_some() {
                self.files.forget(entry.node, 1);
            }
            is_full
        };
        answer!(
            self,
            request,
            reply,
            self.list(request, ino, cookie, add),
            |()| reply.ok()
        );
    }

    fn readdirplus(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        cookie: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let add = |entry: Listed| {
            let found = entry.lookup.and_then(|lookup| lookup.found);
            // The kernel lists an entry with an impossible size, declines to cache it, and sends a
            // forget. Nodes of the past count those, so they claim to be the root instead.
            let is_counted =
                entry.node.0 >> NodeId::INODE_BITS != 0 && !matches!(entry.name, b"." | b"..");
            let unknown = bare(
                if is_counted {
                    INodeNo::ROOT.0
                } else {
                    entry.node.0
                },
                entry.kind,
            );
            let unknown = fuser::FileAttr {
                size: u64::MAX,
                ..unknown
            };
            let shown = found.as_ref().map_or(unknown, |found| self.shown(found));
            let lasts = [
                self.lifetime(found.is_some_and(|found| found.cacheable)),
                self.name_lifetime(entry.lookup.is_some_and(|lookup| lookup.cacheable)),
            ];
            reply.add_with_ttls(
                shown.ino,
                entry.cookie,
                OsStr::from_bytes(entry.name),
                &lasts[0],
                &lasts[1],
                &shown,
                GENERATION,
            )
        };
        answer!(
            self,
            request,
            reply,
            self.list(request, ino, cookie, add),
            |()| reply.ok()
        );
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        let _turn = self.pool.serve(request);
        let usage = self.files.usage();
        let used = usage.used_bytes.div_ceil(BLOCK_BYTES.into());
        let free = usage.free_bytes / u64::from(BLOCK_BYTES);
        // Inodes are limited only by space, of which each takes about half a KiB.
        let free_nodes = usage.free_bytes / 512;
        reply.statfs(
            used + free,
            free,
            free,
            usage.nodes + free_nodes,
            free_nodes,
            BLOCK_BYTES,
            annal_fs::MAX_NAME_BYTES as u32,
            BLOCK_BYTES,
        );
    }

    fn ioctl(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        command: u32,
        given: &[u8],
        room: u32,
        reply: ReplyIoctl,
    ) {
        let call = |caller| flags::ioctl(&*self.files, &caller, node(ino), command, given);
        answer!(
            self,
            request,
            reply,
            if flags::is_change(command) {
                self.change(|| call(self.changer(request)))
            } else {
                call(caller(request))
            },
            |answer| { reply.ioctl(0, &answer[..answer.len().min(room as usize)]) }
        );
    }

    fn getxattr(
        &self,
        request: &Request,
        ino: INodeNo,
        name: &OsStr,
        room: u32,
        reply: ReplyXattr,
    ) {
        if self.honours_privileges && node(ino).is_past() && name == "security.capability" {
            return reply.error(errno(annal_fs::Errno::NODATA));
        }
        let get = || {
            self.of_named(
                request,
                ino,
                self.files
                    .get_xattr(&caller(request), node(ino), name.as_bytes()),
            )
        };
        answer!(self, request, reply, get(), |value| send_sized(
            reply, room, &value
        ));
    }

    fn listxattr(&self, request: &Request, ino: INodeNo, room: u32, reply: ReplyXattr) {
        answer!(
            self,
            request,
            reply,
            self.of_named(request, ino, self.files.list_xattrs(node(ino))),
            |names| {
                let shown = names
                    .into_iter()
                    .filter(|name| request.uid() == Some(0) || !name.starts_with(b"trusted."));
                // Programs that copy extended attributes do not copy flags.
                let shown = shown.filter(|name| name != FLAGS_XATTR);
                send_sized(
                    reply,
                    room,
                    &shown
                        .flat_map(|name| name.into_iter().chain([0]))
                        .collect::<Vec<u8>>(),
                );
            }
        );
    }

    fn setxattr(
        &self,
        request: &Request,
        ino: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let change = match flags {
            libc::XATTR_CREATE => Xattr::Create(value),
            libc::XATTR_REPLACE => Xattr::Replace(value),
            _ => Xattr::Set(value),
        };
        self.simply(request, reply, || {
            self.files
                .set_xattr(&self.changer(request), node(ino), name.as_bytes(), change)
        });
    }

    fn removexattr(&self, request: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.simply(request, reply, || {
            self.files.set_xattr(
                &self.changer(request),
                node(ino),
                name.as_bytes(),
                Xattr::Remove,
            )
        });
    }

    fn fallocate(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let keep_size = mode & libc::FALLOC_FL_KEEP_SIZE != 0;
        let zero = match mode & !libc::FALLOC_FL_KEEP_SIZE {
            0 => Ok(false),
            libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE => Ok(true),
            _ => Err(annal_fs::Errno::OPNOTSUPP),
        };
        self.simply(request, reply, || {
            self.files.allocate(
                &self.changer(request),
                node(ino),
                offset,
                bytes,
                Allocate {
                    zero: zero?,
                    keep_size,
                },
            )
        });
    }

    fn lseek(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        let to = if whence == libc::SEEK_DATA {
            Seek::Data
        } else {
            Seek::Hole
        };
        answer!(
            self,
            request,
            reply,
            self.files.seek(node(ino), offset as u64, to),
            |found| reply.offset(found as i64)
        );
    }

    fn copy_file_range(
        &self,
        request: &Request,
        source: INodeNo,
        _: FileHandle,
        source_offset: u64,
        target: INodeNo,
        _: FileHandle,
        target_offset: u64,
        bytes: u64,
        _: CopyFileRangeFlags,
        reply: ReplyWrite,
    ) {
        let from = (node(source), source_offset);
        let to = (node(target), target_offset);
        answer!(
            self,
            request,
            reply,
            self.change(|| self.files.copy(
                &self.changer(request),
                from,
                to,
                bytes.min(MAX_COPY_BYTES)
            )),
            |copied| reply.written(copied as u32)
        );
    }
}
