//! Which proxy a request goes through, by the variables and rules that programs in Go follow.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use reqwest::Url;

use super::hosts::is_loopback;
use crate::error::{Error, Result};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Proxy {
    /// It may hold a password.
    pub url: Url,
    variable: &'static str,
}

impl Proxy {
    /// The proxy that the environment names for `target`, unless that is exempt.
    pub fn between(target: &Url) -> Result<Option<Self>> {
        let variable = if target.scheme() == "https" { "HTTPS_PROXY" } else { "HTTP_PROXY" };
        let exemptions = || setting("NO_PROXY").unwrap_or_default();
        // Go itself has no `ALL_PROXY`.
        let named = [variable, "ALL_PROXY"].into_iter().find_map(|it| Some((it, setting(it)?)));
        let named = named.filter(|_| !is_exempt(target, &exemptions()));
        named.map(|(variable, address)| Self::parse(variable, &address)).transpose()
    }

    fn parse(variable: &'static str, address: &str) -> Result<Self> {
        let address = match address.trim().split_once("://") {
            None => format!("http://{}", address.trim()),
            // Go leaves it to a SOCKS proxy to resolve names.
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("socks5") => {
                format!("socks5h://{rest}")
            }
            Some(_) => address.into(),
        };
        let why = match Url::parse(&address) {
            Ok(url) if ["http", "https", "socks5h"].contains(&url.scheme()) && url.has_host() => {
                return Ok(Self { url, variable });
            }
            Ok(_) => "it must start with http://, https:// or socks5://, and name a host".into(),
            Err(error) => error.to_string(),
        };
        Err(Error::unavailable(format!("cannot use the proxy in {variable}: {why}")))
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, host) = (self.url.scheme(), self.url.host_str().unwrap_or_default());
        let (scheme, port) =
            (scheme.trim_end_matches('h'), self.url.port_or_known_default().unwrap_or(1080));
        write!(f, "the proxy {scheme}://{host}:{port} ({})", self.variable)
    }
}

fn setting(name: &str) -> Option<String> {
    let value = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    value(name).or_else(|| value(&name.to_lowercase()))
}

fn is_exempt(target: &Url, exemptions: &str) -> bool {
    let mut entries = exemptions.split(',').map(|entry| entry.trim().to_lowercase());
    is_loopback(target) || entries.any(|entry| exempts(&entry, target))
}

/// An entry is `*`, a network, or an address or a domain with perhaps a port. A domain covers
/// those beneath it, and itself too unless it starts with `.` or `*.`.
fn exempts(entry: &str, target: &Url) -> bool {
    let address_of = |host: &str| {
        host.trim_matches(['[', ']']).parse::<IpAddr>().ok().map(|address| address.to_canonical())
    };
    let host = target.host_str().unwrap_or_default();
    if let Ok(network) = entry.parse::<IpNet>() {
        return address_of(host).is_some_and(|address| network.contains(&address));
    }
    let (name, port) = match entry.rsplit_once(':') {
        Some((name, port)) if name.ends_with(']') || !name.contains(':') => (name, port),
        _ => (entry, ""),
    };
    let covers_host = match (address_of(name), address_of(host)) {
        (None, None) => {
            let domain =
                name.strip_prefix('*').filter(|rest| rest.starts_with('.')).unwrap_or(name);
            let beneath = format!(".{}", domain.strip_prefix('.').unwrap_or(domain));
            !name.is_empty() && (host == name || host.ends_with(&beneath))
        }
        (listed, address) => listed == address,
    };
    let covers_port = port.is_empty() || port.parse().ok() == target.port_or_known_default();
    entry == "*" || (covers_host && covers_port)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_by_gos_rules() {
        for (list, exempt, proxied) in [
            ("", "localhost 127.0.0.2:5000 [::1]", "corp.test corp.test."),
            ("*.corp.test", "a.corp.test a.b.corp.test:5000", "corp.test acorp.test"),
            (".corp.test", "a.corp.test", "corp.test"),
            ("other.test, CORP.test ,", "corp.test a.corp.test", "acorp.test corp.test.other"),
            ("corp.test:5000", "corp.test:5000 a.corp.test:5000", "corp.test"),
            ("corp.test:443", "corp.test", "corp.test:5000"),
            ("10.0.0.0/8,fd00::/8", "10.1.2.3:5000 [fd00::1]", "11.0.0.1 [fe00::1] 10.test"),
            ("10.0.0.1,fd00::1,[fd00::2]:5000", "10.0.0.1 [fd00::1] [fd00::2]:5000", "[fd00::2]"),
            ("0.1,10.*,*corp.test,:443", "", "10.0.0.1 acorp.test corp.test"),
            ("a.test,*", "corp.test 10.0.0.1", ""),
        ] {
            for (hosts, expected) in [(exempt, true), (proxied, false)] {
                for host in hosts.split_whitespace() {
                    let target = Url::parse(&format!("https://{host}")).unwrap();
                    assert_eq!(is_exempt(&target, list), expected, "{host} with {list:?}");
                }
            }
        }
    }

    #[test]
    fn a_proxy_is_named_without_its_password() {
        for (address, shown) in [
            ("user:secret@proxy.test:3128", "http://proxy.test:3128"),
            ("HTTPS://proxy.test/", "https://proxy.test:443"),
            ("socks5://user:secret@proxy.test", "socks5://proxy.test:1080"),
        ] {
            let proxy = Proxy::parse("HTTP_PROXY", address).unwrap();
            assert_eq!(proxy.to_string(), format!("the proxy {shown} (HTTP_PROXY)"));
        }
        let error = Proxy::parse("HTTP_PROXY", "ftp://user:secret@proxy.test").err().unwrap();
        assert!(error.to_string().contains("HTTP_PROXY") && !error.to_string().contains("secret"));
    }
}
