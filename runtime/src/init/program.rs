//! Finding and running the workload's program, and saying why when it cannot run.

use std::convert::Infallible;
use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use davit_linux::accounts;
use davit_rootdir::RootDir;
use nix::errno::Errno;
use rustix::fs::{Access, AtFlags};

use crate::plan::process::Process;
use crate::sys;

/// The environment, with `HOME` from the container's passwd if it is unset or empty.
pub fn environment(root: &RootDir, process: &Process) -> Result<Vec<CString>> {
    let mut env = process.env.clone();
    if variable(&env, "HOME").is_none_or(<[u8]>::is_empty) {
        // An image's odd passwd is no reason to fail, as the ids are already decided.
        let user = match accounts::find_user(root, |user| user.uid == process.uid) {
            Err(error) if !error.downcast_ref().is_some_and(sys::is_shortage) => None,
            found => found?,
        };
        let home =
            user.map(|user| user.home).filter(|home| !home.is_empty() && !home.contains('\0'));
        env.retain(|entry| entry.as_bytes() != b"HOME=");
        env.push(CString::new(format!("HOME={}", home.as_deref().unwrap_or("/")))?);
    }
    Ok(env)
}

fn variable<'a>(env: &'a [CString], key: &str) -> Option<&'a [u8]> {
    env.iter().find_map(|entry| entry.as_bytes().strip_prefix(key.as_bytes())?.strip_prefix(b"="))
}

/// The directory is resolved inside the root, so `/proc/self/fd/N` cannot lead to the host.
pub fn enter_directory(root: &RootDir, process: &Process) -> Result<()> {
    let entered = root.resolve(&process.cwd).and_then(|dir| Ok(rustix::process::fchdir(dir)?));
    entered.with_context(|| format!("chdir to cwd ({:?})", process.cwd))
}

/// Looks the program up with the user's rights, so that `create` fails and not a later `start`.
pub fn find(process: &Process, env: &[CString]) -> Result<Option<CString>> {
    let Some(first) = process.args.first() else { return Ok(None) };
    let name = as_path(first);
    if name.as_os_str().as_bytes().contains(&b'/') {
        runnable(name).with_context(|| format!("exec: {name:?}"))?;
        return Ok(Some(first.clone()));
    }
    let search = variable(env, "PATH").unwrap_or_default().split(|byte| *byte == b':');
    let mut candidates = search
        .filter(|dir| !dir.is_empty())
        .map(|dir| Path::new(OsStr::from_bytes(dir)).join(name));
    match candidates.find(|path| runnable(path).is_ok()) {
        Some(path) => Ok(Some(CString::new(path.as_os_str().as_bytes())?)),
        None => bail!("exec: {name:?}: executable file not found in $PATH"),
    }
}

fn runnable(path: &Path) -> Result<()> {
    if std::fs::metadata(path)?.is_dir() {
        bail!("is a directory: permission denied");
    }
    Ok(rustix::fs::accessat(rustix::fs::CWD, path, Access::EXEC_OK, AtFlags::EACCESS)?)
}

pub fn run(program: &CStr, args: &[CString], env: &[CString]) -> Result<Infallible> {
    let Err(errno) = nix::unistd::execve(program, args, env);
    let path = as_path(program);
    let hint = match errno {
        Errno::ENOENT => {
            interpreter(path).map(|name| format!("its interpreter {name:?} is missing"))
        }
        Errno::ENOEXEC => Some(wrong_format(path)),
        _ => None,
    };
    // Engines match the kernel's words, so those come first.
    let error = davit_linux::error::describe(&anyhow!(io::Error::from(errno)));
    bail!(
        "exec {}: {error}{}",
        path.display(),
        hint.map_or(String::new(), |hint| format!(" ({hint})"))
    )
}

fn as_path(string: &CStr) -> &Path {
    OsStr::from_bytes(string.to_bytes()).as_ref()
}

fn head(path: &Path) -> Vec<u8> {
    let mut bytes = vec![0; 4096];
    let length = std::fs::File::open(path).and_then(|file| file.read_at(&mut bytes, 0));
    bytes.truncate(length.unwrap_or(0));
    bytes
}

/// A little-endian number in an ELF file.
fn number(bytes: &[u8], offset: usize, size: usize) -> Option<usize> {
    let field = bytes.get(offset..offset.checked_add(size)?)?;
    Some(field.iter().rev().fold(0, |value, byte| value << 8 | usize::from(*byte)))
}

/// The program named by a `#!` line, or an ELF file's loader.
fn interpreter(path: &Path) -> Option<PathBuf> {
    const PT_INTERP: usize = 3;
    let head = head(path);
    let name = if let Some(line) = head.strip_prefix(b"#!") {
        // A carriage return stays part of the name, as it does for the kernel.
        line.split(|byte| b" \t\n".contains(byte)).find(|word| !word.is_empty())?
    } else {
        let (word, table, sizes) = if head.get(4)? == &2 { (8, 32, 54) } else { (4, 28, 42) };
        let (table, size, count) =
            (number(&head, table, word)?, number(&head, sizes, 2)?, number(&head, sizes + 2, 2)?);
        let mut headers = (0..count).filter_map(|index| table.checked_add(index * size));
        let header = headers.find(|header| number(&head, *header, 4) == Some(PT_INTERP))?;
        head.get(number(&head, header + word, word)?..)?.split(|byte| *byte == 0).next()?
    };
    Some(OsStr::from_bytes(name).into())
}

fn wrong_format(path: &Path) -> String {
    let head = head(path);
    if !head.starts_with(b"\x7fELF") {
        return "it is neither a program nor a script that starts with #!".into();
    }
    let machine = match number(&head, 18, 2) {
        Some(3) => "x86",
        Some(21) => "powerpc64",
        Some(40) => "arm",
        Some(62) => "x86_64",
        Some(183) => "aarch64",
        Some(243) => "riscv",
        _ => "another architecture",
    };
    format!("it is built for {machine}, and this host is {}", std::env::consts::ARCH)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interpreter_of_a_script_or_a_program_is_found() {
        let script = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&script, "#! /bin/sh\r\necho").unwrap();
        assert_eq!(interpreter(script.path()).unwrap().to_str(), Some("/bin/sh\r"));
        let loader = interpreter("/bin/sh".as_ref()).unwrap();
        assert!(loader.exists() && loader.to_string_lossy().contains("ld-"), "{loader:?}");
    }
}
