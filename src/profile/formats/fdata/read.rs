//! Parses fdata. A large file is cut at line ends into one piece for each thread.

use anyhow::{Error, Result, bail};
use memchr::{memchr, memchr3};
use rayon::prelude::*;

use super::{SAMPLES_HEADER, TRANSLATED_HEADER};
use crate::profile::formats::text;
use crate::profile::{NamedBranch, NamedLocation, NamedProfile};

/// In bytes. A smaller piece would not be worth a thread.
const SMALLEST_PIECE: usize = 1 << 20;

pub(crate) fn parse(file: &[u8]) -> Result<NamedProfile> {
    let mut profile = NamedProfile::default();
    let body = parse_headers(text::content(file), &mut profile);
    let piece_size = body
        .len()
        .div_ceil(rayon::current_num_threads())
        .max(SMALLEST_PIECE);
    let mut pieces = Vec::new();
    let mut start = file.len() - body.len();
    while start < file.len() {
        let middle = file.len().min(start + piece_size);
        let end = file.len() - split_line(&file[middle..]).1.len();
        pieces.push(start..end);
        start = end;
    }
    let parsed: Vec<_> = pieces
        .into_par_iter()
        .map(|piece| {
            let mut parser = FdataParser::new(&file[piece.clone()], profile.is_sampled());
            match parser.parse_records() {
                Ok(()) => Ok(parser.profile),
                Err(error) => {
                    let line = text::line_number(file, piece.end - parser.rest.len());
                    Err(error.context(format!("line {line}")))
                }
            }
        })
        .collect();
    // The first piece is moved into the profile, so that a file of one piece is not copied.
    let mut parsed = parsed.into_iter();
    if let Some(first) = parsed.next().transpose()? {
        (profile.names, profile.branches, profile.samples) =
            (first.names, first.branches, first.samples);
    }
    for piece in parsed {
        profile.append(&piece?);
    }
    Ok(profile)
}

/// Returns the first line with its line feed, and the rest of `text`.
fn split_line(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(memchr(b'\n', text).map_or(text.len(), |end| end + 1))
}

/// Applies the header lines, which may come in either order, to `profile`. Returns the text after
/// them.
fn parse_headers<'a>(mut text: &'a [u8], profile: &mut NamedProfile) -> &'a [u8] {
    loop {
        let (line, rest) = split_line(text);
        let line = line.trim_ascii();
        match line.strip_prefix(SAMPLES_HEADER.as_bytes()) {
            Some(event @ ([] | [b' ', ..])) => {
                profile.set_event(String::from_utf8_lossy(event).trim())
            }
            _ if line == TRANSLATED_HEADER.as_bytes() => profile.translated = true,
            _ => return text,
        }
        text = rest.trim_ascii_start();
    }
}

#[derive(Clone, Copy, PartialEq)]
enum FdataLocationKind {
    Outside,
    Symbol,
    /// Part of a memory access event. Such records are checked and then dropped.
    Memory,
}

/// Parses one piece of a file into a profile of its own.
struct FdataParser<'a> {
    rest: &'a [u8],
    /// Whether the records are plain samples, and not branches.
    is_sampled: bool,
    profile: NamedProfile,
    /// The name in the last source location, as it was spelt and with the space after it, and its
    /// symbol. Most locations repeat that name, and so need neither unescaping nor hashing.
    last_source: Option<(&'a [u8], NamedLocation)>,
}

impl<'a> FdataParser<'a> {
    fn new(text: &'a [u8], is_sampled: bool) -> Self {
        Self {
            rest: text,
            is_sampled,
            profile: NamedProfile::default(),
            last_source: None,
        }
    }

    fn parse_records(&mut self) -> Result<()> {
        loop {
            self.rest = self.rest.trim_ascii_start();
            if self.rest.is_empty() {
                return Ok(());
            }
            self.record()?;
            let extra = self.word();
            if !extra.is_empty() {
                return Err(text::unexpected("the end of the line", extra));
            }
        }
    }

