//! The library as the daemon uses it, against real plugins and scripted ones.

#![cfg(test)]

mod configuration;
mod misbehaviour;
mod node;
mod protocol;
mod real_plugins;
