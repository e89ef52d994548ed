//! Running a real container. It needs no registry: its image is empty, and its program is this
//! one, mounted with the host's libraries.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use davit_proto::cri;
use serde_json::json;
use tokio::io::AsyncReadExt;

use super::{Finding, failure};
use crate::cli::args::{Network, Run};
use crate::cli::daemon::Daemon;
use crate::cli::output::explain;
use crate::cli::run::request::Request;
use crate::cli::{image, pod, run};
use crate::config::Config;
use crate::id::Id;
use crate::layout::text;

pub async fn run(daemon: &Daemon, config: &Config, has_network: bool) -> Finding {
    let (network, place) =
        if has_network { (Network::Cni, "the pod") } else { (Network::Host, "the host's") };
    let began = Instant::now();
    match attempt(daemon, &config.state, network).await {
        Ok(()) => Finding::Fine(format!(
            "one ran on {place} network and was removed, in {:.0?}",
            began.elapsed()
        )),
        Err(error) => failure(
            explain(error),
            "mend any failure above; `davit trace davit/doctor` shows the step that failed",
        ),
    }
}

async fn attempt(daemon: &Daemon, state: &Path, network: Network) -> Result<()> {
    // Ctrl-C would leave the image, so the first one waits for the end.
    let mut interrupts = run::Interrupts::catch()?;
    let work = async {
        let image = load_empty_image(daemon, state).await?;
        let outcome = run_pod(daemon, &request(&image, network)?).await;
        daemon
            .images()
            .remove_image(cri::RemoveImageRequest { image: image::spec(&image) })
            .await?;
        outcome
    };
    interrupts.outlast(work).await?
}

/// Its label makes it ours alone, even beside another doctor.
async fn load_empty_image(daemon: &Daemon, state: &Path) -> Result<String> {
    let unique = Id::random()?;
    let dir = state.join(format!("doctor-{}", &unique[..12]));
    let load = async {
        let config =
            json!({"config": {"Labels": {"davit/doctor": &*unique}}, "rootfs": {"diff_ids": []}});
        davit_linux::file::create_private_dir(&dir)?;
        std::fs::write(dir.join("config.json"), config.to_string())?;
        std::fs::write(dir.join("manifest.json"), r#"[{"Config": "config.json"}]"#)?;
        image::load(daemon.admin(), &dir).await?.pop().context("the image was not loaded")
    };
    let image = load.await;
    davit_rootdir::remove_tree(&dir)?;
    Ok(image?.id)
}

fn request(image: &str, network: Network) -> Result<Request> {
    let mut request = Request::new(&Run {
        network,
        name: Some("doctor".into()),
        words: [image, "/davit", "--version"].map(String::from).into(),
        ..Run::default()
    })?;
    let libraries = ["/usr", "/lib", "/lib64", "/etc/ld.so.cache", "/nix/store"].into_iter();
    let libraries = libraries.filter(|path| Path::new(path).exists());
    let mounts = libraries.map(|path| (path.to_owned(), path));
    let mounts = mounts.chain([(text(&std::env::current_exe()?), "/davit")]);
    request.container.mounts.extend(mounts.map(|(host_path, inside)| cri::Mount {
        host_path,
        container_path: inside.into(),
        readonly: true,
        ..Default::default()
    }));
    Ok(request)
}

async fn run_pod(daemon: &Daemon, request: &Request) -> Result<()> {
    let pod = run::start_pod(daemon, request).await?;
    let outcome = run_container(daemon, &pod, request).await;
    // On a network that cannot be left, each visit of the doctor would otherwise add a pod.
    let left = pod::force_remove(daemon, &pod).await?;
    ensure!(left.is_empty(), "{}", left.join(". "));
    outcome
}

async fn run_container(daemon: &Daemon, pod: &str, request: &Request) -> Result<()> {
    let id = run::start_container(daemon, pod, request).await?;
    let (process, mut said) = (run::attach(daemon, &id, request).await?, String::new());
    for mut stream in [process.stdout, process.stderr].into_iter().flatten() {
        stream.read_to_string(&mut said).await?;
    }
    process.exit.await.map_err(|reason| anyhow!(reason))?;
    let code = run::exit_code(daemon, &id).await?;
    ensure!(code == 0 && said.starts_with("davit "), "it exited with {code}, and said {said:?}");
    Ok(())
}
