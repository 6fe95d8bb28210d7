//! Servers over S3 and etcd, as their operator and their clients meet them.

use crate::support::Scratch;
use crate::support::cluster::{Cluster, own_host};
use crate::support::team::Server;

#[test]
fn open_files_and_locks_follow_a_volume_from_the_one_server_that_was_named() {
    let mut cluster = Cluster::new(1, "");
    cluster.sh(r#"
        cluster move team n1; enter a; enter b; echo plan >a/secret-name; echo kept >a/gone
        exec 3<a/gone 4>>a/log; rm a/gone; flock 4; echo 0 >&4
        for node in n2 n0 n1; do
            cluster move team $node | grep "active on $node, pinned to $node"; exits 1 flock -n b/log true; echo $node >&4; sync a/log
        done
        same "$(cat <&3)" kept; same "$(xargs <b/log)" "0 n2 n0 n1"; same "$(cat b/secret-name@@v1)" plan
        ETCDCTL_API=3 etcdctl --endpoints $ETCD get --prefix '' >all; grep s3://bucket/team all
        exits 1 grep -i -e secret -e horse -e tester all; cluster move team n0"#);
    let _holder = Server(
        cluster
            .command("sh")
            .args(["-c", "exec 3<a/log; flock 3; touch locked; exec sleep 600"])
            .spawn()
            .unwrap(),
    );
    cluster.until("test -e locked");
    let standby = cluster.server_with("team", "standby");
    cluster.servers[0].stop("KILL");
    cluster.sh(&format!(
        "echo after >a/new; sync a/new; same $(placed team node) n{standby}; exits 1 flock -n \
         b/log true; same $(cat b/new) after"
    ));
}

#[test]
fn holder_and_standby_do_their_chores_unasked() {
    let cluster = Cluster::new(1, "");
    cluster.sh("enter a; echo unsynced >a/f");
    cluster.until("elsewhere annal --volume s3://bucket/team export / | tar -xO f | grep unsynced");
    let standby = cluster.server_with("team", "standby");
    cluster.sh(&format!(
        "ls n{standby}-state/*/run >before; annal gc a; annal forget a/f --yes"
    ));
    cluster.until(&format!("ls n{standby}-state/*/run | grep -vxFf before"));
}

#[test]
fn any_server_takes_readers_and_rights_reach_them() {
    let cluster = Cluster::new(1, "");
    cluster.sh(r#"
        cluster move team n1; enter a; annal user add a guest $(as guest annal identity); annal acl set a others rx
        echo one >a/f; annal snapshot create a first; enter guest --read-only; URL=annal://$N2/team enter b --at first
        same $(cat guest/f) one; same $(cat b/f) one; fails read-only touch guest/x
        cluster status | grep 'readers on n0 and n2'; echo two >a/f; echo new >a/g; sync a/g"#);
    cluster.until("same $(cat guest/f) two; same $(cat guest/g) new");
    cluster.sh(r#"
        same "$(ls b)" f; same $(cat b/f) one; annal acl set a/g guest none; fails denied cat guest/g
        cluster move team n0; echo three >a/f; sync a/f"#);
    cluster.until("same $(cat guest/f) three");
    cluster.sh("same $(cat b/f) one; annal forget a/f --yes; [ ! -e b/f ]; [ ! -e guest/f ]");
}

#[test]
fn a_server_stops_when_it_loses_etcd_and_goes_on_by_itself() {
    let mut cluster = Cluster::new(1, "");
    cluster.sh("enter a; echo one >a/f; sync a/f");
    cluster.members[0].stop("KILL");
    cluster.until("grep 'team: stopped serving' n?.log");
    cluster.refused(
        "as a annal status $URL --server-key $(annal identity)",
        "lost touch with etcd",
    );
    cluster.refused("cluster status", "etcd does not answer");
    cluster.members[0].restart();
    cluster.sh("echo two >>a/f; sync a/f; enter b; same \"$(xargs <b/f)\" 'one two'");

    let holder = cluster.server_with("team", "node");
    cluster.sh(&format!("wc -l <n{holder}.log >seen"));
    cluster.links.cut(&cluster.servers[holder].etcd_links);
    cluster.until(&format!("[ $(placed team node) != n{holder} ]"));
    cluster.sh(&format!(
        "tail -n +$(($(cat seen) + 1)) n{holder}.log | grep 'team: stopped serving'; echo three \
         >>a/f; same $(wc -l <b/f) 3"
    ));
}

#[test]
fn a_server_that_comes_back_outwaits_its_old_lease_through_elections() {
    let mut cluster = Cluster::new(1, "");
    cluster.servers[0].stop("KILL");
    cluster.servers[0].restart();
    for _ in 0..2 {
        std::thread::sleep(std::time::Duration::from_secs(3));
        cluster.members[0].stop("KILL");
        cluster.members[0].restart();
    }
    cluster.until("same $(grep -c '^Serving' n0.log) 2");
}

#[test]
fn a_server_that_loses_s3_gives_way_and_no_call_fails() {
    let cluster = Cluster::new(1, "");
    cluster.sh("enter a; echo one >a/f; sync a/f");
    let [standby, holder] = ["standby", "node"].map(|role| cluster.server_with("team", role));
    cluster.links.cut(&cluster.servers[holder].other_links[1..]);
    cluster.sh(&format!(
        "echo two >>a/f; sync a/f; same $(placed team node) n{standby}; cluster status | grep \
         'has failed on n{holder}'"
    ));
    cluster.links.mend();
    cluster.sh("enter b; same \"$(xargs <b/f)\" 'one two'");
}

#[test]
fn the_passphrase_is_replaced_while_a_volume_is_mounted() {
    let mut cluster = Cluster::new(1, "");
    cluster.sh("cluster move team n1; enter a; echo one >a/f; sync a/f");
    cluster.refused(
        "ANNAL_NEW_PASSPHRASE=next annal key change a",
        "open the volume with the slot default",
    );
    let restart = |cluster: &mut Cluster, n: usize| {
        assert!(cluster.servers[n].stop("TERM"));
        cluster.servers[n].restart_with_passphrase("next");
        cluster.await_servers();
    };
    restart(&mut cluster, 0);
    cluster.refused("cluster move team n0", "n0 cannot open the volume");
    cluster.sh(
        "cluster status | exits 1 grep 'pinned to n0'; echo two >>a/f; \
         ANNAL_NEW_PASSPHRASE=next annal key add a next",
    );
    for n in 0..3 {
        restart(&mut cluster, n);
    }
    cluster.sh("ANNAL_PASSPHRASE=next annal key remove a default --yes; echo three >>a/f");
    cluster.sh(
        "for node in n0 n1 n2; do cluster move team $node; done; enter b; same \"$(xargs \
             <b/f)\" 'one two three'",
    );
}

#[test]
fn a_mount_never_writes_to_another_volume_that_got_the_name() {
    let cluster = Cluster::new(1, "");
    cluster.sh(r#"
        offer other; cluster remove other; enter a; echo one >a/f; sync a/f
        cluster remove team --yes; cluster add team s3://bucket/other; (echo two >>a/f; sync a/f; touch done) &>/dev/null &"#);
    cluster.until("grep -r 'given to another volume' --include='*log*' a-state");
    cluster.sh("cluster remove team --yes; cluster add team s3://bucket/team");
    cluster.until("test -e done");
    cluster.sh(
        "enter b; same \"$(xargs <b/f)\" 'one two'; annal --volume s3://bucket/other export / | \
         tar -t | exits 1 grep f",
    );
}

#[test]
fn volumes_spread_and_are_drained_and_removed() {
    let mut cluster = Cluster::new(1, "--memory 224MiB");
    cluster.sh("for n in 1 2 3 4 5; do offer v$n; done");
    cluster.until(r#"same $(cluster status | grep -c 'holds 2, 0 active') 3"#);
    cluster.sh(r#"
        exits 1 grep holding n?.log
        for n in 1 2 3 4 5; do mkdir m$n; as a annal mount annal://$N0/v$n m$n --server-key $(annal identity); echo $n >m$n/f; done
        fails 'have room for 4' cluster drain n0; for n in 3 4 5; do annal unmount m$n; done"#);
    cluster.until("cluster drain n0 | grep 'holds 0.*drained'");
    cluster.sh("echo more >>m1/f; sync m1/f");
    cluster.refused("cluster move v1 n0", "n0 is drained");
    cluster.sh("cluster drain n0 --undo; cluster move v1 n0; same \"$(xargs <m1/f)\" '1 more'");
    assert!(cluster.servers[0].stop("TERM"));
    cluster.sh("placed v1 node | grep 'n[12]'; echo last >>m1/f; annal unmount m1");
    // The volumes that were in use a moment ago need room until they count as idle.
    cluster.until("cluster drain n1");
    cluster.refused("cluster drain n2", "no other server");
    cluster.refused("cluster remove v2", "no terminal");
    cluster.refused(
        "annal snapshot create s3://bucket/v2 mine",
        "a server of a cluster",
    );
    cluster.sh(r#"
        cluster remove v1 --yes; cluster status | exits 1 grep v1; annal snapshot create s3://bucket/v1 mine
        same "$(annal --volume s3://bucket/v1 export / | tar -xO f | xargs)" '1 more last'"#);
    cluster.refused(
        "as a annal status annal://$N1/v1 --server-key $(annal identity)",
        "v1",
    );
}

#[test]
fn a_mount_is_refused_only_when_no_server_has_room() {
    Cluster::new(1, "--memory 160MiB").sh(r#"
        join() { mkdir $1; as a annal mount annal://$N0/$1 $1 --server-key $(annal identity); }
        for volume in v1 v2 v3; do offer $volume; cluster move $volume n0; done
        for volume in v1 v2 v3; do join $volume; echo $volume >$volume/f; sync $volume/f; done
        fails 'all are in use' join team; same "$(cat v?/f | xargs)" 'v1 v2 v3'"#);
}

#[test]
fn a_watcher_follows_a_volume_and_misses_nothing() {
    Cluster::new(1, "").sh(r#"
        enter a; annal watch a --json >seen & trap "kill $!" EXIT
        until grep -q ready seen; do echo >a/ready; sleep 0.2; done
        for node in n0 n1 n2; do mkdir a/before-$node; cluster move team $node; mkdir a/after-$node; done
        timeout 60 sh -c 'until grep -q after-n2 seen; do sleep 0.1; done'
        same "$(grep -oP '"path":"\K\w+-n\d' seen | xargs)" "$(echo before-n0 after-n0 before-n1 after-n1 before-n2 after-n2)""#);
}

#[test]
fn bad_orders_are_refused() {
    let cluster = Cluster::new(1, "");
    cluster.sh("annal init local; annal init s3://bucket/other; cluster add team s3://bucket/team");
    let serve = "annal serve --cluster $ETCD --listen 127.0.0.1:0 --node";
    for (command, cause) in [
        ("cluster add x local", "on S3"),
        ("cluster add x s3://bucket/nothing", "is empty"),
        ("cluster add x s3://bucket/team", "as team"),
        ("cluster add team s3://bucket/other", "another volume"),
        ("cluster move nothing n0", "no volume named"),
        ("cluster move team nobody", "no server named"),
        ("cluster drain nobody", "no server named"),
        ("cluster remove nothing", "no volume named"),
        ("annal cluster status", "no address"),
        (
            "annal cluster status --cluster ${ETCD/http:\\/\\//http://me:pass@}",
            "is not http",
        ),
        (
            "annal cluster status --cluster $AWS_ENDPOINT_URL",
            "does not answer",
        ),
        (&format!("{serve} n0"), "is running"),
        (&format!("{serve} n3 --memory 128MiB"), "--volume-memory"),
        (&format!("ANNAL_CONFIG_DIR=other {serve} n3"), "identity"),
    ] {
        cluster.refused(command, cause);
    }
    cluster.sh(
        "ANNAL_PASSPHRASE=another annal init s3://bucket/locked; cluster add locked \
         s3://bucket/locked",
    );
    cluster.refused(
        "as a annal status annal://$N0/locked --server-key $(annal identity)",
        "cannot open the volume",
    );
    cluster.until("cluster status | grep 'locked.*failing'");
}

#[test]
fn etcds_refusals_are_named() {
    let scratch = Scratch::new();
    let host = own_host();
    scratch
        .variables
        .borrow_mut()
        .extend([("ETCD", format!("http://{host}:12379")), ("HOST", host)]);
    let control = "ETCDCTL_API=3 etcdctl --endpoints $ETCD";
    let start = |flags: &str| {
        let urls = "--listen-client-urls $ETCD --advertise-client-urls $ETCD --listen-peer-urls \
             http://$HOST:12380";
        let etcd = format!("exec etcd {urls} {flags} 2>etcd.log");
        let server = Server(scratch.command("sh").args(["-c", &etcd]).spawn().unwrap());
        scratch.until(&format!("{control} get any"));
        server
    };
    let serve = "annal serve --cluster $ETCD --node n0 --listen 127.0.0.1:0";

    let etcd = start("--data-dir full --quota-backend-bytes 1");
    scratch.refused(serve, "out of space");
    drop(etcd);

    let etcd = start("--enable-grpc-gateway=false");
    scratch.refused("cluster status", "JSON gateway is off");
    drop(etcd);

    let _etcd = start("");
    scratch.sh(&format!(
        "for order in 'user add root:root' 'user add reader:sesame' 'role add reader' 'user \
         grant-role reader reader' 'role grant-permission reader --prefix read /annal/' 'auth \
         enable'; do {control} $order; done"
    ));
    scratch.refused(
        &format!("ANNAL_ETCD_PASSWORD=sesame {serve} --etcd-user reader"),
        "permission denied",
    );
}

#[test]
fn etcd_is_reached_with_tls_and_credentials() {
    let scratch = Scratch::new();
    let host = own_host();
    scratch
        .variables
        .borrow_mut()
        .extend([("ETCD", format!("https://{host}:12379")), ("HOST", host)]);
    scratch.sh(r#"
        new() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout $1.key -out $1.pem -subj "/O=$1" "${@:2}"; }
        new ca; new stranger
        for name in etcd client; do new $name -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:$HOST; done"#);
    let etcd = "exec etcd --listen-client-urls $ETCD --advertise-client-urls $ETCD --listen-peer-urls \
         http://$HOST:12380 --cert-file etcd.pem --key-file etcd.key --trusted-ca-file ca.pem \
         --client-cert-auth 2>etcd.log";
    let start = || Server(scratch.command("sh").args(["-c", etcd]).spawn().unwrap());
    let first = start();
    let tls = "--etcd-ca ca.pem --etcd-cert client.pem --etcd-key client.key";
    scratch.until(&format!("cluster status {tls}"));
    scratch.refused("cluster status --etcd-ca ca.pem", "does not answer");
    scratch.refused(
        &format!("cluster status {}", tls.replace("ca.pem", "stranger.pem")),
        "certificate",
    );
    scratch.sh("SSL_CERT_FILE=ca.pem cluster status --etcd-cert client.pem --etcd-key client.key");
    scratch.refused("cluster status --etcd-ca ca.key", "not valid PEM");
    scratch.sh(r#"
        control() { ETCDCTL_API=3 etcdctl --endpoints $ETCD --cacert ca.pem --cert client.pem --key client.key "$@"; }
        control user add root:root; control user add annal:sesame; control role add annal; control user grant-role annal annal
        control role grant-permission annal --prefix readwrite /annal/; control auth enable; printf 'sesame\r\n' >password"#);
    scratch.refused(&format!("cluster status {tls}"), "etcd refuses");
    scratch.refused(
        &format!("ANNAL_ETCD_PASSWORD=wrong cluster status {tls} --etcd-user annal"),
        "password",
    );
    let flags = format!(
        "--cluster {} {tls} --etcd-user annal --etcd-password-file password",
        scratch.sh("echo $ETCD")
    );
    let _server = scratch.serve(&format!("serve --node n0 --listen 127.0.0.1:0 {flags}"), 1);
    scratch.sh(&format!("annal cluster drain n0 {flags} | grep drained"));

    // A restart voids the server's token. It is listed past its lease only if it gets another.
    drop(first);
    let _second = start();
    scratch.until(&format!("annal cluster status {flags}"));
    std::thread::sleep(std::time::Duration::from_secs(8));
    scratch.until(&format!("annal cluster status {flags} | grep '^server n0'"));
}
