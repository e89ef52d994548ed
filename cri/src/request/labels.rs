//! SELinux labels: the parts that a request asks for, and the whole ones that it gets.

use anyhow::Result;
use davit_proto::cri::SeLinuxOption;

use crate::fault::require;

/// Those of a pod or a container, as the kernel spells them.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Labels {
    #[prost(string, tag = 1)]
    pub process: String,
    /// Of its root, and of all else that is its own to write.
    #[prost(string, tag = 2)]
    pub mount: String,
}

/// A label in its four parts. In a request, an empty one is left to the node.
#[derive(Clone, Default, PartialEq)]
pub struct Context {
    pub user: String,
    pub role: String,
    pub kind: String,
    pub level: String,
}

impl Context {
    pub fn of(label: &str) -> Self {
        let mut parts = label.splitn(4, ':');
        let [user, role, kind, level] = [(); 4].map(|()| parts.next().unwrap_or_default().into());
        Self { user, role, kind, level }
    }

    pub(super) fn asked(options: Option<&SeLinuxOption>) -> Self {
        let SeLinuxOption { user, role, r#type: kind, level } =
            options.cloned().unwrap_or_default();
        Self { user, role, kind, level }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// With those parts of `other` that are not empty.
    pub fn with(&self, other: &Self) -> Self {
        let pick = |ours: &str, theirs: &str| if theirs.is_empty() { ours } else { theirs }.into();
        Self {
            user: pick(&self.user, &other.user),
            role: pick(&self.role, &other.role),
            kind: pick(&self.kind, &other.kind),
            level: pick(&self.level, &other.level),
        }
    }

    /// No part may spill into the next: a cluster's rules on who gets which type look at one field.
    pub fn label(&self) -> Result<String> {
        let Self { user, role, kind, level } = self;
        let parts = [("user", user), ("role", role), ("type", kind), ("level", level)];
        for (name, text) in parts {
            let marks = if name == "level" { "_.-:," } else { "_.-" };
            require!(
                text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c)),
                InvalidArgument,
                "selinux_options: {text:.100?} is no SELinux {name}"
            );
        }
        Ok(format!("{user}:{role}:{kind}:{level}"))
    }
}

impl From<Context> for SeLinuxOption {
    fn from(Context { user, role, kind, level }: Context) -> Self {
        Self { user, role, r#type: kind, level }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_replaces_its_own_and_cannot_bring_others() {
        let usual = Context::of("system_u:system_r:container_t:s0:c1,c2");
        let with = |asked: Context| usual.with(&asked).label().ok();
        let level = Context { level: "s0-s0:c3.c9".into(), ..Context::default() };
        assert_eq!(with(level).unwrap(), "system_u:system_r:container_t:s0-s0:c3.c9");
        for user in ["system_u:system_r:spc_t:s0\0", "a\"", "a b"] {
            assert_eq!(with(Context { user: user.into(), ..Context::default() }), None);
        }
    }
}
