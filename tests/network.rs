//! A server and its clients: coherence, commands, failures and bad peers.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::{DirEntryExt, MetadataExt};

use annal_wire::{
    Attachment, Channel, Greeting, Hello, Identity, MAX_HELLO_BYTES, ToClient, VERSIONS, decode,
    encode,
};

use crate::support::team::Team;

#[test]
fn what_one_closes_the_other_sees() {
    Team::new().sh(r#"
        join b --admin
        for n in $(seq 20); do
            [ ! -e b/f ]; echo one $n >admin/f; same "$(cat b/f)" "one $n"; same "$(ls b)" f
            echo two $n >b/f; same "$(cat admin/f)" "two $n"; chmod 7$((n % 8))4 admin/f; same $(stat -c %a b/f) 7$((n % 8))4
            mv b/f b/g; same "$(ls admin)" g; rm admin/g; silent ls b
        done
        same "$(cat b/f@@v2)" "two 1"
        fill admin/tree; setfattr -n user.a -v 1 admin/tree/big; ln admin/tree/big admin/tree/twin; ln -s big admin/tree/link
        same "$(describe b/tree)" "$(describe admin/tree)"; diff -r -x big -x twin -x link /usr/include/linux b/tree
        exec 3<b/tree/big; sum=$(md5sum <admin/tree/big); rm -r admin/tree; same "$(md5sum <&3)" "$sum""#);
}

#[test]
fn a_listing_has_the_inode_of_a_file_that_another_has_changed() {
    let team = Team::new();
    team.sh("join b --admin; touch admin/{f,g}; ls -l b; echo more >>admin/f");
    let entries = std::fs::read_dir(team.path("b"))
        .unwrap()
        .map(Result::unwrap)
        .collect::<Vec<_>>();
    let inodes = |entry: &std::fs::DirEntry| (entry.ino(), entry.metadata().unwrap().ino());
    assert!(
        entries.len() == 2
            && entries
                .iter()
                .map(inodes)
                .all(|(listed, real)| listed == real)
    );
}

#[test]
fn appends_and_locks_hold_across_clients() {
    Team::new().sh(r#"
        join b --admin; echo 0 >admin/count; sqlite3 admin/db 'create table t(n)'
        work() { exec 3>>$1/log; for n in $(seq 40); do
            echo $1 $n >&3; flock $1/count sh -c 'n=$(cat $0); echo $((n + 1)) >$0' $1/count
            sqlite3 -cmd '.timeout 60000' $1/db "insert into t values($n)"
        done; }
        work admin & first=$!; work b & wait $!; wait $first
        same "$(sort -k1,1 -s admin/log)" "$(seq -f 'admin %g' 40; seq -f 'b %g' 40)"; same $(cat b/count) 80
        same "$(sqlite3 b/db 'pragma integrity_check; select count(*) from t' | xargs)" "ok 80"
        exec 4<b/count; flock 4; exits 1 flock -n admin/count true; crash b; flock -w 60 admin/count true"#);
}

#[test]
fn an_open_succeeds_while_another_client_makes_replaces_or_removes_the_name() {
    Team::new().sh(r#"
        join b --admin; mkfifo go; exec 3<>go
        (for n in $(seq 200); do read -r <&3; echo b >>b/f$n; done) & other=$!
        for n in $(seq 200); do echo >&3; echo admin >>admin/f$n; done; wait $other
        same "$(cat b/f* | sort | uniq -c | xargs)" "200 admin 200 b"

        echo whole >admin/g; (for n in $(seq 200); do echo whole >admin/new; mv admin/new admin/g; done; touch replaced) &
        until [ -e replaced ]; do read -r line <b/g; same $line whole; [ -s b/g ]; done

        (for n in $(seq 200); do rm -f admin/h; done; touch removed) &
        until [ -e removed ]; do echo line >>b/h; done"#);
}

#[test]
fn commands_work_through_a_mount_and_on_the_url() {
    Team::new().sh(r#"
        echo one >admin/f; annal snapshot create admin first; echo two >admin/f
        same "$(annal log admin/f --json | grep -c '"user":"admin"')" 2
        exits 1 annal diff admin/f@@prev >patch; grep -x +two patch
        annal restore admin/f@@first; same "$(cat admin/f)" one
        annal branch create admin try; mkdir try; as admin annal mount $URL try --branch try; echo new >try/g
        annal merge admin try; same "$(cat admin/g)" new; annal unmount try; annal branch delete admin try --yes
        as admin annal mount $URL try --at first; same "$(ls try)" f; fails read-only touch try/x
        fill source; ln source/big source/twin; truncate -s 1G source/sparse; mkdir source/skip; echo no >source/skip/x; sleep 0.1
        as admin annal --volume $URL import source /copy --exclude skip; [ ! -e admin/copy/skip ]; rm -r source/skip
        echo more >>source/fs.h; rm source/elf.h; same "$(annal import source admin/copy | head -1)" "Imported: 1 modified, 1 deleted."
        same "$(describe admin/copy)" "$(describe source)"
        tar -C source -c fs.h | annal import - admin/piped; as admin annal --volume $URL export /piped | tar -xO fs.h | cmp - source/fs.h
        fails "cannot be read" annal import source/fs.h admin/piped
        annal forget admin/f --yes; [ ! -e admin/f ]; [ ! -e admin/f@@first ]
        annal gc admin; annal du admin; annal key list admin; as admin annal check $URL; same "$(health admin)" ok
        annal status store | grep 'clients  admin admin'"#);
}

#[test]
fn a_mount_rides_out_a_stop_and_a_crash() {
    let mut team = Team::new();
    team.sh("fill admin/a; sums admin/a >expected");
    assert_eq!(team.stop("TERM"), Default::default());
    team.sh(
        "annal --volume store export /a | tar -xO big | md5sum | cut -c-32 | grep -f - \
         expected; same $(health admin) degraded",
    );
    team.start();
    team.sh("cp -r admin/a admin/b");
    team.stop("KILL");
    team.start();
    team.sh(r#"annal unmount admin; join b --admin; same "$(sums b/b)" "$(cat expected)"; annal branch list b | exits 1 grep unsent"#);
}

#[test]
fn calls_fail_after_the_timeout_and_work_again_later() {
    let mut team = Team::new();
    team.sh("echo kept >admin/f; annal unmount admin; enter admin --timeout 1s");
    team.stop("KILL");
    team.until("fails Input/output touch admin/new");
    team.start();
    team.until(r#"same "$(cat admin/f)" kept"#);
}

#[test]
fn a_client_that_lost_its_lease_keeps_its_work_on_a_branch_that_its_user_can_merge() {
    let mut team = Team::new();
    team.sh(r#"
        join b; join c; annal acl set admin others rwx; seq 5 >b/f; sync b; pid b >b.pid; cat b/f
        kill -STOP $SERVER; { echo mine; seq 2 5; } >b/f; kill -STOP $(cat b.pid)"#);
    team.stop("KILL");
    team.start();
    team.sh(r#"
        trap 'kill -CONT $(cat b.pid)' EXIT; echo theirs >>admin/f; kill -CONT $(cat b.pid)
        fails Input/output sync b/f; branch=$(annal status b | grep -oP 'branch \K[^;]+')
        same "$(cat b/f b/f@@$branch | xargs)" "1 2 3 4 5 theirs mine 2 3 4 5"
        fails 'only an admin' annal merge c $branch; fails 'only an admin' annal branch delete c $branch --yes
        annal merge b $branch; same "$(xargs <c/f)" "mine 2 3 4 5 theirs"; annal branch delete b $branch --yes"#);
}

#[test]
fn what_has_been_read_costs_no_round_trip_and_stays_sealed_on_the_disk() {
    Team::new().sh(r#"
        trips() { annal status b --json | grep -oP '"round_trips":\K\d+'; }
        mkdir -p admin/a/b/c/d/e; echo plain words >admin/a/b/c/d/e/f; fill admin/tree; sync admin; join b --admin
        before=$(trips); cat b/a/b/c/d/e/f; [ $(($(trips) - before)) -le 2 ]
        sums b/tree >expected; before=$(trips); sums b/tree | cmp - expected; same $(trips) $before
        lock() { touch b/a/lock; rm b/a/lock; }; lock; sleep 4; lock; sleep 4; before=$(trips); lock; same $(trips) $before
        annal unmount b; [ $(bytes b-state) -gt 4000000 ]; exits 1 grep -r 'plain words' b-state
        rot $(find b-state -type f -size +20k); enter b; sums b/tree | cmp - expected"#);
}

#[test]
fn each_refusal_gives_its_cause() {
    let team = Team::new();
    team.sh("mkdir m");
    for (command, cause) in [
        ("enter unknown", "not a user"),
        (
            "as admin annal mount $URL m --server-key $(as other annal identity)",
            "does not have the key",
        ),
        ("as new annal mount $URL m --yes", "has not been confirmed"),
        ("as admin annal mount ${URL}s m", "no volume named"),
        (
            "as admin annal mount $URL/folder m",
            "is not a volume's URL",
        ),
        ("as admin annal mount $URL m --branch none", "no branch"),
        ("annal mount store m", "being served"),
        (
            "annal serve store --listen 127.0.0.1:0",
            "is not NAME=VOLUME",
        ),
        (
            &format!("annal serve team=store --listen {}", team.address),
            "cannot listen",
        ),
        (
            "annal serve again=store --listen 127.0.0.1:0",
            "has a writer",
        ),
    ] {
        team.refused(command, cause);
    }
}

#[test]
fn bad_peers_are_refused_and_harm_no_one() {
    let team = Team::new();
    let identity = Identity::parse(&team.sh("cat admin-config/identity")).unwrap();
    let greet = |versions, session| {
        let mut channel = Channel::connect(&team.address, &identity, None).unwrap();
        let hello = Hello {
            versions,
            volume: "team".into(),
            token: None,
            view: Attachment::default(),
            session: Some(session),
            expected: None,
            purpose: annal_wire::Purpose::Files,
        };
        channel.sender.send(&encode(&hello)).unwrap();
        let greeting =
            decode::<Greeting>(&channel.receiver.receive(MAX_HELLO_BYTES).unwrap()).unwrap();
        greeting
            .map(|welcome| (channel, welcome.version))
            .map_err(|refusal| refusal.cause)
    };
    // More stall than the server keeps, so the first is ended.
    let mut stalled: Vec<_> = (0..300)
        .map(|_| TcpStream::connect(&team.address).unwrap())
        .collect();
    assert_eq!(stalled[0].read(&mut [0]).unwrap_or(0), 0);
    let _ = stalled[299].write_all(&[0x16; 100_000]);
    assert!(greet((7, 9), 1).err().unwrap().contains("versions 7 to 9"));
    assert!(greet((1, 1), 1).err().unwrap().contains("versions 1 to 1"));
    for (session, frame, cause) in [
        (2, vec![0xff; 9], "does not parse"),
        (3, vec![0; (1 << 20) + 1], "larger than 1 MiB"),
    ] {
        let (mut channel, version) = greet((1, 9), session).unwrap();
        let _ = channel.sender.send(&frame);
        let answer = decode(&channel.receiver.receive(MAX_HELLO_BYTES).unwrap());
        assert!(
            version == VERSIONS.1
                && matches!(&answer, Some(ToClient::Refused(refusal)) if refusal.cause.contains(cause)),
            "{answer:?}"
        );
    }
    team.sh(r#"echo fine >admin/f; join b --admin; same "$(cat b/f)" fine"#);
}
