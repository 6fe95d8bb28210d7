//! One HTTP exchange: whom it trusts, and when it counts as lost.
//!
//! A request is lost when no byte has moved for a while. A limit on the whole exchange would have
//! to allow a large object on a slow link many minutes.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::TryStreamExt;
use http_body_util::BodyExt;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use parking_lot::Mutex;
use reqwest::header::IF_NONE_MATCH;
use reqwest::{Certificate, ClientBuilder, Method};

use super::Throttle;
use super::refusal::{Purpose, Refusal, Remedy, deepest_cause};
use crate::{Error, MAX_OBJECT_BYTES, Result};

const SHORTEST_SILENCE: Duration = Duration::from_secs(3);
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
/// An upload shows its progress in pieces of this size.
const PIECE_BYTES: usize = 64 << 10;
/// The kernel's buffers hide the end of an upload, so one of this size or more may be silent for
/// three times as long.
const BUFFERED_BYTES: usize = 1 << 20;

/// The certificates in a PEM file.
pub(super) fn read_authorities(bundle: &Path) -> Result<Vec<Certificate>> {
    let invalid =
        |cause: &str| Error::Failed(format!("the CA bundle {} {cause}", bundle.display()));
    let pem =
        std::fs::read(bundle).map_err(|error| invalid(&format!("cannot be read: {error}")))?;
    match Certificate::from_pem_bundle(&pem) {
        Ok(authorities) if !authorities.is_empty() => Ok(authorities),
        _ => Err(invalid("holds no certificate in PEM")),
    }
}

