//! Commands on branches of their own, run by an ordinary user.

use crate::support::team::Team;
use crate::support::user::as_a_user;

#[test]
fn a_job_has_its_own_streams_status_and_fate() {
    as_a_user(
        r#"
        mkdir d; cd d; echo old >f; echo in >~/input
        same "$(exits 7 job one 'pwd; cat; echo new >f; echo $ANNAL_JOB; exit 7' <~/input 2>~/said | xargs)" "$PWD in one"
        same "$(cat f f@@one | xargs)" 'old new'; grep 'annal merge' ~/said
        job one 'echo 1; echo 2 >&2; echo 3 >/dev/stdout; cp f g' >~/both 2>&1; same "$(head -3 ~/both | xargs)" '1 2 3'
        same "$(exits 1 annal review one --name-status | xargs)" 'M f A g'; annal branch list | grep '^one .*2 unmerged'
        exits 1 job two 'touch half; false' --keep; job three 'touch kept' --keep; job four 'touch lost' --discard
        same "$(ls | xargs): $(branches)" 'f kept: main one two'; silent annal trash list
        seq 3 >~/list; same "$(while read -r n; do annal run -- true; annal run -- sh -c 'read x; echo $x'; done <~/list)" 2
        annal run -- true; exits 127 annal run -- no-such-program; same "$(branches)" 'main one two'
        annal branch delete two 2>&1 | grep 'not merged: 1 added'

        echo mine >f; exits 1 job one true --keep 2>~/said; grep -x '    <<<<<<< ours' ~/said; same "$(cat f): $(branches)" 'mine: main one'
        exits 1 annal merge one --markers; same "$(cat f)" $'<<<<<<< ours\nmine\n=======\nnew\n>>>>>>> theirs'
        annal branch create precious; job precious true --discard; annal trash list | grep precious
        fails 'branch of its own' job main true; fails 'annal adopt' env -C / annal run -- true
        exits 124 job slow 'trap "" TERM; sleep 60' --timeout 1s
        fails 'quota exceeded' job large 'head -c 3M /dev/zero >z' --space 1MiB; annal check ."#,
    );
}

#[test]
fn a_job_changes_nothing_else_and_reads_no_secret() {
    as_a_user(
        r#"
        echo removed >f; echo now >f; annal branch create other; mkdir ~/beside ~/.cache /srv/shared/given; annal mount --branch other . ~/beside
        echo safe | tee ~/note ~/.cache/x /tmp/x /srv/shared/x .env >/dev/null; mkfifo /srv/shared/pipe; annal identity >/dev/null
        cp ~/passphrase ~/second; annal mount --create ~/safe ~/more --passphrase-file ~/second
        exec 7</srv/shared 8<>/srv/shared/pipe; export ANNAL_TOKEN=secret SSH_AUTH_SOCK=/tmp/agent
        export -f silent; job j '
            for f in ~/note ~/.cache/x /tmp/x; do same $(cat $f) safe; echo changed >$f; done; mkdir ~/new; echo 1 >/srv/shared/given/f
            for attempt in "echo x >/srv/shared/x" "echo x >/srv/shared/pipe" "echo x >/proc/self/fd/7/x" "echo x >&8" "chmod 777 /srv/shared/x" \
                "ln -s /srv/shared/x link; echo x >link" "ln /srv/shared/x hard" "cat f@@v1" "cat f@@other" "cat ~/beside/f" "cat .env" \
                "grep . ~/passphrase" "grep . ~/second" "ls ~/safe/label" "ls ~/vault/label" "ls ~/.config/annal/identity" "ls ~/.local/state/annal/*/" "kill -0 '$(pid .)'" \
                "annal snapshot create . s" "cat /proc/1/environ" "unshare -rm umount ~/vault" "printenv ANNAL_TOKEN" "printenv SSH_AUTH_SOCK"; do
                ! (eval "$attempt") 2>/dev/null || { echo "it worked: $attempt"; exit 1; }
            done
            chmod 777 /proc/self/fd/0 || true; cp /bin/true tool; chmod 6755 tool' --hide .env --write /srv/shared/given </srv/shared/x
        same "$(cat ~/note ~/.cache/x /tmp/x /srv/shared/x /srv/shared/given/f | xargs) $(stat -c %a /srv/shared/x tool@@j | xargs)" 'safe safe safe safe 1 644 755'
        [ ! -e ~/new ]; same "$(job past 'cat f@@v1' --history --discard)" removed
        fails 'no job may write there' job j true --write ~/vault; fails 'no job may write there' job j true --write ~; fails 'in a volume' job j true --write ~/beside; fails 'no such file' job j true --hide .evn"#,
    );
}

