//! A store that is a prefix in an S3 bucket.

use std::future::Future;
use std::ops::Range;
use std::sync::{Arc, LazyLock, OnceLock, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use object_store::aws::AmazonS3;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode, PutPayload};

use crate::s3_address::{S3Address, Variables};
use crate::{Cache, Contents, Error, Listed, Lock, Reading, Result, Space, Store};

/// A call, with all its retries, gets this long and then one second more for each [`SLOWEST_BYTES_PER_SECOND`].
const PATIENCE: Duration = Duration::from_secs(30);
const SLOWEST_BYTES_PER_SECOND: u64 = 32 << 10;

static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(2).thread_name("annal-s3").enable_all().build().expect("the system can start threads")
});

pub struct S3 {
    this: Weak<Self>,
    cache: Option<Arc<Cache>>,
    location: String,
    variables: Variables,
    /// Made at the first call, so that a store which is wrongly described is away like any other that fails.
    client: OnceLock<Result<Client>>,
}

struct Client {
    bucket: AmazonS3,
    prefix: Path,
}

impl Client {
    fn path(&self, name: &str) -> Path {
        self.prefix.parts().chain(name.split('/').map(Into::into)).collect()
    }
}

impl S3 {
    /// `variables` gives the usual `AWS_*` settings.
    pub fn new(location: &str, variables: Variables, cache: Option<Arc<Cache>>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            cache,
            location: location.to_owned(),
            variables,
            client: OnceLock::new(),
        })
    }

    fn call<'a, T, F: Future<Output = object_store::Result<T>>>(
        &'a self,
        bytes: u64,
        call: impl FnOnce(&'a Client) -> F,
    ) -> Result<T> {
        let connect = || {
            let address = S3Address::parse(&self.location)?;
            Ok(Client { bucket: address.connect(&self.variables)?, prefix: address.prefix })
        };
        let client = self.client.get_or_init(connect).as_ref().map_err(Error::clone)?;
        let patience = PATIENCE + Duration::from_secs(bytes / SLOWEST_BYTES_PER_SECOND);
        let answer = RUNTIME.block_on(async { tokio::time::timeout(patience, call(client)).await });
        answer.map_err(|_| Error::Failed("the server does not answer in time".into()))?.map_err(explain)
    }

    fn write(&self, name: &str, parts: &[&[u8]], mode: PutMode) -> Result<()> {
        let payload: PutPayload = parts.iter().map(|part| Bytes::copy_from_slice(part)).collect();
        let size = payload.content_length() as u64;
        self.call(size, |s3| async { s3.bucket.put_opts(&s3.path(name), payload, mode.into()).await }).map(drop)
    }

    /// Shorter than asked if the object ends in the range.
    pub(crate) fn get_range(&self, name: &str, range: Range<u64>) -> Result<Bytes> {
        self.call(range.end - range.start, |s3| async { s3.bucket.get_range(&s3.path(name), range).await })
    }
}

/// The library's messages are whole HTTP exchanges. This finds the cause in them.
fn explain(error: object_store::Error) -> Error {
    let text = error.to_string();
    let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<')).map_or("", |(code, _)| code);
    let failed = |cause: &str| Error::Failed(cause.into());
    match (&error, code) {
        (_, "NoSuchBucket") => failed("the bucket does not exist"),
        (_, "InvalidRange") => Error::Short,
        (_, "XMinioStorageFull" | "XMinioAdminBucketQuotaExceeded" | "QuotaExceeded") => Error::Full,
        (_, "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "ExpiredToken" | "InvalidToken" | "AccessDenied") => {
            Error::Failed(format!("the server refuses the credentials ({code})"))
        }
        (object_store::Error::NotFound { .. }, _) => Error::NotFound,
        (object_store::Error::AlreadyExists { .. }, _) => Error::Exists,
        (object_store::Error::PermissionDenied { .. } | object_store::Error::Unauthenticated { .. }, _) => {
            failed("the server refuses the credentials")
        }
        (_, "") => {
            let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
            Error::Failed(causes.last().map_or(text.clone(), ToString::to_string).chars().take(300).collect())
        }
        _ => Error::Failed(format!("the server answers {}", code.chars().take(100).collect::<String>())),
    }
}