    fn record(&mut self) -> Result<()> {
        let (kind, from) = self.location(true)?;
        if kind != FdataLocationKind::Memory && self.is_sampled {
            let count = self.number("a count", 10)?;
            self.profile.add_sample(from, count);
            return Ok(());
        }
        let (target_kind, to) = self.location(false)?;
        if (kind == FdataLocationKind::Memory) != (target_kind == FdataLocationKind::Memory) {
            bail!("the record is half branch and half memory event");
        }
        if kind == FdataLocationKind::Memory {
            return self.number("a count", 10).map(drop);
        }
        let mispredicted = self.number("a count of mispredictions", 10)?;
        let count = self.number("a count", 10)?;
        self.profile.branches.push(NamedBranch {
            from,
            to,
            mispredicted,
            count,
        });
        Ok(())
    }

    fn location(&mut self, is_source: bool) -> Result<(FdataLocationKind, NamedLocation)> {
        let kind = match self.word() {
            b"0" => FdataLocationKind::Outside,
            b"1" | b"2" => FdataLocationKind::Symbol,
            b"3" | b"4" | b"5" => FdataLocationKind::Memory,
            other => return Err(text::unexpected("a location kind from 0 to 5", other)),
        };
        self.skip_blanks();
        let symbol = match self.last_source {
            Some((spelling, symbol))
                if kind == FdataLocationKind::Symbol && self.rest.starts_with(spelling) =>
            {
                self.rest = &self.rest[spelling.len()..];
                symbol
            }
            _ => self.name(kind, is_source)?,
        };
        Ok((kind, symbol.at(self.number("a hexadecimal offset", 16)?)))
    }

    /// Reads a name, which ends at the first space that no backslash escapes, and returns the start
    /// of its symbol. The name is ignored unless `kind` says that it is a symbol's.
    fn name(&mut self, kind: FdataLocationKind, is_source: bool) -> Result<NamedLocation> {
        let mut unescaped = Vec::new();
        let (mut start, mut end) = (0, 0);
        loop {
            end += memchr3(b' ', b'\\', b'\n', &self.rest[end..]).ok_or_else(missing_name_error)?;
            match self.rest[end..] {
                [b' ', ..] => break,
                [b'\\', escaped, ..] if escaped != b'\n' => {
                    unescaped.extend_from_slice(&self.rest[start..end]);
                    (start, end) = (end + 1, end + 2);
                }
                _ => return Err(missing_name_error()),
            }
        }
        let (spelling, rest) = self.rest.split_at(end + 1);
        self.rest = rest;
        if kind != FdataLocationKind::Symbol {
            return Ok(NamedLocation::OUTSIDE);
        }
        let mut name = &spelling[start..end];
        if start > 0 {
            unescaped.extend_from_slice(name);
            name = &unescaped;
        }
        let symbol = self.profile.location(name, 0);
        if is_source {
            self.last_source = Some((spelling, symbol));
        }
        Ok(symbol)
    }

    fn skip_blanks(&mut self) {
        while let [b' ' | b'\t' | b'\r', rest @ ..] = self.rest {
            self.rest = rest;
        }
    }

    /// Reads the next word of the line. The result is empty at the end of the line.
    fn word(&mut self) -> &'a [u8] {
        self.skip_blanks();
        let length = self.rest.iter().position(u8::is_ascii_whitespace);
        let (word, rest) = self.rest.split_at(length.unwrap_or(self.rest.len()));
        self.rest = rest;
        word
    }

    /// `meaning` describes the number for the error message.
    #[inline]
    fn number(&mut self, meaning: &str, radix: u32) -> Result<u64> {
        let word = self.word();
        text::number(word, radix).ok_or_else(|| text::unexpected(meaning, word))
    }
}

fn missing_name_error() -> Error {
    text::unexpected("a name and an offset", b"")
}
