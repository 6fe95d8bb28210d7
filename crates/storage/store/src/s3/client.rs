//! A bucket as it is reached with the keys of the moment, and calls that outlast passing trouble.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use aws_credential_types::Credentials;
use bytes::Bytes;
use object_store::aws::{AmazonS3, AmazonS3Builder, AwsAuthorizer, AwsCredential, Checksum};
use object_store::client::HttpRequest;
use parking_lot::Mutex;
use reqwest::header::HeaderMap;
use tracing::subscriber::NoSubscriber;

use super::outage::{Attempts, Outage};
use super::profile::Profile;
use super::refusal::{Refusal, Remedy};
use super::server::Server;
use super::{ProfileFiles, S3Address, Throttle};
use crate::{Error, Result};

/// Keys are renewed this long before they end, or halfway through a shorter life.
const RENEW_AHEAD: Duration = Duration::from_secs(300);
const RENEW_AT_MOST_EVERY: Duration = Duration::from_secs(5);
/// One for the region, and one for the form of the address.
const MAX_CORRECTIONS: usize = 2;

static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder
        .worker_threads(2)
        .thread_name("annal-s3")
        .enable_all()
        .build()
        .expect("the system can start threads")
});

pub(super) struct Client {
    pub address: S3Address,
    pub outage: Outage,
    /// It counts only if it is set before the first call.
    pub throttle: OnceLock<Arc<Throttle>>,
    files: ProfileFiles,
    session: Mutex<Option<Arc<Session>>>,
    /// Held while keys are looked for.
    renewing: Mutex<()>,
    /// Only a bucket that has asked gets checksums: hashing every byte again halves the speed, and
    /// some servers refuse the header.
    wants_checksums: AtomicBool,
}

/// A server and one set of keys.
struct Session {
    server: Arc<Server>,
    keys: Credentials,
    renew_at: Option<SystemTime>,
    plain: AmazonS3,
    with_checksums: AmazonS3,
}

impl Client {
    pub fn new(address: S3Address, files: ProfileFiles) -> Self {
        Self {
            address,
            outage: Outage::default(),
            throttle: OnceLock::new(),
            files,
            session: Mutex::default(),
            renewing: Mutex::default(),
            wants_checksums: AtomicBool::new(false),
        }
    }

    /// Makes a request, and makes it again for as long as its failure may pass.
    pub fn call<T>(
        &self,
        request: impl AsyncFn(&AmazonS3) -> object_store::Result<T>,
    ) -> Result<T> {
        self.persist(async |session, has_checksum| {
            let bucket = if has_checksum {
                &session.with_checksums
            } else {
                &session.plain
            };
            request(bucket)
                .await
                .map_err(|error| Refusal::within(&error))
        })
    }

    /// The same, for a request that the library has no call for. `build` gets the bucket's URL.
    pub fn send(&self, build: impl Fn(&str) -> Result<HttpRequest>) -> Result<(HeaderMap, Bytes)> {
        self.persist(async |session, _| {
            let server = &session.server;
            let mut request = build(&server.bucket_url()).map_err(Refusal::lasting)?;
            let keys = AwsCredential {
                key_id: session.keys.access_key_id().into(),
                secret_key: session.keys.secret_access_key().into(),
                token: session.keys.session_token().map(Into::into),
            };
            let signer = AwsAuthorizer::new(&keys, "s3", &server.region).with_sign_payload(false);
            signer
                .try_authorize(&mut request, None)
                .map_err(|error| Refusal::within(&error))?;
            let (head, body) = server
                .transport
                .exchange_unless_silent(request)
                .await?
                .into_parts();
            let body = body
                .bytes()
                .await
                .map_err(|error| Refusal::new(error.to_string(), Remedy::None))?;
            Ok((head.headers, body))
        })
    }

