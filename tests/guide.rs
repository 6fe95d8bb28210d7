//! The manual's commands, typed by an ordinary user.
//!
//! In a `console` block, `…` stands for any output. A line `<!-- $ COMMAND -->` is run too, for what
//! the text only describes, and nothing after `<!-- not run -->` is. The server's address is put on
//! loopback.

use std::net::TcpListener;
use std::path::Path;

use crate::support::servers::Server;
use crate::support::{PROGRAM, Scratch};

const NEXT: &str = "-- next --\n";

/// Each command, with what it is shown to print.
fn steps(page: &str) -> Vec<(&str, String)> {
    let mut steps: Vec<(&str, String)> = Vec::new();
    let mut is_console = false;
    for line in page.lines().take_while(|line| *line != "<!-- not run -->") {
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

fn read(page: impl AsRef<Path>) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(page)).unwrap()
}

fn follow(scratch: &Scratch, page: &str) {
    let free = TcpListener::bind("127.0.0.1:0").and_then(|port| port.local_addr());
    let address = free.unwrap().to_string();
    let page = read(page)
        .replace("0.0.0.0:7447", &address)
        .replace("files.example:7447", &address);
    let steps = steps(&page);
    let script: String = steps
        .iter()
        .map(|(command, _)| match command.starts_with("annal review") {
            // Like diff, it exits with 1 if there are differences.
            true => format!("{{ {command}\n}} || [ $? = 1 ]\necho {NEXT}"),
            false => format!("{command}\necho {NEXT}"),
        })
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

macro_rules! pages {
    ($($test:ident: $page:literal,)*) => {$(
        #[test]
        fn $test() {
            follow(&Scratch::new(), $page);
        }
    )*};
}

pages! {
    the_readme: "README.md",
    the_guide: "docs/guide.md",
    moving_a_project_in: "docs/adopt.md",
    getting_a_file_back: "docs/get-back.md",
    undoing_a_command: "docs/undo.md",
    running_an_agent: "docs/jobs.md",
    using_git: "docs/git.md",
    sharing: "docs/sharing.md",
    working_offline: "docs/offline.md",
    freeing_space: "docs/space.md",
    recovering: "docs/recovery.md",
}

#[test]
fn backing_up() {
    let scratch = Scratch::new();
    let _server = Server::minio(&scratch);
    follow(&scratch, "docs/backup.md");
}

#[test]
fn every_link_leads_to_a_page_and_a_heading() {
    let top = Path::new(env!("CARGO_MANIFEST_DIR"));
    let docs = std::fs::read_dir(top.join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let pages = docs.chain(["README.md", "CHANGELOG.md"].map(|name| top.join(name)));
    let anchor_of = |line: &str| {
        let title = line
            .strip_prefix('#')?
            .trim_start_matches('#')
            .trim()
            .to_lowercase();
        Some(
            title
                .replace(
                    |sign: char| !sign.is_alphanumeric() && !" -".contains(sign),
                    "",
                )
                .replace(' ', "-"),
        )
    };
    for page in pages.filter(|page| page.extension() == Some("md".as_ref())) {
        let text = read(&page);
        let links = text
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                page.clone()
            } else {
                page.with_file_name(file)
            };
            let has_anchor = || {
                read(&target)
                    .lines()
                    .filter_map(anchor_of)
                    .any(|own| own == anchor)
            };
            assert!(
                target.exists() && (anchor.is_empty() || has_anchor()),
                "{link} in {page:?}"
            );
        }
    }
}