#[test]
fn a_job_reaches_no_socket_of_the_session_and_can_use_its_own() {
    as_a_user(
        r#"
        cat >~/sockets.py <<'END'
import os, socket, subprocess, sys
daemon = sys.argv[2]
places = ["/tmp/bus", os.path.expanduser("~/agent"), "/srv/shared/socket", "\0" + daemon + "-bus"]
def listen(place):
    listener = socket.socket(socket.AF_UNIX); listener.bind(place); listener.listen(); return listener
def connects(place):
    try: socket.socket(socket.AF_UNIX).connect(place)
    except OSError: return False
    return True
if sys.argv[1] == "outside":
    listeners = [listen(place) for place in places]
    assert all(map(connects, places + ["\0" + daemon]))
    sys.exit(subprocess.call(["annal", "run", *sys.argv[3:], "--", "python3", __file__, "inside", daemon, *sys.argv[3:]]))
assert not any(map(connects, places + ["\0" + daemon]))
if sys.argv[3:]:
    own = listen("/tmp/own"); assert connects("/tmp/own")
END
        for flag in '' --no-network; do python3 ~/sockets.py outside $(findmnt -no SOURCE .) $flag; rm /tmp/bus ~/agent /srv/shared/socket; done
        # Where the kernel lets it connect, the daemon knows it by its first process.
        cp /bin/bash ~/annal-job; fails 'a job may not' ~/annal-job -c 'annal status .; exit $?'"#,
    );
}

#[test]
fn a_person_has_a_shell_with_job_control_and_is_asked_afterwards() {
    as_a_user(
        r#"
        cat >~/person.py <<'END'
import fcntl, os, pty, re, select, struct, termios
shell, terminal = pty.fork()
if not shell:
    os.execvpe("bash", ["bash", "--norc", "-i"], os.environ | {"PS1": "out> ", "TERM": "dumb", "HISTFILE": ""})
seen = b""
def expect(pattern):
    global seen
    while not (found := re.search(pattern.encode(), seen)):
        assert select.select([terminal], [], [], 60)[0], (pattern, seen)
        seen += os.read(terminal, 4096)
    seen = seen[found.end():]
def type_in(text, answer):
    os.write(terminal, text.encode()); expect(answer)
expect("out> ")
type_in("annal run --name fix -- env PS1='i''n> ' bash --norc -i\n", "in> ")
fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 33, 77, 0, 0))
type_in("until [ \"$(stty size)\" = '33 77' ]; do sleep 0.05; done; tty\n", "/dev/pts/0\r\nin> ")
type_in("sh -c 'echo $((6 * 7)); exec sleep 60'\n", "42")
type_in("\x1a", "Stopped.*\n.*in> ")
type_in("kill -9 %1; wait; sh -c 'echo $((7 * 7)); exec sleep 60'\n", "49")
type_in("\x03", "in> ")
type_in("vim -u NONE -c 'normal iedited' -c wq f\n", "in> ")
type_in("exit 0\n", r"has 1 added\.\r\nKeep.*\] ")
type_in("p\n", r"\+edited[\s\S]*Keep.*\] ")
type_in("k\n", r"Merged[\s\S]*out> ")
open(os.path.expanduser("~/wait.py"), "w").write("import time\ntry: print(9 * 9); time.sleep(60)\nexcept KeyboardInterrupt: print('caught'); exit(3)")
type_in("annal run -- python3 ~/wait.py\n", "81")
type_in("\x1a", r"Stopped[\s\S]*out> ")
type_in("fg\n", "wait.py\r\n")
while termios.tcgetattr(terminal)[3] & termios.ISIG: select.select([], [], [], 0.01)
type_in("\x03", r"caught[\s\S]*out> ")
type_in("echo status $?; stty -a | grep -ow icanon\n", "status 3\r\nicanon")
inject = "import fcntl, termios; [fcntl.ioctl(0, termios.TIOCSTI, bytes([c])) for c in b\"touch ~/typed\\n\"]"
type_in(f"annal run -- python3 -c '{inject}'; annal run -- python3 -c '{inject}' | cat; echo $((5 * 5))\n", "25\r\nout> ")
type_in("annal run -- sh -c 'echo $((3 * 4)); tr a-z A-Z' | cat\n", "12")
type_in("piped\n\x04", r"PIPED[\s\S]*out> ")
type_in("annal run --discard --write /srv/shared -- sh -c 'echo $((3 * 5)); cat <&1 >/srv/shared/heard' &\n", "15\r")
type_in("sh -c 'sleep 1; read x; echo $x$x'\nsecret\n", r"secretsecret[\s\S]*out> ")
type_in("kill %%; wait; echo $((4 * 4))\n", "16\r")
END
        python3 -W ignore ~/person.py; same "$(cat f) $(branches)" 'edited main'; [ ! -e ~/typed -a ! -s /srv/shared/heard ]"#,
    );
}

