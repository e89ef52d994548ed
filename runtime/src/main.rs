//! `davit-runtime`: runs OCI bundles, with runc's command line.
//!
//! It does without Rust's start-up code, which parses `/proc/self/maps` at every start to explain
//! a stack overflow, and links a tenth of a megabyte of the C library to do so.
#![cfg_attr(not(test), no_main)]

#[cfg(not(test))]
#[allow(unsafe_code)]
// SAFETY: with `no_main` nothing else has this name, and C allows `main` to take no arguments.
#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    davit_runtime::main().into()
}
