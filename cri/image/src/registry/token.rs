//! Gets a bearer token from the service that a registry's challenge names.

use reqwest::{Method, Response, Url};
use serde::Deserialize;

use super::challenge::TokenService;
use super::hosts::is_loopback;
use super::retry::Fault;
use super::transport::{Transport, origin, redirect};
use crate::error::{Error, ErrorKind};
use crate::{Credentials, limits};

const MAX_REDIRECTS: usize = 5;

pub(super) struct TokenRequest<'a> {
    pub transport: &'a Transport,
    pub service: &'a TokenService,
    /// The URL that was answered with the challenge.
    pub challenger: &'a Url,
    pub repository: &'a str,
    pub credentials: &'a Credentials,
    pub secrets: &'a [String],
}

/// Expiry is not read: a token is used until it is refused.
#[derive(Deserialize)]
struct Answer {
    token: Option<String>,
    access_token: Option<String>,
}

impl TokenRequest<'_> {
    pub async fn send(&self) -> Result<String, Fault> {
        let realm = self.challenger.join(&self.service.realm).ok();
        let realm =
            realm.filter(|url| url.scheme().starts_with("http") && !self.service.realm.is_empty());
        let realm =
            realm.ok_or_else(|| Error::unavailable("the challenge names no token service"))?;
        let token = self.fetch(&realm).await;
        token.map_err(|fault| fault.during(format!("token service {}", origin(&realm))))
    }

    async fn fetch(&self, realm: &Url) -> Result<String, Fault> {
        let is_downgrade = self.challenger.scheme() == "https" && realm.scheme() == "http";
        if is_downgrade && !is_loopback(realm) && *self.credentials != Credentials::Anonymous {
            let message = "refusing to send an HTTPS registry's credentials over plain HTTP";
            return Err(Error::new(ErrorKind::Denied, message).into());
        }
        let response = self.exchange(realm).await?;
        if !response.status().is_success() {
            let is_bad_grant = response.status() == 400;
            return Err(match self.transport.refusal(response, self.secrets).await {
                Fault::Final(error) if is_bad_grant => Error::new(ErrorKind::Denied, error).into(),
                // It is the service that is missing, not the image.
                Fault::Final(e) if e.kind() == ErrorKind::NotFound => Error::unavailable(e).into(),
                fault => fault,
            });
        }
        let body = self.transport.body(response).read(limits::TOKEN).await?;
        let answer = serde_json::from_slice::<Answer>(&body).into_iter();
        let mut tokens = answer.flat_map(|answer| [answer.access_token, answer.token]).flatten();
        let token = tokens.find(|token| !token.is_empty());
        token.ok_or_else(|| Error::unavailable("its answer holds no token").into())
    }

    /// A password goes in a GET, which every service knows. An identity token needs OAuth's POST.
    async fn exchange(&self, realm: &Url) -> Result<Response, Fault> {
        let own_scope = format!("repository:{}:pull", self.repository);
        let others = self.service.scope.split_whitespace().filter(|scope| *scope != own_scope);
        let scopes: Vec<_> = others.chain([own_scope.as_str()]).collect();
        let service = self.service.service.as_deref().map(|service| ("service", service));

        let mut url = realm.clone();
        if !matches!(self.credentials, Credentials::IdentityToken(_)) {
            let scopes = scopes.iter().map(|scope| ("scope", *scope));
            url.query_pairs_mut().extend_pairs(service).extend_pairs(scopes);
        }
        for _ in 0..=MAX_REDIRECTS {
            let is_home = url.origin() == realm.origin();
            let request = match self.credentials {
                Credentials::IdentityToken(token) if is_home => {
                    let scope = scopes.join(" ");
                    let mut form = vec![("grant_type", "refresh_token"), ("client_id", "davit")];
                    form.extend([("refresh_token", token.as_str()), ("scope", &scope)]);
                    form.extend(service);
                    self.transport.request(Method::POST, &url).await?.form(&form)
                }
                Credentials::Password { username, password } if is_home => {
                    let request = self.transport.request(Method::GET, &url).await?;
                    request.basic_auth(username, Some(password))
                }
                _ => self.transport.request(Method::GET, &url).await?,
            };
            let response = self.transport.send(request).await?;
            match redirect(&response)? {
                Some(next) => url = next,
                None => return Ok(response),
            }
        }
        Err(Error::unavailable("too many redirects").into())
    }
}
