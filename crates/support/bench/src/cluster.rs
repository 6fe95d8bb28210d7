//! Three servers over MinIO and three members of etcd: how long a fault pauses a client, and what
//! many volumes cost.

use std::net::TcpListener;
use std::process::Stdio;

use tempfile::TempDir;

use crate::history::{SIZES, path_of, write_tar};
use crate::shell::{Process, command, seconds, sh};
use crate::systems::{memory_bytes, peak_bytes};
use crate::table::Table;
use crate::{Options, Result};

const VOLUMES: usize = 200;
/// The default memory has room for this many on each of the three servers, with their standbys.
const AT_ONCE: usize = 9;
const IDLE_SECONDS: u32 = 30;

const FUNCTIONS: &str = r#"
    export ANNAL_STATE_DIR=$PWD/state ANNAL_CONFIG_DIR=$PWD/config
    cluster() { $ANNAL cluster "$@" --cluster $ETCD; }
    await() { local end=$((SECONDS + 120)); until eval "$1" &>/dev/null; do [ $SECONDS -lt $end ] || return; sleep 0.1; done; }
    placed() { cluster status --json | grep "\"volume\":\"$1\"" | grep -oP "\"$2\":\"n\K\d"; }
    create() { $ANNAL init s3://bucket/$1; $ANNAL user add s3://bucket/$1 user $($ANNAL identity) --admin; }
    enter() { mkdir -p $1; ANNAL_STATE_DIR=$PWD/client $ANNAL mount annal://$HOSTS/$1 $1 --server-key $($ANNAL identity); }
"#;

struct Cluster {
    servers: Vec<Process>,
    _others: Vec<Process>,
    ports: Vec<u16>,
    variables: String,
    home: TempDir,
}

impl Cluster {
    fn new(options: &Options) -> Result<Self> {
        let home = TempDir::with_prefix_in("annal-bench-", &options.scratch)?;
        let (minio, endpoint) = crate::stores::start_minio(home.path())?;
        let sockets = (0..9)
            .map(|_| TcpListener::bind("127.0.0.1:0"))
            .collect::<std::io::Result<Vec<_>>>()?;
        let ports = sockets
            .into_iter()
            .map(|socket| Ok(socket.local_addr()?.port()))
            .collect::<Result<Vec<_>>>()?;
        let list = |first: usize, prefix: &str| {
            let one = |n: usize| {
                format!(
                    "{}127.0.0.1:{}",
                    prefix.replace('#', &n.to_string()),
                    ports[first + n]
                )
            };
            [0, 1, 2].map(one).join(",")
        };
        let variables = format!(
            "export AWS_ENDPOINT_URL={endpoint}; HOSTS={} ETCD={}",
            list(0, ""),
            list(3, "http://")
        );
        let mut others = vec![minio];
        for n in 0..3 {
            let script = format!(
                "own=http://127.0.0.1:{} peer=http://127.0.0.1:{}; exec etcd --name e{n} \
                 --initial-cluster {} --listen-client-urls $own --advertise-client-urls $own \
                 --listen-peer-urls $peer --initial-advertise-peer-urls $peer &>e{n}.log",
                ports[3 + n],
                ports[6 + n],
                list(6, "e#=http://")
            );
            others.push(Process(command(home.path(), &script, &[])?.spawn()?));
        }
        let cluster = Self {
            servers: Vec::new(),
            _others: others,
            ports,
            variables,
            home,
        };
        cluster.sh("await 'cluster status'").map(|_| cluster)
    }

    fn sh(&self, script: &str) -> Result<String> {
        sh(
            self.home.path(),
            &format!("{FUNCTIONS}{}\n{script}", self.variables),
            &[],
        )
    }

    fn spawn(&self, script: &str) -> Result<Process> {
        let mut command = command(
            self.home.path(),
            &format!("{FUNCTIONS}{}\n{script}", self.variables),
            &[],
        )?;
        Ok(Process(command.stdout(Stdio::null()).spawn()?))
    }

    /// With an empty state directory, as on a new machine.
    fn serve(&self, n: usize, flags: &str) -> Result<Process> {
        let server = self.spawn(&format!(
            "rm -rf n{n}; ANNAL_STATE_DIR=$PWD/n{n} exec $ANNAL serve --cluster $ETCD --node \
             n{n} --listen 127.0.0.1:{} {flags} 2>>n{n}.log",
            self.ports[n]
        ))?;
        self.sh(&format!("await \"cluster status | grep '^server n{n}'\""))
            .map(|_| server)
    }

    fn start(&mut self, flags: &str) -> Result<()> {
        self.servers.clear();
        self.sh("await \"! cluster status | grep ^server\"")?;
        (0..3)
            .map(|n| self.serve(n, flags))
            .collect::<Result<_>>()
            .map(|servers| self.servers = servers)
    }

    fn most(&self, measure: impl Fn(&str) -> Result<u64>) -> Result<u64> {
        self.servers.iter().try_fold(0, |most, server| {
            Ok(most.max(measure(&server.0.id().to_string())?))
        })
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = self.sh(
            "for point in $(findmnt -rno TARGET | grep ^$PWD/); do $ANNAL unmount $point || \
             umount -l $point; done",
        );
    }
}

pub fn run(options: &Options) -> Result<()> {
    let is_wanted = |name| options.only.is_empty() || options.only.iter().any(|only| only == name);
    is_wanted("faults").then(|| faults(options)).transpose()?;
    is_wanted("volumes")
        .then(|| many_volumes(options))
        .transpose()
        .map(drop)
}

/// Each time is from the fault until the client has synced a write, and has read a file that it has
/// never seen.
fn faults(options: &Options) -> Result<()> {
    let mut table = Table::default();
    let rng = &mut fastrand::Rng::with_seed(1);
    for (column, files) in SIZES {
        let mut cluster = Cluster::new(options)?;
        write_tar(&cluster.home.path().join("files.tar"), files)?;
        cluster.sh("create v; $ANNAL --volume s3://bucket/v import files.tar /; rm files.tar")?;
        // An import can end in the middle of a merge, whose output stays until the volume is next
        // written.
        for (when, script) in [
            ("imported", ""),
            ("after `gc`", "$ANNAL gc s3://bucket/v >/dev/null;"),
        ] {
            let bytes: f64 = cluster
                .sh(&format!("{script} du -sb data/bucket/v/run | cut -f1"))?
                .trim()
                .parse()?;
            table.add(
                &format!("(the index {when}, in bytes for each file)"),
                column,
                bytes / files as f64,
            );
        }
        table.add(
            "(its objects)",
            column,
            cluster.sh("ls data/bucket/v/run | wc -l")?.trim().parse()?,
        );
        cluster.start("")?;
        cluster.sh("cluster add v s3://bucket/v; enter v")?;
        let mut busy =
            cluster.spawn("while [ ! -e stop ]; do date >>v/busy; sync v/busy; sleep 0.1; done")?;
        for fault in (0..options.rounds).flat_map(|_| ["kill", "`move`", "pause"]) {
            let placed =
                cluster.sh("await 'placed v standby'; sleep 3; placed v node; placed v standby")?;
            let [holder, standby] = placed
                .lines()
                .map(str::parse)
                .collect::<std::result::Result<Vec<usize>, _>>()?[..]
            else {
                return Err("the volume has no standby".into());
            };
            let pid = cluster.servers[holder].0.id();
            let file = path_of(rng.usize(..files));
            let script = match fault {
                "kill" => format!("kill -KILL {pid}"),
                "pause" => format!("kill -STOP {pid}"),
                _ => format!("cluster move v n{}", 3 - holder - standby),
            };
            let time = seconds(|| {
                cluster
                    .sh(&format!(
                        "{script}; date >>v/probe; sync v/probe; cat v/{file}"
                    ))
                    .map(drop)
            })?;
            table.add(fault, column, time);
            if fault == "`move`" {
                cluster.sh("cluster move v")?;
            } else {
                cluster.servers[holder].0.kill()?;
                cluster.servers[holder] = cluster.serve(holder, "")?;
            }
        }
        cluster.sh("touch stop")?;
        if !busy.0.wait()?.success() {
            return Err("the busy client has failed".into());
        }
    }
    table.print("Working again after (s)", "ratio", |row| {
        Some(table.median(row, SIZES[1].0)? / table.median(row, SIZES[0].0)?)
    });
    Ok(())
}

fn many_volumes(options: &Options) -> Result<()> {
    let mut cluster = Cluster::new(options)?;
    let mut table = Table::default();
    let mut add = |row: &str, figure: f64| table.add(row, "the busiest server", figure);
    let mib = |bytes: u64| (bytes >> 20) as f64;
    let ticks = |pid: &str| {
        Ok(sh(
            "/".as_ref(),
            &format!("awk '{{ print $14 + $15 }}' /proc/{pid}/stat"),
            &[],
        )?
        .trim()
        .parse()?)
    };
    let each = |at_once: usize, script: &str| {
        format!(
            "export -f enter create cluster; export HOSTS ETCD; seq -f v%g {VOLUMES} | xargs \
             -n1 -P{at_once} bash -euc '{script}' bench"
        )
    };
    cluster.start("")?;
    add(
        "with no volume (MiB)",
        mib(cluster.most(|pid| memory_bytes(pid, "VmRSS"))?),
    );
    cluster.sh(&each(4, "create $1; cluster add $1 s3://bucket/$1"))?;
    let before = cluster.most(ticks)?;
    cluster.sh(&format!("sleep {IDLE_SECONDS}"))?;
    add(
        &format!("{VOLUMES} idle volumes (MiB)"),
        mib(cluster.most(|pid| memory_bytes(pid, "VmRSS"))?),
    );
    add(
        "the same (% of a core)",
        (cluster.most(ticks)? - before) as f64 / f64::from(IDLE_SECONDS),
    );

    let work =
        "head -c 16M /dev/urandom >$1/noise; cp -rT /usr/include/linux $1/tree; sync $1/noise";
    cluster.sh(&each(
        AT_ONCE,
        &format!("enter $1; {work}; $ANNAL unmount $1"),
    ))?;
    add(
        &format!("each written to, {AT_ONCE} at a time: peak of 512 (MiB)"),
        mib(cluster.most(peak_bytes)?),
    );

    let memory = 96 + 64 * (2 * VOLUMES).div_ceil(3);
    cluster.start(&format!("--memory {memory}MiB"))?;
    cluster.sh(&each(4, "enter $1"))?;
    cluster.sh(&each(AT_ONCE, work))?;
    add(
        &format!("all mounted and written to: peak of {memory} (MiB)"),
        mib(cluster.most(peak_bytes)?),
    );
    let pid = cluster.servers[0].0.id();
    let script = format!(
        "kill -KILL {pid}; {}",
        each(VOLUMES, "date >>$1/probe; sync $1/probe")
    );
    add(
        "all working again after a kill (s)",
        seconds(|| cluster.sh(&script).map(drop))?,
    );
    table.print("", "", |_| None);
    Ok(())
}
