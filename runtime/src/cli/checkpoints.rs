//! The flags of `checkpoint` and `restore`.

use anyhow::{Context, Result, bail, ensure};

use super::args::Args;
use super::{launch_flag, optional};
use crate::commands::{checkpoint, restore};
use crate::criu::{self, rpc};

pub fn checkpoint_options(args: &mut Args) -> Result<checkpoint::Options> {
    let mut options = checkpoint::Options::default();
    args.flags(|flag, args| {
        let request = &mut options.criu.request;
        match flag {
            "--leave-running" => request.leave_running = args.switch()?,
            "--tcp-skip-in-flight" => request.tcp_skip_in_flight = args.switch()?,
            "--link-remap" => request.link_remap = args.switch()?,
            "--parent-path" => request.parent = text(args)?,
            "--page-server" => request.page_server = text(args)?.map(page_server).transpose()?,
            "--pre-dump" => options.pre_dump = args.switch()?,
            "--status-fd" => options.status_fd = Some(args.value()?).filter(|fd| *fd != -1),
            _ => return shared_flag(&mut options.criu, flag, args),
        }
        Ok(true)
    })?;
    Ok(options)
}

pub fn restore_options(args: &mut Args) -> Result<restore::Options> {
    let mut options = restore::Options::default();
    args.flags(|flag, args| {
        let create = &mut options.create;
        match flag {
            "--bundle" | "-b" => create.bundle = args.path()?,
            "--detach" | "-d" => create.launch.detach = args.switch()?,
            "--no-pivot" => ensure!(!args.switch()?, "a restore needs pivot_root: drop --no-pivot"),
            "--no-new-keyring" => create.no_new_keyring = args.switch()?,
            "--no-subreaper" => drop(args.switch()?),
            "--preserve-fds" => bail!("--preserve-fds: a restored process has its own descriptors"),
            "--lsm-profile" => options.criu.request.lsm_profile = text(args)?,
            "--lsm-mount-context" => options.mount_label = text(args)?,
            "--confine" => options.confine = args.switch()?,
            _ if launch_flag(&mut create.launch, flag, args)? => {}
            _ => return shared_flag(&mut options.criu, flag, args),
        }
        Ok(true)
    })?;
    Ok(options)
}

fn shared_flag(options: &mut criu::Options, flag: &str, args: &mut Args) -> Result<bool> {
    let request = &mut options.request;
    match flag {
        "--image-path" => options.images = optional(args.path()?),
        "--work-path" => options.work = optional(args.path()?),
        "--tcp-established" => request.tcp_established = args.switch()?,
        "--tcp-close" => request.tcp_close = args.switch()?,
        "--ext-unix-sk" => request.ext_unix_sk = args.switch()?,
        "--shell-job" => request.shell_job = args.switch()?,
        "--file-locks" => request.file_locks = args.switch()?,
        "--auto-dedup" => request.auto_dedup = args.switch()?,
        "--lazy-pages" => request.lazy_pages = args.switch()?,
        "--manage-cgroups-mode" => match args.value::<String>()?.as_str() {
            mode @ ("" | "soft" | "ignore") => options.ignore_cgroups = mode == "ignore",
            mode @ ("full" | "strict") => bail!(
                "--manage-cgroups-mode {mode} is not supported: limits always come from config.json"
            ),
            mode => bail!("invalid value {mode:?} for --manage-cgroups-mode: use soft or ignore"),
        },
        "--empty-ns" => {
            let name: String = args.value()?;
            ensure!(name == "network", "--empty-ns: namespace {name:?} is not supported");
        }
        _ => return Ok(false),
    }
    Ok(true)
}

fn text(args: &mut Args) -> Result<Option<String>> {
    Ok(Some(args.value::<String>()?).filter(|text| !text.is_empty()))
}

fn page_server(text: String) -> Result<rpc::PageServer> {
    let parts = text.rsplit_once(':').filter(|(address, _)| !address.is_empty());
    let parts = parts.and_then(|(address, port)| Some((address, port.parse::<u16>().ok()?)));
    let (address, port) = parts.context("--page-server takes ADDRESS:PORT")?;
    Ok(rpc::PageServer { address: address.trim_matches(['[', ']']).into(), port: port.into() })
}
