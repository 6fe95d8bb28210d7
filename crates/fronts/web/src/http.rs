//! Connections, and the bridge from hyper to routes that block.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::{Handle, Runtime};
use tokio::sync::{mpsc, oneshot};

use crate::fragment::Watched;
use crate::message::{Body, Problem, Reply, Request};
use crate::routes::Site;
use crate::{Host, Tls};

/// For a handshake, and for the head of each request.
const HEAD_WITHIN: Duration = Duration::from_secs(30);
const BODY_STALLS_FOR: Duration = Duration::from_secs(120);
/// It bounds a request's head too.
const BUFFER_BYTES: usize = 256 << 10;

pub struct Options {
    pub tls: Option<Tls>,
    /// What it may be called in a URL, beside `localhost`, an IP address and the names in its
    /// certificate.
    pub names: Vec<String>,
}

/// The server stops when this is dropped.
pub struct Running(Option<Runtime>);

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_timeout(Duration::from_secs(2));
        }
    }
}

pub fn start(
    listener: std::net::TcpListener,
    host: Arc<dyn Host>,
    options: Options,
) -> io::Result<Running> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .thread_name("annal-http")
        .enable_all()
        .build()?;
    listener.set_nonblocking(true)?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    runtime.spawn(accept(listener, Arc::new(Site::new(host, options))));
    Ok(Running(Some(runtime)))
}

/// One connection too many ends the oldest that has shown no token, so that those without cannot
/// shut out those with.
async fn accept(listener: tokio::net::TcpListener, site: Arc<Site>) {
    let mut connections: Vec<(tokio::task::AbortHandle, Arc<AtomicBool>)> = Vec::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        // A request that is still being answered counts, although its client has gone.
        connections.retain(|(_, is_known)| Arc::strong_count(is_known) > 1);
        if connections.len() >= annal_gate::MAX_CONNECTIONS {
            let Some(oldest) = connections
                .iter()
                .position(|(_, is_known)| !is_known.load(Ordering::Relaxed))
            else {
                continue;
            };
            connections.remove(oldest).0.abort();
        }
        let site = site.clone();
        let is_known = Arc::new(AtomicBool::new(false));
        let own = is_known.clone();
        let task = tokio::spawn(async move {
            annal_gate::tune(&socket)?;
            match site.options.tls.as_ref().map(|tls| tls.acceptor.clone()) {
                Some(tls) => {
                    converse(
                        tokio::time::timeout(HEAD_WITHIN, tls.accept(socket)).await??,
                        site,
                        own,
                    )
                    .await
                }
                None => converse(socket, site, own).await,
            }
        });
        connections.push((task.abort_handle(), is_known));
    }
}

async fn converse(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    site: Arc<Site>,
    is_known: Arc<AtomicBool>,
) -> io::Result<()> {
    let (socket, has_fragment) = Watched::new(socket);
    let service = hyper::service::service_fn(move |request| {
        let has_fragment = has_fragment();
        let (send, response) = oneshot::channel();
        let site = site.clone();
        let is_known = is_known.clone();
        tokio::task::spawn_blocking(move || answer(&site, request, has_fragment, &is_known, send));
        response
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_WITHIN)
        .max_buf_size(BUFFER_BYTES);
    builder
        .serve_connection(TokioIo::new(socket), service)
        .await
        .map_err(io::Error::other)
}

type Response = hyper::Response<UnsyncBoxBody<Bytes, io::Error>>;

fn answer(
    site: &Site,
    request: hyper::Request<Incoming>,
    has_fragment: bool,
    is_known: &AtomicBool,
    send: oneshot::Sender<Response>,
) {
    let (head, mut incoming) = request.into_parts();
    let runtime = Handle::current();
    let body = &mut std::iter::from_fn(|| {
        match runtime
            .block_on(async { tokio::time::timeout(BODY_STALLS_FOR, incoming.frame()).await })
        {
            Ok(None) => None,
            Ok(Some(Ok(frame))) => Some(Ok(frame.into_data().unwrap_or_default())),
            _ => Some(Err(Problem::new(
                400,
                "the request was cut short",
                "send it again",
            ))),
        }
    });
    let Reply {
        status,
        headers,
        body,
    } = site.answer(
        Request {
            head,
            has_fragment,
            body,
        },
        is_known,
    );
    let respond = |body| {
        let mut response = Response::new(body);
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        let _it_may_have_gone = send.send(response);
    };
    match body {
        Body::Whole(bytes) => respond(
            Full::new(bytes)
                .map_err(|never: Infallible| match never {})
                .boxed_unsync(),
        ),
        Body::Stream(produce) => {
            let (feed, mut parts) = mpsc::channel(2);
            respond(
                StreamBody::new(futures_util::stream::poll_fn(move |context| {
                    parts.poll_recv(context)
                }))
                .boxed_unsync(),
            );
            let watched = feed.clone();
            let work =
                || produce(&mut |part| feed.blocking_send(Ok(Frame::data(part.into()))).is_ok());
            if let Err(problem) = annal_env::interruptible(move || watched.is_closed(), work) {
                let _it_may_have_gone = feed.blocking_send(Err(io::Error::other(problem.cause)));
            }
        }
    }
}
