//! The mounts that a command sees, as arguments for bubblewrap.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::Access;

use crate::link::Copy;
use crate::{INIT_PATH, Order, confine};

/// The user's session has its sockets here.
const RUNTIME: &str = "/run";
/// What may lie in it, and is needed.
const KEPT_IN_RUNTIME: [&str; 2] = ["/etc/resolv.conf", "/run/current-system"];
const MAX_COPY_BYTES: u64 = 1 << 20;
const ALL_COPIES_BYTES: u64 = 8 << 20;
/// bubblewrap takes 9,000 arguments, and half a millisecond for a mount.
const MAX_ENTRIES_REBUILT: usize = 500;

pub struct Layout {
    pub arguments: Vec<OsString>,
    pub copies: Vec<Copy>,
    /// The folders that are too large to be shown in full.
    pub incomplete: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Scratch,
    Writable,
    Hidden,
    Files,
}

struct Builder<'a> {
    order: &'a Order,
    /// Outer ones first.
    steps: &'a BTreeSet<(PathBuf, Kind)>,
    layout: Layout,
    copied_bytes: u64,
}

impl Layout {
    pub fn of(order: &Order, program: &Path) -> Self {
        let mut steps = BTreeSet::from([(order.place.clone(), Kind::Files)]);
        let sockets = if confine::guards_named_sockets() {
            Vec::new()
        } else {
            named_sockets()
        };
        for (paths, kind) in [
            (&order.scratch, Kind::Scratch),
            (&order.writable, Kind::Writable),
            (&order.hidden, Kind::Hidden),
        ] {
            steps.extend(paths.iter().map(|path| (path.clone(), kind)));
        }
        // An overlay shows no socket that works, and one in a folder that was given may be used.
        let is_exposed = |socket: &PathBuf| {
            let covers = |(path, kind): &(PathBuf, Kind)| {
                socket.starts_with(path)
                    && !(*kind == Kind::Scratch && is_mounted_between(order, path, socket))
            };
            !steps.iter().any(covers)
        };
        let exposed: Vec<_> = sockets.into_iter().filter(is_exposed).collect();
        steps.extend(exposed.into_iter().map(|socket| (socket, Kind::Hidden)));

        let layout = Self {
            arguments: Vec::new(),
            copies: Vec::new(),
            incomplete: Vec::new(),
        };
        let mut builder = Builder {
            order,
            steps: &steps,
            layout,
            copied_bytes: 0,
        };
        builder.start(program);
        for (path, kind) in &steps {
            builder.step(path, *kind);
        }
        builder.layout
    }
}

fn is_mounted_between(order: &Order, outer: &Path, inner: &Path) -> bool {
    order
        .mounts
        .iter()
        .any(|point| inner.starts_with(point) && !outer.starts_with(point))
}

/// It does not ask a mount's daemon, which may be waiting for its server.
fn is_folder(path: &Path) -> rustix::io::Result<bool> {
    use rustix::fs::{AtFlags, CWD, FileType, StatxFlags};
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
    let found = rustix::fs::statx(CWD, path, flags, StatxFlags::TYPE)?;
    Ok(FileType::from_raw_mode(found.stx_mode.into()).is_dir())
}

/// Through a mount that is only read-only, a named pipe can still be written. But some kinds cannot
/// be a layer, and bubblewrap would then not start.
fn suits_an_overlay(point: &Path) -> bool {
    const BCACHEFS: u32 = 0xca45_1a4e;
    const ZFS: u32 = 0x2fc1_2fc1;
    let kinds = [
        BCACHEFS,
        libc::BTRFS_SUPER_MAGIC as u32,
        libc::EXT4_SUPER_MAGIC as u32,
        libc::TMPFS_MAGIC as u32,
        libc::XFS_SUPER_MAGIC as u32,
        ZFS,
    ];
    rustix::fs::statfs(point).is_ok_and(|found| kinds.contains(&(found.f_type as u32)))
}

fn named_sockets() -> Vec<PathBuf> {
    let table = std::fs::read("/proc/net/unix").unwrap_or_default();
    let named = |line: &[u8]| {
        let start = line.windows(2).position(|pair| pair == b" /")?;
        let path = Path::new(OsStr::from_bytes(&line[start + 1..]))
            .canonicalize()
            .ok()?;
        (!path.starts_with("/dev") && path.metadata().ok()?.file_type().is_socket()).then_some(path)
    };
    table
        .split(|byte| *byte == b'\n')
        .filter_map(named)
        .collect()
}

