//! Guessing a file's next reads from its last ones.

use std::ops::Range;

const FIRST_WINDOW_BYTES: u64 = 256 << 10;
/// The kernel's own readahead sends its requests a little out of order.
const SLACK_BYTES: u64 = 512 << 10;
const MAX_STRIDES: u64 = 16;
/// About what fetching costs for a small read, since chunks are fetched whole.
const CHUNK_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub(super) struct Pattern {
    last: Range<u64>,
    stride: i128,
    /// How many reads in a row have fitted the guess.
    hits: u32,
    /// For a sequential reader, how far fetching has got; for a strided one, how many strides it is
    /// ahead.
    ahead: u64,
    is_sequential: bool,
}

impl Pattern {
    /// For a read of a file's start, which says nothing about a second.
    pub fn restart(&mut self, bytes: u64) -> Vec<Range<u64>> {
        *self = Self {
            last: 0..bytes,
            is_sequential: true,
            ..Self::default()
        };
        Vec::new()
    }

    /// Takes a read, and returns what to fetch that has not been asked for yet. The window doubles
    /// with each hit.
    pub fn follow(&mut self, read: Range<u64>, max_bytes: u64) -> Vec<Range<u64>> {
        let stride = i128::from(read.start) - i128::from(self.last.start);
        let bytes = read.end - read.start;
        let is_near = self.is_sequential
            && self.hits > 1
            && stride != self.stride
            && read.start.abs_diff(self.last.end) <= SLACK_BYTES;
        let is_sequential = read.start == self.last.end || is_near;
        let is_hit = is_sequential == self.is_sequential
            && (is_sequential || (stride == self.stride && stride != 0));
        (self.hits, self.ahead) = if is_hit {
            (self.hits + 1, self.ahead)
        } else {
            (0, 0)
        };
        self.last = read.clone();
        self.stride = stride;
        self.is_sequential = is_sequential;
        let Some(doublings) = self.hits.checked_sub(1).map(|hits| hits.min(16)) else {
            return Vec::new();
        };
        if is_sequential {
            let window = (FIRST_WINDOW_BYTES << doublings).min(max_bytes);
            // Waiting until half is used up makes the fetches large.
            let wanted = (self.ahead < read.end + window / 2)
                .then(|| self.ahead.max(read.end)..read.end + window);
            return wanted
                .inspect(|wanted| self.ahead = wanted.end)
                .into_iter()
                .collect();
        }
        let strides = (2 << doublings)
            .min(MAX_STRIDES)
            .min(max_bytes / bytes.max(CHUNK_BYTES));
        let starts = (self.ahead.max(1)..=strides)
            .map(|count| i128::from(read.start) + stride * i128::from(count));
        self.ahead = strides;
        starts
            .filter_map(|start| Some(i64::try_from(start).ok().filter(|start| *start >= 0)? as u64))
            .map(|start| start..start + bytes)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: u64 = 4096;

    /// How many of the reads had been fetched, and how many bytes were.
    fn follow(starts: impl Iterator<Item = u64>) -> (usize, u64) {
        let mut pattern = Pattern::default();
        let mut fetched = Vec::<Range<u64>>::new();
        let mut hits = 0;
        for start in starts {
            hits += usize::from(
                fetched
                    .iter()
                    .any(|range| range.start <= start && start + PAGE <= range.end),
            );
            fetched.extend(pattern.follow(start..start + PAGE, 4 << 20));
        }
        (
            hits,
            fetched.iter().map(|range| range.end - range.start).sum(),
        )
    }

    #[test]
    fn regular_reads_are_foreseen_once_and_random_ones_not_at_all() {
        let (hits, bytes) = follow((0..10_000).map(|page| page * PAGE));
        assert!(
            hits >= 9998 && bytes <= 10_000 * PAGE + (4 << 20),
            "{hits} {bytes}"
        );
        for starts in [(0..1000).collect::<Vec<u64>>(), (0..1000).rev().collect()] {
            let (hits, bytes) = follow(starts.into_iter().map(|step| step * 300 * PAGE));
            assert!(hits >= 996 && bytes <= 1016 * PAGE, "{hits} {bytes}");
        }
        assert_eq!(
            follow((1..1000).map(|step: u64| step.pow(3) % 999_983 * PAGE)),
            (0, 0)
        );
    }
}
