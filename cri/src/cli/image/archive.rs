//! `davit image load` and `davit image save`.

use std::fs::{self, File};
use std::io::{IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use davit_linux::error::found;
use davit_proto::admin::admin_client::AdminClient;
use davit_proto::admin::load_request::Source;
use davit_proto::admin::{Imported, LoadRequest, SaveRequest};
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::daemon::Daemon;
use crate::cli::output::ReaderLeft;
use crate::cli::progress::follow;

pub async fn load(mut admin: AdminClient<Daemon>, path: &Path, pin: bool) -> Result<Vec<Imported>> {
    let (sender, mut receiver) = tokio::sync::mpsc::channel(4);
    let message = move |source| LoadRequest { source: Some(source), pin };
    let open = || {
        if path == Path::new("-") {
            std::io::stdin().as_fd().try_clone_to_owned().map(File::from)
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
    let images = images?;
    let is_honoured = !pin || images.iter().all(|image| image.pinned);
    ensure!(is_honoured, "the images are loaded, but the running daemon is too old to pin them");
    Ok(images)
}

/// A file gets its name only once it is whole and synced. What had the name stays until then.
pub async fn save(admin: AdminClient<Daemon>, images: Vec<String>, output: &Path) -> Result<()> {
    if output == Path::new("-") {
        let stdout = File::from(std::io::stdout().as_fd().try_clone_to_owned()?);
        return receive(admin, images, &stdout).await;
    }
    let writing = || format!("write {}", output.display());
    if found(output.metadata()).with_context(writing)?.is_some_and(|it| !it.is_file()) {
        let stream = File::options().write(true).open(output).with_context(writing)?;
        return receive(admin, images, &stream).await;
    }
    let output = found(output.canonicalize())?.unwrap_or(std::path::absolute(output)?);
    let partial = output.with_file_name(format!(".davit-save-{}.partial", std::process::id()));
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let file = File::options().write(true).create_new(true).mode(0o600).open(&partial);
    let file = file.with_context(writing)?;
    let finish = async {
        tokio::select! {
            received = receive(admin, images, &file) => received?,
            _ = interrupt.recv() => bail!("interrupted"),
            _ = terminate.recv() => bail!("terminated"),
        }
        file.sync_all().and_then(|()| fs::rename(&partial, &output)).with_context(writing)?;
        File::open(output.with_file_name("")).and_then(|dir| dir.sync_all()).with_context(writing)
    };
    finish.await.inspect_err(|_| drop(fs::remove_file(&partial)))
}

async fn receive(
    mut admin: AdminClient<Daemon>,
    images: Vec<String>,
    mut file: &File,
) -> Result<()> {
    ensure!(!file.is_terminal(), "name a file with -o, or redirect the output");
    let mut pieces = admin.save(SaveRequest { images }).await?.into_inner();
    while let Some(piece) = pieces.message().await? {
        file.write_all(&piece.data).map_err(ReaderLeft::or)?;
    }
    Ok(())
}
