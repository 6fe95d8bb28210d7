//! Importing and exporting, beside GNU tar.

use crate::support::Scratch;

pub const AWKWARD: &str = r#"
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

#[test]
fn caches_and_listed_patterns_are_left_out() {
    let scratch = Scratch::new();
    scratch.sh(r#"
        annal init store; mkdir -p home/{cache,fake,piped,é,sub/build}; touch home/{a.o,keep,sub/b.o,'#note',sub/keep,cache/x}
        echo 'Signature: 8a477f597d28d172789f06886806bc55' >home/cache/CACHEDIR.TAG; echo other >home/fake/CACHEDIR.TAG; mkfifo home/piped/CACHEDIR.TAG; ln -s cache home/link
        printf '# built\n*.o\n\n~/sub/build/\né\n' >plain
        { printf '\xef\xbb\xbf'; sed 's/$/ \r/' plain; } >windows; iconv -t UTF-16 plain >wide; tr '\n' '\r' <plain >mac
        for list in plain windows wide mac; do
            HOME=$PWD/home annal --volume store import home /$list --exclude-caches --exclude-from $list
            same "$(annal --volume store ls /$list | xargs) $(annal --volume store ls /$list/sub)" '#note fake keep link piped sub keep'
        done
        iconv -t latin1 plain >latin; echo '!keep' >negated; tar -cf home.tar home"#);
    for (flags, cause) in [
        ("home /b --exclude-from latin", "not text in UTF-8"),
        (
            "home /b --exclude-from negated",
            "only patterns to leave out",
        ),
        ("home /b --exclude-from absent", "No such file"),
        ("home /b --exclude-from /dev/zero", "larger than 1 MiB"),
        ("home.tar /b --exclude-caches", "is for a folder"),
        ("home /b --limit-upload 500", "give a unit"),
    ] {
        scratch.refused(&format!("annal --volume store import {flags}"), cause);
    }
}

#[test]
fn each_backup_is_listed_for_as_long_as_its_moment_is_kept() {
    Scratch::new().sh(r#"
        annal init store; mkdir home etc; vault() { annal --volume store "$@"; }; listed() { vault log $1 --actions | grep -oP 'annal import +\K.*' | tr -s ' ' | paste -sd'|'; }
        echo 1 | tee home/f >etc/f; sleep 0.1; vault import home /home; vault import etc /etc; vault snapshot create / first
        vault import home /home --json | grep '"read_bytes":0,' | grep '"stored_bytes":0,'
        for night in 2 3; do echo $night >home/f; vault import home /home; done
        same "$(listed /home)" '1 modified|1 modified|no change|2 added'; same "$(listed / | tr '|' '\n' | wc -l)" 5
        vault retain / all:1s --yes; sleep 2.2; vault gc /
        same "$(listed /home)" '1 modified|no change|2 added'
        # A longer policy must not find what has gone.
        vault retain / all:1s,last:9 --yes; vault snapshot delete / first --yes; vault gc /
        same "$(for moment in $(vault log /home --actions --json | grep -oP '"moment":"\K[^"]+'); do vault cat /home/f@@$moment; done | xargs)" '3 1 1'
        vault check /"#);
}

#[test]
fn an_import_waits_for_another_writer_if_told_to() {
    Scratch::mounted().sh(r#"
        mkdir home; echo 1 >home/f; fails 'has a writer' elsewhere annal --volume store import home /b
        fails 'has a writer' elsewhere annal --volume store import home /b --wait=1s
        elsewhere annal --volume store import home /b --wait 2>said & import=$!
        until grep -qs Waiting said; do sleep 0.1; done; annal unmount mnt; wait $import; same "$(annal --volume store cat /b/f)" 1"#);
}

#[test]
fn samples_take_turns_and_each_notices_a_missing_pack() {
    Scratch::new().sh(r#"
        annal init store; mkdir home; for night in 1 2 3 4 5 6 7 8; do noise 1M >home/$night; annal --volume store import home /b; done
        annal check store --sample 10% | grep 'were not read'; pack=$(largest store/pack)
        mv $pack aside; exits 1 annal check store --sample 1%; mv aside $pack
        rot $pack; found=0; for run in 1 2 3 4; do annal check store --sample 25% || found=1; done; same $found 1
        exits 1 annal check store --sample 25%; fails percentage annal check store --sample 10"#);
}

#[test]
fn a_store_says_how_to_read_it() {
    Scratch::new().sh(r#"
        annal init store; mkdir home; echo 1 >home/f; annal --volume store import home /b; mkdir mnt
        grep -oP '^    \Kannal.*?(?=   )' store/README.txt | sed 's/STORE/store/; s/to FOLDER/to out/; s/FOLDER/mnt/' >told
        same $(wc -l <told) 6; . told; same "$(cat out/b/f mnt/b/f | xargs)" '1 1'; annal unmount mnt"#);
}
