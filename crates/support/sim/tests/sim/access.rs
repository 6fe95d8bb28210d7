//! Access decisions agree with the rules as the manual words them.

use std::collections::{BTreeMap, BTreeSet};

use annal_fs::{AttributeChange, Caller, FileSystem, Kind, NewNode, Rights};
use annal_sim::{Driver, Rng, World, for_seeds};
use annal_volume::{Span, TeamChange, Verdict};

const USERS: [&str; 4] = ["admin", "u1", "u2", "u3"];
const STRANGER: &str = "stranger";
const GROUPS: [&str; 4] = ["g1", "g2", "g3", "g4"];
const PATHS: [&str; 9] = [
    "", "/a", "/b", "/a/a", "/a/b", "/a/a/a", "/a/f", "/b/f", "/a/a/a/f",
];

type Name = &'static str;
/// Each is a group and one of its members.
type Memberships = BTreeSet<(Name, Name)>;

#[derive(Clone, Default)]
struct Tree {
    /// By path, by whether it is a ceiling, and by whom it is for.
    rules: BTreeMap<(Name, bool, Name), Rights>,
    creators: BTreeMap<Name, Name>,
    private: BTreeSet<Name>,
}

/// The path itself, and then each folder above it.
fn upwards(path: Name) -> impl Iterator<Item = Name> {
    std::iter::successors(Some(path), |path| Some(path.rsplit_once('/')?.0))
}

impl Tree {
    /// The user's own rule decides; else the rules of the nearest groups, joined; else `others`;
    /// else `anyone`.
    fn rule_at(
        &self,
        groups: &Memberships,
        path: Name,
        is_ceiling: bool,
        user: Name,
    ) -> Option<Rights> {
        let mut circles = vec![vec![user]];
        for _ in GROUPS {
            let inner = &circles[circles.len() - 1];
            circles.push(
                groups
                    .iter()
                    .filter(|(_, member)| inner.contains(member))
                    .map(|(group, _)| *group)
                    .collect(),
            );
        }
        circles.extend([
            if user == STRANGER {
                vec![]
            } else {
                vec!["others"]
            },
            vec!["anyone"],
        ]);
        let joined = |circle: &Vec<Name>| {
            circle
                .iter()
                .filter_map(|who| self.rules.get(&(path, is_ceiling, who)).copied())
                .reduce(|a, b| a | b)
        };
        circles.iter().find_map(joined)
    }

    /// With no rule the parent is asked, and at the root the answer is no. A ceiling caps
    /// everything below it. A mode with no bits for the group or others confines to the creator.
    fn at_object(&self, groups: &Memberships, path: Name, user: Name) -> Rights {
        let granted = upwards(path)
            .find_map(|path| self.rule_at(groups, path, false, user))
            .unwrap_or(Rights::NONE);
        let capped = upwards(path)
            .filter_map(|path| self.rule_at(groups, path, true, user))
            .fold(granted, |a, b| a & b);
        if self.private.contains(path) && self.creators.get(path) != Some(&user) {
            Rights::NONE
        } else {
            capped
        }
    }

    /// Admins have every right. Anyone else needs `x` on each folder on the way.
    fn rights(&self, groups: &Memberships, path: Name, user: Name) -> Rights {
        let passes = upwards(path)
            .skip(1)
            .all(|folder| self.at_object(groups, folder, user).has(Rights::PASS));
        match (user, passes) {
            ("admin", _) => Rights::ALL,
            (_, true) => self.at_object(groups, path, user),
            (_, false) => Rights::NONE,
        }
    }

