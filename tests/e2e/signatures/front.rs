//! What the daemon takes for the registry. It notes each request and passes it on to
//! docker-registry, and it can add the referrers API, which that lacks.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::{LazyLock, Mutex, MutexGuard};

use davit_tests::registry::ADDRESS as REGISTRY;
use serde_json::Value;

use super::server::{Request, response, serve};
use crate::prelude::*;

pub const ADDRESS: &str = "127.0.0.1:5001";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const PAGE: usize = 100;

#[derive(Default)]
pub struct Front {
    /// Such as `GET /v2/app/manifests/1`.
    pub requests: Vec<String>,
    /// A request whose path has this text gets this status.
    pub fails: Option<(&'static str, u16)>,
    /// If set, the fallback tag is hidden, and the API lists these entries on either side of its.
    pub other_referrers: Option<Vec<Value>>,
}

/// Each test is a process, and so has one of its own.
pub fn front() -> MutexGuard<'static, Front> {
    static FRONT: LazyLock<Mutex<Front>> = LazyLock::new(Mutex::default);
    FRONT.lock().unwrap()
}

pub fn start() {
    serve(ADDRESS, |request| front().answer(&request));
    let hosts = format!("server = \"http://{ADDRESS}\"\n");
    std::fs::write(scratch().join("certs.d/_default/hosts.toml"), hosts).unwrap();
}

impl Front {
    fn answer(&mut self, request: &Request) -> Vec<u8> {
        let (path, query) = request.target.split_once('?').unwrap_or((&request.target, ""));
        self.requests.push(format!("{} {path}", request.method));
        let is_fallback_tag = path.contains("/manifests/sha256-") && !path.ends_with(".sig");
        match (self.fails, &self.other_referrers, path.split_once("/referrers/")) {
            _ if request.method == "CONNECT" => response(403, &[], ""),
            (Some((text, status)), ..) if path.contains(text) => response(status, &[], ""),
            (_, Some(_), _) if is_fallback_tag => response(404, &[], ""),
            (_, Some(others), Some((repository, digest))) => {
                let own = referrers(repository, digest);
                page(path, query, &[&others[..], &own, &others[..]].concat())
            }
            _ => exchange(&request.method, path, "", ""),
        }
    }
}

/// What the fallback tag lists, with the types and annotations that the API adds.
fn referrers(repository: &str, digest: &str) -> Vec<Value> {
    let index = document(&format!("{repository}/manifests/{}", digest.replace(':', "-")));
    let mut entries = index["manifests"].as_array().cloned().unwrap_or_default();
    for entry in &mut entries {
        let digest = entry["digest"].as_str().unwrap();
        let manifest = document(&format!("{repository}/manifests/{digest}"));
        entry["artifactType"] = manifest["artifactType"].clone();
        entry["annotations"] = manifest["annotations"].clone();
    }
    entries
}

fn page(path: &str, query: &str, all: &[Value]) -> Vec<u8> {
    let start = query.split('&').find_map(|pair| pair.strip_prefix("from=")?.parse().ok());
    let start: usize = start.unwrap_or(0);
    let end = all.len().min(start + PAGE);
    let headers =
        [&*format!("Content-Type: {INDEX}"), &format!("Link: <{path}?from={end}>; rel=\"next\"")];
    let index = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": all[start..end]});
    response(200, &headers[..if end < all.len() { 2 } else { 1 }], &index.to_string())
}

/// A manifest from docker-registry itself.
pub fn document(path: &str) -> Value {
    let response = String::from_utf8(exchange("GET", path, "", "")).unwrap();
    serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
}

/// Writes a manifest there, as anyone who may push can.
pub fn put(path: &str, manifest: &Value) {
    let kind = manifest["mediaType"].as_str().unwrap();
    let response = String::from_utf8(exchange("PUT", path, kind, &manifest.to_string())).unwrap();
    assert!(response.contains(" 201 "), "{response}");
}

fn exchange(method: &str, path: &str, kind: &str, body: &str) -> Vec<u8> {
    let (mut stream, mut response) = (TcpStream::connect(REGISTRY).unwrap(), Vec::new());
    let head = format!("{method} {path} HTTP/1.0\r\nHost: {REGISTRY}\r\nContent-Type: {kind}");
    let length = body.len();
    write!(
        stream,
        "{head}\r\nAccept: {INDEX}, {MANIFEST}\r\nContent-Length: {length}\r\n\r\n{body}"
    )
    .unwrap();
    stream.read_to_end(&mut response).unwrap();
    response
}
