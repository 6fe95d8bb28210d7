//! The files of systemd's user units.

use std::ffi::{OsStr, OsString};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use annal_api::text::printable;
use annal_api::{Failure, Result, mounts, remote, stores};

use crate::cli::Global;
use crate::servers;

/// Those that a unit would otherwise lack.
const VARIABLES_KEPT: [&str; 11] = [
    "HTTPS_PROXY",
    "https_proxy",
    "HTTP_PROXY",
    "http_proxy",
    "NO_PROXY",
    "no_proxy",
    "AWS_PROFILE",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
];

/// The same, for those that hold paths. The unit does not start in this folder.
const PATHS_KEPT: [&str; 9] = [
    "ANNAL_STATE_DIR",
    "ANNAL_CONFIG_DIR",
    "XDG_STATE_HOME",
    "XDG_CONFIG_HOME",
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_CA_BUNDLE",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
];

pub struct Unit {
    pub name: String,
    pub path: PathBuf,
}

pub fn folder() -> Result<PathBuf> {
    let config = std::env::var_os("XDG_CONFIG_HOME")
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".config")))
        .ok_or_else(|| Failure::new("there is no home folder", "set HOME"))?;
    Ok(config.join("systemd/user"))
}

/// Stands for a path in a unit's name.
pub fn label(path: &Path) -> String {
    let last = path.file_name().unwrap_or_default().to_string_lossy();
    let plain: String = last
        .chars()
        .filter(char::is_ascii_alphanumeric)
        .take(32)
        .collect();
    let hash = xxhash_rust::xxh3::xxh3_64(path.as_os_str().as_bytes());
    format!("{plain}-{:08x}", hash as u32)
}

impl Unit {
    pub fn named(name: String) -> Result<Self> {
        Ok(Self {
            path: folder()?.join(&name),
            name,
        })
    }

    /// It enables the unit.
    fn link(&self) -> PathBuf {
        let target = if self.name.ends_with(".timer") {
            "timers"
        } else {
            "default"
        };
        self.path
            .with_file_name(format!("{target}.target.wants"))
            .join(&self.name)
    }

    pub fn write(&self, text: &str) -> Result<()> {
        let write = || {
            std::fs::create_dir_all(self.path.parent().expect("it is in a folder"))?;
            // It may hold a token.
            let mut file = std::fs::File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&self.path)?;
            file.write_all(text.as_bytes())
        };
        write().map_err(|error| Failure::at(&self.path, error))
    }

    pub fn enable(&self) -> Result<()> {
        let link = self.link();
        let linked = std::fs::create_dir_all(link.parent().expect("it is in a folder"))
            .and_then(|()| std::os::unix::fs::symlink(Path::new("..").join(&self.name), &link));
        match linked {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                Err(Failure::at(&link, error))
            }
            _ => Ok(()),
        }
    }

    /// Returns whether it was there.
    pub fn remove(&self) -> Result<bool> {
        let _it_may_be_disabled = std::fs::remove_file(self.link());
        match std::fs::remove_file(&self.path) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(error) => Err(Failure::at(&self.path, error)),
        }
    }
}

pub fn absolute(path: &Path) -> Result<PathBuf> {
    mounts::resolve(path).map_err(|error| Failure::at(path, error))
}

/// The command of a unit.
pub struct CommandLine(Vec<OsString>);

impl CommandLine {
    /// With the general flags that say how to reach the volume.
    pub fn new(flags: &Global, command: [&str; 2], volume: &OsStr, path: &OsStr) -> Result<Self> {
        let program =
            std::env::current_exe().map_err(|error| Failure::at("/proc/self/exe", error))?;
        let mut line = Self(vec![program.into()]);
        line.0.extend(command.map(Into::into));
        line.0.extend([locate(volume)?, path.into()]);
        line.add("--server-key", flags.server_key.map(|key| key.to_string()));
        line.add(
            "--limit-upload",
            flags.limit_upload.map(|rate| format!("{rate}B")),
        );
        line.add("--passphrase-command", &flags.passphrase_command);
        line.add(
            "--passphrase-file",
            flags.passphrase_file.as_deref().map(absolute).transpose()?,
        );
        Ok(line)
    }

    pub fn switch(&mut self, flag: &str, is_set: bool) {
        self.0.extend(is_set.then(|| flag.into()));
    }

    pub fn add(&mut self, flag: &str, values: impl IntoIterator<Item = impl AsRef<OsStr>>) {
        for value in values {
            self.0
                .push([flag.as_ref(), value.as_ref()].join(OsStr::new("=")));
        }
    }

    /// The lines of `[Service]` that run it.
    pub fn settings(&self, flags: &Global) -> String {
        let token = flags
            .token
            .clone()
            .or_else(|| std::env::var(servers::TOKEN_VARIABLE).ok());
        let variables = VARIABLES_KEPT
            .into_iter()
            .filter_map(|name| Some((name, std::env::var_os(name)?)));
        let paths = PATHS_KEPT
            .into_iter()
            .filter_map(|name| Some((name, absolute_paths(name)?)));
        let token = token.map(|token| (servers::TOKEN_VARIABLE, token.into()));
        let mut text = String::new();
        for (name, value) in variables.chain(paths).chain(token) {
            let setting = [name.as_bytes(), b"=", value.as_bytes()].concat();
            text += &format!("Environment={}\n", quoted(&setting));
        }
        let words = self
            .0
            .iter()
            .map(|word| quoted(word.as_bytes()).replace('$', "$$"));
        format!("{text}ExecStart={}\n", words.collect::<Vec<_>>().join(" "))
    }
}

/// A volume's name that holds in any folder.
pub fn locate(volume: &OsStr) -> Result<OsString> {
    if remote::is_url(volume) {
        Ok(volume.into())
    } else {
        Ok(stores::locate(volume)?.into())
    }
}

/// For a unit's description.
pub fn described(path: &Path) -> String {
    printable(path.as_os_str().as_bytes()).replace('%', "%%")
}

/// The value of a variable of [`PATHS_KEPT`].
fn absolute_paths(name: &str) -> Option<OsString> {
    let value = std::env::var_os(name)?;
    if name != "SSL_CERT_DIR" {
        return std::path::absolute(value).ok().map(Into::into);
    }
    std::env::join_paths(
        std::env::split_paths(&value).filter_map(|folder| std::path::absolute(folder).ok()),
    )
    .ok()
}

/// As one word of a unit file.
fn quoted(bytes: &[u8]) -> String {
    let escaped = |byte: &u8| match byte {
        b'%' => "%%".into(),
        b'"' | b'\\' | ..b' ' | 0x7f.. => format!("\\x{byte:02x}"),
        _ => char::from(*byte).to_string(),
    };
    format!("\"{}\"", bytes.iter().map(escaped).collect::<String>())
}
