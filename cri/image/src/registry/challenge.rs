//! What a `WWW-Authenticate` header asks for.

use reqwest::header::{HeaderMap, WWW_AUTHENTICATE};

#[derive(Debug, PartialEq)]
pub(super) enum Challenge {
    Basic,
    Bearer(TokenService),
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct TokenService {
    pub realm: String,
    pub service: Option<String>,
    /// Scopes, separated by spaces.
    pub scope: String,
}

impl Challenge {
    /// The best challenge on offer: bearer, or else basic.
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let values =
            headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
        values.flat_map(parse).min_by_key(|challenge| *challenge == Self::Basic)
    }
}

/// One header may hold several challenges, with commas both between and within them.
fn parse(header: &str) -> Vec<Challenge> {
    let mut challenges = Vec::new();
    let mut in_bearer = false;
    for item in split_unquoted(header) {
        let (head, value) = item.split_once('=').unwrap_or((&item, ""));
        let mut words: Vec<_> = head.split_whitespace().map(str::to_ascii_lowercase).collect();
        let key = if item.contains('=') { words.pop() } else { None };
        if let Some(scheme) = words.first() {
            in_bearer = scheme == "bearer";
            challenges.extend((scheme == "basic").then_some(Challenge::Basic));
            challenges.extend(in_bearer.then(|| Challenge::Bearer(TokenService::default())));
        }
        if let (true, Some(Challenge::Bearer(bearer))) = (in_bearer, challenges.last_mut()) {
            let value = value.trim().to_owned();
            match key.as_deref() {
                Some("realm") => bearer.realm = value,
                Some("service") => bearer.service = Some(value),
                Some("scope") => bearer.scope = value,
                _ => {}
            }
        }
    }
    challenges
}

/// Splits at the commas outside quotes, and removes the quoting.
fn split_unquoted(header: &str) -> Vec<String> {
    let (mut items, mut item, mut quoted) = (Vec::new(), String::new(), false);
    let mut characters = header.chars();
    while let Some(character) = characters.next() {
        match character {
            '"' => quoted = !quoted,
            '\\' if quoted => item.extend(characters.next()),
            ',' if !quoted => items.push(std::mem::take(&mut item)),
            other => item.push(other),
        }
    }
    items.push(item);
    items
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commas_quotes_and_other_schemes_do_not_confuse_it() {
        let header = r#"Basic realm="a, b", BEARER realm="https://t/?x=1",service=s ,
            scope="repository:a:pull,push", note="\"", Negotiate, Other realm="not this""#;
        let bearer = TokenService {
            realm: "https://t/?x=1".into(),
            service: Some("s".into()),
            scope: "repository:a:pull,push".into(),
        };
        assert_eq!(parse(header), [Challenge::Basic, Challenge::Bearer(bearer)]);
    }
}
