//! Three servers over MinIO and real members of etcd, with every link through a relay.
//!
//! In scripts `$ETCD` is for `--cluster`, `$N0` to `$N2` are the servers, and `$URL` is the volume
//! `team` at `$N0`.

use std::fs::File;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU8, Ordering};

use super::relay::Links;
use super::servers::Server;
use super::{PROGRAM, Scratch};

/// A process that can be ended and started again.
pub struct Part {
    starts: usize,
    command: Command,
    process: Child,
    /// The links that it has with etcd's members. A server's others are to its clients and to S3.
    pub etcd_links: Vec<String>,
    pub other_links: Vec<String>,
}

impl Part {
    fn start(
        scratch: &Scratch,
        name: &str,
        mut command: Command,
        links: (Vec<String>, Vec<String>),
    ) -> Self {
        let log = File::create(scratch.path(format!("{name}.log"))).unwrap();
        let process = command
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .expect("scripts/setup installs it");
        Self {
            starts: 1,
            command,
            process,
            etcd_links: links.0,
            other_links: links.1,
        }
    }

    pub fn signal(&self, signal: &str) {
        assert!(
            Command::new("kill")
                .args(["-s", signal, &self.process.id().to_string()])
                .status()
                .unwrap()
                .success()
        );
    }

    /// Returns whether it ended with success.
    pub fn stop(&mut self, signal: &str) -> bool {
        assert_eq!(
            self.process.try_wait().unwrap(),
            None,
            "it has ended by itself"
        );
        self.signal(signal);
        self.process.wait().unwrap().success()
    }

    pub fn restart(&mut self) {
        self.process = self.command.spawn().unwrap();
        self.starts += 1;
    }

    pub fn restart_with_passphrase(&mut self, passphrase: &str) {
        self.command.env("ANNAL_PASSPHRASE", passphrase);
        self.restart();
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        let _ = self.process.kill().and(self.process.wait());
    }
}

pub struct Cluster {
    /// It is dropped first, so the mounts end before their servers.
    scratch: Scratch,
    pub servers: Vec<Part>,
    pub members: Vec<Part>,
    pub links: Links,
    _minio: Server,
}

/// A loopback address that nothing else uses, so that its ports stay free across a restart.
pub fn own_host() -> String {
    static COUNT: AtomicU8 = AtomicU8::new(1);
    let [low, high, ..] = std::process::id().to_le_bytes();
    format!(
        "127.{}.{low}.{}",
        high % 200 + 1,
        COUNT.fetch_add(1, Ordering::Relaxed)
    )
}

fn urls(addresses: &[String]) -> String {
    addresses
        .iter()
        .map(|address| format!("http://{address}"))
        .collect::<Vec<_>>()
        .join(",")
}

impl Cluster {
    /// With the volume `team`, whose admins are `a` and `b`. `flags` are for each server.
    pub fn new(member_count: usize, flags: &str) -> Self {
        let scratch = Scratch::new();
        let links = Links::default();
        let host = own_host();
        let addresses = |first: usize| {
            (0..member_count)
                .map(|n| format!("{host}:{}", first + n))
                .collect::<Vec<_>>()
        };
        let clients = addresses(12370);
        let peers = addresses(12380);
        let relayed: Vec<String> = peers.iter().map(|peer| links.to(peer)).collect();
        let all = relayed
            .iter()
            .enumerate()
            .map(|(n, peer)| format!("e{n}=http://{peer}"))
            .collect::<Vec<_>>();
        let member = |n: usize| {
            let mut command = scratch.command("etcd");
            let client = &clients[n];
            let arguments = format!(
                "--name e{n} --initial-cluster {} --listen-client-urls http://{client} \
                 --advertise-client-urls http://{client} --listen-peer-urls http://{} \
                 --initial-advertise-peer-urls http://{} --pre-vote",
                all.join(","),
                peers[n],
                relayed[n]
            );
            command.args(arguments.split(' '));
            Part::start(
                &scratch,
                &format!("e{n}"),
                command,
                (vec![relayed[n].clone()], Vec::new()),
            )
        };
        let members = (0..member_count).map(member).collect();
        let minio = Server::minio(&scratch);
        scratch
            .variables
            .borrow_mut()
            .push(("ETCD", urls(&clients)));
        scratch.until("cluster status");
        scratch.sh("offer team");

        let server = |n: usize| {
            let listen = format!("{host}:{}", 17440 + n);
            let mut command = scratch.command(PROGRAM);
            let etcd: Vec<String> = (n..n + member_count)
                .map(|at| links.to(&clients[at % member_count]))
                .collect();
            let own = links.to(&listen);
            let s3 = links.to(minio.endpoint.trim_start_matches("http://"));
            let arguments = format!(
                "serve --cluster {} --node n{n} --listen {listen} --advertise {own} {flags}",
                urls(&etcd)
            );
            command
                .args(arguments.split_whitespace())
                .env("AWS_ENDPOINT_URL", format!("http://{s3}"));
            command.env("ANNAL_STATE_DIR", scratch.path(format!("n{n}-state")));
            scratch
                .variables
                .borrow_mut()
                .push((["N0", "N1", "N2"][n], own.clone()));
            Part::start(&scratch, &format!("n{n}"), command, (etcd, vec![own, s3]))
        };
        let servers: Vec<Part> = (0..3).map(server).collect();
        scratch
            .variables
            .borrow_mut()
            .push(("URL", format!("annal://{}/team", servers[0].other_links[0])));
        let cluster = Self {
            scratch,
            servers,
            members,
            links,
            _minio: minio,
        };
        cluster.await_servers();
        cluster
    }

    pub fn await_servers(&self) {
        // The lease of one that was killed still lists it.
        for (number, server) in self.servers.iter().enumerate() {
            self.until(&format!(
                "same $(grep -c ^Serving n{number}.log) {}",
                server.starts
            ));
        }
        self.until(
            r#"same $(cluster status --json | grep -c '"draining":false') 3; placed team node"#,
        );
    }

    /// The number of the server that has a `role`, `node` or `standby`, for a volume, once one has.
    pub fn server_with(&self, volume: &str, role: &str) -> usize {
        let script = format!("placed {volume} {role} >found");
        self.until(&script);
        self.sh("cut -c2- found").parse().unwrap()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.links.mend();
        for n in (0..3).filter(|_| std::thread::panicking()) {
            let log = std::fs::read_to_string(self.path(format!("n{n}.log"))).unwrap_or_default();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!(
                "n{n}:\n{}",
                lines[lines.len().saturating_sub(30)..].join("\n")
            );
        }
    }
}

impl std::ops::Deref for Cluster {
    type Target = Scratch;

    fn deref(&self) -> &Scratch {
        &self.scratch
    }
}
