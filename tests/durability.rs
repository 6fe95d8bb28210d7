//! Kills, damage and secrecy, on real folders. The simulation covers power cuts.

use crate::support::Scratch;

#[test]
fn a_kill_loses_nothing_that_was_synced() {
    Scratch::mounted().sh(r#"
        mkdir expected
        for round in 1 2 3; do
            for size in 5 9000 3M 40M; do noise $size | tee expected/$round-$size >mnt/$round-$size; done
            exec 8>mnt/open$round 9>mnt/nameless; rm mnt/nameless; echo unsaved | tee expected/open$round >&8
            sync mnt; crash mnt; exec 8>&- 9>&-
            [ $round != 2 ] || rm -r state
            annal mount store mnt; diff -r expected mnt; same "$(cat mnt/open$round@@v1)" unsaved
        done
        same "$(df --output=iused mnt | tail -1 | tr -d ' ')" 16; annal check mnt"#);
}

#[test]
fn a_signal_or_a_plain_umount_stores_everything() {
    let scratch = Scratch::mounted();
    for (name, end) in [("signal", "kill $p"), ("umount", "umount mnt")] {
        scratch.sh(&format!(
            "p=$(pid mnt); echo kept >mnt/{name}; {end}; while [ -e /proc/$p/fd/0 ]; do sleep \
             0.02; done; annal mount store mnt"
        ));
    }
    assert_eq!(scratch.sh("cat mnt/*"), "kept\nkept");
}

#[test]
fn damage_is_named_gives_eio_and_heals() {
    let scratch = Scratch::mounted();
    scratch.sh(
        "noise 8M | tee original >mnt/big; echo new >mnt/big; seq 999 >mnt/fine; annal unmount \
         mnt; rot $(largest store)",
    );
    let report = scratch.json("exits 1 annal check store");
    assert_eq!(
        report[1],
        serde_json::json!({ "kind": "damage", "branch": null, "path": "/big", "present": false, "versions": [1] })
    );
    scratch.sh(
        "annal mount store mnt; fails 'input/output' cmp mnt/big@@v1 original; seq 999 | cmp - \
         mnt/fine; cp original mnt/again; sync mnt; cmp mnt/big@@v1 original",
    );
}

#[test]
fn the_index_mends_a_damaged_checkpoint_and_the_checkpoint_a_damaged_index() {
    Scratch::mounted().sh(r#"
        cp -r /usr/include/linux mnt; annal unmount mnt
        rot store/run/* store/label/*a; exits 1 annal check store; annal check store --repair; elsewhere annal check store
        rot state/*/run/*; annal mount store mnt; diff -r /usr/include/linux mnt/linux"#);
}

#[test]
fn nothing_is_readable_outside() {
    Scratch::mounted().sh(r#"
        mkdir mnt/SECRETfolder; seq -f 'SECRET%g' 9999 >mnt/SECRETfolder/SECRETname; echo SECRET >mnt/tiny; ln -s SECRET mnt/link
        setfattr -n user.SECRET -v SECRET mnt/tiny; cat mnt/SECRETabsent@@v1 || true; sync mnt
        exits 1 grep -rl SECRET store state; annal unmount mnt; exits 1 grep -rl SECRET store state
        silent find store state -name '*SECRET*'"#);
}

#[test]
fn a_rollback_is_refused_until_it_is_accepted() {
    let scratch = Scratch::mounted();
    scratch.sh(
        "echo 1 >mnt/f; annal unmount mnt; cp -a store old; annal mount store mnt; echo 2 \
         >mnt/f; annal unmount mnt; rm -r store; mv old store",
    );
    scratch.refused("annal mount store mnt", "rolled back");
    // Another machine's later work on the old copy does not hide it.
    scratch.sh(
        "for i in 1 2 3; do elsewhere annal mount store mnt; echo $i >mnt/other; annal unmount \
         mnt; done",
    );
    scratch.refused("annal mount store mnt", "rolled back");
    assert_eq!(
        scratch.sh(
            "annal mount store mnt --accept-rollback; annal unmount mnt; annal mount store mnt; \
             cat mnt/f"
        ),
        "1"
    );
}

#[test]
fn a_damaged_journal_is_refused_and_can_be_salvaged() {
    let scratch = Scratch::mounted();
    scratch.sh(
        "echo 1 >mnt/before; sync mnt; noise 1M >mnt/hit; sync mnt; echo 3 >mnt/after; sync \
         mnt; crash mnt; rot $(largest store/journal)",
    );
    scratch.refused("annal mount store mnt", "of the journal is damaged");
    assert_eq!(
        scratch.sh(
            "annal mount store mnt --accept-rollback; annal check mnt >&2; cat mnt/before; [ ! \
             -e mnt/after ]"
        ),
        "1"
    );
}

#[test]
fn a_synchronous_write_survives_a_kill() {
    Scratch::mounted().sh(r#"
        for flag in dsync sync; do
            echo $flag | dd of=mnt/$flag oflag=$flag status=none; crash mnt; annal mount store mnt; same "$(cat mnt/$flag)" $flag
        done"#);
}

#[test]
fn a_journal_that_is_replaced_by_its_copy_loses_nothing() {
    Scratch::mounted().sh(r#"
        echo 1 >mnt/f; sync mnt; for object in store/journal/*; do cp $object copy; mv copy $object; done
        echo 2 >mnt/f; sync mnt || sync mnt; crash mnt; elsewhere annal mount store mnt; same "$(cat mnt/f)" 2"#);
}

#[test]
fn after_an_unmount_any_one_object_of_the_journal_can_be_lost() {
    Scratch::mounted().sh(r#"
        echo kept >mnt/f; annal unmount mnt
        for object in store/journal/*; do mv $object aside; same "$(annal --volume store export / | tar -xO)" kept; mv aside $object; done"#);
}

#[test]
fn writing_a_file_again_heals_the_loss_of_its_whole_pack() {
    Scratch::mounted().sh(r#"
        noise 8M | tee original >mnt/big; annal unmount mnt; rm $(largest store); exits 1 annal check store --repair
        annal mount store mnt; cp original mnt/again; annal unmount mnt; annal mount store mnt; cmp mnt/again original; cmp mnt/big original"#);
}
