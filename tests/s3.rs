//! Stores in S3, against real servers.

mod addresses;
mod front;
mod keys;
mod trouble;

use annal_store::{Cache, Contents, Error, Folder, ProfileFiles, README, Reading, S3, Store};

use crate::support::Scratch;
use crate::support::servers::Server;

/// What the log relies on, of any store.
fn conforms(store: &dyn Store) {
    assert_ne!(store.contents().unwrap(), Contents::Something);
    store.prepare().unwrap();
    assert_eq!(
        [store.get("pack/a").err(), store.delete("pack/a").err()],
        [Some(Error::NotFound), None]
    );
    let object: Vec<u8> = (0..9_000_001u32).map(|at| (at % 251) as u8).collect();
    store.put("pack/a", &[b"replaced"]).unwrap();
    store.put("pack/a", &[&object[..7], &object[7..]]).unwrap();
    assert!(store.get("pack/a").unwrap() == object && store.contents() == Ok(Contents::Something));
    for how in [Reading::Direct, Reading::Cached, Reading::Cached] {
        for (at, expected) in object.chunks(700_000).enumerate() {
            let mut part = vec![0; expected.len()];
            store
                .read_at("pack/a", at as u64 * 700_000, &mut part, how)
                .unwrap();
            assert!(part == expected);
        }
        assert_eq!(
            [8_999_999, 20_000_000].map(|offset| store.read_at("pack/a", offset, &mut [0; 3], how)),
            [Err(Error::Short), Err(Error::Short)]
        );
        assert_eq!(
            store.read_at("pack/b", 0, &mut [0], how),
            Err(Error::NotFound)
        );
    }
    // Of writers that each put and then list, at most one sees no other.
    let alone = std::thread::scope(|scope| {
        let race = |racer| {
            store.put(&format!("fence/{racer}"), &[b"bid"]).unwrap();
            store.list("fence").unwrap().len()
        };
        let racers: Vec<_> = (0..8)
            .map(|racer| scope.spawn(move || race(racer)))
            .collect();
        racers
            .into_iter()
            .map(|racer| racer.join().unwrap())
            .collect::<Vec<_>>()
    });
    assert!(!alone.contains(&0) && alone.iter().filter(|seen| **seen == 1).count() <= 1);
    assert!(alone.contains(&8));
    store.create("fence/f", b"new").unwrap();
    assert_eq!(store.get("fence/f").unwrap(), b"new");
    store.put(README, &[b"on no shelf"]).unwrap();
    assert_eq!(store.get(README).unwrap(), b"on no shelf");
    // More than a page of a listing.
    let names: Vec<String> = (0..1100)
        .map(|number| format!("journal/{number:04}"))
        .collect();
    std::thread::scope(|scope| {
        for part in names.chunks(100) {
            scope.spawn(|| {
                for name in part.iter() {
                    store.put(name, &[b"xy"]).unwrap();
                }
            });
        }
    });
    assert!(
        store
            .list("journal")
            .unwrap()
            .into_iter()
            .map(|listed| (listed.name, listed.bytes))
            .eq(names.iter().map(|name| (name.clone(), 2)))
    );
    assert_eq!(
        store.append("journal/0000", 2, &[b"z"]).is_ok(),
        store.is_local()
    );
    assert_eq!(
        store.get("journal/0000").unwrap().len(),
        2 + usize::from(store.is_local())
    );
    store.delete("pack/a").unwrap();
    assert_eq!(
        [store.exists("pack/a"), store.exists("fence/f")],
        [Ok(false), Ok(true)]
    );
    assert_eq!(
        store.read_at("pack/a", 0, &mut [0], Reading::Cached),
        Err(Error::NotFound)
    );
}

#[test]
fn a_folder_conforms() {
    conforms(&Folder::new(&Scratch::new().path("store")));
}

