//! A served volume near and far, beside sshfs over ssh.

use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::shell::{command, seconds, sh};
use crate::table::Table;
use crate::workloads::{Inputs, in_parallel, read_file, read_tree, write_file};
use crate::{Options, Result, relay};

const DELAYS: [(&str, u64); 2] = [("0 ms", 0), ("50 ms", 50)];
const SMALL_TREE_ENTRIES: usize = 187;
const CLIENTS: usize = 100;
const FILES_IN_ONE_FOLDER: usize = 4000;

/// `as USER COMMAND` runs a command on that user's machine.
const FUNCTIONS: &str = r#"
    export ANNAL_STATE_DIR=$PWD/state ANNAL_CONFIG_DIR=$PWD/config
    as() { ANNAL_STATE_DIR=$PWD/$1-state ANNAL_CONFIG_DIR=$PWD/$1-config "${@:2}"; }
"#;

/// Scripts that run in the server's folder, with `$port`, and for mounts `$user` and `$point`.
struct System {
    name: &'static str,
    prepare: &'static str,
    serve: &'static str,
    mount: &'static str,
    unmount: &'static str,
}

/// Its users are no admins, so the server checks the rules.
const ANNAL: System = System {
    name: "annal",
    prepare: "$ANNAL init store; $ANNAL --volume store acl set / others rwx
        for user in one two; do $ANNAL user add store $user $(as $user $ANNAL identity); done",
    serve: "exec $ANNAL serve team=store --listen 127.0.0.1:$port",
    mount: "ANNAL_STATE_DIR=$(mktemp -dp $PWD) ANNAL_CONFIG_DIR=$PWD/$user-config \
        $ANNAL mount annal://127.0.0.1:$port/team $point --server-key $($ANNAL identity)",
    unmount: "$ANNAL unmount $point",
};

const SSHFS: System = System {
    name: "sshfs",
    prepare: "mkdir -p store /run/sshd; for key in host user; do ssh-keygen -qt ed25519 -N '' -f $key; done
        printf '%s\n' \"HostKey $PWD/host\" \"AuthorizedKeysFile $PWD/user.pub\" 'StrictModes no' 'PidFile none' \
            'PasswordAuthentication no' 'Subsystem sftp internal-sftp' >sshd_config",
    serve: "exec $(command -v sshd) -D -f sshd_config -o ListenAddress=127.0.0.1:$port",
    mount: "sshfs -p $port -F none -o \
         IdentityFile=$PWD/user,StrictHostKeyChecking=no,UserKnownHostsFile=/dev/null \
         127.0.0.1:$PWD/store $point &>sshfs.log",
    unmount: "fusermount3 -u $point; sync -f store",
};

struct Site {
    system: &'static System,
    home: TempDir,
    server: Child,
    /// Where clients connect.
    port: u16,
}

