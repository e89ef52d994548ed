mod detached;
mod flags;

use std::io::Write;

use super::*;

async fn assert_no_pods(node: &Node) {
    assert_eq!(node.pods(Default::default()).await, []);
}

#[test]
fn it_pulls_runs_passes_the_exit_code_on_and_cleans_up() {
    story(async |node| {
        let app = Image::busybox()
            .layer(Layer::default().file("own", ""))
            .with("Cmd", json!(["echo", "default"]));
        node.registry.push("library/app:1", &app).await;
        assert_shows(&operator("davit run --rm app:1"), &["Pulling app:1", " done (", "default\n"]);
        assert_eq!(operator("davit run app:1 echo -n --help -e"), "--help -e");
        let line = "davit run app:1 sh -c 'echo out; echo err >&2; exit 7' >out 2>err";
        assert_eq!((attempt(line).0, operator("cat out err")), (7, "out\nerr\n".into()));

        assert_fails(
            "davit run app:1 absent",
            127,
            "davit: exec: \"absent\": executable file not found",
        );
        assert_fails("davit run app:1 /etc/passwd", 126, "permission denied");
        assert_fails("davit run absent", 125, "cannot pull");
        assert_fails("davit run --pull never absent", 125, "no image");
        assert_fails("davit run -u nobody-at-all app:1", 125, "nobody-at-all");
        assert_no_pods(node).await;
    });
}

#[test]
fn bytes_pass_untouched_both_ways_and_wait_for_a_slow_reader() {
    story(async |node| {
        operator(
            "head -c 40M /dev/urandom >in; davit run -i busybox cat <in | (sleep 1; cmp - in)",
        );
        assert_eq!(operator("echo ignored | davit run busybox cat"), "");
        assert_eq!(operator("davit run busybox yes | head -n 1"), "y\n");
        assert_no_pods(node).await;
    });
}

#[test]
fn variables_volumes_and_users_read_as_in_docker() {
    story(async |_| {
        operator("mkdir data; echo kept >data/file");
        let variables = "HERE=own davit run -e A=b=c -e HERE -e UNSET -e EMPTY= busybox";
        assert_eq!(
            operator(&format!("{variables} sh -c 'echo $A $HERE ${{UNSET-no}} ${{EMPTY-no}}.'")),
            "b=c own no .\n"
        );
        operator("davit run -v ./data:/data -w /data busybox cp file copy");
        assert_eq!(operator("cat data/copy"), "kept\n");
        assert_fails("davit run -v $PWD/data:/data:ro busybox rm /data/file", 1, "Read-only");
        assert_eq!(operator("davit run -u app:7 --entrypoint id busybox -g"), "7\n");
        assert_fails("davit run -v data:/data busybox", 125, "./data");
        assert_fails("davit run -v ./data:/data:rx busybox", 125, "ro, rw or Z");
    });
}

#[test]
fn the_container_is_confined_as_a_kubelets_would_be() {
    story(async |_| {
        let script = "echo $$; grep Seccomp: /proc/1/status; wc -c </proc/keys; grep ' /proc/sys ' /proc/mounts";
        let shown =
            operator(&format!("davit run busybox sh -c \"{}\"", script.replace('$', "\\$")));
        assert_shows(&shown, &["1\nSeccomp:\t2\n0\n", " ro,"]);
    });
}

#[test]
fn a_published_port_is_reached_and_the_hosts_network_needs_no_plugin() {
    story(async |node| {
        assert_fails("davit run -p 8080:80 busybox true", 125, "portmap");
        let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
        node::set_network(&json!([node::bridge(), portmap]));
        let mut server =
            in_background("server", "davit run -p 8080:80 busybox nc -lp 80 -e echo hello");
        until("the port", async || attempt("busybox nc 127.0.0.1 8080").1 == "hello\n").await;
        assert!(server.0.wait().unwrap().success());

        operator("rm net.d/*");
        assert_fails("davit run busybox true", 125, "--network host");
        let namespace = "readlink /proc/self/ns/net";
        assert_eq!(
            operator(&format!("davit run --network host busybox {namespace}")),
            operator(namespace)
        );
        assert_no_pods(node).await;
    });
}

#[test]
fn ctrl_c_stops_the_container_and_removes_the_pod() {
    story(async |node| {
        let script = "trap \"echo goodbye; exit\" TERM; echo ready; while :; do sleep 0.1; done";
        let mut polite =
            in_background("out", &format!("davit run --stop-timeout 100 busybox sh -c '{script}'"));
        shown("out", "ready").await;
        process::signal(polite.pid(), Signal::INT);
        assert_eq!(polite.0.wait().unwrap().code(), Some(130));
        assert_eq!(operator("cat out"), "ready\ngoodbye\n");

        let deaf = script.replace("; exit", "");
        let mut deaf =
            in_background("out", &format!("davit run --stop-timeout 9999 busybox sh -c '{deaf}'"));
        shown("out", "ready").await;
        process::signal(deaf.pid(), Signal::TERM);
        shown("out", "goodbye").await;
        process::signal(deaf.pid(), Signal::INT);
        assert_eq!(deaf.0.wait().unwrap().code(), Some(143));
        assert_no_pods(node).await;
    });
}

#[test]
fn ctrl_c_while_the_network_is_set_up_or_the_image_pulled_leaves_nothing() {
    story(async |node| {
        let slow = "[ $CNI_COMMAND != ADD ] || { echo adding >plugin; until [ -e go ]; do sleep 0.01; done; }";
        node::set_network(&json!([node::script_plugin("slow", slow)]));
        let mut run = in_background("out", "davit run busybox sleep 1000");
        shown("plugin", "adding").await;
        process::signal(run.pid(), Signal::INT);
        operator("touch go");
        assert_eq!(run.0.wait().unwrap().code(), Some(130));

        let _silent = std::net::TcpListener::bind("127.0.0.1:5001").unwrap();
        operator("echo 'server = \"http://127.0.0.1:5001\"' >certs.d/_default/hosts.toml");
        let mut run = in_background("out", "davit run app");
        shown("out", "Pulling").await;
        process::signal(run.pid(), Signal::INT);
        assert_eq!(run.0.wait().unwrap().code(), Some(130));
        assert_no_pods(node).await;
    });
}

#[test]
fn a_restart_of_the_daemon_ends_the_run_and_leaves_no_pod() {
    story(async |node| {
        let mut run = in_background("out", "davit run busybox sh -c 'echo ready; sleep 1000'");
        shown("out", "ready").await;
        node.restart().await;
        assert_eq!(run.0.wait().unwrap().code(), Some(125));
        shown("out", "connection to the container was lost").await;
        assert_no_pods(node).await;
    });
}

#[test]
fn a_terminal_gets_the_first_prompt_its_size_and_ctrl_c_and_is_restored() {
    story(async |_| {
        let session = "stty cols 91 rows 17; stty -g >before; davit run -it -e PS1=prompt: busybox sh; echo code $?; stty -g | cmp - before";
        let mut terminal = in_background("screen", &format!("script -qfec '{session}' /dev/null"));
        let mut keys = terminal.0.stdin.take().unwrap();
        for (awaited, typed) in [
            ("prompt:", "stty size; sh -c 'echo asle\"\"ep; exec sleep 1000'\n"),
            ("17 91\r\nasleep", "\u{3}"),
            ("^C", "exit 5\n"),
            ("code 5", ""),
        ] {
            shown("screen", awaited).await;
            keys.write_all(typed.as_bytes()).unwrap();
        }
        assert!(terminal.0.wait().unwrap().success());
        assert_fails("echo | davit run -it busybox sh", 125, "needs a terminal");
    });
}
