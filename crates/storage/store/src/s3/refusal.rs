//! What a failed request means: its true cause, and whether to try again.

use reqwest::StatusCode;
use reqwest::header::HeaderMap;

use crate::Error;

/// What might make the next attempt succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Remedy {
    None,
    /// The server is busy or slow.
    Wait,
    /// The connection failed.
    Reconnect,
    /// The keys are no longer good, and new ones may be on their way.
    AwaitKeys,
    /// Other keys might do, but a bucket's policy may as well forbid the call for good.
    TryOtherKeys,
    /// The bucket has Object Lock.
    AddChecksum,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{error}")]
pub(super) struct Refusal {
    pub error: Error,
    pub remedy: Remedy,
    pub correction: Option<Correction>,
}

/// How a server says that a bucket is to be reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Correction {
    Region(String),
    VirtualHost,
}

/// What a request was for, where that changes the meaning of a status.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// Reading or deleting an object.
    Access,
    Create,
    Other,
}

/// An error and those beneath it.
pub(super) fn causes<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'a (dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error), |error| error.source())
}

/// The libraries' own messages are whole HTTP exchanges.
pub(super) fn deepest_cause(error: &(dyn std::error::Error + 'static)) -> String {
    shorten(&causes(error).last().unwrap_or(error).to_string())
}

fn shorten(text: &str) -> String {
    text.split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
        .chars()
        .take(300)
        .collect()
}

/// The text of an element in an error's body, or nothing.
fn element(body: &str, name: &str) -> String {
    let text = body
        .split_once(&format!("<{name}>"))
        .and_then(|(_, rest)| rest.split_once('<'));
    shorten(text.map_or("", |(text, _)| text))
}

impl Refusal {
    pub fn new(cause: impl Into<String>, remedy: Remedy) -> Self {
        Self {
            error: Error::Failed(cause.into()),
            remedy,
            correction: None,
        }
    }

    fn with_correction(self, correction: Correction) -> Self {
        Self {
            correction: Some(correction),
            ..self
        }
    }

    pub fn lasting(error: Error) -> Self {
        Self {
            error,
            remedy: Remedy::None,
            correction: None,
        }
    }

    /// Whether the server is working, and has only said what it holds.
    pub fn is_an_answer(&self) -> bool {
        matches!(self.error, Error::NotFound | Error::Exists | Error::Short)
    }

    /// Finds the refusal that the library has wrapped.
    pub fn within(error: &object_store::Error) -> Self {
        match causes(error).find_map(|cause| cause.downcast_ref::<Self>()) {
            Some(refusal) => refusal.clone(),
            None => Self::new(
                format!("the server's answer is not S3's: {}", deepest_cause(error)),
                Remedy::None,
            ),
        }
    }

    pub fn of_connection(error: &reqwest::Error) -> Self {
        let cause = deepest_cause(error);
        if cause.contains("UnknownIssuer") {
            let cause =
                "the server's certificate is from an unknown authority; name that in AWS_CA_BUNDLE";
            return Self::new(cause, Remedy::None);
        }
        let remedy = if cause.contains("certificate") {
            Remedy::None
        } else {
            Remedy::Reconnect
        };
        Self::new(cause, remedy)
    }

    pub fn of_reply(purpose: Purpose, status: StatusCode, headers: &HeaderMap, body: &str) -> Self {
        let code = element(body, "Code");
        let message = element(body, "Message");
        let mentions = |word| message.to_lowercase().contains(word);
        let mut said = shorten(&format!("the server answers {} {code}", status.as_u16()));
        if !message.is_empty() {
            said = format!("{said}: {message}");
        }
        let refused_keys = |remedy| {
            let code = if code.is_empty() {
                status.as_str()
            } else {
                &code
            };
            let message = if message.is_empty() {
                String::new()
            } else {
                format!(": {message}")
            };
            Self::new(
                format!("the server refuses the credentials ({code}){message}"),
                remedy,
            )
        };
        let wrong_region = || {
            let header = headers
                .get("x-amz-bucket-region")
                .and_then(|region| region.to_str().ok());
            let region = header.map_or_else(|| element(body, "Region"), shorten);
            // It becomes part of a host's name.
            let is_name = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
            if region.is_empty() || !region.bytes().all(is_name) {
                let cause =
                    format!("the bucket is in another region, which ?region= names ({said})");
                return Self::new(cause, Remedy::None);
            }
            let cause =
                format!("the bucket is in the region {region}, which ?endpoint= must serve");
            Self::new(cause, Remedy::None).with_correction(Correction::Region(region))
        };
        match (status.as_u16(), code.as_str()) {
            (_, "NoSuchBucket") => Self::new("the bucket does not exist", Remedy::None),
            (_, "ObjectLockConfigurationNotFoundError") => Self::lasting(Error::CannotLock),
            (_, "NoSuchObjectLockConfiguration") => Self::lasting(Error::NotFound),
            (400 | 403, _)
                if mentions("worm protected") || mentions("protected by object lock") =>
            {
                Self::new(said, Remedy::None)
            }
            (404, _) if purpose == Purpose::Access => Self::lasting(Error::NotFound),
            (416, _) | (_, "InvalidRange") => Self::lasting(Error::Short),
            (304 | 412, _) | (_, "FileAlreadyExists") if purpose == Purpose::Create => {
                Self::lasting(Error::Exists)
            }
            (501, _) | (_, "NotImplemented") if purpose == Purpose::Create => {
                Self::lasting(Error::CannotCreate)
            }
            (507, _)
            | (_, "XMinioStorageFull" | "XMinioAdminBucketQuotaExceeded" | "QuotaExceeded") => {
                Self::lasting(Error::Full)
            }
            (_, "InvalidObjectState") => Self::new(
                "an object has been archived; restore it, and keep the bucket's lifecycle rules \
                 from archiving this prefix",
                Remedy::None,
            ),
            // A time service corrects the clock within seconds of a machine's waking.
            (_, "RequestTimeTooSkewed") => Self::new(
                "this machine's clock is too far from the server's; set the time",
                Remedy::Reconnect,
            ),
            (_, "PermanentRedirect" | "IllegalLocationConstraintException" | "InvalidRegion") => {
                wrong_region()
            }
            (_, "AuthorizationHeaderMalformed")
                if mentions("region") || body.contains("<Region>") =>
            {
                wrong_region()
            }
            // Alibaba's and Tencent's.
            (_, "SecondLevelDomainForbidden" | "PathStyleDomainForbidden") => {
                Self::new(said, Remedy::None).with_correction(Correction::VirtualHost)
            }
            (301 | 307, _) if headers.contains_key("x-amz-bucket-region") => wrong_region(),
            (
                _,
                "ExpiredToken"
                | "TokenRefreshRequired"
                | "InvalidToken"
                | "InvalidTokenId"
                | "InvalidAccessKeyId"
                | "SignatureDoesNotMatch",
            )
            | (401, _) => refused_keys(Remedy::AwaitKeys),
            (403, "" | "AccessDenied") => refused_keys(Remedy::TryOtherKeys),
            (403, _) => Self::new(said, Remedy::TryOtherKeys),
            (400, "MissingContentMD5") => Self::new(said, Remedy::AddChecksum),
            (400, "InvalidRequest") if mentions("content-md5") || mentions("checksum") => {
                Self::new(said, Remedy::AddChecksum)
            }
            (501 | 505, _) => Self::new(said, Remedy::None),
            // A 409 says that another call on the object is under way, and not that the object
            // exists.
            (408 | 409 | 429 | 500.., _)
            | (
                _,
                "SlowDown"
                | "RequestTimeout"
                | "IncompleteBody"
                | "BadDigest"
                | "XAmzContentChecksumMismatch",
            ) => Self::new(said, Remedy::Wait),
            _ => Self::new(said, Remedy::None),
        }
    }
}
