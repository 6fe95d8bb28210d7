//! What keeps another site, and a file's own content, from acting as the user.

use data_encoding::BASE64;

use crate::Options;
use crate::message::{Problem, Reply, Request, Result, split_url};

const PAGE_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; media-src 'self'; \
     connect-src 'self'; frame-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors \
     'none'; require-trusted-types-for 'script'";
const CONTENT_POLICY: &str = "sandbox; default-src 'none'; frame-ancestors 'none'";
/// How the media types start that no browser runs. File managers choose a program by them.
const INERT_TYPES: [&str; 11] = [
    "image/",
    "audio/",
    "video/",
    "text/plain",
    "application/pdf",
    "application/zip",
    "application/msword",
    "application/vnd.ms-excel",
    "application/vnd.ms-powerpoint",
    "application/vnd.oasis.opendocument.",
    "application/vnd.openxmlformats-officedocument.",
];

fn host_in(authority: &str) -> Option<String> {
    let authority = authority.parse::<hyper::http::uri::Authority>().ok()?;
    Some(
        authority
            .host()
            .trim_matches(['[', ']'])
            .trim_end_matches('.')
            .to_ascii_lowercase(),
    )
}

fn goes_by(name: &str, options: &Options) -> bool {
    options
        .names
        .iter()
        .map(String::as_str)
        .chain(["localhost"])
        .any(|own| own.eq_ignore_ascii_case(name))
        || options.tls.as_ref().is_some_and(|tls| tls.is_for(name))
}

/// A name that someone else controls could be pointed at this address, and their page would then be
/// of its origin.
pub fn require_own_name(request: &Request, options: &Options) -> Result<()> {
    let name = request
        .header("host")
        .and_then(host_in)
        .ok_or_else(|| Problem::malformed("the request names no host"))?;
    let is_own = name.parse::<std::net::IpAddr>().is_ok() || goes_by(&name, options);
    let hint = "use its address, or start it with --http-name and this name";
    if is_own {
        Ok(())
    } else {
        Err(Problem::new(
            421,
            "the server does not go by that name",
            hint,
        ))
    }
}

/// A move to another server must not overwrite the same path on this one. A proxy may have changed
/// the scheme and the port.
pub fn require_own_destination(request: &Request, options: &Options) -> Result<()> {
    let Some((Some(authority), _)) = request.header("destination").map(split_url) else {
        return Ok(());
    };
    let is_own = host_in(authority).is_some_and(|name| {
        let was_asked = |header| {
            request
                .header(header)
                .and_then(host_in)
                .is_some_and(|asked| asked == name)
        };
        was_asked("host") || was_asked("x-forwarded-host") || goes_by(&name, options)
    });
    let hint = "if that is this server's name, start it with --http-name and that name";
    if is_own {
        Ok(())
    } else {
        Err(Problem::new(
            502,
            "the destination is on another server",
            hint,
        ))
    }
}

/// Acting on what is left of the URL would mean another file.
pub fn require_whole_url(request: &Request) -> Result<()> {
    if request.has_fragment {
        Err(Problem::new(400, "its URL has a #", "write it as %23"))
    } else {
        Ok(())
    }
}

/// The scheme is not compared, since a proxy may have ended TLS.
pub fn require_own_origin(request: &Request) -> Result<()> {
    let is_own = |origin: &str| {
        origin
            .split_once("://")
            .zip(request.header("host"))
            .is_some_and(|((_, from), to)| from.eq_ignore_ascii_case(to))
    };
    if request.header("origin").is_none_or(is_own)
        && matches!(
            request.header("sec-fetch-site"),
            None | Some("same-origin" | "none")
        )
    {
        return Ok(());
    }
    Err(Problem::new(
        403,
        "the request comes from another site",
        "open this server's own page",
    ))
}

/// As a bearer's, or as the password of any user.
pub fn token(request: &Request) -> Option<String> {
    let (scheme, proof) = request.header("authorization")?.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(proof.trim().into()),
        "basic" => Some(
            String::from_utf8_lossy(&BASE64.decode(proof.trim().as_bytes()).ok()?)
                .split_once(':')?
                .1
                .into(),
        ),
        _ => None,
    }
}

/// Images and downloads cannot send a header. The page sets this cookie for a path with a random
/// part, because a browser sends cookies to every port of a host.
pub fn token_in_cookie(request: &Request) -> Option<String> {
    request
        .header("cookie")?
        .split(';')
        .find_map(|cookie| cookie.trim().strip_prefix("annal="))
        .map(Into::into)
}

pub fn harden(reply: Reply, is_page: bool) -> Reply {
    reply
        .with(
            "content-security-policy",
            if is_page { PAGE_POLICY } else { CONTENT_POLICY },
        )
        .with("x-content-type-options", "nosniff")
        .with("cross-origin-resource-policy", "same-origin")
        .with("referrer-policy", "same-origin")
        .with(
            "cache-control",
            if is_page { "no-cache" } else { "no-store" },
        )
}

/// No file is given a type under which a browser would run it or take it for a style sheet.
pub fn media_type(name: &[u8]) -> &'static str {
    let extension = name
        .rsplit(|byte| *byte == b'.')
        .next()
        .filter(|end| end.len() < name.len());
    let guess =
        extension.and_then(|end| mime_guess::from_ext(str::from_utf8(end).ok()?).first_raw());
    let is_inert = |kind: &&str| INERT_TYPES.iter().any(|start| kind.starts_with(start));
    guess.filter(is_inert).unwrap_or("application/octet-stream")
}
