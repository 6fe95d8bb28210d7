//! Trouble that passes, and trouble that must be named.

use super::front::{Act, Front, error};
use crate::support::Scratch;

/// `mnt/old` is in the bucket, and in no cache.
const MOUNT_WITH_OLD: &str = "
    annal mount --create s3://bucket/v mnt; noise 3M | tee expected >mnt/old; annal unmount mnt
    annal mount s3://bucket/v mnt --cache 0; stat mnt/old";
const READ_OLD: &str = "dd if=mnt/old iflag=direct bs=1M status=none | cmp - expected";

fn slow_down() -> Act {
    error(503, "SlowDown", "Please reduce your request rate.")
}

#[test]
fn reads_and_syncs_outlast_an_outage() {
    let scratch = Scratch::new();
    let front = Front::new(&scratch);
    scratch.sh(MOUNT_WITH_OLD);
    for (seconds, act) in [(4, slow_down()), (3, Act::Reset)] {
        scratch.sh("annal unmount mnt; annal mount s3://bucket/v mnt --cache 0; stat mnt/old");
        front.for_seconds(seconds, act);
        scratch.sh(&format!(
            "{READ_OLD} & date >>mnt/new; sync mnt/new; wait $!; same \"$(health mnt)\" ok"
        ));
    }
    scratch.sh("annal unmount mnt; elsewhere annal check s3://bucket/v");
}

#[test]
fn a_request_that_goes_wrong_is_sent_again() {
    let scratch = Scratch::new();
    let front = Front::new(&scratch);
    let conflict = error(409, "ConditionalRequestConflict", "");
    let left = front.in_turn(
        &["if-none-match"],
        &[conflict.clone(), Act::Pass, Act::Cut(0.0), conflict.clone()],
    );
    scratch.sh(MOUNT_WITH_OLD);
    assert!(left.lock().unwrap().is_empty());
    for (words, script) in [
        (&["PUT ", "/journal/"], "echo new >mnt/new; sync mnt/new"),
        (&["GET ", "/pack/"], READ_OLD),
    ] {
        let gateway = Act::Answer(502, "<html>Bad Gateway</html>".into());
        let left = front.in_turn(
            words,
            &[Act::Swallow, conflict.clone(), Act::Cut(0.5), gateway],
        );
        scratch.sh(script);
        assert!(left.lock().unwrap().is_empty(), "{script}");
    }
    scratch.sh(
        "crash mnt; annal mount s3://bucket/v mnt; same \"$(cat mnt/new)\" new; annal unmount mnt",
    );
}

#[test]
fn stores_that_were_left_behind_are_waited_for_when_they_are_needed() {
    let scratch = Scratch::new();
    let front = Front::new(&scratch);
    scratch.sh("mkdir mnt; annal init a s3://bucket/b s3://bucket/c; annal mount a mnt");
    // Trimming the journal waits for one store only, so it leaves both buckets behind.
    front.in_turn(&["DELETE ", "/journal/"], &vec![slow_down(); 1000]);
    scratch.sh("annal store need mnt 2 &>/dev/null &");
    scratch.until("annal store list mnt | grep -c ': away' | grep -x 2");
    front.for_seconds(3, slow_down());
    scratch.sh("echo new >mnt/new; sync mnt/new");
    scratch.until("same $(health mnt) ok");
    scratch.sh("annal unmount mnt; rm -r a");
    scratch.sh(
        "elsewhere annal mount s3://bucket/b mnt; same \"$(cat mnt/new)\" new; annal unmount mnt",
    );
}

#[test]
fn nfs_waits_while_the_bucket_is_busy() {
    let scratch = Scratch::new();
    let front = Front::new(&scratch);
    scratch.sh(
        "annal init s3://bucket/v; annal user add s3://bucket/v guest \"$(annal identity)\" \
             --admin; noise 1M >f",
    );
    let (_server, urls) = scratch.serve(
        "serve team=s3://bucket/v --listen 127.0.0.1:0 --nfs 127.0.0.1:0 --as guest",
        2,
    );
    scratch
        .variables
        .borrow_mut()
        .push(("NFS", urls[1].split('/').nth(2).unwrap().into()));
    scratch.sh("nfs-ls $(nfs /)");
    front.for_seconds(4, slow_down());
    scratch.sh("nfs-cp f $(nfs /f); nfs-cat $(nfs /f) | cmp - f");
}

