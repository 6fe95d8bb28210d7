//! Laptops with pinned folders, through cuts, power cuts and crashes of their server.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use annal_fs::{Caller, FileSystem, Kind, Rename, Rights};
use annal_replica::{Access, Edit, Host, Link, Pull, Pulled, Replica, Reply, Request};
use annal_sim::{Driver, Op, Process, Rng, World, for_seeds};
use annal_volume::{Error, Forgetting, Ino, Principal, Result, TeamChange};

const DAY: Duration = Duration::from_secs(24 * 3600);
const NAMES: [&str; 3] = ["ann", "bo", "cy"];

fn root() -> Caller {
    Caller::new(0, 0, Vec::new())
}

struct Server {
    world: World,
    process: Process,
    /// Every mark that a file has had at some moment.
    marks: BTreeSet<String>,
}

struct Laptop {
    name: &'static str,
    world: World,
    process: Process,
    replica: Replica,
    roots: BTreeSet<Ino>,
    /// The bytes of content that it has sent, and been sent.
    traffic: [usize; 2],
}

/// Each request is answered as it is sent.
struct Wire<'a> {
    server: &'a mut Server,
    host: Host,
    principal: Principal,
    replies: VecDeque<Reply>,
    /// How many more messages get through.
    lasts: usize,
    traffic: &'a mut [usize; 2],
    /// Called while a reply is on its way.
    meanwhile: &'a mut dyn FnMut(),
}

fn data_bytes(edits: &[Edit]) -> usize {
    let bytes = edits.iter().map(|edit| match edit {
        Edit::Data { bytes, .. } => bytes.len(),
        _ => 0,
    });
    bytes.sum()
}

impl Link for Wire<'_> {
    fn send(&mut self, request: Request) -> Result<()> {
        self.lasts = self.lasts.checked_sub(1).ok_or(Error::Stopped)?;
        if let Request::Edits(edits) = &request {
            self.traffic[0] += data_bytes(edits);
        }
        let request = annal_wire::decode(&annal_wire::encode(&request)).unwrap();
        self.host.hear(&self.principal, request, &mut |reply| {
            self.replies.push_back(reply);
            true
        });
        if self.server.process.life.is_dead() {
            return Err(Error::Stopped);
        } else if let Some(Reply::Stored { .. }) = self.replies.back() {
            self.server.note_marks();
        }
        Ok(())
    }

    fn receive(&mut self, waits: bool) -> Result<Option<Reply>> {
        if !waits {
            return Ok(None);
        }
        self.lasts = self.lasts.checked_sub(1).ok_or(Error::Stopped)?;
        (self.meanwhile)();
        let reply = self.replies.pop_front().expect("it would wait for ever");
        if let Reply::Edits(edits) = &reply {
            self.traffic[1] += data_bytes(edits);
        }
        Ok(Some(reply))
    }
}

impl Server {
    /// `ann` is an admin.
    fn new(seed: u64) -> Self {
        let world = World::new(seed, 1, 1);
        let mut process = world.mount();
        process.driver.apply(&Op::Mkdir("/p".into())).unwrap();
        for (at, name) in NAMES.into_iter().enumerate() {
            let user = TeamChange::AddUser {
                name: name.into(),
                key: [at as u8 + 1; 32],
                is_admin: at == 0,
            };
            process.volume.team().change_team(&root(), &user).unwrap();
        }
        let server = Self {
            world,
            process,
            marks: BTreeSet::new(),
        };
        server.allow("", "others", "rwxo");
        server
    }

    fn allow(&self, path: &str, who: &str, rights: &str) {
        let rights: Rights = rights.parse().unwrap();
        let files = &self.process.driver.files;
        files
            .sharing()
            .set_rule(&root(), path.as_bytes(), who, Some(rights), false)
            .unwrap();
    }

    fn save(&mut self, path: &str, bytes: impl AsRef<[u8]>) {
        self.process.driver.save(path, bytes.as_ref()).unwrap();
    }

    fn read(&self, path: &str) -> String {
        String::from_utf8(self.process.driver.read(path).unwrap()).unwrap()
    }

    fn note_marks(&mut self) {
        let driver = &self.process.driver;
        // It may die while it is looked at, and is then looked at again.
        for (path, _) in paths(driver, "/p")
            .into_iter()
            .filter(|(_, kind)| *kind == Kind::File)
        {
            let content = driver.read(&path).unwrap_or_default();
            let marks = content
                .split(|byte| *byte == b'\n')
                .filter(|line| line.starts_with(b"mark "));
            self.marks
                .extend(marks.map(|line| String::from_utf8_lossy(line).into_owned()));
        }
    }

    fn restart(&mut self, cuts_power: bool) {
        self.process.life.kill();
        if cuts_power {
            self.world.cut_power();
        }
        self.process = self.world.mount();
        self.note_marks();
    }

