//! `s3://bucket/prefix?endpoint=…&profile=…&region=…&credentials=instance`.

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
}

fn invalid(cause: impl ToString) -> Error {
    Error::Failed(cause.to_string())
}

impl S3Address {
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
                _ => {
                    return Err(invalid(format!(
                        "{name}={value} is not one of endpoint=, profile=, region= and \
                         credentials=instance"
                    )));
                }
            }
        }
        Ok(address)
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
        ] {
            assert!(S3Address::parse(text).is_err(), "{text}");
        }
    }
}
