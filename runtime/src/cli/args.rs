//! Reading flags as Go's flag package does, which is what runc's callers rely on.

use std::ffi::OsString;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use lexopt::Arg::{Long, Short, Value};

use crate::commands::inspect::Format;
use crate::state::Id;

/// The arguments that are still to be read.
pub struct Args {
    parser: lexopt::Parser,
    /// The flag that was read last, as it was written.
    flag: String,
    pub words: Vec<OsString>,
    /// Everything after this many words is a word too, even if it looks like a flag.
    pub verbatim_after: usize,
}

impl Args {
    pub fn from_env() -> Self {
        Self {
            parser: lexopt::Parser::from_env(),
            flag: String::new(),
            words: Vec::new(),
            verbatim_after: 1,
        }
    }

    /// The next flag, as `-x` or `--name`. Words in between are collected.
    pub fn next_flag(&mut self) -> Result<Option<String>> {
        loop {
            self.flag = match self.parser.next()? {
                None => return Ok(None),
                Some(Short(letter)) => format!("-{letter}"),
                Some(Long(name)) => format!("--{name}"),
                Some(Value(word)) => {
                    self.words.push(word);
                    if self.words.len() == self.verbatim_after {
                        return Ok(None);
                    }
                    continue;
                }
            };
            return Ok(Some(self.flag.clone()));
        }
    }

    /// Hands each flag to `known`, which says whether it knew it.
    pub fn flags(&mut self, mut known: impl FnMut(&str, &mut Self) -> Result<bool>) -> Result<()> {
        while let Some(flag) = self.next_flag()? {
            if flag == "--help" || flag == "-h" {
                return Err(anyhow!(HelpWanted));
            }
            ensure!(known(&flag, self)?, "flag provided but not defined: {flag}");
        }
        if self.words.len() == self.verbatim_after {
            let rest = self
                .parser
                .raw_args()?
                .enumerate()
                .filter(|(index, word)| *index > 0 || word != "--");
            self.words.extend(rest.map(|(_, word)| word));
        }
        Ok(())
    }

    pub fn path(&mut self) -> Result<PathBuf> {
        Ok(self.parser.value()?.into())
    }

    pub fn value<T: FromStr<Err: std::fmt::Display>>(&mut self) -> Result<T> {
        let text = self.parser.value()?.to_string_lossy().into_owned();
        text.parse().map_err(|error| anyhow!("invalid value {text:?} for {}: {error}", self.flag))
    }

    /// Go's flags allow `--detach=false`.
    pub fn switch(&mut self) -> Result<bool> {
        let value = if self.flag.starts_with("--") { self.parser.optional_value() } else { None };
        match value.as_ref().map(|value| value.to_string_lossy()).as_deref() {
            None | Some("true" | "1") => Ok(true),
            Some("false" | "0") => Ok(false),
            Some(other) => bail!("invalid value {other:?} for {}", self.flag),
        }
    }

    /// Passes over the value in `--flag=value`.
    pub fn skip_value(&mut self) {
        self.parser.optional_value();
    }

    pub fn pair(&mut self) -> Result<(String, String)> {
        let text: String = self.value()?;
        let (key, value) =
            text.split_once('=').with_context(|| format!("{} takes KEY=VALUE", self.flag))?;
        Ok((key.into(), value.into()))
    }

    pub fn format(&mut self) -> Result<Format> {
        match self.value::<String>()?.as_str() {
            "table" => Ok(Format::Table),
            "json" => Ok(Format::Json),
            other => bail!("invalid format {other:?}: use table or json"),
        }
    }

    /// The container's id, which up to `more` further words may follow.
    pub fn id(&self, more: usize) -> Result<Id> {
        let id = self.words.first().context("container id cannot be empty")?;
        ensure!(self.words.len() - 1 <= more, "too many arguments after the container id");
        id.to_string_lossy().parse()
    }

    pub fn rest(&self) -> Vec<String> {
        self.words.iter().skip(1).map(|word| word.to_string_lossy().into_owned()).collect()
    }
}

#[derive(Debug)]
pub struct HelpWanted;

impl std::fmt::Display for HelpWanted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("help was asked for")
    }
}