    fn pass_days(&self, days: u32) {
        for _ in 0..days * 2 {
            self.world.advance(DAY / 2);
            self.process.volume.tick();
        }
        self.process
            .volume
            .writer()
            .unwrap()
            .collect(&mut |_, _| {})
            .unwrap();
    }
}

impl Laptop {
    fn new(seed: u64, name: &'static str, server: &mut Server, pinned: &str) -> Self {
        let world = World::new(seed, 1, 1);
        let process = world.mount();
        let mut laptop = Self {
            name,
            replica: process.volume.writer().unwrap().as_replica().unwrap(),
            roots: BTreeSet::from([server
                .process
                .driver
                .at(pinned, |found| Ok(Ino(found.node.0)))
                .unwrap()]),
            world,
            process,
            traffic: [0; 2],
        };
        assert_eq!(laptop.sync(server), Ok(Pulled::Current));
        laptop
    }

    fn sync(&mut self, server: &mut Server) -> Result<Pulled> {
        self.sync_with(server, usize::MAX, &mut |_| {})
    }

    fn sync_with(
        &mut self,
        server: &mut Server,
        lasts: usize,
        meanwhile: &mut dyn FnMut(&mut Driver),
    ) -> Result<Pulled> {
        let driver = &mut self.process.driver;
        let mut wire = Wire {
            host: server.process.volume.writer()?.host_replica(),
            principal: server.process.volume.team().principal_of(Some(self.name))?,
            server,
            replies: VecDeque::new(),
            lasts,
            traffic: &mut self.traffic,
            meanwhile: &mut || {
                if !driver.files.is_gated() {
                    meanwhile(driver);
                }
            },
        };
        let pull = Pull {
            roots: self.roots.clone(),
            is_afresh: false,
            has_staged: false,
            awaits_others: false,
        };
        self.replica.begin(&mut wire)?;
        self.replica.pull(&mut wire, &pull, &|_| Ok(None))
    }

    fn restart(&mut self, cuts_power: bool) {
        self.process.life.kill();
        if cuts_power {
            self.world.cut_power();
        }
        self.process = self.world.mount();
        self.replica = self.process.volume.writer().unwrap().as_replica().unwrap();
    }

    fn save(&mut self, path: &str, bytes: impl AsRef<[u8]>) {
        self.process.driver.save(path, bytes.as_ref()).unwrap();
    }

    fn apply(&mut self, op: Op) {
        self.process.driver.apply(&op).unwrap();
    }

    fn access(&self, path: &str) -> Access {
        self.process
            .driver
            .at(path, |found| Ok(Access::of_group(found.gid)))
            .unwrap()
    }

    #[track_caller]
    fn is_refused(&mut self, server: &mut Server, because: &str) {
        let before = self.process.driver.tree("").unwrap();
        let refusal = self.sync(server).unwrap_err().to_string();
        assert!(refusal.contains(because), "{refusal}");
        assert_eq!(self.process.driver.tree("").unwrap(), before);
    }
}

fn paths(driver: &Driver, top: &str) -> Vec<(String, Kind)> {
    let mut found = vec![(top.to_owned(), Kind::Folder)];
    let mut next = 0;
    while let Some((path, kind)) = found.get(next).cloned() {
        for name in driver
            .list(&path)
            .into_iter()
            .flatten()
            .filter(|_| kind == Kind::Folder)
        {
            let path = format!("{path}/{name}");
            found.extend(driver.at(&path, |inside| Ok((path.clone(), inside.kind))));
        }
        next += 1;
    }
    found
}

