//! Tars from and for GNU tar, bsdtar and busybox. `ANNAL_SEEDS=n` tries more trees, and
//! `ANNAL_SEED=n` replays one.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use crate::support::{PROGRAM, Scratch, tree};

const TOOLS: &str = r#"
    gnu() { tar --acls --xattrs --xattrs-include='*' --numeric-owner --delay-directory-restore --warning=no-timestamp "$@"; }
    into() { mkdir "$1"; "${@:2}" -C "$1"; }
    alike() { describe "$1" >one; describe "$2" >other; diff -a one other; }
    # What busybox restores: no attributes, no fractions of a second, the times of files only, and no owners of links.
    outline() { (cd "$1"; find . -mindepth 1 -printf '%p %y %m %l' \( -type l -o -printf ' %U:%G' \) \( ! -type f -o -printf ' %Ts %n' \) -printf '\n' | LC_ALL=C sort; sums .); }
"#;

fn sh(scratch: &Scratch, script: &str) {
    scratch.sh(&format!("{TOOLS}{script}"));
}

fn for_each_tree(script: &str) {
    let number = |name| {
        std::env::var(name)
            .ok()
            .map(|text| text.parse::<u64>().unwrap())
    };
    for seed in
        number("ANNAL_SEED").map_or(0..number("ANNAL_SEEDS").unwrap_or(2), |seed| seed..seed + 1)
    {
        eprintln!("replay with ANNAL_SEED={seed}");
        let scratch = Scratch::mounted();
        tree::plant(&scratch.path("tree"), seed);
        sh(&scratch, script);
    }
}

#[test]
fn three_programs_unpack_an_export_exactly() {
    for_each_tree(
        r#"
        annal import tree mnt/imported; alike tree mnt/imported
        # Written through the mount, holes begin and end at any byte.
        mkdir mnt/written; for at in 0 70001 70700 1000000; do noise 333 | dd of=mnt/written/f bs=1 seek=$at conv=notrunc status=none; done
        echo next >mnt/written/g
        for name in imported written; do
            for sparse in auto always; do
                annal export mnt/$name --sparse $sparse >$sparse.tar; out=$name-$sparse
                into $out-gnu gnu -xpf $sparse.tar; alike mnt/$name $out-gnu
                LC_ALL=C into $out-bsd bsdtar -xpf $sparse.tar; touch -r mnt/$name $out-bsd; alike mnt/$name $out-bsd
                annal import $sparse.tar mnt/$out; alike mnt/$name mnt/$out
            done
            into $name-busybox busybox tar -xf auto.tar; outline mnt/$name >one; outline $name-busybox >other; diff -a one other
        done
        annal export mnt/imported | into acls tar -xp --acls --warning=no-timestamp
        list() { (cd $1; find . ! -type l -print0 | sort -z | xargs -0 getfacl -n); }; list tree >one; list acls >other; diff -a one other"#,
    );
}

#[test]
fn what_three_programs_pack_is_imported_exactly() {
    for_each_tree(
        r#"
        for version in 0.0 0.1 1.0; do gnu -cC tree --sparse-version $version . | annal import - mnt/t; alike tree mnt/t; rm -r mnt/t; done
        tar -cC tree --acls --selinux --xattrs --xattrs-exclude='system.*' --xattrs-exclude='security.*' . | annal import - mnt/text; alike tree mnt/text
        # bsdtar 3.6 garbles the long name of a sparse file.
        bsdtar -czf - -C tree --no-read-sparse --format pax --options hdrcharset=BINARY . | annal import - mnt/bsd; alike tree mnt/bsd
        # These formats leave things out, so the measure is what GNU tar makes of them.
        for format in v7 ustar; do exits 2 tar -cf $format.tar -C tree --format $format --hard-dereference --owner 5 --group 6 --mtime @7 . 2>/dev/null; done
        for format in oldgnu gnu; do tar -cSf $format.tar -C tree --format $format --label 'a label' .; done
        bsdtar -cf bsdgnu.tar -C tree --format gnutar .; busybox tar -cf busybox.tar -C tree .
        for format in oldgnu gnu bsdgnu busybox; do into $format gnu -xpf $format.tar; annal import $format.tar mnt/$format; alike $format mnt/$format; done
        for format in v7 ustar; do
            into $format gnu -xpf $format.tar; annal import $format.tar mnt/$format; sums $format >one; sums mnt/$format >other; diff -a one other
        done"#,
    );
}

