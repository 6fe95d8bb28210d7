//! Undoing one of several actions that overlap.

use std::time::Duration;

use annal_fs::{Program, Rename};
use annal_sim::{Driver, Op, Process, Rng, Studio, World, for_seeds};
use annal_volume::{ActionId, ActionInfo, ActionQuery, Authority, Outcome, Selection, Undone};

const PROGRAMS: [&str; 3] = ["a", "b", "c"];
const FOLDERS: [&str; 2] = ["", "/shared"];
const TEXT: &str = "/shared/text";

#[derive(Clone, Debug)]
enum Step {
    Do(Op),
    Save(String, Vec<u8>),
    /// Changes the program's own line of the text that they all share, in place or as an editor does.
    Edit(usize, bool),
}

fn work_as(driver: &mut Driver, program: usize) {
    driver.caller.program = Some(Program::new(program as u64 + 1, PROGRAMS[program]));
}

/// Each program has names of its own, in folders that it shares. What it does therefore works, or
/// fails, whatever the others have done.
fn any_step(rng: &Rng, program: usize) -> Step {
    let name = || format!("{}{}", PROGRAMS[program], rng.below(3));
    let path = || {
        let inside = if rng.one_in(4) {
            format!("/{}", name())
        } else {
            String::new()
        };
        format!("{}{inside}/{}", rng.pick(&FOLDERS), name())
    };
    match rng.below(12) {
        0..3 => Step::Save(path(), rng.noise(1 + rng.below(600))),
        3..5 => Step::Do(Op::Rename(path(), path(), Rename::Replace)),
        5..7 => Step::Do(Op::Link(path(), path())),
        7 => Step::Do(Op::Unlink(path())),
        8 => Step::Do(Op::Mkdir(path())),
        9 => Step::Do(Op::Rmdir(path())),
        10 => Step::Do(Op::Chmod(path(), rng.pick(&[0o700, 0o750, 0o755]))),
        _ => Step::Edit(rng.below(1000), rng.one_in(2)),
    }
}

fn take(driver: &mut Driver, program: usize, step: &Step) -> bool {
    match step {
        Step::Do(op) => driver.apply(op).is_ok(),
        Step::Save(path, bytes) => driver.save(path, bytes).is_ok(),
        Step::Edit(number, is_in_place) => {
            let text = String::from_utf8(driver.read(TEXT).unwrap()).unwrap();
            let mut lines: Vec<String> = text.lines().map(|line| format!("{line}\n")).collect();
            lines[program * 4 + 1] = format!("{} has written {number}\n", PROGRAMS[program]);
            let path = if *is_in_place { TEXT } else { "/shared/new" };
            driver.save(path, lines.concat().as_bytes()).unwrap();
            driver
                .apply(&Op::Rename(path.into(), TEXT.into(), Rename::Replace))
                .is_ok()
        }
    }
}

fn listed(driver: &Driver) -> Vec<ActionInfo> {
    let query = ActionQuery {
        path: b"",
        ids: ActionId::NONE..=ActionId(u64::MAX),
        is_wanted: &|_| true,
        is_excluded: &|_| false,
    };
    let mut all = Vec::new();
    let mut accept = |action, _: &_, _| {
        all.push(action);
        Ok(true)
    };
    driver
        .files
        .names()
        .actions(&driver.caller, &query, &mut accept)
        .unwrap();
    all
}

fn action_of(driver: &Driver, program: &str) -> Option<ActionId> {
    listed(driver)
        .into_iter()
        .find(|action| action.by.program.as_deref() == Some(program))?
        .by
        .action
}

fn undo(driver: &Driver, action: ActionId) -> annal_volume::Result<Outcome> {
    let tools = driver.files.tools();
    tools.undo(
        &driver.caller,
        (b"", Undone::Action(action)),
        None,
        &Selection::default(),
        &mut |_| true,
    )
}

fn play(seed: u64, before: &[(usize, Step)], steps: &[&(usize, Step)]) -> (World, Process) {
    let world = World::new(seed, 1, 1);
    let mut process = world.mount();
    let driver = &mut process.driver;
    if seed.is_multiple_of(3) {
        driver.add_ballast();
    }
    driver.apply(&Op::Mkdir(FOLDERS[1].into())).unwrap();
    let text: String = (0..12).map(|line| format!("line {line}\n")).collect();
    driver.save(TEXT, text.as_bytes()).unwrap();
    for (program, step) in before {
        take(driver, *program, step);
    }
    for (program, step) in steps {
        world.advance(Duration::from_micros(world.rng.below(3000) as u64));
        work_as(driver, *program);
        take(driver, *program, step);
    }
    (world, process)
}

