//! 9P, with diod's tools and with messages that are put together here.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::support::team::Team;

struct Client(TcpStream);

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_le_bytes(), text.as_bytes()].concat()
}

impl Client {
    /// Fid 0 is the root.
    fn new(team: &Team) -> Self {
        let mut client = Self(TcpStream::connect(&team.gateways[1]).unwrap());
        client
            .call(100, &[&words(&[8192]), &text("9P2000.L")])
            .unwrap();
        client
            .call(
                104,
                &[
                    &words(&[0, u32::MAX]),
                    &text(""),
                    &text("team"),
                    &words(&[0]),
                ],
            )
            .unwrap();
        client
    }

    fn call(&mut self, kind: u8, fields: &[&[u8]]) -> Result<Vec<u8>, u32> {
        let fields = fields.concat();
        self.0
            .write_all(
                &[
                    &words(&[7 + fields.len() as u32])[..],
                    &[kind, 1, 0],
                    &fields,
                ]
                .concat(),
            )
            .unwrap();
        let mut header = [0; 7];
        self.0.read_exact(&mut header).unwrap();
        let mut reply = vec![0; u32::from_le_bytes(*header.first_chunk().unwrap()) as usize - 7];
        self.0.read_exact(&mut reply).unwrap();
        if header[4] == kind + 1 {
            Ok(reply)
        } else {
            Err(u32::from_le_bytes(reply.try_into().unwrap()))
        }
    }

    fn walk(&mut self, fid: u32, names: &[&str]) -> Result<Vec<u8>, u32> {
        self.call(
            110,
            &[
                &words(&[0, fid]),
                &[names.len() as u8, 0],
                &names.iter().flat_map(|name| text(name)).collect::<Vec<_>>(),
            ],
        )
    }
}

