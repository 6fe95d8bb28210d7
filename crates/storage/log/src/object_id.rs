//! The names of immutable objects.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Shelf {
    Pack,
    Run,
}

impl Shelf {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Pack => "pack",
            Self::Run => "run",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ObjectId {
    pub shelf: Shelf,
    /// The epoch that wrote it. A writer never removes a stray object of its own epoch or a later
    /// one.
    pub epoch: u32,
    pub random: [u8; 8],
}

impl ObjectId {
    /// The name of its shard, in every store that has one.
    pub fn name(&self) -> String {
        format!(
            "{}/{:08x}-{:016x}",
            self.shelf.name(),
            self.epoch,
            u64::from_be_bytes(self.random)
        )
    }

    pub fn parse(name: &str) -> Option<Self> {
        let (shelf, rest) = name.split_once('/')?;
        let shelf = [Shelf::Pack, Shelf::Run]
            .into_iter()
            .find(|known| known.name() == shelf)?;
        let (epoch, random) = rest.split_once('-')?;
        let random = u64::from_str_radix(random, 16).ok()?.to_be_bytes();
        Some(Self {
            shelf,
            epoch: u32::from_str_radix(epoch, 16).ok()?,
            random,
        })
    }
}
