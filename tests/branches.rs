//! Snapshots, branches and merges, on real mounts.

use crate::support::Scratch;

#[test]
fn branches_share_a_process_and_nothing_else() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        mkdir work old; echo 1 >mnt/f; ln -s ../f mnt/up; mkdir mnt/d; mv mnt/up mnt/d; then=$(now); echo 2 >mnt/f
        annal branch create mnt café --from $then; annal mount --branch $'cafe\u0301' store work; annal mount --at $then store old
        same "$(pid work) $(pid old)" "$(pid mnt) $(pid mnt)"
        echo 3 >work/f; annal snapshot create work s; echo 4 >work/f
        same "$(cat mnt/f work/f old/f mnt/f@@café mnt/f@@s work/f@@main mnt/f@@s,prev work/f@@v2 mnt/.@@café/d/up | xargs)" "2 4 1 4 3 2 1 3 4"
        same "$(annal log mnt/f@@café | wc -l) $(annal log mnt/f | wc -l)" "3 2"; fails read-only touch old/x; exits 1 annal diff mnt work >/dev/null
        annal restore work/f mnt/g; same "$(cat mnt/g)" 4"#);
    for (command, cause) in [
        ("annal branch delete mnt café --yes", "in use"),
        ("annal branch delete mnt main --yes", "first branch"),
        ("annal snapshot create mnt café", "taken"),
        (
            "cd mnt; annal snapshot create ./alone",
            "not a volume or a path",
        ),
        (
            "annal --volume store retain all:9d",
            "not a volume or a path",
        ),
        ("annal snapshot delete mnt s", "no terminal"),
        ("annal branch create mnt x --from soon", "not a moment"),
        (
            "mkdir -p more; annal mount --branch café store more",
            "is mounted at",
        ),
        ("annal mount --branch nope store more", "no branch"),
        (
            "ANNAL_PASSPHRASE=guess annal mount --at s store more",
            "passphrase",
        ),
    ] {
        scratch.refused(command, cause);
    }
    for name in [
        "v2", "9jul", "a,b", "a/b", "a@@b", "' a'", "''", "ALL", "3d", "=4",
    ] {
        scratch.refused(&format!("annal snapshot create mnt {name}"), "the name");
    }
    scratch.sh(r#"
        annal unmount work; annal branch delete mnt café --yes; annal gc mnt; same "$(cat mnt/f@@s)" 3; fails 'no such' cat mnt/f@@café
        annal unmount mnt; same "$(cat old/f)" 1; annal unmount old
        annal mount --at s store old; same "$(cat old/f)" 3"#);
}

#[test]
fn nothing_is_left_to_share_after_the_last_unmount() {
    Scratch::mounted().sh(
        "ls state/*/writer; annal unmount mnt; fails 'no such' ls state/*/writer; annal \
             mount store mnt",
    );
}

#[test]
fn a_branch_expires_once_it_is_not_mounted() {
    let scratch = Scratch::mounted();
    scratch.sh(
        "mkdir job; annal branch create mnt job --for 3s; annal branch create mnt idle --for \
         3s; annal mount --branch job store job",
    );
    scratch.until("! annal branch list mnt | grep idle");
    assert_eq!(scratch.json("annal branch list mnt")[1]["mounted"], true);
    scratch.sh("annal unmount job");
    scratch.until("! annal branch list mnt | grep job");
}

