//! Several clients of one server, through delays, cuts, lapsed leases and crashes.

use annal_volume::Authority;
use std::time::Duration;

use annal_client::Remote;
use annal_fs::{
    Errno, FileSystem, Kind, Lock, LockKind, NewNode, NodeId, Open, Rename, Rights, Write,
};
use annal_sim::{Driver, Line, Model, Network, Op, Rng, Script, World, for_seeds};
use annal_volume::TeamChange;

const SECOND: Duration = Duration::from_secs(1);

fn shaky(rng: &Rng) -> Line {
    let delays = [0, 1].map(|_| Duration::from_millis(rng.pick(&[0, 0, 30, 150])));
    Line {
        delays,
        cut_one_in: rng.pick(&[0, 150, 600]),
        ..Line::default()
    }
}

fn assert_nothing_unsent(client: &Driver<Remote>) {
    let report = client.files.report();
    assert_eq!(
        (report.unsent_branches, report.dropped_changes),
        (Vec::new(), 0)
    );
}

/// Whichever client makes an operation, the result is that of one file system on one machine.
#[test]
fn clients_agree_with_the_model() {
    for_seeds(60, |seed| {
        let world = World::new(seed, 1, 1);
        Network::run(&world, |network| {
            let rng = &world.rng;
            let mut model = Model::default();
            let mut current = 0;
            let mut clients: Vec<_> = (0..3).map(|_| network.join(true, shaky(rng))).collect();
            let mut script = if seed % 20 == 0 {
                Script::new(rng).with_large_files()
            } else {
                Script::new(rng)
            };
            network.crash_one_in(rng.pick(&[0, 400, 2000]));
            for _ in 0..200 {
                let op = script.next(&model);
                current = if rng.one_in(6) {
                    rng.below(clients.len())
                } else {
                    current
                };
                let holder = op
                    .handle()
                    .and_then(|handle| clients.iter().position(|client| client.has_handle(handle)));
                let client = &mut clients[holder.unwrap_or(current)];
                assert_eq!(client.apply(&op), model.apply(&op), "{op:?}");
                match rng.below(100) {
                    0..4 => assert_eq!(
                        clients[rng.below(3)].tree(""),
                        Ok(model.tree()),
                        "after {op:?}"
                    ),
                    4..7 => client.files.sync().unwrap(),
                    7..9 => network.pass(SECOND * rng.below(5) as u32),
                    9..30 => network.pass(SECOND / 20),
                    _ => {}
                }
            }
            for client in &mut clients {
                client.close_all();
                client.files.sync().unwrap();
                assert_nothing_unsent(client);
            }
            network.crash();
            network.at_server(|volume, direct| {
                assert_eq!(direct.tree(""), Ok(model.tree()));
                assert!(volume.check(false, &mut |_, _| true).unwrap().is_whole());
            });
        });
    });
}

/// The others see a state that the absent client's files really had, and it keeps all its work on a
/// branch.
#[test]
fn work_under_a_lapsed_lease_goes_to_a_branch() {
    let branches = std::sync::atomic::AtomicU64::new(0);
    for_seeds(60, |seed| {
        let world = World::new(seed, 1, 1);
        Network::run(&world, |network| {
            let rng = &world.rng;
            let line = Line {
                delays: [SECOND / 2, Duration::ZERO],
                ..Line::default()
            };
            let mut laptop = network.join(true, line);
            let mut desk = network.join(true, shaky(rng));
            let mut script = Script::new(rng);
            let mut model = Model::default();
            let mut states = vec![model.tree()];
            for _ in 0..rng.below(60) {
                let op = script.next(&model);
                assert_eq!(laptop.apply(&op), model.apply(&op), "{op:?}");
                if rng.one_in(15) {
                    laptop.files.sync().unwrap();
                    states.clear();
                }
                states.push(model.tree());
            }
            laptop.close_all();
            network.set_line(
                0,
                Line {
                    is_down: true,
                    ..line
                },
            );
            let crash_now_and_then = || rng.one_in(4).then(|| network.crash());
            crash_now_and_then();
            let mut script = Script::new(rng);
            let mut others = Model::learn(&desk).unwrap();
            let seen = others.tree();
            assert!(states.contains(&seen), "{seen:?}");
            for _ in 0..rng.below(30) {
                let op = script.next(&others);
                assert_eq!(desk.apply(&op), others.apply(&op), "{op:?}");
            }
            desk.close_all();
            desk.files.sync().unwrap();
            crash_now_and_then();
            network.set_line(0, shaky(rng));
            let synced = laptop.files.sync();
            let report = laptop.files.report();
            assert_eq!(report.dropped_changes, 0);
            match &report.unsent_branches[..] {
                [] => assert_eq!((synced, seen), (Ok(()), model.tree())),
                [branch] => {
                    assert_eq!(
                        (synced, desk.tree(&format!("/.@@{branch}"))),
                        (Err(Errno::IO), Ok(model.tree()))
                    );
                    branches.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
                }
                several => panic!("{several:?}"),
            }
            assert_eq!(
                [laptop.tree(""), desk.tree("")],
                [Ok(others.tree()), Ok(others.tree())]
            );
            assert_nothing_unsent(&desk);
        });
    });
    assert!(branches.into_inner() > 0 || std::env::var("ANNAL_SEED").is_ok());
}

