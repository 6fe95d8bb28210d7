//! `s3://bucket/prefix`, and the options after its `?`.

use object_store::path::Path;

use crate::{Error, Result};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct S3Address {
    pub(super) bucket: String,
    pub(super) prefix: Path,
    pub(super) endpoint: Option<String>,
    pub(super) profile: Option<String>,
    pub(super) region: Option<String>,
    /// Only then may the machine's metadata service be asked.
    pub(super) from_instance: bool,
    /// Whether the bucket is named in the host, and not in the path.
    pub(super) is_virtual_host: Option<bool>,
    /// For packs. The other objects are small, or soon replaced.
    pub(super) storage_class: Option<String>,
}

fn invalid(cause: impl ToString) -> Error {
    Error::Failed(cause.to_string())
}

fn storage_class(typed: &str) -> Result<String> {
    let class = typed.trim().to_uppercase().replace('-', "_");
    let is_name = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
    if ["GLACIER", "DEEP_ARCHIVE"].contains(&class.as_str()) {
        Err(invalid(format!(
            "what is in {class} cannot be read until it is restored; GLACIER_IR can"
        )))
    } else if class.is_empty() || !class.bytes().all(is_name) {
        Err(invalid(format!(
            "{typed:?} is not the name of a storage class"
        )))
    } else {
        Ok(class)
    }
}

impl S3Address {
    pub(super) fn storage_class_of(&self, name: &str) -> Option<&str> {
        self.storage_class
            .as_deref()
            .filter(|_| name.starts_with("pack/"))
    }

    pub fn parse(location: &str) -> Result<Self> {
        let url = url::Url::parse(location).map_err(invalid)?;
        if !url.username().is_empty() || url.password().is_some() || url.port().is_some() {
            return Err(invalid(
                "it must start with a bucket; a server goes in ?endpoint=, and credentials in a \
                 profile",
            ));
        }
        if url.fragment().is_some() {
            return Err(invalid("a # in it must be written %23"));
        }
        let bucket = url
            .host_str()
            .filter(|bucket| !bucket.is_empty())
            .ok_or_else(|| invalid("it names no bucket"))?
            .to_owned();
        let mut address = Self {
            bucket,
            prefix: Path::from_url_path(url.path()).map_err(invalid)?,
            ..Self::default()
        };
        for (name, value) in url.query_pairs() {
            match (&*name, &*value) {
                ("endpoint", _) => address.endpoint = Some(value.into()),
                ("profile", _) => address.profile = Some(value.into()),
                ("region", _) => address.region = Some(value.into()),
                ("credentials", "instance") => address.from_instance = true,
                ("addressing", "virtual" | "path") => {
                    address.is_virtual_host = Some(value == "virtual");
                }
                ("storage-class", _) => address.storage_class = Some(storage_class(&value)?),
                _ => {
                    return Err(invalid(format!(
                        "{name}={value} is not one of endpoint=, profile=, region=, \
                         storage-class=, addressing=virtual, addressing=path and \
                         credentials=instance"
                    )));
                }
            }
        }
        Ok(address)
    }

    /// What the keys of its objects start with.
    pub fn key_prefix(&self) -> String {
        match self.prefix.as_ref() {
            "" => String::new(),
            prefix => format!("{prefix}/"),
        }
    }

    /// Whether the two name the same objects, or one's are among the other's.
    pub fn overlaps(&self, other: &Self) -> bool {
        let nested =
            self.prefix.prefix_matches(&other.prefix) || other.prefix.prefix_matches(&self.prefix);
        nested
            && (&self.bucket, &self.endpoint, &self.profile)
                == (&other.bucket, &other.endpoint, &other.profile)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses() {
        let parse = |text| S3Address::parse(text).unwrap();
        assert_eq!(parse("s3://b/my vol/"), parse("s3://b/my%20vol"));
        assert!(
            parse("s3://b/v").overlaps(&parse("s3://b"))
                && !parse("s3://b/v").overlaps(&parse("s3://b/v2"))
        );
        assert!(
            !parse("s3://b/v").overlaps(&parse("s3://b/v?endpoint=https://s3.example.invalid"))
        );
        for text in [
            "s3://",
            "s3://key:secret@b/v",
            "s3://host:9000/b",
            "s3://b/v?colour=red",
            "s3://b/a//c",
            "s3://b/v?storage-class=deep-archive",
            "s3://b/v?storage-class=a%0Ab",
            "s3://b/v?addressing=dns",
        ] {
            assert!(S3Address::parse(text).is_err(), "{text}");
        }
    }
}
