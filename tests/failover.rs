//! Servers and members of etcd are killed, paused and cut off, while clients append, rename and
//! sync.
//!
//! `ANNAL_SEED` picks the faults, and `FAULT_MINUTES` has them go on after each kind has had its
//! turn.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::support::cluster::Cluster;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    KillAndWipe,
    Pause,
    CutFromEtcd,
    CutFromAll,
    Terminate,
    Move,
    KillMember,
    PauseMember,
    CutMember,
    LoseQuorum,
    KillWithMember,
}

const FAULTS: [Fault; 12] = {
    use Fault::*;
    [
        Kill,
        KillAndWipe,
        Pause,
        CutFromEtcd,
        CutFromAll,
        Terminate,
        Move,
        KillMember,
        PauseMember,
        CutMember,
        LoseQuorum,
        KillWithMember,
    ]
};

/// Each is a volume and a user. Two share a log, so their leases cross. The third has its own, and
/// writes behind.
const CLIENTS: [(&str, &str); 3] = [("team", "a"), ("team", "b"), ("solo", "a")];

#[derive(Default)]
struct Shared {
    /// Orders the beginnings and acknowledgements of all clients.
    clock: AtomicUsize,
    synced: [AtomicUsize; CLIENTS.len()],
    is_over: AtomicBool,
}

/// Returns, for each step, when it began and when it had been synced. A rename that came twice
/// would find no source.
fn work(
    shared: &Shared,
    client: usize,
    root: &std::path::Path,
) -> std::io::Result<Vec<(usize, usize)>> {
    let mut rng = fastrand::Rng::with_seed(client as u64);
    let mut steps = Vec::new();
    let baton = |step: usize| -> PathBuf { root.join(format!("baton-{client}-{step}")) };
    let mut log = File::options()
        .append(true)
        .create(true)
        .open(root.join("log"))?;
    File::create(baton(0))?;
    while !shared.is_over.load(SeqCst) {
        let began = shared.clock.fetch_add(1, SeqCst);
        let batch = steps.len()..steps.len() + rng.usize(1..5);
        for step in batch.clone() {
            log.write_all(format!("{client} {step}\n").as_bytes())?;
            std::fs::rename(baton(step), baton(step + 1))?;
        }
        log.sync_all()?;
        steps.resize(batch.end, (began, shared.clock.fetch_add(1, SeqCst)));
        shared.synced[client].store(steps.len(), SeqCst);
        std::thread::sleep(Duration::from_millis(rng.u64(..20)));
    }
    Ok(steps)
}

