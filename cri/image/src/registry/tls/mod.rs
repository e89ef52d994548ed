//! Whom an endpoint's certificate must come from, and which certificate we show it.

mod authority;
mod words;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ResolvesClientCert, verify_server_name};
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

pub(super) use self::words::{cause, describe};
use crate::error::{Error, Result};

#[derive(Clone, Default)]
pub(super) struct Tls {
    /// PEM files, trusted beside the system's roots.
    pub authorities: Vec<PathBuf>,
    /// PEM files of a certificate chain and its key.
    pub identities: Vec<(PathBuf, PathBuf)>,
    pub skip_verify: bool,
    /// Whether to skip verification on loopback, but not for the hosts that it sends us on to.
    pub trusts_loopback: bool,
}

impl Tls {
    /// Reads the files, and the system's roots. Blocks.
    pub fn load(&self, for_loopback: bool) -> Result<ClientConfig> {
        let skip_verify = self.skip_verify || (self.trusts_loopback && for_loopback);
        let mut trusted = Vec::new();
        if !skip_verify {
            let system = rustls_native_certs::load_native_certs();
            if let Some(shortage) = system.errors.iter().find_map(|error| Error::shortage(error)) {
                return Err(shortage.during("cannot read the system's certificates"));
            }
            trusted = system.certs;
        }
        for path in &self.authorities {
            trusted.extend(certificates(path)?);
        }
        let provider = provider();
        let identities = self.identities.iter().map(|(chain, key)| identity(chain, key, &provider));
        config(trusted, skip_verify, identities.collect::<Result<_>>()?)
    }
}

/// For a client that will speak no TLS. It trusts no one, and reads no file.
pub(super) fn unused() -> Result<ClientConfig> {
    config(Vec::new(), false, Vec::new())
}

fn config(
    trusted: Vec<CertificateDer<'static>>,
    skip_verify: bool,
    identities: Vec<Arc<CertifiedKey>>,
) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());
    let provider = Arc::new(provider());
    let algorithms = provider.signature_verification_algorithms;
    Ok(ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(Error::unavailable)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier {
            roots,
            trusted,
            skip_verify,
            algorithms,
        }))
        .with_client_cert_resolver(Arc::new(Identities(identities))))
}

fn provider() -> CryptoProvider {
    crypto::aws_lc_rs::default_provider()
}

fn unusable(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("cannot use {}: {why}", path.display()))
}

fn read_pem(path: &Path) -> Result<Vec<u8>> {
    davit_linux::file::read_text(path).map_err(|error| unusable(path, error))
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read_pem(path)?).collect();
    let found = found.ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| unusable(path, "it holds no certificate in PEM format"))
}

fn identity(chain: &Path, key: &Path, provider: &CryptoProvider) -> Result<Arc<CertifiedKey>> {
    let secret = PrivateKeyDer::from_pem_slice(&read_pem(key)?)
        .map_err(|_| unusable(key, "it holds no unencrypted private key in PEM format"))?;
    let secret = provider.key_provider.load_private_key(secret).map_err(|e| unusable(key, e))?;
    Ok(Arc::new(CertifiedKey::new(certificates(chain)?, secret)))
}

#[derive(Debug)]
struct Verifier {
    roots: RootCertStore,
    /// The certificates that the roots were taken from.
    trusted: Vec<CertificateDer<'static>>,
    skip_verify: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.skip_verify {
            return Ok(ServerCertVerified::assertion());
        }
        let parsed = ParsedCertificate::try_from(leaf)?;
        match authority::verify_chain(leaf, intermediates, &self.roots, now, self.algorithms.all) {
            // Go accepts a certificate that is itself trusted, whoever signed it. Its dates are
            // checked before these errors.
            Err(rustls::Error::InvalidCertificate(
                CertificateError::Other(_) | CertificateError::UnknownIssuer,
            )) if self.trusted.contains(leaf) => {}
            result => result?,
        }
        verify_server_name(&parsed, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.unless_skipped(|| {
            crypto::verify_tls12_signature(message, leaf, signature, &self.algorithms)
        })
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.unless_skipped(|| {
            crypto::verify_tls13_signature(message, leaf, signature, &self.algorithms)
        })
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

impl Verifier {
    /// A signature by a key that no one vouches for proves nothing, and checking it would refuse
    /// the X.509 version 1 certificates that `skip_verify` is often there for.
    fn unless_skipped(
        &self,
        check: impl FnOnce() -> Result<HandshakeSignatureValid, rustls::Error>,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.skip_verify { Ok(HandshakeSignatureValid::assertion()) } else { check() }
    }
}

#[derive(Debug)]
struct Identities(Vec<Arc<CertifiedKey>>);

impl ResolvesClientCert for Identities {
    /// The first whose chain mentions an authority that the server asks for, or else the first.
    fn resolve(&self, authorities: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let mentions =
            |der: &[u8], name: &[u8]| der.windows(name.len().max(1)).any(|at| at == name);
        let is_asked_for = |identity: &&Arc<CertifiedKey>| {
            identity.cert.iter().any(|der| authorities.iter().any(|name| mentions(der, name)))
        };
        self.0.iter().find(is_asked_for).or(self.0.first()).cloned()
    }

    fn has_certs(&self) -> bool {
        !self.0.is_empty()
    }
}
