//! Tests of the `relace` command on programs from the corpus.

mod architecture;
mod bad_input;
mod batch;
mod bench;
mod case;
mod desk;
mod documentation;
mod files;
mod flags;
mod help;
mod html_report;
mod huge_pages;
mod inspect;
mod instrumentation;
mod limits;
mod old_text;
mod optimize;
mod output;
mod packaging;
mod passes;
mod pipelines;
mod probes;
mod profiles;
mod rewritten_input;
mod translation;
mod twins;
