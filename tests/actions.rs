//! What did each change, and undoing just that.

use crate::support::Scratch;
use crate::support::team::Team;

const GIT: &str = "export GIT_AUTHOR_NAME=t GIT_AUTHOR_EMAIL=t@example.invalid GIT_COMMITTER_NAME=t GIT_COMMITTER_EMAIL=t@example.invalid";

#[test]
fn the_log_reads_as_what_was_typed() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"cd mnt; PS1= HISTFILE= TERM=dumb script -qec 'bash --norc -i' /dev/null >/dev/null <<'END'
        mkdir -p p/q
        seq 30 | sort >p/one
        cp p/one p/two
        sed -i s/^3$/hunter2/ p/one p/two
        vim -es -u NONE -c '%s/^1$/x/' -c wq p/two
        mv p/two p/q/three
        git init -q --template= p/q
        git -C p/q -c user.password=hunter2 add three
        sleep 1.1; touch -c p/q/three; git -C p/q status
        rm p/one
        exit
END
        annal log --actions --json | grep -oP '"program":"\K[^"]+' | tac | paste -sd'|' >../programs
        grep -xE 'mkdir\|(seq|sort)\|cp\|sed\|vim\|mv\|git init\|git add\|touch\|rm' ../programs || { cat ../programs >&2; false; }
        same "$(actions --program sed)" 'sed 2 modified'
        same "$(actions p/q --program mv)" 'mv 1 added'
        same "$(actions --program mv)" 'mv 1 renamed'
        same "$(actions --program git --exclude .git | wc -w)" 0
        same "$(actions p/one -n1)" 'rm 1 deleted'
        annal log -p --program sed --actions | grep -cx +hunter2 | grep -x 2
        annal log --json | grep -c '"program":"sed"' >/dev/null
        same "$(annal log --actions --json | grep -c hunter2 || true)" 0
        silent annal log --actions --until 1h; silent annal log --since "$(now)"
        annal audit | grep -w sed >/dev/null
        same "$(annal blame p/q/three --json | grep -oP '"program":"\K(sed|vim)' | paste -s)" $'vim\tsed'"#);
    scratch.refused("annal undo mnt a999", "there is no action a999");
    scratch.refused("annal undo mnt", "no terminal");
    scratch.refused("annal undo mnt sed", "such as a41");
    scratch.refused("annal undo mnt 7", "such as a41");
    scratch.refused("annal log mnt --action a999", "no action");
    scratch.refused("annal blame mnt/p/q/.git/index", "not a text file");
}

#[test]
fn one_of_two_programs_that_ran_together_is_undone_with_or_without_a_mount() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"cd mnt; seq 20 >text; mkfifo ../to-a ../to-b
        typed perl -e 'sub edit { system "sed -i @_ text" } edit "s/^2\$/A/"; `touch a1; echo >../to-b; cat ../to-a`; edit "s/^18\$/A/"; `touch a2`' &
        typed sh -c 'cat ../to-b; sed -i s/^10$/B/ text; touch b; echo >../to-a' >/dev/null; wait
        action=$(annal log --actions --program perl --json | grep -oP '"action":"\Ka\d+')
        annal undo $action --dry-run | sort | paste -s | grep -x $'D\ta1\tD\ta2\tM\ttext'
        cd ..; annal unmount mnt; annal --volume store undo / $action; annal mount store mnt
        same "$(ls mnt | paste -s)" $'b\ttext'; same "$(cat mnt/text)" "$(seq 20 | sed s/^10$/B/)"
        same "$(actions mnt -n1)" "annal undo $action 1 modified, 2 deleted"; annal check mnt"#);
}

