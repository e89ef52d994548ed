//! cosign's two formats, and what a signature claims. None of it counts until it is verified.
//!
//! An error here continues the words "a signature" or "a bundle".

use std::collections::BTreeMap;
use std::fmt::Display;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sigstore_verify::crypto::sha256;
use sigstore_verify::types::{
    Artifact, Bundle, DsseEnvelope, Sha256Hash, SignatureBytes, SignatureContent,
    VerificationMaterialContent,
};

use super::{from_base64, refusal};
use crate::error::{Error, Result, excerpt};
use crate::json::from_json;
use crate::limits::Limit;
use crate::manifest::Descriptor;
use crate::{Digest, Pointer};

pub(crate) const SIGNATURE: Limit = Limit::new(64 << 10, "bytes in a signature");

/// The annotation that says what a bundle states, and its value for a signature.
pub(crate) const PREDICATE: &str = "dev.sigstore.bundle.predicateType";
pub(crate) const SIGNED: &str = "https://sigstore.dev/cosign/sign/v1";

const SIMPLE_TYPE: &str = "application/vnd.dev.cosign.simplesigning.v1+json";
const BUNDLE_TYPES: &str = "application/vnd.dev.sigstore.bundle";
const ATTESTATION_TYPE: &str = "application/vnd.dsse.envelope.v1+json";

/// All that it takes to check one signature without a network. It is stored in this form.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Signature {
    /// The format before cosign 3, which skopeo writes too.
    Simple(Simple),
    /// A Sigstore bundle, as JSON.
    Bundle(String),
}

/// A layer and its annotations, as they came.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Simple {
    payload: String,
    signature: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    certificate: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    chain: String,
    /// Rekor's promise to log it.
    #[serde(skip_serializing_if = "String::is_empty")]
    receipt: String,
}

/// A signature whose blob has yet to be read. The reader checks it against `blob`.
pub(crate) struct Listed {
    pub blob: Pointer,
    /// Whether its manifest says that it is a signature, and not an attestation.
    pub is_labelled: bool,
    /// `None` for a bundle.
    annotations: Option<Simple>,
}

impl Signature {
    /// Whether this manifest is one of signatures or attestations, and if so the blobs that hold
    /// signatures, the oldest first. Those that are too large are left out.
    pub fn listed_in(manifest: &[u8]) -> Result<Option<Vec<Listed>>> {
        #[derive(Deserialize)]
        struct Manifest {
            layers: Vec<Descriptor>,
            annotations: BTreeMap<String, String>,
        }
        let Manifest { layers, annotations } = from_json(manifest, "manifest")?;
        let is_ours = |layer: &Descriptor| {
            [SIMPLE_TYPE, ATTESTATION_TYPE].contains(&layer.media_type.as_str())
                || layer.media_type.starts_with(BUNDLE_TYPES)
        };
        if !layers.iter().any(is_ours) {
            return Ok(None);
        }
        let label = annotations.get(PREDICATE);
        let layers = layers.into_iter().filter(|_| label.is_none_or(|kind| kind == SIGNED));
        Ok(Some(layers.filter_map(|layer| Listed::of(layer, label.is_some())).collect()))
    }

    fn size(&self) -> usize {
        match self {
            Self::Simple(simple) => simple.size(),
            Self::Bundle(text) => text.len(),
        }
    }

    /// Whether it claims to be a signature of one of these indexes or manifests.
    pub fn is_of(&self, path: &[Pointer]) -> bool {
        self.open().and_then(|opened| opened.claim_about(path)).is_ok()
    }

    /// Whether it is a bundle that states something else about an image, such as its SBOM.
    pub fn is_attestation(&self) -> bool {
        let Ok(Opened::Bundle(_, envelope)) = self.open() else { return false };
        Statement::of(&envelope).is_ok_and(|statement| statement.predicate_type != SIGNED)
    }

    pub(super) fn kind(&self) -> &'static str {
        if matches!(self, Self::Bundle(_)) { "bundle" } else { "signature" }
    }

    pub(super) fn open(&self) -> Result<Opened<'_>> {
        SIGNATURE.check(self.size()).map_err(|error| refusal(format!("is {error}")))?;
        match self {
            Self::Simple(simple) => Ok(Opened::Simple(simple)),
            Self::Bundle(text) => {
                let bundle: Box<Bundle> = parse(text.as_bytes())?;
                match bundle.content.clone() {
                    SignatureContent::DsseEnvelope(envelope) => {
                        Ok(Opened::Bundle(bundle, envelope))
                    }
                    _ => Err(refusal("signs a file, not an image")),
                }
            }
        }
    }
}

