//! `annal serve` and `annal identity`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, Ordering};

use annal_api::socket::Client;
use annal_api::{DaemonReply, Failure, Request, Result, ServeOrder, identity, remote};
use annal_daemon::gateways::Gateways;
use annal_daemon::process::node::Node;
use annal_daemon::process::server;
use annal_daemon::process::server::Offered;
use annal_daemon::{OpenOptions, Plan, gateways, process};
use annal_wire::PublicKey;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::cli::{Global, Serve};
use crate::output::{say, warn};
use crate::{passphrase, target};

const LEAST_MEMORY_BYTES: u64 = 64 << 20;
/// Of a cluster's server: for the program itself, and for stretching a passphrase.
const RESERVED_BYTES: u64 = 96 << 20;

pub fn identity(flags: &Global) -> Result<()> {
    let key = identity::own()?.public().to_string();
    say(if flags.json {
        json!({ "key": key }).to_string()
    } else {
        key
    });
    Ok(())
}

fn name_and_place(typed: &OsStr) -> Result<(&str, &OsStr)> {
    let bytes = typed.as_bytes();
    let end = bytes.iter().position(|byte| *byte == b'=');
    let name = end.and_then(|end| str::from_utf8(&bytes[..end]).ok());
    let name = name
        .filter(|name| remote::is_volume_name(name))
        .ok_or_else(|| {
            Failure::new(
                format!("{} is not NAME=VOLUME", typed.display()),
                "write team=/srv/vault; a name is up to 64 letters, digits and . _ -",
            )
        })?;
    Ok((name, OsStr::from_bytes(&bytes[name.len() + 1..])))
}

/// The daemon that has a volume mounted here, which is named by that mount or by a store.
fn daemon_with(place: &OsStr) -> Result<Option<Client>> {
    if let Some(mount) = super::mount::named_mount(place) {
        return target::daemon_of(&mount).map(Some);
    }
    let plan = Plan::with(place, true, &OpenOptions::default())?;
    let daemon = target::writer_of(&plan).ok().flatten();
    // A server's daemon refuses this.
    Ok(daemon.filter(|daemon| daemon.request(&Request::Secrets, |_| true).is_ok()))
}

/// Has a mount's daemon serve its volume, until this process ends.
fn serve_mounted(flags: &Global, serve: &Serve, name: &str, daemon: &Client) -> Result<()> {
    let is_alone =
        serve.volumes.len() == 1 && [&serve.http, &serve.nfs, &serve.ninep] == [&None; 3];
    let listen = serve.listen.clone().filter(|_| is_alone).ok_or_else(|| {
        Failure::new(
            format!("{name} is mounted here, so it is served by itself, and only with --listen"),
            "unmount it first, or give it an `annal serve` of its own",
        )
    })?;
    let identity = identity::own()?;
    let key = identity.public();
    let is_stopped = std::sync::Arc::new(AtomicBool::new(false));
    for signal in [SIGTERM, SIGINT, SIGHUP] {
        let _ = signal_hook::flag::register(signal, is_stopped.clone());
    }
    let order = ServeOrder {
        name: name.into(),
        listen,
        identity,
    };
    daemon.request(&Request::Serve(order), |reply| {
        if let DaemonReply::Serving(address) = reply {
            announce_url(flags, &format!("annal://{address}/{name}"), key);
            process::tell_systemd_ready();
        }
        !is_stopped.load(Ordering::Relaxed)
    })
}

fn announce_url(flags: &Global, url: &str, key: PublicKey) {
    say(match (flags.json, remote::is_url(url.as_ref())) {
        (true, true) => json!({ "url": url, "key": key.to_string() }).to_string(),
        (true, false) => json!({ "url": url }).to_string(),
        (false, true) => format!("Serving {url} with the key {key}"),
        (false, false) => format!("Serving {url}"),
    });
}

fn plans<'a>(flags: &Global, serve: &'a Serve) -> Result<Vec<(&'a str, Plan)>> {
    let memory = serve.open.memory / serve.volumes.len() as u64;
    if memory < LEAST_MEMORY_BYTES && serve.volumes.len() > 1 {
        return Err(Failure::new(
            "each volume needs at least 64MiB of memory",
            "raise --memory, which is for all of them",
        ));
    }
    let mut plans: Vec<(&str, Plan)> = Vec::new();
    for typed in &serve.volumes {
        let (name, place) = name_and_place(typed)?;
        if plans.iter().any(|(other, _)| *other == name) {
            return Err(Failure::new(
                format!("two volumes are named {name}"),
                "give each a name of its own",
            ));
        }
        let plan = Plan::with(
            place,
            true,
            &OpenOptions {
                memory,
                ..serve.open.to_options(flags)
            },
        )?;
        plan.state()?;
        plans.push((name, plan));
    }
    Ok(plans)
}

