//! Parsers for the values of flags: switches in LLVM's manner, addresses and sizes.

use std::ops::Range;

use clap::{Arg, ArgAction};

/// Lets `#[arg(switch = on_or_off)]` declare a flag that is on by itself, and takes `=0` or `=1`.
pub(super) trait Switch {
    fn switch(self, parser: fn(&str) -> Result<bool, &'static str>) -> Self;
}

impl Switch for Arg {
    fn switch(self, parser: fn(&str) -> Result<bool, &'static str>) -> Self {
        self.action(ArgAction::Set)
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("1")
            .value_parser(parser)
            .value_name("0|1")
    }
}

pub(super) fn on_or_off(value: &str) -> Result<bool, &'static str> {
    match value.to_ascii_lowercase().as_str() {
        "0" | "false" => Ok(false),
        "" | "1" | "true" => Ok(true),
        _ => Err("expected 0, 1, false or true"),
    }
}

pub(super) fn hexadecimal(text: &str) -> Option<u64> {
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    let digits = Some(digits.unwrap_or(text)).filter(|it| !it.starts_with('+'))?;
    u64::from_str_radix(digits, 16).ok()
}

pub(super) fn address_range(value: &str) -> Result<Range<u64>, &'static str> {
    let range = value
        .split_once('-')
        .and_then(|(start, end)| Some(hexadecimal(start)?..hexadecimal(end)?))
        .ok_or("expected two hexadecimal addresses, such as 0x1000-0x1200")?;
    if range.is_empty() {
        return Err("the end must lie above the start");
    }
    Ok(range)
}

/// Parses a number of bytes with a binary unit, such as `512M` or `1.5GiB`.
pub(super) fn size(value: &str) -> Result<u64, &'static str> {
    let unit = value.trim_start_matches(|letter: char| letter.is_ascii_digit() || letter == '.');
    let power = match unit.trim().to_uppercase().trim_end_matches(['B', 'I']) {
        "K" => Some(1),
        "M" => Some(2),
        "G" => Some(3),
        "T" => Some(4),
        _ => None,
    };
    let number = value[..value.len() - unit.len()].parse::<f64>().ok();
    let bytes = number
        .zip(power)
        .map(|(it, power)| it * 1024f64.powi(power));
    (bytes.map(|it| it as u64)).ok_or("expected a size with its unit, such as 512M or 1.5G")
}

#[test]
fn a_size_needs_its_unit() {
    assert_eq!([size("1.5G"), size("512 MiB")], [Ok(3 << 29), Ok(1 << 29)]);
    assert!(size("8").is_err() && size("G").is_err());
}
