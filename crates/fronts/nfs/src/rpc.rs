//! One connection: ONC RPC (RFC 5531) in, and replies out.
//!
//! Calls run in the order that they come, which keeps a sequential write sequential. A reply that
//! promises durability waits on a second thread, so that the calls behind it go on and share its
//! sync.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc;

use annal_fs::{Errno, Result};
use annal_gate::Tree;
use parking_lot::Mutex;

use crate::call::{Call, MAX_DATA_BYTES};
use crate::server::Server;
use crate::share::parse_handle;
use crate::xdr::{GARBAGE, NO_SUCH_PROCEDURE, Reader, Writer, status};
use crate::{changes, mount, queries};

const MAX_CALL_BYTES: usize = MAX_DATA_BYTES + 4096;
const MAX_FRAGMENTS: usize = 1024;
const MAX_UNSYNCED: usize = 256;
const LAST_FRAGMENT: u32 = 1 << 31;
const NFS: u32 = 100_003;
const MOUNT: u32 = 100_005;
const AUTH_UNIX: u32 = 1;
/// The record mark and an accepted reply's header, which ends with one of the next four.
const HEADER_BYTES: usize = 28;
const PROGRAM_UNAVAILABLE: u32 = 1;
const VERSION_MISMATCH: u32 = 2;
const PROCEDURE_UNAVAILABLE: u32 = 3;
const GARBAGE_ARGUMENTS: u32 = 4;

type Procedure = fn(&mut Call) -> Result<()>;

#[derive(PartialEq)]
enum Effect {
    None,
    /// Making it twice does no harm.
    Repeatable,
    Once,
}

/// From number 1, each with how many attributes its failure leaves out.
const PROCEDURES: [(Procedure, usize, Effect); 21] = {
    [
        (queries::attributes, 0, Effect::None),
        (changes::set_attributes, 2, Effect::Once),
        (queries::look_up, 1, Effect::None),
        (queries::access, 1, Effect::None),
        (queries::read_link, 1, Effect::None),
        (queries::read, 1, Effect::None),
        (changes::write, 2, Effect::Repeatable),
        (changes::create, 2, Effect::Once),
        (changes::make_folder, 2, Effect::Once),
        (changes::make_link, 2, Effect::Once),
        (changes::make_special, 2, Effect::Once),
        (|call| changes::remove(call, false), 2, Effect::Once),
        (|call| changes::remove(call, true), 2, Effect::Once),
        (changes::rename, 4, Effect::Once),
        (changes::link, 3, Effect::Once),
        (|call| queries::list(call, false), 1, Effect::None),
        (|call| queries::list(call, true), 1, Effect::None),
        (queries::usage, 1, Effect::None),
        (queries::features, 1, Effect::None),
        (queries::limits, 1, Effect::None),
        (changes::commit, 2, Effect::Repeatable),
    ]
};

/// What a reply waits for.
struct Promise<'a> {
    tree: &'a Tree,
    /// As counted before the call.
    losses: u64,
    left_out: usize,
}

fn fail(out: &mut Writer, errno: Errno, left_out: usize) {
    out.0.truncate(HEADER_BYTES - 4);
    match errno {
        GARBAGE => out.word(GARBAGE_ARGUMENTS),
        NO_SUCH_PROCEDURE => out.word(PROCEDURE_UNAVAILABLE),
        _ => out.words(&[0, status(errno)]).words(&[0; 4][..left_out]),
    };
}

fn receive(from: &mut impl Read, record: &mut Vec<u8>) -> io::Result<usize> {
    let mut size = 0;
    for _ in 0..MAX_FRAGMENTS {
        let mut mark = [0; 4];
        from.read_exact(&mut mark)?;
        let mark = u32::from_be_bytes(mark);
        let start = size;
        size += (mark & !LAST_FRAGMENT) as usize;
        if size > MAX_CALL_BYTES {
            break;
        }
        record.resize(record.len().max(size), 0);
        from.read_exact(&mut record[start..size])?;
        if mark & LAST_FRAGMENT != 0 {
            return Ok(size);
        }
    }
    Err(ErrorKind::InvalidData.into())
}

