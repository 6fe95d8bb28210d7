//! The configuration directory: this user's key, and the keys of the servers that they trust.

use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use annal_env::Env;
use annal_wire::{Identity, PublicKey};
use zeroize::Zeroizing;

use crate::{Failure, Result, state};

/// It has this user's key, and those of servers.
pub fn folder() -> Result<PathBuf> {
    state::directory("ANNAL_CONFIG_DIR", "XDG_CONFIG_HOME", ".config")
}

fn file(name: &str) -> Result<PathBuf> {
    folder().map(|folder| folder.join(name))
}

/// Others see all of it or none. Unless it `replaces`, a file that is there stays.
fn write(path: &Path, text: &str, replaces: bool) -> std::io::Result<()> {
    let folder = path.parent().expect("it is in a folder");
    let draft = path.with_extension(std::process::id().to_string());
    std::fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    let mut file = std::fs::File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(&draft)?;
    let written = file
        .write_all(text.as_bytes())
        .and_then(|()| file.sync_all());
    let placed = written.and_then(|()| {
        if replaces {
            std::fs::rename(&draft, path)
        } else {
            std::fs::hard_link(&draft, path)
        }
    });
    let _ = std::fs::remove_file(&draft);
    placed.or_else(|error| {
        if error.kind() == ErrorKind::AlreadyExists {
            Ok(())
        } else {
            Err(error)
        }
    })?;
    std::fs::File::open(folder)?.sync_all()
}

/// Makes one if there is none.
pub fn own() -> Result<Identity> {
    let path = file("identity")?;
    if !path.exists() {
        let text = Zeroizing::new(format!(
            "{}\n",
            *Identity::new(Env::system().random()).secret_text()
        ));
        write(&path, &text, false).map_err(|error| Failure::at(&path, error))?;
    }
    let text = Zeroizing::new(std::fs::read(&path).map_err(|error| Failure::at(&path, error))?);
    Identity::parse(&encoding_rs::UTF_8.decode(&text).0).ok_or_else(|| {
        Failure::new(
            format!("{} is not a whole key", path.display()),
            "restore it from a copy, or move it aside to get a new one",
        )
    })
}

fn known_servers() -> Result<(PathBuf, String)> {
    let path = file("known-servers")?;
    match std::fs::read(&path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Failure::at(path, error)),
        text => Ok((
            path,
            encoding_rs::UTF_8
                .decode(&text.unwrap_or_default())
                .0
                .into(),
        )),
    }
}

/// What follows one of the hosts on a line.
fn key_on<'a>(line: &'a str, hosts: &[String]) -> Option<&'a str> {
    let (host, key) = line.trim().split_once(char::is_whitespace)?;
    hosts
        .iter()
        .any(|own| own.eq_ignore_ascii_case(host))
        .then_some(key)
}

pub fn known_key(hosts: &[String]) -> Result<Option<PublicKey>> {
    let (path, text) = known_servers()?;
    let damaged = |why| {
        Failure::new(
            format!("the server's key in {}: {why}", path.display()),
            "pass --server-key to replace it",
        )
    };
    text.lines()
        .find_map(|line| key_on(line, hosts))
        .map(|key| key.parse().map_err(damaged))
        .transpose()
}

/// Best effort: a key that is not remembered has to be given again.
pub fn remember(hosts: &[String], key: PublicKey) {
    if let Ok((path, text)) = known_servers()
        && known_key(hosts).ok().flatten() != Some(key)
    {
        let others = text
            .lines()
            .filter(|line| key_on(line, hosts).is_none())
            .map(|line| format!("{line}\n"));
        let _ = write(
            &path,
            &others
                .chain(hosts.iter().map(|host| format!("{host} {key}\n")))
                .collect::<String>(),
            true,
        );
    }
}
