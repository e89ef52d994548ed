//! The Container Runtime Interface, generated from `cri.proto`.

use std::fmt;

pub use generated::*;

#[allow(missing_docs, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/runtime.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/servers/runtime.v1.rs"));
}

/// The largest message in either direction, which is also the kubelet's limit.
pub const MAX_MESSAGE: usize = 16 << 20;

fn is_zero<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The only bytes are a variable's value, which Kubernetes writes as text.
fn as_text<S: serde::Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&String::from_utf8_lossy(bytes))
}

impl fmt::Debug for AuthConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AuthConfig").finish_non_exhaustive()
    }
}

impl fmt::Debug for KeyValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyValue").field("key", &self.key).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_stay_out_of_debug_output() {
        let auth = AuthConfig { password: "hunter2".into(), ..Default::default() };
        let pull = PullImageRequest { auth: Some(auth), ..Default::default() };
        assert!(!format!("{pull:?}").contains("hunter2"));
        let variable = KeyValue { key: "TOKEN".into(), value: b"hunter2".into() };
        assert_eq!(format!("{variable:?}"), "KeyValue { key: \"TOKEN\", .. }");
    }
}
