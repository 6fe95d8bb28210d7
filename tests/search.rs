//! Searching a volume's names and history, and following it live.

use crate::support::Scratch;
use crate::support::team::Team;

#[test]
fn history_is_searched_under_every_name_and_version() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        cd mnt; mkdir -p a/b cache; annal history off cache --yes; echo lantern >cache/now
        printf 'one\nthe lantern\n' | tee a/b/gone >twin; early=$(now); echo 'a lantren' >twin; rm -r a; annal snapshot create . then; echo later lantern >twin
        same "$(annal grep -2n --history lantern)" "$(printf '%s\n' './a@@all/b/gone@@v1:2:the lantern' ./cache/now:1:lantern './twin@@v1:2:the lantern' './twin@@v2:1:a lantren' './twin@@v3:1:later lantern')"
        same "$(annal grep -2l --history --since $early --until then --exclude now lantern | xargs cat)" 'a lantren'
        same "$(annal grep -hB1 --history --since today lantern a/b/gone | xargs)" 'one the lantern'
        same "$(annal grep -2h --history lantern .@@then --include 't*' | xargs)" 'the lantern a lantren'
        same "$(annal grep --best -h --history lantrem)" 'a lantren'; exits 1 annal grep --history --until yesterday lantern
        annal forget twin --past --yes; same "$(annal grep -2c --history lantern twin | cut -d: -f2)" 1
        cd ..; annal unmount mnt; same "$(annal --volume store grep -l lantern / | xargs)" '/cache/now /twin'"#);
    scratch.refused(
        "annal --volume store grep --history a /never",
        "no such file",
    );
    scratch.refused(
        "annal --volume store grep --history --since whenever a /",
        "not a moment",
    );
}

