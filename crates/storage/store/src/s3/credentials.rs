//! Finding a store's keys, with the AWS SDK's providers in the SDK's order.
//!
//! Its ready-made chain was rejected, because that always ends at the cloud's metadata service.

use std::time::Duration;

use aws_config::Region;
use aws_config::ecs::EcsCredentialsProvider;
use aws_config::environment::EnvironmentVariableCredentialsProvider;
use aws_config::imds::credentials::ImdsCredentialsProvider;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::web_identity_token::WebIdentityTokenCredentialsProvider;
use aws_credential_types::Credentials;
use aws_credential_types::credential_fn::provide_credentials_fn;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;

use super::S3Address;
use super::profile::{Profile, variable};
use super::refusal::deepest_cause;
use crate::{Error, Result};

/// A `credential_process` may ask its user for a code.
const FOUND_WITHIN: Duration = Duration::from_secs(60);
const ANSWER_WITHIN: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(super) struct Sources {
    /// For STS and single sign-on.
    pub remote: reqwest::Client,
    /// For the metadata services.
    pub direct: reqwest::Client,
    pub region: String,
}

impl Sources {
    /// The providers keep what they have read, so each search makes new ones.
    pub async fn find(&self, address: &S3Address, profile: &Profile) -> Result<Credentials> {
        let unusable =
            |cause: &str| Error::Failed(format!("there are no usable credentials: {cause}"));
        for provider in self.chain(address, profile) {
            match tokio::time::timeout(FOUND_WITHIN, provider.provide_credentials()).await {
                Ok(Ok(keys)) => {
                    return fit_for_headers(&keys)
                        .ok_or_else(|| unusable("a key holds a space or is not ASCII"));
                }
                Ok(Err(CredentialsError::CredentialsNotLoaded(_))) => {}
                Ok(Err(error)) => return Err(unusable(&deepest_cause(&error))),
                Err(_) => return Err(unusable("their source does not answer in time")),
            }
        }
        let name = &profile.name;
        Err(unusable(&match &profile.unreadable {
            _ if address.from_instance => "the metadata service gives none".into(),
            Some(cause) => cause.clone(),
            None if address.profile.is_some() => format!("none are in the profile {name:?}"),
            None => format!(
                "none are in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in the profile \
                 {name:?}"
            ),
        }))
    }

    fn chain(&self, address: &S3Address, profile: &Profile) -> Vec<SharedCredentialsProvider> {
        let remote = self.config(&self.remote);
        let direct = self.config(&self.direct);
        let may_ask_container = address.from_instance || container_is_on_loopback();
        let container = if may_ask_container {
            SharedCredentialsProvider::new(
                EcsCredentialsProvider::builder().configure(&direct).build(),
            )
        } else {
            forbidden()
        };
        let instance = if address.from_instance {
            SharedCredentialsProvider::new(
                ImdsCredentialsProvider::builder()
                    .configure(&direct)
                    .build(),
            )
        } else {
            forbidden()
        };
        let from_profile = ProfileFileCredentialsProvider::builder()
            .configure(&remote)
            .profile_files(profile.files.clone())
            .profile_name(&profile.name)
            .with_custom_provider("EcsContainer", container.clone())
            .with_custom_provider("Ec2InstanceMetadata", instance.clone());
        let from_profile = SharedCredentialsProvider::new(from_profile.build());

        if address.from_instance {
            // Keys in the variables or the profile are meant for another store. A role is reached
            // through the service.
            let names_role = profile.get("role_arn").is_some();
            return if names_role {
                vec![from_profile]
            } else {
                vec![container, instance]
            };
        }
        if address.profile.is_some() {
            return vec![from_profile];
        }
        let mut chain = vec![
            SharedCredentialsProvider::new(EnvironmentVariableCredentialsProvider::new()),
            from_profile,
            SharedCredentialsProvider::new(
                WebIdentityTokenCredentialsProvider::builder()
                    .configure(&remote)
                    .build(),
            ),
        ];
        let containers = [
            "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI",
        ];
        if containers.into_iter().any(|name| variable(name).is_some()) {
            chain.push(container);
        }
        chain
    }

    fn config(&self, client: &reqwest::Client) -> ProviderConfig {
        let connector = SharedHttpConnector::new(Connector(client.clone()));
        ProviderConfig::without_region()
            .with_region(Some(Region::new(self.region.clone())))
            .with_http_client(http_client_fn(move |_, _| connector.clone()))
    }
}

/// Stands in for a metadata service that the store's location does not allow.
fn forbidden() -> SharedCredentialsProvider {
    SharedCredentialsProvider::new(provide_credentials_fn(|| async {
        Err(CredentialsError::invalid_configuration(
            "they would come from the cloud's metadata service, which is asked only with \
             ?credentials=instance",
        ))
    }))
}

/// Programs such as aws-vault serve keys there, in the way that a container's metadata service
/// does.
fn container_is_on_loopback() -> bool {
    let url =
        variable("AWS_CONTAINER_CREDENTIALS_FULL_URI").and_then(|url| url::Url::parse(&url).ok());
    let is_loopback =
        url.is_some_and(|url| matches!(url.host_str(), Some("127.0.0.1" | "[::1]" | "localhost")));
    is_loopback && std::env::var_os("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI").is_none()
}

/// The signer panics on a key that no header can hold.
fn fit_for_headers(keys: &Credentials) -> Option<Credentials> {
    let id = keys.access_key_id().trim();
    let token = keys
        .session_token()
        .map(str::trim)
        .filter(|token| !token.is_empty());
    let is_fit = id
        .bytes()
        .chain(token.unwrap_or_default().bytes())
        .all(|byte| byte.is_ascii_graphic());
    is_fit.then(|| {
        Credentials::new(
            id,
            keys.secret_access_key().trim(),
            token.map(Into::into),
            keys.expiry(),
            "annal",
        )
    })
}

/// Sends the SDK's requests through a client of ours, so that they trust the same authorities as
/// the store's do.
#[derive(Debug)]
struct Connector(reqwest::Client);

impl HttpConnector for Connector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let client = self.0.clone();
        HttpConnectorFuture::new(
            async move { send(&client, request).await.map_err(ConnectorError::io) },
        )
    }
}

async fn send(
    client: &reqwest::Client,
    request: HttpRequest,
) -> std::result::Result<HttpResponse, Box<dyn std::error::Error + Send + Sync>> {
    let (head, body) = request.try_into_http1x()?.into_parts();
    let body = body.bytes().unwrap_or_default().to_vec();
    let request = client
        .request(head.method, head.uri.to_string())
        .headers(head.headers)
        .body(body);
    let reply = request.timeout(ANSWER_WITHIN).send().await?;
    let mut response = HttpResponse::new(reply.status().into(), SdkBody::empty());
    *response.headers_mut() = reply.headers().clone().try_into()?;
    *response.body_mut() = reply.bytes().await?.into();
    Ok(response)
}
