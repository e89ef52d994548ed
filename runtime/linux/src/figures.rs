//! A cgroup's usage, as its files tell it.

use std::cell::RefCell;
use std::rc::Rc;

use crate::cgroup::{Cgroup, field, pair};

/// One look at a cgroup. Each file is read at most once, so its figures agree with each other.
/// What the cgroup has no controller for is `None`.
pub struct Figures {
    cgroup: Cgroup,
    files: RefCell<Vec<(String, Rc<str>)>>,
    failure: RefCell<Option<anyhow::Error>>,
}

/// A line of a pressure file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pressure {
    /// The share of the last 10, 60 and 300 seconds that was spent waiting, in percent.
    pub averages: [f64; 3],
    /// All the time that was spent waiting.
    pub total_micros: u64,
}

impl Figures {
    /// Nothing is read yet.
    pub fn of(cgroup: Cgroup) -> Self {
        Self { cgroup, files: RefCell::default(), failure: RefCell::default() }
    }

    /// Takes these for the texts of those files, and reads only the others.
    pub fn with(self, texts: impl IntoIterator<Item = (&'static str, String)>) -> Self {
        let texts = texts.into_iter().map(|(file, text)| (file.into(), text.into()));
        self.files.borrow_mut().extend(texts);
        self
    }

    /// The cgroup itself.
    pub fn cgroup(&self) -> &Cgroup {
        &self.cgroup
    }

    /// A whole file, which is empty if it cannot be read.
    pub fn text(&self, file: &str) -> Rc<str> {
        let mut files = self.files.borrow_mut();
        if let Some((_, text)) = files.iter().find(|(name, _)| name == file) {
            return text.clone();
        }
        let text: Rc<str> = self.noting(self.cgroup.read(file)).unwrap_or_default().into();
        files.push((file.into(), text.clone()));
        text
    }

    /// `None` for a failure, which [`Self::check`] reports if it was for want of descriptors or memory.
    pub fn noting<T>(&self, read: Result<T, impl Into<anyhow::Error>>) -> Option<T> {
        let error = match read {
            Ok(value) => return Some(value),
            Err(error) => error.into(),
        };
        let number = error.downcast_ref().and_then(std::io::Error::raw_os_error);
        if matches!(number, Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) {
            self.failure.replace(Some(error));
        }
        None
    }

    /// Fails if a figure that has been asked for exists, but could not be read.
    pub fn check(&self) -> anyhow::Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }

    /// A file that holds one number. `max` gives `None` too.
    pub fn number(&self, file: &str) -> Option<u64> {
        self.text(file).trim().parse().ok()
    }

    /// A value in a file of `key value` lines, such as `cpu.stat`.
    pub fn field(&self, file: &str, key: &str) -> Option<u64> {
        field(&self.text(file), key)
    }

    /// The line `some` or `full` of a file such as `cpu.pressure`.
    pub fn pressure(&self, file: &str, kind: &str) -> Option<Pressure> {
        pressure(&self.text(file), kind)
    }

    /// A counter of `io.stat`, for each device by its `MAJOR:MINOR`.
    pub fn io(&self, key: &str) -> Vec<(String, u64)> {
        let counter = |line: &str| Some((line.split(' ').next()?.to_owned(), pair(line, key)?));
        self.text("io.stat").lines().filter_map(counter).collect()
    }

    /// Memory in use, less the file pages that the kernel would take back first.
    pub fn working_set(&self) -> Option<u64> {
        let usage = self.number("memory.current")?;
        Some(usage.saturating_sub(self.field("memory.stat", "inactive_file")?))
    }
}

fn pressure(text: &str, kind: &str) -> Option<Pressure> {
    let line = text.lines().find(|line| line.starts_with(kind))?;
    let averages = [pair(line, "avg10")?, pair(line, "avg60")?, pair(line, "avg300")?];
    Some(Pressure { averages, total_micros: pair(line, "total")? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_file_is_read_and_only_once() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name, text| std::fs::write(dir.path().join(name), text).unwrap();
        write("memory.current", "100\n");
        write("memory.max", "max\n");
        write("memory.stat", "anon 60\ninactive_file 30\n");
        write("io.stat", "8:0 rbytes=1 wbytes=2\n8:16 rbytes=3 wbytes=4\n");
        write("io.pressure", "some avg10=1.50 avg60=0.00 avg300=0.25 total=7\n");
        let figures = Figures::of(Cgroup::open(dir.path()).unwrap());

        assert_eq!(figures.working_set(), Some(70));
        write("memory.current", "200\n");
        assert_eq!(figures.number("memory.current"), Some(100));
        assert_eq!((figures.number("memory.max"), figures.number("pids.max")), (None, None));
        assert_eq!(figures.io("wbytes"), [("8:0".into(), 2), ("8:16".into(), 4)]);
        let some = Pressure { averages: [1.5, 0.0, 0.25], total_micros: 7 };
        assert_eq!(figures.pressure("io.pressure", "some"), Some(some));
        assert_eq!(figures.pressure("io.pressure", "full"), None);
    }
}
