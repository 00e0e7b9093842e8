//! Parses fdata, in parallel pieces.

use anyhow::{Error, Result, bail};
use memchr::{memchr, memchr3};
use rayon::prelude::*;

use super::{SAMPLES_HEADER, TRANSLATED_HEADER};
use crate::profile::formats::text;
use crate::profile::model::BranchRecord;
use crate::profile::{NamedLocation, NamedProfile};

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
            let mut parser = Parser::new(&file[piece.clone()], profile.is_sampled());
            match parser.parse_records() {
                Ok(()) => Ok(parser.profile),
                Err(error) => {
                    let line = text::line_number(file, piece.end - parser.rest.len());
                    Err(error.context(format!("line {line}")))
                }
            }
        })
        .collect();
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

fn split_line(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(memchr(b'\n', text).map_or(text.len(), |end| end + 1))
}

/// Takes the headers in either order, and returns what follows them.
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
enum Kind {
    Outside,
    Symbol,
    /// Part of a memory event, which layout has no use for.
    Memory,
}

struct Parser<'a> {
    rest: &'a [u8],
    sampled: bool,
    profile: NamedProfile,
    /// The last source's name as it was spelt, with the space after it. Most names repeat it.
    recent: Option<(&'a [u8], NamedLocation)>,
}

impl<'a> Parser<'a> {
    fn new(text: &'a [u8], sampled: bool) -> Self {
        Self {
            rest: text,
            sampled,
            profile: NamedProfile::default(),
            recent: None,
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
        if kind != Kind::Memory && self.sampled {
            let count = self.number("a count", 10)?;
            self.profile.add_sample(from, count);
            return Ok(());
        }
        let (target_kind, to) = self.location(false)?;
        if (kind == Kind::Memory) != (target_kind == Kind::Memory) {
            bail!("the record is half branch and half memory event");
        }
        if kind == Kind::Memory {
            return self.number("a count", 10).map(drop);
        }
        let mispredicted = self.number("a count of mispredictions", 10)?;
        let count = self.number("a count", 10)?;
        self.profile.branches.push(BranchRecord {
            from,
            to,
            mispredicted,
            count,
        });
        Ok(())
    }

    fn location(&mut self, is_source: bool) -> Result<(Kind, NamedLocation)> {
        let kind = match self.word() {
            b"0" => Kind::Outside,
            b"1" | b"2" => Kind::Symbol,
            b"3" | b"4" | b"5" => Kind::Memory,
            other => return Err(text::unexpected("a location kind from 0 to 5", other)),
        };
        self.skip_blanks();
        let symbol = match self.recent {
            Some((spelling, symbol)) if kind == Kind::Symbol && self.rest.starts_with(spelling) => {
                self.rest = &self.rest[spelling.len()..];
                symbol
            }
            _ => self.name(kind, is_source)?,
        };
        Ok((kind, symbol.at(self.number("a hexadecimal offset", 16)?)))
    }

    fn name(&mut self, kind: Kind, is_source: bool) -> Result<NamedLocation> {
        let mut unescaped = Vec::new();
        let (mut start, mut end) = (0, 0);
        loop {
            end += memchr3(b' ', b'\\', b'\n', &self.rest[end..]).ok_or_else(cut_short)?;
            match self.rest[end..] {
                [b' ', ..] => break,
                [b'\\', escaped, ..] if escaped != b'\n' => {
                    unescaped.extend_from_slice(&self.rest[start..end]);
                    (start, end) = (end + 1, end + 2);
                }
                _ => return Err(cut_short()),
            }
        }
        let (spelling, rest) = self.rest.split_at(end + 1);
        self.rest = rest;
        if kind != Kind::Symbol {
            return Ok(NamedLocation::OUTSIDE);
        }
        let mut name = &spelling[start..end];
        if start > 0 {
            unescaped.extend_from_slice(name);
            name = &unescaped;
        }
        let symbol = self.profile.location(name, 0);
        if is_source {
            self.recent = Some((spelling, symbol));
        }
        Ok(symbol)
    }

    fn skip_blanks(&mut self) {
        while let [b' ' | b'\t' | b'\r', rest @ ..] = self.rest {
            self.rest = rest;
        }
    }

    /// Empty at the end of a line.
    fn word(&mut self) -> &'a [u8] {
        self.skip_blanks();
        let length = self.rest.iter().position(u8::is_ascii_whitespace);
        let (word, rest) = self.rest.split_at(length.unwrap_or(self.rest.len()));
        self.rest = rest;
        word
    }

    #[inline]
    fn number(&mut self, meaning: &str, radix: u32) -> Result<u64> {
        let word = self.word();
        text::number(word, radix).ok_or_else(|| text::unexpected(meaning, word))
    }
}

fn cut_short() -> Error {
    text::unexpected("a name and an offset", b"")
}
