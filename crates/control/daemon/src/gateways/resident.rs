//! A client in the server's own process. It has leases and rights like any other, and no socket.

use std::sync::Arc;
use std::time::Duration;

use annal_client::{Line, Options, Remote};
use annal_fs::{Acting, FileSystem, NodeId};
use annal_gate::{Shortcuts, Tree};
use annal_server::{Claim, Connection, Served};
use annal_wire::{Attachment, Refusal};
use parking_lot::Mutex;

const MARKER: &[u8] = b"@@";

/// A client that leaves when the last tree that uses it is dropped.
struct Client {
    remote: Arc<Remote>,
    /// If it is a resident, its last connection.
    connection: Arc<Mutex<Option<Arc<Connection>>>>,
}

impl Shortcuts for Client {
    fn read(&self, node: NodeId, offset: u64, out: &mut [u8]) -> Option<annal_fs::Result<usize>> {
        let connection = self.connection.lock().clone();
        let connection = connection
            .filter(|connection| self.remote.is_same_on_server(node) && !connection.is_over())?;
        let _acting = Acting::new(Some(annal_fs::Requester::elsewhere(
            connection.visitor().author,
        )));
        Some(connection.visitor().files.read(node, offset, out))
    }

    fn rights(&self, node: NodeId) -> annal_fs::Result<annal_fs::Rights> {
        self.remote.rights(node)
    }

    fn content_version(&self, node: NodeId) -> Option<u64> {
        self.remote.content_version(node)
    }

    fn losses(&self) -> u64 {
        self.remote.losses()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _what_was_promised_has_been_synced = self
            .remote
            .report()
            .is_connected
            .then(|| self.remote.drain());
        self.remote.leave();
    }
}

impl Client {
    fn new(memory_bytes: usize, is_resident: bool) -> Self {
        let env = annal_env::Env::system();
        let timeout = Duration::from_secs(120);
        let marker = Some(MARKER.to_vec());
        let options = Options {
            env,
            memory_bytes,
            disk: None,
            timeout,
            marker,
            shown_owner: Some((0, 0)),
            is_resident,
        };
        Self {
            remote: Remote::new(options),
            connection: Arc::default(),
        }
    }

    fn into_tree(self) -> Tree {
        Tree {
            files: self.remote.clone(),
            caller: annal_fs::Caller::new(0, 0, Vec::new()),
            shortcuts: Arc::new(self),
        }
    }
}

pub fn view(branch: Option<String>) -> Attachment {
    Attachment {
        branch,
        marker: Some(MARKER.to_vec().into()),
        ..Attachment::default()
    }
}

pub fn enter(
    served: &Arc<Served>,
    claim: Claim,
    view: Attachment,
    memory_bytes: usize,
) -> Result<Tree, Refusal> {
    let client = Client::new(memory_bytes, true);
    let last = client.connection.clone();
    connect_resident(&client.remote, served, claim, view, move |connection| {
        *last.lock() = Some(connection)
    })?;
    Ok(client.into_tree())
}

/// `note` is given each connection.
pub(crate) fn connect_resident(
    remote: &Arc<Remote>,
    served: &Arc<Served>,
    claim: Claim,
    view: Attachment,
    note: impl Fn(Arc<Connection>) + Send + 'static,
) -> Result<(), Refusal> {
    let served = served.clone();
    remote.stay_connected(move |session| {
        let (connection, welcome) = served.connect(&claim, &view, session)?;
        let [sending, receiving] = [connection.clone(), connection.clone()];
        note(connection.clone());
        let send = Box::new(move |frame: Vec<u8>| {
            sending.receive(&frame);
            !sending.is_over()
        });
        let line = Line {
            send,
            receive: Box::new(move || receiving.next_frame(true)),
            close: Box::new(move || connection.end()),
        };
        Ok((line, welcome))
    })
}

/// The same, for a server elsewhere.
pub fn dial(
    address: annal_client::Address,
    memory_bytes: usize,
) -> Result<(Tree, annal_client::Report), Refusal> {
    let client = Client::new(memory_bytes, false);
    let report = client
        .remote
        .dial(address)
        .map(|()| client.remote.report())?;
    Ok((client.into_tree(), report))
}