#[test]
fn a_refusal_is_named_by_its_cause() {
    let scratch = Scratch::new();
    let front = Front::new(&scratch);
    let region =
        "<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region></Error>";
    for (words, act, cause) in [
        (
            &["GET "],
            Act::Answer(400, region.into()),
            "is in the region eu-west-1",
        ),
        (
            &["GET "],
            error(301, "PermanentRedirect", ""),
            "in another region",
        ),
        (
            &["GET "],
            error(403, "RequestTimeTooSkewed", ""),
            "clock is too far",
        ),
        (
            &["GET "],
            Act::Answer(404, "<html>".into()),
            "the server answers 404",
        ),
        (
            &["PUT "],
            error(400, "InvalidArgument", "Storage class is required"),
            "Storage class is required",
        ),
    ] {
        front.in_turn(words, &vec![act; 100]);
        scratch.refused("annal init s3://bucket/v", cause);
    }
    front.set(|_| Act::Pass);
    scratch.sh(MOUNT_WITH_OLD);
    front.in_turn(
        &["GET ", "/pack/"],
        &vec![error(403, "InvalidObjectState", ""); 1000],
    );
    scratch.sh(
        "fails 'output error' cat mnt/old; annal status mnt --json | grep archived; fails \
         archived annal check mnt",
    );
    front.set(|_| Act::Pass);
    scratch.sh(&format!("{READ_OLD}; annal unmount mnt"));
    front.in_turn(
        &["if-none-match"],
        &vec![error(409, "OperationAborted", ""); 1000],
    );
    scratch.refused("annal init s3://bucket/w", "409 OperationAborted");
}

#[test]
fn a_bucket_with_object_lock_gets_checksums_and_its_versions_are_pointed_out() {
    let scratch = Scratch::new();
    let front = Front::new(&scratch);
    scratch.sh(r#"
        put() { curl -sSf --aws-sigv4 aws:amz:us-east-1:s3 -u $AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY -X PUT -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' "$MINIO/$1" "${@:2}"; }
        put locked -H 'x-amz-bucket-object-lock-enabled: true'
        put bucket/made/ -H 'content-length: 0'; put bucket/made/.bzEmpty -H 'content-length: 0'; put bucket/used/note -H 'content-length: 0'"#);
    scratch.refused("annal init s3://bucket/used", "not an empty folder");
    scratch.sh("annal init s3://bucket/made 2>said; [ ! -s said ]");
    // MinIO does not insist, as AWS does.
    front.set(|head| {
        if head.starts_with("PUT /locked") && !head.contains("x-amz-checksum-") {
            error(
                400,
                "InvalidRequest",
                "Content-MD5 OR x-amz-checksum- HTTP header is required",
            )
        } else {
            Act::Pass
        }
    });
    scratch.sh(r#"
        annal init s3://locked/v 2>said; grep 's3://locked/v is versioned' said; grep -F '"Filter":{"Prefix":"v/"}' said
        annal mount --create store mnt; noise 3M >mnt/f; annal store add mnt s3://locked/copy --copy 2>said; grep 'copy is versioned' said
        annal unmount mnt; annal check store"#);
}

#[test]
fn of_two_writers_whose_bids_cross_one_is_let_in() {
    let scratch = Scratch::new();
    let front = Front::new(&scratch);
    scratch.sh("annal init s3://bucket/v; mkdir a b");
    // Neither bid is stored until both have been sent, so both writers have chosen the same epoch.
    let mut bidders = std::collections::HashSet::new();
    front.set(move |head| {
        if let Some((bid, _)) = head
            .split_once(" HTTP")
            .filter(|(line, _)| line.contains("PUT ") && line.contains("-by-"))
        {
            bidders.insert(bid.to_owned());
            if bidders.len() < 2 {
                return slow_down();
            }
        }
        Act::Pass
    });
    scratch.sh(r#"
        for side in a b; do elsewhere annal mount s3://bucket/v $side 2>$side.said & done; wait
        same "$(findmnt -rno TARGET | grep -c "^$TOP/")" 1; grep 'has a writer' a.said b.said
        for side in a b; do if mountpoint -q $side; then touch $side/f; sync $side/f; annal unmount $side; fi; done"#);
}
