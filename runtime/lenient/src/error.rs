//! The crate's error, which knows its place in the document.

use std::fmt::{self, Display};

/// What is wrong with a document, and where in it.
#[derive(Debug)]
pub struct Error {
    /// Such as `.mounts[2].options`.
    path: String,
    message: String,
}

impl Error {
    /// Puts a step, such as `.process`, in front of the place.
    pub fn within(mut self, step: &str) -> Self {
        self.path.insert_str(0, step);
        self
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.path.trim_start_matches('.') {
            "" => f.write_str(&self.message),
            path => write!(f, "{path}: {}", self.message),
        }
    }
}

impl std::error::Error for Error {}

impl serde::de::Error for Error {
    fn custom<T: Display>(message: T) -> Self {
        Self { path: String::new(), message: message.to_string() }
    }
}
