//! A filter for pieces that have classes or errors, which is bit-parallel along the text and not along the pattern.
//!
//! A word has one bit for each of 64 bytes, and a vector has several words. Words overlap by the longest match of a
//! piece, so that none needs a carry from its neighbour. Every byte beyond ASCII raises an alarm.

use crate::pattern::Class;
use crate::plan::{Means, Piece};

const LANES: usize = 8;
const BATCH_BYTES: usize = 64 * LANES;
const MAX_CLASSES: usize = 128;

type Lanes = [u64; LANES];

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
    scan: Scan,
}

type Scan = fn(&Sieve, &[u8], &mut Vec<u64>);

fn halves(class: &Class) -> Vec<(u8, u16)> {
    let mut lows = [0; 8];
    class
        .iter()
        .flat_map(|(first, last)| *first..0x80.min(last + 1))
        .for_each(|byte| lows[byte as usize / 16] |= 1 << (byte % 16));
    (0..).zip(lows).filter(|(_, lows)| *lows != 0).collect()
}

#[inline(always)]
fn each(lane: impl FnMut(usize) -> u64) -> Lanes {
    std::array::from_fn(lane)
}

/// For each value of some bits, the bytes that have it.
#[inline(always)]
fn decode<const VALUES: usize>(planes: &[Lanes]) -> [Lanes; VALUES] {
    let mut values = [[u64::MAX; LANES]; VALUES];
    for (bit, plane) in planes.iter().enumerate() {
        for value in 0..1 << bit {
            let known = values[value];
            (values[value], values[value | 1 << bit]) =
                (each(|lane| known[lane] & !plane[lane]), each(|lane| known[lane] & plane[lane]));
        }
    }
    values
}

/// The bytes at which a piece ends, within `LEVELS - 1` edits.
#[inline(always)]
fn ends_of<const LEVELS: usize>(piece: &[u8], members: &[Lanes; MAX_CLASSES]) -> Lanes {
    let mut ends = [[u64::MAX; LANES]; LEVELS];
    for class in piece {
        let (member, before) = (&members[usize::from(*class) % MAX_CLASSES], ends);
        for level in 0..LEVELS {
            let edited = |lane: usize| (before[level - 1][lane] | ends[level - 1][lane]) << 1 | before[level - 1][lane];
            ends[level] =
                each(|lane| before[level][lane] << 1 & member[lane] | if level > 0 { edited(lane) } else { 0 });
        }
    }
    ends[LEVELS - 1]
}

impl Sieve {
    pub fn new(pieces: &[Piece]) -> Option<Self> {
        let (mut classes, mut numbered) = (Vec::new(), Vec::new());
        for piece in pieces {
            let mut number = |class| {
                let known = classes.iter().position(|known| *known == class).unwrap_or(classes.len());
                classes.extend((known == classes.len()).then_some(class));
                (known < MAX_CLASSES).then_some(known as u8)
            };
            numbered.push((piece.classes.iter().map(halves).map(&mut number).collect::<Option<_>>()?, piece.budget));
        }
        let overlap = pieces.iter().map(|piece| piece.classes.len() + piece.budget).max()?;
        Some(Self { classes, pieces: numbered, overlap, scan: paths()[0] })
    }

    /// Sets a bit for each byte where a piece may end, with [`Self::stride`] bytes in each word.
    pub fn scan(&self, text: &[u8]) -> Vec<u64> {
        let mut alarms = Vec::with_capacity(text.len() / self.stride() + 2 * LANES);
        (self.scan)(self, text, &mut alarms);
        alarms
    }

    pub fn stride(&self) -> usize {
        64 - self.overlap
    }

    /// `planes_of` gives a word for each bit of a byte.
    #[inline(always)]
    fn scan_with(&self, text: &[u8], alarms: &mut Vec<u64>, planes_of: impl Fn(&[u8; 64]) -> [u64; 8]) {
        let (stride, mut members, mut padded) = (self.stride(), [[0; LANES]; MAX_CLASSES], [0; BATCH_BYTES]);
        for start in (0..text.len()).step_by(stride * LANES) {
            let whole = start.checked_sub(self.overlap).and_then(|from| text[from..].first_chunk());
            let batch: &[u8; BATCH_BYTES] = whole.unwrap_or_else(|| {
                let (lack, from) = (self.overlap.saturating_sub(start), start.saturating_sub(self.overlap));
                padded =
                    std::array::from_fn(|at| *at.checked_sub(lack).and_then(|at| text.get(from + at)).unwrap_or(&0));
                &padded
            });
            let mut planes = [[0; LANES]; 8];
            for lane in 0..LANES {
                let words = planes_of(batch[lane * stride..].first_chunk().expect("a stride is less than a word"));
                planes.iter_mut().zip(words).for_each(|(plane, word)| plane[lane] = word);
            }
            let (lows, highs) = (decode::<16>(&planes[..4]), decode::<8>(&planes[4..7]));
            for (member, class) in members.iter_mut().zip(&self.classes) {
                let mut all = [0; LANES];
                for (high, mut wanted) in class.iter().copied() {
                    let mut low = [0; LANES];
                    while wanted != 0 {
                        let one = &lows[wanted.trailing_zeros() as usize];
                        (low, wanted) = (each(|lane| low[lane] | one[lane]), wanted & (wanted - 1));
                    }
                    all = each(|lane| all[lane] | low[lane] & highs[usize::from(high) % 8][lane]);
                }
                *member = all;
            }
            let mut found = planes[7];
            for (piece, budget) in &self.pieces {
                let ends = match budget {
                    0 => ends_of::<1>(piece, &members),
                    1 => ends_of::<2>(piece, &members),
                    2 => ends_of::<3>(piece, &members),
                    _ => ends_of::<4>(piece, &members),
                };
                found = each(|lane| found[lane] | ends[lane]);
            }
            alarms.extend(each(|lane| found[lane] >> self.overlap));
        }
    }
}

