//! Telling that what has replaced a file is that file made unreadable.
//!
//! Ciphertext does not compress, but neither does a photo. What sets it apart is that no program
//! knows its first bytes, and that it stands where something readable stood.

use annal_rows::{Database, Ino, Result, View};

/// Less than this cannot be told from noise.
pub const LEAST_BYTES: u64 = 64;
const SAMPLE_BYTES: usize = 4096;
/// How much of a file is looked up to see how well it was compressed.
const PACKED_BYTES: usize = 256 << 10;

/// A version of a file.
pub struct Content<'a> {
    pub view: &'a View,
    pub ino: Ino,
    pub size: u64,
}

impl Content<'_> {
    fn sample(&self, db: &Database, offset: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; SAMPLE_BYTES];
        let count = db.read_at(self.view, self.ino, offset, &mut bytes)?;
        bytes.truncate(count);
        Ok(bytes)
    }

    /// Whether its start was stored in less room than even base64 of noise takes. This reads none
    /// of it.
    fn has_compressed(&self, db: &Database) -> Result<bool> {
        let content = &db.engine.content;
        let mut plain = 0;
        let mut packed = 0;
        for placed in db
            .plan_read(self.view, self.ino, 0, PACKED_BYTES)?
            .extents
            .iter()
            .take(1)
        {
            let extent = placed.extent;
            content.visit_chunks(
                extent.stream,
                extent.offset..extent.offset + extent.bytes,
                &mut |chunk| {
                    if chunk.is_whole {
                        plain += chunk.part.len() as u64;
                        packed += content.packed_bytes(&chunk)?;
                    }
                    Ok(())
                },
            )?;
        }
        Ok(packed * 3 < plain * 2)
    }
}

pub fn is_ruined(db: &Database, old: &Content, new: &Content) -> Result<bool> {
    // A file of the same size may be ruined only in part, or by something too weak to be noise.
    let is_in_place = old.size == new.size;
    if new.size < LEAST_BYTES || (!is_in_place && new.has_compressed(db)?) {
        return Ok(false);
    }
    let new_start = new.sample(db, 0)?;
    if infer::get(&new_start).is_some() || (!is_in_place && !is_noise(&new_start)) {
        return Ok(false);
    }
    let old_start = old.sample(db, 0)?;
    if is_noise(&new_start) {
        return Ok(is_readable(&old_start));
    }
    if !is_text(&old_start) {
        return Ok(false);
    }
    if !is_text(&new_start) {
        return Ok(is_garbled(&new_start));
    }
    let middle = new.size / 2;
    Ok(middle > SAMPLE_BYTES as u64
        && is_random(&new.sample(db, middle)?)
        && is_text(&old.sample(db, middle)?))
}

/// The chance that two of the bytes are equal, as a multiple of that in noise.
fn repetition(bytes: &[u8]) -> f64 {
    let mut counts = [0u32; 256];
    for byte in bytes {
        counts[usize::from(*byte)] += 1;
    }
    let pairs = |count: f64| count * (count - 1.0);
    let equal: f64 = counts.iter().map(|count| pairs(f64::from(*count))).sum();
    256.0 * equal / pairs(bytes.len() as f64)
}

/// The margin is for a header, and for four standard deviations of a short sample.
fn is_random(bytes: &[u8]) -> bool {
    bytes.len() as u64 >= LEAST_BYTES && repetition(bytes) < 1.2 + 90.0 / bytes.len() as f64
}

/// As bytes, or in base64. Prose repeats three times as much as that does.
fn is_noise(bytes: &[u8]) -> bool {
    let is_digit = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+/-_=\r\n".contains(byte);
    let is_base64 = bytes.iter().filter(is_digit).count() * 50 >= bytes.len() * 49;
    let limit = 4.4 + 180.0 / bytes.len() as f64;
    is_random(bytes)
        || (is_base64 && bytes.len() as u64 >= LEAST_BYTES && repetition(bytes) < limit)
}

/// Zeros are only room that was set aside.
fn is_readable(start: &[u8]) -> bool {
    if !is_noise(start) {
        return start.iter().any(|byte| *byte != 0);
    }
    // Noise has a signature of two bytes often enough to raise the alarm where a program keeps
    // rewriting ciphertext of its own.
    let mut rest_changed = start.to_vec();
    for byte in &mut rest_changed[2..] {
        *byte = !*byte;
    }
    infer::get(start).is_some() && infer::get(&rest_changed).is_none()
}

fn is_control(byte: u8) -> bool {
    byte.is_ascii_control() && !byte.is_ascii_whitespace() && byte != 0x1b
}

/// A sample may begin and end within a character.
fn is_text(bytes: &[u8]) -> bool {
    let invalid: usize = bytes.utf8_chunks().map(|chunk| chunk.invalid().len()).sum();
    invalid <= 6 && !bytes.iter().any(|byte| is_control(*byte))
}

/// Text in another encoding has no such bytes either.
fn is_garbled(bytes: &[u8]) -> bool {
    let invalid: usize = bytes.utf8_chunks().map(|chunk| chunk.invalid().len()).sum();
    let controls = bytes.iter().filter(|byte| is_control(**byte)).count();
    controls * 10 > bytes.len() || invalid * 10 > bytes.len() * 9
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise(seed: u64, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        blake3::Hasher::new()
            .update(&seed.to_le_bytes())
            .finalize_xof()
            .fill(&mut bytes);
        bytes
    }

    #[test]
    fn noise_is_told_from_what_people_write() {
        let source = include_bytes!("content.rs");
        for seed in 0..200 {
            for count in [100, 700, SAMPLE_BYTES] {
                let digits = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
                let random = noise(seed, count);
                let encoded: Vec<u8> = random
                    .iter()
                    .map(|byte| digits[usize::from(byte % 64)])
                    .collect();
                assert!(is_noise(&random) && is_noise(&encoded), "{seed}, {count}");
                assert!(!is_readable(&random), "{seed}, {count}");
                let text = &source[seed as usize * 5..][..count];
                assert!(
                    !is_noise(text) && is_text(text) && !is_garbled(text),
                    "{seed}, {count}"
                );
            }
        }
    }

    #[test]
    fn a_photo_is_readable_although_it_is_noise() {
        let photo = [&b"\xff\xd8\xff\xe0"[..], &noise(1, 4000)].concat();
        assert!(is_noise(&photo) && is_readable(&photo));
        assert!(!is_readable(&[0; 4000]));
    }
}
