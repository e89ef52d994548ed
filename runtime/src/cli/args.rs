//! Reading flags as Go's flag package does, which is what runc's callers rely on.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::commands::inspect::Format;
use crate::state::Id;

/// The arguments that are still to be read.
pub struct Args {
    unread: std::vec::IntoIter<OsString>,
    /// The flag that was read last.
    flag: String,
    /// The same as it was written, less its first dash.
    written: OsString,
    /// What followed its `=`.
    attached: Option<OsString>,
    /// What follows the letter that was read last: more letters, or its value.
    run_on: Option<OsString>,
    /// Whether `--` has ended the flags.
    only_words: bool,
    pub words: Vec<OsString>,
    /// Everything after this many words is a word too, even if it looks like a flag.
    pub verbatim_after: usize,
}

impl Args {
    pub fn from_env() -> Self {
        Self {
            unread: std::env::args_os().skip(1).collect::<Vec<_>>().into_iter(),
            flag: String::new(),
            written: OsString::new(),
            attached: None,
            run_on: None,
            only_words: false,
            words: Vec::new(),
            verbatim_after: 1,
        }
    }

    /// The next flag, as `-x` or `--name`. One dash and two mean the same. Words in between are
    /// collected.
    pub fn next_flag(&mut self) -> Result<Option<String>> {
        for argument in self.unread.by_ref() {
            let flag = match argument.as_bytes() {
                _ if self.only_words => None,
                b"--" => {
                    self.only_words = true;
                    continue;
                }
                [b'-', b'-', flag @ ..] | [b'-', flag @ ..] => Some(flag).filter(|f| !f.is_empty()),
                _ => None,
            };
            if let Some(flag) = flag {
                ensure!(!matches!(flag[0], b'-' | b'='), "bad flag syntax: {}", argument.display());
                let mut parts = flag.splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
                let name = parts.next().unwrap_or_default();
                self.flag =
                    format!("{}{}", if name.len() == 1 { "-" } else { "--" }, name.display());
                self.attached = parts.next().map(Into::into);
                self.written = OsStr::from_bytes(&argument.as_bytes()[1..]).into();
                return Ok(Some(self.flag.clone()));
            }
            self.words.push(argument);
            if self.words.len() == self.verbatim_after {
                break;
            }
        }
        // A command's flags begin afresh.
        self.only_words = false;
        Ok(None)
    }

    /// Hands each flag to `known`, which says whether it knew it.
    pub fn flags(&mut self, mut known: impl FnMut(&str, &mut Self) -> Result<bool>) -> Result<()> {
        while let Some(flag) = self.next_flag()? {
            if flag == "--help" || flag == "-h" {
                return Err(anyhow!(HelpWanted));
            }
            let is_known = known(&flag, self)? || self.letters(&mut known)?;
            ensure!(is_known, "flag provided but not defined: {flag}");
        }
        if self.words.len() == self.verbatim_after {
            let rest = self.unread.by_ref().enumerate();
            let rest = rest.filter(|(index, word)| *index > 0 || word != "--");
            self.words.extend(rest.map(|(_, word)| word));
        }
        Ok(())
    }

    /// Reads a flag that has no such name as letters run together, as in `-dt` or `-eNAME=value`.
    fn letters(&mut self, known: &mut impl FnMut(&str, &mut Self) -> Result<bool>) -> Result<bool> {
        let mut letters = std::mem::take(&mut self.written);
        while let [letter, rest @ ..] = letters.as_bytes() {
            let (flag, text) = (format!("-{}", *letter as char), |it| OsStr::from_bytes(it).into());
            (self.attached, self.run_on) = match rest {
                [] => (None, None),
                [b'=', value @ ..] => (Some(text(value)), None),
                _ => (None, Some(text(rest))),
            };
            self.flag.clone_from(&flag);
            if !known(&flag, self)? {
                return Ok(false);
            }
            letters = self.run_on.take().unwrap_or_default();
        }
        Ok(true)
    }

    pub fn path(&mut self) -> Result<PathBuf> {
        let value = self.attached.take().or(self.run_on.take()).or_else(|| self.unread.next());
        Ok(value.with_context(|| format!("flag needs an argument: {}", self.flag))?.into())
    }

    pub fn value<T: FromStr<Err: std::fmt::Display>>(&mut self) -> Result<T> {
        let text = self.path()?.to_string_lossy().into_owned();
        text.parse().map_err(|error| anyhow!("invalid value {text:?} for {}: {error}", self.flag))
    }

    /// Go's flags allow `--detach=false`.
    pub fn switch(&mut self) -> Result<bool> {
        match self.attached.take().as_ref().map(|value| value.to_string_lossy()).as_deref() {
            None | Some("1" | "t" | "T" | "true" | "True" | "TRUE") => Ok(true),
            Some("0" | "f" | "F" | "false" | "False" | "FALSE") => Ok(false),
            Some(other) => bail!("invalid value {other:?} for {}", self.flag),
        }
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
