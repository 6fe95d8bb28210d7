//! The steps that transactions are made of. Each keeps the rows that belong together in agreement.

mod data;
mod names;
mod vacated;
mod xattr;

pub use data::INLINE_BYTES;
pub use names::{MAX_TARGET_BYTES, SETGID, check_name};
pub use xattr::{check_xattr_name, xattrs_fit};
