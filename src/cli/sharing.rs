//! The commands that share a volume, and their flags.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use annal_fs::Rights;
use annal_wire::PublicKey;
use clap::{Args, Subcommand, ValueEnum};

use super::{Cluster, EtcdFlags, NodeFlags, OpenFlags, TargetArg};
use crate::units;

#[derive(Subcommand)]
pub enum SharingCommand {
    /// Print this user's public key, making one if needed
    #[command(after_help = "Example:\n  annal identity")]
    Identity,
    /// Offer volumes to other machines, until SIGTERM or Ctrl-C
    #[command(
        after_help = "Examples:\n  annal serve team=/srv/vault --listen 0.0.0.0:7447\n  annal serve \
             team=/srv/vault --http 127.0.0.1:8080 --nfs 127.0.0.1:2049 --as design\n  annal \
             serve --cluster http://127.0.0.1:2379 --node n1 --listen 0.0.0.0:7447"
    )]
    Serve(Box<Serve>),
    /// Print a code with which one person can join, and get a folder
    #[command(after_help = "Example:\n  annal invite ~/team/docs design --rights rw")]
    Invite(Invite),
    /// Become a user with the code of an invitation, and mount the volume
    #[command(after_help = "Example:\n  annal join annal-join-… ~/team")]
    Join {
        code: String,
        /// A new or empty folder
        dir: PathBuf,
    },
    /// Say which volumes a cluster of servers offers, and see or change where they are
    #[command(after_help = "Example:\n  annal cluster status --cluster http://127.0.0.1:2379")]
    Cluster(Cluster),
    /// Print the address of a page that browses the files and their history, and serve it until
    /// Ctrl-C
    #[command(after_help = "Example:\n  annal web ~/work")]
    Web(Web),
    /// Add, list or remove the users of a served volume
    #[command(subcommand, after_help = "Example:\n  annal user list ~/team")]
    User(UserCommand),
    /// Put users and groups in groups
    #[command(
        subcommand,
        after_help = "Example:\n  annal group add ~/team staff design sales"
    )]
    Group(GroupCommand),
    /// Set, show or explain who may do what on a served volume
    #[command(
        subcommand,
        after_help = "Example:\n  annal acl set ~/team/docs staff rwx"
    )]
    Acl(AclCommand),
    /// Print a token that lends a folder for a time, or list or revoke such tokens
    #[command(
        after_help = "Example:\n  annal share ~/team/photos --rights r --for 7d\n  annal mount \
             annal://files.example:7447/team ~/photos --token TOKEN"
    )]
    Share(Share),
    /// List who changed what and who was refused, newest first
    #[command(after_help = "Example:\n  annal audit ~/team --user design --since yesterday")]
    Audit(Audit),
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("unproved").multiple(true))]
#[command(group = clap::ArgGroup::new("ports").args(["listen", "http", "nfs", "ninep"]).multiple(true).required(true))]
pub struct Serve {
    /// The name that a volume has in URLs, and any one of its stores or a mount of it
    #[arg(required_unless_present_any = ["cluster", "node"], conflicts_with = "cluster", value_name = "NAME=VOLUME")]
    pub volumes: Vec<OsString>,
    /// Where to take mounts and commands
    #[arg(long, value_name = "HOST:PORT")]
    pub listen: Option<String>,
    /// Where to offer the history browser, WebDAV at /dav/NAME, /metrics and /health
    #[arg(long, value_name = "HOST:PORT")]
    pub http: Option<String>,
    /// Where to offer NFSv3, with the export /NAME
    #[arg(long, value_name = "HOST:PORT", group = "unproved")]
    pub nfs: Option<String>,
    /// Where to offer 9P2000.L, with the attach name NAME
    #[arg(long = "9p", value_name = "HOST:PORT", group = "unproved")]
    pub ninep: Option<String>,
    /// The user whom everyone is taken for over NFS and 9P. Without it they are strangers
    #[arg(long = "as", value_name = "USER", requires = "unproved")]
    pub user: Option<String>,
    #[command(flatten)]
    pub site: SiteFlags,
    #[command(flatten)]
    pub open: OpenFlags,
    #[command(flatten)]
    pub node: NodeFlags,
    #[command(flatten)]
    pub etcd: EtcdFlags,
}

#[derive(Subcommand)]
pub enum OfflineCommand {
    /// Keep a folder of a served volume on this machine, to work in with no server
    #[command(
        after_help = "Examples:\n  annal pin ~/team/docs\n  annal pin --list\n  annal pin ~/team/docs --remove"
    )]
    Pin(Pin),
    /// Return once nothing is unsent or unfetched. It also happens by itself
    #[command(
        after_help = "It exits with 1 if there were conflicts.\n\nExample:\n  annal sync ~/team"
    )]
    Sync {
        #[command(flatten)]
        of: TargetArg,
        /// Send the files as they are now, without the versions in between, if the server refuses one of those
        #[arg(long)]
        only_latest: bool,
    },
}

#[derive(Args)]
pub struct Pin {
    #[arg(default_value = ".")]
    pub path: OsString,
    /// List the pinned folders of its mount
    #[arg(long)]
    pub list: bool,
    /// Leave the folder to the server again
    #[arg(long, conflicts_with = "list")]
    pub remove: bool,
    /// Remove every pin of the mount, and drop what they have not sent
    #[arg(long, requires = "remove")]
    pub discard: bool,
}

