//! Real mounts that race for one folder, one name or one lock. The loops are in Perl, since a
//! shell's are too slow to meet each other.

use crate::support::Scratch;
use crate::support::cluster::Cluster;
use crate::support::team::Team;

/// `race A B` runs two Perl programs at once. The second goes on until the first has ended. Both
/// must succeed.
const RACE: &str = r#"
race() {
    rm -f over
    perl -e "use strict; use Fcntl qw(:DEFAULT :flock); until (-e 'over') { $2 }" & local second=$!
    local status=0; perl -e "use strict; use Fcntl qw(:DEFAULT :flock); $1" || status=$?
    touch over; wait $second; return $status
}"#;

fn race(scratch: &Scratch, script: &str) {
    scratch.sh(&format!("{RACE}\n{script}"));
}

#[test]
fn clients_make_move_and_remove_files_in_one_folder() {
    Team::new().sh(r#"
        join b --admin; join c; annal acl set admin c rwx; mkdir admin/d; sync admin
        trips() { for user in admin b c; do annal status $user --json | grep -oP '"round_trips":\K\d+'; done | awk '{ sum += $1 } END { print sum }'; }
        work() { for n in $(seq 40); do echo $1 $n >$1/d/$1-$n; mv $1/d/$1-$n $1/d/$1-$n.done; [ $((n % 2)) = 0 ] || rm $1/d/$1-$n.done; done; }
        before=$(trips); work admin & first=$!; work b & second=$!; work c; wait $first; wait $second
        # There are 300 changes to names. A busy machine makes some miss their turn, and the simulation counts exactly.
        echo $(($(trips) - before)) round trips; [ $(($(trips) - before)) -le 900 ]
        expected=$(for user in admin b c; do seq -f "$user %g" 2 2 40; done | sort)
        for user in admin b c; do same "$(cat $user/d/* | sort)" "$expected"; done
        annal branch list admin >branches; exits 1 grep unsent branches"#);
}

/// With `$FROM` and `$TO`, the folders through which the names are replaced and used.
const REPLACE: &str = r#"
    echo whole >$FROM/f; ln -s f $FROM/link; sync $FROM; until [ -e $TO/link ]; do sleep 0.05; done
    race 'my $end = time + 3;
        until (time > $end) {
            open(my $out, ">", "$ENV{FROM}/new") or die "create: $!"; print $out "whole\n"; close $out or die "close: $!";
            rename("$ENV{FROM}/new", "$ENV{FROM}/f") or die "rename: $!";
            symlink("f", "$ENV{FROM}/new") or die "symlink: $!"; rename("$ENV{FROM}/new", "$ENV{FROM}/link") or die "rename: $!";
        }' 'for my $name ("f", "link") {
            open(my $in, "<", "$ENV{TO}/$name") or die "open $name: $!"; <$in> eq "whole\n" or die "read $name: $!";
            -s "$ENV{TO}/$name" == 6 or die "stat $name: $!";
        }
        readlink("$ENV{TO}/link") eq "f" or die "readlink: $!"'
"#;

#[test]
fn a_name_that_is_only_ever_replaced_is_always_there_for_another_client() {
    let team = Team::new();
    team.sh("join b --admin; mkdir admin/{on,off}; annal history off admin/off --yes");
    for folder in ["on", "off"] {
        race(
            &team,
            &format!("export FROM=admin/{folder} TO=b/{folder}\n{REPLACE}"),
        );
    }
}

#[test]
fn a_name_that_is_only_ever_replaced_is_always_there_on_one_mount_and_for_a_follower() {
    let scratch = Scratch::mounted();
    scratch.sh(
        "mkdir mnt/{near,far} follower; sync mnt; elsewhere annal mount store follower --read-only",
    );
    race(
        &scratch,
        &format!("export FROM=mnt/near TO=mnt/near\n{REPLACE}"),
    );
    race(
        &scratch,
        &format!("export FROM=mnt/far TO=follower/far\n{REPLACE}"),
    );
    scratch.sh(r#"
        noise 1M >old; cp old mnt/big; sync mnt; until [ -e follower/big ]; do sleep 0.05; done; exec 3<follower/big
        rm mnt/big; sync mnt; while [ -e follower/big ]; do sleep 0.05; done; cmp old - <&3"#);
}

#[test]
fn clients_that_make_and_remove_one_name_get_only_what_one_machine_could_give() {
    let team = Team::new();
    team.sh("join b --admin");
    race(
        &team,
        r#"churn() { echo 'open(my $out, ">", "'$1'/f") or die "create: $!"; print $out "x"; close $out or die "close: $!";
            open($out, ">>", "'$1'/f") or die "append: $!"; close $out;
            chmod(0640, "'$1'/f") or $!{ENOENT} or die "chmod: $!"; unlink("'$1'/f") or $!{ENOENT} or die "unlink: $!";
            mkdir("'$1'/d") or $!{EEXIST} or die "mkdir: $!"; opendir(my $list, "'$1'/d") or $!{ENOENT} or die "opendir: $!";
            rmdir("'$1'/d") or $!{ENOENT} or die "rmdir: $!";'; }
        race "for (1 .. 100) { $(churn admin) }" "$(churn b)"
        annal branch list admin >branches; exits 1 grep unsent branches"#,
    );
}

/// The kernel often gives an open file the address of the one that was closed just before, most of
/// all on one core.
#[test]
fn a_lock_that_is_ended_by_close_has_one_holder_at_a_time_and_does_not_linger() {
    let team = Team::new();
    team.sh("join b --admin");
    let whole_file = r#"(my $range = pack("s s x4 q q i x4", F_WRLCK, 0, 0, 0, 0))"#;
    // `flock`, and `fcntl` for a process and for an open file description.
    for lock in [
        "flock($file, LOCK_EX)",
        "fcntl($file, F_SETLKW, RANGE)",
        "fcntl($file, 38, RANGE)",
    ] {
        let lock = lock.replace("RANGE", whole_file);
        team.sh(&format!(
            r#"printf 0 >admin/count; core=$(taskset -cp $$ | grep -oP '\d+$')
            count() {{ timeout 120 taskset -c $core perl -e 'use strict; use Fcntl qw(:DEFAULT :flock); for (1 .. 60) {{
                open(my $file, "+<", "$ARGV[0]/count") or die "open: $!"; {lock} or die "lock: $!";
                sysread($file, my $count, 9) or die "read: $!"; sysseek($file, 0, 0); syswrite($file, $count + 1) or die "write: $!";
            }}' $1; }}
            count admin & first=$!; count b; wait $first; same $(cat b/count) 120"#
        ));
    }
}

#[test]
fn of_two_clients_that_wait_for_each_others_locks_one_is_told() {
    Team::new().sh(r#"
        join b --admin; touch admin/f admin/g
        cross() { timeout 60 perl -e 'use strict; use Fcntl; my ($mount, $own, $other) = @ARGV; my @open;
            my $lock = sub { my ($name, $offset) = split /-/, $_[0]; open(my $file, "+<", "$mount/$name") or die "open: $!";
                push @open, $file; fcntl($file, F_SETLKW, my $range = pack("s s x4 q q i x4", F_WRLCK, 0, $offset, 1, 0)) };
            $lock->($own) or die "lock: $!"; mkdir "holds-$own"; select(undef, undef, undef, 0.01) until -e "holds-$other";
            print $lock->($other) ? "granted\n" : $!{EDEADLK} ? "deadlock\n" : "$!\n"' "$@"; }
        for other in f-1 g-0; do
            rm -rf holds-*; cross admin f-0 $other >first & cross b $other f-0 >second; wait $!
            same "$(sort first second | xargs)" "deadlock granted"
        done"#);
}

#[test]
fn a_lock_that_is_granted_after_another_thread_closed_the_file_ends_with_its_process() {
    Team::new().sh(r#"
        join b --admin; touch admin/f
        python3 -c 'if True:
            import fcntl, threading, time
            theirs, own = open("admin/f", "w"), open("b/f", "w")
            fcntl.lockf(theirs, fcntl.LOCK_EX)
            waiter = threading.Thread(target=fcntl.lockf, args=(own, fcntl.LOCK_EX))
            waiter.start()
            while "request_wait" not in open(f"/proc/self/task/{waiter.native_id}/wchan").read():
                time.sleep(0.01)
            open("b/f").close()
            theirs.close()
            waiter.join()'
        timeout 30 python3 -c 'import fcntl; fcntl.lockf(open("admin/f", "w"), fcntl.LOCK_EX)'"#);
}

#[test]
fn a_lock_binds_a_reader_that_another_server_had_taken() {
    Cluster::new(1, "").sh(r#"
        cluster move team n1; enter a; touch a/f; sync a; URL=annal://$N2/team enter b --read-only
        cluster status | grep 'readers on n2'; exec 3<a/f 4<b/f
        flock 3; exits 1 flock -n 4; flock -u 3; flock -n 4; exits 1 flock -n 3"#);
}