    fn change(&mut self, rng: &Rng, driver: &Driver, count: usize) {
        for _ in 0..count {
            let path = rng.pick(&PATHS);
            let is_ceiling = rng.one_in(8);
            let who = rng.pick(&[&USERS[1..], &GROUPS, &["others", "others", "anyone"]].concat());
            let rights =
                (!rng.one_in(6)).then(|| Rights(rng.below(16) as u8 | u8::from(!rng.one_in(3))));
            driver
                .files
                .sharing()
                .set_rule(&driver.caller, path.as_bytes(), who, rights, is_ceiling)
                .unwrap();
            self.rules.remove(&(path, is_ceiling, who));
            self.rules
                .extend(rights.map(|rights| ((path, is_ceiling, who), rights)));
            if rng.one_in(12) {
                let mode = Some(if self.private.remove(path) {
                    0o701
                } else {
                    self.private.insert(path);
                    0o700
                });
                driver
                    .at(path, |found| {
                        driver.files.set_attributes(
                            &driver.caller,
                            found.node,
                            &AttributeChange {
                                mode,
                                ..Default::default()
                            },
                        )
                    })
                    .unwrap();
            }
        }
    }
}

fn key_of(user: Name) -> [u8; 32] {
    std::array::from_fn(|at| user.as_bytes()[at % user.len()])
}

#[test]
fn decisions_agree_with_a_transcription_of_the_rules() {
    let seen = parking_lot::Mutex::new(BTreeSet::new());
    for_seeds(150, |seed| {
        let world = World::new(seed, 1, 1);
        let rng = &world.rng;
        let process = world.mount();
        let mut groups = Memberships::new();
        let mut main = Tree::default();
        let volume = &process.volume;
        let driver = &process.driver;
        let change = |change| volume.team().change_team(&driver.caller, &change).unwrap();
        let caller = |user| volume.team().principal(&key_of(user), None).unwrap().caller;
        for user in USERS {
            change(TeamChange::AddUser {
                name: user.into(),
                key: key_of(user),
                is_admin: user == "admin",
            });
        }
        for group in GROUPS {
            change(TeamChange::AddToGroup {
                group: group.into(),
                members: Vec::new(),
            });
        }
        let mut regroup = || {
            for _ in 0..rng.below(7) {
                let group = rng.pick(&GROUPS);
                let member = rng.pick(&[&USERS[1..], &GROUPS].concat());
                groups.insert((group, member));
                change(TeamChange::AddToGroup {
                    group: group.into(),
                    members: vec![member.into()],
                });
            }
        };
        for path in &PATHS[1..] {
            let creator = rng.pick(&USERS);
            let (folder, name) = path.rsplit_once('/').unwrap();
            let owner = Caller::new(caller(creator).uid, 0, Vec::new());
            let new = NewNode::new(
                if name == "f" {
                    Kind::File
                } else {
                    Kind::Folder
                },
                0o755,
            );
            driver
                .at(folder, |folder| {
                    driver
                        .files
                        .make(&owner, folder.node, name.as_bytes(), &new)
                })
                .unwrap();
            main.creators.insert(path, creator);
        }
        regroup();
        main.change(rng, driver, 5 + rng.below(30));
        let then = main.clone();
        let mut branch = main.clone();
        driver.files.tools().create_snapshot("then").unwrap();
        driver
            .files
            .tools()
            .create_branch(&driver.caller, "side", None, None)
            .unwrap();
        let side = Driver::on_branch(volume, "side").unwrap();
        branch.change(rng, &side, rng.below(6));
        main.change(rng, driver, rng.below(6));
        regroup();
        for (user, path) in USERS
            .into_iter()
            .chain([STRANGER])
            .flat_map(|user| PATHS.map(|path| (user, path)))
        {
            let caller = caller(user);
            let [now, then, branch] =
                [&main, &then, &branch].map(|tree| tree.rights(&groups, path, user));
            let decided = |driver: &Driver, root: &str| {
                driver
                    .at(&format!("{root}{path}"), |found| {
                        driver.files.inspector(&caller).rights(found.node)
                    })
                    .unwrap_or(Rights::NONE)
            };
            // A moment of the root is a name in the root, which takes `x` there.
            let readable = match path {
                "" => Rights::PASS,
                _ if path.ends_with('f') => Rights::READ,
                _ => Rights::READ | Rights::PASS,
            };
            assert_eq!(decided(driver, ""), now, "{user} at {path:?}");
            // The present rules of main cap every branch. The past takes the right under the rules
            // of then and of now.
            assert_eq!(
                decided(&side, ""),
                branch & now,
                "{user} at {path:?} on the branch"
            );
            assert_eq!(
                decided(driver, "/.@@then") & readable,
                then & now & readable,
                "{user} at {path:?} then"
            );
            assert_eq!(
                decided(driver, "/.@@side") & readable,
                branch & now & readable,
                "{user} at {path:?} of the branch"
            );
            let explained = driver.files.sharing().explain_rights(
                &driver.caller,
                path.as_bytes(),
                if user == STRANGER { "anyone" } else { user },
            );
            assert_eq!(explained.unwrap().rights, now);
            // A search shows what listing and reading could have found.
            let lists = |tree: &Tree| {
                upwards(path).skip(1).all(|folder| {
                    tree.rights(&groups, folder, user)
                        .has(Rights::READ | Rights::PASS)
                })
            };
            let files = &driver.files;
            let mut found = [false; 3];
            let mut note = |which: usize, other: &[u8]| {
                found[which] |= other.strip_suffix(b"@@v1").unwrap_or(other) == path.as_bytes();
                true
            };
            let _ = files
                .names()
                .find(&caller, b"", &mut |_, _, _| Verdict::Take, &mut |other| {
                    note(0, &other)
                });
            let _ = files.names().texts(
                &caller,
                b"",
                &mut |text| note(1, &text.info.path),
                &mut |_| true,
            );
            let _ = files
                .names()
                .texts_ever(&caller, b"", &Span::default(), &mut |text| {
                    note(2, &text.info.path)
                });
            let reads = path.ends_with('f') && lists(&main) && now.has(Rights::READ);
            assert_eq!(
                found,
                [lists(&main) && !path.is_empty(), reads, reads],
                "{user} finds {path:?}"
            );
            seen.lock().insert(now.0);
        }
    });
    assert!(seen.into_inner().len() == 16 || std::env::var("ANNAL_SEED").is_ok());
}

