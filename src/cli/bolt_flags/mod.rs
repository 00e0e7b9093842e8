//! Lets a command accept every flag of LLVM BOLT's tools, so that scripts for those keep working,
//! and tells the user of the flags that have no effect.
//!
//! `table` lists BOLT's flags, and `support` the reasons why one is not implemented. `llvm_options`
//! handles the options that BOLT inherits from LLVM's libraries.

pub(super) mod llvm_options;
mod support;
mod table;
#[cfg(test)]
mod tests;

use std::convert::Infallible;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Arg, ArgMatches, Command};

use self::support::FlagSupport;
pub(super) use self::table::{LLVM_BOLT, MERGE_FDATA};
use super::normalise::find_flag;
use super::values::{Switch, on_or_off};

/// The kind of value that a flag takes. Some values ask for nothing, and so get no note.
#[derive(Clone, Copy, Debug)]
pub(super) enum BoltValueKind {
    /// A switch that is off by default. Turning it off asks for nothing.
    Switch,
    /// A switch that is on by default. Turning it on asks for nothing.
    SwitchOn,
    Number,
    Text,
    /// A switch that may also take any word after `=`. `0` and `none` ask for nothing.
    OptionalText,
    /// One of these words, which are separated by spaces. `none` asks for nothing.
    Choice(&'static str),
}

/// A flag's name without dashes, its kind of value, and what Relace does with it.
pub(super) type BoltFlag = (&'static str, BoltValueKind, FlagSupport);

/// Adds those of `flags` that `command` does not declare, as hidden flags.
pub(super) fn accept(command: Command, flags: &[BoltFlag]) -> Command {
    let rest: Vec<Arg> = undeclared(&command, flags).map(declare).collect();
    command.args(rest)
}

/// Returns the notes for the flags that [`accept`] added to `command`, and by which the user asked
/// for something.
pub(super) fn notes(command: &Command, flags: &[BoltFlag], matches: &ArgMatches) -> Vec<String> {
    let given = undeclared(command, flags).filter(|flag| matches.get_one(flag.0) == Some(&true));
    let note = |&(name, _, support): &BoltFlag| match support {
        FlagSupport::Implemented => Some(format!("-{name} has no effect on this command")),
        FlagSupport::Needless(_) => None,
        FlagSupport::NeedlessNoted(why) => Some(format!("-{name} is needless: {why}")),
        FlagSupport::NoEffect(why) => Some(format!("-{name} has no effect: {why}")),
    };
    given.filter_map(note).collect()
}

/// Whether `llvm-bolt` has a flag of this name.
pub(super) fn is_bolts(name: &str) -> bool {
    LLVM_BOLT.iter().any(|flag| flag.0 == name)
}

/// Those of `flags` that neither `command` nor clap itself declares.
fn undeclared<'a>(
    command: &'a Command,
    flags: &'a [BoltFlag],
) -> impl Iterator<Item = &'a BoltFlag> {
    let is_built_in = |name: &str| name == "h" || name == "version" || name.starts_with("help");
    (flags.iter()).filter(move |flag| !is_built_in(flag.0) && find_flag(command, flag.0).is_none())
}

/// Declares a hidden flag. Its parser checks the value, and yields whether that asks for something.
fn declare(&(name, value, _): &BoltFlag) -> Arg {
    let flag = Arg::new(name).hide(true);
    let flag = match name.parse::<char>() {
        Ok(letter) => flag.short(letter),
        Err(_) => flag.long(name),
    };
    match value {
        BoltValueKind::Switch => flag.switch(on_or_off),
        BoltValueKind::SwitchOn => flag.switch(|value| on_or_off(value).map(|is_on| !is_on)),
        BoltValueKind::Number => flag.value_parser(|value: &str| {
            let (digits, radix) = value.strip_prefix("0x").map_or((value, 10), |it| (it, 16));
            i128::from_str_radix(digits, radix).map(|_| true)
        }),
        BoltValueKind::Text => flag.value_parser(|_: &str| Ok::<_, Infallible>(true)),
        BoltValueKind::OptionalText => flag.switch(|value| Ok(!matches!(value, "0" | "none"))),
        BoltValueKind::Choice(words) => {
            flag.value_parser(PossibleValuesParser::new(words.split(' ')).map(|it| it != "none"))
        }
    }
}