#[test]
fn a_huge_hole_takes_no_room_and_is_never_unpacked_wrongly() {
    sh(
        &Scratch::mounted(),
        r#"
        mkdir mnt/d; long=$(printf 'n%.0s' {1..200})
        for at in 7 3000000001 20000000003; do noise 5000 | dd of=mnt/d/$long bs=5000 seek=$at oflag=seek_bytes conv=notrunc status=none; done
        truncate -s 1T mnt/d/$long mnt/d/void; echo after >mnt/d/z; annal export mnt/d >d.tar; [ $(stat -c %s d.tar) -lt 50000 ]
        into gnu tar -xpf d.tar; alike mnt/d gnu; into bsd bsdtar -xpf d.tar; touch -r mnt/d bsd; alike mnt/d bsd
        annal import d.tar mnt/again; alike mnt/d mnt/again
        mv gnu/$long gnu/short; bsdtar -cf - -C gnu --format pax . | annal import - mnt/bsd; alike gnu mnt/bsd
        fails 'unknown typeflag' into busybox busybox tar -xf d.tar; same "$(find busybox)" busybox
        truncate -s 40M mnt/f; echo end >>mnt/f; annal export mnt/f --sparse never | busybox tar -x; cmp f mnt/f
        # busybox skips pax records of more than 4 KiB.
        echo x >mnt/$long; setfattr -n user.big -v $(printf 'v%.0s' {1..5000}) mnt/$long; annal export mnt/$long | busybox tar -x; cmp $long mnt/$long"#,
    );
}

#[test]
fn every_compression_is_read_and_its_damage_is_noticed() {
    sh(
        &Scratch::mounted(),
        r#"
        mkdir d; cat /usr/include/linux/[a-f]*.h >d/text; noise 300K >d/noise; tar -cf d.tar --format pax -C d .
        for program in gzip bzip2 xz lzma lzip lzop zstd compress 'compress -b 12' 'lzop --crc32'; do
            $program <d.tar >packed; annal import packed mnt/d; alike d mnt/d; rm -r mnt/d
            # bsdtar pads what it writes to a pipe.
            cat packed <(head -c 1024 /dev/zero) | annal import - mnt/d; alike d mnt/d; rm -r mnt/d
            fails 'cannot be read' annal import <(head -c 200K packed) mnt/d
        done
        for program in gzip bzip2 xz lzip lzop zstd; do
            { head -c 9999 d.tar | $program; tail -c +10000 d.tar | $program; } >packed; annal import packed mnt/d; alike d mnt/d; rm -r mnt/d
            rot packed; fails 'cannot be read' annal import packed mnt/d
        done
        echo plain >BZh91; tar -c BZh91 | annal import - mnt/d; cmp BZh91 mnt/d/BZh91"#,
    );
}

#[test]
fn incremental_dumps_are_applied_in_turn() {
    sh(
        &Scratch::mounted(),
        r#"
        for format in gnu pax; do
            dump() { sleep 0.05; tar -c --format $format -g $format.state -C $format . >level.tar; annal import level.tar mnt/$format; outline $format >one; outline mnt/$format >other; diff one other; }
            mkdir -p $format/{a/deep,b,c,gone}; for file in a/deep/f b/f c/f gone/f stays changes goes; do noise 9000 >$format/$file; done; ln $format/stays $format/c/twin
            sleep 0.05; dump
            (cd $format; rm -r gone goes; echo more >>changes; echo new >c/new; mv a swap; mv b a; mv swap b; mv c renamed); dump
            exits 2 tar -tf level.tar ./stays
        done
        annal import level.tar mnt/alone 2>said; grep 'stays: the incremental dump only names it' said; cmp pax/changes mnt/alone/changes"#,
    );
}

