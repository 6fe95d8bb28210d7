//! An error as the user sees it: what failed, why, and what to try.

use std::fmt;

use annal_fs::Errno;
use annal_log::Error as LogError;
use annal_store::Contents;
use serde::{Deserialize, Serialize};

use crate::stores;
use crate::text::printable;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    what: Option<String>,
    cause: String,
    hint: String,
    /// Another server of the cluster may do better.
    #[serde(default)]
    pub is_passing: bool,
    /// The volume's keys are destroyed, or too few of its stores are here.
    #[serde(skip)]
    pub only_remains: bool,
    /// The volume has another writer.
    #[serde(skip)]
    pub is_busy: bool,
}

pub type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub fn new(cause: impl fmt::Display, hint: impl fmt::Display) -> Self {
        Self {
            what: None,
            cause: cause.to_string(),
            hint: hint.to_string(),
            is_passing: false,
            only_remains: false,
            is_busy: false,
        }
    }

    /// Says what was being done, unless something more exact has been said.
    pub fn during(mut self, what: impl fmt::Display) -> Self {
        self.what.get_or_insert_with(|| what.to_string());
        self
    }

    pub fn passing(self, is_passing: bool) -> Self {
        Self { is_passing, ..self }
    }

    pub fn hint(&self) -> &str {
        &self.hint
    }

    pub fn cause(&self) -> &str {
        &self.cause
    }

    /// An error from the system about a path.
    pub fn at(path: impl AsRef<std::path::Path>, error: std::io::Error) -> Self {
        Self::new(
            format!("{}: {error}", path.as_ref().display()),
            "check the path and its permissions",
        )
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let lines = [
            self.what.as_deref().unwrap_or("the command failed"),
            &self.cause,
            &self.hint,
        ]
        .map(|line| printable(line.as_bytes()));
        write!(
            out,
            "error: {}\ncause: {}\nhint: {}",
            lines[0], lines[1], lines[2]
        )
    }
}

impl From<LogError> for Failure {
    fn from(error: LogError) -> Self {
        let hint = match &error {
            LogError::NotAVolume {
                contents: Contents::Something,
                ..
            } => "name a path in a mount, or a folder that was given to `annal init`",
            LogError::NotAVolume { location, .. } if location.starts_with("s3://") => {
                "check the bucket, the prefix and the endpoint; to make a new volume there, use \
                 `annal init`"
            }
            LogError::NotAVolume { .. } => {
                "check the name, and that its disk is plugged in; to make a new volume there, \
                 use `annal init`"
            }
            LogError::Occupied {
                is_volume: true, ..
            } => "mount it with `annal mount`, or choose another place",
            LogError::Occupied { .. } => "choose a folder that is empty or does not exist yet",
            LogError::WrongPassphrase => {
                "try again; it is taken from --passphrase-file, --passphrase-command, \
                 ANNAL_PASSPHRASE or a prompt. A store that was away during a change of keys \
                 knows only the old ones"
            }
            LogError::KeysChanged(_) => "name that store, and give the new passphrase",
            LogError::Destroyed => {
                "run `annal key destroy` on each store that was away; then they can be deleted"
            }
            LogError::Removed(_) => {
                "name one of the volume's present stores; this one can be deleted"
            }
            LogError::Diverged(_) => {
                "move that store aside, mount each side by itself, and copy across what you \
                 want to keep"
            }
            LogError::Unwritable(_) => {
                "reconnect the missing stores, or give `annal mount` the flag that the cause names"
            }
            LogError::Store {
                cause: annal_store::Error::CannotLock,
                ..
            } => {
                "make a bucket that has it, as `aws s3api create-bucket \
                 --object-lock-enabled-for-bucket` does"
            }
            LogError::Store {
                cause: annal_store::Error::TooEarly(_),
                ..
            } => "give --as-of that time, or a later one",
            LogError::Store { location, .. } if stores::is_remote(location.as_ref()) => {
                "check the bucket, the endpoint and the credentials; a daemon takes up new keys \
                 from a profile, but keeps the AWS_* variables that it was mounted with"
            }
            LogError::Unsupported(_) => "upgrade annal",
            LogError::Busy(Some(owner)) if owner.cluster.is_some() => {
                "name it by a mount or its annal:// URL, or run `annal cluster remove` first"
            }
            LogError::Busy(_) => {
                "unmount it there; or `annal mount --read-only` follows that writer, and `annal mount --take-over` replaces it"
            }
            LogError::Replaced => "unmount, and mount again once the other writer is done",
            LogError::ReadOnly => {
                "use `annal mount` without `--read-only`, with enough of its stores present"
            }
            LogError::RolledBack { .. } => {
                "bring back the newer stores; if this older copy is what you want, use `annal mount --accept-rollback`"
            }
            LogError::JournalGap(_) => {
                "restore the stores from a copy, or use `annal mount --accept-rollback` to keep all \
                 that came before it"
            }
            LogError::Damaged(_) => {
                "try another of the volume's stores, and run `annal check --repair`"
            }
            _ if error.is_full() => "free some space on that disk",
            LogError::Store { .. } => {
                "check that the store is connected and that you may read and write it; if its \
                 disk has bad sectors, `mount --accept-rollback` reads around them"
            }
            LogError::TooFewStores { .. } => {
                "reconnect the missing stores; `mount --store` names one that has moved, and \
                 `store replace` rebuilds one"
            }
            LogError::Invalid(_) => "see --help",
            LogError::Closing => "mount it again",
            LogError::WouldWait { .. } => "try again",
        };
        let only_remains = matches!(error, LogError::Destroyed | LogError::TooFewStores { .. });
        Self {
            only_remains,
            is_busy: matches!(error, LogError::Busy(_)),
            ..Self::new(error, hint)
        }
    }
}

