//! What commands do without the passphrase, and freeing space by choice.

use crate::support::Scratch;

#[test]
fn what_is_deleted_without_the_passphrase_comes_back() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        noise 3M | tee good >mnt/f; annal snapshot create mnt safe; annal branch create mnt side; mkdir mnt/d; echo ruined >mnt/f
        unproved annal snapshot delete mnt safe 2>said; grep -q 'the snapshot safe is kept until' said
        ANNAL_PASSPHRASE=another annal branch delete mnt side
        unproved annal retain mnt all:0s; unproved annal quota mnt 100M; unproved annal history off mnt/d | grep '^Will turn'; unproved annal gc mnt
        same "$(annal retain mnt)" all:0s; silent annal snapshot list mnt; [ ! -e mnt/.@@side ]
        echo one >mnt/d/g; echo two >mnt/d/g; same "$(cat mnt/d/g@@v1)" one; cmp good mnt/f@@v1"#);
    let trash = scratch.json("unproved annal trash list mnt");
    let kinds: Vec<_> = trash
        .iter()
        .map(|row| row["kind"].as_str().unwrap())
        .collect();
    assert_eq!(kinds, ["snapshot", "branch", "policy", "quota", "history"]);
    assert!(
        trash[0]["bytes"].as_u64() > Some(3_000_000) && trash[4]["name"] == "/d",
        "{trash:?}"
    );

    scratch.refused("unproved annal trash empty mnt --yes", "passphrase");
    scratch.refused(
        "ANNAL_PASSPHRASE=another annal trash empty mnt --yes",
        "passphrase",
    );
    scratch.refused("unproved annal gc mnt --trust-clock --yes", "passphrase");
    scratch.refused("annal trash restore mnt nothing", "nothing in the trash");
    scratch.sh("annal snapshot create mnt safe");
    scratch.refused("annal trash restore mnt safe", "taken again");
    scratch.sh("unproved annal snapshot delete mnt safe");
    scratch.refused("annal trash restore mnt safe", "2 things");
    scratch.sh(r#"
        annal unmount mnt; annal mount store mnt
        unproved annal trash restore mnt '#1' --as first; unproved annal trash restore mnt side; cmp good mnt/f@@first; cmp good mnt/f@@side
        annal snapshot delete mnt first --yes; annal branch delete mnt side --yes
        annal trash empty mnt --yes; silent annal trash list mnt; annal unmount mnt; annal gc store; annal mount store mnt; [ ! -e mnt/f@@v1 ]; [ $(bytes store) -lt 1000000 ]
        echo three >mnt/d/g; echo four >mnt/d/g; [ ! -e mnt/d/g@@v3 ]"#);
}

