//! Which request goes where.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::message::{Parameters, Problem, Reply, Request, Result, decode_path};
use crate::{Door, Host, Options, browse, dav, guard, page};

pub struct Site {
    host: Arc<dyn Host>,
    pub options: Options,
    dav: dav::Shared,
    /// By the first digit of their status.
    replies: [AtomicU64; 6],
}

impl Site {
    pub fn new(host: Arc<dyn Host>, options: Options) -> Self {
        Self {
            host,
            options,
            dav: dav::Shared::default(),
            replies: Default::default(),
        }
    }

    /// `is_known` is set once the request has shown a good token.
    pub fn answer(&self, mut request: Request, is_known: &AtomicBool) -> Reply {
        let asset = page::asset(request.head.uri.path())
            .filter(|_| matches!(request.method(), "GET" | "HEAD"));
        let is_page = asset.is_some();
        // A browser that is challenged asks for a password, and the page has its own way to do
        // that.
        let path = request.head.uri.path();
        let challenges = match request.header("authorization") {
            _ if path.starts_with("/raw/") => false,
            // Office starts with an empty token, to learn which schemes there are.
            Some("Bearer") => !path.starts_with("/api/"),
            proof => proof.is_none_or(|proof| !proof.starts_with("Bearer")),
        };
        let routed = guard::require_own_name(&request, &self.options)
            .and_then(|()| guard::require_whole_url(&request))
            .and_then(|()| asset.map_or_else(|| self.route(&mut request, is_known), Ok));
        let mut reply = guard::harden(routed.unwrap_or_else(Reply::from), is_page);
        if reply.status == 401 {
            reply = reply.with(
                "www-authenticate",
                if challenges {
                    r#"Basic realm="annal", charset="UTF-8""#
                } else {
                    "Bearer"
                },
            );
        }
        if request.has_fragment {
            reply = reply.with("connection", "close");
        }
        self.replies[usize::from(reply.status.as_u16() / 100)].fetch_add(1, Ordering::Relaxed);
        reply
    }

    fn route(&self, request: &mut Request, is_known: &AtomicBool) -> Result<Reply> {
        guard::require_own_origin(request)?;
        let uri = request.head.uri.clone();
        let (first, rest) = split(uri.path().strip_prefix('/').unwrap_or_default());
        let is_get = matches!(request.method(), "GET" | "HEAD");
        let parameters = Parameters(uri.query().unwrap_or_default().into());
        let admit = |token: Option<String>| {
            let token = token.ok_or_else(|| {
                Problem::new(
                    401,
                    "it takes a token",
                    "give one from `annal share` as the password",
                )
            })?;
            self.host
                .admit(&token)
                .inspect(|_| is_known.store(true, Ordering::Relaxed))
        };
        match first {
            // Windows asks this of the server's root, without a password.
            _ if request.method() == "OPTIONS" => Ok(dav::options()),
            "health" if is_get => {
                let (word, is_well) = self.host.health();
                Ok(Reply::new(if is_well { 200 } else { 503 }).whole("text/plain", word + "\n"))
            }
            "metrics" if is_get => self.metrics(&*admit(guard::token(request))?),
            "api"
                if request.method()
                    == if rest.starts_with("do/") {
                        "POST"
                    } else {
                        "GET"
                    } =>
            {
                browse::answer(admit(guard::token(request))?, rest, parameters)
            }
            "raw" if is_get => browse::content(
                admit(guard::token_in_cookie(request))?,
                request,
                decode_path(split(rest).1)?,
            ),
            "dav" => {
                let door = admit(guard::token(request))?;
                guard::require_own_destination(request, &self.options)?;
                dav::answer(&self.dav, &*door, request)
            }
            _ => Err(Problem::new(
                404,
                "there is nothing at that address",
                "the page is at /, and WebDAV at /dav/VOLUME",
            )),
        }
    }

    fn metrics(&self, door: &dyn Door) -> Result<Reply> {
        let mut text = Vec::new();
        door.answer("metrics", &Parameters::default(), &mut |part| {
            text.extend(part);
            true
        })?;
        text.extend(b"# HELP annal_http_replies_total Replies over HTTP.\n# TYPE annal_http_replies_total counter\n");
        for (class, count) in self.replies.iter().enumerate().skip(2) {
            text.extend(
                format!(
                    "annal_http_replies_total{{status=\"{class}xx\"}} {}\n",
                    count.load(Ordering::Relaxed)
                )
                .bytes(),
            );
        }
        Ok(Reply::new(200).whole("text/plain; version=0.0.4", text))
    }
}

fn split(path: &str) -> (&str, &str) {
    path.split_once('/').unwrap_or((path, ""))
}