impl Site {
    /// With no delay given, there is no relay.
    fn new(system: &'static System, options: &Options, delay_millis: Option<u64>) -> Result<Self> {
        let home = TempDir::with_prefix_in("annal-bench-", &options.scratch)?;
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        sh(home.path(), &format!("{FUNCTIONS}{}", system.prepare), &[])?;
        let server = command(
            home.path(),
            &format!("{FUNCTIONS}port={port}; {}", system.serve),
            &[],
        )?
        .stdout(Stdio::null())
        .spawn()?;
        let mut site = Self {
            system,
            home,
            server,
            port,
        };
        let began = Instant::now();
        while let Err(error) = TcpStream::connect(("127.0.0.1", port)) {
            if began.elapsed() > Duration::from_secs(30) {
                return Err(error.into());
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        site.port = delay_millis.map_or(Ok(port), |delay| {
            relay::start(
                port,
                relay::Link {
                    round_trip: Duration::from_millis(delay),
                    bits_per_second: None,
                },
            )
        })?;
        Ok(site)
    }

    fn sh(&self, point: &str, script: &str) -> Result<String> {
        sh(
            self.home.path(),
            &format!("{FUNCTIONS}port={}; point={point}; {script}", self.port),
            &[],
        )
    }

    /// Each mount starts with empty caches.
    fn mount(&self, user: &str, point: &str) -> Result<PathBuf> {
        self.sh(
            point,
            &format!("user={user}; mkdir -p $point; {}", self.system.mount),
        )
        .map(|_| self.home.path().join(point))
    }

    /// Times `work` on a new mount, until that is unmounted.
    fn time_writing(&self, work: impl FnOnce(&Path) -> Result<()>) -> Result<f64> {
        let root = self.mount("one", "a")?;
        seconds(|| work(&root).and_then(|()| self.sh("a", self.system.unmount).map(drop)))
    }

    /// Gives `work` another user's new mount.
    fn reading<T>(&self, work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        let result = work(&self.mount("two", "b")?)?;
        self.sh("b", self.system.unmount).map(|_| result)
    }

    fn round_trips(&self, root: &Path, script: &str) -> Result<f64> {
        let so_far = || -> Result<f64> {
            let status: serde_json::Value =
                serde_json::from_str(&sh(root, "$ANNAL status . --json", &[])?)?;
            Ok(status["server"]["round_trips"]
                .as_f64()
                .ok_or("the status has no round trips")?)
        };
        let before = so_far()?;
        sh(root, script, &[])?;
        Ok(so_far()? - before)
    }

    fn unpack_and_read(&self, tar: &Path, mut add: impl FnMut(&str, f64)) -> Result<()> {
        add(
            "unpack and unmount",
            self.time_writing(|root| {
                sh(
                    root,
                    "mkdir tree; tar -xf $1 -C tree --no-same-owner",
                    &[tar],
                )
                .map(drop)
            })?,
        );
        add(
            "cold read by a second client",
            self.reading(|root| {
                seconds(|| read_tree(&root.join("tree"), &mut vec![0; 128 << 10]))
            })?,
        );
        Ok(())
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let _ = self.sh(
            "",
            &format!(
                "for point in $(findmnt -rno TARGET | grep ^$PWD/); do {} || true; done",
                self.system.unmount
            ),
        );
        let _ = self.server.kill().and(self.server.wait());
    }
}

pub fn run(options: &Options) -> Result<()> {
    let inputs = Inputs::prepare(options)?;
    let parts = [
        ("tree", tree as fn(&Options, &Inputs) -> _),
        ("small", small_tree),
        ("large", large_file),
        ("folder", one_folder),
        ("crowd", crowd),
    ];
    for (_, part) in parts
        .iter()
        .filter(|(name, _)| options.only.is_empty() || options.only.iter().any(|only| only == name))
    {
        part(options, &inputs)?;
    }
    Ok(())
}

fn tree(options: &Options, inputs: &Inputs) -> Result<()> {
    let folder = inputs.folder.path();
    let mut table = Table::default();
    let deepest = sh(
        folder,
        r"cd $1; find . -type f -size -32k ! -empty -printf '%d %p\n' | sort -n | sed -n '$s/^[0-9]* //p'",
        &[&options.tree.canonicalize()?],
    )?;
    for (column, delay) in (0..options.rounds).flat_map(|_| DELAYS) {
        let site = Site::new(&ANNAL, options, Some(delay))?;
        site.unpack_and_read(&folder.join("tree.tar"), |row, time| {
            table.add(&format!("{row} (s)"), column, time)
        })?;
        let trips = site.reading(|root| {
            site.round_trips(root, &format!("cat 'tree/{}'", deepest.trim_end()))
        })?;
        table.add(
            &format!(
                "a cold file {} folders deep (round trips)",
                deepest.matches('/').count()
            ),
            column,
            trips,
        );
        site.time_writing(|root| sh(root, "cp -r $1/origin/.git tree", &[folder]).map(drop))?;
        site.reading(|root| {
            // The first runs bring git's index up to date.
            sh(
                root,
                "git -C tree status -s; sleep 5; git -C tree status -s; sleep 5",
                &[],
            )?;
            let mut trips = 0.0;
            let time = seconds(|| {
                site.round_trips(root, "git -C tree status -s")
                    .map(|count| trips = count)
            })?;
            table.add("a warm `git status` (s)", column, time);
            table.add("a warm `git status` (round trips)", column, trips);
            Ok(())
        })?;
    }
    table.print("", "50 ms ÷ 0 ms", |row| {
        Some(table.median(row, DELAYS[1].0)? / table.median(row, DELAYS[0].0)?)
            .filter(|_| row.ends_with("(s)"))
    });
    Ok(())
}

fn beside_sshfs(table: &Table, heading: &str) {
    table.print(heading, "sshfs ÷ annal", |row| {
        Some(table.median(row, SSHFS.name)? / table.median(row, ANNAL.name)?)
    });
}

fn small_tree(options: &Options, inputs: &Inputs) -> Result<()> {
    let folder = inputs.folder.path();
    let mut table = Table::default();
    let script = format!(
        "(cd $1; find . | sort | sed -n 1,{SMALL_TREE_ENTRIES}p) | tar -cf small.tar -C $1 \
         --no-recursion -T -"
    );
    sh(folder, &script, &[&options.tree.canonicalize()?])?;
    for system in (0..options.rounds).flat_map(|_| [&SSHFS, &ANNAL]) {
        let site = Site::new(system, options, Some(DELAYS[1].1))?;
        site.unpack_and_read(&folder.join("small.tar"), |row, time| {
            table.add(row, system.name, time)
        })?;
    }
    beside_sshfs(
        &table,
        &format!("{SMALL_TREE_ENTRIES} entries at 50 ms (s)"),
    );
    Ok(())
}

fn large_file(options: &Options, inputs: &Inputs) -> Result<()> {
    let mut table = Table::default();
    for system in (0..options.rounds).flat_map(|_| [&SSHFS, &ANNAL]) {
        let site = Site::new(system, options, None)?;
        table.add(
            "write and unmount",
            system.name,
            site.time_writing(|root| write_file(&root.join("big"), &inputs.noise))?,
        );
        table.add(
            "read by a second client",
            system.name,
            site.reading(|root| seconds(|| read_file(&root.join("big"), &mut vec![0; 1 << 20])))?,
        );
    }
    beside_sshfs(&table, "1 GiB at 0 ms (s)");
    Ok(())
}

/// The same files each time, shared out among the clients.
fn one_folder(options: &Options, _: &Inputs) -> Result<()> {
    let mut table = Table::default();
    for (column, delay) in (0..options.rounds).flat_map(|_| [("0 ms", None), ("2 ms", Some(2))]) {
        let site = Site::new(&ANNAL, options, delay)?;
        let roots = (0..8)
            .map(|client| site.mount(["one", "two"][client % 2], &format!("c{client}")))
            .collect::<Result<Vec<_>>>()?;
        for clients in [1, 2, 8] {
            let name = format!("by{clients}");
            std::fs::create_dir(roots[0].join(&name))?;
            let create = |client: usize| {
                let folder = roots[client].join(&name);
                for file in (client..FILES_IN_ONE_FOLDER).step_by(clients) {
                    std::fs::write(folder.join(file.to_string()), "some text")?;
                }
                std::fs::File::open(folder)?.sync_all()
            };
            table.add(
                &clients.to_string(),
                column,
                seconds(|| in_parallel(clients, create))?,
            );
            if std::fs::read_dir(roots[0].join(&name))?.count() != FILES_IN_ONE_FOLDER {
                return Err("files are missing".into());
            }
        }
    }
    table.print(
        "Clients that create 4,000 files in one folder (s)",
        "÷ one client, at 0 ms",
        |row| Some(table.median(row, "0 ms")? / table.median("1", "0 ms")?),
    );
    Ok(())
}

/// One user browses while another copies, and then a hundred clients work at once.
fn crowd(options: &Options, inputs: &Inputs) -> Result<()> {
    let site = Site::new(&ANNAL, options, None)?;
    let mut table = Table::default();
    site.time_writing(|root| {
        sh(
            root,
            "mkdir tree; tar -xf $1/tree.tar -C tree --no-same-owner; seq 400 | xargs mkdir; \
             for n in $(seq 400); do echo $n >$n/f; done",
            &[inputs.folder.path()],
        )?;
        write_file(&root.join("big"), &inputs.noise)
    })?;
    // Each version is a question for the server, whatever has been cached.
    let browse = |root: &Path| -> Result<f64> {
        let mut times = (1..=400)
            .map(|n| seconds(|| Ok(std::fs::read(root.join(format!("{n}/f@@v1"))).map(drop)?)))
            .collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        Ok(times[times.len() * 99 / 100] * 1e3)
    };
    table.add(
        "99th percentile of opening an old version, alone (ms)",
        "annal",
        site.reading(browse)?,
    );
    let copier = site.mount("one", "a")?;
    let mut copying = command(
        &copier,
        "while [ ! -e ../stop ]; do dd if=big of=copy bs=1M iflag=direct status=none; done",
        &[],
    )?
    .spawn()?;
    let beside = site.reading(browse);
    site.sh("a", "touch stop")?;
    copying.wait()?;
    table.add(
        "the same, while another user copies 1 GiB (ms)",
        "annal",
        beside?,
    );
    site.sh("a", ANNAL.unmount)?;
    for client in 0..CLIENTS {
        site.mount(["one", "two"][client % 2], &format!("c{client}"))
            .map(drop)?;
    }
    let work = format!(
        "for n in $(seq 0 {}); do (cd c$n; ls -lR tree >/dev/null; head -c 20M /dev/urandom >$((n + 1))/noise; cp -r $((n + 101)) $((n + 1))
            dd if=big of=/dev/null bs=1M skip=$((n * 10)) count=20 status=none; echo $n >>400/log; sync .) & jobs+=($!); done
        for job in ${{jobs[@]}}; do wait $job; done; [ $(sort -u c0/400/log | wc -l) = {CLIENTS} ]",
        CLIENTS - 1
    );
    table.add(
        &format!("{CLIENTS} clients each list the tree, write 20 MiB and read 20 MiB (s)"),
        "annal",
        seconds(|| site.sh("", &work).map(drop))?,
    );
    table.add(
        "the server's peak memory (MiB)",
        "annal",
        (crate::systems::peak_bytes(&site.server.id().to_string())? >> 20) as f64,
    );
    table.print("", "", |_| None);
    Ok(())
}
