//! SELinux as the kernel shows it: its mode, its verdicts, and the labels of files and processes.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::XattrFlags;

use crate::spawn::path_of;

/// The extended attribute that holds a file's label.
pub const ATTRIBUTE: &str = "security.selinux";

const ENFORCE: &str = "/sys/fs/selinux/enforce";

/// Whether it enforces or is permissive.
pub fn is_enabled() -> bool {
    Path::new(ENFORCE).exists()
}

/// It can change at any time.
pub fn enforces() -> bool {
    std::fs::read_to_string(ENFORCE).is_ok_and(|mode| mode.trim() == "1")
}

/// A label as the kernel spells it. One that the policy does not allow is invalid input.
pub fn canonical(label: &str) -> io::Result<String> {
    ask("context", label)
}

/// Whether the policy lets a process with one label do this to an object of this class with another.
pub fn allows(from: &str, to: &str, class: &str, permission: &str) -> io::Result<bool> {
    let number = |name: &str| {
        let text = std::fs::read_to_string(format!("/sys/fs/selinux/class/{class}/{name}"))?;
        text.trim().parse::<u32>().map_err(io::Error::other)
    };
    let (class, permission) = (number("index")?, number(&format!("perms/{permission}"))?);
    let verdict = ask("access", &format!("{from} {to} {class}"))?;
    let allowed = u32::from_str_radix(verdict.split(' ').next().unwrap_or_default(), 16);
    Ok(allowed.map_err(io::Error::other)? >> (permission - 1) & 1 == 1)
}

/// The label of the process or thread with this directory in `/proc`.
pub fn of_process(dir: &Path) -> io::Result<String> {
    std::fs::read_to_string(dir.join("attr/current")).map(without_end)
}

/// Gives a file of any kind this label, unless it has it. `O_PATH` is enough, even for a symlink.
pub fn set(file: impl AsFd, label: &str) -> io::Result<()> {
    let (path, mut present) = (path_of(&file), [0; 256]);
    let length = rustix::fs::getxattr(&path, ATTRIBUTE, &mut present).unwrap_or(0);
    if present[..length].strip_suffix(b"\0") != Some(label.as_bytes()) {
        rustix::fs::setxattr(&path, ATTRIBUTE, label.as_bytes(), XattrFlags::empty())?;
    }
    Ok(())
}

/// The mount option that gives every file of a new file system this label. A level has commas.
pub fn mount_option(label: &str) -> String {
    format!("context=\"{label}\"")
}

/// These files answer on the descriptor that took the question.
fn ask(name: &str, question: &str) -> io::Result<String> {
    let mut file =
        File::options().read(true).write(true).open(format!("/sys/fs/selinux/{name}"))?;
    let mut answer = String::new();
    file.write_all(question.as_bytes())?;
    file.read_to_string(&mut answer)?;
    Ok(without_end(answer))
}

fn without_end(text: String) -> String {
    text.trim_end_matches(['\0', '\n']).into()
}