fn scan_portably(sieve: &Sieve, text: &[u8], alarms: &mut Vec<u64>) {
    // The product has the lowest bit of each byte in its highest byte.
    let gather = |word: u64| (word & 0x0101_0101_0101_0101).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    sieve.scan_with(text, alarms, |bytes| {
        let words = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        std::array::from_fn(|bit| words.clone().rfold(0, |plane, word| plane << 8 | gather(word >> bit)))
    });
}

/// The ways to scan that this processor has, fastest first.
fn paths() -> Vec<Scan> {
    #[cfg(target_arch = "x86_64")]
    let vectorised = x86::paths();
    #[cfg(not(target_arch = "x86_64"))]
    let vectorised = [];
    vectorised.into_iter().chain([scan_portably as Scan]).collect()
}

#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code)]
mod x86 {
    use std::arch::x86_64::*;

    use super::{Scan, Sieve};

    pub fn paths() -> Vec<Scan> {
        // SAFETY: each is offered only if the processor has the instructions that it was compiled for.
        let paths: [(bool, Scan); 2] = [
            (is_x86_feature_detected!("avx512bw"), |sieve, text, alarms| unsafe { avx512(sieve, text, alarms) }),
            (is_x86_feature_detected!("avx2"), |sieve, text, alarms| unsafe { avx2(sieve, text, alarms) }),
        ];
        paths.into_iter().filter_map(|(is_there, scan)| is_there.then_some(scan)).collect()
    }

    #[target_feature(enable = "avx512bw")]
    fn avx512(sieve: &Sieve, text: &[u8], alarms: &mut Vec<u64>) {
        sieve.scan_with(text, alarms, |bytes| {
            // SAFETY: it reads the 64 bytes, and needs no alignment.
            let (vector, mut planes) = (unsafe { _mm512_loadu_si512(bytes.as_ptr().cast()) }, [0; 8]);
            for (bit, plane) in planes.iter_mut().enumerate() {
                *plane = _mm512_test_epi8_mask(vector, _mm512_set1_epi8(1 << bit));
            }
            planes
        });
    }

    #[target_feature(enable = "avx2")]
    fn avx2(sieve: &Sieve, text: &[u8], alarms: &mut Vec<u64>) {
        sieve.scan_with(text, alarms, |bytes| {
            let mut planes = [0; 8];
            for (half, shift) in bytes.as_chunks::<32>().0.iter().zip([0, 32]) {
                // SAFETY: it reads the 32 bytes, and needs no alignment.
                let mut vector = unsafe { _mm256_loadu_si256(half.as_ptr().cast()) };
                for plane in planes.iter_mut().rev() {
                    *plane |= u64::from(_mm256_movemask_epi8(vector) as u32) << shift;
                    vector = _mm256_add_epi8(vector, vector);
                }
            }
            planes
        });
    }
}

#[test]
fn every_path_raises_the_same_alarms() {
    let rng = &mut fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let class = |rng: &mut fastrand::Rng| Class::from([(rng.u32(96..99), rng.u32(99..101))]);
        let piece = Piece { classes: (0..rng.usize(4..=12)).map(|_| class(rng)).collect(), budget: rng.usize(..4) };
        let text: Vec<u8> =
            (0..rng.usize(..3000)).map(|_| if rng.bool() { rng.u8(96..104) } else { rng.u8(..140) }).collect();
        let portable = Sieve { scan: scan_portably, ..Sieve::new(std::slice::from_ref(&piece)).unwrap() };
        for scan in paths() {
            assert_eq!(
                Sieve { scan, ..Sieve::new(std::slice::from_ref(&piece)).unwrap() }.scan(&text),
                portable.scan(&text)
            );
        }
    }
}
