//! `make demo`: one pod on a throwaway node, step by step. An argument names an image of the
//! user's own to run instead of busybox.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use davit_proto::cri::{ContainerConfig, ContainerState};
use davit_tests::client::Client;
use davit_tests::image::Image;
use davit_tests::isolation::{self, Host};
use davit_tests::leaks::Census;
use davit_tests::node::Node;
use davit_tests::process::{self, Service};
use davit_tests::{block_on, registry, request};

const SCRIPT: &str = "echo \"Hello from $(hostname), as PID $$\"; ip -4 -o address show eth0 | awk '{print $2, $4}'; echo ready; exec sleep 1000";

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let outcome = if isolation::is_inside() {
        block_on(show(args[0].as_ref(), args.get(1)))
    } else {
        prepare(args.first())
    };
    outcome.map_or_else(
        |error| {
            eprintln!(
                "demo: {}",
                error
                    .downcast_ref::<tonic::Status>()
                    .map_or(error.to_string(), |status| status.message().into())
            );
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn step(text: impl std::fmt::Display) {
    println!("\n== {text}");
}

fn quote(text: &str) {
    text.lines().for_each(|line| println!("   {}", line.replace(char::is_control, " ")));
}

/// On the host. The node has no way out, so a user's image is pulled before it starts.
fn prepare(image: Option<&String>) -> Outcome {
    let dir = PathBuf::from(process::shell("mktemp -d /var/tmp/davit-demo.XXXXXX").trim());
    let outcome =
        image.map_or(Ok(()), |image| block_on(pull_from_outside(&dir, image))).and_then(|()| {
            let status = isolation::command(
                Host::Private,
                [dir.to_str().unwrap()].into_iter().chain(image.map(String::as_str)),
            )
            .status()?;
            if status.success() { Ok(()) } else { Err("it did not get to the end".into()) }
        });
    // All mounts were made in the node's namespace, which has gone.
    std::fs::remove_dir_all(dir)?;
    outcome
}

async fn pull_from_outside(dir: &Path, image: &str) -> Outcome {
    step(format!("Pulling {image}"));
    let mut command = Command::new(davit_tests::program("davit"));
    command.args(
        "serve --config /dev/null --root root --state state --listen socket --cni-conf-dir none"
            .split(' '),
    );
    let mut daemon =
        Service::start(command.current_dir(dir).stderr(std::fs::File::create(dir.join("log"))?));
    let client = davit_tests::eventually("the daemon", async || {
        daemon.assert_running(&dir.join("log"));
        Client::connect(&dir.join("socket")).await
    });
    quote(&client.await.try_pull(image).await?);
    Ok(())
}

/// Inside the node.
async fn show(dir: &Path, own_image: Option<&String>) -> Outcome {
    step("Starting a registry and `davit serve` in private namespaces");
    let node = Node::start(dir.join("root")).await;
    let config = match own_image {
        Some(name) => ContainerConfig {
            image: Some(request::image(name)),
            command: Vec::new(),
            stdin: true,
            ..request::container("app", "")
        },
        None => {
            node.registry.push("busybox:latest", &Image::busybox()).await;
            let name = format!("{}/busybox:latest", registry::ADDRESS);
            step(format!("Pulling {name}"));
            quote(&node.try_pull(&name).await?);
            ContainerConfig {
                image: Some(request::image(&name)),
                ..request::container("app", SCRIPT)
            }
        }
    };

    step("Running a pod on a bridge network");
    let (before, began) = (Census::take(), Instant::now());
    let pod = node.try_run_pod(request::pod("demo")).await?;
    let container = node.try_create(&pod, config).await?;
    node.try_start(&container).await?;
    quote(&format!(
        "pod {} has the address {}, and started in {:.0?}",
        &pod[..12],
        node.pod_ip(&pod).await,
        began.elapsed()
    ));

    step("Its log");
    match own_image {
        Some(_) => tokio::time::sleep(Duration::from_secs(2)).await,
        None => node.wait_for_log(&container, "ready").await,
    }
    quote(&node.log(&container).await);
    let status = node.status(&container).await;
    if status.state() == ContainerState::ContainerRunning {
        look_inside(&node, &container, own_image.is_some()).await?;
    } else {
        step(format!("The container has exited with code {}", status.exit_code));
    }

    step("Stopping and removing the pod");
    node.delete_pod(&pod).await;
    before.assert_nothing_added().await;
    assert!(node.pod_files().is_empty());
    quote("no mount, cgroup, process, address or file is left");
    Ok(())
}

async fn look_inside(node: &Node, container: &str, may_lack_tools: bool) -> Outcome {
    step("Running `ps` in it");
    match node.try_exec(container, &["ps"], 10).await {
        Err(status) if may_lack_tools => quote(status.message()),
        reply => quote(&String::from_utf8_lossy(&reply?.stdout)),
    }

    step("Its parent is the shim, and the runtime has gone");
    let process = process::find(node.pid(container).await).ok_or("the container has exited")?;
    let shim = process::find(process.parent).ok_or("the container has no parent")?;
    let daemon = process::find(shim.parent).ok_or("the shim has no parent")?;
    for (depth, process) in [&daemon, &shim, &process].iter().enumerate() {
        quote(&format!("{}{} (pid {})", ["", "└─ ", "   └─ "][depth], process.name, process.pid));
    }
    let runtimes = process::all().iter().filter(|process| process.name == "davit-runtime").count();
    quote(&format!("davit-runtime processes: {runtimes}"));
    assert_eq!((shim.name.as_str(), runtimes), ("davit-shim", 0));
    Ok(())
}
