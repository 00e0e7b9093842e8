//! Tests of the `relace` command on programs from the corpus.

mod architecture;
mod bad_input;
mod case;
mod desk;
mod files;
mod flags;
mod instrumentation;
mod limits;
mod optimize;
mod output;
mod packaging;
mod probes;
mod profiles;
mod rewritten_input;
mod translation;
mod twins;
