//! Being run by `mount` for a line of `/etc/fstab`, under the name `mount.annal`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::cli::Cli;
use crate::failure::{Failure, Result};
use crate::session::Plan;
use crate::{mounts, target};

/// These are for `mount` itself, or say what is so anyway.
const IGNORED: [&str; 19] = [
    "defaults",
    "rw",
    "auto",
    "noauto",
    "nofail",
    "_netdev",
    "user",
    "users",
    "nouser",
    "owner",
    "nosuid",
    "nodev",
    "noatime",
    "nodiratime",
    "relatime",
    "exec",
    "async",
    "comment",
    "",
];

pub fn is_helper(program: &OsStr) -> bool {
    Path::new(program).file_name().is_some_and(|name| name == "mount.annal" || name == "mount.fuse.annal")
}

/// Reads `VOLUME DIR [-sfnv] [-o OPTIONS] [-t TYPE]`, where each option is a flag of `annal mount`. Returns `None` if
/// there is nothing to do.
pub fn parse(words: impl Iterator<Item = OsString>) -> Result<Option<Cli>> {
    let (mut words, mut flags, mut places, mut is_fake) = (words.skip(1), Vec::new(), Vec::new(), false);
    while let Some(word) = words.next() {
        match word.as_bytes() {
            b"-o" => flags.extend(words.next().iter().flat_map(|options| as_flags(options.as_bytes()))),
            b"-t" => _ = words.next(),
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
            _ => places.push(word),
        }
    }
    let is_done = is_fake || matches!(&places[..], [volume, dir] if is_mounted(volume, dir.as_ref()));
    let words = [vec!["annal".into(), "mount".into()], flags, vec!["--".into()], places].concat();
    crate::cli::parse(words).map(|cli| (!is_done).then_some(cli))
}

fn as_flags(options: &[u8]) -> Vec<OsString> {
    let mut is_quoted = false;
    let options = options.split(move |byte| {
        is_quoted ^= *byte == b'"';
        *byte == b',' && !is_quoted
    });
    let flag = |option: &[u8]| {
        let (name, value) = option.split_at(option.iter().position(|byte| *byte == b'=').unwrap_or(option.len()));
        let value: Vec<u8> = value.iter().copied().filter(|byte| *byte != b'"').collect();
        let name = match &*String::from_utf8_lossy(name) {
            name if IGNORED.contains(&name) || name.starts_with(['x', 'X']) && name[1..].starts_with('-') => {
                return None;
            }
            "ro" => "read-only".into(),
            name => name.replace('_', "-"),
        };
        Some(OsStr::from_bytes(&[b"--", name.as_bytes(), &value].concat()).to_owned())
    };
    options.filter_map(flag).collect()
}

/// `mount -a` cannot tell, since a mount's source is its daemon's socket.
fn is_mounted(volume: &OsStr, dir: &Path) -> bool {
    let mount =
        mounts::resolve(dir).ok().and_then(|point| mounts::containing(&point).filter(|mount| mount.point == point));
    let writer = || target::writer_of(&Plan::with(volume, false, &Default::default()).ok()?).ok()?;
    mount.and_then(|mount| target::daemon_of(&mount).ok()).is_some_and(|daemon| writer() == Some(daemon))
}