/// A member as some program might write it. `edit` changes the header before its checksum is taken.
fn member(
    name: &[u8],
    kind: u8,
    size: usize,
    data: &[u8],
    edit: impl FnOnce(&mut [u8]),
) -> Vec<u8> {
    let mut block = vec![0; 512];
    block[..name.len()].copy_from_slice(name);
    for (at, field) in [
        (100, "0000644"),
        (124, &format!("{size:011o}")),
        (136, "00000000017"),
        (257, "ustar\x0000"),
    ] {
        block[at..at + field.len()].copy_from_slice(field.as_bytes());
    }
    block[156] = kind;
    edit(&mut block);
    block[148..156].fill(b' ');
    let signed_sum: i32 = block.iter().map(|byte| i32::from(byte.cast_signed())).sum();
    block[148..155].copy_from_slice(format!("{signed_sum:06o}\0").as_bytes());
    block.extend(data);
    block.resize(block.len().next_multiple_of(512), 0);
    block
}

fn file(name: &str) -> Vec<u8> {
    member(name.as_bytes(), b'0', name.len(), name.as_bytes(), |_| {})
}

fn records(kind: u8, pairs: &[&str]) -> Vec<u8> {
    let text: String = pairs
        .iter()
        .map(|pair| format!("{:03} {pair}\n", pair.len() + 5))
        .collect();
    member(b"PaxHeader", kind, text.len(), text.as_bytes(), |_| {})
}

#[test]
fn odd_headers_are_read_as_gnu_tar_reads_them() {
    let to_first = |block: &mut [u8]| block[157..162].copy_from_slice(b"first");
    let mut padded_regions = b"2\n10\n3\n2000\n2\n".to_vec();
    for region in [&b"abc"[..], b"de"] {
        padded_regions.resize(padded_regions.len().next_multiple_of(512), 0);
        padded_regions.extend(region);
    }
    let sparse = [
        "GNU.sparse.major=1",
        "GNU.sparse.minor=0",
        "GNU.sparse.name=padded",
        "GNU.sparse.realsize=2002",
    ];
    let star = |block: &mut [u8]| {
        block[356..380].copy_from_slice(b"00000002000\x0000000000004\0");
        block[452..463].copy_from_slice(b"00000002004");
        block[476..500].copy_from_slice(b"00000000017 00000000017 ");
    };
    let members = [
        member(b"./", b'5', 0, b"", |_| {}),
        file("first"),
        member(b"hard link with a size", b'1', 5, b"", to_first),
        file("second"),
        member(b"link with a size", b'2', 5, b"", to_first),
        file("third"),
        member(b"folder with a size", b'5', 4096, b"", |_| {}),
        member(b"old folder/", 0, 0, b"", |block| block[257..265].fill(0)),
        member(b"signed \xff\xfe", b'0', 0, b"", |_| {}),
        member(b"unknown type", b'Q', 2, b"hi", |_| {}),
        member(b"contiguous", b'7', 2, b"hi", |block| {
            block[108..116].copy_from_slice(b"\x80\0\0\0\x01\0\0\0")
        }),
        member(b"prefixed", b'0', 0, b"", |block| {
            block[263..265].fill(0);
            block[345..355].copy_from_slice(b"old folder");
        }),
        member(b"star", b'S', 4, b"data", star),
        records(b'x', &sparse),
        member(
            b"GNUSparseFile.0/padded",
            b'0',
            padded_regions.len(),
            &padded_regions,
            |_| {},
        ),
        records(b'X', &["path=from Solaris", "size=2"]),
        member(b"short", b'0', 0, b"hi", |_| {}),
        records(b'g', &["comment=by git", "gid=77", "mtime=12.5"]),
        file("global"),
        records(b'x', &["gid=78"]),
        file("own"),
        vec![0; 1024],
        b"a signature".to_vec(),
    ];
    let scratch = Scratch::mounted();
    std::fs::write(scratch.path("odd.tar"), members.concat()).unwrap();
    sh(
        &scratch,
        "into out gnu -xpf odd.tar; annal import odd.tar mnt/t; alike out mnt/t; same $(ls out \
         | wc -l) 15",
    );

    // The first release wrote regions without padding, as bsdtar reads them.
    padded_regions.drain(515..1024);
    let unpadded = [
        records(b'x', &sparse),
        member(b"data", b'0', 517, &padded_regions, |_| {}),
        vec![0; 1024],
    ];
    std::fs::write(scratch.path("unpadded.tar"), unpadded.concat()).unwrap();
    scratch.sh("annal import unpadded.tar mnt/u; cmp out/padded mnt/u/padded");

    for (members, cause) in [
        (vec![file("a"), vec![0; 1024], file("b")], "several tars"),
        (
            vec![file("a"), vec![0; 512], vec![1; 512]],
            "something follows",
        ),
        (
            vec![member(b"rest", b'M', 0, b"", |_| {})],
            "another volume",
        ),
        (
            vec![records(b'x', &["SCHILY.acl.access=user:bad"]), file("a")],
            "ACL does not parse",
        ),
        (
            vec![
                records(b'x', &["SCHILY.xattr.system.posix_acl_access=bad"]),
                file("a"),
            ],
            "ACL is damaged",
        ),
        (
            vec![
                records(b'x', &["GNU.sparse.size=99", "GNU.sparse.map=0,50"]),
                file("a"),
            ],
            "less data",
        ),
    ] {
        std::fs::write(
            scratch.path("bad.tar"),
            [members.concat(), vec![0; 1024]].concat(),
        )
        .unwrap();
        scratch.refused("annal import bad.tar mnt/t", cause);
    }
}

