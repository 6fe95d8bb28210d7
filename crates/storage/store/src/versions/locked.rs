//! A store whose objects nobody can delete until their locks end.
//!
//! All that is in use is locked until one time, at least a span ahead. When less than a span is
//! left, every lock is extended to a span and a quarter. A time for each object was rejected: S3
//! tells it only for one request each. So the state at any time can be read for a span afterwards.

use std::sync::Arc;
use std::time::Duration;

use annal_env::{Env, WallNanos};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Version, Versions, by_name, true_version, with_lock};
use crate::{Contents, Error, Listed, Lock, Reading, Result, SHELVES, Space, Store};

const SECOND: WallNanos = 1_000_000_000;
/// Every store in a bucket has it from the start. Its lock is extended last, so it shows how far
/// all the others reach.
const WITNESS: &str = "label/zz-end";

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LockState {
    pub span_nanos: WallNanos,
    /// When the first lock on anything in use ends. `None` until that is known.
    pub until: Option<WallNanos>,
    /// From the bucket's time until then.
    pub left_nanos: WallNanos,
}

impl LockState {
    pub fn needs_renewal(&self) -> bool {
        self.until.is_some() && self.left_nanos < self.span_nanos
    }

    /// Whether renewal is long overdue.
    pub fn is_lapsing(&self) -> bool {
        self.until.is_some() && self.left_nanos < self.span_nanos / 2
    }
}

pub struct Locked {
    bucket: Arc<dyn Versions>,
    location: String,
    span: WallNanos,
    env: Env,
    measured: Mutex<Option<Measured>>,
}

#[derive(Clone, Copy)]
struct Measured {
    /// The bucket's time, and this machine's uptime then.
    time: WallNanos,
    uptime: Duration,
    /// Of the witness. A new store has none.
    until: Option<WallNanos>,
}

impl Locked {
    /// Touches nothing until the first call.
    pub fn new(bucket: Arc<dyn Versions>, span: Duration, env: Env) -> Self {
        Self {
            location: with_lock(bucket.location(), span),
            span: span.as_nanos().try_into().unwrap_or(WallNanos::MAX / 4),
            bucket,
            env,
            measured: Mutex::default(),
        }
    }

    fn now(&self, measured: &Measured) -> WallNanos {
        measured.time + (self.env.uptime() - measured.uptime).as_nanos() as WallNanos
    }

    /// When a lock that is renewed at some time ends. S3 takes whole seconds.
    fn renewed_until(&self, now: WallNanos) -> WallNanos {
        ((now + self.span + self.span / 4) / SECOND + 2) * SECOND
    }

    fn witness(&self) -> Result<Option<Version>> {
        let mut versions = self.bucket.versions(WITNESS)?;
        versions.retain(|version| version.name == WITNESS);
        Ok(true_version(&versions).cloned())
    }

    fn measure(&self) -> Result<Measured> {
        let time = self.bucket.clock()?;
        let uptime = self.env.uptime();
        let until = match self.witness()? {
            Some(witness) => Some(self.bucket.locked_until(&witness)?.unwrap_or(witness.time)),
            None => None,
        };
        // Whoever has the bucket's keys can extend the witness alone. So what this process has
        // seen counts, and a time that no renewal gives makes one due.
        let known = self.measured.lock().and_then(|known| known.until);
        let until = match (until, known) {
            (Some(_), Some(known)) => Some(known),
            (Some(until), None) if until > self.renewed_until(time) => Some(time + self.span - 1),
            _ => until,
        };
        let measured = Measured {
            time,
            uptime,
            until,
        };
        *self.measured.lock() = Some(measured);
        Ok(measured)
    }

    fn extend(&self, version: &Version, until: WallNanos) -> Result<()> {
        match self.bucket.extend_lock(version, until) {
            // Someone has locked it for longer still.
            Err(_)
                if self
                    .bucket
                    .locked_until(version)
                    .is_ok_and(|own| own >= Some(until)) =>
            {
                Ok(())
            }
            extended => extended,
        }
    }

