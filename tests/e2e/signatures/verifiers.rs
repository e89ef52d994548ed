//! containerd's verifier programs.

use davit_tests::image::digest;

use super::*;

fn install(name: &str, script: &str) {
    let script = format!("#!/bin/sh\ncd {}\n{script}\n", scratch().display());
    let path = scratch().join("verifiers").join(name);
    davit_linux::file::replace(&path, script.as_bytes(), 0o755).unwrap();
}

#[test]
fn verifiers_run_in_order_with_containerds_arguments_until_one_refuses() {
    guarded_story(async |node| {
        let image = push(node, "1").await;
        let index = node.registry.push_index("app:1", &image.image).await;
        install(
            "20-second",
            "echo second >>calls; echo noise >&2; echo ' not on Fridays '; exit 3",
        );
        install("10-first", "echo \"$*\" >>calls; cat >descriptor");
        install("30-third", "echo third >>calls");
        refuses(node, &image.name, "20-second refuses it (exit status: 3): not on Fridays").await;

        let media_type = "application/vnd.oci.descriptor.v1+json";
        let call = format!("-name {} -digest {index} -stdin-media-type {media_type}", image.name);
        assert_eq!(operator("cat calls; rm calls"), format!("{call}\nsecond\n"));
        let descriptor: Value = serde_json::from_str(&operator("cat descriptor")).unwrap();
        assert_eq!(descriptor, image.image.index().descriptor());
        let layer = digest(&image.image.layers.last().unwrap().bytes);
        assert!(!front().requests.iter().any(|one| one.ends_with(&layer)));

        operator("rm verifiers/20-second");
        node.pull(&image.name).await;
        assert_eq!(operator("cat calls"), format!("{call}\nthird\n"));
        install("20-second", "exit 1");
        let pod = node.run_pod(pod_in("default")).await;
        assert_untrusted(try_use(node, &pod, rooted_in(&image)).await, "20-second refuses it");
    });
}

#[test]
fn a_verifier_that_gives_no_clear_answer_refuses_the_image() {
    guarded_story(async |node| {
        let image = push(node, "1").await;
        for (script, words) in [
            ("kill -9 $$", "SIGKILL"),
            ("yes", "over the limit of 1048576 bytes"),
            ("yes no | head -c 100000; exit 1", "no no n..."),
        ] {
            install("check", script);
            refuses(node, &image.name, words).await;
        }
        operator("chmod -x verifiers/check");
        refuses(node, &image.name, "check failed: Permission denied").await;

        // The story fails if the child outlives it.
        install("check", "sleep 1000 & wait");
        node.settings += "\nimage_verifier_timeout_ms = 200";
        node.restart().await;
        refuses(node, &image.name, "gave no answer in 200ms").await;
    });
}

#[test]
fn only_ten_verifiers_are_run_and_the_doctor_says_so() {
    guarded_story(async |node| {
        (10..20).for_each(|number| install(&number.to_string(), "echo >>calls"));
        install("20", "exit 1");
        accepts(node, &push(node, "1").await.name).await;
        assert_eq!(operator("wc -l <calls"), "10\n");
        let words = "only 10 verifiers are run, so not";
        assert_shows(&node::daemon_log(), &["WARN", words, "verifiers/20"]);
        assert_shows(&attempt(crate::operator::DOCTOR).1, &["FAIL  policy", words]);
    });
}
