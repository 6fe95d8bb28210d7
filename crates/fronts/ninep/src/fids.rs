//! What a client's numbers stand for.

use std::collections::HashMap;
use std::rc::Rc;

use annal_fs::{Errno, Lock, LockKind, NodeId, Result};
use annal_gate::{Held, Opened, Tree};

const MAX_FIDS: usize = 65_536;
/// For all fids together, with the folders on the way to each.
const MAX_PLACES: usize = 2 * MAX_FIDS;
const MAX_DEPTH: usize = 512;

/// A node, and the way by which it was reached.
pub struct Place {
    pub held: Held,
    pub above: Option<(Rc<Place>, Vec<u8>)>,
    depth: usize,
    /// Each place of a connection shares it, so that they can be counted.
    tally: Rc<()>,
}

impl Place {
    pub fn root(held: Held, tally: Rc<()>) -> Rc<Self> {
        Rc::new(Self {
            held,
            above: None,
            depth: 0,
            tally,
        })
    }

    pub fn below(self: &Rc<Self>, name: &[u8], held: Held) -> Result<Rc<Self>> {
        let depth = Some(self.depth + 1)
            .filter(|depth| *depth <= MAX_DEPTH)
            .ok_or(Errno::NAMETOOLONG)?;
        let tally = Some(self.tally.clone())
            .filter(|tally| Rc::strong_count(tally) <= MAX_PLACES)
            .ok_or(Errno::MFILE)?;
        Ok(Rc::new(Self {
            held,
            above: Some((self.clone(), name.to_vec())),
            depth,
            tally,
        }))
    }
}

#[derive(Default)]
pub enum Use {
    #[default]
    None,
    Open {
        file: Opened,
        flags: u32,
    },
    /// An extended attribute's value, or their names.
    ReadingXattr(Vec<u8>),
    /// It is set when the fid is given up.
    WritingXattr {
        name: Vec<u8>,
        value: Vec<u8>,
        size: usize,
        flags: u32,
    },
}

pub struct Fid<'a> {
    pub tree: &'a Tree,
    /// Who attached. It is only shown back.
    pub owner: u32,
    pub place: Rc<Place>,
    pub usage: Use,
    /// One lock of each owner that has taken any through it.
    pub locks: Vec<Lock>,
}

impl Fid<'_> {
    pub fn node(&self) -> NodeId {
        self.place.held.node()
    }

    pub fn at(&self, place: Rc<Place>, usage: Use) -> Self {
        Self {
            tree: self.tree,
            owner: self.owner,
            place,
            usage,
            locks: Vec::new(),
        }
    }

    /// Its folder and its name there, if that still is its name.
    pub fn name(&self) -> Result<(NodeId, &[u8])> {
        let (above, name) = self.place.above.as_ref().ok_or(Errno::BUSY)?;
        let is_own = self.tree.entry(above.held.node(), name)?.node() == self.node();
        if is_own {
            Ok((above.held.node(), name))
        } else {
            Err(Errno::STALE)
        }
    }
}

impl Drop for Fid<'_> {
    fn drop(&mut self) {
        for lock in &self.locks {
            let all = Lock {
                first: 0,
                last: u64::MAX,
                kind: LockKind::Unlocked,
                ..*lock
            };
            let _it_ends_with_the_session = self.tree.files.lock(self.node(), all, false);
        }
    }
}

#[derive(Default)]
pub struct Fids<'a>(pub HashMap<u32, Fid<'a>>);

impl<'a> Fids<'a> {
    pub fn get(&mut self, number: u32) -> Result<&mut Fid<'a>> {
        self.0.get_mut(&number).ok_or(Errno::BADF)
    }

    pub fn add(&mut self, number: u32, fid: Fid<'a>) -> Result<()> {
        if self.0.len() >= MAX_FIDS {
            return Err(Errno::MFILE);
        } else if self.0.contains_key(&number) {
            return Err(Errno::BADF);
        }
        self.0.insert(number, fid);
        Ok(())
    }

    /// The node of a fid that is to be used together with one in `tree`.
    pub fn beside(&mut self, number: u32, tree: &Tree) -> Result<NodeId> {
        self.get(number).and_then(|fid| {
            if std::ptr::eq(fid.tree, tree) {
                Ok(fid.node())
            } else {
                Err(Errno::XDEV)
            }
        })
    }
}