#[test]
fn diods_tools_read_the_present_and_the_past() {
    Team::with_gateways().sh(r#"
        fill admin/tree; mkdir admin/closed; echo secret >admin/closed/f; annal acl set admin/closed guest none
        echo one >admin/f; annal snapshot create admin before; echo two >admin/f
        nine() { "diod$1" -s "$NINEP" -a team "${@:2}"; }
        same "$(nine cat f f@@prev .@@before/f ../../f | xargs)" 'two one one two'
        nine cat tree/big | cmp - admin/tree/big
        same "$(nine ls tree | grep -v '^\.' | sort)" "$(ls admin/tree | sort)"
        nine ls -l .@@before | grep -E '^-rw-r--r--.* 4 .* f$'
        fails 'denied\|no such' nine cat closed/f; fails 'denied\|no such' nine cat .@@before/closed/f; fails denied nine ls closed
        fails 'no such' diodls -s "$NINEP" -a other /
    "#);
}

#[test]
fn a_save_is_a_version_and_a_lock_holds_against_mounts_until_its_client_goes() {
    let team = Team::with_gateways();
    team.sh("echo one >admin/f; sqlite3 admin/db 'create table t(x)'");
    let mut client = Client::new(&team);
    client
        .walk(1, &["f"])
        .and_then(|_| client.call(12, &[&words(&[1, 0o1001])]))
        .unwrap();
    for (offset, part) in [(0, b"tw"), (2, b"o\n")] {
        assert_eq!(
            client.call(118, &[&words(&[1, offset, 0, 2]), part]),
            Ok(words(&[2]))
        );
    }
    client.call(120, &[&words(&[1])]).unwrap();
    team.sh("same \"$(cat admin/f@@/* | xargs)\" 'one two'");
    assert_eq!(
        client
            .walk(1, &["f@@v1"])
            .and_then(|_| client.call(12, &[&words(&[1, 1])])),
        Err(30)
    );

    client
        .walk(2, &["db"])
        .and_then(|_| client.call(12, &[&words(&[2, 2])]))
        .unwrap();
    let lock = [
        &words(&[2])[..],
        &[1],
        &words(&[0, 0, 0, 0, 0, 77]),
        &text("vm"),
    ]
    .concat();
    assert_eq!(client.call(52, &[&lock]), Ok(vec![0]));
    let mut other = Client::new(&team);
    assert_eq!(
        other
            .walk(2, &["db"])
            .and_then(|_| other.call(52, &[&lock])),
        Ok(vec![1])
    );
    let question = [
        &words(&[2])[..],
        &[2],
        &words(&[0, 0, 0, 0, 78]),
        &text("vm"),
    ]
    .concat();
    assert_eq!(
        other.call(54, &[&question]).unwrap()[0],
        1,
        "Linux asks with the kind that is no lock"
    );
    team.sh("fails locked sqlite3 admin/db 'insert into t values (1)'");
    drop(client);
    team.until("sqlite3 admin/db 'insert into t values (1)'");
}

#[test]
fn a_synchronous_write_survives_a_kill() {
    let mut team = Team::with_gateways();
    let mut client = Client::new(&team);
    client
        .walk(1, &[])
        .and_then(|_| {
            client.call(
                14,
                &[&words(&[1]), &text("f"), &words(&[0o10001, 0o644, 0])],
            )
        })
        .unwrap();
    client.call(118, &[&words(&[1, 0, 0, 4]), b"kept"]).unwrap();
    team.stop("KILL");
    team.start();
    assert_eq!(team.sh("cat admin/f"), "kept");
}

#[test]
fn creating_a_file_that_exists_opens_it_unless_that_is_exclusive() {
    let team = Team::with_gateways();
    team.sh("echo one >admin/f; sync admin/f");
    let mut client = Client::new(&team);
    client.walk(1, &[]).unwrap();
    let mut create =
        |flags| client.call(14, &[&words(&[1]), &text("f"), &words(&[flags, 0o644, 0])]);
    assert_eq!(create(0o2201), Err(17));
    create(0o2001).unwrap();
    client
        .call(118, &[&words(&[1, 0, 0, 4]), b"two\n"])
        .unwrap();
    drop(client);
    team.until(r#"[ "$(xargs <admin/f)" = "one two" ]"#);
}

#[test]
fn mangled_messages_are_answered_and_harm_nothing() {
    let team = Team::with_gateways();
    team.sh(
        "mkdir admin/d; echo data >admin/a; ln -s a admin/b; echo kept >admin/kept; annal acl \
         set admin/kept guest r",
    );
    let mut client = Client::new(&team);
    let mut random = fastrand::Rng::with_seed(1);
    let mut successes = 0;
    let names = [
        "a", "b", "c", "d", "kept", "..", "", "c/d", "a@@v1", "a@@", "a@@stat", "user.x", "\0",
    ];
    for _ in 0..10_000 {
        let fid = random.u32(1..4);
        let kind = random
            .choice([
                8, 12, 12, 14, 16, 18, 20, 22, 24, 26, 30, 32, 40, 52, 54, 70, 72, 74, 76, 110,
                116, 118, 120, 120, 122, 3,
            ])
            .unwrap();
        let _it_may_be_taken = client.walk(fid, &[random.choice(names).unwrap()]);
        let mut fields = words(&[fid]);
        for _ in 0..random.usize(..16) {
            fields.extend(match random.usize(..8) {
                0 | 1 => text(random.choice(names).unwrap()),
                2 => words(&[random.choice([u32::MAX, 1 << 31, 4096, 0o100644]).unwrap()]),
                _ => words(&[random.u32(..4) * random.u32(..2)]),
            });
        }
        successes += usize::from(client.call(kind, &[&fields]).is_ok());
    }
    assert!(successes > 500, "{successes}");
    client.0.write_all(&[255; 7]).unwrap();
    assert_eq!(
        client.0.read(&mut [0]).unwrap(),
        0,
        "a message that is too large ends the connection"
    );
    team.sh(r#"same "$(diodcat -s "$NINEP" -a team kept)" kept; annal check admin"#);
}
