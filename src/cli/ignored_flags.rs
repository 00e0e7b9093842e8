//! BOLT's flags that are accepted and change nothing. Each one that is given says why.

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};

use super::rewrite_flags::{Switch, on_or_off};

#[derive(Clone, Copy, Debug)]
enum Value {
    /// Off, it asks for nothing and gets no note.
    Switch,
    /// On by default, so only turning it off gets a note.
    SwitchOn,
    Number,
    Text,
    FoldingMode,
}

type Flag = (&'static str, Value, &'static str);

const COUNTS_ARE_LIVE: &str = "is needless: the counter file is always up to date";

#[rustfmt::skip]
const FLAGS: &[Flag] = &[
    ("icf", Value::FoldingMode, "has no effect yet: identical functions are not folded"),
    ("update-debug-sections", Value::Switch, "has no effect yet: debug information still describes the old code"),
    ("instrument-calls", Value::SwitchOn, "has no effect: calls are always counted"),
    ("instrument-hot-only", Value::Switch, "has no effect: choose functions with -funcs or -skip-funcs"),
    ("instrumentation-binpath", Value::Text, "is needless: the program never opens its own file"),
    ("instrumentation-max-size", Value::Number, "is needless: the counter file has a fixed size"),
    ("instrumentation-no-counters-clear", Value::Switch, "is needless: counters are never cleared"),
    ("instrumentation-sleep-time", Value::Number, COUNTS_ARE_LIVE),
    ("instrumentation-wait-forks", Value::Switch, COUNTS_ARE_LIVE),
    ("no-lse-atomics", Value::Switch, "is needless: it concerns only AArch64"),
    ("runtime-instrumentation-lib", Value::Text, "is needless: there is no run-time library"),
];

/// Those of [`FLAGS`] that ask for something.
#[derive(Debug)]
pub(super) struct IgnoredFlags(Vec<&'static Flag>);

impl IgnoredFlags {
    pub(super) fn notes(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(name, _, why)| format!("-{name} {why}"))
    }
}

fn folding_mode(value: &str) -> Result<bool, &'static str> {
    match value {
        "none" => Ok(false),
        "all" | "safe" => Ok(true),
        _ => on_or_off(value).map_err(|_| "expected none, safe or all"),
    }
}

/// Each parser tells whether its value asks for something.
fn declare(&(name, value, _): &Flag) -> Arg {
    let flag = Arg::new(name).long(name).hide(true);
    match value {
        Value::Switch => flag.switch(on_or_off),
        Value::SwitchOn => flag.switch(|value| on_or_off(value).map(|is_on| !is_on)),
        Value::Number => flag.value_parser(|value: &str| value.parse::<u64>().map(|_| true)),
        Value::Text => flag.value_parser(|_: &str| Ok::<_, std::convert::Infallible>(true)),
        Value::FoldingMode => flag.switch(folding_mode),
    }
}

impl Args for IgnoredFlags {
    fn augment_args(command: Command) -> Command {
        command.args(FLAGS.iter().map(declare))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for IgnoredFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let asks = |flag: &&Flag| matches.get_one(flag.0) == Some(&true);
        Ok(Self(FLAGS.iter().filter(asks).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
