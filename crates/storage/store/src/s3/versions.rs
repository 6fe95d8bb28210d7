//! Versions and Object Lock, for which `object_store` has no calls. It signs these requests too.

use std::ops::Range;

use annal_env::WallNanos;
use bytes::Bytes;
use jiff::Timestamp;
use md5::{Digest, Md5};
use object_store::client::HttpRequest;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Method;
use reqwest::header::{DATE, HeaderMap};
use roxmltree::{Document, Node};

use super::S3;
use crate::{Error, Result, Version, Versions};

/// What a signature wants escaped.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED.remove(b'/');

#[derive(Default)]
struct Request<'a> {
    method: Method,
    /// Without one, it is about the bucket.
    object: Option<&'a str>,
    query: &'a [(&'a str, &'a str)],
    headers: &'a [(&'static str, String)],
    body: Bytes,
}

fn not_s3(what: impl std::fmt::Display) -> Error {
    Error::Failed(format!("the server's answer is not S3's: {what}"))
}

fn parse<T>(body: &[u8], read: impl FnOnce(Node) -> Result<T>) -> Result<T> {
    let document = Document::parse(std::str::from_utf8(body).map_err(not_s3)?).map_err(not_s3)?;
    read(document.root_element())
}

fn text<'a>(parent: Node<'a, '_>, name: &str) -> Option<&'a str> {
    parent
        .children()
        .find(|child| child.tag_name().name() == name)?
        .text()
}

fn field<T: std::str::FromStr>(parent: Node, name: &str) -> Result<T> {
    text(parent, name)
        .and_then(|text| text.parse().ok())
        .ok_or_else(|| not_s3(format!("it has no {name}")))
}

fn nanos(time: Timestamp) -> WallNanos {
    time.as_nanosecond().clamp(0, WallNanos::MAX.into()) as WallNanos
}

fn show(time: WallNanos) -> String {
    Timestamp::from_nanosecond(time.into())
        .unwrap_or_default()
        .to_string()
}

impl S3 {
    fn send(&self, request: Request) -> Result<(HeaderMap, Bytes)> {
        let path = request
            .object
            .map(|name| self.path(name))
            .transpose()?
            .unwrap_or_default();
        let path = utf8_percent_encode(path.as_ref(), ESCAPED_IN_PATH);
        let pair = |(name, value): &(&str, &str)| {
            format!("{name}={}", utf8_percent_encode(value, ESCAPED))
        };
        let query = request.query.iter().map(pair).collect::<Vec<_>>().join("&");
        let query = if query.is_empty() {
            query
        } else {
            format!("?{query}")
        };
        let mut headers = request.headers.to_vec();
        if request.method == Method::PUT {
            // S3 locks only what comes with a checksum, and this is the one that all servers take.
            headers.push((
                "content-md5",
                data_encoding::BASE64.encode(&Md5::digest(&request.body)),
            ));
            headers.push(("content-length", request.body.len().to_string()));
        }
        self.client()?.send(|bucket| {
            let invalid =
                |cause: String| Error::Failed(format!("a request cannot be made: {cause}"));
            let mut built = HttpRequest::new(request.body.clone().into());
            *built.method_mut() = request.method.clone();
            *built.uri_mut() = format!("{bucket}/{path}{query}")
                .parse()
                .map_err(|error| invalid(format!("{error}")))?;
            for (name, value) in &headers {
                built.headers_mut().insert(
                    *name,
                    value.parse().map_err(|error| invalid(format!("{error}")))?,
                );
            }
            Ok(built)
        })
    }
}

impl Versions for S3 {
    fn clock(&self) -> Result<WallNanos> {
        let (headers, body) = match self.send(Request {
            query: &[("object-lock", "")],
            ..Request::default()
        }) {
            // That is how servers answer that do not know the call.
            Err(Error::NotFound) => return Err(Error::CannotLock),
            Err(Error::Failed(cause)) if cause.contains("NotImplemented") => {
                return Err(Error::CannotLock);
            }
            answer => answer?,
        };
        if parse(&body, |root| {
            Ok(text(root, "ObjectLockEnabled") != Some("Enabled"))
        })? {
            return Err(Error::CannotLock);
        }
        let date = headers.get(DATE).ok_or_else(|| not_s3("it has no date"))?;
        let parser = jiff::fmt::rfc2822::DateTimeParser::new();
        Ok(nanos(
            parser.parse_timestamp(date.as_bytes()).map_err(not_s3)?,
        ))
    }