#[test]
fn restoring_everything_gives_back_what_was_there_first() {
    Scratch::mounted().sh(r#"
        policy=$(annal retain mnt); echo good >mnt/f; annal snapshot create mnt safe; echo bad >mnt/f
        unproved annal snapshot delete mnt safe; annal snapshot create mnt safe; unproved annal snapshot delete mnt safe
        unproved annal retain mnt all:9s; unproved annal retain mnt all:1s; unproved annal quota mnt 9M; unproved annal quota mnt 2M
        fails 'taken again' unproved annal trash restore mnt
        same "$(cat mnt/f@@safe) $(annal retain mnt)" "good $policy"; annal quota mnt | grep -q 'no quota'"#);
}

#[test]
fn a_server_keeps_a_trash_too() {
    let team = crate::support::team::Team::new();
    team.sh(r#"
        join boss --admin; join guest; echo good >boss/f; as boss annal snapshot create boss safe; echo bad >boss/f
        as boss annal snapshot delete boss safe; as boss annal trash list boss | grep -q safe
        fails 'only an admin' as guest annal trash restore guest safe
        fails 'passphrase' as boss annal trash empty boss --yes
        as boss annal trash restore boss safe; same "$(cat boss/f@@safe)" good
        echo 'correct horse' >secret; as boss annal snapshot delete boss safe --yes --passphrase-file secret; silent as boss annal trash list boss"#);
}

#[test]
fn the_last_store_that_was_there_is_left_whole() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        noise 2M | tee good >mnt/f; echo ruined >mnt/f
        unproved annal store add mnt mine --need 2 2>said; grep -q 'fewer than 2 stores are needed' said
        unproved annal store remove mnt store; annal gc mnt; cmp good mnt/f@@v1; same "$(annal store list mnt --json | wc -l)" 1"#);
    scratch.refused(
        "unproved annal trash restore mnt $TOP/store",
        "only safe copy",
    );
    scratch
        .sh("annal unmount mnt; rm -r mine; annal mount store mnt --read-only; cmp good mnt/f@@v1");
}

#[test]
fn a_save_outlasts_its_moment_for_every_command() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        annal retain mnt all:0s,saves:1y --yes; mkdir -m 700 mnt/private; mkdir -p mnt/gone/deep
        for n in 1 2 3; do seq $n 500 >mnt/essay; echo "secret $n" >mnt/private/f; echo "buried $n" >mnt/gone/deep/f; vim -es -u NONE '+set backup' "+normal odraft $n" +wq mnt/notes; done
        chmod 755 mnt/private; rm -r mnt/gone; annal gc mnt; annal unmount mnt; annal mount store mnt --allow-other
        same "$(ls mnt/essay@@ | wc -l) $(annal log mnt/essay --json | wc -l)" '3 3'; cmp <(seq 1 500) mnt/essay@@v1; grep -q 'draft 1' mnt/notes@@v1
        fails 'denied' nobody cat mnt/private/f@@v1; nobody cat mnt/essay@@v1 >/dev/null
        same "$(cat "$(annal grep --history -l 'buried 1' mnt)")" 'buried 1'
        ls "$(annal log --deleted mnt --json | grep -oP '"path":"\K[^"]*gone[^"]*')/deep/f"
        exits 1 annal diff mnt/essay@@v1 >patch; grep -q '^-1$' patch
        annal export mnt/essay@@v2 | tar -xO | cmp - <(seq 2 500); cp mnt/essay@@v2 mnt/copy; cmp mnt/copy <(seq 2 500)
        annal restore mnt/essay@@v1; cmp mnt/essay <(seq 1 500); annal restore mnt/gone@@all/deep/f@@v2; same "$(cat mnt/gone/deep/f)" 'buried 2'
        annal forget mnt/private --yes; exits 1 annal grep --history secret mnt; annal check mnt"#);
}

#[test]
fn only_the_last_imports_are_kept_and_a_script_cannot_push_them_out() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        annal retain mnt all:0s,last:2 --yes; mkdir home
        for night in 1 2 3 4; do echo "night $night" >home/f; annal import home mnt/b; done; annal gc mnt
        same "$(cat mnt/b/f@@/*)" $'night 3\nnight 4'
        for night in 5 6 7; do echo "night $night" >home/f; unproved annal import home mnt/b; done; annal gc mnt
        same "$(cat mnt/b/f@@/* | wc -l)" 5
        annal trash empty mnt --yes; annal unmount mnt; annal gc store; annal mount store mnt; same "$(cat mnt/b/f@@/*)" $'night 6\nnight 7'"#);
}

#[test]
fn each_command_that_du_names_frees_what_it_says() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        mkdir mnt/d side; noise 8M >mnt/held; annal snapshot create mnt 'old one'; noise 4M >mnt/held; annal snapshot create mnt older
        rm mnt/held; unproved annal snapshot delete mnt older
        annal branch create mnt side; annal mount --branch side mnt side; noise 2M >side/f; annal unmount side
        for n in 1 2 3; do noise 6M >'mnt/d/a db'; done"#);
    let holders = scratch.json("annal du --why mnt");
    let shown = |row: &serde_json::Value| {
        (
            row["kind"].as_str().unwrap().to_owned(),
            row["bytes"].as_u64().unwrap() >> 20,
        )
    };
    let expected = [
        ("history", 12),
        ("snapshot", 8),
        ("trash", 4),
        ("branch", 2),
    ];
    assert_eq!(
        holders.iter().map(shown).collect::<Vec<_>>(),
        expected.map(|(kind, size)| (kind.to_owned(), size))
    );

    let freed = |command: &str| scratch.json(command)[0]["freed_bytes"].as_u64().unwrap() >> 20;
    assert_eq!(freed("annal forget --past 'mnt/d/a db' --dry-run"), 12);
    assert!((11..=12).contains(&freed("annal retain mnt all:0s --dry-run")));
    assert_eq!(freed("annal retain mnt default --dry-run"), 0);
    for holder in &holders {
        scratch.sh(&format!("{} --yes", holder["command"].as_str().unwrap()));
    }
    scratch.sh(
        "annal retain mnt all:0s --yes; annal gc mnt; [ $(bytes store) -lt $((7 << 20)) ]; \
         annal du --why mnt | grep -q 'Only the present'",
    );
}

