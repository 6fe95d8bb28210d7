//! The MOUNT protocol. No list of mounts is kept.

use annal_fs::{Errno, Kind, NodeId, Result};

use crate::server::Server;
use crate::xdr::{NO_SUCH_PROCEDURE, Reader, Writer};

const MAX_PATH_BYTES: usize = 1024;

pub fn answer(
    server: &Server,
    procedure: usize,
    mut input: Reader,
    out: &mut Writer,
) -> Result<()> {
    match procedure {
        1 => {
            // Success, the handle, and one flavour of credentials: AUTH_UNIX.
            out.word(0u32)
                .bytes(&mount(server, input.bytes()?)?)
                .words(&[1, 1]);
        }
        2 => _ = out.word(false),
        3 | 4 => {}
        5 => {
            for share in &server.shares {
                out.word(true)
                    .bytes(format!("/{}", share.export.name).as_bytes())
                    .word(false);
            }
            out.word(false);
        }
        _ => return Err(NO_SUCH_PROCEDURE),
    }
    Ok(())
}

/// Any folder can be mounted, also one of the past.
fn mount(server: &Server, path: &[u8]) -> Result<Vec<u8>> {
    let mut names = annal_gate::names(
        Some(path)
            .filter(|path| path.len() <= MAX_PATH_BYTES)
            .ok_or(Errno::NAMETOOLONG)?,
    );
    let volume = names.next().ok_or(Errno::NOENT)?;
    let share = server
        .shares
        .iter()
        .find(|share| share.export.name.as_bytes() == volume)
        .ok_or(Errno::NOENT)?;
    let tree = share.export.tree()?;
    let found = names.try_fold(tree.files.attributes(NodeId::ROOT)?, |above, name| {
        share.look_up(tree, above.node, name)
    })?;
    share.note_mounted(found.node);
    if found.kind == Kind::Folder {
        Ok(share.handle(found.node))
    } else {
        Err(Errno::NOTDIR)
    }
}
