//! containers-policy.json: which requirements hold for which names.
//!
//! Unlike other documents it is read strictly, as containers/image reads it, since a key that was
//! passed over could be the one that keeps an image out.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny, MapAccess};

use super::identity::{is_prefix, repository_of};
use super::signer::Signer;
use super::{Signature, Subject, Verdict, read_file, refusal};
use crate::Reference;
use crate::error::{Result, excerpt};

pub(super) struct Policy {
    path: PathBuf,
    default: Requirements,
    /// Those of the transport `docker`, with their hosts in lowercase.
    scopes: BTreeMap<String, Requirements>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    default: Requirements,
    transports: Option<Table<Table<Requirements>>>,
}

/// All of them must hold.
#[derive(Deserialize)]
#[serde(try_from = "Vec<Requirement>")]
struct Requirements(Vec<Requirement>);

/// Without their braces, the first two would take any further key.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", deny_unknown_fields)]
enum Requirement {
    InsecureAcceptAnything {},
    Reject {},
    SigstoreSigned(Box<Signer>),
    SignedBy(IgnoredAny),
    SignedBaseLayer(IgnoredAny),
}

impl Policy {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &read_file(path)?)
            .map_err(|error| error.during(format!("the policy {} is broken", path.display())))
    }

    fn parse(path: &Path, text: &[u8]) -> Result<Self> {
        let Fields { default, transports } = serde_json::from_slice(text).map_err(refusal)?;
        let docker = transports.and_then(|mut all| all.0.remove("docker"));
        let mut scopes = BTreeMap::new();
        for (scope, requirements) in docker.into_iter().flat_map(|table| table.0) {
            if !is_scope(&scope) {
                return Err(refusal(format!(
                    "the scope {:?} can match no image; give a full name such as \
                     docker.io/library/busybox, the start of one, or *.DOMAIN",
                    excerpt(scope)
                )));
            }
            if scopes.insert(with_lowercase_host(&scope), requirements).is_some() {
                return Err(refusal(format!("the scope {scope:?} is given twice")));
            }
        }
        Ok(Self { path: path.into(), default, scopes })
    }

    /// Finds the mistakes that would otherwise show only when an image is in their scope.
    pub fn examine(&self) -> Result<String> {
        let scopes = self.scopes.iter().map(|(scope, all)| (Some(scope.as_str()), all));
        let mut unsupported = Vec::new();
        for (scope, requirements) in [(None, &self.default)].into_iter().chain(scopes) {
            for requirement in &requirements.0 {
                match requirement {
                    Requirement::SigstoreSigned(signer) => {
                        signer.load().map_err(|error| error.during(self.place(scope)))?;
                    }
                    Requirement::SignedBy(_) | Requirement::SignedBaseLayer(_) => {
                        unsupported.push(format!("{:?}", scope.unwrap_or("default")));
                    }
                    _ => {}
                }
            }
        }
        let valid = format!("{} is valid", self.path.display());
        Ok(match unsupported.join(", ") {
            none if none.is_empty() => valid,
            scopes => {
                format!("{valid}; davit cannot meet, and so refuses, what it asks of {scopes}")
            }
        })
    }

    pub fn wants_signatures(&self, name: Option<&Reference>) -> bool {
        use Requirement::{InsecureAcceptAnything, SigstoreSigned};
        let all = &self.requirements_for(name).1.0;
        all.iter().any(|one| matches!(one, SigstoreSigned(_)))
            && all.iter().all(|one| matches!(one, SigstoreSigned(_) | InsecureAcceptAnything {}))
    }

    pub fn judge(&self, subject: &Subject, signatures: &[Signature]) -> Verdict {
        let (scope, requirements) = self.requirements_for(subject.name.as_ref());
        let mut verdict = Verdict::open();
        verdict.note(Ok(format!("{} applies", self.place(scope))));
        for requirement in &requirements.0 {
            verdict.note(requirement.judge(subject, signatures));
        }
        verdict
    }

    /// Those of the most specific scope, or else the default.
    fn requirements_for(&self, name: Option<&Reference>) -> (Option<&str>, &Requirements) {
        let candidates = name.into_iter().flat_map(scopes_of).chain([String::new()]);
        let mut found = candidates.filter_map(|scope| self.scopes.get_key_value(&scope));
        found.next().map_or((None, &self.default), |(scope, all)| (Some(scope), all))
    }

    fn place(&self, scope: Option<&str>) -> String {
        let part = scope.map_or("default".into(), |scope| format!("scope {scope:?}"));
        format!("the {part} of {}", self.path.display())
    }
}

