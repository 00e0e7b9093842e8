//! Parses BOLT's pre-aggregated text, which has one record on each line:
//!
//! ```text
//! B from to count [mispredictions]            a taken branch
//! F start end count                           a run of straight-line code; also `f`
//! r start end count                           a run that a return led to
//! T from start end count [mispredictions]     a branch to `start`, and then a run to `end`
//! R from start end count [mispredictions]     the same, where the branch is a return
//! S address count                             a plain sample
//! E name                                      the sampled event
//! ```
//!
//! Addresses are hexadecimal link-time addresses, and may have a build id and a colon as a prefix.

use anyhow::{Context, Result, ensure};

use super::{Recording, RecordingTally, RecordingTarget};
use crate::profile::OUTSIDE;
use crate::profile::formats::text;

pub(super) fn parse(file: &[u8], target: &RecordingTarget) -> Result<Recording> {
    let content = text::content(file);
    let first_line = text::line_number(file, file.len() - content.len());
    let mut tally = RecordingTally::default();
    for (number, line) in (first_line..).zip(content.split(|&byte| byte == b'\n')) {
        add_record(&mut tally, PreaggregatedLine { rest: line, target })
            .with_context(|| format!("line {number}"))?;
    }
    ensure!(
        tally.total == 0 || tally.matched > 0,
        "none of its addresses lies in this build of {}",
        target.path.display()
    );
    Ok(tally.finish())
}

fn add_record(tally: &mut RecordingTally, mut fields: PreaggregatedLine) -> Result<()> {
    let kind = fields.word();
    // A run after a return starts one byte early, inside the call, so that it crosses the edge from
    // the call to the next instruction.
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
    tally.add_to_totals(count, matched);
    match fields.word() {
        b"" => Ok(()),
        extra => Err(text::unexpected("the end of the line", extra)),
    }
}

/// The fields of a line that have not been read yet.
struct PreaggregatedLine<'a> {
    rest: &'a [u8],
    target: &'a RecordingTarget<'a>,
}

impl<'a> PreaggregatedLine<'a> {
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

    /// Reads the last field of a branch, which counts as zero if it is left out.
    fn mispredictions(&mut self) -> Result<u64> {
        match self.rest.trim_ascii().is_empty() {
            true => Ok(0),
            false => self.count(),
        }
    }

    /// Reads an address, and returns [`OUTSIDE`] unless it lies in the target. A prefix that is not
    /// a build id, such as `X:`, also means outside.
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