fn join(flags: &Global, serve: &Serve) -> Result<()> {
    let (Some(name), Some(listen)) = (&serve.node.node, &serve.listen) else {
        return Err(Failure::new(
            "a server of a cluster needs a name and an address",
            "add --node NAME --listen HOST:PORT",
        ));
    };
    let memory = serve.node.volume_memory;
    let room = Some(memory)
        .filter(|memory| *memory >= LEAST_MEMORY_BYTES)
        .map(|memory| serve.open.memory.saturating_sub(RESERVED_BYTES) / memory);
    let room = room.filter(|room| *room > 0).ok_or_else(|| {
        Failure::new(
            "--volume-memory must be at least 64MiB, and 96MiB less than --memory",
            "raise --memory, which is for all of them",
        )
    })?;
    let etcd = super::cluster::connect(&serve.etcd)?;
    let identity = identity::own()?;
    let socket = gateways::listen(listen)?;
    let passphrase = passphrase::get(flags, false)?;
    let own = || {
        let bound = socket.local_addr().ok()?;
        let typed = listen.rsplit_once(':')?.0;
        let machine = rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned();
        Some(format!(
            "{}:{}",
            if bound.ip().is_unspecified() {
                &machine
            } else {
                typed
            },
            bound.port()
        ))
    };
    let address = serve
        .node
        .advertise
        .clone()
        .or_else(own)
        .filter(|address| remote::is_host(address));
    let address = address.ok_or_else(|| {
        Failure::new(
            "the address for clients is not HOST:PORT",
            "give it with --advertise",
        )
    })?;
    let plan = Plan {
        options: OpenOptions {
            memory,
            cache: serve.open.cache / room,
            ..serve.open.to_options(flags)
        },
        ..Plan::new(String::new(), false)?
    };
    process::start_logging();
    let key = identity.public().to_string();
    let room = room as usize;
    let record = annal_cluster::Node {
        address: address.clone(),
        key: key.clone(),
        room,
        is_draining: false,
    };
    let node = Node::new(
        annal_cluster::Member::join(etcd, name, record)?,
        passphrase,
        plan,
        room,
        &identity,
    );
    node.run(
        identity,
        socket,
        crate::allocator::empty_this_threads_cache,
        || {
            let url = format!("annal://{address}/");
            say(if flags.json {
                json!({ "url": url, "key": key, "node": name }).to_string()
            } else {
                format!("Serving the cluster's volumes as {name}, at {url}NAME with the key {key}")
            })
        },
    )
}

pub fn run(flags: &Global, serve: &Serve) -> Result<()> {
    crate::allocator::use_small_pages();
    crate::allocator::return_memory_at_once();
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum,
            ..limit
        },
    );
    if serve.volumes.is_empty() {
        return join(flags, serve);
    }
    for typed in serve.volumes.iter().filter(|_| !serve.open.take_over) {
        let (name, place) = name_and_place(typed)?;
        if let Some(daemon) = daemon_with(place)? {
            return serve_mounted(flags, serve, name, &daemon);
        }
    }
    let plans = plans(flags, serve)?;
    let identity = identity::own()?;
    let mut volumes: Vec<std::sync::Arc<Offered>> = Vec::new();
    process::start_logging();
    // Clients that come while the volumes are being opened wait in the kernel's queue.
    let own = serve.listen.as_deref().map(gateways::listen).transpose()?;
    let key = identity.public();
    let unproved = |address: &str| {
        gateways::listen_nearby(
            address,
            serve.site.insecure,
            "NFS and 9P cannot prove who is calling",
        )
    };
    let others = Gateways {
        http: serve
            .http
            .as_deref()
            .map(|address| gateways::Website::bind(&super::web::site(address, &serve.site)?))
            .transpose()?,
        nfs: serve.nfs.as_deref().map(unproved).transpose()?,
        ninep: serve.ninep.as_deref().map(unproved).transpose()?,
        user: serve.user.clone(),
        memory_bytes: serve.open.memory as usize,
    };
    let sockets = [("annal", &own), ("nfs", &others.nfs), ("9p", &others.ninep)];
    let mut starts: Vec<String> = sockets
        .iter()
        .filter_map(|(scheme, socket)| {
            Some(format!(
                "{scheme}://{}",
                socket.as_ref()?.local_addr().ok()?
            ))
        })
        .collect();
    let site = others.http.as_ref().map(|website| website.url.clone());
    starts.extend(site.iter().map(|site| format!("{site}/dav")));
    for (name, plan) in &plans {
        if plans.len() > 1 {
            warn(&format!("Opening {name}."));
        }
        let opened = passphrase::get(flags, false)
            .and_then(|passphrase| Offered::open(Some(name), plan.clone(), &passphrase));
        let opened = opened.inspect_err(|_| {
            for volume in volumes.iter() {
                volume.close();
            }
        });
        volumes.push(opened.map_err(|failure| failure.during(format!("cannot serve {name}")))?);
    }
    server::run(
        &volumes,
        own.map(|socket| (identity, socket)),
        others,
        crate::allocator::empty_this_threads_cache,
        || {
            let urls = starts
                .iter()
                .flat_map(|start| plans.iter().map(move |(name, _)| format!("{start}/{name}")));
            for url in urls.chain(site.map(|site| site + "/")) {
                announce_url(flags, &url, key);
            }
        },
    )
}
