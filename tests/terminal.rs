//! What a person sees, and the short ways to say things.

use crate::support::Scratch;

#[test]
fn a_terminal_gets_colour_a_pager_and_short_lines_and_a_pipe_none() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"export TERM=xterm PAGER="tee $TOP/paged"; cd mnt; seq 5 >f; typed sed -i '2d; s/4/\x1b[2J/; $a6' f
        on_terminal annal diff f || true; grep -qxF $'\e[32m+6\e[m' ../paged; grep -qF '+\u{1b}[2J' ../paged
        export NO_COLOR=1
        on_terminal annal log f | tr -s ' ' | head -1 | grep -E '^v2 just now .* \+2 -2 root a[0-9]+ sed f@@v2$'
        on_terminal annal log | tr -s ' ' | head -1 | grep -E '^a[0-9]+ just now sed 1 modified f$'
        rm ../paged; annal log | grep -E "^20[0-9-]+T[^ ]+ +rename .*$TOP/mnt/f$"; [ ! -e ../paged ]
        echo n | on_terminal annal undo | grep -v error | grep 'Nothing was changed'; grep -x 6 f
        echo y | on_terminal annal undo | grep -x $'M\tf'; same "$(cat f)" "$(seq 5)""#);
}

#[test]
fn a_diff_counts_excludes_and_reaches_outside() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"cd mnt; mkdir -p d/build; seq 9 >d/f; exits 1 annal diff d/f | grep -x -- '--- /dev/null'
        annal snapshot create s; cp -a d ../copy; sed -i 's/[12]/x/; 9d' d/f; noise 99 >d/build/o; printf '\0' >>d/build/o
        for old in d@@s ../copy; do
            same "$(exits 1 annal diff $old d --stat)" "$(printf ' %s\n' 'build/o | binary' 'f       |     5 ++---' '2 files changed, 2 lines added, 3 removed')"
            same "$(exits 1 annal diff $old d --exclude build --name-status)" $'M\tf'
        done
        exits 1 annal diff ../copy d --exclude build | patch -sp1 -d ../copy; annal diff ../copy/f d/f"#);
    scratch.refused("annal diff mnt/d missing", "No such file");
}

#[test]
fn versions_have_their_extension_and_days_their_names() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"cd mnt; echo text | tee calc.py a.tar.gz .profile >/dev/null; listed=$(ls calc.py@@)
        same "$(ls calc.py@@ a.tar.gz@@ .profile@@ | grep -oP '\dZ\K.*' | paste -s)" $'.tar.gz\t.py'
        same "$(cat calc.py@@/$listed calc.py@@/${listed%.py} | paste -s)" $'text\ttext'; [ ! -e calc.py@@/${listed%.py}.sh ]
        day=$(date -d yesterday +%A); fails "did not exist at the end of $(date -d yesterday +%F)" annal diff calc.py@@$day
        annal log --since $day --actions | grep added
        annal snapshot create monday; same "$(cat calc.py@@monday)" text"#);
}

#[test]
fn the_current_folder_is_assumed_and_what_is_made_is_said() {
    let scratch = Scratch::mounted();
    scratch.sh(
        r#"annal status | tr -s ' ' | grep -x "$TOP/mnt ok $TOP/store"; mkdir other; cd mnt
        annal snapshot create before 2>&1 | grep "$TOP/mnt/.@@before"; [ -d .@@before ]
        annal branch create try 2>&1 | grep 'annal mount --branch try'
        annal mount --branch try . ../other; touch ../other/f; annal merge try; [ -e f ]
        annal unmount ../other; annal branch delete try --yes; annal snapshot delete before --yes
        annal --help | grep -A1 '^Go back' | grep undo"#,
    );
    scratch.refused("cd mnt; annal merge .", "no name follows");
}