/// Does something below a folder. If that is a save, it returns the mark that this has.
fn work(rng: &Rng, driver: &mut Driver, top: &str) -> Option<String> {
    let all = paths(driver, top);
    let of_kind = |wanted| {
        Vec::from_iter(
            all.iter()
                .filter(|(_, kind)| *kind == wanted)
                .map(|(path, _)| path.clone()),
        )
    };
    let folders = of_kind(Kind::Folder);
    let files = of_kind(Kind::File);
    let any = || {
        format!(
            "{}/{}",
            rng.pick(&folders),
            rng.pick(&["a", "b", "c.txt", "d", "d-wal"])
        )
    };
    let among = |choices: &[String]| {
        if choices.is_empty() {
            any()
        } else {
            rng.pick(choices)
        }
    };
    let how = rng.pick(&[Rename::Replace, Rename::Replace, Rename::Exchange]);
    let op = match rng.below(20) {
        0..=8 => {
            let path = if rng.one_in(2) { any() } else { among(&files) };
            let mark = format!("mark {:x?}", rng.noise(6));
            let old = driver
                .read(&path)
                .ok()
                .filter(|old| !old.is_empty() && !rng.one_in(4));
            let mut lines: Vec<Vec<u8>> = match old {
                Some(old) => old
                    .split(|byte| *byte == b'\n')
                    .map(<[u8]>::to_vec)
                    .collect(),
                None if rng.one_in(3) => vec![Vec::new(), rng.noise(rng.pick(&[10, 5000, 60_000]))],
                None => (0..12).map(|line| format!("line {line}").into()).collect(),
            };
            lines.insert(rng.below(lines.len() + 1), mark.clone().into());
            if rng.one_in(3) && driver.at(&path, |found| Ok(found.kind != Kind::Folder)) == Ok(true)
            {
                let _ = driver.apply(&Op::Unlink(path.clone()));
            }
            return driver.save(&path, &lines.join(&b'\n')).ok().map(|()| mark);
        }
        9 | 10 => Op::Mkdir(any()),
        11 | 12 => Op::Unlink(among(&files)),
        13 => {
            let gone = among(&folders[1..]);
            for (path, kind) in paths(driver, &gone).into_iter().rev() {
                let _ = driver.apply(&if kind == Kind::Folder {
                    Op::Rmdir(path)
                } else {
                    Op::Unlink(path)
                });
            }
            return None;
        }
        14 | 15 => Op::Rename(among(&files), any(), how),
        16 | 17 => Op::Rename(among(&folders[1..]), any(), how),
        _ => match rng.below(5) {
            0 => Op::Symlink(any(), "x".into()),
            1 => Op::Link(among(&files), any()),
            2 => Op::Truncate(among(&files), rng.pick(&[0, 100, 100_000])),
            3 => Op::Chmod(among(&files), rng.pick(&[0o644, 0o755])),
            _ => Op::Xattr(among(&files), rng.pick(&[None, Some(0), Some(9)])),
        },
    };
    let _ = driver.apply(&op);
    None
}

#[test]
fn three_laptops_converge_and_lose_no_synced_save() {
    for_seeds(200, |seed| {
        let rng = Rng::new(seed);
        let mut server = Server::new(seed);
        for folder in ["shared", "ann", "bo", "cy"] {
            server
                .process
                .driver
                .apply(&Op::Mkdir(format!("/p/{folder}")))
                .unwrap();
        }
        if rng.one_in(8) {
            server.process.driver.add_ballast();
        }
        for _ in 0..8 {
            work(&rng, &mut server.process.driver, "/p/shared");
        }
        server.process.volume.sync().unwrap();
        let mut laptops = NAMES.map(|name| {
            Laptop::new(
                rng.below(1 << 30) as u64,
                name,
                &mut server,
                rng.pick(&["/p", "/p", ""]),
            )
        });
        let mut synced = Vec::new();
        let mut counts = [0; 3];
        for _ in 0..14 {
            let at = rng.below(3);
            let laptop = &mut laptops[at];
            // Only this laptop changes it.
            let own = format!("/p/{}", laptop.name);
            let driver = &mut laptop.process.driver;
            if rng.one_in(2) {
                let folders = [format!("{own}/w"), "/p/shared".into(), "/p/shared".into()];
                let _ = driver.apply(&Op::Mkdir(folders[0].clone()));
                synced.extend(
                    (0..rng.below(8)).filter_map(|_| work(&rng, driver, &rng.pick(&folders))),
                );
                counts[at] += 1;
                driver
                    .save(&format!("{own}/count"), counts[at].to_string().as_bytes())
                    .unwrap();
                driver.files.sync().unwrap();
            }
            match rng.below(12) {
                0 => {
                    work(&rng, &mut server.process.driver, "/p/shared");
                }
                1 => {
                    work(&rng, driver, "/p/shared");
                    laptop.restart(true);
                }
                2 if rng.one_in(3) => {
                    server.pass_days(rng.pick(&[1, 3]));
                    laptop.world.advance(DAY * 3);
                    let writer = laptop.process.volume.writer().unwrap();
                    writer.trust_clock().unwrap();
                    writer.collect(&mut |_, _| {}).unwrap();
                }
                _ => {
                    let before = driver.tree(&own).unwrap();
                    let fault = rng.below(8);
                    match fault {
                        0 => server.process.life.doom(rng.pick(&[10, 60])),
                        1 => laptop.process.life.doom(rng.pick(&[10, 60])),
                        _ => {}
                    }
                    let lasts = if fault == 2 {
                        rng.below(14)
                    } else {
                        usize::MAX
                    };
                    let is_busy = rng.one_in(3);
                    let mut made = Vec::new();
                    let result = laptop.sync_with(&mut server, lasts, &mut |driver| {
                        if is_busy && made.len() < 3 {
                            made.push(work(&rng, driver, "/p/shared"));
                        }
                    });
                    if laptop.process.volume.sync().is_ok() {
                        synced.extend(made.into_iter().flatten());
                    }
                    match fault {
                        0 => server.restart(rng.one_in(2)),
                        1 => laptop.restart(rng.one_in(2)),
                        2 if result == Err(Error::Stopped) => {}
                        _ => assert_eq!(result, Ok(Pulled::Current)),
                    }
                    assert_eq!(laptop.process.driver.tree(&own).unwrap(), before);
                }
            }
        }
        for at in [0, 1, 2, 0, 1] {
            assert_eq!(laptops[at].sync(&mut server), Ok(Pulled::Current));
        }
        let result = &server.process.driver;
        for (laptop, count) in laptops.iter().zip(counts) {
            assert_eq!(
                laptop.process.driver.tree("/p").unwrap(),
                result.tree("/p").unwrap()
            );
            assert!(laptop.replica.unsent().unwrap().is_none());
            if count > 0 {
                let last = format!("/p/{}/count@@v{count}", laptop.name);
                assert_eq!(
                    server.read(&last),
                    count.to_string(),
                    "each save is one version"
                );
            }
        }
        let lost: Vec<_> = synced
            .iter()
            .filter(|mark| !server.marks.contains(*mark))
            .collect();
        assert_eq!(lost, [""; 0]);
        for volume in [&server.process.volume, &laptops[0].process.volume] {
            assert!(
                volume
                    .check(false, &mut |_, _| true)
                    .unwrap()
                    .damage
                    .is_empty()
            );
        }
    });
}

