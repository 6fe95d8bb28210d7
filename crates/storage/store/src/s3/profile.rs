//! The AWS tools' files and variables, and the settings that a store takes from them.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use aws_config::profile::ProfileSet;
use aws_runtime::env_config::EnvConfigValue;
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_types::os_shim_internal::{Env, Fs};

use super::S3Address;
use super::refusal::deepest_cause;
use crate::{Error, Result};

/// Where the profiles are.
#[derive(Clone, Debug, Default)]
pub struct ProfileFiles {
    pub config: Option<PathBuf>,
    pub credentials: Option<PathBuf>,
}

pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name)
        .ok()
        .filter(|value| !value.trim().is_empty())
}

/// Without `HOME`, which mount(8) removes, `~` is the folder in the user's passwd entry.
fn resolve(path: &str) -> Option<PathBuf> {
    match path.strip_prefix("~/") {
        Some(rest) => Some(std::env::home_dir()?.join(rest)),
        None => Some(path.into()),
    }
}

impl ProfileFiles {
    /// Those that the AWS tools would read.
    pub fn of_this_process() -> Self {
        let path = |name, default| resolve(variable(name).as_deref().unwrap_or(default));
        Self {
            config: path("AWS_CONFIG_FILE", "~/.aws/config"),
            credentials: path("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        }
    }
}

/// A store's profile, as the files were at one time.
pub(super) struct Profile {
    pub name: String,
    pub files: EnvConfigFiles,
    /// Why a file that exists was taken for empty.
    pub unreadable: Option<String>,
    sections: ProfileSet,
    /// A store's own profile is how one volume spans providers, so the variables, meant for
    /// another, yield to it.
    variables: Env,
}

impl Profile {
    pub async fn read(address: &S3Address, paths: &ProfileFiles) -> Result<Self> {
        let name = address
            .profile
            .clone()
            .or_else(|| variable("AWS_PROFILE"))
            .unwrap_or("default".into());
        let variables = if address.profile.is_some() {
            Env::from_slice(&[])
        } else {
            Env::real()
        };
        let parse = async |files: &EnvConfigFiles| {
            aws_config::profile::load(&Fs::real(), &variables, files, Some(name.clone().into()))
                .await
        };
        let mut files = EnvConfigFiles::builder();
        let mut unreadable = None;
        let mut sections = ProfileSet::default();
        let both = [
            (EnvConfigFileKind::Config, &paths.config),
            (EnvConfigFileKind::Credentials, &paths.credentials),
        ];
        for (kind, path) in both {
            let path = path.as_deref().unwrap_or(Path::new("/dev/null"));
            let bytes = std::fs::read(path).unwrap_or_else(|error| {
                if error.kind() != ErrorKind::NotFound {
                    unreadable = Some(format!("{} cannot be read: {error}", path.display()));
                }
                Vec::new()
            });
            files = files.with_contents(kind, normalise(&encoding_rs::UTF_8.decode(&bytes).0));
            // Parsing after each file shows which one is wrong.
            sections = parse(&files.clone().build()).await.map_err(|error| {
                let cause = deepest_cause(&error).replace("error parsing ", "");
                Error::Failed(format!("{} is not valid {cause}", path.display()))
            })?;
        }
        Ok(Self {
            name,
            files: files.build(),
            unreadable,
            sections,
            variables,
        })
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.sections.get(key).filter(|value| !value.is_empty())
    }

    pub fn region(&self) -> Option<String> {
        let variable = |name| {
            self.variables
                .get(name)
                .ok()
                .filter(|value| !value.is_empty())
        };
        variable("AWS_REGION")
            .or_else(|| variable("AWS_DEFAULT_REGION"))
            .or_else(|| Some(self.get("region")?.into()))
    }

    pub fn endpoint(&self) -> Option<String> {
        let setting = EnvConfigValue::new()
            .env("AWS_ENDPOINT_URL")
            .profile("endpoint_url")
            .service_id("s3");
        setting
            .load(&self.variables, Some(&self.sections))
            .map(|(endpoint, _)| endpoint.into_owned())
    }

    /// From `addressing_style`, which is indented below `s3 =`.
    pub fn wants_virtual_host(&self) -> Option<bool> {
        let mut settings = self
            .get("s3")?
            .lines()
            .filter_map(|line| line.split_once('='));
        let (_, style) = settings.find(|(key, _)| key.trim() == "addressing_style")?;
        match style.trim() {
            "virtual" => Some(true),
            "path" => Some(false),
            _ => None,
        }
    }

    /// Whom the machine trusts is no matter of one provider, so the variable also serves a profile
    /// that names no bundle.
    pub fn ca_bundle(&self) -> Option<PathBuf> {
        let setting = EnvConfigValue::new()
            .env("AWS_CA_BUNDLE")
            .profile("ca_bundle");
        let own = setting
            .load(&self.variables, Some(&self.sections))
            .map(|(path, _)| path.into_owned());
        resolve(&own.or_else(|| variable("AWS_CA_BUNDLE"))?)
    }
}

/// The `aws` command reads what Python does, and the SDK less: no `key: value`, and no indented
/// key. This rewrites those, line for line. A line continues a value only if it is indented further
/// than the key.
fn normalise(text: &str) -> String {
    let mut normal = String::new();
    let mut key_indent = None;
    for line in text.lines() {
        let content = line.trim_start();
        let indent = line.len() - content.len();
        if content.is_empty() || content.starts_with(['#', ';']) {
            // Only its place is kept, for the line numbers in messages.
        } else if key_indent.is_some_and(|key_indent| indent > key_indent) {
            normal.push_str(line);
        } else if content.starts_with('[') {
            key_indent = None;
            normal.push_str(content);
        } else {
            key_indent = Some(indent);
            match content.split_once(['=', ':']) {
                Some((key, value)) => normal.push_str(&format!("{key}={value}")),
                None => normal.push_str(content),
            }
        }
        normal.push('\n');
    }
    normal
}
