//! A filter for pieces that have classes or errors, which is bit-parallel along the text and not
//! along the pattern.
//!
//! A word has one bit for each of 64 bytes, and a vector has several words. Words overlap by the
//! longest match of a piece, so that none needs a carry from its neighbour. Every byte beyond ASCII
//! raises an alarm.

use crate::lanes::{self, LANES, Lanes, Work};
use crate::pattern::Class;
use crate::plan::{Means, Piece};

const BATCH_BYTES: usize = 64 * LANES;
const MAX_CLASSES: usize = 128;

pub(crate) const MEANS: Means = Means {
    max_edits: 16,
    max_budget: 3,
    max_classes: 12,
    takes: |class| class.first().is_some_and(|(first, _)| *first < 0x80),
    cost: |classes, budget| 0.02 + (classes.len() * (2 * budget + 1)) as f64 * 0.002,
};

pub(crate) struct Sieve {
    /// For each class, the high halves of its bytes, each with a bit for each low half.
    classes: Vec<Vec<(u8, u16)>>,
    /// The numbers of each one's classes, and its budget.
    pieces: Vec<(Vec<u8>, usize)>,
    overlap: usize,
}

struct Scan<'a> {
    sieve: &'a Sieve,
    text: &'a [u8],
    alarms: &'a mut Vec<u64>,
}

fn halves(class: &Class) -> Vec<(u8, u16)> {
    let mut lows = [0; 8];
    for byte in class
        .iter()
        .flat_map(|(first, last)| *first..0x80.min(last + 1))
    {
        lows[byte as usize / 16] |= 1 << (byte % 16);
    }
    (0..).zip(lows).filter(|(_, lows)| *lows != 0).collect()
}

/// For each value of some bits, the bytes that have it.
#[inline(always)]
fn decode<L: Lanes, const VALUES: usize>(planes: &[[u64; LANES]]) -> [L; VALUES] {
    let mut values = [L::of([u64::MAX; LANES]); VALUES];
    for (bit, plane) in planes.iter().enumerate() {
        for value in 0..1 << bit {
            values[value | 1 << bit] = values[value].and(L::of(*plane));
            values[value] = values[value].without(L::of(*plane));
        }
    }
    values
}

/// The bytes at which a piece ends, within `LEVELS - 1` edits.
#[inline(always)]
fn ends_of<L: Lanes, const LEVELS: usize>(piece: &[u8], members: &[L; MAX_CLASSES]) -> L {
    let mut ends = [L::of([u64::MAX; LANES]); LEVELS];
    for class in piece {
        let member = members[usize::from(*class) % MAX_CLASSES];
        let before = ends;
        ends[0] = before[0].shifted().and(member);
        for level in 1..LEVELS {
            let edited = before[level - 1]
                .or(ends[level - 1])
                .shifted()
                .or(before[level - 1]);
            ends[level] = before[level].shifted().and(member).or(edited);
        }
    }
    ends[LEVELS - 1]
}

impl Sieve {
    pub fn new(pieces: &[Piece]) -> Option<Self> {
        let mut classes = Vec::new();
        let mut numbered = Vec::new();
        for piece in pieces {
            let mut number = |class| {
                let known = classes
                    .iter()
                    .position(|known| *known == class)
                    .unwrap_or(classes.len());
                if known == classes.len() {
                    classes.push(class);
                }
                (known < MAX_CLASSES).then_some(known as u8)
            };
            numbered.push((
                piece
                    .classes
                    .iter()
                    .map(halves)
                    .map(&mut number)
                    .collect::<Option<_>>()?,
                piece.budget,
            ));
        }
        let overlap = pieces
            .iter()
            .map(|piece| piece.classes.len() + piece.budget)
            .max()?;
        Some(Self {
            classes,
            pieces: numbered,
            overlap,
        })
    }

    /// Sets a bit for each byte where a piece may end, with [`Self::stride`] bytes in each word.
    pub fn scan(&self, text: &[u8]) -> Vec<u64> {
        let mut alarms = Vec::with_capacity(text.len() / self.stride() + 2 * LANES);
        lanes::paths().next().expect("one is portable")(Scan {
            sieve: self,
            text,
            alarms: &mut alarms,
        });
        alarms
    }

    pub fn stride(&self) -> usize {
        64 - self.overlap
    }
}

impl Work for Scan<'_> {
    #[inline(always)]
    fn run<L: Lanes>(self) {
        let Self {
            sieve,
            text,
            alarms,
        } = self;
        let nothing = L::of([0; LANES]);
        let stride = sieve.stride();
        let mut members = [nothing; MAX_CLASSES];
        let mut padded = [0; BATCH_BYTES];
        for start in (0..text.len()).step_by(stride * LANES) {
            let whole = start
                .checked_sub(sieve.overlap)
                .and_then(|from| text[from..].first_chunk());
            let batch: &[u8; BATCH_BYTES] = whole.unwrap_or_else(|| {
                let lack = sieve.overlap.saturating_sub(start);
                let from = start.saturating_sub(sieve.overlap);
                padded = std::array::from_fn(|at| {
                    *at.checked_sub(lack)
                        .and_then(|at| text.get(from + at))
                        .unwrap_or(&0)
                });
                &padded
            });
            let mut planes = [[0; LANES]; 8];
            for lane in 0..LANES {
                let words = L::planes(
                    batch[lane * stride..]
                        .first_chunk()
                        .expect("a stride is less than a word"),
                );
                for (plane, word) in planes.iter_mut().zip(words) {
                    plane[lane] = word;
                }
            }
            // Memory turns words into vectors faster than shuffles do.
            let planes = std::hint::black_box(&planes);
            let lows = decode::<L, 16>(&planes[..4]);
            let highs = decode::<L, 8>(&planes[4..7]);
            for (member, class) in members.iter_mut().zip(&sieve.classes) {
                let mut all = nothing;
                for (high, mut wanted) in class.iter().copied() {
                    let mut low = nothing;
                    while wanted != 0 {
                        low = low.or(lows[wanted.trailing_zeros() as usize]);
                        wanted = wanted & (wanted - 1);
                    }
                    all = all.or(low.and(highs[usize::from(high) % 8]));
                }
                *member = all;
            }
            let mut found = L::of(planes[7]);
            for (piece, budget) in &sieve.pieces {
                found = found.or(match budget {
                    0 => ends_of::<L, 1>(piece, &members),
                    1 => ends_of::<L, 2>(piece, &members),
                    2 => ends_of::<L, 3>(piece, &members),
                    _ => ends_of::<L, 4>(piece, &members),
                });
            }
            alarms.extend(found.words().map(|word| word >> sieve.overlap));
        }
    }
}

#[test]
fn every_path_raises_the_same_alarms() {
    let rng = &mut fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let class = |rng: &mut fastrand::Rng| Class::from([(rng.u32(96..99), rng.u32(99..101))]);
        let piece = Piece {
            classes: (0..rng.usize(4..=12)).map(|_| class(rng)).collect(),
            budget: rng.usize(..4),
        };
        let text: Vec<u8> = (0..rng.usize(..3000))
            .map(|_| {
                if rng.bool() {
                    rng.u8(96..104)
                } else {
                    rng.u8(..140)
                }
            })
            .collect();
        let sieve = &Sieve::new(&[piece]).unwrap();
        for path in 0..lanes::paths::<Scan>().count() {
            let mut alarms = Vec::new();
            lanes::paths().nth(path).unwrap()(Scan {
                sieve,
                text: &text,
                alarms: &mut alarms,
            });
            assert_eq!(alarms, sieve.scan(&text));
        }
    }
}
