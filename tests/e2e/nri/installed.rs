//! Plugins that the daemon starts itself.

use davit_tests::nri::{CONFIG_DIR, PLUGIN_DIR};
use davit_tests::operator::assert_shows;

use super::*;

fn program() -> String {
    davit_tests::nri::program().display().to_string()
}

pub fn install(path: &str) {
    shell(&format!("install -D {} {path}", program()));
}

fn write(dir: &str, name: &str, content: &str, mode: u32) {
    std::fs::create_dir_all(dir).unwrap();
    davit_linux::file::replace(&Path::new(dir).join(name), content.as_bytes(), mode).unwrap();
}

pub fn pid_of(name: &str) -> Option<i32> {
    process::all().into_iter().find(|process| process.name == name).map(|process| process.pid)
}

/// The plugins' processes would count as left behind.
pub async fn uninstall(node: &mut Node) {
    shell(&format!("rm {PLUGIN_DIR}/*"));
    node.restart().await;
}

#[test]
fn they_get_their_names_and_configurations_and_end_with_the_daemon() {
    story(async |node| {
        install(&format!("{PLUGIN_DIR}/10-first"));
        shell(&format!("ln -s {} {PLUGIN_DIR}/90-last", program()));
        write(CONFIG_DIR, "10-first.conf", r#"{"env": ["FIRST=own", "WHO=first"]}"#, 0o600);
        write(CONFIG_DIR, "first.conf", r#"{"env": ["FIRST=shared"]}"#, 0o600);
        write(CONFIG_DIR, "last.conf", r#"{"env": ["-WHO", "WHO=last"]}"#, 0o600);
        node.restart().await;
        let pod = node.run_pod(host_pod("web")).await;
        let between = join("50-between").await;
        assert_eq!(node.output(&pod, container("a", "echo $FIRST $WHO")).await, "own last\n");
        assert!(
            between.heard("CreateContainer").await.container().env.contains(&"WHO=first".into())
        );

        let pids = ["10-first", "90-last"].map(|name| pid_of(name).unwrap());
        assert_eq!(
            shell(&format!(
                r"cd /proc/{}; tr '\0' '\n' <environ | sort; readlink fd/1 fd/2",
                pids[0]
            )),
            "NRI_PLUGIN_IDX=10\nNRI_PLUGIN_NAME=first\nNRI_PLUGIN_SOCKET=3\n/dev/null\n/dev/null\n"
        );
        assert_shows(&diagnosis(), &["ok", "10-first", "50-between", "90-last"]);

        // Frozen, they cannot leave of their own accord.
        pids.iter().for_each(|pid| process::signal(*pid, Signal::STOP));
        process::signal(node.daemon_pid(), Signal::TERM);
        until("their end", async || pids.iter().all(|pid| process::find(*pid).is_none())).await;
        uninstall(node).await;
    });
}

#[test]
fn a_new_pod_waits_until_they_have_joined() {
    story(async |node| {
        let dir = scratch().display().to_string();
        shell("mkfifo $SCRATCH/gate");
        let script = format!("#!/bin/sh\nread word <{dir}/gate\nexec {}\n", program());
        write(PLUGIN_DIR, "10-slow", &script, 0o755);
        write(CONFIG_DIR, "slow.conf", r#"{"env": ["SLOW=here"]}"#, 0o600);
        node.restart().await;
        let run = async {
            node.output(&node.run_pod(host_pod("web")).await, container("a", "echo $SLOW")).await
        };
        let release = async {
            let has_begun = || davit_tests::operator::attempt("davit trace web").0 == 0;
            until("the pod's start", async || has_begun()).await;
            assert_eq!(node.pods(Default::default()).await, []);
            shell("echo go >$SCRATCH/gate");
        };
        assert_eq!(tokio::join!(run, release).0, "here\n");
        uninstall(node).await;
    });
}

#[test]
fn one_that_is_dropped_is_killed_and_those_that_cannot_run_are_named() {
    impatient_story(async |node| {
        install(&format!("{PLUGIN_DIR}/10-good"));
        install(&format!("{PLUGIN_DIR}/misnamed"));
        install(&format!("{PLUGIN_DIR}/50-wordy"));
        write(CONFIG_DIR, "wordy.conf", &format!("{{}}{}", " ".repeat(1 << 20)), 0o600);
        write(PLUGIN_DIR, "20-module", "\0asm\u{1}\0\0\0", 0o755);
        write(PLUGIN_DIR, "30-broken", "#!/absent\n", 0o755);
        write(PLUGIN_DIR, "40-brief", "#!/bin/sh\nexit 1\n", 0o755);
        write(CONFIG_DIR, "good.conf", r#"{"env": ["GOOD=here"]}"#, 0o600);
        node.restart().await;
        let pod = node.run_pod(host_pod("web")).await;
        assert_eq!(node.output(&pod, container("a", "echo $GOOD")).await, "here\n");
        assert_eq!(["misnamed", "50-wordy"].map(pid_of), [None; 2]);
        let report = diagnosis();
        for words in [
            &["misnamed"][..],
            &["20-module", "WebAssembly"],
            &["30-broken"],
            &["40-brief"],
            &["50-wordy"],
        ] {
            logged(words).await;
            assert!(words.iter().all(|word| report.contains(word)), "no {words:?} in {report}");
        }

        process::signal(pid_of("10-good").unwrap(), Signal::STOP);
        assert_eq!(node.output(&pod, container("a", "echo $GOOD")).await, "\n");
        until("the kill", async || pid_of("10-good").is_none()).await;
        assert_eq!(node.output(&pod, container("a", "echo $GOOD")).await, "\n");

        node.settings = settings(SOCKET).replace(PLUGIN_DIR, "none");
        node.restart().await;
        assert_eq!(node.output(&pod, container("a", "echo $GOOD")).await, "\n");
    });
}
