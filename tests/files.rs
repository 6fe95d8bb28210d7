//! What programs expect of a Linux file system, beyond what the conformance suites try.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, RenameFlags, SeekFrom};
use rustix::io::Errno;

use crate::support::Scratch;

#[test]
fn a_temporary_file_can_be_given_a_name() {
    let scratch = Scratch::mounted();
    let mut file = File::from(
        rustix::fs::open(
            scratch.path("mnt"),
            OFlags::TMPFILE | OFlags::RDWR,
            Mode::RUSR,
        )
        .unwrap(),
    );
    file.write_all(b"unnamed").unwrap();
    assert_eq!(
        (file.metadata().unwrap().nlink(), scratch.sh("ls -A mnt")),
        (0, String::new())
    );
    rustix::fs::linkat(
        CWD,
        format!("/proc/self/fd/{}", file.as_raw_fd()),
        CWD,
        scratch.path("mnt/named"),
        AtFlags::SYMLINK_FOLLOW,
    )
    .unwrap();
    drop(file);
    assert_eq!(scratch.sh("cat mnt/named mnt/named@@/*"), "unnamedunnamed");
}

#[test]
fn every_rename_flag_is_done_or_refused() {
    let scratch = Scratch::mounted();
    scratch.sh("echo a >mnt/a; mkdir mnt/b; echo b >mnt/b/in");
    let rename = |to: &str, flags| {
        rustix::fs::renameat_with(CWD, scratch.path("mnt/a"), CWD, scratch.path(to), flags)
    };
    assert_eq!(
        rename("mnt/b/in", RenameFlags::NOREPLACE),
        Err(Errno::EXIST)
    );
    assert_eq!(rename("mnt/b", RenameFlags::WHITEOUT), Err(Errno::ISDIR));
    assert_eq!(rename("mnt/b", RenameFlags::EXCHANGE), Ok(()));
    assert_eq!(
        scratch.sh("annal unmount mnt; annal mount store mnt; cat mnt/b mnt/a/in"),
        "a\nb"
    );
    assert_eq!(rename("mnt/c", RenameFlags::WHITEOUT), Ok(()));
    assert_eq!(
        scratch.sh("stat -c '%F %t:%T' mnt/a; cat mnt/c/in"),
        "character special file 0:0\nb"
    );
}

#[test]
fn a_sparse_file_reaches_the_largest_size() {
    let scratch = Scratch::mounted();
    let file = File::create_new(scratch.path("mnt/sparse")).unwrap();
    let last = i64::MAX as u64 - 1;
    file.write_all_at(&[7; 8192], 1 << 40).unwrap();
    file.write_all_at(b"!", last).unwrap();
    rustix::fs::fallocate(
        &file,
        rustix::fs::FallocateFlags::PUNCH_HOLE | rustix::fs::FallocateFlags::KEEP_SIZE,
        1 << 40,
        4096,
    )
    .unwrap();
    drop(file);
    scratch.sh("annal unmount mnt; annal mount store mnt");
    let file = File::open(scratch.path("mnt/sparse")).unwrap();
    let found = [
        SeekFrom::Data(0),
        SeekFrom::Hole((1 << 40) + 4096),
        SeekFrom::Data(1 << 41),
    ]
    .map(|to| rustix::fs::seek(&file, to).unwrap());
    assert_eq!(found, [(1 << 40) + 4096, (1 << 40) + 8192, last]);
    assert_eq!(
        (
            file.metadata().unwrap().len(),
            file.metadata().unwrap().blocks()
        ),
        (last + 1, 9)
    );
    assert_eq!(
        scratch.sh(&format!(
            "dd if=mnt/sparse iflag=direct,skip_bytes skip={last} bs=1 count=1 status=none"
        )),
        "!"
    );
}

