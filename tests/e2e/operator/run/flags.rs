//! The flags that shape the container. Its limits are tested in the VM.

use super::*;

#[test]
fn a_file_of_variables_reads_as_in_docker_whatever_saved_it() {
    story(async |_| {
        let text = "\u{feff}A=\"b\" c#=é \r\n\r\n  # note\r\n  HERE\r\nUNSET\r\nB=file\r\nC=file";
        let wide: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in [text.as_bytes(), &wide] {
            std::fs::write(scratch().join("env"), saved).unwrap();
            let run =
                "echo C=later | HERE=own davit run -e B=flag --env-file env --env-file /dev/stdin";
            let shown =
                operator(&format!("{run} busybox sh -c 'echo \"$A|$HERE|${{UNSET-no}}|$B|$C\"'"));
            assert_eq!(shown, "\"b\" c#=é |own|no|flag|later\n");
        }
        for (line, words) in
            [("export A=secret", "space"), ("=secret", "KEY"), ("A=\\351secret", "UTF-8")]
        {
            let (code, shown) =
                attempt(&format!("printf '\\n{line}' >env; davit run --env-file env busybox"));
            assert!(code == 125 && !shown.contains("secret"), "{shown}");
            assert_shows(&shown, &["--env-file env: line 2: ", words]);
        }
        assert_fails("davit run --env-file absent busybox", 125, "absent: no such file");
    });
}

#[test]
fn the_container_finds_its_own_name_and_its_group() {
    story(async |node| {
        let own = "sh -c 'ip -o addr show eth0 | grep -c \" $(hostname -i)/\"; hostname'";
        let shown = operator(&format!("davit run busybox {own}"));
        assert!(shown.starts_with("1\nrun-"), "a random name must never be a number: {shown}");
        assert_eq!(operator(&format!("davit run --hostname a.test busybox {own}")), "1\na.test\n");
        assert_fails("davit run --hostname 'a b' busybox", 125, "--hostname a b");
        assert_fails("davit run --hostname a --network host busybox", 125, "--network host");

        let accounts = Layer::default()
            .file("etc/passwd", "nobody:x:65534:1::/:/bin/sh\n")
            .file("etc/group", "nogroup:x:65533:\n");
        let image = node.provide("accounts", &Image::busybox().layer(accounts)).await;
        for (user, ids) in
            [("nobody:nogroup", "65534\n65533\n"), ("5:nogroup", "5\n65533\n"), ("5:6", "5\n6\n")]
        {
            assert_eq!(operator(&format!("davit run -u {user} {image} sh -c 'id -u; id -g'")), ids);
        }
        assert_fails(&format!("davit run -u nobody:absent {image}"), 125, "no group \"absent\"");
    });
}

#[test]
fn capabilities_are_added_and_dropped_and_privilege_lifts_all() {
    story(async |_| {
        let effective = |status: String| {
            let line = status.lines().find_map(|line| line.strip_prefix("CapEff:\t"));
            u64::from_str_radix(line.unwrap(), 16).unwrap()
        };
        let with =
            |flags| effective(operator(&format!("davit run {flags} busybox cat /proc/1/status")));
        let (usual, all) = (with(""), effective(operator("cat /proc/self/status")));
        let (chown, net_admin) = (1, 1 << 12);
        assert_eq!(with("--cap-add net_admin --cap-drop CAP_CHOWN"), usual + net_admin - chown);
        assert_eq!(with("--cap-drop all --cap-drop chown --cap-add chown"), chown);
        assert_eq!(
            (with("--cap-add ALL --cap-drop chown"), with("--privileged")),
            (all - chown, all)
        );
        assert_fails("davit run --cap-add NET_ADMN busybox", 125, "NET_ADMN: there is no such");
        let script = "grep Seccomp: /proc/1/status; grep -c ' /proc/sys ' /proc/mounts; true";
        let shown = operator(&format!("davit run --privileged busybox sh -c \"{script}\""));
        assert_eq!(shown, operator("grep Seccomp: /proc/self/status") + "0\n");
    });
}

#[test]
fn a_read_only_root_can_have_directories_in_memory() {
    story(async |_| {
        let run = "davit run --read-only --tmpfs /a --tmpfs /b/c:size=1m,exec,mode=700 busybox";
        assert_fails(&format!("{run} touch /file"), 1, "Read-only");
        let shown =
            operator(&format!("{run} sh -c 'touch /a/file && grep \" /[ab]\" /proc/mounts'"));
        assert_shows(
            &shown,
            &[
                "/a tmpfs rw,nosuid,nodev,noexec",
                "/b/c tmpfs rw,nosuid,nodev,rel",
                "size=1024k,mode=700",
            ],
        );
        for (flags, words) in [
            ("--tmpfs a", "must start with /"),
            ("--tmpfs /a:bind", "\"bind\" is not among"),
            ("--tmpfs /a -v .:/a/", "mount something at /a"),
        ] {
            assert_fails(&format!("davit run {flags} busybox"), 125, words);
        }
    });
}

#[test]
fn a_device_is_given_by_its_path_or_its_cdi_name() {
    story(async |_| {
        // The container may open the usual devices whatever it is given, and this is not one.
        operator("mknod zero c 1 5; mknod other c 1 11; mkdir cdi");
        let run = "davit run --device ./zero:/dev/a --device $PWD/other:/dev/b:m busybox";
        assert_eq!(operator(&format!("{run} sh -c 'head -c 3 /dev/a | wc -c'")), "3\n");
        assert_fails(&format!("{run} sh -c ': </dev/b'"), 1, "not permitted");
        assert_fails("davit run --device /etc/passwd busybox", 125, "not a device");
        assert_fails("davit run --device gpu busybox", 125, "or a CDI name");

        let edits = json!({"env": ["CARD=0"], "deviceNodes": [{"path": "/dev/card", "hostPath": "/dev/zero"}]});
        let devices = json!([{"name": "0:1", "containerEdits": edits}]);
        let file = json!({"cdiVersion": "0.6.0", "kind": "vendor.test/gpu", "devices": devices});
        std::fs::write(scratch().join("cdi/gpu.json"), file.to_string()).unwrap();
        let run = "davit run --device vendor.test/gpu=0:1 busybox";
        assert_eq!(operator(&format!("{run} sh -c 'echo $CARD; ls /dev/card'")), "0\n/dev/card\n");
        assert_fails("davit run --device vendor.test/gpu=9 busybox", 125, "vendor.test/gpu=9");
    });
}

#[test]
fn a_handler_is_tried_by_its_name() {
    story(async |node| {
        let script =
            format!("#!/bin/sh\necho \"$@\" >>{:?}\nexec runc \"$@\"\n", scratch().join("calls"));
        davit_linux::file::replace(&scratch().join("wrapper"), script.as_bytes(), 0o755).unwrap();
        node.settings = format!("handlers.wrapped = {:?}", scratch().join("wrapper"));
        node.restart().await;
        let run = "davit run --runtime wrapped --tmpfs /a:exec busybox grep -c '/a tmpfs rw,nosuid,nodev,rel' /proc/mounts";
        assert_eq!(operator(run), "1\n");
        assert_shows(&operator("cat calls"), &[" create ", " start "]);
        assert_fails("davit run --runtime absent busybox", 125, "\"absent\"");
    });
}
