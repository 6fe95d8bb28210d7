//! For each character, the set of a pattern's positions that take it.

use crate::pattern::Class;
use crate::text::Symbol;

pub(crate) struct Alphabet {
    /// Characters from one of these up to the next are alike to the pattern, and share a row.
    starts: Vec<Symbol>,
    ascii_rows: [u8; 128],
    sets: Vec<u64>,
}

impl Alphabet {
    /// A set takes `words` words.
    pub fn new(classes: &[(usize, &Class)], words: usize) -> Self {
        let edges = classes
            .iter()
            .flat_map(|(_, class)| class.iter().flat_map(|(first, last)| [*first, last + 1]));
        let mut starts: Vec<Symbol> = edges.chain([0]).collect();
        starts.sort_unstable();
        starts.dedup();
        let row = |symbol| Self::row(&starts, symbol);
        let mut sets = vec![0; starts.len() * words];
        for (position, class) in classes {
            for row in class
                .iter()
                .flat_map(|(first, last)| row(*first)..=row(*last))
            {
                sets[row * words + position / 64] |= 1 << (position % 64);
            }
        }
        Self {
            ascii_rows: std::array::from_fn(|symbol| row(symbol as Symbol) as u8),
            starts,
            sets,
        }
    }

    fn row(starts: &[Symbol], symbol: Symbol) -> usize {
        starts.partition_point(|start| *start <= symbol) - 1
    }

    #[inline]
    pub fn set<const WORDS: usize>(&self, symbol: Symbol) -> &[u64; WORDS] {
        let row = self
            .ascii_rows
            .get(symbol as usize)
            .map_or_else(|| Self::row(&self.starts, symbol), |row| (*row).into());
        &self.sets.as_chunks().0[row]
    }
}
