//! The OCI runtimes alone: `run` of /bin/true from one bundle, as a user would type it.

use std::time::{Duration, Instant};

use davit_tests::bundle::Bundle;
use davit_tests::image::Layer;
use davit_tests::process::on_path;

use crate::contender::Contender::{Crun, Davit, Runc};
use crate::report::Report;

pub fn measure(report: &mut Report) {
    let own = davit_tests::program("davit-runtime");
    let mut bundle = Bundle::new(on_path("runc").unwrap_or(own.clone()), Layer::busybox());
    bundle.config["process"]["args"] = serde_json::json!(["/bin/true"]);
    let paths = [(Davit, Some(own)), (Runc, on_path("runc")), (Crun, on_path("crun"))];
    let runtimes: Vec<_> =
        paths.into_iter().filter_map(|(name, path)| Some((name, path?))).collect();
    let mut run = |path: &std::path::Path| {
        bundle.runtime = path.into();
        let mut command = bundle.command(&["run", "box"]);
        let began = Instant::now();
        assert!(command.status().unwrap().success(), "{} failed", path.display());
        began.elapsed()
    };
    // In short turns, so that a busy moment of the machine falls on all alike.
    for (name, path) in runtimes.iter().cycle().take(runtimes.len() * 10) {
        run(path);
        (0..20).for_each(|_| report.add_time("`run` of /bin/true, back to back", *name, run(path)));
    }
    // The kernel takes other paths, and waits for other grace periods, once it has been idle.
    for (name, path) in runtimes.iter().cycle().take(runtimes.len() * 30) {
        std::thread::sleep(Duration::from_millis(100));
        report.add_time("`run` of /bin/true, after 100 ms idle", *name, run(path));
    }
}
