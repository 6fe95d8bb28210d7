//! `annal service`: a systemd user unit that runs `annal mount --foreground`.

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use annal_api::text::printable;
use annal_api::{Failure, Result, mounts, remote, stores};
use annal_daemon::{OpenOptions, Plan};
use serde_json::json;

use crate::cli::{Global, Mount, ServiceCommand};
use crate::output::{say, warn, with_path};
use crate::{passphrase, servers};

/// Those that the mount would otherwise lack at login.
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

struct Unit {
    name: String,
    path: PathBuf,
    /// Enables it.
    link: PathBuf,
    point: PathBuf,
}

impl Unit {
    fn of(dir: &Path) -> Result<Self> {
        let point = absolute(dir)?;
        let last = point.file_name().unwrap_or_default().to_string_lossy();
        let plain: String = last
            .chars()
            .filter(char::is_ascii_alphanumeric)
            .take(32)
            .collect();
        let name = format!(
            "annal-{plain}-{:08x}.service",
            xxhash_rust::xxh3::xxh3_64(point.as_os_str().as_bytes()) as u32
        );
        let config = std::env::var_os("XDG_CONFIG_HOME")
            .filter(|path| !path.is_empty())
            .map(PathBuf::from);
        let config = config.or_else(|| Some(std::env::home_dir()?.join(".config")));
        let folder = config
            .ok_or_else(|| Failure::new("there is no home folder", "set HOME"))?
            .join("systemd/user");
        Ok(Self {
            path: folder.join(&name),
            link: folder.join("default.target.wants").join(&name),
            name,
            point,
        })
    }

    fn write(&self, text: &str) -> std::io::Result<()> {
        std::fs::create_dir_all(self.link.parent().expect("it is in a folder"))?;
        // It may hold a token.
        let mut file = std::fs::File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&self.path)?;
        file.write_all(text.as_bytes())?;
        let linked = std::os::unix::fs::symlink(Path::new("..").join(&self.name), &self.link);
        linked.or_else(|error| {
            if error.kind() == ErrorKind::AlreadyExists {
                Ok(())
            } else {
                Err(error)
            }
        })
    }
}

pub fn run(flags: &Global, command: &ServiceCommand) -> Result<()> {
    let (unit, report) = match command {
        ServiceCommand::Install(mount) => {
            let unit = Unit::of(&mount.dir)?;
            try_out(flags, mount, &unit.point)?;
            std::fs::create_dir_all(&unit.point)
                .map_err(|error| Failure::at(&unit.point, error))?;
            let text = unit_text(
                flags,
                &command_line(flags, mount, &unit.point)?,
                &unit.point,
            );
            unit.write(&text)
                .map_err(|error| Failure::at(&unit.path, error))?;
            let start = format!(
                "systemctl --user daemon-reload && systemctl --user start {}",
                unit.name
            );
            (
                unit,
                format!("It will be mounted at each login. To mount it now:\n  {start}"),
            )
        }
        ServiceCommand::Remove { dir } => {
            let unit = Unit::of(dir)?;
            let _it_may_be_disabled = std::fs::remove_file(&unit.link);
            std::fs::remove_file(&unit.path).map_err(|error| match error.kind() {
                ErrorKind::NotFound => Failure::new(
                    "no unit mounts a volume there",
                    "name the folder that was given to `annal service install`",
                ),
                _ => Failure::at(&unit.path, error),
            })?;
            (unit, "It will no longer be mounted at login.".to_owned())
        }
    };
    let path = unit.path.as_os_str().as_bytes();
    say(if flags.json {
        with_path(json!({ "unit": unit.name }), "path", path).to_string()
    } else {
        report
    });
    Ok(())
}

