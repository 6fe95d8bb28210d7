//! What the rest of the system asks of a mount: options, namespaces, overlayfs and flags.

use crate::support::team::Team;
use crate::support::{PROGRAM, Scratch};

#[test]
fn the_options_of_mount_take_effect() {
    Scratch::new().sh(&format!(r#"
        ln -s {PROGRAM} mount.annal; mkdir mnt; annal init store
        with() {{ ./mount.annal store mnt -o "$1"; }}
        options() {{ findmnt -no OPTIONS mnt | tr , '\n' | grep -xE 'r[ow]|no(exec|suid|dev)|sync' | paste -sd,; }}

        with rw,noexec,nosuid,nodev,user,lazytime,strictatime,comment=x; same "$(options)" rw,nosuid,nodev,noexec
        cp /bin/true mnt; fails 'permission denied' mnt/true
        ./mount.annal annal mnt -o remount,ro,nosuid,nodev -t fuse.annal; fails read-only touch mnt/f; mnt/true; annal unmount mnt
        with ro,noexec,user=ada,exec,suid,dev,rw; same "$(options)" rw; annal unmount mnt
        fails "'--nosymfollow'" with nosymfollow

        with sync; same "$(options)" rw,nosuid,nodev,sync
        pending() {{ annal status mnt --json | grep -oP '"pending_bytes":\K\d+'; }}
        mkdir mnt/d; same "$(pending)" 0; exec 3>mnt/d/f; echo kept >&3; crash mnt; exec 3>&-
        with defaults; same "$(cat mnt/d/f)" kept"#));
}

#[test]
fn a_program_in_the_past_has_no_privileges_even_where_the_present_has() {
    Scratch::new().sh(r#"
        annal mount --create --allow-other --mount-option suid store mnt; cp /usr/bin/id mnt; chmod u+s mnt/id
        annal snapshot create mnt then; same "$(nobody mnt/id -u) $(nobody mnt/id@@then -u)" '0 65534'"#);
}

#[test]
fn a_daemon_leaves_its_callers_process_group_only_after_mounting() {
    // autofs lets only that group mount, and this kernel may have no autofs.
    Scratch::new().sh(r#"
        annal init store; mkdir mnt
        strace -f -o calls -e trace=setsid,setpgid,mount annal mount store mnt &
        until grep -qs setsid calls; do kill -0 $!; sleep 0.1; done; annal unmount mnt; wait
        same "$(grep -oP '\b(setsid|setpgid|mount)(?=\()' calls | paste -s)" $'mount\tsetsid'"#);
}

#[test]
fn a_full_disk_under_the_state_directory_stops_nothing() {
    Scratch::new().sh(r#"
        mkdir state; mount -t tmpfs -o size=4M,nr_inodes=64 tmpfs state; trap 'umount -l state' EXIT
        use_up() { cat /dev/zero >>state/filler || true; for n in $(seq 64); do touch state/filler$n || break; done; }
        annal mount --create store mnt; echo old >mnt/old; use_up
        for n in 1 2 3; do echo $n >mnt/new; sync mnt; annal gc mnt; done; annal unmount mnt
        annal mount store mnt; echo 4 >mnt/new; sync mnt; crash mnt
        rm state/*/log; use_up; annal mount store mnt; same "$(cat mnt/old mnt/new)" $'old\n4'; annal unmount mnt

        annal mount --foreground store mnt 2>/dev/full &
        until mountpoint -q mnt; do kill -0 $!; sleep 0.1; done; echo 5 >mnt/new; annal unmount mnt; wait $!
        exits 2 annal status nowhere 2>/dev/full; exits 2 annal status store >/dev/full"#);
}

#[test]
fn a_daemon_is_reached_from_other_namespaces_and_never_taken_for_dead() {
    let scratch = Scratch::mounted();
    for namespaces in [
        "--net",
        "--net --mount --pid --fork --mount-proc",
        "--net --user --map-root-user",
    ] {
        scratch.sh(&format!(
            r#"
            unshare {namespaces} annal snapshot create mnt s; unshare {namespaces} annal snapshot list store | grep -w s
            annal snapshot delete mnt s --yes"#
        ));
    }
    // As in a container that is given only the folder.
    scratch.refused(
        "elsewhere unshare --net annal status mnt",
        "cannot be reached",
    );
    scratch.refused(
        "elsewhere unshare --net annal unmount mnt",
        "cannot be reached",
    );
    scratch.refused(
        "elsewhere unshare --net annal mount store mnt",
        "already mounted",
    );
    scratch.refused(
        "mkdir other; elsewhere unshare --net --pid --fork annal mount store other",
        "has a writer",
    );
    scratch.sh(r#"
        echo kept >mnt/f; unshare --net --pid --fork annal unmount mnt; annal mount store mnt; same "$(cat mnt/f)" kept
        crash mnt; elsewhere unshare --net annal unmount mnt 2>&1 | grep 'had ended'"#);
}

fn flags_are_kept(scratch: &Scratch, mount: &str) {
    scratch.sh(&format!(
        r#"
        flags() {{ lsattr -d "$1" | cut -d' ' -f1 | sed 's/-//g; s/^$/none/'; }}
        cd {mount}; mkdir d; echo text >f; same "$(flags f)" none
        chattr +dA f; chattr +d d; mkdir d/below; touch d/new; annal snapshot create . flagged
        same "$(flags f) $(flags d/below) $(flags d/new)" 'dA d d'
        getfattr -dm- f >"$TOP/attributes"; [ ! -s "$TOP/attributes" ]
        for flag in i a S C; do fails 'not supported' chattr +$flag f; done
        chattr -dA f; same "$(flags f) $(flags .@@flagged/f)" 'none dA'; fails read-only chattr -d .@@flagged/f
        annal restore f@@flagged; same "$(flags f)" dA"#
    ));
}

#[test]
fn the_flags_of_chattr_have_a_history() {
    let scratch = Scratch::mounted();
    flags_are_kept(&scratch, "mnt");
    scratch.sh("annal unmount mnt; annal mount store mnt; lsattr mnt/f | grep -q dA");
}

#[test]
fn a_server_keeps_the_flags_of_chattr() {
    flags_are_kept(&Team::new(), "admin");
}

fn overlayfs_works(scratch: &Scratch, mount: &str) {
    scratch.sh(&format!(r#"
        mkdir plain over; trap 'umount -q over || true' EXIT
        for layers in '{mount} plain' 'plain {mount}'; do
            read -r lower rest <<<"$layers"
            mkdir -p $lower/low/d $rest/up $rest/work; for name in a b c d/e; do echo $name >$lower/low/$name; done
            mount -t overlay -o lowerdir=$lower/low,upperdir=$rest/up,workdir=$rest/work overlay over
            echo more >>over/a; mv over/b over/moved; rm -r over/c over/d; mkdir over/d
            same "$(cd over; find . -mindepth 1 | sort | xargs; cat a moved)" $'./a ./d ./moved\na\nmore\nb'; umount over
        done
        same "$(stat -c '%F %t:%T' {mount}/up/b) $(cat {mount}/up/b@@prev)" 'character special file 0:0 b'
        annal check {mount}"#));
}

#[test]
fn overlayfs_takes_a_mount_as_either_layer() {
    overlayfs_works(&Scratch::mounted(), "mnt");
}