#[test]
fn times_keep_their_nanoseconds() {
    Scratch::mounted().sh(r#"
        before=$(date +%s); touch -d '1969-07-20 20:17:40.123456789' mnt/old; touch -d '2400-01-01 00:00:00.5' mnt/far
        annal unmount mnt; annal mount store mnt
        same "$(stat -c %y mnt/old mnt/far)" $'1969-07-20 20:17:40.123456789 +0000\n2400-01-01 00:00:00.500000000 +0000'
        [ "$(stat -c %W mnt/old)" -ge $before ]"#);
}

#[test]
fn attributes_and_acls_are_kept_inherited_and_enforced() {
    Scratch::mounted().sh(r#"
        cd mnt; mkdir shared; setfacl -m d:u:nobody:rw,d:o::- shared; (umask 077; echo text >shared/file)
        setfattr -n user.note -v "0x$(noise 30000 | od -An -vtx1 | tr -d ' \n')" shared/file; getfattr -de hex shared/file >../expected
        cd ..; annal unmount mnt; annal mount --allow-other store mnt; cd mnt
        getfattr -de hex shared/file | cmp - ../expected
        same "$(stat -c %a shared/file)" 660
        nobody sh -c 'echo more >>shared/file'
        chmod g-w shared/file; fails denied nobody sh -c 'echo more >>shared/file'; nobody cat shared/file
        setfacl -b shared/file; fails denied nobody cat shared/file
        fails 'not supported' setfattr -n other.name -v 1 shared/file"#);
}

#[test]
fn writing_takes_privileges_away() {
    Scratch::mounted().sh(r#"
        cd mnt; for name in written truncated; do echo x >$name; chmod 6777 $name; done
        nobody sh -c 'echo y >>written; : >truncated'
        same "$(stat -c %a written truncated)" $'777\n777'
        same "$(stat -c %a written@@v1)" 644"#);
}

#[test]
fn locks_exclude_each_other() {
    Scratch::mounted().sh(r#"
        cd mnt; exec 9>lock; flock 9; exits 1 flock -n lock true; exec 9>&-; flock -n lock true
        sqlite3 db 'create table t(v)' 'begin exclusive' '.system sqlite3 db "select * from t" 2>said || true' commit
        grep -q locked said"#);
}

#[test]
fn copies_share_content_and_df_and_du_tell_the_truth() {
    Scratch::mounted().sh(r#"
        noise 20M >mnt/a; same "$(du -k mnt/a | cut -f1)" 20480
        for i in 1 2 3 4; do cp mnt/a mnt/copy$i; done; cat mnt/a >mnt/rewritten; seq 3000000 >mnt/text
        annal unmount mnt; annal mount store mnt; cmp mnt/a mnt/copy4
        stored=$(bytes store); used=$(df -B1 --output=used mnt | tail -1)
        [ $stored -gt $((20 << 20)) ]; [ $stored -lt $((26 << 20)) ]; [ $((stored - used)) -lt 100000 ]; [ $((used - stored)) -lt 100000 ]"#);
}

#[test]
fn git_works() {
    Scratch::mounted().sh(r#"
        cd mnt; git init -q a; cp -r /usr/include/linux a; ln -s linux a/link
        git -C a add .; git -C a -c user.name=t -c user.email=t@example.invalid commit -qm first
        git clone -q --no-local a b; git -C b gc -q; git -C b fsck --strict; silent git -C b status -s
        diff -r b/linux /usr/include/linux"#);
}

#[test]
fn an_ordinary_user_can_mount() {
    // Some machines open /dev/fuse to root only, so this namespace gets a node of its own.
    Scratch::new().sh(r#"
        mkdir dev home; chown 65534 home; cp "$(command -v annal)" home
        unshare -m bash -euc '
            mount -t tmpfs tmpfs dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse; cd home
            ANNAL_STATE_DIR=state setpriv --reuid 65534 --regid 65534 --clear-groups bash -euc "
                ./annal mount --create store mnt; trap \"./annal unmount mnt\" EXIT
                echo one >mnt/file; echo two >mnt/file; cat mnt/file@@prev >seen; ./annal log mnt/file >>seen"'
        same "$(head -1 home/seen) $(grep -c nobody home/seen)" 'one 2'"#);
}

#[test]
fn a_refused_open_does_not_truncate_a_running_program() {
    let scratch = Scratch::mounted();
    scratch.sh("cp /bin/sleep mnt");
    let mut running = scratch
        .command(scratch.path("mnt/sleep"))
        .arg("60")
        .spawn()
        .unwrap();
    let opened = rustix::fs::open(
        scratch.path("mnt/sleep"),
        OFlags::RDONLY | OFlags::TRUNC,
        Mode::empty(),
    );
    running.kill().and(running.wait()).unwrap();
    assert_eq!(opened.err(), Some(Errno::TXTBSY));
    scratch.sh("cmp /bin/sleep mnt/sleep");
}
