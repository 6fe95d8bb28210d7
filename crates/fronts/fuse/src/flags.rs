//! The flags of `chattr` and `lsattr`.
//!
//! They are kept in an extended attribute, so they have versions and reach a server like any other.
//! Only flags whose promise holds are accepted.

use annal_fs::{Caller, Errno, FLAGS_XATTR, FileSystem, NodeId, Result, Xattr};
use rustix::ioctl::opcode;

/// The size of `struct fsxattr`. Its first field has the flags.
const FSXATTR_BYTES: usize = 28;
const GETFLAGS: u32 = opcode::read::<libc::c_long>(b'f', 1) as _;
const SETFLAGS: u32 = opcode::write::<libc::c_long>(b'f', 2) as _;
const FSGETXATTR: u32 = opcode::read::<[u8; FSXATTR_BYTES]>(b'X', 31) as _;
const FSSETXATTR: u32 = opcode::write::<[u8; FSXATTR_BYTES]>(b'X', 32) as _;

struct Flag {
    letter: u8,
    /// For `FS_IOC_GETFLAGS`.
    bit: u32,
    /// For `FS_IOC_FSGETXATTR`.
    extended_bit: u32,
}

/// No dump, which is for backup programs to heed, and no access times, which is so for every file.
const FLAGS: [Flag; 2] = [
    Flag {
        letter: b'd',
        bit: 0x40,
        extended_bit: 0x80,
    },
    Flag {
        letter: b'A',
        bit: 0x80,
        extended_bit: 0x40,
    },
];

pub(crate) fn is_change(command: u32) -> bool {
    matches!(command, SETFLAGS | FSSETXATTR)
}

/// Returns what the kernel is to be given. It has checked that the caller owns a file whose flags
/// are set.
pub(crate) fn ioctl(
    files: &dyn FileSystem,
    caller: &Caller,
    node: NodeId,
    command: u32,
    given: &[u8],
) -> Result<Vec<u8>> {
    let bit_of = match command {
        GETFLAGS | SETFLAGS => |flag: &Flag| flag.bit,
        FSGETXATTR | FSSETXATTR => |flag: &Flag| flag.extended_bit,
        _ => return Err(Errno::NOTTY),
    };
    let bits_of = |letters: &[u8]| {
        FLAGS
            .iter()
            .filter(|flag| letters.contains(&flag.letter))
            .map(bit_of)
            .sum::<u32>()
    };
    let old = match files.get_xattr(caller, node, FLAGS_XATTR) {
        Err(Errno::NODATA) => Vec::new(),
        letters => letters?,
    };
    if !is_change(command) {
        let mut answer = bits_of(&old).to_ne_bytes().to_vec();
        answer.resize(FSXATTR_BYTES, 0);
        return Ok(answer);
    }

    let (bits, other_fields) = given.split_first_chunk().ok_or(Errno::INVAL)?;
    let bits = u32::from_ne_bytes(*bits);
    let new: Vec<u8> = FLAGS
        .iter()
        .filter(|flag| bits & bit_of(flag) != 0)
        .map(|flag| flag.letter)
        .collect();
    // The other fields are a project's number and sizes of extents.
    let asks_for_more = command == FSSETXATTR && other_fields.iter().any(|byte| *byte != 0);
    if bits_of(&new) != bits || asks_for_more {
        return Err(Errno::OPNOTSUPP);
    }
    if new != old {
        let change = if new.is_empty() {
            Xattr::Remove
        } else {
            Xattr::Set(&new)
        };
        files.set_xattr(caller, node, FLAGS_XATTR, change)?;
    }
    Ok(Vec::new())
}