#[test]
fn a_job_ends_with_its_runner_or_its_daemon_and_leaves_its_branch() {
    as_a_user(
        r#"
        mkfifo ~/alive; start() { annal run --name $1 -- bash -c "$2 echo work >$1; setsid sleep 300 & echo up; wait" >~/alive & runner=$!; exec 9<~/alive; read -r <&9; }
        start a 'trap "exit 5" TERM;'; fails 'job is running' env -C / annal unmount ~/work; fails 'another job' job a true
        mkdir ~/a; fails 'job is running' annal mount --branch a . ~/a; kill $runner; exits 5 wait $runner; cat <&9
        start b ''; kill -9 $runner; cat <&9; await 'job b true'; same "$(cat b@@b)" work
        start c ''; sync .; crash .; exits 2 wait $runner; cat <&9
        cd; annal mount vault work --passphrase-file passphrase; same "$(cat work/c@@c)" work; annal check work
        same "$(findmnt -rnt fuse.annal | wc -l)" 1"#,
    );
}

#[test]
fn without_user_namespaces_nothing_is_run() {
    as_a_user(
        r#"
        bwrap --unshare-user --disable-userns --dev-bind / / bash -c 'fails "user namespaces" annal run --name j -- touch ~/ran'
        [ ! -e ~/ran ]; same "$(branches)" main"#,
    );
}

#[test]
fn a_sweep_goes_on_where_it_failed_and_merges_in_order() {
    as_a_user(
        r#"
        sweep() { job n 'echo ran {}; echo {} >r{}; [ {} != 2 -o -e /srv/shared/mended ]' --each '1, 2,3,' -j 3 "$@"; }
        same "$(exits 1 sweep 2>~/table | sort | xargs)" 'ran 1 ran 2 ran 3'; grep '^n-2  failed (1)' ~/table
        touch /srv/shared/mended; same "$(sweep --keep)" 'ran 2'; same "$(cat r? | xargs) $(branches)" '1 2 3 main'
        fails twice job n true --each a/b,a_b"#,
    );
}

#[test]
fn bisect_passes_over_the_middle_of_other_actions() {
    as_a_user(
        r#"
        echo good >f; annal snapshot create start
        for n in 1 2 3 4 5 6; do setsid -w sh -c "rm f; touch $n; echo good >f"; done
        setsid -w perl -e '`touch early; echo bad >f; touch late`'; setsid -w touch after
        annal bisect .@@start --json -- grep -q good f >~/found; field() { grep -oP "\"$1\":\"\K[^\"]+" ~/found; }
        same "$(field program) $(cat f@@$(field last_good) f@@$(field first_bad) | xargs) $(branches)" 'perl good bad main'
        annal bisect .@@start -- sh -c '[ ! -e early -o -e late ] || exit 125; grep -q good f' | grep 'could not be judged'
        fails 'does not succeed' annal bisect .@@start -- false; fails 'does not fail' annal bisect f@@start -- true"#,
    );
}