pub fn converse(server: &Server, socket: &TcpStream) -> io::Result<()> {
    let peer = socket.peer_addr()?.ip().to_string();
    let sending = Mutex::new(socket);
    let send = |out: &mut Writer| {
        let mark = LAST_FRAGMENT | (out.0.len() - 4) as u32;
        out.0[..4].copy_from_slice(&mark.to_be_bytes());
        let sent = sending.lock().write_all(&out.0);
        if sent.is_err() {
            // That also ends the reading side.
            let _ = socket.shutdown(Shutdown::Both);
        }
        sent
    };
    std::thread::scope(|scope| {
        let (defer, deferred) = mpsc::sync_channel::<(Writer, Promise)>(MAX_UNSYNCED);
        std::thread::Builder::new().spawn_scoped(scope, move || {
            while let Ok(first) = deferred.recv() {
                let waiting: Vec<_> = [first]
                    .into_iter()
                    .chain(deferred.try_iter().take(MAX_UNSYNCED))
                    .collect();
                let mut last: Option<(&Tree, u64, Result<()>)> = None;
                for (
                    mut out,
                    Promise {
                        tree,
                        losses,
                        left_out,
                    },
                ) in waiting
                {
                    last.take_if(|(synced, since, _)| {
                        !std::ptr::eq(*synced, tree) || *since != losses
                    });
                    if let Err(errno) = last
                        .get_or_insert_with(|| (tree, losses, tree.sync_since(losses)))
                        .2
                    {
                        fail(&mut out, errno, left_out);
                    }
                    let _the_reader_will_notice = send(&mut out);
                }
            }
        })?;
        let mut from = BufReader::new(socket);
        let mut record = Vec::new();
        let mut out = Writer::default();
        loop {
            let size = receive(&mut from, &mut record)?;
            out.0.clear();
            match answer(server, &peer, &record[..size], &mut out)
                .map_err(|_| ErrorKind::InvalidData)?
            {
                Some(promise) => _ = defer.send((Writer(out.0.clone()), promise)),
                None => send(&mut out)?,
            }
        }
    })
}

/// Fails if it is not a call at all.
fn answer<'a>(
    server: &'a Server,
    peer: &str,
    record: &[u8],
    out: &mut Writer,
) -> Result<Option<Promise<'a>>> {
    let mut input = Reader(record);
    let tag = input.word()?;
    let is_call = input.word()? == 0;
    let rpc_version = input.word()?;
    if !is_call {
        return Err(GARBAGE);
    } else if rpc_version != 2 {
        out.words(&[0, tag, 1, 1, 0, 2, 2]);
        return Ok(None);
    }
    let program = input.word()?;
    let version = input.word()?;
    let number = input.word()? as usize;
    let flavour = input.word()?;
    let mut credentials = Reader(input.bytes()?);
    let _verifier = (input.word()?, input.bytes()?);
    let owner = match flavour {
        AUTH_UNIX => credentials
            .word()
            .and(credentials.bytes())
            .and_then(|_| Ok((credentials.word()?, credentials.word()?)))?,
        _ => (0, 0),
    };
    out.words(&[0, tag, 1, 0, 0, 0]);
    match (program, version, number) {
        (NFS | MOUNT, 3, 0) => _ = out.word(0u32),
        (MOUNT, 3, _) => mount::answer(server, number, input, out.word(0u32))
            .unwrap_or_else(|errno| fail(out, errno, 0)),
        (NFS, 3, ..=21) => {
            let (procedure, left_out, effect) = &PROCEDURES[number - 1];
            let key = (*effect == Effect::Once)
                .then(|| xxhash_rust::xxh3::xxh3_128(&[peer.as_bytes(), record].concat()));
            let called = (|| {
                let handle = input.bytes()?;
                let identity = parse_handle(handle)?[0];
                let share = server
                    .shares
                    .iter()
                    .find(|share| share.export.identity == identity)
                    .ok_or(Errno::STALE)?;
                let tree = share.export.tree()?;
                let promise = Promise {
                    tree,
                    losses: tree.shortcuts.losses(),
                    left_out: *left_out,
                };
                if let Some(reply) =
                    key.and_then(|key| server.replies.get(key ^ u128::from(promise.losses)))
                {
                    out.0 = reply;
                    return Ok(Some(promise));
                } else if number == 1 {
                    share.require_same_meaning(tree, handle)?;
                }
                let node = share.resolve(tree, handle)?;
                let needs_sync = *effect != Effect::None;
                let mut call = Call {
                    share,
                    tree,
                    owner,
                    node,
                    input,
                    out: out.words(&[0, 0]),
                    needs_sync,
                };
                procedure(&mut call)?;
                if let Some(key) = &key {
                    server
                        .replies
                        .add(key ^ u128::from(promise.losses), &call.out.0);
                }
                Ok(call.needs_sync.then_some(promise))
            })();
            return Ok(called
                .inspect_err(|errno| fail(out, *errno, *left_out))
                .unwrap_or_default());
        }
        (NFS, 3, _) => _ = out.word(PROCEDURE_UNAVAILABLE),
        (NFS | MOUNT, ..) => _ = out.words(&[VERSION_MISMATCH, 3, 3]),
        _ => _ = out.word(PROGRAM_UNAVAILABLE),
    }
    Ok(None)
}
