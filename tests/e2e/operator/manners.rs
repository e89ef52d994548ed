//! What every command owes its user.

use super::*;

/// Each command that needs the daemon, and its exit code on failure.
const CLIENTS: [(&str, i32); 7] = [
    ("run busybox", 125),
    ("doctor", 1),
    ("trace web", 1),
    ("df", 1),
    ("image ls", 1),
    ("pod ls", 1),
    ("pod rm --force web", 1),
];

#[test]
fn every_command_has_help_with_an_example() {
    story(async |_| {
        let (mut commands, mut seen) = (vec![String::from("davit")], 0);
        while let Some(command) = commands.pop() {
            let help = operator(&format!("{command} --help"));
            assert_shows(&help, &["Usage:", "Example", &command]);
            assert_fails(&format!("{command} --nonsense"), 2, "--help");
            let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
            let names = listed.map_while(|line| line.split_whitespace().next());
            commands.extend(
                names.filter(|name| *name != "help").map(|name| format!("{command} {name}")),
            );
            seen += 1;
        }
        assert_fails("davit serve --socket /run/other.sock --root root", 2, "--listen");
        assert!(seen >= 19, "only {seen} commands");
    });
}

#[test]
fn a_missing_daemon_or_a_missing_sudo_gets_a_plain_message() {
    story(async |node| {
        // The checkout may be closed to other users.
        operator("cp $(command -v davit) /run/program");
        for (command, code) in CLIENTS.into_iter().chain([("serve", 1)]) {
            let line = format!(
                "setpriv --reuid 65534 --regid 65534 --clear-groups /run/program {command}"
            );
            assert_fails(&line, code, "try sudo\n");
        }
        node.crash();
        for (command, code) in CLIENTS {
            let flags = if command == "doctor" { "--config config.toml" } else { "" };
            assert_fails(
                &format!("davit {command} {flags}"),
                code,
                "no daemon answers at /run/davit/davit.sock",
            );
        }
        node.restart().await;
    });
}

#[test]
fn text_from_a_pod_stays_text_on_the_terminal() {
    story(async |node| {
        let pod = node.run_pod(hostile_pod()).await;
        node.launch(&pod, sleeper(HOSTILE).with(|config| config.log_path.clear())).await;
        for command in
            ["pod ls", "df", "df --json", &format!("trace {pod}"), &format!("trace --json {pod}")]
        {
            assert_inert(&operator(&format!("davit {command}")));
        }
        node.registry.push("library/app:1", &Image::busybox().with("User", json!(HOSTILE))).await;
        assert_inert(&attempt("davit run app:1 true").1);
        assert_inert(&node::daemon_log());
    });
}
