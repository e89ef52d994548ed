//! Whether an image may come in and run: a signature policy, and verifier programs.
//!
//! `policy` finds the requirements for a name. For one that asks for a signature, `signature` says
//! what each claims, `authority` whether it is genuine, and `identity` whether it was made for
//! this name. Nothing here uses the network, and whatever goes wrong is a refusal.

mod authority;
mod found;
mod identity;
mod policy;
mod signature;
mod signer;
mod verifiers;

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};

pub(crate) use self::found::Found;
use self::policy::Policy;
pub(crate) use self::signature::{Listed, PREDICATE, SIGNATURE, SIGNED, Signature};
use self::verifiers::Verifiers;
use crate::error::{Error, ErrorKind, Result};
use crate::limits::Limit;
use crate::{Pointer, Reference};

const FILE: Limit = Limit::new(1 << 20, "bytes in a policy, or a file that it names");

/// Where the rules are. They are read for every judgement. The default has none.
#[derive(Clone, Debug, Default)]
pub struct Trust {
    /// A containers-policy.json.
    pub policy: Option<PathBuf>,
    /// Where `NAMESPACE.json` takes its place for one namespace.
    pub policy_dir: Option<PathBuf>,
    /// Programs that must all approve of an image, as under containerd.
    pub verifier_dir: Option<PathBuf>,
    /// Those of the two directories that must exist, lest a slip of the pen let every image in.
    pub needed_dirs: Vec<PathBuf>,
    /// How long each verifier may take.
    pub verifier_timeout: Duration,
}

/// What the rules make of an image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// Whether it may run.
    pub is_accepted: bool,
    /// Why, in a sentence for each step.
    pub reasons: Vec<String>,
}

/// What is judged.
#[derive(Clone, Debug)]
pub(crate) struct Subject {
    /// The name that it is asked for by, if it has one.
    pub name: Option<Reference>,
    /// What the name stands for, then any further indexes, then this platform's manifest.
    pub path: Vec<Pointer>,
}

/// The policy of one namespace, and the verifiers.
pub(crate) struct Rules {
    policy: Option<Policy>,
    verifiers: Verifiers,
}

impl Trust {
    /// Reads every policy, the files that they name, and the directory of verifiers. Each result
    /// says what one of them holds, or what is wrong with it. Blocks.
    pub fn examine(&self) -> Vec<Result<String, Error>> {
        let mut policies: Vec<_> = self.policy.iter().cloned().map(Ok).collect();
        match self.policy_dir.as_deref().map_or(Ok(Vec::new()), entries) {
            Ok(paths) => policies.extend(
                paths.into_iter().filter(|it| it.extension() == Some("json".as_ref())).map(Ok),
            ),
            Err(error) => policies.push(Err(error)),
        }
        let policies = policies.into_iter().map(|path| Policy::read(&path?)?.examine());
        let verifiers = Verifiers::find(self).and_then(|found| found.examine()).transpose();
        policies.chain(verifiers).chain(self.check_dirs().err().map(Err)).collect()
    }

    fn check_dirs(&self) -> Result<()> {
        let check =
            |dir: &PathBuf| dir.metadata().map(drop).map_err(|error| unreadable(dir, error));
        self.needed_dirs.iter().try_for_each(check)
    }

    /// A namespace is a client's text. One that could not be a file's name has no policy of its own.
    fn policy_for(&self, namespace: Option<&str>) -> Result<Option<PathBuf>> {
        let namespace = namespace.filter(|it| (1..=250).contains(&it.len()));
        let namespace = namespace.filter(|it| !it.contains(['/', '\0']));
        if let (Some(dir), Some(namespace)) = (&self.policy_dir, namespace) {
            let path = dir.join(format!("{namespace}.json"));
            // A link that leads nowhere is a broken policy, not an absent one.
            match path.symlink_metadata() {
                Ok(_) => return Ok(Some(path)),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(unreadable(&path, error)),
            }
        }
        Ok(self.policy.clone())
    }
}

