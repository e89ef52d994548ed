//! Whether a signature is genuine: made with a trusted key, or with a trusted certificate's.
//!
//! sigstore-verify checks all that involves a transparency log. It accepts nothing without one, so
//! plain keys go straight to its primitives, and private authorities to webpki.

use std::fmt;

use aws_lc_rs::signature::{ECDSA_P521_SHA256_ASN1, UnparsedPublicKey};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use serde_json::json;
use sigstore_verify::crypto::{self, KeyAlgorithm, SigningScheme, WEBPKI_VERIFICATION_ALGS};
use sigstore_verify::trust_root::TrustedRoot;
use sigstore_verify::types::{
    Bundle, DerCertificate, DerPublicKey, PublicKeyIdentifier, SignatureBytes,
    VerificationMaterialContent,
};
use sigstore_verify::{PublicKeyVerificationPolicy, SubjectAltName, VerificationPolicy, Verifier};
use webpki::{EndEntityCert, KeyUsage};

use super::refusal;
use super::signature::Opened;
use super::signer::{Holder, Logs, PkiHolder, Source, Who};
use crate::Digest;
use crate::error::{Error, Result, excerpt};

/// 1.3.6.1.5.5.7.3.3
const CODE_SIGNING: &[u8] = &[43, 6, 1, 5, 5, 7, 3, 3];

/// A [`Who`] whose files have been read.
pub(super) enum Authority {
    Keys { keys: Vec<Key>, sigstore: Option<Sigstore> },
    Fulcio { sigstore: Sigstore, issuer: String, holder: Holder },
    Pki(Pki),
}

pub(super) struct Key {
    source: String,
    der: DerPublicKey,
}

/// Logs and authorities. They are known only by their keys, and are never contacted.
pub(super) struct Sigstore {
    root: TrustedRoot,
    verifier: Verifier,
}

pub(super) struct Pki {
    roots: Vec<CertificateDer<'static>>,
    intermediates: Vec<CertificateDer<'static>>,
    holder: PkiHolder,
}

impl Authority {
    pub fn load(who: &Who) -> Result<Self> {
        Ok(match who {
            Who::Keys { keys, logs } => Self::Keys {
                keys: keys.iter().map(Key::load).collect::<Result<_>>()?,
                sigstore: logs.as_ref().map(|logs| Sigstore::load(logs, None)).transpose()?,
            },
            Who::Fulcio { roots, logs, issuer, holder } => Self::Fulcio {
                sigstore: Sigstore::load(logs, roots.as_ref())?,
                issuer: issuer.clone(),
                holder: holder.clone(),
            },
            Who::Pki { roots, intermediates, holder } => Self::Pki(Pki {
                roots: certificates(roots)?,
                intermediates: intermediates.as_ref().map_or(Ok(Vec::new()), certificates)?,
                holder: holder.clone(),
            }),
        })
    }

    /// Says who has made a signature of `digest`. An error continues "a signature ...".
    pub fn verify(&self, signature: &Opened<'_>, digest: &Digest) -> Result<String> {
        match self {
            Self::Keys { keys, sigstore } => {
                let (message, bytes) = signature.message_and_signature()?;
                let key = keys.iter().find(|key| has_signed(&key.der, &message, &bytes));
                let key = key.ok_or_else(|| refusal("was not made with such a key"))?;
                if let Some(sigstore) = sigstore {
                    sigstore.verify_logged(signature, digest, key)?;
                }
                Ok(format!("the key in {}", key.source))
            }
            Self::Fulcio { sigstore, issuer, holder } => {
                match sigstore.verify_certified(signature, digest, issuer)? {
                    Some(name) if holder.is(&name) => Ok(excerpt(name)),
                    name => Err(made_by(name)),
                }
            }
            Self::Pki(pki) => pki.verify(signature).map(|()| self.to_string()),
        }
    }
}