#[test]
fn appends_are_each_made_once_and_in_order() {
    for_seeds(20, |seed| {
        let world = World::new(seed, 1, 1);
        Network::run(&world, |network| {
            let mut clients: Vec<_> = (0..3)
                .map(|_| network.join(true, shaky(&world.rng)))
                .collect();
            clients[0].save("/log", b"").unwrap();
            let open = |client: &Driver<Remote>| {
                client.at("/log", |log| {
                    client
                        .files
                        .open(&client.caller, log.node, Open { writing: true })
                        .map(|_| log.node)
                })
            };
            let node = clients.iter().map(open).last().unwrap().unwrap();
            network.crash_one_in(500);
            for number in 0..150 {
                // The kernel's idea of where the file ends may be old.
                let client = &clients[world.rng.below(3)];
                let how = Write {
                    appends: true,
                    ..Write::default()
                };
                client
                    .files
                    .write(&client.caller, node, 0, &[number], how)
                    .unwrap();
            }
            assert_eq!(clients[0].read("/log"), Ok((0..150).collect()));
        });
    });
}

#[test]
fn a_lock_outlasts_cuts_and_crashes_but_not_its_holder() {
    for_seeds(20, |seed| {
        let world = World::new(seed, 1, 1);
        Network::run(&world, |network| {
            let [mut holder, rival] = [0, 1].map(|_| network.join(true, shaky(&world.rng)));
            holder
                .apply(&Op::Open {
                    handle: 0,
                    path: "/f".into(),
                    truncate: true,
                })
                .unwrap();
            let node = rival.at("/f", |file| Ok(file.node)).unwrap();
            let lock = Lock {
                owner: 1,
                process: 1,
                is_flock: true,
                first: 0,
                last: 9,
                kind: LockKind::Exclusive,
                pid: 0,
            };
            holder.files.lock(node, lock, false).unwrap();
            network.crash_one_in(300);
            for _ in 0..15 {
                assert_eq!(rival.files.lock(node, lock, true), Err(Errno::AGAIN));
            }
            network.crash_one_in(0);
            network.set_line(
                0,
                Line {
                    is_down: true,
                    ..Line::default()
                },
            );
            network.pass(SECOND * 12);
            assert_eq!(rival.files.lock(node, lock, false), Ok(()));
            // The old holder must not go on as if it had it.
            network.set_line(0, Line::default());
            assert_eq!(
                holder.apply(&Op::Write {
                    handle: 0,
                    offset: 0,
                    bytes: 1,
                    pattern: 1
                }),
                Err(Errno::IO)
            );
        });
    });
}

#[test]
fn a_crash_gives_a_lock_back_only_to_its_last_holder() {
    for_seeds(10, |seed| {
        let world = World::new(seed, 1, 1);
        Network::run(&world, |network| {
            let [mut first, mut second] = [0, 1].map(|_| network.join(true, Line::default()));
            let lock = Lock {
                owner: 1,
                process: 1,
                is_flock: true,
                first: 0,
                last: 9,
                kind: LockKind::Exclusive,
                pid: 0,
            };
            first
                .apply(&Op::Open {
                    handle: 0,
                    path: "/f".into(),
                    truncate: true,
                })
                .unwrap();
            let node = first.at("/f", |file| Ok(file.node)).unwrap();
            first.files.lock(node, lock, false).unwrap();
            // The file itself is not durable yet.
            network.crash();
            second
                .apply(&Op::Open {
                    handle: 0,
                    path: "/f".into(),
                    truncate: false,
                })
                .unwrap();
            assert_eq!(second.files.lock(node, lock, false), Err(Errno::AGAIN));
            network.set_line(
                0,
                Line {
                    is_down: true,
                    ..Line::default()
                },
            );
            while second.files.lock(node, lock, true).is_err() {}
            network.crash();
            network.set_line(0, Line::default());
            let write = Op::Write {
                handle: 0,
                offset: 0,
                bytes: 1,
                pattern: 1,
            };
            assert_eq!(
                [first.apply(&write), second.apply(&write)].map(|done| done.err()),
                [Some(Errno::IO), None]
            );
        });
    });
}

