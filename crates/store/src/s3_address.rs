//! `s3://bucket/prefix?endpoint=…&profile=…&region=…&credentials=instance`, and the settings that go with it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{ClientOptions, RetryConfig};

use crate::{Error, Result};

/// Looks up an environment variable.
pub type Variables = Arc<dyn Fn(&str) -> Option<String> + Send + Sync>;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct S3Address {
    bucket: String,
    pub(crate) prefix: Path,
    endpoint: Option<String>,
    profile: Option<String>,
    region: Option<String>,
    /// Only then may the machine's metadata service be asked.
    from_instance: bool,
}

fn invalid(cause: impl ToString) -> Error {
    Error::Failed(cause.to_string())
}

impl S3Address {
    pub fn parse(location: &str) -> Result<Self> {
        let url = url::Url::parse(location).map_err(invalid)?;
        if !url.username().is_empty() || url.password().is_some() || url.port().is_some() {
            return Err(invalid(
                "it must start with a bucket; a server goes in ?endpoint=, and credentials in a profile",
            ));
        }
        let bucket =
            url.host_str().filter(|bucket| !bucket.is_empty()).ok_or_else(|| invalid("it names no bucket"))?.to_owned();
        let mut address = Self { bucket, prefix: Path::from_url_path(url.path()).map_err(invalid)?, ..Self::default() };
        for (name, value) in url.query_pairs() {
            match (&*name, &*value) {
                ("endpoint", _) => address.endpoint = Some(value.into()),
                ("profile", _) => address.profile = Some(value.into()),
                ("region", _) => address.region = Some(value.into()),
                ("credentials", "instance") => address.from_instance = true,
                _ => {
                    return Err(invalid(format!(
                        "{name}={value} is not one of endpoint=, profile=, region= and credentials=instance"
                    )));
                }
            }
        }
        Ok(address)
    }

    /// Whether the two name the same objects, or one's are among the other's.
    pub fn overlaps(&self, other: &Self) -> bool {
        let nested = self.prefix.prefix_matches(&other.prefix) || other.prefix.prefix_matches(&self.prefix);
        nested && (&self.bucket, &self.endpoint, &self.profile) == (&other.bucket, &other.endpoint, &other.profile)
    }

    pub(crate) fn connect(&self, variables: &Variables) -> Result<AmazonS3> {
        let variable = |name: &str| variables(name).filter(|value| !value.is_empty());
        let name = self.profile.clone().or_else(|| variable("AWS_PROFILE")).unwrap_or("default".into());
        let section = |override_name, file, section: String| {
            let path = variable(override_name)
                .map(PathBuf::from)
                .or_else(|| Some(PathBuf::from(variable("HOME")?).join(".aws").join(file)))?;
            ini::Ini::load_from_file_noescape(path).ok()?.delete(Some(section))
        };
        let sections = [
            section("AWS_SHARED_CREDENTIALS_FILE", "credentials", name.clone()),
            section(
                "AWS_CONFIG_FILE",
                "config",
                if name == "default" { name.clone() } else { format!("profile {name}") },
            ),
        ];
        let profile = |key: &str| sections.iter().flatten().find_map(|section| section.get(key)).map(str::to_owned);
        // A store's own profile is how one volume spans providers, so the variables, meant for another, yield to it.
        let setting = |names: &[&str], key| {
            let from_variable = names.iter().find_map(|name| variable(name));
            if self.profile.is_some() { profile(key) } else { from_variable.or_else(|| profile(key)) }
        };
        let keys_are_variables = self.profile.is_none() && variable("AWS_ACCESS_KEY_ID").is_some();
        let [key, secret, token] = ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"]
            .map(|key| if keys_are_variables { variable(&key.to_uppercase()) } else { profile(key) });

        let region = self.region.clone().or_else(|| setting(&["AWS_REGION", "AWS_DEFAULT_REGION"], "region"));
        let mut builder = AmazonS3Builder::new()
            .with_bucket_name(&self.bucket)
            .with_region(region.unwrap_or("us-east-1".into()))
            .with_client_options(
                ClientOptions::new()
                    .with_timeout_disabled()
                    .with_connect_timeout(Duration::from_secs(5))
                    .with_allow_http(true),
            )
            .with_retry(RetryConfig {
                max_retries: 4,
                retry_timeout: Duration::from_secs(20),
                ..RetryConfig::default()
            })
            // Every byte is authenticated when it is read, and hashing it again here would halve the speed.
            .with_unsigned_payload(true)
            .with_disable_bulk_delete(true);
        if let Some(endpoint) =
            self.endpoint.clone().or_else(|| setting(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"], "endpoint_url"))
        {
            let is_web = url::Url::parse(&endpoint).is_ok_and(|url| ["http", "https"].contains(&url.scheme()));
            builder = builder.with_endpoint(
                is_web
                    .then_some(endpoint.trim_end_matches('/'))
                    .ok_or_else(|| invalid("the endpoint must start with https:// or http://"))?,
            );
        }
        match (key, secret) {
            _ if self.from_instance => {}
            (Some(key), Some(secret))
                if [&key, &secret]
                    .into_iter()
                    .chain(&token)
                    .all(|text| text.trim().bytes().all(|byte| byte.is_ascii_graphic())) =>
            {
                builder = builder.with_access_key_id(key.trim()).with_secret_access_key(secret.trim());
                builder = token.into_iter().fold(builder, |builder, token| builder.with_token(token.trim()));
            }
            _ => {
                return Err(invalid(format!(
                    "there are no usable credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in the profile {name:?}"
                )));
            }
        }
        builder.build().map_err(invalid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses() {
        let parse = |text| S3Address::parse(text).unwrap();
        assert_eq!(parse("s3://b/my vol/"), parse("s3://b/my%20vol"));
        assert!(parse("s3://b/v").overlaps(&parse("s3://b")) && !parse("s3://b/v").overlaps(&parse("s3://b/v2")));
        assert!(!parse("s3://b/v").overlaps(&parse("s3://b/v?endpoint=https://s3.example.invalid")));
        for text in ["s3://", "s3://key:secret@b/v", "s3://host:9000/b", "s3://b/v?colour=red", "s3://b/a//c"] {
            assert!(S3Address::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn no_credentials_is_an_error_before_any_request() {
        let refusal =
            S3Address::parse("s3://b/v").unwrap().connect(&(Arc::new(|_: &str| None) as Variables)).unwrap_err();
        assert!(refusal.to_string().contains("no usable credentials"));
    }
}