impl Requirement {
    fn judge(&self, subject: &Subject, signatures: &[Signature]) -> Result<String> {
        let unsupported =
            |what| Err(refusal(format!("it asks for {what}, which davit cannot check")));
        match self {
            Self::InsecureAcceptAnything {} => Ok("it accepts anything".into()),
            Self::Reject {} => Err(refusal("it rejects every image")),
            Self::SigstoreSigned(signer) => signer.judge(subject, signatures),
            Self::SignedBy(_) => unsupported("signedBy, a GPG signature"),
            Self::SignedBaseLayer(_) => unsupported("signedBaseLayer"),
        }
    }
}

impl TryFrom<Vec<Requirement>> for Requirements {
    type Error = &'static str;

    fn try_from(all: Vec<Requirement>) -> Result<Self, Self::Error> {
        if all.is_empty() { Err("a list of requirements is empty") } else { Ok(Self(all)) }
    }
}

/// The scopes that cover a name, the most specific first.
fn scopes_of(name: &Reference) -> Vec<String> {
    let repository = with_lowercase_host(&repository_of(name));
    let mut scopes = vec![with_lowercase_host(&name.to_string()), repository.clone()];
    scopes.extend(repository.rmatch_indices('/').map(|(end, _)| repository[..end].to_owned()));
    let host = repository.split(['/', ':']).next().unwrap_or_default();
    scopes.extend(host.match_indices('.').map(|(dot, _)| format!("*{}", &host[dot..])));
    scopes
}

/// DNS ignores case, so a capital must not take an image out of its registry's scope.
fn with_lowercase_host(name: &str) -> String {
    let (host, rest) = name.split_at(name.find('/').unwrap_or(name.len()));
    host.to_ascii_lowercase() + rest
}

fn is_scope(scope: &str) -> bool {
    if let Some(domain) = scope.strip_prefix("*.") {
        return !domain.contains([':', '/']) && is_prefix(&format!("host.{domain}"));
    }
    let is_image = scope.parse::<Reference>().is_ok_and(|name| name.to_string() == scope);
    scope.is_empty() || is_image || is_prefix(scope)
}

/// An object in which no key comes twice.
struct Table<T>(BTreeMap<String, T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Table<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(TableVisitor(PhantomData))
    }
}

