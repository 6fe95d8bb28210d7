//! Errors, and the numbers that programs see for them.

use annal_fs::Errno;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// What a local file system would refuse too.
    #[error("{}", std::io::Error::from(*.0).to_string().split(" (os error").next().unwrap_or_default().to_lowercase())]
    Refused(Errno),
    #[error(transparent)]
    Storage(#[from] annal_log::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::Refused(errno)
    }
}

impl From<Error> for Errno {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(errno) => errno,
            Error::Storage(annal_log::Error::ReadOnly | annal_log::Error::Unwritable(_)) => Self::ROFS,
            Error::Storage(error) if error.is_full() => Self::NOSPC,
            Error::Storage(error) => {
                tracing::error!("{error}");
                Self::IO
            }
        }
    }
}

pub(crate) fn damaged(what: &str) -> Error {
    annal_log::Error::Damaged(what.to_owned()).into()
}
