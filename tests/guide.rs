//! The commands of `docs/guide.md`, typed by an ordinary user. `…` there stands for any output.

use crate::support::{PROGRAM, Scratch};

const NEXT: &str = "-- next --\n";

#[test]
fn each_command_prints_what_the_guide_shows() {
    let blocks = include_str!("../docs/guide.md").split("```console").skip(1);
    let typed = blocks.flat_map(|block| block.split("```").next().unwrap().split("\n$ ").skip(1));
    let steps: Vec<_> = typed
        .map(|step| step.split_once('\n').unwrap_or((step, "")))
        .collect();
    let scratch = Scratch::new();
    let script = steps
        .iter()
        .map(|(command, _)| format!("{command}\necho {NEXT}"));
    std::fs::write(
        scratch.path("typed"),
        format!("set -m\n{}", script.collect::<String>()),
    )
    .unwrap();
    // Some machines keep /dev/fuse for root, so this has one of its own.
    let printed = scratch.sh(&format!(r#"
        mkdir home dev; cp {PROGRAM} .; chown 65534 home; unset ANNAL_STATE_DIR ANNAL_CONFIG_DIR XDG_STATE_HOME XDG_CONFIG_HOME; export -f nobody
        HOME=$PWD/home PATH=$PWD:$PATH unshare -m bash -ec 'mount -t tmpfs none dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse
            trap "umount -lq home/work home/try || true" EXIT; nobody bash -e typed; echo end'"#));
    let printed: Vec<&str> = printed.split(NEXT).collect();
    assert!(steps.len() > 20 && printed.len() == steps.len() + 1);
    for ((command, shown), printed) in steps
        .iter()
        .zip(printed)
        .filter(|((_, shown), _)| shown.trim() != "…")
    {
        assert_eq!(printed.trim(), shown.trim(), "{command}");
    }
}
