//! A seeded tree of everything that a tar can hold, with sizes and names near the limits of its
//! fields.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use fastrand::Rng;
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};

const ENTRIES: usize = 70;

pub fn plant(root: &Path, seed: u64) {
    let rng = &mut Rng::with_seed(seed);
    fs::create_dir(root).unwrap();
    let mut folders = vec![root.to_owned()];
    let mut files: Vec<PathBuf> = Vec::new();
    let mut all = folders.clone();
    for number in 0..ENTRIES {
        let path = pick(rng, &folders).join(name(rng, number));
        match rng.u8(..16) {
            0..3 => {
                fs::create_dir(&path).unwrap();
                folders.push(path.clone());
            }
            3..5 => std::os::unix::fs::symlink(name(rng, number), &path).unwrap(),
            5..7 if !files.is_empty() => fs::hard_link(pick(rng, &files), &path).unwrap(),
            7 => {
                let kind = pick(
                    rng,
                    &[
                        FileType::Fifo,
                        FileType::CharacterDevice,
                        FileType::BlockDevice,
                    ],
                );
                let device = rustix::fs::makedev(rng.u32(..4096), rng.u32(..1 << 20));
                rustix::fs::mknodat(CWD, &path, kind, Mode::RUSR, device).unwrap();
            }
            _ => {
                write_file(rng, &path);
                files.push(path.clone());
            }
        }
        all.push(path);
    }
    for path in all {
        set_attributes(rng, &path);
    }
}

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

fn noise(rng: &mut Rng, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    rng.fill(&mut bytes);
    bytes
}

fn name(rng: &mut Rng, number: usize) -> OsString {
    let odd: [&[u8]; 8] = [
        b"",
        b"",
        b"a b",
        b"\n",
        b"\xff\xfe",
        "\u{e9}".as_bytes(),
        "e\u{301}".as_bytes(),
        b"\\=%",
    ];
    let mut name = [number.to_string().as_bytes(), b"-", pick(rng, &odd)].concat();
    let length = pick(rng, &[0, 0, 0, 97, 98, 99, 100, 101, 155, 255]);
    name.resize(length.max(name.len()), b'n');
    OsString::from_vec(name)
}

fn write_file(rng: &mut Rng, path: &Path) {
    let file = File::create(path).unwrap();
    let mut end = 0;
    // A header has room for 4 pieces, and each further block for 21.
    for _ in 0..pick(rng, &[0, 1, 1, 1, 3, 4, 5, 25, 26]) {
        let start = end + pick(rng, &[0, 0, 1, 300, 512, 4096, 9_001, 70_000]);
        let size = pick(rng, &[1, 511, 512, 513, 5000]);
        file.write_all_at(&noise(rng, size), start).unwrap();
        end = start + size as u64;
    }
    file.set_len(end + pick(rng, &[0, 0, 1, 20_000])).unwrap();
}

fn set_attributes(rng: &mut Rng, path: &Path) {
    let ids = [0, 1, 4242, 2_097_151, 2_097_152, 4_000_000_000];
    std::os::unix::fs::lchown(path, Some(pick(rng, &ids)), Some(pick(rng, &ids))).unwrap();
    let kind = path.symlink_metadata().unwrap().file_type();
    let set = |name: &str, value: &[u8]| {
        rustix::fs::lsetxattr(path, name, value, XattrFlags::empty()).unwrap()
    };
    let set_acl = |entries: &str| {
        assert!(
            Command::new("setfacl")
                .args(["-m", entries])
                .arg(path)
                .status()
                .unwrap()
                .success()
        )
    };
    if !kind.is_symlink() {
        fs::set_permissions(path, fs::Permissions::from_mode(rng.u32(..0o10000))).unwrap();
    }
    if kind.is_file() || kind.is_dir() {
        match rng.u8(..8) {
            0 => set("user.100% empty", b""),
            1 => set("user.noise", &noise(rng, 700)),
            2 => set("trusted.note", b"a\nb\0"),
            3 => set("security.selinux", b"system_u:object_r:etc_t:s0\0"),
            4 => set_acl("user:daemon:rwx,user:4242:---,group::---,group:77:r"),
            5 if kind.is_dir() => set_acl("default:user:4242:rx,default:group:daemon:w"),
            _ => {}
        }
    }
    // GNU tar and bsdtar disagree about fractions of a second before 1970.
    let fraction = rng.i64(0..1_000_000_000);
    let (tv_sec, tv_nsec) = pick(
        rng,
        &[
            (1, 0),
            (1_700_000_000, 0),
            (1_700_000_000, fraction),
            (-86_400, 0),
            (1 << 33, 5),
        ],
    );
    let time = Timespec { tv_sec, tv_nsec };
    let times = Timestamps {
        last_access: time,
        last_modification: time,
    };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).unwrap();
}
