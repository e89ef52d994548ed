//! The operator's side: turning a policy on, its mistakes, and what `davit doctor` says.

use super::*;
use crate::operator::DOCTOR;

#[test]
fn a_reload_turns_a_policy_on_and_off_and_without_one_no_signature_is_looked_for() {
    story(async |node| {
        front::start();
        let image = push(node, "1").await;
        require(json!({"type": "reject"}));
        operator("mkdir config.d");
        let reloads = || node::daemon_log().matches("reloaded the settings").count();
        for settings in ["image_policy = 'policy.json'", ""] {
            let before = reloads();
            write("config.d/policy.toml", settings);
            process::signal(node.daemon_pid(), Signal::HUP);
            until("the reload", async || reloads() > before).await;
            match settings {
                "" => accepts(node, &image.name).await,
                _ => refuses(node, &image.name, "it rejects every image").await,
            }
        }
        let requests = front().requests.join("\n");
        assert!(!requests.contains("sha256-") && !requests.contains("referrers"), "{requests}");
    });
}

#[test]
fn a_broken_policy_refuses_every_image_and_the_daemon_runs_on() {
    guarded_story(async |node| {
        let (image, pod) = (push(node, "1").await, node.run_pod(pod_in("default")).await);
        let open = json!({"default": [{"type": "insecureAcceptAnything"}]});
        write("policy.json", format!("\u{feff}{open:#}\n").replace('\n', "\r\n"));
        accepts(node, &image.name).await;

        let unknown = json!({"docker": {"other.test": [{"type": "notarized"}]}});
        let unknown = json!({"default": open["default"], "transports": unknown});
        for (text, words) in [
            (format!("{unknown:#}"), "unknown variant `notarized`"),
            (String::new(), "policy.json is broken"),
            (" ".repeat(2 << 20), "over the limit of 1048576 bytes"),
        ] {
            write("policy.json", text);
            refuses(node, &image.name, words).await;
            assert_untrusted(try_use(node, &pod, sleeper("a")).await, words);
        }
        operator("rm policy.json");
        node.restart().await;
        refuses(node, &image.name, "policy.json: No such file").await;
        assert_shows(&attempt(DOCTOR).1, &["FAIL  policy", "policy.json: No such file"]);
    });
}

#[test]
fn a_directory_of_rules_that_was_named_and_is_missing_refuses_every_image() {
    guarded_story(async |node| {
        let (image, check) = (push(node, "1").await, "davit config check --config config.toml");
        for dir in ["policies", "verifiers"] {
            operator(&format!("rmdir {dir}"));
            let words = format!("{dir}: No such file");
            refuses(node, &image.name, &words).await;
            assert_fails(check, 1, &words);
            operator(&format!("mkdir {dir}; {check}"));
        }
        write("policies/lax.json", "{");
        assert_fails(check, 1, "lax.json is broken");
    });
}

#[test]
fn what_cannot_be_checked_refuses_only_the_images_in_its_scope() {
    guarded_story(async |node| {
        let image = push(node, "1").await;
        let gpg = json!({"type": "signedBy", "keyType": "GPGKeys", "keyPath": "ring.gpg"});
        for (requirement, words) in [(gpg, "signedBy"), (signed_by("absent"), "absent.pub")] {
            let open = json!({"type": "insecureAcceptAnything"});
            let transports = json!({"docker": {REGISTRY: [open, requirement]}});
            write("policy.json", json!({"default": [open], "transports": transports}).to_string());
            refuses(node, &image.name, words).await;
            node.pull(BUSYBOX).await;
        }
    });
}

#[test]
fn the_doctor_explains_the_verdict_on_the_registrys_copy_and_on_the_nodes() {
    guarded_story(async |node| {
        let image = push(node, "1").await;
        sign(Format::Bundle, &key("ours", P256), &image);
        public_key("theirs", P256);
        require(signed_by("ours"));
        write("policies/strict.json", policy(signed_by("theirs")));
        let scope = format!("the scope \"{REGISTRY}\" of");
        let signer = format!("ours.pub has signed {}", image.digest);
        assert_shows(
            &attempt(&format!("{DOCTOR} {}", image.name)).1,
            &[
                "policy.json is valid",
                "strict.json is valid",
                "skip  container",
                "ok    verdict    a pull",
                &scope,
                &signer,
            ],
        );
        assert_eq!(node.image(&image.name).await, None);

        node.pull(&image.name).await;
        let (code, shown) = attempt(&format!("{DOCTOR} --namespace strict {}", image.name));
        let why = "a bundle was not made with such a key";
        let parts =
            ["FAIL  verdict    a pull", "strict.json", why, "FAIL  verdict    a container", why];
        assert_shows(&shown, &parts);
        assert_eq!(code, 1);
    });
}
