//! Giving JSON its types as Go does, since the documents that we take were written for programs in
//! Go, and checked by them.
//!
//! A field's name may be in any case, and an unknown one is passed over. One that is absent, null
//! or an empty string has its zero value. Of one that is given twice the later counts, and two
//! objects add up. Errors say where in the document they lie, and quote no string.

mod error;
mod node;
mod reader;
mod repair;

use serde::de::DeserializeOwned;
use serde_json::Value;

pub use error::Error;
use node::Node;
use reader::{Dialect, Reader};

/// Reads JSON text. Only here is it known in which order two spellings of a name came.
pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    T::deserialize(Reader::new(Node::parse(&repair::repaired(json))?, Dialect::Json))
}

/// Gives a document its types.
pub fn typed<T: DeserializeOwned>(json: Value) -> Result<T, Error> {
    T::deserialize(Reader::new(json.into(), Dialect::Json))
}

/// Gives a YAML document its types, as Kubernetes' strict reader does: an unknown field is an
/// error, a number or a boolean may stand for a string, and `0660` is octal.
pub fn typed_yaml<T: DeserializeOwned>(yaml: Value) -> Result<T, Error> {
    T::deserialize(Reader::new(yaml.into(), Dialect::StrictYaml))
}

/// Whether `key` is a spelling of `name`. Unicode gives two ASCII letters a third case.
pub fn spells(key: &str, name: &str) -> bool {
    let fold = |letter: char| match letter {
        '\u{17f}' => 's',
        '\u{212a}' => 'k',
        other => other.to_ascii_lowercase(),
    };
    key.chars().map(fold).eq(name.chars().map(fold))
}

/// Removes a field from an object. It is null if it was unset.
pub fn take(object: &mut Value, name: &str) -> Value {
    let mut found = Value::Null;
    if let Value::Object(fields) = object {
        fields.retain(|key, value| {
            let wanted = spells(key, name);
            if wanted {
                overlay(&mut found, value.take());
            }
            !wanted
        });
    }
    found
}

/// The field at the end of a path of names, if it is set.
pub fn find<'a>(json: &'a mut Value, path: &[&str]) -> Option<&'a mut Value> {
    path.iter().try_fold(json, |json, name| {
        let mut fields = json.as_object_mut()?.iter_mut();
        Some(fields.rfind(|(key, value)| spells(key, name) && is_set(value))?.1)
    })
}

fn is_set(value: &Value) -> bool {
    !value.is_null() && value != ""
}

