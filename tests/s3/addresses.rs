//! Reaching a bucket as its provider wants.

use std::sync::{Arc, Mutex};

use super::front::{Act, Front, error};
use crate::support::Scratch;

const ROUND_TRIP: &str = r#"
    mkdir -p home; noise 1M >home/f; annal init "$URL"; annal --volume "$URL" import home /b
    elsewhere annal --volume "$URL" cat /b/f | cmp - home/f"#;

/// Returns the head of each request.
fn record(
    front: &Front,
    mut rule: impl FnMut(&str) -> Act + Send + 'static,
) -> Arc<Mutex<Vec<String>>> {
    let heads = Arc::new(Mutex::new(Vec::new()));
    let shared = heads.clone();
    front.set(move |head| {
        shared.lock().unwrap().push(head.to_owned());
        rule(head)
    });
    heads
}

/// No such host exists, so only the proxy can reach it.
#[test]
fn a_virtual_host_is_reached_through_a_proxy() {
    let scratch = Scratch::new();
    scratch
        .variables
        .borrow_mut()
        .push(("MINIO_DOMAIN", "s3.invalid".into()));
    let front = Front::new(&scratch);
    let heads = record(&front, |head| {
        if head.contains(" http://bucket.s3.invalid/") {
            Act::Pass
        } else {
            error(403, "SecondLevelDomainForbidden", "")
        }
    });
    let run = |script: &str| {
        scratch.sh(&format!("export HTTP_PROXY=$AWS_ENDPOINT_URL http_proxy=$AWS_ENDPOINT_URL AWS_ENDPOINT_URL=http://s3.invalid; {script}; {ROUND_TRIP}"));
        let heads = std::mem::take(&mut *heads.lock().unwrap());
        heads
            .iter()
            .filter(|head| head.contains(" http://s3.invalid/"))
            .count()
    };
    assert_eq!(run("URL='s3://bucket/a?addressing=virtual'"), 0);
    let profile = r"printf '[default]\ns3 =\n  addressing_style = virtual\n' >config; export AWS_CONFIG_FILE=config";
    assert_eq!(run(&format!("{profile}; URL=s3://bucket/b")), 0);
    assert!(run("URL=s3://bucket/told") > 0);
    scratch.refused(
        "annal init 's3://bucket/c?addressing=virtual'",
        "an endpoint with a name",
    );
}

#[test]
fn a_bucket_is_found_in_its_own_region() {
    let scratch = Scratch::new();
    scratch
        .variables
        .borrow_mut()
        .push(("MINIO_SITE_REGION", "eu-west-1".into()));
    let front = Front::new(&scratch);
    let heads = record(&front, |_| Act::Pass);
    scratch.sh(&format!(
        "export AWS_REGION=ap-south-1; URL=s3://bucket/v; {ROUND_TRIP}"
    ));
    let heads = heads.lock().unwrap();
    assert!(heads[0].contains("/ap-south-1/s3/"));
    let mut puts = heads.iter().filter(|head| head.starts_with("PUT "));
    assert!(puts.any(|head| head.contains("/eu-west-1/s3/")));
}

#[test]
fn only_packs_get_the_storage_class_and_a_refused_condition_is_left_out() {
    let scratch = Scratch::new();
    let front = Front::new(&scratch);
    let heads = record(&front, |head| {
        if head.contains("if-none-match") {
            error(501, "NotImplemented", "")
        } else {
            Act::Pass
        }
    });
    scratch.sh(&format!(
        "URL='s3://bucket/v?storage-class=reduced-redundancy'; {ROUND_TRIP}"
    ));
    scratch.sh("grep -q 'annal --volume STORE export' minio/bucket/v/README.txt/xl.meta");
    let heads = heads.lock().unwrap();
    let is_pack = |head: &str| head.starts_with("PUT /bucket/v/pack/");
    assert!(heads.iter().any(|head| is_pack(head)));
    for head in heads.iter() {
        assert_eq!(
            head.contains("x-amz-storage-class: REDUCED_REDUNDANCY"),
            is_pack(head),
            "{head}"
        );
    }
}

#[test]
fn a_first_backup_that_is_cut_short_goes_on_without_sending_again() {
    let scratch = Scratch::new();
    let front = Front::new(&scratch);
    let heads = record(&front, |_| Act::Pass);
    scratch.sh(r#"
        mkdir home; noise 40M >home/one-large-file; annal init s3://bucket/v
        annal --volume s3://bucket/v import home /b --limit-upload 4MB & import=$!
        until [ $(bytes minio/bucket) -gt $((24 << 20)) ]; do sleep 0.1; done; kill -9 $import; exits 137 wait $import
        # Another backup ends with a collection, which must leave those packs alone.
        annal --volume s3://bucket/v import /usr/include/linux/usb /other; fails 'No such file' annal --volume s3://bucket/v ls /b"#);
    heads.lock().unwrap().clear();
    let outcome = &scratch.json("annal --volume s3://bucket/v import home /b")[0];
    let length = |head: &String| -> Option<u64> {
        head.lines()
            .find_map(|line| line.strip_prefix("content-length: "))?
            .parse()
            .ok()
    };
    let sent: u64 = heads.lock().unwrap().iter().filter_map(length).sum();
    assert_eq!(outcome["read_bytes"], 40 << 20);
    assert!(
        sent < 28 << 20 && sent.abs_diff(outcome["stored_bytes"].as_u64().unwrap()) < 2 << 20,
        "{sent} {outcome}"
    );
    scratch.sh(
        "elsewhere annal --volume s3://bucket/v cat /b/one-large-file | cmp - home/one-large-file",
    );
}
