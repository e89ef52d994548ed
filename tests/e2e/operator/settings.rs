use super::*;

#[test]
fn a_reload_takes_up_what_it_can_and_names_what_needs_a_restart() {
    story(async |node| {
        let id = node.launch(&node.run_pod(pod("web")).await, sleeper("a")).await;
        drop_in(
            "log_level = 'debug'\npinned_images = ['busybox']\nopen_files_limit = 512\ncni_bin_dirs = ['/absent']",
        );
        assert_shows(&operator("davit config show"), &["await a reload", "log_level = \"info\"\n"]);
        reload(node).await;

        assert!(node.image(BUSYBOX).await.unwrap().pinned);
        assert_refused(node.try_run_pod(pod("b")).await, Code::Unknown, "/absent");
        assert_shows(
            &node::daemon_log(),
            &["only at a restart keys=[\"open_files_limit\"]", "DEBUG"],
        );
        assert_shows(
            &operator("davit config show"),
            &[
                "await a reload or restart: open_files_limit\n",
                "log_level = \"debug\"  # /",
                "config.d/50-test.toml, line 1\n",
                "open_files_limit = 1048576\n",
                "# --root\n",
            ],
        );
        assert_eq!(node.sh(&id, "echo alive").await, "alive\n");

        drop_in("");
        reload(node).await;
        assert!(!node.image(BUSYBOX).await.unwrap().pinned);
    });
}

#[test]
fn a_bad_file_leaves_the_old_settings_in_place() {
    story(async |node| {
        drop_in("pinned_images = ['busybox']");
        reload(node).await;
        let _taken = std::net::TcpListener::bind("127.0.0.1:9464").unwrap();
        for (mistake, words) in [
            ("metrics_address = '127.0.0.1:9464'", "listen for metrics"),
            ("log_levle = 'debug'", "50-test.toml, line 2: unknown key"),
        ] {
            drop_in(&format!("pinned_images = []\n{mistake}"));
            reload(node).await;
            assert_shows(&node::daemon_log(), &["ERROR cannot reload", words]);
            assert!(node.image(BUSYBOX).await.unwrap().pinned);
        }
        assert_shows(&operator("davit config show"), &["mistake", "pinned_images = [\"busybox\"]"]);
        assert_fails("davit config check --config config.toml", 1, "nearest is \"log_level\"");
    });
}

#[test]
fn what_is_shown_can_be_served_and_needs_no_daemon() {
    story(async |node| {
        operator("davit config show >shown.toml; davit config check --config shown.toml");
        let values = |command: &str| operator(&format!("{command} | sed 's/ *#.*//'"));
        assert_eq!(values("davit config show --config shown.toml"), values("cat shown.toml"));
        node.crash();
        assert_shows(&operator("davit config show"), &["no daemon answers", "\nroot = "]);
        assert_fails("davit config show --config absent.toml", 1, "absent.toml: no such file");
        node.restart().await;
    });
}

#[test]
fn every_file_reads_the_same_from_a_windows_editor() {
    story(async |node| {
        let files =
            ["config.d/50-test.toml", "certs.d/_default/hosts.toml", "net.d/10-test.conflist"];
        drop_in("# Kept on every node\npinned_images = [\n  'busybox',\n]\n");
        let texts = files.map(|name| std::fs::read_to_string(scratch().join(name)).unwrap());
        let utf16 = |text: String| text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for encode in [String::into_bytes, utf16] {
            for (name, text) in files.iter().zip(&texts) {
                let saved = encode(format!("\u{feff}{text}\n").replace('\n', "\r\n"));
                std::fs::write(scratch().join(name), saved).unwrap();
            }
            node.restart().await;
            assert!(node.image(BUSYBOX).await.unwrap().pinned);
            assert_shows(&operator("davit run --pull always busybox ip address"), &["10.88.0."]);
        }
    });
}
