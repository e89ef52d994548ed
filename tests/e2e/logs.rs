use davit_tests::client::read_log;

use crate::prelude::*;

fn numbered(lines: usize) -> Vec<u8> {
    (0..lines).flat_map(|line| format!("{line:099}\n").into_bytes()).collect()
}

#[test]
pub fn records_have_the_format_that_the_kubelet_reads() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let script = r"printf 'a\377\n\n'; head -c 20000 /dev/zero | tr '\0' x; echo; printf tail; echo err >&2";
        let status = node.exit_of(&node.launch(&pod, container("app", script)).await).await;
        assert_eq!(Path::new(&status.log_path), scratch().join("logs/web/app.log"));
        let log = std::fs::read(&status.log_path).unwrap();
        let (times, records): (Vec<_>, Vec<_>) =
            log.split_inclusive(|byte| *byte == b'\n').map(|line| line.split_at(31)).unzip();
        let logged: i64 = shell(&format!("date -d {} +%s%N", String::from_utf8_lossy(times[0])))
            .trim()
            .parse()
            .unwrap();
        assert!(logged >= status.started_at && logged <= davit_linux::clock::now());
        let (stderr, stdout): (Vec<&[u8]>, Vec<&[u8]>) =
            records.iter().partition(|record| record.starts_with(b"stderr"));
        let long = |tag, length| format!("stdout {tag} {}\n", "x".repeat(length)).into_bytes();
        assert_eq!(
            stdout,
            [
                &b"stdout F a\xff\n"[..],
                b"stdout F \n",
                &long('P', 16384),
                &long('F', 3616),
                b"stdout P tail\n"
            ]
        );
        assert_eq!(stderr, [b"stderr F err\n"]);
    });
}

#[test]
pub fn all_output_is_in_the_log_when_the_exit_shows_even_across_rotations() {
    story(async |node| {
        let name = node.provide("probe", &Image::busybox().layer(Layer::default().probe())).await;
        let pod = node.run_pod(host_pod("web")).await;
        let script = "until [ -e /go ]; do sleep 0.01; done; probe lines 200000";
        let id = node
            .launch(&pod, container("app", script).with(|config| config.image = Some(image(&name))))
            .await;
        let path = scratch().join("logs/web/app.log");
        let reopen = async || {
            node.runtime()
                .reopen_container_log(cri::ReopenContainerLogRequest { container_id: id.clone() })
                .await
        };
        let mut files = Vec::new();
        loop {
            files.push(path.with_extension(files.len().to_string()));
            std::fs::rename(&path, files.last().unwrap()).unwrap();
            if reopen().await.is_err() {
                break;
            }
            assert!(path.exists());
            if files.len() == 1 {
                // The container may end before this does, and kill it.
                node.try_exec(&id, &["touch", "/go"], 0).await.unwrap();
            }
        }
        node.exit_of(&id).await;
        assert!(!path.exists(), "a reopen that failed made the file");
        assert!(files.iter().flat_map(|file| read_log(file)).eq(numbered(200_000)));
    });
}

#[test]
fn any_user_can_reopen_its_own_streams() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let config = container("app", "echo logged >/dev/stderr; exec sleep 1000")
            .with(|config| config.security().run_as_user = id(101));
        let id = node.launch(&pod, config).await;
        node.wait_for_log(&id, "logged").await;
        assert_eq!(node.sh(&id, "echo shown >/dev/stdout").await, "shown\n");
    });
}

#[test]
fn a_full_log_disk_loses_whole_records_and_stops_nothing() {
    story(async |node| {
        let dir = scratch().join("logs/web");
        shell(&format!("mkdir -p {0}; mount -t tmpfs -o size=64k logs {0}", dir.display()));
        let pod = node.run_pod(host_pod("web")).await;
        let id = node
            .launch(
                &pod,
                container(
                    "app",
                    "seq 100000; touch /full; until [ -e /go ]; do sleep 0.01; done; echo after",
                ),
            )
            .await;
        node.sh(&id, "until [ -e /full ]; do sleep 0.01; done").await;
        until("the count", async || node.details(&id).await["droppedLogBytes"].as_u64() > Some(0))
            .await;
        shell(&format!("mount -o remount,size=16m {}", dir.display()));
        node.try_exec(&id, &["touch", "/go"], 0).await.unwrap();
        assert_eq!(node.exit_of(&id).await.exit_code, 0);
        let log = node.log(&id).await;
        assert!(log.starts_with("1\n2\n") && log.ends_with("\nafter\n"));
        assert!(node.details(&id).await["droppedLogBytes"].as_u64() > Some(1 << 20));
        shell(&format!("umount {}", dir.display()));
    });
}

#[test]
fn without_a_log_path_output_is_drained() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let id = node
            .launch(
                &pod,
                container("app", "head -c 1000000 /dev/zero")
                    .with(|config| config.log_path.clear()),
            )
            .await;
        let status = node.exit_of(&id).await;
        assert_eq!((status.exit_code, &*status.log_path), (0, ""));
    });
}
