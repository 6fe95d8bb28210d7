//! Names with moments, on a real mount.

use crate::support::Scratch;

#[test]
fn every_form_of_moment_opens() {
    Scratch::mounted().sh(r#"
        cd mnt; echo 1 >f; first=$(now); echo 2 >f; echo 3 >f
        same "$(cat f@@v1 f@@prev f@@latest f@@v1,next f@@$first f@@$first,next f@@prev,prev .@@$first/f)" "$(printf '%s\n' 1 2 3 2 1 2 1 1)"
        same "$(cat f@@$(date +%F) f@@$(date +%-d%b) f@@0s f@@/*)" "$(printf '%s\n' 3 3 3 1 2 3)"
        same "$(cat "f@@$(TZ=Asia/Kolkata date -d $first '+%F %T.%N%:z')")" 1
        same "$(grep -E '^(version|size)' f@@prev,stat)" $'version: 2\nsize: 2'
        for absent in f@@v0 f@@v4 f@@next f@@yesterday f@@1w f@@nonsense g@@ g@@v1 f@@all; do fails 'no such' stat $absent; done
        echo 4 >f; same "$(cat f@@v4 f@@prev; ls f@@ | wc -l)" $'4\n3\n4'
        long=$(printf 'n%.0s' {1..255}); echo x >$long; same "$(cat $long@@v1)" x
        same "$(ls -A)" "f"$'\n'$long"#);
}

#[test]
fn editors_keep_one_history() {
    Scratch::mounted().sh(r#"
        cd mnt; echo 0 >note
        for copy in yes no; do vim -Nes -u NONE -i NONE -c "set writebackup backupskip= backupcopy=$copy" -c "s/.*/$copy/" -c wq note; done
        sed -i s/no/sed/ note
        same "$(cat note@@/*)" "$(printf '%s\n' 0 yes no sed)""#);
}

#[test]
fn a_deleted_tree_can_be_copied_back() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        cp -a /usr/include/linux mnt/tree; rm -r mnt/tree
        diff -r mnt/tree@@latest /usr/include/linux; diff -r mnt/.@@all/tree /usr/include/linux
        cp -a mnt/tree@@latest mnt/back; diff -r mnt/back /usr/include/linux"#);
    let log = scratch.json("annal log mnt/tree/netfilter/x_tables.h");
    assert_eq!(
        std::fs::read(log[0]["path"].as_str().unwrap()).unwrap(),
        std::fs::read("/usr/include/linux/netfilter/x_tables.h").unwrap()
    );
}

#[test]
fn a_moment_follows_renames() {
    Scratch::mounted().sh(r#"
        cd mnt; mkdir old; echo 1 >old/a; then=$(now); echo 2 >old/a; mv old/a old/b; mv old new
        same "$(cat new/b@@$then new@@$then/a; ls new@@all)" "$(printf '%s\n' 1 1 a b)""#);
}

#[test]
fn a_file_that_stays_open_gets_versions() {
    let scratch = Scratch::mounted();
    let mut file = std::fs::File::create(scratch.path("mnt/log")).unwrap();
    std::io::Write::write_all(&mut file, b"first").unwrap();
    // A reader of the stores settles nothing, so it sees only what the daemon recorded by itself.
    scratch.until("elsewhere annal --volume store log /log");
    std::io::Write::write_all(&mut file, b" second").unwrap();
    drop(file);
    assert_eq!(
        scratch.sh("cat mnt/log@@v1; echo; cat mnt/log@@v2"),
        "first\nfirst second"
    );
}

#[test]
fn a_copy_of_the_past_is_exact() {
    Scratch::mounted().sh(r#"
        cd mnt; mkdir -p p/q; echo then >other; echo then >p/near; cp /usr/bin/id p/tool; chmod 6755 p/tool
        ln -s ../../other p/q/out; ln -s ../near p/q/in; ln -s "$PWD/other" p/absolute; ln -s ../../beyond p/away; ln p/near p/twin
        cp /bin/true p/capable; setfattr -n security.capability -v 0x0100000200200000000000000000000000000000 p/capable
        describe p >../expected; then=$(now); echo now | tee other >p/near
        cp -a p@@$then copy; describe copy | diff - ../expected
        same "$(cat .@@$then/p/q/{out,in} | xargs) $(readlink p/q/out@@$then) $(nobody p@@$then/tool -u)" "then then ../../other 65534"
        [ p@@$then/near -ef p@@$then/twin ]; [ ! p@@$then/near -ef p/near ]"#);
}

#[test]
fn a_deleted_folder_has_what_it_held_before_the_deletions_that_emptied_it() {
    Scratch::mounted().sh(r#"
        cd mnt; start() { mkdir -p $1/sub; echo 1 | tee $1/{a,b,sub/c} >/dev/null; }; has() { (cd $1@@latest; grep -r . | sort | xargs); }
        start slow; rm slow/a slow/sub/c; start edited; rm edited/a; echo 2 >edited/b; rm -r edited
        start added; rm added/a; echo 2 >added/new; rm -r added
        start open; exec 4>open/log; echo 1 >&4; rm open/a; echo 2 >&4; rm -r open; exec 4>&-
        start looped; for i in 1 2 3; do echo 1 >looped/log; done; rm looped/a; echo 2 >looped/log; rm -r looped
        sleep 5.1; rm -r slow
        same "$(has slow)" "a:1 b:1 sub/c:1"; same "$(has edited)" "b:2 sub/c:1"; same "$(has added)" "b:1 new:2 sub/c:1"
        same "$(has open)" "a:1 b:1 log:1 sub/c:1"; same "$(has looped)" "a:1 b:1 log:1 sub/c:1""#);
}

#[test]
fn forgetting_one_path_leaves_the_readers_of_others_alone() {
    Scratch::mounted().sh(r#"
        mkdir old mnt/d; noise 4M | tee plain >mnt/d/big; echo secret | tee mnt/d/secret >mnt/apart; annal snapshot create mnt s; annal mount --at s store old
        cd mnt/.@@s/d; exec 4<big 5<secret 6<$TOP/old/d/big 7<$TOP/mnt/d/big@@v1; cat secret $TOP/old/d/secret; ls . $TOP/old/d
        annal forget $TOP/mnt/d/secret --yes
        for fd in 4 6 7; do cmp $TOP/plain - <&$fd; done; fails stale cat <&5; fails 'no such' cat secret; fails 'no such' cat $TOP/old/d/secret
        same "$(ls) $(ls $TOP/old/d) $(/bin/pwd)" "big big $TOP/mnt/.@@s/d"
        cd $TOP; exec 8< <(annal export mnt/d); head -c 1 <&8 >/dev/null
        annal forget mnt/apart --yes; fails 'still reading' annal forget mnt/d/big --yes; annal branch create mnt meanwhile
        cat <&8 >/dev/null; annal forget mnt/d/big --yes"#);
}

#[test]
fn a_folder_keeps_its_moment_while_it_is_in_use() {
    Scratch::mounted().sh(r#"
        mkdir mnt/d; echo 1 >mnt/d/f
        (cd mnt/d@@0s; echo 2 >$TOP/mnt/d/f; sleep 1.2; same "$(cat $TOP/mnt/d@@0s/f f)" $'1\n1'; same "$(/bin/pwd)" $TOP/mnt/d@@0s)
        sleep 1.2; same "$(cat mnt/d@@0s/f)" 2"#);
}

#[test]
fn the_past_cannot_be_changed() {
    Scratch::mounted().sh(r#"
        cd mnt; mkdir d; echo 1 >d/f; then=$(now)
        for change in "rm d/f@@v1" "touch d/f@@v1" "mv d/f@@v1 g" "touch d@@$then/new" "chmod 0 d@@$then/f" "mkdir d@@all/new"; do fails read-only $change; done"#);
}

#[test]
fn the_past_needs_the_permissions_of_then_and_now() {
    Scratch::mounted().sh(r#"
        cd mnt; mkdir closed opened open vault; chmod 700 opened vault
        for file in closed/f opened/f open/{public,locked,replaced,moved,deleted}; do echo x >$file; done
        (umask 077; echo x >open/unlocked); then=$(now)
        chmod 700 closed; chmod 755 opened; chmod 600 open/locked; chmod 644 open/unlocked; mv open/moved vault
        for name in replaced deleted; do echo y >new; mv new open/$name; chmod 600 open/$name; done; rm open/deleted
        nobody cat open/public@@v1 .@@$then/open/public open@@all/public
        for file in closed/f opened/f open/{locked,unlocked,replaced,moved,deleted}; do
            cat $file@@v1 >/dev/null
            for path in $file@@v1 $file@@$then .@@$then/$file; do fails denied nobody cat $path; done
        done
        fails denied nobody ls .@@$then/closed; fails denied nobody ls .@@all/closed; fails denied nobody cat .@@all/closed/f
        silent nobody ls opened@@all
        cp "$(command -v annal)" ..; fails denied nobody ../annal log closed/f; fails 'only the user' nobody ../annal check .; nobody ../annal log open/public"#);
}

#[test]
fn the_marker_can_be_changed_or_switched_off() {
    Scratch::mounted().sh(r#"
        echo 1 >mnt/f; echo 2 >mnt/f; annal unmount mnt
        annal mount store mnt --time-marker %; same "$(cat mnt/f%prev)" 1; fails 'no such' cat mnt/f@@prev; annal unmount mnt
        annal mount store mnt --time-marker none; fails 'no such' cat mnt/f@@prev; echo real >mnt/f@@prev; annal unmount mnt
        annal mount store mnt; same "$(cat mnt/f@@prev mnt/f@@prev@@v1 mnt/f@@v1)" $'real\nreal\n1'"#);
}

#[test]
fn what_log_prints_opens_that_version_and_nothing_can_hide_it() {
    Scratch::mounted().sh(r#"
        cd mnt; for i in 1 2 3; do echo $i >f; sleep 0.01; done; ln -s f link; touch junk
        same "$(for time in $(TZ=Asia/Tokyo annal log f@@prev | awk '{ print $2 }'); do cat f@@$time; done)" $'3\n2\n1'
        same "$(annal log link | wc -l)" 1; fails read-only mv junk f@@v1
        ls .@@now; touch new; ls .@@now | grep -x new"#);
}

#[test]
fn a_mount_of_a_moment_obeys_the_permissions_of_now() {
    Scratch::mounted().sh(r#"
        mkdir old; echo secret | tee mnt/f >mnt/g; annal snapshot create mnt s; annal mount --at s --allow-other store old
        nobody cat old/f; chmod 600 mnt/f; fails denied nobody cat old/f; nobody cat old/g; cat old/f"#);
}