#[derive(Args)]
pub struct Invite {
    /// A folder
    pub path: OsString,
    /// The name that they are to have as a user
    pub name: String,
    #[arg(long, default_value = "r", ignore_case = true)]
    pub rights: Lent,
    /// How long the code works. The rights do not end with it
    #[arg(long = "for", value_name = "SPAN", default_value = "7d", value_parser = units::parse_span)]
    pub lasts: Duration,
    /// Where they reach the volume, if that is not as you do. On the server itself it is needed
    #[arg(long, value_name = "annal://HOST:PORT/NAME")]
    pub url: Option<String>,
}

#[derive(Args)]
pub struct Web {
    #[command(flatten)]
    pub target: TargetArg,
    /// Where to take connections. By default it is a free port that only this machine can reach
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:0")]
    pub listen: String,
    #[command(flatten)]
    pub site: SiteFlags,
}

#[derive(Args)]
pub struct SiteFlags {
    /// Speak HTTPS with this chain of PEM certificates
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The PEM key of that certificate
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Another name that browsers call this server by, such as a proxy's
    #[arg(long, value_name = "NAME")]
    pub http_name: Vec<String>,
    /// Let other machines in over plain HTTP, NFS or 9P, which anyone on the way can read and
    /// change
    #[arg(long)]
    pub insecure: bool,
}

#[derive(Subcommand)]
pub enum UserCommand {
    /// Let someone in. For a user who is there with this key, it sets whether they are an admin
    #[command(after_help = "Example:\n  annal user add /srv/vault design annal-key-…")]
    Add {
        target: OsString,
        name: String,
        /// What `annal identity` prints for them
        key: PublicKey,
        /// Give them every right
        #[arg(long)]
        admin: bool,
    },
    /// List the users, with their keys and groups
    #[command(after_help = "Example:\n  annal user list ~/team")]
    List(TargetArg),
    /// Shut someone out, and end their tokens. Their files stay
    #[command(after_help = "Example:\n  annal user remove ~/team design")]
    Remove { target: OsString, name: String },
}

#[derive(Subcommand)]
pub enum GroupCommand {
    /// Add users or groups to a group, making it if needed
    #[command(after_help = "Example:\n  annal group add ~/team staff design sales")]
    Add {
        target: OsString,
        group: String,
        #[arg(value_name = "MEMBER")]
        members: Vec<String>,
    },
    /// List the groups and their members
    #[command(after_help = "Example:\n  annal group list ~/team")]
    List(TargetArg),
    /// Take members out of a group, or with none, remove the group
    #[command(after_help = "Example:\n  annal group remove ~/team staff sales")]
    Remove {
        target: OsString,
        group: String,
        #[arg(value_name = "MEMBER")]
        members: Vec<String>,
    },
}

#[derive(Subcommand)]
pub enum AclCommand {
    /// Give rights on a path and on all below it
    #[command(
        after_help = "Examples:\n  annal acl set ~/team others rx\n  annal acl set ~/team/docs staff rwx"
    )]
    Set {
        #[command(flatten)]
        rule: Rule,
        /// Some of r, w, x (pass through a folder) and o (edit the rules), or `none`
        rights: Rights,
    },
    /// Remove a rule, so that those of the folders above apply again
    #[command(after_help = "Example:\n  annal acl remove ~/team/docs staff")]
    Remove(Rule),
    /// List the rules on a path and on the folders above it
    #[command(after_help = "Example:\n  annal acl show ~/team/docs")]
    Show {
        #[arg(default_value = ".")]
        path: OsString,
    },
    /// Say which rights a user has on a path, and why
    #[command(after_help = "Example:\n  annal acl explain ~/team/docs/plan.txt sales")]
    Explain {
        path: OsString,
        /// A user, or `anyone` for a stranger
        user: String,
    },
}

#[derive(Args)]
pub struct Rule {
    pub path: OsString,
    /// A user, a group, `others` for every user, or `anyone` for strangers too
    pub who: String,
    /// The rule grants nothing, and caps what any rule here or below grants
    #[arg(long)]
    pub ceiling: bool,
}

#[derive(Args)]
#[command(subcommand_negates_reqs = true)]
pub struct Share {
    #[command(subcommand)]
    pub command: Option<ShareCommand>,
    /// A folder. Write one that is named list or revoke as ./list
    #[arg(required = true)]
    pub path: Option<OsString>,
    #[arg(long, default_value = "r", ignore_case = true)]
    pub rights: Lent,
    /// How long the token works
    #[arg(long = "for", value_name = "SPAN", default_value = "7d", value_parser = units::parse_span)]
    pub lasts: Duration,
    /// Open this branch, and no other
    #[arg(long)]
    pub branch: Option<String>,
    /// Open all of the past, and every branch. Otherwise the past starts when the token is issued
    #[arg(long)]
    pub history: bool,
    /// Open only the present
    #[arg(long, conflicts_with = "history")]
    pub no_history: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Lent {
    R,
    Rw,
}

#[derive(Subcommand)]
pub enum ShareCommand {
    /// List your tokens that still work, or as an admin everyone's
    #[command(after_help = "Example:\n  annal share list ~/team")]
    List(TargetArg),
    /// End a token now
    #[command(after_help = "Example:\n  annal share revoke ~/team 4")]
    Revoke {
        target: OsString,
        /// Its number in the list, or the token itself
        share: String,
    },
}

#[derive(Args)]
pub struct Audit {
    #[command(flatten)]
    pub target: TargetArg,
    /// Only this user, or `stranger`, or `share:NUMBER`
    #[arg(long)]
    pub user: Option<String>,
    /// Only from this moment on. A day counts from its start
    #[arg(long, value_name = "MOMENT")]
    pub since: Option<String>,
    /// List at most this many
    #[arg(long, short = 'n', value_name = "COUNT")]
    pub limit: Option<u64>,
}
