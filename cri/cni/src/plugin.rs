//! One plugin of a network, and the protocol for calling it.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Output;
use std::time::Duration;

use davit_linux::job::Job;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::config::field;
use crate::{Error, Network, Observer};

/// How many characters of a plugin's words an error repeats.
const MAX_QUOTE: usize = 2000;

/// How often a plugin that is being written is tried again, and the pause in between.
const BUSY_TRIES: u32 = 50;
const BUSY_PAUSE: Duration = Duration::from_millis(100);

/// A plugin's configuration. It is stored as it was written, with the fields we do not know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Map<String, Value>", into = "Map<String, Value>")]
pub(crate) struct Plugin {
    program: String,
    capabilities: BTreeMap<String, bool>,
    fields: Map<String, Value>,
}

impl TryFrom<Map<String, Value>> for Plugin {
    type Error = String;

    fn try_from(fields: Map<String, Value>) -> Result<Self, String> {
        let program: String = field(&fields, "type")?;
        if program.is_empty() {
            return Err("\"type\" is missing".into());
        }
        if program.contains(['/', '\0']) || program == "." || program == ".." {
            return Err(format!("\"type\" is {program:?}: use a plugin's name, not a path"));
        }
        Ok(Self { program, capabilities: field(&fields, "capabilities")?, fields })
    }
}

impl From<Plugin> for Map<String, Value> {
    fn from(plugin: Plugin) -> Self {
        plugin.fields
    }
}

impl Plugin {
    pub fn name(&self) -> &str {
        &self.program
    }

    pub fn text(&self, key: &str) -> Option<String> {
        field(&self.fields, key).ok()?
    }

    /// The plugin that this one runs to get an address.
    pub fn ipam(&self) -> Option<Self> {
        field::<Map<_, _>>(&self.fields, "ipam").ok()?.try_into().ok()
    }

    /// Whether the plugin asks for this capability's arguments.
    pub fn declares(&self, capability: &str) -> bool {
        self.capabilities.get(capability) == Some(&true)
    }

    /// Finds the plugin's executable.
    pub fn locate(&self, dirs: &[PathBuf]) -> Result<PathBuf, Error> {
        let executable = |path: &PathBuf| {
            path.metadata().is_ok_and(|m| m.is_file() && m.permissions().mode() & 0o111 != 0)
        };
        let found = dirs.iter().map(|dir| dir.join(&self.program)).find(executable);
        found
            .ok_or_else(|| Error::MissingPlugin { plugin: self.program.clone(), dirs: dirs.into() })
    }
}

/// What a plugin is asked to do.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Verb {
    Add,
    Del,
    Status,
    Gc,
    Version,
}

impl Verb {
    fn name(self) -> &'static str {
        match self {
            Self::Add => "ADD",
            Self::Del => "DEL",
            Self::Status => "STATUS",
            Self::Gc => "GC",
            Self::Version => "VERSION",
        }
    }

    fn deadline(self) -> Duration {
        Duration::from_secs(match self {
            // Some plugins wait on a cloud's API. The kubelet gives a sandbox four minutes.
            Self::Add => 180,
            // The kubelet gives other calls two minutes, and should hear which plugin hung.
            Self::Del | Self::Gc => 90,
            // It asks every five seconds.
            Self::Status => 3,
            Self::Version => 10,
        })
    }
}

/// The pod that a call is about. STATUS, GC and VERSION have none, and leave it empty.
#[derive(Default)]
pub(crate) struct Subject<'a> {
    pub id: &'a str,
    pub netns: Option<&'a Path>,
    pub interface: &'a str,
    pub args: &'a str,
}

/// One run of one plugin.
pub(crate) struct Call<'a> {
    verb: Verb,
    network: &'a Network,
    plugin: &'a Plugin,
    input: Map<String, Value>,
    pub subject: Subject<'a>,
}

impl<'a> Call<'a> {
    pub fn new(verb: Verb, network: &'a Network, plugin: &'a Plugin) -> Self {
        let input = plugin.fields.clone();
        let mut call = Self { verb, network, plugin, input, subject: Subject::default() };
        call.set("name", network.name.as_str());
        call.set("cniVersion", json!(network.version));
        call
    }

