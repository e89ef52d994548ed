//! `linux.intelRdt`: which resctrl group a container asks for, and what that group is to hold.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use oci_spec::runtime::LinuxIntelRdt;

#[derive(Debug)]
pub struct Rdt {
    /// `None` asks for a group that is named after the container.
    pub class: Option<String>,
    /// The lines of `l3CacheSchema` and `memBwSchema`, in that order.
    schemas: Vec<String>,
    /// Those of `schemata`, which follow them.
    schemata: Vec<String>,
    pub monitoring: bool,
}

/// The `closID` of the group that is the file system's root.
pub const DEFAULT_CLASS: &str = "/";

impl Rdt {
    pub fn new(spec: &LinuxIntelRdt) -> Result<Self> {
        let class = spec.clos_id().clone();
        if let Some(class) = class.as_deref().filter(|class| *class != DEFAULT_CLASS) {
            ensure!(is_group_name(class), "invalid linux.intelRdt.closID {class:?}");
        }
        let (cache, bandwidth) = (spec.l3_cache_schema(), spec.mem_bw_schema());
        ensure!(
            bandwidth.iter().all(|line| line.starts_with("MB:") && !line.contains('\n')),
            "linux.intelRdt.memBwSchema must be one line that starts with \"MB:\""
        );
        let schemata = || spec.schemata().iter().flatten();
        ensure!(
            schemata().all(|line| !line.contains('\n')),
            "each entry of linux.intelRdt.schemata must be one line"
        );
        let monitoring = spec.enable_monitoring().unwrap_or(false);
        #[allow(deprecated)]
        let outdated = [spec.enable_cmt(), spec.enable_mbm()].contains(&&Some(true));
        ensure!(
            monitoring || !outdated,
            "linux.intelRdt.enableCMT and enableMBM are not supported: use enableMonitoring"
        );
        let (schemas, schemata) = (lines(cache.iter().chain(bandwidth)), lines(schemata()));
        Ok(Self { class, schemas, schemata, monitoring })
    }

    /// What to write to the group's `schemata` file.
    pub fn lines(&self) -> Vec<String> {
        [&self.schemas[..], &self.schemata].concat()
    }

    /// Whether a `schemata` file already has the values that the two schemas ask for.
    pub fn agrees_with(&self, file: &str) -> bool {
        let present = values(file.lines());
        let wanted = values(self.schemas.iter().chain(&self.schemata).map(String::as_str));
        let named = values(self.schemas.iter().map(String::as_str));
        named.keys().all(|key| present.get(key) == wanted.get(key))
    }
}

/// Whether a directory of this name in the file system's root would be a group.
pub fn is_group_name(name: &str) -> bool {
    !matches!(name, "" | "." | ".." | "info" | "mon_data" | "mon_groups")
        && !name.contains(['/', '\n', '\0'])
}

fn lines<'a>(texts: impl Iterator<Item = &'a String>) -> Vec<String> {
    texts.flat_map(|text| text.lines()).filter(|line| !line.is_empty()).map(Into::into).collect()
}

/// By resource and domain, from lines such as `L3:0=7f0;1=1f`. The kernel pads what it prints with
/// spaces and zeros.
fn values<'a>(lines: impl IntoIterator<Item = &'a str>) -> BTreeMap<(&'a str, &'a str), String> {
    let mut values = BTreeMap::new();
    for (resource, domains) in lines.into_iter().filter_map(|line| line.split_once(':')) {
        for (domain, value) in domains.split(';').filter_map(|domain| domain.split_once('=')) {
            let value = value.trim().to_ascii_lowercase();
            let digits = value.trim_start_matches("0x").trim_start_matches('0');
            values.insert((resource.trim(), domain.trim()), digits.into());
        }
    }
    values
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::plan::tests::{plan, refusal};

    #[test]
    fn a_class_cannot_lead_out_of_the_file_system_or_into_its_own_directories() {
        for class in ["..", ".", "../x", "a/b", "/a", "//", "info", "mon_groups", "a\nb"] {
            let words = refusal(|c| c["linux"]["intelRdt"] = json!({"closID": class}));
            assert!(words.contains("invalid linux.intelRdt.closID"), "{class}");
        }
    }

    #[test]
    fn what_the_specification_forbids_or_has_dropped_is_refused() {
        for (field, value) in [
            ("memBwSchema", json!("L3:0=f")),
            ("memBwSchema", json!("MB:0=20\nL3:0=f")),
            ("schemata", json!(["MB:0=20\nL3:0=f"])),
            ("enableCMT", json!(true)),
            ("enableMBM", json!(true)),
        ] {
            assert!(refusal(|c| c["linux"]["intelRdt"] = json!({field: value})).contains(field));
        }
    }

    #[test]
    fn schemas_are_compared_by_value() {
        let asked = json!({"l3CacheSchema": "L3:1=0x1F", "memBwSchema": "MB:0=10", "schemata": ["MB:0=20"]});
        let rdt = plan(|c| c["linux"]["intelRdt"] = asked).unwrap().rdt.unwrap();
        assert!(rdt.agrees_with("    L3:0=7ff;1=01f\n    MB:0= 20;1=100\n"));
        assert!(!rdt.agrees_with("    L3:0=01f;1=7ff\n    MB:0= 20;1=100\n"));
        assert!(!rdt.agrees_with("    L3:0=7ff;1=01f\n"));
    }
}