/// Runs each of these on MinIO, and on Garage, which ignores create-if-absent.
macro_rules! on_each_server {
    ($($test:ident),*) => {$(
        mod $test {
            #[test]
            fn on_minio() {
                super::$test(super::Server::minio);
            }

            #[test]
            fn on_garage() {
                super::$test(super::Server::garage);
            }
        }
    )*};
}

on_each_server!(
    s3_conforms,
    a_volume_in_s3_has_one_writer_and_any_followers,
    a_bucket_holds_a_share_or_a_copy,
    of_writers_that_arrive_together_one_is_let_in
);

type Start = fn(&Scratch) -> Server;

fn s3_conforms(start: Start) {
    let scratch = Scratch::new();
    let server = start(&scratch);
    let profile = format!(
        "[own]\naws_access_key_id={}\naws_secret_access_key={}\n",
        server.key, server.secret
    );
    std::fs::write(scratch.path("credentials"), profile).unwrap();
    let files = ProfileFiles {
        config: None,
        credentials: Some(scratch.path("credentials")),
    };
    let cache = Cache::open(&scratch.path("cache"), 6 << 20, annal_env::Env::system());
    conforms(&*S3::new(
        &format!("s3://bucket/a b/é?profile=own&endpoint={}", server.endpoint),
        files,
        Some(cache),
    ));
}

