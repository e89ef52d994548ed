//! The store as its users meet it: real registries, archives and overlay mounts.
//!
//! These need root, and Debian's docker-registry, apache2-utils, openssl, skopeo and umoci.

#![cfg(test)]

mod harness;

mod auth;
mod differential;
mod distribution;
mod layers;
mod limits;
mod load;
mod logins;
mod manifests;
mod mirrors;
mod network;
mod properties;
mod proxies;
mod starved;
mod store;
