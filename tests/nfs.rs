//! NFS, with libnfs and with calls that are put together here.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::support::team::Team;

const STALE: u32 = 70;

struct Client(TcpStream, u32);

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

fn counted(bytes: &[u8]) -> Vec<u8> {
    [
        &words(&[bytes.len() as u32]),
        bytes,
        &[0; 3][..bytes.len().wrapping_neg() % 4],
    ]
    .concat()
}

impl Client {
    fn new(team: &Team) -> Self {
        Self(TcpStream::connect(&team.gateways[0]).unwrap(), 0)
    }

    /// Returns what follows the header of the reply.
    fn call(&mut self, (program, procedure): (u32, u32), arguments: &[u8]) -> Vec<u8> {
        self.1 += 1;
        let mark = 1 << 31 | (40 + arguments.len() as u32);
        self.0
            .write_all(
                &[
                    &words(&[mark, self.1, 0, 2, program, 3, procedure, 0, 0, 0, 0]),
                    arguments,
                ]
                .concat(),
            )
            .unwrap();
        let mut mark = [0; 4];
        self.0.read_exact(&mut mark).unwrap();
        let mut reply = vec![0; (u32::from_be_bytes(mark) << 1 >> 1) as usize];
        self.0.read_exact(&mut reply).unwrap();
        assert_eq!(reply[..4], self.1.to_be_bytes());
        reply.split_off(24)
    }

    fn nfs(&mut self, procedure: u32, arguments: &[&[u8]]) -> Result<Vec<u8>, u32> {
        let reply = self.call((100_003, procedure), &arguments.concat());
        match u32::from_be_bytes(*reply.first_chunk().unwrap()) {
            0 => Ok(reply[4..].to_vec()),
            status => Err(status),
        }
    }

    /// Handles are kept with their length.
    fn mount(&mut self) -> Vec<u8> {
        self.call((100_005, 1), &counted(b"/team"))[4..32].to_vec()
    }

    fn look_up(&mut self, folder: &[u8], name: &str) -> Result<Vec<u8>, u32> {
        self.nfs(3, &[folder, &counted(name.as_bytes())])
            .map(|reply| reply[..28].to_vec())
    }

    fn read(&mut self, file: &[u8]) -> Result<String, u32> {
        self.nfs(6, &[file, &words(&[0, 0, 1000])]).map(|reply| {
            String::from_utf8_lossy(&reply[100..])
                .trim_end_matches('\0')
                .into()
        })
    }

    /// It is unstable. Returns the verifier.
    fn write(&mut self, file: &[u8], offset: u32, text: &str) -> [u8; 8] {
        *self
            .nfs(
                7,
                &[
                    file,
                    &words(&[0, offset, text.len() as u32, 0]),
                    &counted(text.as_bytes()),
                ],
            )
            .unwrap()
            .last_chunk()
            .unwrap()
    }

    fn commit(&mut self, file: &[u8]) -> [u8; 8] {
        *self
            .nfs(21, &[file, &words(&[0; 3])])
            .unwrap()
            .last_chunk()
            .unwrap()
    }
}

