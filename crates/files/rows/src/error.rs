//! Errors, and the numbers that programs see for them.

use annal_fs::Errno;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// What a local file system would refuse too.
    #[error("{}", std::io::Error::from(*.0).to_string().split(" (os error").next().unwrap_or_default().to_lowercase())]
    Refused(Errno),
    /// A command's request that cannot be met as it stands.
    #[error("{cause}")]
    Declined { cause: String, hint: String },
    /// Whoever asked has gone, or wants no more of the answer.
    #[error("it was stopped")]
    Stopped,
    #[error(transparent)]
    Storage(#[from] annal_log::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::Refused(errno)
    }
}

impl From<annal_engine::Refusal> for Error {
    fn from(refusal: annal_engine::Refusal) -> Self {
        match refusal {
            annal_engine::Refusal::QuotaFull => Errno::DQUOT.into(),
            annal_engine::Refusal::StoresFull => Errno::NOSPC.into(),
            annal_engine::Refusal::Storage(error) => error.into(),
        }
    }
}

impl From<Error> for Errno {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(errno) => errno,
            Error::Declined { .. } => Self::IO,
            Error::Stopped => Self::INTR,
            Error::Storage(
                annal_log::Error::ReadOnly
                | annal_log::Error::Closing
                | annal_log::Error::Unwritable(_),
            ) => Self::ROFS,
            Error::Storage(error) if error.is_full() => Self::NOSPC,
            Error::Storage(error) => {
                tracing::error!("{error}");
                Self::IO
            }
        }
    }
}

pub fn damaged(what: &str) -> Error {
    annal_log::Error::Damaged(what.to_owned()).into()
}

pub fn declined(cause: impl Into<String>, hint: impl Into<String>) -> Error {
    Error::Declined {
        cause: cause.into(),
        hint: hint.into(),
    }
}

/// Fails if this thread works for a command that has ended. Reads of rows call it, so long work
/// need not.
pub fn require_wanted() -> Result<()> {
    if annal_env::is_interrupted() {
        Err(Error::Stopped)
    } else {
        Ok(())
    }
}

/// Ends quietly if whoever asked wants no more.
pub fn unless_stopped<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Stopped) => Ok(None),
        result => result.map(Some),
    }
}

/// Turns one refusal into an absence.
pub fn unless<T>(errno: Errno, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Refused(refusal)) if refusal == errno => Ok(None),
        result => result.map(Some),
    }
}
