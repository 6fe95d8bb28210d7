//! Importing and exporting, beside GNU tar.

use crate::support::Scratch;

const AWKWARD: &str = r#"
    fill home; cd home; long=$(printf 'n%.0s' {1..200}); mkdir -p $long/$long empty; echo deep >$long/$long/$long
    echo 1 >$'new\nline'; echo 2 >$'\xff'; ln big second; ln -s $long/$long pointer; mkfifo pipe; mknod device c 300 70000; : >nothing
    for at in 1 5 6 9 20 30; do echo data | dd of=holes bs=1M seek=$at conv=notrunc status=none; done; truncate -s 9G holes
    setfattr -n user.a=b -v 0x0a000a big; setfacl -m u:7:r nothing; chown 3000000:6 big; chmod 4750 big; touch -d 1960-01-01T00:00:00.25Z nothing; cd ..
    describe home >expected; sleep 0.1"#;

#[test]
fn everything_survives_the_round_trip() {
    let scratch = Scratch::mounted();
    scratch.sh(AWKWARD);
    scratch.sh(r#"
        annal import home mnt/a; describe mnt/a | diff - expected; [ $(du -k mnt/a/holes | cut -f1) -lt 100 ]
        all=(--xattrs --xattrs-include='*' --numeric-owner); mkdir out
        annal export mnt/a | tar -xpC out "${all[@]}" --warning=no-timestamp --warning=no-unknown-keyword; describe out | diff - expected; [ $(du -k out/holes | cut -f1) -lt 100 ]
        for version in 0.0 0.1 1.0; do
            tar -cC home --format pax --sparse-version $version "${all[@]}" . | annal import - mnt/$version; describe mnt/$version | diff - expected
        done
        tar -czSf old.tgz -C home --format gnu .; annal import old.tgz mnt/gnu; diff -r -x holes -x pipe -x device home mnt/gnu; cmp -n 40M home/holes mnt/gnu/holes
        tar -cC home --format ustar netfilter | zstd >plain.zst; annal import plain.zst mnt/ustar; diff -r home/netfilter mnt/ustar/netfilter
        annal import plain.zst mnt/ustar 2>&1 | grep 'Nothing differs'"#);
}

#[test]
fn an_import_mirrors_and_changes_only_what_changed() {
    let scratch = Scratch::new();
    scratch.sh(r#"
        fill home; mkdir home/mnt; annal init home/store; ln home/fs.h home/link.h; sleep 0.1
        backup() { annal --volume home/store import home /b "$@"; }
        backup; first=$(now); backup 2>&1 | grep 'Nothing differs'
        cp -p home/elf.h elf; printf X | dd of=home/elf.h conv=notrunc status=none; touch -r elf home/elf.h
        rm -r home/usb home/link.h; cp -p home/fs.h home/link.h; rm home/kd.h; mkdir home/kd.h; echo x >home/a.tmp
        backup --dry-run | grep -x $'M\telf.h'; annal mount home/store home/mnt; [ -d home/mnt/b/usb ]
        annal import home home/mnt/b --exclude '*.tmp'; diff -r -x mnt -x store -x a.tmp home home/mnt/b; cd home/mnt/b
        [ ! -e store -a ! -e mnt -a ! -e a.tmp ]; same "$(stat -c %h fs.h) $(ls big@@ | wc -l) $(ls elf.h@@ | wc -l)" "1 1 2"; cmp elf.h@@$first $TOP/elf"#);
}

#[test]
fn an_import_replaces_what_has_no_history_only_if_told_to_or_if_it_put_it_there() {
    Scratch::mounted().sh(r#"
        mkdir -p home mnt/build; echo 1 >home/f; annal history off mnt/build; echo precious >mnt/build/x
        fails 'history is off' annal import home mnt; annal import home mnt --exclude build
        mkdir home/build; echo other >home/build/x; sleep 0.1; fails 'history is off' annal import home mnt; same $(cat mnt/build/x) precious
        annal import home mnt --yes; echo again >home/build/x; annal import home mnt; same $(cat mnt/build/x) again"#);
}

#[test]
fn an_import_keeps_hard_links_apart() {
    Scratch::mounted().sh(r#"
        mkdir home; echo 1 | tee home/a >home/f; annal import home mnt/b; cp -al mnt/b mnt/monday
        echo 2 | tee home/a >home/f; ln home/a home/z; annal import home mnt/b --exclude a
        same "$(cat mnt/b/{a,z,f} mnt/monday/f | xargs)" "1 2 2 1""#);
}

#[test]
fn an_unreadable_entry_keeps_its_last_version() {
    Scratch::new().sh(r#"
        cp "$(command -v annal)" .; mkdir -m 777 state vault; mkdir -p home/d; echo 1 | tee home/{f,g,d/h} >/dev/null
        as() { nobody ./annal --volume vault/store "$@"; }
        nobody ./annal init vault/store; as import home /b
        echo 2 | tee home/{f,g,d/h} >/dev/null; chmod 0 home/f home/d; exits 1 as import home /b 2>said; same $(grep -c 'cannot read' said) 2
        same "$(as export /b | tar -xO | xargs) $(as export /b/g | tar -tv --numeric-owner | cut -d' ' -f2)" "1 1 2 0/0""#);
}

#[test]
fn a_bad_source_changes_nothing() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        mkdir empty in; mkdir mnt/b; echo kept >mnt/b/f; echo x >in/f; noise 1M >in/big; ln -s .. in/up
        tar -cPf parent.tar -C in --transform 's,^f,../f,' big f; tar -cf link.tar -C in --transform 's,^f,up/f,' up f
        tar -cf whole.tar -C in .; head -c 600K whole.tar >short.tar; gzip -k whole.tar; rot whole.tar.gz; tar -cf none.tar -T /dev/null
        describe mnt >before; sync mnt"#);
    for (source, cause) in [
        ("empty", "is empty"),
        ("none.tar", "is empty"),
        ("parent.tar", "a name in it is .."),
        ("link.tar", "not a folder"),
        ("short.tar", "cut short"),
        ("whole.tar.gz", "cannot be read"),
        ("in/big", "not a tar"),
        ("missing", "No such file"),
        ("mnt/b", "same volume"),
    ] {
        scratch.refused(&format!("annal import {source} mnt/b"), cause);
    }
    scratch.sh(r#"
        mkfifo slow; annal import slow mnt/b & { head -c 600K whole.tar; crash mnt; } >slow; exits 2 wait $!
        annal mount store mnt; describe mnt | cmp - before; annal gc mnt; [ $(bytes store) -lt 100000 ]
        tar -cP $PWD/in/f | annal import - mnt/b; same "$(cat mnt/b/$PWD/in/f)" x"#);
}