#[test]
fn changes_wait_out_a_server_that_can_only_read() {
    Network::run(&World::new(0, 1, 1), |network| {
        let mut client = network.join(true, Line::default());
        client
            .save("/first", b"")
            .and_then(|()| client.files.sync())
            .unwrap();
        client.save("/f", b"kept").unwrap();
        network.crash_and_only_read();
        network.pass(SECOND * 70);
        network.crash();
        assert_eq!(
            (client.files.sync(), client.read("/f")),
            (Ok(()), Ok(b"kept".to_vec()))
        );
        assert_nothing_unsent(&client);
    });
}

#[test]
fn calls_end_while_the_server_cannot_store_and_nothing_is_lost() {
    Network::run(&World::new(0, 1, 1), |network| {
        let mut client = network.join(true, Line::default());
        client
            .save("/f", b"kept")
            .and_then(|()| client.files.drain())
            .unwrap();
        network.set_stores_away(true);
        network.pass(SECOND * 5);
        assert_eq!(client.read("/f@@v1"), Err(Errno::IO));
        network.set_stores_away(false);
        network.pass(SECOND * 5);
        assert_eq!(
            (client.files.sync(), client.read("/f@@v1")),
            (Ok(()), Ok(b"kept".to_vec()))
        );
    });
}

#[test]
fn an_open_file_without_a_name_outlasts_a_cut_or_gives_an_error() {
    for is_kept in [true, false] {
        Network::run(&World::new(0, 1, 1), |network| {
            let mut client = network.join(true, Line::default());
            client
                .apply(&Op::Open {
                    handle: 0,
                    path: "/f".into(),
                    truncate: true,
                })
                .unwrap();
            let node = client.at("/f", |file| Ok(file.node)).unwrap();
            let write = |client: &Driver<Remote>| {
                client
                    .files
                    .write(&client.caller, node, 0, b"kept", Write::default())
            };
            write(&client)
                .and_then(|()| client.apply(&Op::Unlink("/f".into())))
                .unwrap();
            client.files.sync().unwrap();
            // A client that has given up its exclusive leases is not waited for.
            network.pass(SECOND * if is_kept { 0 } else { 5 });
            network.set_line(
                0,
                Line {
                    is_down: true,
                    ..Line::default()
                },
            );
            if is_kept {
                write(&client).unwrap();
            }
            network.pass(SECOND * 12);
            network.set_line(0, Line::default());
            network.pass(SECOND);
            let mut bytes = [0; 4];
            let read = client.files.read(node, 0, &mut bytes).map(|_| bytes);
            assert_eq!(
                read,
                if is_kept {
                    Ok(*b"kept")
                } else {
                    Err(Errno::IO)
                }
            );
        });
    }
}

/// Frames are damaged in both directions, which fuzzes both ends with messages that nearly make
/// sense.
#[test]
fn a_garbled_client_harms_no_one_else() {
    for_seeds(40, |seed| {
        let world = World::new(seed, 1, 1);
        Network::run(&world, |network| {
            let rng = &world.rng;
            let mut honest = network.join(true, Line::default());
            let mut garbled = network.join(
                false,
                Line {
                    garble_one_in: 8,
                    ..Line::default()
                },
            );
            network.at_server(|_, direct| {
                direct.apply(&Op::Mkdir("/kept".into())).unwrap();
                direct
                    .files
                    .sharing()
                    .set_rule(&direct.caller, b"", "u1", Some(Rights::ALL), false)
                    .unwrap();
                direct
                    .files
                    .sharing()
                    .set_rule(&direct.caller, b"/kept", "u1", Some(Rights::PASS), false)
                    .unwrap();
            });
            let mut script = Script::new(rng);
            let mut model = Model::default();
            for round in 0..100 {
                honest.save("/kept/f", &[round; 300]).unwrap();
                let op = script.next(&model);
                _ = garbled.apply(&op).and_then(|()| model.apply(&op));
                _ = garbled.at(
                    rng.pick(&["/a@@v1", "/.@@all/b", "/a/c", "/kept/f@@prev"]),
                    |found| garbled.files.read(found.node, 0, &mut [0; 9]),
                );
                assert_eq!(honest.read("/kept/f"), Ok(vec![round; 300]));
            }
            honest.files.sync().unwrap();
            network.crash();
            network.at_server(|volume, direct| {
                assert_eq!(
                    (direct.list("/kept"), direct.read("/kept/f")),
                    (Ok(vec!["f".into()]), Ok(vec![99; 300]))
                );
                assert!(volume.check(false, &mut |_, _| true).unwrap().is_whole());
            });
        });
    });
}

