//! Being run by `mount` for a line of `/etc/fstab`, under the name `mount.annal`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use annal_api::{Failure, Result, mounts, remote, stores, this_user};
use annal_daemon::Plan;

use crate::{cli, commands, target};

/// These are for `mount` itself.
const FOR_MOUNT: [&str; 18] = [
    "", "defaults", "auto", "noauto", "nofail", "_netdev", "user", "nouser", "users", "nousers",
    "owner", "noowner", "group", "nogroup", "comment", "uhelper", "silent", "loud",
];

/// These say what is so anyway, or are about access times and other things that annal does not keep
/// up.
const WITHOUT_EFFECT: [&str; 16] = [
    "atime",
    "noatime",
    "diratime",
    "nodiratime",
    "relatime",
    "norelatime",
    "strictatime",
    "nostrictatime",
    "lazytime",
    "nolazytime",
    "iversion",
    "noiversion",
    "nomand",
    "acl",
    "user_xattr",
    "default_permissions",
];

/// Each of these is the default, and takes back an earlier option.
const OPPOSITES: [(&str, &str); 5] = [
    ("rw", "ro"),
    ("exec", "noexec"),
    ("async", "sync"),
    ("nosuid", "suid"),
    ("nodev", "dev"),
];

struct MountOption {
    name: String,
    /// Empty, or with its `=`.
    value: Vec<u8>,
}

pub fn is_helper(program: &OsStr) -> bool {
    Path::new(program)
        .file_name()
        .is_some_and(|name| name == "mount.annal" || name == "mount.fuse.annal")
}

/// Reads `VOLUME DIR [-sfnv] [-o OPTIONS] [-t TYPE]`, where each option is one of `mount` or a flag
/// of `annal mount`.
pub fn run(words: impl Iterator<Item = OsString>) -> Result<()> {
    let words: Vec<OsString> = words.skip(1).collect();
    let mut options = Vec::new();
    let mut places = Vec::new();
    let mut is_fake = false;
    let mut rest = words.iter();
    while let Some(word) = rest.next() {
        match word.as_bytes() {
            b"-o" => options.extend(
                rest.next()
                    .map(|list| split(list.as_bytes()))
                    .unwrap_or_default(),
            ),
            b"-t" => _ = rest.next(),
            [b'-', letters @ ..] if letters.iter().all(|letter| b"sfnv".contains(letter)) => {
                is_fake |= letters.contains(&b'f')
            }
            [b'-', ..] => {
                let failure = Failure::new(
                    format!("{} is not known here", word.display()),
                    "write `mount -t annal -o OPTIONS VOLUME DIR`",
                );
                return Err(failure.during("cannot read the command line"));
            }
            _ => places.push(word.clone()),
        }
    }
    let has = |name: &str| options.iter().any(|option| option.name == name);
    if has("remount") {
        return run_mount(&words).map_err(|failure| failure.during("cannot remount"));
    }

    let command = [
        vec!["annal".into(), "mount".into()],
        as_flags(&options),
        vec!["--".into()],
        places.clone(),
    ];
    let command = cli::parse(command.concat())?;
    let [volume, dir] = &places[..] else {
        unreachable!("`annal mount` takes two places")
    };
    if is_fake || is_mounted(volume, dir.as_ref()) {
        return Ok(());
    }
    commands::run(command)?;
    let mut noted = Vec::new();
    if has("_netdev") || remote::is_url(volume) || stores::is_remote(volume) {
        noted.push("_netdev");
        if has("nofail") {
            noted.push("nofail");
        }
    }
    note_options(dir.as_ref(), &noted);
    Ok(())
}

fn split(list: &[u8]) -> Vec<MountOption> {
    let mut is_quoted = false;
    let options = list.split(move |byte| {
        is_quoted ^= *byte == b'"';
        *byte == b',' && !is_quoted
    });
    let parse = |option: &[u8]| {
        let (name, value) = option.split_at(
            option
                .iter()
                .position(|byte| *byte == b'=')
                .unwrap_or(option.len()),
        );
        let value = value.iter().copied().filter(|byte| *byte != b'"').collect();
        MountOption {
            name: String::from_utf8_lossy(name).into(),
            value,
        }
    };
    options.map(parse).collect()
}

fn as_flags(options: &[MountOption]) -> Vec<OsString> {
    let mut wanted: Vec<&MountOption> = Vec::new();
    for option in options {
        let name = option.name.as_str();
        let is_for_others = name.starts_with("x-") || name.starts_with("X-");
        if let Some((_, opposite)) = OPPOSITES.iter().find(|(default, _)| *default == name) {
            wanted.retain(|earlier| earlier.name != *opposite);
        } else if !is_for_others && !FOR_MOUNT.contains(&name) && !WITHOUT_EFFECT.contains(&name) {
            wanted.push(option);
        }
    }
    let flag = |MountOption { name, value }: &MountOption| {
        let flag =
            if annal_fuse::is_kernel_option(&format!("{name}{}", String::from_utf8_lossy(value))) {
                format!("--mount-option={name}")
            } else if name == "ro" {
                "--read-only".into()
            } else {
                format!("--{}", name.replace('_', "-"))
            };
        OsStr::from_bytes(&[flag.as_bytes(), value].concat()).to_owned()
    };
    wanted.into_iter().map(flag).collect()
}

/// Has `mount` do something by itself.
fn run_mount(words: &[OsString]) -> Result<()> {
    let failed = |cause: String| Failure::new(cause, "see mount(8)");
    let done = Command::new("mount")
        .arg("--internal-only")
        .args(words)
        .output();
    let done = done.map_err(|error| failed(format!("cannot run mount: {error}")))?;
    if done.status.success() {
        Ok(())
    } else {
        Err(failed(String::from_utf8_lossy(&done.stderr).trim().into()))
    }
}

/// Gives a mount a line in the table that `mount` keeps beside the kernel's.
///
/// Without one, `umount /absolute/path` takes the type from `statfs`, which says only FUSE, and
/// skips the helper that waits. systemd also orders a mount by that table, and without `_netdev`
/// could take the network down first.
pub fn note_options(dir: &Path, options: &[&str]) {
    let is_needed = !options.is_empty() || Path::new(crate::umount::HELPER).exists();
    let mount = mounts::resolve(dir)
        .ok()
        .and_then(|point| mounts::containing(&point));
    let Some(mount) = mount.filter(|_| is_needed && this_user().is_root()) else {
        return;
    };
    let options = [options, &["x-annal"]].concat().join(",");
    let flags = [
        "--fake",
        "--no-canonicalize",
        "-t",
        annal_fuse::TYPE,
        "-o",
        &options,
        &mount.source,
    ];
    let mut words: Vec<OsString> = flags.map(Into::into).into();
    words.push(mount.point.into());
    if let Err(failure) = run_mount(&words) {
        crate::output::warn(&format!(
            "warning: `umount` or a shutdown may not wait for this mount: {}",
            failure.cause()
        ));
    }
}

/// `mount -a` cannot tell, since a mount's source is its daemon's socket.
fn is_mounted(volume: &OsStr, dir: &Path) -> bool {
    let mount = mounts::resolve(dir)
        .ok()
        .and_then(|point| mounts::containing(&point).filter(|mount| mount.point == point));
    let writer =
        || target::writer_of(&Plan::with(volume, false, &Default::default()).ok()?).ok()?;
    mount
        .and_then(|mount| target::daemon_of(&mount).ok())
        .is_some_and(|daemon| writer() == Some(daemon))
}
