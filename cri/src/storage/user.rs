//! The container's uid, gid and groups, as its root names them. Any doubt is an error, never root.

use std::collections::BTreeSet;

use anyhow::Result;
use davit_linux::accounts;
use davit_proto::cri::{LinuxContainerSecurityContext, SupplementalGroupsPolicy};
use davit_rootdir::RootDir;

use crate::fault::{fault, require};
use crate::spec::{User, valid_id};

/// A container's record and status list its groups, so an image may give it only so many.
const MAX_MEMBERSHIPS: usize = 1024;

/// The request's user name, else its uid, else the image's user.
///
/// As with containerd, an image's `USER 1:2` loses its group when the kubelet passes uid 1 on.
pub fn resolve(
    security: &LinuxContainerSecurityContext,
    images: &str,
    root: &RootDir,
) -> Result<User> {
    let asked_group = security.run_as_group.map(|group| group.value.to_string());
    let asked_user = Some(security.run_as_username.clone())
        .filter(|name| !name.is_empty())
        .or(security.run_as_user.map(|user| user.value.to_string()));
    require!(
        asked_user.is_some() || asked_group.is_none(),
        InvalidArgument,
        "run_as_group needs run_as_user or run_as_username"
    );
    let text = asked_user.as_deref().unwrap_or(images);
    let (user, group) = text.split_once(':').unwrap_or((text, ""));
    let group = asked_group.as_deref().unwrap_or(group);

    let (uid, entry) = match number(if user.is_empty() { "0" } else { user })? {
        Some(uid) => (uid, accounts::find_user(root, |entry| entry.uid == uid)?),
        None => {
            let entry = accounts::find_user(root, |entry| entry.name == user)?;
            let entry = entry.ok_or_else(|| {
                fault!(InvalidArgument, "no user {user:?} in the container's /etc/passwd")
            })?;
            (entry.uid, Some(entry))
        }
    };
    let gid = match (group, number(group)?) {
        ("", _) => entry.as_ref().map_or(0, |entry| entry.gid),
        (_, Some(gid)) => gid,
        (name, None) => accounts::find_gid(root, name)?.ok_or_else(|| {
            fault!(InvalidArgument, "no group {name:?} in the container's /etc/group")
        })?,
    };

    // Without its primary group among these, a process could shed it through a setgid program.
    let mut groups = vec![gid];
    for gid in &security.supplemental_groups {
        groups.push(valid_id(gid)?);
    }
    let merges = security.supplemental_groups_policy == i32::from(SupplementalGroupsPolicy::Merge);
    if let Some(entry) = entry.filter(|_| merges) {
        groups.extend(memberships(root, &entry.name)?);
    }
    User::new(uid, gid, groups)
}

/// A user's own group is not one, so that root with another primary group is not in 0.
fn memberships(root: &RootDir, user: &str) -> Result<BTreeSet<u32>> {
    let mut gids = BTreeSet::new();
    accounts::each_group_of(root, user, |name, gid| {
        gids.extend((name != user).then_some(gid));
        gids.len() <= MAX_MEMBERSHIPS
    })?;
    require!(
        gids.len() <= MAX_MEMBERSHIPS,
        ResourceExhausted,
        "the container's /etc/group puts {user:?} in more than the limit of {MAX_MEMBERSHIPS} groups"
    );
    Ok(gids)
}

/// `None` for a name. What looks like a number is never looked up as one, however large it is.
fn number(text: &str) -> Result<Option<u32>> {
    let digits = text.strip_prefix(['-', '+']).unwrap_or(text);
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Ok(None);
    }
    valid_id(text).map(Some)
}

#[cfg(test)]
mod tests {
    use davit_proto::cri::Int64Value;

    use super::*;

    fn resolved(
        images: &str,
        change: impl FnOnce(&mut LinuxContainerSecurityContext),
    ) -> Result<String> {
        let dir = tempfile::tempdir()?;
        std::fs::create_dir(dir.path().join("etc"))?;
        std::fs::write(
            dir.path().join("etc/passwd"),
            "app:x:7:8::/:\n4294967296:x:0:0::/:\nbig:x:4294967295:0::/:\n",
        )?;
        std::fs::write(dir.path().join("etc/group"), "web:x:9:app\napp:x:4:app\n")?;
        let mut security = LinuxContainerSecurityContext::default();
        change(&mut security);
        let user = resolve(&security, images, &RootDir::open(dir.path())?)?;
        Ok(format!("{}:{} {:?}", user.uid, user.gid, user.additional_gids))
    }

    #[test]
    fn the_images_user_is_looked_up_in_the_image() {
        for (user, expected) in [
            ("", "0:0 [0]"),
            ("app", "7:8 [8, 9]"),
            ("7:web", "7:9 [9]"),
            ("55", "55:0 [0]"),
            ("55:66", "55:66 [66]"),
        ] {
            assert_eq!(resolved(user, |_| {}).unwrap(), expected, "{user}");
        }
    }

    #[test]
    fn memberships_are_those_of_the_user_chosen_and_strict_drops_them() {
        let ask = |security: &mut LinuxContainerSecurityContext| {
            (security.run_as_user, security.supplemental_groups) =
                (Some(Int64Value { value: 7 }), vec![3]);
        };
        assert_eq!(resolved("55:66", ask).unwrap(), "7:8 [3, 8, 9]");
        let strict = resolved("", |security| {
            ask(security);
            security.set_supplemental_groups_policy(SupplementalGroupsPolicy::Strict);
        });
        assert_eq!(strict.unwrap(), "7:8 [3, 8]");
    }

    #[test]
    fn a_doubtful_user_is_never_root() {
        for user in ["4294967296", "2147483648", "-1", "7:4294967296", "big", "nobody", "7:nogroup"]
        {
            assert!(resolved(user, |_| {}).is_err(), "{user}");
        }
        assert!(resolved("", |security| security.supplemental_groups = vec![1 << 32]).is_err());
        assert!(
            resolved("", |security| security.run_as_group = Some(Int64Value { value: 1 })).is_err()
        );
    }
}
