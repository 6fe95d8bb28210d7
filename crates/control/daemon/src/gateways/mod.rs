//! Joining the front ends for HTTP, NFS and 9P to volumes.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use annal_api::{DaemonReply, Failure, Result, Site, WebOrder};
use annal_gate::Export;
use annal_server::{Claim, Served, Visitor};

pub use entrance::Entrance;
pub(crate) use resident::connect_resident;

mod entrance;
mod hosts;
mod metrics;
mod questions;
mod resident;

pub fn listen(address: &str) -> Result<TcpListener> {
    TcpListener::bind(address).map_err(|error| {
        Failure::new(
            format!("cannot listen on {address}: {error}"),
            "give a free HOST:PORT, such as 127.0.0.1:7447",
        )
    })
}

/// Refuses an address that other machines can reach, for that reason, unless it `may_be_far`.
pub fn listen_nearby(address: &str, may_be_far: bool, reason: &str) -> Result<TcpListener> {
    let is_far = |found: std::net::SocketAddr| !found.ip().to_canonical().is_loopback();
    if !may_be_far
        && std::net::ToSocketAddrs::to_socket_addrs(address).is_ok_and(|mut all| all.any(is_far))
    {
        let cause = format!("other machines can reach {address}, and {reason}");
        return Err(Failure::new(
            cause,
            "listen on 127.0.0.1, or add --insecure if you trust the whole network",
        ));
    }
    listen(address)
}

/// An address for HTTP that has been taken.
pub struct Website {
    socket: TcpListener,
    options: annal_web::Options,
    pub url: String,
}

impl Website {
    pub fn bind(site: &Site) -> Result<Self> {
        let tls = site
            .tls
            .as_ref()
            .map(|(chain, key)| annal_web::Tls::new(chain, key))
            .transpose();
        let tls = tls.map_err(|cause| Failure::new(cause, "check --tls-cert and --tls-key"))?;
        let socket = listen_nearby(
            &site.address,
            site.is_insecure || tls.is_some(),
            "without --tls-cert they would send tokens in the clear",
        )?;
        let bound = socket.local_addr().map_err(no_threads)?;
        let machine = rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned();
        let typed = site
            .address
            .rsplit_once(':')
            .map_or("", |(host, _)| host)
            .to_owned();
        let host = if bound.ip().is_unspecified() {
            site.names.first().unwrap_or(&machine)
        } else {
            &typed
        };
        let url = format!(
            "{}://{host}:{}",
            if tls.is_some() { "https" } else { "http" },
            bound.port()
        );
        Ok(Self {
            socket,
            options: annal_web::Options {
                tls,
                names: [&site.names[..], &[typed, machine]].concat(),
            },
            url,
        })
    }

    fn start(self, host: Arc<dyn annal_web::Host>) -> Result<annal_web::Running> {
        annal_web::start(self.socket, host, self.options).map_err(no_threads)
    }
}

fn no_threads(error: std::io::Error) -> Failure {
    Failure::new(
        error,
        "check this user's limits on processes and open files",
    )
}

/// Takes what `annal web` is told, and returns whether that is still running.
pub type Tell<'a> = &'a mut dyn FnMut(DaemonReply) -> bool;

/// Serves one entrance for as long as that is wanted and someone takes the replies.
pub fn browse(
    entrance: Entrance,
    order: &WebOrder,
    is_wanted: &dyn Fn() -> bool,
    tell: Tell,
) -> Result<()> {
    let website = Website::bind(&order.site)?;
    let url = website.url.clone();
    let _running = website.start(Arc::new(hosts::Private {
        entrance: Arc::new(entrance),
        token: order.token.clone(),
    }))?;
    tell(DaemonReply::Browsing(url));
    while is_wanted() && tell(DaemonReply::Pause) {
        std::thread::sleep(Duration::from_millis(200));
    }
    Ok(())
}

/// What a server offers beside its own protocol.
pub struct Gateways {
    pub http: Option<Website>,
    pub nfs: Option<TcpListener>,
    pub ninep: Option<TcpListener>,
    /// Whom the last two act as.
    pub user: Option<String>,
    /// The whole server's.
    pub memory_bytes: usize,
}

impl Gateways {
    pub fn start(
        self,
        volumes: &BTreeMap<String, Arc<Served>>,
        state_root: &Path,
    ) -> Result<Option<annal_web::Running>> {
        let claim = Claim::User(self.user);
        let memory_bytes = self.memory_bytes / 4 / volumes.len();
        let mut refusals = volumes.values().map(|served| {
            Visitor::admit(&served.volume, claim.clone(), &Default::default())
                .map(|visitor| visitor.files.detach())
        });
        if let (true, Some(Err(refusal))) =
            (self.nfs.is_some() || self.ninep.is_some(), refusals.next())
            && refusals.all(|admitted| admitted.is_err())
        {
            return Err(refusal.into());
        }
        let export = |(name, served): (&String, &Arc<Served>)| {
            let identity = served
                .volume
                .log()
                .keys()
                .naming_key("annal 1 exports")
                .hash(name.as_bytes());
            let served = served.clone();
            let claim = claim.clone();
            let enter = move || {
                resident::enter(&served, claim.clone(), resident::view(None), memory_bytes)
                    .map(|tree| tree.used_by("NFS or 9P"))
                    .map_err(|refusal| {
                        served.note_stranger(&refusal);
                        if refusal.is_denial {
                            annal_fs::Errno::ACCESS
                        } else {
                            annal_fs::Errno::IO
                        }
                    })
            };
            Arc::new(Export::new(
                name.clone(),
                u64::from_le_bytes(*identity.first_chunk().expect("it is longer")),
                enter,
            ))
        };
        let exports: Vec<Arc<Export>> = volumes.iter().map(export).collect();
        if let Some(socket) = self.nfs {
            let exports = exports.clone();
            let start = u64::from_le_bytes(annal_env::Env::system().random());
            std::thread::spawn(move || annal_nfs::serve(&socket, &exports, start));
        }
        if let Some(socket) = self.ninep {
            std::thread::spawn(move || annal_ninep::serve(&socket, &exports));
        }
        self.http
            .map(|website| {
                website.start(hosts::Shared::new(
                    volumes.clone(),
                    state_root,
                    self.memory_bytes,
                ))
            })
            .transpose()
    }
}
