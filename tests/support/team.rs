//! A served volume. In scripts, `join USER` adds a user and mounts at `USER`, and `enter USER
//! FLAGS` only mounts.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use super::{PROGRAM, Scratch};

pub struct Team {
    /// It is dropped first, so the mounts end before their server.
    scratch: Scratch,
    server: Server,
    pub address: String,
    /// For NFS, 9P and HTTP, if it offers them.
    pub gateways: Vec<String>,
}

/// A process that is killed when this is dropped.
pub struct Server(pub Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and(self.0.wait());
    }
}

impl Scratch {
    /// Starts a command that stays, and returns the first `count` URLs that it prints.
    pub fn serve(&self, arguments: &str, count: usize) -> (Server, Vec<String>) {
        let mut server = Server(
            self.command(PROGRAM)
                .args(arguments.split(' '))
                .arg("--json")
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        );
        let lines = BufReader::new(server.0.stdout.as_mut().unwrap())
            .lines()
            .take(count);
        let url = |line: String| {
            serde_json::from_str::<serde_json::Value>(&line).unwrap()["url"]
                .as_str()
                .unwrap()
                .to_owned()
        };
        let urls: Vec<String> = lines.map(|line| url(line.unwrap())).collect();
        assert_eq!(urls.len(), count, "{arguments}");
        (server, urls)
    }
}

/// Returns the addresses that it has taken.
fn serve(scratch: &Scratch, address: &str, gateways: &[String]) -> (Server, String, Vec<String>) {
    let others = if let [nfs, ninep, http] = gateways {
        format!(" --nfs {nfs} --9p {ninep} --http {http} --as guest")
    } else {
        String::new()
    };
    let (server, urls) = scratch.serve(
        &format!("serve team=store --listen {address}{others}"),
        1 + gateways.len(),
    );
    let mut addresses: Vec<String> = urls
        .iter()
        .map(|url| url.split('/').nth(2).unwrap().into())
        .collect();
    let mut variables = scratch.variables.borrow_mut();
    variables.extend([
        ("URL", urls[0].clone()),
        ("SERVER", server.0.id().to_string()),
    ]);
    variables.extend(
        ["NFS", "NINEP", "HTTP"]
            .into_iter()
            .zip(addresses[1..].iter().cloned()),
    );
    (server, addresses.remove(0), addresses)
}

impl Team {
    /// With the volume in `store`, and an admin's mount at `admin`.
    pub fn new() -> Self {
        Self::with("", &[])
    }

    /// It also listens at `$NFS` and `$NINEP` as the user `guest`, and at `$HTTP`. `$TOKEN` opens
    /// all of it.
    pub fn with_gateways() -> Self {
        let prepare = r#"annal user add store guest "$(as guest annal identity)"; annal --volume store acl set / guest rwx"#;
        let team = Self::with(prepare, &vec!["127.0.0.1:0".to_owned(); 3]);
        let token = team.sh("annal share admin --rights rw --history");
        team.variables.borrow_mut().push(("TOKEN", token));
        team
    }

    fn with(prepare: &str, gateways: &[String]) -> Self {
        let scratch = Scratch::new();
        scratch.sh(&format!("annal init store\n{prepare}"));
        let (server, address, gateways) = serve(&scratch, "127.0.0.1:0", gateways);
        scratch.sh("join admin --admin");
        Self {
            scratch,
            server,
            address,
            gateways,
        }
    }

    pub fn stop(&mut self, signal: &str) -> std::process::ExitStatus {
        self.sh(&format!("kill -{signal} $SERVER"));
        self.server.0.wait().unwrap()
    }

    pub fn start(&mut self) {
        self.server = serve(&self.scratch, &self.address, &self.gateways).0;
    }
}

impl std::ops::Deref for Team {
    type Target = Scratch;

    fn deref(&self) -> &Scratch {
        &self.scratch
    }
}
