//! containerd's filters, such as `name~="^docker.io/",labels."a.b"==c`. An item passes a filter if
//! it passes each of its selectors, and a call if it passes any of its filters.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use regex_lite::{Regex, RegexBuilder};

use crate::fault::{Code, WithCode, require};
use crate::memory::{CLIENTS, Need, Share};

/// These three hold for all the filters of a call together.
const MAX_BYTES: usize = 16 << 10;
const MAX_SELECTORS: usize = 256;
const MAX_PATTERNS: usize = 16;

/// The size of a compiled pattern. A match takes time in proportion to it, and never backtracks.
const MAX_PATTERN_SIZE: usize = 32 << 10;

pub struct Filter {
    any: Vec<Vec<Selector>>,
    _memory: Share,
}

struct Selector {
    /// Its parts are joined by dots, as a label's name may be given in parts or in quotes.
    field: String,
    test: Test,
}

enum Test {
    Present,
    Equal(String),
    Unequal(String),
    Matches(Regex),
}

impl Filter {
    pub fn parse(filters: &[String]) -> Result<Self> {
        let bytes: usize = filters.iter().map(|filter| filter.len() + 1).sum();
        require!(
            bytes <= MAX_BYTES,
            ResourceExhausted,
            "the filters are over the limit of {MAX_BYTES} bytes"
        );
        let memory = CLIENTS.take(Need::List, 64 * bytes)?;
        let mut parser = Parser { rest: "", selectors: 0, patterns: 0, size: 64 * bytes, memory };
        let mut any = Vec::new();
        for filter in filters {
            parser.rest = filter;
            let parsed = parser.selectors().with_context(|| format!("the filter {filter:.200}"));
            any.push(parsed.code(Code::InvalidArgument)?);
        }
        Ok(Self { any, _memory: parser.memory })
    }

    /// `field` gives the item's value for a name such as `target.digest`.
    pub fn passes<'a>(&self, field: &dyn Fn(&str) -> Option<&'a str>) -> bool {
        let passes = |selector: &Selector| match (&selector.test, field(&selector.field)) {
            (Test::Present, value) => value.is_some(),
            (Test::Equal(wanted), value) => value == Some(wanted),
            (Test::Unequal(unwanted), value) => value.unwrap_or_default() != unwanted,
            (Test::Matches(pattern), value) => pattern.is_match(value.unwrap_or_default()),
        };
        self.any.is_empty() || self.any.iter().any(|all| all.iter().all(passes))
    }
}

/// The value of the field `labels.NAME`.
pub fn label<'a>(labels: &'a BTreeMap<String, String>, field: &str) -> Option<&'a str> {
    labels.get(field.strip_prefix("labels.")?).map(String::as_str)
}

struct Parser<'a> {
    rest: &'a str,
    selectors: usize,
    patterns: usize,
    size: usize,
    memory: Share,
}

impl<'a> Parser<'a> {
    fn selectors(&mut self) -> Result<Vec<Selector>> {
        let mut all = Vec::new();
        while !self.rest.is_empty() {
            ensure!(all.is_empty() || self.skip(","), "expected a comma at {:.20}", self.rest);
            self.selectors += 1;
            ensure!(self.selectors <= MAX_SELECTORS, "over the limit of {MAX_SELECTORS} selectors");
            all.push(Selector { field: self.field()?, test: self.test()? });
        }
        Ok(all)
    }

