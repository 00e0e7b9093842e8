//! BOLT's pre-aggregated text: a letter, addresses and a count on each line.

use anyhow::{Context, Result, ensure};

use super::{Recording, Tally, Target};
use crate::profile::OUTSIDE;
use crate::profile::formats::text;

pub(super) fn parse(file: &[u8], target: &Target) -> Result<Recording> {
    let content = text::content(file);
    let first_line = text::line_number(file, file.len() - content.len());
    let mut tally = Tally::default();
    for (number, line) in (first_line..).zip(content.split(|&byte| byte == b'\n')) {
        add_record(&mut tally, Fields { rest: line, target })
            .with_context(|| format!("line {number}"))?;
    }
    ensure!(
        tally.total == 0 || tally.matched > 0,
        "none of its addresses lies in this build of {}",
        target.path.display()
    );
    Ok(tally.finish())
}

fn add_record(tally: &mut Tally, mut fields: Fields) -> Result<()> {
    let kind = fields.word();
    // Starting inside the call makes the run cross the edge from the call to what follows it.
    let run_start = |start: u64| match kind {
        b"r" | b"R" if start != OUTSIDE => start.saturating_sub(1),
        _ => start,
    };
    let (count, matched) = match kind {
        b"" => return Ok(()),
        b"E" => {
            tally.name_event(String::from_utf8_lossy(fields.rest).trim());
            return Ok(());
        }
        b"S" => {
            let (address, count) = (fields.address()?, fields.count()?);
            (count, tally.add_sample(address, count))
        }
        b"B" => {
            let (from, to, count) = (fields.address()?, fields.address()?, fields.count()?);
            (
                count,
                tally.add_branch(from, to, count, fields.mispredictions()?),
            )
        }
        b"F" | b"f" | b"r" => {
            let (start, end, count) = (fields.address()?, fields.address()?, fields.count()?);
            (count, tally.add_run(run_start(start), end, count))
        }
        b"T" | b"R" => {
            let (from, start) = (fields.address()?, fields.address()?);
            let (end, count) = (fields.address()?, fields.count()?);
            tally.add_run(run_start(start), end, count);
            (
                count,
                tally.add_branch(from, start, count, fields.mispredictions()?),
            )
        }
        _ => {
            return Err(text::unexpected(
                "perf.data, or one of the letters B F f r T R S E",
                kind,
            ));
        }
    };
    tally.count(count, matched);
    match fields.word() {
        b"" => Ok(()),
        extra => Err(text::unexpected("the end of the line", extra)),
    }
}

struct Fields<'a> {
    rest: &'a [u8],
    target: &'a Target<'a>,
}

impl<'a> Fields<'a> {
    fn word(&mut self) -> &'a [u8] {
        let rest = self.rest.trim_ascii_start();
        let length = rest
            .iter()
            .position(u8::is_ascii_whitespace)
            .unwrap_or(rest.len());
        self.rest = &rest[length..];
        &rest[..length]
    }

    fn count(&mut self) -> Result<u64> {
        let word = self.word();
        text::number(word, 10).ok_or_else(|| text::unexpected("a count", word))
    }

    /// The last field of a branch, which may be left out.
    fn mispredictions(&mut self) -> Result<u64> {
        match self.rest.trim_ascii().is_empty() {
            true => Ok(0),
            false => self.count(),
        }
    }

    fn address(&mut self) -> Result<u64> {
        let word = self.word();
        let (ours, digits) = match memchr::memchr(b':', word) {
            Some(colon) => {
                let is_ours =
                    |id: Vec<u8>| self.target.build_id.is_none() || self.target.has_build_id(&id);
                (
                    hex::decode(&word[..colon]).is_ok_and(is_ours),
                    &word[colon + 1..],
                )
            }
            None => (true, word),
        };
        // These stand for a missing end of a run, or a missing branch before it.
        if matches!(digits, b"-1" | b"-2" | b"-3") {
            return Ok(OUTSIDE);
        }
        let address = text::number(digits, 16)
            .ok_or_else(|| text::unexpected("a hexadecimal address", word))?;
        // Zero is how tools write an address that they do not know.
        Ok(if ours && address != 0 && self.target.holds(address) {
            address
        } else {
            OUTSIDE
        })
    }
}