#[test]
fn a_users_merge_brings_nothing_that_they_could_not_have_by_hand() {
    let world = World::new(0, 1, 1);
    let annal_sim::Process {
        volume,
        driver: mut main,
        ..
    } = world.mount();
    let user = TeamChange::AddUser {
        name: "u1".into(),
        key: key_of("u1"),
        is_admin: false,
    };
    volume.team().change_team(&main.caller, &user).unwrap();
    let caller = volume.team().principal(&key_of("u1"), None).unwrap().caller;
    for (folder, rights) in [("", "rwx"), ("/box", "wx"), ("/own", "rwx")] {
        if !folder.is_empty() {
            main.apply(&annal_sim::Op::Mkdir(folder.into())).unwrap();
        }
        main.files
            .sharing()
            .set_rule(
                &main.caller,
                folder.as_bytes(),
                "u1",
                Some(rights.parse().unwrap()),
                false,
            )
            .unwrap();
    }
    main.save("/box/theirs", b"secret").unwrap();
    main.save("/own/old", b"known").unwrap();
    let branch = |parent: &Driver, name: &str| {
        parent
            .files
            .tools()
            .create_branch(&parent.caller, name, None, None)
            .unwrap();
        Driver::on_branch(&volume, name).unwrap()
    };
    let merge = |name: &str| {
        main.files
            .tools()
            .merge(&caller, (b"", name), None, &Default::default(), &mut |_| {
                true
            })
    };

    for (name, destination) in [("moves", "/own/new"), ("replaces", "/own/old")] {
        let rename = annal_sim::Op::Rename(
            "/box/theirs".into(),
            destination.into(),
            annal_fs::Rename::Replace,
        );
        branch(&main, name).apply(&rename).unwrap();
        assert_eq!(merge(name), Err(annal_fs::Errno::ACCESS.into()), "{name}");
    }

    let mut feature = branch(&main, "feature");
    feature.save("/own/unreviewed", b"theirs").unwrap();
    branch(&feature, "below");
    assert!(
        merge("below")
            .unwrap_err()
            .to_string()
            .contains("another branch")
    );
    assert_eq!(merge("feature").unwrap().added, 1);
}
