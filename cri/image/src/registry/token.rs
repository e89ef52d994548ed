//! Gets a bearer token from the service that a registry's challenge names.

use std::collections::BTreeSet;

use reqwest::header::{AUTHORIZATION, HOST, HeaderMap};
use reqwest::{Method, RequestBuilder, Response, Url};
use serde::Deserialize;

use super::challenge::TokenService;
use super::hosts::is_loopback;
use super::retry::Fault;
use super::transport::{Transport, origin, redirect};
use crate::error::{Error, ErrorKind};
use crate::json::Size;
use crate::{Credentials, limits};

pub(super) struct TokenRequest<'a> {
    pub transport: &'a Transport,
    pub service: &'a TokenService,
    /// The URL that was answered with the challenge.
    pub challenger: &'a Url,
    /// What the token must allow, besides what the challenge asks for.
    pub scope: String,
    pub credentials: &'a Credentials,
    /// Those that hosts.toml gives the registry.
    pub headers: HeaderMap,
    pub secrets: &'a [String],
}

/// Expiry is not read: a token is used until it is refused.
#[derive(Deserialize)]
struct Answer {
    token: String,
    access_token: String,
}

impl TokenRequest<'_> {
    pub async fn send(mut self) -> Result<String, Fault> {
        let realm = self.challenger.join(&self.service.realm).ok();
        let realm =
            realm.filter(|url| url.scheme().starts_with("http") && !self.service.realm.is_empty());
        let realm =
            realm.ok_or_else(|| Error::unavailable("the challenge names no token service"))?;
        let token = self.fetch(&realm).await;
        token.map_err(|fault| fault.during(format!("token service {}", origin(&realm))))
    }

    async fn fetch(&mut self, realm: &Url) -> Result<String, Fault> {
        if self.challenger.scheme() == "https" && realm.scheme() == "http" && !is_loopback(realm) {
            if *self.credentials != Credentials::Anonymous {
                let message = "refusing to send an HTTPS registry's credentials over plain HTTP";
                return Err(Error::new(ErrorKind::Denied, message).into());
            }
            self.headers.clear();
        }
        if realm.origin() != self.challenger.origin() {
            self.headers.remove(HOST);
        }
        self.exchange(realm).await
    }

    async fn token_in(&self, response: Result<Response, Fault>) -> Result<String, Fault> {
        let response = response?;
        if !response.status().is_success() {
            let is_bad_grant = response.status() == 400;
            return Err(match self.transport.refusal(response, self.secrets).await {
                Fault::Final(error) if is_bad_grant => Error::new(ErrorKind::Denied, error).into(),
                // It is the service that is missing, not the image.
                Fault::Final(e) if e.kind() == ErrorKind::NotFound => Error::unavailable(e).into(),
                fault => fault,
            });
        }
        let body = match self.transport.body(response).read(limits::TOKEN).await {
            Err(Fault::Final(error)) => return Err(error.of_endpoint().into()),
            result => result?,
        };
        Size::of(&body).check(limits::ANSWER_VALUES).map_err(Error::of_endpoint)?;
        let answer = davit_lenient::parse::<Answer>(&body)
            .map_err(|error| Error::unavailable(format!("its answer holds no token: {error}")))?;
        let token = [answer.access_token, answer.token].into_iter().find(|one| !one.is_empty());
        token.ok_or_else(|| Error::unavailable("its answer holds no token").into())
    }

    /// A secret goes in OAuth's POST first, as under containerd. Services that lack it fail in all
    /// manner of ways, and know the older GET.
    async fn exchange(&self, realm: &Url) -> Result<String, Fault> {
        let (mut form, username, secret) = match self.credentials {
            Credentials::Password { username, password } => {
                let form =
                    [("grant_type", "password"), ("password", password), ("username", username)];
                (form.to_vec(), username.as_str(), password)
            }
            Credentials::IdentityToken(token) => {
                (vec![("grant_type", "refresh_token"), ("refresh_token", token)], "", token)
            }
            _ => {
                let got = self.follow(Method::GET, &self.query(realm), |request| request).await;
                return self.token_in(got).await;
            }
        };
        let scope = Vec::from_iter(self.scopes()).join(" ");
        let service = self.service.service.as_deref().unwrap_or_default();
        form.extend([("client_id", "davit"), ("scope", &scope), ("service", service)]);
        form.sort_unstable();
        let posted = self.follow(Method::POST, realm, |request| request.form(&form)).await;
        let posted = match self.token_in(posted).await {
            Ok(token) => return Ok(token),
            refused => refused,
        };
        let log_in = |request: RequestBuilder| request.basic_auth(username, Some(secret));
        match self.follow(Method::GET, &self.query(realm), log_in).await {
            // For an identity token it is the POST's answer that says what is wrong.
            Ok(response) if username.is_empty() && !response.status().is_success() => posted,
            got => self.token_in(got).await,
        }
    }

    fn scopes(&self) -> BTreeSet<String> {
        let asked = self.service.scope.split_whitespace().map(str::to_owned);
        asked.chain([self.scope.clone()]).collect()
    }

    fn query(&self, realm: &Url) -> Url {
        let mut url = realm.clone();
        let scopes = self.scopes().into_iter().map(|scope| ("scope", scope));
        let service = self.service.service.as_deref().map(|service| ("service", service));
        url.query_pairs_mut().extend_pairs(scopes).extend_pairs(service);
        url
    }

    /// Sends a request and follows its redirects. Another origin gets a bare GET.
    async fn follow(
        &self,
        method: Method,
        start: &Url,
        add_secret: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, Fault> {
        let mut headers = self.headers.clone();
        if method == Method::GET && *self.credentials != Credentials::Anonymous {
            headers.remove(AUTHORIZATION);
        }
        let mut url = start.clone();
        for _ in 0..=limits::TOKEN_REDIRECTS.max {
            let request = if url.origin() == start.origin() {
                add_secret(
                    self.transport.request(method.clone(), &url).await?.headers(headers.clone()),
                )
            } else {
                self.transport.request(Method::GET, &url).await?
            };
            let response = self.transport.send(request).await?;
            match redirect(&response)? {
                Some(next) => url = next,
                None => return Ok(response),
            }
        }
        Err(limits::TOKEN_REDIRECTS.exceeded().of_endpoint().into())
    }
}