    /// Deletes those of an object's versions that were replaced so long ago that no lock is left
    /// on them, and then a marker that hides nothing.
    fn purge(&self, versions: &[Version], in_use: Option<&Version>, now: WallNanos) -> Result<()> {
        let mut left = versions.len();
        for pair in versions.windows(2).rev() {
            let [newer, older] = pair else { continue };
            let is_in_use = in_use.is_some_and(|version| version.id == older.id);
            if !is_in_use && self.renewed_until(newer.time) < now {
                self.bucket.delete_version(older)?;
                left -= 1;
            }
        }
        match versions.first() {
            Some(marker) if left == 1 && marker.bytes.is_none() => {
                self.bucket.delete_version(marker)
            }
            _ => Ok(()),
        }
    }
}

impl Store for Locked {
    fn location(&self) -> &str {
        &self.location
    }

    fn contents(&self) -> Result<Contents> {
        self.bucket.contents()
    }

    fn prepare(&self) -> Result<()> {
        self.bucket.prepare()
    }

    fn put(&self, name: &str, parts: &[&[u8]]) -> Result<()> {
        let known = *self.measured.lock();
        let measured = known.map_or_else(|| self.measure(), Ok)?;
        let now = self.now(&measured);
        let shared = measured.until.filter(|until| *until >= now + self.span);
        let until = shared.unwrap_or(self.renewed_until(now));
        self.bucket.put_locked(name, parts, until)?;
        if name == WITNESS && measured.until.is_none() {
            *self.measured.lock() = Some(Measured {
                until: Some(until),
                ..measured
            });
        }
        Ok(())
    }

    /// Only a writer's fence is made so, and a copy has none.
    fn create(&self, _: &str, _: &[u8]) -> Result<()> {
        Err(Error::CannotCreate)
    }

    fn is_local(&self) -> bool {
        false
    }

    fn append(&self, name: &str, offset: u64, parts: &[&[u8]]) -> Result<()> {
        self.bucket.append(name, offset, parts)
    }

    fn get(&self, name: &str) -> Result<Vec<u8>> {
        self.bucket.get(name)
    }

    fn read_at(&self, name: &str, offset: u64, buffer: &mut [u8], how: Reading) -> Result<()> {
        self.bucket.read_at(name, offset, buffer, how)
    }

    fn distrust(&self, name: &str) {
        self.bucket.distrust(name);
    }

    fn exists(&self, name: &str) -> Result<bool> {
        self.bucket.exists(name)
    }

    fn list(&self, shelf: &str) -> Result<Vec<Listed>> {
        self.bucket.list(shelf)
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.bucket.delete(name)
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

    fn lock_state(&self) -> Option<LockState> {
        let measured = *self.measured.lock();
        let until = measured.and_then(|measured| measured.until);
        let left_nanos = until
            .zip(measured)
            .map_or(0, |(until, measured)| until - self.now(&measured));
        Some(LockState {
            span_nanos: self.span,
            until,
            left_nanos,
        })
    }

    fn measure_locks(&self) -> Result<()> {
        self.measure().map(drop)
    }

    fn renew_locks(&self, needed: &dyn Fn(&str) -> bool) -> Result<()> {
        let measured = self.measure()?;
        let now = measured.time;
        if self
            .lock_state()
            .is_some_and(|state| !state.needs_renewal())
        {
            return Ok(());
        }
        let until = self.renewed_until(now);
        let mut purged = Ok(());
        // The journal comes before the packs and runs, so none is left that names a purged one.
        for shelf in SHELVES {
            for (name, versions) in by_name(&*self.bucket, shelf)? {
                let is_in_use = versions[0].bytes.is_some() || needed(&name);
                let in_use = true_version(&versions).filter(|_| is_in_use);
                if let Some(version) = in_use.filter(|_| name != WITNESS) {
                    self.extend(version, until)?;
                }
                purged = purged.and_then(|()| self.purge(&versions, in_use, now));
            }
        }
        if let Some(witness) = self.witness()? {
            self.extend(&witness, until)?;
        }
        *self.measured.lock() = Some(Measured {
            until: Some(until),
            ..measured
        });
        if let Err(error) = purged {
            tracing::warn!("old versions stay in {}: {error}", self.bucket.location());
        }
        Ok(())
    }
}
