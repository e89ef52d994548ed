//! The rules by which a document's values become typed ones.
//!
//! Go writes each occurrence of a field over what the earlier ones have left. What that comes to
//! depends on the field's type, so all occurrences are kept until the type is known.

use serde::de::{self, DeserializeSeed, IntoDeserializer, Visitor};

use crate::node::Node;
use crate::{Error, spells};

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Json,
    StrictYaml,
}

pub struct Reader {
    /// In the document's order. An absent field has none.
    occurrences: Vec<Node>,
    dialect: Dialect,
}

impl Reader {
    pub fn new(node: Node, dialect: Dialect) -> Self {
        Self { occurrences: vec![node], dialect }
    }

    /// Null leaves a string, a number or a boolean as it was.
    fn scalar(self) -> Node {
        self.occurrences.into_iter().rfind(|node| *node != Node::Null).unwrap_or(Node::Null)
    }

    /// Null empties a pointer, a list or a map.
    fn since_null(mut self) -> Vec<Node> {
        let null = self.occurrences.iter().rposition(|node| *node == Node::Null);
        self.occurrences.drain(..null.map_or(0, |index| index + 1));
        self.occurrences
    }

    fn integer<'de, V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let dialect = self.dialect;
        let node = self.scalar();
        let (unsigned, signed) = match &node {
            Node::Null => (Some(0), None),
            Node::Number(number) if dialect == Dialect::StrictYaml => {
                let text = yaml_text(number);
                (text.parse().ok(), text.parse().ok())
            }
            Node::Number(number) => (number.as_u64(), number.as_i64()),
            Node::String(text) if dialect == Dialect::StrictYaml => (yaml_1_1_integer(text), None),
            _ => (None, None),
        };
        match (unsigned, signed) {
            (Some(number), _) => visitor.visit_u64(number),
            (_, Some(number)) => visitor.visit_i64(number),
            _ => Err(mismatch(&node, &visitor)),
        }
    }

    /// The occurrences of each item. A later list decides the length.
    fn items(self) -> Result<Items, Error> {
        let (dialect, mut items) = (self.dialect, Vec::<Vec<Node>>::new());
        let mut length = 0;
        for node in self.since_null() {
            let Node::List(list) = node else { return Err(mismatch(&node, &"a list")) };
            length = list.len();
            items.resize_with(if length == 0 { 0 } else { length.max(items.len()) }, Vec::new);
            items.iter_mut().zip(list).for_each(|(item, node)| item.push(node));
        }
        items.truncate(length);
        Ok(Items { values: items.into_iter().enumerate(), names: &[], dialect })
    }

    /// The occurrences of each of a structure's fields, in the order of their names.
    fn fields(self, names: &'static [&'static str]) -> Result<Items, Error> {
        let mut values: Vec<Vec<Node>> = names.iter().map(|_| Vec::new()).collect();
        for (key, node) in entries(self.occurrences)? {
            match names.iter().position(|name| spells(&key, name)) {
                Some(index) if matches!(&node, Node::String(text) if text.is_empty()) => {
                    values[index].clear();
                }
                Some(index) => values[index].push(node),
                None if self.dialect == Dialect::Json => {}
                None => return Err(de::Error::custom(format!("the field {key:?} is unknown"))),
            }
        }
        Ok(Items { values: values.into_iter().enumerate(), names, dialect: self.dialect })
    }
}

fn entries(objects: Vec<Node>) -> Result<Vec<(String, Node)>, Error> {
    let mut entries = Vec::new();
    for node in objects {
        match node {
            Node::Object(more) => entries.extend(more),
            Node::Null => {}
            other => return Err(mismatch(&other, &"an object")),
        }
    }
    Ok(entries)
}

/// Go writes a whole number without its point, however it was given.
fn yaml_text(number: &serde_json::Number) -> String {
    number.to_string().trim_end_matches(".0").into()
}

/// The forms that YAML 1.2, and so our parser, takes for strings.
fn yaml_1_1_integer(text: &str) -> Option<u64> {
    let radix = if text.starts_with('0') { 8 } else { text.contains('_').then_some(10)? };
    u64::from_str_radix(&text.replace('_', ""), radix).ok()
}

fn mismatch(found: &Node, expected: &dyn de::Expected) -> Error {
    // Strings and lists are not shown, as they may hold secrets.
    let found = match found {
        Node::Null => return de::Error::custom("it is missing"),
        Node::Bool(value) => value.to_string(),
        Node::Number(value) => value.to_string(),
        Node::String(_) => "a string".into(),
        Node::List(_) => "a list".into(),
        Node::Object(_) => "an object".into(),
    };
    de::Error::custom(format_args!("expected {expected}, found {found}"))
}

macro_rules! forward {
    ($target:ident: $($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.$target(visitor)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for Reader {
    type Error = Error;

    /// Where any type will do, the last occurrence replaces the others.
    fn deserialize_any<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
        match self.occurrences.pop().unwrap_or(Node::Null) {
            Node::Null => visitor.visit_unit(),
            Node::Bool(value) => visitor.visit_bool(value),
            Node::Number(value) => value.deserialize_any(visitor).map_err(de::Error::custom),
            Node::String(value) => visitor.visit_string(value),
            list @ Node::List(_) => Self::new(list, self.dialect).deserialize_seq(visitor),
            object => Self::new(object, self.dialect).deserialize_map(visitor),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.scalar() {
            Node::Null => visitor.visit_bool(false),
            Node::Bool(value) => visitor.visit_bool(value),
            other => Err(mismatch(&other, &visitor)),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let is_yaml = self.dialect == Dialect::StrictYaml;
        let text = match self.scalar() {
            Node::String(text) => text,
            Node::Null => String::new(),
            Node::Bool(value) if is_yaml => value.to_string(),
            Node::Number(value) if is_yaml => yaml_text(&value),
            other => return Err(mismatch(&other, &visitor)),
        };
        visitor.visit_string(text)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let rest = Self { dialect: self.dialect, occurrences: self.since_null() };
        if rest.occurrences.is_empty() { visitor.visit_none() } else { visitor.visit_some(rest) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(self.items()?)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let dialect = self.dialect;
        let entries = entries(self.since_null())?.into_iter();
        let entries = entries
            .map(|(key, node)| (Self::new(Node::String(key), dialect), Self::new(node, dialect)));
        visitor.visit_map(de::value::MapDeserializer::new(entries))
    }

    /// A structure is handed over as a list, which takes far less code to read than a map. So it
    /// can have neither aliases nor flattened fields.
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_seq(self.fields(names)?)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.scalar() {
            Node::String(name) => visitor.visit_enum(name.as_str().into_deserializer()),
            other => Err(mismatch(&other, &"a name")),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    forward!(deserialize_string: deserialize_str);
    forward!(integer: deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);
    forward!(integer: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64);
    serde::forward_to_deserialize_any! {
        f32 f64 char bytes byte_buf unit unit_struct newtype_struct tuple tuple_struct identifier
    }
}

impl IntoDeserializer<'_, Error> for Reader {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// The items of a list, or with names, the fields of a structure.
struct Items {
    values: std::iter::Enumerate<std::vec::IntoIter<Vec<Node>>>,
    names: &'static [&'static str],
    dialect: Dialect,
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
        let Some((index, occurrences)) = self.values.next() else { return Ok(None) };
        let item = seed.deserialize(Reader { occurrences, dialect: self.dialect });
        item.map(Some).map_err(|error| self.locate(index, error))
    }
}