impl Key {
    fn load(source: &Source) -> Result<Self> {
        let text = source.read()?;
        let mut keys = SubjectPublicKeyInfoDer::pem_slice_iter(&text);
        let (Some(Ok(key)), None) = (keys.next(), keys.next()) else {
            return Err(refusal(format!("{source} must hold exactly one PUBLIC KEY, as PEM")));
        };
        let der = DerPublicKey::from_bytes(&key);
        KeyAlgorithm::from_spki(&der).map_err(|error| refusal(error).during(source))?;
        Ok(Self { source: source.to_string(), der })
    }
}

/// Signers differ in the hash that they pair with a key: older ones always take SHA-256.
fn has_signed(key: &DerPublicKey, message: &[u8], signature: &SignatureBytes) -> bool {
    let under = |scheme| crypto::verify_signature(key, message, signature, scheme).is_ok();
    let Ok(algorithm) = KeyAlgorithm::from_spki(key) else { return false };
    under(algorithm.default_signing_scheme())
        || match algorithm {
            KeyAlgorithm::EcdsaP384 => under(SigningScheme::EcdsaP384Sha256),
            KeyAlgorithm::EcdsaP521 => {
                UnparsedPublicKey::new(&ECDSA_P521_SHA256_ASN1, key.as_bytes())
                    .verify(message, signature.as_bytes())
                    .is_ok()
            }
            KeyAlgorithm::Ed25519 => under(SigningScheme::Ed25519Ph),
            _ => false,
        }
}

fn certificates(source: &Source) -> Result<Vec<CertificateDer<'static>>> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&source.read()?).collect();
    let is_sound = |one| webpki::anchor_from_trusted_cert(one).is_ok();
    match &all {
        Ok(all) if !all.is_empty() && all.iter().all(is_sound) => Ok(all.clone()),
        _ => Err(refusal(format!("{source} must hold certificates, as PEM"))),
    }
}

impl Sigstore {
    fn load(logs: &Logs, authorities: Option<&Source>) -> Result<Self> {
        let root = match logs {
            Logs::TrustedRoot(source) => serde_json::from_slice(&source.read()?)
                .map_err(|error| refusal(excerpt(error)).during(source))?,
            Logs::Keys(keys) => trusted_root(keys, authorities)?,
        };
        Ok(Self { verifier: Verifier::new(&root).map_err(refusal)?, root })
    }

    fn verify_logged(&self, signature: &Opened<'_>, digest: &Digest, key: &Key) -> Result<()> {
        let mut bundle = self.relevant_part_of(signature)?;
        bundle.verification_material.content =
            VerificationMaterialContent::PublicKey(PublicKeyIdentifier::new(""));
        let policy = PublicKeyVerificationPolicy::new(key.der.clone());
        self.verifier.verify(signature.artifact(digest)?, &bundle, &policy).map_err(invalid)?;
        Ok(())
    }

    /// Returns the name in the certificate.
    fn verify_certified(
        &self,
        signature: &Opened<'_>,
        digest: &Digest,
        issuer: &str,
    ) -> Result<Option<SubjectAltName>> {
        signature.certificates()?;
        let bundle = self.relevant_part_of(signature)?;
        let policy = VerificationPolicy::any_identity().require_issuer(issuer);
        let policy = if self.root.ctlogs.is_empty() { policy.skip_sct() } else { policy };
        let verified = self.verifier.verify(signature.artifact(digest)?, &bundle, &policy);
        Ok(verified.map_err(invalid)?.identity().cloned())
    }

    /// Entries in other logs, and timestamps where no authority for them is trusted, prove nothing
    /// and do no harm. The verifier would fail on them.
    fn relevant_part_of(&self, signature: &Opened<'_>) -> Result<Bundle> {
        let mut bundle = signature.to_bundle()?;
        let material = &mut bundle.verification_material;
        material
            .tlog_entries
            .retain(|it| self.root.tlogs.iter().any(|log| log.log_id == it.log_id));
        if material.tlog_entries.is_empty() {
            return Err(refusal("is in no transparency log that the policy trusts"));
        }
        if self.root.timestamp_authorities.is_empty() {
            material.timestamp_verification_data.rfc3161_timestamps.clear();
        }
        Ok(bundle)
    }
}

