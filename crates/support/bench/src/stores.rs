//! What redundancy and S3 cost.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::shell::{Process, seconds, sh};
use crate::systems::{Instance, System};
use crate::table::Table;
use crate::workloads::{GIB, noise, read_file, write_file};
use crate::{Options, Result};

const WRITE: &str = "write 1 GiB (s)";
const READ: &str = "read it (s)";

fn time_write(instance: &Instance, noise: &[u8]) -> Result<f64> {
    instance.sync()?;
    seconds(|| write_file(&instance.root().join("big"), noise).and_then(|()| instance.sync()))
}

fn time_read(instance: &Instance) -> Result<f64> {
    seconds(|| read_file(&instance.root().join("big"), &mut vec![0; 1 << 20]))
}

/// The first read after a large write mostly measures how fast the machine finds free pages, so
/// this is the second.
fn time_second_read(instance: &mut Instance) -> Result<f64> {
    instance.remount()?;
    time_read(instance)?;
    instance.remount()?;
    time_read(instance)
}

pub fn spread(options: &Options) -> Result<()> {
    let noise = noise(GIB, 1);
    let mut table = Table::default();
    let systems = [
        System::annal("one folder", "store/0"),
        System::annal("4 of 6", "store/0 store/{1..5} --need 4"),
    ];
    for system in (0..options.rounds).flat_map(|_| &systems) {
        let mut instance = Instance::new(system, &options.scratch)?;
        table.add(WRITE, system.name, time_write(&instance, &noise)?);
        table.add(READ, system.name, time_second_read(&mut instance)?);
        let bytes: f64 = instance
            .sh("du -sb --exclude reserve store | cut -f1")?
            .trim()
            .parse()?;
        instance.sh("rm -rf store/[12]")?;
        table.add(
            "read it with two of the six gone (s)",
            system.name,
            time_second_read(&mut instance)?,
        );
        table.add("space (MiB)", system.name, bytes / f64::from(1 << 20));
    }
    table.print("", "ratio", |row| {
        Some(table.median(row, "4 of 6")? / table.median(row, "one folder")?)
    });
    Ok(())
}

pub fn start_minio(folder: &Path) -> Result<(Process, String)> {
    let address = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    std::fs::create_dir_all(folder.join("data/bucket"))?;
    let mut command = Command::new("minio");
    command
        .args(["server", "--address", &address.to_string(), "data"])
        .current_dir(folder)
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    command.envs([
        ("MINIO_ROOT_USER", "benchmark"),
        ("MINIO_ROOT_PASSWORD", "benchmark"),
        ("MINIO_PROMETHEUS_AUTH_TYPE", "public"),
    ]);
    let minio = Process(
        command
            .envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")])
            .spawn()?,
    );
    sh(
        folder,
        &format!(
            "timeout 30 sh -c 'until curl -sf http://{address}/minio/health/cluster; do sleep \
             0.2; done'"
        ),
        &[],
    )?;
    Ok((minio, format!("http://{address}")))
}

pub fn s3(options: &Options) -> Result<()> {
    let noise = noise(GIB, 1);
    let mut table = Table::default();
    let tree = options.tree.canonicalize()?;
    for _ in 0..options.rounds {
        let folder = tempfile::TempDir::with_prefix_in("annal-bench-", &options.scratch)?;
        let (_minio, endpoint) = start_minio(folder.path())?;
        let run = |script: &str| sh(folder.path(), script, &[&tree]);
        write_file(&folder.path().join("big"), &noise)?;
        run("tar -cf tree.tar -C $1 .; sync -f .")?;
        let rclone = format!(
            "env -u AWS_CA_BUNDLE rclone --config /dev/null --s3-provider Minio --s3-env-auth \
             --s3-endpoint {endpoint}"
        );
        table.add(
            WRITE,
            "rclone",
            seconds(|| run(&format!("{rclone} copyto big :s3:bucket/plain; sync -f .")).map(drop))?,
        );
        table.add(
            READ,
            "rclone",
            seconds(|| run(&format!("{rclone} copyto :s3:bucket/plain back")).map(drop))?,
        );

        let mut instance = Instance::new(
            &System::annal("annal", &format!("s3://bucket/volume?endpoint={endpoint}")),
            &options.scratch,
        )?;
        table.add(WRITE, "annal", time_write(&instance, &noise)?);
        instance.remount()?;
        table.add(READ, "annal", time_read(&instance)?);
        // The server counts, so that retries are included.
        let count = format!(
            "curl -sf {endpoint}/minio/metrics/v3/api/requests | awk \
             '/^minio_api_requests_total/ {{ n += $2 }} END {{ print n }}'"
        );
        let before: f64 = run(&count)?.trim().parse()?;
        sh(
            &instance.root(),
            "tar -xf $1",
            &[&folder.path().join("tree.tar")],
        )?;
        instance.unmount()?;
        table.add(
            "requests to unpack the tree and unmount",
            "annal",
            run(&count)?.trim().parse::<f64>()? - before,
        );
    }
    table.print("", "rclone ÷ annal", |row| {
        Some(table.median(row, "rclone")? / table.median(row, "annal")?)
    });
    Ok(())
}
