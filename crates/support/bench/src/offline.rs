//! Pinned folders at a distance, beside Syncthing and Unison; and with no server, beside a local mount.

use std::net::TcpListener;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use tempfile::TempDir;

use crate::shell::{Process, command, seconds, sh};
use crate::table::Table;
use crate::workloads::Inputs;
use crate::{Options, Result, relay};

const ROUND_TRIP: Duration = Duration::from_millis(50);
const SAVES: usize = 5;

/// `as USER COMMAND` runs a command on that user's machine, and `until_` waits for one to succeed.
const FUNCTIONS: &str = r#"
    export ANNAL_STATE_DIR=$PWD/state ANNAL_CONFIG_DIR=$PWD/config UNISON=$PWD/unison STNOUPGRADE=1
    as() { ANNAL_STATE_DIR=$PWD/$1-state ANNAL_CONFIG_DIR=$PWD/$1-config "${@:2}"; }
    until_() { for _ in $(seq 20000); do "$@" &>/dev/null && return; sleep 0.02; done; return 1; }
    enter() { mkdir -p $1; as $1 $ANNAL mount annal://127.0.0.1:$2/team $1 --server-key $($ANNAL identity) &>/dev/null; }
    rest() { curl -fsS -H 'X-API-Key: benchmark' --unix-socket $1-home/gui "http://localhost/rest/$2"; }
    has_all() { rest $1 db/status?folder=p | tr -d ' \n' | grep '"needTotalItems":0,' | grep '"state":"idle"'; }
"#;

/// Scripts that run in a new folder, with the tree in `$1`. The server listens at `$port`, which `$relay`
/// leads to. It has the folder `near/p`, and the laptop `far/p`.
struct System {
    name: &'static str,
    prepare: &'static str,
    server: &'static str,
    /// Returns once the server has the tree, and has looked at it.
    fill: &'static str,
    /// What runs on the laptop while it is connected, if anything must.
    laptop: Option<&'static str>,
    fetch: &'static str,
    cut: &'static str,
    /// Returns once the changes, the last of which makes `zz`, are at the server.
    reconnect: &'static str,
    /// What it takes after a save, which is nothing if it is to be seen by itself.
    after_save: &'static str,
}

const SYSTEMS: [System; 3] = [
    System {
        name: "Syncthing",
        prepare: r#"mkdir -p near/p far/p; cp -r $1 near/p/tree
            for side in near far; do syncthing generate --home=$side-home --no-default-folder --skip-port-probing &>/dev/null; done
            near=$(syncthing serve --home=near-home --device-id); far=$(syncthing serve --home=far-home --device-id)
            configure() { cat >$1-home/config.xml <<END
<configuration version="36">
<folder id="p" path="$PWD/$1/p" fsWatcherEnabled="true" fsWatcherDelayS="1" rescanIntervalS="3600"><device id="$near"/><device id="$far"/></folder>
<device id="$near"><address>tcp://127.0.0.1:$relay</address></device><device id="$far"><address>dynamic</address></device>
<gui enabled="true"><address>$PWD/$1-home/gui</address><apikey>benchmark</apikey></gui>
<options><listenAddress>$2</listenAddress><globalAnnounceEnabled>false</globalAnnounceEnabled><localAnnounceEnabled>false</localAnnounceEnabled>
<relaysEnabled>false</relaysEnabled><natEnabled>false</natEnabled><stunKeepaliveStartS>0</stunKeepaliveStartS><urAccepted>-1</urAccepted>
<autoUpgradeIntervalH>0</autoUpgradeIntervalH><crashReportingEnabled>false</crashReportingEnabled><startBrowser>false</startBrowser></options>
</configuration>
END
            }
            configure near tcp://127.0.0.1:$port; configure far tcp://127.0.0.1:0"#,
        server: "STMONITORED=1 exec syncthing serve --home=near-home --no-browser",
        fill: r#"scanned() { has_all near | grep -v '"localFiles":0,'; }; until_ scanned"#,
        laptop: Some("STMONITORED=1 exec syncthing serve --home=far-home --no-browser"),
        fetch: r#"files=$(has_all near | grep -oP '"localFiles":\d+,'); whole() { has_all far | grep $files; }; until_ whole"#,
        cut: "",
        reconnect: "until_ test -e near/p/zz; until_ has_all near",
        after_save: "",
    },
    System {
        name: "Unison",
        prepare: "mkdir -p near/p far/p; cp -r $1 near/p/tree",
        server: "exec unison -socket $port -host 127.0.0.1",
        fill: "listens() { (: </dev/tcp/127.0.0.1/$port); }; until_ listens",
        laptop: None,
        fetch: "unison far/p socket://127.0.0.1:$relay/$PWD/near/p -batch -silent",
        cut: "",
        reconnect: "unison far/p socket://127.0.0.1:$relay/$PWD/near/p -batch -silent",
        after_save: "unison far/p socket://127.0.0.1:$relay/$PWD/near/p -batch -silent",
    },
    System {
        name: "annal",
        prepare: "$ANNAL init store; $ANNAL --volume store acl set / others rwx; mkdir -p source/p; cp -r $1 source/p/tree
            $ANNAL --volume store import source /; rm -r source
            for user in near far; do $ANNAL user add store $user $(as $user $ANNAL identity); done",
        server: "exec $ANNAL serve team=store --listen 127.0.0.1:$port",
        fill: "until_ enter near $relay; as near $ANNAL pin near/p",
        laptop: None,
        fetch: "enter far $relay; as far $ANNAL pin far/p",
        cut: "as far $ANNAL unmount far; enter far $nowhere",
        reconnect: "enter far $relay; as far $ANNAL sync far",
        after_save: "",
    },
];

/// It edits, adds, renames and deletes.
const CHANGES: &str = r#"cd far/p; find tree -type f -name '*.*' | sort | sed -n '1~5p' | sed -n 1,750p >../../changed
    sed -n 1,600p ../../changed | while read -r file; do echo more >>"$file"; done
    sed -n 601,675p ../../changed | while read -r file; do mv "$file" "$file.moved"; done
    sed -n 676,750p ../../changed | xargs -d '\n' rm
    mkdir new; for n in $(seq 249); do head -c 8k /dev/urandom >new/$n; done; echo last >zz"#;

/// Each runs in an empty folder, with the tar of the tree in `$1`.
const WORK: [(&str, &str); 4] = [
    ("untar", "tar -xf $1; sync ."),
    (
        "`git add` and `git commit`",
        "git init -q; git add .; git -c user.name=b -c user.email=b@example.invalid -c gc.auto=0 commit -qm all",
    ),
    (
        "1,000 SQLite commits",
        "(echo 'create table t(x);'; seq -f 'insert into t values (%g);' 1000) | sqlite3 db",
    ),
    ("`rm -rf`", "rm -rf ./* .git; sync ."),
];

struct Site {
    home: TempDir,
    variables: String,
    server: Option<Process>,
}

impl Site {
    fn new(system: &System, options: &Options) -> Result<Self> {
        let free_port = || {
            TcpListener::bind("127.0.0.1:0")?
                .local_addr()
                .map(|address| address.port())
        };
        let port = free_port()?;
        let link = relay::Link {
            round_trip: ROUND_TRIP,
            bits_per_second: None,
        };
        let mut site = Self {
            home: TempDir::with_prefix_in("annal-bench-", &options.scratch)?,
            variables: format!(
                "{FUNCTIONS}port={port}; relay={}; nowhere={}\n",
                relay::start(port, link)?,
                free_port()?
            ),
            server: None,
        };
        site.sh(system.prepare, &[&options.tree])?;
        site.server = Some(site.start(system.server)?);
        site.sh(system.fill, &[])?;
        site.sh("sync", &[])?;
        Ok(site)
    }

    fn sh(&self, script: &str, arguments: &[&Path]) -> Result<()> {
        sh(
            self.home.path(),
            &format!("{}{script}", self.variables),
            arguments,
        )
        .map(drop)
    }

    fn start(&self, script: &str) -> Result<Process> {
        let mut command = command(
            self.home.path(),
            &format!("{}{script}", self.variables),
            &[],
        )?;
        Ok(Process(
            command
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()?,
        ))
    }

    /// Times a script from the start of what runs on the laptop, and returns that.
    fn connect(&self, system: &System, script: &str) -> Result<(f64, Option<Process>)> {
        let mut laptop = None;
        let time = seconds(|| {
            laptop = system.laptop.map(|script| self.start(script)).transpose()?;
            self.sh(script, &[])
        })?;
        Ok((time, laptop))
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let _ = self.sh("for point in $(findmnt -rno TARGET | grep ^$PWD/); do $ANNAL unmount $point || true; done", &[]);
    }
}

pub fn run(options: &Options) -> Result<()> {
    let mut table = Table::default();
    for _ in 0..options.rounds * usize::from(options.wants("sync")) {
        for system in &SYSTEMS {
            if options.systems.is_empty() || options.systems.iter().any(|name| name == system.name)
            {
                travel(system, options, &mut table)?;
            }
        }
    }
    table.print("Seconds, at 50 ms", "faster peer ÷ annal", |row| {
        Some(
            table
                .median(row, "Syncthing")?
                .min(table.median(row, "Unison")?)
                / table.median(row, "annal")?,
        )
    });
    if options.wants("work") {
        work(options)?;
    }
    Ok(())
}

fn travel(system: &System, options: &Options, table: &mut Table) -> Result<()> {
    const COMPARE: &str = "until_ diff -rq --no-dereference -x .stfolder near/p far/p";
    let site = Site::new(system, options)?;
    let (time, laptop) = site.connect(system, system.fetch)?;
    table.add("fetch the tree", system.name, time);
    site.sh(COMPARE, &[])?;
    drop(laptop);
    site.sh(system.cut, &[])?;
    site.sh(CHANGES, &[])?;
    site.sh(
        "if mountpoint -q far; then as far $ANNAL unmount far; fi; sync",
        &[],
    )?;
    let (time, _laptop) = site.connect(system, system.reconnect)?;
    table.add("reconnect after 1,000 changes", system.name, time);
    site.sh(COMPARE, &[])?;
    for save in 0..SAVES {
        std::thread::sleep(Duration::from_secs(1));
        let script = format!(
            "echo {save} >far/p/zz\n{}\nuntil_ grep -x {save} near/p/zz",
            system.after_save
        );
        table.add(
            "a save, until another machine has it",
            system.name,
            seconds(|| site.sh(&script, &[]))?,
        );
    }
    Ok(())
}

fn work(options: &Options) -> Result<()> {
    let inputs = Inputs::prepare(options)?;
    let tar = inputs.folder.path().join("tree.tar");
    let system = System {
        prepare: "$ANNAL init store; $ANNAL --volume store acl set / others rwx; $ANNAL user add store far $(as far $ANNAL identity)",
        fill: "until_ enter far $port; mkdir far/p; as far $ANNAL pin far/p; $ANNAL mount --create own local; mkdir local/p",
        ..SYSTEMS[2]
    };
    let mut table = Table::default();
    for _ in 0..options.rounds {
        let site = Site::new(&system, options)?;
        site.sh(system.cut, &[])?;
        for (row, script) in WORK {
            for (column, folder) in [
                ("a local mount", "local/p"),
                ("pinned, with no server", "far/p"),
            ] {
                table.add(
                    row,
                    column,
                    seconds(|| site.sh(&format!("cd {folder}; {script}"), &[&tar]))?,
                );
            }
        }
    }
    table.print("Seconds", "ratio", |row| {
        Some(table.median(row, "pinned, with no server")? / table.median(row, "a local mount")?)
    });
    Ok(())
}
