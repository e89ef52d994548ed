//! The requirement `sigstoreSigned`: who must have signed, and under which name.

use std::fmt;
use std::path::PathBuf;

use serde::Deserialize;

use super::authority::Authority;
use super::identity::Identity;
use super::{Signature, Subject, from_base64, read_file, refusal};
use crate::error::{Error, Result};

/// A refusal travels in a header of the reply, and ends up in a pod's events.
const EXPLAINED: usize = 4;

#[derive(Deserialize)]
#[serde(try_from = "Fields")]
pub(super) struct Signer {
    who: Who,
    identity: Option<Identity>,
}

pub(super) enum Who {
    /// The holder of any of the keys.
    Keys { keys: Vec<Source>, logs: Option<Logs> },
    /// Someone to whom Fulcio has issued a certificate, while that was valid.
    Fulcio { roots: Option<Source>, logs: Logs, issuer: String, holder: Holder },
    /// Someone with a certificate of a private authority that is valid now.
    Pki { roots: Source, intermediates: Option<Source>, holder: PkiHolder },
}

/// The transparency logs, of which one must have recorded the signature.
pub(super) enum Logs {
    Keys(Vec<Source>),
    /// Sigstore's trusted_root.json, which lists authorities too.
    TrustedRoot(Source),
}

#[derive(Clone)]
pub(super) enum Holder {
    Email(String),
    /// It may end in `*`.
    Uri(String),
}

#[derive(Clone)]
pub(super) struct PkiHolder {
    pub email: Option<String>,
    pub hostname: Option<String>,
}

