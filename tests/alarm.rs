//! The alarm, with stand-ins that encrypt files, and with ordinary work.

use crate::support::Scratch;

/// `docs` has 20 files, some of them photos, and `good` is a copy of it.
fn with_documents() -> Scratch {
    let scratch = Scratch::new();
    scratch.sh(r#"
        annal mount --create store mnt --on-health 'echo $ANNAL_HEALTH $ANNAL_PROBLEM >>$TOP/told'; mkdir good
        for n in $(seq 15); do seq $n $((n * 300)) | sed 's/$/ is a line of a letter/' >good/letter$n.txt; done
        for n in $(seq 5); do { printf '\xff\xd8\xff\xe0'; noise ${n}00K; } >good/photo$n.jpg; done; cp -r good mnt/docs"#);
    scratch
}

#[test]
fn it_rises_for_each_way_to_encrypt_and_gives_each_file_back() {
    let cipher = "openssl enc -aes-256-ctr -pbkdf2 -iter 1 -k x";
    for (program, step) in [
        (
            "dd",
            format!("{cipher} <$f >$TOP/t; dd if=$TOP/t of=$f conv=notrunc status=none"),
        ),
        (
            "dd",
            "noise 4096 | dd of=$f conv=notrunc status=none".into(),
        ),
        (
            "openssl",
            format!("{cipher} -in $f -out .part; mv .part $f"),
        ),
        (
            "dd",
            format!(
                "mv $f $f.locked; {cipher} <$f.locked >$TOP/t; dd if=$TOP/t of=$f.locked \
                 status=none"
            ),
        ),
        (
            "openssl",
            format!("{cipher} -in $f -out $f.id-7.locked; rm $f"),
        ),
        (
            "openssl",
            format!("{cipher} -a -in $f -out ${{f%.*}}.enc; rm $f"),
        ),
        (
            "openssl",
            format!("{cipher} -in $f -out ../$RANDOM$RANDOM; rm $f"),
        ),
    ] {
        let scratch = with_documents();
        scratch.sh(&format!("cd mnt/docs; for f in *; do {step}; done"));
        scratch.until("grep -q '^alarm .* seems to be ruining files' told");
        let alarm = &scratch.json("annal status mnt")[0]["alarm"];
        assert_eq!(alarm["program"], program, "{step}");
        scratch.sh(&format!(
            "diff -r good mnt/docs@@{}",
            alarm["snapshot"].as_str().unwrap()
        ));
        scratch.sh(
            "annal alarm mnt | grep ' restore .*@@v' | bash -e; for f in $(ls good); do cmp \
             good/$f mnt/docs/$f; done",
        );
    }
}

#[test]
fn it_pauses_thinning_until_it_is_cleared() {
    let scratch = with_documents();
    scratch.sh(r#"
        for f in mnt/docs/*; do noise 5000 >$f; done; annal retain mnt all:0s --yes
        echo one >mnt/f; echo two >mnt/f; annal gc mnt 2>said; grep -q 'the alarm' said; [ -e mnt/f@@v1 ]
        annal unmount mnt; annal mount store mnt 2>said; grep -q 'ruining files' said
        unproved annal alarm mnt --clear; annal alarm mnt | grep -q 'no alarm'; annal gc mnt; [ -e mnt/f@@v1 ]
        unproved annal trash restore mnt alarm; same "$(annal alarm mnt --json | grep -c last_good)" 20
        annal restore mnt/.@@$(annal status mnt --json | grep -oP '"snapshot":"\K[^"]+'); diff -r good mnt/docs
        annal alarm mnt --clear; annal alarm mnt | grep -q 'no alarm'"#);
    scratch.sh("annal unmount mnt; annal gc store; annal mount store mnt; [ ! -e mnt/f@@v1 ]");
}

#[test]
fn a_decoy_raises_it_whatever_is_done_to_it() {
    let scratch = Scratch::mounted();
    scratch.refused("annal alarm mnt --decoy mnt/missing", "must be a file");
    for (program, step) in [
        ("bash", "echo x >>mnt/bait"),
        ("rm", "rm mnt/bait"),
        ("mv", "mv mnt/bait mnt/moved"),
        ("truncate", "truncate -s 0 mnt/bait"),
    ] {
        scratch.sh(&format!(
            "echo bait >mnt/bait; annal alarm mnt --decoy mnt/bait; annal alarm mnt --clear; \
             cat mnt/bait; chmod 600 mnt/bait; annal alarm mnt | grep -q 'no alarm'; {step}"
        ));
        let alarm = &scratch.json("annal alarm mnt")[0];
        assert!(
            alarm["cause"] == "decoy" && alarm["program"] == program,
            "{alarm}"
        );
        scratch.sh(&format!(
            "same $(cat mnt/bait@@{}) bait",
            alarm["snapshot"].as_str().unwrap()
        ));
    }
    scratch.sh(
        "annal alarm mnt --clear; annal alarm mnt --decoy mnt/bait --remove; echo x >mnt/bait; \
         same \"$(annal alarm mnt)\" 'There is no alarm.'",
    );
}

#[test]
fn it_stays_quiet_through_ordinary_work() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        export GIT_AUTHOR_NAME=a GIT_AUTHOR_EMAIL=a@example.com GIT_COMMITTER_NAME=a GIT_COMMITTER_EMAIL=a@example.com
        cd mnt; git init -q -b main repo; cd repo; cp -r /usr/include/linux/netfilter .; git add .; git commit -qm one
        git checkout -qb other; sed -i 's/define/DEFINE/' netfilter/*.h; git commit -qam two; git checkout -q main; git gc -q; git checkout -q other; cd ..
        mkdir build; for n in $(seq 20); do echo "int f$n(int x) { return x * $n; } /* a function that is long enough to be looked at */" >build/f$n.c; done
        (cd build; for flags in -O0 -O2; do cc $flags -save-temps -c *.c; rm *.s *.i; ar rcs all.a *.o; done)
        for tool in gzip xz bzip2 'zstd -q --rm'; do rm -rf logs; cp -r repo/netfilter logs; $tool logs/*.h; done
        mkdir -p card photos; for n in $(seq 30); do { printf '\xff\xd8\xff\xe0'; noise 50K; } >card/$n.jpg; cp card/$n.jpg photos; rm card/$n.jpg; { printf '\xff\xd8\xff\xe1'; noise 50K; } >photos/$n.jpg; done
        for n in $(seq 20); do sqlite3 $n.db 'create table t(b); insert into t values (randomblob(90000)); update t set b = randomblob(90000); vacuum'; done
        for round in 1 2; do rm -rf dist; cp -r repo/netfilter dist; for f in dist/xt_c*.h dist/nf_*.h; do noise 300 >$f.br; done; done
        for round in 1 2; do for n in $(seq 30); do noise 9000 >vault$n; done; done
        mkdir -p package app; cp -r repo/netfilter package
        for version in 1 2; do
            echo "{\"name\":\"p\",\"version\":\"$version.0.0\"}" >package/package.json; tar -czf p$version.tgz package
            npm install --silent --offline --no-audit --no-fund --cache $PWD/cache --prefix app ./p$version.tgz
        done
        same "$(annal alarm .)" 'There is no alarm.'"#);
}
