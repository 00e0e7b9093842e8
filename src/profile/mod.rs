//! Profiles: one model that names code by symbol, and a file for each format.

mod bind;
mod fdata;
mod files;
mod model;
mod names;
#[cfg(test)]
mod tests;
mod text;

pub(crate) use bind::{BoundProfile, Branch, OUTSIDE, Sample};
pub(crate) use files::{read, read_all};
pub(crate) use model::{Location, Profile};
pub(crate) use names::{NamedSymbol, Names};
