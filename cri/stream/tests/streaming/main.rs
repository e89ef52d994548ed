//! The server as its clients see it, with real sockets and real processes behind it.

#![cfg(test)]

mod exec;
mod forward;
mod harness;
mod http;
mod websocket;
