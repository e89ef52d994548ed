//! A Deployment's rollout under a real kubelet, on the one-node cluster.

use std::time::Instant;

use davit_tests::process::{on_path, shell};

use crate::contender::Contender::{self, Crun, Davit, Runc};
use crate::report::Report;

const CLUSTER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../vagrant/cluster/cluster");

pub fn measure(report: &mut Report) {
    let is_there =
        |it: &Contender| *it == Davit || on_path("containerd").and(on_path(&it.name())).is_some();
    for contender in [Davit, Runc, Crun].into_iter().filter(is_there) {
        let name = contender.name();
        let cluster = |words: &str| {
            shell(&format!("VM_NAME=rollout CLUSTER_RUNTIME={name} '{CLUSTER}' {words}"))
        };
        let roll_out = |replicas: u32| {
            let began = Instant::now();
            cluster(&format!(
                "kubectl create deployment app --image nginx:v1 --replicas {replicas}"
            ));
            cluster("kubectl rollout status deployment/app --timeout 10m");
            let time = began.elapsed();
            cluster("kubectl delete deployment app --cascade=foreground --timeout 10m");
            time
        };
        cluster("down");
        cluster("up");
        // This one pulls the image.
        roll_out(1);
        (0..3).for_each(|_| report.add_time("Rollout of 10 nginx pods", contender, roll_out(10)));
        cluster("down");
    }
}
