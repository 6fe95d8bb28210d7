//! An ordinary user with a machine of their own: a home folder, an empty `/tmp`, and a volume that is
//! mounted at `~/work`.

use super::{PROGRAM, Scratch};

/// Runs a script as that user, in the mount. It must succeed. `/srv/shared` is outside their home, and
/// they can write it.
#[track_caller]
pub fn as_a_user(script: &str) {
    let scratch = Scratch::new();
    let start = r#"
        trap 'echo "failed at: $BASH_COMMAND" >&2' ERR
        export GIT_AUTHOR_NAME=t GIT_AUTHOR_EMAIL=t@example.invalid GIT_COMMITTER_NAME=t GIT_COMMITTER_EMAIL=t@example.invalid
        cd; echo "$ANNAL_PASSPHRASE" >passphrase; unset ANNAL_PASSPHRASE
        annal mount --create vault work --passphrase-file passphrase >/dev/null; cd work
        job() { annal run --name "$1" "${@:3}" -- bash -euc "$2"; }
        branches() { annal branch list --json | grep -oP '"name":"\K[^"]+' | xargs; }
        await() { for _ in $(seq 600); do eval "$1" && return; sleep 0.05; done; return 1; }
    "#;
    std::fs::write(scratch.path("script"), format!("{start}\n{script}")).unwrap();
    // Some machines keep /dev/fuse for root. The mounts of other tests must not be kept alive.
    scratch.sh(&format!(r#"
        mkdir bin dev; mkdir -m 1777 tmp; install -d -o 65534 -g 65534 home shared; cp {PROGRAM} bin
        unset ANNAL_STATE_DIR ANNAL_CONFIG_DIR XDG_STATE_HOME XDG_CONFIG_HOME XDG_RUNTIME_DIR TMPDIR; export -f nobody same fails exits silent pid crash now
        HOME=/srv/home PATH=/srv/bin:/usr/bin:/bin unshare -m bash -ec '
            mount -t tmpfs none dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse; mount --bind . /srv; cd /
            findmnt -rno TARGET | grep ^/tmp/ | sort -r | xargs -r umount -lqc || true; mount --bind /srv/tmp /tmp
            trap "umount -laq -t fuse.annal || true" EXIT; nobody bash -euo pipefail /srv/script'"#));
}
