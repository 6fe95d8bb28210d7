//! What each procedure is given.

use annal_fs::Attributes;
use annal_gate::Tree;

use crate::share::Share;
use crate::xdr::{Reader, Writer};

/// The most in one read or write.
pub const MAX_DATA_BYTES: usize = 1 << 20;

/// One call about a node. Its reply has been written as far as the status for success.
pub struct Call<'a> {
    pub share: &'a Share,
    pub tree: &'a Tree,
    /// Who the caller says it is. It is only shown back.
    pub owner: (u32, u32),
    pub node: Attributes,
    pub input: Reader<'a>,
    pub out: &'a mut Writer,
    pub needs_sync: bool,
}