#[test]
fn any_kind_of_standard_input_is_taken() {
    let scratch = Scratch::mounted();
    let (mut near, far) = UnixStream::pair().unwrap();
    far.set_nonblocking(true).unwrap();
    let mut command = scratch.command(PROGRAM);
    let mut import = command
        .args(["import", "-", "mnt/socket"])
        .stdin(OwnedFd::from(far))
        .spawn()
        .unwrap();
    for part in [file("note"), vec![0; 1024]] {
        // So that a read finds nothing.
        std::thread::sleep(std::time::Duration::from_millis(300));
        near.write_all(&part).unwrap();
    }
    drop(near);
    assert!(import.wait().unwrap().success());
    scratch.sh(r#"
        same "$(cat mnt/socket/note)" note; echo text >f; tar -cf f.tar f
        { echo skipped; cat f.tar; } >mnt/offset; { read -r; annal import - mnt/rest; } <mnt/offset; cmp f mnt/rest/f
        fails 'Bad file descriptor' annal import - mnt/rest 0>written
        cp "$(command -v annal)" .; mkdir -m 777 other; export ANNAL_STATE_DIR=$TOP/other/state; nobody ./annal init other/store
        cat f.tar | nobody ./annal --volume other/store import - /t; same "$(nobody ./annal --volume other/store export /t | tar -xO)" text"#);
}

#[test]
fn an_export_that_fails_is_no_whole_tar() {
    Scratch::mounted().sh(r#"
        mkdir mnt/d; echo first >mnt/d/a; (cd mnt/d; name=$(printf 'n%.0s' {1..250}); for _ in {1..34}; do mkdir $name; cd -P $name 2>/dev/null; done)
        exits 2 annal export mnt/d >d.tar
        fails 'Unexpected EOF' tar -tf d.tar; exits 1 bsdtar -tf d.tar >/dev/null"#);
}
