//! The rows that one branch has at one moment.

use std::iter::Peekable;
use std::sync::Arc;

use annal_log::codec::decode;
use bytes::Bytes;

use crate::scan::LayerScan;
use crate::tables::Latch;
use crate::{BranchId, Ino, MAIN, NOW, Result, RowKey, Seq, Tables, require_wanted};

/// A branch's own rows, up to a moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layer {
    pub branch: BranchId,
    pub until: Seq,
}

/// A view of a past moment can be read at any time. In the present, a read that spans rows goes
/// through [`crate::Database::read`], so that it does not meet half of a transaction.
#[derive(Clone)]
pub struct View {
    pub tables: Tables,
    /// A branch, and then the branches that it came from.
    pub layers: Arc<[Layer]>,
    /// Whether it also has what is below folders whose history is off.
    pub is_whole: bool,
    /// Set if its moment is gone, and all that is left is this inode and the folders above it.
    pub only: Option<Ino>,
    /// That of its own branch. The older layers end at moments that were whole before it was made.
    pub(crate) latch: Arc<Latch>,
    /// Whether it is the view of the large transaction that is being written.
    sees_staged: bool,
}

/// A stored value: when it was born, and then its payload. With no payload, it hides the row of an
/// older layer.
pub fn split_born(value: &Bytes) -> Result<(Seq, Bytes)> {
    let born: Seq = decode(value)?;
    Ok((
        born,
        value.slice((born.0.max(1).ilog2() / 7 + 1) as usize..),
    ))
}

/// The reverse of [`split_born`].
pub(crate) fn born_at(born: Seq, payload: &[u8]) -> Bytes {
    let mut value = annal_log::codec::encode_onto(&born, Vec::with_capacity(payload.len() + 10));
    value.extend_from_slice(payload);
    value.into_boxed_slice().into()
}

impl View {
    pub fn new(tables: &Tables, layers: Arc<[Layer]>) -> Self {
        let latch = tables.latch(layers[0].branch);
        Self {
            tables: tables.clone(),
            layers,
            is_whole: true,
            only: None,
            latch,
            sees_staged: false,
        }
    }

    pub fn main(tables: &Tables) -> Self {
        Self::new(
            tables,
            Arc::new([Layer {
                branch: MAIN,
                until: NOW,
            }]),
        )
    }

    /// The same, with the rows of the branch's large transaction so far.
    pub fn with_staged(&self) -> Self {
        Self {
            sees_staged: true,
            ..self.clone()
        }
    }

    pub fn with_wholeness(&self, is_whole: bool) -> Self {
        Self {
            is_whole,
            ..self.clone()
        }
    }

    /// The same, for reading under a lock. See [`crate::Database::retry_locally`].
    pub fn local(&self) -> Self {
        Self {
            tables: self.tables.local(),
            ..self.clone()
        }
    }

    /// The number of the large transaction that has been begun on its branch, and is neither shown
    /// nor taken back.
    pub fn staged(&self) -> Option<Seq> {
        let ceiling = self.latch.ceiling();
        (ceiling != NOW).then(|| ceiling + 1)
    }

    /// The layers as they are to be read just now.
    pub fn capped(&self) -> impl DoubleEndedIterator<Item = Layer> {
        let ceiling = if self.sees_staged {
            NOW
        } else {
            self.latch.ceiling()
        };
        self.layers.iter().map(move |layer| Layer {
            until: layer.until.min(ceiling),
            ..*layer
        })
    }

    /// The layer whose timeline its moment is on. Before a branch was made, that is its parent's.
    pub fn top(&self) -> Layer {
        *self
            .layers
            .iter()
            .rfind(|layer| layer.until == self.until())
            .expect("the first is one")
    }

    /// The branch whose transaction at this number it would see.
    pub fn branch_at(&self, seq: Seq) -> Option<BranchId> {
        let layer = self.layers.iter().rfind(|layer| layer.until >= seq)?;
        Some(layer.branch)
    }

    pub fn branch(&self) -> BranchId {
        self.layers[0].branch
    }

    pub fn until(&self) -> Seq {
        self.layers[0].until
    }

    /// The same branch at an earlier moment.
    pub fn at(&self, seq: Seq) -> Self {
        let older = self.layers[1..].iter().map(|layer| Layer {
            until: layer.until.min(seq),
            ..*layer
        });
        Self {
            tables: self.tables.clone(),
            layers: [Layer {
                until: seq,
                ..self.layers[0]
            }]
            .into_iter()
            .chain(older)
            .collect(),
            is_whole: self.is_whole && seq == self.until(),
            only: self.only.filter(|_| seq == self.until()),
            latch: self.latch.clone(),
            sees_staged: false,
        }
    }

