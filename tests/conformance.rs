//! The suites that other file systems are held to.

use crate::support::Scratch;

#[test]
fn pjdfstest_has_no_failure() {
    let report = Scratch::mounted().sh(r#"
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
    let passed = report.rsplit(", ").find_map(|part| part.strip_suffix(" passed")?.parse::<u32>().ok());
    assert!(report.contains(" 0 failed") && passed > Some(370), "{report}");
}

/// `FSX_OPERATIONS` makes it longer.
#[test]
fn fsx_finds_nothing() {
    Scratch::mounted().sh(r#"
        printf '[weights]\nclose_open = 1\ninvalidate = 1\nposix_fallocate = 1\npunch_hole = 1\nsendfile = 1\nposix_fadvise = 1\ncopy_file_range = 1\n' >config.toml
        fsx -f config.toml -N "${FSX_OPERATIONS:-10000}" -S 1 -P . mnt/file
        cp mnt/file expected; annal unmount mnt; elsewhere annal mount store mnt; cmp mnt/file expected; annal check mnt"#);
}
