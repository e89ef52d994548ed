//! Container images: pulled from a registry or loaded from an archive, and kept as directories
//! that overlayfs can stack.
//!
//! [`Store`] is the way in. An image is resolved, admitted, fetched and committed (`import`),
//! whether it comes from a `registry`, an `archive` or another runtime (`adopt`), or is there
//! already. Each missing layer streams through `layer`, which inflates, hashes and unpacks it in
//! one pass. `store` publishes the result and deletes it once no image or [`Lease`] needs it.
//! `export` turns an image back into blobs, to be saved or pushed. `lazy` lets containers start
//! before the layers are there. All of this draws on one `memory`.

mod admit;
mod adopt;
mod archive;
mod artifact;
mod config;
mod digest;
mod error;
mod export;
mod fetch;
mod import;
mod json;
mod layer;
mod lazy;
mod limits;
mod listing;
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
mod save;
mod store;
#[doc(hidden)] // Public for the fuzzer.
pub mod tarball;
mod trust;
mod turns;
mod work;

pub use adopt::Foreign;
pub use config::{Configuration, RunConfig};
pub use digest::Digest;
pub use error::{Error, ErrorKind, Trouble};
pub use layer::snapshot;
#[doc(hidden)] // Public for the fuzzer.
pub use lazy::metadata::of_index as metadata_of_index;
pub use lazy::{
    Arrival, Gated, HelperCgroups, LazyFigures, LazyOptions, News, Role, Wait, run_helper,
};
pub use limits::Limits;
pub use listing::NAME_KEYS;
pub use load::Loading;
pub use login::{Credentials, Login};
pub use login_file::LoginFile;
pub use manifest::Pointer;
pub use options::Options;
pub use progress::{LayerEvent, Phase, Progress};
pub use reference::Reference;
pub use registry::{Answer, Courier, Review, UnknownKey};
pub use store::{Change, Content, Damage, Image, Lease, Name, Shares, Store, Usage};
pub use trust::{Trust, Verdict};
