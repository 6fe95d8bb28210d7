//! A served volume. In scripts, `join USER` adds a user and mounts at `USER`, and `enter USER FLAGS` only mounts.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use super::{PROGRAM, Scratch};

pub struct Team {
    /// It is dropped first, so the mounts end before their server.
    scratch: Scratch,
    server: Server,
    pub address: String,
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and(self.0.wait());
    }
}

fn serve(scratch: &Scratch, address: &str) -> (Server, String) {
    let mut command = scratch.command(PROGRAM);
    let mut server = Server(
        command.args(["serve", "team=store", "--json", "--listen", address]).stdout(Stdio::piped()).spawn().unwrap(),
    );
    let line = BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let url = serde_json::from_str::<serde_json::Value>(&line).unwrap()["url"].as_str().unwrap().to_owned();
    scratch.variables.borrow_mut().extend([("URL", url.clone()), ("SERVER", server.0.id().to_string())]);
    (server, url.split('/').nth(2).unwrap().into())
}

impl Team {
    /// With the volume in `store`, and an admin's mount at `admin`.
    pub fn new() -> Self {
        let scratch = Scratch::new();
        scratch.sh("annal init store");
        let (server, address) = serve(&scratch, "127.0.0.1:0");
        scratch.sh("join admin --admin");
        Self { scratch, server, address }
    }

    /// Returns whether the server ended with success.
    pub fn stop(&mut self, signal: &str) -> bool {
        self.sh(&format!("kill -{signal} $SERVER"));
        self.server.0.wait().unwrap().success()
    }

    pub fn start(&mut self) {
        self.server = serve(&self.scratch, &self.address).0;
    }
}

impl std::ops::Deref for Team {
    type Target = Scratch;

    fn deref(&self) -> &Scratch {
        &self.scratch
    }
}
