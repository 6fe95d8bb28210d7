//! What the commands print, and what they refuse.

use serde_json::json;

use crate::support::Scratch;

#[test]
fn bad_input_is_explained_and_changes_nothing() {
    let scratch = Scratch::mounted();
    let before =
        scratch.sh("mkdir empty foreign other; touch foreign/file; annal unmount mnt; sums store");
    for (command, cause) in [
        (
            "ANNAL_PASSPHRASE=wrong annal mount store mnt",
            "passphrase opens none",
        ),
        (
            "env -u ANNAL_PASSPHRASE annal mount store mnt",
            "no terminal",
        ),
        (
            "annal mount store mnt --passphrase-command false",
            "command failed",
        ),
        ("annal mount empty mnt", "is empty"),
        ("annal mount absent mnt", "does not exist"),
        ("annal mount --create foreign mnt", "something other than"),
        ("annal mount store foreign", "not empty"),
        ("annal mount --create mnt/inner mnt", "inside one another"),
        ("annal mount store store/staging", "inside one another"),
        (
            "ANNAL_STATE_DIR=mnt/state annal mount store mnt",
            "state directory",
        ),
        ("annal init store", "already holds a volume"),
        ("annal init foreign", "not an empty folder"),
        ("annal init a a", "same store"),
        ("annal init a b --need 3", "cannot need 3"),
        ("annal unmount mnt", "no volume is mounted"),
        ("annal log foreign/file", "not inside"),
        ("annal mount store mnt --memroy 1G", "unexpected argument"),
    ] {
        scratch.refused(command, cause);
    }
    assert_eq!(scratch.sh("sums store"), before);
    assert_eq!(
        scratch.sh("ls; find empty mnt -mindepth 1"),
        "empty\nforeign\nmnt\nother\nstate\nstore"
    );
    scratch.sh("annal mount store mnt");
    scratch.refused("elsewhere annal mount store other", "has a writer: process");
    scratch.refused("annal mount store mnt", "already mounted");
    scratch.refused("cd mnt; annal unmount .", "in use");
    scratch.refused("annal log mnt/never", "no such file");
    scratch.sh("annal unmount mnt; rot store/label/*");
    scratch.refused("annal mount store mnt", "label of");
}

#[test]
fn commands_act_the_same_mounted_or_not() {
    let scratch = Scratch::mounted();
    scratch.sh("echo one >mnt/f; echo three >mnt/f; sync mnt");
    let log = scratch.json("env -u ANNAL_PASSPHRASE annal log mnt/f");
    let status = scratch.json("env -u ANNAL_PASSPHRASE annal status store");
    assert_eq!(
        [
            &log[0]["version"],
            &log[0]["size"],
            &log[0]["user"],
            &log[1]["size"]
        ],
        [&json!(2), &json!(6), &json!("root"), &json!(4)]
    );
    assert_eq!(log[1]["path"], json!(scratch.path("mnt/f@@v1")));
    assert_eq!(
        [&status[0]["health"], &status[0]["pending_bytes"]],
        [&json!("ok"), &json!(0)]
    );
    assert_eq!(
        scratch.sh(&format!("cat /proc/{}/comm", status[0]["pid"])),
        "annal"
    );
    scratch.sh("annal unmount mnt; printf 'correct horse\\r\\n' >pass");
    let unmounted =
        scratch.json("ANNAL_PASSPHRASE=unused annal --passphrase-file pass --volume store log f");
    assert_eq!(
        [&unmounted[1]["time"], &unmounted[1]["path"]],
        [&log[1]["time"], &json!("/f@@v1")]
    );
    assert_eq!(scratch.json("annal status store")[0]["pid"], json!(null));
}

#[test]
fn names_stay_text() {
    let scratch = Scratch::mounted();
    let name = r"$'mnt/a\e[2J\n\xff'";
    scratch.sh(&format!("touch {name}"));
    assert!(
        scratch
            .sh(&format!("annal log {name}"))
            .ends_with(r"mnt/a\u{1b}[2J\n\xff@@v1")
    );
    assert!(
        scratch.json(&format!("annal log {name}"))[0]["path_hex"]
            .as_str()
            .unwrap()
            .ends_with("611b5b324a0aff40407631")
    );
}

#[test]
fn a_dead_mount_is_cleared() {
    let scratch = Scratch::mounted();
    scratch.sh("crash mnt");
    scratch.refused("annal status mnt", "has ended");
    scratch.sh(
        "annal unmount mnt; exits 32 mountpoint -q mnt; annal mount store mnt; crash mnt; annal \
         mount store mnt; touch mnt/alive",
    );
}
