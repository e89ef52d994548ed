//! Power cuts. The daemon runs in the VM, as a service, and the test outside it.

use std::process::Command;

use davit_tests::client::Client;
use davit_tests::dice::{Dice, rounds};
use davit_tests::isolation::{self, Host};
use davit_tests::registry::Registry;

use crate::lazy::valve::{self, Flow};
use crate::lazy::{self, App};
use crate::prelude::*;

const PROJECT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Stands in for the rest of a chain. It makes the lease durable, as a real network's would be.
const SLOW_PLUGIN: &str = r#"#!/bin/sh
[ "$CNI_COMMAND" = ADD ] || exit 0
sync /var/lib/cni/networks/test/* /var/lib/cni/networks/test
touch /run/adding; sleep 1000
"#;

fn vm(args: &[&str]) -> String {
    let mut command = Command::new(format!("{PROJECT}/vagrant/vm"));
    let output = command.args(args).env("VM_NAME", "power").env("VM_CPUS", "1").output().unwrap();
    assert!(output.status.success(), "{args:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn in_guest(line: &str) -> String {
    vm(&["ssh", line])
}

/// A VM with davit installed, which is discarded when this is dropped.
struct Machine(Client);

impl Machine {
    async fn install() -> Self {
        vm(&["down"]);
        vm(&["up"]);
        let programs = ["davit", "davit-shim", "davit-runtime"].map(davit_tests::program);
        programs
            .iter()
            .for_each(|path| drop(vm(&["put", "/usr/local/bin", path.to_str().unwrap()])));
        vm(&["put", "/etc/systemd/system", &format!("{PROJECT}/packaging/davit.service")]);
        let ipam = json!({"type": "host-local", "subnet": "10.88.0.0/16"});
        let plugins = json!([{"type": "bridge", "ipam": ipam}, {"type": "slow"}]);
        let network = json!({"cniVersion": "1.0.0", "name": "test", "plugins": plugins});
        in_guest(&format!(
            "mkdir -p /etc/cni/net.d /opt/cni/bin; echo '{network}' >/etc/cni/net.d/test.conflist
             echo '{SLOW_PLUGIN}' >/opt/cni/bin/slow; chmod +x /opt/cni/bin/slow
             mkdir -p /etc/davit; printf '%s = true\\n' keep_layer_blobs lazy_pulls >/etc/davit/config.toml
             ln -sf /usr/local/bin/davit /usr/bin; systemctl enable --quiet davit; sync"
        ));
        Self(Self::connect().await)
    }

    async fn connect() -> Client {
        let socket = Path::new("/run/guest.sock");
        let _ = std::fs::remove_file(socket);
        in_guest("systemctl start davit");
        vm(&["tunnel", "-R", "5000:127.0.0.1:5000"]);
        vm(&["tunnel", "-R", "5001:127.0.0.1:5001"]);
        vm(&["tunnel", "-L", &format!("{}:{}", socket.display(), node::SOCKET)]);
        Client::connect(socket).await.unwrap()
    }

    async fn cut_power(&mut self) {
        vm(&["cut"]);
        vm(&["up"]);
        self.0 = Self::connect().await;
    }

    /// Reads every file of the image from inside a container.
    async fn assert_whole(&self, sample: &Sample) {
        let script = "cat /data/*/* | sha256sum";
        let pod =
            self.0.run_pod(host_pod("reader").with(|config| config.log_directory.clear())).await;
        let id = self
            .0
            .launch(&pod, sleeper("a").with(|config| config.image = Some(image(&sample.name))))
            .await;
        assert_eq!(format!("sha256:{}", &self.0.sh(&id, script).await[..64]), sample.digest);
        self.0.delete_pod(&pod).await;
        // A save checks each blob and each layer's tar against its digest.
        in_guest(&format!("davit image save {} >/dev/null", sample.name));
        // A removal is not synced, so the next cut could bring this pod back.
        in_guest("sync");
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        vm(&["down"]);
    }
}

/// An image of several layers that no other has, with the digest of all its files in order.
struct Sample {
    name: String,
    digest: String,
}

async fn push_sample(registry: &Registry, dice: &Dice, name: &str) -> Sample {
    let (mut image, mut all) = (Image::busybox(), Vec::new());
    for depth in 0..4 {
        let mut layer = Layer::default();
        for index in 100..150 + 100 * depth {
            let content: Vec<u8> = (0..dice.roll(8192)).map(|_| dice.roll(256) as u8).collect();
            layer = layer.file(&format!("data/{depth}/{index}"), &content);
            all.extend(content);
        }
        image = image.layer(layer);
    }
    registry.push(&format!("{name}:v1"), &image).await;
    Sample { name: format!("127.0.0.1:5000/{name}:v1"), digest: davit_tests::image::digest(&all) }
}

#[test]
#[ignore = "boots a VM: make test-power"]
fn a_power_cut_leaves_every_listed_image_whole_and_no_address_taken() {
    isolation::test(Host::Private, async || {
        let (registry, dice) = (Registry::start().await, Dice::new(4));
        let mut machine = Machine::install().await;

        let pulled = push_sample(&registry, &dice, "pulled").await;
        let began = std::time::Instant::now();
        machine.0.pull(&pulled.name).await;
        let duration = began.elapsed();
        valve::start();
        let arriving = App::estargz(&lazy::base().estargz_layer(lazy::data())).await;
        assert_eq!(machine.0.pull(lazy::NAME).await, arriving.provisional_id);
        machine.cut_power().await;
        machine.assert_whole(&pulled).await;

        // Of an image that was arriving nothing counts, and one that has arrived is whole.
        assert!(machine.0.image(lazy::NAME).await.is_none());
        let sites = || {
            in_guest("find /var/lib/davit/images -maxdepth 2 | grep -E '/(lazy|trees)/' || true")
        };
        until("its files to go", async || sites().is_empty()).await;
        valve::turn(Flow::Open);
        machine.0.pull(lazy::NAME).await;
        until("its arrival", async || machine.0.image(&arriving.id).await.is_some()).await;

        for round in 0..rounds(1, 10) {
            let sample = push_sample(&registry, &dice, &format!("cut-{round}")).await;
            let (client, name) = (machine.0.clone(), sample.name.clone());
            tokio::spawn(async move { client.try_pull(&name).await });
            tokio::time::sleep(duration * dice.roll(100) as u32 / 100).await;
            machine.cut_power().await;
            in_guest(&format!("davit image verify && davit image save {} >/dev/null", lazy::NAME));
            if machine.0.image(&sample.name).await.is_none() {
                machine.0.pull(&sample.name).await;
            }
            machine.assert_whole(&sample).await;
        }

        let leases = || in_guest("find /var/lib/cni -name '10.88.*'");
        let client = machine.0.clone();
        tokio::spawn(async move { client.try_run_pod(pod("web")).await });
        until("ADD to hang", async || in_guest("ls /run").contains("adding")).await;
        assert_eq!(leases().lines().count(), 1);
        // The next daemon must not free the address before we have seen that it survived.
        in_guest("systemctl disable --quiet --no-reload davit; sync /etc/systemd/system/*.wants");
        vm(&["cut"]);
        vm(&["up"]);
        assert_eq!(leases().lines().count(), 1);
        machine.0 = Machine::connect().await;
        until("the address to be released", async || leases().is_empty()).await;
        assert!(machine.0.pods(Default::default()).await.is_empty());
        machine.assert_whole(&pulled).await;
    });
}
