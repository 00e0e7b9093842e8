//! Tests of the `relace` command on programs from the corpus.

mod architecture;
mod bad_input;
mod case;
mod files;
mod flags;
mod instrumentation;
mod limits;
mod output;
mod packaging;
mod rewritten_input;
