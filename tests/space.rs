//! Letting go of the past: retention, folders without history, forgetting and quotas.

use crate::support::Scratch;

#[test]
fn space_comes_back_by_itself_and_numbers_stay() {
    let scratch = Scratch::new();
    scratch.sh("annal mount --create store mnt");
    scratch.refused("annal retain mnt all:1s", "no terminal");
    // Two fifths of a pack may stay dead, so v3 dwarfs the versions that stay, whichever packs it
    // shares with them.
    scratch.sh(r#"
        for size in 8 1 16 8 8 2; do noise ${size}M >mnt/f; [ $size != 1 ] || annal snapshot create mnt s; done; md5sum <mnt/f@@v3 >third
        annal du mnt --json | head -1 | grep -P '"history_bytes":4[12]\d{6},.*"present_bytes":2\d{6},"snapshot_bytes":1\d{6}'
        exec 7<mnt/f@@v3; annal retain mnt all:1s --yes; sleep 1.1
        annal gc mnt --dry-run --json | grep -P '"freed_bytes":25\d{6}'; annal gc mnt; md5sum <&7 | cmp - third"#);
    scratch.sh("echo later >mnt/g");
    scratch.until("[ $(bytes store) -lt 10000000 ]");
    scratch.until("[ ! -e mnt/f@@v3 ]");
    scratch.sh(r#"
        same "$(ls mnt/f@@ | cut -c8 | xargs)" "2 6"; fails 'no such' cat mnt/f@@v5; cmp mnt/f@@prev mnt/f@@s
        echo 7 >mnt/f; same "$(cat mnt/f@@v7)" 7; annal check mnt"#);
}

#[test]
fn space_that_waited_for_a_store_comes_back_with_it() {
    let scratch = Scratch::new();
    scratch.sh(r#"
        annal init a b c; mkdir mnt; annal mount a mnt
        for i in $(seq 20); do noise 50K >mnt/keep$i; noise 2M >mnt/junk$i; done; annal gc mnt
        mv c away; mkdir c; rm mnt/junk*; sums mnt >before; sync mnt"#);
    scratch.until("same $(health mnt) degraded");
    // Under a policy that keeps days, no later collection is due for an hour.
    scratch.sh(r#"
        annal retain mnt all:0s --yes; annal gc mnt --json | grep 'not rewritten'; annal retain mnt all:2d --yes
        [ $(bytes a) -gt 15000000 ]; rmdir c; mv away c"#);
    scratch.until("[ $(bytes a b c) -lt 5000000 ]");
    scratch.sh("sums mnt | cmp - before; annal check mnt");
}

#[test]
fn a_folder_without_history_keeps_only_snapshots() {
    Scratch::mounted().sh(r#"
        cd mnt; mkdir -p build old/node_modules; echo early >build/f; early=$(now)
        annal history off build; annal history off . --glob 'node_*'; mkdir -p new/node_modules cache
        echo 'Signature: 8a477f597d28d172789f06886806bc55' >cache/CACHEDIR.TAG; sleep 0.1
        for i in 1 2 3 4; do
            for d in build old/node_modules new/node_modules cache; do noise 2M >$d/f; done
            [ $i != 1 ] || { annal snapshot create . s; md5sum <cache/f >../first; }; [ $i != 2 ] || middle=$(now)
        done
        annal gc .; [ $(bytes ../store) -lt 18000000 ]; md5sum <cache/f@@s | cmp - ../first; same "$(cat build/f@@$early)" early
        fails 'no data' cat build/f@@$middle; fails 'no data' ls .@@$middle/cache/; annal restore .@@s 2>&1 | grep 'skipped cache'
        annal branch create . b --from $middle; same "$(annal --volume ../store --branch b export / | tar -t | xargs)" "./ build/ cache/ new/ new/node_modules/ old/ old/node_modules/"
        mv build/f out; echo 1 >out; echo 2 >out; annal history on build; echo 3 >build/g; echo 4 >build/g; same "$(cat out@@prev build/g@@prev | xargs)" "1 3""#);
}

#[test]
fn forgetting_reaches_every_store_and_names_the_copies() {
    let scratch = Scratch::new();
    // The excerpt is the start of the file. Whether a later part is cut into the same chunks
    // depends on the volume's key.
    scratch.sh(r#"
        annal init a b c; mkdir mnt; annal mount a mnt; annal store add mnt copy --copy; cd mnt
        noise 4M >draft; sleep 0.1; annal snapshot create . s; mv draft secret; noise 4M >secret; noise 300K >>secret; head -c 1M secret >excerpt
        annal branch create . b; exec 7<secret; cat secret@@v1 .@@s/draft >/dev/null; sync .; mv ../c ../away
        exits 1 annal forget secret --yes >../said; grep 'remains in .*/excerpt$' ../said
        same "$(ls .@@all .@@s .@@b | grep -v : | xargs)" "excerpt excerpt"; fails 'no such' cat secret@@v1; same "$(annal log . | grep -c 'secret\|draft')" 0
        mv ../away ../c; annal gc .; [ $(bytes ../{a,b,c}) -lt 2300000 -a $(bytes ../copy) -lt 1500000 ]; annal check .

        noise 2M >db; noise 2M | tee ../kept >db; md5sum <db >../sum; annal snapshot create . t; exec 8>>db
        annal forget db --past --yes; md5sum <db | cmp - ../sum; same "$(ls db@@ | cut -c8)" 2; [ ! -e db@@t ]
        echo more >&8; same "$(tail -c 5 db)" more; [ $(bytes ../copy) -lt 3600000 ]"#);
    scratch.refused("annal forget mnt/db", "no terminal");
    scratch.refused(
        "ANNAL_PASSPHRASE=guess annal forget mnt/db --yes",
        "passphrase",
    );
    scratch.refused("annal forget mnt/never --yes", "no such file");
}

#[test]
fn forgetting_follows_renamed_folders_and_no_further() {
    Scratch::mounted().sh(r#"
        cd mnt; mkdir -p docs/secret/sub; noise 2M >docs/secret/sub/f; echo kept >docs/secret/keep; annal branch create . b
        rm -r docs/secret/sub; mv docs papers; mkdir -p docs/secret; mv papers/secret/keep docs/secret; annal snapshot create . s; rm docs/secret/keep
        annal forget papers/secret --yes; [ $(bytes ../store) -lt 100000 ]; same "$(cat docs/secret/keep@@s; ls docs@@b)" kept"#);
}

#[test]
fn a_full_quota_or_disk_can_be_emptied() {
    Scratch::new().sh(r#"
        mkdir disk; mount -t tmpfs -o size=150M none disk; annal mount --create disk/store mnt; annal quota mnt '20 MiB'
        fails quota dd if=/dev/urandom of=mnt/f bs=1M count=30 conv=fsync; [ $(bytes disk) -lt 21500000 ]; same $(df --output=avail -BM mnt | tail -1 | tr -d ' M' | sed 's/^[0-2]$/little/') little
        annal forget mnt/f --yes; noise 10M >mnt/g; annal quota mnt none
        fails 'no space' dd if=/dev/urandom of=mnt/f bs=1M count=200 conv=fsync; rm mnt/f
        annal retain mnt all:0s --yes; annal gc mnt; noise 50M >mnt/h; annal check mnt; annal unmount mnt; umount disk"#);
}

#[test]
fn a_disk_that_another_program_has_filled_can_be_emptied() {
    Scratch::new().sh(r#"
        mkdir disk; mount -t tmpfs -o size=300M none disk; annal mount --create disk/store mnt
        noise 60M >mnt/old; annal gc mnt; for i in $(seq 20); do noise 1M >mnt/$i; sync mnt; done; sums mnt | grep -v old >before
        fails 'no space' cp /dev/zero disk/other; rm mnt/old; sync mnt
        fails 'no space' cp /dev/zero disk/more; annal retain mnt all:0s --yes; annal gc mnt; [ $(bytes disk/store) -lt 25000000 ]
        annal unmount mnt; annal mount disk/store mnt; sums mnt | cmp - before; annal unmount mnt; umount disk"#);
}

#[test]
fn the_journal_grows_on_a_disk_that_another_program_has_filled() {
    Scratch::new().sh(r#"
        mkdir disk; mount -t tmpfs -o size=150M none disk; annal mount --create disk/store mnt
        touch mnt/{1..40}; sync mnt; fails 'no space' cp /dev/zero disk/other
        for i in {1..40}; do rm mnt/$i; sync mnt; done; annal unmount mnt; umount disk"#);
}

#[test]
fn a_disk_that_is_full_of_small_files_can_forget_one() {
    Scratch::new().sh(r#"
        mkdir disk; mount -t tmpfs -o size=150M none disk; annal mount --create disk/store mnt
        for i in $(seq 200); do noise 1M >mnt/$i || break; done; [ $i -lt 200 ]
        annal forget mnt/1 --yes; rm mnt/2; sync mnt; annal check mnt; annal unmount mnt; umount disk"#);
}