impl Builder<'_> {
    fn add(&mut self, option: &str, paths: &[&Path]) {
        let arguments = &mut self.layout.arguments;
        arguments.push(option.into());
        arguments.extend(paths.iter().map(|path| path.as_os_str().into()));
    }

    fn start(&mut self, program: &Path) {
        let fixed = "--unshare-all --unshare-user --cap-drop ALL --as-pid-1 --die-with-parent \
            --ro-bind / / --dev /dev --proc /proc --chdir /";
        self.layout
            .arguments
            .extend(fixed.split(' ').map(OsString::from));
        if self.order.has_network {
            self.add("--share-net", &[]);
        }
        self.add("--tmpfs", &[RUNTIME.as_ref()]);
        self.add("--ro-bind", &[program, INIT_PATH.as_ref()]);
        for path in KEPT_IN_RUNTIME.map(Path::new) {
            let real = path.canonicalize().unwrap_or_default();
            if let Some(place) = [&real, path]
                .into_iter()
                .find(|place| place.starts_with(RUNTIME) && real.exists())
            {
                self.add("--ro-bind", &[&real, place]);
            }
        }
    }

    /// What the nearest step above a path has made of it.
    fn around(&self, path: &Path, kind: Kind) -> Option<(&Path, Kind)> {
        let earlier = self.steps.range(..(path.to_owned(), kind));
        let outer = earlier.rev().find(|(outer, _)| path.starts_with(outer));
        let runtime = path
            .starts_with(RUNTIME)
            .then_some((Path::new(RUNTIME), Kind::Hidden));
        outer
            .map(|(outer, kind)| (outer.as_path(), *kind))
            .or(runtime)
    }

    fn step(&mut self, path: &Path, kind: Kind) {
        let order = self.order;
        match (kind, self.around(path, kind)) {
            (Kind::Files, _) => self.bind_files(),
            (Kind::Writable, _) => self.add("--bind", &[path, path]),
            (Kind::Scratch, Some((_, Kind::Files | Kind::Writable))) => {}
            (Kind::Scratch, Some((outer, Kind::Scratch)))
                if !is_mounted_between(order, outer, path) => {}
            (Kind::Scratch, Some((_, Kind::Hidden))) => self.add("--dir", &[path]),
            (Kind::Scratch, _) if self.steps.contains(&(path.into(), Kind::Files)) => {}
            (Kind::Scratch, _) => self.overlay(path),
            (Kind::Hidden, Some((_, Kind::Hidden))) => {}
            (Kind::Hidden, _) => {
                let own = path
                    .strip_prefix(&order.place)
                    .map(|inside| order.files.join(inside));
                match is_folder(own.as_deref().unwrap_or(path)) {
                    Ok(true) => self.add("--tmpfs", &[path]),
                    Ok(false) => self.add("--ro-bind", &["/dev/null".as_ref(), path]),
                    // What this user cannot reach, the command cannot either.
                    Err(_) => {}
                }
            }
        }
    }

    /// A folder above something hidden must keep its name, or the next job would find that uncovered.
    /// The kernel renames no folder that has a mount on it, even one that is out of sight.
    fn bind_files(&mut self) {
        let Order {
            files,
            place,
            hidden,
            ..
        } = self.order;
        let inside = hidden
            .iter()
            .filter_map(|path| path.strip_prefix(place).ok());
        let above: BTreeSet<&Path> = inside
            .flat_map(|path| path.ancestors().skip(1))
            .filter(|folder| {
                folder.parent().is_some() && is_folder(&files.join(folder)) == Ok(true)
            })
            .collect();
        self.add("--bind", &[files, place]);
        for folder in above.iter().rev() {
            self.add("--tmpfs", &[&place.join(folder)]);
        }
        if !above.is_empty() {
            self.add("--bind", &[files, place]);
        }
    }

    /// The kernel refuses an ordinary user an overlay of a folder that has a mount below it, which
    /// would show what that covers. Such a folder is made again, entry by entry.
    fn overlay(&mut self, folder: &Path) {
        let mounts = &self.order.mounts;
        let leads_to_a_mount = |path: &Path| mounts.iter().any(|point| point.starts_with(path));
        if !mounts
            .iter()
            .any(|point| point != folder && point.starts_with(folder))
        {
            self.add("--overlay-src", &[folder]);
            return self.add("--tmp-overlay", &[folder]);
        }
        self.add("--tmpfs", &[folder]);
        let is_covered = |path: &PathBuf| {
            [Kind::Writable, Kind::Hidden, Kind::Files]
                .into_iter()
                .any(|kind| self.steps.contains(&(path.clone(), kind)))
        };
        let paths = folder
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        let mut entries: Vec<(PathBuf, Metadata)> = paths
            .filter(|path| !is_covered(path))
            .filter_map(|path| path.symlink_metadata().ok().map(|found| (path, found)))
            .collect();
        if entries.len() > MAX_ENTRIES_REBUILT {
            entries.sort_by_key(|(path, found)| {
                std::cmp::Reverse((leads_to_a_mount(path), found.mtime()))
            });
            entries.truncate(MAX_ENTRIES_REBUILT);
            self.layout.incomplete.push(folder.into());
        }
        for (path, found) in entries {
            self.rebuild(&path, &found);
        }
    }

    fn rebuild(&mut self, path: &Path, found: &Metadata) {
        let may = |access| rustix::fs::access(path, access).is_ok();
        if let Ok(target) = path.read_link() {
            self.add("--symlink", &[&target, path]);
        } else if !(found.is_dir() || found.is_file()) || !may(Access::READ_OK) {
        } else if self.order.mounts.iter().any(|point| point == path)
            && !(found.is_dir() && suits_an_overlay(path))
        {
            self.add("--ro-bind-try", &[path, path]);
        } else if found.is_dir() {
            if may(Access::EXEC_OK) {
                self.overlay(path);
            }
        } else if found.len() <= MAX_COPY_BYTES
            && self.copied_bytes + found.len() <= ALL_COPIES_BYTES
            && let Ok(content) = std::fs::read(path)
        {
            self.copied_bytes += found.len();
            self.layout.copies.push(Copy {
                path: path.into(),
                mode: found.mode() & 0o777,
                content,
            });
        } else {
            self.add("--ro-bind-try", &[path, path]);
        }
    }
}
