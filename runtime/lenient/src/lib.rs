//! Giving JSON its types as leniently as Go does, since callers write these files for runc.
//!
//! A field's name may be in any case, and an unknown one is passed over. One that is absent, null
//! or an empty string has its zero value. Errors say where in the document they lie.

use std::fmt::{self, Display};

use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};
use serde_json::Value;

/// Gives a document its types.
pub fn typed<T: DeserializeOwned>(json: Value) -> Result<T, Error> {
    T::deserialize(Lenient(json))
}

/// Removes a field from an object. It is null if it was unset.
pub fn take(object: &mut Value, name: &str) -> Value {
    let mut found = Value::Null;
    if let Value::Object(fields) = object {
        fields.retain(|key, value| {
            let wanted = key.eq_ignore_ascii_case(name);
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
        Some(fields.rfind(|(key, value)| key.eq_ignore_ascii_case(name) && is_set(value))?.1)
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

/// What is wrong with a document, and where in it.
#[derive(Debug)]
pub struct Error {
    /// Such as `.mounts[2].options`.
    path: String,
    message: String,
}

impl Error {
    /// Puts a step, such as `.process`, in front of the place.
    pub fn within(mut self, step: &str) -> Self {
        self.path.insert_str(0, step);
        self
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.path.trim_start_matches('.') {
            "" => f.write_str(&self.message),
            path => write!(f, "{path}: {}", self.message),
        }
    }
}

impl std::error::Error for Error {}

impl de::Error for Error {
    fn custom<T: Display>(message: T) -> Self {
        Self { path: String::new(), message: message.to_string() }
    }
}

struct Lenient(Value);

impl Lenient {
    fn mismatch(&self, expected: &dyn de::Expected) -> Error {
        // Strings and lists are not shown, as they may hold secrets.
        let found = match &self.0 {
            Value::Null => return de::Error::custom("it is missing"),
            Value::String(_) => "a string".into(),
            Value::Array(_) => "a list".into(),
            Value::Object(_) => "an object".into(),
            scalar => scalar.to_string(),
        };
        de::Error::custom(format_args!("expected {expected}, found {found}"))
    }

    fn integer<'de, V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match (self.0.as_u64(), self.0.as_i64()) {
            (Some(number), _) => visitor.visit_u64(number),
            (_, Some(number)) => visitor.visit_i64(number),
            _ if self.0.is_null() => visitor.visit_u64(0),
            _ => Err(self.mismatch(&visitor)),
        }
    }

    /// Each of a structure's fields with its value, in the order of their names.
    fn fields(
        self,
        names: &'static [&'static str],
        expected: &dyn de::Expected,
    ) -> Result<Items, Error> {
        let mut values = vec![Value::Null; names.len()];
        match self.0 {
            Value::Object(object) => {
                for (key, value) in object {
                    if let Some(index) =
                        names.iter().position(|name| name.eq_ignore_ascii_case(&key))
                    {
                        overlay(&mut values[index], value);
                    }
                }
            }
            Value::Null => {}
            _ => return Err(self.mismatch(expected)),
        }
        Ok(Items { values: values.into_iter().enumerate(), names })
    }
}

macro_rules! forward {
    ($target:ident: $($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.$target(visitor)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for Lenient {
    type Error = Error;

    /// No type of the specification asks for more than the methods below.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        Err(self.mismatch(&visitor))
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Null | Value::Bool(_) => visitor.visit_bool(self.0 == true),
            _ => Err(self.mismatch(&visitor)),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::String(text) => visitor.visit_string(text),
            Value::Null => visitor.visit_string(String::new()),
            _ => Err(self.mismatch(&visitor)),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let values = match self.0 {
            Value::Array(values) => values,
            Value::Null => Vec::new(),
            _ => return Err(self.mismatch(&visitor)),
        };
        visitor.visit_seq(Items { values: values.into_iter().enumerate(), names: &[] })
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let object = match self.0 {
            Value::Object(object) => object,
            Value::Null => serde_json::Map::new(),
            _ => return Err(self.mismatch(&visitor)),
        };
        let entries = object.into_iter().map(|(key, value)| (Self(key.into()), Self(value)));
        visitor.visit_map(de::value::MapDeserializer::new(entries))
    }

    /// A structure is handed over as a list, which takes far less code to read than a map.
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let fields = self.fields(names, &"an object")?;
        visitor.visit_seq(fields)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match &self.0 {
            Value::String(name) => visitor.visit_enum(name.as_str().into_deserializer()),
            _ => Err(self.mismatch(&"a name")),
        }
    }

    forward!(deserialize_string: deserialize_str);
    forward!(integer: deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);
    forward!(integer: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64);
    serde::forward_to_deserialize_any! {
        f32 f64 char bytes byte_buf unit unit_struct newtype_struct tuple tuple_struct identifier
        ignored_any
    }
}

impl IntoDeserializer<'_, Error> for Lenient {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// The items of a list, or with names, the fields of a structure.
struct Items {
    values: std::iter::Enumerate<std::vec::IntoIter<Value>>,
    names: &'static [&'static str],
}

impl Items {
    fn locate(&self, index: usize, error: Error) -> Error {
        error.within(&self.names.get(index).map_or(format!("[{index}]"), |name| format!(".{name}")))
    }
}

impl<'de> de::SeqAccess<'de> for Items {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, Error> {
        let Some((index, value)) = self.values.next() else { return Ok(None) };
        seed.deserialize(Lenient(value)).map(Some).map_err(|error| self.locate(index, error))
    }
}

#[cfg(test)]
mod tests {
    use oci_spec::runtime::{Linux, LinuxResources, LinuxSyscall};
    use serde_json::json;

    use super::*;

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
