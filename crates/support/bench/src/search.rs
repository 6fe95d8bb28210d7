//! Searching text beside other programs, and searching a volume's names and history.

use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use crate::shell::{seconds, sh};
use crate::systems::{Instance, System};
use crate::table::Table;
use crate::{Options, Result};

const TEXT_BYTES: u64 = 100_000_000;
/// For agrep and annal, and for the others.
const PATTERNS: [(&str, &str); 3] = [
    ("implementations", "implementations"),
    ("mapping", "mapping"),
    ("rec[a-z]iver#pointer", "rec[a-z]iver.*pointer"),
];
const SNAPSHOTS: usize = 100;

pub fn run(options: &Options) -> Result<()> {
    let home = tempfile::TempDir::with_prefix_in("annal-bench-", &options.scratch)?;
    // Only text, with no line longer than agrep can take.
    let gather = format!(
        "set +o pipefail; while grep -rIhv -D skip '.\\{{1000\\}}' $1; do :; done | head -c \
         {TEXT_BYTES} | iconv -cf utf-8 -t utf-8 >text; sync text"
    );
    sh(home.path(), &gather, &[&options.tree.canonicalize()?])?;
    let parts = [
        ("text", text as fn(&Options, &Path) -> _),
        ("names", names),
        ("history", history),
    ];
    let wanted = parts.iter().filter(|(name, _)| {
        options.only.is_empty() || options.only.iter().any(|only| only == name)
    });
    for (_, part) in wanted {
        part(options, &home.path().join("text"))?;
    }
    Ok(())
}

/// Each program prints the lines to a file, since some stop early if that is `/dev/null`.
fn text(options: &Options, text: &Path) -> Result<()> {
    let annal = std::env::current_exe()?.with_file_name("annal");
    let output = text.with_file_name("output");
    let mut table = Table::default();
    let mut time = |row: &str, name, program: &Path, flags: &[&str], input: &Path| -> Result<()> {
        let mut command = Command::new(program);
        command
            .args(flags)
            .arg(input)
            .env("LC_ALL", "C.UTF-8")
            .stdout(std::fs::File::create(&output)?);
        let taken = seconds(|| Ok(command.status().map(drop)?))?;
        if std::fs::metadata(&output)?.len() == 0 {
            return Err(format!("{name} found nothing for {row}").into());
        }
        table.add(row, name, taken * 1e3);
        Ok(())
    };
    for _ in 0..options.rounds {
        for ((own, regex), errors) in PATTERNS
            .iter()
            .flat_map(|pattern| (0..4).map(move |errors| (pattern, errors)))
        {
            let row = format!("`{own}`, {errors}");
            let flag = format!("-{errors}");
            if errors > 0 {
                time(&row, "agrep", "agrep".as_ref(), &[&flag, own], text)?;
                time(
                    &row,
                    "ugrep -Z",
                    "ugrep".as_ref(),
                    &[&format!("-Z{errors}"), regex],
                    text,
                )?;
            } else {
                time(&row, "ripgrep", "rg".as_ref(), &[regex], text)?;
            }
            time(&row, "annal", &annal, &["grep", &flag, own], text)?;
        }
        time(
            "the tree's files, `mapping`, 0",
            "ripgrep",
            "rg".as_ref(),
            &["-uu", "mapping"],
            &options.tree,
        )?;
        time(
            "the tree's files, `mapping`, 0",
            "annal",
            &annal,
            &["grep", "mapping"],
            &options.tree,
        )?;
    }
    table.print("Pattern, errors (ms)", "fastest peer ÷ annal", |row| {
        let peers = ["agrep", "ugrep -Z", "ripgrep"]
            .into_iter()
            .filter_map(|peer| table.median(row, peer));
        Some(peers.reduce(f64::min)? / table.median(row, "annal")?)
    });
    Ok(())
}

fn names(options: &Options, _: &Path) -> Result<()> {
    let mut instance = Instance::new(&System::annal("annal", "store"), &options.scratch)?;
    let mut table = Table::default();
    crate::history::write_tar(&instance.home.path().join("files.tar"), 1_000_000)?;
    instance.sh(
        "$ANNAL import files.tar mnt; mkdir disk; tar -xf files.tar -C disk --no-same-owner; rm \
         files.tar; sync -f disk",
    )?;
    for _ in 0..options.rounds {
        instance.remount()?;
        for (row, script) in [
            (
                "`annal find`, first after mounting",
                "$ANNAL find 765432 mnt",
            ),
            ("`annal find`", "$ANNAL find 765432 mnt"),
            ("`annal find -1`", "$ANNAL find -1 765432 mnt"),
            ("`annal find --history`", "$ANNAL find --history 765432 mnt"),
            (
                "`find -name` on the bare disk",
                "find disk -name '*765432*'",
            ),
        ] {
            table.add(
                row,
                "ms",
                seconds(|| {
                    instance
                        .sh(&format!("{script} | grep -c 76/54/765432"))
                        .map(drop)
                })? * 1e3,
            );
        }
    }
    table.print("A million names", "", |_| None);
    Ok(())
}

/// Between snapshots, a hundredth of a tree's files change, or of one large file's bytes.
fn history(options: &Options, text: &Path) -> Result<()> {
    let mut instance = Instance::new(&System::annal("annal", "store"), &options.scratch)?;
    let mut table = Table::default();
    let root = instance.root();
    let rng = &mut fastrand::Rng::with_seed(1);
    sh(
        instance.home.path(),
        "$ANNAL import $1 mnt/tree; cp $2 mnt/large",
        &[&options.tree.canonicalize()?, text],
    )?;
    let files = instance.sh("cd mnt; find tree -type f")?;
    let source = std::fs::read(text)?;
    let files: Vec<&str> = files.lines().collect();
    for column in ["1 snapshot", "100 snapshots"] {
        for snapshot in (1..SNAPSHOTS).filter(|_| column != "1 snapshot") {
            for file in rng.choose_multiple(&files, files.len() / 100) {
                writeln!(
                    std::fs::File::options()
                        .append(true)
                        .open(root.join(file))?,
                    "// {snapshot}"
                )?;
            }
            let large = std::fs::File::options()
                .write(true)
                .open(root.join("large"))?;
            let part = source.len() / 100;
            let start = rng.usize(..source.len() - part);
            let changed = source[start..start + part]
                .split_inclusive(|byte| *byte == b'\n')
                .rev()
                .flatten();
            large.write_all_at(
                &changed.copied().collect::<Vec<u8>>(),
                rng.u64(..(source.len() - part) as u64),
            )?;
            drop(large);
            instance.sh(&format!("$ANNAL snapshot create mnt s{snapshot}x"))?;
        }
        for (row, path) in (0..options.rounds)
            .flat_map(|_| [("the tree", "tree"), ("one file of 100 MB", "large")])
        {
            instance.remount()?;
            let search = format!(
                "$ANNAL grep -1 --history 'crash the prograam' mnt/{path} >found || [ $? = 1 ]"
            );
            table.add(row, column, seconds(|| instance.sh(&search).map(drop))?);
        }
    }
    table.print("`grep -1 --history` (s)", "ratio", |row| {
        Some(table.median(row, "100 snapshots")? / table.median(row, "1 snapshot")?)
    });
    Ok(())
}