struct TableVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> de::Visitor<'de> for TableVisitor<T> {
    type Value = Table<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Table<T>, A::Error> {
        let mut table = BTreeMap::new();
        while let Some(key) = object.next_key::<String>()? {
            if table.contains_key(&key) {
                return Err(de::Error::custom(format!("duplicate key {key:?}")));
            }
            table.insert(key, object.next_value()?);
        }
        Ok(Table(table))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, Value, json};

    use super::*;

    fn parse(text: &str) -> Result<Policy> {
        Policy::parse("policy.json".as_ref(), text.as_bytes())
    }

    fn with_scopes(transport: &str, scopes: &[&str]) -> Result<Policy> {
        let reject = json!([{"type": "reject"}]);
        let scopes: Map<_, _> = scopes.iter().map(|it| (it.to_string(), reject.clone())).collect();
        parse(&json!({"default": reject, "transports": {transport: scopes}}).to_string())
    }

    fn scope_for(policy: &Policy, name: &str) -> Option<String> {
        policy.requirements_for(Some(&name.parse().unwrap())).0.map(str::to_owned)
    }

    #[test]
    fn the_most_specific_scope_wins() {
        let scopes = [
            "eu.corp.test:5000/team/app:1",
            "eu.corp.test:5000/team/app",
            "eu.corp.test:5000/team",
            "eu.corp.test:5000",
            "*.corp.test",
            "*.test",
            "",
        ];
        for first in 0..=scopes.len() {
            let policy = with_scopes("docker", &scopes[first..]).unwrap();
            for name in ["eu.corp.test:5000/team/app:1", "EU.Corp.test:5000/team/app:1"] {
                assert_eq!(scope_for(&policy, name).as_deref(), scopes.get(first).copied());
            }
        }
    }

    #[test]
    fn a_scope_covers_only_whole_parts_of_a_name_and_only_for_docker() {
        let policy = with_scopes("docker", &["corp.test/team", "*.corp.test", "a.test"]).unwrap();
        for name in ["corp.test/teams/app", "corp.test/app", "xcorp.test/team", "a.test:5000/app"] {
            assert_eq!(scope_for(&policy, name), None, "{name}");
        }
        let policy = with_scopes("atomic", &["", "/any/path", "corp.test"]).unwrap();
        assert_eq!(scope_for(&policy, "corp.test/app"), None);
    }

    #[test]
    fn a_scope_that_could_match_nothing_is_a_mistake() {
        for scope in [
            "busybox",
            "library/busybox",
            "docker.io/busybox:1",
            "index.docker.io",
            "https://corp.test",
            "corp.test/",
            "corp.test/*",
            "*",
            "*corp.test",
            "*.corp.test:5000",
            "*.corp.test/team",
        ] {
            let error = with_scopes("docker", &[scope]).err().unwrap().to_string();
            assert!(error.contains(&format!("{scope:?} can match no image")), "{error}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let reject = r#"[{"type": "reject"}]"#;
        let twice = format!(r#"{reject}, "transports": {{"docker": {{"": {reject}, "": []}}}}"#);
        let signed = |mut fields: Value| {
            fields["type"] = "sigstoreSigned".into();
            json!([fields]).to_string()
        };
        let identity = |identity| signed(json!({"keyPath": "k", "signedIdentity": identity}));
        let fulcio = json!({"caPath": "c", "oidcIssuer": "i", "subjectEmail": "e"});
        for (default, words) in [
            ("[]".into(), "requirements is empty"),
            (format!(r#"{reject}, "default": {reject}"#), "duplicate field `default`"),
            (format!(r#"{reject}, "Transports": {{}}"#), "unknown field `Transports`"),
            (twice, "duplicate key \"\""),
            (r#"[{"type": "reject", "type": "insecureAcceptAnything"}]"#.into(), "duplicate"),
            (r#"[{"type": "insecureAcceptAnything", "keyPath": "k"}]"#.into(), "`keyPath`"),
            (r#"[{"type": "notarized"}]"#.into(), "unknown variant `notarized`"),
            (signed(json!({})), "exactly one of"),
            (signed(json!({"keyPath": "k", "keyData": "aw=="})), "only one of"),
            (signed(json!({"keyPaths": []})), "keyPaths is empty"),
            (signed(json!({"keyData": "?"})), "keyData is not base64"),
            (signed(json!({"keyPath": "k", "rekorURL": "u"})), "unknown field `rekorURL`"),
            (signed(json!({"keyPath": "k", "fulcio": fulcio})), "exactly one of"),
            (signed(json!({"fulcio": fulcio})), "rekorPublicKeyPath"),
            (signed(json!({"pki": {"caRootsPath": "c"}})), "subjectEmail or subjectHostname"),
            (identity(json!({"type": "matchAnything"})), "unknown variant"),
            (identity(json!({"type": "matchExact", "prefix": "p"})), "unknown field"),
            (identity(json!({"type": "exactReference", "dockerReference": "a"})), "tag or digest"),
        ] {
            let error = parse(&format!("{{\n\"default\": {default}}}")).err().unwrap().to_string();
            assert!(error.contains(words) && error.contains("line 2"), "{default}: {error}");
        }
        assert!(parse("{}").is_err() && parse("").is_err());
    }
}