    /// Adds a field to what the plugin reads.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.input.insert(key.into(), value.into());
    }

    /// Runs the plugin and returns its reply.
    pub async fn run(&self, bin_dirs: &[PathBuf]) -> Result<Vec<u8>, Error> {
        let (program, input) = (self.plugin.locate(bin_dirs)?, json!(self.input).to_string());
        let job = Job {
            program: &program,
            args: &[program.clone().into()],
            env: &self.environment(bin_dirs),
            input: input.as_bytes(),
            deadline: self.verb.deadline(),
        };
        let mut ended = job.run().await;
        // Network agents overwrite their plugins in place as they start, and the kernel will not
        // run a file that is open for writing.
        for _ in 0..BUSY_TRIES {
            if !ended.as_ref().is_err_and(|error| error.kind() == ErrorKind::ExecutableFileBusy) {
                break;
            }
            tokio::time::sleep(BUSY_PAUSE).await;
            ended = job.run().await;
        }
        match ended {
            Ok(output) if output.status.success() => Ok(output.stdout),
            Ok(output) => Err(self.error(complaint(&output))),
            Err(error) if error.raw_os_error().is_none() => Err(self.error(error.to_string())),
            Err(error) => Err(self.error(format!("cannot run {}: {error}", program.display()))),
        }
    }

    /// Our own, and the call's variables.
    fn environment(&self, bin_dirs: &[PathBuf]) -> Vec<OsString> {
        let search_path: Vec<_> = bin_dirs.iter().map(|dir| dir.as_os_str()).collect();
        let mut variables: BTreeMap<OsString, OsString> = std::env::vars_os().collect();
        variables.extend([
            ("CNI_COMMAND".into(), self.verb.name().into()),
            ("CNI_CONTAINERID".into(), self.subject.id.into()),
            ("CNI_NETNS".into(), self.subject.netns.unwrap_or(Path::new("")).into()),
            ("CNI_IFNAME".into(), self.subject.interface.into()),
            ("CNI_ARGS".into(), self.subject.args.into()),
            ("CNI_PATH".into(), search_path.join(OsStr::new(":"))),
        ]);
        variables.into_iter().map(|(key, value)| [key, value].join("=".as_ref())).collect()
    }

    pub async fn run_observed(
        &self,
        bin_dirs: &[PathBuf],
        observer: Option<&dyn Observer>,
    ) -> Result<Vec<u8>, Error> {
        let ending =
            observer.map(|observer| observer.begin(self.verb.name(), &self.plugin.program));
        let reply = self.run(bin_dirs).await;
        if let Some(end) = ending {
            end(reply.as_ref().err());
        }
        reply
    }

    /// Blames this call, on one line of bounded length.
    pub fn error(&self, cause: String) -> Error {
        let words = cause.split(|c: char| c.is_whitespace() || c.is_control());
        let mut cause = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
        if let Some((end, _)) = cause.char_indices().nth(MAX_QUOTE) {
            cause.replace_range(end.., "...");
        }
        let (plugin, network) = (self.plugin.program.clone(), self.network.name.clone());
        Error::Plugin { plugin, verb: self.verb.name(), network, cause }
    }
}

/// Why a plugin failed: the error it reported or, if it crashed, whatever it printed.
fn complaint(output: &Output) -> String {
    let reply: Map<String, Value> = davit_lenient::parse(&output.stdout).unwrap_or_default();
    let text = |key: &str| field::<Option<String>>(&reply, key).ok().flatten();
    let Some(message) = text("msg") else {
        let printed = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        return match printed.join(" ").trim() {
            "" => format!("no message ({})", output.status),
            printed => format!("{}: {printed}", output.status),
        };
    };
    let details = text("details").map(|details| format!(": {details}")).unwrap_or_default();
    let code = field::<Option<u64>>(&reply, "code").ok().flatten();
    let code = code.map(|code| format!(" (code {code})")).unwrap_or_default();
    format!("{message}{details}{code}")
}
