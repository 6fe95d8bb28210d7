//! A Bloom filter that answers from one cache line.

const LINE_BYTES: usize = 64;
const BITS_PER_KEY: usize = 12;
const PROBES: u32 = 7;

pub(crate) fn hash(key: &[u8], suffix_bytes: usize) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&key[..key.len().saturating_sub(suffix_bytes)])
}

pub(crate) fn build(hashes: &[u64]) -> Vec<u8> {
    let mut filter = vec![0; (hashes.len() * BITS_PER_KEY).div_ceil(8 * LINE_BYTES) * LINE_BYTES];
    for hash in hashes {
        for (byte, mask) in probes(filter.len(), *hash) {
            filter[byte] |= mask;
        }
    }
    filter
}

pub(crate) fn may_hold(filter: &[u8], hash: u64) -> bool {
    probes(filter.len(), hash)
        .all(|(byte, mask)| filter.get(byte).is_none_or(|bits| bits & mask != 0))
}

fn probes(filter_bytes: usize, hash: u64) -> impl Iterator<Item = (usize, u8)> {
    let line = (((hash >> 32) * (filter_bytes / LINE_BYTES) as u64) >> 32) as usize;
    let bits = hash.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (0..PROBES).map(move |probe| {
        let bit = (bits >> (55 - 9 * probe)) as usize % 512;
        (line * LINE_BYTES + bit / 8, 1 << (bit % 8))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holds_what_was_added_and_little_else() {
        let hashes: Vec<u64> = (0..20_000u32)
            .map(|key| hash(&key.to_be_bytes(), 0))
            .collect();
        let (added, others) = hashes.split_at(10_000);
        let filter = build(added);
        assert!(added.iter().all(|hash| may_hold(&filter, *hash)));
        assert!(
            others
                .iter()
                .filter(|hash| may_hold(&filter, **hash))
                .count()
                < 100
        );
    }
}