fn a_volume_in_s3_has_one_writer_and_any_followers(start: Start) {
    let scratch = Scratch::new();
    let _server = start(&scratch);
    scratch.sh(
        "mkdir expected other follower; fill expected 40M; annal mount --create s3://bucket/v \
         mnt; cp -a expected/. mnt; sync mnt",
    );
    scratch.refused("elsewhere annal mount s3://bucket/v other", "has a writer");
    scratch.sh(r#"
        crash mnt; annal mount s3://bucket/v mnt
        ANNAL_STATE_DIR=small annal mount s3://bucket/v follower --read-only --cache 8MiB; diff -r expected follower
        cached=$(bytes small/*/cache); [ $cached -le $((9 << 20)) ]; [ $cached -gt 0 ]
        rot small/*/cache/*; cmp <(dd if=follower/big iflag=direct bs=1M status=none) expected/big
        old=$(pid mnt); kill -STOP $old; elsewhere annal mount s3://bucket/v other --take-over; echo new >other/f; sync other/f; kill -CONT $old
        fails error bash -c 'echo stale >mnt/f; sync mnt/f'; same "$(health mnt)" read-only; fails "were not stored" annal unmount mnt; exits 32 mountpoint -q mnt"#);
    scratch.until("same \"$(cat follower/f)\" new");
    scratch.sh("annal unmount follower; annal unmount other; elsewhere annal check s3://bucket/v");
}

#[test]
fn each_fault_names_the_store_and_the_cause() {
    let scratch = Scratch::new();
    let server = Server::minio(&scratch);
    for (command, cause) in [
        (
            "AWS_SECRET_ACCESS_KEY=wrong annal init s3://bucket/v",
            "s3://bucket/v: the server refuses the credentials",
        ),
        (
            "HOME=$TOP AWS_ACCESS_KEY_ID= annal init s3://bucket/v",
            "s3://bucket/v: there are no usable credentials",
        ),
        (
            "annal init disk s3://absent/v",
            "s3://absent/v: the bucket does not exist",
        ),
        (
            "annal status s3://bucket/nothing",
            "s3://bucket/nothing is empty",
        ),
        (
            "annal init 's3://bucket/v?colour=red'",
            "colour=red is not one of",
        ),
        (
            "annal init s3://bucket/v s3://bucket/v/inner",
            "one is inside the other",
        ),
    ] {
        scratch.refused(command, cause);
    }
    let profile = format!(
        "[far]\r\naws_access_key_id = {}\r\naws_secret_access_key={}\r\nendpoint_url = {}\r\n",
        server.key, server.secret, server.endpoint
    );
    std::fs::write(scratch.path("credentials"), profile).unwrap();
    scratch.sh(
        "[ ! -e disk ]; AWS_SECRET_ACCESS_KEY=wrong AWS_SHARED_CREDENTIALS_FILE=credentials \
         annal init 's3://bucket/v?profile=far'",
    );
}

fn a_bucket_holds_a_share_or_a_copy(start: Start) {
    let scratch = Scratch::new();
    let _server = start(&scratch);
    scratch.sh("annal mount --create store mnt; fill mnt; annal store add mnt s3://bucket/share --need 1; annal store add mnt s3://bucket/copy --copy
        echo later >mnt/later; sums mnt >expected; annal unmount mnt; rm -r store
        for bucket in share copy; do elsewhere annal mount s3://bucket/$bucket mnt --read-only; sums mnt | cmp - expected; annal unmount mnt; done");
}

fn of_writers_that_arrive_together_one_is_let_in(start: Start) {
    let scratch = Scratch::new();
    let _server = start(&scratch);
    scratch.sh(r#"
        annal init s3://bucket/v; mkdir a b c
        for side in a b c; do elsewhere annal mount s3://bucket/v $side 2>$side.said & done; wait
        same "$(findmnt -rno TARGET | grep -c "^$TOP/") $(cat ?.said | grep -c 'has a writer')" '1 2'
        for side in a b c; do if mountpoint -q $side; then touch $side/f; annal unmount $side; fi; done
        same "$(annal --volume s3://bucket/v ls /)" f; annal gc s3://bucket/v; annal check s3://bucket/v"#);
}

#[test]
fn while_the_only_store_hangs_the_mount_answers_and_then_recovers() {
    let scratch = Scratch::new();
    let _server = Server::minio(&scratch);
    scratch.sh(r#"
        annal mount --create s3://bucket/v mnt; noise 30M | tee expected >mnt/big; annal unmount mnt; annal mount s3://bucket/v mnt; ls -l mnt
        kill -STOP $SERVER; trap 'kill -CONT $SERVER' EXIT
        for i in $(seq 20); do timeout 2 dd if=mnt/big of=/dev/null iflag=direct bs=1M skip=$i count=1 status=none & readers+=" $!"; done
        sleep 1; echo meanwhile >mnt/new; df mnt; annal status mnt; exits 124 timeout 1 sync mnt/new
        # One that lives on must get the outcome of its own sync.
        timeout 1 perl -MIO::Handle -e '$SIG{TERM} = sub {}; open F, "mnt/new"; F->sync or kill KILL, $$' & survivor=$!
        for reader in $readers; do exits 124 wait $reader; done; sleep 1.5; kill -0 $survivor
        annal status mnt --json | grep '"errors":0' # So they did not merely time out.
        kill -CONT $SERVER; exits 124 wait $survivor; sync mnt/new; cmp mnt/big expected; annal unmount mnt; elsewhere annal --volume s3://bucket/v log new"#);
}

#[test]
fn work_goes_on_while_one_of_three_hangs() {
    let scratch = Scratch::new();
    let _server = Server::minio(&scratch);
    scratch.sh(r#"
        mkdir mnt expected; annal init a b s3://bucket/c; annal mount a mnt; for i in $(seq 8); do noise 5M | tee expected/$i >mnt/$i; sync mnt; done
        annal unmount mnt; annal mount a mnt --on-health 'echo "$ANNAL_HEALTH $ANNAL_PROBLEM" >>$TOP/told'
        kill -STOP $SERVER; trap 'kill -CONT $SERVER' EXIT
        diff -r expected mnt; noise 6M | tee expected/new >mnt/new; sync mnt/new
        until grep -qs '^degraded store s3://bucket/c' told; do sleep 0.2; done"#);
    scratch.until("same \"$(tail -1 told)\" 'ok '");
    scratch.sh(
        "annal unmount mnt; rm -r a; elsewhere annal mount b mnt; diff -r expected mnt; annal \
         unmount mnt",
    );
}
