//! A server that computes for seconds before it listens: started afresh, and from a checkpoint.
//! Neither peer can restore a pod.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::Duration;

use davit_tests::image::{Image, Layer};
use davit_tests::isolation::scratch;
use davit_tests::registry::Registry;
use davit_tests::request::{Config, container, image, pod};

use crate::contender::Contender;
use crate::report::{Report, percentile};
use crate::stack::Stack;
use crate::timed;

const IMAGE: &str = "registry.test/warm:latest";

/// The server's table has so many entries of four bytes.
const ENTRIES: usize = 12 << 20;

const ROUNDS: usize = 3;

pub async fn measure(report: &mut Report, registry: &Registry) {
    registry.push("warm:latest", &Image::busybox().layer(Layer::default().probe())).await;
    let stack = with_criu().await;
    let client = &stack.client;
    client.pull(IMAGE).await;
    let server = container("server", &format!("exec probe warm {ENTRIES} 0.0.0.0:80"))
        .with(|config| config.image = Some(image(IMAGE)));

    let mut times: [Vec<Duration>; 3] = Default::default();
    for round in 0..ROUNDS {
        let (ids, cold) = timed(async {
            let ids = stack.run(pod("cold"), server.clone()).await;
            assert_eq!(first_answer(&client.pod_ip(&ids.pod).await), "111 1\n");
            ids
        })
        .await;
        let dir = scratch().join(format!("checkpoint-{round}"));
        let (saved, dump) =
            timed(client.try_checkpoint_pod(&ids.pod, &[&ids.container], &dir)).await;
        saved.unwrap();
        stack.delete(&ids).await;

        let (restored, warm) = timed(async {
            let made = client.try_restore_pod(&dir, pod("warm"), std::slice::from_ref(&server));
            let (restored, containers) = made.await.unwrap();
            client.try_start(&containers[0]).await.unwrap();
            // It remembers the question before its checkpoint.
            assert_eq!(first_answer(&client.pod_ip(&restored).await), "111 2\n");
            restored
        })
        .await;
        client.delete_pod(&restored).await;
        times.iter_mut().zip([cold, dump, warm]).for_each(|(all, time)| all.push(time));
    }

    let [cold, dump, warm] = times.map(|times| {
        percentile(&Vec::from_iter(times.iter().map(|time| time.as_secs_f64() * 1000.0)), 50)
            .unwrap()
    });
    let server = format!("A server with {} MiB to compute", (4 * ENTRIES) >> 20);
    report.add_own(format!("{server}: from RunPodSandbox to its first answer"), cold, "ms");
    report.add_own(format!("{server}: CheckpointPod"), dump, "ms");
    report.add_own(format!("{server}: from RestorePod to its first answer"), warm, "ms");
    report.add_own(format!("{server}: restored"), cold / warm, "× as soon");
}

async fn with_criu() -> Stack {
    let root = scratch().join("davit-with-criu");
    let path = format!("{}:{}", davit_tests::criu_dir().display(), std::env::var("PATH").unwrap());
    let mut command = Contender::Davit.command(&root).unwrap();
    command.env("PATH", path);
    Stack::launch(Contender::Davit, command, root).await
}

/// The sequence that starts at 27 has 111 steps.
fn first_answer(ip: &str) -> String {
    let began = std::time::Instant::now();
    let mut stream = loop {
        match TcpStream::connect((ip, 80)) {
            Ok(stream) => break stream,
            Err(error) => assert!(began.elapsed() < davit_tests::PATIENCE, "{error}"),
        }
        std::thread::sleep(Duration::from_millis(2));
    };
    stream.write_all(b"27\n").unwrap();
    let mut answer = String::new();
    BufReader::new(stream).read_line(&mut answer).unwrap();
    answer
}