fn pair(prepare: impl FnOnce(&mut Server)) -> (Server, Laptop) {
    let mut server = Server::new(1);
    prepare(&mut server);
    let laptop = Laptop::new(2, "bo", &mut server, "/p");
    (server, laptop)
}

#[test]
fn only_content_that_the_other_side_lacks_is_sent() {
    let mut big = Rng::new(3).noise(2 << 20);
    let (mut server, mut laptop) = pair(|server| server.save("/p/big", &big));
    laptop.traffic = [0; 2];
    laptop.apply(Op::Open {
        handle: 0,
        path: "/p/big".into(),
        truncate: false,
    });
    laptop.apply(Op::Write {
        handle: 0,
        offset: 1 << 20,
        bytes: 4000,
        pattern: 1,
    });
    laptop.apply(Op::Close(0));
    laptop.apply(Op::Rename(
        "/p/big".into(),
        "/p/moved".into(),
        Rename::Replace,
    ));
    laptop.sync(&mut server).unwrap();
    assert_eq!(laptop.traffic, [4000, 0]);

    laptop.save("/p/copy", &big);
    big.splice(5..5, *b"inserted");
    laptop.apply(Op::Unlink("/p/moved".into()));
    laptop.save("/p/moved", &big);
    laptop.sync(&mut server).unwrap();
    big.extend(b"more");
    server.save("/p/moved", &big);
    server.process.volume.sync().unwrap();
    laptop.sync(&mut server).unwrap();
    assert!(
        laptop.traffic.iter().all(|bytes| *bytes < big.len() / 10),
        "{:?}",
        laptop.traffic
    );
    assert_eq!(laptop.process.driver.read("/p/moved").unwrap(), big);
    assert_eq!(
        laptop.process.driver.tree("/p"),
        server.process.driver.tree("/p")
    );
}

#[test]
fn a_loser_is_whole_beside_the_winner_with_its_versions_and_its_journal() {
    let (mut server, mut laptop) = pair(|server| {
        server.save("/p/a.txt", "1\n2\n3\n4\n5\n6\n");
        server.save("/p/app.db", "\0base");
        server.save("/p/deleted", "old");
    });
    server.save("/p/a.txt", "near\n2\n3\n4\n5\n6\n");
    server.save("/p/app.db", "\0near");
    server
        .process
        .driver
        .apply(&Op::Unlink("/p/deleted".into()))
        .unwrap();
    laptop.save("/p/a.txt", "far\n2\n3\n4\n5\n6\n");
    laptop.save("/p/a.txt", "far\n2\n3\n4\n5\nlater\n");
    laptop.save("/p/app.db-wal", "\0far");
    laptop.save("/p/deleted", "edited");
    laptop.sync(&mut server).unwrap();
    let mark = format!("conflict-bo-{}", &server.world.moment()[..10]);
    for (path, content) in [
        ("a.txt", "near\n2\n3\n4\n5\n6\n"),
        ("a.MARK.txt", "far\n2\n3\n4\n5\nlater\n"),
        ("a.MARK.txt@@v1", "far\n2\n3\n4\n5\n6\n"),
        ("app.db", "\0near"),
        ("app.MARK.db", "\0base"),
        ("app.MARK.db-wal", "\0far"),
        ("deleted", "edited"),
    ] {
        assert_eq!(
            server.read(&format!("/p/{}", path.replace("MARK", &mark))),
            content,
            "{path}"
        );
    }
    assert_eq!(server.process.driver.list("/p").unwrap().len(), 6);
    let conflicts = |server: &Server| server.process.volume.conflicts(&root()).unwrap().len();
    assert_eq!(conflicts(&server), 3);
    laptop.apply(Op::Rename(
        format!("/p/a.{mark}.txt"),
        "/p/a.txt".into(),
        Rename::Replace,
    ));
    laptop.sync(&mut server).unwrap();
    assert_eq!(conflicts(&server), 2);
}

