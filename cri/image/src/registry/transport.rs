//! Single HTTP exchanges: no redirect is followed, and no wait on the network is unbounded.

use std::time::Duration;

use bytes::Bytes;
use reqwest::header::LOCATION;
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};

use super::hosts::is_loopback;
use super::retry::{Fault, retry_after};
use super::tls::{self, Tls};
use crate::error::{Error, ErrorKind, Result, Trouble, excerpt};
use crate::limits::Limit;

const DIAL_TIMEOUT: Duration = Duration::from_secs(30);
/// A body that yields less than this in one stall timeout has stalled.
pub(super) const STRIDE: u64 = 64 << 10;
const REFUSAL: Limit = Limit::new(64 << 10, "bytes in a refusal");

pub(super) struct Transport {
    tls: Tls,
    dial_timeout: Duration,
    stall_timeout: Duration,
    /// For loopback, which no proxy can reach: one without TLS and one with. Then one for the rest.
    clients: [OnceCell<Client>; 3],
}

impl Transport {
    pub fn new(tls: Tls, dial_timeout: Option<Duration>, stall_timeout: Duration) -> Self {
        let dial_timeout = dial_timeout.unwrap_or(DIAL_TIMEOUT);
        Self { tls, dial_timeout, stall_timeout, clients: Default::default() }
    }

    pub async fn request(&self, method: Method, url: &Url) -> Result<RequestBuilder> {
        let index = if is_loopback(url) { usize::from(url.scheme() == "https") } else { 2 };
        let client = self.clients[index].get_or_try_init(|| async {
            let tls = self.tls.clone();
            let tls = if index == 0 {
                tls::unused()
            } else {
                spawn_blocking(move || tls.load(index == 1)).await?
            };
            let builder = Client::builder()
                .tls_backend_preconfigured(tls?)
                .user_agent(concat!("davit/", env!("CARGO_PKG_VERSION")))
                .redirect(reqwest::redirect::Policy::none())
                .connect_timeout(self.dial_timeout);
            let builder = if is_loopback(url) { builder.no_proxy() } else { builder };
            builder.build().map_err(|error| Error::unavailable(root_cause(error)))
        });
        Ok(client.await?.request(method, url.clone()))
    }

    pub async fn send(&self, request: RequestBuilder) -> Result<Response, Fault> {
        match timeout(self.stall_timeout, request.send()).await {
            Ok(Ok(response)) => Ok(response),
            Ok(Err(error)) if error.is_connect() => {
                let trouble = is_about_certificate(&error).then_some(Trouble::Certificate);
                let message = format!("cannot connect: {}", root_cause(error));
                Err(Error::unavailable(message).because(trouble).into())
            }
            Ok(Err(error)) => Err(Fault::passing(root_cause(error))),
            Err(_) => Err(Fault::passing(format!("no answer in {:?}", self.stall_timeout))),
        }
    }

    pub fn body(&self, response: Response) -> Body {
        Body { response, patience: self.stall_timeout, waited: Duration::ZERO, gained: 0 }
    }

    /// Puts a failure status into words, with the server's reason unless that repeats a secret.
    pub async fn refusal(&self, response: Response, secrets: &[String]) -> Fault {
        let (status, wait) = (response.status(), retry_after(response.headers()));
        let body = self.body(response).read(REFUSAL).await.unwrap_or_default();
        let reason = serde_json::from_slice(&body).ok().and_then(Reasons::first);
        let is_safe =
            |text: &String| secrets.iter().all(|one| one.is_empty() || !text.contains(one));
        let message = match reason.filter(is_safe) {
            Some(reason) => format!("{status} ({})", excerpt(reason)),
            None => status.to_string(),
        };
        match status.as_u16() {
            401 | 403 => Error::new(ErrorKind::Denied, message).into(),
            404 | 410 => Error::new(ErrorKind::NotFound, message).into(),
            408 | 429 | 500 | 502.. => {
                let trouble = (status == 429).then_some(Trouble::RateLimit);
                Fault::Passing(Error::unavailable(message).because(trouble), wait)
            }
            _ => Error::unavailable(message).into(),
        }
    }
}

/// The error formats of registries and of token services.
#[derive(Deserialize)]
struct Reasons {
    #[serde(default)]
    errors: Vec<Reasons>,
    #[serde(alias = "details", alias = "error_description")]
    message: Option<String>,
}

impl Reasons {
    fn first(self) -> Option<String> {
        self.message.or_else(|| self.errors.into_iter().find_map(Self::first))
    }
}

/// Where a response sends us, if it is a redirect.
pub(super) fn redirect(response: &Response) -> Result<Option<Url>> {
    if !response.status().is_redirection() || response.status() == StatusCode::NOT_MODIFIED {
        return Ok(None);
    }
    let location = response.headers().get(LOCATION).and_then(|value| value.to_str().ok());
    let url = location.and_then(|location| response.url().join(location).ok());
    let url = url.filter(|url| matches!(url.scheme(), "http" | "https"));
    url.map(Some).ok_or_else(|| Error::unavailable("a redirect has no usable Location"))
}

/// A URL for a message. The rest of it may be a signature.
pub(super) fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}

fn is_about_certificate(error: &(dyn std::error::Error + 'static)) -> bool {
    // An I/O error's `source` passes over the error that it wraps.
    let wrapped = error.downcast_ref().and_then(std::io::Error::get_ref).map(|inner| inner as _);
    matches!(error.downcast_ref(), Some(rustls::Error::InvalidCertificate(_)))
        || wrapped.or(error.source()).is_some_and(is_about_certificate)
}

fn root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let mut cause: &dyn std::error::Error = &error;
    while let Some(deeper) = cause.source() {
        cause = deeper;
    }
    cause.to_string()
}

/// A response's body. Only time spent waiting for it counts towards a stall, not the reader's own.
pub(super) struct Body {
    response: Response,
    patience: Duration,
    waited: Duration,
    gained: u64,
}

impl Body {
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Fault> {
        let start = Instant::now();
        let left = self.patience.saturating_sub(self.waited);
        let Ok(chunk) = timeout(left, self.response.chunk()).await else {
            let (bytes, time) = (self.gained, self.patience);
            return Err(Fault::passing(format!("stalled: {bytes} bytes in {time:?}")));
        };
        let chunk = chunk.map_err(|error| Fault::passing(root_cause(error)))?;
        self.waited += start.elapsed();
        self.gained += chunk.as_ref().map_or(0, Bytes::len) as u64;
        if self.gained >= STRIDE {
            (self.waited, self.gained) = (Duration::ZERO, 0);
        }
        Ok(chunk)
    }

    pub async fn read(mut self, limit: Limit) -> Result<Vec<u8>, Fault> {
        limit.check(self.response.content_length().unwrap_or(0))?;
        let mut bytes = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            limit.check(bytes.len() + chunk.len())?;
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }
}
