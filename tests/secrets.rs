//! Keys and passphrases reach neither a core file nor swap.

use std::collections::HashSet;
use std::os::unix::fs::FileExt;

use crate::support::Scratch;
use crate::support::team::Team;

/// What a process has written in its memory: the parts that are locked, and those that could be
/// swapped.
fn memory_of(pid: &str) -> [Vec<Vec<u8>>; 2] {
    let memory = std::fs::File::open(format!("/proc/{pid}/mem")).unwrap();
    let pages = std::fs::File::open(format!("/proc/{pid}/pagemap")).unwrap();
    let mut found = [Vec::new(), Vec::new()];
    let mut range = 0..0;
    for line in std::fs::read_to_string(format!("/proc/{pid}/smaps"))
        .unwrap()
        .lines()
    {
        let words: Vec<&str> = line.split_whitespace().collect();
        if let Some((start, end)) = words[0].split_once('-') {
            range = u64::from_str_radix(start, 16).unwrap()..u64::from_str_radix(end, 16).unwrap();
        } else if words[0] == "VmFlags:" && words.contains(&"wr") {
            let mut entries = vec![0; (range.end - range.start) as usize / 4096 * 8];
            pages
                .read_exact_at(&mut entries, range.start / 4096 * 8)
                .unwrap();
            for (address, entry) in range.clone().step_by(4096).zip(entries.chunks(8)) {
                let is_present = entry[7] & 0x80 != 0;
                let mut page = vec![0; if is_present { 4096 } else { 0 }];
                if is_present && memory.read_exact_at(&mut page, address).is_ok() {
                    found[usize::from(!words.contains(&"lo"))].push(page);
                }
            }
        }
    }
    found
}

fn assert_keeps_secrets(scratch: &Scratch, pid: &str) {
    assert_eq!(
        scratch.sh(&format!(
            "awk '/core file/ {{ print $5, $6 }}' /proc/{pid}/limits"
        )),
        "0 0"
    );
    let [locked, swappable] = memory_of(pid);
    let looks_random =
        |slot: &&[u8]| slot.iter().collect::<HashSet<_>>().len() >= 24 && !slot.is_ascii();
    let keys: Vec<&[u8]> = locked
        .iter()
        .flat_map(|page| page.chunks(32))
        .filter(looks_random)
        .collect();
    assert!(
        keys.len() >= 3,
        "the volume's key, the slot's and the one for names are in locked memory"
    );

    let mut secrets: Vec<Vec<u8>> = keys.iter().map(|key| key.to_vec()).collect();
    for passphrase in ["correct horse", "battery staple"] {
        let in_a_message = serde_json::to_vec(passphrase.as_bytes()).unwrap();
        secrets.extend([passphrase.into(), in_a_message]);
    }
    for (number, secret) in secrets.iter().enumerate() {
        let finder = memchr::memmem::Finder::new(secret);
        let copies = swappable
            .iter()
            .filter(|page| finder.find(page).is_some())
            .count();
        assert_eq!(copies, 0, "secret {number} of {}", secrets.len());
    }
}

const WORK: &str = r#"
    cp -r /usr/include/linux/netfilter $M; noise 3M >$M/big; sync $M; cat $M/big@@v1 >/dev/null
    ANNAL_PASSPHRASE='correct horse' ANNAL_NEW_PASSPHRASE='battery staple' annal key add store spare
    annal forget $M/big --yes"#;

#[test]
fn an_ordinary_users_daemon_has_its_secrets_only_in_locked_memory() {
    let scratch = Scratch::new();
    // Some machines open /dev/fuse to root only, so this namespace gets a node of its own.
    let daemon = scratch.sh(&format!(
        r#"
        mkdir dev; chown 65534 .; cp "$(command -v annal)" .; export -f nobody noise pid; export M=mnt PATH=$PWD:$PATH
        cat >work <<'END'
            ulimit -l 8192; annal mount --create store mnt; {WORK}
END
        unshare -m bash -euc '
            mount -t tmpfs tmpfs dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse
            nobody bash -eu work >&2; pid mnt'"#
    ));
    let checked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        // The kernel gives root the files of a process that cannot be dumped.
        assert_eq!(scratch.sh(&format!("stat -c %u /proc/{daemon}/mem")), "0");
        assert_keeps_secrets(&scratch, &daemon);
    }));
    scratch.sh(&format!("kill -9 {daemon}"));
    checked.unwrap();
}

#[test]
fn a_server_has_its_secrets_only_in_locked_memory() {
    let team = Team::new();
    team.sh(&format!("M=admin; {WORK}"));
    assert_keeps_secrets(&team, &team.sh("echo $SERVER"));
}