#[test]
fn a_replica_has_just_what_its_user_may_read() {
    let (mut server, mut laptop) = pair(|server| {
        server
            .process
            .driver
            .apply(&Op::Mkdir("/p/closed".into()))
            .unwrap();
        for path in ["/outside", "/p/closed/inner", "/p/private", "/p/fixed"] {
            server.save(path, "secret");
        }
        server
            .process
            .driver
            .apply(&Op::Chmod("/p/private".into(), 0o600))
            .unwrap();
        server.allow("/p/closed", "others", "none");
        server.allow("/p/fixed", "bo", "r");
    });
    let names = |laptop: &Laptop| {
        Vec::from_iter(laptop.process.driver.tree("").unwrap().into_keys()).join(" ")
    };
    assert_eq!(names(&laptop), "/p /p/closed /p/fixed /p/private");
    assert_eq!(laptop.traffic[1], "secret".len());
    assert_eq!(
        ["", "/p/closed", "/p/private"].map(|path| laptop.access(path)),
        [Access::Stub; 3]
    );
    assert_eq!(laptop.access("/p/fixed"), Access::ReadOnly);

    let team = server.process.volume.team();
    team.change_team(
        &root(),
        &TeamChange::AddToGroup {
            group: "staff".into(),
            members: Vec::new(),
        },
    )
    .unwrap();
    server.allow("/p/closed", "staff", "rwx");
    laptop.sync(&mut server).unwrap();
    let join = TeamChange::AddToGroup {
        group: "staff".into(),
        members: vec!["bo".into()],
    };
    server
        .process
        .volume
        .team()
        .change_team(&root(), &join)
        .unwrap();
    laptop.sync(&mut server).unwrap();
    assert_eq!(
        laptop.process.driver.read("/p/closed/inner").unwrap(),
        b"secret"
    );

    server
        .process
        .driver
        .apply(&Op::Rename(
            "/outside".into(),
            "/p/in".into(),
            Rename::Replace,
        ))
        .unwrap();
    server
        .process
        .driver
        .apply(&Op::Rename(
            "/p/fixed".into(),
            "/out".into(),
            Rename::Replace,
        ))
        .unwrap();
    server.allow("/p/closed", "bo", "x");
    laptop.sync(&mut server).unwrap();
    assert_eq!(names(&laptop), "/p /p/closed /p/in /p/private");
}

#[test]
fn a_client_cannot_reach_by_number_what_it_may_not_read() {
    let (mut server, mut laptop) = pair(|server| {
        server.save("/secret", [7; 1000]);
        server.allow("/secret", "others", "none");
    });
    laptop.save("/p/own", "");
    laptop.sync(&mut server).unwrap();
    let [secret, own] = ["/secret", "/p/own"].map(|path| {
        server
            .process
            .driver
            .at(path, |found| Ok(Ino(found.node.0)))
            .unwrap()
    });
    let name = |folder, name: &str| annal_replica::Name::new(folder, name.as_bytes());
    let folder = *laptop.roots.first().unwrap();
    let put = |ino, name| Edit::Put {
        ino,
        name,
        node: Box::new(annal_replica::Node {
            kind: Kind::File,
            access: Access::Owned,
            is_of_another: false,
            mode: 0o644,
            device: 0,
            size: 1000,
            modified: Default::default(),
            born: Default::default(),
            target: Vec::new(),
            xattrs: Vec::new(),
        }),
        has_content: true,
    };
    let copy = Edit::Copy {
        offset: 0,
        bytes: 1000,
        source: annal_replica::Source::Old(secret),
        from: 0,
    };
    let before = server.process.driver.tree("").unwrap();
    for edits in [
        vec![put(own, None), copy],
        vec![put(secret, None)],
        vec![put(Ino(secret.0 + 1), Some(name(folder, "new")))],
        vec![Edit::Link {
            ino: secret,
            to: name(folder, "link"),
        }],
        vec![Edit::Move {
            from: name(Ino(1), "secret"),
            to: name(folder, "moved"),
        }],
        vec![Edit::Delete(name(Ino(1), "secret"))],
        vec![Edit::Link {
            ino: own,
            to: name(folder, "a/b"),
        }],
        vec![Edit::Link {
            ino: own,
            to: name(folder, ".."),
        }],
    ] {
        let mut wire = Wire {
            host: server.process.volume.writer().unwrap().host_replica(),
            principal: server
                .process
                .volume
                .team()
                .principal_of(Some("bo"))
                .unwrap(),
            server: &mut server,
            replies: VecDeque::new(),
            lasts: usize::MAX,
            traffic: &mut [0; 2],
            meanwhile: &mut || {},
        };
        laptop.replica.begin(&mut wire).unwrap();
        wire.send(Request::Edits(edits.clone())).unwrap();
        assert!(
            matches!(wire.replies.front(), Some(Reply::Refused { .. })),
            "{edits:?}"
        );
    }
    assert_eq!(server.process.driver.tree("").unwrap(), before);
}

