//! The store as its users meet it: real registries, archives and overlay mounts.
//!
//! These need root, and Debian's docker-registry, apache2-utils, openssl, skopeo and umoci. Those of
//! lazy pulls also need `make tools` and `tests/get-judges`.

#![cfg(test)]

mod harness;

mod artifacts;
mod auth;
mod differential;
mod distribution;
mod indexes;
mod kept;
mod layers;
mod limits;
mod load;
mod logins;
mod manifests;
mod mirrors;
mod network;
mod properties;
mod proxies;
mod pushes;
mod ranges;
mod recipes;
mod saves;
mod starved;
mod store;
