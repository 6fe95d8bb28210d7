//! Getting files out with no mount: `export --to`, `ls` and `cat`.

use crate::backup::AWKWARD;
use crate::support::Scratch;

#[test]
fn a_folder_gets_exactly_what_went_in() {
    let scratch = Scratch::new();
    scratch.sh(AWKWARD);
    scratch.sh(r#"
        annal init store; annal --volume store import home /b; mkdir shared; setfacl -d -m u:9:rwx shared
        elsewhere annal --volume store export /b --to shared/out; describe shared/out | diff - expected; [ $(du -k shared/out/holes | cut -f1) -lt 100 ]
        mkdir mnt; annal mount store mnt; annal export mnt/b --to new/deep; describe new/deep | diff - expected
        annal export mnt/b/big --to home/empty; cmp home/big home/empty/big; same "$(ls -A home/empty)" big; annal unmount mnt"#);
    for (flags, cause) in [
        ("/b --to home", "it is not empty"),
        ("/b/big --to home", "it has big already"),
        ("/b --to home/big", "Not a directory"),
        ("/absent --to never", "no such file"),
    ] {
        scratch.refused(&format!("annal --volume store export {flags}"), cause);
    }
    scratch.sh("[ ! -e never ]");
}

#[test]
fn an_ordinary_user_gets_closed_folders_and_no_program_that_runs_as_them() {
    Scratch::new().sh(r#"
        cp "$(command -v annal)" .; mkdir -m 777 state vault; mkdir -p home/closed; echo 1 | tee home/closed/f >home/tool; ln home/closed/f home/link; mknod home/device c 1 3
        setfattr -n user.a -v 1 home/tool; setfacl -m u:7:r home/tool; chmod 4555 home/tool home/closed
        nobody ./annal init vault/store; tar -cC home --xattrs --acls . | nobody ./annal --volume vault/store import - /b
        exits 1 nobody ./annal --volume vault/store export /b --to vault/out 2>said; same "$(grep -c . said)" 1; grep 'cannot restore device' said
        same "$(stat -c '%a %u %h' vault/out/{tool,closed/f} | xargs) $(getfattr --only-values -n user.a vault/out/tool)" '555 65534 1 644 65534 2 1'"#);
}

#[test]
fn an_export_that_fills_the_disk_goes_on_with_the_same_moment() {
    Scratch::new().sh(r#"
        annal init store; mkdir -p home/{a,z} small; for n in 1 2 3; do noise 1M >home/a/$n; done; noise 8M >home/big; ln home/a/1 home/z/1; chmod 555 home/a
        describe home >expected; annal --volume store import home /b; export -f describe sparse_sum fails same
        unshare -m bash -euo pipefail -c '
            mount -t tmpfs -o size=8M none small
            fails "run the same command" annal --volume store export /b --to small/out; [ -e small/out/.annal-export-unfinished ]
            fails "another path" annal --volume store export /b/a --to small/out
            rm home/big; echo later >home/a/0; annal --volume store import home /b; mount -o remount,size=20M small
            written=$(annal --volume store export /b --to small/out --json | grep -oP "written_bytes.:\K\d+"); [ $written -le $((5 << 20)) ]
            describe small/out | diff - expected'"#);
}

#[test]
fn damage_costs_only_the_files_that_have_it() {
    Scratch::new().sh(r#"
        annal init store; mkdir home; for name in a z; do noise 100K >home/$name; done; noise 3M >home/hit; annal --volume store import home /b; rot $(largest store/pack)
        exits 1 annal --volume store export /b --to out 2>said; grep 'cannot restore hit: it is damaged' said
        same "$(ls -A out | xargs)" 'a z'; cmp out/a home/a; cmp out/z home/z; exits 2 annal --volume store cat /b/hit >/dev/null"#);
}

#[test]
fn ls_and_cat_look_into_the_past() {
    let scratch = Scratch::new();
    scratch.sh(r#"
        annal init store; mkdir -p home/d; echo one >home/f; ln -s f home/l; touch home/$'\e[2J'; chmod 4750 home/f; touch -d '2020-02-03 04:05' home/f; vault() { annal --volume store "$@"; }
        vault import home /b; then=$(now); echo two >home/f; rm home/l; truncate -s 3M home/d/hole; vault import home /b
        same "$(vault cat /b/f) $(vault cat /b/f@@prev) $(vault cat /b@@$then/f)" 'two one one'; vault cat /b/d/hole | cmp - home/d/hole
        same "$(vault ls /b/f@@ | wc -l) $(vault ls /b/d) $(vault ls /b@@all | tail -1)" '2 hole l'; vault ls /b | exits 1 grep $'\e'
        same "$(vault ls -l /b/f@@v1 | tr -s ' ')" '-rwsr-x--- root 4 2020-02-03 04:05 f@@v1'; vault ls /b@@$then --json | grep '"target":"f"'
        fails 'link to f' vault cat /b@@$then/l"#);
    scratch.refused("annal --volume store cat /b", "it is a folder");
    scratch.refused("annal --volume store ls /b/absent", "no such file");
}

#[test]
fn another_user_of_a_mount_reads_only_what_they_may() {
    Scratch::new().sh(r#"
        cp "$(command -v annal)" .; annal mount --create store mnt --allow-other; mkdir -m 711 mnt/d; echo secret >mnt/d/f; chmod 600 mnt/d/f; echo open >mnt/g; mkdir -m 777 out
        same "$(nobody ./annal cat mnt/g)" open; fails denied nobody ./annal cat mnt/d/f; fails denied nobody ./annal ls mnt/d; fails denied nobody ./annal ls mnt/d@@all
        exits 1 nobody ./annal export mnt --to out/all; same "$(ls -A out/all)" g"#);
}
