//! Taking connections.

use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;

/// For each protocol.
pub const MAX_CONNECTIONS: usize = 256;
/// A peer that has vanished, or takes nothing of what it asked for, is cut off after this.
const STALLS_FOR: Duration = Duration::from_secs(120);

pub fn tune(socket: impl AsFd) -> std::io::Result<()> {
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, STALLS_FOR / 2)?;
    Ok(sockopt::set_tcp_user_timeout(
        &socket,
        STALLS_FOR.as_millis() as u32,
    )?)
}

/// Serves each connection on a thread of its own, and closes those that are too many. It never
/// returns.
pub fn accept(
    listener: &TcpListener,
    serve: impl Fn(&TcpStream) -> std::io::Result<()> + Send + Sync + 'static,
) {
    let serve = Arc::new(serve);
    for accepted in listener.incoming() {
        // The process is out of descriptors, most likely.
        let Ok(socket) = accepted.inspect_err(|_| std::thread::sleep(Duration::from_millis(50)))
        else {
            continue;
        };
        if Arc::strong_count(&serve) <= MAX_CONNECTIONS {
            let serve = serve.clone();
            let thread = std::thread::Builder::new().name("annal-gate".into());
            let started = thread.spawn(move || tune(&socket).and_then(|()| serve(&socket)));
            started.map(drop).unwrap_or_else(|error| {
                tracing::warn!("cannot start a thread for a client: {error}")
            });
        }
    }
}
