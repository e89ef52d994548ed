//! The fetcher downloads an image's blobs in ranges, those first that an open waits for, and gives
//! the gate the files that it asks for. It never gives up: the daemon ends it.
//!
//! It alone keeps the credentials, in memory, as a kubelet does not send them again for an image
//! that is present.

mod board;
mod early;

use std::convert::Infallible;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Notify, Semaphore, watch};
use tokio::task::spawn_blocking;

use self::board::{BLOCK, Board, Run, Ticket, blocks};
use self::early::Wanted;
use super::{Site, helper};
use crate::error::{Error, ErrorKind, Result};
use crate::layer::stream::{CHUNK, Span};
use crate::manifest::Descriptor;
use crate::registry::Repository;
use crate::store::lock;
use crate::turns::Turns;
use crate::work::Pauses;
use crate::{Credentials, Login, Options};

/// The gate sends a path and a NUL byte. It gets any number of these, and then [`THERE`].
pub(super) const PROGRESS: u8 = b'.';
pub(super) const THERE: u8 = b'!';

/// So many requests are in flight while there is anything to fetch.
const STEADY: usize = 4;
/// So many more are kept free for what an open waits for.
const ON_CALL: usize = 4;
/// So many files are decoded at a time.
const DECODERS: usize = 4;

#[derive(Serialize, Deserialize)]
pub(super) struct Orders {
    #[serde(with = "Secret")]
    credentials: Credentials,
    server: Option<String>,
    registry_config_dirs: Vec<PathBuf>,
    auth_file: Option<PathBuf>,
    stall_timeout: Duration,
    retry_delay: Duration,
}

/// [`Credentials`] can be written out nowhere else.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Credentials")]
enum Secret {
    Anonymous,
    Password { username: String, password: String },
    IdentityToken(String),
    RegistryToken(String),
}