impl Listed {
    fn of(mut layer: Descriptor, is_labelled: bool) -> Option<Self> {
        let mut take = |key: &str| layer.annotations.remove(key).unwrap_or_default();
        let annotations = match layer.media_type.as_str() {
            SIMPLE_TYPE => Some(Simple {
                payload: String::new(),
                signature: take("dev.cosignproject.cosign/signature"),
                certificate: take("dev.sigstore.cosign/certificate"),
                chain: take("dev.sigstore.cosign/chain"),
                receipt: take("dev.sigstore.cosign/bundle"),
            }),
            other if other.starts_with(BUNDLE_TYPES) && other.len() <= 255 => None,
            _ => return None,
        };
        let beside = annotations.as_ref().map_or(0, Simple::size) as u64;
        SIGNATURE.check(layer.size.saturating_add(beside)).ok()?;
        let blob = Pointer { media_type: layer.media_type, digest: layer.digest, size: layer.size };
        Some(Self { blob, is_labelled, annotations })
    }

    /// What is not UTF-8 is changed here, and so fails to verify.
    pub fn with(self, blob: Vec<u8>) -> Signature {
        let text = String::from_utf8_lossy(&blob).into_owned();
        match self.annotations {
            Some(annotations) => Signature::Simple(Simple { payload: text, ..annotations }),
            None => Signature::Bundle(text),
        }
    }
}

pub(super) enum Opened<'a> {
    Simple(&'a Simple),
    Bundle(Box<Bundle>, DsseEnvelope),
}

/// What a signature says.
pub(super) struct Claim<'a> {
    pub digest: &'a Digest,
    /// A bundle has none.
    pub name: Option<String>,
}

impl Opened<'_> {
    /// Fails unless it claims to be a signature of this image, or of an index that leads to it.
    pub fn claim_about<'a>(&self, path: &'a [Pointer]) -> Result<Claim<'a>> {
        let (digests, name) = match self {
            Self::Simple(simple) => {
                let Payload { critical, .. } = parse(simple.payload.as_bytes())?;
                if critical.r#type != "cosign container image signature" {
                    return Err(refusal(format!("has the type {:?}", excerpt(critical.r#type))));
                }
                let name = critical.identity.docker_reference;
                (vec![critical.image.docker_manifest_digest], Some(name))
            }
            Self::Bundle(_, envelope) => {
                let Statement { predicate_type, subject } = Statement::of(envelope)?;
                if predicate_type != SIGNED {
                    let kind = excerpt(predicate_type);
                    return Err(refusal(format!("is an attestation of type {kind:?}")));
                }
                let digests = subject.into_iter().flat_map(|one| one.digest);
                (digests.map(|(algorithm, hex)| format!("{algorithm}:{hex}")).collect(), None)
            }
        };
        let mut path = path.iter().map(|step| &step.digest);
        let digest = path.find(|digest| digests.contains(&digest.to_string()));
        let other = || refusal(format!("is of another image, {}", excerpt(digests.join(" "))));
        Ok(Claim { digest: digest.ok_or_else(other)?, name })
    }

    pub fn message_and_signature(&self) -> Result<(Vec<u8>, SignatureBytes)> {
        Ok(match self {
            Self::Simple(simple) => (simple.payload.clone().into(), simple.signature()?),
            Self::Bundle(_, envelope) => (envelope.pae(), envelope.signature.sig.clone()),
        })
    }

    /// The signer's certificate, and those that came with it.
    pub fn certificates(&self) -> Result<(CertificateDer<'static>, Vec<CertificateDer<'static>>)> {
        use VerificationMaterialContent::{Certificate, X509CertificateChain};
        let mut all = match self {
            Self::Simple(simple) => simple.certificates()?,
            Self::Bundle(bundle, _) => match &bundle.verification_material.content {
                Certificate(one) => vec![one.raw_bytes.as_bytes().to_vec().into()],
                X509CertificateChain { certificates } => certificates
                    .iter()
                    .map(|one| one.raw_bytes.as_bytes().to_vec().into())
                    .collect(),
                _ => Vec::new(),
            },
        }
        .into_iter();
        Ok((all.next().ok_or_else(|| refusal("has no certificate"))?, all.collect()))
    }

    pub fn to_bundle(&self) -> Result<Bundle> {
        match self {
            Self::Simple(simple) => simple.to_bundle(),
            Self::Bundle(bundle, _) => Ok(Bundle::clone(bundle)),
        }
    }

    /// What that bundle is a signature of.
    pub fn artifact(&self, image: &Digest) -> Result<Artifact<'_>> {
        Ok(match self {
            Self::Simple(simple) => simple.payload.as_bytes().into(),
            Self::Bundle(..) => Sha256Hash::from_hex(image.hex()).map_err(malformed)?.into(),
        })
    }
}

