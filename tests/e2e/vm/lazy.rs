//! Lazy pulls on the oldest kernel that has them, under systemd, and on a disk that fills.

use davit_tests::isolation::Host;

use crate::lazy::valve::{Flow, turn};
use crate::lazy::{App, assert_reads, base, data, helper, lazy_story_with, waiting_read};
use crate::prelude::*;

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn an_arriving_image_outwaits_a_full_disk_and_its_helpers_have_scopes() {
    lazy_story_with(Host::Systemd, "", async |node| {
        let (disk, usual) = (scratch().join("disk"), node.root.clone());
        shell(&format!(
            "cd {}; mkdir disk; truncate -s 48M disk.img; mkfs.ext4 -q -m0 disk.img; mount -o loop disk.img disk",
            scratch().display()
        ));
        node.root = disk.join("root");
        node.restart().await;
        let app = App::estargz(&base().estargz_layer(data())).await;
        let id = app.run(node).await;
        for role in ["gate", "fetcher"] {
            let cgroup = || davit_linux::cgroup::name_of(helper(role).unwrap()).unwrap();
            until("its scope", async || {
                cgroup().to_string_lossy().starts_with("/system.slice/davit-lazy-")
            })
            .await;
        }
        let reader = waiting_read(node, &id, 'a').await;

        // The reserve does for the file, but once that has been eaten into, not for the layers.
        let fill = format!("cat /dev/zero >>{}/filler 2>/dev/null || true", disk.display());
        shell(&format!(
            "{fill}; truncate -s 1500K {}/images/lazy/*/reserve; {fill}",
            node.root.display()
        ));
        turn(Flow::Open);
        until("the trouble", async || node::daemon_log().contains("No space left")).await;
        shell(&format!("rm {}/filler", disk.display()));
        assert_eq!(reader.await.unwrap(), Ok(()));
        app.arrive(node).await;
        assert_reads(node, &id, 'b').await;

        node.delete_all_pods().await;
        node.root = usual;
        node.restart().await;
        shell(&format!("umount --lazy {}", disk.display()));
    });
}