/// Makes a file with the calls that the kernel makes for it.
fn make_as_the_kernel_does(client: &Driver<Remote>, folder: NodeId, name: &str) {
    client.files.attributes(folder).unwrap();
    assert!(
        client
            .files
            .lookup(&client.caller, folder, name.as_bytes())
            .unwrap()
            .found
            .is_none()
    );
    let made = client.files.create(
        &client.caller,
        folder,
        Some(name.as_bytes()),
        &NewNode::new(Kind::File, 0o644),
    );
    client.files.release(made.unwrap().node, true);
}

#[test]
fn a_turn_with_a_contended_folder_costs_one_round_trip_however_large_it_is() {
    for (count, entries) in [(2, 0), (8, 0), (2, 1500)] {
        Network::run_with_ample_memory(&World::new(0, 1, 1), |network| {
            network.at_server(|_, direct| {
                direct.apply(&Op::Mkdir("/d".into())).unwrap();
                for number in 0..entries {
                    direct.save(&format!("/d/old-{number}"), b"").unwrap();
                }
            });
            let clients: Vec<_> = (0..count)
                .map(|_| network.join(true, Line::default()))
                .collect();
            let folder = clients[0].at("/d", |folder| Ok(folder.node)).unwrap();
            let round_trips = || {
                clients
                    .iter()
                    .map(|client| client.files.report().round_trips)
                    .sum::<u64>()
            };
            let take_turns = |rounds: std::ops::Range<u64>| {
                for round in rounds {
                    for (number, client) in clients.iter().enumerate() {
                        make_as_the_kernel_does(client, folder, &format!("{number}-{round}"));
                    }
                }
            };
            take_turns(0..2);
            let before = round_trips();
            take_turns(2..12);
            assert_eq!(
                round_trips() - before,
                10 * count,
                "{count} clients and {entries} entries"
            );
            for client in &clients {
                assert_eq!(
                    client.list("/d").unwrap().len() as u64,
                    entries + 12 * count
                );
            }
        });
    }
}

/// A rival wants the folder back at every step, so a change that needed two answers would never be
/// made.
#[test]
fn one_answer_is_enough_for_a_change_to_a_name() {
    for_seeds(10, |seed| {
        Network::run_with_ample_memory(&World::new(seed, 1, 1), |network| {
            let line = Line {
                delays: [SECOND / 30; 2],
                ..Line::default()
            };
            let mut client = network.join(true, line);
            client.save("/a", b"").unwrap();
            network.add_rival(NodeId::ROOT);
            let files = &client.files;
            let caller = &client.caller;
            let root = NodeId::ROOT;
            let file = client.at("/a", |file| Ok(file.node)).unwrap();
            let changes: [&dyn Fn() -> Result<(), Errno>; 5] = [
                &|| {
                    files
                        .make(caller, root, b"b", &NewNode::new(Kind::File, 0o644))
                        .map(drop)
                },
                &|| files.link(caller, file, root, b"c").map(drop),
                &|| files.rename(caller, (root, b"b"), (root, b"a"), Rename::Replace),
                &|| files.unlink(caller, root, b"a"),
                &|| files.lookup(caller, root, b"c").map(drop),
            ];
            for (number, change) in changes.into_iter().enumerate() {
                network.pass(SECOND / 2);
                let before = files.report().round_trips;
                assert_eq!(change(), Ok(()));
                assert_eq!(files.report().round_trips - before, 1, "change {number}");
            }
            assert_eq!(client.list("/"), Ok(vec!["c".into()]));
        });
    });
}

#[test]
fn no_number_of_unsent_branches_makes_a_change_be_dropped() {
    Network::run(&World::new(0, 1, 1), |network| {
        let [mut laptop, mut desk] = [0, 1].map(|_| network.join(true, Line::default()));
        for round in 0..66 {
            laptop
                .save("/f", b"agreed")
                .and_then(|()| laptop.files.sync())
                .unwrap();
            network.set_line(
                0,
                Line {
                    is_down: true,
                    ..Line::default()
                },
            );
            laptop.save("/f", &[round]).unwrap();
            desk.save("/f", b"theirs")
                .and_then(|()| desk.files.sync())
                .unwrap();
            network.set_line(0, Line::default());
            assert_eq!(laptop.files.sync(), Err(Errno::IO));
            let report = laptop.files.report();
            assert_eq!(
                (report.unsent_branches.len(), report.dropped_changes),
                (usize::from(round) + 1, 0)
            );
            let branch = report.unsent_branches.last().unwrap();
            assert_eq!(desk.read(&format!("/.@@{branch}/f")), Ok(vec![round]));
        }
    });
}

