//! Finding out what changed, and putting it back.

use crate::support::Scratch;

#[test]
fn a_restore_is_exact_seen_at_once_and_can_be_undone() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        cd mnt; fill p; cd p; echo old >held; ln held linked; ln -s held pointer; mkfifo pipe; truncate -s 1G holes; echo x >>holes
        setfattr -n user.note -v kept held; setfacl -m u:7:r big; chown 5:6 big; cd ..
        describe p >../good; good=$(now); annal snapshot create . good
        exec 7<>p/held; echo spoiled >p/held; rm -r p/netfilter p/linked; mv p/big p/pipe; mkdir p/extra; chmod 700 p
        describe p >../bad; fails 'no such' stat p/netfilter; stored=$(bytes ../store/pack)
        same "$(annal restore p@@good --dry-run | grep -c '^A.netfilter/x_tables.h$')" 1; describe p | cmp - ../bad
        undo=$(annal restore p@@$good --times | tail -1)
        describe p | diff - ../good; same "$(cat <&7)" old; annal diff p@@good; same $(bytes ../store/pack) $stored
        eval "$undo"; describe p | grep -v ' d ' | diff - <(grep -v ' d ' ../bad); same $(stat -c %a p) 700
        annal restore p@@good deep/er/copy; describe deep/er/copy | diff - ../good
        annal restore p@@good --exclude extra --exclude 'netfilter/*.h'; [ -d p/extra ]; [ ! -e p/netfilter/x_tables.h ]
        rm -r p; annal restore p@@latest; [ -e p/held ]
        annal restore .@@good; same "$(ls)" p"#);
    for (command, cause) in [
        ("annal restore mnt/p", "names no moment"),
        ("annal restore mnt/p@@lsat-week", "not a moment"),
        ("annal restore mnt/p@@", "list of versions"),
        (
            "annal restore mnt/p/held@@good mnt/p",
            "only one of the two is a folder",
        ),
        ("annal restore mnt/p@@good mnt/p@@good/x", "in the past"),
        ("annal restore mnt/p@@good outside", "not inside"),
    ] {
        scratch.refused(command, cause);
    }
}

