//! `davit pod checkpoint` and `davit pod restore`.

use davit_tests::operator::{assert_fails, assert_shows, operator};

use super::*;

#[test]
fn a_pod_of_davit_run_is_saved_and_restored_without_a_flag() {
    with_criu(async |node| {
        let name = node.provide("server", &server_image()).await;
        let web = operator(&format!(
            "davit run -d --name web --tmpfs /scratch {name} probe warm 100 0.0.0.0:80"
        ));
        until("the server", async || operator("davit logs web").contains("listening")).await;
        operator("davit exec web sh -c 'echo kept >/scratch/note'");
        assert_eq!(ask(&node.pod_ip(web.trim()).await), 1);
        assert_eq!(
            operator("davit pod checkpoint web saved"),
            format!("{}/saved\n", scratch().display())
        );
        assert_fails("davit pod checkpoint web saved", 1, "is not empty");
        assert_shows(
            &operator("davit trace web"),
            &["main: freeze", "main: dump", "main: thaw", "write the checkpoint"],
        );

        assert_fails("davit pod restore --name web saved", 1, "the name is taken");
        let copy = operator("davit pod restore --name copy saved");
        assert_eq!(ask(&node.pod_ip(copy.trim()).await), 2);
        until("its log", async || operator("davit logs copy") == "question 2\n").await;
        assert_eq!(operator("davit exec copy cat /scratch/note"), "kept\n");
        assert_shows(&operator("davit ps copy"), &["davit/copy", "running"]);

        operator(&format!("davit pod rm web copy; davit image rm {name}"));
        assert_fails("davit pod restore saved", 1, "pull or load it first");
        assert_eq!(node.image(&name).await, None);
        assert_fails("davit pod restore absent", 1, "absent/pod/manifest.json");
    });
}

#[test]
fn a_restore_grants_only_what_the_operator_names() {
    with_criu(async |node| {
        let config = sleeper("a").with(|config| {
            config.mounts = vec![volume(scratch().join("it's mine"), "/data")];
            config.labels.insert("io.kubernetes.pod.uid".into(), "theirs".into());
            config.security().capabilities.get_or_insert_default().add_capabilities =
                vec!["NET_ADMIN".into()];
            config.image.as_mut().unwrap().user_specified_image = "trusted.test/app".into();
        });
        let original = node.run_pod(host_pod("saved")).await;
        node.launch(&original, config).await;
        operator(
            "davit pod checkpoint saved saved; davit pod rm saved; mkdir other; touch other/file",
        );

        let (code, refusal) = davit_tests::operator::attempt("davit pod restore saved");
        let flags = refusal.split_once(", add ").unwrap().1.trim();
        let others = "--allow capability=NET_ADMIN --allow network=host --allow unmasked-paths";
        let volume = format!(r"--allow 'volume={}/it'\''s mine:/data:rw'", scratch().display());
        assert_eq!((code, flags), (1, &*format!("{others} {volume}")));
        assert_fails(&format!("davit pod restore {others} saved"), 1, &volume);
        assert_fails(
            &format!("davit pod restore {flags} -v ./other:/x saved"),
            1,
            "no volume at /x",
        );
        assert_eq!(node.pods(Default::default()).await, []);

        let shown = operator(&format!("davit pod restore {flags} saved"));
        assert_shows(&shown, &["not taken from the checkpoint: labels\n"]);
        let status = node.status(&node.containers(Default::default()).await[0].id).await;
        assert_eq!((status.labels.len(), &*status.image.unwrap().image), (0, BUSYBOX));
        operator(&format!("davit pod restore --name moved {others} -v ./other:/data saved"));
        assert_eq!(operator("davit exec moved ls /data"), "file\n");
    });
}