/// Keys or certificates, in a file or in the policy itself.
pub(super) enum Source {
    Path(PathBuf),
    Data { key: String, content: Vec<u8> },
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Fields {
    key_path: Option<String>,
    key_paths: Option<Vec<String>>,
    key_data: Option<String>,
    key_datas: Option<Vec<String>>,
    fulcio: Option<FulcioFields>,
    pki: Option<PkiFields>,
    rekor_public_key_path: Option<String>,
    rekor_public_key_paths: Option<Vec<String>>,
    rekor_public_key_data: Option<String>,
    rekor_public_key_datas: Option<Vec<String>>,
    /// davit's own.
    trusted_root_path: Option<PathBuf>,
    signed_identity: Option<Identity>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct FulcioFields {
    ca_path: Option<String>,
    ca_data: Option<String>,
    oidc_issuer: String,
    subject_email: Option<String>,
    /// davit's own.
    subject_uri: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct PkiFields {
    ca_roots_path: Option<String>,
    ca_roots_data: Option<String>,
    ca_intermediates_path: Option<String>,
    ca_intermediates_data: Option<String>,
    subject_email: Option<String>,
    subject_hostname: Option<String>,
}

impl Signer {
    /// Reads the keys and certificates.
    pub fn load(&self) -> Result<Authority> {
        Authority::load(&self.who)
    }

    /// One good signature is enough.
    pub fn judge(&self, subject: &Subject, signatures: &[Signature]) -> Result<String> {
        let authority = self.load()?;
        let mut faults = Vec::new();
        for signature in signatures {
            match self.check(&authority, subject, signature) {
                Ok(reason) => return Ok(reason),
                Err(error) => faults.push(format!("a {} {error}", signature.kind())),
            }
        }
        faults.sort();
        faults.dedup();
        if faults.len() > EXPLAINED {
            let more = faults.split_off(EXPLAINED).len();
            faults.push(format!("{more} more fail too"));
        }
        let faults =
            if faults.is_empty() { "none was found".into() } else { faults.join(", and ") };
        Err(refusal(format!("it asks for a signature by {authority}, but {faults}")))
    }

    fn check(&self, by: &Authority, subject: &Subject, signature: &Signature) -> Result<String> {
        let opened = signature.open()?;
        let claim = opened.claim_about(&subject.path)?;
        let signer = by.verify(&opened, claim.digest)?;
        Identity::check(self.identity.as_ref(), subject.name.as_ref(), claim.name.as_deref())?;
        let name = claim
            .name
            .map_or("in a bundle, which names no repository".into(), |name| format!("as {name}"));
        Ok(format!("{signer} has signed {} {name}", claim.digest))
    }
}

impl TryFrom<Fields> for Signer {
    type Error = Error;

    fn try_from(all: Fields) -> Result<Self> {
        let keys = Source::some("key", all.key_path, all.key_paths, all.key_data, all.key_datas)?;
        let log_keys = Source::some(
            "rekorPublicKey",
            all.rekor_public_key_path,
            all.rekor_public_key_paths,
            all.rekor_public_key_data,
            all.rekor_public_key_datas,
        )?;
        let logs = match (log_keys, all.trusted_root_path) {
            (Some(_), Some(_)) => return Err(refusal("trustedRootPath replaces Rekor's keys")),
            (keys, root) => keys.map(Logs::Keys).or(root.map(Source::Path).map(Logs::TrustedRoot)),
        };
        let who = match (keys, all.fulcio, all.pki) {
            (Some(keys), None, None) => Who::Keys { keys, logs },
            (None, Some(fulcio), None) => fulcio.settle(logs)?,
            (None, None, Some(_)) if logs.is_some() => return Err(refusal("pki takes no log")),
            (None, None, Some(pki)) => pki.settle()?,
            _ => return Err(refusal("sigstoreSigned needs exactly one of keys, fulcio and pki")),
        };
        all.signed_identity.iter().try_for_each(Identity::validate)?;
        Ok(Self { who, identity: all.signed_identity })
    }
}

impl FulcioFields {
    fn settle(self, logs: Option<Logs>) -> Result<Who> {
        let logs = logs.ok_or_else(|| refusal("fulcio needs rekorPublicKeyPath or the like"))?;
        let roots = Source::one("ca", self.ca_path, self.ca_data)?;
        if roots.is_some() == matches!(logs, Logs::TrustedRoot(_)) {
            return Err(refusal("fulcio needs exactly one of caPath, caData and trustedRootPath"));
        }
        let issuer = given(Some(self.oidc_issuer)).ok_or_else(|| refusal("oidcIssuer is empty"))?;
        let holder = match (given(self.subject_email), given(self.subject_uri)) {
            (Some(email), None) => Holder::Email(email),
            (None, Some(uri)) if uri.strip_suffix('*').unwrap_or(&uri).contains('*') => {
                return Err(refusal("subjectUri may have a * only at its end"));
            }
            (None, Some(uri)) => Holder::Uri(uri),
            _ => return Err(refusal("fulcio needs exactly one of subjectEmail and subjectUri")),
        };
        Ok(Who::Fulcio { roots, logs, issuer, holder })
    }
}

impl PkiFields {
    fn settle(self) -> Result<Who> {
        let roots = Source::one("caRoots", self.ca_roots_path, self.ca_roots_data)?;
        let roots = roots.ok_or_else(|| refusal("pki needs caRootsPath or caRootsData"))?;
        let intermediates =
            Source::one("caIntermediates", self.ca_intermediates_path, self.ca_intermediates_data)?;
        let (email, hostname) = (given(self.subject_email), given(self.subject_hostname));
        if email.is_none() && hostname.is_none() {
            return Err(refusal("pki needs subjectEmail or subjectHostname"));
        }
        Ok(Who::Pki { roots, intermediates, holder: PkiHolder { email, hostname } })
    }
}

fn given(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.is_empty())
}

impl Source {
    fn one(stem: &str, path: Option<String>, data: Option<String>) -> Result<Option<Self>> {
        Ok(Self::some(stem, path, None, data, None)?.and_then(|mut one| one.pop()))
    }

    /// From whichever of `STEMPath`, `STEMPaths`, `STEMData` and `STEMDatas` is given.
    fn some(
        stem: &str,
        path: Option<String>,
        paths: Option<Vec<String>>,
        data: Option<String>,
        datas: Option<Vec<String>>,
    ) -> Result<Option<Vec<Self>>> {
        let list = |one: Option<String>| one.map(|one| vec![one]);
        let forms =
            [("Path", list(path)), ("Paths", paths), ("Data", list(data)), ("Datas", datas)];
        let mut forms = forms.into_iter().filter_map(|(form, values)| Some((form, values?)));
        let Some((form, values)) = forms.next() else { return Ok(None) };
        let key = format!("{stem}{form}");
        if let Some((other, _)) = forms.next() {
            return Err(refusal(format!("give only one of {key} and {stem}{other}")));
        }
        if values.is_empty() {
            return Err(refusal(format!("{key} is empty")));
        }
        let source = |value: String| match form {
            "Path" | "Paths" => Ok(Self::Path(value.into())),
            _ => match from_base64(&value) {
                Some(content) => Ok(Self::Data { key: key.clone(), content }),
                None => Err(refusal(format!("{key} is not base64"))),
            },
        };
        values.into_iter().map(source).collect::<Result<_>>().map(Some)
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        match self {
            Self::Path(path) => read_file(path),
            Self::Data { content, .. } => Ok(content.clone()),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Data { key, .. } => f.write_str(key),
        }
    }
}
