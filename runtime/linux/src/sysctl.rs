//! The names of kernel parameters.

use anyhow::{Result, ensure};

/// A parameter's path below `/proc/sys`, which it cannot leave.
///
/// As in sysctl(8), the first separator decides which one stands for itself, so both
/// `net/ipv4/conf/eth0.1/x` and `net.ipv4.conf.eth0/1.x` name the interface `eth0.1`.
pub fn path(key: &str) -> Result<String> {
    let swap = |c| match c {
        '.' => '/',
        '/' => '.',
        c => c,
    };
    let dotted = key.chars().find(|c| "./".contains(*c)) == Some('.');
    let path: String = if dotted { key.chars().map(swap).collect() } else { key.to_owned() };
    let is_plain = path.split('/').all(|part| !matches!(part, "" | "." | ".."));
    ensure!(is_plain, "invalid sysctl name {key:?}");
    Ok(path)
}
