//! Memory for secrets, which the kernel never writes to swap.
//!
//! Locking the whole process was rejected: an ordinary user may lock only 8 MiB, and the allocator
//! could no longer give memory back. So secrets share a few locked pages, and the copies that using
//! one leaves on the stack are wiped.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, DerefMut};

// The slots belong to the process and not to a volume, so no test schedules their lock.
use parking_lot::Mutex;
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use zeroize::{Zeroize, Zeroizing};

const PAGE_BYTES: usize = 4096;
const SMALLEST_SLOT_BYTES: usize = 32;
/// A peer must not be able to use up what may be locked.
const MAX_RECEIVED_BYTES: usize = 32 << 10;

/// By size. Pages are never given back, so they stay locked.
static FREE_SLOTS: Mutex<BTreeMap<usize, Vec<&'static mut [u8]>>> = Mutex::new(BTreeMap::new());

/// Secret bytes, which are kept out of swap and wiped when dropped.
pub struct Locked {
    slot: &'static mut [u8],
    bytes: usize,
}

impl Locked {
    pub(crate) fn zeroed(bytes: usize) -> Self {
        let size = bytes.next_power_of_two().max(SMALLEST_SLOT_BYTES);
        let mut free_slots = FREE_SLOTS.lock();
        let free = free_slots.entry(size).or_default();
        if free.is_empty() {
            let pages = vec![0; size.max(PAGE_BYTES)].leak();
            keep_out_of_swap(pages);
            free.extend(pages.chunks_exact_mut(size));
        }
        Self {
            slot: free.pop().expect("there is a page of them"),
            bytes,
        }
    }
}

/// Locks the pages that hold these bytes, for as long as the process lives.
#[expect(unsafe_code)]
pub fn keep_out_of_swap(bytes: &[u8]) {
    // SAFETY: it changes only how the kernel treats these pages, which are mapped since they are
    // borrowed.
    if unsafe { libc::mlock(bytes.as_ptr().cast(), bytes.len()) } != 0 {
        static WARNING: std::sync::Once = std::sync::Once::new();
        let error = std::io::Error::last_os_error();
        WARNING.call_once(|| {
            tracing::warn!("cannot keep keys out of swap ({error}); raise `ulimit -l`")
        });
    }
}

/// Runs work that handles a key, and then wipes this much of the stack that it used.
pub(crate) fn wiping_stack<const BYTES: usize, T>(work: impl FnOnce() -> T) -> T {
    // Inlined, its variables would be in the caller's frame, which is not wiped.
    #[inline(never)]
    fn run<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
    let result = run(work);
    zeroize::zeroize_stack::<BYTES>();
    result
}

impl Drop for Locked {
    fn drop(&mut self) {
        let slot = std::mem::take(&mut self.slot);
        slot.zeroize();
        FREE_SLOTS.lock().entry(slot.len()).or_default().push(slot);
    }
}

impl From<&[u8]> for Locked {
    fn from(bytes: &[u8]) -> Self {
        let mut locked = Self::zeroed(bytes.len());
        locked.copy_from_slice(bytes);
        locked
    }
}

impl From<Vec<u8>> for Locked {
    fn from(bytes: Vec<u8>) -> Self {
        Self::from(&Zeroizing::new(bytes)[..])
    }
}

impl Clone for Locked {
    fn clone(&self) -> Self {
        Self::from(&self[..])
    }
}

impl Deref for Locked {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.slot[..self.bytes]
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.slot[..self.bytes]
    }
}

impl PartialEq for Locked {
    fn eq(&self, other: &Self) -> bool {
        self[..] == other[..]
    }
}

impl fmt::Debug for Locked {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("(secret)")
    }
}

impl Serialize for Locked {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self[..].serialize(to)
    }
}

impl<'a> Deserialize<'a> for Locked {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_seq(Bytes)
    }
}

/// Reads a sequence of bytes, without a copy on the stack.
pub(crate) struct Bytes;

impl<'a> Visitor<'a> for Bytes {
    type Value = Locked;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "a secret of up to {MAX_RECEIVED_BYTES} bytes")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut sequence: A) -> Result<Locked, A::Error> {
        // It must not grow, which would leave a copy behind.
        let room = sequence
            .size_hint()
            .unwrap_or(usize::MAX)
            .min(MAX_RECEIVED_BYTES);
        let mut bytes = Zeroizing::new(Vec::with_capacity(room));
        while let Some(byte) = sequence.next_element()? {
            if bytes.len() == room {
                return Err(A::Error::invalid_length(room + 1, &self));
            }
            bytes.push(byte);
        }
        Ok(Locked::from(&bytes[..]))
    }
}
