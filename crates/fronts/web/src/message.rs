//! Requests, replies and refusals, as the routes see them.

use annal_fs::Errno;
use bytes::Bytes;
use hyper::StatusCode;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use crate::Sink;

pub const MAX_PATH_BYTES: usize = 4096;
const IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

pub type Result<T> = std::result::Result<T, Problem>;

/// Why a request is refused.
#[derive(Clone, Debug)]
pub struct Problem {
    pub status: u16,
    pub cause: String,
    pub hint: String,
}

impl Problem {
    pub fn new(status: u16, cause: impl ToString, hint: impl ToString) -> Self {
        Self {
            status,
            cause: cause.to_string(),
            hint: hint.to_string(),
        }
    }

    pub(crate) fn malformed(cause: impl ToString) -> Self {
        Self::new(400, cause, "mend the request")
    }
}

impl From<Errno> for Problem {
    fn from(errno: Errno) -> Self {
        let (status, cause, hint) = match errno {
            Errno::NOENT | Errno::NOTDIR => (
                404,
                "there is nothing of that name",
                "check the path and the moment",
            ),
            Errno::NODATA => (
                404,
                "its history was off at that moment",
                "only a snapshot keeps what is in such a folder",
            ),
            Errno::STALE => (410, "that moment is no longer kept", "name another"),
            Errno::ACCESS | Errno::PERM | Errno::XDEV => (
                403,
                "you have no right to that",
                "ask whoever gave you the token",
            ),
            Errno::ROFS => (
                403,
                "it cannot be changed",
                "the past is read-only, and so are some tokens",
            ),
            Errno::EXIST | Errno::NOTEMPTY | Errno::ISDIR => {
                (409, "something else has that name", "choose another")
            }
            Errno::INVAL | Errno::NAMETOOLONG => (
                400,
                "that is not a possible name",
                "a name has up to 255 bytes, and no /",
            ),
            Errno::NOSPC | Errno::DQUOT => (
                507,
                "the volume or your quota is full",
                "ask an admin for more space",
            ),
            Errno::FBIG | Errno::TOOBIG => (413, "it is too large", "send less"),
            Errno::NFILE => (503, "too many files or moments are open", "try again"),
            _ => {
                return Self::new(
                    500,
                    std::io::Error::from(errno),
                    "see the server's log, and run `annal check`",
                );
            }
        };
        Self::new(status, cause, hint)
    }
}

/// Nothing in the result has a meaning in a URL, a header, XML or JSON, but for `/`.
pub fn encode_path(path: &[u8]) -> String {
    percent_encode(path, IN_PATHS).to_string()
}

/// The host and port, if it has them, and the rest.
pub fn split_url(url: &str) -> (Option<&str>, &str) {
    let Some((_, rest)) = url.split_once("://").filter(|_| !url.starts_with('/')) else {
        return (None, url);
    };
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    (Some(authority), path)
}

/// Empty for the root, and otherwise `/a/b`. It never has `.` or `..`, so it cannot lead out.
pub fn decode_path(text: &str) -> Result<Vec<u8>> {
    let mut path = Vec::new();
    for name in text.split('/').filter(|name| !name.is_empty()) {
        path.push(b'/');
        path.extend(annal_gate::require_name(
            &percent_decode_str(name).collect::<Vec<u8>>(),
        )?);
    }
    let too_long = || {
        Problem::new(
            414,
            format!("a path has at most {MAX_PATH_BYTES} bytes"),
            "use a shorter one",
        )
    };
    Some(path)
        .filter(|path| path.len() <= MAX_PATH_BYTES)
        .ok_or_else(too_long)
}

/// What follows the `?` of a URL.
#[derive(Default)]
pub struct Parameters(pub(crate) String);

impl Parameters {
    fn raw(&self, name: &str) -> Option<&str> {
        self.0
            .split('&')
            .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.raw(name)
            .map(|raw| percent_decode_str(raw).decode_utf8_lossy().into())
    }

    pub fn number<T: std::str::FromStr>(&self, name: &str) -> Result<T> {
        self.raw(name)
            .and_then(|raw| raw.parse().ok())
            .ok_or_else(|| Problem::malformed(format!("{name} must be a number")))
    }

    /// One that is not given is the root.
    pub fn path(&self, name: &str) -> Result<Vec<u8>> {
        decode_path(self.raw(name).unwrap_or_default())
    }
}

pub struct Request<'a> {
    pub head: hyper::http::request::Parts,
    /// Whether its URL had a `#`, at which the one in `head` has been cut off.
    pub has_fragment: bool,
    /// The parts of the body. One that is cut short ends with an error.
    pub body: &'a mut dyn Iterator<Item = Result<Bytes>>,
}

impl Request<'_> {
    pub fn method(&self) -> &str {
        self.head.method.as_str()
    }

    /// One that is not UTF-8 reads as `?`, which is no valid value.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head
            .headers
            .get(name)
            .map(|value| str::from_utf8(value.as_bytes()).unwrap_or("?").trim())
    }

    pub fn whole_body(&mut self, most_bytes: usize) -> Result<Vec<u8>> {
        let mut whole = Vec::new();
        for part in &mut *self.body {
            whole.extend(part?);
            if whole.len() > most_bytes {
                return Err(Problem::new(
                    413,
                    format!("such a request has at most {most_bytes} bytes"),
                    "send less",
                ));
            }
        }
        Ok(whole)
    }
}

/// An error breaks the connection, so that the client does not take a part for the whole.
pub type Producer = Box<dyn FnOnce(Sink) -> Result<()>>;

pub enum Body {
    Whole(Bytes),
    Stream(Producer),
}

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Body,
}

impl Reply {
    pub fn new(status: u16) -> Self {
        let status = StatusCode::from_u16(status).expect("it has three digits");
        Self {
            status,
            headers: HeaderMap::new(),
            body: Body::Whole(Bytes::new()),
        }
    }

    /// The value must not come from a user, unless it has been through [`encode_path`].
    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        let value = HeaderValue::try_from(value.to_string()).expect("it has no control characters");
        self.headers.insert(HeaderName::from_static(name), value);
        self
    }

    pub fn whole(self, kind: &str, bytes: impl Into<Bytes>) -> Self {
        Self {
            body: Body::Whole(bytes.into()),
            ..self.with("content-type", kind)
        }
    }

    pub fn stream(self, kind: &str, produce: impl FnOnce(Sink) -> Result<()> + 'static) -> Self {
        Self {
            body: Body::Stream(Box::new(produce)),
            ..self.with("content-type", kind)
        }
    }
}

impl From<Problem> for Reply {
    fn from(
        Problem {
            status,
            cause,
            hint,
        }: Problem,
    ) -> Self {
        let text = serde_json::json!({ "error": { "cause": cause, "hint": hint } });
        Self::new(status).whole("application/json", format!("{text}\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_comes_back_and_none_leads_out() {
        let path: Vec<u8> = (1..=255)
            .filter(|byte| *byte != b'/')
            .flat_map(|byte| [b'/', b'a', byte])
            .collect();
        assert_eq!(decode_path(&encode_path(&path)).unwrap(), path);
        for text in ["/..", "/a/%2e%2E/b", "/a%2Fb", "/a%00", "/./a"] {
            assert_eq!(decode_path(text).unwrap_err().status, 400, "{text}");
        }
    }
}
