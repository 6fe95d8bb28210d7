//! Making a volume of a folder, in its place.

use crate::support::Scratch;

const PROJECT: &str = "mkdir -p p/empty; fill p/src; ln p/src/big p/again; ln -s src p/link; chmod 750 p; describe p >before";

#[test]
fn a_folder_keeps_its_path_and_its_original() {
    let scratch = Scratch::new();
    scratch.sh(PROJECT);
    scratch.sh(r#"(cd p; annal adopt ../store . | grep "cd $TOP/p"); mountpoint -q p
        describe p | diff before -; describe p.original | diff before -
        annal diff p p.original; echo changed >p/src/fs.h; exits 1 annal diff p p.original --name-status | grep -x $'M\tsrc/fs.h'"#);
    scratch.refused("annal adopt other p", "in a volume already");
}

#[test]
fn a_folder_that_cannot_be_adopted_stays_as_it_is() {
    let scratch = Scratch::new();
    scratch.sh(PROJECT);
    scratch.refused("annal adopt store p 9<p/again", "is using");
    scratch.refused(
        "(cd p; exec sleep 3) >/dev/null 2>&1 & trap 'kill $!' EXIT; annal adopt store p",
        "is using",
    );
    scratch.refused("annal adopt p/store p", "inside each other");
    scratch.refused("annal adopt store p/again", "not a folder");
    scratch.refused(
        "annal adopt store p --passphrase-file p/src/fs.h",
        "passphrase file is inside",
    );
    scratch.refused(r#"mkfifo mapped; python3 -c 'import ctypes, os, time
file = os.open("p/again", os.O_RDWR); ctypes.CDLL(None).mmap(None, 4096, 3, 1, file, 0); os.close(file)
open("mapped", "w").close(); time.sleep(9)' >/dev/null 2>&1 & trap 'kill $!' EXIT; cat mapped; annal adopt store p"#, "is using");
    scratch.refused("annal init taken; annal adopt taken p", "taken");
    scratch.refused("mkdir small; mount -t tmpfs -o size=40m none small; noise 50M >p/more; annal adopt small/store p", "the folder is as it was");
    scratch.sh(r#"[ ! -e p.original ]; rm p/more; describe p | grep -v '^\. ' | diff <(grep -v '^\. ' before) -
        mount -o remount,size=400m small; annal adopt small/store p; annal diff p p.original; annal unmount p; umount small"#);
}

#[test]
fn an_adoption_that_is_killed_at_any_point_goes_on() {
    let scratch = Scratch::new();
    scratch.sh(PROJECT);
    // It is killed as it enters each of the calls that begin a step.
    scratch.sh(r#"for stop in mkdir:when=1 connect:when=2 renameat2:when=1 unlink:when=1; do
            rm -rf store state; path=$([ $stop = unlink:when=1 ] || [ $stop = connect:when=2 ] || echo "-P $TOP/p.original")
            strace -o /dev/null $path -e inject=${stop/:/:signal=KILL:} annal adopt store p 2>/dev/null && { echo "not killed at $stop" >&2; false; }
            describe $([ -n "$(ls p)" ] && echo p || echo p.original) | diff before -
            annal adopt store p; describe p | diff before -
            annal unmount p; rmdir p; mv p.original p
        done"#);
}
