//! Users and groups as a container's `/etc/passwd` and `/etc/group` list them. The files are
//! read directly: NSS would load the container's libraries into a privileged process.
//!
//! They are read a field at a time, so that a line of any length takes a few kilobytes.

use std::io::{self, BufRead, BufReader, ErrorKind};

use anyhow::{Context, Result};
use davit_rootdir::RootDir;

/// The largest passwd or group file that is read.
const MAX_FILE: u64 = 10 << 20;
/// A longer field is no name, number or path that the system could use.
const MAX_FIELD: usize = 4096;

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
    let mut found = None;
    each_line(root, "/etc/passwd", |line| {
        found = line.user()?.filter(&wanted);
        Ok(found.is_none())
    })?;
    Ok(found)
}

/// The id of the first group of this name.
pub fn find_gid(root: &RootDir, name: &str) -> Result<Option<u32>> {
    let mut found = None;
    each_line(root, "/etc/group", |line| {
        found = line.group()?.filter(|group| group.name == name).map(|group| group.gid);
        Ok(found.is_none())
    })?;
    Ok(found)
}

/// Calls `visit` with the name and id of each group that lists this user, while it returns true.
pub fn each_group_of(
    root: &RootDir,
    user: &str,
    mut visit: impl FnMut(&str, u32) -> bool,
) -> Result<()> {
    each_line(root, "/etc/group", |line| {
        let Some(group) = line.group()? else { return Ok(true) };
        while let Some(member) = line.member()? {
            if member == user {
                return Ok(visit(&group.name, group.gid));
            }
        }
        Ok(true)
    })
}

/// Every group that `wanted` accepts. A missing file lists none. Unlike the other look-ups, this
/// takes memory in proportion to the file.
pub fn find_groups(root: &RootDir, wanted: impl Fn(&Group) -> bool) -> Result<Vec<Group>> {
    let mut found = Vec::new();
    each_line(root, "/etc/group", |line| {
        let Some(mut group) = line.group()? else { return Ok(true) };
        while let Some(member) = line.member()? {
            group.members.push(member);
        }
        found.extend(Some(group).filter(&wanted));
        Ok(true)
    })?;
    Ok(found)
}

/// Goes on while `visit` returns true.
fn each_line(
    root: &RootDir,
    path: &str,
    mut visit: impl FnMut(&mut Line<'_>) -> io::Result<bool>,
) -> Result<()> {
    let mut read = || {
        let mut source = match root.open_file(path, MAX_FILE) {
            Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                return Ok(());
            }
            file => BufReader::new(file?),
        };
        if source.fill_buf()?.starts_with("\u{feff}".as_bytes()) {
            source.consume('\u{feff}'.len_utf8());
        }
        while !source.fill_buf()?.is_empty() {
            let mut line = Line { source: &mut source, end: b':' };
            if !visit(&mut line)? {
                break;
            }
            if line.end != b'\n' {
                source.skip_until(b'\n')?;
            }
        }
        io::Result::Ok(())
    };
    read().with_context(|| format!("read the container's {path}"))
}

/// What is left of a line.
struct Line<'a> {
    source: &'a mut dyn BufRead,
    /// What ended the field that was read last.
    end: u8,
}

impl Line<'_> {
    // A line whose numbers do not parse is skipped. Reading them as 0 would hand out root.
    fn user(&mut self) -> io::Result<Option<User>> {
        let Some((name, uid)) = self.name_and_id()? else { return Ok(None) };
        let (gid, _comment, home) = (self.field()?, self.field()?, self.field()?);
        let gid = gid.and_then(|gid| gid.parse().ok());
        Ok(gid.map(|gid| User { name, uid, gid, home: home.unwrap_or_default() }))
    }

    /// Its members are still to be read.
    fn group(&mut self) -> io::Result<Option<Group>> {
        let group = self.name_and_id()?.map(|(name, gid)| Group { name, gid, members: Vec::new() });
        if self.end == b':' {
            self.end = b',';
        }
        Ok(group)
    }

    fn member(&mut self) -> io::Result<Option<String>> {
        while self.end == b',' {
            let name = self.until(b',')?.unwrap_or_default();
            if !name.trim().is_empty() {
                return Ok(Some(name.trim().into()));
            }
        }
        Ok(None)
    }

    fn name_and_id(&mut self) -> io::Result<Option<(String, u32)>> {
        let (name, _password, id) = (self.field()?, self.field()?, self.field()?);
        let name = name.as_deref().map(str::trim_start).filter(|name| !name.starts_with('#'));
        Ok(name.map(String::from).zip(id.and_then(|id| id.parse().ok())))
    }

    fn field(&mut self) -> io::Result<Option<String>> {
        if self.end == b'\n' { Ok(None) } else { self.until(b':') }
    }

    /// The text up to this byte, a colon or the line's end, unless it is too long.
    fn until(&mut self, stop: u8) -> io::Result<Option<String>> {
        let mut text = Vec::new();
        self.end = loop {
            let buffer = self.source.fill_buf()?;
            let at = buffer.iter().position(|&byte| byte == stop || byte == b':' || byte == b'\n');
            let length = at.unwrap_or(buffer.len());
            let end = at.map(|at| buffer[at]).or(buffer.is_empty().then_some(b'\n'));
            text.extend_from_slice(&buffer[..length.min(MAX_FIELD + 1 - text.len())]);
            self.source.consume(length + usize::from(at.is_some()));
            if let Some(end) = end {
                break end;
            }
        };
        let fits = text.len() <= MAX_FIELD;
        let text = String::from_utf8_lossy(&text);
        Ok(fits.then(|| if self.end == b'\n' { text.trim_end() } else { &text }.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn root_with(file: &str, text: &str) -> (tempfile::TempDir, RootDir) {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir(dir.path().join("etc")).unwrap();
        std::fs::write(dir.path().join("etc").join(file), text).unwrap();
        let root = RootDir::open(dir.path()).unwrap();
        (dir, root)
    }

    #[test]
    fn broken_lines_name_nobody_and_the_rest_still_count() {
        let text = "# a:x:1:1\r\nbig:x:4294967296:0::/:\nempty:x:::\n\napp:x:7:8::/home/app\r\n";
        let (_dir, root) = root_with("passwd", text);
        let app = User { name: "app".into(), uid: 7, gid: 8, home: "/home/app".into() };
        assert_eq!(find_user(&root, |_| true).unwrap(), Some(app));
    }

    #[test]
    fn groups_list_their_members() {
        let (_dir, root) = root_with("group", "\u{feff}a:x:1:\nb:x:2:u,, v:w\nc:x:3");
        let groups = find_groups(&root, |_| true).unwrap();
        let line = |group: &Group| format!("{}={}", group.name, group.members.join("+"));
        assert_eq!(groups.iter().map(line).collect::<Vec<_>>(), ["a=", "b=u+v", "c="]);
    }

    #[test]
    fn a_long_line_is_read_to_its_end_and_a_long_name_is_nobodys() {
        let (many, blank) = ("other,".repeat(10_000), " ".repeat(10_000));
        let (_dir, root) =
            root_with("group", &format!("a:x:1:{many}app\nb:x:2:app{blank}x\nc:x:3:app"));
        let mut gids = Vec::new();
        let note = |_: &str, gid| {
            gids.push(gid);
            true
        };
        each_group_of(&root, "app", note).unwrap();
        assert_eq!((gids, find_gid(&root, "c").unwrap()), (vec![1, 3], Some(3)));
    }
}