    fn put_locked(&self, name: &str, parts: &[&[u8]], until: WallNanos) -> Result<()> {
        let mut headers = vec![
            ("x-amz-object-lock-mode", "COMPLIANCE".into()),
            ("x-amz-object-lock-retain-until-date", show(until)),
        ];
        if let Some(class) = self.client()?.address.storage_class_of(name) {
            headers.push(("x-amz-storage-class", class.to_owned()));
        }
        let body = parts.concat().into();
        self.send(Request {
            method: Method::PUT,
            object: Some(name),
            query: &[],
            headers: &headers,
            body,
        })
        .map(drop)
    }

    fn versions(&self, prefix: &str) -> Result<Vec<Version>> {
        let root = self.client()?.address.key_prefix();
        let prefix = format!("{root}{prefix}");
        let mut versions = Vec::new();
        let mut after: Option<(String, String)> = None;
        loop {
            let mut query = vec![("versions", ""), ("prefix", &prefix[..])];
            if let Some((key, id)) = &after {
                query.extend([("key-marker", &key[..]), ("version-id-marker", id)]);
            }
            let (_, body) = self.send(Request {
                query: &query,
                ..Request::default()
            })?;
            let next = parse(&body, |page| {
                for node in page.children() {
                    let bytes = match node.tag_name().name() {
                        "Version" => Some(field(node, "Size")?),
                        "DeleteMarker" => None,
                        _ => continue,
                    };
                    let key: String = field(node, "Key")?;
                    let version = Version {
                        name: key
                            .strip_prefix(&root)
                            .ok_or_else(|| not_s3("it lists another prefix"))?
                            .into(),
                        id: field(node, "VersionId")?,
                        time: nanos(field(node, "LastModified")?),
                        bytes,
                    };
                    versions.push((field::<bool>(node, "IsLatest")?, version));
                }
                if !field::<bool>(page, "IsTruncated")? {
                    return Ok(None);
                }
                Ok(Some((
                    field(page, "NextKeyMarker")?,
                    text(page, "NextVersionIdMarker")
                        .unwrap_or_default()
                        .to_owned(),
                )))
            })?;
            if next.is_none() {
                break;
            }
            if next == after {
                return Err(not_s3("its listing does not advance"));
            }
            after = next;
        }
        // Some servers list the markers apart from the versions.
        versions.sort_by_key(|(is_latest, version)| std::cmp::Reverse((*is_latest, version.time)));
        Ok(versions.into_iter().map(|(_, version)| version).collect())
    }

    fn locked_until(&self, version: &Version) -> Result<Option<WallNanos>> {
        let query = &[("retention", ""), ("versionId", &version.id[..])];
        let body = match self.send(Request {
            object: Some(&version.name),
            query,
            ..Request::default()
        }) {
            Err(Error::NotFound) => return Ok(None),
            answer => answer?.1,
        };
        parse(&body, |root| match text(root, "Mode") {
            Some("COMPLIANCE") => Ok(Some(nanos(field(root, "RetainUntilDate")?))),
            // Someone can lift any other kind.
            _ => Ok(None),
        })
    }

    fn extend_lock(&self, version: &Version, until: WallNanos) -> Result<()> {
        let body = format!(
            "<Retention xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\"><Mode>COMPLIANCE</Mode><RetainUntilDate>{}</RetainUntilDate></Retention>",
            show(until)
        );
        let query = &[("retention", ""), ("versionId", &version.id[..])];
        self.send(Request {
            method: Method::PUT,
            object: Some(&version.name),
            query,
            headers: &[],
            body: body.into(),
        })
        .map(drop)
    }

    fn read_version(&self, version: &Version, range: Range<u64>) -> Result<Bytes> {
        let headers = &[("range", format!("bytes={}-{}", range.start, range.end - 1))];
        let query = &[("versionId", &version.id[..])];
        Ok(self
            .send(Request {
                object: Some(&version.name),
                query,
                headers,
                ..Request::default()
            })?
            .1)
    }

    fn delete_version(&self, version: &Version) -> Result<()> {
        let query = &[("versionId", &version.id[..])];
        match self.send(Request {
            method: Method::DELETE,
            object: Some(&version.name),
            query,
            ..Request::default()
        }) {
            Ok(_) | Err(Error::NotFound) => Ok(()),
            Err(error) => Err(error),
        }
    }
}
