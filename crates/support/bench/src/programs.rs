//! Programs that keep their own structures in large files: a database server, and a file system in
//! an image.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::shell::{seconds, sh};
use crate::systems::{Instance, System};
use crate::table::Table;
use crate::workloads::{Inputs, PAGE, beside_peers, read_file, read_tree, write_file};
use crate::{Options, Result};

const AGED_BYTES: usize = 512 << 20;
const COLLECTED: &str = "aged, after a collection";
const SNAPSHOTS: usize = 500;
const WRITES_PER_SNAPSHOT: usize = 2000;

/// PostgreSQL refuses to run as root, and the mounts admit only their own user. In a user namespace
/// it is that user under another number.
const POSTGRES: &str = r#"
    PATH=$PATH:$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -1)
    export PGHOST=$PWD PGUSER=bench PGDATABASE=postgres
    unprivileged() { unshare --map-user=1000 --map-group=1000 "$@"; }
"#;

/// It is stopped when this is dropped.
struct Postgres<'a>(&'a Instance);

impl Postgres<'_> {
    fn sh(&self, script: &str) -> Result<()> {
        self.0.sh(&format!("{POSTGRES}{script}")).map(drop)
    }
}

impl Drop for Postgres<'_> {
    fn drop(&mut self) {
        let _ = self.sh("unprivileged pg_ctl -D mnt/data stop");
    }
}

/// The image is mounted at `inner` until this is dropped.
struct Image<'a>(&'a Instance);

impl<'a> Image<'a> {
    fn make(instance: &Instance) -> Result<()> {
        instance.sh("mkdir inner; truncate -s 1G mnt/image; mkfs.ext4 -q -E lazy_itable_init=0,lazy_journal_init=0 mnt/image")?;
        Ok(())
    }

    /// Runs `work` on the image's root, and returns once the disk is synced.
    fn with(instance: &'a Instance, work: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        instance.sh("mount -o loop,noatime mnt/image inner")?;
        let image = Self(instance);
        work(&instance.home.path().join("inner"))?;
        drop(image);
        instance.sync()
    }
}

impl Drop for Image<'_> {
    fn drop(&mut self) {
        let _ = self.0.sh("umount inner");
    }
}

pub fn run(options: &Options) -> Result<()> {
    let inputs = Inputs::prepare(options)?;
    let systems = System::all(options);
    let mut table = Table::default();
    for system in (0..options.rounds).flat_map(|_| &systems) {
        let mut instance = Instance::new(system, &options.scratch)?;
        if options.wants("pgbench") {
            pgbench(&instance, &mut table)?;
        }
        if options.wants("image") {
            image(&mut instance, &inputs, &mut table)?;
        }
    }
    beside_peers(&table);
    if options.wants("aging") {
        aging(options, &inputs)?;
    }
    Ok(())
}

fn pgbench(instance: &Instance, table: &mut Table) -> Result<()> {
    let postgres = Postgres(instance);
    postgres.sh(r#"unprivileged initdb -N -U bench -D mnt/data
        unprivileged pg_ctl -D mnt/data -l postgres.log -o "-h '' -k $PWD" start"#)?;
    instance.sync()?;
    for (row, script) in [
        ("`pgbench`: load a million rows", "pgbench -qi -s 10"),
        (
            "`pgbench`: 8,000 transactions by 4 clients",
            "pgbench -n -c 4 -t 2000",
        ),
    ] {
        let took = seconds(|| postgres.sh(&format!("{script}; psql -c checkpoint")))?;
        table.add(row, instance.system.name, took);
    }
    Ok(())
}

fn image(instance: &mut Instance, inputs: &Inputs, table: &mut Table) -> Result<()> {
    let name = instance.system.name;
    Image::make(instance)?;
    instance.sync()?;
    let untar = |root: &Path| sh(root, "tar -xf $1/tree.tar", &[inputs.folder.path()]).map(drop);
    table.add(
        "ext4 in an image: untar",
        name,
        seconds(|| Image::with(instance, untar))?,
    );
    instance.remount()?;
    let read = |root: &Path| read_tree(root, &mut vec![0; 128 << 10]);
    table.add(
        "ext4 in an image: read the tree",
        name,
        seconds(|| Image::with(instance, read))?,
    );
    Ok(())
}

/// Reads a file in an image when it is new, and after nearly all its pages have been written over.
fn aging(options: &Options, inputs: &Inputs) -> Result<()> {
    let tar = std::fs::read(inputs.folder.path().join("tree.tar"))?;
    // The numbers keep the repeats from being stored only once.
    let mut text: Vec<u8> = tar.iter().copied().cycle().take(AGED_BYTES).collect();
    for (number, page) in (0u64..).zip(text.chunks_mut(PAGE)) {
        page[..8].copy_from_slice(&number.to_le_bytes());
    }
    let mut table = Table::default();
    for (row, content) in [
        ("noise", &inputs.noise[..AGED_BYTES]),
        ("source text", &text),
    ] {
        let mut instance = Instance::new(&System::annal("annal", "store"), &options.scratch)?;
        let mut time_reads = |instance: &mut Instance, column| -> Result<()> {
            for _ in 0..options.rounds {
                instance.remount()?;
                let read = |root: &Path| read_file(&root.join("big"), &mut vec![0; 1 << 20]);
                table.add(row, column, seconds(|| Image::with(instance, read))?);
            }
            Ok(())
        };
        Image::make(&instance)?;
        Image::with(&instance, |root| write_file(&root.join("big"), content))?;
        time_reads(&mut instance, "new")?;
        Image::with(&instance, |root| {
            overwrite(&instance, &root.join("big"), content)
        })?;
        time_reads(&mut instance, "aged")?;
        instance.sh("$ANNAL gc mnt")?;
        time_reads(&mut instance, COLLECTED)?;
    }
    table.print("Reading 512 MiB in an image (s)", "that ÷ new", |row| {
        Some(table.median(row, COLLECTED)? / table.median(row, "new")?)
    });
    Ok(())
}

fn overwrite(instance: &Instance, path: &Path, content: &[u8]) -> Result<()> {
    let file = File::options().write(true).open(path)?;
    let mut random = fastrand::Rng::with_seed(5);
    let mut any_page = || random.usize(..content.len() / PAGE) * PAGE;
    for snapshot in 0..SNAPSHOTS {
        for _ in 0..WRITES_PER_SNAPSHOT {
            file.write_all_at(&content[any_page()..][..PAGE], any_page() as u64)?;
        }
        file.sync_all()?;
        instance.sh(&format!("$ANNAL snapshot create mnt s{snapshot}"))?;
    }
    Ok(())
}