#[test]
fn large_versions_give_what_reading_each_would() {
    Scratch::mounted().sh(r#"
        cat /usr/include/linux/*.h >mnt/big; for n in 1 2 3; do echo "struct $n" >>mnt/big; sed -i "${n}0000s/^/strukt /" mnt/big; done
        cp mnt/big mnt/copy; iconv -f latin1 -t utf-16 mnt/big >mnt/wide; truncate -s 3M mnt/holes; cat mnt/big >>mnt/holes
        for flags in -n '-nC2' -c '-vc' '-c -d ^struct' '-m3'; do
            annal grep -1 $flags --history struct mnt/{big,copy,wide} >found
            annal grep -1 $flags struct mnt/big@@v{1..7} mnt/{copy,wide}@@v1 >expected; cmp found expected
        done; annal grep -1 --history struct mnt/holes 2>&1 | grep 'holes@@v2: binary file matches'"#);
}

#[test]
fn versions_of_a_growing_file_give_what_reading_each_would() {
    Scratch::mounted().sh(r#"
        seq -f 'start %g' 900 >mnt/log
        for n in $(seq 60); do
            case $n in 20) printf 'half a lan' >>mnt/log ;; 21) echo tern >>mnt/log ;; 40) printf lantern | dd of=mnt/log bs=1 seek=99 conv=notrunc status=none ;;
                *) seq -f "line $n %g" 30 | sed "$((n % 7 * 9 + 1))s/line/lantern/" >>mnt/log ;; esac
        done
        for flags in -n -nC2 -c -vc -nm3; do
            annal grep $flags --history lantern mnt/log >found; annal grep $flags lantern mnt/log@@v{1..61} >expected
            # History has no line for a version without a match.
            grep -v ':0$' expected | cmp found -
        done"#);
}

#[test]
fn names_are_found_from_the_index() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        mkdir -p mnt/{Work/lectures/plan9/x,Work/plan9,old}; echo text >mnt/old/invoice.txt; rm -r mnt/old; touch mnt/Work/$'cafe\u0301\n.rs'; ln -s Work mnt/link
        same "$(annal find -1 plon mnt | xargs)" 'mnt/Work/lectures/plan9 mnt/Work/plan9'; exits 1 annal find invoice mnt
        same "$(annal find -1 --history invoise mnt | xargs cat)" text; same "$(annal find --regex '^x$,^lect' mnt/link | xargs)" 'mnt/link/lectures mnt/link/lectures/plan9/x'
        annal find -iZ --glob 'CAFÉ?.{rs,c}' mnt | xargs -0 rm; exits 1 annal find .rs mnt
        cd mnt; eval "$(annal shell-init bash)"; exits 1 acd plan9 2>../choices; same $(wc -l <../choices) 2; exits 1 acd nothing
        acd plan9 work/lect; same $PWD $TOP/mnt/Work/lectures/plan9
        mkdir -m 700 ../../private; touch ../../private/plan9; cd $TOP; cp "$(command -v annal)" .; same "$(nobody ./annal find --history plan9 mnt | wc -l) $(nobody ./annal find plan9 mnt | wc -l)" '2 2'"#);
    for shell in [
        "zsh -c 'eval \"$(annal shell-init zsh)\"; acd lect; pwd'",
        "fish -c 'annal shell-init fish | source; acd lect; pwd'",
    ] {
        assert!(
            scratch
                .sh(&format!("cd mnt; HOME=$TOP {shell}"))
                .ends_with("Work/lectures")
        );
    }
    scratch.refused("annal find a/b mnt", "has a /");
}

/// `follow FILE COMMAND` runs until the script ends, and `await TEXT FILE` waits for it to have
/// printed that.
const LIVE: &str = r#"
    follow() { "${@:2}" >"$1" 2>&1 & }; trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
    await() { for n in $(seq 600); do ! grep -qa -- "$1" "$2" || return 0; ${3:-}; sleep 0.1; done; cat "$2" >&2; return 1; }
    told() { sed -E 's/.*"op":"([a-z]+)","path":"([^"]*)".*/\1 \2/' $1 | paste -sd,; }
    cursor() { sed -n "$1p" $2 | grep -oP '"cursor":"\K[^"]+'; }
"#;

#[test]
fn a_watcher_is_told_of_each_change_and_goes_on_after_a_crash() {
    let scratch = Scratch::mounted();
    scratch.sh(&format!(r#"{LIVE}
        mkdir -p mnt/in mnt/out/tree; echo 1 >mnt/in/first; echo 2 >mnt/out/tree/leaf
        follow one annal watch mnt/in --existing --json; await first one
        chmod 600 mnt/in/first; mv mnt/in/first mnt/in/second; mv mnt/out/tree mnt/in; mv mnt/in/second mnt/out; await delete one
        same "$(told one)" 'save first,attr first,rename second,mkdir tree,save tree/leaf,delete second'
        crash mnt; await "after the cursor $(cursor 6 one)" one; annal mount store mnt; touch 'mnt/in/$(touch run);x'
        follow two annal watch mnt/in --from $(cursor 3 one) --exec 'echo "$ANNAL_OP $ANNAL_PATH ${{1#$TOP}}"'; await run two; [ ! -e run ]
        same "$(sed -n '1p;4p' two)" $'mkdir tree /mnt/in/tree\nsave $(touch run);x /mnt/in/$(touch run);x'; cursor 3 one >old"#));
    scratch.refused(
        "annal watch mnt --from $(cut -d- -f1 old)-00000000",
        "another volume",
    );
    scratch.refused("annal watch mnt --from 12", "not a cursor");
    scratch.refused("annal watch mnt/.@@now", "in the past");
    scratch.refused(
        "annal retain mnt all:1s --yes; sleep 2; annal gc mnt; annal watch mnt --from $(cat old)",
        "retention has thinned",
    );
}

#[test]
fn trace_and_top_show_who_does_what() {
    let scratch = Scratch::mounted();
    scratch.sh(&format!(r#"{LIVE}
        mkdir -m 777 mnt/d; follow trace annal trace mnt --json; follow top annal top mnt --json --interval 200ms
        poke() {{ touch mnt/poke; }}; await poke trace poke; await poke top poke
        nobody dd if=/dev/zero of=mnt/d/f bs=5000 count=1 conv=fsync; [ ! -e mnt/none ]; await '/none",.*"result":"no such' trace; exits 1 rmdir mnt/d; await rmdir trace; await '"user":"nobody".*"written_bytes":5000' top
        grep '"bytes":5000,.*"op":"write","path":"'$TOP'/mnt/d/f",.*"result":"ok".*"user":"nobody"' trace
        grep '"op":"sync".*"waiting_micros":[1-9]' trace; grep '"op":"rmdir".*"result":"directory not empty"' trace
        annal top mnt --count 1 --interval 100ms | grep 'WORK ms'"#));
    scratch.refused(
        "annal unmount mnt; annal trace store",
        "neither mounted nor served",
    );
}

#[test]
fn a_server_shows_each_user_only_what_they_may_read() {
    let team = Team::new();
    team.sh(&format!(r#"{LIVE}
        mkdir -p admin/{{open,secret,blind/inner}}; join dev; annal acl set admin others rx; annal acl set admin/secret dev none
        annal acl set admin/blind dev x; annal acl set admin/blind/inner dev rx; annal acl set admin/open dev rwx
        follow feed annal watch dev --existing --json; follow trace annal trace dev; await open feed; await PATH trace
        for d in secret blind/inner open; do echo lantern >admin/$d/plan; echo lantern >admin/$d/plot; rm admin/$d/plot; done
        echo lantern >admin/open/own; annal acl set admin/open/own dev none; mv admin/secret/plan admin/secret/moved; echo . >admin/open/last
        fails denied touch dev/new; await 'dev .*permission denied' trace
        await last feed; await last trace; exits 1 grep -e secret/ -e inner feed trace
        same "$(annal grep -1l --history lantrn dev | xargs)" 'dev/open/plan@@v1 dev/open/plot@@v1'
        same "$(annal find --history pl dev | xargs) $(annal find pl dev)" 'dev/open/plan dev/open/plot@@v1 dev/open/plan'; (cd dev; exits 1 annal where inner)
        same $(annal grep -l --history lantern admin | wc -l) 8
        enter lent --token "$(annal share admin/open --history)"; same "$(annal grep -l --history lantern lent | xargs cat | wc -l) $(annal find plan lent)" '3 lent/plan'
        enter now --token "$(annal share admin/open --no-history)"; follow lent.feed annal watch now --existing --json; await plan lent.feed
        annal user remove admin dev; await 'error: ' feed; await 'error: ' trace"#));
    team.refused("annal grep --history lantern now", "does not open the past");
    team.refused("annal find plan $URL", "is a URL");
    team.refused("annal trace lent", "only a user");
}