/// Where two spellings name one object, the fields of both count.
fn overlay(slot: &mut Value, value: Value) {
    match (slot, value) {
        (Value::Object(fields), Value::Object(more)) => fields.extend(more),
        (slot, value) if is_set(&value) => *slot = value,
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use oci_spec::runtime::{Linux, LinuxResources, LinuxSyscall};
    use serde::{Deserialize, Serialize};
    use serde_json::json;

    use super::*;

    #[derive(Debug, Deserialize, Serialize)]
    struct Sample {
        user: String,
        mode: u32,
        list: Vec<Sample>,
        map: BTreeMap<String, String>,
        pointer: Option<Box<Sample>>,
    }

    #[test]
    fn a_name_that_is_given_twice_means_what_it_does_to_go() {
        for (text, place, expected) in [
            (r#"{"user": "a", "USER": "b"}"#, "/user", json!("b")),
            (r#"{"USER": "b", "user": "a"}"#, "/user", json!("a")),
            (r#"{"user": "a", "uſer": "b"}"#, "/user", json!("b")),
            (r#"{"user": "a", "user": null}"#, "/user", json!("a")),
            (r#"{"user": "a", "user": ""}"#, "/user", json!("")),
            (r#"{"list": [{}], "List": null}"#, "/list", json!([])),
            (r#"{"list": [{"mode": 1}, {}], "list": [{}]}"#, "/list/0/mode", json!(1)),
            (r#"{"list": [{"mode": 1}], "list": [], "list": [{}]}"#, "/list/0/mode", json!(0)),
            (r#"{"map": {"a": "1"}, "Map": {"A": null}}"#, "/map", json!({"a": "1", "A": ""})),
            (r#"{"map": {"a": "1"}, "map": null}"#, "/map", json!({})),
            (r#"{"pointer": {"mode": 1}, "pointer": {}}"#, "/pointer/mode", json!(1)),
            (r#"{"pointer": {"mode": 1}, "pointer": null}"#, "/pointer", Value::Null),
        ] {
            let sample = json!(parse::<Sample>(text.as_bytes()).unwrap());
            assert_eq!(sample.pointer(place), Some(&expected), "{text}");
        }
    }

    #[test]
    fn what_is_not_unicode_is_replaced() {
        let text = b"\xef\xbb\xbf{\"user\": \"\xe9 \\udce9 \\ud83d \\ud83d\\ude00 \\\\ud83d\"}";
        assert_eq!(parse::<Sample>(text).unwrap().user, "\u{fffd} \u{fffd} \u{fffd} 😀 \\ud83d");
    }

    #[test]
    fn a_document_without_types_comes_through_whole() {
        let json = json!({"a": [1, -2, 0.5, null, true, ""], "A": {"b": {}}});
        assert_eq!(parse::<Value>(json.to_string().as_bytes()).unwrap(), json);
    }

    #[test]
    fn the_number_of_values_is_bounded() {
        let text = format!("[{}0]", "0,".repeat(500_000));
        assert!(parse::<Value>(text.as_bytes()).unwrap_err().to_string().contains("500000 values"));
    }

    #[test]
    fn yaml_has_loose_scalars_and_strict_names() {
        for (given, user) in [(json!(0), "0"), (json!(true), "true"), (json!(1.0), "1")] {
            assert_eq!(typed_yaml::<Sample>(json!({"User": given})).unwrap().user, user);
        }
        for (given, mode) in [(json!("0660"), 0o660), (json!("1_000"), 1000), (json!(100.0), 100)] {
            assert_eq!(typed_yaml::<Sample>(json!({"mode": given})).unwrap().mode, mode);
        }
        let misspelt = typed_yaml::<Sample>(json!({"list": [{"usr": "a"}]}));
        assert_eq!(misspelt.unwrap_err().to_string(), "list[0]: the field \"usr\" is unknown");
        assert!(typed::<Sample>(json!({"user": 0})).is_err());
    }

    #[test]
    fn names_match_in_any_case_and_two_spellings_add_up() {
        let json = json!({"CPU": {"Cpus": "1"}, "cpu": {"shares": 2}, "hugepagelimits": [{"pagesize": "2MB"}]});
        let resources: LinuxResources = typed(json).unwrap();
        let cpu = resources.cpu().as_ref().unwrap();
        assert_eq!((cpu.cpus().as_deref(), cpu.shares()), (Some("1"), Some(2)));
        assert_eq!(resources.hugepage_limits().as_ref().unwrap()[0].page_size(), "2MB");
    }

    #[test]
    fn what_is_left_out_is_zero_but_a_name_has_no_zero() {
        let rule: LinuxSyscall =
            typed(json!({"action": "SCMP_ACT_LOG", "args": [{"op": "SCMP_CMP_EQ"}]})).unwrap();
        assert!(rule.names().is_empty() && rule.args().as_ref().unwrap()[0].value() == 0);
        assert_eq!(
            typed::<LinuxSyscall>(json!({})).unwrap_err().to_string(),
            "action: it is missing"
        );
    }

    #[test]
    fn an_error_names_its_place() {
        let json = json!({"resources": {"devices": [{}, {"major": "secret"}]}});
        assert_eq!(
            typed::<Linux>(json).unwrap_err().to_string(),
            "resources.devices[1].major: expected i64, found a string"
        );
    }
}
