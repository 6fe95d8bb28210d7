//! TLS 1.3 with bare Ed25519 keys at both ends (RFC 7250). It proves who holds a key. Whom to trust
//! is decided later.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{
    CertificateDer, PrivatePkcs8KeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime,
};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, Connection, DigitallySignedStruct,
    DistinguishedName, Error, ServerConfig, ServerConnection, SignatureScheme,
};

use crate::{Identity, PublicKey};

const PROTOCOL: &[u8] = b"annal";
/// What comes before an Ed25519 key in a SubjectPublicKeyInfo (RFC 8410).
const KEY_INFO: [u8; 12] = [
    0x30, 0x2a, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x21, 0x00,
];

pub(crate) fn key_in(info: &[u8]) -> Option<PublicKey> {
    let key = info.strip_prefix(&KEY_INFO)?.try_into().ok()?;
    // Anyone can sign with this one, and a server takes it to stand for none.
    (key != [0; 32]).then_some(PublicKey(key))
}

#[derive(Debug)]
struct Verifier {
    provider: Arc<CryptoProvider>,
    /// If set, the handshake ends before this end has said who it is to anyone else.
    expected: Option<PublicKey>,
}

impl Verifier {
    fn check(&self, info: &[u8]) -> Result<(), Error> {
        let key = key_in(info).ok_or(CertificateError::BadEncoding)?;
        if self.expected.is_none_or(|expected| expected == key) {
            Ok(())
        } else {
            Err(CertificateError::UnknownIssuer.into())
        }
    }
}

/// The two traits of rustls have these in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            info: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let info = SubjectPublicKeyInfoDer::from(&info[..]);
            verify_tls13_signature_with_raw_key(
                message,
                &info,
                signature,
                &self.provider.signature_verification_algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        info: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(info).map(|()| ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for Verifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        info: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(info).map(|()| ClientCertVerified::assertion())
    }

    signature_checks!();
}

fn certified(identity: &Identity, provider: &CryptoProvider) -> Result<Arc<CertifiedKey>, Error> {
    let private = identity
        .pair()
        .to_pkcs8v1()
        .map_err(|error| Error::General(error.to_string()))?;
    let key = provider
        .key_provider
        .load_private_key(PrivatePkcs8KeyDer::from(private.as_ref().to_vec()).into())?;
    Ok(Arc::new(CertifiedKey::new(
        vec![[&KEY_INFO[..], &identity.public().0].concat().into()],
        key,
    )))
}

pub(crate) fn client(
    identity: &Identity,
    expected: Option<PublicKey>,
) -> Result<Connection, Error> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let own = AlwaysResolvesClientRawPublicKeys::new(certified(identity, &provider)?);
    let mut config = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier { provider, expected }))
        .with_client_cert_resolver(Arc::new(own));
    config.alpn_protocols = vec![PROTOCOL.into()];
    config.resumption = Resumption::disabled();
    config.enable_sni = false;
    ClientConnection::new(
        Arc::new(config),
        ServerName::try_from("annal").expect("it is a name"),
    )
    .map(Into::into)
}

pub(crate) fn server(identity: &Identity) -> Result<Connection, Error> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let own = AlwaysResolvesServerRawPublicKeys::new(certified(identity, &provider)?);
    let mut config = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(Arc::new(Verifier {
            provider,
            expected: None,
        }))
        .with_cert_resolver(Arc::new(own));
    config.alpn_protocols = vec![PROTOCOL.into()];
    config.send_tls13_tickets = 0;
    ServerConnection::new(Arc::new(config)).map(Into::into)
}
