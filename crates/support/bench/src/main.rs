//! Measures annal beside its peers, in one run on one disk, and prints Markdown tables.
//!
//! It drives the built program from outside, as a user would. Timed tests were rejected: a figure
//! means something only beside a peer's from the same minute.

mod actions;
mod backup;
mod branches;
mod chart;
mod cluster;
mod costs;
mod fairness;
mod gateways;
mod history;
mod jobs;
mod network;
mod offline;
mod programs;
mod relay;
mod saves;
mod scale;
mod search;
mod shell;
mod stores;
mod systems;
mod table;
mod workloads;

use std::path::PathBuf;

use clap::{Parser, Subcommand};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Parser)]
#[command(about)]
pub struct Options {
    #[command(subcommand)]
    suite: Suite,
    /// A source tree to work with
    #[arg(long, global = true, default_value = "/usr/include")]
    pub tree: PathBuf,
    /// A folder on the disk to measure
    #[arg(long, global = true, default_value = "/var/tmp")]
    pub scratch: PathBuf,
    /// Each figure is the median of this many
    #[arg(long, global = true, default_value_t = 5)]
    pub rounds: usize,
    /// Only the systems whose names start with one of these
    #[arg(long, global = true, value_delimiter = ',')]
    pub systems: Vec<String>,
    /// Only the workloads whose names contain one of these
    #[arg(long, global = true, value_delimiter = ',')]
    pub only: Vec<String>,
    /// The full path of another build of annal, for `peers`, `programs`, `saves` and `branches`
    #[arg(long, global = true)]
    pub baseline: Option<PathBuf>,
}

impl Options {
    /// Whether `--only` allows a workload.
    pub fn wants(&self, workload: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|part| workload.contains(part))
    }

    /// Keeps those that `--systems` allows.
    pub fn choose(&self, systems: &mut Vec<systems::System>) {
        let is_named = |name: &str| self.systems.iter().any(|start| name.starts_with(start));
        systems.retain(|system| self.systems.is_empty() || is_named(system.name));
    }
}

#[derive(Subcommand)]
enum Suite {
    /// Everyday work, beside gocryptfs, securefs and the bare disk
    Peers {
        /// Also draw the result in this SVG file
        #[arg(long)]
        chart: Option<PathBuf>,
    },
    /// PostgreSQL, and ext4 in an image, beside the same. Needs root, for the loop device
    Programs,
    /// What the daemon does for each workload of `peers`, counted with strace
    Costs,
    /// Saves beside a large copy, on a disk and on S3 over a slow link. Needs `minio` on the PATH
    Saves,
    /// Any 4 of 6 folders, beside one folder
    Spread,
    /// A volume on MinIO, beside rclone. Needs `minio` on the PATH
    S3,
    /// Snapshots, branches, diffs and merges on a volume of a million files, beside one of a
    /// thousand
    History,
    /// Listing and undoing actions among a million files and 100,000 actions
    Actions,
    /// Jobs, beside bubblewrap, fuse-overlayfs and `git worktree`
    Jobs,
    /// Pinned folders beside Syncthing and Unison, and with no server beside a local mount
    Offline,
    /// What a further mounted branch costs, and saves on one while another is restored
    Branches,
    /// Backing the tree up and restoring it, beside restic and borg. Needs `minio` on the PATH
    Backup,
    /// The size of a volume while SQLite writes to it for ten minutes, with history kept for 30 s
    Database,
    /// What an entry, a mount and memory cost as a volume grows
    Scale {
        /// How many files it grows to
        #[arg(long, default_value_t = 2_000_000)]
        files: usize,
        /// The size of one large file, in GiB
        #[arg(long, default_value_t = 20)]
        large: usize,
    },
    /// The latency of small requests while the volume works in the background, beside that when it
    /// is idle
    Fairness,
    /// A served volume through a relay that adds delay, beside sshfs. Needs root, for sshd
    Network,
    /// WebDAV and NFS beside `rclone serve`, on a plain folder and on gocryptfs. Needs rclone 1.65
    /// or later on the PATH
    Gateways,
    /// Searching the tree's text beside agrep, ugrep and ripgrep, a million names, and a hundred
    /// snapshots
    Search,
    /// How long a kill or a move pauses a client, and what 200 volumes cost three servers. Needs
    /// `minio` and `etcd`
    Cluster,
}

fn main() -> Result<()> {
    let options = Options::parse();
    match options.suite {
        Suite::Spread => stores::spread(&options),
        Suite::Programs => programs::run(&options),
        Suite::Saves => saves::run(&options),
        Suite::S3 => stores::s3(&options),
        Suite::History => history::run(&options),
        Suite::Actions => actions::run(&options),
        Suite::Jobs => jobs::run(&options),
        Suite::Offline => offline::run(&options),
        Suite::Branches => branches::run(&options),
        Suite::Backup => backup::run(&options),
        Suite::Database => history::database(&options),
        Suite::Scale { files, large } => scale::run(&options, files, large),
        Suite::Fairness => fairness::run(&options),
        Suite::Peers { ref chart } => workloads::run(&options, chart.as_deref()),
        Suite::Network => network::run(&options),
        Suite::Gateways => gateways::run(&options),
        Suite::Search => search::run(&options),
        Suite::Cluster => cluster::run(&options),
        Suite::Costs => costs::run(&options),
    }
}
