//! The logins that a pull or a push is given on the command line.

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use davit_image::{Credentials, LoginFile, Reference};
use davit_proto::admin::PullRequest;

use crate::cli::args::RegistryLogin;
use crate::cli::output::tell;

pub enum Logins {
    /// For images of one registry.
    Given(Box<PullRequest>),
    File(PathBuf, LoginFile),
}

impl Logins {
    pub fn new(
        RegistryLogin { username, auth_file }: RegistryLogin,
        images: &[String],
    ) -> Result<Self> {
        let names = images.iter().filter_map(|image| image.parse::<Reference>().ok());
        let registries = BTreeSet::from_iter(names.map(|name| name.registry().to_owned()));
        ensure!(
            username.is_none() || registries.len() <= 1,
            "one password would go to each of {}; pull from one at a time, or use --auth-file",
            Vec::from_iter(registries).join(", ")
        );
        Ok(match auth_file {
            Some(path) => Self::File(path.clone(), LoginFile::read(&path)?),
            None => Self::Given(pull_request(String::new(), username)?.into()),
        })
    }

    pub fn request(&self, image: &str) -> Result<PullRequest> {
        let (path, file) = match self {
            Self::Given(login) => return Ok(PullRequest { image: image.into(), ..*login.clone() }),
            Self::File(path, file) => (path, file),
        };
        let (name, mut request) = (image.parse::<Reference>()?, pull_request(image.into(), None)?);
        let found = file.find(name.registry(), name.repository());
        match found.with_context(|| format!("cannot use {}", path.display()))? {
            Credentials::Anonymous => tell(&format!("{} has no login for {name}", path.display())),
            Credentials::Password { username, password } => {
                (request.username, request.password) = (username, password);
            }
            Credentials::IdentityToken(token) => request.identity_token = token,
            Credentials::RegistryToken(token) => request.registry_token = token,
        }
        Ok(request)
    }
}

/// With a user, the password is read from standard input.
pub fn pull_request(image: String, username: Option<String>) -> Result<PullRequest> {
    let password = if username.is_some() { read_password()? } else { String::new() };
    Ok(PullRequest {
        image,
        username: username.unwrap_or_default(),
        password,
        ..Default::default()
    })
}

fn read_password() -> Result<String> {
    ensure!(
        !std::io::stdin().is_terminal(),
        "the password must come from a file or a pipe, where it is not shown"
    );
    let line = std::io::stdin().lines().next().context("no password on standard input")??;
    Ok(line.trim_start_matches('\u{feff}').into())
}