#[test]
fn work_that_the_server_refuses_stays_and_is_sent_once_it_can_be() {
    let (mut server, mut laptop) = pair(|_| {});
    laptop.save("/p/new", [1; 5000]);
    server.allow("/p", "bo", "rx");
    laptop.is_refused(&mut server, "right");
    server.allow("/p", "bo", "rwx");
    let quota = |server: &Server, bytes| {
        let change = TeamChange::SetQuota {
            user: "bo".into(),
            bytes,
        };
        server
            .process
            .volume
            .team()
            .change_team(&root(), &change)
            .unwrap();
    };
    quota(&server, Some(1000));
    laptop.is_refused(&mut server, "quota");
    quota(&server, None);
    laptop.sync(&mut server).unwrap();
    assert_eq!(server.process.driver.read("/p/new").unwrap(), [1; 5000]);
}

#[test]
fn a_base_is_kept_for_ninety_days() {
    let (mut server, mut laptop) = pair(|server| server.save("/p/f", "1\n2\n3\n4\n5\n"));
    let mut idle = Laptop::new(3, "cy", &mut server, "/p");
    server.save("/p/f", "near\n2\n3\n4\n5\n");
    laptop.save("/p/f", "1\n2\n3\n4\nfar\n");
    server.pass_days(89);
    laptop.sync(&mut server).unwrap();
    assert_eq!(server.read("/p/f"), "near\n2\n3\n4\nfar\n");
    laptop.save("/p/f", "late");
    server.pass_days(91);
    laptop.is_refused(&mut server, "90 days");
    idle.sync(&mut server).unwrap();
    assert_eq!(
        idle.process.driver.tree("/p"),
        server.process.driver.tree("/p")
    );
}

#[test]
fn a_server_that_was_rolled_back_takes_nothing_from_a_replica() {
    let (mut server, mut laptop) = pair(|_| {});
    let older = server.world.copy(5);
    laptop.save("/p/sent", "only here now");
    laptop.sync(&mut server).unwrap();
    server.process = older.mount();
    laptop.is_refused(&mut server, "older");
}

#[test]
fn forgetting_reaches_a_replica_and_spoils_none_of_its_work() {
    let big = Rng::new(3).noise(100_000);
    let (mut server, mut laptop) = pair(|server| {
        server.save("/p/secret", "x");
        server.save("/p/big", &big);
    });
    server.save("/p/big", "\0replaced");
    let edited = [&big[..], b"more"].concat();
    laptop.save("/p/big", &edited);
    for (path, what) in [
        ("/p/secret", Forgetting::Everything),
        ("/p/big", Forgetting::Past),
    ] {
        server
            .process
            .driver
            .files
            .erase(&root(), path.as_bytes(), &what, &mut |_, _| {})
            .unwrap();
    }
    laptop.sync(&mut server).unwrap();
    let mut names = laptop.process.driver.list("/p").unwrap();
    names.sort();
    assert_eq!(names.len(), 2, "{names:?}");
    assert_eq!(
        server
            .process
            .driver
            .read(&format!("/p/{}", names[1]))
            .unwrap(),
        edited
    );
    assert_eq!(
        laptop.process.driver.tree("/p"),
        server.process.driver.tree("/p")
    );
}

#[test]
fn a_replica_lets_go_of_its_past_after_a_forgetting_but_not_of_unsent_work() {
    for is_deleted_first in [false, true] {
        let (mut server, mut laptop) = pair(|server| server.save("/p/secret", "key"));
        laptop.world.advance(DAY / 12);
        if is_deleted_first {
            laptop.apply(Op::Unlink("/p/secret".into()));
        }
        laptop.save("/p/notes", "sent");
        laptop.sync(&mut server).unwrap();
        let past = |laptop: &Laptop, path| laptop.process.driver.read(path).ok();
        assert_eq!(past(&laptop, "/p/secret@@v1").unwrap(), b"key");

        let files = &server.process.driver.files;
        let what = Forgetting::Everything;
        files
            .erase(&root(), b"/p/secret", &what, &mut |_, _| {})
            .unwrap();
        laptop.sync(&mut server).unwrap();
        laptop.save("/p/notes", "first draft");
        laptop.save("/p/notes", "second draft");
        laptop.process.volume.sync().unwrap();
        laptop.restart(true);
        laptop.world.advance(Duration::from_secs(61));
        let writer = laptop.process.volume.writer().unwrap();
        writer.collect_if_due().unwrap();
        assert_eq!(past(&laptop, "/p/secret@@v1"), None);

        laptop.sync(&mut server).unwrap();
        assert_eq!(server.read("/p/notes@@v2"), "first draft");
        assert_eq!(server.read("/p/notes"), "second draft");
    }
}