impl From<annal_volume::Error> for Failure {
    fn from(error: annal_volume::Error) -> Self {
        let hint = match &error {
            annal_volume::Error::Storage(error) => return error.clone().into(),
            annal_volume::Error::Declined { hint, .. } => hint,
            annal_volume::Error::Refused(Errno::NODATA) => {
                return Self::new(
                    "its history was off at that moment",
                    "only a snapshot keeps what is in such a folder",
                );
            }
            annal_volume::Error::Refused(Errno::DQUOT) => {
                "raise the limit with `annal quota`, or see what to free with `annal du --why`"
            }
            annal_volume::Error::Refused(Errno::STALE) => {
                "that moment has been thinned; name another"
            }
            annal_volume::Error::Refused(Errno::NOENT) => {
                "check the spelling and the moment; `ls .@@all` lists every name that a folder \
                 has held"
            }
            annal_volume::Error::Refused(Errno::ACCESS) => {
                "the past needs the permissions of both then and now; on a served volume, see \
                 `annal acl explain`"
            }
            annal_volume::Error::Refused(Errno::NOSPC) => "free some space on the stores' disks",
            annal_volume::Error::Refused(Errno::IO) => "run `annal check`",
            annal_volume::Error::Refused(_) => "check the path",
            annal_volume::Error::Stopped => "run it again",
        };
        Self::new(&error, hint)
    }
}

impl From<Failure> for annal_web::Problem {
    fn from(failure: Failure) -> Self {
        Self::new(500, failure.cause, failure.hint)
    }
}

impl From<annal_wire::Refusal> for Failure {
    fn from(refusal: annal_wire::Refusal) -> Self {
        Self::new(refusal.cause, refusal.hint).passing(refusal.is_passing)
    }
}

impl From<annal_cluster::Error> for Failure {
    fn from(error: annal_cluster::Error) -> Self {
        use annal_cluster::Error;
        let hint = match &error {
            Error::Invalid(_) => "check --cluster and the --etcd flags",
            Error::Unreachable(_) => {
                "check --cluster, --etcd-ca and the certificates, and that most of etcd's \
                 members are running"
            }
            Error::Refused(_) => {
                "check --etcd-user and its password; it needs to read and write the prefix /annal/"
            }
            Error::Full => "compact and defragment it, and then run `etcdctl alarm disarm`",
            Error::NoGateway(_) => {
                "start etcd with --enable-grpc-gateway; one that reads a configuration file has \
                 it off unless that says so"
            }
            Error::Malformed(_) => "upgrade annal, or delete that key with etcdctl",
            Error::NameTaken(_) => "give each server a --node of its own",
            Error::OtherIdentity(_) => {
                "copy the file `identity` from that server's configuration directory"
            }
        };
        Self::new(error, hint)
    }
}
