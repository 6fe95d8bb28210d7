//! The fields of a header block, read as leniently as GNU tar reads them.

use std::io;
use std::ops::Range;

use tar::Header;

use crate::{BLOCK_BYTES, malformed};

const CHECKSUM: Range<usize> = 148..156;
const MAGIC: Range<usize> = 257..263;
pub(crate) const DEVICE_MAJOR: Range<usize> = 329..337;
pub(crate) const DEVICE_MINOR: Range<usize> = 337..345;
const PREFIX: Range<usize> = 345..500;

pub(crate) fn bad_number() -> io::Error {
    malformed("a number in a header does not parse, or is too large")
}

/// Octal digits, or base 256 if the first bit is set. A blank field is 0.
pub(crate) fn number<T: TryFrom<i128>>(field: &[u8]) -> io::Result<T> {
    let value = match field {
        [first @ 0x80..=0xff, rest @ ..] => {
            // The second bit is the sign.
            let top = i128::from((*first << 1).cast_signed() >> 1);
            rest.iter()
                .fold(top, |value, byte| value << 8 | i128::from(*byte))
        }
        _ => {
            // Some old programs let the field before this one run over by its final zero byte.
            let digits = text(field.strip_prefix(b"\0").unwrap_or(field)).trim_ascii_start();
            let digits = digits
                .split(u8::is_ascii_whitespace)
                .next()
                .unwrap_or_default();
            if !digits.iter().all(|digit| matches!(digit, b'0'..=b'7')) {
                return Err(bad_number());
            }
            digits
                .iter()
                .fold(0, |value, digit| value << 3 | i128::from(digit - b'0'))
        }
    };
    T::try_from(value).map_err(|_| bad_number())
}

/// Writes octal digits if they fit, and otherwise base 256. Returns whether they did.
pub(crate) fn put_number(field: &mut [u8], value: impl Into<i128>) -> bool {
    let value: i128 = value.into();
    let digits = field.len() - 1;
    let fits = (0..1 << (3 * digits)).contains(&value);
    if fits {
        field.copy_from_slice(format!("{value:0digits$o}\0").as_bytes());
    } else {
        field.copy_from_slice(&value.to_be_bytes()[size_of::<i128>() - field.len()..]);
        field[0] |= 0x80;
    }
    fits
}

/// Up to the first zero byte.
pub(crate) fn text(field: &[u8]) -> &[u8] {
    field.split(|byte| *byte == 0).next().unwrap_or_default()
}

/// Whether its checksum is right. SunOS and HP-UX added the bytes up as signed numbers.
pub(crate) fn is_header(block: &[u8; BLOCK_BYTES]) -> bool {
    let Ok(recorded) = number::<i32>(&block[CHECKSUM]) else {
        return false;
    };
    let mut blanked = *block;
    blanked[CHECKSUM].fill(b' ');
    let unsigned: i32 = blanked.iter().map(|byte| i32::from(*byte)).sum();
    let signed: i32 = blanked
        .iter()
        .map(|byte| i32::from(byte.cast_signed()))
        .sum();
    recorded == unsigned || recorded == signed
}

/// Whether it has the magic of ustar and pax, whatever its version. GNU's own format uses the
/// prefix for other things.
pub(crate) fn is_posix(header: &Header) -> bool {
    header.as_bytes()[MAGIC] == *b"ustar\0"
}

pub(crate) fn path(header: &Header) -> Vec<u8> {
    let name = text(&header.as_old().name);
    let prefix = text(&header.as_bytes()[PREFIX]);
    if is_posix(header) && !prefix.is_empty() {
        [prefix, b"/", name].concat()
    } else {
        name.to_vec()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_come_back_as_they_were() {
        for value in [0, 7, (1 << 33) - 1, 1 << 33, -1, i64::MIN, i64::MAX] {
            let mut field = [0; 12];
            assert_eq!(put_number(&mut field, value), (0..1 << 33).contains(&value));
            assert_eq!(number::<i64>(&field).unwrap(), value);
        }
    }

    #[test]
    fn numbers_as_other_programs_write_them() {
        for (field, value) in [
            (b"\0\0\0\0\0\0\0\0", 0),
            (b"        ", 0),
            (b"   644 \0", 0o644),
            (b"\x00000017 ", 0o17),
        ] {
            assert_eq!(number::<u32>(field).unwrap(), value);
        }
        assert!(number::<u32>(b"0000648\0").is_err());
        assert!(number::<u32>(&[0xff; 8]).is_err());
    }
}
