//! The past as nodes of a file system.
//!
//! Each spelling of a moment that the kernel holds is a *window*. A node number is a window's number and an inode
//! number, so the files below a window cost no memory, keep their hard links, and never collide with the present's.

mod access;
mod links;
mod listing;
mod nodes;
mod windows;

pub(crate) use listing::DOTS;
pub(crate) use nodes::Node;
pub(crate) use windows::{Window, Windows, join_node, split_node};

use std::sync::Arc;

use parking_lot::Mutex;

use crate::rows::View;
use crate::{FilesOptions, Volume};

/// The past of one mount.
pub(crate) struct Past {
    pub volume: Arc<Volume>,
    /// What the mount itself shows.
    pub base: View,
    pub options: FilesOptions,
    pub windows: Mutex<Windows>,
}
