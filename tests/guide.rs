//! The manual's commands, typed by an ordinary user.
//!
//! In a `console` block, `…` stands for any output. A line `<!-- $ COMMAND -->` is run too, for what
//! the text only describes.

use crate::support::servers::Server;
use crate::support::{PROGRAM, Scratch};

const NEXT: &str = "-- next --\n";

/// Each command, with what it is shown to print.
fn steps(page: &str) -> Vec<(&str, String)> {
    let mut steps: Vec<(&str, String)> = Vec::new();
    let mut is_console = false;
    for line in page.lines() {
        let hidden = line
            .strip_prefix("<!-- $ ")
            .and_then(|rest| rest.strip_suffix(" -->"));
        if line.starts_with("```") {
            is_console = line == "```console";
        } else if let Some(command) = hidden {
            steps.push((command, "…".into()));
        } else if let (Some(command), true) = (line.strip_prefix("$ "), is_console) {
            steps.push((command, String::new()));
        } else if is_console {
            steps.last_mut().unwrap().1 += &format!("{line}\n");
        }
    }
    steps
}

fn fits(printed: &str, shown: &str) -> bool {
    match shown.split_once('…') {
        None => printed == shown,
        Some((start, rest)) => printed.strip_prefix(start).is_some_and(|after| {
            (0..=after.len()).any(|at| after.get(at..).is_some_and(|end| fits(end, rest)))
        }),
    }
}

fn follow(scratch: &Scratch, page: &str) {
    let steps = steps(page);
    let script: String = steps
        .iter()
        .map(|(command, _)| format!("{command}\necho {NEXT}"))
        .collect();
    std::fs::write(scratch.path("typed"), format!("set -m\n{script}")).unwrap();
    // Some machines keep /dev/fuse for root, so this has one of its own.
    let printed = scratch.sh(&format!(r#"
        mkdir home dev; cp {PROGRAM} .; chown 65534 home; unset ANNAL_STATE_DIR ANNAL_CONFIG_DIR XDG_STATE_HOME XDG_CONFIG_HOME; export -f nobody
        HOME=$PWD/home PATH=$PWD:$PATH unshare -m bash -ec 'mount -t tmpfs none dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse
            trap "findmnt -rnt fuse.annal -o TARGET | grep ^$HOME | xargs -r umount -lq || true" EXIT; nobody bash -e typed; echo end'"#));
    let printed: Vec<&str> = printed.split(NEXT).collect();
    assert!(steps.len() > 4 && printed.len() == steps.len() + 1);
    for ((command, shown), printed) in steps.iter().zip(printed) {
        assert!(
            fits(printed.trim(), shown.trim()),
            "$ {command}\n{printed}\nis shown as:\n{shown}"
        );
    }
}

#[test]
fn the_guide() {
    follow(&Scratch::new(), include_str!("../docs/guide.md"));
}

#[test]
fn backing_up() {
    let scratch = Scratch::new();
    let _server = Server::minio(&scratch);
    follow(&scratch, include_str!("../docs/backup.md"));
}