impl Orders {
    pub fn new(Login { credentials, server }: Login, options: &Options) -> Self {
        let Options { registry_config_dirs, auth_file, stall_timeout, retry_delay, .. } =
            options.clone();
        Self { credentials, server, registry_config_dirs, auth_file, stall_timeout, retry_delay }
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Report {
    /// Whether every blob is on disk, with its digest.
    pub is_done: bool,
    /// What has gone wrong, unless something has gone right since.
    pub trouble: Option<String>,
    /// Whether that is a refusal, which only another pull can mend.
    pub is_refused: bool,
}

struct Fetcher {
    site: Site,
    repository: Repository,
    spools: Vec<Spool>,
    board: watch::Sender<Board>,
    report: watch::Sender<Report>,
    files: Turns<PathBuf>,
    decoders: Semaphore,
}

/// A blob on its way to disk.
struct Spool {
    /// Of its layer in the image.
    number: usize,
    blob: Descriptor,
    file: File,
}

pub(super) async fn run(
    site: Site,
    orders: Orders,
    wants: UnixListener,
    reports: UnixListener,
) -> Result<()> {
    let (report, listener) = watch::channel(Report::default());
    tokio::spawn(helper::report(reports, listener));
    let fetcher = match Fetcher::open(site, orders, report.clone()) {
        Ok(fetcher) => &*Box::leak(Box::new(fetcher)),
        Err(error) => {
            // Such as a mistake in hosts.toml. The next fetcher reads it anew.
            report.send_modify(|report| report.trouble = Some(error.to_string()));
            tokio::time::sleep(Duration::from_secs(5)).await;
            return Err(error);
        }
    };
    for worker in 0..STEADY + ON_CALL {
        tokio::spawn(fetcher.work(worker < STEADY));
    }
    tokio::spawn(helper::serve(wants, |gate| fetcher.answer(gate)));
    try_join_all((0..fetcher.spools.len()).map(|layer| fetcher.settle(layer))).await?;
    fetcher.report.send_replace(Report { is_done: true, ..Report::default() });
    std::future::pending().await
}

impl Fetcher {
    /// Of what an earlier fetcher got, only whole blobs count.
    fn open(site: Site, orders: Orders, report: watch::Sender<Report>) -> Result<Self> {
        let Orders {
            credentials,
            server,
            registry_config_dirs,
            auth_file,
            stall_timeout,
            retry_delay,
        } = orders;
        let options = Options {
            registry_config_dirs,
            auth_file,
            stall_timeout,
            retry_delay,
            ..Options::default()
        };
        let plan = site.read_plan()?.ok_or_else(|| Error::corrupt("there is no plan"))?;
        let (mut board, mut spools) = (Board::default(), Vec::new());
        for (number, layer) in plan.missing() {
            let is_sound = site.blob(number).exists();
            let path = if is_sound { site.blob(number) } else { site.part(number) };
            let file = File::options().read(true).write(true).open(path)?;
            board.add(layer.blob.size, layer.landmark, is_sound);
            spools.push(Spool { number, blob: layer.blob.clone().into(), file });
        }
        Ok(Self {
            repository: Repository::open(
                plan.reference.parse()?,
                &Login { credentials, server },
                &options,
            )?,
            site,
            spools,
            board: watch::Sender::new(board),
            report,
            files: Turns::new(1),
            decoders: Semaphore::new(DECODERS),
        })
    }

    async fn work(&self, is_steady: bool) -> Infallible {
        let (mut changes, mut pauses) =
            (self.board.subscribe(), Pauses::up_to(Duration::from_secs(10)));
        loop {
            changes.mark_unchanged();
            let mut claimed = None;
            // A claim gives nobody else anything to do.
            self.board.send_if_modified(|board| {
                claimed = board.claim_wanted().or_else(|| is_steady.then(|| board.claim_any())?);
                false
            });
            let Some(run) = claimed else {
                changes.changed().await.ok();
                continue;
            };
            let outcome = self.fetch(run).await;
            self.note(outcome.as_ref().err());
            match outcome {
                Ok(()) => pauses.reset(),
                Err(_) => pauses.wait().await,
            }
        }
    }

    /// Each block is delivered as soon as it is whole, and never written again.
    async fn fetch(&self, run: Run) -> Result<()> {
        let Spool { blob, file, .. } = &self.spools[run.layer];
        let start_of = |block: usize| blob.size.min(block as u64 * BLOCK);
        let (range, left) = (start_of(run.blocks.start)..start_of(run.blocks.end), Mutex::new(run));
        let write = |offset: u64, bytes: &[u8]| {
            let (mut left, end) = (lock(&left), offset + bytes.len() as u64);
            let from = start_of(left.blocks.start).clamp(offset, end);
            file.write_all_at(&bytes[(from - offset).try_into().unwrap_or(0)..], from)?;
            let whole = left.blocks.clone().take_while(|block| start_of(block + 1) <= end).count();
            if whole > 0 {
                let blocks = left.blocks.start..left.blocks.start + whole;
                left.blocks.start = blocks.end;
                self.board.send_modify(|board| board.deliver(Run { layer: left.layer, blocks }));
            }
            Ok(())
        };
        let fetched = self
            .repository
            .read_range(blob, range, |offset, bytes| std::future::ready(write(offset, &bytes)))
            .await;
        fetched.inspect_err(|_| self.board.send_modify(|board| board.give_up(lock(&left).clone())))
    }

    /// Returns once a blob is here with its digest.
    async fn settle(&'static self, layer: usize) -> Result<()> {
        let (Spool { number, blob, file }, mut board) =
            (&self.spools[layer], self.board.subscribe());
        let mut pauses = Pauses::up_to(Duration::from_secs(300));
        while !self.board.borrow().is_sound(layer) {
            let order = self.repository.order();
            board.wait_for(|board| board.is_whole(layer)).await.ok();
            let verdict = spawn_blocking(move || -> Result<()> {
                let content = blob.digest.checked(Span(file, 0..blob.size));
                io::copy(&mut BufReader::with_capacity(CHUNK, content), &mut io::sink())?;
                Ok(fs::rename(self.site.part(*number), self.site.blob(*number))?)
            });
            let verdict =
                verdict.await?.map_err(|error| error.during(format!("layer {}", blob.digest)));
            if let Err(error) = &verdict {
                self.note(Some(error));
                pauses.wait().await;
                if error.kind() != ErrorKind::Corrupt {
                    continue;
                }
                self.repository.distrust(order);
            }
            self.board.send_modify(|board| board.judge(layer, verdict.is_ok()));
        }
        Ok(())
    }

    /// Serves one request of the gate, until it is done or the gate hangs up.
    async fn answer(&'static self, mut gate: UnixStream) -> io::Result<()> {
        let (request, mut reply) = gate.split();
        let (mut request, mut path) = (tokio::io::BufReader::new(request), Vec::new());
        request.read_until(0, &mut path).await?;
        path.pop();
        let progress = Notify::new();
        let tell = async {
            while {
                progress.notified().await;
                reply.write_u8(PROGRESS).await.is_ok()
            } {}
        };
        tokio::select! {
            provided = self.provide(Path::new(OsStr::from_bytes(&path)), &progress) => provided.map_err(io::Error::other)?,
            _ = request.read_u8() => return Ok(()),
            () = tell => return Ok(()),
        }
        reply.write_u8(THERE).await
    }

    /// A file with the wrong digest is fetched a second time, and then once more when its whole blob
    /// is right. If it is wrong even so, the index is at fault, and the file waits for its layer.
    async fn provide(&'static self, path: &Path, progress: &Notify) -> Result<()> {
        let (wanted, number) = (Wanted::look_up(&self.site, path)?, self.site.number_in(path));
        let layer = self.spools.iter().position(|spool| Some(spool.number) == number);
        let layer = layer.ok_or_else(|| Error::corrupt("the file is in no layer"))?;
        let run = Run { layer, blocks: blocks(wanted.source.start..wanted.source.end) };
        let (mut is_doubted, mut pauses) = (false, Pauses::up_to(Duration::from_secs(2)));
        loop {
            self.obtain(run.clone(), progress).await;
            let was_sound = self.board.borrow().is_sound(layer);
            let Err(error) = self.extract(&wanted, layer).await else { return Ok(()) };
            self.note(Some(
                &error.clone().during(path.iter().skip(1).collect::<PathBuf>().display()),
            ));
            if error.kind() != ErrorKind::Corrupt {
                pauses.wait().await;
            } else if was_sound {
                return std::future::pending().await;
            } else if std::mem::replace(&mut is_doubted, true) {
                self.board.subscribe().wait_for(|board| board.is_sound(layer)).await.ok();
            } else {
                self.board.send_modify(|board| board.doubt(run.clone()));
            }
        }
    }

    /// Returns once each block has been here.
    async fn obtain(&self, mut run: Run, progress: &Notify) {
        struct Want<'a>(&'a watch::Sender<Board>, Option<Ticket>);
        impl Drop for Want<'_> {
            fn drop(&mut self) {
                self.0.send_modify(|board| self.1.iter().for_each(|ticket| board.forget(ticket)));
            }
        }
        let (mut want, mut board) = (Want(&self.board, None), self.board.subscribe());
        self.board.send_modify(|board| want.1 = Some(board.want(&run)));
        while !run.blocks.is_empty() {
            let here = board.wait_for(|board| board.count_here(&run) > 0).await;
            run.blocks.start += here.map_or(0, |board| board.count_here(&run));
            progress.notify_one();
        }
    }

    /// Its turn and its decoder stay taken even if the gate hangs up.
    async fn extract(&'static self, wanted: &Wanted, layer: usize) -> Result<()> {
        let held = (self.files.take(wanted.path.clone()).await, self.decoders.acquire().await);
        let wanted = wanted.clone();
        spawn_blocking(move || {
            let _held = held;
            if self.site.has(&wanted.path) {
                Ok(())
            } else {
                wanted.extract(&self.site, &self.spools[layer].file)
            }
        })
        .await?
    }

    fn note(&self, trouble: Option<&Error>) {
        let is_refused =
            trouble.is_some_and(|it| matches!(it.kind(), ErrorKind::Denied | ErrorKind::NotFound));
        let trouble = trouble.map(ToString::to_string);
        self.report.send_if_modified(|report| {
            let new = Report { trouble, is_refused, ..*report };
            std::mem::replace(report, new) != *report
        });
    }
}