#[test]
fn a_hard_reset_is_undone_after_a_look_and_no_commit_is_dropped() {
    let scratch = Scratch::mounted();
    scratch.sh(&format!(r#"{GIT}; cd mnt; git init -q; echo one >f; git add f; git commit -qm one; echo two >f; git commit -qam two
        echo staged >g; git add g; echo unsaved >f; was=$(git status -s)
        typed git reset -q --hard HEAD~; sleep 1.1; touch f; typed git status >/dev/null
        annal undo "$(annal log --actions --program 'git reset' --json | grep -oP '"action":"\Ka\d+')"
        same "$(git log --format=%s -1) $(cat f) $(git status -s)" "two unsaved $was"
        typed git commit -qm three; third=$(git rev-parse HEAD); annal undo --yes
        same "$(git log --format=%s -1) $(git status -s)" "two $was"; git cat-file -e $third
        typed git commit -qm four; action=$(last_action); typed git commit -qam five
        exits 1 annal undo . $action | grep 'conflict: .git: git has worked in it since'; same "$(git log --format=%s -1)" five; git fsck"#));
}

#[test]
fn a_database_is_not_parted_from_its_journal() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"cd mnt; echo old >db; typed sh -c 'echo new >db; touch other'; action=$(last_action); typed sh -c 'echo pages >db-wal'
        exits 1 annal undo . $action | grep 'conflict: db: it is part of a database'; [ -e other ]
        annal undo . $action --prefer ours; same "$(cat db)" new; [ ! -e other ]
        typed sh -c 'echo newer >db; echo more >db-wal'; action=$(last_action); typed sh -c 'echo last >db-wal'
        annal undo . $action --prefer ours; same "$(cat db db-wal | xargs)" 'newer last'
        annal undo . $action --prefer theirs; same "$(cat db db-wal | xargs)" 'new pages'"#);
}

#[test]
fn forgetting_a_file_takes_its_actions_and_its_name_as_a_program() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"cd mnt; mkdir private; script='private/affair one.sh'; printf '#!/bin/sh\ntouch made\n' >"$script"; chmod +x "$script"
        typed cp "$script" private/copy; copying=$(last_action); echo $copying >../action; typed "$script"
        same "$(actions -n1)" 'affair 1 added'
        annal forget private --yes; same "$(actions)" '- 1 added'; same "$(annal log made --json | grep -c affair || true)" 0"#);
    scratch.refused("annal undo mnt $(cat action)", "there is no action");
}

#[test]
fn through_a_server_a_user_sees_and_undoes_what_their_rights_allow() {
    let team = Team::new();
    team.sh(r#"mkdir admin/open admin/closed; annal acl set admin others rwx; join ann; join bob; annal acl set admin/closed bob none
        typed touch ann/open/f ann/closed/f; typed cp ann/open/f ann/closed/g; typed mkdir bob/open/d
        same "$(as ann actions ann -n3)" 'mkdir 1 added by bob|cp 1 added by ann|touch 2 added by ann'
        same "$(as bob actions bob -n2)" 'mkdir 1 added by bob|touch 1 added by ann'
        fails 'someone else' as bob annal undo bob "$(as ann last_action ann/open/f)"
        as ann annal undo ann --yes; [ ! -e ann/closed/g ]; [ -d ann/open/d ]"#);
    team.sh(r#"git init -q admin/closed/secret; mkfifo to-a to-b
        typed sh -c 'touch bob/open/1; sync bob/open/1; echo >to-b; cat to-a; touch bob/open/2' >/dev/null &
        cat to-b; touch admin/closed/secret/.git/refs/heads/x; sync admin; echo >to-a; wait; echo y >admin/closed/secret/.git/HEAD
        as bob annal undo bob --yes >said 2>&1; exits 1 grep secret said; [ ! -e bob/open/1 ]

        touch admin/open/zebra; typed sh -c 'rm admin/open/zebra; annal share admin/open --rights rw >token; touch admin/open/ant'
        enter lent --token "$(cat token)"; annal log lent --name-status >seen; exits 1 grep zebra seen
        typed touch lent/mine; annal undo lent --yes; [ ! -e lent/mine ]"#);
}

#[test]
fn watchers_hear_of_an_undo_as_of_a_write() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"cd mnt; echo one >f; typed sh -c 'echo two >f'; action=$(last_action)
        node -e 'fs.watch(".", (how, name) => { console.log(how, name); process.exit() }); fs.writeFileSync("../ready", "")' >../heard &
        until [ -e ../ready ]; do sleep 0.05; done; annal undo --yes; wait
        same "$(cat ../heard) $(annal log f | wc -l) $(actions -n1)" "change f 3 annal undo $action 1 modified""#);
}

#[test]
fn watch_trace_and_top_name_the_program() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"for command in watch trace 'top --interval 200ms'; do
            annal $command mnt --json >heard & listener=$!
            until grep -q '"program":"touch"' heard; do typed touch mnt/f$RANDOM; sleep 0.1; done; kill $listener
        done"#);
}

#[test]
fn an_undo_follows_a_folder_that_another_program_moved_meanwhile() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"cd mnt; mkdir -p p/a/s; echo only >p/a/s/f; mkfifo ../to-a ../to-b
        typed sh -c 'cp p/a/s/f g; rm p/a/s/f; echo >../to-b; cat ../to-a; echo y >y' >/dev/null &
        cat ../to-b; typed sh -c 'mv p/a a; rmdir p'; echo >../to-a; wait
        action=$(last_action y); same "$(cat y@@$action)" y
        annal undo . $action; same "$(find . | sort | xargs) $(cat a/s/f)" '. ./a ./a/s ./a/s/f only'"#);
}
