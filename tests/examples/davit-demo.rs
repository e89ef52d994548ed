//! `make demo`: an operator's commands on a throwaway node, each shown as it would be typed. An
//! argument names an image of the user's own to run instead of busybox.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use davit_proto::cri::ContainerState;
use davit_tests::client::Client;
use davit_tests::image::Image;
use davit_tests::isolation::{self, Host};
use davit_tests::leaks::Census;
use davit_tests::node::Node;
use davit_tests::process::{self, Service};
use davit_tests::{block_on, program, registry};
use rustix::process::Signal;

const SCRIPT: &str = "echo \"Hello from $(hostname), as PID $$\"; ip -4 -o address show eth0 | cut -c 4-28; ps; read -r line";

/// How long the container gets to show its output.
const GLANCE: Duration = Duration::from_secs(2);

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let outcome = if isolation::is_inside() {
        block_on(show(args[0].as_ref(), args.get(1)))
    } else {
        prepare(args.first())
    };
    outcome
        .inspect_err(|error| eprintln!("demo: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn step(text: &str) {
    let (bold, plain) =
        if std::io::stdout().is_terminal() { ("\x1b[1m", "\x1b[0m") } else { ("", "") };
    println!("\n{bold}== {text}{plain}");
}

/// Shows the command, and returns it ready to run.
fn davit(args: &[&str]) -> Command {
    let quote =
        |word: &&str| if word.contains(' ') { format!("'{word}'") } else { word.to_string() };
    println!("$ davit {}", args.iter().map(quote).collect::<Vec<_>>().join(" "));
    let mut command = Command::new(program("davit"));
    command.args(args).env_remove("CONTAINER_RUNTIME_ENDPOINT");
    command
}

fn succeed(command: &mut Command) -> Outcome {
    if command.status()?.success() { Ok(()) } else { Err("it did not get to the end".into()) }
}

/// On the host. The node has no way out, so a user's image is pulled before it starts.
fn prepare(image: Option<&String>) -> Outcome {
    let dir = PathBuf::from(process::shell("mktemp -d /var/tmp/davit-demo.XXXXXX").trim());
    let args = [dir.to_str().unwrap()].into_iter().chain(image.map(String::as_str));
    let outcome = image
        .map_or(Ok(()), |image| block_on(pull_from_outside(&dir, image)))
        .and_then(|()| succeed(&mut isolation::command(Host::Private, args)));
    // All mounts were made in the node's namespace, which has gone.
    std::fs::remove_dir_all(dir)?;
    outcome
}

async fn pull_from_outside(dir: &Path, image: &str) -> Outcome {
    step(&format!("Pulling {image}"));
    let mut command = Command::new(program("davit"));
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
    // A daemon answers this once it has run its trial container, and has nothing left in flight.
    client.await.runtime().status(davit_proto::cri::StatusRequest::default()).await?;
    succeed(davit(&["image", "pull", image]).env("CONTAINER_RUNTIME_ENDPOINT", dir.join("socket")))
}

/// Inside the node.
async fn show(dir: &Path, own_image: Option<&String>) -> Outcome {
    step("Starting a registry and `davit serve` in private namespaces");
    let node = Node::start(dir.join("root")).await;
    let busybox = format!("{}/busybox:latest", registry::ADDRESS);
    let words = match own_image {
        Some(name) => vec![name.as_str()],
        None => {
            node.registry.push("busybox:latest", &Image::busybox()).await;
            vec![&busybox, "sh", "-c", SCRIPT]
        }
    };

    step("Running a pod on a bridge network");
    let before = Census::take();
    let args = [&["run", "-i", "--name", "demo"][..], &words].concat();
    let mut run = Service::start(davit(&args).stdin(Stdio::piped()));
    let container = glance_at(&node, &mut run).await;
    if let Some(container) = &container {
        show_family(node.pid(container).await)?;
        step("Who uses the disk");
        succeed(&mut davit(&["df"]))?;
    }
    step("Where the time went");
    if is_debug_build() {
        println!("These are the times of an unoptimised build.");
        println!("`make demo PROFILE=release` shows those of the programs that are shipped.");
    }
    succeed(&mut davit(&["trace", "demo"]))?;

    if container.is_some() {
        step("Pressing Ctrl-C");
        process::signal(run.pid(), Signal::INT);
    }
    let code = run.0.wait()?.code().ok_or("davit run was killed")?;
    println!("davit run exited with {code}");
    if (125..=127).contains(&code) || (own_image.is_none() && container.is_none()) {
        return Err("the container did not run".into());
    }
    before.assert_nothing_added().await;
    assert!(node.pod_files().is_empty());
    println!("no mount, cgroup, process, address or file is left");
    Ok(())
}

/// Whether the programs that it shows are those of `target/debug`, above its own directory.
fn is_debug_build() -> bool {
    program("davit").parent() == std::env::current_exe().unwrap().ancestors().nth(2)
}

/// The container's id once it has run for a moment, or `None` if it ends before that.
async fn glance_at(node: &Node, run: &mut Service) -> Option<String> {
    let mut since = None;
    davit_tests::eventually("the container", async || {
        if run.0.try_wait().unwrap().is_some() {
            return Some(None);
        }
        let container = node.containers(Default::default()).await.pop()?;
        let is_running = container.state() == ContainerState::ContainerRunning;
        (is_running && since.get_or_insert_with(Instant::now).elapsed() > GLANCE)
            .then_some(Some(container.id))
    })
    .await
}

fn show_family(pid: i32) -> Outcome {
    step("Its parent is the shim, and the runtime has gone");
    let process = process::find(pid).ok_or("the container has exited")?;
    let shim = process::find(process.parent).ok_or("the container has no parent")?;
    let daemon = process::find(shim.parent).ok_or("the shim has no parent")?;
    for (branch, process) in ["", "└─ ", "   └─ "].iter().zip([&daemon, &shim, &process]) {
        println!("{branch}{} (pid {})", process.name.escape_debug(), process.pid);
    }
    let runtimes = process::all().iter().filter(|process| process.name == "davit-runtime").count();
    println!("davit-runtime processes: {runtimes}");
    assert_eq!((shim.name.as_str(), runtimes), ("davit-shim", 0));
    Ok(())
}
