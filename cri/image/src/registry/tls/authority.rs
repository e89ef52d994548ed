//! A server's certificate that calls itself an authority, as those that `openssl req -x509` signs
//! do. Go accepts it, and webpki has no way to be told to.
//!
//! So webpki is shown a copy with that one flag cleared, and checks all else as usual: the chain,
//! dates, purposes and name constraints. The issuer's signature is checked over the original.

use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::{
    AlgorithmIdentifier, CertificateDer, InvalidSignature, SignatureVerificationAlgorithm, UnixTime,
};
use rustls::server::ParsedCertificate;
use rustls::{Error, RootCertStore};

/// The object identifier of the basic constraints, and a boolean that is true, in DER.
const BASIC_CONSTRAINTS: &[u8] = &[0x06, 0x03, 0x55, 0x1d, 0x13];
const TRUE: &[u8] = &[0x01, 0x01, 0xff];

/// Checks that a server's certificate leads to one of the roots.
pub fn verify_chain(
    leaf: &CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
    roots: &RootCertStore,
    now: UnixTime,
    algorithms: &[&dyn SignatureVerificationAlgorithm],
) -> Result<(), Error> {
    let mut shown = leaf.to_vec();
    if let Some(flag) = authority_flag(leaf) {
        shown[flag] = 0;
    }
    let algorithms: Vec<_> = algorithms
        .iter()
        .map(|&inner| OverOriginal { inner, shown: &shown, original: leaf })
        .collect();
    let algorithms: Vec<_> = algorithms.iter().map(|algorithm| algorithm as _).collect();
    let shown = CertificateDer::from(&shown[..]);
    let parsed = ParsedCertificate::try_from(&shown)?;
    verify_server_cert_signed_by_trust_anchor(&parsed, roots, intermediates, now, &algorithms)
}

/// Where the flag is, if it is set. Should these bytes also occur in a name or a key, the real flag
/// may stay, and webpki then refuses the certificate.
fn authority_flag(certificate: &[u8]) -> Option<usize> {
    let flag_at = |start: usize| {
        let extension = certificate[start..].strip_prefix(BASIC_CONSTRAINTS)?;
        // Whether it is critical, and then a string that holds a sequence.
        match extension.strip_prefix(TRUE).unwrap_or(extension) {
            [0x04, _, 0x30, _, 0x01, 0x01, 0xff, rest @ ..] => {
                Some(certificate.len() - rest.len() - 1)
            }
            _ => None,
        }
    };
    let mut flags = (0..certificate.len()).filter_map(flag_at);
    flags.next().filter(|_| flags.next().is_none())
}

#[derive(Debug)]
struct OverOriginal<'a> {
    inner: &'a dyn SignatureVerificationAlgorithm,
    shown: &'a [u8],
    original: &'a [u8],
}

impl SignatureVerificationAlgorithm for OverOriginal<'_> {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        // What is signed comes first in a certificate, after a tag and a length of some bytes.
        let start = (2..=5).find(|&at| self.shown.get(at..at + message.len()) == Some(message));
        let signed = start.map_or(message, |at| &self.original[at..at + message.len()]);
        self.inner.verify_signature(key, signed, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.inner.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.inner.signature_alg_id()
    }
}