#[test]
fn a_file_that_is_being_written_is_not_replaced_and_a_new_folder_keeps_its_number() {
    let (mut server, mut laptop) = pair(|server| {
        server.save("/p/log", "old");
        server
            .process
            .driver
            .apply(&Op::Mkdir("/p/build".into()))
            .unwrap();
    });
    let node = |laptop: &Laptop, path| {
        laptop
            .process
            .driver
            .at(path, |found| Ok(Ino(found.node.0)))
            .unwrap()
    };
    laptop.apply(Op::Rmdir("/p/build".into()));
    laptop.apply(Op::Mkdir("/p/build".into()));
    let folder = node(&laptop, "/p/build");
    laptop.apply(Op::Open {
        handle: 0,
        path: "/p/log".into(),
        truncate: false,
    });
    server
        .process
        .driver
        .apply(&Op::Unlink("/p/log".into()))
        .unwrap();
    assert_eq!(
        laptop.sync(&mut server),
        Ok(Pulled::Blocked(node(&laptop, "/p/log")))
    );
    laptop.apply(Op::Close(0));
    assert_eq!(laptop.sync(&mut server), Ok(Pulled::Current));
    assert_eq!(laptop.process.driver.list("/p").unwrap(), ["build"]);
    assert_eq!(node(&laptop, "/p/build"), folder);
}

#[test]
fn a_conflict_copy_has_nothing_that_its_user_may_not_read() {
    let (mut server, mut laptop) = pair(|server| {
        server.save("/p/secret", "private");
        server
            .process
            .driver
            .apply(&Op::Chmod("/p/secret".into(), 0o600))
            .unwrap();
    });
    server.save("/p/secret-wal", "near");
    laptop.save("/p/secret-wal", "far");
    laptop.sync(&mut server).unwrap();
    let driver = &laptop.process.driver;
    let mut contents = Vec::from_iter(
        paths(driver, "/p")[1..]
            .iter()
            .map(|(path, _)| driver.read(path).unwrap()),
    );
    contents.sort();
    assert_eq!(contents, [&b""[..], b"far", b"near"]);
}

#[test]
fn a_folder_without_history_goes_whole_or_beside() {
    let (mut server, mut laptop) = pair(|_| {});
    laptop.apply(Op::Mkdir("/p/target".into()));
    laptop.save(
        "/p/target/CACHEDIR.TAG",
        "Signature: 8a477f597d28d172789f06886806bc55",
    );
    for content in ["1", "2"] {
        laptop.save("/p/target/a", "draft");
        laptop.save("/p/target/a", content);
        laptop.sync(&mut server).unwrap();
        assert_eq!(server.read("/p/target/a"), content);
    }
    server.save("/p/target/b", "near");
    laptop.save("/p/target/a", "3");
    laptop.save("/p/target/a", "4");
    laptop.sync(&mut server).unwrap();
    let copy = format!("/p/target.conflict-bo-{}/a", &server.world.moment()[..10]);
    assert_eq!(
        ["/p/target/a", "/p/target/b", &copy].map(|path| server.read(path)),
        ["2", "near", "4"]
    );
    assert_eq!(
        laptop.process.driver.tree("/p"),
        server.process.driver.tree("/p")
    );
}

#[test]
fn nobody_is_an_invited_user_without_the_secret() {
    let server = Server::new(1);
    let sharing = server.process.driver.files.sharing();
    let secret = sharing.invite(&root(), (b"/p", "new"), true, DAY).unwrap();
    let team = server.process.volume.team();
    assert!(!team.principal(&[0; 32], None).unwrap().is_user);
    assert!(team.join(&[0; 16], [9; 32]).is_err());
    team.join(&secret, [9; 32]).unwrap();
    assert_eq!(team.principal(&[9; 32], None).unwrap().name, "new");
}

fn rename(from: &str, to: &str) -> Op {
    Op::Rename(from.into(), to.into(), Rename::Replace)
}

/// Each file as `NAME=CONTENT`, with `*` for the mark of a conflict copy.
fn files_of(server: &Server) -> String {
    let mark = format!(".conflict-bo-{}", &server.world.moment()[..10]);
    let mut files = Vec::new();
    for (path, kind) in paths(&server.process.driver, "/p") {
        if kind == Kind::File {
            files.push(format!(
                "{}={}",
                path[3..].replace(&mark, "*"),
                server.read(&path)
            ));
        }
    }
    files.sort();
    files.join(" ")
}

