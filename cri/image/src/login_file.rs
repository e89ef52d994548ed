//! Logins from a Docker `config.json`.

use std::collections::BTreeMap;
use std::path::Path;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use serde::Deserialize;
use serde_json::Value;

use crate::error::{Error, ErrorKind, Result};
use crate::login::same_host;
use crate::{Credentials, limits};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);

/// A Docker `config.json`, or the older `.dockercfg`, which is its `auths` alone.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LoginFile {
    auths: Option<BTreeMap<String, Entry>>,
    creds_store: String,
    cred_helpers: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Entry {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
    registrytoken: String,
}

impl LoginFile {
    /// Reads the file. An empty one holds no logins. Blocks.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let metadata = path.metadata().map_err(Error::unavailable)?;
            limits::LOGIN_FILE.check(metadata.len())?;
            Self::parse(&davit_linux::file::read_text(path).map_err(Error::unavailable)?)
        };
        read().map_err(|error| error.during(format!("cannot use {}", path.display())))
    }

    fn parse(text: &[u8]) -> Result<Self> {
        if text.trim_ascii().is_empty() {
            return Ok(Self::default());
        }
        let mut file: Self = davit_lenient::parse(text).map_err(Error::unavailable)?;
        if file.auths.is_none() {
            let members: BTreeMap<String, Value> = davit_lenient::parse(text).unwrap_or_default();
            let is_login = |it: &Value| it.get("auth").or(it.get("password")).is_some();
            file.auths = match davit_lenient::parse(text) {
                Err(error) if members.values().any(is_login) => Err(Error::unavailable(error))?,
                auths => auths.ok(),
            };
        }
        Ok(file)
    }

    /// Each entry's key and what it holds, in the order of the keys.
    pub fn entries(&self) -> impl DoubleEndedIterator<Item = (&str, Result<Credentials>)> {
        self.auths.iter().flatten().map(|(key, entry)| {
            let blame = |error: Error| error.during(format!("the login for {key:?}"));
            (key.as_str(), entry.credentials().map_err(blame))
        })
    }

    /// The login for a repository at a host. Of several, the one with the longest path counts.
    pub fn find(&self, host: &str, repository: &str) -> Result<Credentials> {
        let covering = self.entries().filter(|(key, _)| same_host(key, host));
        let covering = covering.filter(|(key, _)| Path::new(repository).starts_with(scope(key)));
        let best = covering.max_by_key(|(key, found)| {
            (!matches!(found, Ok(Credentials::Anonymous)), scope(key).len(), !key.contains("://"))
        });
        let credentials = best.map(|(_, found)| found).transpose()?.unwrap_or_default();
        let helper = self.cred_helpers.iter().find(|(key, _)| same_host(key, host));
        let helper = helper.map_or(&self.creds_store, |(_, helper)| helper);
        if credentials == Credentials::Anonymous && !helper.is_empty() {
            return Err(Error::new(
                ErrorKind::Denied,
                format!(
                    "it leaves {host} to the credential helper docker-credential-{helper}, and \
                     davit runs none: put the login under \"auths\", or take the helper out"
                ),
            ));
        }
        Ok(credentials)
    }
}

/// The repositories that a key is limited to. `docker login` writes URLs with the API's version.
fn scope(key: &str) -> &str {
    let address = key.split_once("://").map_or(key, |(_, rest)| rest);
    let path = address.split_once('/').map_or("", |(_, path)| path).trim_end_matches('/');
    match path.split_once('/').unwrap_or((path, "")) {
        ("v1" | "v2", rest) => rest,
        _ => path,
    }
}

impl Entry {
    fn credentials(&self) -> Result<Credentials> {
        let (username, password) = match self.auth.as_str() {
            "" => (self.username.clone(), self.password.clone()),
            encoded => decode(encoded)
                .ok_or_else(|| Error::unavailable("\"auth\" is not USER:PASSWORD in base64"))?,
        };
        Ok(match (self.registrytoken.as_str(), self.identitytoken.as_str()) {
            ("", "") if username.is_empty() && password.is_empty() => Credentials::Anonymous,
            ("", "") => Credentials::Password { username, password },
            ("", token) => Credentials::IdentityToken(token.into()),
            (token, _) => Credentials::RegistryToken(token.into()),
        })
    }
}

/// `base64` wraps its output, and Go passes over the line ends.
fn decode(auth: &str) -> Option<(String, String)> {
    let both = BASE64.decode(auth.split_whitespace().collect::<String>()).ok()?;
    let (username, password) = str::from_utf8(&both).ok()?.split_once(':')?;
    Some((username.into(), password.trim_matches('\0').into()))
}
