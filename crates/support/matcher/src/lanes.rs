//! Eight words as one vector, for each kind of processor. Compilers do not reliably find that out
//! by themselves.

pub(crate) const LANES: usize = 8;

pub(crate) trait Lanes: Copy {
    fn of(words: [u64; LANES]) -> Self;
    fn words(self) -> [u64; LANES];
    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn without(self, other: Self) -> Self;
    /// Each word's bits move up by one.
    fn shifted(self) -> Self;
    /// A word for each bit of a byte, with a bit for each of the bytes.
    fn planes(bytes: &[u8; 64]) -> [u64; 8];
}

/// Work that can be done with any of them. It must be inlined, to be compiled for their
/// instructions.
pub(crate) trait Work {
    fn run<L: Lanes>(self);
}

impl Lanes for [u64; LANES] {
    fn of(words: Self) -> Self {
        words
    }

    fn words(self) -> Self {
        self
    }

    fn and(self, other: Self) -> Self {
        std::array::from_fn(|lane| self[lane] & other[lane])
    }

    fn or(self, other: Self) -> Self {
        std::array::from_fn(|lane| self[lane] | other[lane])
    }

    fn without(self, other: Self) -> Self {
        std::array::from_fn(|lane| self[lane] & !other[lane])
    }

    fn shifted(self) -> Self {
        self.map(|word| word << 1)
    }

    fn planes(bytes: &[u8; 64]) -> [u64; 8] {
        // The product has the lowest bit of each byte in its highest byte.
        let gather =
            |word: u64| (word & 0x0101_0101_0101_0101).wrapping_mul(0x0102_0408_1020_4080) >> 56;
        let words = bytes
            .as_chunks()
            .0
            .iter()
            .map(|word| u64::from_le_bytes(*word));
        std::array::from_fn(|bit| {
            words
                .clone()
                .rfold(0, |plane, word| plane << 8 | gather(word >> bit))
        })
    }
}

/// The ways to do some work that this processor has, fastest first.
pub(crate) fn paths<W: Work>() -> impl Iterator<Item = fn(W)> {
    #[cfg(target_arch = "x86_64")]
    let vectorised = x86::paths();
    #[cfg(not(target_arch = "x86_64"))]
    let vectorised = [None];
    vectorised
        .into_iter()
        .flatten()
        .chain([W::run::<[u64; LANES]> as fn(W)])
}

#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code)]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{LANES, Lanes, Work};

    pub fn paths<W: Work>() -> [Option<fn(W)>; 2] {
        #[target_feature(enable = "avx512bw")]
        fn avx512(work: impl Work) {
            work.run::<Avx512>()
        }

        #[target_feature(enable = "avx2")]
        fn avx2(work: impl Work) {
            work.run::<Avx2>()
        }

        // SAFETY: each is offered only if the processor has the instructions that it was compiled
        // for.
        let [avx512, avx2]: [fn(W); 2] =
            [|work| unsafe { avx512(work) }, |work| unsafe { avx2(work) }];
        [
            is_x86_feature_detected!("avx512bw").then_some(avx512),
            is_x86_feature_detected!("avx2").then_some(avx2),
        ]
    }

    #[derive(Clone, Copy)]
    struct Avx512([__m512i; 1]);

    #[derive(Clone, Copy)]
    struct Avx2([__m256i; 2]);

    // SAFETY: the two types are named only in the functions above, so their instructions are there.
    // They, eight words and 64 bytes all have one size, and any bits are a value of each.
    macro_rules! lanes {
        ($type:ident, [$($part:tt),*], $and:ident, $or:ident, $and_not:ident, $add:ident, $add_bytes:ident, $top_bits:expr) => {
            impl Lanes for $type {
                #[inline(always)]
                fn of(words: [u64; LANES]) -> Self {
                    unsafe { transmute(words) }
                }

                #[inline(always)]
                fn words(self) -> [u64; LANES] {
                    unsafe { transmute(self) }
                }

                #[inline(always)]
                fn and(self, other: Self) -> Self {
                    Self(unsafe { [$($and(self.0[$part], other.0[$part])),*] })
                }

                #[inline(always)]
                fn or(self, other: Self) -> Self {
                    Self(unsafe { [$($or(self.0[$part], other.0[$part])),*] })
                }

                #[inline(always)]
                fn without(self, other: Self) -> Self {
                    Self(unsafe { [$($and_not(other.0[$part], self.0[$part])),*] })
                }

                #[inline(always)]
                fn shifted(self) -> Self {
                    Self(unsafe { [$($add(self.0[$part], self.0[$part])),*] })
                }

                #[inline(always)]
                fn planes(bytes: &[u8; 64]) -> [u64; 8] {
                    let (Self(mut parts), mut planes) = (unsafe { transmute::<[u8; 64], Self>(*bytes) }, [0; 8]);
                    for plane in planes.iter_mut().rev() {
                        *plane = unsafe { 0 $(| ($top_bits(parts[$part]) as u64 & u64::MAX >> (64 - 64 / parts.len())) << (32 * $part))* };
                        parts = unsafe { [$($add_bytes(parts[$part], parts[$part])),*] };
                    }
                    planes
                }
            }
        };
    }

    lanes!(
        Avx512,
        [0],
        _mm512_and_si512,
        _mm512_or_si512,
        _mm512_andnot_si512,
        _mm512_add_epi64,
        _mm512_add_epi8,
        _mm512_movepi8_mask
    );
    lanes!(
        Avx2,
        [0, 1],
        _mm256_and_si256,
        _mm256_or_si256,
        _mm256_andnot_si256,
        _mm256_add_epi64,
        _mm256_add_epi8,
        _mm256_movemask_epi8
    );
}
