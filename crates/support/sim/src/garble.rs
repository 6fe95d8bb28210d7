//! Small changes that leave bytes nearly making sense.

use crate::Rng;

/// Numbers are varints, so a run of high bytes makes a huge one.
pub fn garble(rng: &Rng, bytes: &mut Vec<u8>) {
    garble_once(rng, bytes);
    while rng.is_steered() {
        garble_once(rng, bytes);
    }
}

fn garble_once(rng: &Rng, bytes: &mut Vec<u8>) {
    let at = rng.below(bytes.len().min(rng.pick(&[8, 64, usize::MAX])).max(1));
    let new = match rng.below(4) {
        0 => vec![rng.below(256) as u8],
        1 => vec![rng.below(20) as u8],
        2 => [
            vec![0xff; rng.pick(&[1, 4, 5, 8, 9])],
            vec![rng.pick(&[1, 0x0f, 0x7f])],
        ]
        .concat(),
        _ => Vec::new(),
    };
    bytes.splice(at..bytes.len().min(at + rng.pick(&[1, 1, 1, 0, 2])), new);
}
