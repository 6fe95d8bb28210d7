//! Drives the built program from outside, on real mounts in a scratch folder.

pub mod browser;
pub mod cluster;
pub mod relay;
pub mod servers;
pub mod team;
pub mod tree;
pub mod user;

use std::cell::RefCell;
use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_annal");

/// A scratch folder. Scripts run in it, with `annal` on their path and the state directory `state`.
pub struct Scratch {
    folder: tempfile::TempDir,
    pub variables: RefCell<Vec<(&'static str, String)>>,
}

impl Scratch {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::set_permissions(&folder, std::fs::Permissions::from_mode(0o755)).unwrap();
        Self {
            folder,
            variables: RefCell::default(),
        }
    }

    /// With a new volume in `store`, mounted at `mnt`.
    pub fn mounted() -> Self {
        let scratch = Self::new();
        scratch.sh("annal mount --create --allow-other store mnt");
        scratch
    }

    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(path)
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let search_path = format!(
            "{}:{}",
            Path::new(PROGRAM).parent().unwrap().display(),
            std::env::var("PATH").unwrap()
        );
        let mut command = Command::new(program);
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("AWS_")) {
            command.env_remove(name);
        }
        command
            .current_dir(self.folder.path())
            .stdin(Stdio::null())
            .env("PATH", search_path)
            .env("TOP", self.folder.path());
        command
            .env("ANNAL_CONFIG_DIR", self.path("config"))
            .env("ANNAL_STATE_DIR", self.path("state"))
            .envs([
                ("ANNAL_PASSPHRASE", "correct horse"),
                ("TZ", "UTC"),
                ("LC_ALL", "C.UTF-8"),
                ("no_proxy", "127.0.0.1,localhost"),
            ]);
        command.envs(self.variables.borrow().iter().cloned());
        command
    }

    fn run(&self, script: &str) -> Output {
        self.command("timeout")
            .args([
                "-k",
                "5",
                "300",
                "bash",
                "-euo",
                "pipefail",
                "-c",
                &format!("{HELPERS}\n{script}"),
            ])
            .output()
            .unwrap()
    }

    /// Runs a script that must succeed, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let done = self.run(script);
        let printed = String::from_utf8_lossy(&done.stdout).trim_end().to_owned();
        assert!(
            done.status.success(),
            "{script}\n{}\n{printed}\n{}",
            done.status,
            String::from_utf8_lossy(&done.stderr)
        );
        printed
    }

    #[track_caller]
    pub fn json(&self, command: &str) -> Vec<Value> {
        self.sh(&format!("{command} --json"))
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// The command must fail with status 2, a cause that holds `cause`, and a hint.
    #[track_caller]
    pub fn refused(&self, command: &str, cause: &str) {
        let done = self.run(command);
        let said = String::from_utf8_lossy(&done.stderr);
        let line = |start: &str| {
            said.lines()
                .find(|line| line.starts_with(start))
                .unwrap_or_default()
        };
        assert_eq!(done.status.code(), Some(2), "{command}\n{said}");
        assert!(
            line("cause: ").contains(cause)
                && line("error: ").len() > 12
                && line("hint: ").len() > 12,
            "{command}\n{said}"
        );
    }

    /// Waits for a script to succeed.
    #[track_caller]
    pub fn until(&self, script: &str) {
        let deadline = Instant::now() + Duration::from_secs(90);
        while !self.run(script).status.success() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(100));
        }
        assert!(Instant::now() < deadline, "never true: {script}");
    }
}

