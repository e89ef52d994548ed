//! A container that shows whether a log lost anything.

use std::path::PathBuf;

use crate::client::Client;
use crate::isolation::scratch;
use crate::request::{Config, container, volume};

/// It prints 1, 2, 3 and so on. When it is told to stop, it notes its last number in a volume, so
/// that a log cannot pass by ending early.
const SCRIPT: &str = "trap 'told=1' TERM
    until [ $told ]; do n=$((n + 1)); echo $n; sleep 0.02; done
    echo $n >/notes/last; exit 7";

pub struct Counter {
    pub id: String,
    notes: PathBuf,
}

impl Counter {
    pub async fn start(client: &Client, pod: &str) -> Self {
        let notes = scratch().join(format!("counter-{pod}"));
        std::fs::create_dir(&notes).unwrap();
        let config = container("counter", SCRIPT)
            .with(|config| config.mounts = vec![volume(&notes, "/notes")]);
        let counter = Self { id: client.launch(pod, config).await, notes };
        counter.wait_for_another_line(client).await;
        counter
    }

    pub async fn wait_for_another_line(&self, client: &Client) {
        let before = client.log(&self.id).await.len();
        crate::until("the counter's next line", async || client.log(&self.id).await.len() > before)
            .await;
    }

    /// Stops it gracefully, and checks its exit code and that its log has every number once.
    pub async fn stop_and_check(&self, client: &Client) {
        client.try_stop(&self.id, 600).await.unwrap();
        assert_eq!(client.status(&self.id).await.exit_code, 7);
        let last = std::fs::read_to_string(self.notes.join("last")).unwrap();
        let log = client.log(&self.id).await;
        for (line, number) in log.lines().zip(1..) {
            assert_eq!(line, number.to_string(), "a line of the log is lost or repeated");
        }
        assert_eq!(log.lines().last(), Some(last.trim()), "the end of the log is lost");
    }
}
