//! Every target on seeded input. Each test also shows that its target reaches what it is for.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use annal_fuzz::{gateways, given, stored, wire};
use annal_sim::{Rng, for_seeds, garble};
use annal_wire::{ToClient, ToServer, encode};

fn is_noticed(trials: u64, target: fn(&Rng) -> bool) {
    let noticed = AtomicU64::new(0);
    for_seeds(trials, |seed| {
        noticed.fetch_add(target(&Rng::new(seed)).into(), Relaxed);
    });
    assert!(noticed.into_inner() > 0 || std::env::var("ANNAL_SEED").is_ok());
}

#[test]
fn stored_objects() {
    is_noticed(60, stored::objects);
}

#[test]
fn stored_labels() {
    is_noticed(60, stored::labels);
}

#[test]
fn stored_frames() {
    is_noticed(60, stored::frames);
}

#[test]
fn stored_manifests() {
    is_noticed(60, stored::manifests);
}

#[test]
fn stored_journal() {
    is_noticed(150, stored::journal);
}

/// `is_good` must hold for the input as it is, and the target must survive it garbled.
fn near(input: &[u8], is_good: impl Fn(&[u8]) -> bool + Sync) {
    assert!(is_good(input));
    for_seeds(40, |seed| {
        let mut input = input.to_vec();
        garble(&Rng::new(seed), &mut input);
        is_good(&input);
    });
}

fn part(bytes: &[u8]) -> Vec<u8> {
    [&[bytes.len() as u8], bytes].concat()
}

fn has(answers: Vec<u8>, wanted: &[u8]) -> bool {
    answers.windows(wanted.len()).any(|bytes| bytes == wanted)
}

#[test]
fn frames_on_the_wire() {
    near(&part(&encode(&ToServer::Ping(1))), wire::to_server);
    near(&part(&encode(&ToClient::Durable(Ok(0)))), wire::to_client);
}

#[test]
fn requests_to_the_gateways() {
    let size = 5000u64;
    near(&part(b"\x03\0\0\0\x01f\0\0\0"), |input| {
        has(gateways::nfs(input), &size.to_be_bytes())
    });
    let walk = part(b"\x6e\0\0\0\0\x01\0\0\0\x01\0\x01\0f");
    let walk_and_stat = [walk, part(b"\x18\x01\0\0\0\xff\x07\0\0\0\0\0\0")].concat();
    near(&walk_and_stat, |input| {
        has(gateways::ninep(input), &size.to_le_bytes())
    });
    near(b"\0\x09f\nbytes=1-2", |input| {
        has(gateways::http(input), b"bytes 1-2/5000")
    });
}

#[test]
fn what_commands_are_given() {
    let mut header = [0; 512];
    header[0] = b'f';
    for field_end in [106, 114, 122, 134, 146] {
        header[field_end - 6..=field_end].fill(b'0');
    }
    header[124..135].fill(b'0');
    header[136..147].fill(b'0');
    header[155] = b' ';
    near(&header, |input| given::tar(input) == 1);
    near(br#""Hello""#, given::requests);
    near(b"all:2d,hourly:1w", given::words);
    near(b"\x04colou?r\ncolar", given::patterns);
}