#[test]
fn an_open_log_goes_on_after_what_was_restored() {
    Scratch::mounted().sh(r#"
        cd mnt; seq 3 >log; seq 9 >log; seq 5 >log; exec 4>>log
        annal restore log@@v2; echo a >&4; echo b >&4; same "$(xargs <log)" "1 2 3 4 5 6 7 8 9 a b"
        annal restore log@@v1; echo c >&4; same "$(xargs <log)" "1 2 3 c""#);
}

#[test]
fn what_has_no_history_is_replaced_only_on_request() {
    let scratch = Scratch::mounted();
    scratch.sh("mkdir mnt/c; echo 1 >mnt/c/f; annal history off mnt/c; echo precious >mnt/c/f");
    scratch.refused("annal restore mnt/c/f@@v1", "cannot be undone");
    assert_eq!(
        scratch.json("annal restore mnt/c/f@@v1 --yes")[0]["undo"],
        serde_json::Value::Null
    );
}

#[test]
fn a_diff_is_a_patch() {
    Scratch::mounted().sh(r#"
        cd mnt; fill p; printf 'no end' >p/'a b'; printf 'x\r\ny\rz\n' >p/dos; annal snapshot create . s; cp -r p ../plain
        sed -i '3s/$/ changed/' p/fs.h; printf ' at all' >>p/'a b'; printf 'x\r\nY\rz\n' >p/dos; rm p/kd.h; mkdir p/new; seq 3 >p/new/f
        exits 1 annal diff p@@s >../patch; patch -s -d ../plain -p1 --binary <../patch; diff -r p ../plain
        annal snapshot create . t; mv p/netfilter p/moved; echo >>p/moved/x_tables.h; chmod 600 p/fs.h; touch p/elf.h; mkdir p/empty; noise 9 >>p/big
        same "$(exits 1 annal diff --name-status p@@t)" "$(printf 'M\tbig\nA\tempty\nM\tfs.h\nR\tnetfilter\tmoved\nM\tmoved/x_tables.h')"
        same "$(exits 1 annal diff p/big@@t | tail -1)" "Binary files a/big and b/big differ"
        exits 1 annal diff p@@s p@@t --json | grep '"path":"new/f","status":"A"'"#);
}

#[test]
fn a_folder_has_a_log() {
    let scratch = Scratch::mounted();
    scratch.sh(
        "cd mnt; mkdir -p p/d; echo 1 >p/d/f; echo 1 >other; mv p/d/f p/g; chmod 600 p/g; echo \
         2 >p/d/h; rm p/g p/d/h",
    );
    let top = scratch.path("mnt/p").display().to_string();
    let log = scratch.json("annal log mnt/p");
    let line = |change: &serde_json::Value| {
        format!(
            "{} {}",
            change["op"].as_str().unwrap(),
            &change["path"].as_str().unwrap()[top.len()..]
        )
    };
    assert_eq!(
        log.iter().map(line).collect::<Vec<_>>(),
        [
            "delete /d/h",
            "delete /g",
            "save /d/h",
            "attr /g",
            "rename /g",
            "save /d/f",
            "mkdir /d",
            "mkdir "
        ]
    );
    let deleted = scratch.json("annal log --deleted mnt/p");
    let read =
        |gone: &serde_json::Value| std::fs::read_to_string(gone["path"].as_str().unwrap()).unwrap();
    assert_eq!(
        deleted
            .iter()
            .map(read)
            .collect::<std::collections::BTreeSet<_>>(),
        ["1\n", "2\n"].map(String::from).into()
    );
}

#[test]
fn other_users_reach_only_what_they_could_by_hand() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        cp "$(command -v annal)" .; cd mnt; mkdir -m 777 open; mkdir own; chown 65534 own
        echo hidden >open/closed; echo fine >open/shared; echo mine >own/f; chown 65534 own/f; cp /bin/true open/tool; chmod 4755 open/tool
        annal snapshot create . s; chmod 600 open/closed; echo later >own/f
        nobody ../annal restore own@@s; same "$(cat own/f)" mine
        nobody ../annal restore open/tool@@s own/tool; same "$(stat -c %a:%u own/tool)" 755:65534
        same "$(exits 1 nobody ../annal export open@@s | tar -t | sort | xargs)" "./ shared tool"
        same "$(nobody ../annal diff open@@s own 2>&1 | grep -c hidden)" 0"#);
    for command in [
        "restore mnt/open/closed@@s mnt/own/stolen",
        "restore mnt/own@@s mnt/new",
        "restore mnt/open@@s mnt/own/all",
    ] {
        scratch.refused(&format!("nobody ./annal {command}"), "permission denied");
    }
    scratch.refused(
        "mkdir -p shut/in; annal mount --at s --allow-other store shut/in; chmod 700 shut; \
         nobody ./annal export shut/in",
        "only the user",
    );
    for command in [
        "gc mnt",
        "forget mnt/own --yes",
        "history off mnt/own",
        "snapshot delete mnt s --yes",
        "import /etc mnt/own",
    ] {
        scratch.refused(
            &format!("nobody ./annal {command}"),
            "only the user who mounted",
        );
    }
}

#[test]
fn the_printed_undo_reverses_one_change_and_keeps_later_work() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        mkdir source side; cd mnt; mkdir p; seq 20 >p/text; echo gone >p/gone; annal snapshot create . s
        sed -i 's/^2$/two/' p/text; rm p/gone; echo 1 >p/extra
        undo=$(annal restore p@@s | tail -1); sed -i 's/^19$/later/' p/text; echo later >p/new
        redo=$(eval "$undo" | tail -1); same "$(ls p | xargs) $(sed -n '2p;19p' p/text | xargs)" "extra new text two later"
        eval "$redo"; same "$(ls p | xargs) $(sed -n '2p;19p' p/text | xargs)" "gone new text 2 later"

        echo 1 >../source/f; git init -q ../source; undo=$(annal import ../source fresh | tail -1); echo later >fresh/mine
        eval "$undo"; same "$(ls -A fresh)" mine
        undo=$(annal import ../source repository | tail -1); git -C repository add f
        exits 1 eval "$undo" | grep 'conflict: .git'; eval "$undo --prefer ours" 2>&1 | grep 'skipped .git'; git -C repository fsck; same "$(git -C repository show :f)" 1

        annal branch create . side; annal mount --branch side ../store ../side; echo 1 >../side/one
        undo=$(annal merge . side | tail -1); echo 2 >../side/two; annal merge . side
        eval "$undo"; [ ! -e one ]; [ -e two ]; rm two; annal merge . side; [ -e one ]; [ ! -e two ]

        undo=$(annal restore p/text@@s | tail -1); sed -i 's/^19$/again/' p/text; describe . >../before
        exits 1 eval "$undo" | grep '^conflict: .*changed again'; describe . | cmp - ../before
        eval "$undo --prefer theirs"; grep -x later p/text"#);
    scratch.refused("annal undo mnt =99999", "no change 99999");
    scratch.refused("annal undo mnt/nothing =3", "is not there");
    scratch.refused(
        "cp $(command -v annal) .; nobody ./annal undo mnt =3",
        "made by someone else",
    );
    scratch.sh(r#"
        mkdir mnt/own; chown 65534 mnt/own; nobody sh -c 'echo 1 >mnt/own/f; echo 2 >mnt/own/f'
        undo=$(nobody ./annal restore mnt/own/f@@v1 | tail -1)
        chmod 500 mnt/own; chown 0 mnt/own; fails denied nobody ./annal ${undo#*annal }
        chmod 755 mnt/own; nobody ./annal ${undo#*annal }; same "$(cat mnt/own/f)" 2
        annal retain mnt all:0s --yes; touch mnt/newest; annal gc mnt"#);
    scratch.refused("annal undo mnt =3", "thinned");
}

#[test]
fn new_content_is_dated_now_and_what_was_deleted_keeps_its_date() {
    Scratch::mounted().sh(r#"
        is_new() { [ "$1" -nt stamp ]; }; is_old() { same "$(date -r "$1" +%Y)" 2001; }
        mkdir side; cd mnt; mkdir p; echo 1 | tee p/{edited,replaced,deleted,same} >/dev/null; touch -d 2001-06-01 p/*
        annal snapshot create . s; spoil() { echo 2 >p/edited; echo 2 >new; mv new p/replaced; rm p/deleted; touch stamp; }
        spoil; annal restore p@@s; is_new p/edited; is_new p/replaced; is_old p/deleted; is_old p/same
        annal restore p@@s 2>&1 | grep 'Nothing differs'; is_new p/edited
        spoil; annal restore p@@s --times; is_old p/edited; is_old p/replaced
        annal branch create . side; annal mount --branch side ../store ../side
        change() { echo $1 >../side/p/edited; echo $1 >../side/new; mv ../side/new ../side/p/replaced; touch -d 2001-07-01 ../side/p/{edited,replaced}; touch stamp; }
        change 3; undo=$(annal merge . side | tail -1); is_new p/edited; is_new p/replaced
        touch stamp; eval "$undo"; is_new p/edited; is_new p/replaced
        change 4; annal merge . side --times; is_old p/edited; is_old p/replaced"#);
}

#[test]
fn a_program_that_is_reading_a_file_keeps_the_bytes_that_it_opened() {
    Scratch::mounted().sh(r#"
        mkdir source side; cd mnt; mkdir p; cp /bin/true p/tool; ln p/tool p/twin; annal snapshot create . s; cp /bin/true ../source/tool
        annal branch create . side; annal mount --branch side ../store ../side; cp /bin/false ../side/p/tool
        survives() {
            cp /bin/cat p/tool; exec 5<p/tool; coproc p/tool; echo up >&${COPROC[1]}; read -r said <&${COPROC[0]}
            "$@"; echo still >&${COPROC[1]}; read -r said <&${COPROC[0]}; same $said still; cmp /bin/cat - <&5
            fd=${COPROC[1]}; exec {fd}>&- 5<&-; wait
        }
        survives annal restore p@@s; cmp p/tool /bin/true; [ p/tool -ef p/twin ]
        survives annal merge . side --prefer theirs; cmp p/twin /bin/false; [ p/tool -ef p/twin ]
        survives annal import ../source p; cmp p/tool /bin/true; annal check ."#);
}

#[test]
fn a_restore_leaves_later_commits_and_asks_before_it_mostly_deletes() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        cd mnt; commit() { echo $1 >p/f; git -C p add f; git -C p -c user.name=t -c user.email=t@example.invalid commit -qm $1; }
        git init -q p; commit one; annal snapshot create . s; commit two
        annal restore p@@s; same "$(cat p/f) $(git -C p log --format=%s | xargs)" "one two one"
        annal restore p/.git@@s; same "$(git -C p log --format=%s)" one
        rm -r p/.git; annal restore p@@s; git -C p fsck
        touch p/{a,b,c}; echo n | script -qec 'annal restore p@@s' /dev/null | grep 'delete 3 entries'; [ -e p/a ]
        echo y | script -qec 'annal restore p@@s' /dev/null; [ ! -e p/a ]
        annal --volume ../store restore /p@@s /copy; [ -e copy/f ]"#);
    scratch.refused(
        "annal --volume store restore /p@@s $PWD/out",
        "has no folder",
    );
}

#[test]
fn the_last_to_be_deleted_is_listed_first() {
    Scratch::mounted().sh(r#"
        cd mnt; mkdir d e; touch {d,e}/{1..20}; order=$(printf '%s\n' {d,e}/{1..20} | sort -R); rm $order
        same "$(annal log --deleted . --json | grep -oP '"deleted":"[^"]*/mnt/\K[^"]*')" "$(tac <<<"$order")""#);
}

#[test]
fn the_audit_has_what_shortened_history_and_what_was_tried() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        cp "$(command -v annal)" .; mkdir mnt/d; echo 1 >mnt/secret; annal snapshot create mnt weekly; annal branch create mnt job
        exits 2 nobody ./annal snapshot delete mnt weekly --yes; exits 2 annal snapshot delete mnt monthly --yes
        ANNAL_PASSPHRASE=guess exits 2 annal forget mnt/secret --yes; annal forget mnt/secret --yes
        annal branch delete mnt job --yes; annal history off mnt/d; annal retain mnt all:1d --yes; annal snapshot delete mnt weekly --yes
        crash mnt; annal mount store mnt"#);
    let entries = scratch.json("annal audit mnt");
    let line = |entry: &serde_json::Value| {
        ["result", "op", "detail"]
            .map(|field| entry[field].as_str().unwrap())
            .join(" ")
    };
    let expected = [
        "ok snapshot delete weekly",
        "ok retain all:1d",
        "ok history off",
        "ok branch delete job",
        "ok forget ",
        "failed forget ",
        "failed snapshot delete monthly",
        "refused snapshot delete weekly",
    ];
    let commands = entries
        .iter()
        .filter(|entry| !["attr", "delete"].contains(&entry["op"].as_str().unwrap()));
    assert_eq!(
        commands.take(expected.len()).map(line).collect::<Vec<_>>(),
        expected
    );
    assert!(!format!("{entries:?}").contains("secret"));
}