/// Finds now what would otherwise fail at login, where nobody sees it.
fn try_out(flags: &Global, mount: &Mount, point: &Path) -> Result<()> {
    if mount.create || mount.open.take_over || mount.open.degraded || mount.open.accept_rollback {
        return Err(Failure::new(
            "--create, --take-over, --degraded and --accept-rollback must not happen at each login",
            "give them to `annal mount` once, and leave them out here",
        ));
    } else if remote::is_url(&mount.volume) {
        return servers::address(flags, &mount.volume, Default::default()).map(drop);
    } else if flags.passphrase_file.is_none() && flags.passphrase_command.is_none() {
        return Err(Failure::new(
            "nobody can be asked for the passphrase at login",
            "add --passphrase-command or --passphrase-file",
        ));
    }
    let plan = Plan::with(&mount.volume, false, &mount.open.to_options())?;
    if stores::overlap(&plan.location, point) {
        return Err(stores::overlap_failure(&plan.location, point));
    }
    let session = plan.open(&passphrase::get(flags, false)?)?;
    let uses_s3 = session
        .volume
        .log()
        .stores()
        .iter()
        .any(|store| stores::is_remote(store.location.as_ref()));
    if uses_s3 && std::env::var_os("AWS_ACCESS_KEY_ID").is_some() {
        warn(
            "warning: the unit does not get AWS_ACCESS_KEY_ID; put the keys in ~/.aws/credentials",
        );
    }
    Ok(())
}

fn absolute(path: &Path) -> Result<PathBuf> {
    mounts::resolve(path).map_err(|error| Failure::at(path, error))
}

fn command_line(flags: &Global, mount: &Mount, point: &Path) -> Result<Vec<OsString>> {
    let view = &mount.view;
    let open = &mount.open;
    let usual = OpenOptions::default();
    let program = std::env::current_exe().map_err(|error| Failure::at("/proc/self/exe", error))?;
    let volume = if remote::is_url(&mount.volume) {
        mount.volume.clone()
    } else {
        stores::locate(&mount.volume)?.into()
    };
    let mut words = vec![
        program.into(),
        "mount".into(),
        "--foreground".into(),
        volume,
        point.into(),
    ];
    let switches = [
        ("--read-only", view.read_only),
        ("--allow-other", view.allow_other),
        ("--numeric-owners", mount.numeric_owners),
    ];
    words.extend(
        switches
            .into_iter()
            .filter(|(_, is_set)| *is_set)
            .map(|(flag, _)| flag.into()),
    );
    let texts = [
        ("--branch", view.branch.clone()),
        ("--at", view.at.clone()),
        (
            "--time-marker",
            Some(view.time_marker.clone()).filter(|marker| marker != "@@"),
        ),
        (
            "--timeout",
            mount.timeout.map(|span| format!("{}s", span.as_secs())),
        ),
        (
            "--memory",
            (open.memory != usual.memory).then(|| open.memory.to_string()),
        ),
        (
            "--cache",
            (open.cache != usual.cache).then(|| open.cache.to_string()),
        ),
        ("--on-health", open.on_health.clone()),
        ("--server-key", flags.server_key.map(|key| key.to_string())),
    ];
    let mut valued: Vec<(&str, OsString)> = texts
        .into_iter()
        .filter_map(|(flag, text)| Some((flag, text?.into())))
        .collect();
    valued.extend(
        flags
            .passphrase_command
            .clone()
            .map(|command| ("--passphrase-command", command)),
    );
    if let Some(file) = &flags.passphrase_file {
        valued.push(("--passphrase-file", absolute(file)?.into()));
    }
    valued.extend(
        view.mount_options
            .iter()
            .map(|option| ("--mount-option", option.into())),
    );
    for store in &open.moved {
        valued.push(("--store", stores::locate(store.as_ref())?.into()));
    }
    words.extend(
        valued
            .into_iter()
            .map(|(flag, value)| [flag.into(), value].join("=".as_ref())),
    );
    Ok(words)
}

fn unit_text(flags: &Global, words: &[OsString], point: &Path) -> String {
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
    let variables = variables
        .chain(paths)
        .chain(token.map(|token| (servers::TOKEN_VARIABLE, token.into())));
    let setting = |(name, value): (&str, OsString)| {
        format!(
            "Environment={}\n",
            quoted(&[name.as_bytes(), b"=", value.as_bytes()].concat())
        )
    };
    let start: Vec<String> = words
        .iter()
        .map(|word| quoted(word.as_bytes()).replace('$', "$$"))
        .collect();
    format!(
        "[Unit]\nDescription=annal at {} (mounted at login)\nStartLimitIntervalSec=0\n\n\
         [Service]\nType=notify\n{}ExecStart={}\nRestart=on-failure\nRestartSec=30\n\
         # The last changes are stored before it ends.\nTimeoutStopSec=10min\n\n\
         [Install]\nWantedBy=default.target\n",
        printable(point.as_os_str().as_bytes()).replace('%', "%%"),
        variables.map(setting).collect::<String>(),
        start.join(" "),
    )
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