impl Scratch {
    /// One whose mount was taken away tries for ever to flush, if its stores are deleted first.
    fn end_daemons(&self) {
        let mark = format!("TOP={}", self.folder.path().display());
        for process in std::fs::read_dir("/proc").unwrap().flatten() {
            let read = |name| std::fs::read(process.path().join(name)).unwrap_or_default();
            let has = |name, word: &str| {
                read(name)
                    .split(|byte| *byte == 0)
                    .any(|part| part == word.as_bytes())
            };
            if has("cmdline", "daemon") && has("environ", &mark) {
                let _ = Command::new("kill")
                    .arg("-KILL")
                    .arg(process.file_name())
                    .output();
            }
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // Taking a mount away makes its daemon end.
        let script = r#"findmnt -rno TARGET | grep "^$TOP/" | sort -r | while read -r point; do timeout 20 annal unmount "$point" || umount -l "$point"; done"#;
        self.run(script);
        self.end_daemons();
    }
}

/// Shell functions for the scripts.
const HELPERS: &str = r#"
trap 'echo "failed at: $BASH_COMMAND" >&2' ERR
# An empty result is also what a command that failed leaves, so `silent` checks for that.
silent() { local said; said=$("$@") || return; [ -z "$said" ] || { printf 'printed: %s\n' "$said" >&2; return 1; }; }
same() { [ "$1" = "$2" ] && [ -n "$2" ] || { printf 'got:      %s\nexpected: %s\n' "$1" "$2" >&2; return 1; }; }
fails() { local why=$1 said; shift; if said=$("$@" 2>&1); then echo "did not fail: $*" >&2; return 1; fi; grep -qi -- "$why" <<<"$said" || same "$said" "$why"; }
exits() { local expected=$1 status=0; shift; "$@" || status=$?; same $status $expected; }
now() { sleep 0.02; date -u +%FT%T.%NZ; sleep 0.02; }
# Runs a command in a process group of its own, as a shell at a prompt does.
typed() { setsid -w "$@"; }
last_action() { annal log "${1:-.}" --actions -n1 --json | grep -oP '"action":"\Ka\d+'; }
actions() { annal log --actions "$@" | cut -c39- | tr -s ' ' | paste -sd'|'; }
on_terminal() { script -qec "$*" /dev/null | tr -d '\r'; }
noise() { head -c "$1" /dev/urandom; }
pid() { annal status "$1" --json | grep -oP '"pid":\K\d+'; }
crash() { local p; p=$(pid "$1"); kill -9 "$p"; while [ -e /proc/$p/fd/0 ]; do sleep 0.02; done; }
nobody() { setpriv --reuid 65534 --regid 65534 --clear-groups "$@"; }
unproved() { env -u ANNAL_PASSPHRASE "$@"; }
elsewhere() { ANNAL_STATE_DIR=$(mktemp -dp "$TOP") "$@"; }
as() { local user=$1; shift; ANNAL_CONFIG_DIR=$TOP/$user-config ANNAL_STATE_DIR=$TOP/$user-state ANNAL_PASSPHRASE= "$@"; }
enter() { mkdir "$1" 2>/dev/null || true; as "$1" annal mount "$URL" "$1" --server-key "$(annal identity)" "${@:2}"; }
join() { annal user add store "$1" "$(as "$1" annal identity)" "${@:2}"; enter "$1"; }
cluster() { annal cluster "$@" --cluster "$ETCD"; }
offer() { annal init s3://bucket/$1; for user in a b; do annal user add s3://bucket/$1 $user "$(as $user annal identity)" --admin; done; cluster add $1 s3://bucket/$1; }
placed() { cluster status --json | grep "\"volume\":\"$1\"" | grep -oP "\"$2\":\"\K\w+"; }
dav() { curl -sS --path-as-is -u "any:$TOKEN" -X "$1" "http://$HTTP/dav/team$2" "${@:3}"; }
answers() { same "$(dav "${@:2}" -o /dev/null -w '%{http_code}')" "$1"; }
nfs() { echo "nfs://127.0.0.1/team$1?nfsport=${NFS#*:}&mountport=${NFS#*:}&version=3"; }
health() { annal status "$1" --json | grep -oP '"health":"\K[a-z-]+'; }
fill() { cp -r /usr/include/linux "$1"; noise "${2:-3M}" >"$1/big"; }
sums() { (cd "$1"; find . -type f -exec md5sum {} + | sort); }
# A sum of the blocks that are not all zeros, so that a terabyte of holes takes no time. Whence 3 is SEEK_DATA.
sparse_sum() { perl -e 'open F, "<", shift or die; for ($at = 0; $at = sysseek F, $at, 3; $at += 65536) {
     $at -= $at % 65536; sysseek F, $at, 0; sysread F, $_, 65536 or die; print "$at $_" if /[^\0]/ }' "$1" | md5sum; }
describe() { (cd "$1"; find . -printf '%p %y %m %U:%G %T@ %l' \( -type d -o -printf ' %s %n' \) -printf '\n'; find . -type b,c -exec stat -c '%n %t:%T' {} +
     find . -type f -size -50M -exec md5sum {} +; find . -type f ! -size -50M -print0 | while read -rd '' f; do echo "$f $(sparse_sum "$f" || echo $RANDOM)"; done
     getfattr -RPhdm- -e hex . | paste -s | sed 's/\t$//; s/\t\t/\n/g') | LC_ALL=C sort; }
bytes() { find "$@" -type f ! -name reserve -printf '%s\n' | awk '{ sum += $1 } END { printf "%d\n", sum }'; }
largest() { find "$@" -type f ! -name reserve -printf '%s %p\n' | sort -n | tail -1 | cut -d' ' -f2; }
rot() { for f; do printf ROT | dd of="$f" bs=1 seek=$(($(stat -c %s "$f") / 2)) conv=notrunc status=none; done; }
"#;
