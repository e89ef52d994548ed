//! The daemon keeps its shape. `docs/architecture.md` has the map.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src");

/// Each file of a module, with its text.
fn files(path: &Path) -> Vec<(PathBuf, String)> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flatten().flat_map(|entry| files(&entry.path())).collect(),
        Err(_) => {
            let file = path.with_extension("rs");
            Vec::from_iter(std::fs::read_to_string(&file).map(|text| (file, text)))
        }
    }
}

/// The paragraphs of `mod` lines in `main.rs`, top first.
fn layers() -> Vec<Vec<&'static str>> {
    let module = |line: &'static str| line.strip_prefix("mod ")?.strip_suffix(';');
    let paragraphs = include_str!("../src/main.rs").split("\n\n");
    paragraphs.map(|paragraph| paragraph.lines().filter_map(module).collect()).collect()
}

/// The other modules that one names, as in `crate::a::b` and `crate::{a, b::c}`.
fn imports(module: &str) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for (path, text) in files(&Path::new(SOURCE).join(module)) {
        let is_top =
            path.parent() == Some(SOURCE.as_ref()) || path.ends_with(format!("{module}/mod.rs"));
        let climbs = if is_top { "\nuse super::" } else { "super::super::" };
        assert!(!text.contains(climbs), "{path:?} could leave its module by `super`");
        for rest in text.split("crate::").skip(1) {
            let list = rest.strip_prefix('{').and_then(|list| list.split(';').next());
            let paths = list.map_or(vec![rest], |list| list.split(',').collect());
            let first =
                |path: &str| path.trim().chars().take_while(char::is_ascii_lowercase).collect();
            names.extend(paths.into_iter().map(first));
        }
    }
    names.retain(|name: &String| name != module && layers().concat().contains(&name.as_str()));
    names
}

#[test]
fn imports_point_down() {
    let layers = layers();
    assert!(imports("node").contains("sandbox") && imports("node").contains("cdi"));
    for (depth, layer) in layers.iter().enumerate() {
        let beneath = layers[depth + 1..].concat();
        for module in layer {
            let mut wrong = imports(module);
            wrong.retain(|name| !beneath.contains(&name.as_str()));
            assert!(
                wrong.is_empty(),
                "{module} imports {wrong:?}, which main.rs does not list beneath it"
            );
        }
    }
}

#[test]
fn the_commands_are_clients_and_the_settings_stand_alone() {
    let daemons =
        ["api", "node", "sandbox", "network", "layout", "record"].map(String::from).into();
    assert_eq!(&imports("cli") & &daemons, BTreeSet::new());
    assert_eq!(imports("config"), BTreeSet::new());
}

#[test]
fn only_the_sandbox_knows_the_shim_and_cgroups_and_the_node_only_wires() {
    let having = |words: &[&str]| {
        let all = files(SOURCE.as_ref()).into_iter();
        let found = all.filter(|(_, text)| words.iter().any(|word| text.contains(word)));
        found.map(|(path, _)| path.strip_prefix(SOURCE).unwrap().to_owned()).collect::<Vec<_>>()
    };
    let mut outside = having(&["davit_proto::shim", "cgroup::", "figures::"]);
    // The host asks which controllers there are.
    outside.retain(|path| !path.starts_with("sandbox"));
    assert_eq!(outside, [Path::new("host/mod.rs")]);
    let speakers = having(&["ttrpc::"]);
    assert!(speakers.iter().all(|path| path.starts_with("sandbox") || path.starts_with("nri")));
    let methods = having(&["impl Node "]);
    assert!((1..=3).contains(&methods.len()), "{methods:?}");
}
