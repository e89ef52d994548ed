//! Errors as one line of text.

use std::io;

/// Joins an error's causes with colons. System errors read as the C library and Go print them,
/// "no such file or directory", because container engines match on those words.
pub fn describe(error: &anyhow::Error) -> String {
    let causes: Vec<String> = error.chain().map(|cause| plain(cause.to_string())).collect();
    causes.join(": ")
}

fn plain(text: String) -> String {
    match text.rsplit_once(" (os error ") {
        Some((words, _)) if text.ends_with(')') => {
            let mut words = words.to_owned();
            let is_acronym = words.chars().nth(1).is_some_and(char::is_uppercase);
            if let Some(first) = words.get_mut(..1).filter(|_| !is_acronym) {
                first.make_ascii_lowercase();
            }
            words
        }
        _ => text,
    }
}

/// Turns "not found" into `None`, for things that are allowed to be gone.
pub fn found<T>(result: Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn system_errors_use_the_words_that_engines_match() {
        let error = anyhow::Error::from(io::Error::from_raw_os_error(libc::ENOENT));
        assert_eq!(describe(&error.context("open /X")), "open /X: no such file or directory");
    }
}
