//! The suites that other file systems are held to.

use crate::support::Scratch;
use crate::support::team::Team;

fn served() -> Team {
    let team = Team::new();
    team.sh(r#"annal user add store mnt "$(as mnt annal identity)" --admin; enter mnt --numeric-owners --allow-other"#);
    team
}

#[test]
fn pjdfstest_has_no_failure() {
    pjdfstest(&Scratch::mounted());
}

#[test]
fn pjdfstest_has_no_failure_on_a_remote_mount() {
    pjdfstest(&served());
}

#[test]
fn fsx_finds_nothing() {
    let scratch = Scratch::mounted();
    fsx(&scratch);
    scratch.sh(
        "cp mnt/file expected; annal unmount mnt; elsewhere annal mount store mnt; cmp mnt/file \
         expected; annal check mnt",
    );
}

#[test]
fn fsx_finds_nothing_on_a_remote_mount() {
    let team = served();
    fsx(&team);
    team.sh("cmp mnt/file admin/file; annal check mnt");
}

fn pjdfstest(scratch: &Scratch) {
    let report = scratch.sh(r#"
        cat >config.toml <<END
[settings]
naptime = 0.01
[features]
rename_ctime = {}
utimensat = {}
utime_now = {}
posix_fallocate = {}
[dummy_auth]
entries = [["nobody", "nogroup"], ["daemon", "daemon"]]
END
        pjdfstest -c config.toml -p "$TOP/mnt" | grep -v ' ok$'"#);
    let passed = report
        .rsplit(", ")
        .find_map(|part| part.strip_suffix(" passed")?.parse::<u32>().ok());
    assert!(
        report.contains(" 0 failed") && passed > Some(370),
        "{report}"
    );
}

/// `FSX_OPERATIONS` makes it longer.
fn fsx(scratch: &Scratch) {
    scratch.sh(r#"
        printf '[weights]\nclose_open = 1\ninvalidate = 1\nposix_fallocate = 1\npunch_hole = 1\nsendfile = 1\nposix_fadvise = 1\ncopy_file_range = 1\n' >config.toml
        fsx -f config.toml -N "${FSX_OPERATIONS:-10000}" -S 1 -P . mnt/file"#);
}
