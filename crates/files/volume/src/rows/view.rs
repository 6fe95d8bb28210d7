//! The rows that one branch has at one moment.

use std::iter::Peekable;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use annal_index::Scan;
use annal_log::codec::decode;
use bytes::Bytes;

use super::{BranchId, MAIN, NOW, RowKey, Seq, Tables};
use crate::Result;
use crate::error::require_wanted;

/// After this many dead versions of one key, a seek is cheaper than stepping on.
const STEPS_BEFORE_SEEK: usize = 16;

/// A branch's own rows, up to a moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layer {
    pub branch: BranchId,
    pub until: Seq,
}

/// Read it with the volume's state locked, so that no row is caught between the two trees.
#[derive(Clone)]
pub(crate) struct View {
    pub tables: Tables,
    /// A branch, and then the branches that it came from.
    pub layers: Arc<[Layer]>,
    /// Whether it also has what is below folders whose history is off.
    pub is_whole: bool,
    /// Whether it is the view of the large transaction that is being written.
    pub sees_staged: bool,
}

/// A stored value: when it was born, and then its payload. With no payload, it hides the row of an older layer.
pub(crate) fn split_born(value: &Bytes) -> Result<(Seq, Bytes)> {
    let born: Seq = decode(value)?;
    Ok((born, value.slice((born.max(1).ilog2() / 7 + 1) as usize..)))
}

impl View {
    pub fn new(tables: &Tables, layers: Arc<[Layer]>) -> Self {
        Self { tables: tables.clone(), layers, is_whole: true, sees_staged: false }
    }

    pub fn main(tables: &Tables) -> Self {
        Self::new(tables, Arc::new([Layer { branch: MAIN, until: NOW }]))
    }

    /// The layers as they are to be read just now.
    pub fn capped(&self) -> impl DoubleEndedIterator<Item = Layer> {
        let ceiling = if self.sees_staged { NOW } else { self.tables.ceiling.load(Ordering::Acquire) };
        self.layers.iter().map(move |layer| Layer { until: layer.until.min(ceiling), ..*layer })
    }

    /// The layer whose timeline its moment is on. Before a branch was made, that is its parent's.
    pub fn top(&self) -> Layer {
        *self.layers.iter().rfind(|layer| layer.until == self.until()).expect("the first is one")
    }

    pub fn branch(&self) -> BranchId {
        self.layers[0].branch
    }

    pub fn until(&self) -> Seq {
        self.layers[0].until
    }

    /// The same branch at an earlier moment.
    pub fn at(&self, seq: Seq) -> Self {
        let older = self.layers[1..].iter().map(|layer| Layer { until: layer.until.min(seq), ..*layer });
        Self {
            tables: self.tables.clone(),
            layers: [Layer { until: seq, ..self.layers[0] }].into_iter().chain(older).collect(),
            is_whole: self.is_whole && seq == self.until(),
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
            Ok(value.as_ref().map(split_born).transpose()?.filter(|(born, _)| *born <= layer.until))
        };
        match seen(self.tables.present.get(key)?)? {
            None if layer.until != NOW => seen(self.died_after(key, layer.until)?.map(|(_, value)| value)),
            row => Ok(row),
        }
    }

    /// The first version of a row that died after `seq`, with when it did.
    fn died_after(&self, key: &RowKey, seq: Seq) -> Result<Option<(Seq, Bytes)>> {
        let row = self.tables.history.scan_family(&key.clone().number(seq + 1)).next().transpose()?;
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
            let (mut last, mut stride): (Seq, Seq) = (0, 0);
            loop {
                match self.died_after(&key, last.saturating_add(stride).min(NOW - 1))? {
                    Some((died, _)) if died <= layer.until => (last, stride) = (died, stride * 2 + 1),
                    _ if stride == 0 => break,
                    _ => stride /= 4,
                }
            }
            if last > 0 {
                return Ok(Some(last));
            }
        }
        Ok(None)
    }

    /// The rows from `from` that share its first `prefix_bytes`, as keys and payloads.
    pub fn scan(&self, from: RowKey, prefix_bytes: usize) -> impl Iterator<Item = Result<(RowKey, Bytes)>> + use<> {
        let layer =
            |layer: Layer| LayerScan::new(&self.tables, layer, from.clone().on(layer.branch), prefix_bytes).peekable();
        let mut layers: Vec<Peekable<LayerScan>> =
            self.capped().filter(|layer| self.may_have(*layer, &from[..prefix_bytes])).map(layer).collect();
        std::iter::from_fn(move || {
            loop {
                // An error sorts first, and the newest layer wins a tie.
                let heads = layers
                    .iter_mut()
                    .enumerate()
                    .filter_map(|(at, layer)| Some((layer.peek()?.as_ref().ok().map(|(key, _)| key), at)));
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

/// The rows that one layer sees. Their keys all name the main branch, so that layers compare.
struct LayerScan {
    tables: Tables,
    layer: Layer,
    prefix_bytes: usize,
    present: Peekable<Scan>,
    history: Option<Peekable<Scan>>,
}

impl LayerScan {
    fn new(tables: &Tables, layer: Layer, from: RowKey, prefix_bytes: usize) -> Self {
        let history = (layer.until != NOW)
            .then(|| tables.history.scan(&from, &annal_index::after_prefix(&from[..prefix_bytes])).peekable());
        Self {
            tables: tables.clone(),
            layer,
            prefix_bytes,
            present: tables.present.scan_prefix(&from, prefix_bytes).peekable(),
            history,
        }
    }

    /// Both trees advance together, so a short scan never runs far ahead through rows that it does not see.
    fn advance(&mut self) -> Result<Option<(RowKey, Bytes)>> {
        let until = self.layer.until;
        let (mut stepped_key, mut steps) = (None, 0);
        loop {
            require_wanted()?;
            let old = self
                .history
                .as_mut()
                .and_then(Peekable::peek)
                .map(|row| row.as_ref().map(|row| &row.key[..row.key.len().saturating_sub(8)]));
            let from_history = match (old, self.present.peek()) {
                (None, None) => return Ok(None),
                (Some(Ok(old)), Some(Ok(present))) => old < &present.key[..],
                (old, present) => old.is_some() && !matches!(present, Some(Err(_))),
            };
            let source = self.history.as_mut().filter(|_| from_history).unwrap_or(&mut self.present);
            let row = source.next().expect("it was peeked")?;
            let (mut key, (born, payload)) = (RowKey(row.key), split_born(&row.value)?);
            let died = if from_history { key.pop_seq() } else { NOW };
            if born <= until && (until < died || died == NOW) {
                return Ok(Some((key.on(MAIN), payload)));
            }
            steps = if stepped_key.as_ref() == Some(&key) { steps + 1 } else { 0 };
            if steps == STEPS_BEFORE_SEEK {
                let from = key.clone().number(if died <= until { until + 1 } else { NOW });
                self.history = Some(
                    self.tables.history.scan(&from, &annal_index::after_prefix(&from[..self.prefix_bytes])).peekable(),
                );
                steps = 0;
            }
            stepped_key = Some(key);
        }
    }
}

impl Iterator for LayerScan {
    type Item = Result<(RowKey, Bytes)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.advance().transpose()
    }
}
