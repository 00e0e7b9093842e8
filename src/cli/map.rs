//! `relace map`: translates addresses between a rewritten file and its input.

use std::io::{self, BufRead, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use relace::{Place, Translator};
use serde::Serialize;
use serde_json::json;

use super::messages;
use super::values::hexadecimal;

/// Longer lines of standard input are refused, so that an endless one cannot fill the memory.
const LONGEST_LINE: u64 = 16 << 20;

const EXAMPLES: &str = "\
Examples:
    relace map app.fast 0x404a10
    relace map app --address-map app.map main+0x10";

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
pub(super) struct MapFlags {
    /// A file that was written with -enable-bat, or either file of a saved map
    binary: PathBuf,

    /// Hexadecimal link-time addresses, or NAME+OFFSET in the input [default: standard input]
    #[arg(value_name = "ADDRESS")]
    addresses: Vec<String>,

    /// Read the map that the rewrite saved, in place of the note
    #[arg(long, value_name = "FILE")]
    address_map: Option<PathBuf>,

    /// Which file the addresses belong to [default: BINARY]
    #[arg(long, value_name = "SIDE")]
    from: Option<MappedFile>,

    /// Print one JSON object on a line for each address
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum MappedFile {
    Input,
    Output,
}

/// The translation of one address. `--json` prints this.
#[derive(Serialize)]
struct MapAnswer<'a> {
    query: &'a str,
    /// Whether the query named new code, and so was translated backwards.
    new_code: bool,
    #[serde(flatten)]
    place: Place,
}

pub(super) fn run(flags: &MapFlags) -> Result<()> {
    let translator = Translator::open(&flags.binary, flags.address_map.as_deref())?;
    let from_input = (flags.from).map_or(translator.is_of_input(), |it| it == MappedFile::Input);
    let reply = |query: &str| -> Result<String> {
        let answer = answer(&translator, query, from_input)?;
        Ok(match flags.json {
            true => serde_json::to_string(&answer)?,
            false => sentence(&answer),
        })
    };
    if !flags.addresses.is_empty() {
        let lines = flags.addresses.iter().map(|query| reply(query));
        return messages::print(&lines.collect::<Result<Vec<_>>>()?);
    }
    // Each line is answered before the next is read, so that another program can use this as a
    // coprocess.
    let (mut stdin, mut line) = (io::stdin().lock(), String::new());
    let mut failures = 0u64;
    for number in 1u64.. {
        let place = || format!("line {number} of standard input");
        line.clear();
        let length =
            (stdin.by_ref().take(LONGEST_LINE).read_line(&mut line)).with_context(place)?;
        ensure!((length as u64) < LONGEST_LINE, "{} is too long", place());
        if length == 0 {
            break;
        }
        for query in line.trim_start_matches('\u{feff}').split_whitespace() {
            let line = reply(query).unwrap_or_else(|error| {
                failures += 1;
                match flags.json {
                    true => json!({ "query": query, "error": error.to_string() }).to_string(),
                    false => format!("error: {error}"),
                }
            });
            let written = writeln!(io::stdout(), "{line}");
            if written.is_err() {
                return messages::printed(written);
            }
        }
    }
    ensure!(
        failures == 0,
        "{failures} of the words on standard input had no answer"
    );
    Ok(())
}

/// Translates `query`, which is an address or `NAME+OFFSET`. `from_input` says which file an
/// address belongs to.
fn answer<'a>(translator: &Translator, query: &'a str, from_input: bool) -> Result<MapAnswer<'a>> {
    let (name, offset) = query.rsplit_once('+').unwrap_or((query, "0"));
    // A word such as `add` is both a name and a hexadecimal number, and the name is tried first. A
    // word that starts with a digit is never a name.
    let is_name = !query.starts_with(|it: char| it.is_ascii_digit());
    let offset = hexadecimal(offset).filter(|_| is_name);
    let named = offset.and_then(|offset| translator.symbol(name, offset));
    let (new_code, place) = match (named, hexadecimal(query)) {
        (Some(place), _) => (false, place),
        (None, Some(address)) if from_input => (false, translator.input_address(address)),
        (None, Some(address)) => (
            translator.is_new_code(address),
            translator.output_address(address),
        ),
        (None, None) => {
            bail!("{query:?} is neither a hexadecimal address nor a place in a symbol of the input")
        }
    };
    ensure!(
        place.moved || !place.outputs.is_empty(),
        "{query} lies outside the file; subtract the load base from a run-time address"
    );
    Ok(MapAnswer {
        query,
        new_code,
        place,
    })
}

fn sentence(
    MapAnswer {
        query,
        new_code,
        place,
    }: &MapAnswer,
) -> String {
    let address = place.input.map(|address| format!("{address:#x}"));
    let symbol = place.function.as_ref().zip(place.offset);
    let symbol = symbol.map(|(name, offset)| format!("{}+{offset:#x}", name.escape_debug()));
    let origin = match (address, symbol) {
        (Some(address), Some(symbol)) => format!("{address} ({symbol})"),
        (address, symbol) => address.or(symbol).unwrap_or("an unnamed function".into()),
    };
    let outputs = Vec::from_iter(place.outputs.iter().map(|it| format!("{it:#x}")));
    match (new_code, place.moved, &outputs[..]) {
        (true, ..) => format!("{query} comes from {origin}"),
        (_, false, _) => format!("{origin} did not move"),
        (_, _, []) => format!("{origin} has no copy"),
        _ => format!("{origin} moved to {}", outputs.join(" ")),
    }
}
