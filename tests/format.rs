//! Volumes that earlier releases have stored. `tests/volumes/make` made them, and they are never
//! made again.

use serde_json::Value;

use crate::support::Scratch;

const VOLUMES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/volumes");

/// A later release may add fields.
fn is_within(then: &str, now: &str) -> bool {
    match [then, now].map(serde_json::from_str) {
        [Ok(Value::Object(then)), Ok(Value::Object(now))] => then
            .iter()
            .all(|(name, value)| now.get(name) == Some(value)),
        _ => then == now,
    }
}

fn opens_whole(name: &str, stores: &[&str], need: usize) -> Scratch {
    let scratch = Scratch::new();
    scratch
        .variables
        .borrow_mut()
        .push(("ANNAL_PASSPHRASE", "second".into()));
    let expected = scratch.sh(&format!(
        "mkdir mnt; tar -xf {VOLUMES}/{name}.tar.gz; cat expected"
    ));
    // The release that wrote this listing hid set-ID bits in the past.
    let expected = expected.replace("holes f 750 ", "holes f 4750 ");
    let mount = |stores: &[&str]| format!("annal mount {} mnt", stores.join(" --store "));
    for (stores, flags) in [
        (
            &stores[stores.len() - need..],
            "--read-only --passphrase-file code",
        ),
        (stores, ""),
    ] {
        let found = scratch.sh(&format!(
            "{} {flags}; {VOLUMES}/describe mnt; annal unmount mnt",
            mount(stores)
        ));
        assert_eq!(
            expected
                .lines()
                .zip(found.lines())
                .find(|(then, now)| !is_within(then, now)),
            None
        );
        assert_eq!(expected.lines().count(), found.lines().count());
    }
    scratch.refused("ANNAL_PASSPHRASE=first annal mount a mnt", "opens none");
    // New data must be cut and named as it was then.
    scratch.sh(r#"
        annal mount a mnt; annal check mnt; before=$(bytes ?/pack); cat mnt/noise >plain; cat plain | cat >mnt/again
        annal gc mnt; [ $(bytes ?/pack) -lt $((before + 30000)) ]; annal merge mnt side; same "$(cat mnt/later)" 'only here'
        annal unmount mnt; annal check a"#);
    let (_server, urls) = scratch.serve("serve old=a --listen 127.0.0.1:0", 1);
    let through_token = format!(
        "as guest annal --volume {} --server-key $(annal identity) --token $(cat token)",
        urls[0]
    );
    assert_eq!(
        scratch.sh(&format!("{through_token} export / | tar -xO old")),
        "kept"
    );
    scratch
}

#[test]
fn version_1_in_one_folder() {
    opens_whole("v1/1-of-1", &["a"], 1);
}

#[test]
fn version_1_in_two_of_three_after_a_crash() {
    opens_whole("v1/2-of-3", &["a", "b", "c"], 2);
}

#[test]
fn version_1_in_three_of_five() {
    opens_whole("v1/3-of-5", &["a", "b", "c", "d", "e"], 3);
}

fn keeps_actions_jobs_and_trash(scratch: &Scratch) {
    scratch.sh(r#"
        annal mount a mnt; cd mnt; annal trash restore . doomed; cmp acted acted@@doomed
        annal merge job; same "$(cat result)" 'from a job'
        annal undo . $(annal log --actions --program perl | cut -d' ' -f1); same "$(xargs <acted)" 'a b c'"#);
}

#[test]
fn version_2_in_one_folder() {
    keeps_actions_jobs_and_trash(&opens_whole("v2/1-of-1", &["a"], 1));
}

#[test]
fn version_2_in_two_of_three_after_a_crash() {
    keeps_actions_jobs_and_trash(&opens_whole("v2/2-of-3", &["a", "b", "c"], 2));
}

#[test]
fn version_2_in_three_of_five() {
    keeps_actions_jobs_and_trash(&opens_whole("v2/3-of-5", &["a", "b", "c", "d", "e"], 3));
}