#[test]
fn libnfs_reads_the_present_and_the_past_and_writes() {
    Team::with_gateways().sh(r#"
        fill admin/tree; mkdir admin/many admin/closed; touch admin/many/{1..5000}; echo secret >admin/closed/f
        echo one >admin/f; annal snapshot create admin before; echo two >admin/f
        same "$(nfs-cat "$(nfs /f)") $(nfs-cat "$(nfs /f@@prev)") $(nfs-cat "$(nfs /.@@before/f)")" 'two one one'
        nfs-cat "$(nfs /tree/big)" | cmp - admin/tree/big
        same "$(nfs-ls -R "$(nfs /tree)" | awk '{print $NF}' | sort)" "$(cd admin/tree; find * | sort)"
        same "$(nfs-ls "$(nfs /many)" | awk '{print $NF}' | sort -n)" "$(seq 5000)"
        same "$(nfs-ls "$(nfs /f@@)" | wc -l)" 2
        noise 9M >sent; exits 1 cat admin/got; nfs-cp sent "$(nfs /got)"; cmp sent admin/got
        annal log admin/got --json | grep '"user":"guest"'
        fails ROFS nfs-cp sent "$(nfs /.@@before/new)"
        same "$(nfs-cat "$(nfs /closed/f)")" secret; annal acl set admin/closed guest none
        fails ACCES nfs-cat "$(nfs /closed/f)"; fails ACCES nfs-cat "$(nfs /.@@before/closed/f)"
        annal audit admin --user guest | grep closed
    "#);
}

#[test]
fn handles_and_commits_outlast_a_kill_and_the_verifier_does_not() {
    let mut team = Team::with_gateways();
    let mut client = Client::new(&team);
    let root = client.mount();
    let create = [&root[..], &counted(b"f"), &words(&[1, 0, 0, 0, 0, 0, 0])];
    let file = client.nfs(8, &create).unwrap()[4..32].to_vec();
    client.1 -= 1;
    assert!(
        client.nfs(8, &create).is_ok(),
        "a call that is sent again has the same answer"
    );
    assert_eq!(client.nfs(8, &create), Err(17));
    let verifier = client.write(&file, 0, "one ");
    assert_eq!(
        [client.write(&file, 4, "two"), client.commit(&file)],
        [verifier; 2]
    );
    team.stop("KILL");
    team.start();
    let mut client = Client::new(&team);
    assert_eq!(client.read(&file).unwrap(), "one two");
    assert_ne!(client.commit(&file), verifier);

    let past = client.look_up(&root, "f@@latest").unwrap();
    assert_eq!(client.read(&past).unwrap(), "one two");
    assert!(client.nfs(1, &[&past]).is_ok());
    team.sh("echo three >admin/f");
    assert_eq!(
        client.nfs(1, &[&past]),
        Err(STALE),
        "the name now means another version"
    );
    assert_eq!(client.look_up(&root, &"f@@".repeat(30_000)), Err(63));
    assert_eq!(client.look_up(&root, "..").unwrap(), root);
    team.sh("rm admin/f");
    assert_eq!(client.read(&file), Err(STALE));
}

#[test]
fn access_follows_the_rules_and_a_listing_outlasts_a_restart() {
    let mut team = Team::with_gateways();
    team.sh("touch admin/{1..300}; annal acl set admin/1 guest r");
    let mut client = Client::new(&team);
    let root = client.mount();
    let may = ["1", "2"].map(|name| {
        let file = client.look_up(&root, name).unwrap();
        *client
            .nfs(4, &[&file, &words(&[0x0d])])
            .unwrap()
            .last()
            .unwrap()
    });
    assert_eq!(may, [0x01, 0x0d]);
    let first = client
        .nfs(16, &[&root, &words(&[0, 0, 0, 0, 2000])])
        .unwrap();
    let rest = [
        &root[..],
        &first[first.len() - 16..][..8],
        &first[88..96],
        &words(&[20_000]),
    ];
    let before = client.nfs(16, &rest).unwrap();
    team.stop("KILL");
    team.start();
    assert!(before.len() > 5000 && Client::new(&team).nfs(16, &rest).unwrap() == before);
}

#[test]
fn writes_become_one_version_when_they_go_quiet() {
    let team = Team::with_gateways();
    team.sh("echo start >admin/f; annal watch admin --json >events 2>&1 & echo $! >watcher");
    team.until("date >admin/ready; grep -q ready events");
    let mut client = Client::new(&team);
    let root = client.mount();
    let file = client.look_up(&root, "f").unwrap();
    for at in 0..3 {
        client.write(&file, at, "x");
    }
    // Asking for the log would itself make the version.
    team.until("grep -q '\"user\":\"guest\"' events");
    team.sh(
        "kill $(cat watcher); same $(annal log admin/f --json | wc -l) 2; same $(cat \
         admin/f@@v2) xxxrt",
    );
}

#[test]
fn mangled_calls_are_answered_and_harm_nothing() {
    let team = Team::with_gateways();
    team.sh(
        "mkdir admin/play; echo data >admin/play/a; ln -s a admin/play/b; echo kept \
         >admin/kept; annal acl set admin/kept guest r",
    );
    let mut client = Client::new(&team);
    let mut random = fastrand::Rng::with_seed(1);
    let root = client.mount();
    let play = client.look_up(&root, "play").unwrap();
    let mut handles = ["a", "b", "a@@", "a@@stat", ".@@all"]
        .map(|name| client.look_up(&play, name).unwrap())
        .to_vec();
    handles.extend([play.clone(), play, client.look_up(&root, "kept").unwrap()]);
    let mut successes = 0;
    for _ in 0..6000 {
        let mut arguments = random.choice(&handles).unwrap().clone();
        for _ in 0..random.usize(..12) {
            arguments.extend(match random.usize(..12) {
                0 => random.choice(&handles).unwrap().clone(),
                1 | 2 => counted(
                    random
                        .choice(["c", "d", "..", "", "c/d", "a@@v1", "\0"])
                        .unwrap()
                        .as_bytes(),
                ),
                3 => words(&[random.choice([u32::MAX, 1 << 31, 4096, 7]).unwrap()]),
                _ => words(&[random.u32(..3) / 2]),
            });
        }
        let at = random.usize(..20 * arguments.len());
        if let Some(byte) = arguments.get_mut(at) {
            *byte = random.u8(..);
        }
        successes += usize::from(
            client
                .call((100_003, random.u32(..24)), &arguments)
                .starts_with(&[0; 4]),
        );
    }
    assert!(successes > 500, "{successes}");
    client.0.write_all(&words(&[u32::MAX])).unwrap();
    assert_eq!(
        client.0.read(&mut [0]).unwrap(),
        0,
        "a call that is too large ends the connection"
    );
    team.sh(r#"same "$(nfs-cat "$(nfs /kept)")" kept; annal check admin"#);
}
