//! The commands that run a cluster, and their flags.

use std::ffi::OsString;
use std::path::PathBuf;

use annal_api::remote;
use clap::{Args, Subcommand};

use crate::units;

#[derive(Args)]
pub struct Cluster {
    #[command(subcommand)]
    pub command: ClusterCommand,
    #[command(flatten)]
    pub etcd: EtcdFlags,
}

#[derive(Subcommand)]
pub enum ClusterCommand {
    /// Have the cluster serve a volume, which the servers' passphrase must open
    #[command(
        after_help = "Example:\n  annal cluster add team s3://bucket/team --cluster http://127.0.0.1:2379"
    )]
    Add {
        /// The name that it has in URLs
        #[arg(value_parser = parse_name)]
        name: String,
        /// One of its stores, on S3
        #[arg(value_name = "VOLUME")]
        store: OsString,
    },
    /// Stop serving a volume, and return once it is closed. Nothing in its stores is deleted
    #[command(after_help = "Example:\n  annal cluster remove team --cluster http://127.0.0.1:2379")]
    Remove { name: String },
    /// List the servers, and which of them holds each volume
    #[command(after_help = "Example:\n  annal cluster status --cluster http://127.0.0.1:2379")]
    Status,
    /// Move a volume to a server, and keep it there for as long as that runs
    #[command(
        after_help = "Example:\n  annal cluster move team n2 --cluster http://127.0.0.1:2379"
    )]
    Move {
        name: String,
        /// Without one, the cluster places the volume by load again
        node: Option<String>,
    },
    /// Move every volume off a server, and give it no more until it is restarted
    #[command(after_help = "Example:\n  annal cluster drain n2 --cluster http://127.0.0.1:2379")]
    Drain {
        node: String,
        /// Let it take volumes again
        #[arg(long)]
        undo: bool,
    },
}

#[derive(Args)]
#[command(next_help_heading = "Reaching etcd")]
pub struct EtcdFlags {
    /// The members of etcd, as http://HOST:PORT or https://HOST:PORT, with commas between
    #[arg(long, global = true, value_name = "ETCD_URL", value_delimiter = ',')]
    pub cluster: Vec<String>,
    /// Trust the authorities in this PEM file instead of the system's
    #[arg(long, global = true, value_name = "FILE")]
    pub etcd_ca: Option<PathBuf>,
    /// Present the certificate in this PEM file
    #[arg(long, global = true, value_name = "FILE", requires = "etcd_key")]
    pub etcd_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, global = true, value_name = "FILE", requires = "etcd_cert")]
    pub etcd_key: Option<PathBuf>,
    /// Log in as this user, with the password in ANNAL_ETCD_PASSWORD or --etcd-password-file
    #[arg(long, global = true, value_name = "USER")]
    pub etcd_user: Option<String>,
    /// Read the password from the first line of this file
    #[arg(long, global = true, value_name = "FILE", requires = "etcd_user")]
    pub etcd_password_file: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "In a cluster")]
pub struct NodeFlags {
    /// This server's name
    #[arg(long, value_name = "NAME", value_parser = parse_name, requires_all = ["cluster", "listen"])]
    #[arg(conflicts_with_all = ["volumes", "http", "nfs", "ninep", "moved", "take_over", "degraded", "accept_rollback"])]
    pub node: Option<String>,
    /// Where clients reach this server, if that is not at --listen
    #[arg(long, value_name = "HOST:PORT", requires = "node")]
    pub advertise: Option<String>,
    /// How much of --memory each open volume gets, at least 64MiB
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = units::parse_size, requires = "node")]
    pub volume_memory: u64,
}

fn parse_name(text: &str) -> Result<String, String> {
    if remote::is_volume_name(text) {
        Ok(text.into())
    } else {
        Err("a name is up to 64 letters, digits and . _ -".into())
    }
}
