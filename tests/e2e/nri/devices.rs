//! Device nodes, network cards and cache classes, from a plugin and from a CDI file.

use super::*;

fn asking(name: &str, script: &str, wishes: Value) -> cri::ContainerConfig {
    adjusted(container(name, script), json!({"10-a": wishes}))
}

/// A container for which the kubelet names the CDI device `vendor.test/card=NAME`.
fn with_card(name: &str, script: &str) -> cri::ContainerConfig {
    let device = cri::CdiDevice { name: format!("vendor.test/card={name}") };
    container(name, script).with(|config| config.cdi_devices = vec![device])
}

#[test]
fn a_plugin_gives_a_user_devices_that_it_may_open() {
    story(async |node| {
        let (_plugin, pod) = (join("10-a").await, node.run_pod(host_pod("web")).await);
        let touch = json!({"hookName": "createContainer", "path": "/bin/touch", "args": ["touch", "hooked"]});
        let card =
            json!({"path": "/dev/card", "type": "c", "major": 4000, "minor": 2, "fileMode": 0o600});
        specify("a", json!({"deviceNodes": [card], "hooks": [touch]}));
        let own = json!({"path": "/dev/own", "type": "c", "major": 4000, "minor": 1, "fileMode": 0o640, "uid": 1000, "gid": 44});
        // No driver has these numbers: the kernel says so only to those who may open them.
        let script = "stat -c '%a %u:%g %T' /dev/own /dev/card; ls /hooked; cat /dev/own /dev/card 2>&1 | grep -c 'No such device'";
        let config = asking("a", script, json!({"devices": [own], "cdi": ["vendor.test/card=a"]}))
            .with(|config| {
                (config.security().run_as_user, config.security().run_as_group) =
                    (id(1000), id(2000))
            });
        assert_eq!(node.output(&pod, config).await, "640 1000:44 1\n600 1000:2000 2\n/hooked\n2\n");
    });
}

#[test]
fn a_network_card_moves_into_the_pod_with_its_address() {
    story(async |node| {
        let (_plugin, pod) = (join("10-a").await, node.run_pod(pod("web")).await);
        shell(
            "ip link add card0 type veth peer card1
            ip address add 192.0.2.1/32 dev card0; ip address add 192.0.2.2/32 dev card1",
        );
        let show = |name| {
            format!(
                "ip -o -4 address show {name} | grep -o '192[0-9.]*'; ip link show {name} | grep -ow UP | uniq"
            )
        };
        let wishes = json!({"netDevices": {"card0": {"name": "fast0"}}});
        assert_eq!(
            node.output(&pod, asking("a", &show("fast0"), wishes.clone())).await,
            "192.0.2.1\nUP\n"
        );

        let host = node.run_pod(host_pod("host")).await;
        specify("b", json!({"netDevices": [{"hostInterfaceName": "card1", "name": "fast1"}]}));
        let refusal =
            async { node.try_start(&node.try_create(&host, with_card("b", "true")).await?).await };
        assert_names(refusal.await, &["network"]);
        assert_eq!(node.output(&pod, with_card("b", &show("fast1"))).await, "192.0.2.2\nUP\n");
        assert_eq!(shell("ip -o link | grep -cE 'card|fast' || true"), "0\n");
    });
}

/// A story on a host with an empty directory where resctrl belongs. Not every kernel has that
/// directory, and sysfs takes no new one.
fn rdt_story(body: impl AsyncFnOnce(&mut Node)) {
    story(async |node| {
        node.crash();
        shell(
            "cd $SCRATCH; mkdir -p fs/cgroup fs/resctrl; mount --bind /sys/fs/cgroup fs/cgroup
            mount --make-private /sys; mount --rbind fs /sys/fs; mount --make-rprivate /sys/fs
            umount fs/cgroup",
        );
        node.restart().await;
        body(node).await;
        node.delete_all_pods().await;
        shell("umount --lazy /sys/fs");
    });
}

#[test]
fn rdt_is_refused_by_name_on_a_host_without_resctrl() {
    rdt_story(async |node| {
        let (_plugin, pod) = (join("10-a").await, node.run_pod(host_pod("web")).await);
        for wishes in
            [json!({"intelRdt": {"closID": "gold"}}), json!({"resources": {"rdtClass": "gold"}})]
        {
            assert_names(
                node.try_create(&pod, asking("a", "true", wishes)).await,
                &["10-a", "resctrl"],
            );
        }
        specify("a", json!({"intelRdt": {"closID": "gold"}}));
        assert_names(node.try_create(&pod, with_card("a", "true")).await, &["resctrl"]);
    });
}

/// No test machine has RDT. Plain directories show what is written where, and no more.
#[test]
fn a_container_joins_the_rdt_class_that_a_plugin_or_a_cdi_device_names() {
    rdt_story(async |node| {
        let resctrl = |line: &str| shell(&format!("cd /sys/fs/resctrl; {line}"));
        resctrl("mkdir info mon_groups gold; touch schemata gold/schemata");
        let (_plugin, pod) = (join("10-a").await, node.run_pod(host_pod("web")).await);
        let stay = "exec sleep 1000000";
        specify("a", json!({"intelRdt": {"closID": "bronze", "schemata": ["MB:0=20"]}}));
        let silver = json!({"intelRdt": {"closID": "silver", "schemata": ["L3:0=f", "MB:0=50"]}});
        for (config, class, schemata) in [
            (asking("gold", stay, json!({"resources": {"rdtClass": "gold"}})), "gold", ""),
            (asking("silver", stay, silver), "silver", "L3:0=f\nMB:0=50\n"),
            (with_card("a", stay), "bronze", "MB:0=20\n"),
        ] {
            let pid = node.pid(&node.launch(&pod, config).await).await;
            assert_eq!(
                resctrl(&format!("cat {class}/tasks {class}/schemata")),
                format!("{pid}\n{schemata}")
            );
        }
    });
}