    fn field(&mut self) -> Result<String> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let mut field = self.word("a field", &['"'], is_plain)?;
        while self.skip(".") {
            field = field + "." + &self.word("a field", &['"'], is_plain)?;
        }
        Ok(field)
    }

    fn test(&mut self) -> Result<Test> {
        let is_plain = |c: char| c != ',' && !c.is_whitespace();
        self.rest = self.rest.trim_start();
        Ok(match self.take_while(|c| "=!~".contains(c)) {
            "" => Test::Present,
            "==" => Test::Equal(self.word("a value", &['"'], is_plain)?),
            "!=" => Test::Unequal(self.word("a value", &['"'], is_plain)?),
            "~=" => {
                let pattern = self.word("a pattern", &['"', '/', '|'], is_plain)?;
                Test::Matches(self.compile(&pattern)?)
            }
            other => bail!("the operator {other:.20} is none of ==, != and ~="),
        })
    }

    fn compile(&mut self, pattern: &str) -> Result<Regex> {
        self.patterns += 1;
        ensure!(self.patterns <= MAX_PATTERNS, "over the limit of {MAX_PATTERNS} patterns");
        let compiled = RegexBuilder::new(pattern).size_limit(MAX_PATTERN_SIZE).build();
        let compiled = compiled.with_context(|| {
            format!("a pattern must be valid, and compile to at most {MAX_PATTERN_SIZE} bytes")
        })?;
        // A match keeps the bounds of each group for each state.
        self.size += MAX_PATTERN_SIZE * (2 + compiled.captures_len());
        self.memory.grow_to(Need::List, self.size)?;
        Ok(compiled)
    }

    fn word(&mut self, what: &str, quotes: &[char], is_plain: fn(char) -> bool) -> Result<String> {
        self.rest = self.rest.trim_start();
        if let Some(quote) = self.rest.chars().next().filter(|first| quotes.contains(first)) {
            self.next()?;
            return self.quoted(quote);
        }
        let word = self.take_while(is_plain);
        ensure!(!word.is_empty(), "expected {what} at {:?}", format!("{:.20}", self.rest));
        Ok(word.into())
    }

    /// The rest of a string with Go's escapes.
    fn quoted(&mut self, quote: char) -> Result<String> {
        let mut text = String::new();
        loop {
            text.push(match self.next()? {
                end if end == quote => return Ok(text),
                '\\' => self.escaped(quote)?,
                plain => plain,
            });
        }
    }

    fn escaped(&mut self, quote: char) -> Result<char> {
        if self.rest.starts_with(|c: char| c.is_digit(8)) {
            return self.numbered(3, 8);
        }
        Ok(match self.next()? {
            'a' => '\x07',
            'b' => '\x08',
            'f' => '\x0c',
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'v' => '\x0b',
            'x' => self.numbered(2, 16)?,
            'u' => self.numbered(4, 16)?,
            'U' => self.numbered(8, 16)?,
            itself if itself == quote || itself == '\\' => itself,
            other => bail!("\\{other} is no escape; within quotes a backslash is written twice"),
        })
    }

    fn numbered(&mut self, digits: usize, radix: u32) -> Result<char> {
        let character = self.rest.split_at_checked(digits).and_then(|(digits, rest)| {
            self.rest = rest;
            char::from_u32(u32::from_str_radix(digits, radix).ok()?)
        });
        character.context("an escape names no character")
    }

    fn next(&mut self) -> Result<char> {
        let mut characters = self.rest.chars();
        let next = characters.next().context("a quote is not closed")?;
        self.rest = characters.as_str();
        Ok(next)
    }

    fn skip(&mut self, mark: &str) -> bool {
        self.rest.strip_prefix(mark).map(|rest| self.rest = rest).is_some()
    }

    fn take_while(&mut self, fits: fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.rest) =
            self.rest.split_at(self.rest.find(|c| !fits(c)).unwrap_or(self.rest.len()));
        taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fault::Fault;

    fn passes(filters: &[&str]) -> Result<bool> {
        CLIENTS.set_size(usize::MAX);
        let labels = [("a.b/c".into(), "x, \"y\"".into()), ("empty".into(), String::new())].into();
        let filter = Filter::parse(&Vec::from_iter(filters.iter().map(ToString::to_string)))?;
        Ok(filter.passes(&|field| match field {
            "name" => Some("docker.io/app:1"),
            other => label(&labels, other),
        }))
    }

    #[test]
    fn selectors_are_joined_by_and_and_filters_by_or() {
        for (filters, expected) in [
            (&[][..], true),
            (&[""], true),
            (&["name"], true),
            (&["labels.empty"], true),
            (&["labels.absent"], false),
            (&[r#"labels.absent=="""#], false),
            (&["labels.absent!=a"], true),
            (&["name==docker.io/app:1"], true),
            (&["name!=docker.io/app:1"], false),
            (&[r#"name=="\x64\157\u0063ker.io/app:1""#], true),
            (&[r#"labels."a.b/c"=="x, \"y\"", name"#], true),
            (&[r#"labels.a."b/c"~=^x"#], true),
            (&[r#"name~="^.+/",name~=|app:\\d$|,name~=/io\/a/"#], true),
            (&["name,labels.absent"], false),
            (&["labels.absent", "name"], true),
        ] {
            assert_eq!(passes(filters).unwrap(), expected, "{filters:?}");
        }
    }

    #[test]
    fn a_mistake_is_refused_with_its_reason() {
        for (filter, words) in [
            ("name=a", "the operator = is none"),
            ("name==", "expected a value"),
            ("name,", "expected a field"),
            ("name==a b", "expected a comma"),
            ("name==\"a", "not closed"),
            (r#"name~="\d""#, "no escape"),
            (r#"name=="\ué€""#, "names no character"),
            ("name~=(", "must be valid"),
            ("name~=(a{1000}){1000}", "at most 32768 bytes"),
        ] {
            let Fault { code, message, .. } = Fault::from(&passes(&[filter]).unwrap_err());
            assert!(code == Code::InvalidArgument && message.contains(words), "{message}");
        }
    }

    proptest::proptest! {
        #[test]
        fn any_text_is_parsed_or_refused(text in r#"[a1é"/|\\xu=!~,. (]{0,24}"#) {
            if let Err(error) = passes(&[&text]) {
                assert_eq!(Fault::from(&error).code, Code::InvalidArgument);
            }
        }
    }
}