/// Its types can be made only from JSON.
fn trusted_root(log_keys: &[Source], authorities: Option<&Source>) -> Result<TrustedRoot> {
    let (mut logs, mut chains) = (Vec::new(), Vec::new());
    for source in log_keys {
        let key = Key::load(source)?.der;
        let log = json!({
            "baseUrl": "",
            "hashAlgorithm": "SHA2_256",
            "logId": {"keyId": crypto::sha256(key.as_bytes()).to_base64()},
            "publicKey": {"rawBytes": key, "keyDetails": ""},
        });
        if !logs.contains(&log) {
            logs.push(log);
        }
    }
    for one in authorities.map_or(Ok(Vec::new()), certificates)? {
        let certificate = json!({"rawBytes": DerCertificate::from_bytes(&one)});
        chains.push(json!({"uri": "", "certChain": {"certificates": [certificate]}}));
    }
    let root = json!({"mediaType": "", "tlogs": logs, "certificateAuthorities": chains});
    serde_json::from_slice(root.to_string().as_bytes()).map_err(refusal)
}

impl Holder {
    fn is(&self, name: &SubjectAltName) -> bool {
        match (self, name) {
            (Self::Email(wanted), SubjectAltName::Email(email)) => email == wanted,
            (Self::Uri(wanted), SubjectAltName::Uri(uri)) => {
                wanted.strip_suffix('*').map_or(uri == wanted, |start| uri.starts_with(start))
            }
            _ => false,
        }
    }
}

impl Pki {
    fn verify(&self, signature: &Opened<'_>) -> Result<()> {
        let (own, mut chain) = signature.certificates()?;
        chain.extend_from_slice(&self.intermediates);
        let roots: Vec<_> = self.roots.iter().flat_map(webpki::anchor_from_trusted_cert).collect();
        let leaf = EndEntityCert::try_from(&own).map_err(invalid)?;
        let (usage, now) = (KeyUsage::required_if_present(CODE_SIGNING), UnixTime::now());
        leaf.verify_for_usage(WEBPKI_VERIFICATION_ALGS, &roots, &chain, now, usage, None, None)
            .map_err(|error| refusal(format!("has a certificate that is not trusted: {error}")))?;

        let facts = crypto::parse_certificate_info(&DerCertificate::from_bytes(&own));
        let facts = facts.map_err(invalid)?;
        if let Some(email) = &self.holder.email
            && facts.identity != Some(SubjectAltName::Email(email.clone()))
        {
            return Err(made_by(facts.identity));
        }
        if let Some(host) = &self.holder.hostname {
            let host = ServerName::try_from(host.as_str()).map_err(invalid)?;
            let other = |_| refusal("has a certificate for another host");
            leaf.verify_is_valid_for_subject_name(&host).map_err(other)?;
        }
        let (message, bytes) = signature.message_and_signature()?;
        let is_genuine = has_signed(&facts.public_key, &message, &bytes);
        is_genuine.then_some(()).ok_or_else(|| refusal("was not made with its certificate's key"))
    }
}

fn invalid(why: impl fmt::Display) -> Error {
    refusal(format!("is not valid: {}", excerpt(why)))
}

fn made_by(name: Option<SubjectAltName>) -> Error {
    refusal(format!("was made by {}", name.map_or("someone without an address".into(), excerpt)))
}

impl fmt::Display for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Keys { keys, .. } => {
                let sources: Vec<_> = keys.iter().map(|key| key.source.as_str()).collect();
                write!(f, "the key in {}", excerpt(sources.join(" or ")))
            }
            Self::Fulcio { issuer, holder: Holder::Email(name) | Holder::Uri(name), .. } => {
                write!(f, "{name} of {issuer}")
            }
            Self::Pki(Pki { holder, .. }) => {
                let names = [&holder.email, &holder.hostname].into_iter().flatten().cloned();
                f.write_str(&names.collect::<Vec<_>>().join(" on "))
            }
        }
    }
}
