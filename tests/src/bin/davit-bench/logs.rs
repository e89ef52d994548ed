//! A container that prints as fast as it can.

use davit_tests::client::read_log;
use davit_tests::request::{container, host_pod};

use crate::contender::RUNNERS;
use crate::report::Report;
use crate::stack::Stack;
use crate::timed;

const LINES: usize = 1_000_000;

pub async fn measure(report: &mut Report) {
    let stacks = Stack::all(&RUNNERS).await;
    let script = format!(
        "yes {} | dd bs=4000 count={} iflag=fullblock 2>/dev/null",
        "x".repeat(99),
        LINES / 40
    );
    for stack @ Stack { contender, client, .. } in stacks.iter().cycle().take(stacks.len() * 3) {
        let pod = stack.run_pod(host_pod("logger")).await;
        let ids = stack.create_in(pod, container("app", &script)).await;
        let (status, time) = timed(async {
            client.try_start(&ids.container).await.unwrap();
            client.exit_of(&ids.container).await
        })
        .await;
        report.add_time("A million log lines", *contender, time);
        assert_eq!(read_log(status.log_path.as_ref()).len(), LINES * 100);
        std::fs::remove_file(status.log_path).unwrap();
        stack.delete(&ids).await;
    }
}
