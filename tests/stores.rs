//! Volumes on several folders, and the disasters of `docs/recovery.md`.

use crate::support::Scratch;

/// Any two of `a`, `b` and `c`, holding what `expected` does, and not mounted.
fn three() -> Scratch {
    let scratch = Scratch::new();
    scratch.sh(
        "mkdir mnt expected; fill expected; annal init a b c; annal mount a mnt; cp -a \
         expected/. mnt; annal unmount mnt",
    );
    scratch
}

#[test]
fn a_store_that_returns_catches_up() {
    let scratch = three();
    scratch.sh(
        "annal mount a mnt; mv c unplugged; mkdir c; noise 9M | tee expected/new >mnt/new; sync \
         mnt",
    );
    scratch.until("same $(health mnt) degraded");
    let away = &scratch.json("annal store list mnt")[2];
    assert!(
        away["answering"] == false && away["lag_bytes"].as_u64() > Some(4 << 20),
        "{away}"
    );
    scratch.sh("rmdir c; mv unplugged c");
    scratch.until("same $(health mnt) ok");
    scratch.sh("annal unmount mnt; rm -r a; elsewhere annal mount c mnt; diff -r expected mnt");
}

#[test]
fn a_read_repairs_what_it_finds() {
    let scratch = three();
    scratch.sh(
        "for store in a b; do cp -a $store $store.before; done; rm -r state; truncate -s 100 \
         a/pack/*; annal mount b mnt --read-only; diff -r expected mnt; annal unmount mnt",
    );
    // Two stores are damaged, in different blocks, so at least one of them holds data and not only
    // parity.
    scratch.sh("cp a.before/pack/* a/pack; rot a/pack/*; for f in b/pack/*; do printf ROT | dd of=$f bs=1 seek=1500000 conv=notrunc status=none; done
        annal mount c mnt; diff -r expected mnt");
    scratch.until("diff -r a/pack a.before/pack && diff -r b/pack b.before/pack");
}

#[test]
fn a_lost_store_is_replaced_and_a_moved_one_is_found() {
    three().sh(r#"
        rm -r c; exits 1 annal check a; annal store replace a c d; annal check a
        mv a moved; annal mount b mnt --store moved; same $(health mnt) ok; annal unmount mnt
        rm -r b; elsewhere annal mount d mnt; diff -r expected mnt; touch mnt/writable"#);
}

#[test]
fn the_shape_changes_while_mounted_and_after_a_crash() {
    let scratch = three();
    scratch.sh(r#"
        annal mount a mnt; noise 150M | tee expected/large >mnt/large; sync mnt
        annal store add mnt d --need 3 & until ls d/pack/* &>/dev/null; do sleep 0.01; done; crash mnt; wait $! || true
        annal mount d mnt"#);
    scratch.until(
        "[ $(bytes a/pack) -lt $((55 << 20)) ] && [ $(bytes d/pack) = $(bytes a/pack) ] && same \
         $(health mnt) ok",
    );
    scratch.refused("annal store add mnt b", "already one of");
    scratch.refused("annal store add mnt mnt/inner", "inside one another");
    scratch.refused("annal store remove mnt nowhere", "not exactly one of");
    scratch.refused("annal store need mnt 5", "cannot need 5");
    assert!(
        scratch
            .sh("annal store remove mnt a; annal check mnt >&2")
            .ends_with("any 1 of its 3 stores.")
    );
    scratch.refused("annal unmount mnt; annal mount a mnt", "has been removed");
    scratch.sh(
        "annal store need b 1; rm -r a b c; elsewhere annal mount d mnt; diff -r expected mnt; \
         same $(health mnt) read-only",
    );
}

#[test]
fn too_few_or_wrong_stores_are_named() {
    let scratch = three();
    scratch.sh("mv b b.away; mv c c.away; annal init c; sums c >before");
    scratch.refused("annal mount a mnt", "/c: it belongs to another volume");
    scratch.refused(
        "annal mount a mnt --degraded",
        "2 stores are needed and 1 answered",
    );
    scratch.sh(
        "mv b.away b; annal mount a mnt; touch mnt/new; exits 1 annal check mnt --repair; annal \
         unmount mnt; sums c | cmp - before",
    );
    scratch.refused("annal store replace a c c", "already holds a volume");
}

#[test]
fn half_a_mirror_is_written_only_on_request_and_diverged_halves_are_kept() {
    let scratch = Scratch::new();
    scratch.sh(r#"
        mkdir mnt; annal init a b; mv b b.away
        annal mount a mnt 2>said; grep -q 'may be stale' said; fails read-only touch mnt/f; annal unmount mnt
        annal mount a mnt --degraded; echo a >mnt/f; annal unmount mnt; mv b.away b
        annal mount b mnt; same "$(cat mnt/f)" a; same "$(health mnt)" degraded; annal store add mnt b; same $(health mnt) ok; annal unmount mnt
        for side in a b; do
            other=$(tr ab ba <<<$side); mv $other away; elsewhere annal mount $side mnt --degraded; echo only-$side >mnt/f; annal unmount mnt; mv away $other
        done; sums a >before; sums b >>before"#);
    for through in ["a", "b"] {
        scratch.refused(
            &format!("elsewhere annal mount {through} mnt"),
            "has diverged",
        );
    }
    scratch.sh("cat <(sums a) <(sums b) | cmp - before");
    scratch.sh(r#"
        mv a a.aside; mv b b.aside; mkdir other; elsewhere annal mount b.aside other --read-only; elsewhere annal mount a.aside mnt
        cp -a other/f mnt/g; annal store add mnt new; annal store remove mnt b; same "$(cat mnt/f mnt/g; health mnt)" $'only-a\nonly-b\nok'"#);
}

#[test]
fn a_free_lock_on_a_shared_file_system_does_not_show_that_the_writer_has_died() {
    let scratch = Scratch::mounted();
    scratch.sh(
        "for store in near mnt/far; do annal mount --create $store inner; crash inner; umount \
         -l inner; done; mkdir other",
    );
    scratch.refused("elsewhere annal mount mnt/far other", "has a writer");
    scratch.sh("elsewhere annal mount near other; annal mount mnt/far inner; annal unmount inner");
}

#[test]
fn a_copy_takes_over_after_a_disaster() {
    let scratch = three();
    scratch.sh(
        "annal mount a mnt; annal store add mnt far --copy; echo later | tee expected/later \
         >mnt/later",
    );
    scratch.until("elsewhere annal --volume far log later");
    scratch.sh(r#"
        annal unmount mnt; mv far gone; same $(health a) degraded; mv gone far; mkdir burnt; mv a b c state burnt
        annal mount far mnt; fails read-only touch mnt/f; annal unmount mnt
        annal mount far mnt --take-over; diff -r expected mnt; echo after | tee expected/after >mnt/after
        annal store add mnt new; for gone in a b c; do annal store remove mnt $gone; done; same $(health mnt) ok; annal unmount mnt
        sums far >before; mv burnt/[abc] .; elsewhere annal mount a mnt; touch mnt/old-site"#);
    scratch.until("annal status mnt | grep diverged");
    scratch.sh(
        "annal unmount mnt; sums far | cmp - before; rm -r far; annal mount new mnt; diff -r \
         expected mnt",
    );
}

#[test]
fn a_store_and_its_copy_heal_each_other() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        annal store add mnt far --copy; noise 5M | tee expected >mnt/f; annal unmount mnt; annal check store
        pack=$(largest store/pack); pack=${pack#store/}; ln -s $pack pack; cp store/$pack intact
        for damage in "rot store/$pack" "rot far/$pack" "rm store/$pack" "rm far/$pack" "rot far/journal/*"; do
            $damage; exits 1 annal check store; annal check store --repair; annal check store; annal check far
        done
        # Neither is whole, but they are damaged in different places.
        rot store/$pack; printf ROT | dd of=far/$pack bs=1 seek=500000 conv=notrunc status=none
        annal check store --repair; cmp store/$pack intact; annal check far
        mv far unplugged; fails 'far: everything' annal check store; mv unplugged far
        rot store/$pack; annal mount store mnt; cmp mnt/f expected"#);
    scratch.until("cmp store/$(readlink pack) intact");
    scratch.sh(
        "rot far/$(readlink pack); exits 1 annal check mnt; annal check mnt --repair; annal \
         check mnt",
    );
}

#[test]
fn a_store_on_exfat_has_one_writer() {
    let scratch = Scratch::new();
    scratch.sh(r#"
        truncate -s 200M image; mkfs.exfat image; mkdir usb other; mount -t exfat-fuse -o loop image usb
        annal mount --create usb/store mnt; noise 5M | tee expected >mnt/f; sync mnt/f"#);
    scratch.refused("elsewhere annal mount usb/store other", "has a writer");
    scratch.sh(r#"
        crash mnt; annal mount usb/store mnt; elsewhere annal mount usb/store other --take-over; cmp other/f expected
        fails error bash -c 'echo stale >mnt/f; sync mnt/f'; fails 'were not stored' annal unmount mnt
        annal unmount other; elsewhere annal check usb/store"#);
}

#[test]
fn damage_past_repair_spares_the_rest() {
    let scratch = three();
    scratch.sh("rot a/pack/* b/pack/*");
    let report = scratch.json("exits 1 annal check a --repair");
    let damaged: Vec<&str> = report
        .iter()
        .filter_map(|line| line["path"].as_str())
        .collect();
    assert!((1..20).contains(&damaged.len()), "{damaged:?}");
    let differing = scratch.sh(
        "annal mount a mnt; cd expected; for f in $(find . -type f); do cmp -s $f ../mnt/$f \
             || echo ${f#.}; done",
    );
    assert!(
        differing.lines().count() == damaged.len()
            && differing.lines().all(|path| damaged.contains(&path)),
        "{differing}"
    );
    scratch.until("same $(health mnt) degraded");
}

#[test]
fn a_full_disk_harms_nothing() {
    Scratch::new().sh(r#"
        mkdir small; mount -t tmpfs -o size=160m tmpfs small; annal mount --create small/store mnt; echo safe >mnt/old
        fails 'no space' bash -c 'head -c 1G /dev/urandom >mnt/big'; sync mnt; [ $(stat -c %s mnt/big) -gt $((90 << 20)) ]; md5sum mnt/big >expected
        annal unmount mnt; cat /dev/zero >small/other 2>/dev/null || true
        rm -r state; annal mount small/store mnt; md5sum -c expected; fails 'no space' bash -c 'head -c 40M /dev/urandom >mnt/more'; rm mnt/big; rm -f mnt/more; annal unmount mnt
        rm small/other; annal mount small/store mnt; same "$(ls mnt; cat mnt/old)" $'old\nsafe'; annal check mnt"#);
}

#[test]
fn replacing_the_only_store_moves_the_data() {
    Scratch::mounted().sh(
        "fill mnt; sums mnt >expected; annal store replace mnt store new; annal unmount mnt; rm \
         -r store state; annal mount new mnt; sums mnt | cmp - expected",
    );
}

#[test]
fn a_store_that_went_on_alone_is_never_overwritten() {
    let scratch = Scratch::new();
    scratch.sh(r#"
        mkdir mnt aside; annal init a b c --need 1; mv a b aside
        export ANNAL_STATE_DIR=other; annal mount c mnt --degraded; echo alone >mnt/f; fails 'not reached' annal key recovery mnt; annal unmount mnt; mv aside/* .; mv c aside
        export ANNAL_STATE_DIR=state; for i in 1 2 3; do annal key recovery a || true; done
        sums aside/c >before; annal mount a mnt; mv aside/c ."#);
    scratch.until("annal status mnt | grep diverged");
    scratch.refused("annal store replace mnt c c", "already one of");
    scratch.refused("annal unmount mnt; annal mount a mnt", "/c has diverged");
    scratch.refused(
        "mv c aside; annal store remove a c; mv aside/c .; annal store add a c",
        "/c has diverged",
    );
    scratch.sh("sums c | cmp - before");
}
