//! Tests of the `relace` command on programs from the corpus.

mod architecture;
mod bad_input;
mod case;
mod files;
mod flags;
mod output;
mod packaging;