impl Simple {
    fn size(&self) -> usize {
        let Self { payload, signature, certificate, chain, receipt } = self;
        [payload, signature, certificate, chain, receipt].map(String::len).iter().sum()
    }

    fn signature(&self) -> Result<SignatureBytes> {
        let bytes = from_base64(&self.signature).ok_or_else(|| malformed("it is not base64"))?;
        Ok(SignatureBytes::new(bytes))
    }

    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>> {
        let text = format!("{}\n{}", self.certificate, self.chain);
        CertificateDer::pem_slice_iter(text.as_bytes()).map(|one| one.map_err(malformed)).collect()
    }

    /// The first version of the bundle holds the same facts: a promise of the log's, and no proof.
    fn to_bundle(&self) -> Result<Bundle> {
        let mut entries = Vec::new();
        if !self.receipt.is_empty() {
            let Receipt { signed_entry_timestamp, payload } = parse(self.receipt.as_bytes())?;
            let log = Sha256Hash::from_hex(&payload.log_id).map_err(malformed)?;
            entries.push(json!({
                "kindVersion": {"kind": "hashedrekord", "version": "0.0.1"},
                "logId": {"keyId": log.to_base64()},
                "logIndex": payload.log_index.to_string(),
                "integratedTime": payload.integrated_time.to_string(),
                "canonicalizedBody": payload.body,
                "inclusionPromise": {"signedEntryTimestamp": signed_entry_timestamp},
            }));
        }
        let encode = |one| json!({"rawBytes": BASE64_STANDARD.encode(one)});
        let certificates: Vec<_> = self.certificates()?.into_iter().map(encode).collect();
        let hash = sha256(self.payload.as_bytes()).to_base64();
        let bundle = json!({
            "mediaType": "application/vnd.dev.sigstore.bundle+json;version=0.1",
            "verificationMaterial": {
                "x509CertificateChain": {"certificates": certificates},
                "tlogEntries": entries,
            },
            "messageSignature": {
                "messageDigest": {"algorithm": "SHA2_256", "digest": hash},
                "signature": self.signature()?,
            },
        });
        parse(bundle.to_string().as_bytes())
    }
}

/// What the old format signs. Whoever does not know a critical key must refuse it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Payload {
    critical: Critical,
    #[serde(rename = "optional")]
    _optional: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Critical {
    r#type: String,
    image: SignedImage,
    identity: SignedName,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
struct SignedImage {
    docker_manifest_digest: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
struct SignedName {
    docker_reference: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Receipt {
    signed_entry_timestamp: String,
    payload: Entry,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    body: String,
    integrated_time: u64,
    log_index: u64,
    #[serde(rename = "logID")]
    log_id: String,
}

/// What a bundle signs: a statement of in-toto's.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Statement {
    predicate_type: String,
    subject: Vec<Resource>,
}

#[derive(Deserialize)]
struct Resource {
    digest: BTreeMap<String, String>,
}

impl Statement {
    fn of(envelope: &DsseEnvelope) -> Result<Self> {
        if envelope.payload_type != "application/vnd.in-toto+json" {
            return Err(refusal(format!("signs {:?}", excerpt(&envelope.payload_type))));
        }
        parse(envelope.payload.as_bytes())
    }
}

/// Strictly, unlike a manifest: signed text must have only one reading.
fn parse<'a, T: Deserialize<'a>>(text: &'a [u8]) -> Result<T> {
    serde_json::from_slice(text).map_err(malformed)
}

fn malformed(why: impl Display) -> Error {
    refusal(format!("is malformed: {}", excerpt(why)))
}