#[test]
fn a_replica_that_was_restored_takes_none_of_its_work_for_sent() {
    let (mut server, mut laptop) = pair(|_| {});
    laptop.process.volume.sync().unwrap();
    let backup = laptop.world.copy(5);
    laptop.save("/p/later", "sent");
    laptop.sync(&mut server).unwrap();
    laptop.world = backup;
    laptop.restart(false);
    laptop.world.advance(DAY / 24);
    for name in 0..20 {
        laptop.save(&format!("/p/{name}"), "only here");
        laptop.is_refused(&mut server, "restored");
    }
}

#[test]
fn a_rename_onto_a_name_that_another_took_leaves_their_file_alone() {
    let (mut server, mut laptop) = pair(|server| server.save("/p/a", "own"));
    server.save("/p/b", "theirs");
    laptop.apply(rename("/p/a", "/p/b"));
    laptop.save("/p/log", "1");
    laptop.save("/p/log", "2");
    laptop.apply(rename("/p/b", "/p/c"));
    laptop.sync(&mut server).unwrap();
    assert_eq!(files_of(&server), "a=own b*=own b=theirs c=own log=2");
    assert_eq!(laptop.replica.take_untold(), Ok(2));
}

#[test]
fn taking_back_a_change_that_another_made_too_does_not_take_back_theirs() {
    let (mut server, mut laptop) = pair(|server| {
        server.save("/p/f", "old");
        server.save("/p/g", "1\n2\n3\n4\n");
    });
    server.save("/p/f", "fix");
    server.save("/p/g", "fix\n2\n3\nmore\n");
    server.save("/p/new", "same");
    laptop.save("/p/f", "fix");
    laptop.save("/p/g", "fix\n2\n3\n4\n");
    laptop.save("/p/new", "same");
    laptop.save("/p/f", "old");
    laptop.save("/p/g", "1\n2\n3\n4\n");
    laptop.apply(Op::Unlink("/p/new".into()));
    laptop.sync(&mut server).unwrap();
    assert_eq!(
        files_of(&server),
        "f*=old f=fix g*=1\n2\n3\n4\n g=fix\n2\n3\nmore\n new=same"
    );
    assert_eq!(laptop.replica.take_untold(), Ok(3));
}

#[test]
fn what_was_moved_stays_although_another_deleted_it() {
    let (mut server, mut laptop) = pair(|server| {
        server
            .process
            .driver
            .apply(&Op::Mkdir("/p/draft".into()))
            .unwrap();
        for name in ["x", "draft/same", "draft/edited"] {
            server.save(&format!("/p/{name}"), "old");
        }
    });
    for (path, kind) in paths(&server.process.driver, "/p").drain(1..).rev() {
        let removal = if kind == Kind::Folder {
            Op::Rmdir(path)
        } else {
            Op::Unlink(path)
        };
        server.process.driver.apply(&removal).unwrap();
    }
    laptop.apply(rename("/p/x", "/p/y"));
    laptop.apply(rename("/p/draft", "/p/final"));
    laptop.save("/p/final/edited", "new");
    laptop.sync(&mut server).unwrap();
    assert_eq!(files_of(&server), "final/edited=new final/same=old y=old");
}

#[test]
fn a_conflict_counts_once_however_many_saves_it_has() {
    let (mut server, mut laptop) = pair(|server| server.save("/p/f", "old"));
    server.save("/p/f", "near");
    for content in ["1", "2", "3", "4"] {
        laptop.save("/p/f", content);
    }
    laptop.sync(&mut server).unwrap();
    assert_eq!(laptop.replica.take_untold(), Ok(1));
}

#[test]
fn a_save_during_a_fetch_does_not_have_it_fetched_again() {
    let (mut server, mut laptop) = pair(|_| {});
    let big = Rng::new(3).noise(1 << 20);
    server.save("/p/big", &big);
    let mut saves = 0..10;
    let mut save = |driver: &mut Driver| {
        if let Some(number) = saves.next() {
            driver.save(&format!("/p/{number}"), b"x").unwrap();
        }
    };
    assert_eq!(
        laptop.sync_with(&mut server, usize::MAX, &mut save),
        Ok(Pulled::Current)
    );
    assert_eq!(laptop.traffic[1], big.len());
    laptop.sync(&mut server).unwrap();
    assert_eq!(
        laptop.process.driver.tree("/p"),
        server.process.driver.tree("/p")
    );
}

#[test]
fn a_move_that_another_made_too_by_copying_leaves_no_copy() {
    let (mut server, mut laptop) = pair(|server| server.save("/p/a", "same"));
    server.save("/p/b", "same");
    server
        .process
        .driver
        .apply(&Op::Unlink("/p/a".into()))
        .unwrap();
    laptop.apply(rename("/p/a", "/p/b"));
    laptop.sync(&mut server).unwrap();
    assert_eq!(files_of(&server), "b=same");
}
