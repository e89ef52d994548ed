//! Container images: pulled from a registry or loaded from an archive, and kept as directories
//! that overlayfs can stack.
//!
//! [`Store`] is the way in. A pull asks `registry` for a manifest, and `import` then streams each
//! missing layer through `layer`, which inflates, hashes and unpacks it in one pass. `store`
//! publishes the result and deletes it once no image or [`Lease`] needs it. All pulls and loads
//! draw on one `memory`.

mod archive;
mod config;
mod digest;
mod error;
mod import;
mod json;
mod layer;
mod limits;
mod load;
mod login;
mod login_file;
mod manifest;
mod memory;
mod options;
mod platform;
mod progress;
mod pull;
mod reference;
mod registry;
mod store;
#[doc(hidden)] // Public for the fuzzer.
pub mod tarball;
mod trust;
mod turns;
mod work;

pub use config::{Configuration, RunConfig};
pub use digest::Digest;
pub use error::{Error, ErrorKind, Trouble};
pub use limits::Limits;
pub use login::{Credentials, Login};
pub use login_file::LoginFile;
pub use manifest::Pointer;
pub use options::Options;
pub use progress::{LayerEvent, Phase, Progress};
pub use reference::Reference;
pub use registry::Answer;
pub use store::{Damage, Image, Lease, Shares, Store, Usage};
pub use trust::{Trust, Verdict};
