//! Where a bucket is, and how it is addressed.

use std::sync::Arc;

use object_store::RetryConfig;
use object_store::aws::AmazonS3Builder;
use url::{Host, Url};

use super::credentials::Sources;
use super::http::{self, Transport};
use super::profile::Profile;
use super::refusal::Correction;
use super::{S3Address, Throttle};
use crate::{Error, Result};

/// It is settled once, so that a change to a profile cannot move a store that is in use.
#[derive(Clone)]
pub(super) struct Server {
    pub sources: Sources,
    pub transport: Transport,
    /// The bucket's own, which need not be the one that keys come from.
    pub region: String,
    bucket: String,
    /// `None` for AWS.
    endpoint: Option<Url>,
    is_virtual_host: bool,
}

fn parse_endpoint(text: &str) -> Result<Url> {
    match Url::parse(text.trim()) {
        Ok(url) if ["http", "https"].contains(&url.scheme()) => Ok(url),
        _ => Err(Error::Failed(
            "the endpoint must start with https:// or http://".into(),
        )),
    }
}

impl Server {
    pub fn new(
        address: &S3Address,
        profile: &Profile,
        throttle: Option<Arc<Throttle>>,
    ) -> Result<Self> {
        let region = address
            .region
            .clone()
            .or_else(|| profile.region())
            .unwrap_or("us-east-1".into());
        let is_name = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        if !region.bytes().all(is_name) {
            return Err(Error::Failed(format!(
                "{region:?} is not the name of a region"
            )));
        }
        let endpoint = address.endpoint.clone().or_else(|| profile.endpoint());
        let endpoint = endpoint.as_deref().map(parse_endpoint).transpose()?;
        let authorities = match profile
            .ca_bundle()
            .map(|bundle| http::read_authorities(&bundle))
        {
            Some(Ok(authorities)) => authorities,
            Some(Err(error)) if endpoint.as_ref().is_none_or(|url| url.scheme() == "https") => {
                return Err(error);
            }
            _ => Vec::new(),
        };
        let remote = http::client(&authorities)?;
        let mut server = Self {
            transport: Transport::new(remote.clone(), throttle),
            sources: Sources {
                remote,
                direct: http::direct_client(&authorities)?,
                region: region.clone(),
            },
            region,
            bucket: address.bucket.clone(),
            endpoint,
            is_virtual_host: false,
        };
        let is_possible = server.can_be_virtual_host();
        if address.is_virtual_host == Some(true) && !is_possible {
            return Err(Error::Failed(
                "addressing=virtual takes an endpoint with a name, and a bucket with only \
                 letters, digits and hyphens in its own"
                    .into(),
            ));
        }
        let is_wanted = address.is_virtual_host.or(profile.wants_virtual_host());
        server.is_virtual_host = is_possible && is_wanted.unwrap_or(server.endpoint.is_none());
        Ok(server)
    }

    /// No certificate covers a bucket with a dot in its name.
    fn can_be_virtual_host(&self) -> bool {
        let is_label = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
        let has_name = |url: &Url| matches!(url.host(), Some(Host::Domain(_)));
        self.bucket.bytes().all(is_label) && self.endpoint.as_ref().is_none_or(has_name)
    }

    /// `None` if it cannot be followed.
    pub fn corrected(&self, correction: &Correction) -> Option<Self> {
        let mut server = self.clone();
        match correction {
            Correction::Region(region) => server.region = region.clone(),
            Correction::VirtualHost if self.can_be_virtual_host() => server.is_virtual_host = true,
            Correction::VirtualHost => return None,
        }
        Some(server)
    }

    /// With the bucket in it, if that is a virtual host.
    fn url(&self) -> String {
        let url = match &self.endpoint {
            Some(url) => url.as_str().trim_end_matches('/').to_owned(),
            None => format!("https://s3.{}.amazonaws.com", self.region),
        };
        if self.is_virtual_host {
            url.replacen("://", &format!("://{}.", self.bucket), 1)
        } else {
            url
        }
    }

    pub fn bucket_url(&self) -> String {
        if self.is_virtual_host {
            self.url()
        } else {
            format!("{}/{}", self.url(), self.bucket)
        }
    }

    /// It lacks only the keys.
    pub fn builder(&self) -> AmazonS3Builder {
        AmazonS3Builder::new()
            .with_bucket_name(&self.bucket)
            .with_region(&self.region)
            .with_endpoint(self.url())
            .with_virtual_hosted_style_request(self.is_virtual_host)
            .with_http_connector(self.transport.clone())
            .with_retry(RetryConfig {
                max_retries: 0,
                ..RetryConfig::default()
            })
            // Every byte is authenticated when it is read, and hashing it again here would halve
            // the speed.
            .with_unsigned_payload(true)
            .with_disable_bulk_delete(true)
    }
}
