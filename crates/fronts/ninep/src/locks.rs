//! Locks, which hold against mounts too. A client that wants to wait asks again.

use std::net::SocketAddr;

use annal_fs::{Errno, Lock, LockKind, Result};

use crate::codec::{Reader, Writer};
use crate::fids::Fid;

/// In the order of their numbers.
const KINDS: [LockKind; 3] = [LockKind::Shared, LockKind::Exclusive, LockKind::Unlocked];
const MAX_OWNERS_PER_FID: usize = 256;
const GRANTED: u8 = 0;
const BLOCKED: u8 = 1;

fn read(kind: u8, peer: SocketAddr, input: &mut Reader) -> Result<Lock> {
    let first = input.long()?;
    let length = input.long()?;
    let pid = input.word()?;
    let owner = xxhash_rust::xxh3::xxh3_64(format!("{peer} {pid}").as_bytes());
    let last = length
        .checked_sub(1)
        .map_or(u64::MAX, |more| first.saturating_add(more));
    Ok(Lock {
        owner,
        process: owner,
        is_flock: false,
        first,
        last,
        kind: *KINDS.get(usize::from(kind)).ok_or(Errno::INVAL)?,
        pid,
    })
}

pub fn set(fid: &mut Fid, peer: SocketAddr, mut input: Reader, out: &mut Writer) -> Result<()> {
    let kind = input.byte()?;
    let _flags = input.word()?;
    let lock = read(kind, peer, &mut input)?;
    if lock.kind == LockKind::Unlocked && (lock.first, lock.last) == (0, u64::MAX) {
        fid.locks.retain(|held| held.owner != lock.owner);
    } else if fid.locks.iter().all(|held| held.owner != lock.owner) {
        fid.locks.push(
            Some(lock)
                .filter(|_| fid.locks.len() < MAX_OWNERS_PER_FID)
                .ok_or(Errno::NOLCK)?,
        );
    }
    match fid.tree.files.lock(fid.node(), lock, false) {
        Err(Errno::AGAIN) => out.raw(&[BLOCKED]),
        locked => locked.map(|()| out.raw(&[GRANTED]))?,
    };
    Ok(())
}

pub fn test(fid: &Fid, peer: SocketAddr, mut input: Reader, out: &mut Writer) -> Result<()> {
    let asked = read(input.byte()?, peer, &mut input)?;
    // Linux always asks with "unlocked", so any lock is reported.
    let asked = if asked.kind == LockKind::Unlocked {
        Lock {
            kind: LockKind::Exclusive,
            ..asked
        }
    } else {
        asked
    };
    let found = fid
        .tree
        .files
        .test_lock(fid.node(), asked)?
        .unwrap_or(Lock {
            kind: LockKind::Unlocked,
            ..asked
        });
    let kind = KINDS
        .iter()
        .position(|kind| *kind == found.kind)
        .expect("they are all there") as u8;
    let length = if found.last >= i64::MAX as u64 {
        0
    } else {
        found.last - found.first + 1
    };
    out.raw(&[kind])
        .longs(&[found.first, length])
        .word(found.pid)
        .text(b"");
    Ok(())
}
