//! NFSv3 and its MOUNT protocol (RFC 1813), over TCP on one port.
//!
//! The `nfs3_server` crate was rejected: it has no `LINK` or `MKNOD`, and ties its write verifier
//! to its handles, so that either handles die with the server or a client is never told to send
//! lost writes again.

mod attributes;
mod call;
mod changes;
mod mount;
mod open_files;
mod queries;
mod replies;
mod rpc;
mod server;
mod share;
mod xdr;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use annal_gate::Export;

use crate::server::Server;

/// `start` must differ each time that the server starts. It never returns.
pub fn serve(listener: &TcpListener, exports: &[Arc<Export>], start: u64) {
    let shares = exports
        .iter()
        .map(|export| share::Share::new(export.clone(), start))
        .collect();
    let server = Arc::new(Server {
        shares,
        replies: Default::default(),
    });
    let ticked = server.clone();
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(Duration::from_millis(250));
            for share in &ticked.shares {
                share.tick();
            }
        }
    });
    annal_gate::accept(listener, move |socket| rpc::converse(&server, socket));
}