#[test]
fn a_merge_drops_no_edit_in_silence() {
    Scratch::mounted().sh(r#"
        mkdir work; echo same | tee mnt/{a,b,c} >/dev/null; noise 100K >mnt/db; echo x | dd of=mnt/db seek=9 conv=notrunc status=none
        annal branch create mnt work; annal mount --branch work store work
        rm mnt/db; noise 100K | tee plain >work/db; annal merge mnt work --prefer theirs
        for f in plain mnt/db; do echo y | dd of=$f seek=99 conv=notrunc status=none; done; cmp plain mnt/db@@latest
        ln -f mnt/a mnt/b; echo 1 >work/a; echo 2 >work/b; mkdir mnt/z; mv mnt/c mnt/z; echo 3 >work/c; echo 4 >work/z
        same "$(exits 1 annal merge mnt work --prefer theirs | grep -c ^conflict)" 2"#);
}

#[test]
fn a_merge_follows_renames_and_saves() {
    Scratch::mounted().sh(r#"
        fill mnt/p; seq 30 >mnt/text; git init -q mnt/repo; echo 0 >mnt/repo/f; mkdir mnt/out work; annal history off mnt/out
        annal branch create mnt work; annal mount --branch work store work
        sed -i 's/^2$/two/' mnt/text; sed -i 's/^20$/twenty/' work/text; chmod 600 work/text; setfattr -n user.a -v 1 mnt/text
        mv mnt/p/netfilter mnt/nf; echo edited >work/p/netfilter/x_tables.h; mv work/p/fs.h work/p/netfilter/; rm -r work/p/usb
        echo 1 >work/repo/f; git -C work/repo add f; echo built >work/out/x; fails 'no such' stat mnt/nf/fs.h
        annal merge mnt work --dry-run | grep -x $'M\ttext'; [ -d mnt/p/usb ]
        annal merge mnt work
        same "$(sed -n '2p;20p' mnt/text | xargs) $(stat -c %a mnt/text) $(getfattr --only-values -n user.a mnt/text)" "two twenty 600 1"
        same "$(cat mnt/nf/x_tables.h mnt/repo/f | xargs)" "edited 1"; [ -e mnt/nf/fs.h -a ! -e mnt/p/usb -a -e mnt/out/x -a -e mnt/repo/.git/index ]

        mv mnt/text mnt/story; sed -i 's/^25$/more/' work/text; annal merge mnt work; same "$(sed -n '2p;25p' mnt/story | xargs)" "two more"
        mv work/p/kd.h work/keys; sed -i '1i top' work/keys; echo end >>mnt/p/kd.h; annal merge mnt work; same "$(sed -n '1p;$p' mnt/keys | xargs)" "top end"

        sed -i 's/^9$/ours/' mnt/story; sed -i 's/^9$/theirs/; s/^15$/apart/' work/text; rm mnt/p/elf.h; echo >>work/p/elf.h; noise 9 | tee -a mnt/p/big >/dev/null; noise 9 >>work/p/big
        describe mnt >before; same "$(exits 1 annal merge mnt work | grep -c ^conflict)" 3; describe mnt | cmp - before
        annal merge mnt work --prefer ours --exclude big; same "$(sed -n '9p;15p' mnt/story | xargs)" "ours apart"; [ ! -e mnt/p/elf.h ]"#);
}

#[test]
fn a_merge_stays_below_its_path_and_leaves_the_rest_for_later() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        mkdir work mnt/{p,q}; echo 1 | tee mnt/{p,q}/{f,g} >/dev/null; annal branch create mnt work; annal mount --branch work store work
        mkdir -p work/new/{deep,beside}; echo 2 | tee work/{p,q}/f work/p/skipped.o work/new/deep/f >/dev/null; mv work/q/g work/p/moved; chmod 700 work
        mv mnt/p mnt/renamed; same "$(annal merge mnt/renamed work --exclude '*.o' --dry-run)" $'M\tf'
        annal merge mnt/renamed work --exclude '*.o' 2>&1 | grep 'skipped moved'; annal merge mnt/new/deep work
        files() { (cd mnt; grep -r . | sort | xargs); }
        same "$(files) $(ls mnt/new) $(stat -c %a mnt)" "new/deep/f:2 q/f:1 q/g:1 renamed/f:2 renamed/g:1 deep 755"
        echo 3 >mnt/renamed/f; rm mnt/new/deep/f; annal unmount work; annal unmount mnt; annal --volume store merge /q/f work
        annal mount store mnt; grep 2 mnt/q/f; annal merge mnt work
        same "$(files) $(ls mnt/new | xargs) $(stat -c %a mnt)" "q/f:2 renamed/f:3 renamed/g:1 renamed/moved:1 renamed/skipped.o:2 beside deep 700""#);
    scratch.refused("annal merge mnt/absent work", "is not there");
    for command in [
        "retain mnt/q all:1s --yes",
        "--volume store retain /q all:1s --yes",
        "quota mnt/q 1GiB",
    ] {
        scratch.refused(&format!("annal {command}"), "whole volume");
    }
    scratch.sh("annal retain mnt/q | grep all:2d");
}

#[test]
fn df_counts_the_files_of_its_own_branch() {
    Scratch::mounted().sh(r#"
        used() { df --output=iused "$@" | tail -n +2 | xargs; }
        mkdir work; touch mnt/{1..9}; annal branch create mnt work; annal mount --branch work store work
        rm work/{1..5}; touch mnt/more; same "$(used mnt work)" "11 5"
        annal unmount work; annal unmount mnt; annal mount store mnt; annal mount --branch work store work; same "$(used mnt work)" "11 5"
        annal merge mnt work --exclude 1; same "$(used mnt work)" "7 5""#);
}

#[test]
fn a_branch_of_a_mounted_volume_is_mounted_without_the_passphrase() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        mkdir one two theirs; echo shared >mnt/f; annal branch create mnt one; annal branch create mnt two; annal branch create mnt three
        unset ANNAL_PASSPHRASE
        annal mount mnt one --branch one; annal mount store two --branch two
        echo changed >one/f; same "$(cat mnt/f one/f two/f)" $'shared\nchanged\nshared'
        same $(pid one) $(pid mnt); same $(pid two) $(pid mnt)
        chown 65534 theirs; cp "$(command -v annal)" .; exits 2 nobody ./annal mount mnt theirs --branch three; exits 32 mountpoint -q theirs"#);
}
