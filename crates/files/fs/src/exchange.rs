//! A tree on its way into or out of a volume.

use std::io;

use crate::{Kind, Time};

/// What a member counts as towards progress, beyond its size.
pub const MEMBER_BYTES: u64 = 512;

/// Extended attributes, as names and values in name order.
pub type Xattrs = Vec<(Vec<u8>, Vec<u8>)>;

/// One entry of a tree.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Member {
    /// Empty for the tree's own folder, and otherwise `/a/b`.
    pub path: Vec<u8>,
    pub kind: Kind,
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub device: u32,
    pub size: u64,
    pub modified: Time,
    /// For a symbolic link.
    pub target: Vec<u8>,
    /// The path of an earlier member that this is another name of.
    pub same_as: Option<Vec<u8>>,
    /// Set if an incremental dump only names the file. It stays what it was at this path, and no
    /// other field counts.
    pub unchanged_from: Option<Vec<u8>>,
    /// Differs whenever anything about the member does; or is 0, if that cannot be told without
    /// reading it.
    pub stamp: u64,
}

/// A member, or the path of one that cannot be examined and the cause.
pub type Found = Result<Member, (Vec<u8>, io::Error)>;

/// Members, one after the other. What is asked between two calls of [`Self::next`] is about the
/// last one.
pub trait MemberSource {
    /// Whether each folder comes before what is in it, and has [`Self::names`].
    fn is_ordered(&self) -> bool;
    /// An error ends the whole.
    fn next(&mut self) -> io::Result<Option<Found>>;
    /// The sorted names in a folder. Unless this is called, the folder is not entered.
    fn names(&mut self) -> io::Result<&[Vec<u8>]>;
    fn xattrs(&mut self) -> io::Result<Xattrs>;
    /// The offset and length of the next data, which is put in `buffer`. Holes are passed over.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<Option<(u64, usize)>>;
}
