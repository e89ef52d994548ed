//! `signedIdentity`: whether the name in a signature will do for the name that is asked for.

use serde::Deserialize;

use super::refusal;
use crate::Reference;
use crate::error::{Error, Result, excerpt};

#[derive(Deserialize)]
#[serde(tag = "type", deny_unknown_fields)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub(super) enum Identity {
    MatchRepoDigestOrExact {},
    MatchExact {},
    MatchRepository {},
    ExactReference {
        docker_reference: Name,
    },
    ExactRepository {
        docker_repository: Name,
    },
    #[serde(rename = "remapIdentity")]
    Remap {
        prefix: String,
        signed_prefix: String,
    },
}

/// A name in which, unlike in a [`Reference`], no tag means none.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Name {
    repository: String,
    versioned: Option<Reference>,
}

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let reference: Reference = text.parse()?;
        let has_version = text.rsplit('/').next().is_some_and(|last| last.contains(':'));
        let repository = repository_of(&reference);
        Ok(Self { repository, versioned: has_version.then_some(reference) })
    }
}

impl Identity {
    /// Finds what the types cannot.
    pub fn validate(&self) -> Result<()> {
        match self {
            Self::ExactReference { docker_reference: Name { versioned: None, .. } } => {
                Err(refusal("dockerReference needs a tag or digest"))
            }
            Self::Remap { prefix, signed_prefix }
                if !is_prefix(prefix) || !is_prefix(signed_prefix) =>
            {
                Err(refusal("prefix and signedPrefix must each be a host, or a host and a path"))
            }
            _ => Ok(()),
        }
    }

    /// Applies a requirement's rule, or the default. A bundle has no `signed` name: its signer
    /// vouches for the digest under any. That will do unless a rule asks for a particular one.
    pub fn check(
        rule: Option<&Self>,
        asked: Option<&Reference>,
        signed: Option<&str>,
    ) -> Result<()> {
        let Some(text) = signed else {
            return match rule {
                None | Some(Self::MatchRepository {}) => Ok(()),
                Some(_) => Err(refusal("names no image, which this signedIdentity needs")),
            };
        };
        let rule = rule.unwrap_or(&Self::MatchRepoDigestOrExact {});
        let signed = Name::try_from(text.to_owned()).ok();
        if signed.as_ref().is_some_and(|signed| rule.allows(asked, signed)) {
            return Ok(());
        }
        let lacks_only_a_tag = signed.is_some_and(|signed| {
            signed.versioned.is_none() && Self::MatchRepository {}.allows(asked, &signed)
        });
        let advice = if lacks_only_a_tag { " (matchRepository would)" } else { "" };
        let name = excerpt(text);
        Err(refusal(format!("names {name:?}, which signedIdentity does not accept{advice}")))
    }

    fn allows(&self, asked: Option<&Reference>, signed: &Name) -> bool {
        match (self, asked) {
            (Self::ExactReference { docker_reference }, _) => {
                signed.versioned == docker_reference.versioned
            }
            (Self::ExactRepository { docker_repository }, _) => {
                signed.repository == docker_repository.repository
            }
            (_, None) => false,
            (Self::MatchRepository {}, Some(asked)) => signed.repository == repository_of(asked),
            // The digest itself is checked elsewhere, so any tag of the repository will do.
            (Self::MatchRepoDigestOrExact {}, Some(asked)) if asked.digest().is_some() => {
                signed.versioned.is_some() && signed.repository == repository_of(asked)
            }
            (Self::MatchRepoDigestOrExact {} | Self::MatchExact {}, _) => {
                signed.versioned.as_ref() == asked
            }
            (Self::Remap { prefix, signed_prefix }, Some(asked)) => {
                let applies = (repository_of(asked) + "/").starts_with(&format!("{prefix}/"));
                let remapped = asked.to_string().replacen(prefix, signed_prefix, applies.into());
                let remapped = remapped.parse().ok();
                Self::MatchRepoDigestOrExact {}.allows(remapped.as_ref(), signed)
            }
        }
    }
}

pub(super) fn repository_of(name: &Reference) -> String {
    format!("{}/{}", name.registry(), name.repository())
}

/// Whether full names can start with this text and a slash.
pub(super) fn is_prefix(text: &str) -> bool {
    let example = format!("{text}/a/b:c");
    example.parse::<Reference>().is_ok_and(|name| name.to_string() == example)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn each_rule_accepts_its_own_names() {
        let by_digest = format!("a.test/app@{}", crate::Digest::of(b""));
        let signed = ["a.test/app:1", "a.test/app:2", "a.test/app", "b.test/x/app:1", "?"];
        let of_type = |name: &str| json!({"type": name});
        let remap =
            |from| json!({"type": "remapIdentity", "prefix": from, "signedPrefix": "b.test/x"});
        let reference = json!({"type": "exactReference", "dockerReference": "a.test/app:2"});
        let repository = json!({"type": "exactRepository", "dockerRepository": "b.test/x/app"});
        // The last mark is for a bundle.
        for (rule, asked, expected) in [
            (Value::Null, "a.test/app:1", "+----+"),
            (Value::Null, &by_digest, "++---+"),
            (Value::Null, "", "-----+"),
            (of_type("matchRepoDigestOrExact"), "a.test/app:1", "+-----"),
            (of_type("matchExact"), "a.test/app:1", "+-----"),
            (of_type("matchExact"), &by_digest, "------"),
            (of_type("matchExact"), "", "------"),
            (of_type("matchRepository"), "a.test/app:3", "+++--+"),
            (reference, "c.test/other", "-+----"),
            (repository, "", "---+--"),
            (remap("a.test"), "a.test/app:1", "---+--"),
            (remap("a.test/ap"), "a.test/app:1", "+-----"),
        ] {
            let identity: Option<Identity> = serde_json::from_value(rule.clone()).unwrap();
            let check =
                |signed| Identity::check(identity.as_ref(), asked.parse().ok().as_ref(), signed);
            let outcomes = signed.map(Some).into_iter().chain([None]).map(check);
            let marks: String = outcomes.map(|it| if it.is_ok() { '+' } else { '-' }).collect();
            assert_eq!(marks, expected, "{rule} for {asked}");
        }
    }
}
