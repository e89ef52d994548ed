//! Credentials, and the one host that they are meant for.

use std::fmt;

/// What proves to a registry who is pulling.
#[derive(Clone, Default, PartialEq, Eq)]
pub enum Credentials {
    /// Nothing.
    #[default]
    Anonymous,
    /// Sent as basic authentication, to the registry or to its token service.
    Password {
        /// The account.
        username: String,
        /// Its password or access token.
        password: String,
    },
    /// An OAuth 2 refresh token, which the token service exchanges for a bearer token.
    IdentityToken(String),
    /// A bearer token that the registry accepts as it is.
    RegistryToken(String),
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Anonymous => "Anonymous",
            Self::Password { .. } => "Password(..)",
            Self::IdentityToken(_) => "IdentityToken(..)",
            Self::RegistryToken(_) => "RegistryToken(..)",
        })
    }
}

/// Credentials for one pull.
#[derive(Clone, Debug, Default)]
pub struct Login {
    /// The secret.
    pub credentials: Credentials,
    /// The host or URL that it belongs to. Without one, that is the image's own registry.
    pub server: Option<String>,
}

impl Login {
    /// Whether the credentials belong to `host`, in a pull from `registry`.
    pub(crate) fn is_for(&self, host: &str, registry: &str) -> bool {
        let server = self.server.as_deref().filter(|server| !server.is_empty());
        same_host(server.unwrap_or(registry), host)
    }
}

/// Compares two servers, each given as `host`, `host:port` or a URL.
pub(crate) fn same_host(one: &str, other: &str) -> bool {
    fn host(server: &str) -> &str {
        let rest = server.split_once("://").map_or(server, |(_, rest)| rest);
        let host = rest.split_once('/').map_or(rest, |(host, _)| host);
        match host.strip_suffix(":443").unwrap_or(host) {
            "index.docker.io" | "registry-1.docker.io" => crate::reference::DOCKER_HUB,
            host => host,
        }
    }
    host(one).eq_ignore_ascii_case(host(other))
}
