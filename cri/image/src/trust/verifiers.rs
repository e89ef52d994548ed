//! containerd's image verifiers: programs that are shown a name and a digest, and must all exit
//! with 0.

use std::ffi::OsString;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use davit_linux::job::Job;

use super::{Subject, Trust, Verdict, entries, refusal, unreadable};
use crate::error::{Error, Result};

/// containerd's default. It passes over any more, and so do we.
const MAX_PROGRAMS: usize = 10;
/// How much of each stream reaches the log.
const MAX_LOGGED: usize = 32 << 10;
/// How much of the standard output becomes the reason, which must fit in a header of the reply.
const MAX_REASON: usize = 1024;

pub(super) struct Verifiers {
    programs: Vec<PathBuf>,
    timeout: Duration,
}

impl Verifiers {
    pub fn find(trust: &Trust) -> Result<Self> {
        let programs = trust.verifier_dir.as_deref().map_or(Ok(Vec::new()), entries)?;
        Ok(Self { programs, timeout: trust.verifier_timeout })
    }

    pub fn is_empty(&self) -> bool {
        self.programs.is_empty()
    }

    /// Names them, if there are any and all would be run.
    pub fn examine(&self) -> Result<Option<String>> {
        for program in &self.programs {
            let file = program.metadata().map_err(|error| unreadable(program, error))?;
            if !file.is_file() || file.permissions().mode() & 0o111 == 0 {
                return Err(refusal(format!("the verifier {} is no program", program.display())));
            }
        }
        if let Some(excess) = self.excess() {
            return Err(refusal(excess));
        }
        let names: Vec<_> = self.programs.iter().map(|path| path.display().to_string()).collect();
        Ok((!self.is_empty()).then(|| format!("the verifiers are {}", names.join(", "))))
    }

    fn excess(&self) -> Option<String> {
        let first = self.programs.get(MAX_PROGRAMS)?.display();
        Some(format!("only {MAX_PROGRAMS} verifiers are run, so not {first} or any after it"))
    }

    /// One after another, until the first refuses.
    pub async fn ask(&self, subject: &Subject) -> Verdict {
        let mut verdict = Verdict::open();
        for program in self.programs.iter().take(MAX_PROGRAMS) {
            if !verdict.note(self.run(program, subject).await) {
                return verdict;
            }
        }
        if let Some(excess) = self.excess() {
            tracing::warn!(excess, "some image verifiers are passed over");
            verdict.note(Ok(excess));
        }
        verdict
    }

    async fn run(&self, program: &Path, subject: &Subject) -> Result<String> {
        let who = format!("the verifier {}", program.display());
        let Some(descriptor) = subject.path.first() else {
            return Err(refusal(format!("{who} needs a manifest, and the image has none")));
        };
        let digest = descriptor.digest.to_string();
        let name = subject.name.as_ref().map_or(digest.clone(), ToString::to_string);
        let media_type = "application/vnd.oci.descriptor.v1+json";
        let flags = ["-name", &name, "-digest", &digest, "-stdin-media-type", media_type];
        let args: Vec<_> = [program.into()].into_iter().chain(flags.map(OsString::from)).collect();
        let variable = |(key, value): (OsString, OsString)| [key, value].join("=".as_ref());
        let env: Vec<_> = std::env::vars_os().map(variable).collect();
        let input = serde_json::to_string(descriptor).map_err(refusal)? + "\n";

        let job = Job {
            program,
            args: &args,
            env: &env,
            input: input.as_bytes(),
            deadline: self.timeout,
        };
        let output = job.run().await.map_err(|error| self.failure(&who, error))?;
        let (stdout, stderr) =
            (start(&output.stdout, MAX_LOGGED), start(&output.stderr, MAX_LOGGED));
        tracing::debug!(?program, image = name, stdout, stderr, "an image verifier has answered");
        let said = match start(&output.stdout, MAX_REASON) {
            nothing if nothing.is_empty() => nothing,
            words => format!(": {words}"),
        };
        match output.status.success() {
            true => Ok(format!("{who} accepts it{said}")),
            false => Err(refusal(format!("{who} refuses it ({}){said}", output.status))),
        }
    }

    fn failure(&self, who: &str, error: io::Error) -> Error {
        match error.kind() {
            io::ErrorKind::TimedOut => {
                refusal(format!("{who} gave no answer in {:?}", self.timeout))
            }
            _ => refusal(format!("{who} failed: {error}")),
        }
    }
}

fn start(output: &[u8], length: usize) -> String {
    let text = String::from_utf8_lossy(output.get(..length).unwrap_or(output));
    format!("{}{}", text.trim(), if output.len() > length { "..." } else { "" })
}
