//! A store that is a prefix in an S3 bucket.
//!
//! `object_store` writes, signs and parses the requests, and the AWS SDK finds the keys. The
//! library's own retries were rejected: they resend a request with the signature of its first
//! attempt, so renewed keys could not reach it, and they cannot tell a request that is lost from
//! one that is large.

mod address;
mod client;
mod credentials;
mod http;
mod outage;
mod profile;
mod refusal;
mod server;
mod throttle;
mod versions;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use client::Client;
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::path::Path;
use object_store::{
    Attribute, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, PutOptions, PutPayload,
};

use crate::cache::{Origin, read_through};
use crate::{Cache, Contents, Error, Listed, Lock, Reading, Result, Space, Store};

pub use address::S3Address;
pub use profile::ProfileFiles;
pub use throttle::Throttle;

/// The empty objects that some providers' consoles put in a new folder.
const PLACEHOLDERS: [&str; 2] = [".bzEmpty", ".emptyFolderPlaceholder"];

pub struct S3 {
    this: Weak<Self>,
    cache: Option<Arc<Cache>>,
    location: String,
    /// A store that is wrongly described is away, like any other that fails.
    client: Result<Client>,
    is_versioned: AtomicBool,
    may_be_patient: AtomicBool,
}

impl S3 {
    /// Touches nothing until the first call.
    pub fn new(location: &str, files: ProfileFiles, cache: Option<Arc<Cache>>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            cache,
            location: location.to_owned(),
            client: S3Address::parse(location).map(|address| Client::new(address, files)),
            is_versioned: AtomicBool::new(false),
            may_be_patient: AtomicBool::new(true),
        })
    }

    /// For a server of a cluster, which should hand its volume to another sooner than wait out an
    /// outage.
    pub fn forbid_patience(&self) {
        self.may_be_patient.store(false, Ordering::Relaxed);
    }

    /// Call it before the store is used.
    pub fn limit_uploads(&self, throttle: Arc<Throttle>) {
        if let Ok(client) = &self.client {
            client.throttle.get_or_init(|| throttle);
        }
    }

    fn client(&self) -> Result<&Client> {
        self.client.as_ref().map_err(Error::clone)
    }

    fn path(&self, name: &str) -> Result<Path> {
        Ok(self
            .client()?
            .address
            .prefix
            .parts()
            .chain(name.split('/').map(Into::into))
            .collect())
    }

    fn write(&self, name: &str, parts: &[&[u8]], mode: PutMode) -> Result<()> {
        let path = self.path(name)?;
        let payload: PutPayload = parts
            .iter()
            .map(|part| Bytes::copy_from_slice(part))
            .collect();
        let client = self.client()?;
        let mut options = PutOptions::from(mode);
        if let Some(class) = client.address.storage_class_of(name) {
            options
                .attributes
                .insert(Attribute::StorageClass, class.to_owned().into());
        }
        let written = client.call(async |bucket| {
            bucket
                .put_opts(&path, payload.clone(), options.clone())
                .await
        })?;
        // A bucket whose versioning is suspended gives every object the version "null".
        self.is_versioned.store(
            written.version.is_some_and(|version| version != "null"),
            Ordering::Relaxed,
        );
        Ok(())
    }

    /// The objects below `folder`, in whole pages until there are `enough`. A page that fails is
    /// asked for again alone.
    fn objects_in(&self, folder: &Path, enough: usize) -> Result<Vec<ObjectMeta>> {
        let prefix = (!folder.as_ref().is_empty()).then(|| format!("{folder}/"));
        let mut options = PaginatedListOptions::default();
        let mut objects = Vec::new();
        loop {
            let page = self.client()?.call(async |bucket| {
                bucket
                    .list_paginated(prefix.as_deref(), options.clone())
                    .await
            })?;
            objects.extend(
                page.result
                    .objects
                    .into_iter()
                    .filter(|object| !marks_folder(object, folder)),
            );
            options.page_token = page.page_token.filter(|token| !token.is_empty());
            if options.page_token.is_none() || objects.len() >= enough {
                return Ok(objects);
            }
        }
    }
}

/// S3 has no folders, so a console or a copying tool shows an empty one by an object of no length.
fn marks_folder(object: &ObjectMeta, folder: &Path) -> bool {
    let is_placeholder = object
        .location
        .filename()
        .is_some_and(|name| PLACEHOLDERS.contains(&name));
    object.size == 0 && (object.location == *folder || is_placeholder)
}

impl Origin for S3 {
    fn cache_name(&self) -> &str {
        &self.location
    }

    fn get_range(&self, name: &str, range: Range<u64>) -> Result<Bytes> {
        let path = self.path(name)?;
        self.client()?
            .call(async |bucket| bucket.get_range(&path, range.clone()).await)
    }
}

impl Store for S3 {
    fn location(&self) -> &str {
        &self.location
    }

    fn contents(&self) -> Result<Contents> {
        let objects = self.objects_in(&self.client()?.address.prefix, 1)?;
        Ok(if objects.is_empty() {
            Contents::Empty
        } else {
            Contents::Something
        })
    }

    fn prepare(&self) -> Result<()> {
        Ok(())
    }

    fn put(&self, name: &str, parts: &[&[u8]]) -> Result<()> {
        self.write(name, parts, PutMode::Overwrite)
    }

    fn create(&self, name: &str, bytes: &[u8]) -> Result<()> {
        match self.write(name, &[bytes], PutMode::Create) {
            Err(Error::CannotCreate) => self.put(name, &[bytes]),
            created => created,
        }
    }

    fn is_local(&self) -> bool {
        false
    }

    fn append(&self, _: &str, _: u64, _: &[&[u8]]) -> Result<()> {
        Err(Error::Failed("S3 cannot append".into()))
    }

    fn get(&self, name: &str) -> Result<Vec<u8>> {
        let path = self.path(name)?;
        Ok(self
            .client()?
            .call(async |bucket| bucket.get(&path).await?.bytes().await)?
            .into())
    }

    fn read_at(&self, name: &str, offset: u64, buffer: &mut [u8], how: Reading) -> Result<()> {
        let this = self.this.upgrade().expect("it is only ever in an Arc");
        read_through(self.cache.as_ref(), this, name, (offset, buffer), how)
    }

    fn distrust(&self, name: &str) {
        if let Some(cache) = &self.cache {
            cache.discard(self, name);
        }
    }

    fn exists(&self, name: &str) -> Result<bool> {
        // The answer to a HEAD has no body, so it could not tell a missing object from a missing
        // bucket.
        match self.get_range(name, 0..1) {
            Ok(_) | Err(Error::Short) => Ok(true),
            Err(Error::NotFound) => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn list(&self, shelf: &str) -> Result<Vec<Listed>> {
        let describe = |object: ObjectMeta| Listed {
            name: format!("{shelf}/{}", object.location.filename().unwrap_or_default()),
            bytes: object.size,
        };
        let mut listed: Vec<_> = self
            .objects_in(&self.path(shelf)?, usize::MAX)?
            .into_iter()
            .map(describe)
            .collect();
        listed.sort();
        Ok(listed)
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.distrust(name);
        let path = self.path(name)?;
        let deleted = self
            .client()?
            .call(async |bucket| bucket.delete(&path).await);
        if deleted == Err(Error::NotFound) {
            Ok(())
        } else {
            deleted
        }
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

    fn be_patient(&self) {
        if let Ok(client) = &self.client
            && self.may_be_patient.load(Ordering::Relaxed)
        {
            client.outage.be_patient();
        }
    }

    fn is_versioned(&self) -> bool {
        self.is_versioned.load(Ordering::Relaxed)
    }
}