    /// A row's birth and payload.
    pub fn get(&self, key: RowKey) -> Result<Option<(Seq, Bytes)>> {
        self.get_below(0, key)
    }

    /// Leaves out the first `skipped` layers.
    pub fn get_below(&self, skipped: usize, mut key: RowKey) -> Result<Option<(Seq, Bytes)>> {
        require_wanted()?;
        for layer in self.capped().skip(skipped) {
            if !self.may_have(layer, &key) {
                continue;
            }
            key = key.on(layer.branch);
            if let Some(row) = self.get_in(layer, &key)? {
                return Ok(Some(row).filter(|(_, payload)| !payload.is_empty()));
            }
        }
        Ok(None)
    }

    fn may_have(&self, layer: Layer, key: &[u8]) -> bool {
        layer.branch == self.branch() || self.tables.may_have(layer, key)
    }

    fn get_in(&self, layer: Layer, key: &RowKey) -> Result<Option<(Seq, Bytes)>> {
        let seen = |value: Option<Bytes>| {
            Ok(value
                .as_ref()
                .map(split_born)
                .transpose()?
                .filter(|(born, _)| *born <= layer.until))
        };
        match seen(self.tables.present.get(key)?)? {
            None if layer.until != NOW => {
                seen(self.died_after(key, layer.until)?.map(|(_, value)| value))
            }
            row => Ok(row),
        }
    }

    /// The first version of a row that died after `seq`, with when it did.
    fn died_after(&self, key: &RowKey, seq: Seq) -> Result<Option<(Seq, Bytes)>> {
        let row = self
            .tables
            .history
            .scan_family(&key.clone().number(seq + 1))
            .next()
            .transpose()?;
        Ok(row.map(|row| (RowKey(row.key).pop_seq(), row.value)))
    }

    /// When a row was deleted; `None` if it exists, or if no history of it is left.
    pub fn death(&self, mut key: RowKey) -> Result<Option<Seq>> {
        for layer in self.capped() {
            key = key.on(layer.branch);
            if let Some((born, payload)) = self.get_in(layer, &key)? {
                return Ok(payload.is_empty().then_some(born));
            }
            // Scans run forwards only, so this gallops to the last version.
            let mut last = Seq::ZERO;
            let mut stride = 0;
            loop {
                match self.died_after(&key, last.saturating_add(stride).min(NOW - 1))? {
                    Some((died, _)) if died <= layer.until => {
                        last = died;
                        stride = stride * 2 + 1;
                    }
                    _ if stride == 0 => break,
                    _ => stride /= 4,
                }
            }
            if last > Seq::ZERO {
                return Ok(Some(last));
            }
        }
        Ok(None)
    }

    /// The rows from `from` that share its first `prefix_bytes`, as keys and payloads.
    pub fn scan(
        &self,
        from: RowKey,
        prefix_bytes: usize,
    ) -> impl Iterator<Item = Result<(RowKey, Bytes)>> + use<> {
        let to = RowKey(annal_index::after_prefix(&from[..prefix_bytes]));
        self.scan_to(from, to, prefix_bytes)
    }

    /// The same, up to but not including `to`. Rows that it does not see cost time too, so the end
    /// should be tight.
    pub fn scan_to(
        &self,
        from: RowKey,
        to: RowKey,
        prefix_bytes: usize,
    ) -> impl Iterator<Item = Result<(RowKey, Bytes)>> + use<> {
        let layer = |layer: Layer| {
            LayerScan::new(
                &self.tables,
                layer.until,
                from.clone().on(layer.branch),
                to.clone().on(layer.branch),
            )
            .peekable()
        };
        let mut layers: Vec<Peekable<LayerScan>> = self
            .capped()
            .filter(|layer| self.may_have(*layer, &from[..prefix_bytes]))
            .map(layer)
            .collect();
        std::iter::from_fn(move || {
            loop {
                // An error sorts first, and the newest layer wins a tie.
                let heads = layers.iter_mut().enumerate().filter_map(|(at, layer)| {
                    Some((layer.peek()?.as_ref().ok().map(|(key, _)| key), at))
                });
                let first = heads.min()?.1;
                let (key, payload) = match layers[first].next()? {
                    Ok(row) => row,
                    Err(error) => return Some(Err(error)),
                };
                for older in &mut layers[first + 1..] {
                    older.next_if(|row| row.as_ref().is_ok_and(|(other, _)| *other == key));
                }
                if !payload.is_empty() {
                    return Some(Ok((key, payload)));
                }
            }
        })
    }
}