#[test]
fn work_is_kept_although_its_author_has_since_lost_the_right_or_the_room() {
    for loses_right in [true, false] {
        Network::run(&World::new(0, 1, 1), |network| {
            let mut laptop = network.join(false, Line::default());
            let allow = |rights| {
                network.at_server(|_, direct| {
                    direct
                        .files
                        .sharing()
                        .set_rule(&direct.caller, b"", "u0", Some(rights), false)
                })
            };
            allow(Rights::ALL).unwrap();
            laptop
                .save("/f", b"old")
                .and_then(|()| laptop.files.sync())
                .unwrap();
            network.set_line(
                0,
                Line {
                    is_down: true,
                    ..Line::default()
                },
            );
            laptop.save("/f", b"an hour of work").unwrap();
            if loses_right {
                allow(Rights::READ | Rights::PASS).unwrap();
            } else {
                let change = TeamChange::SetQuota {
                    user: "u0".into(),
                    bytes: Some(1),
                };
                network
                    .at_server(|volume, direct| volume.team().change_team(&direct.caller, &change))
                    .unwrap();
            }
            network.set_line(0, Line::default());
            assert_eq!(laptop.files.sync(), Err(Errno::IO));
            let report = laptop.files.report();
            assert_eq!(report.dropped_changes, 0);
            let branch = &report.unsent_branches[0];
            network.at_server(|volume, direct| {
                assert_eq!(
                    direct.read(&format!("/.@@{branch}/f")),
                    Ok(b"an hour of work".to_vec())
                );
                assert_eq!(
                    volume
                        .team()
                        .unsent_owner(branch)
                        .and_then(|owner| volume.team().name_of(owner)),
                    Some("u0".into())
                );
            });
        });
    }
}

#[test]
fn two_who_wait_for_each_others_locks_do_not_wait_for_ever() {
    Network::run(&World::new(0, 1, 1), |network| {
        let [mut first, second] = [0, 1].map(|_| network.join(true, Line::default()));
        first.save("/f", b"").unwrap();
        let node = second.at("/f", |file| Ok(file.node)).unwrap();
        let shared = Lock {
            owner: 1,
            process: 1,
            is_flock: true,
            first: 0,
            last: 9,
            kind: LockKind::Shared,
            pid: 0,
        };
        let exclusive = Lock {
            kind: LockKind::Exclusive,
            ..shared
        };
        first.files.lock(node, shared, false).unwrap();
        second.files.lock(node, shared, false).unwrap();
        assert_eq!(first.files.lock(node, exclusive, true), Err(Errno::AGAIN));
        assert_eq!(second.files.lock(node, exclusive, true), Ok(()));
    });
}

#[test]
fn changes_that_find_the_volume_full_wait_without_holding_up_the_mount() {
    Network::run(&World::new(0, 1, 1), |network| {
        let mut laptop = network.join(true, Line::default());
        let set_quota = |bytes| {
            network
                .at_server(|volume, _| {
                    volume
                        .writer()
                        .unwrap()
                        .set_quota(bytes, Authority::Passphrase)
                })
                .unwrap()
        };
        laptop
            .save("/junk", b"old")
            .and_then(|()| laptop.files.sync())
            .unwrap();
        network.set_line(
            0,
            Line {
                is_down: true,
                ..Line::default()
            },
        );
        laptop.save("/f", b"an hour of work").unwrap();
        set_quota(Some(1));
        network.set_line(0, Line::default());
        assert_eq!(laptop.files.sync(), Err(Errno::IO));
        network.pass(5 * SECOND);
        assert!(laptop.files.report().awaits_room);
        assert_eq!(laptop.read("/junk"), Ok(b"old".to_vec()));
        laptop.apply(&Op::Unlink("/junk".into())).unwrap();

        set_quota(None);
        laptop.save("/later", b"new").unwrap();
        network.pass(5 * SECOND);
        let report = laptop.files.report();
        assert_eq!((report.awaits_room, report.dropped_changes), (false, 0));
        assert_eq!(
            laptop.read(&format!("/.@@{}/f", report.unsent_branches[0])),
            Ok(b"an hour of work".to_vec())
        );
    });
}