impl Rules {
    /// `None` if there is neither a policy nor a verifier. Blocks.
    pub fn read(trust: &Trust, namespace: Option<&str>) -> Result<Option<Self>> {
        trust.check_dirs()?;
        let policy = trust.policy_for(namespace)?.map(|path| Policy::read(&path)).transpose()?;
        let verifiers = Verifiers::find(trust)?;
        Ok((policy.is_some() || !verifiers.is_empty()).then_some(Self { policy, verifiers }))
    }

    /// Whether signatures could change the policy's verdict on an image of this name.
    pub fn wants_signatures(&self, name: Option<&Reference>) -> bool {
        self.policy.as_ref().is_some_and(|policy| policy.wants_signatures(name))
    }

    /// The policy's verdict, which accepts if there is no policy. Blocks.
    pub fn judge(&self, subject: &Subject, signatures: &[Signature]) -> Verdict {
        self.policy.as_ref().map_or(Verdict::open(), |policy| policy.judge(subject, signatures))
    }

    /// The verifiers' verdict, which accepts if there are none.
    pub async fn ask_verifiers(&self, subject: &Subject) -> Verdict {
        self.verifiers.ask(subject).await
    }
}

impl Verdict {
    fn open() -> Self {
        Self { is_accepted: true, reasons: Vec::new() }
    }

    /// Adds the outcome of a step, and says whether the image is still accepted.
    fn note(&mut self, step: Result<String>) -> bool {
        self.is_accepted &= step.is_ok();
        let reason = step.unwrap_or_else(|error| error.to_string());
        self.reasons.push(reason.replace(char::is_control, " "));
        self.is_accepted
    }
}

fn refusal(why: impl Display) -> Error {
    Error::new(ErrorKind::Untrusted, why)
}

/// Go passes over line ends, so what the `base64` command has written is found in real signatures.
fn from_base64(text: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(text.replace(['\r', '\n'], "")).ok()
}

fn unreadable(path: &Path, error: io::Error) -> Error {
    let error = Error::shortage(&error).unwrap_or_else(|| refusal(error));
    error.during(format!("cannot read {}", path.display()))
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    let metadata = path.metadata().map_err(|error| unreadable(path, error))?;
    if !metadata.is_file() {
        return Err(refusal(format!("{} is not a file", path.display())));
    }
    FILE.check(metadata.len()).map_err(|error| refusal(error.during(path.display())))?;
    davit_linux::file::read_text(path).map_err(|error| unreadable(path, error))
}

/// In the order of their names. A directory that is missing has none.
fn entries(dir: &Path) -> Result<Vec<PathBuf>> {
    let listed = dir.read_dir().and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> = match listed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        listed => listed.map_err(|error| unreadable(dir, error))?,
    };
    paths.sort();
    Ok(paths)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_finds_only_a_file_in_the_directory() {
        let top = tempfile::tempdir().unwrap();
        let (node, dir) = (top.path().join("node.json"), top.path().join("policies"));
        std::fs::create_dir(&dir).unwrap();
        std::fs::write(dir.join("own.json"), "").unwrap();
        std::fs::write(top.path().join("outside.json"), "").unwrap();
        std::os::unix::fs::symlink("nowhere", dir.join("linked.json")).unwrap();
        let (policy, policy_dir) = (Some(node.clone()), Some(dir.clone()));
        let trust = Trust { policy, policy_dir, ..Trust::default() };

        let found = |namespace: &str| trust.policy_for(Some(namespace)).unwrap().unwrap();
        assert_eq!(found("own"), dir.join("own.json"));
        assert_eq!(found("linked"), dir.join("linked.json"));
        let absolute = top.path().join("outside").display().to_string();
        for namespace in ["other", "", "..", "../outside", &absolute, "a\0", &"n".repeat(300)] {
            assert_eq!(found(namespace), node, "{namespace}");
        }
    }
}
