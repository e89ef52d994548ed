//! `tests/check-filter`, which keeps a make target from passing by running no test.

use std::process::Command;

#[test]
fn a_filter_passes_only_if_each_of_its_names_picks_a_test_that_would_run() {
    for (filter, complaint) in [
        ("", None),
        ("--test-threads 1 filters:: pods::", None),
        ("--ignored vm::", None),
        ("--include-ignored vm:: filters::", None),
        ("no_such_test", Some("'no_such_test' matches no test")),
        ("filters:: no_such_test", Some("'no_such_test' matches no test")),
        ("--exact filters::", Some("matches no test")),
        ("--skip filters:: filters::", Some("matches no test")),
        ("--skip ::", Some("matches no test")),
        ("--ignored filters::", Some("matches no test")),
        ("vm::", Some("only tests that another target runs")),
    ] {
        let output = Command::new("bash")
            .args(["-c", include_str!("../check-filter"), "check-filter"])
            .arg(format!("/proc/{}/exe", std::process::id()))
            .args(filter.split_whitespace())
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.success(), complaint.is_none(), "{filter}: {said}");
        assert!(complaint.is_none_or(|words| said.contains(words)), "{filter}: {said}");
    }
}
