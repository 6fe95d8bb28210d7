//! What a pass over all rows has already followed into the streams.
//!
//! Each version of a log holds all of the one before. To follow each from its start would take
//! quadratic time.

use std::collections::HashMap;
use std::hash::Hash;
use std::ops::Range;

const RANGES_REMEMBERED: usize = 10_000;

/// It may forget. A `Key` names a stream, and for whom it was visited if that matters.
pub struct Visited<Key>(HashMap<Key, Range<u64>>);

impl<Key: Eq + Hash> Visited<Key> {
    pub fn new() -> Self {
        Self(HashMap::new())
    }

    /// Calls `visit` with the parts of a range for which it has not succeeded before.
    pub fn visit_rest<E>(
        &mut self,
        key: Key,
        (offset, bytes): (u64, u64),
        visit: impl FnMut(Range<u64>) -> Result<(), E>,
    ) -> Result<(), E> {
        let end = offset + bytes;
        let known = self
            .0
            .get(&key)
            .filter(|known| known.start <= end && offset <= known.end);
        let known = known.cloned().unwrap_or(end..end);
        [offset..known.start, known.end..end]
            .into_iter()
            .filter(|rest| !rest.is_empty())
            .try_for_each(visit)?;
        if self.0.len() >= RANGES_REMEMBERED {
            self.0.clear();
        }
        self.0
            .insert(key, offset.min(known.start)..end.max(known.end));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_new_is_visited() {
        let mut visited = Visited::new();
        for (key, offset, bytes, succeeds, expected) in [
            ('a', 10, 5, true, &[(10, 15)][..]),
            ('a', 10, 9, false, &[(15, 19)]),
            ('a', 10, 9, true, &[(15, 19)]),
            ('a', 12, 2, true, &[]),
            ('b', 12, 2, true, &[(12, 14)]),
            ('a', 5, 20, true, &[(5, 10), (19, 25)]),
            ('a', 30, 5, true, &[(30, 35)]),
            ('a', 25, 7, true, &[(25, 30)]),
        ] {
            let mut seen = Vec::new();
            let result = visited.visit_rest(key, (offset, bytes), |range| {
                seen.push((range.start, range.end));
                if succeeds { Ok(()) } else { Err(()) }
            });
            assert_eq!((&seen[..], result.is_ok()), (expected, succeeds));
        }
    }
}
