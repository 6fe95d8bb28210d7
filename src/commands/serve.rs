//! `annal serve` and `annal identity`.

use std::ffi::OsStr;
use std::net::TcpListener;
use std::os::unix::ffi::OsStrExt;

use serde_json::json;

use crate::cli::{Global, OpenFlags, Serve};
use crate::daemon::server::{self, Offered};
use crate::failure::{Failure, Result};
use crate::output::{say, warn};
use crate::session::Plan;
use crate::{identity, passphrase, remote};

const LEAST_MEMORY_BYTES: u64 = 64 << 20;

pub fn identity(flags: &Global) -> Result<()> {
    let key = identity::own()?.public().to_string();
    say(if flags.json { json!({ "key": key }).to_string() } else { key });
    Ok(())
}

fn plans(serve: &Serve) -> Result<Vec<(&str, Plan)>> {
    let memory = serve.open.memory / serve.volumes.len() as u64;
    if memory < LEAST_MEMORY_BYTES && serve.volumes.len() > 1 {
        return Err(Failure::new(
            "each volume needs at least 64MiB of memory",
            "raise --memory, which is for all of them",
        ));
    }
    let mut plans: Vec<(&str, Plan)> = Vec::new();
    for typed in serve.volumes.iter().map(|typed| typed.as_bytes()) {
        let name = typed.iter().position(|byte| *byte == b'=').and_then(|end| str::from_utf8(&typed[..end]).ok());
        let name = name.filter(|name| remote::is_volume_name(name)).ok_or_else(|| {
            let cause = format!("{} is not NAME=VOLUME", String::from_utf8_lossy(typed));
            Failure::new(cause, "write team=/srv/vault; a name is up to 64 letters, digits and . _ -")
        })?;
        if plans.iter().any(|(other, _)| *other == name) {
            return Err(Failure::new(format!("two volumes are named {name}"), "give each a name of its own"));
        }
        let plan =
            Plan::with(OsStr::from_bytes(&typed[name.len() + 1..]), true, &OpenFlags { memory, ..serve.open.clone() })?;
        plan.state()?;
        plans.push((name, plan));
    }
    Ok(plans)
}

pub fn run(flags: &Global, serve: &Serve) -> Result<()> {
    crate::allocator::use_small_pages();
    crate::allocator::return_memory_at_once();
    let (plans, identity, mut volumes) = (plans(serve)?, identity::own()?, Vec::new());
    crate::daemon::start_logging();
    let listen = || {
        let failed = |error| {
            Failure::new(
                format!("cannot listen on {}: {error}", serve.listen),
                "give a free HOST:PORT, such as 0.0.0.0:7447",
            )
        };
        TcpListener::bind(&serve.listen).and_then(|socket| Ok((socket.local_addr()?, socket))).map_err(failed)
    };
    // Clients that come while the volumes are being opened wait in the kernel's queue.
    let ((address, socket), key) = (listen()?, identity.public());
    for (name, plan) in &plans {
        if plans.len() > 1 {
            warn(&format!("Opening {name}."));
        }
        let opened =
            passphrase::get(flags, false).and_then(|passphrase| Offered::open(name, plan.clone(), &passphrase));
        let opened =
            opened.inspect_err(|_| volumes.iter().for_each(|volume: &std::sync::Arc<Offered>| _ = volume.close()));
        volumes.push(opened.map_err(|failure| failure.during(format!("cannot serve {name}")))?);
    }
    server::run(&volumes, identity, socket, || {
        for url in plans.iter().map(|(name, _)| format!("annal://{address}/{name}")) {
            say(if flags.json {
                json!({ "url": url, "key": key.to_string() }).to_string()
            } else {
                format!("Serving {url} with the key {key}")
            });
        }
    })
}