#[test]
fn an_undone_action_is_as_if_it_had_never_run() {
    for_seeds(60, |seed| {
        let rng = Rng::new(seed);
        let steps = |count| -> Vec<_> {
            let programs = (0..count).map(|_| rng.below(PROGRAMS.len()));
            programs
                .map(|program| (program, any_step(&rng, program)))
                .collect()
        };
        let before = steps(40);
        let during = steps(10 + rng.below(120));
        let (_, all) = play(seed, &before, &during.iter().collect::<Vec<_>>());
        let others: Vec<_> = during.iter().filter(|(program, _)| *program != 0).collect();
        let expected = play(seed, &before, &others).1.driver.tree("").unwrap();
        let with_it = all.driver.tree("").unwrap();
        let Some(action) = action_of(&all.driver, PROGRAMS[0]) else {
            return assert_eq!(with_it, expected);
        };
        let undone = undo(&all.driver, action).unwrap();
        assert_eq!(undone.conflicts, 0);
        assert_eq!(all.driver.tree("").unwrap(), expected);
        if let Some(the_undo) = undone.action {
            assert_eq!(undo(&all.driver, the_undo).unwrap().conflicts, 0);
            assert_eq!(all.driver.tree("").unwrap(), with_it);
        }
        all.volume
            .writer()
            .unwrap()
            .collect(&mut |_, _| {})
            .unwrap();
        assert!(
            all.volume
                .check(false, &mut |_, _| true)
                .unwrap()
                .is_whole()
        );
    });
}

#[test]
fn among_programs_that_use_the_same_files_an_undo_is_whole_or_nothing() {
    for_seeds(40, |seed| {
        let mut studio: Studio = crate::branches::studio(seed);
        studio.work("main", 30, |_| true);
        for _ in 0..12 {
            let program = studio.world.rng.below(PROGRAMS.len());
            work_as(&mut studio.bench("main").driver, program);
            studio.work("main", 1 + studio.world.rng.below(6), |_| true);
        }
        let world = studio.world.clone();
        for program in PROGRAMS {
            let bench = studio.bench("main");
            bench.close_all();
            let before = bench.driver.tree("").unwrap();
            let Some(action) = action_of(&bench.driver, program) else {
                continue;
            };
            let undone = undo(&bench.driver, action).unwrap();
            match undone.action {
                Some(the_undo) => assert_eq!(undo(&bench.driver, the_undo).unwrap().conflicts, 0),
                None => assert_eq!(bench.driver.tree("").unwrap(), before),
            }
            let after = bench.driver.tree("").unwrap();
            assert_eq!(
                crate::branches::flat(&after),
                crate::branches::flat(&before)
            );
            bench.learn(&world);
        }
        studio.verify();
    });
}

#[test]
fn an_action_ends_with_a_pause_outlasts_a_crash_and_says_when_it_is_thinned() {
    let world = World::new(1, 1, 1);
    let mut process = world.mount();
    let policy = "all:1h,saves:1y".parse().unwrap();
    process
        .volume
        .writer()
        .unwrap()
        .set_policy(policy, Authority::Passphrase)
        .unwrap();
    work_as(&mut process.driver, 0);
    for (path, seconds) in [("/f", 4), ("/g", 6), ("/f", 0)] {
        process.driver.save(path, &world.rng.noise(50)).unwrap();
        world.advance(Duration::from_secs(seconds));
    }
    process.volume.sync().unwrap();
    process.life.kill();
    world.cut_power();

    let mut process = world.mount();
    let actions = listed(&process.driver);
    let counts: Vec<_> = actions
        .iter()
        .map(|action| (action.added, action.modified))
        .collect();
    assert_eq!(counts, [(0, 1), (2, 0)]);
    for _ in 0..3 {
        world.advance(Duration::from_secs(3600));
        process.driver.save("/later", b"").unwrap();
        process
            .volume
            .writer()
            .unwrap()
            .collect(&mut |_, _| {})
            .unwrap();
    }
    let refusal = undo(&process.driver, actions[1].by.action.unwrap()).unwrap_err();
    assert!(refusal.to_string().contains("thinned"), "{refusal}");
    let versions = process
        .driver
        .files
        .names()
        .versions(&process.driver.caller, b"/f")
        .unwrap();
    let makers: Vec<_> = versions.into_iter().map(|version| version.by).collect();
    assert_eq!(makers, [actions[1].by.clone(), actions[0].by.clone()]);
}