impl Store for S3 {
    fn location(&self) -> &str {
        &self.location
    }

    fn contents(&self) -> Result<Contents> {
        let first = self.call(0, |s3| async { s3.bucket.list(Some(&s3.prefix)).next().await.transpose() })?;
        Ok(first.map_or(Contents::Empty, |_| Contents::Something))
    }

    fn prepare(&self) -> Result<()> {
        Ok(())
    }

    fn put(&self, name: &str, parts: &[&[u8]]) -> Result<()> {
        self.write(name, parts, PutMode::Overwrite)
    }

    fn create(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.write(name, &[bytes], PutMode::Create)
    }

    fn is_local(&self) -> bool {
        false
    }

    fn append(&self, _: &str, _: u64, _: &[&[u8]]) -> Result<()> {
        Err(Error::Failed("S3 cannot append".into()))
    }

    fn get(&self, name: &str) -> Result<Vec<u8>> {
        let reply = self.call(0, |s3| async { s3.bucket.get(&s3.path(name)).await })?;
        if reply.meta.size > crate::MAX_OBJECT_BYTES {
            return Err(Error::too_large(name));
        }
        Ok(self.call(reply.meta.size, |_| reply.bytes())?.into())
    }

    fn read_at(&self, name: &str, offset: u64, buffer: &mut [u8], how: Reading) -> Result<()> {
        // Runs have a mirror of their own.
        match (self.cache.as_ref().zip(self.this.upgrade()).filter(|_| name.starts_with("pack/")), how) {
            (None, Reading::IfReady) => return Err(Error::NotFound),
            (Some((cache, this)), Reading::Cached | Reading::IfReady) => {
                return cache.read(&this, name, offset, buffer, how == Reading::Cached);
            }
            _ => {}
        }
        let bytes =
            if buffer.is_empty() { Bytes::new() } else { self.get_range(name, offset..offset + buffer.len() as u64)? };
        (bytes.len() == buffer.len()).then(|| buffer.copy_from_slice(&bytes)).ok_or(Error::Short)
    }

    fn distrust(&self, name: &str) {
        self.cache.as_ref().inspect(|cache| cache.discard(self, name));
    }

    fn exists(&self, name: &str) -> Result<bool> {
        // The answer to a HEAD has no body, so it could not tell a missing object from a missing bucket.
        match self.get_range(name, 0..1) {
            Ok(_) | Err(Error::Short) => Ok(true),
            Err(Error::NotFound) => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn list(&self, shelf: &str) -> Result<Vec<Listed>> {
        let (mut pages, mut listed) =
            (self.call(0, |s3| async { Ok(s3.bucket.list(Some(&s3.path(shelf)))) })?, Vec::new());
        // The time limit is for each part, since a large volume has many pages.
        loop {
            let part: Vec<_> = self.call(0, |_| pages.by_ref().take(1000).try_collect())?;
            listed.extend(part.iter().map(|object| Listed {
                name: format!("{shelf}/{}", object.location.filename().unwrap_or_default()),
                bytes: object.size,
            }));
            if part.len() < 1000 {
                listed.sort();
                return Ok(listed);
            }
        }
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.distrust(name);
        let deleted = self.call(0, |s3| async { s3.bucket.delete(&s3.path(name)).await });
        if deleted == Err(Error::NotFound) { Ok(()) } else { deleted }
    }

    fn space(&self) -> Result<Option<Space>> {
        Ok(None)
    }

    fn lock(&self) -> Result<Lock> {
        Ok(Lock::Unsupported)
    }

    fn tidy(&self) -> Result<()> {
        Ok(())
    }
}
