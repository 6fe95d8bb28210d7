//! Key slots.

use crate::support::Scratch;

#[test]
fn slots_are_added_changed_and_removed_while_mounted() {
    let scratch = Scratch::mounted();
    scratch.sh(
        "echo before >mnt/old; echo second >new; annal key add mnt laptop --new-passphrase-file \
         new; annal key recovery mnt >code; cp -a store/label saved",
    );
    assert_eq!(
        scratch.sh("annal key list mnt"),
        "default\nlaptop\nrecovery"
    );
    scratch.refused(
        "ANNAL_PASSPHRASE=guess annal key recovery mnt",
        "opens none",
    );
    scratch.refused(
        "ANNAL_NEW_PASSPHRASE=x annal key add mnt laptop",
        "already is",
    );
    scratch.refused("annal key remove mnt default", "no terminal");
    scratch.refused("annal key remove mnt absent --yes", "no key slot");
    scratch.sh(
        "ANNAL_PASSPHRASE=second ANNAL_NEW_PASSPHRASE=third annal key change mnt; annal key \
         remove mnt default --yes; echo after >mnt/new; annal unmount mnt",
    );
    for gone in ["'correct horse'", "second"] {
        scratch.refused(
            &format!("ANNAL_PASSPHRASE={gone} annal mount store mnt"),
            "opens none",
        );
    }
    // Someone who kept the old label reads nothing that came later.
    scratch.refused(
        "cp -a store stolen; rm -r stolen/label; mv saved stolen/label; elsewhere annal mount \
         stolen mnt",
        "journal is damaged or missing",
    );
    assert_eq!(
        scratch.json("ANNAL_PASSPHRASE=third annal key list store")[0]["generation"],
        3
    );
    scratch.refused(
        "ANNAL_NEW_PASSPHRASE=x annal key change store --passphrase-file code",
        "is for the code",
    );
    scratch.sh(
        "ANNAL_NEW_PASSPHRASE=fourth annal key change store laptop --passphrase-file code; \
         ANNAL_PASSPHRASE=fourth annal status store",
    );
    scratch
        .sh("annal key remove store laptop --yes --passphrase-command \"tr 'A-Z-' 'a-z ' <code\"");
    scratch.refused(
        "annal key remove store recovery --yes --passphrase-file code",
        "keeps 1 to",
    );
    assert_eq!(
        scratch.sh("elsewhere annal mount store mnt --passphrase-file code; cat mnt/old mnt/new"),
        "before\nafter"
    );
}

#[test]
fn a_store_that_missed_a_removal_gives_way_to_the_others() {
    let scratch = Scratch::new();
    scratch.sh(
        "mkdir mnt; annal init a b c; ANNAL_NEW_PASSPHRASE=kept annal key add a kept; mv c \
         away; exits 1 annal key remove a default --yes; mv away c",
    );
    scratch.refused("annal mount c mnt", "since they were changed");
    scratch.sh("ANNAL_PASSPHRASE=kept annal mount c mnt; annal unmount mnt; rm -r a b");
    scratch.refused("annal mount c mnt", "opens none");
}

#[test]
fn destroying_reaches_every_store_and_the_mount() {
    let scratch = Scratch::new();
    scratch.sh("mkdir mnt; annal init a b; annal mount a mnt; annal store add mnt copy --copy");
    scratch.refused("annal key destroy mnt", "no terminal");
    scratch.sh("annal key destroy mnt --yes; exits 32 mountpoint -q mnt");
    for store in ["a", "b", "copy"] {
        scratch.refused(&format!("annal mount {store} mnt"), "destroyed");
    }
}

#[test]
fn destroying_can_be_finished_on_stores_that_were_away() {
    let scratch = Scratch::new();
    scratch.sh(
        "mkdir mnt; annal init a b c d e --need 2; mv d d.away; mv e e.away; exits 1 annal key \
         destroy a --yes; mv d.away d",
    );
    scratch.refused(
        "ANNAL_PASSPHRASE=guess annal key destroy d --yes",
        "opens none",
    );
    scratch.sh(
        "exits 1 annal key destroy d --yes; mkdir gone; mv a b c d gone; exits 1 annal key \
             destroy e.away --yes",
    );
    for store in ["gone/d", "e.away"] {
        scratch.refused(&format!("annal mount {store} mnt"), "destroyed");
    }
}

#[test]
fn a_follower_goes_through_key_changes_and_checkpoints() {
    let scratch = Scratch::mounted();
    scratch.sh(
        "mkdir follower; elsewhere annal mount store follower --read-only; [ ! -e follower/f ]; \
         echo 1 >mnt/f",
    );
    scratch.until("same \"$(cat follower/f)\" 1");
    scratch.sh(
        "annal key recovery mnt; annal key recovery mnt; annal store add mnt second; seq 9999 \
         >mnt/f",
    );
    scratch.until("cmp follower/f mnt/f && same \"$(cat follower/f@@prev)\" 1");
}