#[test]
fn through_a_server_a_user_runs_and_keeps_only_their_own_jobs() {
    let team = Team::new();
    team.sh(r#"mkdir admin/open admin/closed; annal acl set admin others rwx; join ann; join bob; annal acl set admin/closed ann rx
        job() { (cd $1; as $1 annal run --name $2 "${@:4}" -- sh -ec "$3"); }
        job ann one 'echo 1 >open/f; ! touch closed/f; ! cat open/f@@v1'; [ ! -e bob/open/f ]
        fails "someone else's" job bob one true --discard; fails admin as bob annal merge bob one; fails admin as bob annal review bob one
        same "$(exits 1 as ann annal review ann one --name-status)" $'A\topen/f'
        job ann two 'echo 2 >open/g' --keep; as ann annal merge ann one; same "$(cat bob/open/? | xargs)" '1 2'
        job ann three 'touch open/h' --discard; same "$(annal branch list admin | cut -d' ' -f1 | xargs)" 'main one'"#);
}

#[test]
fn unmounting_after_a_crash_leaves_no_mount_of_a_job() {
    crate::support::Scratch::mounted().sh(
        "(cd mnt; annal run --discard -- true); crash mnt; annal unmount mnt; silent ls state/jobs",
    );
}

#[test]
fn a_job_does_not_wait_for_the_server_of_another_mount() {
    crate::support::team::Team::new().sh(
        r#"annal mount --create own mnt; trap 'kill -CONT $SERVER' EXIT; kill -STOP $SERVER
        until [ $(health admin) = degraded ]; do sleep 0.5; done; sleep 10
        cd mnt; same "$(timeout -s KILL 60 annal run --discard -- echo ran)" ran"#,
    );
}

#[test]
fn a_hidden_file_stays_hidden_from_the_next_job() {
    as_a_user(
        r#"
        mkdir -p app/in; echo secret >app/in/.env; hiding() { job h "$1" --hide app/in/.env "${@:2}"; }
        hiding 'fails busy mv app other; fails busy mv app/in app/out; touch f; python3 -c "import os; os.rename(\"f\", \"app/in/f\")"'
        hiding '! grep -r secret .'; ls app/in/f@@h; fails 'show its past' hiding true --history"#,
    );
}

#[test]
fn a_job_changes_no_mount_that_is_below_its_home_or_comes_later() {
    let scratch = crate::support::Scratch::new();
    let script = r#"
        findmnt -rno TARGET | grep ^/tmp/ | sort -r | xargs -r umount -lqc || true; mount --make-rshared /; mount -t tmpfs none /srv
        export HOME=/srv/home; mkdir -p ~/data /srv/{late,given}; mount -t tmpfs none ~/data; mkdir ~/data/usb; mkfifo ~/data/pipe; exec 7<>~/data/pipe
        annal mount --create store mnt; trap 'cd /; annal unmount $TOP/mnt' EXIT; cd mnt
        annal run --discard --write /srv/given -- bash -c 'echo job 1<>~/data/pipe; touch /srv/given/up; until [ -e /srv/given/go ]; do sleep 0.05; done
            chmod 0 /srv/late/f; echo job >>~/data/usb/f; touch /srv/given/done' &
        until [ -e /srv/given/up ]; do sleep 0.05; done
        for point in /srv/late ~/data/usb; do mount -t tmpfs none $point; echo mine >$point/f; done; touch /srv/given/go; wait $!
        echo end >&7; echo $(head -1 <&7) $(cat ~/data/usb/f) $(stat -c %a /srv/late/f) $(ls /srv/given/done)"#;
    std::fs::write(scratch.path("script"), script).unwrap();
    assert_eq!(
        scratch.sh("unshare -m bash -e script | tail -1"),
        "end mine 644 /srv/given/done"
    );
}

#[test]
fn a_job_puts_nothing_in_a_program_that_stays_set_id() {
    crate::support::Scratch::mounted().sh(r#"
        cd mnt; echo content | tee mapped copied punched same; chmod 6755 *
        annal run --keep -- python3 -c 'import mmap, os
with mmap.mmap(os.open("mapped", os.O_RDWR), 0) as bytes: bytes[:3] = b"job"; bytes.flush()
os.copy_file_range(os.open("mapped", os.O_RDONLY), os.open("copied", os.O_WRONLY), 3)
os.posix_fallocate(os.open("punched", os.O_WRONLY), 0, 100)'
        same "$(stat -c %a mapped copied punched same | xargs) $(cat copied)" '755 755 755 6755 jobtent'"#);
}

#[test]
fn nothing_is_merged_twice_or_half_done() {
    as_a_user(
        r#"
        sweep() { job n 'echo ran >>r{}; [ {} = a -o -e /srv/shared/mended ]' --each a,b --keep; }
        exits 1 sweep; exits 1 sweep; same "$(cat r?)" ran; touch /srv/shared/mended; sweep; same "$(cat ra) $(branches)" 'ran main'
        mkfifo ~/up; stopped() { annal run --keep "${@:2}" -- bash -c 'trap "exit 0" TERM; touch half; echo; sleep 60 & wait' >~/up & read -r <~/up; kill $!; exits $1 wait $!; }
        stopped 1 --name one; stopped 143 --name s --each a; [ ! -e half ]; same "$(job s 'echo again' --each a 2>/dev/null)" again"#,
    );
}
