//! Locked copies, in a real bucket with Object Lock.

use crate::support::Scratch;
use crate::support::servers::Server;

/// `s3 METHOD PATH` is a request with the bucket's own keys, and `versions` lists each as a path.
const CLIENT: &str = r#"
s3() { curl -sS --aws-sigv4 aws:amz:us-east-1:s3 -u tester:tester-secret -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' -X "$1" "$AWS_ENDPOINT_URL/$2" "${@:3}"; }
versions() { s3 GET 'locked?versions=' | grep -oP '<Key>.*?</VersionId>' | sed -E 's|<Key>([^<]*).*<VersionId>([^<]*).*|locked/\1?versionId=\2|'; }
vandalise() { for version in $(versions); do s3 DELETE "$version" >/dev/null; s3 PUT "${version%\?*}" -d junk; done; }
"#;

fn with_bucket() -> (Scratch, Server) {
    let scratch = Scratch::new();
    let server = Server::minio(&scratch);
    scratch.sh(&format!(
        "{CLIENT} s3 PUT locked -f -H 'x-amz-bucket-object-lock-enabled: true'; annal mount \
         --create store mnt"
    ));
    (scratch, server)
}

#[test]
fn someone_had_root() {
    let (scratch, _server) = with_bucket();
    scratch.refused(
        "annal store add mnt s3://bucket/v --copy --lock 1d --yes",
        "does not have Object Lock",
    );
    scratch.refused(
        "annal store add mnt folder --copy --lock 1d --yes",
        "only a bucket",
    );
    scratch.refused(
        "annal store add mnt s3://locked/v --copy --lock 1d",
        "cannot be undone",
    );
    scratch.sh(&format!(r#"{CLIENT}
        annal store add mnt 's3://locked/a b' --copy --lock 1d --yes 2>said; grep -q 'will be locked in.*`forget` nor `key destroy`' said; annal store remove mnt 's3://locked/a b'
        annal store add mnt s3://locked/v --copy --lock 1d --yes; annal status mnt | grep -q 'locked until'
        fill good; cp -a good mnt/docs; echo one >mnt/f; echo two >mnt/f; annal check mnt; annal unmount mnt; now >before
        annal mount store mnt; exits 1 annal forget mnt/docs --yes 2>said; grep -q 'until its lock ends' said
        exits 1 annal key destroy mnt --yes; rm -r store state; vandalise 2>/dev/null || true; fails '' annal check s3://locked/v"#));
    scratch.refused(
        "annal check s3://locked/v --as-of 2020-01-01",
        "the oldest state that it has is from",
    );
    scratch.refused(
        "annal mount s3://locked/v mnt --as-of 2020-01-01",
        "the oldest state that it has is from",
    );
    scratch.refused("annal check store --as-of 1h", "locked copy");
    scratch.refused(
        "annal gc s3://locked/v --as-of $(cat before)",
        "cannot be changed",
    );
    scratch.sh(r#"
        then=$(cat before); annal check s3://locked/v --as-of $then
        annal mount s3://locked/v mnt --as-of $then; diff -r good mnt/docs; same $(cat mnt/f@@v1) one; fails read-only touch mnt/x
        annal init new; annal --volume s3://locked/v export / --as-of $then | annal --volume new import - /
        annal unmount mnt; annal mount new mnt; diff -r good mnt/docs"#);
}

#[test]
fn locks_are_renewed_while_it_is_mounted_and_status_says_when_they_are_not() {
    let (scratch, server) = with_bucket();
    let until = || {
        let stores = scratch.json("annal store list mnt");
        stores[1]["lock"]["until"].as_str().unwrap().to_owned()
    };
    scratch.sh(
        "noise 1M | tee good >mnt/f; annal store add mnt s3://locked/v --copy --lock 20s --yes",
    );
    scratch.until(&format!("[ $(date +%s) -gt $(date -d {} +%s) ]", until()));
    scratch.sh(&format!(r#"{CLIENT}
        then=$(now); for version in $(versions | grep /pack/); do s3 DELETE "$version" >/dev/null; done
        annal --volume s3://locked/v export /f --as-of $then | tar -xO | cmp good -; annal unmount mnt"#));

    scratch
        .until("annal status store | grep -q 'degraded: the lock on s3://locked/v end.* mount it'");
    scratch.sh("annal gc store; same $(health store) ok; annal mount store mnt");
    drop(server);
    scratch.until("annal status mnt | grep -qE 'degraded: (store|the locks on) s3://locked/v'");
}
