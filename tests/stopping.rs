//! A clean stop loses nothing, and what is written through a mapping counts as written.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::process::{Child, Stdio};

use crate::support::team::Team;
use crate::support::{PROGRAM, Scratch};

/// Puts each line that it is given at the start of a file, through a shared mapping, and never
/// syncs.
const MAPPER: &str = r#"
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
int main(int count, char **words) {
    char line[99], *page = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, open(words[1], O_RDWR), 0);
    while (fgets(line, sizeof line, stdin)) { memcpy(page, line, strlen(line) - 1); puts("done"); fflush(stdout); }
}
"#;

struct Mapper(Child);

impl Mapper {
    fn new(scratch: &Scratch, path: &str) -> Self {
        std::fs::write(scratch.path("mapper.c"), MAPPER).unwrap();
        scratch.sh("cc mapper.c -o mapper");
        let mut command = scratch.command(scratch.path("mapper"));
        Self(
            command
                .arg(path)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }

    fn put(&mut self, text: &str) {
        writeln!(self.0.stdin.as_ref().unwrap(), "{text}").unwrap();
        let mut answer = String::new();
        BufReader::new(self.0.stdout.as_mut().unwrap())
            .read_line(&mut answer)
            .unwrap();
        assert_eq!(answer, "done\n");
    }
}

impl Drop for Mapper {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Reads `f` from the stores or the server, and not from the kernel's pages.
fn stored(scratch: &Scratch, folder: &str) -> String {
    scratch.sh(&format!(
        "annal --volume store export {folder} | tar -xO --wildcards '*f'"
    ))
}

fn commands_see_a_mapping(scratch: &Scratch, mount: &str) {
    scratch.sh(&format!(
        "printf zero >{mount}/f; annal snapshot create {mount} first"
    ));
    let mut mapper = Mapper::new(scratch, &format!("{mount}/f"));
    mapper.put("snap");
    assert_eq!(
        scratch.sh(&format!(
            "annal snapshot create {mount} second; cat {mount}/f@@second"
        )),
        "snap"
    );
    mapper.put("fork");
    assert_eq!(
        scratch.sh(&format!(
            "annal branch create {mount} other >&2; cat {mount}/f@@other"
        )),
        "fork"
    );

    mapper.put("late");
    scratch.sh(&format!("annal restore {mount}/f@@first"));
    drop(mapper);
    assert_eq!(
        scratch.sh(&format!(
            "cat {mount}/f; echo; cat {mount}/f@@prev; sync {mount}"
        )),
        "zero\nlate"
    );
    assert_eq!(stored(scratch, "/"), "zero");
}

#[test]
fn a_snapshot_a_branch_and_a_restore_see_what_is_in_a_mapping() {
    commands_see_a_mapping(&Scratch::mounted(), "mnt");
}

#[test]
fn commands_see_a_mapping_on_a_served_mount() {
    let team = Team::new();
    commands_see_a_mapping(&team, "admin");
}

fn a_signal_keeps_all_that_succeeded(scratch: &Scratch, mount: &str) {
    scratch.sh(&format!("printf zero >{mount}/f"));
    let mut mapper = Mapper::new(scratch, &format!("{mount}/f"));
    mapper.put("last");
    let log = std::fs::File::create(scratch.path(mount).join("log")).unwrap();
    let daemon = scratch.sh(&format!("p=$(pid {mount}); kill $p; echo $p"));
    let mut written = 0;
    while log.write_all_at(b"x", written).is_ok() {
        written += 1;
    }
    scratch.until(&format!("[ ! -e /proc/{daemon}/fd/0 ]"));
    assert_eq!(
        scratch.sh("annal --volume store export /log | tar -xO | wc -c"),
        written.to_string()
    );
    assert_eq!(stored(scratch, "/"), "last");
}

#[test]
fn a_signal_stores_every_write_that_succeeded() {
    a_signal_keeps_all_that_succeeded(&Scratch::mounted(), "mnt");
}

#[test]
fn a_signal_to_a_served_mount_stores_every_write_that_succeeded() {
    let team = Team::new();
    a_signal_keeps_all_that_succeeded(&team, "admin");
}

#[test]
fn umount_returns_once_the_daemon_has_stored_everything_and_ended() {
    // `umount` looks for its helper in /sbin, so this namespace gets one of its own.
    Scratch::new().sh(&format!(
        r#"
        mkdir sbin bound; ln -s {PROGRAM} sbin/umount.fuse.annal; export -f same fails pid noise
        unshare -m bash -euxo pipefail -c '
            mount --bind sbin /sbin; trap "umount -ilq bound mnt || true" EXIT
            annal mount --create store mnt; mount --bind mnt bound; umount bound; ls mnt
            exec 3<mnt; fails "in use" umount mnt; exec 3<&-
            for point in mnt "$PWD/mnt"; do
                daemon=$(pid mnt); noise 20M | tee original >mnt/f; umount "$point"; [ ! -e /proc/$daemon/fd/0 ]
                annal mount store mnt; cmp original mnt/f
            done
            annal unmount mnt'"#
    ));
}

#[test]
fn a_mount_waits_for_a_daemon_that_is_still_storing() {
    Scratch::mounted().sh(
        "noise 20M | tee original >mnt/f; umount -i mnt; annal mount store mnt; cmp original mnt/f",
    );
}
