//! WebDAV and NFS, beside `rclone serve` on a plain folder and on an encrypted one.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use crate::shell::{command, seconds, sh};
use crate::systems::{Instance, System};
use crate::table::Table;
use crate::{Options, Result};

const PLAIN: &str = "rclone";
const ENCRYPTED: &str = "rclone on gocryptfs";

/// `$1` holds `big`, and 2,000 source files in `small`.
const FUNCTIONS: &str = r#"
    export ANNAL_STATE_DIR=$PWD/state ANNAL_CONFIG_DIR=$PWD/config RCLONE_CONFIG=/dev/null
    dav() { curl -sSf -u "any:$(cat pass)" "$@"; }
    url=http://127.0.0.1:$port/dav/team
    nfs() { echo "nfs://127.0.0.1/$export/$1?nfsport=$port&mountport=$port&version=3&auto-traverse-mounts=0"; }
"#;

/// Each with whether it writes. One that reads follows a restart of the server.
type Workloads = &'static [(&'static str, bool, &'static str)];

const WEBDAV: Workloads = &[
    ("WebDAV: put 1 GiB", true, "dav -T $1/big $url/big"),
    (
        "WebDAV: get it",
        false,
        "test $(dav $url/big -o /dev/null -w '%{size_download}') = $((1 << 30))",
    ),
    (
        "WebDAV: put 2,000 source files, 4 at a time",
        true,
        "dav -X MKCOL $url/small; dav -Z --parallel-max 4 -T \"$1/small/[1-2000]\" $url/small/",
    ),
    (
        "WebDAV: list them",
        false,
        "test $(dav -X PROPFIND -H 'Depth: 1' $url/small/ | grep -o '</D:response>' | wc -l) = \
         2001",
    ),
    (
        "WebDAV: get them, 4 at a time",
        false,
        "test $(dav -Z --parallel-max 4 \"$url/small/[1-2000]\" | wc -c) = $(cat $1/small.bytes)",
    ),
];

const NFS: Workloads = &[
    ("NFS: write 1 GiB", true, "nfs-cp $1/big \"$(nfs big)\""),
    ("NFS: read it", false, "nfs-cat \"$(nfs big)\" >/dev/null"),
    (
        "NFS: write 500 source files",
        true,
        "for n in {1..500}; do nfs-cp $1/small/$n \"$(nfs $n)\"; done",
    ),
    (
        "NFS: list them",
        false,
        "test $(nfs-ls \"$(nfs '')\" | wc -l) = 501",
    ),
    (
        "NFS: read them",
        false,
        "for n in {1..500}; do nfs-cat \"$(nfs $n)\"; done >/dev/null",
    ),
];

struct Server {
    child: Child,
    start: String,
}

impl Server {
    fn start(instance: &Instance, is_nfs: bool) -> Result<Self> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let is_annal = instance.system.name == "annal";
        let start = format!(
            "port={port} export={}{FUNCTIONS}",
            if is_annal { "team" } else { "" }
        );
        // Without its cache, rclone takes no writes over NFS.
        let serve = match (is_annal, is_nfs) {
            (true, false) => "$ANNAL serve team=store --http 127.0.0.1:$port",
            (true, true) => "$ANNAL serve team=store --nfs 127.0.0.1:$port --as guest",
            (false, false) => "rclone serve webdav mnt/ --addr 127.0.0.1:$port --baseurl /dav/team",
            (false, true) => {
                "rclone serve nfs mnt/ --addr 127.0.0.1:$port --vfs-cache-mode writes \
                 --cache-dir $PWD/cache"
            }
        };
        let child = command(
            instance.home.path(),
            &format!("{start}exec {serve} &>serve.log"),
            &[],
        )?
        .stdout(Stdio::null())
        .spawn()?;
        let server = Self { child, start };
        let began = Instant::now();
        while TcpStream::connect(("127.0.0.1", port)).is_err()
            || (is_annal && instance.sh("grep Serving serve.log").is_err())
        {
            if began.elapsed() > Duration::from_secs(30) {
                return Err(instance.sh("cat serve.log")?.into());
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = rustix::process::kill_process(
            rustix::process::Pid::from_child(&self.child),
            rustix::process::Signal::TERM,
        );
        let _ = self.child.wait();
    }
}

pub fn run(options: &Options) -> Result<()> {
    let inputs = tempfile::TempDir::with_prefix_in("annal-bench-", &options.scratch)?;
    let prepare = r#"head -c 1G /dev/urandom >big; mkdir small; n=0
        find "$1" -type f -size -100k | sort | sed -n 1,2000p | while read -r file; do cp "$file" small/$((++n)); done
        cat small/* | wc -c >small.bytes; sync -f ."#;
    sh(inputs.path(), prepare, &[&options.tree])?;
    let [plain, encrypted, _] = System::peers();
    let create = "export ANNAL_STATE_DIR=$PWD/state ANNAL_CONFIG_DIR=$PWD/config; $ANNAL init store; $ANNAL --volume store acl set / others rwx
        $ANNAL user add store guest $($ANNAL identity); $ANNAL --volume store share / --rights rw >pass";
    let annal = System {
        name: "annal",
        create: create.into(),
        mount: String::new(),
        unmount: "",
        program: None,
    };
    let systems = [
        System {
            name: PLAIN,
            ..plain
        },
        System {
            name: ENCRYPTED,
            ..encrypted
        },
        annal,
    ];
    let mut table = Table::default();
    for _ in 0..options.rounds {
        for (workloads, is_nfs) in [(WEBDAV, false), (NFS, true)] {
            if !options.only.is_empty()
                && !options
                    .only
                    .iter()
                    .any(|part| workloads[0].0.contains(part))
            {
                continue;
            }
            for system in systems.iter().filter(|system| {
                options.systems.is_empty()
                    || options
                        .systems
                        .iter()
                        .any(|name| system.name.starts_with(name))
            }) {
                let mut instance = Instance::new(system, &options.scratch)?;
                for (name, writes, script) in workloads {
                    instance.remount()?;
                    let server = Server::start(&instance, is_nfs)?;
                    let time = seconds(|| {
                        sh(
                            instance.home.path(),
                            &format!("{}{script}", server.start),
                            &[inputs.path()],
                        )?;
                        if *writes { instance.sync() } else { Ok(()) }
                    })?;
                    table.add(name, system.name, time);
                    // It is not timed, which favours rclone: what it has acknowledged is only in
                    // its cache, in the clear.
                    instance
                        .sh("while grep -rqs 'Dirty.: true' cache/vfsMeta; do sleep 0.5; done")?;
                    drop(server);
                    instance.sh("rm -rf cache")?;
                }
            }
        }
    }
    table.print("Seconds", "rclone ÷ annal", |row| {
        Some(table.median(row, PLAIN)? / table.median(row, "annal")?)
    });
    Ok(())
}
