//! What the error stream says about how a command ended.

use serde_json::json;

/// An exit code, or why there is none.
pub type Outcome = Result<i32, String>;

/// The form of the report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Before version 4: a message, or nothing for success.
    Text,
    /// A Kubernetes `Status`.
    Json,
    /// A `Status` whose first byte is sent before the command starts.
    ///
    /// Go's SPDY client takes a cut connection for the end of every stream, and an empty error
    /// stream for success. A lone `{` it rejects.
    SplitJson,
}

impl Format {
    /// What is sent before the command starts.
    pub fn opening(self) -> &'static str {
        if self == Self::SplitJson { "{" } else { "" }
    }

    /// What is sent after the last output.
    pub fn closing(self, outcome: &Outcome) -> String {
        let message = match outcome {
            Ok(0) => String::new(),
            Ok(code) => format!("command terminated with exit code {code}"),
            // As text, no message would mean success.
            Err(message) if message.is_empty() => "the command failed".to_owned(),
            Err(message) => message.clone(),
        };
        if self == Self::Text {
            return message;
        }
        let status = match outcome {
            Ok(0) => json!({ "metadata": {}, "status": "Success" }),
            Ok(code @ 1..=255) => json!({
                "metadata": {}, "status": "Failure", "message": message, "reason": "NonZeroExitCode",
                "details": { "causes": [{ "reason": "ExitCode", "message": code.to_string() }] },
            }),
            _ => json!({
                "metadata": {}, "status": "Failure", "message": message, "reason": "InternalError",
                "code": 500,
            }),
        };
        status.to_string().split_off(self.opening().len())
    }
}

/// Reads a whole `Status`. Anything less is an error.
#[cfg(feature = "client")]
pub fn parse(status: &[u8]) -> Outcome {
    let status: serde_json::Value = serde_json::from_slice(status)
        .map_err(|_| "the connection was cut before the command ended")?;
    if status["status"] == "Success" {
        return Ok(0);
    }
    let mut causes = status["details"]["causes"].as_array().into_iter().flatten();
    let cause = causes.find(|cause| cause["reason"] == "ExitCode");
    let code = cause.and_then(|cause| cause["message"].as_str()?.parse().ok());
    code.ok_or_else(|| status["message"].as_str().unwrap_or("the command failed").to_owned())
}
