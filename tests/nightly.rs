//! `annal service install --backup`, and what its timer runs.

use crate::support::Scratch;

#[test]
fn the_timer_backs_up_and_a_failure_shows() {
    let scratch = Scratch::new();
    let config = scratch.path("config").display().to_string();
    scratch
        .variables
        .borrow_mut()
        .push(("XDG_CONFIG_HOME", config));
    scratch.sh(r#"annal init store; echo "$ANNAL_PASSPHRASE" >pass; mkdir 'my %h'; noise 1M >'my %h/f'; touch 'my %h/a.o'; echo '*.o' >list"#);
    let install = "annal service install store /b --passphrase-file pass";
    for (flags, cause) in [
        ("--backup absent", "No such file"),
        ("--backup . --read-only", "cannot be used with"),
        ("--backup . --time 25:00", "a time like"),
        ("--backup . --exclude '[a'", "cannot exclude"),
        ("--exclude-caches", "--backup"),
    ] {
        scratch.refused(&format!("{install} {flags}"), cause);
    }
    let hook = r#"--on-health 'echo "$ANNAL_HEALTH $ANNAL_PROBLEM" >>$TOP/told'"#;
    let timer = scratch.json(&format!(
        "{install} --backup 'my %h' --exclude-from list --time 22:30 --sample 100% {hook}"
    ));
    let timer = timer[0]["path"].as_str().unwrap();
    let service = timer.replace(".timer", ".service");
    scratch.sh(&format!("silent eval 'systemd-analyze verify {timer} {service} 2>&1'; cmp {timer} config/systemd/user/timers.target.wants/*; grep -x OnCalendar=22:30 {timer}"));

    let text = std::fs::read_to_string(&service).unwrap();
    let start = text
        .lines()
        .find_map(|line| line.strip_prefix("ExecStart="))
        .unwrap();
    let words = shlex::split(
        &start
            .replace("%%", "%")
            .replace("$$", "$")
            .replace("\\x22", "\\\""),
    )
    .unwrap();
    let night = shlex::try_join(words.iter().map(String::as_str)).unwrap();
    std::fs::write(
        scratch.path("night"),
        format!("cd /; unset ANNAL_PASSPHRASE; exec {night}"),
    )
    .unwrap();
    scratch.sh(r#"
        annal status | grep 'has not succeeded yet'; sh night; same "$(annal --volume store ls /b)" f; annal status --json | grep '"problem":null.*"succeeded":"'
        mv 'my %h' unplugged; mkdir 'my %h'; exits 2 sh night; grep '^backup-failed the source is empty' told
        annal status | grep 'last succeeded.*failed: the source is empty'; annal status store 2>&1 | grep 'warning: the backup of'
        rmdir 'my %h'; mv unplugged 'my %h'; sh night; same "$(tail -1 told)" 'ok '; annal status store 2>&1 | exits 1 grep warning

        mkdir mnt; elsewhere annal mount store mnt; sh night 2>said & night=$!
        until grep -qs Waiting said; do sleep 0.1; done; annal status --json | grep '"backup".*"problem":null'; fails 'running already' sh night
        kill -9 $night; exits 137 wait $night; annal status | grep 'was cut short'; annal unmount mnt

        rot $(largest store/pack); exits 1 sh night; annal status | grep 'finds damage'
        annal service remove --backup 'my %h'; silent find config -name 'annal-*'; annal status | exits 1 grep backup"#);
    scratch.refused("annal service remove --backup 'my %h'", "no timer");
}
