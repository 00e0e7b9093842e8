//! Flags that are on or off, in LLVM's manner.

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
        "1" | "true" => Ok(true),
        _ => Err("expected 0, 1, false or true"),
    }
}
