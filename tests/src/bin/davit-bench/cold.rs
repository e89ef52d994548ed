//! A pod whose image is not on the node, and comes from a registry at some distance.

use std::path::Path;
use std::time::{Duration, Instant};

use davit_proto::cri::ImageSpec;
use davit_tests::client::read_log;
use davit_tests::process::{self, shell};
use davit_tests::registry::{ADDRESS, Registry};
use davit_tests::request::{Config, container, host_pod};

use crate::contender::{Contender, PULLERS};
use crate::link::LINKS;
use crate::pulls::{READ_AT_START, Sample};
use crate::report::Report;
use crate::stack::Stack;

/// Converting an image takes long, so the result is kept.
const CACHE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/bench-images");

const MOMENTS: [&str; 2] = ["process started", "application ready"];

pub async fn measure(report: &mut Report, registry: &Registry) {
    let (image, bytes_read) = Sample::generate().application();
    push_chunked(&registry.push("cold:gzip", &image).await);
    for link in &LINKS {
        link.open(ADDRESS);
        for contender in (0..3).flat_map(|_| PULLERS.into_iter().chain([Contender::Lazy])) {
            let Some(stack) = Stack::start(contender).await else { continue };
            let form = if contender == Contender::Lazy { "chunked" } else { "gzip" };
            let name = format!("{}/cold:{form}", link.registry);
            let (pulled_as, times) = start(&stack, &name, bytes_read).await;
            // The peers' one pull stands beside both of davit's.
            let (kinds, column) = match contender {
                Contender::Davit => (&["Cold"][..], contender),
                // Only an ordinary pull answers with the image's true id.
                Contender::Lazy if pulled_as == image.id() => continue,
                Contender::Lazy => (&["Lazy"][..], Contender::Davit),
                _ => (&["Cold", "Lazy"][..], contender),
            };
            for kind in kinds {
                for (moment, time) in MOMENTS.iter().zip(times) {
                    report.add_time(&format!("{kind}, {}: {moment}", link.name), column, time);
                }
            }
        }
    }
}

/// PullImage's answer, and the time from that call to each of [`MOMENTS`]. As a kubelet does, it
/// makes the pod first.
async fn start(stack: &Stack, name: &str, bytes_read: usize) -> (String, [Duration; 2]) {
    let (client, pod) = (&stack.client, stack.run_pod(host_pod("cold")).await);
    shell("sync --file-system $SCRATCH");
    let began = Instant::now();
    let pulled_as = client.pull(name).await;
    let script = format!("xargs cat </{READ_AT_START} | wc -c");
    let config = container("app", &script).with(|config| {
        let (image, user_specified_image) = (pulled_as.clone(), name.into());
        config.image = Some(ImageSpec { image, user_specified_image, ..Default::default() });
    });
    let ids = stack.create_in(pod, config).await;
    client.try_start(&ids.container).await.unwrap();
    let started = began.elapsed();
    let log = client.exit_of(&ids.container).await.log_path;
    let ready = began.elapsed();

    assert_eq!(String::from_utf8_lossy(&read_log(log.as_ref())), format!("{bytes_read}\n"));
    stack.delete(&ids).await;
    std::fs::remove_file(log).unwrap();
    if stack.contender == Contender::Lazy {
        // Its helpers would outlive the daemon, and slow the next sample.
        let is_done = async || process::all().iter().all(|one| one.parent != stack.daemon.pid());
        davit_tests::until("the end of the download", is_done).await;
    }
    (pulled_as, [started, ready])
}

/// Has skopeo make `cold:chunked` of `cold:gzip`, whose manifest has this digest.
fn push_chunked(digest: &str) {
    let skopeo = format!("{:?} --insecure-policy copy --quiet", davit_tests::judge("skopeo"));
    let cached = Path::new(CACHE).join(digest.trim_start_matches("sha256:"));
    // It writes the manifest last.
    if !cached.join("manifest.json").exists() {
        shell(&format!(
            "mkdir -p {CACHE:?}
            {skopeo} --src-tls-verify=false --dest-compress --dest-compress-format zstd:chunked \
                --dest-force-compress-format docker://{ADDRESS}/cold:gzip dir:{cached:?}"
        ));
    }
    shell(&format!(
        "{skopeo} --dest-tls-verify=false --preserve-digests \
            dir:{cached:?} docker://{ADDRESS}/cold:chunked"
    ));
}
