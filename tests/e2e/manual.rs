//! The manual stays true to the code.

use crate::prelude::*;

#[test]
fn every_test_that_a_promise_cites_exists() {
    let in_project = |line| shell(&format!("cd '{}/..'; {line}", env!("CARGO_MANIFEST_DIR")));
    let functions =
        in_project("grep -rhoE --include '*.rs' 'fn [a-z0-9_]+' cri proto runtime shim tests");
    let cited =
        in_project("grep -hoE '`[a-z0-9]+(_[a-z0-9]+){2,}`' docs/reliability.md docs/security.md");
    let cited = cited.lines().map(|name| name.trim_matches('`'));
    let missing: Vec<_> =
        cited.filter(|name| !functions.contains(&format!("fn {name}\n"))).collect();
    assert_eq!(missing, [""; 0]);
}