fn builder() -> ClientBuilder {
    reqwest::Client::builder()
        .user_agent(concat!("annal/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        // With HTTP/2, parallel transfers would share one connection.
        .http1_only()
}

fn unusable(error: reqwest::Error) -> Error {
    Error::Failed(format!(
        "the CA bundle cannot be used: {}",
        deepest_cause(&error)
    ))
}

/// A client that trusts the system's authorities and these.
pub(super) fn client(authorities: &[Certificate]) -> Result<reqwest::Client> {
    // The first fails on a system that has no authorities, and plain HTTP needs none.
    let built = builder().tls_certs_merge(authorities.to_vec()).build();
    built
        .or_else(|_| builder().tls_certs_only(authorities.to_vec()).build())
        .map_err(unusable)
}

/// A client for the services of this machine and its host, which no proxy can reach.
pub(super) fn direct_client(authorities: &[Certificate]) -> Result<reqwest::Client> {
    builder()
        .no_proxy()
        .tls_certs_only(authorities.to_vec())
        .build()
        .map_err(unusable)
}

/// Carries the library's requests. Whatever fails, it fails with a [`Refusal`].
#[derive(Clone, Debug)]
pub(super) struct Transport {
    client: reqwest::Client,
    /// It doubles when a request is lost and shrinks as others are answered, so a server that is
    /// only slow gets time.
    silence: Arc<Mutex<Duration>>,
    throttle: Option<Arc<Throttle>>,
}

/// When a byte last moved.
type Progress = Arc<Mutex<Instant>>;

impl Transport {
    pub fn new(client: reqwest::Client, throttle: Option<Arc<Throttle>>) -> Self {
        Self {
            client,
            throttle,
            silence: Arc::new(Mutex::new(SHORTEST_SILENCE)),
        }
    }

    pub async fn exchange_unless_silent(
        &self,
        request: HttpRequest,
    ) -> std::result::Result<HttpResponse, Refusal> {
        let silence = *self.silence.lock();
        let buffered = request.body().content_length().min(BUFFERED_BYTES);
        let limit = silence.mul_f32(1.0 + 2.0 * buffered as f32 / BUFFERED_BYTES as f32);
        let progress = Arc::new(Mutex::new(Instant::now()));
        let mut exchange = std::pin::pin!(self.exchange(request, &progress));
        loop {
            let deadline = *progress.lock() + limit;
            if Instant::now() >= deadline {
                *self.silence.lock() = (silence * 2).min(LONGEST_SILENCE);
                return Err(Refusal::new(
                    "the server does not answer in time",
                    Remedy::Wait,
                ));
            }
            if let Ok(reply) = tokio::time::timeout_at(deadline.into(), &mut exchange).await {
                let mut silence = self.silence.lock();
                *silence = (*silence * 15 / 16).max(SHORTEST_SILENCE);
                return reply;
            }
        }
    }

    async fn exchange(
        &self,
        request: HttpRequest,
        progress: &Progress,
    ) -> std::result::Result<HttpResponse, Refusal> {
        let purpose = purpose_of(&request);
        let (head, body) = request.into_parts();
        let mut request = self
            .client
            .request(head.method, head.uri.to_string())
            .headers(head.headers);
        if body.content_length() > 0 {
            let piece_bytes = match &self.throttle {
                Some(throttle) => throttle.turn_bytes().min(PIECE_BYTES),
                None => PIECE_BYTES,
            };
            let throttle = self.throttle.clone();
            let progress = progress.clone();
            let pieces = body
                .into_data_stream()
                .map_ok(move |bytes| into_pieces(bytes, piece_bytes))
                .try_flatten()
                .and_then(move |piece| await_turn(piece, throttle.clone(), progress.clone()));
            request = request.body(reqwest::Body::wrap_stream(pieces));
        }
        let mut reply = request
            .send()
            .await
            .map_err(|error| Refusal::of_connection(&error))?;
        *progress.lock() = Instant::now();

        let too_large = || Refusal::lasting(Error::too_large("the server's answer"));
        let promised = reply.content_length().unwrap_or(0);
        if promised > MAX_OBJECT_BYTES {
            return Err(too_large());
        }
        let mut body = Vec::with_capacity(promised as usize);
        while let Some(piece) = reply
            .chunk()
            .await
            .map_err(|error| Refusal::of_connection(&error))?
        {
            *progress.lock() = Instant::now();
            body.extend_from_slice(&piece);
            if body.len() as u64 > MAX_OBJECT_BYTES {
                return Err(too_large());
            }
        }
        if !reply.status().is_success() {
            return Err(Refusal::of_reply(
                purpose,
                reply.status(),
                reply.headers(),
                &String::from_utf8_lossy(&body),
            ));
        }
        let mut response = HttpResponse::new(body.into());
        *response.status_mut() = reply.status();
        *response.headers_mut() = std::mem::take(reply.headers_mut());
        Ok(response)
    }
}

fn purpose_of(request: &HttpRequest) -> Purpose {
    if request.headers().contains_key(IF_NONE_MATCH) {
        Purpose::Create
    } else if request.method() == Method::PUT
        || request
            .uri()
            .query()
            .is_some_and(|query| query.contains("list-type"))
    {
        Purpose::Other
    } else {
        Purpose::Access
    }
}

fn into_pieces(
    bytes: Bytes,
    piece_bytes: usize,
) -> impl futures_util::Stream<Item = std::result::Result<Bytes, HttpError>> {
    let starts = (0..bytes.len()).step_by(piece_bytes);
    futures_util::stream::iter(
        starts.map(move |start| Ok(bytes.slice(start..bytes.len().min(start + piece_bytes)))),
    )
}

async fn await_turn(
    piece: Bytes,
    throttle: Option<Arc<Throttle>>,
    progress: Progress,
) -> std::result::Result<Bytes, HttpError> {
    let now = Instant::now();
    let turn = throttle.map_or(now, |throttle| throttle.reserve(piece.len(), now).max(now));
    // The wait is ours, and no silence of the server's.
    *progress.lock() = turn;
    if turn > now {
        tokio::time::sleep_until(turn.into()).await;
    }
    Ok(piece)
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> std::result::Result<HttpResponse, HttpError> {
        self.exchange_unless_silent(request)
            .await
            .map_err(|refusal| HttpError::new(HttpErrorKind::Unknown, refusal))
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}
