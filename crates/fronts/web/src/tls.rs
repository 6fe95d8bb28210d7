//! The certificate that browsers are shown.

use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::ParsedCertificate;

#[derive(Clone)]
pub struct Tls {
    pub(crate) acceptor: tokio_rustls::TlsAcceptor,
    certificate: CertificateDer<'static>,
}

impl Tls {
    /// From PEM. The chain starts with the server's own certificate.
    pub fn new(chain: &[u8], key: &[u8]) -> Result<Self, String> {
        let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<Vec<_>, _>>();
        let chain = chain
            .ok()
            .filter(|chain| !chain.is_empty())
            .ok_or("the certificate file holds no PEM certificate")?;
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| "the key file holds no unencrypted PEM key")?;
        let builder = rustls::ServerConfig::builder_with_provider(Arc::new(
            rustls::crypto::aws_lc_rs::default_provider(),
        ));
        let certificate = chain[0].clone();
        let config = builder
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
        let config = config.map_err(|error| {
            format!("the certificate and the key cannot be used together: {error}")
        })?;
        Ok(Self {
            acceptor: Arc::new(config).into(),
            certificate,
        })
    }

    pub(crate) fn is_for(&self, host: &str) -> bool {
        let pair = ParsedCertificate::try_from(&self.certificate)
            .ok()
            .zip(ServerName::try_from(host).ok());
        pair.is_some_and(|(certificate, name)| {
            rustls::client::verify_server_name(&certificate, &name).is_ok()
        })
    }
}
