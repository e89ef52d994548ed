//! `davit image`.

use std::fs::File;
use std::io::{IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use davit_proto::admin::admin_client::AdminClient;
use davit_proto::admin::load_request::Source;
use davit_proto::admin::{Imported, LoadRequest, PullRequest, TagRequest, VerifyRequest};
use davit_proto::cri::{self, ImageSpec};
use indicatif::HumanBytes;

use super::args::ImageCommand;
use super::daemon::Daemon;
use super::output::{say, short};
use super::progress::follow;

pub async fn run(command: ImageCommand, daemon: Daemon) -> Result<()> {
    let mut admin = daemon.admin();
    match command {
        ImageCommand::Pull { image, username } => {
            announce(&follow(admin.pull(pull_request(image, username)?).await?.into_inner()).await?)
        }
        ImageCommand::Load { path } => announce(&load(admin, &path).await?),
        ImageCommand::Ls { quiet: true } => {
            list(daemon).await?.iter().try_for_each(|image| say(&image.id))
        }
        ImageCommand::Ls { quiet: false } => print_table(&list(daemon).await?),
        ImageCommand::Tag { image, name } => {
            Ok(admin.tag(TagRequest { image, tag: name }).await.map(drop)?)
        }
        ImageCommand::Rm { images } => remove(daemon, images).await,
        ImageCommand::Verify { images } if images.is_empty() => {
            let all = list(daemon).await?;
            verify(admin, all.iter().map(|image| names(image)[0].clone()).collect()).await
        }
        ImageCommand::Verify { images } => verify(admin, images).await,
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

pub fn spec(name: &str) -> Option<ImageSpec> {
    Some(ImageSpec { image: name.into(), ..Default::default() })
}

pub async fn find(daemon: &Daemon, name: &str) -> Result<Option<cri::Image>> {
    let request = cri::ImageStatusRequest { image: spec(name), verbose: false };
    Ok(daemon.images().image_status(request).await?.into_inner().image)
}

fn announce(images: &[Imported]) -> Result<()> {
    images
        .iter()
        .try_for_each(|image| say(format!("{} {}", image.id, image.tags.join(" ")).trim_end()))
}

fn read_password() -> Result<String> {
    ensure!(
        !std::io::stdin().is_terminal(),
        "the password must come from a file or a pipe, where it is not shown"
    );
    let line = std::io::stdin().lines().next().context("no password on standard input")??;
    Ok(line.trim_start_matches('\u{feff}').into())
}

async fn load(mut admin: AdminClient<Daemon>, path: &Path) -> Result<Vec<Imported>> {
    let (sender, mut receiver) = tokio::sync::mpsc::channel(4);
    let message = |source| LoadRequest { source: Some(source) };
    let open = || {
        if path == Path::new("-") {
            std::os::fd::AsFd::as_fd(&std::io::stdin()).try_clone_to_owned().map(File::from)
        } else {
            File::open(path)
        }
    };
    let mut file = open().with_context(|| format!("open {}", path.display()))?;
    ensure!(!file.is_terminal(), "name an archive, or pipe one in");
    // The daemon reads a named file where it lies, and spares itself a copy.
    let named = path
        .canonicalize()
        .ok()
        .filter(|real| path != Path::new("-") && (real.is_file() || real.is_dir()));
    let reading = std::thread::spawn(move || {
        if let Some(path) = named.as_ref().and_then(|path| path.to_str()) {
            let _ = sender.blocking_send(message(Source::Path(path.into())));
            return Ok(());
        }
        loop {
            let mut piece = Vec::new();
            if (&mut file).take(1 << 20).read_to_end(&mut piece)? == 0
                || sender.blocking_send(message(Source::Piece(piece))).is_err()
            {
                return std::io::Result::Ok(());
            }
        }
    });
    let events =
        admin.load(futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx))).await?;
    let images = follow(events.into_inner()).await;
    if let Some(Ok(read)) = reading.is_finished().then(|| reading.join()) {
        read.with_context(|| format!("read {}", path.display()))?;
    }
    images
}

async fn list(daemon: Daemon) -> Result<Vec<cri::Image>> {
    Ok(daemon.images().list_images(cri::ListImagesRequest::default()).await?.into_inner().images)
}

/// Its tags, or else its digests, or else its id.
fn names(image: &cri::Image) -> &[String] {
    [&image.repo_tags[..], &image.repo_digests]
        .into_iter()
        .find(|names| !names.is_empty())
        .unwrap_or(std::slice::from_ref(&image.id))
}

fn print_table(images: &[cri::Image]) -> Result<()> {
    let mut rows: Vec<_> = images
        .iter()
        .flat_map(|image| names(image).iter().map(move |name| (name, image)))
        .collect();
    rows.sort_by_key(|(name, _)| *name);
    let width = rows.iter().map(|(name, _)| name.len()).fold(4, usize::max);
    say(&format!("{:width$}  {:12}  {:>10}", "NAME", "ID", "SIZE"))?;
    rows.iter().try_for_each(|(name, image)| {
        let (size, pinned) =
            (HumanBytes(image.size).to_string(), if image.pinned { "  pinned" } else { "" });
        say(&format!("{name:width$}  {}  {size:>10}{pinned}", short(&image.id)))
    })
}

/// The CRI takes removing nothing for a success. A person has more likely mistyped.
async fn remove(daemon: Daemon, names: Vec<String>) -> Result<()> {
    let mut ids = std::collections::BTreeSet::new();
    for name in &names {
        let found = find(&daemon, name).await?;
        ids.insert(found.with_context(|| format!("no image {name:?}; nothing was removed"))?.id);
    }
    for id in ids {
        daemon.images().remove_image(cri::RemoveImageRequest { image: spec(&id) }).await?;
        say(&id)?;
    }
    Ok(())
}

async fn verify(mut admin: AdminClient<Daemon>, names: Vec<String>) -> Result<()> {
    let mut damaged = 0;
    for image in names {
        let damage =
            admin.verify(VerifyRequest { image: image.clone() }).await?.into_inner().damage;
        say(&format!("{image}: {}", if damage.is_empty() { "sound" } else { "DAMAGED" }))?;
        damage.iter().try_for_each(|line| say(&format!("  {line}")))?;
        damaged += usize::from(!damage.is_empty());
    }
    ensure!(damaged == 0, "{damaged} damaged; pull or load again to repair");
    Ok(())
}
