//! Lets a command accept every flag of BOLT's, and tells the user of those that change nothing.

pub(super) mod llvm_options;
mod standing;
mod table;
#[cfg(test)]
mod tests;

use std::convert::Infallible;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Arg, ArgMatches, Command};

use self::standing::Standing;
pub(super) use self::table::{LLVM_BOLT, MERGE_FDATA};
use super::normalise::find_flag;
use super::values::{Switch, on_or_off};

/// What follows a flag's name.
#[derive(Clone, Copy, Debug)]
pub(super) enum Value {
    /// Off, it asks for nothing and gets no note.
    Switch,
    /// On by default, so only turning it off gets a note.
    SwitchOn,
    Number,
    Text,
    OptionalText,
    /// One of these words. `none` asks for nothing.
    Choice(&'static str),
}

pub(super) type Flag = (&'static str, Value, Standing);

/// Adds those of `flags` that `command` does not declare, as hidden flags.
pub(super) fn accept(command: Command, flags: &[Flag]) -> Command {
    let rest: Vec<Arg> = undeclared(&command, flags).map(declare).collect();
    command.args(rest)
}

/// What to say of the flags in `matches` that [`accept`] added to `command`.
pub(super) fn notes(command: &Command, flags: &[Flag], matches: &ArgMatches) -> Vec<String> {
    let given = undeclared(command, flags).filter(|flag| matches.get_one(flag.0) == Some(&true));
    let note = |&(name, _, standing): &Flag| match standing {
        Standing::Implemented => Some(format!("-{name} has no effect on this command")),
        Standing::Needless(_) => None,
        Standing::NeedlessNoted(why) => Some(format!("-{name} is needless: {why}")),
        Standing::NoEffect(why) => Some(format!("-{name} has no effect: {why}")),
    };
    given.filter_map(note).collect()
}

pub(super) fn is_bolts(name: &str) -> bool {
    LLVM_BOLT.iter().any(|flag| flag.0 == name)
}

fn undeclared<'a>(command: &'a Command, flags: &'a [Flag]) -> impl Iterator<Item = &'a Flag> {
    let is_built_in = |name: &str| name == "h" || name == "version" || name.starts_with("help");
    (flags.iter()).filter(move |flag| !is_built_in(flag.0) && find_flag(command, flag.0).is_none())
}

/// Each parser tells whether its value asks for something.
fn declare(&(name, value, _): &Flag) -> Arg {
    let flag = Arg::new(name).hide(true);
    let flag = match name.parse::<char>() {
        Ok(letter) => flag.short(letter),
        Err(_) => flag.long(name),
    };
    match value {
        Value::Switch => flag.switch(on_or_off),
        Value::SwitchOn => flag.switch(|value| on_or_off(value).map(|is_on| !is_on)),
        Value::Number => flag.value_parser(|value: &str| {
            let (digits, radix) = value.strip_prefix("0x").map_or((value, 10), |it| (it, 16));
            i128::from_str_radix(digits, radix).map(|_| true)
        }),
        Value::Text => flag.value_parser(|_: &str| Ok::<_, Infallible>(true)),
        Value::OptionalText => flag.switch(|value| Ok(!matches!(value, "0" | "none"))),
        Value::Choice(words) => {
            flag.value_parser(PossibleValuesParser::new(words.split(' ')).map(|it| it != "none"))
        }
    }
}