    /// `request` is told whether the bucket wants checksums.
    fn persist<T>(
        &self,
        request: impl AsyncFn(&Session, bool) -> std::result::Result<T, Refusal>,
    ) -> Result<T> {
        let mut attempts = Attempts::default();
        let mut has_tried_other_keys = false;
        let mut corrections = 0;
        loop {
            let session = self.session()?;
            let has_checksum = self.wants_checksums.load(Ordering::Relaxed);
            let mut refusal = match RUNTIME.block_on(request(&session, has_checksum)) {
                Ok(answer) => {
                    self.outage.end();
                    return Ok(answer);
                }
                Err(refusal) => refusal,
            };
            let correction = refusal.correction.as_ref();
            if corrections < MAX_CORRECTIONS
                && let Some(server) = correction.and_then(|it| session.server.corrected(it))
            {
                corrections += 1;
                let corrected = Session::new(Arc::new(server), session.keys.clone())?;
                *self.session.lock() = Some(Arc::new(corrected));
                continue;
            }
            match refusal.remedy {
                Remedy::None if refusal.is_an_answer() => self.outage.end(),
                Remedy::AddChecksum if !has_checksum => {
                    self.wants_checksums.store(true, Ordering::Relaxed);
                    continue;
                }
                Remedy::AwaitKeys | Remedy::TryOtherKeys => match self.renew(Some(&session)) {
                    // Some sources give other keys each time, so only the first are tried without a
                    // pause.
                    Ok(renewed) if renewed.keys != session.keys && !has_tried_other_keys => {
                        has_tried_other_keys = true;
                        continue;
                    }
                    Ok(_) => {}
                    // The file may be half written.
                    Err(error) => {
                        refusal = Refusal::new(format!("{refusal}, and {error}"), Remedy::AwaitKeys)
                    }
                },
                _ => {}
            }
            match self
                .outage
                .pause_after(refusal.remedy, &mut attempts, Instant::now())
            {
                Some(pause) => std::thread::sleep(pause),
                None => return Err(refusal.error),
            }
        }
    }

    fn session(&self) -> Result<Arc<Session>> {
        let Some(session) = self.session.lock().clone() else {
            return self.renew(None);
        };
        let is_due = session
            .renew_at
            .is_some_and(|time| time <= SystemTime::now());
        if !is_due || self.renewing.is_locked() {
            return Ok(session);
        }
        // The old keys serve until the server refuses them.
        Ok(self.renew(Some(&session)).unwrap_or(session))
    }

    /// Looks for keys again, unless another call has done so since `old` was in use.
    fn renew(&self, old: Option<&Arc<Session>>) -> Result<Arc<Session>> {
        let _one_at_a_time = self.renewing.lock();
        if let Some(current) = self.session.lock().clone()
            && old.is_none_or(|old| !Arc::ptr_eq(old, &current))
        {
            return Ok(current);
        }
        // The SDK logs key identifiers and what a `credential_process` printed. Its errors are
        // reported as ours.
        let found = tracing::subscriber::with_default(NoSubscriber::new(), || {
            RUNTIME.block_on(self.find_keys(old))
        });
        let (server, keys) = match (&found, old) {
            (Ok(found), _) => found.clone(),
            // A new session with the old keys puts off the next attempt.
            (Err(_), Some(old)) => (old.server.clone(), old.keys.clone()),
            (Err(error), None) => return Err(error.clone()),
        };
        let session = Arc::new(Session::new(server, keys)?);
        *self.session.lock() = Some(session.clone());
        found.map(|_| session)
    }

    async fn find_keys(&self, old: Option<&Arc<Session>>) -> Result<(Arc<Server>, Credentials)> {
        let profile = Profile::read(&self.address, &self.files).await?;
        let server = match old {
            Some(old) => old.server.clone(),
            None => Arc::new(Server::new(
                &self.address,
                &profile,
                self.throttle.get().cloned(),
            )?),
        };
        let keys = server.sources.find(&self.address, &profile).await?;
        Ok((server, keys))
    }
}

impl Session {
    fn new(server: Arc<Server>, keys: Credentials) -> Result<Self> {
        // With keys given, the library looks for none of its own.
        let mut builder = server
            .builder()
            .with_access_key_id(keys.access_key_id())
            .with_secret_access_key(keys.secret_access_key());
        if let Some(token) = keys.session_token() {
            builder = builder.with_token(token);
        }
        let build = |builder: AmazonS3Builder| {
            builder
                .build()
                .map_err(|error| Error::Failed(error.to_string()))
        };
        let now = SystemTime::now();
        let renew_at = keys.expiry().map(|expiry| {
            let left = expiry.duration_since(now).unwrap_or_default();
            now + left
                .saturating_sub(RENEW_AHEAD)
                .max(left / 2)
                .max(RENEW_AT_MOST_EVERY)
        });
        Ok(Self {
            plain: build(builder.clone())?,
            with_checksums: build(builder.with_checksum_algorithm(Checksum::SHA256))?,
            server,
            keys,
            renew_at,
        })
    }
}
