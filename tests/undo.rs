//! Finding out what changed, and putting it back.

use crate::support::Scratch;

#[test]
fn a_restore_is_exact_seen_at_once_and_can_be_undone() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        cd mnt; fill p; cd p; echo old >held; ln held linked; ln -s held pointer; mkfifo pipe; truncate -s 1G holes; echo x >>holes
        setfattr -n user.note -v kept held; setfacl -m u:7:r big; chown 5:6 big; cd ..
        describe p >../good; good=$(now); annal snapshot create . good
        exec 7<p/held; echo spoiled >p/held; rm -r p/netfilter p/linked; mv p/big p/pipe; mkdir p/extra; chmod 700 p
        describe p >../bad; fails 'no such' stat p/netfilter; stored=$(bytes ../store/pack)
        same "$(annal restore p@@good --dry-run | grep -c '^A.netfilter/x_tables.h$')" 1; describe p | cmp - ../bad
        undo=$(annal restore p@@$good | tail -1)
        describe p | diff - ../good; same "$(cat <&7)" old; annal diff p@@good; same $(bytes ../store/pack) $stored
        eval "$undo"; describe p | diff - ../bad
        annal restore p@@good deep/er/copy; describe deep/er/copy | diff - ../good
        annal restore p@@good --exclude extra --exclude 'netfilter/*.h'; [ -d p/extra ]; [ ! -e p/netfilter/x_tables.h ]
        rm -r p; annal restore p@@latest; [ -e p/held ]
        annal restore .@@good; same "$(ls)" p"#);
    for (command, cause) in [
        ("annal restore mnt/p", "names no moment"),
        ("annal restore mnt/p@@lsat-week", "not a moment"),
        ("annal restore mnt/p@@", "list of versions"),
        ("annal restore mnt/p/held@@good mnt/p", "only one of the two is a folder"),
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
    assert_eq!(scratch.json("annal restore mnt/c/f@@v1 --yes")[0]["undo"], serde_json::Value::Null);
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
        "cd mnt; mkdir -p p/d; echo 1 >p/d/f; echo 1 >other; mv p/d/f p/g; chmod 600 p/g; echo 2 >p/d/h; rm p/g p/d/h",
    );
    let (top, log) = (scratch.path("mnt/p").display().to_string(), scratch.json("annal log mnt/p"));
    let line = |change: &serde_json::Value| {
        format!("{} {}", change["op"].as_str().unwrap(), &change["path"].as_str().unwrap()[top.len()..])
    };
    assert_eq!(
        log.iter().map(line).collect::<Vec<_>>(),
        ["delete /d/h", "delete /g", "save /d/h", "attr /g", "rename /g", "save /d/f", "mkdir /d", "mkdir "]
    );
    let deleted = scratch.json("annal log --deleted mnt/p");
    let read = |gone: &serde_json::Value| std::fs::read_to_string(gone["path"].as_str().unwrap()).unwrap();
    assert_eq!(
        deleted.iter().map(read).collect::<std::collections::BTreeSet<_>>(),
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
    for command in
        ["restore mnt/open/closed@@s mnt/own/stolen", "restore mnt/own@@s mnt/new", "restore mnt/open@@s mnt/own/all"]
    {
        scratch.refused(&format!("nobody ./annal {command}"), "permission denied");
    }
    scratch.refused("mkdir -p shut/in; annal mount --at s --allow-other store shut/in; chmod 700 shut; nobody ./annal export shut/in", "only the user");
    for command in
        ["gc mnt", "forget mnt/own --yes", "history off mnt/own", "snapshot delete mnt s --yes", "import /etc mnt/own"]
    {
        scratch.refused(&format!("nobody ./annal {command}"), "only the user who mounted");
    }
}
