//! Users and groups as a container's `/etc/passwd` and `/etc/group` list them. The files are
//! read directly: NSS would load the container's libraries into a privileged process.

use anyhow::{Context, Result};
use davit_rootdir::RootDir;

/// The largest passwd or group file that is read.
const MAX_FILE: u64 = 10 << 20;

/// A line of `/etc/passwd`.
#[derive(Debug, PartialEq, Eq)]
pub struct User {
    /// The login name.
    pub name: String,
    /// The user id.
    pub uid: u32,
    /// The primary group.
    pub gid: u32,
    /// The home directory, which may be empty.
    pub home: String,
}

/// A line of `/etc/group`.
#[derive(Debug, PartialEq, Eq)]
pub struct Group {
    /// The group's name.
    pub name: String,
    /// The group id.
    pub gid: u32,
    /// Login names of the users who have it as a supplementary group.
    pub members: Vec<String>,
}

/// The first user that `wanted` accepts. A missing file lists nobody.
pub fn find_user(root: &RootDir, wanted: impl Fn(&User) -> bool) -> Result<Option<User>> {
    Ok(entries(&read(root, "/etc/passwd")?).filter_map(user).find(wanted))
}

/// Every group that `wanted` accepts. A missing file lists none.
pub fn find_groups(root: &RootDir, wanted: impl Fn(&Group) -> bool) -> Result<Vec<Group>> {
    Ok(entries(&read(root, "/etc/group")?).filter_map(group).filter(wanted).collect())
}

fn read(root: &RootDir, path: &str) -> Result<String> {
    use std::io::ErrorKind::{NotADirectory, NotFound};
    match root.read(path, MAX_FILE) {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(String::new()),
        result => {
            let bytes = result.with_context(|| format!("read the container's {path}"))?;
            Ok(String::from_utf8_lossy(&bytes).into_owned())
        }
    }
}

fn entries(text: &str) -> impl Iterator<Item = Vec<&str>> {
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    lines.filter(|line| !line.starts_with('#')).map(|line| line.splitn(8, ':').collect())
}

// A line whose numbers do not parse is skipped. Reading them as 0 would hand out root.
fn user(fields: Vec<&str>) -> Option<User> {
    let [name, _, uid, gid, rest @ ..] = fields.as_slice() else { return None };
    let home = rest.get(1).copied().unwrap_or_default().to_owned();
    Some(User { name: (*name).to_owned(), uid: uid.parse().ok()?, gid: gid.parse().ok()?, home })
}

fn group(fields: Vec<&str>) -> Option<Group> {
    let [name, _, gid, rest @ ..] = fields.as_slice() else { return None };
    let members = rest.first().copied().unwrap_or_default().split(',').map(str::trim);
    let members = members.filter(|name| !name.is_empty()).map(str::to_owned).collect();
    Some(Group { name: (*name).to_owned(), gid: gid.parse().ok()?, members })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn broken_lines_name_nobody_and_the_rest_still_count() {
        let text = "# a:x:1:1\r\nbig:x:4294967296:0::/:\nempty:x:::\n\napp:x:7:8::/home/app\r\n";
        let users: Vec<User> = entries(text).filter_map(user).collect();
        assert_eq!(users, [User { name: "app".into(), uid: 7, gid: 8, home: "/home/app".into() }]);
    }

    #[test]
    fn groups_list_their_members() {
        let groups: Vec<Group> = entries("a:x:1:\nb:x:2:u, v\nc:x:3").filter_map(group).collect();
        let members: Vec<_> = groups.iter().map(|group| group.members.join("+")).collect();
        assert_eq!(members, ["", "u+v", ""]);
    }
}
