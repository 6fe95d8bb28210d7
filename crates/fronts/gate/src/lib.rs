//! What the front ends for other protocols have in common: a tree as one user sees it, and taking
//! connections.
//!
//! No kernel stands between them and the file system, so they count their lookups and check their
//! names here. Giving each the volume itself was rejected: it would have to repeat the server's
//! leases, rules and audit.

mod sockets;
mod tree;

use std::sync::OnceLock;

use annal_fs::Result;

pub use sockets::{MAX_CONNECTIONS, accept, tune};
pub use tree::{Entry, Held, Opened, Shortcuts, Tree, names, require_name};

/// A volume for a protocol that cannot tell who is calling.
pub struct Export {
    pub name: String,
    /// The same after a restart, and different for another volume of this name.
    pub identity: u64,
    enter: Box<dyn Fn() -> Result<Tree> + Send + Sync>,
    tree: OnceLock<Tree>,
    entering: parking_lot::Mutex<()>,
}

impl Export {
    /// `enter` is called until it has succeeded once.
    pub fn new(
        name: String,
        identity: u64,
        enter: impl Fn() -> Result<Tree> + Send + Sync + 'static,
    ) -> Self {
        Self {
            name,
            identity,
            enter: Box::new(enter),
            tree: OnceLock::new(),
            entering: Default::default(),
        }
    }

    pub fn tree(&self) -> Result<&Tree> {
        let _alone = self.tree.get().is_none().then(|| self.entering.lock());
        self.tree.get().map_or_else(
            || (self.enter)().map(|tree| self.tree.get_or_init(|| tree)),
            Ok,
        )
    }
}