#[test]
fn forgetting_before_a_moment_keeps_the_later_versions() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        echo other >mnt/other; noise 4M >mnt/f; annal snapshot create mnt first; noise 4M | tee second >mnt/f; chmod 600 mnt/f; then=$(now); noise 4M >mnt/f
        same "$(annal forget --past --before $then mnt/f --dry-run --json | grep -oP '"freed_bytes":\K\d')" 4; [ -e mnt/f@@v1 ]
        annal forget --past --before $then mnt/f --yes
        [ ! -e mnt/f@@v1 ]; cmp second mnt/f@@v2; cmp second mnt/f@@$then; same "$(ls mnt/.@@first)" other; [ $(bytes store) -lt $((9 << 20)) ]
        annal branch create mnt old --from first; mkdir old; annal mount --branch old mnt old; same "$(ls old)" other; echo new >old/f; annal check mnt"#);
    scratch.refused(
        "annal forget --past --before nonsense mnt/f --yes",
        "not a moment",
    );
}

#[test]
fn status_warns_before_it_is_full_and_is_not_ok_once_it_is() {
    let scratch = Scratch::new();
    scratch.sh(r#"annal mount --create store mnt --on-health 'echo $ANNAL_HEALTH >>$TOP/told'; annal quota mnt 40M; noise 37M >mnt/f; sync mnt"#);
    scratch.until("grep -qx nearly-full told");
    scratch.sh(
        "same $(health mnt) ok; annal status mnt | grep -q 'nearly full'; fails quota bash -c \
         'noise() { head -c 9M /dev/urandom; }; noise >mnt/g'; same $(health mnt) degraded",
    );
    scratch.sh("annal quota mnt 1G; same $(health mnt) ok");
    let status = &scratch.json("annal status mnt")[0];
    assert!(
        status["free_bytes"].as_u64() > Some(900 << 20) && status["nearly_full"] == false,
        "{status}"
    );
}

#[test]
fn a_detour_through_a_policy_with_no_budget_takes_no_save() {
    Scratch::mounted().sh(r#"
        annal retain mnt all:1s,saves:1y,budget:10% --yes; for n in $(seq 8); do noise 500K >mnt/f; done; sleep 2; annal gc mnt
        unproved annal retain mnt all:forever; unproved annal retain mnt all:1s,budget:1MiB --yes; unproved annal gc mnt
        same "$(ls mnt/f@@ | wc -l)" 8"#);
}

#[test]
fn restoring_everything_twice_does_not_bring_back_the_policy_that_did_the_harm() {
    Scratch::mounted().sh(r#"
        own=$(annal retain mnt); annal snapshot create mnt safe
        unproved annal retain mnt all:1s,budget:1MiB --yes; unproved annal trash restore mnt
        unproved annal snapshot delete mnt safe; unproved annal trash restore mnt
        ls mnt/.@@safe; same "$(annal retain mnt)" "$own""#);
}

#[test]
fn what_is_moved_where_history_is_off_keeps_its_last_save() {
    Scratch::mounted().sh(r#"
        cd mnt; annal retain . all:1s,saves:1y --yes; mkdir cache a b; echo 'Signature: 8a477f597d28d172789f06886806bc55' >cache/CACHEDIR.TAG
        for name in one a/f b/f; do echo kept >$name; done; sleep 6
        mv one a b cache; rm -r cache/one cache/a; touch cache/b; echo other >cache/b/f; sleep 2; annal gc .
        same "$(cat one@@v1 .@@all/{a,b}/f@@v1 | xargs)" "kept kept kept""#);
}

#[test]
fn the_branch_of_a_killed_job_is_watched_once_it_is_mounted() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        cd mnt; annal run --name job -- sh -c 'touch decoy; echo ready; sleep 60' >../said & run=$!; cd ..
        until grep -q ready said; do sleep 0.1; done; kill -9 $run; mkdir side
        until annal mount --branch job mnt side; do sleep 0.2; done
        annal alarm side --decoy side/decoy; echo x >side/decoy"#);
    scratch.until("annal status mnt | grep -q ^alarm");
}
