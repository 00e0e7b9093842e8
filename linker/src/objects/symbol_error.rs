//! The errors of symbols that stop a link, and the text that lists them.

use std::fmt::{self, Display};

use crate::demangle;

/// A symbol that stops a link.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SymbolError {
    /// Its name, as the object spells it.
    pub name: String,
    /// What is wrong.
    pub problem: SymbolProblem,
    /// The objects that define it.
    pub definers: Vec<String>,
    /// Who refers to it, each as a function or section with its object.
    pub referrers: Vec<String>,
}

/// What is wrong with a symbol.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SymbolProblem {
    /// Live code or data refers to it, and nothing defines it.
    Undefined,
    /// Several objects define it, and not weakly.
    Duplicate,
    /// It cannot be reached in the way that it is referred to. The text says what helps.
    Unreachable(String),
}

impl SymbolError {
    const LISTED_REFERRERS: usize = 5;

    pub(crate) fn list(errors: &[Self]) -> String {
        Vec::from_iter(errors.iter().map(Self::to_string)).join("\n")
    }
}

impl Display for SymbolError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = demangle(&self.name);
        match &self.problem {
            SymbolProblem::Undefined => write!(out, "undefined symbol `{name}`")?,
            SymbolProblem::Duplicate => write!(out, "duplicate symbol `{name}`")?,
            SymbolProblem::Unreachable(why) => write!(out, "cannot reach `{name}`: {why}")?,
        }
        for definer in &self.definers {
            write!(out, "\n  defined in {definer}")?;
        }
        for referrer in self.referrers.iter().take(Self::LISTED_REFERRERS) {
            write!(out, "\n  referred to by {referrer}")?;
        }
        match self.referrers.len().saturating_sub(Self::LISTED_REFERRERS) {
            0 => Ok(()),
            more => write!(out, "\n  and by {more} more"),
        }
    }
}