fn await_progress<T: std::fmt::Debug>(
    shared: &Shared,
    workers: &mut Vec<JoinHandle<std::io::Result<T>>>,
) {
    let before = shared.synced.each_ref().map(|count| count.load(SeqCst));
    let began = Instant::now();
    while shared
        .synced
        .iter()
        .zip(before)
        .any(|(count, before)| count.load(SeqCst) < before + 10)
    {
        if let Some(client) = workers.iter().position(JoinHandle::is_finished) {
            panic!(
                "client {client} failed: {:?}",
                workers.remove(client).join().unwrap().map(drop)
            );
        }
        assert!(
            began.elapsed() < Duration::from_secs(110),
            "no progress from {before:?}: {:?}",
            shared.synced
        );
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// `meanwhile` is given whether the others can do without what has failed.
fn inflict(
    cluster: &mut Cluster,
    fault: Fault,
    (server, member): (usize, usize),
    mut meanwhile: impl FnMut(bool),
) {
    let other = (member + 1) % 3;
    match fault {
        Fault::Kill | Fault::KillAndWipe | Fault::Terminate => {
            let is_polite = matches!(fault, Fault::Terminate);
            assert_eq!(
                cluster.servers[server].stop(if is_polite { "TERM" } else { "KILL" }),
                is_polite
            );
            meanwhile(true);
            if matches!(fault, Fault::KillAndWipe) {
                cluster.sh(&format!("rm -rf n{server}-state"));
            }
            cluster.servers[server].restart();
        }
        Fault::Pause | Fault::PauseMember => {
            let part = if matches!(fault, Fault::Pause) {
                &cluster.servers[server]
            } else {
                &cluster.members[member]
            };
            part.signal("STOP");
            meanwhile(true);
            part.signal("CONT");
        }
        Fault::CutFromEtcd | Fault::CutFromAll | Fault::CutMember => {
            let part = if matches!(fault, Fault::CutMember) {
                &cluster.members[member]
            } else {
                &cluster.servers[server]
            };
            cluster.links.cut(&part.etcd_links);
            if matches!(fault, Fault::CutFromAll) {
                cluster.links.cut(&part.other_links);
            }
            meanwhile(true);
            cluster.links.mend();
        }
        Fault::Move => _ = cluster.sh(&format!(
            "for volume in team solo; do cluster move $volume n{member}; cluster move $volume; done"
        )),
        Fault::KillMember | Fault::KillWithMember | Fault::LoseQuorum => {
            cluster.members[member].stop("KILL");
            let second = match fault {
                Fault::KillMember => None,
                Fault::KillWithMember => Some(&mut cluster.servers[server]),
                _ => Some(&mut cluster.members[other]),
            };
            let second = second.map(|part| (part.stop("KILL"), part).1);
            meanwhile(!matches!(fault, Fault::LoseQuorum));
            if let Some(part) = second {
                part.restart();
            }
            cluster.members[member].restart();
        }
    }
}

#[test]
fn no_acknowledged_operation_is_lost_repeated_or_reordered() {
    let number =
        |name| std::env::var(name).map_or(0, |text| text.parse::<u64>().expect("a number"));
    let mut rng = fastrand::Rng::with_seed(number("ANNAL_SEED"));
    let mut cluster = Cluster::new(3, "");
    let shared = Arc::new(Shared::default());
    let mut workers = Vec::new();
    cluster.sh("offer solo");
    for (client, (volume, user)) in CLIENTS.into_iter().enumerate() {
        cluster.sh(&format!(
            "mkdir m{client}; as {user} annal mount annal://$N{client}/{volume} m{client} \
             --server-key $(annal identity)"
        ));
        let shared = shared.clone();
        let root = cluster.path(format!("m{client}"));
        workers.push(std::thread::spawn(move || work(&shared, client, &root)));
    }

    let mut faults = FAULTS;
    let began = Instant::now();
    let mut count = 0;
    rng.shuffle(&mut faults);
    await_progress(&shared, &mut workers);
    while count < FAULTS.len() || began.elapsed().as_secs() < 60 * number("FAULT_MINUTES") {
        let fault = faults
            .get(count)
            .copied()
            .unwrap_or_else(|| FAULTS[rng.usize(..FAULTS.len())]);
        let role = if count >= FAULTS.len() && rng.u8(..4) == 0 {
            "standby"
        } else {
            "node"
        };
        let server = cluster.server_with(CLIENTS[rng.usize(..CLIENTS.len())].0, role);
        // A fault that ends about when a lease does is the hardest. Else it lasts until the clients
        // work without it.
        let member = rng.usize(..3);
        let span = (count >= FAULTS.len() && rng.bool()).then(|| rng.u64(..12_000));
        eprintln!(
            "{:.1?}: {fault:?}, n{server} or e{member}, for {span:?} ms; synced {:?}",
            began.elapsed(),
            shared.synced
        );
        inflict(
            &mut cluster,
            fault,
            (server, member),
            |can_work| match span {
                None if can_work => {
                    let is_felt_late = matches!(
                        fault,
                        Fault::CutFromEtcd
                            | Fault::KillMember
                            | Fault::PauseMember
                            | Fault::CutMember
                    );
                    std::thread::sleep(Duration::from_secs(if is_felt_late { 6 } else { 0 }));
                    await_progress(&shared, &mut workers);
                }
                span => std::thread::sleep(Duration::from_millis(span.unwrap_or(8000))),
            },
        );
        cluster.await_servers();
        await_progress(&shared, &mut workers);
        count += 1;
    }
    shared.is_over.store(true, SeqCst);
    let steps: Vec<_> = workers
        .into_iter()
        .map(|worker| worker.join().unwrap().unwrap())
        .collect();
    eprintln!(
        "{count} faults in {:.0?}; synced {:?}",
        began.elapsed(),
        shared.synced
    );

    // Nothing is closed in good order, so this is what the syncs have left in the store.
    for server in cluster.servers.iter_mut() {
        server.stop("KILL");
    }
    cluster.sh("for point in m0 m1 m2; do crash $point; done");
    for volume in ["team", "solo"] {
        cluster.sh(&format!(
            "annal branch list s3://bucket/{volume} | exits 1 grep unsent; elsewhere annal check s3://bucket/{volume}
            mkdir {volume}; elsewhere annal --volume s3://bucket/{volume} export / | tar -xC {volume}"
        ));
        let mut found = BTreeMap::<usize, usize>::new();
        let mut latest_start = 0;
        for line in std::fs::read_to_string(cluster.path(volume).join("log"))
            .unwrap()
            .lines()
        {
            let (client, step) = line.split_once(' ').unwrap();
            let client = client.parse().unwrap();
            let next = found.entry(client).or_default();
            assert_eq!(step, next.to_string(), "of client {client}");
            let (began, synced) = steps[client][*next];
            assert!(
                latest_start < synced,
                "{line} follows a line that was begun after it had been synced"
            );
            *next += 1;
            latest_start = latest_start.max(began);
        }
        let own = (0..CLIENTS.len()).filter(|client| CLIENTS[*client].0 == volume);
        assert_eq!(
            found,
            own.map(|client| (client, steps[client].len())).collect()
        );
        let batons: Vec<_> = found
            .iter()
            .map(|(client, count)| format!("baton-{client}-{count}\n"))
            .collect();
        assert_eq!(cluster.sh(&format!("ls {volume}")), batons.concat() + "log");
    }
}
